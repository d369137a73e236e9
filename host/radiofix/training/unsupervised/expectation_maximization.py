"""Learns a radio map by expectation-maximisation: locate the trajectories on the map, refit the map, and repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from radiofix_codegen.model.model_types import Array, ReferencePoints

from .. import reference_points as geometry
from ..propagation import (
    LOSS_DEVIATIONS,
    TYPICAL_LOSSES,
    AnchorLayout,
    PathLossModel,
    ShadowingKernel,
    ShadowingProcess,
)
from .odometry_route import follow_odometry
from .state_grid import PositionPosterior, StateGrid, compute_effective_weights, estimate_noise_scale_db
from .trajectories import Trajectories

LinkRssi = dict[tuple[str, str], float]  # mean RSSI in dBm between anchors, by (listener, sender)

# The shadowing that scans without positions can reveal. A more flexible kernel would fit wrong positions as well.
SHADOWING_KERNEL = ShadowingKernel(
    wide_variance_db2=6.0,
    wide_length_scale_m=4.0,
    local_variance_db2=0.01,
    local_length_scale_m=1.0,
    nugget_variance_db2=6.0,
    reading_variance_db2=16.0,
)
# With the anchors' positions, half of it is modelled by bearing, which extrapolates from a route to the walls.
_BEARING_SHADOWING_KERNEL = replace(SHADOWING_KERNEL, wide_variance_db2=3.0, bearing_variance_db2=3.0)
_INITIAL_NOISE_SCALE_DB = 6.0
MIN_VISITED_SCAN_COUNT = 0.2  # expected scans in a cluster, for it to count as an observation
_RELIABLE_DETECTION_RATE = 0.5  # the residual of an anchor that is detected less often shrinks towards zero
_FIXED_EXPONENT_DEVIATIONS = np.r_[0.01, LOSS_DEVIATIONS[1:]]
_FREE_EXPONENT_ITERATION_COUNT = 5
_FIXED_EXPONENT_ITERATION_COUNT = 2
_EXPONENT_BIAS_FACTOR = 1.18  # without true positions, the exponent is overestimated by this, which distorts the map
INITIAL_LOSSES = TYPICAL_LOSSES * [1.1, 1, 1]  # the prior of a map that has no trajectories
_MEASUREMENT_WEIGHT = 0.5  # of a link or a surveyed point in such a map, in independent positions


@dataclass(frozen=True)
class Measurements:
    """Mean RSSI (positions x anchors) at known positions: from a survey, or from the links between anchors."""

    positions: ReferencePoints
    rssi_dbm: Array
    scan_counts: Array  # the weight of each position, in independent scans
    relative_heights_m: Array | float = 0.0  # how far the positions are above the tags

    def compute_loss_terms(self, layout: AnchorLayout) -> Array:
        """Return the loss terms (positions x anchors x 3) of the paths from the anchors of `layout`."""
        return layout.compute_loss_terms(self.positions, self.relative_heights_m)


@dataclass(frozen=True)
class Observations:
    """The data of one M-step. Every array has a row for each of `positions`, and a column for each anchor."""

    positions: ReferencePoints
    loss_terms: Array  # with a third axis, as from `AnchorLayout.compute_loss_terms`
    means_dbm: Array
    scan_counts: Array  # of independent scans; zero where there is no reading


@dataclass(frozen=True)
class Shadowing:
    """A Gaussian process with the weights that were fitted to residuals."""

    process: ShadowingProcess
    weights: Array

    @staticmethod
    def fit(
        layout: AnchorLayout,
        positions: ReferencePoints,
        residuals_db: Array,
        scan_counts: Array,
        kernel: ShadowingKernel = SHADOWING_KERNEL,
    ) -> Shadowing:
        """Fit to mean residuals and the number of scans behind each, both positions x anchors."""
        max_counts: Array = scan_counts.max(axis=1)
        is_visited = max_counts > MIN_VISITED_SCAN_COUNT
        visited_positions = geometry.select_rows(positions, is_visited)
        process = ShadowingProcess(layout, visited_positions, max_counts[is_visited], kernel)
        detection_rates = scan_counts[is_visited] / max_counts[is_visited, None]
        shrinkage = (detection_rates / _RELIABLE_DETECTION_RATE).clip(max=1)
        return Shadowing(process, process.solve_weights(residuals_db[is_visited] * shrinkage))

    def predict_db(self, positions: ReferencePoints, step_m: float = 0.0) -> Array:
        """Return the mean shadowing (positions x anchors) over cells of side `step_m`."""
        return self.process.build_query_cells(positions, step_m).predict_shadowing_db(self.weights)


@dataclass(frozen=True)
class MapEstimate:
    """The parameters of a radio map, and its values on a grid."""

    path_loss: PathLossModel
    expected_dbm: Array  # cells x anchors
    noise_scale_db: float = _INITIAL_NOISE_SCALE_DB
    shadowing: Shadowing | None = None

    def predict_rssi_dbm(self, layout: AnchorLayout, positions: ReferencePoints, step_m: float) -> Array:
        """Return the RSSI (positions x anchors) of cells of side `step_m`."""
        rssi_dbm = self.path_loss.predict_rssi_dbm(layout.compute_loss_terms(positions))
        return rssi_dbm + self.shadowing.predict_db(positions, step_m) if self.shadowing else rssi_dbm


def fit_measurements(layout: AnchorLayout, measurements: Sequence[Measurements]) -> tuple[Observations, PathLossModel]:
    """Return one or more `measurements` as observations, and the path loss that fits them without trajectories."""
    positions = geometry.concatenate_positions(*(known.positions for known in measurements))
    loss_terms = np.concatenate([known.compute_loss_terms(layout) for known in measurements])
    means_dbm = np.concatenate([known.rssi_dbm for known in measurements])
    scan_counts = np.concatenate([known.scan_counts for known in measurements])[:, None] * np.isfinite(means_dbm)
    path_loss = PathLossModel.fit(loss_terms, means_dbm, _MEASUREMENT_WEIGHT * np.isfinite(means_dbm), INITIAL_LOSSES)
    return Observations(positions, loss_terms, means_dbm, scan_counts), path_loss


class RadioMapLearner:
    """Fits a radio map on `grid` to `trajectories`, and to any `measurements` at known positions."""

    def __init__(self, grid: StateGrid, trajectories: Trajectories, measurements: Sequence[Measurements] = ()) -> None:
        self._grid = grid
        self._trajectories = trajectories
        self._measurements = [(known, known.compute_loss_terms(grid.layout)) for known in measurements]
        cluster_sizes = np.asarray(grid.cluster_membership.sum(axis=0)).ravel()
        averaging_matrix = grid.cluster_membership.T / cluster_sizes[:, None]
        flat_terms = averaging_matrix @ grid.loss_terms.reshape(grid.cell_count, -1)
        self._cluster_loss_terms: Array = flat_terms.reshape(-1, *grid.loss_terms.shape[1:])

    def build_initial_estimate(self, losses: Array = TYPICAL_LOSSES) -> MapEstimate:
        """Return a map with `losses` and equal anchors, whose median over the site matches the readings'."""
        rssi_dbm = self._trajectories.rssi_dbm
        losses_db: Array = self._grid.loss_terms @ losses
        detected_count = max(round(np.isfinite(rssi_dbm).sum(axis=1).mean()), 1)
        detected_losses_db = np.sort(losses_db)[:, :detected_count]
        rssi_at_1m_dbm = np.nanmedian(rssi_dbm) + np.median(detected_losses_db)
        path_loss = PathLossModel(np.full(losses_db.shape[1], rssi_at_1m_dbm), losses)
        return MapEstimate(path_loss, path_loss.predict_rssi_dbm(self._grid.loss_terms))

    def pool_observations(self, estimate: MapEstimate, posterior: PositionPosterior) -> Observations:
        """Return the mean readings in each cluster under `posterior`, followed by the measurements."""
        grid = self._grid
        previous = estimate.path_loss
        residuals_db, scan_counts = grid.pool_residuals(
            self._trajectories, posterior, previous.predict_rssi_dbm(grid.loss_terms), estimate.noise_scale_db
        )
        positions = grid.clusters
        loss_terms = self._cluster_loss_terms
        means_dbm = previous.predict_rssi_dbm(loss_terms) + residuals_db
        for known, known_terms in self._measurements:
            # Other boards at other heights recorded these, so they have their own gain offset.
            offset_db = np.nanmean(known.rssi_dbm - previous.predict_rssi_dbm(known_terms))
            positions = geometry.concatenate_positions(positions, known.positions)
            loss_terms = np.r_[loss_terms, known_terms]
            means_dbm = np.r_[means_dbm, known.rssi_dbm - offset_db]
            scan_counts = np.r_[scan_counts, np.isfinite(known.rssi_dbm) * known.scan_counts[:, None]]
        return Observations(positions, loss_terms, means_dbm, scan_counts)

    def _refit_map(
        self, estimate: MapEstimate, posterior: PositionPosterior, fix_exponent: bool, fit_shadowing: bool
    ) -> MapEstimate:
        """Return the map that best explains the scans at the positions of `posterior`: the M-step."""
        grid = self._grid
        observed = self.pool_observations(estimate, posterior)
        path_loss = PathLossModel.fit(
            observed.loss_terms,
            observed.means_dbm,
            compute_effective_weights(observed.scan_counts),
            prior_losses=np.r_[estimate.path_loss.exponent, TYPICAL_LOSSES[1:]],
            prior_deviations=_FIXED_EXPONENT_DEVIATIONS if fix_exponent else LOSS_DEVIATIONS,
        )
        expected_dbm = path_loss.predict_rssi_dbm(grid.loss_terms)
        shadowing = None
        if fit_shadowing:
            residuals_db = np.nan_to_num(observed.means_dbm - path_loss.predict_rssi_dbm(observed.loss_terms))
            shadowing = Shadowing.fit(
                grid.layout, observed.positions, residuals_db, observed.scan_counts, _BEARING_SHADOWING_KERNEL
            )
            expected_dbm = expected_dbm + shadowing.predict_db(grid.cells)
        noise_scale_db = estimate_noise_scale_db(self._trajectories, posterior.probabilities, expected_dbm)
        return MapEstimate(path_loss, expected_dbm, noise_scale_db, shadowing)

    def run_iterations(
        self, estimate: MapEstimate, iteration_count: int, *, fix_exponent: bool = False, fit_shadowing: bool = False
    ) -> tuple[MapEstimate, PositionPosterior]:
        """Return the map after one or more EM iterations from `estimate`, and the posterior of the last E-step."""
        posterior = None
        for _ in range(iteration_count):
            posterior = self._grid.compute_posterior(
                self._trajectories, estimate.expected_dbm, estimate.noise_scale_db, posterior
            )
            posterior = follow_odometry(self._grid, self._trajectories, posterior)
            estimate = self._refit_map(estimate, posterior, fix_exponent, fit_shadowing)
        assert posterior
        return estimate, posterior

    def fit_path_loss(self, has_survey: bool = False) -> tuple[MapEstimate, PositionPosterior]:
        """Return a map without shadowing, and its posterior. Its exponent is corrected for bias unless `has_survey`."""
        estimate, _ = self.run_iterations(self.build_initial_estimate(), _FREE_EXPONENT_ITERATION_COUNT)
        if not has_survey:
            unbiased_losses = estimate.path_loss.losses / [_EXPONENT_BIAS_FACTOR, 1, 1]
            estimate = replace(estimate, path_loss=replace(estimate.path_loss, losses=unbiased_losses))
        return self.run_iterations(estimate, _FIXED_EXPONENT_ITERATION_COUNT, fix_exponent=True)
