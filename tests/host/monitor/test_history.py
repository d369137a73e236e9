"""Visits are derived from the logged fixes by one rule, whether they are stored yet or not."""

import json
import os
import random
import shutil
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest

from radiofix import load_model
from radiofix.gateway.session import GatewaySession
from radiofix.log.fix_log import FixLog
from radiofix.monitor import replay
from radiofix.monitor.history import History
from radiofix.monitor.loop import Monitor
from radiofix.monitor.visits import store_visits
from radiofix.site import load_site
from radiofix.web.server import MapServer
from support.commands import get_error_message, run_command
from support.fixes import SteppedClock, make_fix
from support.logs import LOG_PATH, MIDNIGHT_S, add_fixes, make_stay, read_history, run_maintenance
from support.manual import ROOT
from support.sites import make_site


@pytest.fixture
def site():
    return make_site(tags=["tag1", "keys"])


def run_monitor(site, fixes_by_arrival_s, end_s):
    """Run a monitor whose gateway is up, and return the events that it announced."""
    clock = SteppedClock(MIDNIGHT_S)
    with FixLog(LOG_PATH) as log:
        monitor = Monitor(GatewaySession(site, log, [], clock))
        monitor.coverage_sources.append(lambda _: clock.time())
        for offset_s in range(end_s):
            clock.now_s = MIDNIGHT_S + offset_s
            for fix in fixes_by_arrival_s.get(offset_s, []):
                monitor.session.add_fix(fix)
            monitor.step()
        return [event.event for event in log.get_events()]


def get_state(site, offset_s=None, **selection):
    with FixLog(LOG_PATH, create=False) as log:
        return replay.get_state(History(log, site), None if offset_s is None else MIDNIGHT_S + offset_s, **selection)


def test_a_visit_does_not_include_the_wait_for_away(site):
    arrivals = {offset_s: [fix] for offset_s, fix in enumerate(make_stay("Kitchen", 0, 30))}
    assert run_monitor(site, arrivals, 120) == ["enter", "leave", "away"]
    assert read_history() == [("Kitchen", 0, 30)]
    assert [event["event"] for event in get_state(site)["events"]] == ["away", "leave", "enter"]


@pytest.mark.parametrize("outage_s", [50, 100])
def test_late_fixes_make_one_visit_of_an_outage(site, outage_s):
    fixes = make_stay("Kitchen", 0, 150)
    arrivals = {offset_s: [fix] for offset_s, fix in enumerate(fixes) if not 20 <= offset_s < 20 + outage_s}
    arrivals[21 + outage_s] += fixes[20 : 20 + outage_s]
    run_monitor(site, arrivals, 151)
    assert read_history() == [("Kitchen", 0, 150)]
    assert [event["event"] for event in get_state(site)["events"]] == ["enter"]


def test_fixes_that_are_hours_late_replace_stored_unobserved_time(site):
    add_fixes(make_stay("Kitchen", 0, 600, 20), make_stay("Kitchen", 30_000, 30_600, 20))
    run_maintenance(site)
    assert read_history() == [("Kitchen", 0, 600), ("unobserved", 600, 30_000), ("Kitchen", 30_000, 30_600)]
    add_fixes(make_stay("Kitchen", 620, 29_980, 20))
    assert read_history() == [("Kitchen", 0, 30_600)]
    run_maintenance(site)
    assert read_history() == [("Kitchen", 0, 30_600)]


def test_time_without_a_position_belongs_to_no_room(site):
    unlocated = [replace(fix, status="unknown", x=None) for fix in make_stay("Kitchen", 21, 99)]
    outside = [replace(fix, status="doubtful", outside=True) for fix in make_stay("Kitchen", 121, 140)]
    add_fixes(make_stay("Kitchen", 0, 20), unlocated, make_stay("Kitchen", 100, 120), outside)
    add_fixes(make_stay("Kitchen", 0, 300, tag="keys", node=1002))
    assert read_history("--tag", "tag1") == [
        ("Kitchen", 0, 20),
        ("unobserved", 20, 100),
        ("Kitchen", 100, 121),
        ("outside", 121, 140),
        ("unobserved", 140, 300),
    ]
    with FixLog(LOG_PATH, create=False) as log:
        summary = History(log, site).summarize(1001, MIDNIGHT_S, MIDNIGHT_S + 300)
    assert (summary["totals"], summary["unobserved_s"]) == ([("Kitchen", 41)], 240)
    assert sum(seconds for *_, seconds in summary["heat"]) == pytest.approx(41, abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_neither_the_period_nor_storing_nor_arrival_order_changes_a_visit(site, seed):
    rng = random.Random(seed)
    fixes = []
    offset_s = 0
    x_m = 5
    while offset_s < 4 * 3600:
        offset_s += rng.choices([20, 900], [99, 1])[0]
        x_m = rng.uniform(1, 11) if rng.random() < 0.05 else x_m
        fixes.append(replace(make_fix(MIDNIGHT_S + offset_s, x_m + rng.gauss(0, 0.5), 2), next_s=20))
    with FixLog(Path("ordered.db")) as ordered, FixLog(LOG_PATH) as shuffled:
        replay.copy_into(ordered, fixes)
        expected = History(ordered, site).get_visits()
        assert len(expected) > 10
        rng.shuffle(fixes)
        history = History(shuffled, site)
        for start in range(3):
            replay.copy_into(shuffled, fixes[start::3])
            history.get_visits()
            store_visits(shuffled, site, MIDNIGHT_S + 3 * 3600)
        assert history.get_visits() == expected
        for _ in range(10):
            start_s, end_s = sorted(MIDNIGHT_S + 0.5 + offset for offset in rng.sample(range(offset_s), 2))
            clipped_visits = [
                replace(visit, start_s=max(visit.start_s, start_s), end_s=min(visit.end_s, end_s))
                for visit in expected
                if visit.end_s > start_s and visit.start_s < end_s
            ]
            assert History(shuffled, site).get_visits(None, start_s, end_s) == clipped_visits


def test_replay_shows_the_room_that_history_lists(site):
    add_fixes(
        make_stay("Kitchen", 0, 30), make_stay("Living room", 31, 60), make_stay("Kitchen", 0, 200, 1, "keys", 1002)
    )
    for zone, start_s, end_s in read_history("--tag", "tag1")[:2]:
        for offset_s in (start_s, end_s - 0.5):
            assert [row["zone"] for row in get_state(site, offset_s, nodes=[1001])["tags"]] == [zone]
    assert get_state(site, -1)["tags"] == []


def test_visits_follow_a_renamed_room_while_their_fixes_exist(site):
    add_fixes(make_stay("Kitchen", 0, 30), make_stay("Kitchen", 200_000, 200_030))
    run_maintenance(site, days_later=3, keep_fixes_days=2)
    site.path.write_text(site.path.read_text().replace("Kitchen", "Galley"))
    expected = [("Kitchen", 0, 30), ("unobserved", 30, 200_000), ("Galley", 200_000, 200_030)]
    assert read_history() == expected
    run_maintenance(load_site("."), days_later=3)
    assert read_history() == expected
    assert read_history("--zone", "kitchen") == expected[:1]


def test_a_date_means_the_whole_day(site):
    add_fixes(make_stay("Kitchen", -600, 87_000, 300))
    assert read_history("--from", "2026-03-10", "--to", "2026-03-10") == [("Kitchen", 0, 86_400)]
    assert read_history("--from", "2026-03-10", "--to", "2026-03-10T00:10") == [("Kitchen", 0, 600)]


def test_a_mistyped_zone_and_a_reversed_period_are_errors(site):
    add_fixes(make_stay("Kitchen", 0, 5))
    assert "'Kitchen'" in get_error_message("history", "--zone", "Kitchn")
    assert read_history("--zone", "living room") == []
    for command in (["history"], ["forget", "--yes"], ["replay", "fixes.db", "--csv"]):
        assert "is later than --to" in get_error_message(*command, "--from", "2026-03-11", "--to", "2026-03-10")


def test_history_reads_a_read_only_log(site, monkeypatch):
    add_fixes(make_stay("Kitchen", 0, 5))
    contents = LOG_PATH.read_bytes()
    LOG_PATH.chmod(0o400)
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # permissions do not bind root
    assert read_history() == [("Kitchen", 0, 5)]
    assert len(run_command("replay", "fixes.db", "--csv").splitlines()) == 7
    assert (list(Path().glob("fixes.db*")), LOG_PATH.read_bytes()) == ([LOG_PATH], contents)


def test_a_timestamp_is_looked_up_without_reading_the_whole_log(site):
    add_fixes(make_stay("Kitchen", 0, 20_000, 2))
    run_maintenance(site)
    with FixLog(LOG_PATH) as log:
        steps = []
        log.database.set_progress_handler(lambda: steps.append(1), 100)
        assert replay.get_state(History(log, site), MIDNIGHT_S + 10_000)["tags"][0]["zone"] == "Kitchen"
    assert 100 * len(steps) < 10_000


def test_replay_of_one_tag_and_period_serves_the_visits_that_history_prints(site, monkeypatch):
    add_fixes(make_stay("Kitchen", 0, 30), make_stay("Living room", 31, 60), make_stay("Kitchen", 200, 230))
    add_fixes(make_stay("Kitchen", 0, 300, tag="keys", node=1002))
    options = ["--tag", "tag1", "--from", "2026-03-10T00:00:10"]
    responses = []

    def request_history(server):
        with server:
            for path in (f"history?node=1001&from={MIDNIGHT_S + 10}&to={MIDNIGHT_S + 999}&csv", "state"):
                with urllib.request.urlopen(server.url + path) as response:
                    responses.append(response.read().decode())

    monkeypatch.setattr(MapServer, "serve_until_interrupted", request_history)
    run_command("replay", "fixes.db", "--listen", "127.0.0.1:0", *options)
    assert responses[0] == run_command("history", *options)
    state = json.loads(responses[1])
    assert ([row["tag"] for row in state["tags"]], state["span"]) == (["tag1"], [MIDNIGHT_S + 10, MIDNIGHT_S + 230])


def test_recomputing_in_batches_returns_each_fix_once_with_its_position(monkeypatch):
    stored = ROOT / "tests/host/stored/2"
    model = load_model(stored / "grnn.model")
    shutil.copy(stored / "fixes.db", LOG_PATH)
    with FixLog(LOG_PATH, create=False) as log:
        keys = sorted(fix.key for fix in log.read_fixes(node=1002))
        expected = list(replay.recompute_fixes(log, model, node=1002))
        monkeypatch.setattr(replay, "_MAX_BATCH_SCANS", len(keys) // 3)
        batched = list(replay.recompute_fixes(log, model, node=1002))
    assert sorted(fix.key for fix in batched) == keys
    assert [fix.x for fix in batched] == pytest.approx([fix.x for fix in expected], abs=0.3)
