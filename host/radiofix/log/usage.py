"""The log's size and growth, and the free space on its disk."""

import shutil
from typing import NamedTuple

from .fix_log import FixLog
from .retention import DAY_S
from .schema import to_ms

_MIN_WINDOW_S = 60  # a shorter log gives no usable rate


class DiskUsage(NamedTuple):
    """`growth_bytes_per_day` is before any expiry, and None while the log is too short to estimate it."""

    size_bytes: int
    fix_count: int
    growth_bytes_per_day: float | None
    free_bytes: int


def measure_usage(log: FixLog, now_s: float) -> DiskUsage:
    """Return the log's disk usage. Growth is the rate of fixes in the day before `now_s`, times their mean size."""
    page_bytes = log.query_value("PRAGMA page_size")
    page_count = log.query_value("PRAGMA page_count")
    fix_count = log.query_value("SELECT count(*) FROM records")
    span_s = log.get_time_span_s()
    window_s = min(now_s - span_s[0], DAY_S) if span_s else 0
    growth_bytes_per_day = None
    if window_s >= _MIN_WINDOW_S:
        # Each table and index has a root page, however empty it is; one of them holds fixes.
        fixed_page_count = log.query_value("SELECT count(*) FROM sqlite_schema WHERE rootpage > 0")
        data_page_count = page_count - log.query_value("PRAGMA freelist_count") - fixed_page_count
        recent_count = log.query_value(
            "SELECT count(*) FROM streams CROSS JOIN records ON stream = id WHERE t_ms >= ?", to_ms(now_s - DAY_S)
        )
        growth_bytes_per_day = data_page_count * page_bytes / fix_count * recent_count * DAY_S / window_s
    return DiskUsage(page_count * page_bytes, fix_count, growth_bytes_per_day, shutil.disk_usage(log.path).free)
