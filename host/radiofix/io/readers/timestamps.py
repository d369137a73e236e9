"""Parses a table's time column as seconds, inferring the unit of numeric timestamps."""

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array

from ..scans import MAX_TIME_S, order_by_time
from . import columns
from .dates import may_be_serial_dates, parse_dates
from .options import SECONDS_PER_UNIT, ReadOptions
from .raw_table import TYPE_SAMPLE_ROWS, RawTable

_MIN_UNIX_TIME_S, _MAX_UNIX_TIME_S = 9e8, 4e9  # 1998 to 2096
_MIN_SCAN_INTERVAL_S = 0.005  # no radio scans faster
# The unit that a numeric step between two scans implies. Steps between the first two limits are ambiguous.
_MAX_STEP_IN_S = 100
_MIN_STEP_IN_MS = 450
_MIN_STEP_IN_US = 90_000
_MIN_STEP_IN_NS = 90_000_000
_MIN_PACKET_STEP_IN_MS = 20  # where each packet has its own timestamp
_MAX_WHOLE_MINUTE_STEP_S = 3600
_WHOLE_MINUTE_TOLERANCE_S = 2
_MIN_TIED_FRACTION = 0.3  # of consecutive scans with equal timestamps, from which the clock counts as coarse
_MAX_RESOLUTION_S = 2.0  # a coarser clock is of no use for tracking


def _read_dates_s(table: RawTable, column: int, text: pd.Series) -> Array:
    """Return the dates in `text`, which comes from `column`, as Unix time in seconds."""
    dates = parse_dates(text)
    if dates is None:
        table.reject(f"day and month in column {table.quote_name(column)} could be swapped; write dates as 2026-03-31")
    table.check_cells(column, dates.isna(), "which is neither a number nor a date like 2026-03-31 14:05:09")
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds())


def compute_median_step(values: Array, series_ids: Array) -> float:
    """Return the median non-zero time step within each series, in the unit of `values`; 0 if there is none."""
    order = order_by_time(values, series_ids)
    steps = pd.Series(values[order]).groupby(series_ids[order]).diff().abs()
    return float(steps[steps > 0].median()) if (steps > 0).any() else 0.0


def _is_plausible_scan_interval(step_s: float) -> bool:
    """Return whether `step_s` is 0, a common scan interval, or close to a whole number of minutes."""
    distance_to_minute_s = abs(step_s - 60 * round(step_s / 60))
    is_whole_minutes = 1 < step_s <= _MAX_WHOLE_MINUTE_STEP_S and distance_to_minute_s < _WHOLE_MINUTE_TOLERANCE_S
    return step_s == 0 or _MIN_SCAN_INTERVAL_S <= step_s < _MAX_STEP_IN_S or is_whole_minutes


def _infer_unit(step: float, magnitude: float, has_packet_timestamps: bool) -> str | None:
    """Return the unit of timestamps with a median `step` and a median absolute value `magnitude`; None if ambiguous."""
    for unit in ("s", "ms", "us", "ns"):
        step_s = step * SECONDS_PER_UNIT[unit]
        is_unix_time = _MIN_UNIX_TIME_S < magnitude * SECONDS_PER_UNIT[unit] < _MAX_UNIX_TIME_S
        if is_unix_time and (step_s < _MIN_STEP_IN_MS or _is_plausible_scan_interval(step_s)):
            return unit
    is_time_of_day = magnitude < 1 and 0 < step < _MIN_SCAN_INTERVAL_S  # a spreadsheet stores it as a fraction of a day
    if is_time_of_day or may_be_serial_dates(magnitude, step):
        return "days"
    if step >= _MIN_STEP_IN_US:
        return "ns" if step >= _MIN_STEP_IN_NS else "us"
    if has_packet_timestamps and step >= _MIN_PACKET_STEP_IN_MS:
        return "ms"
    if step < 1 or _is_plausible_scan_interval(step):
        return "s"
    return "ms" if step >= _MIN_STEP_IN_MS else None


def _infer_scan_unit(values: Array, track_ids: Array) -> str | None:
    """Infer the unit in a table with one scan in each row."""
    step = compute_median_step(values, track_ids)
    return _infer_unit(step, abs(float(np.median(values))), has_packet_timestamps=False)


def _infer_packet_unit(values: Array, track_ids: Array, anchor_ids: Array) -> str | None:
    """Infer the unit in a packet log, from the step between consecutive packets of one anchor."""
    series_ids = track_ids * (anchor_ids.max() + 1) + anchor_ids
    step = compute_median_step(values, series_ids)
    step_across_anchors = compute_median_step(np.sort(values), np.zeros(len(values)))
    has_packet_timestamps = (
        step_across_anchors < step / 4 and len(np.unique(values)) > len(values) / 2 and len(np.unique(series_ids)) > 2
    )
    return _infer_unit(step, float(np.median(np.abs(values))), has_packet_timestamps)


def read_times_s(table: RawTable, options: ReadOptions, track_ids: Array, anchor_ids: Array | None) -> Array | None:
    """Return each row's time in seconds, or None without a time column. `anchor_ids` is given for a packet log.

    All arrays have shape (rows,). Raises RadiofixError if a time is missing, out of range or ambiguous.
    """
    candidates = columns.find_candidates(table, "time")
    column_by_name = {columns.normalise_column_name(table.column_names[column]): column for column in candidates}
    if column_by_name.keys() == {"date", "time"} and not options.time:
        table.used_columns.update(column_by_name.values())
        dates = table.get_text(column_by_name["date"]).str.removesuffix(" 00:00:00")
        return _read_dates_s(table, column_by_name["date"], dates + " " + table.get_text(column_by_name["time"]))
    column = columns.claim_column(table, "time", options)
    if column is None or table.is_empty(column):
        return None
    cells = table.cells[column]
    if cells.dtype.kind in "Mm":  # a DataFrame's datetimes or timedeltas
        table.check_cells(column, cells.isna(), "where a time is needed")
        return np.asarray((cells - cells.iloc[0]).dt.total_seconds())
    if table.parse_numbers(column, TYPE_SAMPLE_ROWS).is_invalid.mean() > 0.5:
        return _read_dates_s(table, column, table.get_text(column))
    return _read_numeric_times_s(table, column, options, track_ids, anchor_ids)


def _read_numeric_times_s(
    table: RawTable, column: int, options: ReadOptions, track_ids: Array, anchor_ids: Array | None
) -> Array:
    """Convert `column` to seconds, with the unit from the options, else from its name, else from its values."""
    values = table.parse_required_numbers(column)
    range_reason = f"but a time is at most {MAX_TIME_S:g} s"
    table.check_cells(column, np.abs(values) > MAX_TIME_S / SECONDS_PER_UNIT["ns"], range_reason)
    column_name = columns.normalise_column_name(table.column_names[column])
    unit_word = columns.get_unit_from_name(table, "time", column) or column_name
    unit = options.time_unit or columns.TIME_UNIT_BY_WORD.get(unit_word)
    if not unit and anchor_ids is None:
        unit = _infer_scan_unit(values, track_ids)
    elif not unit and anchor_ids is not None:
        unit = _infer_packet_unit(values, track_ids, anchor_ids)
    if not unit:
        table.reject(f"column {table.quote_name(column)} could be seconds or milliseconds; say which with --time-unit")
    if unit != "s":
        table.notes.append(f"times are in {unit}" if options.time_unit else f"times are in {unit} (see --time-unit)")
    time_s = values * SECONDS_PER_UNIT[unit]
    table.check_cells(column, np.abs(time_s) > MAX_TIME_S, range_reason)
    return np.asarray(time_s.round(2) if unit == "days" else time_s)  # a serial day has few decimals


def spread_tied_times(time_s: Array, track_ids: Array) -> Array | None:
    """Return `time_s` with scans that share a timestamp spread evenly over the clock's resolution.

    Return None if the clock is too coarse for tracking.
    """
    frame = pd.DataFrame({"track": track_ids, "time_s": time_s}).iloc[order_by_time(time_s, track_ids)]
    steps_s = frame.groupby("track").time_s.diff().dropna()
    if len(steps_s) < 2 or (steps_s == 0).mean() < _MIN_TIED_FRACTION:
        return time_s
    resolution_s = compute_median_step(time_s, track_ids)
    if not 0 < resolution_s <= _MAX_RESOLUTION_S:
        return None
    ties = frame.groupby(["track", "time_s"]).time_s
    return np.asarray((frame.time_s + resolution_s * ties.cumcount() / ties.transform("size")).sort_index())
