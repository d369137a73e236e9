"""Our own listening anchors as a source of device readings, and the scan for unlisted devices."""

import math
import struct
from typing import Any

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.protocol import messages
from radiofix_node.protocol.entry_sizes import get_id_size

from ...gateway.session import GatewaySession
from ...log.packing import decode_rssi
from ...site.device_list import get_device_code
from .source import DeviceSource
from .tracking import DeviceReading, DeviceTracker

_HEADER = struct.Struct(messages.DETECTIONS_HEADER)
_REPORT_DELAY_S = 0.1  # from the end of an anchor's scan window to the arrival of its report
_READING_TIMEOUT_INTERVALS = 1.5  # a reading is valid until the next report, with a margin for jitter
_ANCHOR_TIMEOUT_INTERVALS = 5
_RANDOM_ADDRESS_TYPE = 1
_STATIC_ADDRESS_BITS = 0b11  # the top two bits of a random address that does not rotate
_UNKNOWN_ENTRY_HEADER_BYTES = 3  # RSSI code, marker and address type; the id follows


class ListenerSource(DeviceSource):
    """Passes the listening anchors' DETECTIONS messages to `devices`."""

    def __init__(self, devices: DeviceTracker) -> None:
        super().__init__(devices)
        self._reported_s: dict[str, float] = {}  # by anchor
        self.reload_site()
        self._session.handlers[messages.DETECTIONS] = self._handle_report

    def reload_site(self) -> None:
        """Load the site's devices and listening anchors."""
        site = self._session.site
        self._devices_by_code = {get_device_code(device): device for device in site.devices}
        self._anchor_names = {
            anchor.number: normalise_anchor_name(anchor.name) for anchor in site.anchors if anchor.listen
        }

    def poll(self, now_s: float) -> None:
        """Do nothing: the session passes each report to this source as it arrives."""

    def get_online_until_s(self, anchor: str) -> float:
        """Return the current time if `anchor` has reported recently, else -inf."""
        now_s = self._session.clock.time()
        report_age_s = now_s - self._reported_s.get(anchor, -math.inf)
        return now_s if report_age_s < _ANCHOR_TIMEOUT_INTERVALS * self._session.site.interval_s else -math.inf

    def _handle_report(self, node: int, _hops: int, message: bytes) -> None:
        anchor = self._anchor_names[node]
        _kind, window_ms = _HEADER.unpack_from(message)
        window_s = window_ms / 1000
        now_s = self._session.clock.time()
        self._reported_s[anchor] = self._session.health.last_seen_s[anchor] = now_s
        latency_s = window_s / 2 + _REPORT_DELAY_S  # a reading is the mean over the window
        timeout_s = _READING_TIMEOUT_INTERVALS * (window_s + _REPORT_DELAY_S)
        for device_code, rssi_code in struct.iter_unpack(messages.DETECTION_ENTRY, message[_HEADER.size :]):
            if device := self._devices_by_code.get(device_code):
                reading = DeviceReading(decode_rssi(rssi_code), latency_s, timeout_s)
                self._devices.add_reading(device, anchor, reading, now_s, {})


def _describe_device(marker: int, address_type: int, raw_id: bytes) -> dict[str, str]:
    """Return a device's `id`, as site.toml takes it, and its `kind`."""
    if marker == messages.IBEACON_ENTRY:
        uuid, major, minor = struct.unpack(">16sHH", raw_id)
        return {"id": f"iBeacon:{uuid.hex()}-{major}-{minor}", "kind": "iBeacon"}
    if marker == messages.EDDYSTONE_ENTRY:
        return {"id": f"eddystone:{raw_id.hex()}", "kind": "Eddystone"}
    is_rotating = address_type == _RANDOM_ADDRESS_TYPE and raw_id[0] >> 6 != _STATIC_ADDRESS_BITS
    return {"id": raw_id.hex(":"), "kind": "rotating" if is_rotating else "address"}


def scan_nearby_devices(session: GatewaySession, duration_s: float) -> list[dict[str, Any]]:
    """Scan for `duration_s`, and return a row for each unlisted device, strongest first. Nothing is stored.

    A row has `id` and `kind`, and the `node` and `rssi_dbm` of the device's strongest reading.
    """
    rows: dict[bytes, dict[str, Any]] = {}

    def handle_message(node: int, _hops: int, message: bytes) -> None:
        offset = 1  # after the message kind
        while offset < len(message):
            id_offset = offset + _UNKNOWN_ENTRY_HEADER_BYTES
            rssi_code, marker, address_type = message[offset:id_offset]
            offset = id_offset + get_id_size(marker)
            raw_id = message[id_offset:offset]
            rssi_dbm = decode_rssi(rssi_code)
            if raw_id not in rows or rssi_dbm >= rows[raw_id]["rssi_dbm"]:
                reading = {"node": session.site.node_names[node], "rssi_dbm": rssi_dbm}
                rows[raw_id] = _describe_device(marker, address_type, raw_id) | reading

    session.handlers[messages.UNKNOWN_DEVICES] = handle_message
    session.request_flags = dict.fromkeys(session.site.listener_numbers, messages.REQUEST_SURVEY)
    end_s = session.clock.time() + duration_s
    while session.clock.time() < end_s:
        session.step()
    return sorted(rows.values(), key=lambda row: -row["rssi_dbm"])
