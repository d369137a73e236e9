"""Saves a node's state when its program is interrupted or has crashed."""

from ..runtime.rtc_state import resave_state, save_state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..roles.role_types import Role
    from ..runtime.context import Node


def handle_interrupt(node: "Node", role: "Role | None") -> None:
    """Suspend the watchdog and save the state after Ctrl-C. `role` is None if it had not started."""
    node.power.suspend_watchdog()
    if role:
        role.stop(0)
    else:
        resave_state(node)


def handle_crash(node: "Node", role: "Role | None", error: Exception) -> None:
    """Print `error` and save it for the next status. A release that was being verified is rejected instead."""
    cause = node.hardware.load_peripherals().report_exception(error)
    if node.is_verifying_release:
        from ..ota import install

        install.reject_release(node, cause)
        resave_state(node)
        return
    is_repeated = node.crash == cause
    node.crash = cause
    node.reset_cause = "crash"
    save_state(node, {}, [], 0)
    if role and not is_repeated:  # a repeated crash may be caused by the role's saved state, so that is discarded
        role.stop(0)
