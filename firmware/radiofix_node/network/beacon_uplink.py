"""A tag's uplink in beacon mode, in which it measures the anchors' periodic beacons. Other tags never load it."""

from ..protocol import frame_fields, messages
from ..protocol.ticks import add_ticks, subtract_ticks
from ..viper import const, micropython, ptr8
from .radio_uplink import RadioUplink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .uplink_types import AddReading, RssiSink

_GUARD_MS = const(4)  # after the last beacon slot
_DRIFT_DIVISOR = const(100)  # sleep is timed by an RC oscillator, whose error may be 1%
_MAX_SKEW_MS = const(20)  # between the anchors' clocks
_HALF_CYCLE_MS = const(messages.BEACON_CYCLE_MS // 2)


class BeaconUplink(RadioUplink):
    """A radio uplink that is synchronised to the site's beacon cycle."""

    rx_ring_bytes = 2000  # a beacon may hold 16 acknowledgements

    @micropython.viper
    def receive_beacons(self, scan: "RssiSink", add_reading: "AddReading") -> bool:
        """Add one cycle of beacons to `scan`, through its bound `add_reading`.

        Returns False if none was received; a ping must then resynchronise.
        """
        link, wait_for_frame, process_frame, ticks_ms, anchor_count, slot_count = self._scan_refs
        if not link.span:
            return False
        self.radio.turn_on()
        start_ms = int(ticks_ms())
        rx_buffer, rx_fields, get_time_lead_ms, synchronize_time = link.rx_refs
        best_cost = messages.NO_ROUTE
        since_sync_ms = subtract_ticks(start_ms, int(link.sync_ticks_ms))
        min_lead_ms = since_sync_ms - since_sync_ms // _DRIFT_DIVISOR  # of the true site time at `start_ms`
        window_ms = int(slot_count) * messages.BEACON_SLOT_MS + _GUARD_MS
        deadline_ms = add_ticks(start_ms, messages.BEACON_CYCLE_MS + window_ms)
        while int(scan.anchor_count) < int(anchor_count) and wait_for_frame(1 << messages.BEACON, deadline_ms):
            _, _, rssi_dbm, arrival_ms = rx_fields
            elapsed_ms = subtract_ticks(int(arrival_ms), start_ms)
            if elapsed_ms < 0 or int(get_time_lead_ms()) + _MAX_SKEW_MS < min_lead_ms + elapsed_ms:
                continue  # it was queued before this scan, or is a replay
            frame = ptr8(rx_buffer)
            if frame_fields.read_message_size(frame) >= messages.BEACON_BYTES:
                synchronize_time(add_ticks(start_ms, elapsed_ms))
                min_lead_ms = 0 - elapsed_ms
                best_cost = int(process_frame(rx_buffer, rssi_dbm, best_cost, add_reading))
                cycle_phase_ms = int(link.site_ms) % messages.BEACON_CYCLE_MS
                if cycle_phase_ms <= elapsed_ms + 1:  # the radio has been on since this cycle started
                    deadline_ms = add_ticks(start_ms, elapsed_ms + window_ms - cycle_phase_ms)
        if not scan.anchor_count:
            link.span = 0
        return int(scan.anchor_count) > 0

    def align_wake_time(self, due_ms: int) -> int:
        """Return the tick count at which to wake, so that the radio is on just before the cycle nearest to `due_ms`."""
        link = self.link
        if not link.span:
            return due_ms
        since_sync_ms = self._clock.ticks_diff(due_ms, link.sync_ticks_ms)
        advance_ms = (link.site_ms + since_sync_ms + _HALF_CYCLE_MS) % messages.BEACON_CYCLE_MS - _HALF_CYCLE_MS
        advance_ms += self.radio.startup_ms + since_sync_ms // (2 * _DRIFT_DIVISOR) + 2 * _GUARD_MS
        return self._clock.ticks_add(due_ms, -advance_ms)
