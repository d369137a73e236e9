"""Each tag's presence: in a zone, outside, away or unknown, and the events of each change.

The firmware's `zone_filter` decides the zone. This module adds what only the host knows: timeouts and outages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from radiofix_node.positioning import kernel_runner, zone_filter
from radiofix_node.protocol import messages
from radiofix_node.tracker import ZoneState

from ..log.records import Event, Fix
from ..log.state import PRESENCE_SLOT_NAME, StateSlot
from ..site import Site
from ..site.floor_plan import encode_rooms_for_node
from ..site.sleep_policy import MAX_SLEEP_RATIO, MIN_HEARTBEAT_S

AWAY = "away"
OUTSIDE = "outside"
UNKNOWN = "unknown"
NO_ZONE = "no zone"
_RESUME_RADII = 0.5  # after an interruption, a tag within this many fix radii of its last zone is still in it
_MAX_REPORT_GAP_INTERVALS = 1.6  # a longer gap between an anchor's reports may have been an outage
_NEVER_S = -1e18  # finite, because JSON has no infinity


@dataclass
class Presence:
    """One tag's presence. Times are on the steady clock. The log stores it under these field names."""

    name: str
    seen_s: float  # the time of its last fix
    next_s: float = 0  # the interval that this fix announced; `allow_for_missed_heartbeats` may extend it
    zone: str | None = None
    floor: int | None = None
    away: bool = True
    placed_s: float = _NEVER_S  # the time of its last `ok` fix
    outside_fixes: int = 0  # the count of outside fixes since then
    outside_s: float = 0  # the time of the first of them
    is_lost: bool = False  # its zone state was cleared; `zone` is the last one announced


def compute_max_sleep_s(interval_s: float) -> int:
    """Return the whole seconds that an announced `interval_s` may last on a tag whose sleep clock is slow."""
    return math.floor(MAX_SLEEP_RATIO * interval_s)


PRESENCE_SLOT = StateSlot(PRESENCE_SLOT_NAME, dict[int, Presence], dict)  # by node, with epoch times


def _to_kernel_words(fix: Fix) -> list[int]:
    """Return `fix` as the kernel's output words, with lengths in cm and 0 for a missing value."""
    words = [0] * kernel_runner.FIX_WORDS
    for index, length_m in (
        (kernel_runner.X_CM, fix.x),
        (kernel_runner.Y_CM, fix.y),
        (kernel_runner.RADIUS_CM, fix.radius),
    ):
        words[index] = round(100 * (length_m or 0))
    words[kernel_runner.FLOOR] = fix.floor or 0
    return words


def _is_zone_known(zone_state: ZoneState) -> bool:
    return bool(zone_state.state[zone_filter.IS_ZONE_KNOWN])


class PresenceTracker:
    """The presence of every tag of a site, in `tags` by node number."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._covered_since_s: dict[int, float] = {}  # by node: the period in which it would have been received
        self._covered_until_s: dict[int, float] = {}
        self.tags: dict[int, Presence] = {}
        self.reload_site()

    def reload_site(self) -> None:
        """Load the site's zones, and reset each tag's zone state."""
        self._rooms = encode_rooms_for_node(self._site.rooms)
        self._shapes = ZoneState(self._rooms)  # only its names and its table are used
        self._zone_states: dict[int, ZoneState] = {}

    def find_zone(self, x_cm: int, y_cm: int, floor: int) -> str | None:
        """Return the name of the smallest zone that contains a position, or None."""
        return self._shapes.get_name(zone_filter.find_zone(self._shapes.table, x_cm, y_cm, floor))

    def get_away_timeout_s(self, tag: Presence) -> float:
        """Return how long `tag` may be silent before it is away. It allows for one lost report."""
        return self._site.away_s + 2 * compute_max_sleep_s(tag.next_s)

    def allow_for_missed_heartbeats(self, now_s: float) -> None:
        """Extend the timeouts of the tags that may have begun a heartbeat's sleep unnoticed. Call it after an outage.

        Such a tag repeats its report after a multiple of its time without motion, and at most after one heartbeat.
        """
        for node, tag in self.tags.items():
            if not tag.away and (heartbeat_s := self._site.get_heartbeat_s(node)):
                max_stationary_s = now_s - tag.seen_s + messages.STATIONARY_AFTER_MS / 1000
                retry_s = (1 + messages.HEARTBEAT_RETRY_FACTOR) * max_stationary_s
                tag.next_s = max(tag.next_s, min(retry_s, heartbeat_s))

    def get_state(self, tag: Presence, now_s: float) -> str:
        """Return the tag's zone at `now_s`, or NO_ZONE, OUTSIDE or AWAY. It is UNKNOWN if its last position is old."""
        if tag.away and tag.placed_s > _NEVER_S:
            return AWAY
        if tag.outside_fixes and now_s - tag.seen_s <= self.get_away_timeout_s(tag):
            return OUTSIDE
        if tag.away or tag.is_lost or now_s - tag.placed_s > self.get_away_timeout_s(tag):
            return UNKNOWN
        return tag.zone or NO_ZONE

    def _leave_zone(self, node: int, wall_s: float, is_away: bool) -> list[Event]:
        """Clear the tag's zone, mark it as away if `is_away`, and return the events, at the epoch time `wall_s`."""
        tag = self.tags[node]
        events = []
        if tag.zone:
            events.append(Event(wall_s, tag.name, "leave", tag.zone, node))
        if is_away and not tag.away:
            events.append(Event(wall_s, tag.name, "away", None, node))
            tag.away = True
        tag.zone = tag.floor = None
        self._zone_states.pop(node, None)
        return events

    def add_fix(self, fix: Fix) -> list[Event]:
        """Update the presence of the tag of `fix`, and return the zone events. A fix older than the last is ignored."""
        tag = self.tags.setdefault(fix.node, Presence(fix.tag, fix.steady_s))
        if fix.steady_s < tag.seen_s:  # from the tag's backlog
            return []
        return self._update_presence(fix, tag)

    def _update_presence(self, fix: Fix, tag: Presence) -> list[Event]:
        elapsed_ms = min(round(1000 * (fix.steady_s - tag.seen_s)), kernel_runner.MAX_ELAPSED_MS)
        tag.name = fix.tag
        tag.seen_s = fix.steady_s
        words = _to_kernel_words(fix)
        zone_state = self._get_zone_state(fix, tag, words)  # by the previous interval, which may be a heartbeat
        tag.next_s = fix.next_s
        status = kernel_runner.STATUSES.index(fix.status) | kernel_runner.OUTSIDE * fix.outside
        zone = zone_state.update_zone(status, words, elapsed_ms)
        if status == kernel_runner.OK and not _is_zone_known(zone_state) and fix.next_s >= MIN_HEARTBEAT_S:
            # A new zone filter skips an uncertain first fix, but no second one will follow soon.
            zone = self._get_zone_state(fix, tag, words).update_zone(status, words, 0)
        if fix.room and status == kernel_runner.OK:  # a room classifier's result needs no filter
            zone = fix.room
            zone_filter.set_zone(zone_state.state, zone_filter.NO_ZONE)
        if fix.outside:
            if not tag.outside_fixes:
                tag.outside_s = fix.steady_s
            tag.outside_fixes += 1
            return self._leave_zone(fix.node, fix.t, is_away=fix.steady_s - tag.outside_s >= self._site.away_s)
        if status in (kernel_runner.OK, kernel_runner.UNKNOWN):
            tag.is_lost = not _is_zone_known(zone_state)
        if status != kernel_runner.OK or tag.is_lost:
            return []
        changes = (("leave", tag.zone), ("enter", zone)) if zone != tag.zone else ()
        tag.zone = zone
        tag.floor = fix.floor
        tag.away = False
        tag.placed_s = fix.steady_s
        tag.outside_fixes = 0
        return [Event(fix.t, fix.tag, kind, name, fix.node) for kind, name in changes if name]

    def _get_zone_state(self, fix: Fix, tag: Presence, words: list[int]) -> ZoneState:
        """Return the tag's zone state, which starts again after a restart or a timeout.

        It then resumes in the last zone if `fix` is near that, so that a tag at a boundary raises no event.
        """
        zone_state = self._zone_states.get(fix.node)
        has_timed_out = fix.steady_s - tag.placed_s > self.get_away_timeout_s(tag)
        if not zone_state or (_is_zone_known(zone_state) and has_timed_out):
            zone_state = self._zone_states[fix.node] = ZoneState(self._rooms)
        if not _is_zone_known(zone_state) and tag.zone in zone_state.names and fix.status == "ok":
            zone = zone_state.names.index(tag.zone)
            distance_cm = zone_filter.compute_zone_distance(
                zone_state.table, zone, words[kernel_runner.X_CM], words[kernel_runner.Y_CM], words[kernel_runner.FLOOR]
            )
            if distance_cm < _RESUME_RADII * words[kernel_runner.RADIUS_CM]:
                zone_filter.set_zone(zone_state.state, zone)
        return zone_state

    def check_timeouts(self, now_s: float, wall_s: float, get_coverage_time_s: Callable[[int], float]) -> list[Event]:
        """Mark each tag as away that was silent for its timeout under continuous coverage, and return the events.

        `get_coverage_time_s(node)` is the latest steady time at which the tag would have been received, or -inf.
        An outage restarts the timeout, because it is no evidence of absence.
        """
        events = []
        max_gap_s = _MAX_REPORT_GAP_INTERVALS * self._site.status_interval_s
        for node, tag in self.tags.items():
            if tag.away or now_s - tag.seen_s < 2 * tag.next_s:
                continue
            previous_s = self._covered_until_s.get(node, -math.inf)
            covered_until_s = self._covered_until_s[node] = get_coverage_time_s(node)
            is_continuous = math.isfinite(covered_until_s) and covered_until_s - previous_s < max_gap_s
            if not is_continuous:
                self._covered_since_s[node] = now_s
                continue
            silent_since_s = max(tag.seen_s, self._covered_since_s.get(node, now_s))
            if covered_until_s - silent_since_s > self.get_away_timeout_s(tag):
                events += self._leave_zone(node, wall_s, is_away=True)
        return events
