"""A fix's time, scan and velocity, on a tag and in the library."""

import json

import pytest

from radiofix import Tracker
from radiofix.simulator import scenarios
from radiofix_node.positioning.velocity import VelocityEstimator
from support.sites import get_cached_model, make_site, start_virtual_site

APP = b"""import json, sys, time, radiofix_node
tag = radiofix_node.start()
first = next(tag)
next(tag)
print("unread", [name for name in sys.modules if "recorder" in name or "velocity" in name])
for fix in tag:
    age_ms = time.ticks_diff(time.ticks_ms(), fix.time_ms)
    print("fix", json.dumps([fix.t, age_ms, fix.scan, fix.velocity, first.scan]))
"""


def test_the_velocity_of_a_straight_trajectory_is_exact_and_a_doubtful_fix_resets_it():
    estimator = VelocityEstimator()
    assert estimator.update_velocity(0, 0, "ok", -1) is None
    for time_s, elapsed_ms in ((1, 1000), (1, 0), (1.2, 200), (9.2, 8000)):
        assert estimator.update_velocity(1.3 * time_s, -0.5 * time_s, "ok", elapsed_ms) == pytest.approx((1.3, -0.5))
    assert estimator.update_velocity(50, 50, "doubtful", 1000) is None
    assert estimator.update_velocity(12, -5, "ok", 1000) is None


@pytest.mark.usefixtures("real_micropython")
def test_a_tag_and_the_library_give_time_scan_and_velocity():
    site = make_site(interval_s=1, still_interval_s=1)
    with start_virtual_site(site.model_copy(update={"tags": []}), key=site.load_key()) as (virtual, port):
        virtual.site = site
        model = get_cached_model(virtual)
        board = virtual.add_node("tag1", "tag", (3, 3, 0), model, APP)
        with scenarios.open_session(virtual, port) as session:
            logged_scans = [fix.scan for fix in scenarios.collect_fixes(session, 25)]
    lines = bytes(board.output).decode(errors="replace").splitlines()
    assert "unread []" in lines
    rows = [json.loads(line.removeprefix("fix ")) for line in lines if line.startswith("fix ")]
    time_s, age_ms, scan, velocity, first_scan = rows[-4]
    assert time_s - rows[-5][0] == pytest.approx(1, abs=0.3)
    assert 0 <= age_ms < 100
    assert len(scan) >= 3
    assert scan in logged_scans
    assert velocity == pytest.approx([0, 0], abs=0.5)
    assert first_scan is None  # the tag had overwritten it before the app first read a scan

    tracker = Tracker(model)
    first = tracker.update(scan | {"stranger": -50}, t=100.0)
    second = tracker.update(rows[-1][2], t=102.0)
    assert (first.t, first.scan, first.velocity, second.t) == (100, scan, None, 102)
    assert second.velocity == pytest.approx(((second.x - first.x) / 2, (second.y - first.y) / 2))
