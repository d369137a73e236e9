"""Constrains the E-step of learning with odometry, which gives the shape of a trajectory."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from radiofix_codegen.model.model_types import Array

from ...tracking.odometry_consistency import find_contradicted_scans
from ...tracking.odometry_smoothing import find_linked_scans, smooth_with_displacements
from .state_grid import PositionPosterior, StateGrid
from .trajectories import Trajectories

_MAP_VARIANCE_M2 = 4.0  # per axis: the error of an unfinished map, which its posterior does not show
_CORRELATION_LENGTH_M = 1.0
_ROUTE_STD_STEPS = 0.5  # of the grid's; a narrower Gaussian would snap the route to the cells


def remove_contradicted_odometry(
    grid: StateGrid, trajectories: Trajectories, posterior: PositionPosterior
) -> Trajectories:
    """Return `trajectories` without the displacements of the runs whose means in `posterior` contradict them."""
    if np.isnan(trajectories.displacements_m).all():
        return trajectories
    means, squared_errors_m2 = grid.compute_mean_positions(posterior)
    variances_m2: Array = squared_errors_m2 / 2 + _MAP_VARIANCE_M2
    displacements_m = trajectories.displacements_m
    is_contradicted = find_contradicted_scans(means.xyz_m[:, :2], variances_m2, displacements_m, trajectories.elapsed_s)
    return replace(trajectories, displacements_m=np.where(is_contradicted[:, None], np.nan, displacements_m))


def follow_odometry(grid: StateGrid, trajectories: Trajectories, posterior: PositionPosterior) -> PositionPosterior:
    """Return `posterior` with the scans that odometry links moved to the path that fits it and their means best.

    A run whose means contradict its odometry is unchanged.
    """
    trajectories = remove_contradicted_odometry(grid, trajectories, posterior)
    is_linked = find_linked_scans(trajectories.displacements_m, trajectories.elapsed_s)
    if not is_linked.any():
        return posterior
    means, squared_errors_m2 = grid.compute_mean_positions(posterior)
    route_m = smooth_with_displacements(
        means.xyz_m[:, :2],
        squared_errors_m2 / 2 + _MAP_VARIANCE_M2,
        trajectories.displacements_m,
        trajectories.elapsed_s,
        _CORRELATION_LENGTH_M,
    )
    squared_distances_m2: Array = cdist(route_m[is_linked], grid.cells.xyz_m[:, :2], "sqeuclidean")
    squared_distances_m2[means.floor[is_linked, None] != grid.cells.floor] = np.inf
    probabilities = posterior.probabilities.copy()
    probabilities[is_linked] = softmax(-squared_distances_m2 / (2 * (_ROUTE_STD_STEPS * grid.step_m) ** 2), axis=1)
    return replace(posterior, probabilities=probabilities)
