"""Computes accuracy metrics of fixes against ground truth."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array, Model
from radiofix_node.positioning.kernel_runner import STATUSES

from ..errors import RadiofixError
from ..io.model_file import resolve_model
from ..io.readers.datasets import Source, read_scans
from ..io.readers.options import ReadOptions
from ..io.scans import Scans
from ..site import floor_plan
from ..tracking.batch_tracking import locate
from ..training.reference_points import compute_horizontal_distances_m

log = logging.getLogger(__name__)
NO_ROOM = "(none)"
_MAX_CONFUSION_COUNT = 10
_MIN_LEAKAGE_FRACTION = 0.2  # a few scans may equal training scans by chance
_METRIC_DECIMALS = 4


def compute_errors_m(fixes: pd.DataFrame, truth: Scans) -> Array:
    """Return the horizontal error of each fix, or NaN for a fix without a position."""
    return compute_horizontal_distances_m(fixes[["x", "y"]].to_numpy(), truth.positions_m)


def get_true_floors(model: Model, truth: Scans) -> Array:
    """Return each scan's floor number, or the model's lowest floor if the scans have none."""
    return np.full(len(truth), model.floors[0]) if truth.floor is None else truth.floor


def get_true_rooms(model: Model, truth: Scans) -> Array | None:
    """Return each scan's room: its label in the model's spelling, or else the room that contains its position.

    The name is empty where it is unknown. The result is None if there are neither labels nor room outlines.
    """
    if truth.room is not None:
        spellings = {room.name.casefold(): room.name for room in model.rooms}
        return np.array([spellings.get(label.casefold(), label) for label in truth.room], object)
    if not model.rooms or model.is_room_classifier:
        return None
    names = np.array([*(room.name for room in model.rooms), ""], object)
    room_index = floor_plan.find_room_indices(model.rooms, truth.positions_m[:, :2], get_true_floors(model, truth))
    return np.asarray(names[room_index])


def _compute_room_metrics(estimated_rooms: pd.Series, true_rooms: Array) -> dict[str, Any]:
    """Return the room accuracy, and the most frequent confusions."""
    pairs = pd.DataFrame({"room": true_rooms, "taken_for": estimated_rooms.fillna(NO_ROOM).to_numpy()})
    pairs = pairs[true_rooms != ""]
    is_correct = pairs.room == pairs.taken_for
    confusions = pairs[~is_correct].value_counts()[:_MAX_CONFUSION_COUNT].rename("scans").reset_index()
    room_scan_counts = confusions.room.map(pairs.room.value_counts())
    confusions["share"] = (confusions.scans / room_scan_counts).astype(float).round(3)
    return {"room_hit": round(float(is_correct.mean()), _METRIC_DECIMALS), "confused": confusions.to_dict("records")}


def _compute_position_metrics(fixes: pd.DataFrame, truth: Scans) -> dict[str, Any]:
    """Return the metrics of `fixes`, which all have a position."""
    errors_m = compute_errors_m(fixes, truth)
    radii_m = fixes.radius.to_numpy()
    metrics: dict[str, Any] = {}
    metrics["mean_m"] = errors_m.mean()
    metrics["median_m"] = np.median(errors_m)
    metrics["p90_m"] = np.quantile(errors_m, 0.9)
    metrics["rmse_m"] = np.sqrt((errors_m**2).mean())
    metrics["mean_radius_m"] = radii_m.mean()
    metrics["within_radius"] = (errors_m <= radii_m).mean()
    is_wrong = errors_m > radii_m
    if truth.floor is not None:
        is_right_floor = fixes.floor.to_numpy(float, na_value=np.nan) == truth.floor
        metrics["floor_hit"] = is_right_floor.mean()
        is_wrong |= ~is_right_floor
    metrics["sure_and_wrong"] = ((fixes.status == "ok").to_numpy() & is_wrong).mean()
    if "z" in fixes:
        metrics["mean_z_m"] = np.abs(fixes.z.to_numpy() - truth.positions_m[:, 2]).mean()
    return {name: round(float(value), _METRIC_DECIMALS) for name, value in metrics.items()}


def score_fixes(fixes: pd.DataFrame, truth: Scans, true_rooms: Array | None = None) -> dict[str, Any]:
    """Return the position metrics and the room metrics that the ground truth allows, and a count for each status.

    Raises RadiofixError if every fix is unknown, or if there is no ground truth for what the model estimates.
    """
    if (fixes.status == "unknown").all():
        raise RadiofixError("no scan detected an anchor of the model, so there is nothing to score")
    positioned_rows = np.flatnonzero(fixes.x.notna())
    metrics: dict[str, Any] = {}
    if len(positioned_rows) and truth.xyz_m is not None:
        metrics |= _compute_position_metrics(fixes.iloc[positioned_rows], truth.select_rows(positioned_rows))
    if true_rooms is not None and "zone" in fixes and (true_rooms != "").any():
        metrics |= _compute_room_metrics(fixes.zone, true_rooms)
    if not metrics:
        required_columns = "x and y" if len(positioned_rows) else "a room column"
        raise RadiofixError(f"to score this model, the scans need {required_columns}")
    return metrics | {"scans": len(fixes)} | {status: int((fixes.status == status).sum()) for status in STATUSES}


def compute_leakage_fraction(model: Model, truth: Scans) -> float:
    """Estimate the fraction of `truth` that the model was trained on, from the sample of hashes that it stores."""
    if model.scan_hashes is None:
        return 0.0
    hashes = truth.compute_hashes(model.anchors)
    hashes = hashes[hashes <= model.scan_hashes.max()]
    return float(np.isin(hashes, model.scan_hashes).mean()) if len(hashes) else 0.0


def describe_leakage(model: Model, truth: Scans) -> str:
    """Return a warning if the model was trained on much of `truth`, or else an empty string."""
    fraction = compute_leakage_fraction(model, truth)
    if fraction < _MIN_LEAKAGE_FRACTION:
        return ""
    warning = f"The model was trained on {fraction:.0%} of these scans, so these metrics overstate its accuracy."
    if model.is_room_classifier:
        return warning
    return f"{warning} Expect {model.calibration.error_m:.2f} m from one scan at a new position."


def read_ground_truth(model: Model, source: Source, options: ReadOptions | None, every_anchor: bool = False) -> Scans:
    """Read labelled scans of the model's anchors, or with `every_anchor` of all those of its survey."""
    anchor_names = model.survey.anchors if every_anchor and model.survey else model.anchors
    return read_scans(source, anchor_names, options, True, model.floor_names)


def evaluate(
    model: Model | str | Path, survey: Source, filtered: bool = True, *, options: ReadOptions | None = None, **how: Any
) -> dict[str, Any]:
    """Locate the scans of `survey` with the tag's own arithmetic, and return the accuracy metrics.

    A fix without a position counts as `unknown` and has no error. `how` is as for `locate`: smooth, filter and
    speed_m_s. Raises RadiofixError if the scans are unreadable or cannot be scored.
    """
    model = resolve_model(model)
    truth = read_ground_truth(model, survey, options)
    return compute_metrics(model, truth, locate(model, truth, filtered, **how))


def compute_metrics(model: Model, truth: Scans, fixes: pd.DataFrame) -> dict[str, Any]:
    """Return `score_fixes`. If the model was trained on `truth`, log a warning and add the cross-validation error."""
    metrics = score_fixes(fixes, truth, get_true_rooms(model, truth))
    if warning := describe_leakage(model, truth):
        log.warning("%s", warning)
        metrics["seen_in_training"] = round(compute_leakage_fraction(model, truth), 2)
        if not model.is_room_classifier:
            metrics["expected_error_m"] = round(model.calibration.error_m, _METRIC_DECIMALS)
    return metrics
