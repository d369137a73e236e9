"""A tag's uplink over ESP-NOW: pings, and messages to the host through the anchor with the lowest route cost."""

import random

from ..protocol import frame_fields, messages, reply_slots
from ..protocol.ticks import add_ticks, subtract_ticks
from ..viper import const, micropython, ptr8
from .link_cost import compute_link_cost
from .radio_link import RadioLink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..hal.hal_types import JsonObject
    from ..runtime.context import Node
    from .uplink_types import AddReading

_MAX_REPORT_JITTER_MS = const(40)  # separates the reports of tags that measured the same beacon cycle
_RESPONSE_TIMEOUT_MS = const(250)
_MAX_PEERS = const(128)  # in the driver's table, which only a restart clears
_MAX_ANCHORS = const(48)  # in the replay guard
_PROBE_PERIOD_PINGS = const(16)  # one ping of this many has the longest window, to detect late replies
_LONG_WINDOW_PINGS = const(32)  # after a reply that the usual window would have missed
_BUSY_PINGS = const(4)  # have the longest window after one that overlapped another tag's
_ACK_FIELD_SIZES = b"\2\2\4\2\2\1"  # of messages.ACK


class RadioUplink:
    """Implements `Uplink`. Only a reply to this node's ping can initialise the site time, which is echoed unchanged.

    `relay` is the number of the anchor that forwards this node's messages, or 0.
    """

    rx_ring_bytes = 1000  # 18 replies; they are read as they arrive

    def __init__(self, node: "Node") -> None:
        self._clock = node.clock
        self._number = node.number
        self.radio = node.create_radio(self.rx_ring_bytes)
        link = self.link = RadioLink(node, self.radio, _MAX_ANCHORS)
        anchor_count: int = node.settings.get("repliers") or len(node.settings["anchors"])
        slot_count: int = node.settings["slots"]
        self._scan_refs = link, link.wait_for_frame, self._process_frame, node.clock.ticks_ms, anchor_count, slot_count
        self._long_window_pings = 1  # counts down through 0 to the next probe
        self.relay: int
        link.span, link.site_ms, sync_ticks_ms, self.relay = node.saved_fields.get("time", (0, 0, 0, 0))
        link.sync_ticks_ms = node.convert_saved_ticks(sync_ticks_ms)
        self.piggyback_size = 0  # of a message in the link's transmit buffer, which the next ping carries
        self.ack: "Sequence[int]" = ()
        # Two reused lists of an acknowledgement's fields: the newest, and the one to decode into.
        self._newest_ack = list(_ACK_FIELD_SIZES)
        self._spare_ack = list(_ACK_FIELD_SIZES)

    def get_state(self) -> "list[int]":
        """Return the site time and the relay, which the constructor restores from the saved field "time"."""
        return [self.link.span, self.link.site_ms, self.link.sync_ticks_ms, self.relay]

    @micropython.viper
    def ping_anchors(self, add_reading: "AddReading | None") -> None:
        """Broadcast a ping, and pass each anchor's reply to `add_reading`. The radio is left on.

        It returns once all anchors have replied, or after the last slot, which a late reply postpones. It waits for
        the longest window if no anchor has replied, if another tag's ping overlaps this or a recent one, if a recent
        reply needed it, and at every _PROBE_PERIOD_PINGS-th ping.
        """
        link, wait_for_frame, process_frame, ticks_ms, anchor_count, boxed_slot_count = self._scan_refs
        radio = self.radio
        relay = self.relay
        rx_buffer, rx_fields, _, synchronize_time = link.rx_refs
        ping = link.encrypt_frame(messages.PING, relay, int(self.piggyback_size) if relay else 0, 0)
        self.piggyback_size = 0
        slot_count = int(boxed_slot_count)
        long_window_pings = int(self._long_window_pings)
        window_ms = reply_slots.get_window_ms(slot_count)
        best_cost = messages.NO_ROUTE
        link.has_heard_other_tag = False
        radio.turn_on()
        radio.send_frame(ping, True)
        sent_ms = int(ticks_ms())
        max_window_ms = reply_slots.get_max_window_ms(slot_count)
        deadline_ms = add_ticks(sent_ms, max_window_ms)
        for reply_index in range(int(anchor_count)):
            if not wait_for_frame(1 << messages.REPLY, deadline_ms):
                deadline_ms = add_ticks(sent_ms, max_window_ms)
                if not link.has_heard_other_tag or not wait_for_frame(1 << messages.REPLY, deadline_ms):
                    break
                window_ms = max_window_ms  # the other tag's replies explain the delay
            _, _, rssi_dbm, arrival_ms = rx_fields
            delay_ms = subtract_ticks(int(arrival_ms), sent_ms)
            if reply_index == 0:
                synchronize_time(int(arrival_ms) & messages.TICK_MASK)
            elif delay_ms >= window_ms:
                long_window_pings = _LONG_WINDOW_PINGS + 1
            best_cost = int(process_frame(rx_buffer, rssi_dbm, best_cost, add_reading))
            frame = ptr8(rx_buffer)
            slot = reply_slots.get_slot(frame_fields.read_sender(frame), slot_count)
            if delay_ms > reply_slots.get_max_delay_ms(slot):
                late_window_ms = reply_slots.get_late_window_ms(delay_ms, slot_count - 1 - slot)
                window_ms = late_window_ms if late_window_ms > window_ms else window_ms
            is_longest = long_window_pings > 0 or window_ms > max_window_ms
            deadline_ms = add_ticks(sent_ms, max_window_ms if is_longest else window_ms)
        if link.has_heard_other_tag and long_window_pings <= _BUSY_PINGS:
            long_window_pings = _BUSY_PINGS + 1
        self._long_window_pings = long_window_pings - 1 if long_window_pings > 2 - _PROBE_PERIOD_PINGS else 1

    @micropython.viper
    def _process_frame(
        self, rx_buffer: bytearray, rssi_dbm: int, best_cost: int, add_reading: "AddReading | None"
    ) -> int:
        """Read the RSSI, the route cost and this node's acknowledgement from a reply or a beacon.

        Its sender becomes the relay if its route costs less than `best_cost`. Returns the lower of the two costs.
        """
        frame = ptr8(rx_buffer)
        sender = frame_fields.read_sender(frame)
        reverse_rssi_dbm = rssi_dbm
        cost = int(frame[messages.MESSAGE_OFFSET + messages.BEACON_COST_OFFSET])
        offset = messages.MESSAGE_OFFSET + messages.BEACON_BYTES
        if frame[messages.KIND_OFFSET] == messages.REPLY:
            reverse_rssi_dbm = (frame[messages.MESSAGE_OFFSET + messages.REPLY_RSSI_OFFSET] ^ 128) - 128  # signed
            cost = int(frame[messages.MESSAGE_OFFSET + messages.REPLY_COST_OFFSET])
            offset = messages.MESSAGE_OFFSET + messages.REPLY_BYTES
        if add_reading:
            add_reading(sender, None, 0, rssi_dbm + reverse_rssi_dbm)
        while offset + messages.ACK_BYTES <= messages.BODY_OFFSET + frame_fields.read_body_size(frame):
            if frame[offset] | frame[offset + 1] << 8 == int(self._number):
                self._decode_ack(offset)
            offset += messages.ACK_BYTES
        cost += compute_link_cost(rssi_dbm)
        if cost >= best_cost:
            return best_cost
        self.relay = sender
        return cost

    @micropython.viper
    def _decode_ack(self, offset: int) -> None:
        """Make the acknowledgement at `offset` the value of `ack`, unless that is newer. `struct` would allocate."""
        frame = ptr8(self.link.rx_buffer)
        newest = self._newest_ack
        decoded = self._spare_ack
        sizes = ptr8(_ACK_FIELD_SIZES)
        for index in range(messages.ACK_FLAGS + 1):
            value = 0
            size = sizes[index]
            for i in range(size):
                value |= frame[offset + i] << 8 * i
            decoded[index] = value
            offset += size
        if not self.ack or decoded > newest:
            self.ack = self._newest_ack = decoded
            self._spare_ack = newest

    def send_report(self, size: int, after_beacons: bool) -> None:
        """Send the message of `size` bytes in the link's transmit buffer.

        With `after_beacons`, the relay is known from the beacons. Otherwise a ping carries the message.
        """
        if after_beacons:
            self._clock.sleep_ms(random.randrange(_MAX_REPORT_JITTER_MS))
            self._send_to_relay(size)
        else:
            self.piggyback_size = size
            self.ping_anchors(None)

    def _send_to_relay(self, size: int) -> None:
        if self.relay:
            frame = self.link.encrypt_frame(messages.REPORT, self.relay, size, 0)
            self.radio.turn_on()
            self.radio.send_frame(frame, True)

    def send_message(self, message: bytes) -> None:
        """Send `message` to the host. It is dropped if no relay is known."""
        self._send_to_relay(self.link.write_message(message))

    def send_request(self, message: bytes) -> "bytes | bytearray":
        """Send `message`, and return the host's response, which is empty after a timeout."""
        self.send_message(message)
        return self.receive_message(self._clock.get_deadline(_RESPONSE_TIMEOUT_MS))

    def receive_message(self, deadline_ms: int) -> "bytes | bytearray":
        """Return the next downlink message, or an empty one at `deadline_ms`."""
        return self.link.copy_rx_message() if self.link.wait_for_frame(1 << messages.TAG_DOWNLINK, deadline_ms) else b""

    def needs_restart(self) -> bool:
        """Return whether the radio driver needs a reset."""
        return self.radio.needs_restart(_MAX_PEERS)

    def get_health(self) -> "JsonObject":
        """Return the uplink's fields of a status message."""
        return dict(self.radio.get_health(), parent=self.relay, rejected=self.link.rejected_count)
