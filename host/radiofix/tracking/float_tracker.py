"""The floating-point reference of the whole kernel, stage by stage. It also tracks the host-only methods."""

import copy
import math
from typing import NamedTuple

import numpy as np

from radiofix_codegen.generate import NODE_FILTERS, flags_single_anchor, get_floor_time_constant_s, has_correlated_error
from radiofix_codegen.layouts.radio_map import compute_stuck_inflation
from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.filter_constants import Tolerance
from radiofix_codegen.model.model_types import (
    RSSI_DBM_BY_CODE,
    Array,
    KernelRegression,
    Model,
    Network,
    RadioMap,
    encode_rssi,
)
from radiofix_node.positioning.kernel_runner import COASTING, DOUBTFUL, OK, OUTSIDE, UNKNOWN

from . import float_estimators
from .float_estimators import PositionEstimates
from .float_radio_map import RadioMapState

_INITIAL_STATIONARY_S = 0.001  # the kernel starts the count at 1 ms, since zero means that there is no mean yet
_STATIONARY_MEAN_ROUNDING_S = 0.004  # the mean rounding in the kernel's divisor


class FloatFix(NamedTuple):
    """A fix, with its fields in the order of the kernel's result words."""

    x_m: float
    y_m: float
    z_m: float
    floor: int
    radius_m: float
    stationary_s: float
    status: int


KERNEL_UNIT_SCALES = np.array(FloatFix(x_m=100, y_m=100, z_m=100, floor=1, radius_m=100, stationary_s=1000, status=1))


class _Measurement(NamedTuple):
    xyz_m: Array
    variance_m2: float
    floor_weights: Array
    is_ok: bool


class FloatTracker:
    """Tracks one tag, a scan at a time."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.filter = NODE_FILTERS[model.filter.kind].create_reference(model)
        self._map_state = RadioMapState(model.estimator) if isinstance(model.estimator, RadioMap) else None
        self._flags_single_anchor = not self._map_state and flags_single_anchor(model)
        self._is_tracking = False
        self.z_m = 0.0
        self._excess_cost_sum_nats = 0.0
        self._floor_index = 0
        self._floor_probabilities: Array = np.zeros(len(model.floors))
        self._time_until_resident_s = 0.0
        self._stationary_s = 0.0
        self._stationary_mean_m: Array = np.zeros(2)
        self._recent_mean_m: Array = np.zeros(2)
        # The measurement stage sets these for the current fix.
        self._extra_variance_m2 = 0.0
        self._inflation = 0.0
        self._doubt_flags = 0

    @property
    def _is_stationary(self) -> bool:
        return bool(self._stationary_s >= filter_constants.STATIONARY_AFTER_S)

    @property
    def floor(self) -> int:
        """The floor of the last fix with readings."""
        return self.model.floors[self._floor_index]

    def measure_near(
        self, model: Model, rssi_dbm: Array, xy_m: Array, variance_m2: float
    ) -> tuple[Array, float] | None:
        """Return the scan's posterior mean and variance for another prediction, or None if nothing there matches.

        `model` supplies the gate, and must use a motion prior. This tracker's state is unchanged.
        """
        probe = copy.copy(self)
        probe.model = model
        probe.filter = copy.copy(self.filter)
        probe.filter.xy_m = xy_m
        probe.filter.variance_m2 = variance_m2
        probe.filter.noise_variance_m2 = 0.0
        probe._map_state = copy.deepcopy(self._map_state, {id(model.estimator): model.estimator})
        probe._is_tracking = True
        probe._excess_cost_sum_nats = 0.0
        measurement = probe._measure(rssi_dbm, -1, None, 0)
        return (measurement.xyz_m[:2], measurement.variance_m2) if probe._is_tracking else None

    def compute_fix(self, rssi_dbm: Array, dt_s: float, estimates: PositionEstimates, row: int) -> FloatFix:
        """Return the fix for a scan, (anchors,), taken `dt_s` after the previous one. A negative `dt_s` resets.

        Row `row` of `estimates` is the scan's independent estimate. A model with a motion prior does not use it.
        """
        model = self.model
        reading_count = int(np.isfinite(rssi_dbm).sum())
        if model.filter.kind == "none":
            dt_s = -1
        if dt_s < 0:
            self._is_tracking = False
            self._stationary_s = 0.0
            self._map_state = self._map_state and RadioMapState(self._map_state.radio_map)
        self._is_tracking = self._is_tracking and self.filter.predict(dt_s, reading_count > 0)
        self._extra_variance_m2 = 0.0
        self._inflation = 0.0
        self._doubt_flags = 0
        if not reading_count and not self._is_tracking:
            self._stationary_s = 0.0
            return FloatFix(0, 0, 0, 0, 0, 0, UNKNOWN)

        status = COASTING
        if reading_count:
            measurement = self._measure(rssi_dbm, dt_s, estimates, row)
            status = OK if measurement.is_ok else DOUBTFUL
            self.z_m = measurement.xyz_m[2]
            if reading_count == 1 and self._flags_single_anchor:
                self._doubt_flags = DOUBTFUL
            self._select_floor(measurement.floor_weights, dt_s)
            if self._is_tracking:
                self.filter.update(measurement.xyz_m[:2], measurement.variance_m2, dt_s)
            else:
                self.filter.initialise(measurement.xyz_m[:2], measurement.variance_m2)
        radius_m = self._compute_radius_m()
        x_m, y_m = self._update_stationarity(dt_s if reading_count else 0.0, radius_m, status)
        self._is_tracking = status != DOUBTFUL
        return FloatFix(x_m, y_m, self.z_m, self.floor, radius_m, self._stationary_s, self._doubt_flags or status)

    def _measure(self, rssi_dbm: Array, dt_s: float, estimates: PositionEstimates | None, row: int) -> _Measurement:
        calibration = self.model.calibration
        if self._map_state and len(stuck_anchors := self._map_state.change_detector.find_stuck_anchors(rssi_dbm)):
            rssi_dbm = rssi_dbm.copy()
            rssi_dbm[stuck_anchors] = np.nan
            self._inflation = compute_stuck_inflation(len(rssi_dbm))
        min_rssi_dbm, max_rssi_dbm = calibration.strongest_rssi_range_dbm
        is_in_range = bool(min_rssi_dbm <= np.nanmax(rssi_dbm) <= max_rssi_dbm)
        if self.model.uses_motion_prior:
            return self._search_map(rssi_dbm, dt_s, is_in_range)
        assert estimates
        floor_weights = np.eye(len(self.model.floors))[estimates.floor[row]]
        if self.model.is_room_classifier and isinstance(self.model.estimator, Network):
            outputs = float_estimators.run_network(self.model.estimator, rssi_dbm[None], self.model.bounds_m)
            floor_weights = outputs[0, -len(floor_weights) :].clip(min=0)
        is_ok = is_in_range and estimates.min_cost_nats[row] <= calibration.doubtful_excess_nats
        return _Measurement(estimates.xyz_m[row], 0.0, floor_weights, is_ok)

    def _compute_scan_costs(self, estimator: RadioMap | KernelRegression, rssi_dbm: Array) -> Array:
        """Return the scan's cost at each reference point, without the motion prior."""
        if self._map_state:
            has_whole_prior = not self._is_tracking or self._map_state.change_detector.is_static
            prior_weight = 1.0 if has_whole_prior else self.model.compute_tracked_prior_weights()
            return self._map_state.compute_costs(rssi_dbm, prior_weight)
        costs: Array = float_estimators.compute_costs(estimator, rssi_dbm[None], self.model.bounds_m)[0]
        return costs

    def _compute_costs(self, estimator: RadioMap | KernelRegression, rssi_dbm: Array) -> Array:
        """Return each reference point's cost. While tracking, it includes a gated Gaussian prior on the prediction."""
        costs = self._compute_scan_costs(estimator, rssi_dbm)
        if self._is_tracking:
            offsets_m: Array = estimator.reference_points.xyz_m[:, :2] - self.filter.xy_m
            squared_distances_m2: Array = (offsets_m**2).sum(axis=1)
            variance_m2 = self.filter.variance_m2 + self.filter.noise_variance_m2
            min_gate_m = filter_constants.MIN_GATE_BANDWIDTHS * self.model.calibration.bandwidth_m
            gate_m2 = max(self.model.gate_variances * variance_m2, min_gate_m**2)
            prior_costs = squared_distances_m2 / variance_m2 / 2 / self.model.tracked_likelihood_exponent
            costs = costs + np.where(squared_distances_m2 <= gate_m2, prior_costs, np.inf)
        return np.maximum(costs, 0)

    def _search_map(self, rssi_dbm: Array, dt_s: float, is_in_range: bool) -> _Measurement:
        """Measure by a weighted mean of the reference points, as estimators/grid_search.py.j2 does."""
        estimator = self.model.estimator
        calibration = self.model.calibration
        assert isinstance(estimator, RadioMap | KernelRegression)
        costs = self._compute_costs(estimator, rssi_dbm)
        excess_nats = float(
            float_estimators.compute_excess_cost_nats(
                estimator, calibration.detection_cost_nats, costs.min(), np.isfinite(rssi_dbm).sum()
            )
        )
        if self._is_tracking:  # CUSUM test of the excess cost
            increment_nats = excess_nats - calibration.typical_excess_nats
            if math.isfinite(increment_nats):  # an empty gate must drop the track at once
                increment_nats = min(increment_nats, self.model.max_excess_increment_nats)
            sum_nats = max(self._excess_cost_sum_nats + increment_nats, 0.0)
            if sum_nats > calibration.doubtful_excess_nats - calibration.typical_excess_nats:
                self._is_tracking = False
                return self._search_map(rssi_dbm, dt_s, is_in_range)
            self._excess_cost_sum_nats = sum_nats
        else:
            self._excess_cost_sum_nats = 0.0
        is_ok = is_in_range and (self._is_tracking or excess_nats <= calibration.doubtful_excess_nats)
        exponent = self.model.tracked_likelihood_exponent if self._is_tracking else 1.0
        weights = float_estimators.compute_softmin_weights(exponent * costs)
        if self._map_state:
            uncertainty = float(weights @ self._map_state.radio_map.all_uncertainty[: len(weights)])
            self._extra_variance_m2 = uncertainty * calibration.uncertainty_std_m**2
            self._adapt_to_map(self._map_state, rssi_dbm, costs, dt_s, is_ok)
            is_ok = is_ok and not self._doubt_flags & OUTSIDE
        else:
            self._extra_variance_m2 = max(excess_nats, 0) * calibration.excess_cost_std_m**2
        estimate = float_estimators.estimate_from_weights(weights[None], estimator.reference_points)
        floor_weights = np.bincount(estimator.reference_points.floor, weights, len(self.model.floors))
        return _Measurement(estimate.xyz_m[0], estimate.variance_m2[0], floor_weights, bool(is_ok))

    def _adapt_to_map(self, state: RadioMapState, rssi_dbm: Array, costs: Array, dt_s: float, is_ok: bool) -> None:
        """Update `state` with the scan, and set the fix's doubt flags and variance inflation."""
        best_index = int(costs.argmin())
        is_ambiguous = np.isfinite(rssi_dbm).sum() == 1 and state.expects_missing_anchor(rssi_dbm, best_index)
        is_below_range = np.nanmax(rssi_dbm) < self.model.calibration.strongest_rssi_range_dbm[0]
        if state.update_outside_evidence(costs.min(), is_below_range):
            self._doubt_flags = DOUBTFUL | OUTSIDE
        elif dt_s >= 0:
            mismatch = state.adapt(rssi_dbm, best_index, dt_s, is_ok, self._stationary_s)
            self._inflation = min(self._inflation + mismatch.inflation, filter_constants.MAX_VARIANCE_INFLATION)
            self._doubt_flags = DOUBTFUL if mismatch.is_doubtful else 0
        if is_ambiguous:
            self._doubt_flags |= DOUBTFUL

    def _select_floor(self, floor_weights: Array, dt_s: float) -> None:
        """Select the floor with the largest moving average of its weight, with hysteresis."""
        is_room_classifier = self.model.is_room_classifier
        if not self._is_tracking or (is_room_classifier and dt_s >= filter_constants.ROOM_RESET_INTERVAL_S):
            self._floor_probabilities = floor_weights.astype(float)
            self._floor_index = int(floor_weights.argmax())
            self._time_until_resident_s = 0.0
            return
        step_s = dt_s + filter_constants.MIN_FLOOR_STEP_S
        alpha = step_s / (step_s + get_floor_time_constant_s(self.model))
        self._floor_probabilities += alpha * (floor_weights - self._floor_probabilities)
        self._time_until_resident_s -= dt_s
        scores = self._floor_probabilities.copy()
        scores[self._floor_index] += self._get_floor_hysteresis()
        if scores.argmax() != self._floor_index:
            self._time_until_resident_s = filter_constants.RESIDENT_AFTER_S
        self._floor_index = int(scores.argmax())

    def _get_floor_hysteresis(self) -> float:
        """Return what is added to the probability of the current floor, or of a room classifier's current room."""
        if not self.model.is_room_classifier:
            return filter_constants.FLOOR_HYSTERESIS
        is_resident = self._time_until_resident_s <= 0
        return filter_constants.RESIDENT_HYSTERESIS if is_resident else filter_constants.ROOM_HYSTERESIS

    def _compute_radius_m(self) -> float:
        """Return scale * sqrt((filter variance + map variance + extra variance) * (1 + inflation))."""
        calibration = self.model.calibration
        filter_variance_m2 = self.filter.variance_m2
        if self._is_tracking and has_correlated_error(self.model):  # the map variance includes the kernel bandwidth
            filter_variance_m2 -= min(calibration.bandwidth_m**2, filter_variance_m2 / 2)
        variance_m2 = (filter_variance_m2 + calibration.map_std_m**2 + self._extra_variance_m2) * (1 + self._inflation)
        if self._is_tracking:
            variance_m2 *= self.model.tracked_variance_factor
        if self._is_stationary:
            variance_m2 = max(variance_m2, calibration.stationary_std_m**2)
        return calibration.radius_scale * math.sqrt(variance_m2)

    def _update_stationarity(self, dt_s: float, radius_m: float, status: int) -> Array:
        """Update the stationarity test, and return the position to report: the filter's, or the stationary mean."""
        xy_m = self.filter.xy_m.copy()
        recent_alpha = max(dt_s, 0) / (abs(dt_s) + filter_constants.RECENT_MEAN_TIME_CONSTANT_S)
        self._recent_mean_m = self._recent_mean_m + (xy_m - self._recent_mean_m) * recent_alpha

        def is_within(position_m: Array, tolerance: Tolerance, extra_radii: float) -> bool:
            length_m = min(tolerance.length_m, tolerance.max_length_radii * radius_m)
            limit_m = (tolerance.radii + extra_radii) * radius_m + length_m
            return math.dist(position_m, self._stationary_mean_m) <= limit_m

        interval_radii = filter_constants.INTERVAL_TOLERANCE_RADII_PER_S * dt_s
        interval_radii = min(interval_radii, filter_constants.MAX_INTERVAL_TOLERANCE_RADII)
        hysteresis_radii = filter_constants.STATIONARY_HYSTERESIS_RADII if self._is_stationary else 0.0
        time_constant_s = filter_constants.STATIONARY_MEAN_TIME_CONSTANT_S
        if (
            self._stationary_s
            and status != DOUBTFUL
            and is_within(xy_m, filter_constants.FIX_TOLERANCE, interval_radii)
            and is_within(
                self._recent_mean_m, filter_constants.RECENT_MEAN_TOLERANCE, interval_radii + hysteresis_radii
            )
        ):
            alpha = dt_s / (dt_s + min(self._stationary_s, time_constant_s) + _STATIONARY_MEAN_ROUNDING_S)
            self._stationary_mean_m += (xy_m - self._stationary_mean_m) * alpha
            self._stationary_s += dt_s
        else:
            self._stationary_mean_m = xy_m
            self._recent_mean_m = xy_m.copy()
            self._stationary_s = _INITIAL_STATIONARY_S
        if self.model.uses_motion_prior and self._stationary_s >= time_constant_s:
            return self._stationary_mean_m
        return xy_m


def track_batch(model: Model, rssi_dbm: Array, elapsed_ms: Array) -> Array:
    """Return the results, (scans, RESULT_WORDS), in the kernel's units but not rounded."""
    rssi_dbm = np.where(np.isnan(rssi_dbm), np.nan, RSSI_DBM_BY_CODE[encode_rssi(rssi_dbm)])
    independent_dbm = rssi_dbm[:0] if model.uses_motion_prior else rssi_dbm
    estimates = float_estimators.estimate_positions(model.estimator, independent_dbm, model.bounds_m)
    tracker = FloatTracker(model)
    fixes = [tracker.compute_fix(scan, elapsed_ms[row] / 1000, estimates, row) for row, scan in enumerate(rssi_dbm)]
    return np.asarray(np.array(fixes) * KERNEL_UNIT_SCALES)
