"""Publishes fixes, zones and the anchors' health, and keeps Home Assistant's discovery consistent with the site."""

import json
import math
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypedDict

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ...gateway.clock import to_wall_time
from ...log.records import Event, Fix
from ...log.state import StateSlot
from ...monitor.loop import Monitor
from ...monitor.site_state import is_late
from ...monitor.zones import AWAY, OUTSIDE, UNKNOWN
from ...site import Site
from . import home_assistant
from .broker import Broker, to_slug

_MIN_MOVE_M = 0.5  # a smaller change of position is noise, and does not update the state
_LAST_SEEN_INTERVAL_S = 60.0  # between states that differ only in `last_seen`
_REFRESH_INTERVAL_S = 1.0  # between checks of every tag, for timeouts, and of the anchors
_POSITION_KEYS = ("x", "y", "radius")
_IMMEDIATE_KEYS = ("zone", "floor", "tag", "values")  # a change in any of these is published at once
_SITE_KEY = "site"


class _Entity(TypedDict):
    """A tag's id in Home Assistant, which survives a rename, and the topics that are retained for it."""

    id: str
    topics: list[str]


_ENTITIES_SLOT = StateSlot("entities", dict[str, _Entity], dict)  # by node number, or _SITE_KEY


class _PublishedState(NamedTuple):
    time_s: float
    state: dict[str, Any]


def get_root_topic(site: Site, is_simulated: bool) -> str:
    """Return the prefix of all of the site's topics. A simulated site has its own."""
    suffix = "-simulated" if is_simulated else ""
    return f"radiofix/{to_slug(site.name)}{suffix}"


class Publisher:
    """A listener of the monitor that publishes to `broker`. `prefix` is Home Assistant's discovery prefix.

    Home Assistant records every change, so a change of position alone updates `state` at most every `interval_s`.
    """

    def __init__(self, broker: Broker, monitor: Monitor, interval_s: float, prefix: str) -> None:
        self._broker = broker
        self._monitor = monitor
        self._interval_s = interval_s
        self._prefix = prefix
        self._session = monitor.session
        self._site = monitor.session.site
        self._root_topic = get_root_topic(self._site, self._session.is_simulated)
        self._entities = self._session.log.load_state(_ENTITIES_SLOT)
        self._position_fixes: dict[int, Fix] = {}  # by node: the last `ok` fix on its confirmed floor
        self._connection_count = 0
        self._refreshed_s = -math.inf
        self.clear_cache()

    def clear_cache(self) -> None:
        """Cause everything to be published again, as a restart of the broker or of Home Assistant requires."""
        self._published_states: dict[int, _PublishedState] = {}  # by node
        self._retained_payloads: dict[str, str] = {}  # by topic

    def _publish_retained(self, topic: str, payload: str | dict[str, Any]) -> None:
        """Publish `payload` as a retained message, unless it is unchanged. An empty string deletes the topic."""
        text = payload if isinstance(payload, str) else json.dumps(payload)
        if self._retained_payloads.get(topic) != text:
            self._retained_payloads[topic] = text
            self._broker.client.publish(topic, text, qos=1, retain=True)

    def _make_entity_id(self, key: str, name: str) -> str:
        """Return an unused Home Assistant id for the entity `key`, derived from its `name`."""
        entity_id = self._root_topic.replace("/", "_")
        if key != _SITE_KEY:
            entity_id += f"_{to_slug(name)}"
        if any(entity["id"] == entity_id for entity in self._entities.values()):
            entity_id += f"_{key}"
        return entity_id

    def _publish_discovery(self, key: str, name: str, state_topic: str, components: dict[str, dict[str, Any]]) -> None:
        entity_id = self._entities[key]["id"] if key in self._entities else self._make_entity_id(key, name)
        config_topic = f"{self._prefix}/device/{entity_id}/config"
        entity = _Entity(id=entity_id, topics=[config_topic, state_topic])
        if self._entities.get(key) != entity:
            self._store_entity(key, entity)
        status_topic = f"{self._root_topic}/status"
        payload = home_assistant.make_discovery_payload(entity_id, name, state_topic, status_topic, components)
        self._publish_retained(config_topic, payload)

    def _store_entity(self, key: str, entity: _Entity | None) -> None:
        """Save `entity` in the log, or remove it if None. Delete the retained topics that become unused."""
        old_topics = self._entities.pop(key)["topics"] if key in self._entities else []
        if entity:
            self._entities[key] = entity
        used_topics = {topic for stored in self._entities.values() for topic in stored["topics"]}
        for topic in set(old_topics) - used_topics:
            self._publish_retained(topic, "")
        self._session.log.save_state(_ENTITIES_SLOT, self._entities)
        self._session.log.commit()

    def _get_tag_state(self, node: int, now_s: float) -> dict[str, Any]:
        """Return the payload of the tag's `state` topic. It has a position only while the tag is on the site."""
        site_state = self._monitor.site_state
        presence = site_state.zones.tags[node]
        zone = site_state.zones.get_state(presence, now_s)
        latest_fix = site_state.latest_fixes.get(node)
        if latest_fix and latest_fix.status == "ok" and latest_fix.floor == presence.floor:
            self._position_fixes[node] = latest_fix
        is_present = zone not in (AWAY, OUTSIDE, UNKNOWN)
        position_fix = self._position_fixes.get(node) if is_present else None
        has_position = position_fix is not None and position_fix.x is not None
        floor = presence.floor if is_present else None
        last_seen = datetime.fromtimestamp(to_wall_time(self._session.clock, presence.seen_s), UTC)
        return {
            **{key: round(getattr(position_fix, key), 1) if has_position else None for key in _POSITION_KEYS},
            "floor": floor,
            "floor_name": None if floor is None else self._site.get_floor_name(floor),
            "tag": presence.name,
            "zone": zone,
            "home": None if zone == UNKNOWN else zone != AWAY,
            "last_seen": last_seen.isoformat(timespec="seconds"),
            "values": dict(site_state.values[node]),
        }

    def _is_due(self, node: int, state: dict[str, Any], now_s: float) -> bool:
        """Return whether `state` should replace the tag's published state now."""
        if node not in self._published_states:
            return True
        published_s, previous = self._published_states[node]
        has_position = state["x"] is not None
        if has_position != (previous["x"] is not None) or any(state[key] != previous[key] for key in _IMMEDIATE_KEYS):
            return True
        elapsed_s = now_s - published_s
        distance_m = math.dist((state["x"], state["y"]), (previous["x"], previous["y"])) if has_position else 0
        if distance_m >= _MIN_MOVE_M and elapsed_s >= self._interval_s:
            return True
        return state["last_seen"] != previous["last_seen"] and elapsed_s >= _LAST_SEEN_INTERVAL_S

    def _publish_tag(self, node: int, now_s: float) -> None:
        state = self._get_tag_state(node, now_s)
        if self._is_due(node, state, now_s):
            topic = f"{self._root_topic}/{to_slug(state['tag'])}/state"
            self._publish_discovery(str(node), state["tag"], topic, home_assistant.make_tag_components(state["values"]))
            self._publish_retained(topic, state)
            self._published_states[node] = _PublishedState(now_s, state)

    def _publish_site(self) -> None:
        """Delete the entities of removed tags, and publish the anchors' states and the monitor's availability."""
        tags = self._monitor.site_state.zones.tags
        for key in [key for key in self._entities if key != _SITE_KEY and int(key) not in tags]:
            self._store_entity(key, None)
            self._published_states.pop(int(key), None)
        keys_by_name = {
            anchor.name: f"n{anchor.number}" if anchor.number else to_slug(normalise_anchor_name(anchor.name))
            for anchor in self._site.anchors[: home_assistant.MAX_ANCHOR_SENSORS]
        }
        topic = f"{self._root_topic}/anchors"
        anchor_states = self._session.health.get_anchor_states()
        self._publish_discovery(_SITE_KEY, self._site.name, topic, home_assistant.make_anchor_components(keys_by_name))
        self._publish_retained(topic, {key: anchor_states[name] for name, key in keys_by_name.items()})
        self._publish_retained(f"{self._root_topic}/status", "online" if self._session.is_connected else "offline")

    def __call__(self, fixes: list[Fix], events: list[Event]) -> None:
        """Publish the new `fixes`, `events` and health events, and each state that is due."""
        client = self._broker.client
        now_s = self._session.clock.time()
        for event in events:  # QoS 1 queues events during an outage; states are published again after it
            client.publish(f"{self._root_topic}/{to_slug(event.tag)}/event", json.dumps(vars(event)), qos=1)
        for health_event in self._monitor.health_events:
            client.publish(f"{self._root_topic}/health", json.dumps(vars(health_event)), qos=1)
        if not client.is_connected():
            return
        if self._broker.connection_count != self._connection_count:
            self._connection_count = self._broker.connection_count
            self._refreshed_s = -math.inf
            self.clear_cache()
        for fix in fixes:
            subtopic = "late" if is_late(fix, now_s) else "fix"
            client.publish(f"{self._root_topic}/{to_slug(fix.tag)}/{subtopic}", json.dumps(fix.to_summary()))
        is_refresh_due = now_s - self._refreshed_s >= _REFRESH_INTERVAL_S
        updated_nodes = {fix.node for fix in fixes} | {event.node for event in events}
        for node in self._monitor.site_state.zones.tags:
            if is_refresh_due or node in updated_nodes:
                self._publish_tag(node, now_s)
        if is_refresh_due:  # after the tags' states, so that no outdated state is shown as available
            self._refreshed_s = now_s
            self._publish_site()
