"""Appends a tag's RAM backlog to its flash queue.

The queue grows until only `_RESERVED_BYTES` of the file system are free, or to `_MAX_SEGMENTS`; then its oldest segment
is deleted. littlefs commits an append when the file is closed, so a power loss leaves only whole blocks.
"""

import os
import struct
from binascii import crc32

from ...hal import storage
from ...protocol import messages
from ...protocol.entry_sizes import get_id_size
from ...viper import const
from .flash_queue import get_block_buffer, get_segment_path, list_segments, read_block, read_clocks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    from .tag_types import TagState

_SEGMENT_BYTES = const(32_700)  # 8 flash sectors, less littlefs's pointers
_MAX_SEGMENTS = const(128)  # 4 MB; bounds the directory scan on boards with a large flash
_RESERVED_BYTES = const(524_288)  # for a download, two unpacked releases and a second firmware archive
_BLOCK_BYTES = const(512)  # a block's frame then takes under 5 ms, which a tag's reply window allows for
_MAX_REMAINDER_BYTES = const(800)  # four records of 8 iBeacons; well within RTC memory
_ENTRY_HEADER_BYTES = const(2)  # a marker, and an RSSI code or a length
_LEB128_CONTINUATION = const(0x80)
_F_BSIZE = const(0)  # indices into the result of `os.statvfs`
_F_BFREE = const(3)


def recover_state(tag: "TagState") -> None:
    """Rebuild `tag.queue_state` after RTC memory was lost. The queue clock resumes from the newest block's time."""
    buffer = get_block_buffer(tag)
    newest_ms = 0
    for index in list_segments()[-2:]:  # a power loss may have left the last one empty
        with open(get_segment_path(index), "rb") as file:
            while read_block(file, buffer):
                newest_ms = struct.unpack_from(messages.BLOCK_HEADER, buffer)[messages.BLOCK_QUEUE_TIME]
    tag.queue_state = [0, max(newest_ms - tag.node.clock.get_rtc_ms(), 0), 0]


def _select_segment(state: "list[int]", size: int) -> str:
    """Return the path to append `size` bytes to, after deleting old segments. Raises OSError if the flash is full."""
    segments = list_segments()
    newest_index = segments[-1] if segments else 0
    if segments and storage.get_size(get_segment_path(newest_index)) + size <= _SEGMENT_BYTES:
        return get_segment_path(newest_index)
    while True:
        statistics = os.statvfs("/")
        free_bytes = statistics[_F_BSIZE] * statistics[_F_BFREE]
        if free_bytes >= _RESERVED_BYTES + _SEGMENT_BYTES and len(segments) < _MAX_SEGMENTS:
            break
        if not segments:
            raise OSError("flash is full")
        os.remove(get_segment_path(segments.pop(0)))
        state[messages.QUEUE_READ_OFFSET] = 0
    if storage.get_size(storage.QUEUE) < 0:
        os.mkdir(storage.QUEUE)
    return get_segment_path(newest_index + 1)


def _compress_record(record: memoryview, ids: "list[bytes]") -> "bytearray | None":
    """Return `record` with each id in `ids` replaced by its marker, and append its other ids to `ids`.

    Returns None if an anchor's number in `record` is already the marker of an id.
    """
    max_anchor = messages.MAX_ANCHOR - len(ids)
    offset = messages.RECORD_HEADER_BYTES
    for _ in range(messages.RECORD_FIELD_COUNT):
        while record[offset] & _LEB128_CONTINUATION:
            offset += 1
        offset += 1
    result = bytearray()
    start = 0
    while offset < len(record):
        marker = record[offset]
        offset += _ENTRY_HEADER_BYTES
        if not messages.PHASES_ENTRY < marker < messages.ROOM_ENTRY:
            offset += record[offset - 1]
        elif marker > messages.MAX_ANCHOR:
            end = offset + get_id_size(marker)
            key = bytes(record[offset:end])
            if key in ids:
                result.extend(record[start:offset])
                result[-_ENTRY_HEADER_BYTES] = messages.MAX_ANCHOR - ids.index(key)
                start = end
            else:
                ids.append(key)
            offset = end
        elif marker > max_anchor:
            return None
    result.extend(record[start:])
    struct.pack_into("<H", result, 0, len(result))
    return result


def _write_blocks(tag: "TagState", file: "IO[bytes]") -> int:
    """Write the oldest records of the RAM backlog, as `spill_backlog` describes, and return their count."""
    backlog = tag.backlog
    block = get_block_buffer(tag)
    data = memoryview(backlog.data)
    number = backlog.first
    offset = 0
    while number < backlog.next - 1:
        first_number = number
        size = messages.BLOCK_HEADER_BYTES
        ids: "list[bytes]" = []
        while number < backlog.next - 1:
            record_bytes, time_ms = struct.unpack_from(messages.RECORD_HEADER, data, offset)
            record = _compress_record(data[offset : offset + record_bytes], ids)
            if not record or (number > first_number and size + len(record) > _BLOCK_BYTES):
                break
            block[size : size + len(record)] = record
            size += len(record)
            offset += record_bytes
            number += 1
            last_ms = time_ms
        age_ms = tag.node.clock.ticks_ms() + backlog.clock_offset_ms - last_ms & messages.TICK_MASK
        clocks = read_clocks(tag, age_ms)
        struct.pack_into(
            messages.BLOCK_HEADER, block, 0, 0, size, messages.BLOCK_VERSION, backlog.session, first_number, *clocks
        )
        struct.pack_into("<I", block, 0, crc32(block[messages.BLOCK_CRC_BYTES : size]))
        file.write(block[:size])
        if ids and backlog.used_bytes - offset < _MAX_REMAINDER_BYTES:
            break
    return number - backlog.first


def spill_backlog(tag: "TagState") -> None:
    """Move all fixes but the newest, which may not have been sent yet, from RAM to flash.

    A short remainder with third-party ids stays in RAM too, since a block of its own would repeat every id.
    If other files fill the flash, the oldest quarter is dropped, so that the write is not attempted at every fix.
    """
    backlog = tag.backlog
    count = backlog.next - 1 - backlog.first
    if count <= 0:
        return
    tag.queue_state = tag.queue_state or [0, 0, 0]
    max_size = backlog.used_bytes + backlog.used_bytes // 8  # with the block headers
    try:
        with open(_select_segment(tag.queue_state, max_size), "ab") as file:
            drop_count = _write_blocks(tag, file)
    except OSError:
        drop_count = (count + 3) // 4
    backlog.drop_before(backlog.first + drop_count)
