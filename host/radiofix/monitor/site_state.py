"""The site at one moment: each tag's last fix, trail and zone, and the state of the anchors."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from radiofix_node.positioning import kernel_runner
from radiofix_node.protocol import messages

from ..gateway.session import RadioSession
from ..log.records import Event, Fix, Value
from ..site import Site
from .zones import AWAY, NO_ZONE, OUTSIDE, Presence, PresenceTracker, compute_max_sleep_s

MAX_TRAIL_FIXES = 20
MAX_RECENT_EVENTS = 12
STALE = "stale"
TAG_STATUSES = (*kernel_runner.STATUSES, OUTSIDE, STALE, AWAY)
_LATE_MARGIN_S = 10.0  # a fix that is delayed by this much more than its interval comes from the tag's backlog
_DELIVERY_MARGIN_S = 5.0  # for relaying, and the jitter of a tag's schedule
_MAX_INTERVAL_STEP_S = 22  # a tag reports at once if its interval grows beyond twice the last one plus this
_REFRESH_INTERVAL_S_PER_TAG = 0.0004  # about ten times the cost of a row in a snapshot
_MAX_VALUE_COUNT = 16  # per tag; further names are logged, and not shown


def is_late(fix: Fix, now_s: float) -> bool:
    """Return whether `fix`, received at `now_s` on the steady clock, is too old for an automation to act on."""
    return now_s - fix.steady_s >= compute_max_sleep_s(fix.next_s) + _LATE_MARGIN_S


def count_tags_by_zone(site: Site, tag_rows: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Return the count of the tags that are not away, for each zone of `site` and each other one that a row names."""
    counts = Counter(row["zone"] for row in tag_rows if row["zone"] and row["status"] != AWAY)
    return {zone.name: 0 for zone in site.zones} | counts


class SiteState:
    """The state that the map, the terminal and MQTT show. Its dictionaries are keyed by node number."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.zones = PresenceTracker(site)
        self.latest_fixes: dict[int, Fix] = {}
        self.positioned_fixes: dict[int, Fix] = {}  # the last with a position
        self.values: dict[int, dict[str, Value]] = defaultdict(dict)
        self._trails: dict[int, deque[Fix]] = defaultdict(lambda: deque(maxlen=MAX_TRAIL_FIXES))
        self._events: deque[Event] = deque(maxlen=MAX_RECENT_EVENTS)

    @property
    def refresh_interval_s(self) -> float:
        """The minimum time between two snapshots for a display, which bounds their processor load."""
        return _REFRESH_INTERVAL_S_PER_TAG * len(self.zones.tags)

    def add_fixes(self, fixes: list[Fix], now_s: float = float("-inf")) -> list[Event]:
        """Add `fixes`, received at `now_s`, and return their zone events. A late fix causes none."""
        events = []
        for fix in sorted(fixes, key=lambda fix: fix.steady_s):
            if not is_late(fix, now_s):
                events += self.zones.add_fix(fix)
            self.update_tag(fix)
        return self.add_events(events)

    def update_tag(self, fix: Fix) -> None:
        """Update the position, trail and values of the tag of `fix`, unless a newer fix is known."""
        if fix.steady_s >= self.latest_fixes.get(fix.node, fix).steady_s:
            self.latest_fixes[fix.node] = fix
            if fix.x is not None:
                self.positioned_fixes[fix.node] = fix
                if fix.status == "ok":
                    self._trails[fix.node].append(fix)
            values = self.values[fix.node]
            for name, value in fix.values.items():
                if name in values or len(values) < _MAX_VALUE_COUNT:
                    values[name] = value

    def remove_tag(self, node: int) -> None:
        """Remove a tag."""
        for by_node in (self.latest_fixes, self.positioned_fixes, self.values, self._trails, self.zones.tags):
            by_node.pop(node, None)

    def add_events(self, events: list[Event]) -> list[Event]:
        """Append `events` to the recent ones, and return them."""
        self._events.extend(events)
        return events

    def reset_history(self, events: list[Event]) -> None:
        """Clear every trail, and replace the recent events with `events`, oldest first."""
        self._trails.clear()
        self._events.clear()
        self._events.extend(events)

    def get_tag_rows(self, now_s: float) -> list[dict[str, Any]]:
        """Return one row for each tag, sorted by name, as of `now_s` on the steady clock.

        A tag that is stale or away keeps its last position and zone. Lengths are in metres.
        """
        rows = []
        for node, presence in sorted(self.zones.tags.items(), key=lambda item: item[1].name):
            fix = self.latest_fixes.get(node)
            status = self._get_status(fix, presence, now_s)
            shown_fix = self._get_shown_fix(node)
            zone = presence.zone
            if status == AWAY and shown_fix and not shown_fix.outside:
                zone = self._find_zone(shown_fix)
            last_seen_s = max(presence.seen_s, fix.steady_s) if fix else presence.seen_s
            row = {"tag": presence.name, "node": node, "zone": zone, "status": status}
            row |= {key: getattr(shown_fix, key, None) for key in ("x", "y", "floor", "radius")}
            rows.append(row | {"age_s": max(round(now_s - last_seen_s), 0)})
        return rows

    def get_snapshot(self, now_s: float, wall_s: float, anchors: dict[str, str], is_connected: bool) -> dict[str, Any]:
        """Return the map's state as JSON data. `now_s` and `wall_s` are one moment on the steady and wall clocks.

        Each tag's row also has the time `t` and the `z` of its fix, its `values`, its `trail`, and a `pending_zone`:
        the zone under its position while the zone filter has not confirmed the change, and else None.
        """
        tags = self.get_tag_rows(now_s)
        for row in tags:
            row["trail"] = [(fix.x, fix.y) for fix in self._trails[row["node"]] if fix.floor == row["floor"]]
            shown_fix = self._get_shown_fix(row["node"])
            row |= {key: getattr(shown_fix, key, None) for key in ("t", "z")}
            row["values"] = dict(self.values[row["node"]])
            row["pending_zone"] = None
            if row["x"] is not None and row["status"] not in (AWAY, OUTSIDE, STALE):
                zone_at_position = self._find_zone(self.positioned_fixes[row["node"]])
                if zone_at_position != row["zone"]:
                    row["pending_zone"] = zone_at_position or NO_ZONE
        events = [vars(event) for event in reversed(self._events)]
        return {
            "t": wall_s,
            "connected": is_connected,
            "tags": tags,
            "anchors": list(anchors.items()),
            "events": events,
        }

    def get_live_snapshot(self, session: RadioSession) -> dict[str, Any]:
        """Return `get_snapshot` for the current time, anchor states and connection of `session`."""
        return self.get_snapshot(
            session.clock.time(), session.clock.wall_time(), session.health.get_anchor_states(), session.is_connected
        )

    def _get_shown_fix(self, node: int) -> Fix | None:
        """Return the tag's newest fix if it names a room, and else its newest with a position."""
        fix = self.latest_fixes.get(node)
        return fix if fix and fix.room else self.positioned_fixes.get(node)

    def _find_zone(self, fix: Fix) -> str | None:
        """Return the room that `fix` names, or else the zone that contains its position."""
        return fix.room or self.zones.find_zone(round(100 * (fix.x or 0)), round(100 * (fix.y or 0)), fix.floor or 0)

    def _get_status(self, fix: Fix | None, presence: Presence, now_s: float) -> str:
        """Return the status of a tag whose newest fix is `fix`."""
        is_away = self.zones.get_state(presence, now_s) == AWAY
        if not fix or now_s - fix.steady_s > self._compute_stale_timeout_s(fix, presence):
            return AWAY if is_away else STALE
        if is_away and now_s - fix.steady_s > self._site.away_s:
            return AWAY
        if fix.outside:
            return AWAY if is_away else OUTSIDE
        return fix.status

    def _compute_stale_timeout_s(self, fix: Fix, presence: Presence) -> float:
        """Return the age at which `fix` is stale if no newer one has arrived. It allows for one lost report.

        In ping mode a fix is sent with the ping of the fix after it. The report of the last fix before a rest
        therefore arrives after a longer interval than any that the host has been told of.
        """
        site = self._site
        next_s = max(fix.next_s, presence.next_s)
        if site.get_heartbeat_s(fix.node) and next_s > site.get_intervals_s(fix.node).moving_s + 1:
            return 2 * compute_max_sleep_s(next_s) + _DELIVERY_MARGIN_S  # a heartbeat is reported at once
        unannounced_interval_s = float(fix.next_s)
        tag = site.find_tag(fix.node)
        if fix.node <= messages.MAX_NODE and (site.radio, site.mode, site.report) == ("espnow", "ping", "radio"):
            _, still_interval_s = site.get_intervals_s(fix.node)
            max_interval_s = 2 * fix.next_s + _MAX_INTERVAL_STEP_S
            # With a motion pin the interval grows in one step, which the tag reports at once if it is larger.
            if not tag or tag.motion_pin is None or still_interval_s <= max_interval_s:
                unannounced_interval_s = max(min(still_interval_s, max_interval_s), fix.next_s)
        return 2 * fix.next_s + unannounced_interval_s + _DELIVERY_MARGIN_S
