"""Radio maps of few anchors: local means, the expected error over a floor, and tracking at rest and after a gap."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from radiofix import evaluate, locate, train
from radiofix.tracking import batch_tracking, float_tracker
from radiofix.tracking.float_radio_map import RadioMapState
from radiofix.training.radio_map import compute_local_means_dbm
from radiofix_codegen.filters.adaptive import AdaptiveFilter
from radiofix_codegen.model import filter_constants
from support.buildings import Building, get_building, get_trained_model, replace_rssi

SIX_ANCHORS = Building(6, (14, 10), seed=1)


def train_on_left_part(building, width_m):
    survey = building.simulate_survey()
    return train(survey.select_rows(np.flatnonzero(survey.xyz_m[:, 0] < width_m)), building.anchors)


@cache
def get_six_anchor_model():
    return train(SIX_ANCHORS.simulate_survey(), SIX_ANCHORS.anchors)


def compute_distance_to_reference_m(model, scans):
    elapsed_ms = batch_tracking.compute_timeline(scans, True)[1]
    reference_fixes = float_tracker.track_batch(model, scans.get_rssi_dbm(model.anchors), elapsed_ms)
    return np.linalg.norm(locate(model, scans)[["x", "y"]] - reference_fixes[:, :2] / 100, axis=1).mean()


def test_local_means_discount_deep_fades_and_bound_outliers():
    rssi_dbm = np.full((40, 30, 1), -70.0)
    rssi_dbm[0, :10] = -90  # one channel of three fades
    rssi_dbm[1, 0] = -10
    rssi_dbm[2] = np.nan
    means_dbm = compute_local_means_dbm(np.repeat(np.arange(40), 30), rssi_dbm.reshape(-1, 1))[:, 0]
    assert means_dbm[[0, 3]] == pytest.approx([-70 + 10 * np.log10(2 / 3), -70], abs=0.2)
    assert means_dbm[1] < rssi_dbm[1].mean()
    assert np.isnan(means_dbm[2])
    assert np.nanmean(means_dbm) == pytest.approx(np.nanmean(rssi_dbm))


@pytest.mark.parametrize("surveyed_width_m", [5, 10])
def test_the_expected_error_holds_over_the_whole_floor(surveyed_width_m, caplog):
    caplog.set_level(logging.INFO)
    model = train_on_left_part(get_building(), surveyed_width_m)
    positions = np.random.default_rng(0).uniform(0, (20, 16, 0), (500, 3))
    error_m = evaluate(model, get_building().simulate_scans(positions))["mean_m"]
    assert model.calibration.surveyed_error_m < error_m < model.calibration.error_m < 1.3 * error_m
    assert f"Expect a mean error of {model.calibration.error_m:.2f} m" in caplog.text
    assert f"In the surveyed part, expect {model.calibration.surveyed_error_m:.2f} m" in caplog.text


def test_the_radius_covers_a_site_whose_error_is_below_its_fingerprint_spacing():
    building = Building(25, (25, 25), step_m=2.5, gain_db=-5)
    model, walk = train(building.simulate_survey(4), building.anchors), building.simulate_walk()
    tracked, unfiltered = evaluate(model, walk), evaluate(model, walk, False)
    assert min(tracked["within_radius"], unfiltered["within_radius"]) > 0.82
    assert tracked["mean_m"] <= unfiltered["mean_m"] < 1.1 * model.calibration.error_m


def test_the_radius_grows_where_the_map_has_no_data():
    model, walk = train_on_left_part(get_building(), 10), get_building().simulate_walk()
    radii_m = locate(model, walk).radius
    assert radii_m[walk.xyz_m[:, 0] > 14].mean() > 1.3 * radii_m[walk.xyz_m[:, 0] < 8].mean()
    assert evaluate(model, walk)["within_radius"] > 0.85


def test_static_scans_get_the_whole_prior_as_single_scans_do():
    model = get_trained_model()
    prior_cost_nats = 20.0 * (model.estimator.reference_points.xyz_m[:, 0] > 10)
    model = replace(model, estimator=replace(model.estimator, prior_cost_nats=prior_cost_nats))
    varying_scans = get_building().simulate_scans([(11.5, 8, 0)] * 20, 1)
    static_scans = replace_rssi(varying_scans, np.tile(np.nanmean(varying_scans.rssi_dbm, axis=0), (20, 1)))
    assert locate(model, static_scans).x[10:].max() < 10 < locate(model, varying_scans).x[10:].min()
    assert compute_distance_to_reference_m(model, static_scans) < 0.03


@pytest.mark.parametrize(("stationary_s", "is_frozen"), [(0, False), (filter_constants.GAIN_OFFSET_FREEZE_S, True)])
def test_the_gain_offset_is_frozen_at_rest(stationary_s, is_frozen):
    radio_map = get_trained_model().estimator
    state, scan_dbm = RadioMapState(radio_map), radio_map.rssi_dbm[0] - 3
    costs = state.compute_costs(scan_dbm, 0)
    state.adapt(scan_dbm, 0, 1, True, stationary_s)
    assert np.array_equal(state.compute_costs(scan_dbm, 0), costs) == is_frozen


@pytest.mark.parametrize("stuck_dbm", [-50, -80])
def test_the_radius_covers_any_stuck_anchor_of_six(stuck_dbm):
    walk = SIX_ANCHORS.simulate_walk(150)
    for anchor in range(6):
        scans = replace_rssi(walk, np.where(np.arange(6) == anchor, stuck_dbm, walk.rssi_dbm))
        assert evaluate(get_six_anchor_model(), scans)["within_radius"] > 0.85


def test_one_gap_keeps_part_of_the_speed():
    model = get_six_anchor_model()
    tracking_filter = AdaptiveFilter(model)
    tracking_filter.initialise(np.zeros(2), 0)
    tracking_filter.predict(6, True)
    tracking_filter.variance_m2 = 0
    tracking_filter.predict(1, True)
    assert tracking_filter.variance_m2 > filter_constants.INITIAL_SPEED_M_S**2 / 2
    walk = SIX_ANCHORS.simulate_walk(600)
    scans = walk.select_rows(np.flatnonzero(np.arange(600) % 20 < 12)[::3])
    assert compute_distance_to_reference_m(model, scans) < 0.03
