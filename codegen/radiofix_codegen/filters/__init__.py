"""One module for each tracking filter that runs on a tag. Each has a template of the same name in templates/filters."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..builder import ProgramBuilder
from ..model.model_types import Array, Model


class FloatFilter(Protocol):
    """The floating-point reference implementation of a filter. Variances are per axis."""

    xy_m: Array  # (2,): the estimated position
    variance_m2: float  # of `xy_m`
    noise_variance_m2: float  # the next measurement's noise, without the variance that the measurement reports

    def predict(self, dt_s: float, has_readings: bool) -> bool:
        """Advance the state by `dt_s`. Return False if the track is lost."""

    def initialise(self, measured_xy_m: Array, measured_variance_m2: float) -> None:
        """Start a track at a measurement."""

    def update(self, measured_xy_m: Array, measured_variance_m2: float, dt_s: float) -> None:
        """Correct the prediction with a measurement that was taken `dt_s` after the previous one."""


class NodeFilter(NamedTuple):
    """The two implementations of one filter."""

    declare: Callable[[ProgramBuilder], None]  # reserves the kernel's state and defines its constants
    create_reference: Callable[[Model], FloatFilter]
