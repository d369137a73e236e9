"""Odometry on a virtual tag: from its program, through the fix message and the log, to `replay`."""

import json
import math
from contextlib import contextmanager

import numpy as np
import pytest

import radiofix
from radiofix.log.fix_log import FixLog
from radiofix.monitor.replay import recompute_fixes
from radiofix.simulator import building_model, scenarios, wheels
from support.sites import get_cached_model, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
PROLOGUE = "import asyncio, json, micropython, time, radiofix_node\ntag = radiofix_node.start()\n"


@contextmanager
def start_site_without_tag(site, log_path=None):
    with start_virtual_site(site.model_copy(update={"tags": []})) as (virtual, port):
        virtual.site = site
        with scenarios.open_session(virtual, port, log_path) as session:
            yield virtual, session


def run_app(source, duration_s, position=(3, 3, 0), **settings):
    """Return the fixes of a tag that runs `source` after PROLOGUE."""
    site = scenarios.create_office_site(4, **settings)
    with start_site_without_tag(site) as (virtual, session):
        virtual.add_node("tag1", "tag", position, get_cached_model(virtual), (PROLOGUE + source).encode())
        return sorted(scenarios.collect_fixes(session, duration_s), key=lambda fix: fix.number)


def test_the_example_robot_beats_its_unaided_track_and_replays_from_the_log(tmp_path):
    site = scenarios.create_office_site(4, interval_s=1)
    with start_site_without_tag(site, tmp_path / "fixes.db") as (virtual, session):
        model = get_cached_model(virtual)
        trajectory = building_model.generate_trajectory(site, 1, wheels.ROBOT_SPEED_M_S)
        robot = wheels.Wheels(virtual.add_node("tag1", "tag", trajectory, model, wheels.read_robot_program()))
        driven = scenarios.TrackingResult.from_fixes(virtual, scenarios.collect_fixes(session, 60))
        robot.is_stalled = True
        stalled = scenarios.collect_fixes(session, 20)
    assert driven.fixes[-1].odometry.keys() == {"dx", "dy", "status", "heading"}
    assert stalled[-1].odometry == {"dx": 0, "dy": 0, "status": "ignored"}
    with FixLog(tmp_path / "fixes.db") as log:
        assert list(log.read_fixes())[-1].odometry == stalled[-1].odometry
        replayed = list(recompute_fixes(log, model))[: len(driven.fixes)]
    differences_m = [math.dist((a.x, a.y), (b.x, b.y)) for a, b in zip(replayed, driven.fixes, strict=True)]
    assert np.median(differences_m) < 0.03
    tracker = radiofix.Tracker(model)
    unaided = [tracker.update(fix.scan, fix.t) for fix in driven.fixes]
    unaided_errors_m = np.linalg.norm([(fix.x, fix.y) for fix in unaided] - driven.true_positions_m, axis=1)
    assert driven.errors_m.mean() < 0.9 * unaided_errors_m.mean()


def test_adding_millimetres_allocates_nothing_and_invalid_values_change_nothing():
    source = """
def handle_interrupt():
    micropython.heap_lock()
    tag.add_displacement_mm(1_000_000, -1_000_000)  # the total of y wraps
    tag.add_displacement_mm(-1_000_000, 1_000_000)
    tag.add_displacement_mm(-7, 9)
    tag.add_distance_mm(700)
    micropython.heap_unlock()

handle_interrupt()
errors = []
for call in (
    lambda: tag.add_displacement(1, float("nan")),
    lambda: tag.add_displacement_mm(5, 0.5),
    lambda: tag.add_distance(-1),
):
    try:
        call()
    except ValueError as error:
        errors.append(str(error).split(";")[0])
tag.send(errors=json.dumps(errors), has_position=tag.get_position() is not None)
for fix in tag:
    pass
"""
    first, second, *_ = run_app(source, 14, interval_s=1)
    assert json.loads(first.values["errors"]) == ["dy is nan", "dy_mm is 0.5", "distance is -1"]
    assert not first.values["has_position"]
    assert first.odometry == {"dx": -0.007, "dy": 0.009}
    assert second.odometry == {"dx": 0, "dy": 0, "status": "used"}


def test_the_filter_and_the_pending_motion_survive_deep_sleep():
    source = """
fix = tag.fix()
tag.add_displacement(0, -2.5)
if fix.heading is not None:
    x, y = tag.get_position()
    tag.send(ahead_x=round(x - fix.x, 2), ahead_y=round(y - fix.y, 2))
tag.wait(True)
raise RuntimeError("no deep sleep")
"""
    fixes = run_app(source, 48, lambda time_s: (0.5 * time_s, 7, 0), interval_s=5, still_interval_s=5, sleep="deep")
    assert {fix.odometry["dy"] for fix in fixes[1:]} == {-2.5}
    assert fixes[-1].odometry["heading"] == pytest.approx(math.pi / 2, abs=0.4)
    assert (fixes[-1].values["ahead_x"], fixes[-1].values["ahead_y"]) == pytest.approx((2.5, 0), abs=1)


def test_a_step_ends_a_stationary_wait_and_steps_keep_the_tag_at_its_moving_interval():
    source = """
step_times_ms = []

async def walk():
    await asyncio.sleep(50)
    step_times_ms.append(time.ticks_ms())
    while True:
        tag.add_distance(0.1)
        await asyncio.sleep(1)

async def main():
    asyncio.create_task(walk())
    while True:
        await tag.next_fix()
        if step_times_ms:
            tag.send(delay_ms=time.ticks_diff(time.ticks_ms(), step_times_ms.pop()))

asyncio.run(main())
"""
    fixes = run_app(source, 75, interval_s=2, still_interval_s=60)
    *_, stationary = (fix for fix in fixes if not fix.odometry)
    times_s = [fix.t for fix in fixes if fix.odometry.get("travel")]
    assert stationary.next_s > 20
    assert next(fix.values["delay_ms"] for fix in fixes if fix.values) < 500
    assert len(times_s) > 7
    assert np.diff(times_s).max() < 2.5
