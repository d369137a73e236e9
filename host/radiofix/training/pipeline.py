"""Trains a calibrated model from a survey."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.model_types import Array, FilterSettings, Model

from ..errors import RadiofixError
from ..io.readers.datasets import Source, read_survey
from ..io.readers.options import ReadOptions
from ..io.scans import Anchors, Scans, order_by_time
from ..site.anchor_source import AnchorSource, read_anchors
from ..tracking.filter_selection import replace_filter
from . import calibration, methods, room_classifier, size_budget
from .data import FitResult, TrainingData
from .room_outlines import infer_room_outlines
from .settings import Settings

log = logging.getLogger(__name__)
_NOTABLE_FLOOR_ERROR_RATIO = 1.2  # a complete survey stays below it
_POSITION_FIELD_NAMES = ("xyz_m", "anchors_m")  # in the dataclasses of a model


def train(
    survey: Source,
    anchors: AnchorSource | None = None,
    method: str = "auto",
    max_bytes: int | None = None,
    *,
    options: ReadOptions | None = None,
    filter: str | None = None,
    speed_m_s: float | None = None,
    **settings: Any,
) -> Model:
    """Fit a model to a survey. The same survey and `seed` always give the same model.

    `max_bytes` limits the table and the kernel together. `settings` are `seed`, and those that `method` would else
    choose by cross-validation: `spread_db`, `centres` and `layers`. `max_table_bytes` limits the table alone.
    Raises RadiofixError for an unreadable survey, a setting that `method` lacks, or a limit that no model can meet.
    """
    check_method_name(method)
    method_module = import_module(f"{methods.__name__}.{method}")
    limit_bytes = size_budget.resolve_max_bytes(max_bytes)
    parsed_settings = Settings.parse_options(method, getattr(method_module, "SETTINGS", ()), settings)
    survey = sort_by_time(read_survey(survey, options))
    anchors = survey.recorded_anchors if anchors is None else read_anchors(anchors, options, survey.floor_names)
    if anchors and not anchors.has_position.all():  # training estimates the position of an anchor that is not listed
        anchors = anchors.select(anchors.has_position)
    with threadpool_limits(1):  # the matrices are small, and one thread makes floating-point sums reproducible
        if survey.xyz_m is None:
            if method != "auto":
                raise RadiofixError(f"the survey has rooms and no x and y, which {method} needs; omit --method")
            return room_classifier.train_room_classifier(survey, anchors, limit_bytes, parsed_settings.seed)
        data = TrainingData(survey, anchors, parsed_settings, choose_filter(method, survey))
        log.info("Fitting %s to %d reference points and %d anchors", method, data.point_count, len(data.anchor_names))
        fit: FitResult = method_module.fit(data, limit_bytes)
    model = replace_filter(build_model(method, survey, data, fit), filter, speed_m_s)
    log.info("Chose %s", fit.description)
    if can_run_on_node(model):
        size_bytes = size_budget.compute_bundle_bytes(generate_program(model))
        size_budget.check_size(size_bytes, limit_bytes)
        log.info("The table and kernel take %s bytes%s", f"{size_bytes:,}", fit.size_note and f". {fit.size_note}")
    elif max_bytes:
        raise RadiofixError(f"--max-bytes limits a model on a tag, and method {method} runs only on the host")
    _log_expected_accuracy(model, data, fit)
    return model


def check_method_name(method: str) -> None:
    """Raise RadiofixError unless `method` names a method."""
    method_names = methods.list_method_names()
    if method not in method_names:
        raise RadiofixError(f"no method is named {method!r}; choose from {', '.join(method_names)}")


def sort_by_time(survey: Scans) -> Scans:
    """Return `survey` by track and time, if it has times. The folds and the speed estimate use consecutive scans."""
    if survey.time_s is None:
        return survey
    return survey.select_rows(order_by_time(survey.time_s, survey.compute_track_ids()))


def build_model(method: str, survey: Scans, data: TrainingData, fit: FitResult) -> Model:
    """Return `fit` as a calibrated model in the site's coordinates."""
    anchor_names = data.get_anchor_names(fit.anchor_mask)
    model = Model(
        method,
        anchor_names,
        data.floors,
        fit.bounds_m + data.origin_m,
        translate_positions(fit.estimator, data.origin_m),
        fit.tracking.calibration if fit.tracking else calibration.calibrate_fit(data, fit),
        fit.tracking.filter_settings if fit.tracking else data.filter_settings,
        uses_motion_prior=bool(fit.bandwidth_m),
        survey=translate_positions(data.get_survey_summary(), data.origin_m),
        floor_names=survey.floor_names,
        settings=fit.description,
        scan_hashes=survey.sample_hashes(anchor_names),
        simulated=survey.simulated,
    )
    model = attach_site(model, data.anchor_list)
    if survey.room is not None and not model.rooms:
        return replace(model, rooms=infer_room_outlines(survey.positions_m[:, :2], survey.floor, survey.room))
    return model


def _log_expected_accuracy(model: Model, data: TrainingData, fit: FitResult) -> None:
    calibrated = model.calibration
    floor_accuracy = np.mean(fit.held_out.floor == data.validation_positions.floor)
    errors_m = fit.tracking.scan_errors_m if fit.tracking else data.compute_errors_m(fit.held_out)
    log.info(
        "Expect a mean error of %.2f m from one scan, and a 90th percentile of %.2f m%s (by cross-validation)",
        calibrated.error_m,
        calibrated.floor_error_ratio * np.quantile(errors_m, 0.9),
        f", on the right floor {floor_accuracy:.0%} of the time" if len(data.floors) > 1 else "",
    )
    if calibrated.floor_error_ratio > _NOTABLE_FLOOR_ERROR_RATIO:
        log.info(
            "That is for the whole floor, part of which was not surveyed. In the surveyed part, expect %.2f m",
            calibrated.surveyed_error_m,
        )
    if fit.tracking:
        tracked_error_m = fit.tracking.tracked_errors_m.mean()
        log.info("Expect a mean error of %.2f m while tracking (on held-out trajectories)", tracked_error_m)


def choose_filter(method: str, survey: Scans) -> FilterSettings:
    """Return the adaptive filter for the default method, unless the survey's speed indicates a vehicle."""
    speed_m_s, correlation_time_s = calibration.estimate_motion(survey)
    is_adaptive = method == "auto" and speed_m_s <= filter_constants.INITIAL_SPEED_M_S
    return FilterSettings("adaptive" if is_adaptive else "kalman", speed_m_s, correlation_time_s)


def attach_site(model: Model, anchors: Anchors | None) -> Model:
    """Return `model` with the site's anchor positions, rooms, floor names and structure."""
    if not anchors:
        return model
    positions = tuple(anchor for anchor in anchors.to_records() if anchor.name in model.anchors)
    floor_names = anchors.floor_names or model.floor_names
    return replace(
        model, anchor_positions=positions, rooms=anchors.rooms, floor_names=floor_names, structure=anchors.structure
    )


@contextmanager
def suppress_training_log() -> Iterator[None]:
    """Hide this package's progress messages and warnings, for a model that is only an intermediate result."""
    logger = logging.getLogger(__package__)
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)


train_quietly = suppress_training_log()(train)


def translate_positions(instance: Any, origin_m: Array) -> Any:
    """Return the dataclass `instance` with `origin_m` added to every position in it, also in nested dataclasses."""
    changes = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if field.name in _POSITION_FIELD_NAMES:
            changes[field.name] = value + origin_m[: value.shape[1]]
        elif is_dataclass(value):
            changes[field.name] = translate_positions(value, origin_m)
    return replace(instance, **changes)
