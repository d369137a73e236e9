"""Finds the RSSI columns of a table, and parses their values and non-detection markers."""

import re

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array
from radiofix_node.tracker import MIN_RSSI_DBM, MISSING_MARKERS

from .columns import find_candidates, normalise_column_name
from .options import ReadOptions
from .raw_table import ParsedNumbers, RawTable

_MAX_PLAUSIBLE_DBM = -5
# An implausibly high value is an undeclared marker if it is this fraction of all readings, and of the implausible ones.
_MIN_HIGH_MARKER_FRACTION = 0.01
_MIN_HIGH_MARKER_DOMINANCE = 0.8
# The lowest value is a marker if it is below the sensitivity of receivers, is this fraction of all readings, and is
# this many times as frequent as any other weak value.
_MAX_LOW_MARKER_DBM = -100
_MIN_LOW_MARKER_FRACTION = 0.02
_MIN_LOW_MARKER_RATIO = 5
_MAX_WEAK_DBM = -95
# A column holds RSSI if its median is below the first and few values are implausible, or if it reaches the second.
_MAX_COLUMN_MEDIAN_DBM = -10
_MAX_COLUMN_MINIMUM_DBM = -30
_MAX_IMPLAUSIBLE_FRACTION = 0.1
# Other quantities that can be negative, and so could be mistaken for RSSI.
_OTHER_QUANTITY_NAME = re.compile(
    r"rtt|round ?trip|\b(ftm|tof|heading|yaw|pitch|roll|angle|azimuth|bearing|orientation|direction|theta|"
    r"acc|accel|gyro|mag|temp|temperature|noise|tx|tx ?power|distance|range|altitude)(?![a-z])|"
    r"^(total|sum|mean|average|avg|median|min|max|best|strongest)$"
)
_COUNTER_NAME = re.compile(r"^$|unnamed|index|\bidx\b|id$|^(no|n|row|seq|point|label|building|room)$")


def _parse_column(table: RawTable, column: int, options: ReadOptions) -> ParsedNumbers:
    """Parse `column` as dBm, with NaN for the standard and the declared non-detection markers."""
    values, is_invalid = table.parse_numbers(column)
    values = np.where(np.isin(values, MISSING_MARKERS + options.unheard), np.nan, values)
    if options.positive_rssi:
        values = -np.abs(values)
    return ParsedNumbers(np.where(values < MIN_RSSI_DBM, np.nan, values), is_invalid)


def read_rssi_dbm(table: RawTable, rssi_columns: list[int], options: ReadOptions) -> Array:
    """Return the RSSI with shape (rows, len(rssi_columns)), and NaN for a non-detection.

    Raises RadiofixError for a cell that is not a negative number, and for what seems an undeclared marker near 0 dBm.
    """
    rssi_dbm = np.empty((len(table.cells), len(rssi_columns)), np.float32)
    hint = "use --unheard if it marks no signal, or --positive-rssi if minus signs are left out"
    for index, column in enumerate(rssi_columns):
        rssi_dbm[:, index], is_invalid = _parse_column(table, column, options)
        table.check_cells(column, is_invalid, "which is not an RSSI in dBm")
        table.check_cells(column, rssi_dbm[:, index] > 0, f"but RSSI is negative; {hint}")
    reading_count = int(np.count_nonzero(rssi_dbm <= 0))
    if (marker := _find_high_marker(rssi_dbm, reading_count)) is not None:
        table.reject(f"many readings are exactly {marker:g} dBm; if that marks no signal, use --unheard {marker:g}")
    if (marker := _find_low_marker(rssi_dbm, reading_count)) is not None:
        table.notes.append(f"{marker:g} is read as no signal")
        rssi_dbm[rssi_dbm == marker] = np.nan
    return rssi_dbm


def _find_high_marker(rssi_dbm: Array, reading_count: int) -> float | None:
    """Return an implausibly high value that is too frequent to be an error, such as 0, or None."""
    values, counts = np.unique(rssi_dbm[rssi_dbm > _MAX_PLAUSIBLE_DBM], return_counts=True)
    min_count = max(_MIN_HIGH_MARKER_FRACTION * reading_count, _MIN_HIGH_MARKER_DOMINANCE * int(counts.sum()))
    if len(values) and counts.max() > min_count:
        return float(values[counts.argmax()]) + 0  # adding 0 turns -0.0 into 0.0
    return None


def _find_low_marker(rssi_dbm: Array, reading_count: int) -> float | None:
    """Return the lowest value if it is too frequent to be a measurement, such as -110, or None."""
    values, counts = np.unique(rssi_dbm[rssi_dbm <= _MAX_WEAK_DBM], return_counts=True)
    min_count = max(_MIN_LOW_MARKER_FRACTION * reading_count, _MIN_LOW_MARKER_RATIO * int(counts[1:].max(initial=1)))
    if len(values) and values[0] <= _MAX_LOW_MARKER_DBM and counts[0] > min_count:
        return float(values[0])
    return None


def has_rssi_values(table: RawTable, column: int, options: ReadOptions) -> bool:
    """Return whether the values in `column` look like RSSI in dBm."""
    values, is_invalid = _parse_column(table, column, options)
    values = values[~np.isnan(values) & (values != 0)]
    if len(values) <= is_invalid.sum():
        return False
    # A few implausible values, or one that repeats, are errors to report later. Many distinct ones are not RSSI.
    implausible = values[values > _MAX_PLAUSIBLE_DBM]
    if np.median(values) < _MAX_COLUMN_MEDIAN_DBM and len(implausible) <= _MAX_IMPLAUSIBLE_FRACTION * len(values):
        return True
    return bool(values.min() < _MAX_COLUMN_MINIMUM_DBM and len(set(implausible)) <= 1)


def _has_unsigned_rssi_values(table: RawTable, column: int, options: ReadOptions) -> bool:
    """Return whether the median of `column` would be a typical RSSI if it had a minus sign."""
    median = pd.Series(_parse_column(table, column, options).values).median()
    return bool(np.iinfo(np.int8).min < -median < _MAX_COLUMN_MEDIAN_DBM)


def find_anchor_columns(table: RawTable, options: ReadOptions) -> list[int]:
    """Return the columns of a wide table that hold RSSI, going by both their names and their values.

    Raises RadiofixError if there is none, but one looks like RSSI without its minus sign.
    """
    excluded = table.used_columns.union(find_candidates(table, "x", "y", "z", "time", "floor", "scan"))
    if find_candidates(table, "latitude"):
        excluded.update(find_candidates(table, "longitude", "latitude"))
    anchor_columns: list[int] = []
    unsigned_names = []
    for column, name in enumerate(map(normalise_column_name, table.column_names)):
        is_counter = bool(_COUNTER_NAME.search(name))
        is_other_quantity = bool(_OTHER_QUANTITY_NAME.search(name)) and "rss" not in name
        if column in table.forced_anchor_columns:
            anchor_columns.append(column)
        elif column in excluded or is_other_quantity or (is_counter and (options.positive_rssi or not name)):
            continue
        elif has_rssi_values(table, column, options):
            anchor_columns.append(column)
        elif not anchor_columns and not is_counter and _has_unsigned_rssi_values(table, column, options):
            unsigned_names.append(name)
    if not anchor_columns and unsigned_names:
        hint = f"if {unsigned_names[0]!r} is RSSI without its sign, use --positive-rssi"
        table.reject(f"no column has negative dBm; {hint}")
    # Beside several anchors, a column that is named only "rssi" is a statistic of them.
    generic_columns = find_candidates(table, "rssi")
    named_columns = [column for column in anchor_columns if column not in generic_columns]
    return named_columns if len(named_columns) > 1 else anchor_columns
