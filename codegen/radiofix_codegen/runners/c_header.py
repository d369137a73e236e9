"""Runs an exported C header through its tracker API, as RV32 machine code, and counts its instructions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..c_export.header import HEADER_NAME
from ..model.model_types import Array
from .batch import Batch
from .memory_image import CODE_ADDRESS, RUNTIME_ADDRESS, SCAN_ADDRESS, STATE_ADDRESS
from .rv32 import Rv32Emulator
from .rv32_compiler import compile_for_rv32

CALLER_PATH = Path(__file__).with_name("c_header_caller.c")
# The words that the caller writes for each fix.
RESULT_FIELDS = ("status", "has_position", "is_outside", "x_cm", "y_cm", "z_cm", "radius_cm", "floor", "room_index")
_RESULT_BYTES = 4 * len(RESULT_FIELDS)


def decode_results(data: bytes) -> Array:
    """Return the caller's output as an array of shape (scans, len(RESULT_FIELDS))."""
    return np.frombuffer(data, "<i4").reshape(-1, len(RESULT_FIELDS))


def compile_header(header: str, options: Sequence[str] = ()) -> bytes:
    """Return the RV32 image of the text `header` and its caller, compiled with further gcc `options`."""
    return compile_for_rv32(CALLER_PATH.read_text(), {HEADER_NAME: header}, options)


def get_tracker_bytes(image: bytes) -> int:
    """Return the size of `radiofix_tracker_t`, which the caller puts in the last word of its image."""
    return int.from_bytes(image[-4:], "little")


def run_batch(image: bytes, batch: Batch, counts: list[int] | None = None) -> Array:
    """Run an image from `compile_header`, and return the results, (scans, len(RESULT_FIELDS)).

    Each fix's instruction count, with its calls of `radiofix_add_reading_half_dbm`, is appended to `counts`, if given.
    """
    segments = {
        RUNTIME_ADDRESS: bytes(_RESULT_BYTES),
        SCAN_ADDRESS: bytes(4 + 4 * batch.rssi_codes.shape[1]),
        STATE_ADDRESS: bytes(get_tracker_bytes(image)),
    }
    emulator = Rv32Emulator(image, segments, counting=counts is not None)
    output = bytearray()
    for elapsed_ms, scan in batch.encode_scans():
        emulator.core.mem_write(SCAN_ADDRESS, scan)
        emulator.call(CODE_ADDRESS, (STATE_ADDRESS, SCAN_ADDRESS, elapsed_ms % 2**32, RUNTIME_ADDRESS))
        output += emulator.core.mem_read(RUNTIME_ADDRESS, _RESULT_BYTES)
        if counts is not None:
            counts.append(emulator.instruction_count)
    return decode_results(bytes(output))
