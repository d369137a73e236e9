"""Summarises and filters the rows of `radiofix status`, for a site with more nodes than fit a screen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import RadiofixError, format_names
from ..gateway.node_states import NODE_STATES
from ..gateway.session import RadioSession
from ..site import Site
from ..site.anchor_zones import find_anchor_zones
from .zones import PRESENCE_SLOT

Row = Mapping[str, Any]
_MAX_LISTED_ZONES = 12


def read_rows(session: RadioSession) -> list[Row]:
    """Return the status rows with a `zone`: the one that contains an anchor, or that was last saved for a tag."""
    anchor_zones = find_anchor_zones(session.site)
    tag_zones = {node: presence.zone for node, presence in session.log.load_state(PRESENCE_SLOT).items()}
    rows = session.health.get_status_rows()
    return [row | {"zone": anchor_zones.get(row["name"]) or tag_zones.get(row["number"])} for row in rows]


def check_zone(session: RadioSession, zone: str) -> None:
    """Raise RadiofixError unless `zone` is one of the site's, or a room that a tag is in. Case is ignored."""
    names = {room.name for room in session.site.rooms} | {row["zone"] for row in read_rows(session) if row["zone"]}
    if zone.casefold() not in map(str.casefold, names):
        available = format_names(sorted(names), _MAX_LISTED_ZONES) or "none"
        raise RadiofixError(f"--zone {zone!r} names no zone; the zones are {available}")


def has_problem(row: Row) -> bool:
    """Return whether a node needs attention."""
    return bool(row["problem"]) or row["state"] not in ("ok", "unknown")


def sort_problems_first(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` with the nodes that need attention first, by urgency. The order is otherwise kept."""
    return sorted(rows, key=lambda row: NODE_STATES.index(row["state"]) if has_problem(row) else len(NODE_STATES))


def filter_rows(rows: Sequence[Row], search: str, zone: str | None, states: Sequence[str]) -> list[Row]:
    """Return the rows whose name contains `search`, and that are in `zone` and one of `states`, where those are set."""
    return [
        row
        for row in rows
        if search.casefold() in row["name"].casefold()
        and (zone is None or zone.casefold() == (row["zone"] or "").casefold())
        and (not states or row["state"] in states)
    ]


def describe_states(rows: Sequence[Row]) -> str:
    """Return the count of nodes in each state, and of those with a problem, as one line."""
    counts = Counter(row["state"] for row in rows)
    states = ", ".join(f"{counts[state]:,} {state}" for state in NODE_STATES if counts[state])
    return f"{len(rows):,} nodes: {states}; {sum(map(has_problem, rows)):,} with a problem"


def count_nodes_by_zone(rows: Sequence[Row], site: Site) -> list[dict[str, Any]]:
    """Return the counts of anchors, of tags and devices, and of problems in each zone that has a node."""
    anchor_names = {anchor.name for anchor in site.anchors}
    anchor_counts = Counter(row["zone"] for row in rows if row["name"] in anchor_names)
    node_counts = Counter(row["zone"] for row in rows)
    problem_counts = Counter(row["zone"] for row in rows if has_problem(row))
    return [
        {
            "zone": zone,
            "anchors": anchor_counts[zone],
            "tags": node_counts[zone] - anchor_counts[zone],
            "problems": problem_counts[zone],
        }
        for zone in sorted(node_counts, key=lambda zone: (-problem_counts[zone], zone is None, zone))
    ]
