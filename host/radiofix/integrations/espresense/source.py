"""ESPresense nodes as anchors: their readings come from an MQTT broker."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from paho.mqtt.client import MQTTMessage

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ...gateway.health import SourceReport
from ...log.records import Value
from ...site.entries import normalize_device_id
from ...site.keys import redact_irk
from ..devices.source import DeviceSource
from ..devices.tracking import DeviceReading, DeviceTracker
from ..mqtt.broker import Broker
from .rssi_filter import MIN_RSSI_DBM, READING_TIMEOUT_S, DeviceLinks
from .topics import to_node_slug

log = logging.getLogger(__name__)
_MAX_PAYLOAD_BYTES = 2000  # a reading has about 200
_MAX_TEXT_LENGTH = 64
_MAX_UNLISTED_NODES = 32  # further ones are not reported
_TELEMETRY_TIMEOUT_S = 20.0  # nodes send telemetry every 15 s
_OFFLINE_TIMEOUT_S = 120.0  # without any message
_CHECK_INTERVAL_S = 2.0
_SHARED_ID_HOLD_S = 30.0  # so that the status does not flicker while two devices pass each other
_SHARED_ID_PROBLEM = "its id is received from two positions at once, so two devices share it; give each its own id"


@dataclass(frozen=True, slots=True)
class Reading:
    """One node's report of one device. `interval_s` is the mean time between advertisements, or 0 if not reported."""

    rssi_dbm: float
    name: str
    mac: str
    interval_s: float
    values: dict[str, Value]


def open_broker(url: str, ca_file: Path | None = None) -> Broker:
    """Return a broker, not yet connected, that subscribes to ESPresense's readings and node states."""
    topics = ["espresense/devices/+/+", "espresense/rooms/+/status", "espresense/rooms/+/telemetry"]
    broker = Broker(url, ca_file, None, topics, qos=0)
    broker.max_payload_bytes = _MAX_PAYLOAD_BYTES
    return broker


@lru_cache(4096)
def _to_key(device_id: str) -> str:
    return normalize_device_id(redact_irk(device_id))


def _to_printable(text: object) -> str:
    return "".join(filter(str.isprintable, str(text)[:_MAX_TEXT_LENGTH]))


def _get_number(fields: dict[str, Any], key: str, default: float | None = None) -> float:
    value = fields.get(key, default)
    if not isinstance(value, float):
        raise ValueError(f"`{key}` is missing or is not a number")
    return value


def parse_reading(payload: bytes) -> Reading:
    """Parse a reading, and undo the node's RSSI correction, which Companion keeps changing.

    ESPresense 5 sends the uncorrected value as `rawRssi`; earlier versions subtract `rxAdj` from `rssi`.
    Raises ValueError with a cause that does not quote the payload, which may hold an IRK.
    """
    try:
        fields = json.loads(payload, parse_int=float)
    except ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("the payload is not a JSON object")
    if "rawRssi" in fields:
        rssi_dbm = _get_number(fields, "rawRssi")
    else:
        rssi_dbm = round(_get_number(fields, "rssi") + _get_number(fields, "rxAdj", 0.0), 2)
    if not MIN_RSSI_DBM <= rssi_dbm < 0:
        raise ValueError(f"the RSSI is {rssi_dbm:g} dBm, outside {MIN_RSSI_DBM} to 0")
    battery = fields.get("batt")
    interval_ms = fields.get("int")
    return Reading(
        rssi_dbm,
        name=str(fields.get("name", "")),
        mac=str(fields.get("mac", "")),
        interval_s=interval_ms / 1000 if isinstance(interval_ms, float) and 0 < interval_ms < math.inf else 0,
        values={"battery": round(battery)} if isinstance(battery, float) and 0 <= battery <= 100 else {},
    )


def list_nearby_devices(messages: Iterable[MQTTMessage]) -> list[dict[str, Any]]:
    """Return a row for each device in the MQTT `messages`, with its strongest reading, strongest first."""
    rows: dict[str, dict[str, Any]] = {}
    for message in messages:
        _, kind, device_id, node = message.topic.split("/")
        if kind != "devices" or message.retain or device_id.startswith("node:"):
            continue
        try:
            reading = parse_reading(bytes(message.payload))
        except ValueError:
            continue
        if device_id not in rows or reading.rssi_dbm > rows[device_id]["rssi_dbm"]:
            name = _to_printable(reading.name)
            rows[device_id] = {"id": redact_irk(device_id), "name": name, "node": node, "rssi_dbm": reading.rssi_dbm}
    return sorted(rows.values(), key=lambda row: -row["rssi_dbm"])


class EspresenseSource(DeviceSource):
    """Passes the readings of listed devices to a DeviceTracker, and reports the nodes' faults to the session's health.

    Readings of devices that the site does not list are dropped unread.
    """

    def __init__(self, broker: Broker, devices: DeviceTracker) -> None:
        super().__init__(devices)
        self._broker = broker
        self._links: dict[int, DeviceLinks] = defaultdict(lambda: DeviceLinks(self._is_online))  # by device number
        self._telemetry_anchors: set[str] = set()
        self._rejected_counts: Counter[str] = Counter()  # by anchor, or by the name of an unlisted node
        self._rejection_causes: dict[str, str] = {}
        self._unlisted_nodes: set[str] = set()
        self._logged_problems: set[tuple[str, str]] = set()
        self._received_s = self._checked_s = -math.inf
        devices.scans_per_interval = 2  # its readings lag already, and nodes report independently
        devices.reload_site()
        self.reload_site()

    def reload_site(self) -> None:
        """Map topic levels to the site's anchors. An exact name has priority over a slug."""
        names = [anchor.name for anchor in self._session.site.anchors if not (anchor.number or anchor.scanner)]
        self._anchors = {to_node_slug(name): normalise_anchor_name(name) for name in names}
        self._anchors |= {normalise_anchor_name(name): normalise_anchor_name(name) for name in names}
        self._anchors.pop("", None)
        for node in [node for node in self._unlisted_nodes if self._find_anchor(node)]:
            self._unlisted_nodes.remove(node)
            del self._rejected_counts[node], self._rejection_causes[node]

    def _find_anchor(self, node: str) -> str | None:
        if anchor := self._anchors.get(node) or self._anchors.get(normalise_anchor_name(node)):
            return anchor
        return self._anchors.get(re.sub("_+", "_", to_node_slug(node)))  # a site may have `a_b` for the node `a__b`

    def get_online_until_s(self, anchor: str) -> float:
        """Return the latest time at which `anchor` is known to have been reporting, or -inf if it is down.

        A node's last will can come minutes after it fails, so its telemetry counts too, if it sends any.
        """
        now_s = self._session.clock.time()
        health = self._session.health
        if anchor not in self._anchors or anchor in health.offline_anchors or not self._broker.client.is_connected():
            return -math.inf
        if anchor not in self._telemetry_anchors:
            return now_s if now_s - self._received_s < _OFFLINE_TIMEOUT_S else -math.inf
        received_s = health.last_seen_s[anchor]
        return min(received_s + _TELEMETRY_TIMEOUT_S, now_s) if now_s - received_s < _OFFLINE_TIMEOUT_S else -math.inf

    def _is_online(self, anchor: str) -> bool:
        return self.get_online_until_s(anchor) >= self._checked_s

    def _reject(self, name: str, cause: str) -> None:
        self._rejected_counts[name] += 1
        self._rejection_causes[name] = cause

    def _reject_unlisted(self, node: str) -> None:
        node = normalise_anchor_name(_to_printable(node))
        if node in self._unlisted_nodes or len(self._unlisted_nodes) < _MAX_UNLISTED_NODES:
            self._unlisted_nodes.add(node)
            self._reject(node, "site.toml lists no ESPresense node of this name")

    def handle_message(self, topic: str, payload: bytes | None, is_retained: bool, now_s: float) -> None:
        """Handle one MQTT message, received at `now_s`. `payload` is None if it exceeded the size limit."""
        _, kind, first_level, second_level = topic.split("/")
        node, subject = (second_level, "reading") if kind == "devices" else (first_level, second_level)
        health = self._session.health
        anchor = self._find_anchor(node)
        if is_retained and subject != "status":  # its age is unknown
            return
        if not anchor:
            if subject != "status":  # a removed node's retained status stays on the broker
                self._reject_unlisted(node)
            return
        if subject == "status" and payload == b"offline":
            health.offline_anchors.add(anchor)
            return
        health.offline_anchors.discard(anchor)
        health.last_seen_s[anchor] = self._received_s = now_s
        if subject == "telemetry":
            self._telemetry_anchors.add(anchor)
        elif subject == "reading":
            self._receive_reading(anchor, _to_key(first_level), payload, now_s)

    def _receive_reading(self, anchor: str, key: str, payload: bytes | None, now_s: float) -> None:
        if not (device := self._devices.devices_by_key.get(key)):
            return
        if payload is None:
            self._reject(anchor, f"the payload is larger than {_MAX_PAYLOAD_BYTES} bytes")
            return
        try:
            reading = parse_reading(payload)
        except ValueError as error:
            self._reject(anchor, str(error))
            return
        rssi_dbm = self._links[device.number].filter_reading(anchor, key, reading.mac, reading.rssi_dbm, now_s)
        if rssi_dbm is not None:
            device_reading = DeviceReading(round(2 * rssi_dbm) / 2, 0, READING_TIMEOUT_S, reading.interval_s)
            self._devices.add_reading(device, anchor, device_reading, now_s, reading.values)

    def _check_faults(self, now_s: float) -> None:
        """Mark the devices whose id is shared, rebuild the health reports, and log each new problem once."""
        problems: dict[str, list[str]] = defaultdict(list)
        for name, cause in self._rejection_causes.items():
            problems[name].append(f"messages are rejected: {cause}")
        for number, device_name in self._session.site.tracked_names.items():
            if not (links := self._links.get(number)):
                continue
            if links.is_id_shared(now_s):
                self._devices.doubtful_until_s[number] = now_s + _SHARED_ID_HOLD_S
            if now_s < self._devices.doubtful_until_s.get(number, -math.inf):
                problems[normalise_anchor_name(device_name)].append(_SHARED_ID_PROBLEM)
            for anchor, rssi_dbm in links.stuck_rssi_dbm.items():
                problems[anchor].append(f"is stuck at {rssi_dbm:g} dBm for {device_name}, which is ignored; restart it")
        self._session.health.source_reports = {
            name: SourceReport(
                problem="; ".join(texts),
                rejected_count=self._rejected_counts[name],
                is_unlisted=name in self._unlisted_nodes,
            )
            for name, texts in problems.items()
        }
        # The text before the colon identifies a problem, so that a varying cause cannot flood the journal.
        current = {(name, text.partition(":")[0]): text for name, texts in problems.items() for text in texts}
        for key in sorted(current.keys() - self._logged_problems):
            log.warning("%s: %s", key[0], current[key])
        self._logged_problems = set(current)

    def poll(self, now_s: float) -> None:
        """Handle the broker's messages, and check for faults when that is due."""
        while self._broker.oversized_topics:
            self.handle_message(self._broker.oversized_topics.popleft(), None, False, now_s)
        for message in self._broker.pop_messages():
            self.handle_message(message.topic, bytes(message.payload), message.retain, now_s)
        if self._broker.client.is_connected():
            self._session.source_online_s = now_s
        if now_s - self._checked_s >= _CHECK_INTERVAL_S:
            self._checked_s = now_s
            self._check_faults(now_s)
