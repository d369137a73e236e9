"""Training on a walked survey, in which each scan detects few of the anchors in range."""

from dataclasses import replace

import numpy as np
import pytest

import radiofix
from radiofix.tracking import float_estimators, float_tracker
from radiofix.tracking.batch_tracking import build_batch, compute_results
from radiofix.training.data import TrainingData
from radiofix.training.settings import Settings
from radiofix.training.sparse_map import prune_entries
from radiofix_codegen.model import poisson
from radiofix_codegen.model.model_types import FilterSettings
from radiofix_codegen.model.validation import InvalidModelError, validate_model
from radiofix_node.positioning.kernel_runner import UNKNOWN
from support.buildings import Building

SIDE_M = 60
SCANS_PER_TRAJECTORY = 40
SURVEY_TRAJECTORY_COUNT = 30


def simulate_trajectories(building, count, seed):
    """Return `count` straight trajectories at 1 m/s, with a detection probability that rises with the RSSI."""
    rng = np.random.default_rng(seed)
    starts_m = rng.uniform(0, SIDE_M, (count, 1, 2))
    headings = rng.uniform(0, 2 * np.pi, (count, 1))
    directions = np.stack([np.cos(headings), np.sin(headings)], axis=2)
    unbounded_m = starts_m + np.arange(SCANS_PER_TRAJECTORY)[:, None] * directions
    xy_m = np.abs((unbounded_m + SIDE_M) % (2 * SIDE_M) - SIDE_M).reshape(-1, 2)  # reflected at the walls
    scans = building.simulate_scans(np.c_[xy_m, np.zeros(len(xy_m))], 1.0, seed)
    detection_probabilities = np.clip((scans.rssi_dbm + 90) / 60, 0, 0.4)
    is_detected = rng.random(scans.rssi_dbm.shape) < detection_probabilities
    run = np.repeat(np.arange(count), SCANS_PER_TRAJECTORY)
    return replace(scans, rssi_dbm=np.where(is_detected, scans.rssi_dbm, np.nan), run=run)


@pytest.fixture(scope="module")
def building():
    return Building(64, (SIDE_M, SIDE_M), gain_db=-18)


@pytest.fixture(scope="module")
def survey(building):
    return simulate_trajectories(building, SURVEY_TRAJECTORY_COUNT, seed=0)


@pytest.fixture(scope="module")
def model(survey):
    return radiofix.train(survey)


def test_no_trajectory_is_split_between_folds(survey):
    data = TrainingData(survey, None, Settings.parse_options("auto", (), {}), FilterSettings())
    segment_fold_pairs = set(zip(data.segment_index, data.point_fold[data.point_index], strict=True))
    assert len(segment_fold_pairs) == SURVEY_TRAJECTORY_COUNT


def test_tracking_reduces_the_error_and_the_radius_covers_it(building, model):
    scans = simulate_trajectories(building, 80, seed=1)
    unfiltered = radiofix.evaluate(model, scans, filtered=False)
    tracked = radiofix.evaluate(model, scans)
    assert model.estimator.is_poisson
    assert tracked["mean_m"] < 0.75 * unfiltered["mean_m"]
    assert 0.85 <= unfiltered["within_radius"] <= 0.95
    assert tracked["within_radius"] >= 0.85  # single scans set the radius scale, so tracked fixes exceed 90%


def test_the_kernel_matches_the_reference(building, model):
    _, batch = build_batch(model, simulate_trajectories(building, 4, seed=2), True)
    expected = float_tracker.track_batch(model, batch.rssi_dbm, batch.elapsed_ms)
    differences = compute_results(model, batch, "host") - expected
    has_position = expected[:, -1] != UNKNOWN
    distances_cm = np.linalg.norm(differences[has_position, :2], axis=1)
    assert np.quantile(distances_cm, 0.95) < 20


def test_a_track_recovers_after_the_tag_is_moved(building, model):
    scans = building.simulate_scans(np.repeat([[8, 8, 0], [52, 52, 0]], 15, axis=0), 1.0)
    last_fix = radiofix.locate(model, scans).iloc[-1]
    assert np.hypot(last_fix.x - 52, last_fix.y - 52) < 8


def test_no_poisson_divergence_is_negative(model):
    estimator = replace(model.estimator, fingerprints=np.arange(256)[:, None])
    inputs = np.arange(poisson.MAX_INPUT + 1.0)[:, None]
    assert float_estimators.compute_divergences(estimator, inputs).min() >= 0


def test_entries_are_pruned_by_their_rank_in_each_fingerprint():
    vectors = np.array([[90.0, 200.0, 100.0], [30.0, 10.0, 20.0]])
    assert prune_entries(vectors, 4).tolist() == [[0, 200, 100], [30, 0, 20]]


def test_a_stored_model_keeps_its_likelihood_and_filter(model, tmp_path):
    radiofix.save_model(model, tmp_path / "site.model")
    loaded = radiofix.load_model(tmp_path / "site.model")
    assert loaded.estimator.is_poisson
    assert loaded.filter == model.filter


@pytest.mark.parametrize(
    ("name", "value"), [("process_noise_m2_s", 0.0), ("gate_variances", 23.0), ("min_scans_to_reset", 0)]
)
def test_a_filter_setting_out_of_range_is_rejected(model, name, value):
    with pytest.raises(InvalidModelError, match=name):
        validate_model(replace(model, filter=replace(model.filter, **{name: value})))
