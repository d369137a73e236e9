"""The loop of `radiofix monitor`: receives fixes, updates the site's state, and calls the listeners."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..gateway.clock import Clock, to_steady_time, to_wall_time
from ..gateway.ports import MAX_READ_DELAY_S
from ..gateway.session import GatewaySession
from ..log.records import Event, Fix
from ..log.schema import to_ms
from ..site import load_site
from .health_events import HealthEvent, HealthEventDetector
from .site_state import MAX_RECENT_EVENTS, SiteState
from .visits import maintain_log
from .zones import PRESENCE_SLOT, Presence

log = logging.getLogger(__name__)
Listener = Callable[[list[Fix], list[Event]], None]  # called after each step, with the new fixes and zone events
_SAVE_INTERVAL_S = 10.0
_DISCONNECT_WARNING_S = 5.0
_SITE_POLL_INTERVAL_S = 1.0
_MAINTENANCE_INTERVAL_S = 600.0
_MIN_RELIABLE_RSSI_DBM = -82  # above this, an anchor receives a tag despite fading


def _convert_times(presence: Presence, convert: Callable[[Clock, float], float], clock: Clock) -> Presence:
    """Return a copy of `presence` in which each time is `convert(clock, time)`."""
    return replace(
        presence,
        seen_s=convert(clock, presence.seen_s),
        placed_s=convert(clock, presence.placed_s),
        outside_s=convert(clock, presence.outside_s),
    )


class Monitor:
    """Keeps `site_state` up to date from `session`. Presence is saved in the log, so a restart repeats no event.

    Integrations extend it through three attributes. Each of `coverage_sources` is like `get_coverage_time_s`, or
    returns None for a node that is not its own. `is_feed_online(node)` is None unless the node arrives through the
    MQTT bridge. Each of `on_site_change` is called after site.toml is reloaded.

    `health_events` has those of the last step, for the listeners.
    """

    def __init__(self, session: GatewaySession) -> None:
        self.session = session
        self.site_state = SiteState(session.site)
        self.health_events: list[HealthEvent] = []
        self._health_event_detector = HealthEventDetector(session, self.site_state.zones)
        self.coverage_sources: list[Callable[[int], float | None]] = []
        self.is_feed_online: Callable[[int], bool | None] = lambda _: None
        self.on_site_change: list[Callable[[], None]] = []
        self._saved_s = self._site_polled_s = session.clock.time()
        self._next_maintenance_s = self._saved_s + _SITE_POLL_INTERVAL_S
        self._site_mtime_ns = self._get_site_mtime_ns()
        self._erasure_count = len(session.log.get_erasures())
        self._was_connected = False
        self._restore_state()

    def _restore_state(self) -> None:
        """Load each tag's presence and last fixes, and the recent events, from the log."""
        fix_log = self.session.log
        clock = self.session.clock
        tags = fix_log.load_state(PRESENCE_SLOT)
        for node, presence in tags.items():
            self.site_state.zones.tags[node] = _convert_times(presence, to_steady_time, clock)
        for with_position in (True, False):
            for fix in fix_log.read_latest_fixes(math.inf, 1, with_position):
                if fix.node in tags:
                    self.site_state.update_tag(replace(fix, skew_s=fix.t - to_steady_time(clock, fix.t)))
        self.site_state.zones.allow_for_missed_heartbeats(clock.time())
        self.site_state.add_events(fix_log.get_events(MAX_RECENT_EVENTS))
        self._update_tag_names(remove_unlisted_away=True)

    def _update_tag_names(self, remove_unlisted_away: bool) -> None:
        """Apply the site's names, and remove retired tags, unlisted devices, and optionally unlisted away tags."""
        site = self.session.site
        for node, presence in list(self.site_state.zones.tags.items()):
            presence.name = site.tracked_names.get(node, presence.name)
            is_removable = node > messages.MAX_NODE or (remove_unlisted_away and presence.away)
            if node in site.retired or (node not in site.tracked_names and is_removable):
                self.site_state.remove_tag(node)

    def _get_site_mtime_ns(self) -> int:
        path = self.session.site.path
        return path.stat().st_mtime_ns if self.session.site.is_stored and path.exists() else 0

    def _reload_changed_site(self) -> None:
        """Reload site.toml if it was modified. An invalid file gives a warning, and changes nothing."""
        if (mtime_ns := self._get_site_mtime_ns()) == self._site_mtime_ns:
            return
        self._site_mtime_ns = mtime_ns
        site = self.session.site
        try:
            site.update_from(load_site(site.path))
        except (RadiofixError, OSError) as error:
            log.warning("The site is not reloaded: %s", error)
            return
        log.info("%s has changed, and is reloaded", site.path)
        self.session.reload_site()
        self.site_state.zones.reload_site()
        self._update_tag_names(remove_unlisted_away=False)
        for callback in self.on_site_change:
            try:
                callback()
            except RadiofixError as error:
                log.warning("%s", error)

    def _apply_erasures(self) -> None:
        """Drop what `forget` has erased from `site_state`, so that it is neither shown nor saved again."""
        erasures = self.session.log.get_erasures()
        new_erasures = erasures[self._erasure_count :]
        self._erasure_count = len(erasures)
        if not new_erasures:
            return
        for node, presence in list(self.site_state.zones.tags.items()):
            seen_ms = to_ms(to_wall_time(self.session.clock, presence.seen_s))
            if any(erasure.overlaps(node, seen_ms, seen_ms) for erasure in new_erasures):
                self.site_state.remove_tag(node)
        self.site_state.reset_history(self.session.log.get_events(MAX_RECENT_EVENTS))

    def _find_covering_anchors(self, node: int) -> set[int]:
        """Return the known anchors in range of `node`: its relay and those with a strong RSSI, else its parent."""
        statuses = self.session.health.statuses
        fix = self.site_state.latest_fixes.get(node)
        scan = fix.scan if fix else {}
        candidates = {
            anchor.number
            for anchor in self.session.site.anchors
            if scan.get(normalise_anchor_name(anchor.name), -math.inf) > _MIN_RELIABLE_RSSI_DBM
        }
        candidates.add(self.session.routes.get_relay(node))
        if candidates.isdisjoint(statuses) and fix and fix.hops and node in statuses:
            candidates = {statuses[node].parent}
        return {number for number in candidates if number and number in statuses}

    def get_coverage_time_s(self, node: int) -> float:
        """Return the latest steady time at which an anchor in range of `node` reached the host; -inf in an outage."""
        for source in self.coverage_sources:
            if (covered_s := source(node)) is not None:
                return covered_s
        is_online = self.is_feed_online(node)
        if is_online is None:
            is_online = self.session.is_gateway_responding and not self.session.was_paused
        if not is_online:
            return -math.inf
        now_s = self.session.clock.time()
        health = self.session.health
        statuses = [health.statuses[number] for number in self._find_covering_anchors(node)]
        # An anchor at one hop is a gateway, which is known to be online now.
        covered_s = max((now_s if status.hops == 1 else status.t for status in statuses), default=now_s)
        return covered_s if now_s - covered_s < health.status_timeout_s else -math.inf

    def step(self) -> tuple[list[Fix], list[Event]]:
        """Run one step of the session, then the periodic tasks. Return the new fixes and zone events."""
        session = self.session
        clock = self.session.clock
        site_state = self.site_state
        fixes = session.step()
        now_s = clock.time()
        self._apply_erasures()
        if session.is_connected and (session.was_paused or not self._was_connected):
            site_state.zones.allow_for_missed_heartbeats(now_s)
        self._was_connected = session.is_connected
        events = site_state.add_fixes(fixes, now_s)
        timeout_events = site_state.zones.check_timeouts(now_s, clock.wall_time(), self.get_coverage_time_s)
        events = events + site_state.add_events(timeout_events)
        if now_s - self._site_polled_s >= _SITE_POLL_INTERVAL_S:
            self._site_polled_s = now_s
            self._reload_changed_site()
        if now_s >= self._next_maintenance_s:
            has_more = maintain_log(session.log, session.site, clock.wall_time())
            self._next_maintenance_s = now_s + (_SITE_POLL_INTERVAL_S if has_more else _MAINTENANCE_INTERVAL_S)
        self.health_events = self._health_event_detector.detect_events()
        if events or self.health_events or now_s - self._saved_s > _SAVE_INTERVAL_S:
            session.log.add_events(events)
            self.save()
        return fixes, events

    def save(self) -> None:
        """Save each tag's presence, and commit."""
        clock = self.session.clock
        fix_log = self.session.log
        self._saved_s = clock.time()
        fix_log.lock_for_writing()
        self._apply_erasures()
        tags = self.site_state.zones.tags
        saved_tags = {node: _convert_times(presence, to_wall_time, clock) for node, presence in tags.items()}
        fix_log.save_state(PRESENCE_SLOT, saved_tags)
        fix_log.commit()

    def run(self, listeners: Sequence[Listener], duration_s: float | None = None) -> None:
        """Call `step` and the `listeners` until `duration_s` has passed or Ctrl-C is pressed, and then save."""
        clock = self.session.clock
        connected_s = stepped_s = clock.time()
        end_s = clock.time() + (duration_s or math.inf)
        has_warned = False
        with contextlib.suppress(KeyboardInterrupt):
            while clock.time() < end_s:
                fixes, events = self.step()
                if clock.time() - stepped_s > MAX_READ_DELAY_S:  # the host was paused, and sent no heartbeat
                    connected_s = clock.time()
                stepped_s = clock.time()
                if self.session.is_connected:
                    connected_s = clock.time()
                    has_warned = False
                elif not has_warned and clock.time() - connected_s > _DISCONNECT_WARNING_S:
                    has_warned = True
                    log.warning("No %s responds; still listening", "gateway" if self.session.has_ports else "source")
                for listener in listeners:
                    listener(fixes, events)
        self.save()
