"""Third-party BLE devices, received by an ESPresense fleet through a real Mosquitto."""

import json
import threading
from itertools import cycle
from pathlib import Path

import pytest

from radiofix import save_model
from radiofix.site import load_site
from support.buildings import get_building, get_trained_model
from support.commands import get_error_message, run_command
from support.espresense import encode_reading

IRK = "irk:ec0234a357c8ad05341010a60a397d9b"
COMPANION = f"""
mqtt: {{password: hunter2}}
floors:
  - {{id: up, name: Loft, bounds: [[0, 0, 3], [9, 9, 6]]}}
  - id: ground
    name: Ground
    bounds: [[0, 0, 0], [9, 9, 3]]
    rooms: [{{name: Kitchen, points: [[0, 0], [4, 0], [4, 4], [0, 4], [0, 0]]}}]
nodes:
  - {{name: Living Room, point: [1, 2, 1], floors: [ground, up]}}
  - {{name: Attic, point: [3, 2, 4.5], floors: [ground, up]}}
devices: [{{id: "{IRK}", name: Phone}}, {{id: "*"}}]
"""


@pytest.fixture
def fleet(mosquitto):
    """Publish a phone at (5, 4), an unlisted device and malformed payloads continuously. Yield the broker's URL."""
    anchors = "".join(
        f'[[anchors]]\nname = "{anchor.name}"\nx = {anchor.x}\ny = {anchor.y}\n'
        for anchor in get_building().site.anchors
    )
    Path("site.toml").write_text(f'interval_s = 0.3\n{anchors}[[devices]]\nname = "ghost"\nid = "ghost"\n')
    stop_event = threading.Event()
    publish = mosquitto.client.publish
    publish("espresense/devices/ghost/ap0", '{"rssi": -50}', retain=True)

    def send():
        scans = get_building().simulate_scans([(5, 4, 0)] * 500)
        for scan_dbm in scans.rssi_dbm.tolist():
            for node, rssi_dbm, version in zip(scans.anchors, scan_dbm, cycle((4, 5)), strict=False):
                publish(f"espresense/devices/{IRK}/{node}", encode_reading(rssi_dbm, version, -20, batt=80))
            publish("espresense/devices/passerby/ap0", '{"rssi": -120, "name": "Stranger"}')
            for malformed_payload in (
                "",
                "[1]",
                '{"rssi": "x"}',
                '{"rssi": 1e999}',
                "[" * 1500,
                '{"rssi": -9}' + " " * 9000,
            ):
                publish(f"espresense/devices/{IRK}/ap1", malformed_payload)
            if stop_event.wait(0.1):
                return

    (thread := threading.Thread(target=send)).start()
    yield mosquitto.url
    stop_event.set()
    thread.join()


def test_a_phone_is_listed_added_and_located_and_no_key_or_unlisted_device_is_stored(fleet):
    listing = run_command("devices", "--espresense", fleet, "--duration", 2, "--add", "phone", stdin_text="1\n")
    assert "Stranger" in listing
    save_model(get_trained_model(), "m.model")
    output = run_command("monitor", "--espresense", fleet, "--model", "m.model", "--json", "--duration", 4)
    fixes = [line for line in map(json.loads, output.splitlines()) if line["event"] == "fix"]
    assert {(line["tag"], line["values"]["battery"]) for line in fixes} == {("phone", 80)}
    assert (fixes[-1]["x"], fixes[-1]["y"]) == pytest.approx((5, 4), abs=2)
    stored_bytes = b"".join(Path(name).read_bytes() for name in ("site.toml", "fixes.db")) + output.encode()
    assert not any(secret in stored_bytes for secret in (IRK[4:].encode(), b"passerby", b"Stranger"))
    assert IRK[4:] not in listing


def test_a_companion_configuration_becomes_a_site():
    Path("config.yaml").write_text(COMPANION)
    run_command("init", "home", "--companion", "config.yaml")
    site = load_site("home")
    assert [(anchor.name, anchor.floor) for anchor in site.anchors] == [("living_room", 0), ("attic", 1)]
    assert ([zone.name for zone in site.zones], list(site.tracked_names.values())) == (["Kitchen"], ["Phone"])
    assert IRK[4:] not in Path("home/site.toml").read_text()
    Path("config.yaml").write_text(COMPANION.replace("hunter2}", "hunter2: ["))
    assert "hunter2" not in get_error_message("init", "other", "--companion", "config.yaml")
