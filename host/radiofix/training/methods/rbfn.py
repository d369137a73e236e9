"""Radial basis function network: Gaussian units at k-means centres, and output weights by ridge regression."""

from functools import cache, partial

import numpy as np

from radiofix_codegen.model.model_types import Array, Network

from .. import networks
from ..data import EstimatorBuilder, FitResult, TrainingData

SETTINGS = ("centres", "spread_db")
_MAX_DEFAULT_CENTRE_COUNT = 64
_CANDIDATE_SPREAD_RADII = (1.0, 2.0, 4.0)  # multiples of the RMS distance from a scan to its centre
_MIN_CLUSTER_RADIUS_DB = 2.0


def _list_centre_counts(data: TrainingData, max_bytes: int) -> list[int]:
    """Return the count of the settings, or else a quarter of the largest count that fits, and that count."""
    if data.settings.centres:
        return [data.settings.centres]
    max_count = networks.find_max_width(data, 1, _MAX_DEFAULT_CENTRE_COUNT, max_bytes)
    return sorted({max(max_count // 4, 2), max_count})


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit a network, and choose by cross-validation the centre count and the spread that the settings leave open."""

    @cache
    def fit_centres(training_mask_bytes: bytes, centre_count: int) -> tuple[Array, float]:
        inputs, _ = networks.build_examples(data, np.frombuffer(training_mask_bytes, bool))
        return networks.fit_rbf_centres(inputs, centre_count, data.settings.seed)

    def build_estimator(centre_count: int, spread_db: float, training_mask: Array) -> Network:
        inputs, targets = networks.build_examples(data, training_mask)
        centres, _ = fit_centres(training_mask.tobytes(), centre_count)
        return Network(networks.INPUT_ENCODING, networks.fit_rbf_layers(inputs, targets, centres, spread_db))

    def list_spreads_db(centre_count: int) -> list[float]:
        if data.settings.spread_db:
            return [data.settings.spread_db]
        _, radius_db = fit_centres(data.full_training_mask.tobytes(), centre_count)
        return [round(multiple * max(radius_db, _MIN_CLUSTER_RADIUS_DB), 1) for multiple in _CANDIDATE_SPREAD_RADII]

    candidates: dict[str, EstimatorBuilder] = {
        f"{centre_count} centres with a spread of {spread_db:g} dB": partial(build_estimator, centre_count, spread_db)
        for centre_count in _list_centre_counts(data, max_bytes)
        for spread_db in list_spreads_db(centre_count)
    }
    return data.fit_best_candidate(candidates, data.bounds_m)
