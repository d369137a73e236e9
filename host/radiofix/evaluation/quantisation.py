"""Compares a model's floating-point estimator with its fixed-point kernel."""

import numpy as np

from radiofix_codegen.model.model_types import Array, Model

from ..io.scans import Scans
from ..tracking.batch_tracking import locate
from ..tracking.float_estimators import estimate_positions
from ..training.reference_points import compute_horizontal_distances_m

_MAX_SURVEY_SCAN_COUNT = 100  # keeps `export` quick
_MIN_DETECTION_RATE = 0.5


def build_survey_scans(model: Model, max_count: int = _MAX_SURVEY_SCAN_COUNT) -> Scans | None:
    """Return a typical scan at each of up to `max_count` surveyed positions, or None if the model has no survey.

    A scan has the mean RSSI of the anchors that were detected there at least half of the time.
    """
    survey = model.survey
    if not survey:
        return None
    rssi_dbm = survey.rssi_dbm.astype(np.float32)
    if survey.detection_rate is not None:
        rssi_dbm[survey.detection_rate < _MIN_DETECTION_RATE] = np.nan
    rows = np.unique(np.linspace(0, len(rssi_dbm) - 1, max_count).astype(int))
    return Scans(survey.anchors, rssi_dbm, survey.reference_points.xyz_m).select_rows(rows)


def describe_quantisation(model: Model, scans: Scans | None = None) -> str:
    """Return the unfiltered error in floating point and in fixed point, and the distance between the two.

    `scans` have positions, and default to `build_survey_scans`. The result is empty for a room classifier, and if no
    scan detects an anchor of the model.
    """
    source = "the survey's mean fingerprints" if scans is None else "the scans"
    scans = build_survey_scans(model) if scans is None else scans
    if scans is None or scans.xyz_m is None or model.is_room_classifier:
        return ""
    scans = scans.select_rows(np.isfinite(scans.get_rssi_dbm(model.anchors)).any(axis=1))
    if not len(scans):
        return ""
    float_m = estimate_positions(model.estimator, scans.get_rssi_dbm(model.anchors), model.bounds_m).xyz_m
    fixed_m: Array = locate(model, scans, filtered=False)[["x", "y"]].to_numpy()
    float_errors_m = compute_horizontal_distances_m(float_m, scans.positions_m)
    fixed_errors_m = compute_horizontal_distances_m(fixed_m, scans.positions_m)
    differences_m = compute_horizontal_distances_m(float_m, fixed_m)
    return (
        f"Mean error on {source}: {float_errors_m.mean():.3f} m in floating point, "
        f"{fixed_errors_m.mean():.3f} m in fixed point. "
        f"They differ by {differences_m.mean():.3f} m on average and {differences_m.max():.3f} m at most."
    )
