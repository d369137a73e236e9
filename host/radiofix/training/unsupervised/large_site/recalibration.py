"""Corrects a large site's learned model for faulty, moved and new anchors.

A scan has so many readings that a few faulty ones hardly move its position. So the scans are located first, and each
anchor is then tested on its own, without the search over hypotheses that a small site needs.
"""

from dataclasses import replace

import numpy as np

from radiofix_codegen.model.model_types import AnchorPosition, Array, KernelRegression, Model

from ....errors import RadiofixError
from ....io.scans import Anchors, Scans
from ... import pipeline
from ... import reference_points as geometry
from ...anchor_history import find_moved_anchors, rename_model_anchors
from ...propagation import PathLossModel, fit_anchor_position
from .. import coverage, fault_detection
from ..censoring import compute_truncation
from ..fault_detection import Fault
from ..local_site import LocalSite
from ..model_builder import INITIAL_NOISE_DB
from ..result import LearningResult
from ..state_grid import T_SCALE_PER_DEVIATION, PositionPosterior, compute_effective_weights
from ..trajectories import Trajectories
from . import learning
from .dense_map import DenseMap, estimate_noise_db, mark_local_anchors, refit_map
from .sparse_model import SparseModelBuilder
from .tiled_grid import TiledGrid, remove_gain_offsets

_UNDETECTED_MARGIN_DB = 6.0  # the stored map has no value below the sensitivity; it is taken to be this far below
_MIN_POSITION_COUNT = 8.0  # independent positions, to test or learn an anchor
_MIN_VARIANCE_RATIO = 3.0  # of an anchor's residuals to the median anchor's, for it to count as displaced
_MAX_DOUBTFUL_FRACTION = 0.25  # of the anchors; the others must locate the scans
_POSITION_FIT_CLUSTER_COUNT = 60  # the strongest, which lie around the anchor
_GAIN_ITERATION_COUNT = 6
_MAX_GAIN_STEP_DB = 10.0  # far below the sensitivity, the mean reading hardly depends on the gain
_REFIT_ITERATION_COUNT = 2  # of the correction for censoring


def has_dense_map(model: Model) -> bool:
    """Return whether `model` was learned for a large site, and so stores the map that recalibration compares with."""
    return isinstance(model.estimator, KernelRegression) and model.map_source != "survey" and bool(model.survey)


def _restore_dense_map(model: Model, site: LocalSite) -> tuple[DenseMap, PathLossModel]:
    """Return the map that `model` stores, and its path loss. An anchor of `site` that it lacks gets that path loss."""
    assert model.survey
    stored = model.survey
    points = stored.reference_points
    cells = site.to_local_points(points.xyz_m, np.array(model.floors)[points.floor])
    grid = TiledGrid(site.layout, cells, geometry.compute_spacing_m(cells))
    stored_dbm = Scans(stored.anchors, stored.rssi_dbm.astype(float)).get_rssi_dbm(site.anchor_names)
    sensitivity_dbm = float(np.nanmin(stored_dbm))
    expected_dbm = np.nan_to_num(stored_dbm, nan=sensitivity_dbm - _UNDETECTED_MARGIN_DB)
    weights = mark_local_anchors(expected_dbm, sensitivity_dbm).astype(float)
    path_loss = PathLossModel.fit(grid.loss_terms, expected_dbm, weights)
    is_new = ~np.isin(site.anchor_names, stored.anchors)
    expected_dbm[:, is_new] = path_loss.predict_rssi_dbm(grid.loss_terms)[:, is_new]
    return DenseMap(site, grid, expected_dbm, INITIAL_NOISE_DB, sensitivity_dbm), path_loss


class _AnchorTests:
    """Compares each anchor's mean reading in each cluster with columns of `dense_map`."""

    def __init__(self, dense_map: DenseMap, trajectories: Trajectories, posterior: PositionPosterior) -> None:
        self._map = dense_map
        grid = dense_map.grid
        self._sensitivity_dbm = trajectories.sensitivity_dbm
        occupancy = posterior.occupancy[:, None] + 1e-9
        membership = grid.cluster_membership.T
        self._expected_dbm: Array = membership @ (occupancy * dense_map.expected_dbm) / (membership @ occupancy)
        noise_scale_db = T_SCALE_PER_DEVIATION * dense_map.noise_db
        residuals_db, scan_counts = grid.pool_residuals(trajectories, posterior, dense_map.expected_dbm, noise_scale_db)
        self._means_dbm: Array = self._expected_dbm + residuals_db
        # A displaced anchor is strong where the map has it weak, or the reverse, so both kinds of cluster count.
        self._is_mapped_local = mark_local_anchors(self._expected_dbm, dense_map.sensitivity_dbm)
        measured_dbm = np.where(scan_counts >= 1, self._means_dbm, -np.inf)
        self._is_measured_local = mark_local_anchors(measured_dbm, dense_map.sensitivity_dbm)
        self._weights = compute_effective_weights(scan_counts)
        own = [self.compare_columns(column, column) for column in range(residuals_db.shape[1])]
        self.gains_db, self.variances_db2, self.position_counts = np.array(own).T
        self.is_testable: Array = self.position_counts >= _MIN_POSITION_COUNT
        typical_db2 = np.median(self.variances_db2[self.is_testable]) if self.is_testable.any() else np.inf
        self.max_variance_db2 = float(_MIN_VARIANCE_RATIO * typical_db2)
        self.is_displaced: Array = self.is_testable & (self.variances_db2 > self.max_variance_db2)
        thresholds_db = fault_detection.compute_gain_thresholds_db(self.position_counts)
        self.has_gain_change: Array = self.is_testable & ~self.is_displaced & (abs(self.gains_db) > thresholds_db)

    def compare_columns(self, column: int, map_column: int) -> tuple[float, float, float]:
        """Return the gain in dB of the readings in `column` over the map's `map_column`, by Newton's method.

        The variance of the remaining residuals and the number of independent positions follow it.
        """
        rows = self._is_measured_local[:, column] | self._is_mapped_local[:, map_column]
        weights: Array = self._weights[rows, column]
        if not weights.any():
            return 0.0, np.inf, 0.0
        gain_db = 0.0
        for _ in range(_GAIN_ITERATION_COUNT):
            expected_dbm = self._expected_dbm[rows, map_column] + gain_db
            bias_db, slope = compute_truncation(expected_dbm, self._map.noise_db, self._sensitivity_dbm)
            residuals_db: Array = self._means_dbm[rows, column] - expected_dbm - bias_db
            gain_db += float(np.clip(weights @ residuals_db / (weights @ slope), -_MAX_GAIN_STEP_DB, _MAX_GAIN_STEP_DB))
        return gain_db, float(np.average(residuals_db**2, weights=weights)), float(weights.sum())

    def estimate_position(self, column: int, path_loss: PathLossModel) -> tuple[Array, int] | None:
        """Return the local x and y and the floor index of the anchor in `column`, or None with too few readings."""
        clusters = self._map.grid.clusters
        rows = np.flatnonzero(self._is_measured_local[:, column])
        if len(rows) < _MIN_POSITION_COUNT:
            return None
        rows = rows[np.argsort(-self._means_dbm[rows, column])]
        floor = int(clusters.floor[rows[0]])
        rows = rows[clusters.floor[rows] == floor][:_POSITION_FIT_CLUSTER_COUNT]
        prior_dbm = float(np.median(path_loss.rssi_at_1m_dbm))
        readings_dbm = self._means_dbm[rows, column]
        return fit_anchor_position(clusters.xyz_m[rows], readings_dbm, path_loss.exponent, prior_dbm), floor


def _drop_readings(trajectories: Trajectories, anchor_mask: Array) -> Trajectories:
    return replace(trajectories, rssi_dbm=np.where(anchor_mask, np.float32(np.nan), trajectories.rssi_dbm))


def _create_anchors(model: Model, records: tuple[AnchorPosition, ...]) -> Anchors:
    return replace(Anchors.from_records(records, model.rooms, model.floor_names), structure=model.structure)


def _merge_anchors(model: Model, anchors: Anchors | None, scans: Scans | None) -> tuple[Anchors, set[str]]:
    """Return the model's anchors with the new and the redeclared ones of `anchors`, and the names of those."""
    records = {anchor.name: anchor for anchor in model.anchor_positions}
    declared: dict[str, AnchorPosition] = {}
    if anchors and scans:
        given = anchors.select(anchors.has_position).to_records()
        is_detected = dict(zip(scans.anchors, np.isfinite(scans.rssi_dbm).any(axis=0), strict=True))
        declared = {anchor.name: anchor for anchor in given if anchor.name not in records}
        declared |= find_moved_anchors(model.anchor_positions, given)
        declared = {name: anchor for name, anchor in declared.items() if is_detected.get(name)}
    merged = tuple(replace(anchor, floor=anchor.floor or 0) for anchor in (records | declared).values())
    return _create_anchors(model, merged), set(declared)


def _format_position(site: LocalSite, xy_m: Array, floor_index: int) -> str:
    return fault_detection.format_position(xy_m + site.origin_m[:2], site.floors, floor_index)


def _find_faults(
    dense_map: DenseMap, path_loss: PathLossModel, tests: _AnchorTests, is_declared: Array, is_stuck: Array
) -> tuple[list[Fault], Array, dict[int, tuple[Array, int]]]:
    """Return the faults, the map with swaps and gains corrected, and by column the positions of anchors to relearn."""
    site = dense_map.site
    names = site.anchor_names
    expected_dbm = dense_map.expected_dbm.copy()
    faults = []
    positions = {}
    for column in np.flatnonzero(is_declared & tests.is_testable & ~is_stuck).tolist():
        positions[column] = site.layout.anchors_m[column], int(site.layout.anchor_floor[column])
        detail = f"is learned at {_format_position(site, *positions[column])}"
        faults.append(Fault(names[column], fault_detection.NEW, detail))
    is_tested = tests.is_testable & ~is_declared & ~is_stuck
    displaced = np.flatnonzero(is_tested & tests.is_displaced).tolist()
    while displaced:
        column = displaced.pop(0)
        swap_variances_db2 = {
            other: max(tests.compare_columns(column, other)[1], tests.compare_columns(other, column)[1])
            for other in displaced
        }
        other = min(swap_variances_db2, key=swap_variances_db2.__getitem__, default=None)
        if other is not None and swap_variances_db2[other] <= tests.max_variance_db2:
            displaced.remove(other)
            for target, source in ((column, other), (other, column)):
                expected_dbm[:, target] = dense_map.expected_dbm[:, source] + tests.compare_columns(target, source)[0]
            faults.append(Fault(names[column], fault_detection.SWAPPED, f"was swapped with {names[other]}"))
        elif position := tests.estimate_position(column, path_loss):
            positions[column] = position
            detail = f"was moved to about {_format_position(site, *position)}"
            faults.append(Fault(names[column], fault_detection.MOVED, detail))
    for column in np.flatnonzero(is_tested & tests.has_gain_change).tolist():
        expected_dbm[:, column] += tests.gains_db[column]
        faults.append(fault_detection.create_gain_fault(names[column], tests.gains_db[column]))
    return faults, expected_dbm, positions


def _relearn_columns(
    dense_map: DenseMap,
    path_loss: PathLossModel,
    trajectories: Trajectories,
    posterior: PositionPosterior,
    positions: dict[int, tuple[Array, int]],
) -> Array:
    """Return the map's RSSI with new columns for the anchors that are now at `positions`, which is by column."""
    layout = dense_map.site.layout
    layout = replace(layout, anchors_m=layout.anchors_m.copy(), anchor_floor=layout.anchor_floor.copy())
    for column, (xy_m, floor_index) in positions.items():
        layout.anchors_m[column] = xy_m
        layout.anchor_floor[column] = floor_index
    columns = list(positions)
    rssi_at_1m_dbm = path_loss.rssi_at_1m_dbm.copy()
    rssi_at_1m_dbm[columns] = np.median(rssi_at_1m_dbm)
    path_loss = replace(path_loss, rssi_at_1m_dbm=rssi_at_1m_dbm)
    refitted = replace(dense_map, grid=TiledGrid(layout, dense_map.grid.cells, dense_map.grid.step_m))
    for iteration in range(1, _REFIT_ITERATION_COUNT + 1):
        fit_shadowing = iteration == _REFIT_ITERATION_COUNT
        refitted, path_loss = refit_map(refitted, path_loss, trajectories, posterior, fit_shadowing)
    expected_dbm = dense_map.expected_dbm.copy()
    expected_dbm[:, columns] = refitted.expected_dbm[:, columns]
    return expected_dbm


def _rebuild_model(model: Model, dense_map: DenseMap, anchors: Anchors) -> Model:
    """Return a model of `anchors`, which are some of the map's, and no larger than `model`."""
    site = LocalSite(anchors, None, {})
    old_site = dense_map.site
    grid = dense_map.grid
    cells = site.to_local_points(grid.cells.xyz_m + old_site.origin_m, np.array(old_site.floors)[grid.cells.floor])
    expected_dbm = dense_map.expected_dbm[:, np.isin(old_site.anchor_names, site.anchor_names)]
    dense_map = replace(
        dense_map, site=site, grid=TiledGrid(site.layout, cells, grid.step_m), expected_dbm=expected_dbm
    )
    rebuilt = SparseModelBuilder(dense_map, model.map_source).rebuild_model(model)
    return pipeline.attach_site(replace(rebuilt, filter=model.filter), anchors)


def recalibrate_large_site(model: Model, scans: Scans | None, anchors: Anchors | None) -> LearningResult:
    """Correct `model`, for which `has_dense_map` holds, for the faults that `scans` show. It does not grow.

    Raises RadiofixError if the scans contradict the anchors' positions, or if too many anchors have changed.
    """
    if anchors:
        model = rename_model_anchors(model, anchors)
    anchors, declared_names = _merge_anchors(model, anchors, scans)
    site = LocalSite(anchors, None, {})
    dense_map, path_loss = _restore_dense_map(model, site)
    trajectories = learning.prepare_trajectories(site, scans)
    sample = learning.sample_motion(trajectories)
    if not coverage.has_motion(sample):
        return LearningResult(model, learning.compute_site_coverage(dense_map, sample, None), is_changed=False)
    learning.check_strongest_anchors(site, trajectories)

    is_stuck = fault_detection.find_stuck_anchors(trajectories)
    is_declared = np.isin(site.anchor_names, list(declared_names))
    is_doubtful = is_stuck | is_declared
    if is_doubtful.mean() > _MAX_DOUBTFUL_FRACTION:
        raise RadiofixError(
            f"{is_doubtful.sum()} of {len(is_doubtful)} anchors are new, moved or stuck, and recalibration accepts "
            f"at most {_MAX_DOUBTFUL_FRACTION:.0%}; learn a new model, without --model"
        )
    posterior = dense_map.locate_scans(trajectories, is_doubtful)
    trajectories = remove_gain_offsets(trajectories, posterior, dense_map.expected_dbm)
    trusted = _drop_readings(trajectories, is_doubtful)
    dense_map = replace(dense_map, noise_db=estimate_noise_db(dense_map, trusted, posterior))
    posterior = dense_map.locate_scans(trajectories, is_doubtful)
    tests = _AnchorTests(dense_map, trajectories, posterior)
    # A faulty anchor shifts the positions near it, which hides a part of its fault and implicates its neighbours.
    is_suspect = tests.is_displaced | tests.has_gain_change
    if (is_suspect & ~is_doubtful).any():
        posterior = dense_map.locate_scans(trajectories, is_doubtful | is_suspect)
        tests = _AnchorTests(dense_map, trajectories, posterior)
    faults, expected_dbm, positions = _find_faults(dense_map, path_loss, tests, is_declared, is_stuck)
    is_mapped = np.isin(site.anchor_names, model.anchors)
    faults += [
        fault_detection.create_stuck_fault(site.anchor_names[column], trajectories, column)
        for column in np.flatnonzero(is_stuck & is_mapped).tolist()
    ]
    site_coverage = learning.compute_site_coverage(dense_map, sample, posterior)
    if not faults:
        return LearningResult(model, site_coverage, is_changed=False)

    dense_map = replace(dense_map, expected_dbm=expected_dbm)
    trajectories = _drop_readings(trajectories, is_stuck)
    if positions:
        expected_dbm = _relearn_columns(dense_map, path_loss, trajectories, posterior, positions)
        dense_map = replace(dense_map, expected_dbm=expected_dbm)
    dense_map = replace(dense_map, noise_db=estimate_noise_db(dense_map, trajectories, posterior))
    # A declared anchor with too few readings stays as the model had it, so that a later check learns it.
    is_learned = is_declared & tests.is_testable
    records = {anchor.name: anchor for anchor in model.anchor_positions}
    records |= {
        anchor.name: anchor for anchor in anchors.to_records() if is_learned[site.anchor_names.index(anchor.name)]
    }
    kept = tuple(anchor for name, anchor in records.items() if not is_stuck[site.anchor_names.index(name)])
    rebuilt = _rebuild_model(model, dense_map, _create_anchors(model, kept))
    is_simulated = model.simulated or bool(scans and scans.simulated)
    return LearningResult(replace(rebuilt, simulated=is_simulated), site_coverage, tuple(faults))
