"""The zone filter's integer geometry, against Shapely, and the range of its state."""

from array import array

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from radiofix_node.positioning import kernel_runner, zone_filter
from radiofix_node.positioning.zones import build_zone_table

MAX_COORDINATE_CM = 10**9
CONCAVE_CORNERS = [(0, 0), (70, 10), (100, 90), (50, 40), (10, 100)]


def make_square(min_cm, max_cm):
    return [min_cm, min_cm, max_cm, min_cm, max_cm, max_cm, min_cm, max_cm]


@given(
    st.sampled_from([3, 100, 5000]),
    st.sampled_from([0, 900_000_000, -900_000_000]),
    st.floats(-20, 120),
    st.floats(-20, 120),
)
def test_the_distance_to_a_concave_zone_agrees_with_shapely(scale, offset_cm, x, y):
    corners_cm = [(offset_cm + scale * a, offset_cm + scale * b) for a, b in CONCAVE_CORNERS]
    table = build_zone_table([["zone", 0, [value for corner in corners_cm for value in corner]]])
    x_cm = offset_cm + round(scale * x)
    y_cm = offset_cm + round(scale * y)
    expected_cm = shapely.Polygon(corners_cm).distance(shapely.Point(x_cm, y_cm))
    distance_cm = zone_filter.compute_zone_distance(table, 0, x_cm, y_cm, 0)
    assert distance_cm == pytest.approx(expected_cm, rel=0.05, abs=2 + scale / 25)


@given(st.integers(0, 300_000), st.integers(-100, 100))
def test_zones_that_share_a_long_oblique_edge_leave_no_gap(x_cm, offset_cm):
    lower = ["lower", 0, [0, -200, 300_000, -200, 300_000, 100_000, 0, 0]]
    upper = ["upper", 0, [0, 0, 300_000, 100_000, 300_000, 100_200, 0, 100_200]]
    assert zone_filter.find_zone(build_zone_table([lower, upper]), x_cm, x_cm // 3 + offset_cm, 0) in (0, 1)


def test_polygons_with_one_name_are_one_zone():
    table = build_zone_table(
        [["a", 0, make_square(0, 100)], ["b", 0, make_square(200, 300)], ["a", 1, make_square(0, 9)]]
    )
    assert zone_filter.find_zone(table, 5, 5, 1) == 0


def test_the_distance_from_a_nested_zone_to_the_outer_one_is_to_its_own_edge():
    table = build_zone_table([["hall", 0, make_square(0, 1000)], ["desk", 0, make_square(400, 600)]])
    assert zone_filter.compute_zone_distance(table, 0, 430, 500, 0) == 30


coordinates_cm = st.integers(-MAX_COORDINATE_CM, MAX_COORDINATE_CM)
intervals_ms = st.integers(-1, kernel_runner.MAX_ELAPSED_MS)


@given(st.lists(st.tuples(coordinates_cm, coordinates_cm, st.integers(0, 2**31 - 1), intervals_ms)))
def test_the_state_fits_32_bits_for_any_fixes(fixes):
    table = build_zone_table([["site", 0, make_square(-MAX_COORDINATE_CM, 0)]])
    state = array("i", [0] * zone_filter.STATE_WORDS)  # raises OverflowError for a larger value
    for x_cm, y_cm, radius_cm, elapsed_ms in fixes:
        zone = zone_filter.update_zone(table, state, kernel_runner.OK, (x_cm, y_cm, 0, 0, radius_cm), elapsed_ms)
        assert zone in (0, zone_filter.NO_ZONE)
