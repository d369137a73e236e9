"""The guided walk's waypoints and coverage, on a fake gateway session."""

import math

import numpy as np
import pytest

from radiofix import RadiofixError
from radiofix.log.erasure import erase
from radiofix.log.retention import DAY_S, expire
from radiofix.log.waypoints import read_waypoints
from radiofix.simulator import scenarios
from radiofix.survey.walk_guide import GuidedWalk
from radiofix.training.unsupervised.floor_uncertainty import compute_floor_uncertainty
from radiofix.training.unsupervised.local_site import LocalSite
from radiofix.training.unsupervised.state_grid import PositionPosterior
from support.buildings import get_building
from support.surveys import FakeSession

SITE = scenarios.create_office_site()
POSITION = (3.0, 1.0, 0)


def start_walk(session):
    walk = GuidedWalk(session, SITE.get_measured_anchors(), None, None)
    walk.step()
    return walk


def test_a_waypoint_covers_its_surroundings_until_it_is_undone():
    walk = start_walk(FakeSession(SITE, POSITION))
    walk.add_waypoint("first", walk.node, POSITION, 0)
    assert walk.uncertainty.covered_fraction > 0
    assert math.dist(walk.target, POSITION) > 3
    walk.remove_waypoint("first")
    assert (walk.waypoints, walk.uncertainty.covered_fraction) == ([], 0)


def test_waypoints_survive_a_restart_and_expire_with_the_fixes():
    walk = start_walk(session := FakeSession(SITE, POSITION))
    walk.add_waypoint("first", walk.node, POSITION, 0)
    restarted = FakeSession(SITE, POSITION)
    restarted.clock.sleep(600)
    assert [waypoint.id for waypoint in GuidedWalk(restarted, SITE.get_measured_anchors(), None, None).waypoints] == [
        "first"
    ]
    restarted.clock.sleep(DAY_S)
    assert not GuidedWalk(restarted, SITE.get_measured_anchors(), None, None).waypoints
    assert read_waypoints(session.log)
    expire(session.log, 0.5, None, restarted.clock.wall_time())
    assert not read_waypoints(session.log)


def test_erasing_a_tag_erases_its_waypoints_and_an_invalid_one_is_not_saved():
    walk = start_walk(session := FakeSession(SITE, POSITION))
    walk.add_waypoint("first", walk.node, POSITION, 0)
    with pytest.raises(RadiofixError, match="outside the site"):
        walk.add_waypoint("distant", walk.node, (300.0, 1.0, 0), 0)
    with pytest.raises(RadiofixError, match="not reporting"):
        walk.add_waypoint("other tag", walk.node + 1, POSITION, 0)
    assert len(read_waypoints(session.log)) == 1
    now_s = session.clock.wall_time()
    erase(session.log, [walk.node], 0, now_s, now_s)
    assert not read_waypoints(session.log)


def test_the_floor_is_covered_only_with_its_walls_and_corners():
    site = LocalSite(get_building().anchors, None, {})
    xy_m = site.grid.cells.xyz_m[:, :2] + site.origin_m[:2]

    def visit_cells(is_visited):
        probabilities = np.eye(site.grid.cell_count)[is_visited]
        posterior = PositionPosterior(probabilities, np.zeros(len(probabilities)))
        return compute_floor_uncertainty(site.grid, posterior, site.origin_m, site.floors)

    assert visit_cells(np.ones(len(xy_m), bool)).find_target() is None
    without_corner = visit_cells(np.linalg.norm(xy_m - [20, 0], axis=1) > 5)
    assert 0.9 < without_corner.covered_fraction < 1
    assert math.dist(without_corner.cells.xyz_m[without_corner.find_target(), :2], (20, 0)) < 2
