"""Collects a kernel's table arrays, constants and state layout, and the bounds that rule out overflow."""

import math
import struct
from binascii import crc32
from dataclasses import dataclass

import numpy as np

from radiofix_node.positioning import kernel_runner, model_table

from .errors import RadiofixError
from .model.anchor_ids import encode_anchor_id
from .model.model_types import MAX_COORDINATE_M, MAX_EXTENT_M, Array, Model

INT_MAX = 2**31 - 1
MAX_LENGTH_UNITS = 2**14 - 1  # so that a squared distance in the plane fits 30 bits
MAX_VARIANCE = 2**26  # so that the filters' sums of variances cannot overflow
COST_BITS = 7  # an integer cost is -2^7 log2(weight)
COSTS_PER_BIT = 2**COST_BITS
COSTS_PER_NAT = COSTS_PER_BIT / math.log(2)
_Q4_CM_PER_M = 1600
_ORIGIN_ROUNDING_M = 0.02  # covers the rounding of the origin to whole centimetres
_MIN_MULTIPLIER_BITS = 10  # a Scaling's relative error stays near 0.1%
_MAX_MULTIPLIER = 2**15


@dataclass(frozen=True)
class Scaling:
    """A fixed-point multiplication: `(value >> input_shift) * multiplier >> output_shift`."""

    input_shift: int
    multiplier: int
    output_shift: int

    def render(self, expression: str) -> str:
        """Return the kernel source that scales `expression`."""
        value = f"({expression} >> {self.input_shift})" if self.input_shift else f"({expression})"
        return f"{value} * {self.multiplier} >> {self.output_shift}"


class ProgramBuilder:
    """Accumulates the table and the constants of one model's kernel.

    The kernel's length unit, `unit_m`, is the smallest multiple of 1/16 cm in which the site fits MAX_LENGTH_UNITS.
    Raises RadiofixError if the site is too large, or the anchor ids are not sorted and unique.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.persistent_words = kernel_runner.FIX_WORDS
        self.scratch_words = 0
        self.constants: dict[str, int] = {}
        self.bounds: dict[str, int] = {}
        span_m = max(model.extent_m, 2 * model.track_loss_std_m)
        if model.extent_m > 2 * MAX_EXTENT_M or span_m > 4 * MAX_EXTENT_M:
            raise RadiofixError(f"the model spans {span_m:.0f} m; the limit for a site is {MAX_EXTENT_M} m")
        if (max_coordinate_m := np.abs(model.bounds_m).max()) > MAX_COORDINATE_M:
            raise RadiofixError(
                f"a coordinate is {max_coordinate_m:.0f} m; the limit is {MAX_COORDINATE_M} m. Move the origin nearer"
            )
        self.origin_cm = np.rint(model.bounds_m[0] * 100).astype(np.int64)
        self.unit_q4_cm = math.ceil((span_m + _ORIGIN_ROUNDING_M) * _Q4_CM_PER_M / MAX_LENGTH_UNITS)
        self.unit_m = self.unit_q4_cm / _Q4_CM_PER_M

        anchor_ids = [encode_anchor_id(name) for name in model.anchors]
        self._id_bytes = max(map(len, anchor_ids))
        anchor_ids = [anchor_id.ljust(self._id_bytes, b"\0") for anchor_id in anchor_ids]
        if anchor_ids != sorted(set(anchor_ids)):
            raise RadiofixError("the model's anchor ids are repeated or out of order")
        self._data = bytearray(model_table.HEADER_BYTES) + b"".join(anchor_ids)

    def quantise_positions(self, positions_m: Array) -> Array:
        """Convert positions, (..., 2) or (..., 3), to length units from the origin."""
        origin_m = self.origin_cm[: positions_m.shape[-1]] / 100
        positions = np.rint((positions_m - origin_m) / self.unit_m)
        return np.asarray(np.clip(positions, 0, MAX_LENGTH_UNITS), dtype=np.int64)

    def quantise_variance(self, std_m: float) -> int:
        """Return the square of `std_m` in squared length units, limited to MAX_VARIANCE."""
        return min(round((std_m / self.unit_m) ** 2), MAX_VARIANCE)

    def store_array(self, values: Array, dtype: str | None = None) -> int:
        """Append an array to the table, word-aligned, and return its offset in bytes.

        With `dtype`, the values are rounded and converted. Raises RadiofixError if one is out of its range.
        """
        if dtype:
            values = np.rint(values)
            if values.size and not 0 <= values.min() <= values.max() <= min(np.iinfo(dtype).max, INT_MAX):
                raise RadiofixError(f"table values from {values.min()} to {values.max()} overflow {np.dtype(dtype)}")
            values = values.astype(dtype)
        self._data += bytes(-len(self._data) % 4)
        offset = len(self._data)
        self._data += values.tobytes()
        return offset

    def define_constants(self, **constants: int) -> None:
        """Define integer constants. The kernel's source refers to NAME as _NAME."""
        self.constants |= {f"_{name}": int(value) for name, value in constants.items()}

    def reserve_state(self, *names: str, word_count: int = 1) -> None:
        """Reserve state words that persist between fixes, and define each name as the index of its first word.

        The kernel must keep these words non-negative, since 64-bit Viper zero-extends them when it loads them.
        """
        for name in names:
            self.constants[f"_{name}"] = self.persistent_words
            self.persistent_words += word_count

    def reserve_scratch(self, word_count: int) -> int:
        """Reserve words that are valid during one fix, and return their offset in bytes from the kernel's `scratch`."""
        offset = 4 * self.scratch_words
        self.scratch_words += word_count
        return offset

    def check_bound(self, description: str, max_value: float, limit: int = INT_MAX) -> int:
        """Record the maximum of a kernel value over all scans, and return it rounded up.

        Raises RadiofixError if it exceeds `limit`.
        """
        if not max_value <= limit:
            raise RadiofixError(f"{description} could reach {max_value:.3g} and overflow 32-bit arithmetic")
        self.bounds[description] = math.ceil(max_value)
        return self.bounds[description]

    def plan_scaling(self, description: str, factor: float, max_input: float) -> Scaling:
        """Return the fixed-point multiplication by `factor` for inputs up to `max_input`.

        It drops the input's low bits only if the product needs it. Raises RadiofixError if the result could overflow.
        """
        self.check_bound(description, max_input * factor, INT_MAX // 4)
        input_shift = 0
        min_multiplier = 2**_MIN_MULTIPLIER_BITS
        while max_input / 2**input_shift * min_multiplier > INT_MAX and factor * 2**input_shift < min_multiplier / 2:
            input_shift += 1
        max_shifted_input = max_input / 2**input_shift
        max_multiplier = min(INT_MAX / (max_shifted_input + 1) - 1, _MAX_MULTIPLIER)
        spare_bits = math.floor(math.log2(max_multiplier / (factor * 2**input_shift)))
        output_shift = min(max(spare_bits, 0), 30)
        multiplier = round(factor * 2 ** (input_shift + output_shift))
        self.check_bound(f"{description}, while scaling", max_shifted_input * multiplier)
        return Scaling(input_shift, multiplier, output_shift)

    def build_table(self) -> bytes:
        """Return the complete table: header, anchor ids, arrays and CRC-32."""
        data = self._data + bytes(-len(self._data) % 4)
        table_bytes = len(data) + 4
        state_words = self.persistent_words + self.scratch_words
        sizes = len(self.model.anchors), table_bytes, state_words, self.persistent_words, self._id_bytes
        struct.pack_into(model_table.HEADER, data, 0, model_table.MAGIC, model_table.FORMAT_VERSION, *sizes)
        return bytes(data) + struct.pack("<I", crc32(data))
