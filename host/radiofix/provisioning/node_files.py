"""The files that a node holds: firmware for its role, its identity, and a release of settings and model."""

import hashlib
import json
import struct
import time
import zlib
from functools import lru_cache
from typing import Any

from radiofix_codegen import FIRMWARE_DIRECTORY
from radiofix_codegen.firmware.boot_interface import LINKED_MODULE_NAME
from radiofix_codegen.firmware.build import build_node_modules, get_build_id
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import Model
from radiofix_node.hal import storage
from radiofix_node.loader import LARGEST, POINTER
from radiofix_node.ota import unpack
from radiofix_node.positioning import odometry
from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..site import Site, Tag, memory_budget, sleep_policy
from ..site.boards import Board, load_board
from ..site.device_list import build_device_table
from ..site.floor_plan import encode_rooms_for_node
from ..site.model_compatibility import map_numbers_to_model_names
from .app_bundle import App, build_app_files
from .model_bundle import build_bundle, build_room_files
from .queue_backup import is_queue_path

PACKAGE_DIRECTORY = f"lib/{FIRMWARE_DIRECTORY.name}/"
_LOADER_FILES = ("__init__.mpy", "trial.mpy")  # only flashing replaces these
FILES_VERSION = 1
_MAX_SLOT_COUNT = 24  # anchors whose numbers differ by this share a slot, and carrier sense separates their replies
_ACK_MARGIN_S = 2
_NEVER_MS = 2**29  # exceeds any interval, and fits MicroPython's small integers
_START_OF_2026_S = 1_767_225_600


def is_radiofix_path(path: str) -> bool:
    """Return whether radiofix created this path on a board."""
    if is_queue_path(path):
        return True
    return path.startswith((PACKAGE_DIRECTORY, "a/", "b/")) or path in ("main.py", POINTER, *vars(storage).values())


def compute_content_id(data: bytes) -> int:
    """Return the upper 30 bits of the CRC-32 of `data`, which fit a small integer on a node."""
    return zlib.crc32(data) >> 2


def encode_boot_count(previous_count: int = 0) -> bytes:
    """Return a boot count based on the date, so that a replaced or erased board never repeats a nonce or fix key."""
    return str(max(previous_count, int(time.time()) - _START_OF_2026_S)).encode()


def build_identity(site: Site, key: bytes, role: str, number: int, board: Board) -> dict[str, Any]:
    """Return the node's identity: the configuration that only flashing can change."""
    if role == "anchor" and number in site.ble_anchor_numbers:
        role = "listener" if number in site.listener_numbers else "advertiser"
    identity = {"format": FILES_VERSION, "role": role, "number": number, "board": board.name}
    identity |= {"radio": site.radio, "channel": site.channel, "txpower_dbm": site.txpower_dbm}
    return identity | {"key": "" if role == "meter" else key.hex()}


def _encode_zones(site: Site) -> bytes:
    return json.dumps(encode_rooms_for_node(site.rooms), ensure_ascii=False).encode() if site.zones else b""


def _check_tag_board(site: Site, board: Board) -> None:
    memory_budget.check_tag_memory(board, site.radio)
    if site.sleep == "light" and not board.light_sleep:
        raise RadiofixError(f'light sleep hangs the {board.chip}; use sleep "auto" or "deep"')


def _check_tag_pins(site: Site, tag: Tag, board: Board) -> None:
    used_pins = set(board.phase_pins if site.phase_pins else ())
    for key, supported_pins in (("motion_pin", board.wake_pins), ("battery_pin", board.adc_pins)):
        if (pin := getattr(tag, key)) is not None:
            free_pins = sorted(set(supported_pins) - used_pins)
            if pin not in free_pins:
                choices = ", ".join(map(str, free_pins))
                raise RadiofixError(f"{key} {pin} is not usable on the {board.chip}; use one of {choices}")
            used_pins.add(pin)


def _build_tag_settings(site: Site, number: int, board: Board) -> dict[str, Any]:
    _check_tag_board(site, board)
    tag = next((tag for tag in site.tags if tag.number == number), None)
    threshold_s = sleep_policy.compute_deep_sleep_threshold_s(board, site.supply, site.sleep)
    interval_s, still_interval_s = site.get_intervals_s(number)
    values = {
        "anchors": [[anchor.number, encode_anchor_id(anchor.name).hex()] for anchor in site.anchors if anchor.number],
        "interval_ms": round(1000 * interval_s),
        "still_interval_ms": round(1000 * still_interval_s),
        "window_ms": site.window_ms,
        "report": site.report,
        "light_sleep": board.light_sleep,
        "deep_sleep_after_ms": round(min(1000 * threshold_s, _NEVER_MS)),
        "boot_ms": sleep_policy.MIN_DEEP_SLEEP_MS,  # upper limit; the tag measures its own restart time
        "phase_pins": board.phase_pins if site.phase_pins else [],
        "zones": compute_content_id(_encode_zones(site)),
    }
    if tag:
        _check_tag_pins(site, tag, board)
    if tag and tag.motion_pin is not None:
        values |= {"motion_pin": tag.motion_pin, "wake_source": board.wake_source}
    if site.get_heartbeat_s(number):
        values["heartbeat"] = True
    if tag and tag.battery_pin is not None:
        values["battery"] = [tag.battery_pin, tag.battery_divider]
    return values


def build_settings(
    site: Site, role: str, board: Board, number: int = 0, device_table: bytes | None = None
) -> dict[str, Any]:
    """Return only the settings that `role` reads, so that a change restarts only the affected nodes.

    A listener's `device_table` defaults to the site's. Raises RadiofixError if `board` cannot support the settings.
    """
    espnow_anchor_numbers = site.numbered_anchors.keys() - site.ble_anchor_numbers
    slot_count = min(max(espnow_anchor_numbers, default=1), _MAX_SLOT_COUNT)
    values: dict[str, Any] = {"mode": site.mode, "slots": slot_count}
    if role not in ("anchor", "gateway"):
        values["repliers"] = max(len(espnow_anchor_numbers), 1)
    if role == "listener":
        if device_table is None:
            device_table = build_device_table(site)
        memory_budget.check_listener_memory(board, len(device_table) // messages.DEVICE_BYTES)
        values |= {"interval_ms": round(1000 * site.interval_s), "devices": compute_content_id(device_table)}
    if role == "meter":
        values = {"phase_pins": board.phase_pins, "i2c_pins": board.i2c_pins}
    elif role == "tag":
        values |= _build_tag_settings(site, number, board)
    else:
        values["status_s"] = site.status_interval_s
        values["ack_keep_s"] = round(sleep_policy.MAX_SLEEP_RATIO * site.max_interval_s) + _ACK_MARGIN_S
    return values | {"id": compute_content_id(json.dumps(values).encode())}


@lru_cache(8)
def _build_model_files(model: Model, board_name: str, march: str | None, radio: str) -> dict[str, bytes]:
    bundle = build_bundle(model, load_board(board_name), march or "", radio)
    odometry_files = {odometry.KERNEL_FILE: bundle.odometry_kernel} if bundle.odometry_kernel else {}
    return (
        odometry_files
        | {
            storage.TABLE: bundle.table,
            storage.KERNEL: bundle.kernel,
            storage.TEST_VECTORS: bundle.test_vectors,
        }
        | build_room_files(model)
    )


def check_tag_support(site: Site, board: Board, model: Model | None, march: str | None) -> None:
    """Raise RadiofixError unless `board` supports the site's radio and sleep mode, and has the memory for `model`."""
    _check_tag_board(site, board)
    if model:
        _build_model_files(model, board.name, march, site.radio)  # cached for `build_release_files`


def build_release_files(
    site: Site, node: dict[str, Any], model: Model | None, march: str | None, app: App | None = None
) -> dict[str, bytes]:
    """Return a release's files by name, for the `node` with the keys role, board and, optionally, number.

    With no `march`, the kernel is source, for a node on CPython. Raises RadiofixError if the board cannot run it.
    """
    role = node["role"]
    device_table = build_device_table(site) if role == "listener" else None
    settings = build_settings(site, role, load_board(node["board"]), node.get("number", 0), device_table)
    files = {storage.SETTINGS: json.dumps(settings).encode()}
    if device_table is not None:
        files[storage.DEVICES] = device_table
    if role != "tag":
        return files
    files[storage.ZONES] = _encode_zones(site)
    if app is not None:
        files |= build_app_files(app, march)
    if model:
        files |= _build_model_files(model, node["board"], march, site.radio)
        anchor_names = map_numbers_to_model_names(site, model)
        anchor_ids = [[number, encode_anchor_id(name).hex()] for number, name in anchor_names.items()]
        files[storage.ANCHOR_NUMBERS] = json.dumps(anchor_ids).encode()
    return files


def _prepend_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest() + data


def _pack_entry(name: str, data: bytes) -> bytes:
    """Return a file's header and data. The path of an app's file does not fit the header, and is the first line."""
    if name.startswith(f"{storage.APP_DIRECTORY}/"):
        data = f"{name}\n".encode() + data
        name = storage.APP_DIRECTORY
    return struct.pack(unpack.ENTRY_HEADER, name.encode(), len(data)) + data


def pack_release(files: dict[str, bytes]) -> bytes:
    """Return the SHA-256 of the entries, followed by a header and the data for each of `files`."""
    return _prepend_hash(b"".join(_pack_entry(name, data) for name, data in files.items()))


def build_installed_files(node: dict[str, Any], files: dict[str, bytes]) -> dict[str, bytes]:
    """Return a node's files by path, as they are once the release `files` is installed."""
    root_files = {
        storage.IDENTITY: json.dumps(node).encode(),
        storage.CURRENT_RELEASE: b"a",
        storage.BOOT_COUNT: encode_boot_count(),
    }
    return root_files | {f"a/{name}": data for name, data in files.items()}


def _build_package(node: dict[str, Any], march: str | None) -> dict[str, bytes]:
    """Compile only the modules that the node's role needs."""
    return build_node_modules(node["role"], node["radio"], march)


def _pack_archive(modules: dict[str, bytes], rollback_timeout_s: int) -> bytes:
    """Return a SHA-256, a zero byte, the length of a JSON index, the index, and the modules other than the loader."""
    index: dict[str, str | int] = {"build": get_build_id(), "trial_s": rollback_timeout_s}
    data = b""
    for path, code in modules.items():
        if path not in _LOADER_FILES:
            assert len(code) < LARGEST or path == f"{LINKED_MODULE_NAME}.mpy"  # which is streamed, and needs no size
            index[f"/{path.rpartition('/')[0]}"] = 0  # its directory
            index[f"/{path}"] = len(data) * LARGEST + len(code) % LARGEST  # offset and size
            data += code
    index_json = json.dumps(index, separators=(",", ":")).encode()
    return _prepend_hash(struct.pack("<BH", 0, len(index_json)) + index_json + data)


def build_archive(node: dict[str, Any], march: str, rollback_timeout_s: int = 0) -> bytes:
    """Return firmware for a radio update. The node rolls back unless it is confirmed within `rollback_timeout_s`."""
    return _pack_archive(_build_package(node, march), rollback_timeout_s)


def build_firmware_files(node: dict[str, Any], march: str | None) -> dict[str, bytes]:
    """Return the firmware files to flash, by path. With no `march` they are source, for a node on CPython."""
    modules = _build_package(node, march)
    files = {PACKAGE_DIRECTORY + path: code for path, code in modules.items() if path in _LOADER_FILES or not march}
    if march:
        files |= {storage.ARCHIVE: _pack_archive(modules, 0), POINTER: storage.ARCHIVE.encode()}
    return files | {"main.py": (FIRMWARE_DIRECTORY / "main.py").read_bytes()}
