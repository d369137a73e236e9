"""An anchor's replies to pings. All have the same delay, so they are due in order of arrival. It allocates nothing."""

from ..protocol import frame_fields, messages, reply_slots
from ..protocol.ticks import add_ticks, subtract_ticks
from ..viper import const, micropython, ptr8, ptr16, ptr32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hardware import Clock
    from .ack_cache import AckCache
    from .radio_link import RadioLink
    from .routing import Route

NO_REPLY = -1  # in place of a tick count
MAX_EARLY_MS = 1  # `send_reply` may be called this long before `due_ms`
_CAPACITY = const(24)
_DECRYPTION_US = const(300)  # from a ping's arrival to `add_reply`, on an idle anchor
_ENCRYPTION_US = const(300)  # from `send_reply` to the frame's being ready
# The layout of an entry. It starts with the reply's echo and RSSI.
_ENTRY_BYTES = const(16)
_INCLUDE_ACK_OFFSET = const(7)
_DESTINATION_HALFWORD = const(4)
_START_OFFSET_HALFWORD = const(5)  # from the due time to the start of the slot, in us
_DUE_MS_WORD = const(3)


class ReplyQueue:
    """A ring buffer of replies for `slot`, which drops the new one when it is full.

    `due_ms` is the tick count at which to call `send_reply`, or NO_REPLY.
    """

    def __init__(self, clock: "Clock", link: "RadioLink", route: "Route", ack_cache: "AckCache", slot: int) -> None:
        self._link = link
        self._route = route
        ring = bytearray(_CAPACITY * _ENTRY_BYTES)
        self._add_refs = ring, link.rx_buffer, clock.ticks_us, reply_slots.get_slot_start_us(slot)
        self._send_refs = (
            ring,
            link.tx_buffer,
            ack_cache.pop_ack,
            link.encrypt_frame,
            link.radio.send_frame,
            clock.ticks_ms,
            clock.ticks_us,
            clock.sleep_us,
        )
        self._first_index = self._count = self.dropped_count = 0
        self.due_ms = NO_REPLY

    @micropython.viper
    def add_reply(self, rssi_dbm: int, arrival_ms: int, include_ack: bool) -> None:
        """Queue the reply to the link's last frame, a ping. With `include_ack`, it carries any acknowledgement."""
        ring, rx_buffer, ticks_us, slot_start_us = self._add_refs
        count = int(self._count)
        if count == _CAPACITY:
            self.dropped_count = int(self.dropped_count) + 1
            return
        # The driver records the arrival in whole ms. The time that has passed since then gives the fraction.
        fraction_us = subtract_ticks(int(ticks_us()), 1000 * arrival_ms) - _DECRYPTION_US
        fraction_us = 0 if fraction_us < 0 else 999 if fraction_us > 999 else fraction_us
        start_us = fraction_us + int(slot_start_us)
        delay_ms = (start_us - _ENCRYPTION_US) // 1000
        due_ms = add_ticks(arrival_ms, delay_ms)
        entries = ptr8(ring)
        ping = ptr8(rx_buffer)
        offset = (int(self._first_index) + count) % _CAPACITY * _ENTRY_BYTES
        for i in range(messages.REPLY_RSSI_OFFSET):
            entries[offset + i] = ping[messages.ECHO_OFFSET + i]
        entries[offset + messages.REPLY_RSSI_OFFSET] = rssi_dbm & 255
        entries[offset + _INCLUDE_ACK_OFFSET] = include_ack
        ptr16(entries)[(offset >> 1) + _DESTINATION_HALFWORD] = frame_fields.read_sender(ping)
        ptr16(entries)[(offset >> 1) + _START_OFFSET_HALFWORD] = start_us - 1000 * delay_ms
        ptr32(entries)[(offset >> 2) + _DUE_MS_WORD] = due_ms
        self._count = count + 1
        if count == 0:
            self.due_ms = due_ms

    @micropython.viper
    def send_reply(self) -> None:
        """Encrypt the first reply, and send it at the start of its slot, which blocks for up to 2.3 ms."""
        ring, tx_buffer, pop_ack, encrypt_frame, send_frame, ticks_ms, ticks_us, sleep_us = self._send_refs
        entries = ptr8(ring)
        reply = ptr8(tx_buffer)
        index = int(self._first_index)
        offset = index * _ENTRY_BYTES
        destination = ptr16(entries)[(offset >> 1) + _DESTINATION_HALFWORD]
        due_ms = ptr32(entries)[(offset >> 2) + _DUE_MS_WORD]
        start_us = 1000 * due_ms + ptr16(entries)[(offset >> 1) + _START_OFFSET_HALFWORD]
        for i in range(messages.REPLY_COST_OFFSET):
            reply[messages.MESSAGE_OFFSET + i] = entries[offset + i]
        reply[messages.MESSAGE_OFFSET + messages.REPLY_COST_OFFSET] = int(self._route.cost)
        size = messages.REPLY_BYTES
        if entries[offset + _INCLUDE_ACK_OFFSET]:
            size += int(pop_ack(destination, tx_buffer, messages.MESSAGE_OFFSET + size))
        elapsed_ms = subtract_ticks(int(ticks_ms()), int(self._link.sync_ticks_ms)) + 1  # when the reply is sent
        frame = encrypt_frame(messages.REPLY, destination, size, elapsed_ms)
        remaining_us = subtract_ticks(start_us, int(ticks_us()))
        if remaining_us > 0 and remaining_us < 1000 * (MAX_EARLY_MS + 1) + _ENCRYPTION_US:
            sleep_us(remaining_us)
        send_frame(frame, False)
        index = index + 1 if index + 1 < _CAPACITY else 0
        count = int(self._count) - 1
        self._first_index = index
        self._count = count
        self.due_ms = ptr32(entries)[index * (_ENTRY_BYTES >> 2) + _DUE_MS_WORD] if count else NO_REPLY
