"""No filter: each fix is the measurement of its own scan."""

import numpy as np

from ..builder import ProgramBuilder
from ..model.model_types import Array, Model


def declare_filter(builder: ProgramBuilder) -> None:
    """Declare nothing, since none.py.j2 has no state or constant of its own."""


class PassThroughFilter:
    """The floating-point reference of none.py.j2. It implements FloatFilter."""

    def __init__(self, model: Model) -> None:
        self.xy_m = np.zeros(2)
        self.variance_m2 = 0.0
        self.noise_variance_m2 = model.calibration.bandwidth_m**2

    def predict(self, dt_s: float, has_readings: bool) -> bool:
        """Return False, since there is never a track."""
        return False

    def initialise(self, measured_xy_m: Array, measured_variance_m2: float) -> None:
        """Set the estimate to the measurement."""
        self.xy_m = measured_xy_m
        self.variance_m2 = measured_variance_m2 + self.noise_variance_m2

    def update(self, measured_xy_m: Array, measured_variance_m2: float, dt_s: float) -> None:
        """Set the estimate to the measurement."""
        self.initialise(measured_xy_m, measured_variance_m2)
