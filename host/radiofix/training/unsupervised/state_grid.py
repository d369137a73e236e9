"""A hidden Markov model whose states are the cells of a site: the E-step of learning, and its sufficient statistics."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from scipy import sparse
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array, ReferencePoints

from ...site import floor_plan
from ...site.obstacles import find_enclosure_indices
from ...tracking.forward_backward import GridSmoother, compute_scan_weights
from .. import reference_points as geometry
from .. import site_area
from ..noise_model import MIN_MISSING_PROBABILITY
from ..propagation import AnchorLayout
from .censoring import compute_missing_probability, compute_truncation
from .trajectories import Trajectories
from .waypoints import compute_waypoint_costs

# A reading has a Student t distribution. A `noise_scale_db` is its scale parameter.
_T_DEGREES_OF_FREEDOM = 5.0
T_SCALE_PER_DEVIATION = 0.85  # its scale over the standard deviation of the readings that it describes
_MIN_NOISE_SCALE_DB = 3.0
_MIN_STEP_M = 0.5
_CLUSTER_RADIUS_M = 1.5  # about the correlation distance of shadowing
_CLUSTER_RADIUS_RANGE_STEPS = (1.2, 2)
_HALF_SATURATION_SCAN_COUNT = 4.0  # further scans in one cluster add little information about the map
_WRONG_ROOM_NATS = 12.0
_MIN_ROOM_PROBABILITY = 1e-4


@dataclass(frozen=True)
class PositionPosterior:
    """The result of the forward-backward algorithm."""

    probabilities: Array  # scans x cells
    log_likelihoods: Array  # of each scan, given the earlier scans of its run

    @property
    def occupancy(self) -> Array:
        """The expected number of scans in each cell."""
        return np.asarray(self.probabilities.sum(axis=0))

    @property
    def mean_log_likelihood(self) -> float:
        """The marginal log-likelihood for each scan, in nats."""
        return float(self.log_likelihoods.mean())


def compute_effective_weights(scan_counts: Array) -> Array:
    """Return the weight, from 0 to 1 independent position, of `scan_counts` scans in one cluster."""
    return np.asarray(scan_counts / (scan_counts + _HALF_SATURATION_SCAN_COUNT))


class StateGrid:
    """The `cells` in which a tag can be, about `step_m` apart, in local coordinates.

    Cells are pooled into `clusters` with one shadowing value each; `cluster_membership` is cells x clusters. Each
    `expected_dbm` is a radio map of cells x anchors.
    """

    def __init__(self, layout: AnchorLayout, cells: ReferencePoints, step_m: float) -> None:
        self.layout = layout
        self.cells = cells
        self.step_m = step_m
        self.cell_count = len(cells.floor)
        self.loss_terms = layout.compute_loss_terms(cells)
        self.coordinates = geometry.to_coordinates(cells)
        room_index = floor_plan.find_room_indices(layout.rooms, cells.xyz_m[:, :2], cells.floor)
        self.room_names: Array = np.array([*(room.name for room in layout.rooms), ""], object)[room_index]
        enclosure_index = find_enclosure_indices(layout.rooms, layout.structure, cells.xyz_m[:, :2], cells.floor)
        self._smoother = GridSmoother(cells.xyz_m[:, :2], cells.floor, step_m, enclosure_index)
        min_steps, max_steps = _CLUSTER_RADIUS_RANGE_STEPS
        radius_m = max(min_steps * step_m, min(_CLUSTER_RADIUS_M, max_steps * step_m))
        self.clusters, cluster_index = geometry.cluster_positions(cells, radius_m)
        ones = np.ones(self.cell_count, np.float32)
        self.cluster_membership = sparse.csr_array((ones, (np.arange(self.cell_count), cluster_index)))

    @staticmethod
    def from_areas(layout: AnchorLayout, areas: list[shapely.Geometry], max_cell_count: int) -> StateGrid:
        """Return a grid of up to about `max_cell_count` cells over the area of each floor."""
        step_m = max((sum(area.area for area in areas) / max_cell_count) ** 0.5, _MIN_STEP_M)
        return StateGrid(layout, site_area.build_lattice(areas, step_m), step_m)

    def find_nearest_cells(self, positions: ReferencePoints) -> Array:
        """Return the index of the cell that is nearest to each of `positions`."""
        _, cell_index = KDTree(self.coordinates).query(geometry.to_coordinates(positions))
        return np.asarray(cell_index)

    def compute_scan_costs(
        self, rssi_dbm: Array, expected_dbm: Array, noise_scale_db: float, sensitivity_dbm: Array
    ) -> Array:
        """Return the negative log-likelihood of each scan in each cell (scans x cells), by a censored (Tobit) model.

        `sensitivity_dbm` has the weakest detectable reading of each scan.
        """
        expected_dbm = expected_dbm.astype(np.float32)
        is_detected = np.isfinite(rssi_dbm)
        costs: Array = np.empty((len(rssi_dbm), len(expected_dbm)), np.float32)
        for limit_dbm in np.unique(sensitivity_dbm).tolist():
            rows = sensitivity_dbm == limit_dbm
            probabilities = compute_missing_probability(expected_dbm, noise_scale_db / T_SCALE_PER_DEVIATION, limit_dbm)
            costs[rows] = ~is_detected[rows] @ -np.log(probabilities).T
        normalisation_nats = np.float32(np.log(noise_scale_db / (1 - MIN_MISSING_PROBABILITY)))
        costs += is_detected.sum(axis=1, keepdims=True) * normalisation_nats
        for readings_dbm, column_dbm in zip(rssi_dbm.T, expected_dbm.T, strict=True):
            # An anchor has few distinct readings at a resolution of 0.5 dB, so the cost of each is computed once.
            distinct_dbm, reading_index = np.unique(np.rint(2 * readings_dbm) / 2, return_inverse=True)
            squares_db2 = np.nan_to_num((distinct_dbm[:, None] - column_dbm) ** 2)
            log_terms = np.log1p(squares_db2 / (_T_DEGREES_OF_FREEDOM * noise_scale_db**2))
            costs += ((_T_DEGREES_OF_FREEDOM + 1) / 2 * log_terms).astype(np.float32)[reading_index]
        return costs

    def compute_posterior(
        self,
        trajectories: Trajectories,
        expected_dbm: Array,
        noise_scale_db: float,
        previous: PositionPosterior | None = None,
    ) -> PositionPosterior:
        """Return the smoothed probability of each cell for each scan, by the forward-backward algorithm.

        Waypoints, in local coordinates, and room labels constrain the cells. For a room without an outline, that needs
        the `previous` posterior.
        """
        sensitivity_dbm = trajectories.sensitivity_dbm - trajectories.gain_offset_db
        room_costs = self._compute_room_costs(trajectories, previous)
        has_waypoint = np.isfinite(trajectories.waypoints).any(axis=1)

        def compute_costs(rows: Array) -> Array:
            rssi_dbm = trajectories.rssi_dbm[rows]
            costs = self.compute_scan_costs(rssi_dbm, expected_dbm, noise_scale_db, sensitivity_dbm[rows])
            for name, cell_nats in room_costs.items():
                costs[trajectories.room[rows] == name] += cell_nats
            waypoint_rows = rows[has_waypoint[rows]]
            waypoint_costs = compute_waypoint_costs(trajectories, waypoint_rows, self.cells, self.step_m)
            # The smoother discounts a scan for its correlation with its neighbours, which a waypoint does not have.
            scan_weights = compute_scan_weights(trajectories.elapsed_s[waypoint_rows])
            costs[has_waypoint[rows]] += waypoint_costs / scan_weights[:, None]
            return costs

        probabilities = np.empty((len(trajectories), self.cell_count), np.float32)
        log_likelihoods = np.empty(len(trajectories))
        segments = self._smoother.compute_posteriors(compute_costs, trajectories.elapsed_s)
        for rows, segment_probabilities, segment_log_likelihoods in segments:
            probabilities[rows] = segment_probabilities
            log_likelihoods[rows] = segment_log_likelihoods
        return PositionPosterior(probabilities, log_likelihoods)

    def compute_mean_positions(self, posterior: PositionPosterior) -> tuple[ReferencePoints, Array]:
        """Return each scan's posterior mean on its most probable floor, and its mean squared distance from that."""
        floor = self.cells.floor[posterior.probabilities.argmax(axis=1)]
        weights: Array = posterior.probabilities * (floor[:, None] == self.cells.floor)
        weights /= weights.sum(axis=1, keepdims=True)
        means_m: Array = weights @ self.cells.xyz_m
        mean_squares_m2: Array = weights @ (self.cells.xyz_m**2).sum(axis=1)
        return ReferencePoints(means_m, floor), (mean_squares_m2 - (means_m**2).sum(axis=1)).clip(min=0)

    def compute_room_distributions(self, trajectories: Trajectories, posterior: PositionPosterior) -> Array:
        """Return rooms x clusters: where the scans with each of `trajectories.room_names` probably were."""
        names = trajectories.room_names
        cell_probabilities = [posterior.probabilities[trajectories.room == name].mean(axis=0) for name in names]
        return np.asarray(np.array(cell_probabilities) @ self.cluster_membership)

    def _compute_room_costs(self, trajectories: Trajectories, previous: PositionPosterior | None) -> dict[str, Array]:
        """Return the cost of each cell for a scan with each room label.

        A room with an outline penalises the cells outside it. Any other has -log P(room | cluster) under `previous`.
        """
        names = trajectories.room_names
        cell_names = np.array([name.casefold() for name in self.room_names], object)
        costs = {
            name: np.float32(_WRONG_ROOM_NATS) * (cell_names != name.casefold())
            for name in names
            if name.casefold() in cell_names
        }
        if previous and len(costs) < len(names):
            weights = self.compute_room_distributions(trajectories, previous) @ self.cluster_membership.T
            weights += _MIN_ROOM_PROBABILITY
            for name, probabilities in zip(names, weights / weights.sum(axis=0), strict=True):
                costs.setdefault(name, -np.log(probabilities).astype(np.float32))
        return costs

    def pool_residuals(
        self, trajectories: Trajectories, posterior: PositionPosterior, expected_dbm: Array, noise_scale_db: float
    ) -> tuple[Array, Array]:
        """Return the mean residual in dB and the number of independent scans behind it, both clusters x anchors.

        A map holds the mean of the detected readings. A weaker tag loses more of them to the receiver's sensitivity,
        which raises the mean of the rest. That further bias is removed, and such readings get less weight.
        """
        scan_weights = (2 * compute_scan_weights(trajectories.elapsed_s)).clip(max=1).astype(np.float32)
        weights: Array = np.isfinite(trajectories.rssi_dbm) * scan_weights[:, None]
        sums_db: Array = posterior.probabilities.T @ (weights * np.nan_to_num(trajectories.rssi_dbm))
        scan_counts = np.zeros_like(sums_db)
        deviation_db = noise_scale_db / T_SCALE_PER_DEVIATION
        map_bias_db, map_slope = compute_truncation(expected_dbm, deviation_db, trajectories.sensitivity_dbm)
        for offset_db in np.unique(trajectories.gain_offset_db).tolist():
            rows = trajectories.gain_offset_db == offset_db
            # What the map lacks below its own sensitivity is unknown, so a stronger tag gets no correction.
            limit_dbm = trajectories.sensitivity_dbm - min(offset_db, 0)
            bias_db, slope = compute_truncation(expected_dbm, deviation_db, limit_dbm)
            detection_counts = posterior.probabilities[rows].T @ weights[rows]
            sums_db -= detection_counts * (expected_dbm + bias_db - map_bias_db)
            scan_counts += detection_counts * slope / map_slope
        cluster_counts: Array = self.cluster_membership.T @ scan_counts
        return self.cluster_membership.T @ sums_db / cluster_counts.clip(min=1e-6), cluster_counts


def estimate_noise_scale_db(trajectories: Trajectories, probabilities: Array, expected_dbm: Array) -> float:
    """Return the Student t scale for the expected squared residual under `probabilities` (scans x cells)."""
    means_dbm: Array = probabilities @ expected_dbm
    squares_db2: Array = (trajectories.rssi_dbm - means_dbm) ** 2 + probabilities @ expected_dbm**2 - means_dbm**2
    variance_db2 = squares_db2[np.isfinite(trajectories.rssi_dbm)].mean()
    squared_scale_db2 = float(variance_db2 * (_T_DEGREES_OF_FREEDOM - 1) / _T_DEGREES_OF_FREEDOM)
    return max(math.sqrt(squared_scale_db2), _MIN_NOISE_SCALE_DB)
