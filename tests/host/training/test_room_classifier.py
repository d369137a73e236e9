"""Tracking with a room classifier, in a simulated flat of three rooms."""

from dataclasses import replace

import numpy as np
import pytest

from radiofix import evaluate, locate, train
from radiofix.tracking import float_tracker
from radiofix_node.positioning.kernel_runner import FLOOR
from support.buildings import get_building

SCANS_PER_RUN = 60


def label_rooms(scans):
    x_m, y_m = scans.xyz_m[:, :2].T
    rooms = np.where(x_m < 10, "West", np.where(y_m < 8, "Kitchen", "Hall"))
    return replace(scans, room=rooms.astype(object), xyz_m=None, floor=None)


@pytest.fixture(scope="module")
def model():
    return train(label_rooms(get_building().simulate_survey()))


@pytest.mark.parametrize("interval_s", [0.5, 1.0, 2.0, 10.0])
def test_a_walking_tag_is_in_the_right_room_as_often_as_with_no_filter(model, interval_s):
    walk = label_rooms(get_building().simulate_walk(2000, interval_s))
    standard_error = 0.005  # of an accuracy near 0.93 over 2,000 scans
    assert evaluate(model, walk)["room_hit"] >= evaluate(model, walk, False)["room_hit"] - standard_error


def test_a_stationary_tag_seldom_changes_room(model):
    positions = np.random.default_rng(0).uniform(0, (20, 16, 0), (60, 3))
    scans = get_building().simulate_scans(np.repeat(positions, SCANS_PER_RUN, axis=0), interval_s=1.0)
    scans = replace(scans, run=np.arange(len(scans)) // SCANS_PER_RUN)

    def count_changes(filtered):
        rooms = locate(model, scans, filtered=filtered).zone.to_numpy().reshape(-1, SCANS_PER_RUN)
        return (rooms[:, 1:] != rooms[:, :-1]).sum()

    assert count_changes(True) < count_changes(False) / 5


@pytest.mark.parametrize("interval_s", [1.0, 4.0])
def test_the_kernel_selects_the_rooms_of_the_reference_implementation(model, interval_s):
    walk = get_building().simulate_walk(500, interval_s)
    elapsed_ms = np.r_[-1, np.full(len(walk) - 1, 1000 * interval_s)]
    room_index = float_tracker.track_batch(model, walk.get_rssi_dbm(model.anchors), elapsed_ms)[:, FLOOR].astype(int)
    expected_rooms = np.array([room.name for room in model.rooms])[room_index]
    assert np.mean(locate(model, walk).zone == expected_rooms) > 0.99
