"""Reads scans and positions as arrays, for periods that are too long to read as `Fix` objects."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from radiofix_codegen.model.model_types import Array
from radiofix_node.positioning import kernel_runner

from ..io.scans import ODOMETRY_COLUMNS
from . import packing
from .errors import ColumnTypes
from .fix_log import FixLog
from .schema import to_ms

_SCAN_TYPES: ColumnTypes = (int, int, int, int, int, int | float, str, *[int | float | None] * 3)
_ODOMETRY_SQL = ", ".join(
    f"iif(more NOTNULL AND json_valid(more), json_extract(more, '$.odometry.{name}'), NULL)"
    for name in ODOMETRY_COLUMNS
)


class ScanBatch(NamedTuple):
    """Consecutive scans. `rssi_dbm` has shape (scans, anchors), with NaN for no reading.

    `odometry_m` is as in `Scans`, and the others have shape (scans,).
    """

    stream: Array
    node: Array
    session: Array
    number: Array
    time_s: Array
    next_s: Array
    rssi_dbm: Array
    odometry_m: Array


def map_anchor_columns(log: FixLog, names: Sequence[str], names_by_number: Mapping[int, str]) -> Array:
    """Return each stored anchor id's index in `names`, or -1.

    Our own anchors are matched through `names_by_number`, since the log may have them under later names.
    """
    rows = list(log.query_rows("anchors", (int, str, int | None), "SELECT id, name, number FROM anchors WHERE id > 0"))
    indices = {name: index for index, name in enumerate(names)}
    columns = np.full(max((anchor_id for anchor_id, _, _ in rows), default=0) + 1, -1)
    for anchor_id, name, number in rows:
        columns[anchor_id] = indices.get(names_by_number.get(number, name), -1)
    return columns


def read_scans(
    log: FixLog,
    columns: Array,
    column_count: int,
    batch_size: int,
    start_s: float,
    end_s: float,
    node: int | None = None,
) -> Iterator[ScanBatch]:
    """Yield a period's scans by node, session and time. `columns` comes from `map_anchor_columns`."""
    query = f"""SELECT stream, node, session, number, t_ms, next_s, scan, {_ODOMETRY_SQL}
        FROM streams CROSS JOIN records ON stream = id
        WHERE last_ms >= ?1 AND t_ms BETWEEN ?1 AND ?2 AND coalesce(node = ?3, 1) ORDER BY node, session, t_ms"""
    rows = log.query_rows("records", _SCAN_TYPES, query, to_ms(start_s), to_ms(end_s), node)
    for batch in itertools.batched(rows, batch_size, strict=False):
        *number_columns, packed, dx_m, dy_m, travel_m = zip(*batch, strict=True)
        streams, nodes, sessions, numbers, times_ms, next_s = map(np.array, number_columns)
        rssi_dbm = packing.unpack_scans(log.path, packed, columns, column_count)
        odometry_m = np.array([dx_m, dy_m, travel_m], float).T
        odometry_m[1:][(np.diff(numbers) != 1) | (np.diff(streams) != 0)] = np.nan  # a lost fix held part of the motion
        yield ScanBatch(streams, nodes, sessions, numbers, times_ms / 1000, next_s, rssi_dbm, odometry_m)


def sample_positions(log: FixLog, node: int, start_ms: int, end_ms: int, step_ms: int) -> Array:
    """Return the node's position at every `step_ms` of a period, so that a year costs no more than a day.

    The shape is (samples, 4): time in ms, x and y in m, and floor, in time order. Each sample is the last fix
    before it, and is omitted unless that is `ok`.
    """
    query = """WITH RECURSIVE samples(at) AS (SELECT ?2 UNION ALL SELECT at + ?4 FROM samples WHERE at + ?4 <= ?3)
        SELECT at, x_cm / 100.0, y_cm / 100.0, floor FROM samples CROSS JOIN records ON stream = ?1
        AND t_ms = (SELECT max(t_ms) FROM records WHERE stream = ?1 AND t_ms <= at)
        WHERE flags = ?5 AND x_cm IS NOT NULL"""
    spans_query = """SELECT id, max(first_ms, ?1), min(last_ms, ?2) FROM streams
        WHERE node = ?3 AND last_ms >= ?1 AND first_ms <= ?2"""
    rows: list[tuple[int, float, float, int]] = []
    for span in log.query_rows("streams", (int, int, int), spans_query, start_ms, end_ms, node):
        rows += log.query_rows("records", (int, float, float, int), query, *span, step_ms, kernel_runner.OK)
    return np.array(sorted(rows), float).reshape(-1, 4)
