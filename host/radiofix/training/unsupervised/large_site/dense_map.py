"""Fits the expected RSSI of every anchor in every cell of a large site, by expectation-maximisation."""

from dataclasses import dataclass, replace

import numpy as np

from radiofix_codegen.model.model_types import Array

from ...propagation import AnchorLayout, PathLossModel
from ..censoring import compute_truncation
from ..expectation_maximization import MapEstimate, RadioMapLearner, Shadowing
from ..local_site import LocalSite
from ..state_grid import T_SCALE_PER_DEVIATION, PositionPosterior, compute_effective_weights
from ..trajectories import Trajectories
from .tiled_grid import TiledGrid, remove_gain_offsets

SCANS_PER_ANCHOR = 150  # six for each cell; more are not used, so that the time is linear in the area
_LOCAL_ANCHOR_COUNT = 24  # the strongest at a position; a full scan may have had no room for the others
_PATH_LOSS_ITERATION_COUNT = 3
_SHADOWING_ITERATION_COUNT = 3
_MIN_NOISE_DB = 3.0


@dataclass(frozen=True)
class DenseMap:
    """The mean RSSI (cells x anchors) on `grid` before censoring, and the standard deviation of a reading around it."""

    site: LocalSite
    grid: TiledGrid
    expected_dbm: Array
    noise_db: float
    sensitivity_dbm: float

    def locate_scans(self, trajectories: Trajectories, is_excluded: Array | None = None) -> PositionPosterior:
        """Return the posterior of each scan's cell, without the anchors that the mask `is_excluded` marks."""
        columns = slice(None) if is_excluded is None else ~is_excluded
        used = replace(trajectories, rssi_dbm=trajectories.rssi_dbm[:, columns])
        return self.grid.compute_posterior(used, self.expected_dbm[:, columns], T_SCALE_PER_DEVIATION * self.noise_db)


def mark_local_anchors(expected_dbm: Array, sensitivity_dbm: float) -> Array:
    """Return a mask (positions x anchors) of each position's strongest anchors, of those that it mostly detects."""
    rank = min(_LOCAL_ANCHOR_COUNT, expected_dbm.shape[1])
    threshold_dbm: Array = np.partition(expected_dbm, -rank, axis=1)[:, [-rank]]
    return np.asarray(expected_dbm >= threshold_dbm.clip(min=sensitivity_dbm))


def estimate_noise_db(dense_map: DenseMap, trajectories: Trajectories, posterior: PositionPosterior) -> float:
    """Return the root mean square residual under `posterior` of the readings of each scan's local anchors."""
    cells_dbm = dense_map.expected_dbm.astype(np.float32)
    means_dbm: Array = posterior.probabilities @ cells_dbm
    variances_db2: Array = posterior.probabilities @ cells_dbm**2 - means_dbm**2
    squares_db2: Array = (trajectories.rssi_dbm - means_dbm) ** 2 + variances_db2
    is_used = mark_local_anchors(means_dbm, dense_map.sensitivity_dbm) & np.isfinite(squares_db2)
    return max(float(np.sqrt(squares_db2[is_used].sum() / max(is_used.sum(), 1))), _MIN_NOISE_DB)


def refit_map(
    dense_map: DenseMap,
    path_loss: PathLossModel,
    trajectories: Trajectories,
    posterior: PositionPosterior,
    fit_shadowing: bool,
) -> tuple[DenseMap, PathLossModel]:
    """Return the map and the path loss that best explain the scans at the positions of `posterior`: the M-step.

    Most anchors are near the sensitivity or below it, so the mean readings are corrected for censoring, by one Newton
    step from `path_loss`.
    """
    grid = dense_map.grid
    previous = MapEstimate(path_loss, dense_map.expected_dbm, T_SCALE_PER_DEVIATION * dense_map.noise_db)
    observed = RadioMapLearner(grid, trajectories, dense_map.site.measurements).pool_observations(previous, posterior)
    predicted_dbm = path_loss.predict_rssi_dbm(observed.loss_terms)
    is_local = mark_local_anchors(predicted_dbm, dense_map.sensitivity_dbm)
    bias_db, slope = compute_truncation(predicted_dbm, dense_map.noise_db, dense_map.sensitivity_dbm)
    means_dbm = predicted_dbm + np.nan_to_num(observed.means_dbm - predicted_dbm - bias_db) * is_local / slope
    scan_counts: Array = observed.scan_counts * is_local * slope
    path_loss = PathLossModel.fit(observed.loss_terms, means_dbm, compute_effective_weights(scan_counts))
    expected_dbm = path_loss.predict_rssi_dbm(grid.loss_terms)
    if fit_shadowing:
        residuals_db = means_dbm - path_loss.predict_rssi_dbm(observed.loss_terms)
        # The kernel does not use the walls, and counting their crossings again would take most of the time.
        open_layout = AnchorLayout(grid.layout.anchors_m, grid.layout.anchor_floor)
        expected_dbm += Shadowing.fit(open_layout, observed.positions, residuals_db, scan_counts).predict_db(grid.cells)
    refitted = replace(dense_map, expected_dbm=expected_dbm)
    return replace(refitted, noise_db=estimate_noise_db(refitted, trajectories, posterior)), path_loss


def fit_dense_map(site: LocalSite, grid: TiledGrid, trajectories: Trajectories) -> tuple[DenseMap, PositionPosterior]:
    """Return the map of `trajectories`, whose waypoints are in local coordinates, and the last posterior."""
    initial = RadioMapLearner(grid, trajectories).build_initial_estimate()
    path_loss = initial.path_loss
    noise_db = initial.noise_scale_db / T_SCALE_PER_DEVIATION
    dense_map = DenseMap(site, grid, initial.expected_dbm, noise_db, trajectories.sensitivity_dbm)
    for iteration in range(_PATH_LOSS_ITERATION_COUNT + _SHADOWING_ITERATION_COUNT):
        posterior = dense_map.locate_scans(trajectories)
        if iteration == _PATH_LOSS_ITERATION_COUNT - 1:
            trajectories = remove_gain_offsets(trajectories, posterior, dense_map.expected_dbm)
        fit_shadowing = iteration >= _PATH_LOSS_ITERATION_COUNT
        dense_map, path_loss = refit_map(dense_map, path_loss, trajectories, posterior, fit_shadowing)
    return dense_map, posterior
