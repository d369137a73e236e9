"""Derives the radius, the outlier thresholds and the expected error from cross-validation errors."""

from dataclasses import replace

import numpy as np
import pandas as pd

from radiofix_codegen.model.filter_constants import MIN_TRACKED_RADIUS_SCALE
from radiofix_codegen.model.model_types import Array, Calibration, RadioMap, ReferencePoints

from ..io.scans import Scans
from ..tracking import float_estimators
from . import reference_points as geometry
from .data import FitResult, TrainingData, compute_group_means

RADIUS_COVERAGE = 0.9  # probability that the radius contains the true position
_RADIUS_SCALE_RANGE = (0.5, 20.0)
_MIN_ERROR_M = 0.01
_OUTLIER_FACTOR = 3  # errors and speeds are winsorised at this multiple of their typical value
_UNSURVEYED_STD_PER_ERROR = 0.6  # away from the survey, errors are about half as large again, and are persistent
_UNSURVEYED_STD_PER_UNPERTURBED_ERROR = 1.0  # the same for a radius that has no margin for perturbed scans
_INTERPOLATION_ERROR_PER_BANDWIDTH = 0.6  # reference points often coincide with fingerprints, but tags lie between
# The map's standard deviation over the median bias at a reference point, with and without a motion prior.
_MAP_STD_PER_BIAS_WITH_PRIOR = 0.45
_MAP_STD_PER_BIAS_WITHOUT_PRIOR = 0.7

# Margins over the quantiles of the excess cost. With few scans, the tail is underestimated and the margin grows.
_TYPICAL_MARGIN_NATS = 1.0
_DOUBTFUL_MARGIN_NATS = 3.0
_SMALL_SAMPLE_SCAN_COUNT = 100

_MAX_GAIN_OFFSET_DB = 6  # between the survey's board and another
_SENSITIVITY_QUANTILE = 0.01
_MAX_DROPOUT_FRACTION = 0.4
_FEW_ANCHORS_COUNT = 4  # so few have no redundancy, and get the lower dropout fraction
_FEW_ANCHORS_MAX_DROPOUT_FRACTION = 0.1
_STRONGEST_RSSI_MARGIN_DB = 10.0
_STRONGEST_RSSI_LIMITS_DBM = (-104.0, -0.5)

WALKING_SPEED_M_S = 1.0  # standard deviation per axis, of a person who walks at 1.4 m/s
_SPEED_MARGIN = 1.4  # a filter whose velocity decays lags behind steady motion unless it assumes a higher speed
_SHADOWING_CORRELATION_M = 0.7  # distance over which scans have the same error
_DEFAULT_CORRELATION_TIME_S = 1.0
_STEP_INTERVAL_RANGE_S = (0.02, 10)  # between two scans from which a speed is computed
_MIN_MOVING_SPEED_M_S = 0.02
_MIN_MOVING_FRACTION = 0.3
_MIN_MOVING_STEP_COUNT = 10
_SPEED_RANGE_M_S = (0.2, 20)


def perturb_scans(rssi_dbm: Array) -> Array:
    """Return the scans with a random gain offset and anchor dropout in half of them, as in real use."""
    rng = np.random.default_rng(0)
    scan_count, anchor_count = rssi_dbm.shape
    is_perturbed = rng.random((scan_count, 1)) < 0.5
    offsets_db = rng.uniform(-_MAX_GAIN_OFFSET_DB, _MAX_GAIN_OFFSET_DB, (scan_count, 1))
    perturbed_dbm: Array = rssi_dbm + is_perturbed * offsets_db
    is_lost = perturbed_dbm < np.nanquantile(rssi_dbm, _SENSITIVITY_QUANTILE)
    max_dropout = _MAX_DROPOUT_FRACTION if anchor_count > _FEW_ANCHORS_COUNT else _FEW_ANCHORS_MAX_DROPOUT_FRACTION
    is_lost |= rng.random(rssi_dbm.shape) < rng.uniform(0, max_dropout, (scan_count, 1))
    perturbed_dbm[is_perturbed & is_lost] = np.nan
    is_empty = np.isnan(perturbed_dbm).all(axis=1)
    perturbed_dbm[is_empty] = rssi_dbm[is_empty]
    return perturbed_dbm.astype(np.float32)


def _compute_strongest_rssi_range_dbm(rssi_dbm: Array, is_radio_map: bool) -> tuple[float, float]:
    """Return the plausible range of a scan's strongest reading. A radio map tolerates losing half of its anchors."""
    strongest_dbm: Array = np.nanmax(rssi_dbm, axis=1)
    low_dbm, high_dbm = map(float, np.quantile(strongest_dbm, [0.002, 0.998]))
    if not is_radio_map:
        min_dbm, max_dbm = _STRONGEST_RSSI_LIMITS_DBM
        low_dbm = max(low_dbm - _STRONGEST_RSSI_MARGIN_DB, min_dbm)
        high_dbm = min(high_dbm + _STRONGEST_RSSI_MARGIN_DB, max_dbm)
        return low_dbm, high_dbm
    is_dropped = np.random.default_rng(0).random(rssi_dbm.shape) < 0.5
    remaining_dbm: Array = np.where(is_dropped, np.nan, rssi_dbm)
    strongest_dbm = np.append(np.fmax.reduce(remaining_dbm, axis=1), np.float64(low_dbm))
    return float(np.nanquantile(strongest_dbm, 0.01)) - _MAX_GAIN_OFFSET_DB, 0.0


def replace_strongest_rssi_range(calibration: Calibration, rssi_dbm: Array, is_radio_map: bool) -> Calibration:
    """Return `calibration` with the range of a scan's strongest reading estimated from `rssi_dbm`."""
    return replace(calibration, strongest_rssi_range_dbm=_compute_strongest_rssi_range_dbm(rssi_dbm, is_radio_map))


def _compute_excess_nats(fit: FitResult, estimates: float_estimators.PositionEstimates, rssi_dbm: Array) -> Array:
    """Return how far the lowest cost of each scan in `rssi_dbm` exceeds the typical cost of its readings."""
    detected_counts = np.isfinite(rssi_dbm).sum(axis=1)
    return float_estimators.compute_excess_cost_nats(
        fit.estimator, fit.mean_reading_nats, estimates.min_cost_nats, detected_counts
    )


def calibrate_fit(data: TrainingData, fit: FitResult) -> Calibration:
    """Return the calibration of `fit`, from its held-out estimates of the validation scans of `data`."""
    columns = slice(None) if fit.anchor_mask is None else fit.anchor_mask
    point_index = data.point_index[data.validation_rows]
    calibration = calibrate_from_validation(
        fit, data.validation_positions, point_index, data.validation_dbm[:, columns], data.rssi_dbm
    )
    if not fit.unperturbed_held_out:
        return calibration
    unperturbed_dbm = data.rssi_dbm[data.validation_rows][:, columns]
    if simulated := fit.simulated_errors:
        # Cross-validation scores only reference points. The simulation adds the positions between and beyond them,
        # as a ratio, since real errors exceed simulated ones in both areas.
        floor_error_ratio = max(simulated.floor_m / simulated.surveyed_m, 1.0)
        # The tracker estimates a gain offset, and lost anchors widen the posterior, so the radius needs no margin.
        unperturbed_fit = replace(fit, held_out=fit.unperturbed_held_out)
        unperturbed = calibrate_from_validation(
            unperturbed_fit, data.validation_positions, point_index, unperturbed_dbm, data.rssi_dbm
        )
        return replace(
            calibration,
            error_m=floor_error_ratio * max(calibration.error_m, simulated.surveyed_m),
            floor_error_ratio=floor_error_ratio,
            radius_scale=max(unperturbed.radius_scale, MIN_TRACKED_RADIUS_SCALE),
            map_std_m=unperturbed.map_std_m,
            stationary_std_m=unperturbed.stationary_std_m,
            uncertainty_std_m=_UNSURVEYED_STD_PER_UNPERTURBED_ERROR * unperturbed.error_m,
        )
    # Among many access points, non-detections are what reveals an unsurveyed floor, so dropout must not excuse them.
    excess_nats = _compute_excess_nats(fit, fit.unperturbed_held_out, unperturbed_dbm)
    high_nats, extreme_nats = np.quantile(excess_nats, [0.8, 0.99]).tolist()
    return replace(
        calibration,
        typical_excess_nats=high_nats + _TYPICAL_MARGIN_NATS,
        doubtful_excess_nats=max(extreme_nats, high_nats + _DOUBTFUL_MARGIN_NATS),
    )


def _compute_axis_std(magnitudes: Array, max_magnitude: float) -> float:
    """Return the standard deviation per axis of 2D vectors with `magnitudes`, winsorised at `max_magnitude`."""
    winsorised: Array = np.minimum(magnitudes, max_magnitude)
    mean_square = (winsorised**2).mean()
    return float(np.sqrt(mean_square / 2))


def _compute_radius_scale(errors_m: Array, variances_m2: Array, point_count: int) -> float:
    """Return the radius in standard deviations, by split conformal prediction with one draw a reference point."""
    quantile = min(RADIUS_COVERAGE * (1 + 1 / point_count), 1.0)
    scores: Array = errors_m / np.sqrt(variances_m2)
    scale = float(np.quantile(scores, quantile, method="higher"))
    return float(np.clip(scale, *_RADIUS_SCALE_RANGE))


def calibrate_from_validation(
    fit: FitResult, true_positions: ReferencePoints, point_index: Array, validation_dbm: Array, training_dbm: Array
) -> Calibration:
    """Return the calibration of `fit`, whose `held_out` has an estimate for each row of `validation_dbm`.

    `true_positions` and `point_index` have each validation scan's position and reference point. `training_dbm` sets
    the plausible range of a scan's strongest reading.
    """
    estimates = fit.held_out
    is_radio_map = isinstance(fit.estimator, RadioMap)
    errors_m = geometry.compute_horizontal_distances_m(estimates.xyz_m, true_positions.xyz_m).clip(min=_MIN_ERROR_M)
    mean_error_m = float(errors_m.mean())
    # The mean error vector at a reference point is the bias that averaging its scans cannot remove.
    _, group_index = np.unique(point_index, return_inverse=True)
    bias_vectors_m = compute_group_means(group_index, (estimates.xyz_m - true_positions.xyz_m)[:, :2])
    biases_m: Array = np.linalg.norm(bias_vectors_m, axis=1)
    median_bias_m = float(np.median(biases_m))

    excess_nats = _compute_excess_nats(fit, estimates, validation_dbm)
    median_nats, high_nats, extreme_nats = np.quantile(excess_nats, [0.5, 0.9, 0.995]).tolist()
    tail_margin_nats = (high_nats - median_nats) * min(_SMALL_SAMPLE_SCAN_COUNT / len(excess_nats), 2)

    excess_cost_std_m = 0.0
    if fit.bandwidth_m:
        bandwidth_m = fit.bandwidth_m
        map_std_m = _MAP_STD_PER_BIAS_WITH_PRIOR * median_bias_m
        variances_m2 = estimates.variance_m2 + bandwidth_m**2 + map_std_m**2
        # The posterior variance of kernel regression hardly grows when anchors are lost, but its excess cost does.
        if not is_radio_map and median_nats > 0:
            median_variance_m2 = float(np.median(variances_m2))
            excess_cost_std_m = float(np.sqrt(median_variance_m2 / 2 / median_nats))
            variances_m2 = variances_m2 + excess_cost_std_m**2 * excess_nats.clip(min=0)
    else:
        bandwidth_m = _compute_axis_std(errors_m, _OUTLIER_FACTOR * mean_error_m)
        map_std_m = _MAP_STD_PER_BIAS_WITHOUT_PRIOR * median_bias_m
        variances_m2 = np.full(len(errors_m), bandwidth_m**2 + map_std_m**2)
    radius_scale = _compute_radius_scale(errors_m, variances_m2, len(biases_m))

    return Calibration(
        error_m=float(np.hypot(mean_error_m, _INTERPOLATION_ERROR_PER_BANDWIDTH * fit.bandwidth_m)),
        bandwidth_m=bandwidth_m,
        radius_scale=radius_scale,
        map_std_m=map_std_m,
        stationary_std_m=float(np.quantile(biases_m, RADIUS_COVERAGE)) / radius_scale,
        strongest_rssi_range_dbm=_compute_strongest_rssi_range_dbm(training_dbm, is_radio_map),
        detection_cost_nats=fit.mean_reading_nats,
        typical_excess_nats=high_nats + _TYPICAL_MARGIN_NATS,
        doubtful_excess_nats=extreme_nats + _DOUBTFUL_MARGIN_NATS + tail_margin_nats,
        excess_cost_std_m=excess_cost_std_m,
        uncertainty_std_m=_UNSURVEYED_STD_PER_ERROR * mean_error_m if is_radio_map else 0.0,
    )


def estimate_motion(survey: Scans) -> tuple[float, float]:
    """Return the filter's speed per axis in m/s, and the correlation time of the errors in seconds."""
    speed_m_s = _estimate_speed_m_s(survey)
    if not speed_m_s:
        return WALKING_SPEED_M_S, _DEFAULT_CORRELATION_TIME_S
    # Walking speed is the minimum, because a person may pick up even a slow robot's tag.
    return max(_SPEED_MARGIN * speed_m_s, WALKING_SPEED_M_S), _SHADOWING_CORRELATION_M / speed_m_s


def _estimate_speed_m_s(survey: Scans) -> float:
    """Return the standard deviation per axis of the velocity, or zero if the survey was stationary or has no times."""
    if survey.time_s is None:
        return 0.0
    frame = pd.DataFrame(np.c_[survey.positions_m[:, :2], survey.time_s], columns=["x", "y", "t"])
    steps = frame.groupby(survey.compute_track_ids()).diff()
    steps = steps[steps.t.between(*_STEP_INTERVAL_RANGE_S)]
    speeds_m_s: Array = (np.hypot(steps.x, steps.y) / steps.t).to_numpy()
    moving_m_s = speeds_m_s[speeds_m_s > _MIN_MOVING_SPEED_M_S]
    if len(moving_m_s) < max(_MIN_MOVING_FRACTION * len(speeds_m_s), _MIN_MOVING_STEP_COUNT):
        return 0.0
    speed_m_s = _compute_axis_std(moving_m_s, _OUTLIER_FACTOR * float(np.median(moving_m_s)))
    return float(np.clip(speed_m_s, *_SPEED_RANGE_M_S))
