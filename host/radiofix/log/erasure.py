"""Erases a period of some tags' data, so that none of it remains in the log's file or in its write-ahead log."""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from radiofix_node.protocol import messages

from ..errors import RadiofixError
from . import visits
from .fix_log import FixLog
from .retention import update_stream_bounds
from .schema import MAX_TIME_MS, to_ms
from .state import PRESENCE_SLOT_NAME
from .waypoints import delete_waypoints

_READER_TIMEOUT_MS = 30_000  # for other commands to finish reading the old pages


class ErasedCounts(NamedTuple):
    """How many fixes and zone events were erased."""

    fix_count: int
    event_count: int


def count_fixes_by_node(log: FixLog, nodes: Sequence[int] | None, start_s: float, end_s: float) -> dict[int, int]:
    """Return how many fixes `erase` would delete with these arguments, for each selected node."""
    query = """SELECT count(*) FROM records
        WHERE stream IN (SELECT id FROM streams WHERE node = ?) AND t_ms BETWEEN ? AND ?"""
    return {
        node: log.database.execute(query, (node, to_ms(start_s), to_ms(end_s))).fetchall()[0][0]
        for node in (log.get_tag_names() if nodes is None else nodes)
    }


def _erase_fixes(log: FixLog, node: int, start_ms: int, end_ms: int) -> int:
    fix_count = 0
    for (stream_id,) in log.database.execute("SELECT id FROM streams WHERE node = ?", (node,)).fetchall():
        where = "WHERE stream = ? AND t_ms BETWEEN ? AND ?"
        values = (stream_id, start_ms, end_ms)
        log.database.execute(f"DELETE FROM unfed {where}", values)
        fix_count += log.database.execute(f"DELETE FROM records {where}", values).rowcount
        update_stream_bounds(log, stream_id)
    return fix_count


def _erase_visits(log: FixLog, node: int, start_ms: int, end_ms: int) -> None:
    """Cut the period out of the stored segments. What lies on either side of it stays."""
    stored = visits.read_segments(log, node, start_ms, MAX_TIME_MS)
    overlapping = [segment for segment in stored if segment.start_ms <= end_ms]
    log.database.execute(
        "DELETE FROM visits WHERE node = ? AND end_ms >= ? AND start_ms <= ?", (node, start_ms, end_ms)
    )
    for segment in overlapping:
        if segment.start_ms < start_ms:
            visits.insert_segments(log, node, [segment._replace(end_ms=start_ms - 1, deadline_ms=start_ms - 1)])
        if segment.end_ms > end_ms:
            visits.insert_segments(log, node, [segment._replace(start_ms=end_ms + 1)])
    # A segment that was cut short now ends in an earlier block, which must be derived again too.
    visits.invalidate(log, node, start_ms - 1)
    log.database.execute(
        "DELETE FROM visits WHERE node = ?1 AND end_ms >= (SELECT derived_ms FROM visit_progress WHERE node = ?1)",
        (node,),
    )


def _erase_last_seen(log: FixLog, node: int, start_s: float, end_s: float) -> None:
    """Delete the monitor's saved zone of `node`, if that was last seen in the period."""
    log.database.execute(
        """UPDATE notes SET value = json_remove(value, ?1)
            WHERE name = ?2 AND iif(json_valid(value), round(json_extract(value, ?1 || '.seen_s'), 3), NULL)
            BETWEEN ?3 AND ?4""",
        (f'$."{node}"', PRESENCE_SLOT_NAME, start_s, end_s),
    )


def _rewrite_file(log: FixLog) -> None:
    """Rebuild the file, since `secure_delete` misses copies of rows that earlier writes left in free space."""
    advice = "so their bytes may remain in the file; repeat this command"
    try:
        log.database.execute("VACUUM")
        log.database.execute(f"PRAGMA busy_timeout = {_READER_TIMEOUT_MS}")
        is_blocked = log.query_value("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.OperationalError as error:
        raise RadiofixError(f"{log.path}: the fixes are deleted, but rewriting failed ({error}), {advice}") from error
    if is_blocked:
        raise RadiofixError(f"{log.path}: the fixes are deleted, but another program is reading them, {advice}")


def erase(log: FixLog, nodes: Sequence[int] | None, start_s: float, end_s: float, now_s: float) -> ErasedCounts:
    """Erase the fixes, visits, events, waypoints and link RSSI of `nodes` (None: every tag) from `start_s` to `end_s`.

    Times are inclusive, in epoch seconds. The period up to `now_s` is recorded, so that its late fixes are dropped.
    Raises RadiofixError if the file cannot be rewritten, which needs free disk space of twice its size.
    """
    start_ms = to_ms(start_s)
    end_ms = to_ms(end_s)
    execute = log.database.execute
    log.commit()
    log.lock_for_writing()
    fix_count = event_count = 0
    for node in log.get_tag_names() if nodes is None else nodes:
        fix_count += _erase_fixes(log, node, start_ms, end_ms)
        _erase_visits(log, node, start_ms, end_ms)
        _erase_last_seen(log, node, start_s, end_s)
        in_period = node, start_s, end_s
        event_count += execute("DELETE FROM events WHERE node = ? AND t BETWEEN ? AND ?", in_period).rowcount
        if node > messages.MAX_ANCHOR:
            execute("DELETE FROM links WHERE ?1 IN (listener, sender) AND t BETWEEN ?2 AND ?3", in_period)
    delete_waypoints(log, lambda point: (nodes is None or point.node in nodes) and start_s <= point.time_s <= end_s)
    if start_s <= now_s:
        for erased_node in [None] if nodes is None else nodes:
            execute("INSERT INTO erasures VALUES (?, ?, ?)", (erased_node, start_ms, min(end_ms, to_ms(now_s))))
    log.commit()
    _rewrite_file(log)
    return ErasedCounts(fix_count, event_count)
