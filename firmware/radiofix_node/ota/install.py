"""Installs a staged release at boot. Until the last rename, any failure or power loss leaves the old one active."""

import io
import os
import struct

from ..hal import storage
from ..positioning import replay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from ..hal.espnow_radio import EspNowRadio
    from ..positioning.kernel_runner import Kernel
    from ..runtime.context import Node
    from ..scanning.ble_scanner import BleScanner
    from ..scanning.scanner_types import Scanner

    RoleT = TypeVar("RoleT")


def verify_kernel(kernel: "Kernel", directory: str) -> None:
    """Run the test vectors in `directory`. Raises ValueError unless the fixes equal the host's bit for bit."""
    with open(directory + "/" + storage.TEST_VECTORS, "rb") as file:
        (scans_size,) = struct.unpack("<I", file.read(4))
        scans = io.BytesIO(file.read(scans_size))
        expected_fixes = file.read()
    fixes = io.BytesIO()
    replay.replay_scans(kernel, scans, fixes)
    if fixes.getvalue() != expected_fixes:
        raise ValueError("model fails its test vectors")


def verify_tag_hardware(node: "Node", radio: "EspNowRadio", scanner: "Scanner") -> None:
    """Start each of a tag's radios and read its battery once. A driver raises if the model has left it no memory."""
    radio.turn_on()
    radio.turn_off()
    if node.identity["radio"] == "ble":
        ble_scanner: "BleScanner" = scanner  # type: ignore[assignment]
        ble_scanner.receiver.start()
        ble_scanner.receiver.stop()
    if "battery" in node.settings:
        pin, _ = node.settings["battery"]
        node.hardware.load_peripherals().read_volts(pin)


def reject_release(node: "Node", cause: str) -> None:
    """Delete the release that is being verified, and store `cause` for the node's status."""
    os.remove(storage.VERIFYING)
    node.rejection = cause
    storage.write_text(storage.REJECTION, cause)


def _activate_release(node: "Node") -> None:
    """Unpack the release and make it the node's for this boot. If it is a firmware archive, restart instead."""
    from . import unpack

    unpack.verify_hash()
    if unpack.is_firmware_archive():
        unpack.stage_firmware()
        from ..runtime import rtc_state

        rtc_state.resave_state(node)
        node.power.deep_sleep(0)
    node.release_directory = unpack.unpack_release(node.release_directory)
    node.unload_module(unpack)  # the role needs its memory


def install_release(node: "Node", create_role: "Callable[[Node], RoleT]") -> "RoleT":
    """Create and return the role from the staged release, and make that release permanent if the role starts.

    If it raises while `node.is_verifying_release`, the caller must call `reject_release`.
    """
    if storage.get_size(storage.VERIFYING) >= 0:
        reject_release(node, "the node restarted while it verified the release")
    if storage.get_size(storage.STAGED) < 0:
        return create_role(node)
    os.rename(storage.STAGED, storage.VERIFYING)
    node.is_verifying_release = True
    _activate_release(node)
    role = create_role(node)
    storage.write_text(storage.CURRENT_RELEASE, node.release_directory)
    storage.remove_file(storage.REJECTION)
    os.remove(storage.VERIFYING)
    node.is_verifying_release = False
    node.rejection = node.crash = ""
    node.unload_module(replay)
    return role
