"""The papers' filter: a Kalman filter on position and velocity. The velocity is a first-order Gauss-Markov process."""

import numpy as np

from ..builder import ProgramBuilder
from ..model import filter_constants
from ..model.model_types import Array, Model

_MAX_SPEED_STDS = 4  # the velocity on each axis is clamped to this multiple of the speed setting
_MIN_UPDATE_WEIGHT = 1 / 16  # the weight of a scan that has the same time as the previous one


def _compute_max_gap_s(model: Model) -> float:
    """Return the longest interval between scans that continues a track."""
    return min(model.track_loss_std_m / model.filter.speed_m_s, filter_constants.MAX_KALMAN_GAP_S)


def declare_filter(builder: ProgramBuilder) -> None:
    """Declare the state and the constants of kalman.py.j2."""
    settings = builder.model.filter
    builder.reserve_state("VX", "VY", "PXV", "PVV")
    builder.define_constants(
        SPEED_VARIANCE=max(builder.quantise_variance(settings.speed_m_s), 1),
        MAX_SPEED_Q4=round(16 * _MAX_SPEED_STDS * settings.speed_m_s / builder.unit_m) + 1,
        MAX_GAP_MS=round(1000 * _compute_max_gap_s(builder.model)),
        VELOCITY_TIME_CONSTANT_MS=round(1000 * filter_constants.VELOCITY_TIME_CONSTANT_S),
        CORRELATION_TIME_MS=max(round(1000 * settings.correlation_time_s), 1),
        MIN_UPDATE_WEIGHT_Q12=round(4096 * _MIN_UPDATE_WEIGHT),
    )


def compute_motion_model(dt_s: float, speed_m_s: float) -> tuple[Array, Array]:
    """Return the transition matrix F and the process noise Q, each (2, 2), of (position, velocity) on one axis."""
    decay = filter_constants.VELOCITY_TIME_CONSTANT_S / (filter_constants.VELOCITY_TIME_CONSTANT_S + dt_s)
    transition = np.array([[1, decay * dt_s], [0, decay]])
    process_noise = speed_m_s**2 * (1 - decay**2) * np.array([[dt_s**2, dt_s], [dt_s, 1]])
    return transition, process_noise


class KalmanFilter:
    """The floating-point reference of kalman.py.j2. It implements FloatFilter; both axes share one covariance."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = np.zeros((2, 2))  # rows: position and velocity; columns: x and y
        self._covariance = np.zeros((2, 2))
        self.noise_variance_m2 = model.calibration.bandwidth_m**2
        self._update_outputs()

    def _update_outputs(self) -> None:
        self.xy_m = self._state[0].copy()
        self.variance_m2 = float(self._covariance[0, 0])

    def predict(self, dt_s: float, has_readings: bool) -> bool:
        """Apply x = F x and P = F P F' + Q. Return False if the track is lost."""
        transition, process_noise = compute_motion_model(dt_s, self._model.filter.speed_m_s)
        self._state = transition @ self._state
        self._state[0] = np.clip(self._state[0], *self._model.bounds_m[:, :2])
        self._covariance = transition @ self._covariance @ transition.T + process_noise
        self._update_outputs()
        return dt_s <= _compute_max_gap_s(self._model) and self.variance_m2 <= self._model.track_loss_std_m**2

    def initialise(self, measured_xy_m: Array, measured_variance_m2: float) -> None:
        """Start a track at a measurement, with zero velocity."""
        self._state = np.array([measured_xy_m, [0, 0]])
        self._covariance = np.diag([measured_variance_m2 + self.noise_variance_m2, self._model.filter.speed_m_s**2])
        self._update_outputs()

    def update(self, measured_xy_m: Array, measured_variance_m2: float, dt_s: float) -> None:
        """Apply the Kalman update, with a weight below 1 if `dt_s` is shorter than the error correlation time."""
        settings = self._model.filter
        gain = self.variance_m2 / (self.variance_m2 + self.noise_variance_m2)
        weight = min(_MIN_UPDATE_WEIGHT + (1 - _MIN_UPDATE_WEIGHT) * dt_s / settings.correlation_time_s, 1.0)
        variance_drop_m2 = weight * (self.variance_m2 - gain * (self.noise_variance_m2 + gain * measured_variance_m2))
        regression = self._covariance[0] / self.variance_m2  # the change of each state for a unit change of position
        self._state += np.outer(regression, weight * gain * (measured_xy_m - self._state[0]))
        max_speed_m_s = _MAX_SPEED_STDS * settings.speed_m_s
        self._state[1] = np.clip(self._state[1], -max_speed_m_s, max_speed_m_s)
        if variance_drop_m2 > 0:
            self._covariance -= variance_drop_m2 * np.outer(regression, regression)
        else:  # an ambiguous measurement increases only the position's variance
            self._covariance[0, 0] -= variance_drop_m2
        self._update_outputs()
