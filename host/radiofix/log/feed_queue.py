"""The queue of fixes that `monitor --feed` has yet to deliver over MQTT. `FixStore.add_fix` appends to it."""

from typing import NamedTuple

from .fix_log import FixLog
from .records import Fix


class QueuedFixes(NamedTuple):
    """The head of the queue. `fixes` omits those that have expired, and `last_index` is 0 if the queue is empty."""

    fixes: list[Fix]
    last_index: int
    is_full: bool


def is_empty(log: FixLog) -> bool:
    """Return whether the feed queue in `log` has no entries."""
    return not log.query_value("SELECT 1 FROM unfed")


def peek_fixes(log: FixLog, max_count: int) -> QueuedFixes:
    """Return up to `max_count` fixes from the head of the queue, in time order."""
    query = "SELECT coalesce(max(place), 0), count(*) FROM (SELECT place FROM unfed ORDER BY place LIMIT ?)"
    last_index, count = log.database.execute(query, (max_count,)).fetchone()
    clauses = "WHERE (id, t_ms, number) IN (SELECT stream, t_ms, number FROM unfed WHERE place <= ?) ORDER BY t_ms"
    return QueuedFixes(list(log.query_fixes(clauses, last_index)), last_index, count == max_count)


def remove_fixes(log: FixLog, last_index: int) -> None:
    """Remove the entries up to `last_index` from the queue, and commit."""
    log.database.execute("DELETE FROM unfed WHERE place <= ?", (last_index,))
    log.commit()
