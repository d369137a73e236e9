"""Learning from tables in which only some rows have a position."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from radiofix import RadiofixError, evaluate, learn, read_scans, train
from radiofix.training.unsupervised.learn import learn_from_sources
from support.buildings import get_building

POSITION_COLUMNS = ["x", "y", "floor"]


def make_walk(count=300, interval=15, kind="flat"):
    """Return a table in which every `interval`th row has its position."""
    frame = get_building(kind).simulate_walk(count).to_frame().astype({"floor": float})
    frame.loc[frame.index % interval != 3, POSITION_COLUMNS] = np.nan
    return frame


@cache
def learn_with_a_mistake():
    walk = make_walk()
    walk.loc[153, ["x", "y"]] = (walk.loc[153, ["x", "y"]] + [10, 8]) % [20, 16]
    return learn_from_sources([walk], get_building().anchors, None, None), tuple(walk.loc[153, ["x", "y"]])


def test_waypoints_improve_the_model_although_one_is_mistaken():
    test_scans = get_building().simulate_walk(600, seed=2)
    unlabelled = learn(make_walk().drop(columns=POSITION_COLUMNS), get_building().anchors)
    result, mistaken_m = learn_with_a_mistake()
    assert np.array(result.mistaken_waypoints_m) == pytest.approx(np.array([mistaken_m]), abs=1e-3)
    assert evaluate(result.model, test_scans)["mean_m"] < evaluate(unlabelled, test_scans)["mean_m"]


def test_correct_anchor_positions_are_not_changed():
    assert learn_with_a_mistake()[0].anchor_estimates == ()


def test_the_expected_error_holds_over_the_whole_floor():
    model = learn_with_a_mistake()[0].model
    error_m = evaluate(model, get_building().simulate_survey(2))["mean_m"]
    assert 0.8 * error_m < model.calibration.error_m < 1.4 * error_m


def test_a_packet_log_keeps_its_waypoints_and_named_floors(tmp_path):
    path = tmp_path / "packets.csv"
    path.write_text("t,anchor,rssi,x,y,floor\n0,a,-60,,,\n0,b,-61,1.5,2,B1\n1,a,-62,n/a,n/a,\n1,b,-63,,,\n")
    scans = read_scans(path, positions=None)
    assert scans.xyz_m is None
    np.testing.assert_array_equal(scans.waypoints, [[1.5, 2, -1], [np.nan] * 3])


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("flat", {"x": 4.0}, "row 5 has nothing in column 'y'"),
        ("flat", {"y": 4.0}, "row 5 has nothing in column 'x'"),
        ("flat", {"x": 400.0, "y": 3.0}, "waypoint x = 400, y = 3 is 380 m outside the site"),
        ("house", {"x": 4.0, "y": 3.0, "floor": 7}, "on floor 7, and the site's floors are 0, 1"),
    ],
)
def test_an_invalid_waypoint_is_rejected(kind, values, message):
    walk = make_walk(30, kind=kind)
    walk.loc[5, list(values)] = pd.Series(values)
    with pytest.raises(RadiofixError, match=message):
        learn(walk, get_building(kind).anchors)


def test_train_refers_a_table_with_waypoints_to_learn():
    with pytest.raises(RadiofixError, match=r"row 0 has no x and y.*`radiofix learn` accepts"):
        train(make_walk(30))
