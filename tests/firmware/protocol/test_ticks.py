"""Tick arithmetic across the wrap at 2^30."""

from hypothesis import given
from hypothesis import strategies as st

from radiofix_node.protocol.ticks import add_ticks, subtract_ticks


@given(st.integers(0, 2**30 - 1), st.integers(-(2**29), 2**29 - 1), st.integers(0, 3))
def test_subtraction_inverts_addition_and_ignores_the_top_bits(ticks, delta, top_bits):
    later = add_ticks(ticks, delta)
    assert 0 <= later < 2**30
    assert subtract_ticks(later | top_bits << 30, ticks) == delta
