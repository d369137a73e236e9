"""Averages RSSI readings as linear power, in fixed point. Deep fades affect this mean less than a mean in dB."""

import math
from array import array

from ..viper import const, micropython, ptr8, ptr16

POWER_DECADE_DB = 10
_FRACTION_BITS = const(4)
_SCALE = const(1 << _FRACTION_BITS)  # fixed-point steps per RSSI code, which is 0.5 dB
_MAX_DIFFERENCE_CODES = const(64)  # a reading that is weaker than the sum by this much adds nothing
_MAX_READING_COUNT = const(32)


def _convert_to_fixed_db(power_ratio: float) -> int:
    return round(_SCALE * 2 * POWER_DECADE_DB * math.log(power_ratio) / math.log(10))


class PowerAverager:
    """Independent running means. Each slot holds its summed power in dB, and ignores readings after the 32nd.

    The sum of a and b is max(a, b) + 10 log10(1 + 10^(-|a - b| / 10)); the second term is interpolated in a table.
    """

    def __init__(self, slot_count: int) -> None:
        sums = array("H", bytearray(2 * slot_count))
        counts = bytearray(slot_count)
        corrections = bytes(
            [_convert_to_fixed_db(1 + 10 ** (-i / 2 / POWER_DECADE_DB)) for i in range(_MAX_DIFFERENCE_CODES + 2)]
        )
        log_counts = array("H", [_convert_to_fixed_db(count + 1) for count in range(_MAX_READING_COUNT)])
        self._table_refs = sums, counts, corrections, log_counts

    @micropython.viper
    def add_reading(self, slot: int, rssi_code: int, is_first: bool) -> int:
        """Add a reading to `slot`, which `is_first` clears beforehand, and return the slot's mean as an RSSI code."""
        sum_array, count_array, correction_table, log_counts = self._table_refs
        sums = ptr16(sum_array)
        counts = ptr8(count_array)
        corrections = ptr8(correction_table)
        reading = rssi_code * _SCALE
        if is_first:
            sums[slot] = reading
            counts[slot] = 1
        elif counts[slot] < _MAX_READING_COUNT:
            total = sums[slot] if sums[slot] > reading else reading
            difference = 2 * total - sums[slot] - reading
            if difference < _MAX_DIFFERENCE_CODES * _SCALE:
                index = difference >> _FRACTION_BITS
                slope = corrections[index] - corrections[index + 1]
                total += corrections[index] - (slope * (difference & _SCALE - 1) + _SCALE // 2 >> _FRACTION_BITS)
            sums[slot] = total
            counts[slot] = counts[slot] + 1
        mean = sums[slot] - ptr16(log_counts)[counts[slot] - 1] + _SCALE // 2 >> _FRACTION_BITS
        return 0 if mean < 0 else 255 if mean > 255 else mean
