"""Runs a generated kernel, and owns its buffers. A fix is one call and allocates nothing."""

import sys
from array import array

from ..hal import storage
from .model_table import Table, TableError, read_table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The statuses that `Kernel.compute_fix` returns.
OK, COASTING, DOUBTFUL, UNKNOWN = 0, 1, 2, 3
STATUSES = ("ok", "coasting", "doubtful", "unknown")
STATUS_MASK = 3
OUTSIDE = 4  # a flag on DOUBTFUL: the scan fits the site's surroundings better than the site
# The indices of the last fix in `Kernel.state`. These words are undefined after UNKNOWN.
X_CM, Y_CM, Z_CM, FLOOR, RADIUS_CM, STATIONARY_MS = 0, 1, 2, 3, 4, 5
FIX_WORDS = 6
RESET_ELAPSED_MS = -1  # an elapsed time that resets the kernel's filter
MAX_ELAPSED_MS = 2**29
RSSI_CODE_AT_0_DBM = 255  # an RSSI code is one byte in steps of 0.5 dB, so 0 is -127.5 dBm


def encode_rssi(rssi_dbm: float) -> int:
    """Return the nearest RSSI code. Values above 0 dBm, which adjacent boards can measure, are clamped."""
    return min(max(round(2 * rssi_dbm) + RSSI_CODE_AT_0_DBM, 0), RSSI_CODE_AT_0_DBM)


class Kernel:
    """A generated `module` with its `table` and filter state. Raises TableError if the two do not match."""

    def __init__(self, table: Table, module: "Any") -> None:
        if table.model_id != module.MODEL_ID:
            raise TableError("kernel was made for another table")
        self.table = table
        self.step = module.step  # odometry replaces it
        # A count, then (anchor index, RSSI code) for each detected anchor, with each anchor at most once.
        self.scan = array("H", bytearray(2 + 4 * table.anchor_count))
        self.state = array("i", bytearray(4 * table.state_words))

    def add_reading(self, anchor_index: int, rssi_code: int) -> None:
        """Add a reading to the next scan, replacing any earlier one of that anchor. One out of range is ignored."""
        if 0 <= anchor_index < self.table.anchor_count and 0 <= rssi_code <= RSSI_CODE_AT_0_DBM:
            scan = self.scan
            index = 1
            end = 1 + 2 * scan[0]
            while index < end and scan[index] != anchor_index:
                index += 2
            scan[index] = anchor_index
            scan[index + 1] = rssi_code
            if index == end:
                scan[0] += 1

    def compute_fix(self, elapsed_ms: int) -> int:
        """Process and clear the scan, taken `elapsed_ms` after the previous one, and return the status."""
        status: int = self.step(self.table.data, elapsed_ms, self.scan, self.state)
        self.scan[0] = 0
        return status


def import_generated(directory: str, name: str) -> "Any":
    """Import the generated module `name` from `directory`, or from the import cache."""
    sys.path.insert(0, directory)
    try:
        return __import__(name)
    finally:
        sys.path.pop(0)


def load_kernel(directory: str) -> Kernel:
    """Load the table and the kernel in `directory`. Raises TableError if they are corrupt or do not match."""
    module = import_generated(directory, "kernel")  # first, so that the table reuses its machine code's heap block
    table = read_table(directory + "/" + storage.TABLE)
    # Another model's module is evicted from the import cache. This model's is reused, since an Xtensa chip never
    # frees machine code.
    if table.model_id != module.MODEL_ID:
        sys.modules.pop("kernel", None)
        module = import_generated(directory, "kernel")
    return Kernel(table, module)
