"""Detects the format of dates and times of day, for tables and for current captures."""

import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

# A recording across midnight spans hours in the right day-month order, and about a month in the wrong one.
_MAX_UNAMBIGUOUS_SPAN = pd.Timedelta(days=2)
_MIN_SERIAL_DAY, _MAX_SERIAL_DAY = 25_000, 75_000  # 1968 to 2105
_MAX_SERIAL_STEP_DAYS = 0.005  # about 7 minutes


def may_be_serial_dates(value: float, step: float) -> bool:
    """Return whether times near `value` and `step` apart could be a spreadsheet's serial dates, which count days."""
    return _MIN_SERIAL_DAY < value < _MAX_SERIAL_DAY and 0 < step < _MAX_SERIAL_STEP_DAYS


def _parse_candidates(text: pd.Series, day_first_orders: tuple[bool, ...]) -> list[pd.Series]:
    """Return `text` as UTC timestamps, once for each day-month order that the first cell allows."""

    def parse(date_format: str, is_day_first: bool = False) -> pd.Series:
        return pd.to_datetime(text, format=date_format, dayfirst=is_day_first, utc=True, errors="coerce")

    first_cell = text.iloc[0]
    if first_cell[:4].isdigit():  # after a leading year, the month precedes the day
        day_first_orders = (False,)
        candidates = [parse("ISO8601")]
    else:
        formats = [guess_datetime_format(first_cell, dayfirst=is_day_first) for is_day_first in day_first_orders]
        candidates = [parse(date_format) for date_format in formats if date_format]
    if all(candidate.isna().any() for candidate in candidates):  # infer a format for each cell, which is slow
        candidates = [parse("mixed", is_day_first) for is_day_first in day_first_orders]
    return candidates


def _compute_span(timestamps: pd.Series) -> pd.Timedelta:
    return timestamps.max() - timestamps.min()


def parse_dates(text: pd.Series, is_day_first: bool | None = None) -> pd.Series | None:
    """Return `text` as UTC timestamps, with NaT for a cell that is no date. A bare time of day is on 1970-01-01.

    Unless `is_day_first` is given, the day-month order is the one that gives the shorter span. Return None if the
    order is ambiguous and changes the intervals.
    """
    text = text.str.replace(r"(?<=:\d\d),", ".", regex=True)  # a decimal comma in the seconds
    text = text.str.replace(r"^(?=\d\d?:)", "1970-01-01 ", regex=True)
    with warnings.catch_warnings(action="ignore"):  # pandas warns where a cell contradicts `dayfirst`
        candidates = _parse_candidates(text, (True, False) if is_day_first is None else (is_day_first,))
    complete = sorted((candidate for candidate in candidates if candidate.notna().all()), key=_compute_span)
    if not complete:
        return candidates[0]
    min_span_times, max_span_times = complete[0], complete[-1]
    do_intervals_differ = (max_span_times - min_span_times).nunique() > 1
    return None if do_intervals_differ and _compute_span(min_span_times) > _MAX_UNAMBIGUOUS_SPAN else min_span_times
