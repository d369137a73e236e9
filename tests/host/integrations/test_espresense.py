"""ESPresense's formats and faults, from a stub fleet to the monitor's fixes, events and status."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radiofix import save_model
from radiofix.errors import RadiofixError
from radiofix.integrations.device_setup import lock_log
from radiofix.integrations.espresense.source import parse_reading
from radiofix.integrations.espresense.topics import to_node_slug
from radiofix.log.fix_log import FixLog
from radiofix.site import load_site
from radiofix.site.device_list import build_device_table
from radiofix.site.model_history import ModelHistory
from support.buildings import get_building, get_trained_model
from support.commands import get_error_message, run_command
from support.espresense import (
    Fleet,
    compute_mean_rssi,
    encode_eddystone_id,
    encode_node_name,
    encode_reading,
    write_site,
)

UID = bytes(range(0xA0, 0xB0))


@pytest.fixture
def start_fleet():
    write_site()
    save_model(get_trained_model(), "surveyed.model")
    with FixLog(Path("fixes.db")) as fix_log:
        yield lambda model_path=Path("surveyed.model"): Fleet(fix_log, model_path)


@pytest.fixture
def stationary_dbm():
    return compute_mean_rssi(5, 4)


def get_strongest(rssi_by_node):
    node = max(rssi_by_node, key=rssi_by_node.get)
    return node, rssi_by_node[node]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(-10000, -3000), st.integers(-25, 5), st.sampled_from([3, 4, 5]))
def test_the_nodes_correction_is_undone_for_every_version(rssi_centi_dbm, correction_db, version):
    reading = parse_reading(encode_reading(rssi_centi_dbm / 100, version, correction_db).encode())
    assert reading.rssi_dbm == pytest.approx(rssi_centi_dbm / 100, abs=0.5 if version == 3 else 1e-9)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("aZ9_ -.üß厨/"))
def test_slugs_equal_the_firmwares(name):
    assert to_node_slug(name) == encode_node_name(name)


@pytest.mark.parametrize("listed_id", [f"eddystone:{UID.hex()}", encode_eddystone_id(UID)])
def test_an_eddystone_beacon_is_received_by_a_node_with_a_non_ascii_name(start_fleet, listed_id):
    write_site(json.dumps(listed_id), renamed={"ap0": "Büro Süd"})
    fleet = start_fleet()
    fleet.run(3, lambda: fleet.report({"Büro Süd": -60}, encode_eddystone_id(UID), noise_db=0))
    assert fleet.fixes[0].scan == {"büro süd": -60}
    assert fleet.fixes[0].node == 2**32 + zlib.crc32(listed_id.removeprefix("eddystone:").encode())  # as logs have it
    assert UID in build_device_table(load_site("."))


@pytest.mark.parametrize("will_delay_s", [0, 180])
def test_a_device_is_unknown_while_the_only_node_in_range_is_down(start_fleet, stationary_dbm, will_delay_s):
    fleet = start_fleet()
    (node, _) = get_strongest(stationary_dbm)
    fleet.run(30, lambda: fleet.report(stationary_dbm))
    fleet.run(30, lambda: fleet.report({node: stationary_dbm[node]}))
    fleet.failed_nodes.add(node)
    fleet.run(will_delay_s)
    fleet.publish(f"rooms/{node}/status", "offline")
    fleet.run(200)
    assert (fleet.get_zone(), fleet.get_status_rows()[node]["state"]) == ("unknown", "dead")
    fleet.failed_nodes.clear()
    fleet.run(30, lambda: fleet.report(stationary_dbm))
    assert (fleet.get_zone(), fleet.events) == ("Hall", ["enter"])
    fleet.run(90)
    assert fleet.events == ["enter", "leave", "away"]


@pytest.mark.parametrize("version", [3, 5])
def test_a_node_that_repeats_its_last_reading_is_named_and_the_device_goes_away(start_fleet, stationary_dbm, version):
    fleet = start_fleet()
    (node, rssi_dbm) = get_strongest(stationary_dbm)
    fleet.run(30, lambda: fleet.report(stationary_dbm, version=version))
    fleet.run(150, lambda: fleet.report({node: rssi_dbm}, noise_db=0, version=version))
    assert fleet.get_zone() == "away"
    assert "stuck at" in fleet.get_status_rows()[node]["problem"]
    fleet.run(20, lambda: fleet.report(stationary_dbm, version=version))
    assert (fleet.get_zone(), fleet.get_status_rows()[node]["problem"]) == ("Hall", None)


@pytest.mark.parametrize("node_count", [1, 12])
def test_a_stationary_device_with_constant_readings_stays_present(start_fleet, stationary_dbm, node_count):
    fleet = start_fleet()
    nodes = sorted(stationary_dbm, key=stationary_dbm.get)[-node_count:]
    fleet.run(20, lambda: fleet.report({node: stationary_dbm[node] for node in nodes}, version=3))
    fleet.run(400, lambda: fleet.report({node: stationary_dbm[node] for node in nodes}, noise_db=0, version=3))
    assert fleet.clock.time() - fleet.fixes[-1].t < 10
    assert not any(row["problem"] for row in fleet.get_status_rows().values())


def test_rejected_messages_are_counted_and_shown_with_the_cause(start_fleet, caplog):
    fleet = start_fleet()

    def report():
        for node, payload in {"ap0": "{", "ap1": '{"rssi": "-60"}', "ap2": '{"rssi": 7}', "shed": "{}"}.items():
            fleet.publish(f"devices/phone/{node}", payload)
        fleet.oversized_topics.append("espresense/devices/phone/ap3")

    fleet.run(15, report)
    rows = fleet.get_status_rows()
    causes = {"ap0": "JSON", "ap1": "`rssi`", "ap2": "7 dBm", "ap3": "2000 bytes", "shed": "lists no ESPresense node"}
    assert {name: row["rejected"] for name, row in rows.items() if row["problem"]} == dict.fromkeys(causes, 3)
    for name, cause in causes.items():
        assert cause in rows[name]["problem"]
        assert caplog.text.count(f"{name}: messages are rejected") == 1
    assert rows["shed"]["state"] == "unlisted"


def test_a_device_with_two_ids_is_one_track(start_fleet, stationary_dbm):
    number = load_site(".").devices[0].number
    run_command("devices", "--add", "Phone", "--id", "tile:7")
    assert "already" in get_error_message("devices", "--add", "other", "--id", "TILE:7")
    fleet = start_fleet()
    weaker_dbm = {node: rssi_dbm - 12 for node, rssi_dbm in stationary_dbm.items()}
    fleet.run(60, lambda: (fleet.report(stationary_dbm, mac="a"), fleet.report(weaker_dbm, "tile:7", mac="b")))
    node, rssi_dbm = get_strongest(stationary_dbm)
    assert np.mean([fix.scan[node] for fix in fleet.fixes[2:]]) == pytest.approx(rssi_dbm, abs=2)
    fleet.run(100, lambda: fleet.report(weaker_dbm, "tile:7", mac="b"))
    assert ({fix.node for fix in fleet.fixes}, fleet.events, fleet.get_zone()) == ({number}, ["enter"], "Hall")


@pytest.mark.parametrize("macs", [("5a01", "5a02"), ("", "")])
def test_two_phones_with_one_id_are_doubtful_with_the_cause(start_fleet, stationary_dbm, macs):
    fleet = start_fleet()
    other_dbm = compute_mean_rssi(12, 4)
    fleet.run(60, lambda: (fleet.report(stationary_dbm, mac=macs[0]), fleet.report(other_dbm, mac=macs[1])))
    assert {fix.status for fix in fleet.fixes[-7:]} == {"doubtful"}
    assert "two devices share it" in fleet.get_status_rows()["phone"]["problem"]
    fleet.run(60, lambda: fleet.report(stationary_dbm, mac=macs[0]))
    assert (fleet.fixes[-1].status, fleet.get_status_rows()["phone"]["problem"]) == ("ok", None)


def test_one_phone_with_two_addresses_is_not_counted_as_two(start_fleet, stationary_dbm, caplog):
    fleet = start_fleet()
    weaker_dbm = {node: rssi_dbm - 12 for node, rssi_dbm in stationary_dbm.items()}
    fleet.run(90, lambda: (fleet.report(stationary_dbm, mac="a"), fleet.report(weaker_dbm, mac="b")))
    moved_dbm = compute_mean_rssi(12, 4)
    fleet.run(60, lambda: fleet.report(moved_dbm, mac="c"))
    assert "share" not in caplog.text


@pytest.mark.parametrize(("fields", "expected_away_count"), [({"int": 90_000}, 0), ({}, 1)])
def test_the_away_timeout_follows_a_slow_advertiser(start_fleet, stationary_dbm, fields, expected_away_count):
    fleet = start_fleet()
    fleet.run(450, lambda: fleet.report(stationary_dbm, **fields), interval_s=90)
    assert (fleet.get_zone(), fleet.events.count("away")) == ("Hall", expected_away_count)
    assert fleet.get_status_rows()["phone"]["state"] == "ok"
    fleet.run(340)
    assert fleet.get_zone() == "away"


def test_an_absence_does_not_lengthen_the_away_timeout(start_fleet, stationary_dbm):
    fleet = start_fleet()
    for _ in range(2):
        fleet.run(30, lambda: fleet.report(stationary_dbm, int=300))
        fleet.run(90)
        assert fleet.get_zone() == "away"


def move_first_anchor(distance_m):
    x_m = load_site(".").anchors[0].x
    path = Path("site.toml")
    modified_ns = path.stat().st_mtime_ns
    path.write_text(path.read_text().replace(f"x = {x_m}\n", f"x = {x_m + distance_m}\n", 1))
    os.utime(path, ns=(modified_ns, modified_ns + 10**9))
    return x_m + distance_m


@pytest.mark.parametrize("model_path", [None, Path("surveyed.model")])
def test_a_moved_node_gets_a_new_map_while_running_and_after_a_restart(start_fleet, model_path):
    fleet = start_fleet(model_path)
    history = ModelHistory(Path())

    def get_map():
        model = history.load_current_model()
        rssi_dbm = model.estimator.rssi_dbm[:, model.anchors.index("ap0")]
        peak_x_m = np.average(model.estimator.reference_points.xyz_m[:, 0], weights=10 ** (rssi_dbm / 5))
        return next(anchor.x_m for anchor in model.anchor_positions if anchor.name == "ap0"), peak_x_m

    for apply_change in (lambda: fleet.run(3), lambda: start_fleet(model_path)):
        _, previous_peak_x_m = get_map()
        expected_x_m = move_first_anchor(1.3)
        apply_change()
        x_m, peak_x_m = get_map()
        assert x_m == pytest.approx(expected_x_m)
        assert peak_x_m - previous_peak_x_m == pytest.approx(1.3, abs=0.7)
    start_fleet(model_path)
    assert len(history.read_changes()) == 3


def test_a_model_of_another_layout_is_rejected_with_advice_that_works(start_fleet):
    text = Path("site.toml").read_text()
    for anchor in get_building().site.anchors:
        text = text.replace(f"x = {anchor.x}\ny = {anchor.y}\n", f"x = {20 - anchor.x}\ny = {16 - anchor.y}\n")
    start_fleet()
    Path("site.toml").write_text(text)
    with pytest.raises(RadiofixError, match="without --model"):
        start_fleet()
    start_fleet(None)
    assert ModelHistory(Path()).load_current_model().is_initial


def test_a_second_monitor_on_one_log_is_rejected(mosquitto):
    write_site()
    with lock_log(Path("fixes.db")):
        assert "twice" in get_error_message("monitor", "--espresense", mosquitto.url, "--duration", 0.1)
    with lock_log(Path("fixes.db")):
        pass
