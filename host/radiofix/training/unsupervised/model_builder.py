"""Samples a fitted map on a lattice of fingerprints, and calibrates the resulting model on synthetic scans."""

from dataclasses import replace

import numpy as np

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import Array, Calibration, MapSource, Model, RadioMap

from ...tracking import float_estimators
from .. import calibration, pipeline, site_area, size_budget
from .. import reference_points as geometry
from ..data import FitResult
from ..noise_model import NoiseModel
from ..radio_map import BANDWIDTH_PER_STEP, STEP_PER_ERROR
from .censoring import estimate_sensitivity_dbm
from .map_fitting import FittedMap
from .state_grid import PositionPosterior
from .trajectories import Trajectories

SOURCE_DESCRIPTIONS: dict[MapSource, str] = {
    "anchor_positions": "an initial map, from the anchors' positions",
    "anchor_links": "an initial map, from the anchors' positions and the RSSI between them",
    "trajectories": "a map learned from trajectories",
}

# The prior of an initial map, which has no trajectories.
_UNKNOWN_GAIN_STD_DB = 12.0  # between radios and their settings; link RSSI halves it
_UNKNOWN_SHADOWING_STD_DB = 5.0
_FADING_STD_DB = 3.5
INITIAL_NOISE_DB = float(np.hypot(_UNKNOWN_SHADOWING_STD_DB, _FADING_STD_DB))
DEFAULT_SENSITIVITY_DBM = -97.0
# Its errors come from unknown walls. They repeat from scan to scan, which synthetic noise does not show.
_INITIAL_MAP_STD_PER_ERROR = 0.6
_INITIAL_ERROR_FACTOR = 1.5

_UNVISITED_STD_DB = 3.5
_SURVEY_POINT_RADIUS_M = 2  # cells this close to a surveyed point count as visited
_SURVEY_POINT_OCCUPANCY = 10

# For a route that waypoints determine.
_KNOWN_ROUTE_STEP_PER_ERROR = 0.45  # its shadowing has finer detail
_OFF_ROUTE_PRIOR_NATS = 1.5  # tags move where the user walked; half of a survey's, since they rest elsewhere
_OFF_ROUTE_RAMP_STEPS = (0.5, 1.5)  # distances from the route at which that cost begins, and is reached

# Synthetic scans calibrate the model.
_SYNTHETIC_SCAN_COUNT = 1500
_SYNTHETIC_LOSS_PROBABILITY = 0.03
_MAX_SENSITIVITY_DBM = -88.0  # on a small site, the weakest reading is well above the sensitivity
DISTORTION_NOISE_FACTOR = 1.25  # a learned map is slightly distorted, which its own residuals cannot show
_MAX_INDEPENDENT_RESIDUAL_COUNT = 400

_STEP_GROWTH = 1.15
_MIN_FINGERPRINTS_PER_FLOOR = 4


def synthesise_scans(
    expected_dbm: Array, noise_db: float | Array, sensitivity_dbm: float, rng: np.random.Generator
) -> Array:
    """Return a scan for each row of `expected_dbm`, with noise and lost readings. The strongest is never lost."""
    rssi_dbm: Array = rng.normal(expected_dbm, noise_db)
    is_lost = (rssi_dbm < sensitivity_dbm) | (rng.random(rssi_dbm.shape) < _SYNTHETIC_LOSS_PROBABILITY)
    is_lost[np.arange(len(is_lost)), rssi_dbm.argmax(axis=1)] = False
    rssi_dbm[is_lost] = np.nan
    return rssi_dbm.astype(np.float32)


def _widen_radius(base: Calibration, unresolved_m: float) -> Calibration:
    """Return `base` with a radius of at least `unresolved_m`, which no number of scans reduces."""
    deviation_m = unresolved_m / base.radius_scale
    return replace(
        base,
        map_std_m=max(base.map_std_m, deviation_m),
        stationary_std_m=max(base.stationary_std_m, deviation_m),
        error_m=max(base.error_m, unresolved_m / 2),
    )


def widen_initial_calibration(synthetic: Calibration) -> Calibration:
    """Return the calibration from `synthetic` scans, with the errors that an initial map adds to them."""
    return replace(
        synthetic,
        error_m=_INITIAL_ERROR_FACTOR * synthetic.error_m,
        map_std_m=_INITIAL_MAP_STD_PER_ERROR * synthetic.error_m,
        strongest_rssi_range_dbm=Calibration.strongest_rssi_range_dbm,  # the default accepts any reading
    )


def _draw_scans(fitted: FittedMap, trajectories: Trajectories, rng: np.random.Generator) -> tuple[Array, Array, float]:
    """Return scans from which to estimate the noise, the cell of each, and the receivers' sensitivity in dBm.

    The cells are drawn from the posterior. Without one, the scans are synthetic.
    """
    cell_count = fitted.site.grid.cell_count
    if not fitted.posterior:
        cell_index = rng.integers(cell_count, size=_SYNTHETIC_SCAN_COUNT)
        expected_dbm = fitted.estimate.expected_dbm[cell_index]
        rssi_dbm = synthesise_scans(expected_dbm, INITIAL_NOISE_DB, DEFAULT_SENSITIVITY_DBM, rng)
        return rssi_dbm, cell_index, DEFAULT_SENSITIVITY_DBM
    is_below_draw = fitted.posterior.probabilities.cumsum(axis=1) < rng.random((len(trajectories), 1))
    cell_index = is_below_draw.sum(axis=1).clip(max=cell_count - 1)
    sensitivity_dbm = min(estimate_sensitivity_dbm(trajectories.rssi_dbm), _MAX_SENSITIVITY_DBM)
    return trajectories.rssi_dbm, cell_index, sensitivity_dbm


class ModelBuilder:
    """Builds the model of a map that was fitted to `trajectories`."""

    def __init__(self, fitted: FittedMap, trajectories: Trajectories) -> None:
        self._site = site = fitted.site
        self._fitted = fitted
        rng = np.random.default_rng(0)
        expected_dbm = fitted.estimate.expected_dbm
        rssi_dbm, cell_index, sensitivity_dbm = _draw_scans(fitted, trajectories, rng)
        has_reading = np.isfinite(rssi_dbm).any(axis=1)
        rssi_dbm = rssi_dbm[has_reading]
        is_absent = np.zeros(rssi_dbm.shape, bool)
        self._noise = NoiseModel.fit(
            rssi_dbm, expected_dbm[cell_index[has_reading]], is_absent, _MAX_INDEPENDENT_RESIDUAL_COUNT
        )
        cell_index = rng.integers(site.grid.cell_count, size=_SYNTHETIC_SCAN_COUNT)
        self._scan_noise_db = self._noise.noise_db * (DISTORTION_NOISE_FACTOR if fitted.posterior else 1)
        self._sensitivity_dbm = sensitivity_dbm
        self._validation_positions = geometry.select_rows(site.grid.cells, cell_index)
        self._validation_dbm = synthesise_scans(expected_dbm[cell_index], self._scan_noise_db, sensitivity_dbm, rng)
        self._all_dbm = np.r_[rssi_dbm, self._validation_dbm]

    def _compute_cell_uncertainty(self, posterior: PositionPosterior) -> Array:
        """Return a value for each cell that falls from 1 towards 0 with the number of scans in its cluster."""
        grid = self._site.grid
        occupancy: Array = grid.cluster_membership @ (posterior.occupancy @ grid.cluster_membership)
        if self._site.surveyed:
            distances_m = geometry.compute_nearest_distances_m(grid.cells, self._site.surveyed.positions)
            occupancy = occupancy + _SURVEY_POINT_OCCUPANCY * (distances_m < _SURVEY_POINT_RADIUS_M)
        return 1 / (1 + occupancy) ** 2

    def _build_radio_map(self, step_m: float) -> RadioMap:
        site = self._site
        posterior = self._fitted.posterior
        # A weighted mean of fingerprints lies inside the outermost ones, so half a step more puts those on the walls.
        areas = site_area.extend_to_rectangles(site.areas, site.layout, step_m / 2) if posterior else site.areas
        positions = all_positions = site_area.build_lattice(areas, step_m)
        if posterior or site.links:  # otherwise the gain is unknown, and a weak scan need not be from outside
            all_positions = geometry.concatenate_positions(positions, site_area.build_outside_points(positions))
        expected_dbm = self._fitted.estimate.predict_rssi_dbm(site.layout, all_positions, step_m)
        if not posterior:
            gain_offset_std_db = _UNKNOWN_GAIN_STD_DB / 2 if site.links else _UNKNOWN_GAIN_STD_DB
            return replace(self._noise.build_radio_map(positions, expected_dbm), gain_offset_std_db=gain_offset_std_db)
        uncertainty = self._compute_cell_uncertainty(posterior)[site.grid.find_nearest_cells(positions)]
        prior_nats = None
        if self._fitted.route:
            distances_m = geometry.compute_nearest_distances_m(positions, self._fitted.route)
            prior_nats = np.interp(distances_m / step_m, _OFF_ROUTE_RAMP_STEPS, (0, _OFF_ROUTE_PRIOR_NATS))
        return self._noise.build_radio_map(
            positions,
            expected_dbm,
            prior_nats=prior_nats,
            uncertainty=uncertainty,
            uncertainty_std_db=_UNVISITED_STD_DB,
        )

    def _locate_validation_scans(self, radio_map: RadioMap) -> float_estimators.PositionEstimates:
        bounds_m = geometry.compute_bounds_m(radio_map.reference_points.xyz_m)
        return float_estimators.estimate_positions(radio_map, self._validation_dbm, bounds_m)

    def _estimate_floor_error_m(self, radio_map: RadioMap, posterior: PositionPosterior) -> float:
        """Return the mean error of one scan over whole floors, with shadowing that is unknown where no tag went."""
        site = self._site
        lattice = site_area.build_lattice(site.compute_rectangles(), site.grid.step_m)
        rng = np.random.default_rng(0)
        rows = rng.integers(len(lattice.floor), size=_SYNTHETIC_SCAN_COUNT)
        expected_dbm = self._fitted.estimate.predict_rssi_dbm(site.layout, lattice, 0)
        uncertainty = self._compute_cell_uncertainty(posterior)[site.grid.find_nearest_cells(lattice)]
        noise_db: Array = np.sqrt(self._scan_noise_db**2 + uncertainty[rows, None] * _UNVISITED_STD_DB**2)
        rssi_dbm = synthesise_scans(expected_dbm[rows], noise_db, self._sensitivity_dbm, rng)
        bounds_m = geometry.compute_bounds_m(radio_map.reference_points.xyz_m)
        estimates = float_estimators.estimate_positions(radio_map, rssi_dbm, bounds_m)
        return float(geometry.compute_horizontal_distances_m(estimates.xyz_m, lattice.xyz_m[rows]).mean())

    def _calibrate(self, radio_map: RadioMap, bounds_m: Array, step_m: float) -> Calibration:
        estimates = self._locate_validation_scans(radio_map)
        fit = FitResult(radio_map, bounds_m, estimates, "", BANDWIDTH_PER_STEP * step_m, self._noise.mean_reading_nats)
        result = calibration.calibrate_from_validation(
            fit, self._validation_positions, np.arange(_SYNTHETIC_SCAN_COUNT), self._validation_dbm, self._all_dbm
        )
        if posterior := self._fitted.posterior:
            error_m = self._estimate_floor_error_m(radio_map, posterior)
            return replace(result, error_m=error_m, floor_error_ratio=max(error_m / result.error_m, 1.0))
        return widen_initial_calibration(result)

    def build_model(self, unresolved_m: float, max_bytes: int) -> Model:
        """Return a model with a radius of at least `unresolved_m`. Raises RadiofixError if none fits `max_bytes`."""
        site = self._site
        source: MapSource = "anchor_links" if site.links else "anchor_positions"
        if self._fitted.posterior:
            source = "trajectories"
        pilot_estimates = self._locate_validation_scans(self._build_radio_map(site.grid.step_m))
        errors_m = geometry.compute_horizontal_distances_m(pilot_estimates.xyz_m, self._validation_positions.xyz_m)
        step_per_error = _KNOWN_ROUTE_STEP_PER_ERROR if self._fitted.route else STEP_PER_ERROR
        step_m = max(step_per_error * errors_m.mean(), site.grid.step_m)
        while True:
            radio_map = self._build_radio_map(step_m)
            fingerprint_count = len(radio_map.rssi_dbm)
            bounds_m = geometry.compute_bounds_m(radio_map.reference_points.xyz_m)
            model = Model(
                "auto",
                site.anchor_names,
                site.floors,
                bounds_m + site.origin_m,
                pipeline.translate_positions(radio_map, site.origin_m),
                _widen_radius(self._calibrate(radio_map, bounds_m, step_m), unresolved_m),
                uses_motion_prior=True,
                settings=f"{SOURCE_DESCRIPTIONS[source]}: {fingerprint_count} fingerprints, "
                f"exponent {self._fitted.estimate.path_loss.exponent:.1f}, {self._noise.noise_db:.1f} dB of noise",
                map_source=source,
            )
            size_bytes = size_budget.compute_bundle_bytes(generate_program(model))
            if size_bytes <= max_bytes or fingerprint_count <= _MIN_FINGERPRINTS_PER_FLOOR * len(site.floors):
                size_budget.check_size(size_bytes, max_bytes)
                return model
            step_m *= _STEP_GROWTH
