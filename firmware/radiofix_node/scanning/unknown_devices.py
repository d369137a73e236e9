"""Collects the strongest advertisers that are not among the site's devices, so that a user can find a new device."""

from ..protocol import messages
from ..protocol.entry_sizes import get_id_size
from ..viper import const
from . import advertisements

_CAPACITY = const(12)


class UnknownDevices:
    """The peak RSSI of each unknown device. When it is full, the weakest is dropped."""

    def __init__(self) -> None:
        self._rssi_codes: "dict[bytes, int]" = {}  # by marker, address type and id
        self._threshold_code = 0  # of the last device that was dropped

    def add_advertisement(self, ring: bytearray, offset: int) -> None:
        """Record the advertisement at `offset` in a receiver's `ring`, unless it is from a radiofix anchor."""
        marker = ring[offset + advertisements.MARKER_OFFSET]
        rssi_code = ring[offset + advertisements.RSSI_OFFSET]
        if marker == advertisements.FRAME_MARKER or rssi_code <= self._threshold_code:
            return
        id_start = offset + (advertisements.ID_OFFSET if marker else advertisements.ADDRESS_OFFSET)
        marker = marker or messages.ADDRESS_ENTRY
        address_type = ring[offset + advertisements.ADDRESS_TYPE_OFFSET]
        key = bytes([marker, address_type]) + bytes(ring[id_start : id_start + get_id_size(marker)])
        self._rssi_codes[key] = max(rssi_code, self._rssi_codes.get(key, 0))
        if len(self._rssi_codes) > _CAPACITY:
            weakest_key = min(self._rssi_codes, key=lambda device: self._rssi_codes[device])
            self._threshold_code = self._rssi_codes.pop(weakest_key)

    def encode_message(self) -> bytes:
        """Return an UNKNOWN_DEVICES message, with each device's RSSI code, marker, address type and id."""
        entries = [bytes([rssi_code]) + key for key, rssi_code in self._rssi_codes.items()]
        return bytes([messages.UNKNOWN_DEVICES]) + b"".join(entries)
