"""Runs a model's odometry kernel after its main kernel. A tag loads this module when it is first given odometry."""

import math
import sys
from array import array

from ..viper import const
from .kernel_runner import import_generated

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .kernel_runner import Kernel

# The kinds of input for one fix.
NO_INPUT, DISPLACEMENT, DISTANCE = 0, 1, 2
# What the filter did with the input, and the names that `Fix.odometry` has for it.
UNUSED, USED, IGNORED = 0, 1, 2
USAGES = (None, "used", "ignored")
# The indices of the first words after the model's state: three inputs, the main kernel's status, and three outputs.
# A distance is in INPUT_X_MM. The heading is scale * (cos, sin) in Q15, and zero while it is unknown.
KIND, INPUT_X_MM, INPUT_Y_MM, UNAIDED_STATUS, USAGE, HEADING_X, HEADING_Y = 0, 1, 2, 3, 4, 5, 6
INPUT_WORD_COUNT = 3
OUTPUT_WORD_COUNT = 3
INTERFACE_WORD_COUNT = 7
BIAS = 0x800000  # is added to each signed word, since 64-bit Viper zero-extends the words that it loads
HEADING_SCALE = 32768
MAX_MOVE_M = 1000  # of one displacement or distance; a larger value has the wrong unit, or is no measurement
MAX_MOVE_MM = 1_000_000
MAX_TOTAL_MM = 4_000_000  # the range of the kernel's input for one fix
KERNEL_FILE = "fusion.mpy"
# A record's entry for odometry holds its kind, its usage, x and y in mm, and the heading.
ENTRY_FIELDS = "<BBiih"
HEADING_STEPS_PER_RAD = 10_000
UNKNOWN_HEADING = 0x7FFF
_MAX_QUOTED_CHARS = const(40)


def convert_to_mm(name: str, length_m: "Any", min_m: int = -MAX_MOVE_M) -> int:
    """Return `length_m` in whole mm. Raises ValueError, with `name`, unless it is from `min_m` to MAX_MOVE_M."""
    if type(length_m) not in (int, float) or not min_m <= length_m <= MAX_MOVE_M:  # NaN fails every comparison
        text = repr(length_m)[:_MAX_QUOTED_CHARS]
        raise ValueError("%s is %s; expected metres from %d to %d" % (name, text, min_m, MAX_MOVE_M))
    length_mm: int = round(1000 * length_m)
    return length_mm


def parse_input(displacement: "Any", distance: "Any") -> "tuple[int, int, int]":
    """Return the kind, x and y in mm for a pair of metres and a distance in metres, either of which may be None.

    A displacement takes precedence. Raises ValueError for an invalid argument.
    """
    distance_mm = 0 if distance is None else convert_to_mm("distance", distance, 0)
    if displacement is None:
        return NO_INPUT if distance is None else DISTANCE, distance_mm, 0
    if not isinstance(displacement, (tuple, list)) or len(displacement) != 2:
        text = repr(displacement)[:_MAX_QUOTED_CHARS]
        raise ValueError("displacement is %s; expected (dx, dy) in metres, or None" % text)
    return DISPLACEMENT, convert_to_mm("dx", displacement[0]), convert_to_mm("dy", displacement[1])


def limit_length(length_mm: int) -> int:
    """Return `length_mm`, limited to MAX_TOTAL_MM either way."""
    return min(max(length_mm, -MAX_TOTAL_MM), MAX_TOTAL_MM)


class Odometry:
    """Makes each fix of `kernel` also run the generated odometry `module`. It extends `kernel.state`."""

    def __init__(self, kernel: "Kernel", module: "Any") -> None:
        self._offset = kernel.table.state_words
        self._state = kernel.state = array("i", bytearray(kernel.state) + bytearray(4 * module.WORD_COUNT))
        self.persistent_words = memoryview(self._state)[self._offset : self._offset + module.PERSISTENT_WORD_COUNT]
        self._unaided_step = kernel.step
        self._fused_step = module.step
        kernel.step = self._run_kernels

    def set_input(self, kind: int, x_mm: int, y_mm: int) -> None:
        """Set the motion from the previous fix to the next. Each length must be within MAX_TOTAL_MM."""
        words = self.persistent_words
        words[KIND] = kind
        words[INPUT_X_MM] = x_mm + BIAS
        words[INPUT_Y_MM] = y_mm + BIAS

    def _run_kernels(self, table: "Any", elapsed_ms: int, scan: "Any", state: "Any") -> int:
        self.persistent_words[UNAIDED_STATUS] = self._unaided_step(table, elapsed_ms, scan, state)
        status: int = self._fused_step(table, elapsed_ms, scan, state)
        return status

    def get_output(self) -> "tuple[int, int, int]":
        """Return the last fix's usage, and its heading's x and y without the bias."""
        words = self.persistent_words
        return words[USAGE], words[HEADING_X] - BIAS, words[HEADING_Y] - BIAS


def load_odometry(kernel: "Kernel", directory: str) -> "Odometry | None":
    """Attach the odometry kernel in `directory` to `kernel`. Return None if the model has none, or it does not fit."""
    model_id = kernel.table.model_id
    try:
        if model_id != import_generated(directory, "fusion").MODEL_ID:  # another model's, from the import cache
            del sys.modules["fusion"]
        module = import_generated(directory, "fusion")
        return Odometry(kernel, module) if model_id == module.MODEL_ID else None
    except (ImportError, ValueError, MemoryError):
        return None


def annotate_fix(fix: "Any", usage: int, heading_x: int, heading_y: int) -> None:
    """Set the `odometry` and `heading` of a `Fix` from the result of `Odometry.get_output`."""
    fix.odometry = USAGES[usage]
    if heading_x or heading_y:
        fix.heading = math.atan2(heading_y, heading_x)
