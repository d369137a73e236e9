"""A tag's uplink over its own serial port."""

import struct

from ..protocol import messages
from ..viper import const
from .serial_link import SerialLink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..runtime.context import Node
    from .radio_link import RadioLink
    from .uplink_types import MotionMonitor

_RESPONSE_TIMEOUT_MS = const(500)
_QUEUE_BYTES = const(1600)  # holds the largest message as base64
_KIND_OFFSET = const(1)  # in a downlink message, after its hop count of 0


class SerialUplink:
    """Implements `Uplink`. Reports are taken from the transmit buffer of `link`, as they are for the radio."""

    def __init__(self, node: "Node", link: "RadioLink") -> None:
        self._clock = node.clock
        self._link = link
        self._serial_link = SerialLink(node.hardware.load_peripherals().open_serial_port(), node.clock, _QUEUE_BYTES)
        self._route_header = struct.pack("<BH", 0, node.number)  # a hop count of 0, and the origin
        self.ack: "Sequence[int]" = ()

    def send_report(self, size: int, after_beacons: bool) -> None:
        """Send the message of `size` bytes in the radio link's transmit buffer."""
        self.send_message(bytes(self._link.copy_tx_message(size)))

    def send_message(self, message: bytes) -> None:
        """Send `message` to the host, blocking until it is written."""
        self._serial_link.queue_message(self._route_header + message)
        self._serial_link.flush()

    def send_request(self, message: bytes) -> bytes:
        """Send `message`, and return the host's response, which is empty after a timeout."""
        self.send_message(message)
        return self.receive_message(self._clock.get_deadline(_RESPONSE_TIMEOUT_MS))

    def wait_until(self, deadline_ms: int, motion: "MotionMonitor") -> None:
        """Receive acknowledgements until the tick count `deadline_ms`, or until a stationary tag moves."""
        clock = self._clock
        poll_ms = motion.start_motion_polling()
        while True:
            self.receive_message(clock.get_earlier(deadline_ms, clock.get_deadline(poll_ms)))
            if clock.get_remaining_ms(deadline_ms) <= 0 or motion.poll_motion():
                return

    def receive_message(self, deadline_ms: int) -> bytes:
        """Store acknowledgements in `ack`, and return the next other message, or an empty one at `deadline_ms`."""
        while True:
            message = self._serial_link.poll_message()
            self._serial_link.flush()
            if message and len(message) > _KIND_OFFSET and message[messages.HOP_COUNT_OFFSET] == 0:
                if message[_KIND_OFFSET] != messages.ACKS:
                    return message[_KIND_OFFSET:]
                if len(message) == _KIND_OFFSET + 1 + messages.ACK_BYTES:
                    self.ack = struct.unpack_from(messages.ACK, message, _KIND_OFFSET + 1)
            if not self._clock.idle_before(deadline_ms):
                return b""
