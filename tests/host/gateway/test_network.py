"""The unmodified firmware on real MicroPython, on the virtual site."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from radiofix.provisioning import node_files
from radiofix.simulator import building_model, demo, scenarios
from radiofix.simulator.medium import Transceiver, Transmission
from radiofix.simulator.stubs import protocol
from radiofix.site import Anchor, Site, Tag, Zone
from radiofix.training.pipeline import train
from support.commands import run_command
from support.sites import get_cached_model, make_site, start_virtual_site
from support.soak import run_soak_test

pytestmark = pytest.mark.usefixtures("real_micropython")
FIXED_INTERVAL = {"interval_s": 1, "still_interval_s": 1}


def get_sorted_numbers(fixes):
    return sorted(fix.number for fix in fixes)


def run_tracking(site, duration_s, **options):
    with start_virtual_site(site, **options) as (virtual, port), scenarios.open_session(virtual, port) as session:
        return *demo.measure_tracking(virtual, session, duration_s), virtual, session


@pytest.mark.parametrize(
    "settings", [{"mode": "ping"}, {"mode": "beacon"}, {"radio": "ble"}, {"radio": "wifi"}], ids=str
)
def test_a_tag_tracks_itself_on_each_radio(settings):
    metrics, *_ = run_tracking(scenarios.create_office_site(interval_s=2, **settings), 60)
    assert metrics["fixes_logged"] == metrics["fixes_sent"] >= 25
    assert metrics["mean_error_m"] < 2.0


def test_third_party_beacons_serve_as_anchors():
    site = scenarios.create_office_site(radio="ble", **FIXED_INTERVAL)
    for i, anchor in enumerate(site.anchors[:-1]):  # iBeacon, Eddystone and plain addresses
        anchor.name = f"{i + 1:02x}" * (20, 16, 6)[i % 3]
        anchor.number = None
    metrics, result, *_ = run_tracking(site, 30)
    assert metrics["mean_error_m"] < 2.0
    assert {len(name) for fix in result.fixes for name in fix.scan} == {40, 32, 12}


@pytest.mark.parametrize("mode", ["ping", "beacon"])
def test_fixes_come_from_two_hops_away(mode):
    positions = [(-50, 1), (-15, 2), (20, 0), (50, 3), (75, 4), (100, 0), (104, 6), (108, 1)]
    site = Site(
        txpower_dbm=20,
        mode=mode,
        anchors=[Anchor(name=f"a{i}", number=i, x=x, y=y) for i, (x, y) in enumerate(positions, 1)],
        zones=[Zone(name="far end", polygon=[(98, -1), (110, -1), (110, 7), (98, 7)])],
        tags=[Tag(name="tag", number=1001)],
        **FIXED_INTERVAL,
    )
    metrics, result, *_ = run_tracking(site, 50)
    assert metrics["fixes_logged"] == metrics["fixes_sent"]
    assert np.median([fix.hops for fix in result.fixes]) >= 3  # the gateway is the first
    assert metrics["mean_error_m"] < 3


def test_fifty_tags_in_beacon_mode():
    single_tag_error_m = run_tracking(scenarios.create_office_site(8, 1, mode="beacon", **FIXED_INTERVAL), 120)[0][
        "mean_error_m"
    ]
    metrics, result, *_ = run_tracking(scenarios.create_office_site(8, 50, mode="beacon", **FIXED_INTERVAL), 60)
    assert metrics["fixes_sent"] >= 3000
    assert metrics["fixes_logged"] >= 0.99 * metrics["fixes_sent"]
    assert len({fix.key for fix in result.fixes}) == len(result.fixes)
    assert metrics["mean_error_m"] <= 1.25 * single_tag_error_m


def test_a_tag_reports_on_its_own_serial_port():
    with (
        start_virtual_site(scenarios.create_office_site(report="serial", **FIXED_INTERVAL)) as (virtual, _),
        scenarios.open_session(virtual, virtual.get_port_url("tag1")) as session,
    ):
        result = scenarios.TrackingResult.from_fixes(virtual, scenarios.collect_fixes(session, 30))
    assert len(result.fixes) > 20
    assert result.errors_m.mean() < 1.5


def test_the_filter_and_the_backlog_survive_deep_sleep():
    site = scenarios.create_office_site(interval_s=3, still_interval_s=9)
    _, result, virtual, _ = run_tracking(site, 90, board="esp32c6", position=(5, 4, 0))
    assert virtual.boards["tag1"].reset_causes.count(protocol.DEEP_SLEEP_RESET) > 10
    assert get_sorted_numbers(result.fixes) == list(range(result.fixes[0].number, result.fixes[-1].number + 1))
    assert max(fix.next_s for fix in result.fixes) == 9  # the stationary state survives deep sleep


def test_the_heap_stays_flat_across_a_tick_wrap_amid_foreign_frames():
    metrics = run_soak_test(1000)
    assert metrics["fixes"] >= 1000
    assert metrics["lost"] == 0
    assert metrics["mean_error_m"] < 2
    for free_bytes in metrics["free_bytes"].values():
        assert free_bytes[-1] > free_bytes[1] - 3000


def test_endless_foreign_addresses_cause_restarts_that_lose_no_fix():
    """The driver keeps every sender's address until a reset."""
    metrics = run_soak_test(1300, 2, 2**40)
    assert metrics["restarts"] > 0
    assert metrics["lost"] == 0
    assert metrics["fixes"] > 1200


@pytest.mark.parametrize("outage", ["unplugged", "monitor killed"])
@pytest.mark.parametrize("mode", ["ping", "beacon"])
def test_after_a_minute_without_the_host_the_log_has_every_fix_once(outage, mode):
    with start_virtual_site(scenarios.create_office_site(8, 2, mode=mode, **FIXED_INTERVAL)) as (virtual, port):
        gateway = virtual.boards["a1"]
        with scenarios.open_session(virtual, port, Path("fixes.db")) as session:
            scenarios.collect_fixes(session, 20)
            if outage == "unplugged":
                gateway.is_connected = False
                gateway.power_off()
                assert not scenarios.collect_fixes(session, 60)[2:]
                gateway.is_connected = True
                gateway.power_on()
                scenarios.collect_fixes(session, 5)
            else:
                virtual.sleep(1)
                session._handle_line(session._connections[0], session._connections[0].poll()[0])
                session.log.roll_back()  # what a kill does to a fix that was read and not yet written
                virtual.sleep(60)
        with scenarios.open_session(virtual, port, Path("fixes.db")) as session:
            scenarios.collect_fixes(session, 50)
            for tag in ("tag1", "tag2"):
                fixes = [fix for fix in session.log.read_fixes() if fix.tag == tag]
                assert get_sorted_numbers(fixes)[:110] == list(range(1, 111))
                assert (
                    scenarios.TrackingResult.from_fixes(virtual, fixes[5:]).errors_m.mean() < 1.5
                )  # so the late fixes have correct times


def test_a_backlog_that_overflows_with_no_free_flash_is_counted_as_lost():
    site = scenarios.create_office_site(4, interval_s=0.2, still_interval_s=0.2)
    with start_virtual_site(site, blocks=128) as (virtual, port), scenarios.open_session(virtual, port) as session:
        scenarios.collect_fixes(session, 10)
        virtual.sleep(45)
        scenarios.collect_fixes(session, 30)
        logged = get_sorted_numbers(session.log.read_fixes())
        lost_count = session.log.count_losses().lost_counts[1001]
    assert lost_count > 50
    assert logged[-10] - lost_count == len(logged) - 9


@pytest.mark.parametrize("mode", ["ping", "beacon"])
def test_forged_and_replayed_frames_change_nothing_even_after_a_power_cut(mode):
    site = scenarios.create_office_site(5, mode=mode, **FIXED_INTERVAL)
    with start_virtual_site(site, position=(2, 2, 0)) as (virtual, port):
        medium = virtual.medium
        recorded_frames = []
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, 8)
            medium.sniffers.append(lambda transmission: recorded_frames.append(transmission.data))
            old_fixes = scenarios.collect_fixes(session, 12)
            medium.sniffers.clear()
        assert not any(
            struct.pack("<ii", round(100 * old_fixes[-1].x), round(100 * old_fixes[-1].y)) in frame
            for frame in recorded_frames
        )

        virtual.boards["tag1"].set_position((21, 12, 0))
        for board in virtual.boards.values():
            board.power_on()
        attacker = Transceiver(medium, (20, 11, 0))
        forged = [frame[:7] + b"\x3f\xff\xff\xff" + frame[11:] for frame in recorded_frames]
        frames = [frame for pair in zip(recorded_frames, forged, strict=True) for frame in pair]
        for i in range(1500):
            medium.schedule_at(
                medium.now_us + 20_000 * i, medium.send, Transmission(attacker, frames[i % len(frames)], 6)
            )
        with scenarios.open_session(virtual, port) as session:  # a new log, which would show any old fix
            fixes = scenarios.collect_fixes(session, 30)
            rejected = sum(status.rejected for status in session.health.statuses.values())
        assert rejected > 100
        assert old_fixes[0].session not in {fix.session for fix in fixes}
        assert len(fixes) > 20
        assert scenarios.TrackingResult.from_fixes(virtual, fixes).errors_m.mean() < 2


def test_two_sites_side_by_side_ignore_each_other():
    site = scenarios.create_office_site(4, **FIXED_INTERVAL)
    with start_virtual_site(site, position=(3, 3, 0)) as (virtual, port):
        virtual.key = bytes(32)
        original_boards = dict(virtual.boards)
        virtual.boards.clear()
        virtual.boards.update({f"our {name}": board for name, board in original_boards.items()})
        other_port = virtual.add_anchors()
        virtual.add_node("tag1", "tag", (21, 11, 0), get_cached_model(virtual))
        for gateway_port, position in ((port, (3, 3)), (other_port, (21, 11))):
            with scenarios.open_session(virtual, gateway_port) as session:
                fixes = [(fix.x, fix.y) for fix in scenarios.collect_fixes(session, 20) if fix.x is not None]
            assert len(fixes) > 10
            assert np.abs(np.subtract(fixes, position)).max() < 6


def test_a_crash_restarts_the_role_and_reports_its_cause(monkeypatch):
    build_firmware = node_files.build_firmware_files

    def build_faulty_firmware(node, march):
        fault_injection = b"""import espnow, machine
driver_type = type(espnow.ESPNow())
frame_count = 0
def send(self, *arguments, send=driver_type.send):
    global frame_count
    frame_count += 1
    assert frame_count != 8 or machine.reset_cause() != 1, "the eighth frame"
    return send(self, *arguments)
driver_type.send = send
"""
        modules = build_firmware(node, march)
        return modules | {"main.py": fault_injection * (node["role"] == "tag") + modules["main.py"]}

    monkeypatch.setattr(node_files, "build_firmware_files", build_faulty_firmware)
    with (
        start_virtual_site(scenarios.create_office_site(4, **FIXED_INTERVAL)) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        fixes = scenarios.collect_fixes(session, 30)
        tag = session.health.get_status_rows()[-1]
    assert get_sorted_numbers(fixes)[:15] == list(range(1, 16))
    assert (tag["reset"], tag["problem"]) == ("crash", "AssertionError: the eighth frame")


def test_a_stuck_transmitter_recovers_by_a_restart():
    with (
        start_virtual_site(scenarios.create_office_site(4, **FIXED_INTERVAL)) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        tag = virtual.boards["tag1"]
        receive = tag.receive
        fixes = scenarios.collect_fixes(session, 12)
        tag.receive = lambda kind, *rest: kind == protocol.SENT or receive(kind, *rest)
        fixes += scenarios.collect_fixes(session, 1.2)
        tag.receive = receive
        fixes += scenarios.collect_fixes(session, 25)
    assert protocol.DEEP_SLEEP_RESET in tag.reset_causes
    assert get_sorted_numbers(fixes)[:25] == list(range(1, 26))


def test_status_reports_a_dead_anchor_and_a_moved_one():
    with start_virtual_site(make_site(), key=bytes.fromhex(Path("site.key").read_text())) as (virtual, port):

        def read_status_rows(*options):
            return {row["name"]: row for row in json.loads(run_command("status", "--port", port, "--json", *options))}

        run_command("monitor", "--port", port, "--duration", 80)
        rows = read_status_rows()
        assert {row["state"] for row in rows.values()} == {"ok"}
        assert all(rows["tag1"][key] for key in ("version", "model", "reset", "via"))

        virtual.boards["fridge"].power_off()
        virtual.boards["tag1"].power_off()
        virtual.boards["bedside"].set_position((1, 3, 0))
        run_command("monitor", "--port", port, "--duration", 50)
        abnormal_states = {name: row["state"] for name, row in read_status_rows().items() if row["state"] != "ok"}
        assert abnormal_states == {"fridge": "dead", "bedside": "moved?", "tag1": "silent"}
        assert read_status_rows("--accept")["bedside"]["state"] == "ok"


def test_the_whole_tag_program_runs_in_a_small_heap():
    """Objects on this 64-bit interpreter are up to twice as large as on a chip."""
    site = scenarios.create_office_site(**FIXED_INTERVAL)
    with start_virtual_site(site.model_copy(update={"tags": []})) as (virtual, port):
        virtual.site = site
        model = train(virtual.synthesize_survey(2), site.get_measured_anchors(), max_bytes=11_000)
        virtual.add_node("tag1", "tag", building_model.generate_trajectory(site, 0), model, heap_bytes=80 * 1024)
        with scenarios.open_session(virtual, port) as session:
            assert len(scenarios.TrackingResult.from_fixes(virtual, scenarios.collect_fixes(session, 40)).fixes) > 30
            assert not session.health.statuses[1001].crash
