"""Weighted k nearest neighbours: the mean position of the k most similar scans of the survey. Host only."""

from functools import partial

from radiofix_codegen.model.model_types import Array, NearestNeighbours

from .. import reference_points as geometry
from ..data import FitResult, TrainingData

_CANDIDATE_NEIGHBOUR_COUNTS = (1, 3, 9, 27, 81, 200)


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Store the survey's scans, and choose k by cross-validation."""

    def build_estimator(k: int, training_mask: Array) -> NearestNeighbours:
        rows = training_mask[data.point_index]
        return NearestNeighbours(geometry.select_rows(data.positions, rows), data.rssi_dbm[rows], k)

    return data.fit_best_candidate(
        {f"k = {k}": partial(build_estimator, k) for k in _CANDIDATE_NEIGHBOUR_COUNTS}, data.bounds_m
    )
