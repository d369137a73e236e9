"""Selects and calibrates a sparse map by tracking the held-out trajectories of a walked survey.

The error of single scans shows neither how well evidence accumulates, nor how far a tracked fix is from the truth.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.model_types import Array, Calibration, KernelRegression, Model, RadioMap

from ..tracking import float_estimators
from ..tracking.float_estimators import PositionEstimates
from ..tracking.float_tracker import FloatFix, FloatTracker
from . import reference_points as geometry
from .calibration import RADIUS_COVERAGE, calibrate_from_validation
from .data import SEARCH_FOLD_COUNT, WRONG_FLOOR_PENALTY_M, FitResult, TrackingResult, TrainingData

_MAX_TRACKED_SCAN_COUNT = 4000  # bounds the training time
_BLOCK_SCAN_COUNT = 100  # a larger survey is subsampled in blocks of consecutive scans
_GAMMA_FACTORS = (0.7, 1.4)  # tried besides 1, which is the best for single scans
# A random walk keeps up with steady motion if its process noise is in proportion to the error of one scan.
_PROCESS_NOISE_PER_ERROR_M_S = 0.5
_MIN_BANDWIDTH_PER_ERROR = 0.22  # the next scan repeats this part of the error, so it must not narrow the filter
_MAP_STDS_PER_ERROR = (0.1, 0.2, 0.35, 0.5, 0.7, 1.0, 1.5)  # candidates for map_std_m, over the tracked error
_EXCLUDED_COST_NATS = 1e6  # finite, so that every scan has a best fingerprint


class _HeldOutTracker(FloatTracker):
    """The reference tracker, with each scan's costs taken from a map that was fitted without that scan."""

    scan_costs: Array  # (fingerprints,); set before each fix

    def _compute_scan_costs(self, estimator: RadioMap | KernelRegression, rssi_dbm: Array) -> Array:
        return self.scan_costs


@dataclass(frozen=True)
class _HeldOutScans:
    """The scans on which a fit is validated."""

    fit: FitResult
    rows: Array  # indices into the scans of the training data
    rssi_dbm: Array  # (scans, the fit's anchors)
    costs: Array  # (scans, fingerprints), in nats


@dataclass(frozen=True)
class _Validation:
    """The held-out results of one candidate. The variances have the shape (scans,), and exclude the map's."""

    fit: FitResult
    tracking: TrackingResult
    loss_m: float
    scan_variances_m2: Array
    tracked_variances_m2: Array


def select_by_tracking(data: TrainingData, fits: list[FitResult]) -> FitResult:
    """Return the fit with the lowest tracked error, with its gamma tuned and its `tracking` set.

    `data` must be a walked survey, and each fit needs `build_map`. A fit within the size limit is preferred.
    """
    fits = [fit for fit in fits if fit.is_within_limit] or fits
    validations = [_validate_fit(data, _build_held_out_scans(data, fit), 1.0) for fit in fits]
    best_index = min(range(len(fits)), key=lambda index: validations[index].loss_m)
    scans = _build_held_out_scans(data, fits[best_index])
    validations += [_validate_fit(data, scans, gamma_factor) for gamma_factor in _GAMMA_FACTORS]
    best = min(validations, key=lambda validation: validation.loss_m)
    return replace(best.fit, tracking=replace(best.tracking, calibration=_calibrate_radius(best)))


def _build_held_out_scans(data: TrainingData, fit: FitResult) -> _HeldOutScans:
    """Sample the scans that detect one of the fit's anchors, and compute each one's costs on a map without its fold.

    A fingerprint that only the held-out fold supports is excluded, since a new trajectory would have none there.
    """
    assert fit.build_map and isinstance(fit.estimator, KernelRegression)
    scan_count = len(data.point_index)
    block_index: Array = np.arange(scan_count) // _BLOCK_SCAN_COUNT
    is_sampled: Array = block_index % math.ceil(scan_count / _MAX_TRACKED_SCAN_COUNT) == 0
    rssi_dbm: Array = data.rssi_dbm[:, fit.anchor_mask]
    has_readings = np.isfinite(rssi_dbm).any(axis=1)
    rows = np.flatnonzero(is_sampled & has_readings)
    rssi_dbm = rssi_dbm[rows]

    fingerprints_m = geometry.to_coordinates(fit.estimator.reference_points)
    points_m = geometry.to_coordinates(data.reference_points)
    nearest_m, _ = KDTree(points_m).query(fingerprints_m)
    max_distances_m = nearest_m + geometry.compute_spacing_m(fit.estimator.reference_points)
    costs = np.empty((len(rows), len(fingerprints_m)), np.float32)
    for training_mask, _ in data.iterate_folds(SEARCH_FOLD_COUNT):
        is_held_out = ~training_mask[data.point_index[rows]]
        estimator = fit.build_map(training_mask)
        estimator = replace(estimator, fingerprints=estimator.fingerprints[:, fit.anchor_mask])
        fold_costs = float_estimators.compute_costs(estimator, rssi_dbm[is_held_out], fit.bounds_m)
        nearest_training_m, _ = KDTree(points_m[training_mask]).query(fingerprints_m)
        fold_costs[:, nearest_training_m > max_distances_m] = _EXCLUDED_COST_NATS
        costs[is_held_out] = fold_costs
    return _HeldOutScans(fit, rows, rssi_dbm, costs)


def _track_scans(
    data: TrainingData, model: Model, scans: _HeldOutScans, estimates: PositionEstimates
) -> list[FloatFix]:
    """Return the tracked fix of each scan. A track starts at each segment and after each gap in the sample."""
    assert data.segment_index is not None and data.time_s is not None
    is_continued: Array = np.diff(data.segment_index[scans.rows], prepend=-1) == 0
    is_continued &= np.diff(scans.rows, prepend=0) < _BLOCK_SCAN_COUNT
    intervals_s: Array = np.diff(data.time_s[scans.rows], prepend=0)
    intervals_s[~is_continued] = -1
    tracker = _HeldOutTracker(model)
    fixes = []
    for index, interval_s in enumerate(intervals_s):
        tracker.scan_costs = scans.costs[index]
        fixes.append(tracker.compute_fix(scans.rssi_dbm[index], interval_s, estimates, index))
    return fixes


def _validate_fit(data: TrainingData, scans: _HeldOutScans, gamma_factor: float) -> _Validation:
    """Locate `scans` singly and tracked, with their fit's gamma multiplied by `gamma_factor`."""
    fit = scans.fit
    assert isinstance(fit.estimator, KernelRegression)
    estimator = replace(fit.estimator, gamma=gamma_factor * fit.estimator.gamma)
    scans = replace(scans, costs=scans.costs * gamma_factor)
    truth = geometry.select_rows(data.positions, scans.rows)
    estimates = float_estimators.estimate_from_costs(scans.costs, estimator.reference_points)
    scan_errors_m = geometry.compute_horizontal_distances_m(estimates.xyz_m, truth.xyz_m)

    bandwidth_m = max(fit.bandwidth_m, _MIN_BANDWIDTH_PER_ERROR * float(scan_errors_m.mean()))
    fit = replace(fit, estimator=estimator, bandwidth_m=bandwidth_m)
    calibration = calibrate_from_validation(
        replace(fit, held_out=estimates), truth, data.point_index[scans.rows], scans.rssi_dbm, data.rssi_dbm
    )
    process_noise_m2_s = _PROCESS_NOISE_PER_ERROR_M_S * calibration.error_m
    filter_settings = replace(
        data.filter_settings,
        process_noise_m2_s=max(process_noise_m2_s, filter_constants.MIN_PROCESS_NOISE_M2_S),
        gate_variances=filter_constants.MAX_GATE_VARIANCES,
        min_scans_to_reset=filter_constants.WALKED_MIN_SCANS_TO_RESET,
    )
    names = data.get_anchor_names(fit.anchor_mask)
    model = Model(
        "auto", names, data.floors, fit.bounds_m, estimator, calibration, filter_settings, uses_motion_prior=True
    )

    fixes = _track_scans(data, model, scans, estimates)
    tracked_xyz_m = np.array([(fix.x_m, fix.y_m, fix.z_m) for fix in fixes])
    tracked_errors_m = geometry.compute_horizontal_distances_m(tracked_xyz_m, truth.xyz_m)
    true_floors: Array = np.array(data.floors)[truth.floor]
    is_wrong_floor: Array = true_floors != [fix.floor for fix in fixes]
    losses_m: Array = tracked_errors_m + WRONG_FLOOR_PENALTY_M * is_wrong_floor
    tracked_stds_m: Array = np.array([fix.radius_m for fix in fixes]) / calibration.radius_scale
    excess_variances_m2: Array = calibration.excess_cost_std_m**2 * estimates.min_cost_nats
    return _Validation(
        fit,
        TrackingResult(calibration, filter_settings, scan_errors_m, tracked_errors_m),
        loss_m=float(losses_m.mean()),
        scan_variances_m2=estimates.variance_m2 + bandwidth_m**2 + excess_variances_m2,
        tracked_variances_m2=tracked_stds_m**2 - calibration.map_std_m**2,
    )


def _calibrate_radius(validation: _Validation) -> Calibration:
    """Return the calibration with the smallest mean radius that covers both tracked fixes and single scans.

    radius = radius_scale * sqrt(variance + map_std_m^2). For each map_std_m, radius_scale is the larger of the two
    RADIUS_COVERAGE quantiles of error / sqrt(variance + map_std_m^2).
    """
    tracking = validation.tracking
    errors_m = np.array([tracking.tracked_errors_m, tracking.scan_errors_m])
    variances_m2 = np.array([validation.tracked_variances_m2, validation.scan_variances_m2])
    candidates = []
    for map_std_per_error in _MAP_STDS_PER_ERROR:
        map_std_m = map_std_per_error * float(tracking.tracked_errors_m.mean())
        stds_m: Array = np.sqrt(variances_m2 + map_std_m**2)
        scales: Array = np.quantile(errors_m / stds_m, RADIUS_COVERAGE, axis=1)
        radius_scale = float(scales.max())
        mean_radius_m = radius_scale * float(stds_m.mean())
        candidates.append((mean_radius_m, radius_scale, map_std_m))
    _, radius_scale, map_std_m = min(candidates)
    stationary_std_m = float(np.quantile(tracking.tracked_errors_m, RADIUS_COVERAGE)) / radius_scale
    return replace(
        tracking.calibration, radius_scale=radius_scale, map_std_m=map_std_m, stationary_std_m=stationary_std_m
    )
