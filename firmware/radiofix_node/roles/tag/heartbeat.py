"""Confirms the report of a stationary tag that its motion sensor wakes, since its next fix may be an hour away."""

from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .tag_types import TagState

_ACK_DELAY_MS = const(600)  # the host commits every 250 ms, and its acknowledgement then travels to the relay
_MAX_ATTEMPTS = const(3)


def confirm_report(tag: "TagState") -> None:
    """Repeat the report that was just sent until the host acknowledges every fix, and so receive its commands.

    Without an acknowledgement, the next fix is scheduled as a retry. If the host responds and fixes remain to be
    delivered, the tag keeps the interval of a moving one. Motion ends the attempts.
    """
    scheduler = tag.scheduler
    backlog = tag.backlog
    first_number = backlog.first
    for _ in range(_MAX_ATTEMPTS):
        tag.radio_uplink.radio.turn_off()
        deadline_ms = tag.node.clock.get_deadline(_ACK_DELAY_MS)
        if tag.serial_uplink:
            tag.serial_uplink.wait_until(deadline_ms, scheduler)
        else:
            scheduler.sleep_until(deadline_ms)
        if not scheduler.is_stationary:
            return
        tag.send_report(False)
        tag.apply_ack()
        if not backlog.used_bytes:
            break
    if backlog.first == first_number:
        scheduler.schedule_retry()
    elif backlog.used_bytes or tag.queue_state:
        scheduler.keep_awake()
