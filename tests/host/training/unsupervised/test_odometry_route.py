"""Learning from scans that have displacements and no positions."""

from dataclasses import replace

import numpy as np

import radiofix
from radiofix.io.scans import Scans
from radiofix.simulator.odometry_model import simulate_displacements_m
from radiofix.training.unsupervised.trajectories import build_trajectories
from support.buildings import get_building


def test_displacements_give_a_better_map():
    building = get_building()
    walk = building.simulate_walk(300, seed=2)
    displacements_m = simulate_displacements_m(walk.xyz_m[:, :2], np.random.default_rng(0))
    unlabelled = replace(walk, xyz_m=None, floor=None)
    with_odometry = replace(unlabelled, odometry_m=np.c_[displacements_m, np.full(len(walk), np.nan)])
    test = building.simulate_walk(150)
    plain_m, aided_m = (
        radiofix.evaluate(radiofix.learn(scans, building.anchors), test, filtered=False)["mean_m"]
        for scans in (unlabelled, with_odometry)
    )
    assert aided_m < 0.95 * plain_m


def test_displacements_in_a_wrong_unit_are_left_out_with_a_warning(caplog):
    building = get_building()
    walk = building.simulate_walk(120, seed=2)
    displacements_cm = 100 * simulate_displacements_m(walk.xyz_m[:, :2], np.random.default_rng(0))
    odometry = np.c_[displacements_cm, np.full(len(walk), np.nan)]
    model = radiofix.learn(replace(walk, xyz_m=None, floor=None, odometry_m=odometry), building.anchors)
    assert "scans contradicts the readings, so it is not used" in caplog.text
    plain_model = radiofix.learn(replace(walk, xyz_m=None, floor=None), building.anchors)
    assert radiofix.locate(model, walk).equals(radiofix.locate(plain_model, walk))


def test_the_displacements_of_frequent_scans_are_merged_by_the_second():
    odometry_m = np.tile([0.25, -0.5, np.nan], (16, 1))
    odometry_m[13] = np.nan
    scans = Scans(("a",), np.full((16, 1), -60, np.float32), time_s=np.arange(16) / 4, odometry_m=odometry_m)
    expected_m = [[np.nan, np.nan], [1, -2], [1, -2], [np.nan, np.nan]]
    np.testing.assert_allclose(build_trajectories(scans, ("a",)).displacements_m, expected_m)
