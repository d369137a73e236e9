"""Locates each scan in one tile of a large site, so that the work for a scan does not grow with the site's area."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import logsumexp

from radiofix_codegen.model.model_types import Array

from ... import reference_points as geometry
from ..state_grid import PositionPosterior, StateGrid
from ..trajectories import Trajectories
from ..waypoints import compute_waypoint_costs

CELLS_PER_ANCHOR = 25  # a fifth of the anchors' spacing is below the error of one scan
_TILE_CELL_COUNT = 16 * CELLS_PER_ANCHOR  # a radius of over twice the anchors' spacing
_TILE_ANCHOR_COUNT = 32  # weaker anchors add little information about a position
_VOTING_ANCHOR_COUNT = 5  # the strongest of a scan choose its tile; two of them may be faulty
_FLOOR_HEIGHT_M = 4.0  # a tile includes the adjacent floors
_MIN_PROBABILITY = 1e-3  # smaller ones are dropped, which keeps the posterior sparse


def _choose_central_anchors(rssi_dbm: Array, anchors_m: Array) -> Array:
    """Return for each scan the index of the medoid of its strongest anchors. `anchors_m` is anchors x 3."""
    strongest = np.argsort(-rssi_dbm, axis=1)[:, :_VOTING_ANCHOR_COUNT]  # NaN sorts last
    is_detected = np.isfinite(np.take_along_axis(rssi_dbm, strongest, axis=1))
    positions_m: Array = anchors_m[strongest]
    distances_m: Array = np.linalg.norm(positions_m[:, :, None] - positions_m[:, None], axis=3)
    totals_m = np.where(is_detected, (distances_m * is_detected[:, None]).sum(axis=2), np.inf)
    return np.asarray(strongest[np.arange(len(strongest)), totals_m.argmin(axis=1)])


class TiledGrid(StateGrid):
    """A grid with a tile around each anchor. Scans are independent, since each has many readings."""

    def compute_posterior(
        self,
        trajectories: Trajectories,
        expected_dbm: Array,
        noise_scale_db: float,
        previous: PositionPosterior | None = None,
    ) -> PositionPosterior:
        """Return the probability of each cell for each scan, as a sparse matrix. Waypoints constrain the cells."""
        cells_m = np.c_[self.cells.xyz_m[:, :2], _FLOOR_HEIGHT_M * self.cells.floor]
        peaks_m = cells_m[expected_dbm.argmax(axis=0)]  # unlike the layout's positions, these follow a moved anchor
        _, cells_by_tile = KDTree(cells_m).query(peaks_m, min(_TILE_CELL_COUNT, self.cell_count))
        tile_index = _choose_central_anchors(trajectories.rssi_dbm, peaks_m)
        has_waypoint = trajectories.has_waypoint
        sensitivity_dbm = trajectories.sensitivity_dbm - np.median(trajectories.gain_offset_db)
        log_likelihoods = np.empty(len(trajectories))
        entries = []
        for tile in np.unique(tile_index).tolist():
            rows = np.flatnonzero(tile_index == tile)
            cells = cells_by_tile[tile]
            columns = np.argsort(-expected_dbm[cells].mean(axis=0))[:_TILE_ANCHOR_COUNT]
            costs = self.compute_scan_costs(
                trajectories.rssi_dbm[np.ix_(rows, columns)],
                expected_dbm[np.ix_(cells, columns)],
                noise_scale_db,
                np.full(len(rows), sensitivity_dbm),
            )
            positions = geometry.select_rows(self.cells, cells)
            is_labelled = has_waypoint[rows]
            costs[is_labelled] += compute_waypoint_costs(trajectories, rows[is_labelled], positions, self.step_m)
            log_likelihoods[rows] = logsumexp(-costs, axis=1)
            probabilities: Array = np.exp(-costs - log_likelihoods[rows, None])
            probabilities[probabilities < _MIN_PROBABILITY] = 0
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            row_index, cell_index = np.nonzero(probabilities)
            entries.append((probabilities[row_index, cell_index], rows[row_index], cells[cell_index]))
        values, entry_rows, entry_cells = map(np.concatenate, zip(*entries, strict=True))
        shape = len(trajectories), self.cell_count
        matrix = sparse.csr_array((values.astype(np.float32), (entry_rows, entry_cells)), shape)
        return PositionPosterior(matrix, log_likelihoods)


def remove_gain_offsets(trajectories: Trajectories, posterior: PositionPosterior, expected_dbm: Array) -> Trajectories:
    """Return `trajectories` less each tag's median residual, in whole dB, under the map `expected_dbm`.

    Only the anchors that are expected to be strongest count, since the sensitivity censors the others.
    """
    means_dbm: Array = posterior.probabilities @ expected_dbm.astype(np.float32)
    strongest = np.argpartition(-means_dbm, _VOTING_ANCHOR_COUNT, axis=1)[:, :_VOTING_ANCHOR_COUNT]
    residuals_db = pd.DataFrame(np.take_along_axis(trajectories.rssi_dbm - means_dbm, strongest, axis=1))
    offsets_db = residuals_db.median(axis=1).groupby(trajectories.gain_group).transform("median")
    return trajectories.remove_gain_offsets(offsets_db.fillna(0).round().to_numpy(float))
