"""The heartbeat of a tag with a motion pin: its delivery, what the host shows meanwhile, and updates."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.monitor.site_state import SiteState
from radiofix.monitor.visits import derive_block
from radiofix.provisioning import deploy
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from support.fixes import make_fix
from support.sites import start_virtual_site

MOTION_PIN = 2
HEARTBEAT_S = 300  # the shortest, since simulated time costs CPU time
DEFAULT_HEARTBEAT_S = 3600
ASLEEP_AFTER_S = 35
SLOW_CLOCK_RATIO = 1.02


def make_motion_site(**settings):
    site = scenarios.create_office_site(3, interval_s=5, supply="chip", **settings)
    site.tags[0].motion_pin = MOTION_PIN
    return site


@contextmanager
def start_sleeping_tag(**settings):
    """Yield the virtual site, a session and the tag's board, once the tag is in deep sleep."""
    with (
        start_virtual_site(make_motion_site(**settings), (3, 3, 0), motion_pin=MOTION_PIN) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        scenarios.collect_fixes(session, ASLEEP_AFTER_S)
        assert virtual.boards["tag1"].is_in_deep_sleep
        yield virtual, session, virtual.boards["tag1"]


@pytest.mark.parametrize("mode", ["ping", "beacon"])
def test_the_host_has_the_first_fix_within_2_s_of_motion_in_deep_sleep(real_micropython, mode):
    with start_sleeping_tag(mode=mode) as (virtual, session, tag):
        motion_s = virtual.time()
        tag.set_motion(True)
        while not (fixes := session.step()):
            assert virtual.time() < motion_s + 10
        assert motion_s < fixes[0].t < virtual.time() < motion_s + 2
    assert (fixes[0].status, fixes[0].next_s) == ("ok", 5)


def test_deploy_announces_its_wait_and_updates_a_tag_at_its_next_heartbeat(real_micropython, caplog):
    with start_sleeping_tag(still_interval_s=HEARTBEAT_S, sleep="deep") as (virtual, session, tag):
        assert "asleep until its next heartbeat" in deploy.deploy_over_radio(session, None, ["tag1"], 5)["tag1"]
        session.site.tags[0].interval_s = 4
        assert deploy.deploy_over_radio(session, None, ["tag1"], None) == {"tag1": deploy.UPDATED}
        assert HEARTBEAT_S < virtual.time() < HEARTBEAT_S + 90
        assert "Waiting up to 5 min for tag1" in caplog.text
        *_, last_fix = scenarios.collect_fixes(session, ASLEEP_AFTER_S)
        assert last_fix.next_s == HEARTBEAT_S
        assert tag.is_in_deep_sleep
        heartbeats = [fix for fix in session.log.read_fixes() if fix.next_s == HEARTBEAT_S]
    assert heartbeats[1].t - heartbeats[0].t == pytest.approx(HEARTBEAT_S, abs=2)


def test_a_tag_that_fell_asleep_while_the_host_was_down_stays_ok_and_reports_again(real_micropython):
    site = make_motion_site()
    with (
        start_virtual_site(site, (3, 3, 0), motion_pin=MOTION_PIN) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        Monitor(session).run([], 18)
        virtual.sleep(30)
        monitor = Monitor(session)
        statuses = set()
        while virtual.time() < 115:
            monitor.step()
            statuses |= {row["status"] for row in monitor.site_state.get_tag_rows(session.clock.time())}
        assert monitor.site_state.latest_fixes[1001].t > 48
        assert monitor.site_state.latest_fixes[1001].next_s == DEFAULT_HEARTBEAT_S
        assert session.log.count_losses()[0][1001] == 0
        assert protocol.WATCHDOG_RESET not in virtual.boards["tag1"].reset_causes
    assert statuses == {"ok"}


def test_a_slow_clock_and_one_lost_heartbeat_change_nothing_but_a_dead_tag_is_stale_and_then_away():
    site_state = SiteState(make_motion_site())
    sleep_s = round(SLOW_CLOCK_RATIO * DEFAULT_HEARTBEAT_S)
    fix_times_s = {0, sleep_s, 3 * sleep_s}
    first_times_s = {}
    events = []
    for time_s in range(0, 8 * sleep_s, 6):
        if time_s in fix_times_s:
            events += site_state.add_fixes([replace(make_fix(time_s, 3, 3), next_s=DEFAULT_HEARTBEAT_S)], time_s)
        events += site_state.zones.check_timeouts(time_s, time_s, lambda _, time_s=time_s: time_s)
        (row,) = site_state.get_tag_rows(time_s)
        first_times_s.setdefault(row["status"], time_s)
    assert [event.event for event in events] == ["enter", "leave", "away"]
    silent_heartbeats = {status: time_s / sleep_s - 3 for status, time_s in first_times_s.items()}
    assert silent_heartbeats == pytest.approx({"ok": -3, "stale": 2, "away": 4}, abs=0.05)


def test_heartbeats_with_a_large_radius_continue_one_visit(tmp_path):
    site = make_motion_site()
    segments = []
    with FixLog(tmp_path / "fixes.db") as log:
        for hour in range(3):
            fix = make_fix(DEFAULT_HEARTBEAT_S * hour + 100, 3, 3, radius=9)
            log.add_fix(replace(fix, next_s=DEFAULT_HEARTBEAT_S))
            log.commit()
            segments += derive_block(
                log, site, fix.node, 1000 * int(fix.t), segments[-1] if segments else None
            ).segments
    assert [(segment.start_ms, segment.end_ms) for segment in segments[1:]] == [
        (100_000, 3_700_000),
        (3_700_000, 7_300_000),
    ]
    assert len({segment.zone for segment in segments} - {None}) == 1
