"""Detects when a fault of a node starts or ends: a crashed app, a dead anchor or gateway, or a low battery."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ..gateway.battery import describe_low_battery
from ..gateway.health import make_unlisted_name
from ..gateway.session import GatewaySession
from ..log.state import StateSlot
from ..site.anchor_zones import find_anchor_zones
from .zones import PresenceTracker

_CHECK_INTERVAL_S = 1.0
_GATEWAY_OUTAGE_S = 10.0  # longer than a gateway's restart, which opening its port may cause
_FAULT_EVENTS = {"anchor": "anchor_dead", "gateway": "gateway_dead", "app": "app_crashed", "battery": "battery_low"}
_ONGOING = "ongoing"  # the occurrence id of a fault that must end before it can occur again
_FAULTS_SLOT = StateSlot("announced_faults", dict[str, str], dict)  # the occurrence id by `_Condition.key`


@dataclass(frozen=True)
class HealthEvent:
    """The start or end of a fault of the node `name`, at the epoch time `t`. The field names are its JSON keys."""

    t: float
    event: str
    name: str
    tag: str | None  # `name`, unless the node is an anchor or a gateway
    zone: str | None
    detail: str


class _Condition(NamedTuple):
    """Whether a node has one kind of fault now. `occurrence_id` is empty if it has not, and None if that is unknown."""

    key: str  # a rename does not change it
    kind: str  # a key of _FAULT_EVENTS
    name: str
    occurrence_id: str | None
    detail: str
    tag_number: int | None = None


class HealthEventDetector:
    """Compares the nodes' health with the faults that were announced. Those are saved, so a restart repeats none."""

    def __init__(self, session: GatewaySession, presence: PresenceTracker) -> None:
        self._session = session
        self._presence = presence
        self._announced_faults = session.log.load_state(_FAULTS_SLOT)
        self._checked_s = -math.inf
        self._outage_start_s: float | None = None

    def _list_anchor_conditions(self, has_outage: bool) -> Iterator[_Condition]:
        """Yield each anchor's condition. In an outage the gateways are dead, and the other anchors are unknown."""
        session = self._session
        states = session.health.get_anchor_states()
        has_known_gateway = False
        for anchor in session.site.anchors:
            status = session.health.statuses.get(anchor.number or 0)
            is_gateway = status is not None and status.role == "gateway"
            has_known_gateway |= is_gateway
            state = "dead" if is_gateway and has_outage else states[anchor.name]
            occurrence_id = None if state in ("unknown", "unheard") else _ONGOING if state == "dead" else ""
            key = f"anchor {anchor.number or normalise_anchor_name(anchor.name)}"
            yield _Condition(key, "gateway" if is_gateway else "anchor", anchor.name, occurrence_id, "does not report")
        if session.port:  # a gateway that has never reported is known only by its port
            is_dead = has_outage and not has_known_gateway
            occurrence_id = _ONGOING if is_dead else "" if session.is_connected else None
            yield _Condition("port", "gateway", session.port, occurrence_id, "does not report")

    def _list_tag_conditions(self) -> Iterator[_Condition]:
        site = self._session.site
        health = self._session.health
        names = site.tracked_names
        for number in sorted((health.statuses.keys() | health.batteries.keys()) - set(site.retired)):
            name = names.get(number, make_unlisted_name(number))
            if status := health.statuses.get(number):
                yield _Condition(f"app {number}", "app", name, status.app_crash_id, status.app_error, number)
            if readings := health.batteries.get(number):
                detail = describe_low_battery(readings)
                yield _Condition(f"battery {number}", "battery", name, _ONGOING if detail else "", detail, number)

    def _create_event(self, condition: _Condition) -> HealthEvent:
        if condition.tag_number is None:
            tag = None
            zone = find_anchor_zones(self._session.site).get(condition.name)
        else:
            tag = condition.name
            presence = self._presence.tags.get(condition.tag_number)
            zone = presence.zone if presence else None
        wall_s = self._session.clock.wall_time()
        if condition.occurrence_id:
            return HealthEvent(wall_s, _FAULT_EVENTS[condition.kind], condition.name, tag, zone, condition.detail)
        return HealthEvent(wall_s, f"{condition.kind}_recovered", condition.name, tag, zone, "")

    def detect_events(self) -> list[HealthEvent]:
        """Return the events since the last call. If there are any, the caller must commit the log."""
        session = self._session
        now_s = session.clock.time()
        if now_s - self._checked_s < _CHECK_INTERVAL_S:
            return []
        self._checked_s = now_s
        if session.is_connected:
            self._outage_start_s = None
        elif self._outage_start_s is None or session.was_paused:
            self._outage_start_s = now_s
        has_outage = self._outage_start_s is not None and now_s - self._outage_start_s >= _GATEWAY_OUTAGE_S
        events = []
        for condition in (*self._list_anchor_conditions(has_outage), *self._list_tag_conditions()):
            occurrence_id = condition.occurrence_id
            if occurrence_id is not None and occurrence_id != self._announced_faults.get(condition.key, ""):
                self._announced_faults[condition.key] = occurrence_id
                events.append(self._create_event(condition))
        if events:
            session.health.save()  # an older state would end these faults after a kill
            session.log.save_state(_FAULTS_SLOT, self._announced_faults)
        return events
