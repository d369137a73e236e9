"""An unscented Kalman filter whose measurement is the RSSI vector, as the papers propose. It runs only on the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.interpolate import RBFInterpolator
lazy from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

from radiofix_codegen.filters.kalman import compute_motion_model
from radiofix_codegen.model.model_types import Array, Model, RadioMap, ReferencePoints
from radiofix_codegen.runners.batch import STATUS_COLUMN
from radiofix_node.positioning.kernel_runner import FLOOR, RADIUS_CM, UNKNOWN

from ..errors import RadiofixError, require_extra
from . import float_tracker

_STATE_SIZE = 4  # x, y, vx and vy
_MIN_STEP_S = 0.001
_MAX_INTERPOLATION_POINTS = 600  # fitting the interpolator takes cubic time
_DEFAULT_NOISE_DB = 6.0  # for a model that has no estimate of the RSSI noise

RssiPredictor = Callable[[Array], Array]  # from a position, (2,), to the expected RSSI, (anchors,)


def filter_run(
    predict_rssi_dbm: RssiPredictor,
    noise_db: float,
    rssi_dbm: Array,
    elapsed_s: Array,
    initial_xy_m: Array,
    initial_std_m: float,
    speed_m_s: float,
) -> Array:
    """Filter one run of scans, (scans, anchors). Return (scans, 3): x and y in m, and their variance in m^2.

    Raises RadiofixError if filterpy is not installed.
    """
    require_extra("bench", "filterpy")
    sigma_points = MerweScaledSigmaPoints(_STATE_SIZE, alpha=1.0, beta=2.0, kappa=0.0)
    ukf = UnscentedKalmanFilter(_STATE_SIZE, rssi_dbm.shape[1], dt=1.0, hx=None, fx=None, points=sigma_points)
    ukf.x = np.r_[initial_xy_m, 0, 0]
    ukf.P = np.diag([initial_std_m, initial_std_m, speed_m_s, speed_m_s]) ** 2.0
    estimates = []
    for scan_dbm, dt_s in zip(rssi_dbm, np.maximum(elapsed_s, _MIN_STEP_S), strict=True):
        axis_transition, axis_process_noise = compute_motion_model(dt_s, speed_m_s)
        transition = np.kron(axis_transition, np.eye(2))
        ukf.Q = np.kron(axis_process_noise, np.eye(2))
        ukf.predict(fx=lambda state, _, matrix=transition: matrix @ state)
        is_detected = np.isfinite(scan_dbm)
        if is_detected.any():
            noise = noise_db**2 * np.eye(is_detected.sum())
            ukf.update(
                scan_dbm[is_detected], noise, hx=lambda state, mask=is_detected: predict_rssi_dbm(state[:2])[mask]
            )
        estimates.append((*ukf.x[:2], ukf.P[:2, :2].trace() / 2))
    return np.array(estimates)


def _get_fingerprints(model: Model) -> tuple[ReferencePoints, Array, float]:
    """Return reference points, their RSSI, (points, anchors), and the noise in dB, from the radio map or the survey."""
    if isinstance(model.estimator, RadioMap):
        return model.estimator.reference_points, model.estimator.rssi_dbm, model.estimator.noise_db
    if not model.survey:
        raise RadiofixError("the filter ukf needs a map, which this model lacks")
    columns = [model.survey.anchors.index(name) for name in model.anchors]
    rssi_dbm = model.survey.rssi_dbm[:, columns].astype(float)
    return model.survey.reference_points, np.nan_to_num(rssi_dbm, nan=np.nanmin(rssi_dbm)), _DEFAULT_NOISE_DB


def track_batch(model: Model, rssi_dbm: Array, elapsed_ms: Array) -> Array:
    """Return the results, (scans, RESULT_WORDS), in the kernel's units but not rounded.

    The floors, the statuses and each run's initial position come from the model's estimator with the Kalman filter.
    Raises RadiofixError if the model has neither a radio map nor a survey.
    """
    calibration = model.calibration
    points, fingerprints_dbm, noise_db = _get_fingerprints(model)

    @cache
    def fit_predictor(floor: int) -> RssiPredictor:
        indices = np.flatnonzero(points.floor == model.floors.index(floor))
        indices = indices[:: len(indices) // _MAX_INTERPOLATION_POINTS + 1]
        interpolator = RBFInterpolator(
            points.xyz_m[indices, :2], fingerprints_dbm[indices], kernel="linear", smoothing=calibration.error_m
        )
        return lambda xy_m: interpolator(xy_m[None])[0]

    kalman_model = replace(model, filter=replace(model.filter, kind="kalman"))
    results = float_tracker.track_batch(kalman_model, rssi_dbm, elapsed_ms)
    floors = results[:, FLOOR]
    is_known = results[:, STATUS_COLUMN] != UNKNOWN
    # The filter restarts at a reset, on another floor, and after an unknown fix.
    starts = np.flatnonzero((elapsed_ms < 0) | (np.diff(floors, prepend=0) != 0) | ~np.roll(is_known, 1))
    for rows in np.split(np.arange(len(results)), starts[starts > 0]):
        if not is_known[rows[0]]:
            continue
        estimates = filter_run(
            fit_predictor(int(floors[rows[0]])),
            noise_db,
            rssi_dbm[rows],
            elapsed_ms[rows] / 1000,
            initial_xy_m=results[rows[0], :2] / 100,
            initial_std_m=calibration.error_m,
            speed_m_s=model.filter.speed_m_s,
        )
        variances_m2 = estimates[:, 2] + calibration.map_std_m**2 + calibration.bandwidth_m**2
        results[rows, :2] = 100 * np.clip(estimates[:, :2], *model.bounds_m[:, :2])
        results[rows, RADIUS_CM] = 100 * calibration.radius_scale * np.sqrt(variances_m2)
    return results
