"""Tracks each node's health: its last status message, when it was last received, and its faults."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.hal import storage
from radiofix_node.protocol import messages

from ..log.fix_log import FixLog
from ..log.records import Fix
from ..log.state import StateSlot
from ..site import Anchor, Site
from ..site.sleep_policy import MAX_SLEEP_RATIO
from .anchor_links import AnchorLinks, LinkRssi
from .battery import BatteryReadings, describe_low_battery, update_readings
from .clock import Clock, to_steady_time, to_wall_time
from .node_status import NodeStatus

_SAVE_INTERVAL_S = 5.0
_MONITOR_TIMEOUT_S = 3 * _SAVE_INTERVAL_S  # a monitor that has not saved for this long has stopped
_MAX_MISSED_REPORTS = 3.5  # three, and half an interval for jitter
_MIN_TAG_INTERVAL_S = 3  # so that a brief loss does not make a fast tag `silent`
_PASSIVE_ANCHOR_TIMEOUT_S = 600.0  # for an anchor that sends no status, and is known only from tags' scans
_DUPLICATE_WARNING_S = 3600.0  # how long a node number that two boards used stays reported
_NEVER_S = float("-inf")
_COLUMNS = (
    "name number role state seen_s_ago version model app app_version app_id reset via link_dbm dropped rejected lost "
    "gaps problem"
).split()


def make_unlisted_name(number: int) -> str:
    """Return a name for a node that is received, but that site.toml does not list."""
    return f"{'tag' if number > messages.MAX_ANCHOR else 'node'}-{number}"


@dataclass(frozen=True)
class AnchorFault:
    """A fault that the tags' scans show in an anchor. `healed` is whether the deployed model corrects it."""

    description: str
    healed: bool = False

    def __str__(self) -> str:
        return f"{self.description}; healed" if self.healed else self.description


class SourceReport(BaseModel):
    """A fault that a source of readings detected in a third-party receiver or a device."""

    problem: str
    rejected_count: int = 0  # messages, since the monitor started
    is_unlisted: bool = False  # a receiver that site.toml does not list


class _SavedHealth(BaseModel):
    """The state of `HealthTracker` as the log stores it, under these field names. Times are epoch seconds."""

    nodes: dict[int, NodeStatus] = {}
    links: LinkRssi = {}
    heard_s: dict[str, float] = {}
    twins_s: dict[int, float] = {}
    offline: set[str] = set()
    source_reports: dict[str, SourceReport] = {}
    next_fix_s: dict[int, float] = {}
    faults: dict[str, AnchorFault] = {}
    batteries: dict[int, BatteryReadings] = {}
    now_s: float = _NEVER_S
    since_s: float | None = None
    running: bool = False


_HEALTH_SLOT = StateSlot("health", _SavedHealth, _SavedHealth)


class HealthTracker:
    """The health of a site's nodes. It is saved in the log, so other commands can read it while `monitor` runs.

    Times are steady times in s. `connected_since_s` is the start of the current uninterrupted connection, or None.
    `statuses` and `batteries` are by node number; `last_seen_s`, `offline_anchors`, `source_reports` and `faults` use
    normalised names.
    """

    def __init__(self, site: Site, log: FixLog, clock: Clock) -> None:
        self._site = site
        self._log = log
        self._clock = clock
        self._saved_s = clock.time()
        self._has_connection_state = False
        self.load()

    def load(self) -> None:
        """Replace the state with the one that is saved in the log."""
        saved = self._log.load_state(_HEALTH_SLOT)
        clock = self._clock
        self.statuses = {
            node: status.model_copy(update={"t": to_steady_time(clock, status.t)})
            for node, status in saved.nodes.items()
        }
        self.last_seen_s = {name: to_steady_time(clock, wall_s) for name, wall_s in saved.heard_s.items()}
        self._duplicate_seen_s = {node: to_steady_time(clock, wall_s) for node, wall_s in saved.twins_s.items()}
        self.links = AnchorLinks(self._log, saved.links)
        self.offline_anchors = saved.offline
        self.faults = saved.faults
        self.batteries = saved.batteries
        self._next_fix_s = saved.next_fix_s  # by node: the interval that its last fix announced
        self.is_monitor_running = saved.running and abs(clock.wall_time() - saved.now_s) < _MONITOR_TIMEOUT_S
        self.source_reports = saved.source_reports if self.is_monitor_running else {}
        self.connected_since_s: float | None = None
        if self.is_monitor_running and saved.since_s is not None:
            self.connected_since_s = to_steady_time(clock, saved.since_s)

    def save(self, is_running: bool = True) -> None:
        """Save the state in the log's current transaction. `is_running` is False for a session's last save."""
        clock = self._clock
        self._saved_s = clock.time()
        saved = _SavedHealth(
            nodes={
                node: status.model_copy(update={"t": to_wall_time(clock, status.t)})
                for node, status in self.statuses.items()
            },
            links=self.links.rssi_by_link,
            heard_s={name: to_wall_time(clock, steady_s) for name, steady_s in self.last_seen_s.items()},
            twins_s={node: to_wall_time(clock, steady_s) for node, steady_s in self._duplicate_seen_s.items()},
            offline=self.offline_anchors,
            source_reports=self.source_reports,
            next_fix_s=self._next_fix_s,
            faults=self.faults,
            batteries=self.batteries,
            now_s=clock.wall_time(),
            since_s=self.connected_since_s and to_wall_time(clock, self.connected_since_s),
            running=is_running,
        )
        self._log.save_state(_HEALTH_SLOT, saved)

    @property
    def status_timeout_s(self) -> float:
        """The time without a status message after which an anchor is `dead`."""
        return _MAX_MISSED_REPORTS * self._site.status_interval_s

    def update_connection(self, is_connected: bool) -> None:
        """Record whether the host is connected now. Save at the first call, at each change, and periodically."""
        now_s = self._clock.time()
        is_first_call = not self._has_connection_state
        was_connected = not is_first_call and self.connected_since_s is not None
        self._has_connection_state = True
        if not is_connected:
            self.connected_since_s = None
        elif not was_connected:
            self.connected_since_s = now_s
        if is_first_call or was_connected != is_connected or now_s - self._saved_s > _SAVE_INTERVAL_S:
            self.save()

    def record_fix(self, fix: Fix) -> None:
        """Mark the tag of `fix`, and the site's anchors in its scan, as seen at its time, and store its battery."""
        if fix.values and (readings := update_readings(self.batteries.get(fix.node, {}), fix, self._site)):
            self.batteries[fix.node] = readings
        self._next_fix_s[fix.node] = fix.next_s
        for name in (normalise_anchor_name(fix.tag), *self._site.anchor_names.intersection(fix.scan)):
            self.last_seen_s[name] = max(self.last_seen_s.get(name, _NEVER_S), fix.steady_s)

    def record_status(self, node: int, fields: object, hops: int) -> None:
        """Store a status message, unless `node` is retired or a later one is stored.

        `fields` is the decoded JSON or a NodeStatus. Raises ValueError if it is invalid.
        """
        status = NodeStatus.model_validate(fields).model_copy(update={"t": self._clock.time(), "hops": hops})
        if node in self._site.retired or (node in self.statuses and status.stamp <= self.statuses[node].stamp):
            return
        self.statuses[node] = status
        self.links.add_report(node, status.heard, self._clock.wall_time())
        if status.twin:
            self._duplicate_seen_s[status.twin] = status.t

    def reset_link_baseline(self) -> None:
        """Accept the anchors' current positions: the next reports become the baseline RSSI of their links."""
        self.links.rssi_by_link = {}

    def _get_seen_s(self, number: int, name: str) -> float:
        """Return the time of the node's last status message, fix or appearance in a scan, or -inf."""
        status = self.statuses.get(number)
        return max(status.t if status else _NEVER_S, self.last_seen_s.get(normalise_anchor_name(name), _NEVER_S))

    def _sends_status(self, anchor: Anchor) -> bool:
        """Return whether to expect status messages. An anchor that only advertises may have no route to the host."""
        if not anchor.number:
            return False
        advertiser_numbers = self._site.ble_anchor_numbers - self._site.listener_numbers
        return anchor.number in self.statuses or anchor.number not in advertiser_numbers

    def _get_anchor_state(self, anchor: Anchor, link_changes: dict[int, str], now_s: float) -> str:
        name = normalise_anchor_name(anchor.name)
        sends_status = self._sends_status(anchor)
        timeout_s = self.status_timeout_s if sends_status else _PASSIVE_ANCHOR_TIMEOUT_S
        if self.connected_since_s is None:
            return "unknown"
        if name in self.offline_anchors:
            return "dead"
        if now_s - self._get_seen_s(anchor.number or 0, anchor.name) < timeout_s:
            if anchor.number in link_changes:
                return "moved?"
            return "changed" if name in self.faults and not self.faults[name].healed else "ok"
        if now_s - self.connected_since_s < timeout_s:
            return "unknown"
        return "dead" if sends_status else "unheard"

    def _get_tag_state(self, seen_s: float, now_s: float, node: int) -> str:
        if self.connected_since_s is None:
            return "unknown"
        _, stationary_interval_s = self._site.get_intervals_s(node)
        timeout_s = _MAX_MISSED_REPORTS * max(stationary_interval_s, self._next_fix_s.get(node, 0), _MIN_TAG_INTERVAL_S)
        heartbeat_s = self._site.get_heartbeat_s(node)
        if now_s - seen_s < timeout_s:
            return "ok"
        # A sleeping tag's earlier heartbeats may have found no host.
        min_connected_s = MAX_SLEEP_RATIO * heartbeat_s if heartbeat_s else min(timeout_s, self.status_timeout_s)
        return "silent" if now_s - self.connected_since_s > min_connected_s else "unknown"

    def get_anchor_states(self) -> dict[str, str]:
        """Return each anchor's state by name: ok, moved?, changed, dead, unheard or unknown."""
        link_changes = self.links.detect_changes()
        now_s = self._clock.time()
        return {anchor.name: self._get_anchor_state(anchor, link_changes, now_s) for anchor in self._site.anchors}

    def _describe_problems(self, number: int, name: str, link_changes: dict[int, str]) -> str | None:
        """Return a node's problems in one line, or None. `number` is 0 for a third-party anchor."""
        fault = self.faults.get(normalise_anchor_name(name))
        problems = [str(fault) if fault else link_changes.get(number)]
        if report := self.source_reports.get(normalise_anchor_name(name)):
            problems.append(report.problem)
        if status := self.statuses.get(number):
            problems += [status.crash, status.refused, status.version_problem]
            if status.tuned not in (0, status.channel):
                problems.append(f"is on channel {status.tuned}, and was set to {status.channel}")
        if low_battery := describe_low_battery(self.batteries.get(number, {})):
            problems.append(f"low battery: {low_battery}")
        if self._clock.time() - self._duplicate_seen_s.get(number, _NEVER_S) < _DUPLICATE_WARNING_S:
            problems.append("a second board, or a replayed frame, is received under this name")
        return "; ".join(filter(None, problems)) or None

    def _get_numbered_rows(self, anchor_states: dict[str, str], link_changes: dict[int, str]) -> list[dict[str, Any]]:
        """Return the rows of our own nodes and of the site's devices, by ascending number."""
        names = self._site.node_names | self._site.tracked_names
        now_s = self._clock.time()
        losses = self._log.count_losses()
        rows = []
        for number in sorted((names.keys() | self.statuses.keys()) - set(self._site.retired)):
            name = names.get(number, make_unlisted_name(number))
            seen_s = self._get_seen_s(number, name)
            row: dict[str, Any] = {
                "name": name,
                "number": number,
                "role": None if number in self._site.node_names else "device",
                "state": anchor_states.get(name) or self._get_tag_state(seen_s, now_s, number),
                "seen_s_ago": max(round(now_s - seen_s), 0) if seen_s > _NEVER_S else None,
                "lost": losses.lost_counts.get(number),
                "gaps": losses.restart_counts.get(number),
                "problem": self._describe_problems(number, name, link_changes),
            }
            if status := self.statuses.get(number):
                row |= status.model_dump(include={"role", "version", "reset", "dropped", "rejected"})
                row["model"] = f"{status.model:08x}" if status.model else None
                if status.app:
                    row["app"] = status.app_name or storage.APP
                    row["app_id"] = f"{status.app:08x}"
                    row["app_version"] = status.app_version or row["app_id"]
                row["via"] = names.get(status.parent)
                row["link_dbm"] = dict(status.heard).get(status.parent)
            rows.append(row)
        return rows

    def _get_third_party_rows(
        self, anchor_states: dict[str, str], link_changes: dict[int, str]
    ) -> list[dict[str, Any]]:
        """Return the rows of the anchors without a number, and of the receivers that site.toml does not list."""
        states = {anchor.name: anchor_states[anchor.name] for anchor in self._site.anchors if not anchor.number}
        states |= {name: "unlisted" for name, report in self.source_reports.items() if report.is_unlisted}
        rows = []
        for name, state in states.items():
            report = self.source_reports.get(normalise_anchor_name(name))
            row: dict[str, Any] = {"name": name, "role": "third party", "state": state}
            row["rejected"] = report.rejected_count if report else None
            row["problem"] = self._describe_problems(0, name, link_changes)
            rows.append(row)
        return rows

    def get_status_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `radiofix status`. Each has every column, with None where a value is unknown."""
        anchor_states = self.get_anchor_states()
        link_changes = self.links.detect_changes()
        rows = self._get_numbered_rows(anchor_states, link_changes)
        rows += self._get_third_party_rows(anchor_states, link_changes)
        return [dict.fromkeys(_COLUMNS) | row for row in rows]
