"""Weighted centroid: the mean of the anchors' positions, weighted by RSSI. Host only."""

from functools import partial

from radiofix_codegen.model.model_types import Array, WeightedCentroid

from .. import ranging
from ..data import EstimatorBuilder, FitResult, TrainingData

_CANDIDATE_DB_PER_DECADE = (5, 8, 12, 20, 30)


def _build_estimator(data: TrainingData, db_per_decade: float, _training_mask: Array) -> WeightedCentroid:
    return WeightedCentroid(data.anchors_m, ranging.get_anchor_floors(data), db_per_decade)


def _fit_positioned(data: TrainingData, bounds_m: Array) -> FitResult:
    candidates: dict[str, EstimatorBuilder] = {
        f"ten times the weight for {db_per_decade} dB": partial(_build_estimator, data, db_per_decade)
        for db_per_decade in _CANDIDATE_DB_PER_DECADE
    }
    return data.fit_best_candidate(candidates, bounds_m)


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Cross-validate the weighting. Raises RadiofixError unless three anchors have positions."""
    return ranging.fit_with_positioned_anchors(data, _fit_positioned)
