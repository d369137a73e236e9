"""Compresses a dense map to a cosine-distance map with sparse fingerprints, and calibrates it on synthetic scans."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import (
    RSSI_DBM_BY_CODE,
    Array,
    Calibration,
    InputEncoding,
    KernelRegression,
    MapSource,
    Model,
    ReferencePoints,
    SurveySummary,
    encode_rssi,
)

from ....tracking import float_estimators
from ... import calibration, cosine_map, pipeline, site_area, size_budget, sparse_map
from ... import reference_points as geometry
from ...data import WRONG_FLOOR_PENALTY_M, FitResult, compute_group_means, select_widest_near_best
from ...radio_map import BANDWIDTH_PER_STEP, MAX_FINGERPRINT_COUNT
from ..model_builder import DISTORTION_NOISE_FACTOR, SOURCE_DESCRIPTIONS, synthesise_scans, widen_initial_calibration
from .dense_map import DenseMap

_VALIDATION_SCAN_COUNT = 1000
_CANDIDATE_ENTRY_COUNTS = (10, 16, 26)  # in a fingerprint; the size limit then sets the number of fingerprints
_CANDIDATE_POWERS = (2.0, 3.0)  # a pruned fingerprint lacks the weak anchors, so they must have little weight
_CANDIDATE_KERNEL_WIDTHS = (0.04, 0.08, 0.16, 0.32)  # as in `cosine_map`
# Estimates of a model's size, for the search. The final size is measured.
_FIXED_BYTES = 8000
_FINGERPRINT_BYTES = 10
_ENTRY_BYTES = 2.3
_SHRINK_MARGIN = 0.98
_MIN_FINGERPRINTS_PER_ANCHOR = 1
_CODES_PER_DB = 2


@dataclass(frozen=True)
class _Candidate:
    """A map in local coordinates, with its estimates of the validation scans."""

    estimator: KernelRegression
    estimates: float_estimators.PositionEstimates
    loss_m: float


class SparseModelBuilder:
    """Builds the model of `dense_map`, which was made from `source`."""

    def __init__(self, dense_map: DenseMap, source: MapSource) -> None:
        self._map = dense_map
        self._source = source
        rng = np.random.default_rng(0)
        cell_index = rng.integers(dense_map.grid.cell_count, size=_VALIDATION_SCAN_COUNT)
        noise_db = dense_map.noise_db * (DISTORTION_NOISE_FACTOR if source == "trajectories" else 1)
        scans_dbm = synthesise_scans(dense_map.expected_dbm[cell_index], noise_db, dense_map.sensitivity_dbm, rng)
        self._validation_dbm = calibration.perturb_scans(scans_dbm)
        self._validation_positions = geometry.select_rows(dense_map.grid.cells, cell_index)
        self._bounds_m = geometry.compute_bounds_m(dense_map.grid.cells.xyz_m)

    def _compute_step_m(self, fingerprint_count: float) -> float:
        grid = self._map.grid
        return float(grid.step_m * max(grid.cell_count / fingerprint_count, 1) ** 0.5)

    def _build_lattice_candidate(self, fingerprint_count: float, entry_count: int, power: float) -> _Candidate:
        """Return a map of about `fingerprint_count` fingerprints, with `entry_count` entries in each."""
        lattice = site_area.build_lattice(self._map.site.large_site_areas, self._compute_step_m(fingerprint_count))
        return self._build_candidate(
            lattice, entry_count * len(lattice.floor), cosine_map.create_cosine_encoding(power)
        )

    def _build_candidate(self, lattice: ReferencePoints, max_entry_count: int, encoding: InputEncoding) -> _Candidate:
        """Return the map with the best gamma whose fingerprints are the means of the cells nearest to `lattice`."""
        dense_map = self._map
        grid = dense_map.grid
        _, nearest = KDTree(geometry.to_coordinates(lattice)).query(grid.coordinates)
        _, first_cells, group_index = np.unique(nearest, return_index=True, return_inverse=True)
        positions = ReferencePoints(compute_group_means(group_index, grid.cells.xyz_m), grid.cells.floor[first_cells])

        detected_values: Array = encoding.value_by_code * (dense_map.sensitivity_dbm <= RSSI_DBM_BY_CODE)
        mean_value_by_code = gaussian_filter1d(detected_values, _CODES_PER_DB * dense_map.noise_db)
        mean_inputs = compute_group_means(group_index, mean_value_by_code[encode_rssi(dense_map.expected_dbm)])
        fingerprints = cosine_map.build_cosine_fingerprints(mean_inputs, max_entry_count)

        inputs = float_estimators.encode_inputs(encoding, self._validation_dbm, self._bounds_m)
        squared_distances = float_estimators.compute_squared_distances(inputs, fingerprints)
        median_nearest = float(np.median(squared_distances.min(axis=1)))
        candidates = []
        for relative_width in _CANDIDATE_KERNEL_WIDTHS:
            gamma = 1 / (relative_width * median_nearest)
            estimates = float_estimators.estimate_from_costs(squared_distances * np.float32(gamma), positions)
            errors_m = geometry.compute_horizontal_distances_m(estimates.xyz_m, self._validation_positions.xyz_m)
            is_wrong_floor: Array = estimates.floor != self._validation_positions.floor
            loss_m = float((errors_m + WRONG_FLOOR_PENALTY_M * is_wrong_floor).mean())
            candidates.append(_Candidate(KernelRegression(positions, encoding, fingerprints, gamma), estimates, loss_m))
        return candidates[select_widest_near_best([candidate.loss_m for candidate in candidates])]

    def _calibrate(self, candidate: _Candidate) -> Calibration:
        step_m = self._compute_step_m(len(candidate.estimator.fingerprints))
        fit = FitResult(candidate.estimator, self._bounds_m, candidate.estimates, "", BANDWIDTH_PER_STEP * step_m)
        scans_dbm = self._validation_dbm
        result = calibration.calibrate_from_validation(
            fit, self._validation_positions, np.arange(len(scans_dbm)), scans_dbm, scans_dbm
        )
        return result if self._source == "trajectories" else widen_initial_calibration(result)

    def _assemble_model(self, candidate: _Candidate) -> Model:
        """Return the model in site coordinates. Its survey summary holds the dense map, for recalibration."""
        dense_map = self._map
        site = dense_map.site
        rssi_dbm = RSSI_DBM_BY_CODE[encode_rssi(dense_map.expected_dbm)].astype(np.float16)
        rssi_dbm[rssi_dbm < dense_map.sensitivity_dbm] = np.nan
        summary = SurveySummary(site.anchor_names, dense_map.grid.cells, rssi_dbm, site.layout.anchors_m)
        fingerprints = candidate.estimator.fingerprints
        return Model(
            "auto",
            site.anchor_names,
            site.floors,
            self._bounds_m + site.origin_m,
            pipeline.translate_positions(candidate.estimator, site.origin_m),
            self._calibrate(candidate),
            uses_motion_prior=True,
            survey=pipeline.translate_positions(summary, site.origin_m),
            settings=f"{SOURCE_DESCRIPTIONS[self._source]}: {len(fingerprints)} sparse fingerprints, "
            f"{np.count_nonzero(fingerprints):,} entries, {dense_map.noise_db:.1f} dB of noise",
            map_source=self._source,
        )

    def build_model(self, max_bytes: int) -> Model:
        """Return the most accurate model of at most `max_bytes`. Raises RadiofixError if none fits."""
        min_count = _MIN_FINGERPRINTS_PER_ANCHOR * len(self._map.site.anchor_names)
        max_count = min(MAX_FINGERPRINT_COUNT, self._map.grid.cell_count)

        def estimate_fingerprint_count(entry_count: int) -> float:
            count = (max_bytes - _FIXED_BYTES) / (_FINGERPRINT_BYTES + _ENTRY_BYTES * entry_count)
            return min(max(count, min_count), max_count)

        candidates = {
            (entry_count, power): self._build_lattice_candidate(
                estimate_fingerprint_count(entry_count), entry_count, power
            )
            for entry_count, power in itertools.product(_CANDIDATE_ENTRY_COUNTS, _CANDIDATE_POWERS)
        }
        (entry_count, power), candidate = min(candidates.items(), key=lambda item: item[1].loss_m)
        fingerprint_count = estimate_fingerprint_count(entry_count)
        while True:
            model = self._assemble_model(candidate)
            size_bytes = size_budget.compute_bundle_bytes(generate_program(model))
            if size_bytes <= max_bytes or fingerprint_count <= min_count:
                size_budget.check_size(size_bytes, max_bytes)
                return model
            fingerprint_count = max(fingerprint_count * _SHRINK_MARGIN * max_bytes / size_bytes, min_count)
            candidate = self._build_lattice_candidate(fingerprint_count, entry_count, power)

    def rebuild_model(self, previous: Model) -> Model:
        """Return a model with the positions and the encoding of `previous`, and no more than its size."""
        estimator = previous.estimator
        assert isinstance(estimator, KernelRegression)
        site = self._map.site
        points = estimator.reference_points
        lattice = site.to_local_points(points.xyz_m, np.array(previous.floors)[points.floor])
        max_bytes = size_budget.compute_bundle_bytes(generate_program(previous))
        entry_count = int(np.count_nonzero(estimator.fingerprints))
        while True:
            model = self._assemble_model(self._build_candidate(lattice, entry_count, estimator.encoding))
            excess_bytes = size_budget.compute_bundle_bytes(generate_program(model)) - max_bytes
            if excess_bytes <= 0:
                return model
            entry_count -= excess_bytes // sparse_map.ENTRY_BYTES + sparse_map.PRUNING_MARGIN_ENTRIES
            if entry_count < len(lattice.floor):
                size_budget.check_size(max_bytes + excess_bytes, max_bytes)
