"""Starts a node in its role, and restarts it after a crash."""

import gc
import json

from ..hal import storage
from ..runtime.context import create_node
from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..roles.role_types import Role
    from ..runtime.context import Node

_STARTUP_DELAY_MS = const(3000)  # after a reset, so that Ctrl-C can interrupt a tag before it sleeps
_WATCHDOG_MS = const(30_000)
running_role: "Role | None" = None


def _import_role(name: str) -> "Callable[[Node], Role]":
    """Return the class of the role `name`. A node's archive holds the module of its own role only."""
    if name == "tag":
        from ..roles.tag import tag_role

        return tag_role.TagRole
    if name == "anchor":
        from ..roles import anchor

        return anchor.AnchorRole
    if name == "gateway":
        from ..roles import gateway

        return gateway.GatewayRole
    if name == "advertiser":
        from ..roles import advertiser

        return advertiser.AdvertiserRole
    if name == "listener":
        from ..roles import listener

        return listener.ListenerRole
    from ..roles import meter

    return meter.MeterRole


def _create_role(node: "Node") -> "Role":
    role_class = _import_role(node.identity["role"])  # first, so that the settings' keys reuse its interned strings
    node.settings = json.loads(storage.read_text(node.release_directory + "/" + storage.SETTINGS))
    return role_class(node)


def start_role(node: "Node") -> "Role":
    """Return the node's role, after installing and verifying the release that is staged, if there is one."""
    if node.are_files_unchanged or (storage.get_size(storage.VERIFYING) < 0 and storage.get_size(storage.STAGED) < 0):
        return _create_role(node)
    from ..ota import install

    role = install.install_release(node, _create_role)
    node.unload_module(install)
    return role


def run() -> None:
    """Run the node's role under a watchdog, and reset the board when it ends or crashes."""
    global running_role
    node = create_node()
    node.is_supervised = True
    role = None
    power = node.power
    try:
        if not (power.is_deep_sleep_wake and node.saved_fields):
            node.clock.sleep_ms(_STARTUP_DELAY_MS)
        power.start_watchdog(_WATCHDOG_MS)
        role = running_role = start_role(node)
        node.saved_fields = {}
        node.saved_bytes = b""
        gc.threshold(-1)
        role.run()  # returns to request a restart, which is the only way to free machine code
        role.stop(0)
        power.deep_sleep(0)
    except KeyboardInterrupt:
        power.set_ctrl_c_enabled(False)  # a second interrupt would lose the fixes that are being saved
        try:
            from . import crash_handling

            crash_handling.handle_interrupt(node, role)
        finally:
            power.set_ctrl_c_enabled(True)
        raise
    except Exception as error:
        try:
            from . import crash_handling

            crash_handling.handle_crash(node, role, error)
        finally:
            power.reset()
