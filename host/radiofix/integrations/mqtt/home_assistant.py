"""Builds the payloads of Home Assistant's MQTT discovery, for each tag and for the anchors."""

import re
from collections.abc import Mapping
from typing import Any

from radiofix_node.protocol.messages import VERSION

MAX_ANCHOR_SENSORS = 64
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,31}")  # any other name could inject template code
_METRES: dict[str, Any] = {"unit_of_measurement": "m", "suggested_display_precision": 1}
_DIAGNOSTIC = {"entity_category": "diagnostic"}
_KNOWN_VALUES: dict[str, dict[str, Any]] = {
    "battery_v": {
        "name": "Battery",
        "device_class": "voltage",
        "unit_of_measurement": "V",
        "suggested_display_precision": 2,
    }
    | _DIAGNOSTIC,
    "battery": {"name": "Battery", "device_class": "battery", "unit_of_measurement": "%"} | _DIAGNOSTIC,
}
_HOME = "value_json['home']"
# `in_zones` cannot be reset to unknown, so the tracker is unavailable while `home` is null.
_IN_ZONES_TEMPLATE = (
    f"{{{{ ({{'in_zones': ['zone.home'] if {_HOME} else []}}"
    f" if value_json is defined and {_HOME} is not none else {{}}) | tojson }}}}"
)
_HOME_IS_KNOWN_TEMPLATE = f"{{{{ ('offline' if {_HOME} is none else 'online') if value_json is defined else '' }}}}"


def _make_sensor(name: str, key: str, parent: str = "value_json", **options: Any) -> dict[str, Any]:
    """Return the component that shows `parent[key]`. The payload is empty while a retained state is being deleted."""
    template = f"{{{{ {parent}.get('{key}') if value_json is defined else none }}}}"
    return {"platform": "sensor", "name": name, "value_template": template} | options


def make_tag_components(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a tag's components by key, with a sensor for each of its own `values` that has a plain name."""
    components = {key: _make_sensor(key.capitalize(), key, **_METRES) for key in ("x", "y", "radius")}
    components |= {
        "zone": _make_sensor("Zone", "zone"),
        "floor": _make_sensor("Floor", "floor"),
        "floor_name": _make_sensor("Floor name", "floor_name"),
    }
    components["last_seen"] = _make_sensor("Last seen", "last_seen", device_class="timestamp", **_DIAGNOSTIC)
    components["presence"] = {
        "platform": "device_tracker",
        "name": None,
        "source_type": "bluetooth_le",
        "json_attributes_template": _IN_ZONES_TEMPLATE,
    }
    for key in filter(_PLAIN_NAME.fullmatch, values):
        sensor = _make_sensor(key.replace("_", " ").capitalize(), key, "value_json['values']")
        components[f"value_{key}"] = sensor | _KNOWN_VALUES.get(key, {})
    return components


def make_anchor_components(keys_by_name: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Return a sensor for each anchor. `keys_by_name` has each anchor's key in the state payload, which is a slug."""
    return {key: _make_sensor(f"Anchor {name}", key, **_DIAGNOSTIC) for name, key in keys_by_name.items()}


def _get_topic_options(platform: str, state_topic: str, status_topic: str) -> dict[str, Any]:
    """Return a component's subscriptions. They cannot be shared, since a device tracker must have no `state_topic`."""
    if platform == "sensor":
        return {"state_topic": state_topic, "availability_topic": status_topic}
    availability = [{"topic": status_topic}, {"topic": state_topic, "value_template": _HOME_IS_KNOWN_TEMPLATE}]
    return {"json_attributes_topic": state_topic, "availability": availability, "availability_mode": "all"}


def make_discovery_payload(
    device_id: str, name: str, state_topic: str, status_topic: str, components: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Return the payload of Home Assistant's device-based discovery."""
    return {
        "device": {"identifiers": [device_id], "name": name},
        "origin": {"name": "radiofix", "sw_version": VERSION},
        "components": {
            key: component
            | _get_topic_options(component["platform"], state_topic, status_topic)
            | {"unique_id": f"{device_id}_{key}"}
            for key, component in components.items()
        },
    }
