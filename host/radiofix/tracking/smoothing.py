"""Fixed-interval smoothing: each fix also uses the later scans of its run. It runs only on the host."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from radiofix_codegen.model.model_types import Array, KernelRegression, Model, RadioMap, ReferencePoints
from radiofix_codegen.odometry import compute_scales
from radiofix_codegen.runners.batch import STATUS_COLUMN, USAGE_COLUMN, Batch
from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import COASTING, FLOOR, RADIUS_CM, UNKNOWN, X_CM, Y_CM, Z_CM

from . import float_estimators
from .forward_backward import FLOOR_SEPARATION_M, CostFunction, GridSmoother
from .odometry_consistency import find_contradicted_scans
from .odometry_smoothing import find_linked_scans, smooth_with_displacements

_MAX_UNREFINED_STEP_M = 1.3  # a coarser map gets midpoints, since it could not represent slow motion
_MAX_POINTS_TO_REFINE = 400  # refinement triples the points, and with them the time
_NEIGHBOUR_STEPS = 1.3  # includes the adjacent points of a square grid, but not the diagonal ones
_REFINED_STEP_FRACTION = 0.6
_RADIUS_FACTOR = 0.85  # on the filter's radius, which includes the map's errors; smoothing reduces the error this much
_MIN_PROCESS_NOISE_M2_S = 1.0
_RADIUS_STDS = 1.8  # of a fix with odometry; they weight the fixes against the odometry


def refine_reference_points(points: ReferencePoints) -> tuple[ReferencePoints, Array, float]:
    """Add the midpoints between adjacent points of a coarse map.

    Return the points, the indices of the two original points that each lies between, (points, 2), and the spacing in m.
    """
    tree = KDTree(np.c_[points.xyz_m, points.floor * FLOOR_SEPARATION_M])
    distances_m, _ = tree.query(tree.data, 2)
    step_m = float(np.clip(np.median(distances_m[:, 1]), 0.05, 100))
    indices = np.arange(len(points.floor))
    pairs = np.c_[indices, indices]
    if step_m > _MAX_UNREFINED_STEP_M and len(indices) <= _MAX_POINTS_TO_REFINE:
        pairs = np.r_[pairs, tree.query_pairs(_NEIGHBOUR_STEPS * step_m, output_type="ndarray")]
        step_m *= _REFINED_STEP_FRACTION
    return ReferencePoints(points.xyz_m[pairs].mean(axis=1), points.floor[pairs[:, 0]]), pairs, step_m


def _interpolate_radio_map(radio_map: RadioMap, points: ReferencePoints, pairs: Array) -> RadioMap:
    """Return the radio map at the refined `points`, each the mean of its pair of original points."""
    prior_cost_nats, uncertainty = radio_map.prior_cost_nats, radio_map.uncertainty
    return replace(
        radio_map,
        reference_points=points,
        rssi_dbm=radio_map.rssi_dbm[pairs].mean(axis=1),
        base_cost_nats=radio_map.base_cost_nats[pairs].mean(axis=1),
        prior_cost_nats=None if prior_cost_nats is None else prior_cost_nats[pairs].mean(axis=1),
        uncertainty=None if uncertainty is None else uncertainty[pairs].mean(axis=1),
    )


def _create_cost_function(model: Model, batch: Batch, points: ReferencePoints, pairs: Array) -> CostFunction:
    """Return the function that computes costs at the refined `points`. A scan without detections costs nothing."""
    estimator = model.estimator
    assert isinstance(estimator, RadioMap | KernelRegression)
    refined_map = None
    if isinstance(estimator, RadioMap):
        refined_map = _interpolate_radio_map(estimator, points, pairs)
        prior_weights = model.compute_tracked_prior_weights()[pairs].mean(axis=1)
    has_readings = np.asarray((batch.rssi_codes >= 0).any(axis=1))

    def compute_costs(rows: Array) -> Array:
        rssi_dbm = batch.select_rows(rows).rssi_dbm
        if refined_map:
            costs = float_estimators.compute_radio_map_costs(refined_map, rssi_dbm, prior_weights)
        else:
            costs = float_estimators.compute_costs(estimator, rssi_dbm, model.bounds_m)[:, pairs].mean(axis=2)
        return np.asarray(costs * has_readings[rows, None])

    return compute_costs


def _smooth_on_grid(model: Model, batch: Batch, results: Array) -> None:
    """Replace each position and floor in `results` by its posterior mean from the forward-backward algorithm."""
    assert isinstance(model.estimator, RadioMap | KernelRegression)
    points, pairs, step_m = refine_reference_points(model.estimator.reference_points)
    compute_costs = _create_cost_function(model, batch, points, pairs)
    smoother = GridSmoother(points.xyz_m[:, :2], points.floor, step_m)
    for posteriors in smoother.compute_posteriors(compute_costs, batch.elapsed_ms / 1000):
        estimates = float_estimators.estimate_from_weights(posteriors.probabilities, points)
        results[posteriors.rows, X_CM : Z_CM + 1] = np.rint(100 * estimates.xyz_m)
        results[posteriors.rows, FLOOR] = np.array(model.floors)[estimates.floor]


def _smooth_rauch_tung_striebel(model: Model, batch: Batch, results: Array) -> None:
    """Smooth the positions in `results` backwards as a random walk: x[k] += P / (P + Q dt) * (x[k + 1] - x[k]).

    The filter's variance P is recovered from the radius. Nothing passes across a reset, a change of floor, or back
    from a doubtful or unknown fix.
    """
    calibration = model.calibration
    stds_m: Array = results[:-1, RADIUS_CM] / 100 / calibration.radius_scale
    variances_m2: Array = np.maximum(stds_m**2 - calibration.map_std_m**2, 0)
    process_noise_m2_s = max(_MIN_PROCESS_NOISE_M2_S, 2 * model.filter.speed_m_s**2)
    step_variances_m2: Array = process_noise_m2_s * np.abs(batch.elapsed_ms[1:]) / 1000
    is_linked: Array = (batch.elapsed_ms[1:] >= 0) & (results[1:, STATUS_COLUMN] <= COASTING)
    is_linked &= np.diff(results[:, FLOOR]) == 0
    gains = (variances_m2 / (variances_m2 + step_variances_m2 + 1e-9) * is_linked).tolist()
    positions_cm = (results[:, X_CM] + 1j * results[:, Y_CM]).tolist()
    for row in reversed(range(len(gains))):
        positions_cm[row] += gains[row] * (positions_cm[row + 1] - positions_cm[row])
    results[:, X_CM] = np.rint(np.real(positions_cm))
    results[:, Y_CM] = np.rint(np.imag(positions_cm))


def _smooth_with_odometry(model: Model, batch: Batch, filtered_results: Array, results: Array) -> None:
    """Fit the odometry's path to the mean of the smoothed `results` and of the filter's, which used the odometry.

    Displacements that the filter ignored are left out, as are those of a run whose smoothed fixes contradict them.
    """
    assert batch.odometry_inputs is not None
    kinds, displacements_mm = batch.odometry_inputs[:, :1], batch.odometry_inputs[:, 1:]
    displacements_m: Array = np.where(kinds == odometry.DISPLACEMENT, displacements_mm / 1000, np.nan)
    has_readings = (batch.rssi_codes >= 0).any(axis=1) & (results[:, STATUS_COLUMN] != UNKNOWN)
    variances_m2: Array = np.where(has_readings, (results[:, RADIUS_CM] / 100 / _RADIUS_STDS) ** 2, np.inf)
    columns = slice(X_CM, Y_CM + 1)
    elapsed_s: Array = batch.elapsed_ms / 1000
    displacements_m[filtered_results[:, USAGE_COLUMN] == odometry.IGNORED] = np.nan
    is_contradicted = find_contradicted_scans(results[:, columns] / 100, variances_m2, displacements_m, elapsed_s)
    displacements_m[is_contradicted] = np.nan
    is_on_path = find_linked_scans(displacements_m, elapsed_s)
    estimates_m: Array = (results[:, columns] + filtered_results[:, columns]) / 200
    correlation_length_m = compute_scales(model).correlation_length_m
    path_m = smooth_with_displacements(estimates_m, variances_m2, displacements_m, elapsed_s, correlation_length_m)
    results[is_on_path, columns] = np.rint(100 * path_m[is_on_path].clip(*model.bounds_m[:, :2]))


def _smooth_rooms(batch: Batch, results: Array) -> None:
    """Apply a majority filter over three scans of a run to the room indices in `results`."""
    rooms = results[:, FLOOR]
    continues_run = batch.elapsed_ms >= 0
    rows = np.flatnonzero((rooms[:-2] == rooms[2:]) & continues_run[1:-1] & continues_run[2:]) + 1
    rooms[rows] = rooms[rows - 1]


def smooth_results(model: Model, batch: Batch, filtered_results: Array) -> Array:
    """Return a smoothed copy of the kernel's results, a row for each scan. The statuses are unchanged."""
    results = filtered_results.astype(np.int64)
    if model.is_room_classifier:
        _smooth_rooms(batch, results)
        return results
    with threadpool_limits(1):  # the matrices are too small to gain from threads
        if model.uses_motion_prior:
            _smooth_on_grid(model, batch, results)
        else:
            _smooth_rauch_tung_striebel(model, batch, results)
        if batch.odometry_inputs is not None:
            _smooth_with_odometry(model, batch, filtered_results, results)
    results[:, RADIUS_CM] = np.rint(_RADIUS_FACTOR * results[:, RADIUS_CM])
    return results
