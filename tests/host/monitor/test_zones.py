"""Zone events: their latency, their hysteresis, and the away timeout."""

import json
from dataclasses import replace

import numpy as np
import pytest

from radiofix import locate
from radiofix.monitor.site_state import SiteState
from radiofix.monitor.zones import PresenceTracker
from radiofix.simulator import scenarios
from radiofix.site import Zone
from radiofix.site.floor_plan import encode_rooms_for_node
from radiofix_node.positioning import kernel_runner
from radiofix_node.tracker import ZoneState
from support.buildings import get_building, get_trained_model
from support.commands import run_command
from support.fixes import make_fix
from support.sites import make_site, start_virtual_site


def make_two_zone_tracker(boundary_x):
    """Return a tracker for the test building, split into "west" and "east" at `boundary_x`."""
    boxes = {"west": (0, boundary_x), "east": (boundary_x, 20)}
    zones = [
        Zone(name=name, polygon=[(min_x, -1), (max_x, -1), (max_x, 17), (min_x, 17)])
        for name, (min_x, max_x) in boxes.items()
    ]
    return PresenceTracker(get_building().site.model_copy(update={"zones": zones}))


def get_enter_events(zones, positions, interval_s, seed):
    """Simulate and locate a scan at each of `positions`, and return the `enter` events of `zones`."""
    scans = get_building().simulate_scans(positions, interval_s, seed)
    rows = zip(scans.time_s, locate(get_trained_model(), scans).itertuples(), strict=True)
    events = [
        event
        for t, fix in rows
        for event in zones.add_fix(make_fix(t, fix.x, fix.y, status=fix.status, radius=fix.radius))
    ]
    return [event for event in events if event.event == "enter"]


@pytest.mark.parametrize("interval_s", [1, 12])
def test_a_stationary_tag_a_metre_from_a_boundary_for_an_hour_changes_zone_at_most_once(interval_s):
    for seed, (x, y) in enumerate(np.random.default_rng(0).uniform((3, 1), (17, 15), (16, 2))):
        positions = [(x, y, 0)] * (3600 // interval_s)
        assert 1 <= len(get_enter_events(make_two_zone_tracker(x + 1), positions, interval_s, seed)) <= 2


def test_a_tag_that_walks_in_is_reported_within_three_fixes():
    delays_s = []
    for seed in range(12):
        outbound = [(2.5 + i, 2 + seed, 0) for i in range(15)]
        _, east, west = get_enter_events(make_two_zone_tracker(10), outbound + outbound[::-1], 1, seed)
        delays_s += [east.t - 8, west.t - 22]  # the first fix past the line is the 9th, and on the way back the 23rd
    assert max(delays_s) <= 3


def test_a_tag_that_walks_without_a_stop_is_in_the_zone_of_its_fix():
    walk = get_building().simulate_walk(600)
    zones = make_two_zone_tracker(10)
    is_same_zone = []
    for time_s, fix in zip(walk.time_s, locate(get_trained_model(), walk).itertuples(), strict=True):
        zones.add_fix(make_fix(time_s, fix.x, fix.y, status=fix.status, radius=fix.radius))
        is_same_zone.append(zones.tags[1001].zone == ("west" if fix.x <= 10 else "east"))
    assert np.mean(is_same_zone) > 0.98


def test_a_tag_that_stops_within_a_metre_of_a_boundary_changes_zone_less_than_twice_on_average():
    change_counts = []
    for seed, stop_x in enumerate(np.linspace(9, 11, 48)):
        positions = [(x, 2 + seed % 12, 0) for x in [1] * 20 + list(np.linspace(1, stop_x, 8)) + [stop_x] * 60]
        change_counts.append(len(get_enter_events(make_two_zone_tracker(10), positions, 1, seed)) - 1)
    assert np.mean(change_counts) < 2


def test_a_stationary_tag_that_starts_moving_is_reported_within_three_fixes():
    for seed in range(12):
        positions = [(8.5, 2 + seed, 0)] * 100 + [(9.5 + i, 2 + seed, 0) for i in range(9)]
        assert 0 <= get_enter_events(make_two_zone_tracker(10), positions, 1, seed)[1].t - 101 <= 3


@pytest.mark.parametrize("interval_s", [3, 10, 60])
def test_a_slow_tag_that_stops_in_another_zone_is_reported_within_three_fixes(interval_s):
    for seed in range(12):
        positions = [(6, 2 + seed, 0)] * 50 + [(14, 2 + seed, 0)] * 9
        assert get_enter_events(make_two_zone_tracker(10), positions, interval_s, seed)[1].t / interval_s - 50 <= 3


def test_doubtful_and_late_fixes_change_nothing():
    zones = make_two_zone_tracker(10)
    zones.add_fix(make_fix(100, 2, 2))
    assert not any(zones.add_fix(make_fix(101 + i, 18, 2, status="doubtful")) for i in range(9))
    assert not any(zones.add_fix(make_fix(i, 18, 2)) for i in range(9))


def test_the_host_and_the_tag_report_the_same_zone_through_doubtful_and_outside_fixes():
    site = scenarios.create_office_site()
    rng = np.random.default_rng(0)
    host = PresenceTracker(site)
    tag = ZoneState(encode_rooms_for_node(site.rooms))
    statuses = [
        kernel_runner.OK,
        kernel_runner.COASTING,
        kernel_runner.DOUBTFUL,
        kernel_runner.DOUBTFUL | kernel_runner.OUTSIDE,
    ]
    reported_zones = set()
    for time_s, status in enumerate(rng.choice(statuses, 600, p=[0.85, 0.05, 0.05, 0.05]).tolist()):
        x_cm = round(1000 + 900 * np.sin(time_s / 9))
        y_cm = round(600 + 500 * np.cos(time_s / 13))
        fix = make_fix(
            time_s, x_cm / 100, y_cm / 100, status=kernel_runner.STATUSES[status & kernel_runner.STATUS_MASK]
        )
        host.add_fix(replace(fix, outside=bool(status & kernel_runner.OUTSIDE)))
        assert host.tags[fix.node].zone == tag.update_zone(status, (x_cm, y_cm, 0, 0, 150), 1000)
        reported_zones.add(host.tags[fix.node].zone)
    assert len(reported_zones) > 2


def test_a_fix_without_a_position_makes_the_zone_unknown_and_raises_no_event():
    zones = make_two_zone_tracker(10)
    zones.add_fix(make_fix(0, 9.9, 2))
    assert not zones.add_fix(make_fix(1, None, None, status="unknown", radius=None, floor=None))
    assert zones.get_state(zones.tags[1001], 1) == "unknown"
    assert not zones.add_fix(make_fix(2, 10.1, 2))
    assert zones.get_state(zones.tags[1001], 2) == "west"


def test_a_backlog_that_arrives_first_raises_no_event():
    assert not SiteState(scenarios.create_office_site()).add_fixes(
        [make_fix(100 + i, 2 + i, 2) for i in range(15)], now_s=160
    )


def test_the_smallest_of_overlapping_zones_wins():
    site = scenarios.create_office_site()
    site.zones.append(Zone(name="Desk", polygon=[(1, 1), (3, 1), (3, 3), (1, 3)]))
    assert [
        PresenceTracker(site).find_zone(*position_cm)
        for position_cm in [(200, 200, 0), (500, 200, 0), (-500, 200, 0), (200, 200, 1)]
    ] == [
        "Desk",
        "Office",
        None,
        None,
    ]


def test_a_silent_tag_goes_away_across_a_restart_but_not_while_the_gateway_is_down(real_micropython):
    site = make_site()
    with start_virtual_site(site, position=(3, 4, 0), key=site.load_key()) as (virtual, port):

        def monitor_events(duration_s):
            lines = map(
                json.loads, run_command("monitor", "--port", port, "--json", "--duration", duration_s).splitlines()
            )
            return [(line["event"], line["zone"]) for line in lines if line["event"] in ("enter", "leave", "away")]

        assert monitor_events(20) == [("enter", "Living room")]
        assert monitor_events(10) == []
        virtual.boards["tag1"].power_off()
        virtual.boards["desk"].power_off()
        assert monitor_events(300) == []
        virtual.boards["desk"].power_on()
        assert monitor_events(120) == [("leave", "Living room"), ("away", None)]
        virtual.boards["tag1"].power_on()
        assert monitor_events(20) == [("enter", "Living room")]
