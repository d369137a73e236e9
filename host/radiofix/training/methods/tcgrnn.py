"""A GRNN on eight inputs: the four strongest readings, their trilateration, and the centroid of their anchors."""

import numpy as np

from radiofix_codegen.model.model_types import Array, InputEncoding

from .. import ranging
from ..data import FitResult, TrainingData
from ..kernel_regression import INPUT_DB_BY_CODE, fit_kernel_regression

SETTINGS = ("spread_db",)
_CANDIDATE_STEPS_PER_EXTENT = (100, 250, 40)  # the site's extent weighs as much as this many dB; the paper has 100


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit a kernel regression, and choose the position inputs' scale. Raises RadiofixError without anchor positions."""

    def fit_positioned(data: TrainingData, bounds_m: Array) -> FitResult:
        trilateration = ranging.build_trilateration(data, data.full_training_mask)
        extent_m = float(np.ptp(bounds_m, axis=0).max())
        encodings = [
            InputEncoding(INPUT_DB_BY_CODE, trilateration=trilateration, position_step_m=extent_m / step_count)
            for step_count in _CANDIDATE_STEPS_PER_EXTENT
        ]
        results = [fit_kernel_regression(data, encoding, bounds_m, max_bytes) for encoding in encodings]
        return min(results, key=lambda result: data.compute_loss_m(result.held_out))

    return ranging.fit_with_positioned_anchors(data, fit_positioned)
