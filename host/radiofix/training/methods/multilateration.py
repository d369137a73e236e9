"""Multilateration: weighted least squares on the estimated distance to every detected anchor. Host only."""

from functools import partial

from radiofix_codegen.model.model_types import Array, Multilateration

from .. import ranging
from ..data import EstimatorBuilder, FitResult, TrainingData

_CANDIDATE_WEIGHT_EXPONENTS = (2, 3)


def _build_estimator(data: TrainingData, weight_exponent: float, training_mask: Array) -> Multilateration:
    rssi_at_1m_dbm, path_loss_exponent = ranging.fit_fold_path_loss(data, training_mask)
    floors = ranging.get_anchor_floors(data)
    return Multilateration(data.anchors_m, floors, rssi_at_1m_dbm, path_loss_exponent, weight_exponent)


def _fit_positioned(data: TrainingData, bounds_m: Array) -> FitResult:
    candidates: dict[str, EstimatorBuilder] = {
        f"weights of range^-{exponent}": partial(_build_estimator, data, exponent)
        for exponent in _CANDIDATE_WEIGHT_EXPONENTS
    }
    return data.fit_best_candidate(candidates, bounds_m)


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit each anchor's path loss, and choose the weighting. Raises RadiofixError unless three have positions."""
    return ranging.fit_with_positioned_anchors(data, _fit_positioned)
