"""The baseline for instruction counts: emlearn's kNN in C, built for RV32 and run in the kernel's emulator."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from radiofix_codegen.model.model_types import Array
from radiofix_codegen.runners.memory_image import CODE_ADDRESS, SCAN_ADDRESS, TABLE_ADDRESS
from radiofix_codegen.runners.rv32 import Rv32Emulator
from radiofix_codegen.runners.rv32_compiler import compile_for_rv32

from ..errors import RadiofixError

NEIGHBOUR_COUNT = 3
MAX_ROWS = 32_767  # emlearn indexes rows in 16 bits
_LABELS_ADDRESS = 0x8000000
_DISTANCES_ADDRESS = 0x9000000
_DISTANCE_ITEM_BYTES = 8  # an EmlNeighborsDistanceItem, which starts with the row's 16-bit index
_MAX_CLASS_COUNT = 10  # the limit of emlearn's majority vote
# The call that a user of emlearn would write. It is linked first, so that it is the entry point.
_CALLER_SOURCE = """#include <eml_neighbors.h>
__attribute__((section(".entry"))) int fix(int16_t *data, int16_t *labels, int16_t *scan, void *distances,
                                           int rows, int anchors, int k) {
    EmlNeighborsModel model = {.n_features = anchors, .n_items = rows, .max_items = rows,
                               .data = data, .labels = labels, .k_neighbors = k};
    int16_t label;
    return eml_neighbors_predict(&model, scan, anchors, distances, rows, &label);
}
"""


def _build_machine_code() -> bytes:
    """Compile the caller and emlearn to a flat RV32 image. Raises RadiofixError if a tool is missing or fails."""
    package = find_spec("emlearn")
    if not package or not package.origin:
        raise RadiofixError("emlearn is not installed; install radiofix with its `bench` extra")
    return compile_for_rv32(_CALLER_SOURCE, {}, [f"-I{Path(package.origin).parent}"])


def count_instructions(fingerprints_dbm: Array, scans_dbm: Array) -> tuple[list[int], Array]:
    """Return the instruction count of each scan's prediction, and the indices of its nearest rows, (scans, k).

    The arguments are whole dB, (rows, anchors) and (scans, anchors). Raises RadiofixError if emlearn cannot run.
    """
    row_count, anchor_count = fingerprints_dbm.shape
    if row_count > MAX_ROWS:
        raise RadiofixError(f"emlearn takes at most {MAX_ROWS:,} rows; the survey has {row_count:,} reference points")
    segments = {
        TABLE_ADDRESS: fingerprints_dbm.astype("<i2").tobytes(),
        _LABELS_ADDRESS: (np.arange(row_count) % _MAX_CLASS_COUNT).astype("<i2").tobytes(),
        SCAN_ADDRESS: bytes(2 * anchor_count),
        _DISTANCES_ADDRESS: bytes(_DISTANCE_ITEM_BYTES * row_count),
    }
    emulator = Rv32Emulator(_build_machine_code(), segments, counting=True)
    k = min(NEIGHBOUR_COUNT, row_count)
    arguments = (TABLE_ADDRESS, _LABELS_ADDRESS, SCAN_ADDRESS, _DISTANCES_ADDRESS, row_count, anchor_count, k)
    counts = []
    nearest_rows = []
    for scan_dbm in scans_dbm:
        emulator.core.mem_write(SCAN_ADDRESS, scan_dbm.astype("<i2").tobytes())
        if status := emulator.call(CODE_ADDRESS, arguments):
            raise RadiofixError(f"emlearn returned error {status}")
        counts.append(emulator.instruction_count)
        sorted_items = emulator.core.mem_read(_DISTANCES_ADDRESS, _DISTANCE_ITEM_BYTES * k)
        nearest_rows.append(np.frombuffer(sorted_items, "<i2")[:: _DISTANCE_ITEM_BYTES // 2])
    return counts, np.array(nearest_rows)
