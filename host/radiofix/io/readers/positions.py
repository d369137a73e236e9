"""Parses the coordinate columns of a table, and rejects positions that are probably in error."""

from dataclasses import replace

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import MAX_COORDINATE_M, MAX_EXTENT_M, Array

from ..scans import FloorNames
from .columns import claim_column, find_candidates, find_filled_rows, get_unit_from_name
from .floors import read_floors
from .options import METRES_PER_UNIT, ReadOptions
from .raw_table import RawTable

POSITION_DECIMALS = 4  # of a metre, which removes the rounding noise of a unit conversion
MAX_DEGREES = 180
MAX_EXTENT_DEGREES = 0.05  # about 5 km; as metres, such an extent would be no site
# A position is an outlier if it is further from the median than both of these, and there are few like it.
_OUTLIER_RADIUS_FACTOR = 5  # times the radius that holds `_INLIER_QUANTILE` of the positions
_MIN_OUTLIER_DISTANCE_M = 15
_INLIER_QUANTILE = 0.9
_MIN_POSITIONS_FOR_OUTLIER_TEST = 6


def read_positions_m(table: RawTable, options: ReadOptions) -> Array:
    """Return x, y and z in metres, with shape (rows, 3). z is 0 if the table has none.

    Raises RadiofixError if a coordinate is missing, in degrees, an outlier or out of range.
    """
    x_column = claim_column(table, "x", options)
    y_column = claim_column(table, "y", options)
    if x_column is None and y_column is None and find_candidates(table, "latitude"):
        x_column = claim_column(table, "longitude", options)
        y_column = claim_column(table, "latitude", options)
    if x_column is None or y_column is None:
        missing_axis = "x" if x_column is None else "y"
        table.reject(f"no {missing_axis} column; name the columns with --x and --y, or --room-column")
    _check_not_degrees(table, x_column, y_column, options)
    axis_columns = [x_column, y_column]
    if (z_column := claim_column(table, "z", options)) is not None:
        axis_columns.append(z_column)
    xyz_m = np.zeros((len(table.cells), 3))
    for axis, column in enumerate(axis_columns):
        unit = options.unit or get_unit_from_name(table, "xyz"[axis], column) or "m"
        xyz_m[:, axis] = (table.parse_required_numbers(column) * METRES_PER_UNIT[unit]).round(POSITION_DECIMALS)
    if not options.unit:
        _check_no_outliers(table, xyz_m, axis_columns)
    if (extent_m := np.ptp(xyz_m, axis=0).max()) > MAX_EXTENT_M:
        table.reject(f"the positions span {extent_m:,.0f} m, past the limit of {MAX_EXTENT_M:,} m; check --unit")
    if np.abs(xyz_m).max() > MAX_COORDINATE_M - 2 * MAX_EXTENT_M:
        table.reject(f"coordinates reach the limit of {MAX_COORDINATE_M:,} m; check --unit, or move the origin")
    return xyz_m


def find_positioned_rows(table: RawTable, options: ReadOptions) -> Array:
    """Return a mask of the rows that have an x or a y."""
    return np.asarray(find_filled_rows(table, "x", options) | find_filled_rows(table, "y", options))


def read_optional_positions_m(table: RawTable, options: ReadOptions) -> Array:
    """Return x and y in metres, with shape (rows, 2) and NaN in the rows that have neither.

    Raises RadiofixError if a row has only one of them, and as `read_positions_m` does.
    """
    has_position = find_positioned_rows(table, options)
    if not has_position.any():
        has_position[:] = True  # so that the error names the column or the cell that is missing
    xy_m = np.full((len(table.cells), 2), np.nan)
    xy_m[has_position] = read_positions_m(replace(table, cells=table.cells[has_position]), options)[:, :2]
    return xy_m


def read_waypoints(table: RawTable, options: ReadOptions, known_floor_names: FloorNames) -> Array:
    """Return x and y in metres and the floor number, with shape (rows, 3) and NaN where a cell is empty.

    Raises RadiofixError as `read_optional_positions_m` and `read_floors` do.
    """
    floor = np.full(len(table.cells), np.nan)
    if (has_floor := find_filled_rows(table, "floor", options)).any():
        floor[has_floor], _ = read_floors(replace(table, cells=table.cells[has_floor]), options, known_floor_names)
    return np.c_[read_optional_positions_m(table, options), floor]


def _check_not_degrees(table: RawTable, x_column: int, y_column: int, options: ReadOptions) -> None:
    """Raise RadiofixError if the names or the extent of the columns suggest longitude and latitude."""
    xy = np.c_[table.parse_required_numbers(x_column), table.parse_required_numbers(y_column)]
    is_named_as_degrees = x_column in find_candidates(table, "longitude", "latitude") and not options.unit
    if np.abs(xy).max() <= MAX_DEGREES and (is_named_as_degrees or 0 < np.ptp(xy, axis=0).max() < MAX_EXTENT_DEGREES):
        table.reject("the positions look like degrees of latitude and longitude; give metres with --x, --y and --unit")


def _check_no_outliers(table: RawTable, xyz_m: Array, axis_columns: list[int]) -> None:
    """Raise RadiofixError if a few positions are several site radii from the others, as after a typing error."""
    distinct_m = pd.DataFrame(xyz_m).drop_duplicates().to_numpy()
    if len(distinct_m) < _MIN_POSITIONS_FOR_OUTLIER_TEST:
        return
    centre_m = np.median(distinct_m, axis=0)
    radius_m = np.quantile(np.abs(distinct_m - centre_m).max(axis=1), _INLIER_QUANTILE, method="lower")
    max_distance_m = max(_OUTLIER_RADIUS_FACTOR * radius_m, _MIN_OUTLIER_DISTANCE_M)
    max_outlier_count = 2 + len(distinct_m) // 100  # more distant positions than this are another part of the site
    for axis, column in enumerate(axis_columns):
        is_distant = np.abs(xyz_m[:, axis] - centre_m[axis]) > max_distance_m
        if len(np.unique(xyz_m[is_distant], axis=0)) <= max_outlier_count:
            reason = "far from every other position; correct it, or confirm it with --unit"
            table.check_cells(column, is_distant, reason)
