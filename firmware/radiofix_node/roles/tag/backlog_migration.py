"""Migrates the unacknowledged fixes that firmware 0.1.0 saved before the tag was flashed."""

import struct

from ...protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    from ...network.backlog import Backlog

# size, number, time, status, seconds to the next fix, floor, radius, x, y, z, and the phase times, which are skipped
_OLD_HEADER = "<HIIBHhHiii10s"
_MARKERS_BY_ID_SIZE = {
    messages.ADDRESS_BYTES: messages.ADDRESS_ENTRY,
    messages.EDDYSTONE_BYTES: messages.EDDYSTONE_ENTRY,
    messages.IBEACON_BYTES: messages.IBEACON_ENTRY,
}


def _convert_entries(old_entries: bytes) -> bytes:
    """Convert a record's entries. An old reading is an id's size, an RSSI code, and the id or the anchor's number."""
    entries = b""
    while old_entries:
        if old_entries[0] >= messages.ROOM_ENTRY:  # a marker, a length and text, as today
            end = 2 + old_entries[1]
            entries += old_entries[:end]
        else:
            end = 2 + old_entries[0]
            marker = _MARKERS_BY_ID_SIZE.get(old_entries[0])
            entries += bytes([marker]) + old_entries[1:end] if marker else bytes([old_entries[2], old_entries[1]])
        old_entries = old_entries[end:]
    return entries


def migrate_backlog(backlog: "Backlog", saved: "list[int]", stream: "IO[bytes]", clock_shift_ms: int) -> None:
    """Add the records in `stream` to the empty `backlog`. `saved` starts with their session, first and next number."""
    backlog.session, backlog.first, next_number = saved[:3]
    backlog.next = backlog.first
    while backlog.next < next_number:
        header = stream.read(struct.calcsize(_OLD_HEADER))
        size, _, time_ms, status, next_s, floor, radius_cm, x_cm, y_cm, z_cm, _ = struct.unpack(_OLD_HEADER, header)
        entries = _convert_entries(stream.read(size - len(header)))
        backlog.is_newest_empty = False  # no record may be skipped, since each has its number already
        backlog.add(time_ms, status, next_s, (x_cm, y_cm, z_cm, floor, radius_cm), entries, len(entries))
    backlog.clock_offset_ms = clock_shift_ms
