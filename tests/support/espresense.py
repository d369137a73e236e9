"""A stub of an ESPresense fleet and its broker, on a stepped clock. Topics and payloads follow the firmware."""

import json
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from radiofix.gateway.session import GatewaySession
from radiofix.integrations.device_setup import attach_devices
from radiofix.monitor.loop import Monitor
from radiofix.monitor.recalibration import Recalibrator
from radiofix.site import load_site
from support.buildings import get_building
from support.fixes import SteppedClock

REPORT_INTERVAL_S = 5
TELEMETRY_INTERVAL_S = 15


def encode_reading(rssi_dbm, version=5, correction_db=0, **fields):
    """Version 5 adds its correction to `rssi` and sends `rawRssi`; 4 subtracts `rxAdj`; 3 sends an integer."""
    corrected_dbm = round(rssi_dbm + correction_db, 2)
    rssi_fields = {
        5: {"rssi": corrected_dbm, "rawRssi": round(rssi_dbm, 2)},
        4: {"rssi": corrected_dbm, "rxAdj": -correction_db},
        3: {"rssi": round(rssi_dbm, 0)},
    }
    return json.dumps(rssi_fields[version] | fields)


def encode_eddystone_id(uid):
    """The firmware prints the namespace's fifth byte twice."""
    return "eddy:" + bytes(uid[index] for index in (0, 1, 2, 3, 4, 4, 5, 6, 7, 8, 9)).hex() + "-" + uid[10:].hex()


def encode_node_name(name):
    """The firmware works on bytes, and merges each run of separators."""
    words = bytes(byte if bytes([byte]).isalnum() or byte == ord("_") else 32 for byte in name.encode()).split()
    return b"_".join(words).strip(b"_").lower().decode()


def write_site(device_id='"phone"', renamed=None):
    """Write the site.toml of `get_building()`, with one device. `device_id` is TOML."""
    text = 'radio = "ble"\n'
    for anchor in get_building().site.anchors:
        text += f'[[anchors]]\nname = "{(renamed or {}).get(anchor.name, anchor.name)}"\n'
        text += f"x = {anchor.x}\ny = {anchor.y}\n"
    text += '[[zones]]\nname = "Hall"\npolygon = [[0, 0], [20, 0], [20, 16], [0, 16]]\n'
    Path("site.toml").write_text(f'{text}[[devices]]\nname = "phone"\nid = {device_id}\n', encoding="utf-8")


def compute_mean_rssi(x_m, y_m):
    """Return the mean RSSI in dBm at each node of `get_building()`."""
    scans = get_building().simulate_scans([(x_m, y_m, 0)] * 50)
    return dict(zip(scans.anchors, np.nanmean(scans.rssi_dbm, axis=0).tolist(), strict=True))


class Fleet:
    """The nodes of site.toml, and a monitor that receives them. Nodes in `failed_nodes` send nothing."""

    def __init__(self, fix_log, model_path=None):
        self.client = SimpleNamespace(is_connected=lambda: True)
        self.oversized_topics = deque()
        self._inbox = []
        self.clock = SteppedClock(1e9, min_step_s=1)
        self._rng = np.random.default_rng(0)
        self.monitor = Monitor(GatewaySession(load_site("."), fix_log, [], self.clock))
        attach_devices(self.monitor, Recalibrator(self.monitor.session), model_path, self)
        self.failed_nodes = set()
        self.fixes = []
        self.events = []

    def pop_messages(self):
        messages = self._inbox
        self._inbox = []
        return messages

    def publish(self, topic, payload, retain=False):
        self._inbox.append(SimpleNamespace(topic=f"espresense/{topic}", payload=payload.encode(), retain=retain))

    def report(self, rssi_by_node, device_id="phone", noise_db=0.7, **fields):
        for node, rssi_dbm in rssi_by_node.items():
            if node not in self.failed_nodes:
                payload = encode_reading(self._rng.normal(rssi_dbm, noise_db), **fields)
                self.publish(f"devices/{device_id}/{encode_node_name(node)}", payload)

    def run(self, duration_s, report=lambda: None, interval_s=REPORT_INTERVAL_S):
        """Step the monitor, and call `report` every `interval_s`."""
        for second in range(duration_s):
            if second % interval_s == 0:
                report()
            if second % TELEMETRY_INTERVAL_S == 0:
                for node in {anchor.name for anchor in self.monitor.session.site.anchors} - self.failed_nodes:
                    self.publish(f"rooms/{encode_node_name(node)}/telemetry", "{}")
            fixes, events = self.monitor.step()
            self.fixes += fixes
            self.events += [event.event for event in events]

    def get_zone(self):
        zones = self.monitor.site_state.zones
        return zones.get_state(next(iter(zones.tags.values())), self.clock.time())

    def get_status_rows(self):
        return {row["name"]: row for row in self.monitor.session.health.get_status_rows()}
