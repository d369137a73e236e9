"""Third-party BLE devices, received by our own listening anchors on the virtual site."""

import json
import os
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from radiofix.gateway.log_client import LogClient
from radiofix.gateway.release_server import make_offer_cipher
from radiofix.log.fix_log import FixLog
from radiofix.log.requests import get_offer
from radiofix.simulator.stubs import protocol
from radiofix.simulator.stubs.on_cpython import aes
from radiofix.site import load_site
from radiofix.site.device_list import build_device_table
from radiofix_node.scanning.device_filter import DeviceFilter
from support.ble_devices import (
    IBEACON_UUID,
    add_anchors,
    add_ble_device,
    make_eddystone_payload,
    make_ibeacon_payload,
    make_listening_site,
    make_private_address,
)
from support.commands import get_error_message, run_command
from support.fixes import SteppedClock
from support.sites import make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
IRK = "ec0234a357c8ad05341010a60a397d9b"
UID = "00112233445566778899aabbccddeeff"


def monitor_fixes(port, duration_s):
    """Run `radiofix monitor`, and return the fixes that it prints, by tag."""
    fixes = defaultdict(list)
    for line in map(
        json.loads, run_command("monitor", "--port", port, "--json", "--duration", duration_s).splitlines()
    ):
        fixes[line["tag"]] += [line] if line["event"] == "fix" else []
    return fixes


def compute_median_position(fixes):
    return np.median([(fix["x"], fix["y"]) for fix in fixes if fix["x"] is not None], axis=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--id", IRK), "may be a secret"),
        (("--irk", IRK), "asks for the key"),
        (("--id", "c0:ff:ee:00:00"), "six bytes"),
        (("--id", f"iBeacon:{IBEACON_UUID}-1-70000"), "six bytes"),
    ],
)
def test_an_invalid_device_id_is_rejected_without_printing_a_key(options, cause):
    before = make_listening_site().path.read_text()
    message = get_error_message("devices", "--add", "mine", *options)
    assert (cause in message, IRK in message, Path("site.toml").read_text()) == (True, False, before)


@pytest.mark.parametrize("pasted", [f"irk:{IRK}", f"IRK: {IRK.upper()}", "m305CqYQEDQFrchXozQC7A=="])
def test_the_published_address_is_resolved_by_its_key_however_that_is_pasted(pasted):
    make_site()
    run_command("devices", "--add", "phone", "--id", pasted)
    Path("devices.bin").write_bytes(build_device_table(load_site(".")))
    devices = DeviceFilter("devices.bin", aes)
    rng = random.Random(0)
    addresses = [bytes.fromhex("7081940dfbaa"), *(make_private_address(bytes(16), rng) for _ in range(2000))] * 2
    indices = [devices.find_device(bytearray([0, 0, 1, *address]), 0) for address in addresses]
    assert [i for i, device_index in enumerate(indices) if device_index >= 0] == [0, 2001]
    assert os.name == "nt" or Path("devices.key").stat().st_mode & 0o077 == 0
    assert "devices.key" in Path(".gitignore").read_text()
    run_command("retire", "phone")
    assert IRK not in Path("devices.key").read_text()


def test_each_kind_of_device_is_located_among_unlisted_ones_and_tags_keep_their_replies():
    site = make_listening_site(interval_s=1, still_interval_s=1)
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        positions = {"phone": (2, 6, 0), "keys": (10, 1.5, 0), "badge": (10, 6.5, 0), "collar": (2, 1.5, 0)}
        phone = add_ble_device(virtual, positions["phone"], irk=bytes.fromhex(IRK), rotation_s=7)
        add_ble_device(virtual, positions["keys"], make_ibeacon_payload(1, 2), irk=b"its own rotation", rotation_s=7)
        add_ble_device(virtual, positions["badge"], make_eddystone_payload(UID))
        add_ble_device(virtual, positions["collar"], mac=bytes.fromhex("c0ffee000001"))
        unlisted_devices = [
            add_ble_device(virtual, (30, i, 0), irk=bytes([i]) * 16, rotation_s=5, interval_s=1) for i in range(20)
        ]
        add_ble_device(virtual, (30, 0, 0), make_ibeacon_payload(1, 3))

        rows = json.loads(run_command("devices", "--port", port, "--json", "--duration", 8))
        assert {row["kind"] for row in rows} >= {"iBeacon", "Eddystone", "address", "rotating"}
        assert [row["rssi_dbm"] for row in rows] == sorted((row["rssi_dbm"] for row in rows), reverse=True)
        for name, id_part in (("keys", f"{IBEACON_UUID}-1-2"), ("badge", UID), ("collar", "c0:ff:ee")):
            run_command("devices", "--add", name, "--id", next(row["id"] for row in rows if id_part in row["id"]))
        run_command("devices", "--add", "phone", "--id", f"irk:{IRK}")
        assert run_command("deploy", "--port", port).count("ear: updated") == 5

        virtual.medium.loss_probability = 0  # so that random loss does not hide the listeners' effect
        fixes = monitor_fixes(port, 40)
        assert fixes.keys() == {"tag1", *positions}
        for name, position in positions.items():
            assert np.linalg.norm(compute_median_position(fixes[name]) - position[:2]) < 2.5
            assert np.diff([fix["t"] for fix in fixes[name]]).max() < 2
        assert len(phone.addresses) > 6
        assert len(fixes["tag1"]) >= 39
        # About 1 scan in 30 lacks a reply, through fading or a collision, and one collision with a listener's ping can
        # lose 4 of the 5. The mean count is about 4.96: its standard error is 0.04 over 40 scans, and 0.015 over 240.
        tag_fixes = fixes["tag1"] + monitor_fixes(port, 200)["tag1"]
        assert np.mean([len(fix["scan"]) for fix in tag_fixes]) > 4.85
    stored_bytes = b"".join(
        path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "devices.key"
    )
    secrets = [bytes.fromhex(IRK), *(mac for device in (phone, *unlisted_devices) for mac in device.addresses)]
    assert not any(secret in stored_bytes or secret.hex().encode() in stored_bytes for secret in secrets)


def test_on_a_ble_site_the_same_anchors_serve_tags_and_devices_and_a_device_can_survey():
    make_site(radio="ble", interval_s=1)
    Path("site.toml").write_text(Path("site.toml").read_text().replace("\nx = ", "\nlisten = true\nx = "))
    add_anchors({"gateway": (6, 4)}, 9, relay=True)
    run_command("devices", "--add", "keys", "--id", f"iBeacon:{IBEACON_UUID}-1-2")
    site = load_site(".")
    with start_virtual_site(site, (2, 6, 0), key=site.load_key()) as (virtual, port):
        add_ble_device(virtual, (10, 1.5, 0), make_ibeacon_payload(1, 2))
        fixes = monitor_fixes(port, 40)
        assert np.linalg.norm(compute_median_position(fixes["keys"]) - (10, 1.5)) < 2.5
        assert np.linalg.norm(compute_median_position(fixes["tag1"]) - (2, 6)) < 2.5
        Path("points.csv").write_text("x,y\n10,1.5\n")
        surveyed = run_command(
            "survey", "--port", port, "--tag", "keys", "--points", "points.csv", "--scans", 5, stdin_text="\n"
        )
        assert "5 scans at 1 location" in surveyed


def test_a_board_without_memory_for_the_devices_is_rejected():
    make_listening_site()
    with Path("site.toml").open("a") as file:
        file.writelines(f'[[devices]]\nname = "d{i}"\nid = "c0ffee0000{i:02x}"\n' for i in range(60))
    site = load_site(".")
    with start_virtual_site(
        site.model_copy(update={"anchors": site.anchors[:1], "tags": []}), board="esp32c6", with_model=False
    ) as (virtual, _):
        virtual.add_blank_board("new", (0, 0, 0))
        assert "ESP32-C6 has memory" in get_error_message(
            "flash", "--port", virtual.get_port_url("new"), "--role", "anchor", "--name", "hall ear"
        )


def test_a_key_that_is_deployed_beside_a_monitor_is_encrypted_in_the_log():
    site = make_listening_site()
    run_command("devices", "--add", "phone", "--id", f"irk:{IRK}")
    with FixLog(Path("fixes.db")) as log, LogClient(site, log, SteppedClock()) as client:
        client.releases.offers[11] = offer = build_device_table(load_site("."))
        client.step()
        stored = b"".join(path.read_bytes() for path in Path().glob("fixes.db*"))
        assert make_offer_cipher(site).decrypt(get_offer(log, 11)) == offer
    assert bytes.fromhex(IRK) in offer and bytes.fromhex(IRK) not in stored


@pytest.mark.parametrize(("interval_s", "leak_bytes", "restarts"), [(60, 0, False), (1, 100, True)])
def test_a_listener_survives_a_long_interval_and_a_leaking_ble_stack(interval_s, leak_bytes, restarts):
    make_listening_site(tags=(), interval_s=interval_s)
    run_command("devices", "--add", "collar", "--id", "c0:ff:ee:00:00:01")
    site = load_site(".")
    with start_virtual_site(site, key=site.load_key(), with_model=False, ble_leak_bytes=leak_bytes) as (virtual, port):
        add_ble_device(virtual, (2, 2, 0), mac=bytes.fromhex("c0ffee000001"), interval_s=1)
        assert monitor_fixes(port, 170)["collar"][-1]["t"] > 100
        assert set(virtual.boards["hall ear"].reset_causes[1:]) == ({protocol.DEEP_SLEEP_RESET} if restarts else set())
