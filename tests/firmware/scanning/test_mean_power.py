"""The fixed-point mean power against floating point."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from radiofix_node.scanning.mean_power import PowerAverager


@given(st.lists(st.integers(0, 255), min_size=1, max_size=32))
def test_the_mean_is_that_of_the_linear_powers(rssi_codes):
    averager = PowerAverager(1)
    means = [averager.add_reading(0, code, index == 0) for index, code in enumerate(rssi_codes)]
    expected = 20 * math.log10(sum(10 ** (code / 20) for code in rssi_codes) / len(rssi_codes))
    assert means[-1] == pytest.approx(expected, abs=0.8)
