"""Makes a calibrated model of an estimator that was fitted outside the training pipeline, without changing it."""

from collections.abc import Callable

from radiofix_codegen.model.model_types import Array, Estimator, Model, ReferencePoints

from ..io.scans import Anchors, Scans
from ..tracking.float_estimators import PositionEstimates
from . import pipeline
from . import reference_points as geometry
from .data import FitResult, TrainingData
from .settings import Settings

_FOLD_COUNT = 3  # each fold fits a copy of the regressor

# Fits a copy of the regressor to scans and their positions, and returns its estimates for other scans. The RSSI
# arrays have the columns of `TrainingData.anchor_names`, and the positions are in the site's coordinates.
type FoldEstimator = Callable[[Array, ReferencePoints, Array], PositionEstimates]


def prepare_data(method: str, survey: Scans, anchors: Anchors | None) -> TrainingData:
    """Return the reference points and folds of `survey`. Raises RadiofixError as `TrainingData` does."""
    survey = pipeline.sort_by_time(survey)
    with pipeline.suppress_training_log():
        return TrainingData(survey, anchors, Settings(), pipeline.choose_filter(method, survey))


def calibrate_estimator(
    method: str,
    survey: Scans,
    data: TrainingData,
    estimator: Estimator,
    bounds_m: Array,
    estimate_fold: FoldEstimator,
    description: str,
) -> Model:
    """Return a model of `estimator`, whose radius and filter come from the held-out errors of `estimate_fold`.

    `estimator` and `bounds_m` are in the site's coordinates.
    """
    positions = pipeline.translate_positions(data.positions, data.origin_m)

    def estimate_locally(training_mask: Array, held_out_rows: Array) -> PositionEstimates:
        rows = training_mask[data.point_index]
        training_positions = geometry.select_rows(positions, rows)
        estimates = estimate_fold(data.rssi_dbm[rows], training_positions, data.validation_dbm[held_out_rows])
        local_estimates: PositionEstimates = pipeline.translate_positions(estimates, -data.origin_m)
        return local_estimates

    held_out = data.estimate_held_out(estimate_locally, _FOLD_COUNT)
    local_estimator = pipeline.translate_positions(estimator, -data.origin_m)
    fit = FitResult(local_estimator, bounds_m - data.origin_m, held_out, description)
    return pipeline.build_model(method, survey, data, fit)
