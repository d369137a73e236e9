"""The default filter: a random-walk Kalman filter that estimates the tag's speed by covariance matching.

With position x, variance P, process noise q, speed v, measurement m of variance S, and measurement noise R:

    predict  P += (q + v^2 dt) dt
    update   K = P / (P + R);  x += K (m - x);  P = K R + K^2 S
    speed    v^2 rises if the weighted squared correction exceeds the fall in P, and falls otherwise
"""

import numpy as np

from ..builder import MAX_VARIANCE, ProgramBuilder
from ..model import filter_constants
from ..model.model_types import Array, Model


def _compute_correlated_error_m(model: Model) -> float:
    """Return the error that consecutive scans have in common. Without a motion prior, the bandwidth includes it."""
    if not model.uses_motion_prior:
        return 0.0
    limit_m = filter_constants.CORRELATED_ERROR_FRACTION * model.calibration.surveyed_error_m
    return min(filter_constants.CORRELATED_ERROR_M, limit_m)


def _compute_process_noise_m2_s(model: Model) -> float:
    if not model.uses_motion_prior:
        return model.filter.process_noise_m2_s
    coarse_map_noise_m2_s = filter_constants.PROCESS_NOISE_BANDWIDTH_FRACTION * model.calibration.bandwidth_m**2
    return max(model.filter.process_noise_m2_s, coarse_map_noise_m2_s)


def declare_filter(builder: ProgramBuilder) -> None:
    """Declare the state and the constants of adaptive.py.j2."""
    model = builder.model
    noise_std_m = np.hypot(model.calibration.bandwidth_m, _compute_correlated_error_m(model))
    builder.reserve_state("SPEED_SQUARED")
    builder.define_constants(
        PROCESS_NOISE=max(builder.quantise_variance(_compute_process_noise_m2_s(model) ** 0.5), 1),
        COASTING_PROCESS_NOISE=max(builder.quantise_variance(filter_constants.COASTING_PROCESS_NOISE_M2_S**0.5), 1),
        INITIAL_SPEED_SQUARED=builder.quantise_variance(filter_constants.INITIAL_SPEED_M_S),
        MAX_SPEED_SQUARED=builder.quantise_variance(filter_constants.MAX_SPEED_M_S),
        CORRECTION_WEIGHT_Q2=round(4 * filter_constants.CORRECTION_WEIGHT),
        SPEED_TIME_CONSTANT_MS=round(1000 * filter_constants.SPEED_TIME_CONSTANT_S),
        NOISE_VARIANCE=max(builder.quantise_variance(noise_std_m), 1),
        CORRELATION_TIME_MS=round(1000 * filter_constants.ERROR_CORRELATION_TIME_S),
        MIN_SCAN_INTERVAL_MS=round(1000 * filter_constants.MIN_SCAN_INTERVAL_S),
        MAX_GAP_MS=round(1000 * filter_constants.MAX_GAP_S),
        MAX_VARIANCE=MAX_VARIANCE,
    )


class AdaptiveFilter:
    """The floating-point reference of adaptive.py.j2. It implements FloatFilter."""

    def __init__(self, model: Model) -> None:
        self.xy_m = np.zeros(2)
        self.variance_m2 = 0.0
        self.noise_variance_m2 = 0.0
        self._speed_squared_m2_s2 = 0.0
        self._process_noise_m2_s = _compute_process_noise_m2_s(model)
        self._bandwidth_m2 = model.calibration.bandwidth_m**2
        self._base_noise_variance_m2 = self._bandwidth_m2 + _compute_correlated_error_m(model) ** 2
        self._track_loss_variance_m2 = model.track_loss_std_m**2
        self._max_variance_m2 = (max(model.extent_m, 2 * model.track_loss_std_m) / 2) ** 2  # the kernel's MAX_VARIANCE

    def predict(self, dt_s: float, has_readings: bool) -> bool:
        """Increase the variance for `dt_s` of motion. Return False if the track is lost."""
        interval_s = max(dt_s, filter_constants.MIN_SCAN_INTERVAL_S)
        correlated_scan_count = max(filter_constants.ERROR_CORRELATION_TIME_S / interval_s, 1)
        self.noise_variance_m2 = min(self._base_noise_variance_m2 * correlated_scan_count, self._max_variance_m2)
        process_noise_m2_s = self._process_noise_m2_s
        if not has_readings:
            process_noise_m2_s += filter_constants.COASTING_PROCESS_NOISE_M2_S
        self.variance_m2 += (process_noise_m2_s + self._speed_squared_m2_s2 * dt_s) * dt_s
        if dt_s > 1:
            self._limit_speed(dt_s, process_noise_m2_s)
        is_informative = self.variance_m2 < self._track_loss_variance_m2
        self.variance_m2 = min(self.variance_m2, self._track_loss_variance_m2)
        return dt_s <= filter_constants.MAX_GAP_S and (has_readings or is_informative)

    def _limit_speed(self, dt_s: float, process_noise_m2_s: float) -> None:
        """Decay the speed towards the one that loses the track within `dt_s`, above which no scan could correct it."""
        if process_noise_m2_s * dt_s >= self._track_loss_variance_m2:
            self._speed_squared_m2_s2 = 0.0
        excess_m2_s2 = max(self._speed_squared_m2_s2 - self._track_loss_variance_m2 / dt_s**2, 0.0)
        self._speed_squared_m2_s2 -= excess_m2_s2 * dt_s / (dt_s + filter_constants.SPEED_TIME_CONSTANT_S)

    def initialise(self, measured_xy_m: Array, measured_variance_m2: float) -> None:
        """Start a track at a measurement, with the initial speed."""
        self.xy_m = measured_xy_m
        self.variance_m2 = measured_variance_m2 + self._bandwidth_m2
        self._speed_squared_m2_s2 = filter_constants.INITIAL_SPEED_M_S**2

    def update(self, measured_xy_m: Array, measured_variance_m2: float, dt_s: float) -> None:
        """Correct the position with a measurement, and adapt the speed to the size of the correction."""
        gain = self.variance_m2 / (self.variance_m2 + self.noise_variance_m2)
        correction_m = gain * (measured_xy_m - self.xy_m)
        variance_drop_m2 = self.variance_m2 - gain * (self.noise_variance_m2 + gain * measured_variance_m2)
        self.xy_m = self.xy_m + correction_m
        self.variance_m2 -= variance_drop_m2

        surplus_m2 = float(filter_constants.CORRECTION_WEIGHT * correction_m @ correction_m) / 2 - variance_drop_m2
        change_m2_s2 = surplus_m2 / max(dt_s, 1) ** 2 * dt_s / (dt_s + filter_constants.SPEED_TIME_CONSTANT_S)
        speed_squared_m2_s2 = max(self._speed_squared_m2_s2 + change_m2_s2, 0.0)
        self._speed_squared_m2_s2 = min(speed_squared_m2_s2, filter_constants.MAX_SPEED_M_S**2)
