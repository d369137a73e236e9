"""Detecting the runs whose odometry contradicts their position estimates."""

import numpy as np
import pytest

from radiofix.tracking.odometry_consistency import find_contradicted_scans

SCAN_COUNT = 90
CIRCLE_M = 4 * np.exp(1j * np.arange(SCAN_COUNT) / 6)


def find_contradictions(true_path_m, odometry_path_m, variance_m2=1.0):
    """Return the mask for two runs: one with exact odometry, then the given one. Paths are complex."""
    path_m = np.r_[CIRCLE_M, true_path_m]
    steps_m = np.diff(np.r_[CIRCLE_M, odometry_path_m], prepend=0)
    xy_m = np.c_[path_m.real, path_m.imag] + np.random.default_rng(0).normal(size=(len(path_m), 2))
    elapsed_s = np.where(np.arange(len(path_m)) % SCAN_COUNT, 1.0, -1.0)
    variances_m2 = np.full(len(path_m), variance_m2)
    return find_contradicted_scans(xy_m, variances_m2, np.c_[steps_m.real, steps_m.imag], elapsed_s)


@pytest.mark.parametrize(
    "odometry_path_m",
    [100 * CIRCLE_M, CIRCLE_M / 0.3048, CIRCLE_M.conj(), CIRCLE_M.cumsum(), 0 * CIRCLE_M],
    ids=["centimetres", "feet", "mirrored", "cumulative", "stalled"],
)
def test_only_the_run_with_wrong_odometry_is_contradicted(odometry_path_m):
    assert find_contradictions(CIRCLE_M, odometry_path_m).tolist() == [False] * SCAN_COUNT + [True] * SCAN_COUNT


@pytest.mark.parametrize("path_m", [CIRCLE_M, np.arange(SCAN_COUNT), 0 * CIRCLE_M], ids=["circle", "line", "parked"])
def test_rotated_odometry_with_a_small_scale_error_is_consistent(path_m):
    assert not find_contradictions(path_m, 1.05 * np.exp(2j) * path_m).any()


def test_scans_without_estimates_contradict_nothing():
    assert not find_contradictions(CIRCLE_M, 100 * CIRCLE_M, np.inf).any()
