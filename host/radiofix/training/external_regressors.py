"""Fits any scikit-learn regressor to a survey, as a model that the tracking filters accept."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from radiofix_codegen.model.model_types import Array, ExternalEstimator, Model, ReferencePoints

from ..errors import RadiofixError
from ..io.model_file import resolve_model
from ..io.scans import Anchors, Scans
from ..tracking.float_estimators import MISSING_RSSI_DBM, PositionEstimates, estimate_positions
from . import pipeline, regressor_calibration


def check_regressor(regressor: Any) -> None:
    """Raise RadiofixError unless `regressor` is a scikit-learn regressor."""
    if not (isinstance(regressor, BaseEstimator) and is_regressor(regressor)):
        raise RadiofixError(f"a method must be a name or a scikit-learn regressor, not {regressor!r:.60}")


def _list_steps(regressor: Any) -> list[Any]:
    """Return the estimators that the readings pass through in a search or a pipeline, or else `regressor` alone."""
    if hasattr(regressor, "refit"):
        return _list_steps(regressor.estimator)
    if isinstance(regressor, Pipeline):
        steps = [step for _, step in regressor.steps if step not in (None, "passthrough")]
        return [inner_step for step in steps for inner_step in _list_steps(step)]
    return [regressor]


def _fit_external_estimator(regressor: Any, names: tuple[str, ...], rssi_dbm: Array, xy_m: Array) -> ExternalEstimator:
    """Fit a clone. It gets NaN for a non-detection if it accepts that, and else MISSING_RSSI_DBM."""
    steps = _list_steps(regressor)
    has_imputer = any(hasattr(step, "missing_values") for step in steps)
    accepts_nan = has_imputer or all(get_tags(step).input_tags.allow_nan for step in steps)

    def build_inputs(rssi_dbm: Array) -> pd.DataFrame:
        inputs = pd.DataFrame(rssi_dbm.astype(float), columns=list(names))
        return inputs if accepts_nan else inputs.fillna(MISSING_RSSI_DBM)

    fitted = clone(regressor) if get_tags(steps[-1]).target_tags.multi_output else MultiOutputRegressor(regressor)
    fitted.fit(build_inputs(rssi_dbm), xy_m)
    return ExternalEstimator(lambda rssi_dbm: np.asarray(fitted.predict(build_inputs(rssi_dbm)), float))


def fit_regressor(name: str, regressor: Any, survey: Scans, anchors: Anchors | None, board: str | None) -> Model:
    """Fit a clone of `regressor` to the x and y of `survey`, and return it as a calibrated model without floors.

    One of radiofix's regressors gives the model that `export` would write for `board`. Any other runs only on the
    host, and cannot be saved.
    """
    survey = replace(survey, floor=None, room=None, xyz_m=survey.positions_m * [1, 1, 0])
    *transformers, final_step = _list_steps(regressor)
    if hasattr(final_step, "to_model") and not transformers:
        readings = pd.DataFrame(survey.rssi_dbm, columns=list(survey.anchors))
        model = resolve_model(clone(regressor).fit(readings, survey.positions_m[:, :2]), board)
        model = replace(model, filter=pipeline.choose_filter(model.method, pipeline.sort_by_time(survey)))
        return pipeline.attach_site(replace(model, simulated=survey.simulated), anchors)

    data = regressor_calibration.prepare_data(name, survey, None)
    names = data.anchor_names
    bounds_m: Array = data.bounds_m + data.origin_m

    def estimate_fold(rssi_dbm: Array, positions: ReferencePoints, held_out_dbm: Array) -> PositionEstimates:
        estimator = _fit_external_estimator(regressor, names, rssi_dbm, positions.xyz_m[:, :2])
        return estimate_positions(estimator, held_out_dbm, bounds_m)

    estimator = _fit_external_estimator(regressor, names, survey.get_rssi_dbm(names), survey.positions_m[:, :2])
    description = " ".join(repr(regressor).split())
    return regressor_calibration.calibrate_estimator(
        name, survey, data, estimator, bounds_m, estimate_fold, description
    )
