"""Collects the readings of one scan, in the format of a record's entries, and passes them to the kernel."""

from array import array
from binascii import unhexlify

from ..positioning import kernel_runner
from ..protocol import messages
from ..protocol.entry_sizes import get_id_size
from ..protocol.frame_encryption import copy_bytes
from ..viper import const, micropython, ptr8, ptr16

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..positioning.kernel_runner import Kernel
    from ..viper import Buffer
    from .mean_power import PowerAverager

MAX_SCAN_ANCHORS = const(64)
# Byte offsets in an entry, after its marker.
_RSSI_OFFSET = const(1)
_ID_OFFSET = const(2)


class ScanBuffer:
    """One entry for each detected anchor, in `entries`. Anchors after the first MAX_SCAN_ANCHORS are dropped.

    `anchor_ids` has the number and the hexadecimal model id of each of the site's own anchors.
    """

    def __init__(self, kernel: "Kernel | None", anchor_ids: "list[tuple[int, str]]") -> None:
        self._kernel = kernel
        self.survey_fixes = 0  # the fixes that remain of a survey
        self.anchor_count = self._used_bytes = 0
        self.finished_bytes = 0  # the size of the last finished scan, which stays in `entries` until the next starts
        self.entries = bytearray(_ID_OFFSET * MAX_SCAN_ANCHORS)
        self._average_reading: "Callable[[int, int, bool], int] | None" = None
        max_number = max([0] + [number for number, _ in anchor_ids])
        self._model_indices = array("H", bytearray(2 + 2 * max_number))  # by anchor number: the index plus 1, or 0
        for number, hex_id in anchor_ids if kernel else ():
            self._model_indices[number] = 1 + self.find_anchor(unhexlify(hex_id), 0, len(hex_id) // 2)

    def allocate_entries(self, max_id_bytes: int, averager: "PowerAverager | None" = None) -> None:
        """Make room for entries with ids. Without an `averager`, only the first reading of each anchor is used."""
        self.entries = bytearray((_ID_OFFSET + max_id_bytes) * MAX_SCAN_ANCHORS)
        self._average_reading = averager.add_reading if averager else None

    def find_anchor(self, buffer: "Buffer", start: int, length: int) -> int:
        """Return the model's index for the id buffer[start:start + length], or -1. Allocates nothing."""
        return self._kernel.table.find_anchor(buffer, start, length) if self._kernel is not None else -1

    def accepts_unknown_ids(self) -> bool:
        """Return whether anchors outside the model are recorded too: during a survey, or without a model."""
        return self.survey_fixes > 0 or self._kernel is None

    def clear(self) -> None:
        """Discard all readings."""
        self.anchor_count = self._used_bytes = 0

    @micropython.viper
    def add_reading(self, marker: int, source: "Buffer | None", id_start: int, rssi_half_dbm: int) -> None:
        """Add a reading of the anchor whose number is `marker`, or whose id of that kind is at `id_start` in `source`.

        `rssi_half_dbm` is twice an RSSI in dBm, or the sum of both directions'. It is clamped to 0 dBm.
        """
        entries = ptr8(self.entries)
        used_bytes = int(self._used_bytes)
        offset = slot = 0
        rssi_code = (
            kernel_runner.RSSI_CODE_AT_0_DBM + rssi_half_dbm if rssi_half_dbm < 0 else kernel_runner.RSSI_CODE_AT_0_DBM
        )
        id_size = get_id_size(marker)
        while offset < used_bytes:
            if entries[offset] == marker:
                i = 0
                while i < id_size and entries[offset + _ID_OFFSET + i] == ptr8(source)[id_start + i]:
                    i += 1
                if i == id_size:
                    break
            other_marker = int(entries[offset])
            offset += _ID_OFFSET + get_id_size(other_marker)
            slot += 1
        if rssi_code < 0 or slot == MAX_SCAN_ANCHORS:
            return
        if offset == used_bytes:
            entries[offset] = marker
            entries[offset + _RSSI_OFFSET] = rssi_code
            for i in range(id_size):
                entries[offset + _ID_OFFSET + i] = ptr8(source)[id_start + i]
            self._used_bytes = used_bytes + _ID_OFFSET + id_size
            self.anchor_count = slot + 1
        average_reading = self._average_reading
        if average_reading:
            entries[offset + _RSSI_OFFSET] = int(average_reading(slot, rssi_code, offset == used_bytes))

    @micropython.viper
    def _fill_kernel_scan(self, kernel_scan: "array[int]") -> None:
        """Write the readings of the model's anchors to `kernel_scan`, in the format of `Kernel.scan`."""
        entries = ptr8(self.entries)
        pairs = ptr16(kernel_scan)
        model_indices = ptr16(self._model_indices)
        used_bytes = int(self._used_bytes)
        number_count = int(len(self._model_indices))
        capacity = int(len(kernel_scan))
        offset = count = 0
        while offset < used_bytes:
            marker = entries[offset]
            id_size = 0
            index = -1
            if marker < number_count:
                index = model_indices[marker] - 1
            elif marker > messages.MAX_ANCHOR:
                id_size = get_id_size(marker)
                index = int(self.find_anchor(self.entries, offset + _ID_OFFSET, id_size))
            if index >= 0 and 2 * count + 2 < capacity:
                pairs[2 * count + 1] = index
                pairs[2 * count + 2] = entries[offset + _RSSI_OFFSET]
                count += 1
            offset += _ID_OFFSET + id_size
        pairs[0] = count

    def _drop_weakest(self) -> None:
        entries = self.entries
        offset = weakest_offset = 0
        while offset < self._used_bytes:
            if entries[offset + _RSSI_OFFSET] < entries[weakest_offset + _RSSI_OFFSET]:
                weakest_offset = offset
            marker = entries[offset]
            offset += _ID_OFFSET + get_id_size(marker)
        marker = entries[weakest_offset]
        size = _ID_OFFSET + get_id_size(marker)
        self._used_bytes -= size
        copy_bytes(entries, weakest_offset, entries, weakest_offset + size, self._used_bytes - weakest_offset)

    def finish_scan(self) -> int:
        """Pass the readings to the kernel, trim `entries` to the strongest that fit a record, and return their size."""
        if self._kernel is not None:
            self._fill_kernel_scan(self._kernel.scan)
        while (size := self._used_bytes) > messages.MAX_SCAN_BYTES:
            self._drop_weakest()
        self.finished_bytes = size
        self.anchor_count = self._used_bytes = 0
        return size
