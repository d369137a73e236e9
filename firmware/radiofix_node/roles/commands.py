"""Executes the host's commands on a node that has an uplink."""

from ..protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..hal.hal_types import JsonObject
    from ..network.uplink_types import Uplink
    from ..runtime.context import Node


def handle_commands(node: "Node", uplink: "Uplink", flags: int, get_health: "Callable[[], JsonObject]") -> bool:
    """Execute an acknowledgement's `flags`, and return whether a release is now staged.

    `get_health` returns the role's fields of a status message.
    """
    if flags & messages.CONFIRM_FIRMWARE:
        node.confirm_firmware()
    if flags & messages.REQUEST_FETCH and not node.rollback_deadline_ms:
        from ..ota import download

        if download.fetch_release(node, uplink):
            node.unload_module(download)  # saving the state before the restart needs its memory
            return True
    if flags & (messages.REQUEST_STATUS | messages.CONFIRM_FIRMWARE):
        uplink.send_message(node.encode_status(get_health()))
    return False
