"""The interfaces of an uplink. Only the type checker reads this module; the build never ships it."""

from collections.abc import Sequence
from typing import Protocol


class Uplink(Protocol):
    """A connection to the host, by radio or by serial port.

    `ack` holds the fields of the newest acknowledgement (see `messages.ACK`), or is empty. Its consumer clears it.
    """

    ack: Sequence[int]

    def send_report(self, size: int, after_beacons: bool, /) -> None:
        """Send the message of `size` bytes that is in the radio link's transmit buffer."""

    def send_message(self, message: bytes, /) -> None:
        """Send `message` to the host, without waiting for a response."""

    def send_request(self, message: bytes, /) -> bytes | bytearray:
        """Send `message`, and return the host's response, which is empty after a timeout."""

    def receive_message(self, deadline_ms: int, /) -> bytes | bytearray:
        """Return the next message from the host, or an empty one at `deadline_ms`."""


class AddReading(Protocol):
    """The method of a scan buffer through which an uplink fills it."""

    def __call__(self, marker: int, source: None, id_offset: int, rssi_half_dbm: int, /) -> object:
        """Add a reading, in units of 0.5 dBm, of the anchor whose number is `marker`."""


class RssiSink(Protocol):
    """The part of a scan buffer that an uplink fills."""

    anchor_count: int


class MotionMonitor(Protocol):
    """The part of a tag's scheduler that an uplink polls while it waits."""

    def start_motion_polling(self) -> int:
        """Return the interval in ms at which `poll_motion` must be called."""

    def poll_motion(self) -> bool:
        """Return whether a stationary tag has moved."""
