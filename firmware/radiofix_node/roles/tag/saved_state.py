"""Saves and restores a tag's state across a restart. A tag that uses only light sleep never loads this module.

The keys and the order of the lists are a stored format: new firmware reads what the previous firmware saved.
"""

from array import array

from ...protocol import messages
from ...runtime import rtc_state
from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .tag_types import TagState

_RTC_BUFFER_BYTES = const(1624)  # of RTC memory's 2048, after the checksum and the JSON fields
_MIN_SPILL_BYTES = const(512)  # less is in flight while acknowledgements arrive
_ODOMETRY_BYTES = const(280)  # its state, as JSON
# The attributes of a `Backlog` that are saved. The build does not rename an attribute that a string names.
_BACKLOG_FIELDS = (
    "session",
    "first",
    "next",
    "used_bytes",
    "missing_mask",
    "retransmit_number",
    "is_newest_empty",
    "clock_offset_ms",
)


def deep_sleep_until(tag: "TagState", wake_ms: int) -> None:
    """Save the state and enter deep sleep, so that the next boot is ready at the tick count `wake_ms`."""
    node = tag.node
    max_boot_ms = node.settings["boot_ms"]
    duration_ms = node.clock.get_remaining_ms(wake_ms) - min(tag.restart_ms or max_boot_ms, max_boot_ms)
    tag.stop(duration_ms)
    tag.scheduler.configure_motion_wake()
    node.power.deep_sleep(duration_ms)


def save_tag(tag: "TagState", sleep_duration_ms: int) -> None:
    """Save the backlog, the schedule, the site time and the kernel's filter for a boot in `sleep_duration_ms`."""
    backlog = tag.backlog
    scheduler = tag.scheduler
    kernel = tag.kernel
    filter_state = bytes(array("i", kernel.state[: kernel.table.persistent_words])) if kernel else b""
    other_bytes = len(filter_state) + len(tag.node.crash) + (messages.MAX_VALUE_BYTES if tag.values else 0)
    other_bytes += _ODOMETRY_BYTES if tag.odometry else 0
    if backlog.used_bytes > max(_RTC_BUFFER_BYTES - other_bytes, _MIN_SPILL_BYTES):
        tag.spill_backlog()  # one write, whereas the overflow file would be rewritten at every sleep
    fields = {
        "held": [getattr(backlog, name) for name in _BACKLOG_FIELDS],
        "tag": [
            tag.get_model_id(),
            tag.last_fix_ms,
            scheduler.next_fix_ms,
            tag.pending_status_count,
            scheduler.no_signal_ms,
            scheduler.no_motion_ms,
            tag.phase_marker.durations if tag.phase_marker else None,
        ],
        "time": tag.radio_uplink.get_state(),
        "restart": tag.restart_ms,
        "queue": tag.queue_state,
    }
    if sleep_duration_ms > 0 and not (tag.node.rejection or tag.node.rollback_deadline_ms):
        fields["release"] = tag.node.release_directory  # see `Node.are_files_unchanged`
        fields["files"] = tag.file_mask
    if tag.values:
        fields["values"] = tag.values
    if tag.odometry:
        fields["odometry"] = tag.odometry.get_state()
    records = memoryview(backlog.data)[: backlog.used_bytes]
    rtc_state.save_state(tag.node, fields, [records, filter_state], sleep_duration_ms)


def restore_tag(tag: "TagState") -> None:
    """Restore what `save_tag` saved. The filter is restored only after deep sleep, since it may have caused a crash."""
    node = tag.node
    backlog = tag.backlog
    scheduler = tag.scheduler
    saved = node.saved_fields
    if "backlog" in saved:
        with rtc_state.open_saved_buffers(node) as stream:
            from . import backlog_migration

            backlog_migration.migrate_backlog(backlog, saved["backlog"], stream, node.clock_shift_ms)
    if "held" not in saved:
        return
    for name, value in zip(_BACKLOG_FIELDS, saved["held"]):
        setattr(backlog, name, value)
    backlog.clock_offset_ms = backlog.clock_offset_ms + node.clock_shift_ms & messages.TICK_MASK
    model_id, last_fix_ms, next_fix_ms, status_count, scheduler.no_signal_ms, no_motion_ms, durations = saved["tag"]
    tag.restart_ms = saved["restart"]
    has_slept = node.power.is_deep_sleep_wake
    if has_slept:
        tag.pending_status_count = status_count
        scheduler.no_motion_ms = no_motion_ms
    if has_slept and not node.power.was_woken_by_pin():
        scheduler.next_fix_ms = node.convert_saved_ticks(next_fix_ms)
        tag.restart_ms = max(node.clock.get_rtc_ms() - saved["wake_rtc"], 1)
    if node.rollback_deadline_ms:  # the previous firmware may have scheduled a fix after the deadline
        scheduler.keep_awake()
    tag.values = saved.get("values", tag.values)
    if tag.phase_marker and durations:
        tag.phase_marker.durations = durations
    with rtc_state.open_saved_buffers(node) as stream:
        stream.readinto(memoryview(backlog.data)[: backlog.used_bytes])
        if has_slept and model_id == tag.get_model_id() and last_fix_ms >= 0:
            if tag.kernel:
                stream.readinto(tag.kernel.state)
            tag.last_fix_ms = node.convert_saved_ticks(last_fix_ms)
            if "odometry" in saved:
                from .tag_odometry import TagOdometry

                tag.odometry = TagOdometry(tag)
                tag.odometry.restore_state(saved["odometry"])
