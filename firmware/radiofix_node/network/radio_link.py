"""Sends and receives encrypted frames. Each body starts with the site time, so a rebooted node can detect a replay."""

from ..hal import driver_fields
from ..protocol import frame_fields, messages
from ..protocol.frame_encryption import ReplayGuard, copy_bytes
from ..protocol.ticks import subtract_ticks
from ..viper import const, micropython, ptr8, ptr32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..hal.espnow_radio import EspNowRadio
    from ..runtime.context import Node
    from ..viper import BoxedInt

_CALLBACK_PERIOD_MS = const(16)  # a power of two
_MAX_SPAN_DIFFERENCE = const(2)  # keeps a time difference within a small integer


def _run_callbacks() -> None:
    """Let the interpreter handle Ctrl-C and its callbacks, such as USB's. It does so only at a branch in bytecode."""
    for _ in range(1):
        pass


class RadioLink:
    """A node's authenticated link. A message is at MESSAGE_OFFSET in `tx_buffer` or `rx_buffer`.

    `frame_fields` reads the header of the last received frame, and `rx_fields` has its RSSI and its arrival time.
    """

    def __init__(self, node: "Node", radio: "EspNowRadio", max_senders: int) -> None:
        clock = node.clock
        self.radio = radio
        codec = self.codec = node.create_codec()
        self.replay_guard = ReplayGuard(max_senders)
        self.rx_buffer = radio.rx_buffer
        self.rx_fields = radio.rx_fields
        self.tx_buffer = codec.tx_buffer
        self._send_refs = node, node.number, node.allocate_sequence, codec.encrypt_frame, codec.tx_buffer
        self._poll_refs = radio.receive_into, radio.rx_fields, radio.rx_buffer, clock.ticks_ms, clock.ticks_diff
        self._accept_refs = codec.site_id, node.number, codec.apply_ccm, self.replay_guard.admit_frame, codec.tx_buffer
        self.rx_refs = radio.rx_buffer, radio.rx_fields, self.get_time_lead_ms, self.synchronize_time
        self.idle: "Callable[[], object]" = clock.idle  # if it returns True, `wait_for_frame` returns early
        # The site time was `span` and `site_ms` at the tick count `sync_ticks_ms`. It is unknown while `span` is 0.
        self.span = self.site_ms = self.sync_ticks_ms = 0
        self.rejected_count = 0
        self.has_heard_other_tag = False  # set while waiting only for replies, by a frame of another tag's ping

    @micropython.viper
    def encrypt_frame(self, kind: "BoxedInt", destination: "BoxedInt", size: int, elapsed_ms: int) -> memoryview:
        """Return the frame of the message of `size` bytes in `tx_buffer`, with the link's site time plus `elapsed_ms`.

        A `destination` of 0 addresses all nodes. Send each frame before the next is encrypted.
        """
        node, number, allocate_sequence, encrypt_frame, tx_buffer = self._send_refs
        words = ptr32(tx_buffer)
        span = int(self.span)
        site_ms = int(self.site_ms) + elapsed_ms
        if site_ms >= messages.SPAN_MS:
            span += 1
            site_ms -= messages.SPAN_MS
        words[messages.SPAN_WORD] = span
        words[messages.MS_WORD] = site_ms
        sequence = allocate_sequence()
        return encrypt_frame(kind, destination, number, node.boot_count, sequence, frame_fields.TIME_BYTES + size)

    def send_ping(self) -> None:
        """Broadcast a ping that carries no message, and wait until it is sent."""
        self.radio.send_frame(self.encrypt_frame(messages.PING, 0, 0, 0), True)

    def write_message(self, message: "bytes | bytearray") -> int:
        """Copy `message` to `tx_buffer`, and return its size. One that is too long is truncated."""
        size = len(message)
        if size > messages.MAX_BODY_BYTES - frame_fields.TIME_BYTES:
            size = messages.MAX_BODY_BYTES - frame_fields.TIME_BYTES
        copy_bytes(self.tx_buffer, messages.MESSAGE_OFFSET, message, 0, size)
        return size

    def copy_tx_message(self, size: int) -> bytearray:
        """Return a copy of the unsent message of `size` bytes in `tx_buffer`."""
        return self.tx_buffer[messages.MESSAGE_OFFSET : messages.MESSAGE_OFFSET + size]

    def copy_rx_message(self) -> bytearray:
        """Return a copy of the last received message."""
        return self.rx_buffer[messages.MESSAGE_OFFSET :]

    def get_arrival_ms(self) -> int:
        """Return the tick count at which the last frame arrived."""
        arrival_ms: int = self.rx_fields[driver_fields.RX_TICKS] & messages.TICK_MASK
        return arrival_ms

    @micropython.viper
    def get_time_lead_ms(self) -> int:
        """Return the site time of the last received frame less the link's, limited to three spans."""
        words = ptr32(self.rx_buffer)
        span_difference = words[messages.SPAN_WORD] - int(self.span)
        if span_difference > _MAX_SPAN_DIFFERENCE:
            span_difference = _MAX_SPAN_DIFFERENCE
        elif span_difference < -_MAX_SPAN_DIFFERENCE:
            span_difference = -_MAX_SPAN_DIFFERENCE
        return span_difference * messages.SPAN_MS + words[messages.MS_WORD] - int(self.site_ms)

    @micropython.viper
    def synchronize_time(self, arrival_ms: "BoxedInt") -> None:
        """Set the link's site time to that of the last received frame, which arrived at the tick count `arrival_ms`."""
        words = ptr32(self.rx_buffer)
        self.span = words[messages.SPAN_WORD]
        self.site_ms = words[messages.MS_WORD]
        self.sync_ticks_ms = arrival_ms

    @micropython.viper
    def wait_for_frame(self, kind_mask: int, deadline_ms: "BoxedInt") -> int:
        """Return the kind of the next frame that is authentic, new and for this node, or 0 at `deadline_ms`.

        Bit k of `kind_mask` accepts frames of kind k. The deadline applies to a frame's arrival, not to its processing.
        A reply must also echo the counter of the frame that was encrypted last.
        """
        receive_into, rx_fields, frame, ticks_ms, ticks_diff = self._poll_refs
        boxed_site_id, boxed_number, apply_ccm, admit_frame, tx_buffer = self._accept_refs
        idle = self.idle
        site_id = int(boxed_site_id)
        number = int(boxed_number)
        while True:
            size = 0
            try:
                size = int(receive_into(rx_fields, 0))
            except ValueError:
                self.radio.error_count = int(self.radio.error_count) + 1
            if size == 0:
                now_ms = ticks_ms()
                if int(now_ms) & _CALLBACK_PERIOD_MS - 1 == 0:
                    _run_callbacks()
                if int(ticks_diff(deadline_ms, now_ms)) <= 0 or idle():
                    return 0
                continue
            data = ptr8(frame)
            body_size = size - messages.BODY_OFFSET
            if frame_fields.has_valid_header(data, site_id, body_size) and kind_mask >> data[messages.KIND_OFFSET] & 1:
                kind = int(data[messages.KIND_OFFSET])
                destination = frame_fields.read_destination(data)
                is_addressed = destination == number or destination == 0 or kind == messages.PING
                if is_addressed and frame_fields.read_sender(data) != number:
                    min_size = frame_fields.TIME_BYTES + (messages.REPLY_BYTES if kind == messages.REPLY else 0)
                    if body_size < min_size or apply_ccm(frame, 1) or not admit_frame(frame):
                        self.rejected_count = int(self.rejected_count) + 1
                    elif kind != messages.REPLY:
                        return kind
                    else:
                        ping = ptr8(tx_buffer)
                        difference = 0
                        for i in range(messages.REPLY_RSSI_OFFSET):
                            difference |= data[messages.MESSAGE_OFFSET + i] ^ ping[messages.ECHO_OFFSET + i]
                        if difference == 0:
                            return kind
            if kind_mask == 1 << messages.REPLY and body_size >= 0 and data[messages.KIND_OFFSET] <= messages.REPLY:
                self.has_heard_other_tag = True
            _, _, _, arrival_ms = rx_fields
            if subtract_ticks(int(arrival_ms), int(deadline_ms)) > 0:
                return 0
