"""The papers' trilateration: distances to the three strongest anchors, and the linear system of their circles."""

from functools import partial

from radiofix_codegen.model.model_types import Array

from .. import ranging
from ..data import FitResult, TrainingData


def _fit_positioned(data: TrainingData, bounds_m: Array) -> FitResult:
    build_estimator = partial(ranging.build_trilateration, data)
    return data.fit_best_candidate({"one path-loss model for all anchors": build_estimator}, bounds_m)


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit one path-loss model for all anchors. Raises RadiofixError unless three anchors have positions."""
    return ranging.fit_with_positioned_anchors(data, _fit_positioned)
