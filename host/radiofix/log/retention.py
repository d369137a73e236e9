"""Deletes fixes and visits that are older than the site's limits. Without limits, nothing is deleted."""

from . import visits
from .fix_log import FixLog
from .schema import to_ms
from .waypoints import delete_waypoints

DAY_S = 86_400
_MAX_DELETED_FIXES = 20_000  # in one call, so that catching up on years does not delay acknowledgements


def _get_derived_ms_by_node(log: FixLog) -> dict[int, int]:
    return dict(log.query_rows("visit_progress", (int, int), "SELECT node, derived_ms FROM visit_progress"))


def update_stream_bounds(log: FixLog, stream_id: int) -> None:
    """Set a stream's first and last time to those of its remaining fixes."""
    log.database.execute(
        """UPDATE streams SET first_ms = (SELECT min(t_ms) FROM records WHERE stream = ?1),
            last_ms = (SELECT max(t_ms) FROM records WHERE stream = ?1) WHERE id = ?1""",
        (stream_id,),
    )


def _expire_fixes(log: FixLog, cutoff_ms: int) -> bool:
    """Delete fixes before `cutoff_ms` whose visits are stored. Return whether more remain."""
    log.database.execute("DELETE FROM links WHERE t < ?", (cutoff_ms / 1000,))
    delete_waypoints(log, lambda waypoint: waypoint.time_s < cutoff_ms / 1000)
    deleted_count = 0
    for node, derived_ms in _get_derived_ms_by_node(log).items():
        before_ms = min(cutoff_ms, derived_ms)
        streams = log.database.execute("SELECT id FROM streams WHERE node = ? AND first_ms < ?", (node, before_ms))
        for (stream_id,) in streams.fetchall():
            last_ms = log.query_value(
                "SELECT max(t_ms) FROM (SELECT t_ms FROM records WHERE stream = ? AND t_ms < ? ORDER BY t_ms LIMIT ?)",
                stream_id,
                before_ms,
                _MAX_DELETED_FIXES - deleted_count,
            )
            if last_ms is not None:
                visits.freeze(log, node, last_ms)
                query = "DELETE FROM records WHERE stream = ? AND t_ms <= ?"
                deleted_count += log.database.execute(query, (stream_id, last_ms)).rowcount
            update_stream_bounds(log, stream_id)
            if deleted_count >= _MAX_DELETED_FIXES:
                return True
    return False


def _expire_visits(log: FixLog, cutoff_ms: int) -> None:
    log.database.execute("DELETE FROM events WHERE t < ?", (cutoff_ms / 1000,))
    for node, derived_ms in _get_derived_ms_by_node(log).items():
        before_ms = min(cutoff_ms, derived_ms)
        if log.database.execute("DELETE FROM visits WHERE node = ? AND end_ms < ?", (node, before_ms)).rowcount:
            visits.freeze(log, node, before_ms - 1)  # else fixes that are kept longer would restore them


def expire(log: FixLog, keep_fixes_days: float | None, keep_visits_days: float | None, now_s: float) -> bool:
    """Delete what is older than each limit at the epoch time `now_s`, and commit. Return whether more remains.

    A limit of None deletes nothing. A fix is deleted only after the visits that it belongs to are stored.
    """
    if not keep_fixes_days and not keep_visits_days:
        return False
    log.commit()
    log.lock_for_writing()
    has_more = _expire_fixes(log, to_ms(now_s - DAY_S * keep_fixes_days)) if keep_fixes_days else False
    if keep_visits_days:
        _expire_visits(log, to_ms(now_s - DAY_S * keep_visits_days))
    log.commit()
    return has_more
