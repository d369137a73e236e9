"""The part of a tag's backlog that is in flash: a FIFO queue of blocks, appended to numbered segment files.

`backlog_spill` writes it and `backlog_upload` reads it. These modules are loaded for one call and then unloaded, and
are bytecode throughout, because a chip frees machine code only at a reset. Their state is the list `tag.queue_state`.
"""

import os
import struct
from binascii import crc32

from ...hal import storage
from ...protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader

    from .tag_types import TagState


def get_segment_path(index: int) -> str:
    """Return the path of the segment file with this index."""
    return "%s/%d" % (storage.QUEUE, index)


def list_segments() -> "list[int]":
    """Return the indices of the segment files, oldest first."""
    if storage.get_size(storage.QUEUE) < 0:
        return []
    return sorted([int(entry[0]) for entry in os.ilistdir(storage.QUEUE) if entry[0].isdigit()])


def read_block(file: "BufferedReader", buffer: memoryview) -> int:
    """Read the next block into `buffer` and return its size in bytes, or 0 at the end of the file.

    A block with a wrong CRC is skipped. One with an impossible size ends the file, since the next cannot be located.
    """
    while file.readinto(buffer[: messages.BLOCK_HEADER_BYTES]) == messages.BLOCK_HEADER_BYTES:
        checksum, size = struct.unpack_from(messages.BLOCK_HEADER, buffer)[:2]
        if not messages.BLOCK_HEADER_BYTES < size <= len(buffer):
            break
        file.readinto(buffer[messages.BLOCK_HEADER_BYTES : size])
        if crc32(buffer[messages.BLOCK_CRC_BYTES : size]) == checksum:
            return int(size)
    return 0


def get_block_buffer(tag: "TagState") -> memoryview:
    """Return the part of the link's transmit buffer that holds the block of an upload message."""
    start = messages.MESSAGE_OFFSET + messages.UPLOAD_HEADER_BYTES
    return memoryview(tag.radio_uplink.link.tx_buffer)[start : messages.MESSAGE_OFFSET + messages.MAX_MESSAGE_BYTES]


def read_clocks(tag: "TagState", age_ms: int) -> "tuple[int, int]":
    """Return the queue clock and the site clock in ms, as they were `age_ms` ago. An unknown site clock is 0."""
    clock = tag.node.clock
    link = tag.radio_uplink.link
    elapsed_ms = clock.ticks_diff(clock.ticks_ms(), link.sync_ticks_ms)
    if elapsed_ms < 0:  # no anchor for half the tick period; after a whole period the difference would look valid
        link.span = 0
    site_ms = link.span and link.span * messages.SPAN_MS + link.site_ms + elapsed_ms - age_ms
    return clock.get_rtc_ms() + tag.queue_state[messages.QUEUE_CLOCK_OFFSET] - age_ms, site_ms
