"""Saves a node's state for its next boot. RTC memory holds a CRC-32, one line of JSON fields, and binary data."""

import io
import json
from binascii import crc32

from ..hal import storage
from ..protocol import messages
from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    from ..hal.hal_types import JsonObject
    from ..viper import Buffer
    from .context import Node

_RTC_MEMORY_BYTES = const(2048)
_CRC_BYTES = const(4)


def save_state(
    node: "Node", fields: "JsonObject", buffers: "list[Buffer]", sleep_duration_ms: int, clock_shift_ms: int = 0
) -> None:
    """Save `fields`, the node's counters and `buffers`. The buffers go to flash if they do not fit RTC memory.

    `clock_shift_ms` converts this boot's ticks to the clock that the saved tick counts refer to.
    """
    fields.update(clock=node.clock.get_deadline(sleep_duration_ms) + clock_shift_ms & messages.TICK_MASK)
    fields.update(wake_rtc=node.clock.get_rtc_ms() + sleep_duration_ms, boot=node.boot_count, sequence=node.sequence)
    fields.update(reset=node.reset_cause, crash=node.crash)
    memory = io.BytesIO()
    memory.write(json.dumps(fields).encode() + b"\n")
    if memory.tell() + sum([len(buffer) for buffer in buffers]) + _CRC_BYTES <= _RTC_MEMORY_BYTES:
        for buffer in buffers:
            memory.write(buffer)
    else:
        with open(storage.RTC_OVERFLOW, "wb") as file:
            for buffer in buffers:
                file.write(buffer)
    node.power.write_rtc_memory(crc32(memory.getvalue()).to_bytes(_CRC_BYTES, "little") + memory.getvalue())


def open_saved_buffers(node: "Node") -> "IO[bytes]":
    """Return a stream of the buffers that were passed to `save_state`."""
    is_in_flash = not node.saved_bytes and storage.get_size(storage.RTC_OVERFLOW) >= 0
    return open(storage.RTC_OVERFLOW, "rb") if is_in_flash else io.BytesIO(node.saved_bytes)


def resave_state(node: "Node") -> None:
    """Write the state that was loaded at boot back to RTC memory. For a restart before the role has restored it."""
    if node.saved_fields:
        save_state(node, node.saved_fields, [node.saved_bytes], 0, node.clock_shift_ms)
