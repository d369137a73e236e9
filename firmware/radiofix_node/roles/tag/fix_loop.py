"""A tag's cycle, for the built-in loop and the user's program alike: take a fix, report it, and wait for the next."""

import gc
import json

from ...hal import storage
from ...network.backlog import Backlog
from ...positioning import kernel_runner
from ...positioning.kernel_runner import load_kernel
from ...protocol import messages, phases
from ...protocol.ticks import subtract_ticks
from ...scanning.scan_buffer import ScanBuffer
from ...viper import const, micropython
from .sleep_scheduler import FixScheduler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType

    from ...hal.hal_types import JsonObject
    from ...network.radio_uplink import RadioUplink
    from ...network.serial_uplink import SerialUplink
    from ...network.uplink_types import Uplink
    from ...positioning.kernel_runner import Kernel
    from ...runtime.context import Node
    from ...scanning.scanner_types import Scanner
    from ...tracker import ZoneState
    from ...viper import BoxedInt
    from .fix_recorder import FixRecorder
    from .phase_marker import PhaseMarker
    from .tag_odometry import TagOdometry
    from .tag_types import TagState

_STALE_ACK_FIXES = const(3)  # after an update, anchors may still hold the command to fetch it
_CRASH_STATUS_COUNT = const(3)  # a status is not acknowledged, so a crash is reported several times
# The host allows for a wait of twice the last plus this. A longer one is announced at once, not with the next ping.
_MAX_SLOWDOWN_MS = const(22_000)
_EMPTY_FIX_WORDS = (0, 0, 0, 0, 0, 0)
# The bits of `Tag.file_mask`.
_HAS_TABLE = const(1)
_HAS_ROOM_NAMES = const(2)
HAS_APP = const(4)


def _create_radio_uplink(node: "Node") -> "RadioUplink":
    if node.settings["mode"] == "beacon":
        from ...network.beacon_uplink import BeaconUplink

        return BeaconUplink(node)
    from ...network.radio_uplink import RadioUplink

    return RadioUplink(node)


def _import_scanner(radio: str) -> "Callable[..., Scanner]":
    """Return the scanner class for `radio`. A tag's archive holds the module of its own radio only."""
    if radio == "espnow":
        from ...scanning import espnow_scanner

        return espnow_scanner.EspNowScanner
    if radio == "ble":
        from ...scanning import ble_scanner

        return ble_scanner.BleScanner
    from ...scanning import wifi_scanner

    return wifi_scanner.WifiScanner


class Tag:
    """A tag's state and fix cycle. Callers alternate `wait_for_fix` and `take_fix`. `TagState` describes its fields."""

    max_upload_ms = 8000  # of one upload from the flash queue; well within the watchdog's timeout
    odometry: "TagOdometry | None" = None
    fix_recorder: "FixRecorder | None" = None
    app_status: "JsonObject | None" = None  # the fields of a status message that describe a deployed app

    def __init__(self, node: "Node") -> None:
        self.node = node
        self._clock = node.clock
        settings = node.settings
        self._is_beacon_mode = settings["mode"] == "beacon"
        self.radio_uplink = _create_radio_uplink(node)  # first, so that the Python heap cannot grow into its memory
        self._radio = self.radio_uplink.radio
        self._radio.turn_off()
        self.file_mask: int = (node.are_files_unchanged and node.saved_fields.get("files")) or self._find_files()
        self.kernel = self._load_model()
        self.scan_buffer = ScanBuffer(
            self.kernel,
            json.loads(storage.read_text(self._get_path(storage.ANCHOR_NUMBERS)) or "[]") or settings["anchors"],
        )
        del settings["anchors"]  # frees about 1 KB
        self.scanner = _import_scanner(node.identity["radio"])(node, self.radio_uplink, self.scan_buffer)
        self.serial_uplink: "SerialUplink | None" = None
        if settings["report"] == "serial":
            from ...network.serial_uplink import SerialUplink

            self.serial_uplink = SerialUplink(node, self.radio_uplink.link)
        self.uplink: "Uplink" = self.serial_uplink or self.radio_uplink
        self._can_piggyback = self.scanner.can_piggyback and not self.serial_uplink
        self.phase_marker: "PhaseMarker | None" = None
        if settings["phase_pins"]:
            from .phase_marker import PhaseMarker

            self.phase_marker = PhaseMarker(node, settings["phase_pins"])
        self.backlog = Backlog(self.scanner.backlog_bytes, node.boot_count)
        self._spill_bytes = self.scanner.backlog_bytes - messages.MAX_MESSAGE_BYTES  # leaves space for any record
        self.scheduler = FixScheduler(node)
        self.zone_state: "ZoneState | None" = None
        self.classifies_rooms = self.kernel is not None and self.file_mask & _HAS_ROOM_NAMES > 0
        self.has_optional_fields: object = self.classifies_rooms or self.phase_marker or "battery" in settings
        self.last_fix_ms = -1
        self.elapsed_ms = kernel_runner.RESET_ELAPSED_MS  # between the last two fixes
        self.fixes_per_collection = self.scanner.fixes_per_collection
        self._fixes_until_collection = 0
        self.values: "JsonObject" = {}
        self._is_report_due = False
        self.pending_status_count = _CRASH_STATUS_COUNT if node.crash else 0
        self.restart_ms = 0
        self.queue_state: "list[int]" = node.saved_fields.get("queue") or []
        if node.saved_fields:
            from . import saved_state

            saved_state.restore_tag(self)
        is_queue_known = self.queue_state or (node.power.is_deep_sleep_wake and "queue" in node.saved_fields)
        if not is_queue_known and storage.get_size(storage.QUEUE) >= 0:
            from . import backlog_spill

            self._call_and_unload(backlog_spill, backlog_spill.recover_state)
        if self.backlog.used_bytes > self._spill_bytes:  # earlier firmware filled the whole buffer
            self.spill_backlog()
        self._last_stale_number = self.backlog.next + _STALE_ACK_FIXES if node.is_verifying_release else 0

    def wait_for_fix(self, deep: bool = False) -> None:
        """Sleep until the next fix is due. With `deep`, a long wait uses deep sleep, which restarts the program."""
        wake_ms = self.get_wake_ms()
        deep = deep and not self.scheduler.survey_fixes
        if self.serial_uplink is not None:  # sleep would disconnect a USB port
            self.node.power.feed_watchdog()
            self.serial_uplink.wait_until(wake_ms, self.scheduler)
        elif deep and self._clock.get_remaining_ms(wake_ms) > self.node.settings["deep_sleep_after_ms"]:
            from . import saved_state

            saved_state.deep_sleep_until(self, wake_ms)
        else:
            self.scheduler.sleep_until(wake_ms)

    def get_wake_ms(self) -> int:
        """Return the tick count at which to start the next fix."""
        if self._is_beacon_mode:
            return self.radio_uplink.align_wake_time(self.scheduler.next_fix_ms)  # type: ignore[attr-defined]
        return self.scheduler.get_jittered_fix_ms()

    def _get_path(self, file_name: str) -> str:
        return self.node.release_directory + "/" + file_name

    def _find_files(self) -> int:
        """Return the bit mask of the release's optional files. It is saved over deep sleep, since a search is slow."""
        mask = _HAS_TABLE if storage.get_size(self._get_path(storage.TABLE)) >= 0 else 0
        mask |= _HAS_ROOM_NAMES if storage.get_size(self._get_path(storage.ROOM_NAMES)) > 0 else 0
        return mask | (HAS_APP if storage.get_size(self._get_path(storage.APP)) > 0 else 0)

    def _load_model(self) -> "Kernel | None":
        """Return the release's kernel, or None. Without one the tag still reports its scans, as a survey needs."""
        node = self.node
        if not self.file_mask & _HAS_TABLE:
            return None
        try:
            kernel = load_kernel(node.release_directory)
        except (ValueError, ImportError, MemoryError) as error:
            if node.is_verifying_release:
                raise
            node.rejection = str(error)
            return None
        if node.is_verifying_release:
            from ...ota import install

            install.verify_kernel(kernel, node.release_directory)
        return kernel

    def get_model_id(self) -> int:
        """Return the model's id, or 0 without a model."""
        return self.kernel.table.model_id if self.kernel else 0

    def stop(self, sleep_duration_ms: int) -> None:
        """Turn the radio off, and save the state for a boot in `sleep_duration_ms`."""
        self._radio.close()
        from . import saved_state

        saved_state.save_tag(self, sleep_duration_ms)

    def spill_backlog(self) -> None:
        """Move all unacknowledged fixes but the newest from RAM to flash."""
        from . import backlog_spill

        self._call_and_unload(backlog_spill, backlog_spill.spill_backlog)

    def _upload_backlog(self) -> None:
        """Upload from the flash queue. As a local of `_finish_fix`, the module would survive its garbage collection."""
        from . import backlog_upload

        self._call_and_unload(backlog_upload, backlog_upload.upload_blocks)

    def _call_and_unload(self, module: "ModuleType", function: "Callable[[TagState], None]") -> None:
        """Call a function of the flash queue, and free its `module` at the next collection."""
        from . import flash_queue

        self.node.unload_module(module)
        self.node.unload_module(flash_queue)
        function(self)
        self._fixes_until_collection = 0

    def take_fix(self) -> int:
        """Scan, compute and report a fix, and return the kernel's status. Restarts the board after an update."""
        phase_marker = self.phase_marker
        if phase_marker:
            phase_marker.start_phase(phases.WAKE)
        self.node.power.feed_watchdog()
        if self._can_piggyback:
            self.radio_uplink.piggyback_size = self._write_report()
        if phase_marker:
            phase_marker.start_phase(phases.RADIO)
        after_beacons = self.scanner.run_scan()
        if phase_marker:
            phase_marker.start_phase(phases.INFERENCE)
        status = self._record_fix(self.scan_buffer.finish_scan())
        if not self._can_piggyback or self._is_report_due:
            self.send_report(after_beacons)
            if self.scheduler.is_report_urgent and self.scheduler.is_stationary:
                from . import heartbeat

                heartbeat.confirm_report(self)
        self._finish_fix()
        return status

    def send_report(self, after_beacons: bool) -> None:
        """Send the newest fix, and those that the host lacks. `after_beacons` is as in `Uplink.send_report`."""
        self.apply_ack()
        self.uplink.send_report(self._write_report(), after_beacons)

    def _write_report(self) -> int:
        return self.backlog.write_report(self.radio_uplink.link.tx_buffer, self._clock.ticks_ms())

    @micropython.viper
    def _record_fix(self, entries_size: "BoxedInt") -> int:
        """Run the kernel, schedule the next fix, add this one to the backlog, and return its status."""
        scheduler = self.scheduler
        kernel = self.kernel
        scan = self.scan_buffer
        now_ms = self._clock.ticks_ms()
        entries = scan.entries
        last_fix_ms = int(self.last_fix_ms)
        elapsed_ms = subtract_ticks(int(now_ms), last_fix_ms) if last_fix_ms >= 0 else kernel_runner.RESET_ELAPSED_MS
        self.elapsed_ms = elapsed_ms
        self.last_fix_ms = now_ms
        motion_ms = int(scheduler.limit_motion_time(elapsed_ms)) if scheduler.no_motion_ms else elapsed_ms
        status = int(kernel.compute_fix(motion_ms)) if kernel else kernel_runner.UNKNOWN
        phase_marker = self.phase_marker
        if phase_marker:
            phase_marker.start_phase(phases.FILTER)
        fix_words: "Sequence[int]" = _EMPTY_FIX_WORDS
        if status != kernel_runner.UNKNOWN:
            fix_words = kernel.state  # type: ignore[union-attr]
        stationary_ms = 0 if self.classifies_rooms else int(fix_words[kernel_runner.STATIONARY_MS])
        idle_ms = scheduler.update_idle_time(elapsed_ms, entries_size, stationary_ms)
        wait_ms = int(scheduler.schedule_fix(now_ms, idle_ms))
        next_s = (wait_ms + 999) // 1000
        self._is_report_due = scheduler.is_report_urgent
        if elapsed_ms != kernel_runner.RESET_ELAPSED_MS and wait_ms > 2 * elapsed_ms + _MAX_SLOWDOWN_MS:
            self._is_report_due = True
        scan.survey_fixes = scheduler.survey_fixes
        if phase_marker:
            phase_marker.start_phase(phases.REPORT)
        if self.has_optional_fields or self.values:
            from . import optional_fields

            optional_fields.add_record(self, status, next_s, fix_words, entries, entries_size)
        else:
            self.backlog.add(now_ms, status, next_s, fix_words, entries, entries_size)
        return status

    def apply_ack(self) -> None:
        """Drop the fixes that the uplink's last acknowledgement covers."""
        ack = self.uplink.ack
        backlog = self.backlog
        if ack and ack[messages.ACK_SESSION] == backlog.session & 0xFFFF:
            backlog.acknowledge(ack[messages.ACK_CUMULATIVE], ack[messages.ACK_NEWEST_OFFSET], ack[messages.ACK_BITMAP])

    def _finish_fix(self) -> None:
        """Execute the host's commands, turn the radio off, and do the work that needs no radio."""
        node = self.node
        uplink = self.uplink
        is_staged = False
        if uplink.ack:
            self.apply_ack()
            flags = uplink.ack[messages.ACK_FLAGS] | (messages.REQUEST_STATUS if self.pending_status_count else 0)
            uplink.ack = ()
            if flags:
                is_staged = self._handle_commands(flags)
            if self.queue_state and not flags & messages.REQUEST_FETCH:  # an update takes priority
                self._upload_backlog()
        if self._radio.is_on:
            self._radio.turn_off()
        if self.backlog.used_bytes > self._spill_bytes:
            self.spill_backlog()
        self._fixes_until_collection -= 1
        if self._fixes_until_collection <= 0:  # now, so that no collection is needed while the radio is on
            self._fixes_until_collection = self.fixes_per_collection
            gc.collect()
        if self.phase_marker:
            self.phase_marker.start_phase(phases.SLEEP)
        # Only a restart frees machine code, or the driver's table of peers.
        if is_staged or self.radio_uplink.needs_restart() or (node.rollback_deadline_ms and node.is_rollback_due()):
            self.stop(0)
            node.power.deep_sleep(0)

    def _handle_commands(self, flags: int) -> bool:
        """Execute an acknowledgement's `flags`, and return whether a release is now staged."""
        self.pending_status_count = max(self.pending_status_count - 1, 0)
        self._fixes_until_collection = 0
        if flags & messages.KEEP_AWAKE:
            self.scheduler.keep_awake()
        if flags & messages.REQUEST_SURVEY:
            self.scheduler.start_survey_rate()
        if self.backlog.next <= self._last_stale_number:
            flags &= ~messages.REQUEST_FETCH
        from .. import commands

        return commands.handle_commands(self.node, self.uplink, flags, self._get_health)

    def _get_health(self) -> "JsonObject":
        fields = self.radio_uplink.get_health()
        app_checksum = storage.compute_checksum(self._get_path(storage.APP)) if self.file_mask & HAS_APP else 0
        fields.update(model=self.get_model_id(), session=self.backlog.session, app=app_checksum)
        fields.update(self.app_status or ())
        return fields
