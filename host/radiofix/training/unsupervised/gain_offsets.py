"""Estimates each tag's gain offset against a radio map, so that it is not mistaken for a fault of the anchors."""

import numpy as np
from scipy.special import logsumexp

from radiofix_codegen.model.model_types import Array

from .state_grid import PositionPosterior, StateGrid, compute_effective_weights
from .trajectories import Trajectories

_CANDIDATE_OFFSETS_DB = np.arange(-40.0, 41.0, 4.0)  # a step is about the deviation of one reading
# This many scans and cells are enough to choose among the candidates.
_SEARCH_SCAN_COUNT = 40
_SEARCH_CELL_COUNT = 200
_REFINEMENT_COUNT = 3


def _search_offset_db(grid: StateGrid, trajectories: Trajectories, expected_dbm: Array, noise_scale_db: float) -> float:
    """Return the candidate offset with the highest marginal likelihood, taking the scans to be independent."""
    rssi_dbm = trajectories.rssi_dbm[:: len(trajectories) // _SEARCH_SCAN_COUNT + 1]
    cells_dbm = expected_dbm[:: len(expected_dbm) // _SEARCH_CELL_COUNT + 1]
    shifted_dbm = np.concatenate([cells_dbm + offset_db for offset_db in _CANDIDATE_OFFSETS_DB])
    sensitivity_dbm = np.full(len(rssi_dbm), trajectories.sensitivity_dbm)
    costs = grid.compute_scan_costs(rssi_dbm, shifted_dbm, noise_scale_db, sensitivity_dbm)
    log_likelihoods = logsumexp(-costs.reshape(len(rssi_dbm), len(_CANDIDATE_OFFSETS_DB), -1), axis=2).sum(axis=0)
    return float(_CANDIDATE_OFFSETS_DB[log_likelihoods.argmax()])


def _compute_median_residual_db(residuals_db: Array, scan_counts: Array) -> float:
    """Return the weighted median of the anchors' mean residuals, which a minority of faulty anchors cannot shift."""
    weights = compute_effective_weights(scan_counts) + 1e-12
    anchor_residuals_db = np.average(residuals_db, axis=0, weights=weights)
    return float(np.quantile(anchor_residuals_db, 0.5, weights=weights.sum(axis=0), method="inverted_cdf"))


def estimate_gain_offsets_db(
    grid: StateGrid, trajectories: Trajectories, expected_dbm: Array, noise_scale_db: float
) -> Array:
    """Return for each scan how much stronger its tag is than the map `expected_dbm` (cells x anchors), in dB.

    `trajectories` has no offsets removed yet. A grid search comes first, because expectation-maximisation from zero
    would explain a weak tag by positions far from every anchor.
    """
    offsets_db = np.zeros(len(trajectories))
    groups = [np.flatnonzero(trajectories.gain_group == group) for group in np.unique(trajectories.gain_group)]
    for rows in groups:
        offsets_db[rows] = _search_offset_db(grid, trajectories.select_rows(rows), expected_dbm, noise_scale_db)
    for _ in range(_REFINEMENT_COUNT):
        corrected = trajectories.remove_gain_offsets(offsets_db)
        posterior = grid.compute_posterior(corrected, expected_dbm, noise_scale_db)
        for rows in groups:
            group_posterior = PositionPosterior(posterior.probabilities[rows], posterior.log_likelihoods[rows])
            residuals_db, scan_counts = grid.pool_residuals(
                corrected.select_rows(rows), group_posterior, expected_dbm, noise_scale_db
            )
            offsets_db[rows] += _compute_median_residual_db(residuals_db, scan_counts)
        offsets_db = np.round(2 * offsets_db) / 2  # the resolution of a reading
    return offsets_db
