"""Estimating the anchors' positions that are missing or wrong, in a simulated building."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from radiofix import RadiofixError, evaluate, learn, read_anchors
from radiofix.training.propagation import TYPICAL_LOSSES, AnchorLayout, PathLossModel
from radiofix.training.site_area import build_lattice
from radiofix.training.unsupervised.anchor_positions import refine_given_positions
from radiofix.training.unsupervised.expectation_maximization import Observations
from radiofix.training.unsupervised.learn import learn_from_scans
from support.buildings import get_building, get_trained_model

WITHHELD = [1, 3, 4, 6, 9, 11]


def withhold_positions(indices):
    anchors = get_building().anchors
    xy_m = anchors.xy_m.copy()
    xy_m[indices] = np.nan
    return replace(anchors, xy_m=xy_m)


def check_estimates(result, max_error_m):
    """Assert that the withheld anchors, and no others, are estimated, and that their radii are honest."""
    anchors = get_building().anchors
    true_m = dict(zip(anchors.names, anchors.xy_m, strict=True))
    estimates = result.anchor_estimates
    assert {estimate.name for estimate in estimates} == {anchors.names[index] for index in WITHHELD}
    errors_m = np.array([np.linalg.norm(estimate.position_m - true_m[estimate.name]) for estimate in estimates])
    assert errors_m.mean() < max_error_m
    assert (errors_m > [estimate.radius_m for estimate in estimates]).sum() <= 1
    assert np.isfinite([anchor.x_m for anchor in result.model.anchor_positions]).sum() == len(anchors.names)


def test_withheld_anchors_are_located_from_a_walk():
    walk = replace(get_building().simulate_walk(300), xyz_m=None, floor=None)
    result = learn_from_scans([walk], withhold_positions(WITHHELD), None, None, {})
    check_estimates(result, 3.0)
    test_scans = get_building().simulate_walk(300, seed=2)
    assert evaluate(result.model, test_scans)["mean_m"] < 2 * evaluate(get_trained_model(), test_scans)["mean_m"]


def test_withheld_anchors_are_located_from_the_links_alone():
    anchors = get_building().site.anchors
    rssi_dbm = get_building().simulate_scans([anchor.position for anchor in anchors]).rssi_dbm
    links = {(anchors[i].name, anchors[j].name): rssi_dbm[i, j] for i, j in permutations(range(len(anchors)), 2)}
    check_estimates(learn_from_scans([], withhold_positions(WITHHELD), None, None, links), 3.0)


def test_an_anchor_without_a_position_or_readings_is_left_out_with_a_warning(caplog):
    assert "ap1" not in learn((), withhold_positions([1])).anchors
    assert "'ap1': no position" in caplog.text


def test_fewer_than_three_positions_are_rejected():
    walk = replace(get_building().simulate_walk(300), xyz_m=None, floor=None)
    with pytest.raises(RadiofixError, match=r"needs the positions of 3 .* and has 2"):
        learn(walk, withhold_positions(list(range(2, 12))))


def test_an_anchor_table_may_omit_both_coordinates_but_not_one():
    table = pd.DataFrame({"id": ["a", "b", "c"], "x": [0, None, 5], "y": [1, None, 2]})
    assert read_anchors(table).has_position.tolist() == [True, False, True]
    with pytest.raises(RadiofixError, match="row 1 has nothing in column 'y'"):
        read_anchors(table.fillna({"x": 3}))


@pytest.mark.parametrize(("error_m", "max_remaining_m"), [(0, 0), (2, 1.2)])
def test_given_positions_are_corrected_only_if_they_are_wrong(error_m, max_remaining_m):
    true_m = get_building().anchors.xy_m
    rng = np.random.default_rng(0)
    true_layout = AnchorLayout(true_m, np.zeros(len(true_m)))
    angles = rng.uniform(0, 2 * np.pi, len(true_m))
    layout = replace(true_layout, anchors_m=true_m + error_m * np.c_[np.cos(angles), np.sin(angles)])
    positions = build_lattice([get_building().site.compute_floor_area(0)], 2.0)
    path_loss = PathLossModel(np.full(len(true_m), -50.0), TYPICAL_LOSSES * 1.4)
    means_dbm = rng.normal(path_loss.predict_rssi_dbm(true_layout.compute_loss_terms(positions)), 3)
    observed = Observations(positions, layout.compute_loss_terms(positions), means_dbm, np.full(means_dbm.shape, 4))
    refined = refine_given_positions(observed, layout, path_loss, np.ones(len(true_m), bool))
    assert np.linalg.norm(refined.anchors_m - true_m, axis=1).mean() <= max_remaining_m
