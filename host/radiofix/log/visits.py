"""Stores the visits that were derived from fixes: a cache while those fixes exist, and the only record afterwards.

Visits are derived in blocks of one hour, and a segment belongs to the block in which it ends. For each node,
the segments that end before `derived_ms` are up to date. Those that end before `frozen_ms` are never derived again,
because fixes that they came from have expired.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from .database import LogDatabase
from .errors import ColumnTypes, DamagedLogError
from .schema import MAX_TIME_MS

BLOCK_MS = 3_600_000
_SEGMENT_TYPES: ColumnTypes = (int, int, str, str | None, int)


class VisitState(StrEnum):
    """Where a tag was. Unobserved time is not stored: it is what lies between segments."""

    ROOM = "room"
    NO_ZONE = "no zone"
    OUTSIDE = "outside"
    UNOBSERVED = "unobserved"


class Segment(NamedTuple):
    """The part of a visit that ends in one block. An observation up to `deadline_ms` continues it without a gap."""

    start_ms: int
    end_ms: int
    state: VisitState
    zone: str | None
    deadline_ms: int


def get_block_start_ms(time_ms: int) -> int:
    """Return the start of the block that contains `time_ms`."""
    return time_ms - time_ms % BLOCK_MS


def get_derived_ms(log: LogDatabase, node: int, rule_id: int) -> int:
    """Return the time before which the node's stored segments are valid under the rule `rule_id`."""
    query = "SELECT iif(rule_id = ?, derived_ms, frozen_ms) FROM visit_progress WHERE node = ?"
    rows = list(log.query_rows("visit_progress", (int,), query, rule_id, node))
    return rows[0][0] if rows else -MAX_TIME_MS


def get_revision(log: LogDatabase, node: int) -> object:
    """Return a value that changes whenever a fix of `node` is added or removed."""
    streams = log.database.execute("SELECT first_ms, edges FROM streams WHERE node = ?", (node,)).fetchall()
    return streams, log.query_value("SELECT count(*) FROM erasures")


def read_segments(
    log: LogDatabase, node: int, from_ms: int, before_ms: int, max_count: int = -1, newest_first: bool = False
) -> list[Segment]:
    """Return up to `max_count` of the node's segments with from_ms <= end_ms < before_ms. Raises DamagedLogError."""
    order = "DESC" if newest_first else "ASC"
    query = f"""SELECT start_ms, end_ms, state, zone, deadline_ms FROM visits WHERE node = ? AND end_ms >= ?
        AND end_ms < ? ORDER BY end_ms {order}, start_ms {order}, rowid {order} LIMIT ?"""
    segments = []
    rows = log.query_rows("visits", _SEGMENT_TYPES, query, node, from_ms, before_ms, max_count)
    for start_ms, end_ms, state, zone, deadline_ms in rows:
        if state not in VisitState or not -MAX_TIME_MS < start_ms <= end_ms:
            raise DamagedLogError(log.path, f"a visit of node {node} has an invalid state or start")
        segments.append(Segment(start_ms, end_ms, VisitState(state), zone, deadline_ms))
    return segments


def insert_segments(log: LogDatabase, node: int, segments: Iterable[Segment]) -> None:
    """Add `segments` to the current transaction."""
    for segment in segments:
        log.database.execute("INSERT INTO visits VALUES (?, ?, ?, ?, ?, ?)", (node, *segment))


def store_block(log: LogDatabase, node: int, rule_id: int, segments: Iterable[Segment], block_end_ms: int) -> None:
    """Store the segments of the node's first block that was not up to date, in place of all outdated ones."""
    derived_ms = get_derived_ms(log, node, rule_id)
    log.database.execute("DELETE FROM visits WHERE node = ? AND end_ms >= ?", (node, derived_ms))
    insert_segments(log, node, segments)
    log.database.execute(
        "INSERT INTO visit_progress VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET derived_ms = ?3, rule_id = ?4",
        (node, -MAX_TIME_MS, block_end_ms, rule_id),
    )


def invalidate(log: LogDatabase, node: int, time_ms: int) -> None:
    """Mark the node's segments as outdated from the block of `time_ms` on, other than the frozen ones."""
    log.database.execute(
        "UPDATE visit_progress SET derived_ms = max(frozen_ms, ?2) WHERE node = ?1 AND derived_ms > ?2",
        (node, get_block_start_ms(time_ms)),
    )


def freeze(log: LogDatabase, node: int, time_ms: int) -> None:
    """Freeze the node's segments up to the end of the block of `time_ms`, which must be up to date."""
    log.database.execute(
        "UPDATE visit_progress SET frozen_ms = max(frozen_ms, min(derived_ms, ?)) WHERE node = ?",
        (get_block_start_ms(time_ms) + BLOCK_MS, node),
    )
