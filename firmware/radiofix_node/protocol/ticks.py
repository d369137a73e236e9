"""Arithmetic on tick counts for Viper functions, where a call of `time.ticks_diff` costs 50 times as much.

The build inlines these functions, so no node loads this module. In bytecode their intermediate values could allocate.
"""

from ..viper import inline
from .messages import TICK_MASK

HALF_PERIOD = (TICK_MASK >> 1) + 1


@inline
def add_ticks(ticks: int, delta: int) -> int:
    """Return the tick count `ticks` plus `delta`, as `time.ticks_add` does."""
    return ticks + delta & TICK_MASK


@inline
def subtract_ticks(later: int, earlier: int) -> int:
    """Return the signed difference of two tick counts, as `time.ticks_diff` does. Bits above the 30th are ignored."""
    return (later - earlier + HALF_PERIOD & TICK_MASK) - HALF_PERIOD
