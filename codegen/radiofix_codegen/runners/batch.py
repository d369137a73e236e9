"""The input and output format of every runner."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import FIX_WORDS

from ..model.model_types import RSSI_DBM_BY_CODE, Array

# A row of results holds the fix's words, indexed by kernel_runner.X_CM and so on, followed by its status.
STATUS_COLUMN = FIX_WORDS
RESULT_WORDS = FIX_WORDS + 1
# A batch with odometry has these columns too: the outputs of `Odometry.get_output`.
USAGE_COLUMN, HEADING_X_COLUMN, HEADING_Y_COLUMN = range(RESULT_WORDS, RESULT_WORDS + odometry.OUTPUT_WORD_COUNT)
FUSED_RESULT_WORDS = RESULT_WORDS + odometry.OUTPUT_WORD_COUNT


@dataclass(frozen=True)
class Batch:
    """Scans in the order in which the kernel processes them."""

    rssi_codes: Array  # (scans, anchors); -1 for a non-detection
    elapsed_ms: Array  # (scans,): the time since the previous scan; RESET_ELAPSED_MS where a run starts
    odometry_inputs: Array | None = None  # (scans, 3): the arguments of `Odometry.set_input`

    def __len__(self) -> int:
        return len(self.rssi_codes)

    @property
    def rssi_dbm(self) -> Array:
        """The RSSI, (scans, anchors), with NaN for a non-detection."""
        decoded_dbm: Array = RSSI_DBM_BY_CODE[self.rssi_codes]
        rssi_dbm: Array = np.where(self.rssi_codes < 0, np.nan, decoded_dbm)
        return rssi_dbm.astype(np.float32)

    def select_rows(self, rows: Array | slice) -> Batch:
        """Return the scans at the indices `rows`, with their elapsed times unchanged."""
        odometry_inputs = None if self.odometry_inputs is None else self.odometry_inputs[rows]
        return Batch(self.rssi_codes[rows], self.elapsed_ms[rows], odometry_inputs)

    def head(self, count: int) -> Batch:
        """Return the first `count` scans."""
        return self.select_rows(slice(count))

    def encode_scans(self) -> Iterator[tuple[int, bytes]]:
        """Yield each scan's elapsed time in ms, and its bytes in the layout of `Kernel.scan`."""
        rows, anchors = np.nonzero(self.rssi_codes >= 0)
        pairs = np.c_[anchors, self.rssi_codes[rows, anchors]].astype("<u2").tobytes()
        reading_counts = np.bincount(rows, minlength=len(self)).tolist()
        start = 0
        for elapsed_ms, reading_count in zip(self.elapsed_ms.tolist(), reading_counts, strict=True):
            end = start + 4 * reading_count
            yield elapsed_ms, struct.pack("<H", reading_count) + pairs[start:end]
            start = end

    def encode_odometry(self, bias: int = 0) -> list[bytes]:
        """Return each scan's odometry words, with `bias` added to the lengths. They are empty without odometry."""
        if self.odometry_inputs is None:
            return [b""] * len(self)
        return [words.tobytes() for words in (self.odometry_inputs + np.array([0, bias, bias])).astype("<i4")]

    def encode_records(self) -> bytes:
        """Return the stream that the firmware's `replay_scans` reads or, with odometry, `replay_fused_scans`."""
        records = zip(self.encode_odometry(), self.encode_scans(), strict=True)
        return b"".join(inputs + struct.pack("<ii", step_ms, len(scan)) + scan for inputs, (step_ms, scan) in records)

    @property
    def result_word_count(self) -> int:
        """The width of the results."""
        return RESULT_WORDS if self.odometry_inputs is None else FUSED_RESULT_WORDS

    def decode_results(self, data: bytes) -> Array:
        """Return a runner's output as an array of shape (scans, `result_word_count`)."""
        results = np.frombuffer(data, "<i4").reshape(-1, self.result_word_count).copy()
        results[:, HEADING_X_COLUMN:] -= odometry.BIAS
        return results
