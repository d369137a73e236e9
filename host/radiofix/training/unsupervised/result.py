"""The outcome of learning or recalibration."""

from dataclasses import dataclass

from radiofix_codegen.model.model_types import Model

from ...site.anchor_estimates import AnchorEstimate
from .coverage import Coverage
from .fault_detection import Fault


@dataclass(frozen=True)
class LearningResult:
    """A learned or recalibrated model. `is_changed` is false if recalibration found nothing to improve."""

    model: Model
    coverage: Coverage
    faults: tuple[Fault, ...] = ()
    is_changed: bool = True
    anchor_estimates: tuple[AnchorEstimate, ...] | None = None  # None from recalibration, which makes none
    mistaken_waypoints_m: tuple[tuple[float, float], ...] = ()  # x and y of those that the scans overruled
