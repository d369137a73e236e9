"""The default for few anchors: a probabilistic radio map, interpolated from the survey by a Gaussian process."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array, RadioMap, ReferencePoints

from ..tracking import float_estimators
from ..tracking.float_estimators import PositionEstimates
from . import floor_error, site_area, size_budget
from . import reference_points as geometry
from .data import (
    EARLY_STOP_LOSS_RATIO,
    FitResult,
    SimulatedErrors,
    TrainingData,
    compute_detection_rates,
    compute_group_means,
    select_widest_near_best,
)
from .noise_model import NoiseModel
from .propagation import (
    AnchorLayout,
    PathLossModel,
    QueryCells,
    ShadowingKernel,
    ShadowingProcess,
    estimate_anchor_positions,
)

# Fingerprints closer than this fraction of the error, or of the survey's spacing, cost time and gain no accuracy.
STEP_PER_ERROR = 0.7
BANDWIDTH_PER_STEP = 0.4
MAX_FINGERPRINT_COUNT = 2000
MARGIN_M = 1.0  # around the outermost anchors and reference points
UNSURVEYED_PRIOR_NATS = 3.0  # people survey where tags go, so other positions are about 20 times less likely
_CANDIDATE_TEMPERATURES = (0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0, 4.5, 7.0)
_MAX_PILOT_FINGERPRINT_COUNT = 500  # in the map that only estimates the error
_STEP_GROWTH = 1.08
_FINGERPRINT_OVERHEAD_BYTES = 12  # in the table, besides one byte for each anchor

# More anchors than this, mostly at unknown positions, are third-party access points that do not outline the site.
_MAX_DEDICATED_ANCHOR_COUNT = 16
_MANY_ANCHORS_FINGERPRINTS_PER_POINT = 0.8  # long fingerprints are costly, and a map finer than the survey gains little

# Fingerprints that fill the unsurveyed part of the site.
_FILL_PER_SURVEYED_FINGERPRINT = 3
_MIN_FILL_LIMIT = 150
_MIN_FILL_STEP_M = 0.8  # without measurements, a map has no finer detail
_UNCERTAINTY_RAMP_SPACINGS = (1.0, 2.5)  # distances from the nearest reference point at which it is 0 and 1
_MIN_UNCERTAINTY_STD_DB = 1.5

# Imputation of an anchor that was never detected at a reference point.
_IMPUTATION_NEIGHBOUR_COUNT = 6
_MAX_NEIGHBOUR_SPACINGS = 10
_RELIABLE_DETECTION_RATE = 0.5
_NOISE_FLOOR_QUANTILE = 0.02
_NOISE_FLOOR_MARGIN_DB = 2
_CERTAIN_DETECTION_MARGIN_DB = 12.0  # above the noise floor
_RANKING_MISSING_DBM = -100  # replaces a non-detection when anchors are ranked

_MAX_PEAK_DB = 10.0  # above a reference point's mean; fading does not reach it, and an outlier would dominate the power
_MIN_KERNEL_FIT_COVERAGE = 0.9  # fraction of reference points at which an anchor has a mean, unless most have fewer
_INDEPENDENT_RESIDUALS_PER_MEAN = 2


def compute_local_means_dbm(point_index: Array, rssi_dbm: Array) -> Array:
    """Return each anchor's local mean (reference points x anchors), or NaN where it was never detected.

    Readings are averaged as powers, since a mean in dB follows deep fades, which a neighbouring position does not
    share. The survey's average excess over the mean in dB is then subtracted, so that residuals have a mean of zero.
    """
    means_dbm = compute_group_means(point_index, rssi_dbm).astype(np.float64)
    deviations_db: Array = (rssi_dbm - means_dbm[point_index]).clip(max=_MAX_PEAK_DB)
    excesses_db: Array = 10 * np.log10(compute_group_means(point_index, 10 ** (deviations_db / 10)))
    # The expected excess is proportional to the sample variance, which is 1 - 1 / n of the variance for n readings.
    reading_counts: Array = compute_detection_rates(point_index, rssi_dbm) * np.bincount(point_index)[:, None]
    variance_fractions: Array = 1 - 1 / reading_counts.round().clip(min=1)
    typical_excess_db = np.nansum(excesses_db) / max(variance_fractions.sum(), 1)
    return np.asarray(means_dbm + excesses_db - typical_excess_db * variance_fractions)


def _compute_mean_rssi_dbm(data: TrainingData, layout: AnchorLayout) -> Array:
    """Return the mean RSSI (reference points x anchors), imputed where an anchor was never detected.

    The imputed value goes from the noise floor to the neighbours' mean as their detection rate rises. It is NaN where
    the anchor was absent, or was probably switched off because the path-loss model predicts a strong signal.
    """
    means_dbm = compute_local_means_dbm(data.point_index, data.rssi_dbm)
    detection_rates = compute_detection_rates(data.point_index, data.rssi_dbm)
    coordinates = geometry.to_coordinates(data.reference_points)
    neighbour_count = min(_IMPUTATION_NEIGHBOUR_COUNT, len(coordinates))
    distances_m, neighbours = KDTree(coordinates).query(coordinates, neighbour_count)
    is_near = distances_m < _MAX_NEIGHBOUR_SPACINGS * data.spacing_m
    weights: Array = detection_rates[neighbours] * is_near[..., None]  # points x neighbours x anchors
    weighted_sums_dbm: Array = (weights * np.nan_to_num(means_dbm[neighbours])).sum(axis=1)
    neighbour_means_dbm = weighted_sums_dbm / weights.sum(axis=1).clip(min=1e-9)
    confidence = (weights.mean(axis=1) / _RELIABLE_DETECTION_RATE).clip(max=1)
    noise_floor_dbm = np.nanquantile(data.rssi_dbm, _NOISE_FLOOR_QUANTILE) - _NOISE_FLOOR_MARGIN_DB
    imputed_dbm = confidence * neighbour_means_dbm + (1 - confidence) * noise_floor_dbm

    loss_terms = layout.compute_loss_terms(data.reference_points)
    predicted_dbm = PathLossModel.fit(loss_terms, means_dbm).predict_rssi_dbm(loss_terms)
    is_strong = predicted_dbm > noise_floor_dbm + _CERTAIN_DETECTION_MARGIN_DB
    was_off = is_strong & np.isfinite(data.anchors_m[:, 0]) & (confidence < 1)
    was_absent = compute_group_means(data.point_index, data.is_absent.astype(float)) == 1
    needs_imputation = np.isnan(means_dbm) & ~(was_absent | was_off)
    return np.where(needs_imputation, imputed_dbm, means_dbm)


class _RadioMapBuilder:
    """Builds radio maps from any subset of the reference points, with one shadowing kernel and one noise model."""

    def __init__(self, data: TrainingData, unperturbed_dbm: Array) -> None:
        self._data = data
        positioned_fraction = float(np.isfinite(data.anchors_m[:, 0]).mean())
        self.has_dedicated_anchors = len(data.anchor_names) <= _MAX_DEDICATED_ANCHOR_COUNT or positioned_fraction > 0.5
        layout = AnchorLayout(data.anchors_m, data.anchor_floor, data.rooms, data.structure, data.relative_heights_m)
        self._means_dbm = _compute_mean_rssi_dbm(data, layout)
        if self.has_dedicated_anchors:
            layout = estimate_anchor_positions(layout, data.reference_points, self._means_dbm)
        self._loss_terms = layout.compute_loss_terms(data.reference_points)
        self._process = self._fit_process(layout)
        self._fit_fold_cached = cache(self._fit_fold)
        self.noise = self._fit_noise(unperturbed_dbm)

    def _fit_process(self, layout: AnchorLayout) -> ShadowingProcess:
        data = self._data
        path_loss = PathLossModel.fit(self._loss_terms, self._means_dbm)
        residuals_db = np.nan_to_num(self._means_dbm - path_loss.predict_rssi_dbm(self._loss_terms))
        coverage: Array = np.isfinite(self._means_dbm).mean(axis=0)
        is_well_covered = coverage >= min(float(np.median(coverage)), _MIN_KERNEL_FIT_COVERAGE)
        scan_counts = np.bincount(data.point_index)
        bearing_features = layout.compute_bearing_features(data.reference_points)[is_well_covered]
        kernel = ShadowingKernel.fit(
            data.reference_points, residuals_db[:, is_well_covered], bearing_features, scan_counts, data.spacing_m
        )
        return ShadowingProcess(layout, data.reference_points, scan_counts, kernel)

    def _fit_noise(self, unperturbed_dbm: Array) -> NoiseModel:
        data = self._data
        expected_dbm = np.empty_like(unperturbed_dbm)
        for training_mask, rows in data.iterate_folds():
            cells = self._process.build_query_cells(geometry.select_rows(data.validation_positions, rows))
            expected_dbm[rows] = self._predict_rssi_dbm(training_mask, cells)
        independent_count = _INDEPENDENT_RESIDUALS_PER_MEAN * self._means_dbm.size
        return NoiseModel.fit(unperturbed_dbm, expected_dbm, data.is_absent[data.validation_rows], independent_count)

    def _fit_fold(self, training_mask_bytes: bytes) -> tuple[PathLossModel, Array]:
        """Return the path-loss model and the shadowing weights. The mask is bytes so that it can be a cache key."""
        training_mask = np.frombuffer(training_mask_bytes, bool)
        means_dbm = np.where(training_mask[:, None], self._means_dbm, np.nan)
        path_loss = PathLossModel.fit(self._loss_terms, means_dbm)
        return path_loss, self._process.solve_weights(means_dbm - path_loss.predict_rssi_dbm(self._loss_terms))

    def _predict_rssi_dbm(self, training_mask: Array, cells: QueryCells) -> Array:
        return cells.predict_rssi_dbm(*self._fit_fold_cached(training_mask.tobytes()))

    def build_surveyed_cells(self, step_m: float, max_count: int) -> QueryCells:
        """Return cells over the surveyed area, with `step_m` increased until there are at most `max_count`."""
        max_count = max(max_count, len(self._data.floors))
        while len((positions := geometry.cover_surveyed_area(self._data.reference_points, step_m)).floor) > max_count:
            step_m *= _STEP_GROWTH
        return self._process.build_query_cells(positions, max(step_m, geometry.compute_spacing_m(positions)))

    def cross_validate(self, cells: QueryCells, validation_dbm: Array, temperature: float = 1.0) -> PositionEstimates:
        """Return the held-out estimate of each validation scan by a radio map on `cells`."""

        def estimate_fold(training_mask: Array, rows: Array) -> PositionEstimates:
            expected_dbm = self._predict_rssi_dbm(training_mask, cells)
            radio_map = self.noise.build_radio_map(cells.positions, expected_dbm, temperature)
            return float_estimators.estimate_positions(radio_map, validation_dbm[rows], self._data.bounds_m)

        return self._data.estimate_held_out(estimate_fold)

    def simulate_errors(self, cells: QueryCells, radio_map: RadioMap) -> SimulatedErrors | None:
        """Return the errors over the surveyed `cells` and over the site, or None if no dedicated anchors outline it."""
        if not self.has_dedicated_anchors:
            return None
        data, process = self._data, self._process
        areas = site_area.compute_floor_areas(
            process.layout, data.reference_points, len(data.floors), data.spacing_m / 2
        )
        surveyed_areas = site_area.compute_surveyed_areas(cells.positions, len(data.floors), cells.step_m)
        # The noise already includes the variance between reference points.
        between_points = floor_error.build_test_positions(surveyed_areas, radio_map)
        surveyed_variance_db2 = np.median(process.compute_posterior_variance_db2(between_points))

        def predict_rssi(positions: ReferencePoints) -> tuple[Array, Array]:
            means_dbm = self._predict_rssi_dbm(data.full_training_mask, process.build_query_cells(positions))
            return means_dbm, (process.compute_posterior_variance_db2(positions) - surveyed_variance_db2).clip(min=0)

        surveyed_dbm = radio_map.rssi_dbm[: len(cells)]
        surveyed_map = self.noise.build_radio_map(cells.positions, surveyed_dbm, radio_map.temperature)
        surveyed_errors_m = floor_error.simulate_floor_errors_m(surveyed_map, self.noise, predict_rssi, surveyed_areas)
        floor_errors_m = floor_error.simulate_floor_errors_m(radio_map, self.noise, predict_rssi, areas)
        return SimulatedErrors(float(surveyed_errors_m.mean()), float(floor_errors_m.mean()))

    def build_site_map(self, cells: QueryCells, temperature: float, max_fill_count: int) -> RadioMap:
        """Return a map on `cells` and, with dedicated anchors, on the rest of the site and on points outside it."""
        data = self._data
        process = self._process
        positions = all_positions = cells.positions
        if self.has_dedicated_anchors:
            margin_m = max(cells.step_m * 2 / 3, MARGIN_M)
            areas = site_area.compute_floor_areas(process.layout, data.reference_points, len(data.floors), margin_m)
            areas = site_area.extend_to_rectangles(areas, process.layout)
            positions = site_area.fill_gaps(positions, areas, max(cells.step_m, _MIN_FILL_STEP_M), max_fill_count)
            all_positions = geometry.concatenate_positions(positions, site_area.build_outside_points(positions))
        all_cells = process.build_query_cells(all_positions, cells.step_m)
        distances_m = geometry.compute_nearest_distances_m(positions, data.reference_points)
        is_unsurveyed = np.arange(len(distances_m)) >= len(cells)
        surveyed_variance_db2 = np.median(process.compute_posterior_variance_db2(cells.positions))
        added_variance_db2 = process.kernel.signal_variance_db2 - surveyed_variance_db2
        radio_map = self.noise.build_radio_map(
            positions,
            self._predict_rssi_dbm(data.full_training_mask, all_cells),
            temperature,
            prior_nats=UNSURVEYED_PRIOR_NATS * is_unsurveyed,
            uncertainty=np.interp(distances_m / max(data.spacing_m, cells.step_m), _UNCERTAINTY_RAMP_SPACINGS, (0, 1)),
            uncertainty_std_db=max(added_variance_db2, _MIN_UNCERTAINTY_STD_DB**2) ** 0.5,
        )
        # Third-party access points do not fail together, so many non-detections indicate an unsurveyed position.
        return replace(radio_map, tolerates_missing_anchors=self.has_dedicated_anchors)


def select_informative_anchors(data: TrainingData, max_count: int) -> Array:
    """Return a mask of up to `max_count` anchors whose mean RSSI varies most between reference points."""
    means_dbm = compute_group_means(data.point_index, np.nan_to_num(data.rssi_dbm, nan=_RANKING_MISSING_DBM))
    ranks: Array = np.argsort(-means_dbm.std(axis=0), kind="stable").argsort()
    return ranks < max_count


def _select_cells(builder: _RadioMapBuilder, data: TrainingData, unperturbed_dbm: Array) -> QueryCells:
    """Return cells over the surveyed area whose step suits the error of a fine pilot map."""
    pilot_cells = builder.build_surveyed_cells(data.spacing_m / 2, _MAX_PILOT_FINGERPRINT_COUNT)
    error_m = float(data.compute_errors_m(builder.cross_validate(pilot_cells, unperturbed_dbm)).mean())
    cells = builder.build_surveyed_cells(STEP_PER_ERROR * max(error_m, data.spacing_m), MAX_FINGERPRINT_COUNT)
    if not builder.has_dedicated_anchors and len(cells) > data.point_count:
        max_count = round(_MANY_ANCHORS_FINGERPRINTS_PER_POINT * data.point_count)
        return builder.build_surveyed_cells(cells.step_m, max_count)
    return cells


def _select_temperature(
    builder: _RadioMapBuilder, data: TrainingData, cells: QueryCells, unperturbed_dbm: Array
) -> float:
    losses_m: list[float] = []
    for temperature in _CANDIDATE_TEMPERATURES:
        losses_m.append(data.compute_loss_m(builder.cross_validate(cells, unperturbed_dbm, temperature)))
        if losses_m[-1] > EARLY_STOP_LOSS_RATIO * min(losses_m):
            break
    return _CANDIDATE_TEMPERATURES[select_widest_near_best(losses_m)]


def fit_radio_map(data: TrainingData, unperturbed_dbm: Array, max_bytes: int) -> FitResult:
    """Fit a radio map, and remove fingerprints until it fits in `max_bytes` or cannot be smaller.

    Hyperparameters are chosen on `unperturbed_dbm`, the validation scans as they were recorded. The reported errors
    are those of `data.validation_dbm`.
    """
    builder = _RadioMapBuilder(data, unperturbed_dbm)
    cells = unlimited_cells = _select_cells(builder, data, unperturbed_dbm)
    temperature = _select_temperature(builder, data, cells, unperturbed_dbm)
    max_fill_count = min(max(_FILL_PER_SURVEYED_FINGERPRINT * len(cells), _MIN_FILL_LIMIT), MAX_FINGERPRINT_COUNT // 2)
    fill_count = max_fill_count
    while True:
        radio_map = builder.build_site_map(cells, temperature, fill_count)
        bounds_m = site_area.extend_bounds(radio_map.reference_points, data.bounds_m)
        program = size_budget.generate_draft(data, radio_map, bounds_m, uses_motion_prior=True)
        excess_bytes = len(program.table) - size_budget.compute_max_table_bytes(data, program, max_bytes)
        if excess_bytes <= 0 or len(cells) <= 2 * len(data.floors):
            break
        total_count = len(radio_map.rssi_dbm)
        fingerprint_bytes = len(data.anchor_names) + _FINGERPRINT_OVERHEAD_BYTES
        target_count = max(total_count - 1 - excess_bytes // fingerprint_bytes, 0)
        # The unsurveyed part is reduced first, down to a third of the map.
        fill_count = min(total_count - len(cells), max(target_count - len(cells), target_count // 3))
        if target_count - fill_count < len(cells):
            cells = builder.build_surveyed_cells(cells.step_m, target_count - fill_count)

    held_out = builder.cross_validate(cells, data.validation_dbm, temperature)
    size_note = ""
    if cells is not unlimited_cells:
        unlimited_held_out = builder.cross_validate(unlimited_cells, data.validation_dbm, temperature)
        size_note = size_budget.describe_size_penalty(data, held_out, unlimited_held_out)
    elif fill_count < max_fill_count:
        size_note = "The size limit reduces the resolution of the unsurveyed part of the map"
    return FitResult(
        radio_map,
        bounds_m,
        held_out,
        f"a radio map: {len(radio_map.rssi_dbm)} fingerprints, {builder.noise.noise_db:.1f} dB of noise",
        bandwidth_m=BANDWIDTH_PER_STEP * cells.step_m,
        mean_reading_nats=builder.noise.mean_reading_nats / temperature,
        size_note=size_note,
        is_within_limit=excess_bytes <= 0,
        unperturbed_held_out=builder.cross_validate(cells, unperturbed_dbm, temperature),
        simulated_errors=builder.simulate_errors(cells, radio_map),
    )
