"""Detects anchors that have changed since a radio map was made, from scans without positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from radiofix_codegen.model.model_types import (
    AnchorPosition,
    Array,
    Model,
    RadioMap,
    ReferencePoints,
)

from ...tracking.smoothing import refine_reference_points
from .. import reference_points as geometry
from .. import site_area
from ..data import to_local_rooms, to_local_structure
from ..propagation import AnchorLayout, PathLossModel, estimate_anchor_positions
from .censoring import compute_truncation
from .expectation_maximization import SHADOWING_KERNEL, Shadowing
from .gain_offsets import estimate_gain_offsets_db
from .state_grid import T_SCALE_PER_DEVIATION, PositionPosterior, StateGrid, compute_effective_weights
from .trajectories import Trajectories

# The values of `Fault.kind`, which a site's model history stores.
STRONGER, WEAKER, STUCK, MOVED, SWAPPED, NEW = "louder", "weaker", "stuck", "moved", "swapped", "new"

_MIN_GAIN_CHANGE_DB = 3.5  # a working anchor differs by up to about this between a survey and a walk
_MIN_GAIN_CHANGE_STANDARD_ERRORS = 3.0
_GAIN_PRIOR_WEIGHT = 0.3  # in independent positions; it shrinks the gain of a rarely detected anchor towards zero
MIN_INDEPENDENT_POSITION_COUNT = 2.0  # to learn or change an anchor
_MAX_STUCK_STD_DB = 0.8  # the readings of a moving tag always vary more than this
_MIN_STUCK_READING_COUNT = 30
_MIN_MOVE_M = 2.0
_FLOOR_SEPARATION_M = 9  # makes any change of floor a move
_MAX_CANDIDATE_POSITION_COUNT = 400

# The search for swaps and moves.
_CHANGE_PENALTY_NATS = 0.06  # what a change must add to the marginal log-likelihood of each scan
_GAIN_SUSPICION_WEIGHT = 0.25  # of an anchor's squared gain, against the variance of its residuals
_SUSPECT_COUNT = 3
_SWAP_CANDIDATE_COUNT = 2
_MAX_CHANGE_COUNT = 4

# Iterations of the anchors' gains: for the posterior alone, for a likelihood, and for the gains themselves.
_COARSE_ITERATION_COUNT = 2
SCORE_ITERATION_COUNT = 3
_FINE_ITERATION_COUNT = 5


@dataclass(frozen=True)
class Fault:
    """A change of one anchor. `kind` is one of this module's constants, and `detail` is display text."""

    anchor: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.anchor} {self.detail}"


@dataclass(frozen=True)
class _Swap:
    """The hypothesis that the anchors in two columns of the map were exchanged."""

    fault: Fault
    columns: list[int]
    penalty_nats = _CHANGE_PENALTY_NATS

    def apply_to(self, expected_dbm: Array, with_shadowing: bool) -> None:
        expected_dbm[:, self.columns] = expected_dbm[:, self.columns[::-1]]


@dataclass(frozen=True)
class _Move:
    """The hypothesis that an anchor was moved, with its new column without and with fitted shadowing."""

    fault: Fault
    column: int
    path_loss_dbm: Array
    shadowed_dbm: Array
    penalty_nats = 2 * _CHANGE_PENALTY_NATS  # unlike a swap, it has fitted parameters

    def apply_to(self, expected_dbm: Array, with_shadowing: bool) -> None:
        expected_dbm[:, self.column] = self.shadowed_dbm if with_shadowing else self.path_loss_dbm


type _Changes = list[_Swap | _Move]


def apply_changes(expected_dbm: Array, changes: _Changes, with_shadowing: bool) -> Array:
    """Return a changed copy of the map. Hypotheses are compared without shadowing, which would fit any scans."""
    expected_dbm = expected_dbm.copy()
    for change in changes:
        change.apply_to(expected_dbm, with_shadowing)
    return expected_dbm


def get_mapped_mask(expected_dbm: Array) -> Array:
    """Return a mask of the anchors that the map includes: those whose column is not NaN."""
    return np.asarray(np.isfinite(expected_dbm[0]))


class FaultDetector:
    """Compares trajectories with the radio map of `model`, in local coordinates.

    Each `expected_dbm` has a row for each cell of `grid` and then for each point outside the site. It has a column
    for each of `anchor_names`: the model's anchors and then `new_names`. The column of an unmapped anchor is NaN.
    An anchor's position is an array of x and y in metres and the floor index.
    """

    def __init__(self, model: Model, new_names: tuple[str, ...] = ()) -> None:
        assert isinstance(model.estimator, RadioMap)
        self.model = model
        self._radio_map = radio_map = model.estimator
        self._noise_scale_db = T_SCALE_PER_DEVIATION * radio_map.noise_db
        self.anchor_names = (*model.anchors, *new_names)
        self.origin_m: Array = model.bounds_m[0].round(2)
        local_m = (radio_map.reference_points.xyz_m - self.origin_m) * [1, 1, 0]
        points = ReferencePoints(local_m, radio_map.reference_points.floor)

        self.anchor_positions: Array = np.full((len(self.anchor_names), 3), np.nan)
        heights_m = np.zeros(len(self.anchor_names))
        for anchor in model.anchor_positions:
            if anchor.name in self.anchor_names:
                column = self.anchor_names.index(anchor.name)
                self.anchor_positions[column] = self.to_local_position(anchor)
                heights_m[column] = model.structure.get_relative_height_m(anchor.height_m)
        mapped_positions = self.anchor_positions[: len(model.anchors)]
        rooms = to_local_rooms(model.rooms, model.floors, self.origin_m)
        structure = to_local_structure(model.structure, model.floors, self.origin_m)
        mapped_heights_m = heights_m[: len(model.anchors)]
        layout = AnchorLayout(mapped_positions[:, :2], mapped_positions[:, 2], rooms, structure, mapped_heights_m)
        layout = estimate_anchor_positions(layout, points, radio_map.rssi_dbm)
        mapped_positions[:] = np.c_[layout.anchors_m, layout.anchor_floor]
        self._path_loss = PathLossModel.fit(layout.compute_loss_terms(points), radio_map.rssi_dbm)

        cells, fingerprint_pairs, step_m = refine_reference_points(points)
        self.grid = StateGrid(layout, cells, step_m)
        self._row_positions = cells
        expected_dbm = radio_map.rssi_dbm[fingerprint_pairs].mean(axis=1)
        if radio_map.outside_rssi_dbm is not None:
            self._row_positions = geometry.concatenate_positions(cells, site_area.build_outside_points(points))
            expected_dbm = np.r_[expected_dbm, radio_map.outside_rssi_dbm]
        self.expected_dbm: Array = np.pad(expected_dbm, ((0, 0), (0, len(new_names))), constant_values=np.nan)

    def to_local_position(self, anchor: AnchorPosition) -> Array:
        """Return the position of `anchor` on the model's nearest floor, or with NaN if its floor is unknown."""
        floor_index = np.nan
        if anchor.floor is not None:
            floor_index = int(np.abs(np.subtract(self.model.floors, anchor.floor)).argmin())
        return np.array([anchor.x_m - self.origin_m[0], anchor.y_m - self.origin_m[1], floor_index])

    def format_position(self, position: Array) -> str:
        """Return the local `position` as text in site coordinates."""
        return format_position(position[:2] + self.origin_m[:2], self.model.floors, position[2])

    def remove_gain_offsets(self, trajectories: Trajectories) -> Trajectories:
        """Return `trajectories` as tags with the map's own gain would have recorded them."""
        is_mapped = get_mapped_mask(self.expected_dbm)
        rssi_dbm = np.where(find_stuck_anchors(trajectories), np.nan, trajectories.rssi_dbm)
        usable = replace(trajectories, rssi_dbm=rssi_dbm[:, is_mapped])
        cells_dbm = self.expected_dbm[: self.grid.cell_count, is_mapped]
        offsets_db = estimate_gain_offsets_db(self.grid, usable, cells_dbm, self._noise_scale_db)
        return trajectories.remove_gain_offsets(offsets_db)

    def _compute_posterior(
        self, trajectories: Trajectories, expected_dbm: Array, excluded_columns: Sequence[int]
    ) -> PositionPosterior:
        is_used = get_mapped_mask(expected_dbm)
        is_used[list(excluded_columns)] = False
        trajectories = replace(trajectories, rssi_dbm=trajectories.rssi_dbm[:, is_used])
        cells_dbm = expected_dbm[: self.grid.cell_count, is_used]
        return self.grid.compute_posterior(trajectories, cells_dbm, self._noise_scale_db)

    def _pool_residuals(
        self, trajectories: Trajectories, posterior: PositionPosterior, expected_dbm: Array
    ) -> tuple[Array, Array]:
        """Return the mean residuals in dB and their scan counts, both clusters x anchors."""
        cells_dbm = np.nan_to_num(expected_dbm[: self.grid.cell_count])
        return self.grid.pool_residuals(trajectories, posterior, cells_dbm, self._noise_scale_db)

    def count_independent_positions(
        self, trajectories: Trajectories, posterior: PositionPosterior, expected_dbm: Array
    ) -> Array:
        """Return the effective number of positions at which each anchor was detected."""
        _, scan_counts = self._pool_residuals(trajectories, posterior, expected_dbm)
        return np.asarray(compute_effective_weights(scan_counts).sum(axis=0))

    def estimate_anchor_gains(
        self,
        trajectories: Trajectories,
        expected_dbm: Array,
        iteration_count: int = _COARSE_ITERATION_COUNT,
        excluded_columns: Sequence[int] = (),
    ) -> tuple[Array, PositionPosterior]:
        """Return each anchor's gain over the map in dB, and the posterior of the scans with those gains.

        Expectation-maximisation stops early when the marginal likelihood falls. The anchors in `excluded_columns` do
        not affect the posterior.
        """
        gains_db: Array = np.zeros(expected_dbm.shape[1])
        previous_gains_db = gains_db
        previous_posterior: PositionPosterior | None = None
        for _ in range(iteration_count):
            posterior = self._compute_posterior(trajectories, expected_dbm + gains_db, excluded_columns)
            if previous_posterior and posterior.mean_log_likelihood < previous_posterior.mean_log_likelihood:
                return previous_gains_db, previous_posterior
            previous_gains_db = gains_db
            previous_posterior = posterior
            residuals_db, scan_counts = self._pool_residuals(trajectories, posterior, expected_dbm + gains_db)
            gains_db = _compute_shrunk_means_db(residuals_db + gains_db, scan_counts) * get_mapped_mask(expected_dbm)
        return gains_db, posterior

    def compute_log_likelihood(
        self, trajectories: Trajectories, expected_dbm: Array, excluded_columns: Sequence[int]
    ) -> float:
        """Return the mean marginal log-likelihood of a scan, after fitting one gain offset to all anchors."""
        offset_db = 0.0
        for _ in range(SCORE_ITERATION_COUNT):
            posterior = self._compute_posterior(trajectories, expected_dbm + offset_db, excluded_columns)
            residuals_db, scan_counts = self._pool_residuals(trajectories, posterior, expected_dbm)
            weights = compute_effective_weights(scan_counts) * get_mapped_mask(expected_dbm)
            offset_db = (weights * residuals_db).sum() / (weights.sum() + 1e-9)
        return posterior.mean_log_likelihood

    def estimate_shadowing_db(
        self, trajectories: Trajectories, posterior: PositionPosterior, expected_dbm: Array
    ) -> Array:
        """Return the shadowing to add to `expected_dbm`, whose anchors' gains must already be correct."""
        residuals_db, scan_counts = self._pool_residuals(trajectories, posterior, expected_dbm)
        anchor_count = expected_dbm.shape[1]  # their positions are in doubt, and this kernel does not use them
        layout = AnchorLayout(np.full((anchor_count, 2), np.nan), np.full(anchor_count, np.nan))
        return Shadowing.fit(layout, self.grid.clusters, residuals_db, scan_counts).predict_db(self._row_positions)

    def _compute_residual_variances(
        self, trajectories: Trajectories, posterior: PositionPosterior, column: int, candidates_dbm: Array
    ) -> Array:
        """Return the variance in dB^2 of the readings in `column` around each column of `candidates_dbm`."""
        grid = self.grid
        single_anchor = replace(trajectories, rssi_dbm=trajectories.rssi_dbm[:, [column]])
        means_dbm, scan_counts = self._pool_residuals(single_anchor, posterior, np.zeros((grid.cell_count, 1)))
        sensitivity_dbm = trajectories.sensitivity_dbm - float(np.median(trajectories.gain_offset_db))
        bias_db, _ = compute_truncation(candidates_dbm, self._radio_map.noise_db, sensitivity_dbm)
        cells_dbm = (candidates_dbm + bias_db)[: grid.cell_count]
        cluster_occupancy = grid.cluster_membership.T @ posterior.occupancy + 1e-9
        cluster_sums_dbm = grid.cluster_membership.T @ (posterior.occupancy[:, None] * cells_dbm)
        residuals_db = means_dbm - cluster_sums_dbm / cluster_occupancy[:, None]
        weights = compute_effective_weights(scan_counts[:, 0])
        weights = weights / (weights.sum() + 1e-9)
        return np.asarray(weights @ (residuals_db - weights @ residuals_db) ** 2)

    def _predict_path_loss_dbm(self, anchor_positions: Array) -> Array:
        """Return a column of the map for an anchor of median gain and height at each of `anchor_positions` (n x 3)."""
        layout = replace(
            self.grid.layout,
            anchors_m=anchor_positions[:, :2],
            anchor_floor=anchor_positions[:, 2],
            relative_heights_m=float(np.median(self.grid.layout.relative_heights_m)),
        )
        losses_db = layout.compute_loss_terms(self._row_positions) @ self._path_loss.losses
        return np.asarray(np.median(self._path_loss.rssi_at_1m_dbm) - losses_db)

    def estimate_anchor_position(self, trajectories: Trajectories, posterior: PositionPosterior, column: int) -> Array:
        """Return the position whose path loss best explains the readings in `column`, by grid search."""
        cells = self.grid.cells
        stride = self.grid.cell_count // _MAX_CANDIDATE_POSITION_COUNT + 1
        candidates = np.c_[cells.xyz_m[:, :2], cells.floor][::stride]
        candidates_dbm = self._predict_path_loss_dbm(candidates)
        variances_db2 = self._compute_residual_variances(trajectories, posterior, column, candidates_dbm)
        return np.asarray(candidates[variances_db2.argmin()])

    def relearn_column(
        self,
        trajectories: Trajectories,
        posterior: PositionPosterior,
        expected_dbm: Array,
        column: int,
        position: Array,
    ) -> tuple[Array, Array]:
        """Return a new column for an anchor at `position`, without and with fitted shadowing.

        `posterior` must not depend on that anchor's readings.
        """
        expected_dbm = expected_dbm.copy()
        expected_dbm[:, column] = self._predict_path_loss_dbm(position[None])[:, 0]
        gains_db = _compute_shrunk_means_db(*self._pool_residuals(trajectories, posterior, expected_dbm))
        common_gain_db = np.median(gains_db[get_mapped_mask(expected_dbm)])
        expected_dbm[:, column] += gains_db[column]
        shadowing_db = self.estimate_shadowing_db(trajectories, posterior, expected_dbm)[:, column]
        return expected_dbm[:, column] - common_gain_db, expected_dbm[:, column] + shadowing_db - common_gain_db

    def _propose_changes(self, trajectories: Trajectories, expected_dbm: Array) -> _Changes:
        """Return swaps and moves that might explain the anchors with the largest residuals."""
        gains_db, posterior = self.estimate_anchor_gains(trajectories, expected_dbm, _FINE_ITERATION_COUNT)
        columns = np.flatnonzero(get_mapped_mask(expected_dbm))
        variances_db2 = [
            self._compute_residual_variances(trajectories, posterior, column, expected_dbm[:, [column]])
            for column in columns.tolist()
        ]
        relative_gains_db: Array = gains_db[columns] - np.median(gains_db[columns])
        suspicion_db2: Array = np.concatenate(variances_db2) + _GAIN_SUSPICION_WEIGHT * relative_gains_db**2
        proposals: _Changes = []
        for column in columns[np.argsort(-suspicion_db2)[:_SUSPECT_COUNT]].tolist():
            name = self.anchor_names[column]
            _, posterior = self.estimate_anchor_gains(trajectories, expected_dbm + gains_db, excluded_columns=[column])
            swap_variances_db2 = self._compute_residual_variances(
                trajectories, posterior, column, expected_dbm[:, columns]
            )
            for other in columns[np.argsort(swap_variances_db2)[:_SWAP_CANDIDATE_COUNT]].tolist():
                if other != column:
                    fault = Fault(name, SWAPPED, f"was swapped with {self.anchor_names[other]}")
                    proposals.append(_Swap(fault, [column, other]))
            position = self.estimate_anchor_position(trajectories, posterior, column)
            distance_m = math.hypot(*(position - self.anchor_positions[column]) * [1, 1, _FLOOR_SEPARATION_M])
            if distance_m >= _MIN_MOVE_M or math.isnan(distance_m):
                fault = Fault(name, MOVED, f"was moved to about {self.format_position(position)}")
                new_columns_dbm = self.relearn_column(trajectories, posterior, expected_dbm, column, position)
                proposals.append(_Move(fault, column, *new_columns_dbm))
        return proposals

    def select_changes(self, trajectories: Trajectories, expected_dbm: Array) -> _Changes:
        """Return the swaps and moves that the scans support, by forward selection and then backward elimination."""

        def compute_score(changes: _Changes) -> float:
            changed_dbm = apply_changes(expected_dbm, changes, with_shadowing=False)
            _, posterior = self.estimate_anchor_gains(trajectories, changed_dbm, SCORE_ITERATION_COUNT)
            return posterior.mean_log_likelihood - sum(change.penalty_nats for change in changes)

        def choose_best(options: list[_Changes]) -> tuple[float, _Changes]:
            scored = ((compute_score(option), option) for option in options)
            return max(scored, key=lambda pair: pair[0], default=(-np.inf, []))

        score, selected = choose_best([[]])
        for _ in range(_MAX_CHANGE_COUNT):
            proposals = self._propose_changes(trajectories, apply_changes(expected_dbm, selected, with_shadowing=True))
            best_score, best = choose_best([[*selected, proposal] for proposal in proposals])
            if best_score <= score:
                break
            score, selected = best_score, best
        while len(selected) > 1:  # an early change may only have compensated for a fault that was found later
            best_score, best = choose_best([selected[:index] + selected[index + 1 :] for index in range(len(selected))])
            if best_score <= score:
                break
            score, selected = best_score, best
        return selected

    def find_gain_changes_db(self, trajectories: Trajectories, expected_dbm: Array) -> dict[int, float]:
        """Return, by column, each significant change of an anchor's gain against the other anchors'."""
        gains_db, posterior = self.estimate_anchor_gains(trajectories, expected_dbm, _FINE_ITERATION_COUNT)
        is_mapped = get_mapped_mask(expected_dbm)
        gains_db = gains_db - _compute_common_offset_db(gains_db[is_mapped])
        position_counts = self.count_independent_positions(trajectories, posterior, expected_dbm)
        thresholds_db = compute_gain_thresholds_db(position_counts)
        is_changed = is_mapped & (position_counts >= MIN_INDEPENDENT_POSITION_COUNT) & (abs(gains_db) > thresholds_db)
        return {column: float(gains_db[column]) for column in np.flatnonzero(is_changed).tolist()}


def format_position(xy_m: Array, floors: tuple[int, ...], floor_index: float) -> str:
    """Return site coordinates as text, with the floor's number if there are several `floors`."""
    floor_text = f", floor {floors[int(floor_index)]}" if len(floors) > 1 else ""
    return f"x = {xy_m[0]:.1f}, y = {xy_m[1]:.1f}{floor_text}"


def compute_gain_thresholds_db(position_counts: Array) -> Array:
    """Return the smallest significant change of gain for anchors with `position_counts` independent positions."""
    standard_errors_db: Array = np.sqrt(SHADOWING_KERNEL.nugget_variance_db2 / position_counts.clip(min=1e-9))
    return np.asarray(np.hypot(_MIN_GAIN_CHANGE_DB, _MIN_GAIN_CHANGE_STANDARD_ERRORS * standard_errors_db))


def create_gain_fault(anchor_name: str, gain_db: float) -> Fault:
    """Return the fault of an anchor whose gain changed by `gain_db`."""
    kind = STRONGER if gain_db > 0 else WEAKER
    return Fault(anchor_name, kind, f"is {abs(gain_db):.0f} dB {kind}")


def create_stuck_fault(anchor_name: str, trajectories: Trajectories, column: int) -> Fault:
    """Return the fault of the stuck anchor whose readings are in `column`."""
    rssi_dbm = restore_readings(trajectories)[:, column].mean()
    return Fault(anchor_name, STUCK, f"is stuck at {rssi_dbm:.0f} dBm, and is left out")


def _compute_shrunk_means_db(residuals_db: Array, scan_counts: Array) -> Array:
    """Return each anchor's weighted mean over the clusters, shrunk towards zero. Both are clusters x anchors."""
    weights = compute_effective_weights(scan_counts)
    return np.asarray((weights * residuals_db).sum(axis=0) / (weights.sum(axis=0) + _GAIN_PRIOR_WEIGHT))


def restore_readings(trajectories: Trajectories) -> np.ma.MaskedArray:
    """Return the readings as they were recorded (scans x anchors), with non-detections masked."""
    return np.ma.masked_invalid(trajectories.rssi_dbm + trajectories.gain_offset_db[:, None])


def find_stuck_anchors(trajectories: Trajectories) -> Array:
    """Return a mask of the anchors whose reading is constant although the tag moves.

    The few readings of an anchor at the edge of its range all lie just above the sensitivity, and do not count.
    """
    readings_dbm = restore_readings(trajectories)
    counts = readings_dbm.count(axis=0)
    is_constant = (readings_dbm.std(axis=0).filled(np.inf) < _MAX_STUCK_STD_DB) & (counts > _MIN_STUCK_READING_COUNT)
    is_weak = readings_dbm.mean(axis=0).filled(0) < trajectories.sensitivity_dbm + _MIN_GAIN_CHANGE_DB
    is_censored = is_weak & (counts < len(trajectories) / 2)
    return np.asarray(is_constant & ~is_censored)


def _compute_common_offset_db(gains_db: Array) -> float:
    """Return the tag's own gain offset: the median of the largest group of anchors whose gains agree."""
    differences_db: Array = np.abs(gains_db[:, None] - gains_db)
    is_agreeing = differences_db < _MIN_GAIN_CHANGE_DB
    centre = np.lexsort((np.abs(gains_db), -is_agreeing.sum(axis=1)))[0]  # of equal groups, the one nearest to zero
    return float(np.median(gains_db[is_agreeing[centre]]))
