"""The Gaussian process of shadowing, against dense linear algebra and a known antenna pattern."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from radiofix.training.propagation import AnchorLayout, ShadowingKernel, ShadowingProcess
from radiofix_codegen.model.model_types import ReferencePoints

LAYOUT = AnchorLayout(np.array([(0, 0), (12, 3), (5, 11), (np.nan, np.nan)]), np.array([0, 0, 0, np.nan]))


def sample_positions(count, low_m=0, high_m=12, seed=0):
    xy_m = np.random.default_rng(seed).uniform(low_m, high_m, (count, 2))
    return ReferencePoints(np.c_[xy_m, np.zeros(count)], np.zeros(count, int))


def test_posterior_equals_the_dense_solution():
    kernel = ShadowingKernel(4, 5, 2, 1, 1, 6, bearing_variance_db2=5)
    points, queries, reading_counts = sample_positions(30), sample_positions(7, seed=1), np.full(30, 3)
    residuals_db = np.random.default_rng(2).normal(0, 3, (30, 4))
    process = ShadowingProcess(LAYOUT, points, reading_counts, kernel)

    def compute_covariances(first, second):
        bearing = LAYOUT.compute_bearing_features(first) @ LAYOUT.compute_bearing_features(second).mT
        return kernel.compute_covariance(cdist(first.xyz_m, second.xyz_m)) + kernel.bearing_variance_db2 * bearing

    cross = compute_covariances(queries, points)
    gains = cross @ np.linalg.inv(compute_covariances(points, points) + kernel.compute_noise_covariance(reading_counts))
    shadowing_db = process.build_query_cells(queries).predict_shadowing_db(process.solve_weights(residuals_db))
    assert shadowing_db == pytest.approx(np.einsum("aqp,pa->qa", gains, residuals_db))
    variances_db2 = np.diagonal(compute_covariances(queries, queries) - gains @ cross.mT, axis1=1, axis2=2)
    assert process.compute_posterior_variance_db2(queries) == pytest.approx(variances_db2.mean(axis=0))


def test_bearing_features_are_zero_on_other_floors_and_without_a_position():
    positions = sample_positions(10)
    assert not LAYOUT.compute_bearing_features(positions)[3].any()
    assert not LAYOUT.compute_bearing_features(replace(positions, floor=positions.floor + 1)).any()


def test_an_antenna_pattern_is_extrapolated_beyond_the_survey():
    layout = AnchorLayout(LAYOUT.anchors_m[:3], LAYOUT.anchor_floor[:3])

    def compute_pattern_db(positions):
        offsets_m = positions.xyz_m[:, None, :2] - layout.anchors_m
        return 4 * np.cos(3 * np.arctan2(offsets_m[..., 1], offsets_m[..., 0]))

    points, queries, reading_counts = sample_positions(80), sample_positions(50, 14, 20), np.full(80, 10)
    residuals_db = np.random.default_rng(1).normal(compute_pattern_db(points), 1)
    errors_db = []
    for features in (layout.compute_bearing_features(points), np.zeros((3, 80, 1))):
        kernel = ShadowingKernel.fit(points, residuals_db, features, reading_counts, 1.3)
        process = ShadowingProcess(layout, points, reading_counts, kernel)
        shadowing_db = process.build_query_cells(queries).predict_shadowing_db(process.solve_weights(residuals_db))
        errors_db.append(np.abs(shadowing_db - compute_pattern_db(queries)).mean())
    assert errors_db[0] < errors_db[1] / 2
