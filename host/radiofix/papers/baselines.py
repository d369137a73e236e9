"""The methods that the papers are compared with. Each `estimate_by_` function returns x and y in m, (steps, 2)."""

import numpy as np

from radiofix_codegen.model.model_types import (
    RSSI_DBM_BY_CODE,
    Array,
    InputEncoding,
    KernelRegression,
    Model,
    ReferencePoints,
    Trilateration,
)

from ..tracking import float_estimators
from ..tracking.batch_tracking import locate
from ..tracking.unscented import filter_run
from ..training import calibration, kernel_regression, pipeline
from . import scenarios
from .scenarios import BOUNDS_M, Trial

Estimates = dict[str, Array]  # by the method's name
_PUBLISHED_BANDWIDTH = 3.5  # the sigma of the TCGRNN paper's Gaussian kernel
_INITIAL_STD_M = 15.0  # of a position that is trilaterated from one scan


def _build_trilateration(trial: Trial) -> Trilateration:
    distances_m = float_estimators.compute_distance_m(
        RSSI_DBM_BY_CODE, scenarios.RSSI_AT_1M_DBM, scenarios.PATH_LOSS_EXPONENT
    )
    return Trilateration(trial.anchors.xy_m, np.zeros(len(trial.anchors.names), int), distances_m)


def estimate_by_trilateration(trial: Trial) -> Array:
    """Trilaterate each scan, with the true path-loss model."""
    return float_estimators.trilaterate(_build_trilateration(trial), trial.trajectory.rssi_dbm, BOUNDS_M).xyz_m[:, :2]


def estimate_by_published_grnn(trial: Trial, is_tcgrnn: bool) -> Array:
    """Run GRNN or TCGRNN with the paper's bandwidth and the true path-loss model, so that nothing is fitted."""
    trilateration = _build_trilateration(trial) if is_tcgrnn else None
    encoding = InputEncoding(kernel_regression.INPUT_DB_BY_CODE, trilateration=trilateration)
    points = ReferencePoints(trial.survey.positions_m, np.zeros(len(trial.survey), int))
    fingerprints = float_estimators.encode_inputs(encoding, trial.survey.rssi_dbm, BOUNDS_M)
    estimator = KernelRegression(points, encoding, fingerprints, gamma=0.5 / _PUBLISHED_BANDWIDTH**2)
    return float_estimators.estimate_positions(estimator, trial.trajectory.rssi_dbm, BOUNDS_M).xyz_m[:, :2]


def train_on_trial(trial: Trial, method: str) -> Model:
    """Train `method` on the trial's survey, without progress messages."""
    return pipeline.train_quietly(trial.survey, trial.anchors, method)


def estimate_by_model(model: Model, trial: Trial, filtered: bool) -> Array:
    """Run a trained model in the kernel's fixed-point arithmetic."""
    return np.asarray(locate(model, trial.trajectory, filtered, "host")[["x", "y"]])


def estimate_by_unscented_filter(trial: Trial, noise_db: float) -> Array:
    """Filter the RSSI with the true path-loss model, starting from the first scan's trilaterated position."""

    def predict_rssi_dbm(xy_m: Array) -> Array:
        return np.asarray(scenarios.compute_expected_rssi_dbm(xy_m[None], trial.anchors.xy_m)[0])

    estimates = filter_run(
        predict_rssi_dbm,
        noise_db,
        trial.trajectory.rssi_dbm,
        elapsed_s=np.ones(len(trial.trajectory)),
        initial_xy_m=estimate_by_trilateration(trial)[0],
        initial_std_m=_INITIAL_STD_M,
        speed_m_s=calibration.estimate_motion(trial.survey)[0],
    )
    return estimates[:, :2]


def estimate_by_default_method(trial: Trial, four_anchor_trial: Trial) -> Estimates:
    """Run the method `auto` on four anchors and on all, each without and with its filter."""
    estimates: Estimates = {}
    for variant in (four_anchor_trial, trial):
        model = train_on_trial(variant, "auto")
        name = f"default, {len(variant.anchors.names)} anchors"
        estimates[name] = estimate_by_model(model, variant, filtered=False)
        estimates[f"{name}, filter"] = estimate_by_model(model, variant, filtered=True)
    return estimates
