"""The positions that a user tapped during guided walks, saved in the log beside the scans that they label."""

from collections.abc import Callable
from dataclasses import dataclass

from .fix_log import FixLog
from .state import StateSlot

_MAX_WAYPOINT_COUNT = 2000  # a further one replaces the oldest


@dataclass(frozen=True)
class Waypoint:
    """Where the tag `node` was at the epoch time `time_s`. `id` is that of the request that added it."""

    id: str
    node: int
    time_s: float
    x_m: float
    y_m: float
    floor: int


_WAYPOINTS = StateSlot("waypoints", list[Waypoint], list)


def read_waypoints(log: FixLog) -> list[Waypoint]:
    """Return all waypoints, in the order in which they were added."""
    return _WAYPOINTS.read(log.database)


def add_waypoint(log: FixLog, waypoint: Waypoint) -> None:
    """Save `waypoint` in the current transaction."""
    _WAYPOINTS.write(log.database, [*read_waypoints(log), waypoint][-_MAX_WAYPOINT_COUNT:])


def delete_waypoints(log: FixLog, should_delete: Callable[[Waypoint], bool]) -> None:
    """Delete the waypoints for which `should_delete` is true, in the current transaction."""
    stored = read_waypoints(log)
    remaining = [waypoint for waypoint in stored if not should_delete(waypoint)]
    if remaining != stored:
        _WAYPOINTS.write(log.database, remaining)
