"""Scans for BLE advertisements, and parses the ids in them."""

from ..positioning import kernel_runner
from ..protocol import messages
from ..protocol.ticks import subtract_ticks
from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..hal.espnow_radio import EspNowRadio
    from ..hal.hardware import Clock
    from ..runtime.context import Node
    from ..viper import Buffer

FRAME_MARKER = const(1)  # in place of an entry's marker: the id is a radiofix frame with an empty body
# Byte offsets in a ring buffer entry. The marker is 0 for an advertisement without an id.
RSSI_OFFSET, MARKER_OFFSET, ADDRESS_TYPE_OFFSET, ADDRESS_OFFSET, ID_OFFSET = 0, 1, 2, 3, 12  # the id is word-aligned
_ENTRY_BYTES = const(ID_OFFSET + messages.BODY_OFFSET)
_ENTRY_COUNT = const(32)  # a power of two
# The ring's indices are in the first entry's padding, where Viper reads them faster than it would attributes.
_WRITE_INDEX_OFFSET = const(10)
_READ_INDEX_OFFSET = const(11)
_DRAIN_INTERVAL_MS = const(20)  # the ring then holds 1,500 advertisements a second

# An AD structure is a length, a type, and here a company id or service UUID, which is read as big-endian.
_MANUFACTURER_DATA = const(0xFF)
_SERVICE_DATA = const(0x16)
_APPLE_COMPANY_ID = const(0x4C00)
_TEST_COMPANY_ID = const(0xFFFF)
_EDDYSTONE_UUID = const(0xAAFE)
_IBEACON_TYPE = const(0x0215)
_IBEACON_LENGTH = const(26)
_FRAME_LENGTH = const(27)
_EDDYSTONE_MIN_LENGTH = const(21)

_IRQ_SCAN_RESULT = const(5)
_RSSI_UNAVAILABLE = const(127)
_SCAN_WINDOW_US = const(30_000)  # also the scan interval, so that the receiver is always on
_CYCLES_PER_HEAP_CHECK = const(8)  # a power of two
_MAX_LEAKED_BYTES = const(8000)  # the node then restarts
_HEAP_GROWTH_BYTES = const(20_000)  # a larger loss between two checks is the growth of Python's heap, not a leak


@micropython.viper
def find_id(payload: "Buffer", size: int) -> int:
    """Return offset << 16 | length << 8 | marker for the iBeacon, Eddystone-UID or radiofix id in `payload`, or 0.

    `size` is the length of `payload`.
    """
    data = ptr8(payload)
    offset = 0
    while offset < size and offset + data[offset] < size:
        length = data[offset]
        if length >= _EDDYSTONE_MIN_LENGTH:
            ad_type = data[offset + 1]
            vendor = data[offset + 2] << 8 | data[offset + 3]
            subtype = data[offset + 4] << 8 | data[offset + 5]
            if ad_type == _MANUFACTURER_DATA:
                if length == _IBEACON_LENGTH and vendor == _APPLE_COMPANY_ID and subtype == _IBEACON_TYPE:
                    return offset + 6 << 16 | messages.IBEACON_BYTES << 8 | messages.IBEACON_ENTRY
                if length == _FRAME_LENGTH and vendor == _TEST_COMPANY_ID:
                    return offset + 4 << 16 | messages.BODY_OFFSET << 8 | FRAME_MARKER
            elif ad_type == _SERVICE_DATA and vendor == _EDDYSTONE_UUID and subtype < 256:  # frame type 0 is UID
                return offset + 6 << 16 | messages.EDDYSTONE_BYTES << 8 | messages.EDDYSTONE_ENTRY
        offset += length + 1
    return 0


class BleRadio:
    """The BLE stack. ESP-NOW fails while it is active, so the two alternate. Some versions leak at each cycle."""

    def __init__(self, node: "Node", espnow_radio: "EspNowRadio") -> None:
        self._peripherals = node.hardware.load_peripherals()
        self._espnow_radio = espnow_radio
        self.stack = self._peripherals.open_ble()
        self._cycle_count = self._free_bytes = self._leaked_bytes = 0

    def turn_on(self) -> None:
        """Turn ESP-NOW off, and activate BLE."""
        self._espnow_radio.turn_off()
        self.stack.active(True)

    def turn_off(self) -> None:
        """Deactivate BLE. If it has leaked too much of the system heap, the ESP-NOW radio then requests a restart."""
        self.stack.active(False)
        self._cycle_count = self._cycle_count + 1 & _CYCLES_PER_HEAP_CHECK - 1
        if not self._cycle_count:
            previous_free_bytes = self._free_bytes
            self._free_bytes = self._peripherals.get_system_free_bytes()
            if 0 < previous_free_bytes < self._free_bytes + _HEAP_GROWTH_BYTES:
                self._leaked_bytes += previous_free_bytes - self._free_bytes
            self._espnow_radio.is_low_on_memory = self._leaked_bytes > _MAX_LEAKED_BYTES


class AdvertisementReceiver:
    """A passive BLE scan. Its interrupt handler only copies into `ring`, which drops the new entry when it is full."""

    def __init__(self, clock: "Clock", ble: BleRadio) -> None:
        self._clock = clock
        self._ble = ble
        self.ring = bytearray(_ENTRY_COUNT * _ENTRY_BYTES)
        self.dropped_count = 0
        self._irq_refs = self.ring, find_id, len
        self._irq_handler = self._handle_irq  # bound once, since binding allocates

    def start(self) -> None:
        """Turn BLE on, and scan until `stop`."""
        self._ble.turn_on()
        self._ble.stack.irq(self._irq_handler)
        self._ble.stack.gap_scan(0, _SCAN_WINDOW_US, _SCAN_WINDOW_US, False)

    def stop(self) -> None:
        """Stop scanning, and turn BLE off."""
        self._ble.stack.gap_scan(None)  # type: ignore[arg-type]
        self._ble.turn_off()

    @micropython.viper
    def process_until(self, deadline_ms: int, handle_entry: "Callable[[int], None]") -> None:
        """Call `handle_entry` with the offset in `ring` of each advertisement that arrives before `deadline_ms`.

        It sleeps between batches, which leaves the CPU to the BLE stack.
        """
        ring = ptr8(self.ring)
        ticks_ms = self._clock.ticks_ms
        sleep_ms = self._clock.sleep_ms
        remaining_ms = _DRAIN_INTERVAL_MS + 1
        while remaining_ms > _DRAIN_INTERVAL_MS:
            remaining_ms = subtract_ticks(deadline_ms, int(ticks_ms()))
            if remaining_ms > 0:
                sleep_ms(remaining_ms if remaining_ms < _DRAIN_INTERVAL_MS else _DRAIN_INTERVAL_MS)
            write_index = ring[_WRITE_INDEX_OFFSET]
            while ring[_READ_INDEX_OFFSET] != write_index:
                handle_entry(ring[_READ_INDEX_OFFSET] * _ENTRY_BYTES)
                ring[_READ_INDEX_OFFSET] = ring[_READ_INDEX_OFFSET] + 1 & _ENTRY_COUNT - 1

    @micropython.viper
    def _handle_irq(self, event: int, data: "tuple[Any, ...]") -> None:
        """Copy a scan result, since `data` is valid only during the call. An exception would remove this handler."""
        if event != _IRQ_SCAN_RESULT:
            return
        ring_buffer, locate_id, get_length = self._irq_refs
        address_type, address, _, boxed_rssi_dbm, payload = data
        ring = ptr8(ring_buffer)
        rssi_dbm = int(boxed_rssi_dbm)
        write_index = ring[_WRITE_INDEX_OFFSET]
        if write_index + 1 & _ENTRY_COUNT - 1 == ring[_READ_INDEX_OFFSET]:
            self.dropped_count = int(self.dropped_count) + 1 & messages.TICK_MASK  # stays a small integer
        elif rssi_dbm > -128 and rssi_dbm < _RSSI_UNAVAILABLE:
            offset = write_index * _ENTRY_BYTES
            id_location = int(locate_id(payload, get_length(payload)))
            ring[offset + RSSI_OFFSET] = (
                kernel_runner.RSSI_CODE_AT_0_DBM + 2 * rssi_dbm if rssi_dbm < 0 else kernel_runner.RSSI_CODE_AT_0_DBM
            )
            ring[offset + MARKER_OFFSET] = id_location & 255
            ring[offset + ADDRESS_TYPE_OFFSET] = int(address_type)
            source = ptr8(address)
            for i in range(messages.ADDRESS_BYTES):
                ring[offset + ADDRESS_OFFSET + i] = source[i]
            source = ptr8(payload)
            id_start = id_location >> 16
            offset += ID_OFFSET
            for i in range(0, id_location >> 8 & 255, 4):  # each kind of id has whole words
                ring[offset + i] = source[id_start + i]
                ring[offset + i + 1] = source[id_start + i + 1]
                ring[offset + i + 2] = source[id_start + i + 2]
                ring[offset + i + 3] = source[id_start + i + 3]
            ring[_WRITE_INDEX_OFFSET] = write_index + 1 & _ENTRY_COUNT - 1
