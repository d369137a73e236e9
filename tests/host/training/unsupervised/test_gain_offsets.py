"""Recalibration separates a tag's own gain offset, and the readings that it loses, from an anchor's fault."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import truncnorm

from radiofix.io.scans import concatenate_scans
from radiofix.training.unsupervised import trajectories
from radiofix.training.unsupervised.censoring import compute_truncation
from radiofix.training.unsupervised.fault_detection import FaultDetector
from radiofix.training.unsupervised.recalibration import recalibrate_map, recalibrate_model
from support.buildings import get_building, get_trained_model, replace_rssi

SENSITIVITY_DBM = -97


def record_scans(gain_offset_db, seed=1, count=200, weak_anchor=None):
    scans = replace(get_building().simulate_walk(count, seed=seed), xyz_m=None, floor=None)
    rssi_dbm = scans.rssi_dbm + gain_offset_db
    if weak_anchor:
        rssi_dbm[:, scans.anchors.index(weak_anchor)] -= 10
    return replace_rssi(scans, np.where(rssi_dbm < SENSITIVITY_DBM, np.nan, rssi_dbm))


@pytest.mark.parametrize("offsets_db", [(-18,), (-30,), (12,), (0, -12), (5, -25)], ids=str)
def test_tags_with_gain_offsets_leave_a_good_model_unchanged(offsets_db):
    scans = concatenate_scans([record_scans(offset_db, seed) for seed, offset_db in enumerate(offsets_db, 1)])
    result = recalibrate_model(get_trained_model(), scans, None)
    assert result.coverage.is_usable
    assert (result.faults, result.model) == ((), get_trained_model())


def test_each_tags_gain_offset_is_estimated_although_readings_are_censored():
    scans, detector = (
        concatenate_scans([record_scans(4), record_scans(-30, seed=2)]),
        FaultDetector(get_trained_model()),
    )
    assert np.isnan(scans.rssi_dbm[200:]).mean() > 0.4
    offsets_db = detector.remove_gain_offsets(
        trajectories.build_trajectories(scans, detector.anchor_names)
    ).gain_offset_db
    assert offsets_db[[0, -1]] == pytest.approx([4, -30], abs=2)


def test_a_weak_anchor_is_detected_among_tags_with_different_gains():
    scans = concatenate_scans([record_scans(0, weak_anchor="ap5"), record_scans(-18, seed=2, weak_anchor="ap5")])
    assert [(fault.anchor, fault.kind) for fault in recalibrate_model(get_trained_model(), scans, None).faults] == [
        ("ap5", "weaker")
    ]


def test_an_anchor_detected_only_at_the_sensitivity_is_not_stuck():
    scans = record_scans(-25, count=400)
    scans.rssi_dbm[:, 0] = np.where(np.arange(400) % 8, np.nan, SENSITIVITY_DBM)
    detector = FaultDetector(get_trained_model())
    faults = recalibrate_map(
        detector, detector.remove_gain_offsets(trajectories.build_trajectories(scans, detector.anchor_names)), {}
    )[1]
    assert "stuck" not in {fault.kind for fault in faults}


def test_truncation_agrees_with_the_truncated_normal_distribution():
    means_dbm = np.linspace(-125, 0, 26)
    bias_db, slope = compute_truncation(means_dbm, 4.0, SENSITIVITY_DBM)
    expected = truncnorm((SENSITIVITY_DBM - means_dbm) / 4, np.inf, scale=4)
    assert bias_db == pytest.approx(expected.mean(), abs=1e-6)
    assert slope == pytest.approx(expected.var() / 16, abs=1e-6)
