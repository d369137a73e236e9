"""Smooths positions with odometry, by robust least squares over the positions and the rotations of whole runs.

Positions, displacements and rotations are complex numbers. The motion model is that of the odometry kernel.
"""

import numpy as np
from scipy import sparse
from scipy.ndimage import uniform_filter1d
from scipy.sparse.linalg import spsolve

from radiofix_codegen.model import odometry_constants as constants
from radiofix_codegen.model.model_types import Array

_ITERATION_COUNT = 6
_MIN_STEP_S = 0.02
_SCALE_WEIGHT = 4.0  # of the prior that the rotation has unit length, for each correlation length of travel
_MIN_SCALE_WEIGHT = 1e-3  # these two keep the equations regular where there is no travel, or no estimate
_MIN_ESTIMATE_WEIGHT_PER_M2 = 1e-9
_MAX_RESIDUAL_STDS = 1.5  # the odometry loses its weight where it holds the path further than this from the estimates
_RESIDUAL_WINDOW_SCANS = 5
_FAULT_NOISE_M2_S = 0.05  # is added in each iteration in which the squared residual is twice that limit


def _solve_least_squares(equations: list[tuple[sparse.sparray, Array, Array]]) -> Array:
    """Return the x that minimises the sum of weights * |matrix @ x - targets|^2 over (matrix, targets, weights)."""
    matrix = sparse.vstack([matrix for matrix, _, _ in equations], "csr")
    targets = np.concatenate([targets for _, targets, _ in equations])
    weighted = matrix.conj().T @ sparse.diags_array(np.concatenate([weights for _, _, weights in equations]))
    return np.asarray(spsolve((weighted @ matrix).tocsc(), weighted @ targets))


def find_linked_scans(displacements_m: Array, elapsed_s: Array) -> Array:
    """Return a mask of the scans that a displacement links to the previous or the next scan of their run."""
    has_link: Array = np.isfinite(displacements_m[:, 0]) & (elapsed_s >= 0)
    return np.asarray(has_link | np.roll(has_link, -1))


def smooth_with_displacements(
    xy_m: Array, variances_m2: Array, displacements_m: Array, elapsed_s: Array, correlation_length_m: float
) -> Array:
    """Return the path, (scans, 2), that has the shape of the odometry and lies nearest the estimates `xy_m`.

    The scans are in tracking order. `variances_m2` is per axis, and infinite for a scan without readings.
    `displacements_m`, (scans, 2), is NaN where unknown. `elapsed_s` is negative where a run starts. The estimates'
    errors are taken to be correlated over `correlation_length_m`.
    """
    scan_count = len(xy_m)
    estimates_m: Array = np.nan_to_num(xy_m) @ np.array([1, 1j])
    is_linked: Array = np.isfinite(displacements_m[:, 0]) & (elapsed_s >= 0)
    steps_m: Array = np.where(is_linked, np.nan_to_num(displacements_m) @ np.array([1, 1j]), 0)
    travel_m: Array = np.abs(steps_m)
    step_s: Array = np.clip(elapsed_s, _MIN_STEP_S, constants.MAX_STEP_S)
    independence: Array = np.minimum(travel_m / correlation_length_m + step_s / constants.CORRELATION_TIME_S, 1)
    estimate_weights: Array = np.maximum(
        np.where(is_linked, independence, 1) / variances_m2, _MIN_ESTIMATE_WEIGHT_PER_M2
    )
    position_noises_m2: Array = constants.POSITION_NOISE_M2_S * step_s + constants.POSITION_NOISE_M2_M * travel_m
    rotation_noises: Array = constants.ROTATION_NOISE_PER_S * step_s + constants.ROTATION_NOISE_PER_M * travel_m

    identity = sparse.eye_array(scan_count)
    difference = identity - sparse.eye_array(scan_count, k=-1)
    zero = sparse.csr_array((scan_count, scan_count))
    select_positions, select_rotations = sparse.hstack([identity, zero]), sparse.hstack([zero, identity])
    motion = sparse.hstack([difference, -sparse.diags_array(steps_m)])
    rotation_change = sparse.hstack([zero, difference])
    zeros = np.zeros(scan_count)
    expected_rotations = np.zeros(scan_count, complex)
    scale_weights = np.full(scan_count, _MIN_SCALE_WEIGHT)
    fault_levels = zeros
    positions_m = estimates_m
    for _ in range(_ITERATION_COUNT):
        fault_noises: Array = _FAULT_NOISE_M2_S * fault_levels * step_s
        solution = _solve_least_squares(
            [
                (select_positions, estimates_m, estimate_weights),
                (motion, zeros, is_linked / (position_noises_m2 + fault_noises)),
                (rotation_change, zeros, (elapsed_s >= 0) / (rotation_noises + fault_noises)),
                (select_rotations, expected_rotations, scale_weights),
            ]
        )
        positions_m, rotations = np.split(solution, 2)
        expected_rotations = np.exp(1j * np.angle(rotations))
        scale_weights = _MIN_SCALE_WEIGHT + _SCALE_WEIGHT * travel_m / correlation_length_m
        residuals_m: Array = np.where(np.isfinite(variances_m2), positions_m - estimates_m, 0)
        residuals_m = uniform_filter1d(residuals_m, _RESIDUAL_WINDOW_SCANS)
        squared_ratios: Array = np.abs(residuals_m) ** 2 / variances_m2 / _MAX_RESIDUAL_STDS**2
        fault_levels = fault_levels + np.maximum(squared_ratios - 1, 0)
    return np.asarray(np.c_[positions_m.real, positions_m.imag])
