"""Accuracy and radius coverage under gain offsets, anchor dropout, outliers and jumps, in simulated buildings."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from filterpy.kalman import KalmanFilter

from radiofix import evaluate, learn, locate, train
from radiofix.evaluation.accuracy import compute_errors_m
from radiofix.tracking import batch_tracking, float_tracker
from radiofix.tracking.filter_selection import replace_filter
from radiofix.training import methods
from radiofix_codegen.filters import kalman
from radiofix_codegen.model import filter_constants
from radiofix_node.positioning import kernel_runner
from support.buildings import get_building, get_trained_model, replace_rssi

FOR_EACH_BUILDING = pytest.mark.parametrize("kind", ["flat", "house", "campus"])


def compute_mean_error_m(kind, scans, filtered=True):
    return evaluate(get_trained_model(kind), scans, filtered)["mean_m"]


def sample_positions(kind, count, seed=5):
    site, rng = get_building(kind).site, np.random.default_rng(seed)
    grid_m = site.compute_floor_grid(0, site.extent_m / 60)
    return np.c_[grid_m[rng.integers(len(grid_m), size=count)], rng.choice(site.floor_numbers, count)]


@pytest.mark.parametrize("method", methods.list_method_names())
def test_every_method_locates_and_gains_from_the_filter(method):
    unfiltered, tracked = (
        evaluate(get_trained_model("flat", method), get_building().simulate_walk(), filtered)["mean_m"]
        for filtered in (False, True)
    )
    assert tracked < unfiltered < (4.5 if method == "trilateration" else 2.6)
    assert compute_mean_error_m("flat", get_building().simulate_walk()) <= tracked


@pytest.mark.parametrize(
    ("kind", "method", "filter_"),
    [(kind, "auto", "adaptive") for kind in ("flat", "house", "campus")]
    + [("flat", method, "adaptive") for method in ("grnn", "tcgrnn", "rbfn", "mlp", "trilateration")]
    + [("house", method, filter_) for method in ("auto", "grnn") for filter_ in ("kalman", "none")],
)
def test_fixed_point_stays_within_centimetres_of_the_float_model(kind, method, filter_):
    model, walk = replace_filter(get_trained_model(kind, method), filter_, None), get_building(kind).simulate_walk()
    reference_fixes = float_tracker.track_batch(
        model, walk.get_rssi_dbm(model.anchors), batch_tracking.compute_timeline(walk, True)[1]
    )
    fixes = locate(model, walk)
    differences_m = np.linalg.norm(fixes[["x", "y"]] - reference_fixes[:, :2] / 100, axis=1)
    error_m = model.calibration.error_m
    assert differences_m.mean() < (
        0.02 * max(error_m / 2, 1) if filter_ == "adaptive" and method == "auto" else 0.03 * max(error_m, 1)
    )
    assert np.mean(np.abs(fixes.radius / reference_fixes[:, kernel_runner.RADIUS_CM] * 100 - 1)) < 0.03
    assert np.mean(fixes.floor == reference_fixes[:, kernel_runner.FLOOR]) >= 0.99
    assert (
        np.mean(
            fixes.status
            == np.array(kernel_runner.STATUSES)[reference_fixes[:, -1].astype(int) & kernel_runner.STATUS_MASK]
        )
        >= 0.99
    )


def test_the_plain_filter_agrees_with_filterpy():
    model, walk = (
        train(get_building().simulate_survey(), method="grnn", filter="kalman", speed_m_s=0.5),
        get_building().simulate_walk(80, 2.0),
    )
    walk = replace(walk, time_s=np.cumsum(np.random.default_rng(0).uniform(2.5, 5, 80)))
    measured, filtered_m = (locate(model, walk, filtered)[["x", "y"]].to_numpy() for filtered in (False, True))
    for axis in (0, 1):
        reference = KalmanFilter(2, 1)
        reference.x, reference.H = np.array([measured[0, axis], 0]), np.array([[1.0, 0]])
        reference.P, reference.R = (
            np.diag([model.calibration.bandwidth_m, model.filter.speed_m_s]) ** 2,
            model.calibration.bandwidth_m**2,
        )
        for i, dt_s in enumerate(np.diff(walk.time_s), 1):
            reference.F, reference.Q = kalman.compute_motion_model(round(dt_s, 3), model.filter.speed_m_s)
            reference.predict()
            reference.x[0] = np.clip(reference.x[0], *model.bounds_m[:, axis])  # the kernel clips its prediction
            reference.update(measured[i, axis])
            assert filtered_m[i, axis] == pytest.approx(reference.x[0], abs=0.03)


@FOR_EACH_BUILDING
@pytest.mark.parametrize("offset_db", [-6, 6])
def test_a_gain_offset_of_6_db_adds_little_error(kind, offset_db):
    walk = get_building(kind).simulate_walk(600)
    assert compute_mean_error_m(kind, replace_rssi(walk, walk.rssi_dbm + offset_db)) <= 1.15 * compute_mean_error_m(
        kind, walk
    )


@pytest.mark.parametrize("kind", ["flat", "house"])
def test_losing_half_the_anchors_degrades_gracefully(kind):
    walk, rng = get_building(kind).simulate_walk(), np.random.default_rng(0)
    baseline = evaluate(get_trained_model(kind), walk)
    dropout_masks = [rng.permutation(len(walk.anchors)) % 2 for _ in range(12)]
    runs = [
        evaluate(get_trained_model(kind), replace_rssi(walk, np.where(is_dropped, np.nan, walk.rssi_dbm)))
        for is_dropped in dropout_masks
    ]
    # Here errors are pure noise, so half the readings cost a factor of 1.41 before any loss of geometry.
    assert np.mean([metrics["mean_m"] for metrics in runs]) <= 1.6 * baseline["mean_m"]
    assert all(metrics["mean_radius_m"] > baseline["mean_radius_m"] and metrics["ok"] > 285 for metrics in runs)


@pytest.mark.parametrize("stuck_dbm", [-50, -70, -95])
def test_a_stuck_anchor_is_excluded(stuck_dbm):
    model, walk = get_trained_model(), get_building().simulate_walk(100)
    stuck_scans = replace_rssi(walk, np.where(np.arange(len(walk.anchors)) == 5, stuck_dbm, walk.rssi_dbm))
    baseline, metrics = evaluate(model, walk), evaluate(model, stuck_scans)
    assert metrics["mean_m"] < 1.3 * baseline["mean_m"]
    assert metrics["mean_radius_m"] > 1.2 * baseline["mean_radius_m"]
    assert metrics["within_radius"] >= 0.9
    elapsed_ms = batch_tracking.compute_timeline(stuck_scans, True)[1]
    reference_fixes = float_tracker.track_batch(model, stuck_scans.get_rssi_dbm(model.anchors), elapsed_ms)
    assert np.linalg.norm(locate(model, stuck_scans)[["x", "y"]] - reference_fixes[:, :2] / 100, axis=1).mean() < 0.05


def test_constant_scans_exclude_no_anchor(monkeypatch):
    model, scans = get_trained_model(), get_building().simulate_scans([(5, 5, 0)] * 15, 1)
    constant_scans = replace_rssi(scans, np.tile(scans.rssi_dbm[0], (15, 1)))
    fixes = locate(model, constant_scans)
    monkeypatch.setattr(filter_constants, "STUCK_REPEAT_COUNT", len(constant_scans))
    assert fixes.equals(locate(replace(model), constant_scans))


def test_a_learned_map_covers_the_corners_outside_the_anchors_hull():
    anchors = replace(get_building().anchors, rooms=())
    model = learn(replace(get_building().simulate_walk(), xyz_m=None), anchors)
    positions_m = model.estimator.reference_points.xyz_m[:, :2]
    for corner_m in itertools.product(*np.transpose([anchors.xy_m.min(axis=0), anchors.xy_m.max(axis=0)])):
        assert np.linalg.norm(positions_m - corner_m, axis=1).min() < 1


def test_losing_a_few_access_points_adds_little_error():
    walk = get_building("campus").simulate_walk()
    reduced_scans = replace_rssi(walk, np.where(np.arange(len(walk.anchors)) % 20 == 0, np.nan, walk.rssi_dbm))
    assert compute_mean_error_m("campus", reduced_scans) <= 1.15 * compute_mean_error_m("campus", walk)


@FOR_EACH_BUILDING
def test_outlier_scans_are_not_ok_and_ordinary_scans_are(kind):
    scans, rng = get_building(kind).simulate_scans(sample_positions(kind, 300)), np.random.default_rng(0)
    width_m = get_building(kind).site.extent_m
    outliers = {
        "shuffled": replace_rssi(scans, rng.permuted(scans.rssi_dbm, axis=1)),
        "far outside": get_building(kind).simulate_scans(
            sample_positions(kind, 300) + np.array([2 * width_m + 10, 0, 0])
        ),
        "all strongest": replace_rssi(scans, np.full_like(scans.rssi_dbm, -1)),
        "all weakest": replace_rssi(scans, np.full_like(scans.rssi_dbm, -120)),
    }
    assert (locate(get_trained_model(kind), scans).status == "ok").mean() >= 0.95
    ok_fractions = {
        name: (locate(get_trained_model(kind), outlier_scans).status == "ok").mean()
        for name, outlier_scans in outliers.items()
    }
    assert max(ok_fractions.values()) < 0.2, ok_fractions


def test_empty_scans_coast_and_then_have_no_position():
    walk = get_building().simulate_walk(100)
    walk.rssi_dbm[20:] = np.nan
    fixes = locate(get_trained_model(), walk)
    assert list(fixes.status[[19, 20, 99]]) == ["ok", "coasting", "unknown"]
    assert fixes.radius[24] > fixes.radius[19]
    assert np.isnan(fixes.x[99])


@FOR_EACH_BUILDING
def test_oversampling_one_reference_point_changes_nothing_elsewhere(kind):
    building, survey = get_building(kind), get_building(kind).simulate_survey()
    extra_scans = building.simulate_scans(
        np.repeat(np.c_[survey.xyz_m[:, :2], survey.floor], np.where(np.arange(len(survey)) // 8 == 17, 20, 1), 0),
        seed=0,
    )
    rows = np.r_[np.arange(len(survey)), np.repeat(np.arange(17 * 8, 18 * 8), 19)]
    oversampled = survey.select_rows(rows)
    oversampled.rssi_dbm[len(survey) :] = extra_scans.rssi_dbm[17 * 8 : 17 * 8 + 152]
    model, scans = (
        train(oversampled, None if kind == "campus" else building.anchors),
        building.simulate_scans(sample_positions(kind, 600)),
    )
    assert evaluate(model, scans)["mean_m"] == pytest.approx(compute_mean_error_m(kind, scans), rel=0.05)


@FOR_EACH_BUILDING
@pytest.mark.parametrize("gap_s", [0.1, 1, 10, 600])
def test_a_tag_carried_across_the_site_is_reacquired_within_three_scans(kind, gap_s):
    width_m, depth_m = get_building(kind).site.zones[0].polygon[2]
    corners = np.array([(0.1, 0.1, 0), (0.9, 0.9, 0), (0.1, 0.8, 0), (0.9, 0.2, 0)] * 3) * [width_m, depth_m, 1]
    scans = get_building(kind).simulate_scans(np.repeat(corners, 40, axis=0), gap_s)
    errors = compute_errors_m(locate(get_trained_model(kind), scans), scans).reshape(-1, 40)
    assert errors[:, 2].max() < width_m / 5


@FOR_EACH_BUILDING
@pytest.mark.parametrize("interval_s", [0.1, 1, 30])
def test_the_radius_covers_a_moving_and_a_stationary_tag(kind, interval_s):
    stationary = get_building(kind).simulate_scans(np.repeat(sample_positions(kind, 60), 60, axis=0), interval_s)
    stationary = replace(stationary, run=np.arange(len(stationary)) // 60)
    for scans in (get_building(kind).simulate_walk(1500, interval_s), stationary):
        assert evaluate(get_trained_model(kind), scans)["within_radius"] >= 0.82


@FOR_EACH_BUILDING
def test_the_fixes_of_a_stationary_tag_converge(kind):
    positions = np.repeat(sample_positions(kind, 8), 200, axis=0)
    scans = replace(get_building(kind).simulate_scans(positions, 1), run=np.arange(1600) // 200)
    tracked, unfiltered = (
        locate(get_trained_model(kind), scans, filtered)[["x", "y"]].to_numpy().reshape(8, 200, 2)
        for filtered in (True, False)
    )
    mean_steps_m = [np.linalg.norm(np.diff(xy_m[:, 60:], axis=1), axis=2).mean() for xy_m in (tracked, unfiltered)]
    assert mean_steps_m[0] < 0.15 * mean_steps_m[1]


@pytest.mark.parametrize("kind", ["house", "campus"])
def test_the_floor_follows_the_stairs_without_flicker(kind):
    positions = [(5 + i % 7 / 2, 5, i // 40 % 2) for i in range(240)]
    floors = locate(get_trained_model(kind), get_building(kind).simulate_scans(positions, 1)).floor.to_numpy(int)
    assert np.count_nonzero(np.diff(floors)) == 5
    assert (floors == np.array(positions)[:, 2]).mean() > 0.9


@FOR_EACH_BUILDING
def test_the_expected_error_is_reproducible_and_not_optimistic(kind):
    retrained = train(get_building(kind).simulate_survey(), None if kind == "campus" else get_building(kind).anchors)
    assert retrained.calibration == get_trained_model(kind).calibration
    assert retrained.calibration.error_m >= compute_mean_error_m(
        kind, get_building(kind).simulate_scans(sample_positions(kind, 600))
    )


def test_anchor_positions_alone_give_a_rough_model(caplog):
    model = learn((), get_building().anchors)
    metrics = evaluate(model, get_building().simulate_walk())
    assert "rough" in caplog.text
    assert metrics["mean_m"] < model.calibration.error_m < 5
    assert metrics["within_radius"] > 0.75
