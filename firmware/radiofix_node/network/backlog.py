"""A tag's unacknowledged fixes in RAM. `Tag` spills them to flash before it is full; a full one drops its oldest."""

from ..positioning import kernel_runner
from ..protocol import messages
from ..protocol.frame_encryption import copy_bytes
from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..viper import Buffer

_HEADER_BYTES = const(messages.RECORD_HEADER_BYTES)
_MAX_FIELD_BYTES = const(24)  # of a record's status, interval and position, as varints
_MAX_FRAMING_BYTES = const(10)  # of the index, age and size that precede a record in a report


@micropython.viper
def _write_varint(target: bytearray, offset: int, value: int) -> int:
    """Write `value` as signed LEB128, and return the offset after it. Most are small, and the serial link is slow."""
    data = ptr8(target)
    while value > 63 or value < -64:
        data[offset] = value & 127 | 128
        value >>= 7
        offset += 1
    data[offset] = value & 127
    return offset + 1


class Backlog:
    """Consecutive records in `data[:used_bytes]`. Their fix numbers run from `first` up to but not including `next`."""

    def __init__(self, capacity_bytes: int, session: int) -> None:
        self.data = bytearray(capacity_bytes)
        self._capacity_bytes = capacity_bytes
        self.session = session
        self.first = self.next = 1
        self.used_bytes = 0
        self.missing_mask = 0  # bit i is set if the host lacks fix `first` + i
        self.retransmit_number = 0  # the newest fix's number at the last retransmission
        self.clock_offset_ms = 0  # added to this boot's ticks to give a record's time
        self.is_newest_empty = False

    @micropython.viper
    def add(
        self, now_ms: int, status: int, next_s: int, fix_words: "Sequence[int]", entries: "Buffer", size: int
    ) -> None:
        """Append a fix with `size` bytes of `entries`. `next_s` is the time until the next fix.

        A fix without readings is skipped after an unacknowledged one, since a run of them would evict the others.
        """
        is_empty = status == kernel_runner.UNKNOWN and size == 0
        data = self.data
        if is_empty and self.is_newest_empty and self.used_bytes:
            return
        self.is_newest_empty = is_empty
        while int(self.used_bytes) + _HEADER_BYTES + _MAX_FIELD_BYTES + size > int(self._capacity_bytes):
            self.drop_before(int(self.first) + 1)
        start = int(self.used_bytes)
        write_varint = _write_varint
        time_ms = now_ms + int(self.clock_offset_ms) & messages.TICK_MASK
        offset = write_varint(data, start + _HEADER_BYTES, status)
        offset = write_varint(data, offset, next_s)
        for index in range(kernel_runner.RADIUS_CM + 1):
            offset = write_varint(data, offset, fix_words[index])
        copy_bytes(data, offset, entries, 0, size)
        header = ptr8(data)
        end = int(offset) + size
        header[start] = end - start & 255
        header[start + 1] = end - start >> 8
        for i in range(4):
            header[start + 2 + i] = time_ms >> 8 * i & 255
        self.used_bytes = end
        self.next = int(self.next) + 1

    def acknowledge(self, cumulative: int, newest_offset: int, bitmap: int) -> None:
        """Drop the fixes up to the number `cumulative`, and mark those that the host lacks for retransmission.

        The host's newest fix is `cumulative` + `newest_offset`. Bit i of `bitmap` acknowledges `cumulative` + 1 + i.
        """
        if cumulative < self.next:
            self.drop_before(cumulative + 1)
            if cumulative + newest_offset >= self.retransmit_number and (newest_offset or self.missing_mask):
                missing_mask = ~bitmap & (1 << min(newest_offset, messages.ACK_WINDOW)) - 1
                # The bitmap starts before `first` if the backlog has overflowed since the host sent it.
                self.missing_mask = missing_mask >> min(self.first - 1 - cumulative, messages.ACK_WINDOW)

    @micropython.viper
    def write_report(self, frame: bytearray, now_ms: int) -> int:
        """Write a FIXES message of the missing fixes and the newest one into `frame`, and return its size."""
        data = ptr8(self.data)
        used_bytes = int(self.used_bytes)
        missing_mask = int(self.missing_mask)
        offset = index = 0
        end = int(_write_varint(frame, messages.MESSAGE_OFFSET, messages.FIXES))
        end = int(_write_varint(frame, _write_varint(frame, end, self.session), self.first))
        if missing_mask:
            self.missing_mask = 0
            self.retransmit_number = int(self.next) - 1
        now_ms += int(self.clock_offset_ms)
        while offset < used_bytes:
            size = (data[offset] | data[offset + 1] << 8) - _HEADER_BYTES
            is_due = missing_mask & 1 != 0 or offset + _HEADER_BYTES + size == used_bytes
            if is_due and end + _MAX_FRAMING_BYTES + size <= messages.MESSAGE_OFFSET + messages.MAX_MESSAGE_BYTES:
                time_ms = data[offset + 2] | data[offset + 3] << 8 | data[offset + 4] << 16 | data[offset + 5] << 24
                age_ms = now_ms - time_ms & messages.TICK_MASK
                end = int(_write_varint(frame, _write_varint(frame, _write_varint(frame, end, index), age_ms), size))
                copy_bytes(frame, end, self.data, offset + _HEADER_BYTES, size)
                end += size
            offset += _HEADER_BYTES + size
            missing_mask >>= 1
            index += 1
        return end - messages.MESSAGE_OFFSET

    @micropython.viper
    def drop_before(self, number: int) -> None:
        """Remove the records with lower numbers. `number` is at most `next`."""
        data = ptr8(self.data)
        first = int(self.first)
        missing_mask = int(self.missing_mask)
        offset = 0
        while first < number:
            offset += data[offset] | data[offset + 1] << 8
            first += 1
            missing_mask >>= 1
        if offset:
            self.first = first
            self.missing_mask = missing_mask
            self.used_bytes = int(self.used_bytes) - offset
            copy_bytes(self.data, 0, self.data, offset, self.used_bytes)
