"""Uploads the flash queue between two fixes, one block at a time."""

import os
import random
import struct

from ...hal import storage
from ...protocol import messages
from ...viper import const
from . import flash_queue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .tag_types import TagState

_RESPONSE_TIMEOUT_MS = const(250)
_MAX_ATTEMPTS = const(3)
_FIX_MARGIN_MS = const(450)  # before the next fix: one timeout, and waking early for a beacon cycle
_MAX_BACKOFF_FIXES = const(8)


def _has_time(tag: "TagState", deadline_ms: int) -> bool:
    """Return whether another exchange would end before both `deadline_ms` and the next fix."""
    get_remaining_ms = tag.node.clock.get_remaining_ms
    if tag.scheduler.poll_motion() or get_remaining_ms(deadline_ms) <= 0:
        return False
    return get_remaining_ms(tag.scheduler.next_fix_ms) > _FIX_MARGIN_MS


def _send_request(tag: "TagState", kind: int, size: int, deadline_ms: int) -> bool:
    """Send the `size` bytes in the block buffer, and return whether the host accepted them.

    The response must echo a token that is never used twice, so a replayed one deletes nothing.
    """
    node = tag.node
    message = memoryview(tag.radio_uplink.link.tx_buffer)[messages.MESSAGE_OFFSET :]
    sequence = node.allocate_sequence()  # first, since it may change the boot count
    token = struct.pack("<II", node.boot_count, sequence)
    struct.pack_into(messages.UPLOAD_HEADER, message, 0, kind, token)
    request = bytes(message[: messages.UPLOAD_HEADER_BYTES + size])  # sending encrypts the buffer in place
    for _ in range(_MAX_ATTEMPTS if kind == messages.UPLOAD_BLOCK else 1):  # a repeated clock reading is stale
        tag.uplink.send_message(request)
        response_deadline_ms = node.clock.get_deadline(_RESPONSE_TIMEOUT_MS)
        while response := tag.uplink.receive_message(response_deadline_ms):
            if response[0] == messages.UPLOAD_ACK and len(response) == messages.CHUNK_HEADER_BYTES:
                _, _, echoed_token, is_accepted, _ = struct.unpack(messages.UPLOAD_ACK_FIELDS, response)
                if echoed_token == token:
                    return bool(is_accepted)
        if not _has_time(tag, deadline_ms):
            break
    return False


def upload_blocks(tag: "TagState") -> None:
    """Upload the oldest blocks until the next fix is near or `tag.max_upload_ms` have passed, but at least one.

    A segment is deleted once the host has acknowledged all of it. If the host is serving another tag, or does not
    respond, a random number of calls is skipped.
    """
    state = tag.queue_state
    if state[messages.QUEUE_BACKOFF] or tag.scheduler.survey_fixes:
        state[messages.QUEUE_BACKOFF] = max(state[messages.QUEUE_BACKOFF] - 1, 0)
        return
    buffer = flash_queue.get_block_buffer(tag)
    deadline_ms = tag.node.clock.get_deadline(tag.max_upload_ms)
    tag.scheduler.start_motion_polling()
    tag.radio_uplink.radio.turn_on()  # before the clocks are read, since it takes 45 ms
    struct.pack_into(messages.UPLOAD_CLOCKS, buffer, 0, tag.backlog.session, *flash_queue.read_clocks(tag, 0))
    if not _send_request(tag, messages.UPLOAD_START, messages.UPLOAD_CLOCKS_BYTES, deadline_ms):
        state[messages.QUEUE_BACKOFF] = random.randrange(_MAX_BACKOFF_FIXES)
        return
    for index in flash_queue.list_segments():
        path = flash_queue.get_segment_path(index)
        with open(path, "rb") as file:
            file.seek(state[messages.QUEUE_READ_OFFSET])
            can_send = True
            while size := flash_queue.read_block(file, buffer):
                if not (can_send and _send_request(tag, messages.UPLOAD_BLOCK, size, deadline_ms)):
                    return
                state[messages.QUEUE_READ_OFFSET] = file.tell()
                can_send = _has_time(tag, deadline_ms)
        state[messages.QUEUE_READ_OFFSET] = 0
        os.remove(path)
        if not _has_time(tag, deadline_ms):
            return
    state.clear()
    if storage.get_size(storage.QUEUE) >= 0 and not os.listdir(storage.QUEUE):
        os.rmdir(storage.QUEUE)
