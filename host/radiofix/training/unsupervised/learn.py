"""Learns a model from scans without positions, or recalibrates an existing model with them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from radiofix_codegen.model.model_types import Model

from ...errors import RadiofixError, format_names, translate_path_errors
from ...io.model_file import resolve_model
from ...io.readers.datasets import Source, read_scans
from ...io.readers.options import ReadOptions
from ...io.scans import Anchors, Scans, concatenate_scans
from ...log.fix_log import FixLog
from ...log.schema import is_log
from ...site.anchor_source import AnchorSource, read_anchors
from .. import size_budget
from ..anchor_history import reconcile_scans
from . import consistency, log_scans
from .expectation_maximization import LinkRssi
from .initial_model import learn_from_anchors
from .large_site.recalibration import has_dense_map, recalibrate_large_site
from .recalibration import recalibrate_model
from .result import LearningResult

log = logging.getLogger(__name__)
_MAX_LISTED_WAYPOINTS = 5


@translate_path_errors
def learn(
    scans: Source | Sequence[Source] = (),
    anchors: AnchorSource | None = None,
    model: Model | str | Path | None = None,
    *,
    max_bytes: int | None = None,
    options: ReadOptions | None = None,
) -> Model:
    """Learn a model from `anchors` and `scans` without a survey, or recalibrate `model` with `scans`.

    `scans` are one or several tables or logs. Room labels, waypoints and true positions are used where they have them.
    Anchors without a position are estimated, and the model's `anchor_positions` has the estimates.
    Raises RadiofixError if there are neither anchors nor a model, or if the scans contradict them.
    """
    sources = list(scans) if isinstance(scans, list | tuple) else [scans]
    anchors = None if anchors is None else read_anchors(anchors, options)
    result = learn_from_sources(sources, anchors, None if model is None else resolve_model(model), max_bytes, options)
    log_result(result, bool(sources))
    return result.model


def learn_from_sources(
    sources: Sequence[Source],
    anchors: Anchors | None,
    model: Model | None,
    max_bytes: int | None,
    options: ReadOptions | None = None,
) -> LearningResult:
    """Read tables and logs, and pass them to `learn_from_scans`. Raises RadiofixError as `learn` does."""
    if not anchors and not model:
        raise RadiofixError("learning needs the anchors' positions, or a model to improve; give --anchors or --model")
    log_anchors = anchors
    if not anchors and model and model.anchor_positions:
        log_anchors = Anchors.from_records(model.anchor_positions)
    floor_names = anchors.floor_names if anchors else model.floor_names if model else ()
    datasets = []
    links: LinkRssi = {}
    for source in sources:
        if isinstance(source, str | Path) and is_log(Path(source)):
            scans, source_links = log_scans.read_scans_and_links(Path(source), log_anchors, model)
            links |= source_links
        else:
            scans = reconcile_scans(read_scans(source, None, options, None, floor_names), anchors)
        datasets.append(scans)
    return learn_from_scans(datasets, anchors, model, max_bytes, links)


def _check_anchor_names(datasets: list[Scans], known_names: set[str]) -> None:
    """Raise RadiofixError if the scans have none of `known_names`, and warn about their other anchors."""
    scan_names = {name for scans in datasets for name in scans.anchors}
    if any(map(len, datasets)) and not scan_names & known_names:
        raise RadiofixError(
            f"the scans have none of the anchors ({format_names(sorted(known_names))}); "
            f"they have {format_names(datasets[0].anchors)}"
        )
    if unknown_names := sorted(scan_names - known_names):
        log.warning(
            "%d of the scans' anchors have no position, so they are left out: %s",
            len(unknown_names),
            format_names(unknown_names),
        )


def _concatenate_runs(datasets: list[Scans]) -> Scans | None:
    """Concatenate `datasets`. Each scan without a time becomes a run of its own, so that the others keep theirs."""
    timed = [
        replace(scans, time_s=np.zeros(len(scans)), run=np.arange(len(scans))) if scans.time_s is None else scans
        for scans in datasets
    ]
    return concatenate_scans(timed) if timed else None


def learn_from_scans(
    datasets: list[Scans], anchors: Anchors | None, model: Model | None, max_bytes: int | None, links: LinkRssi
) -> LearningResult:
    """Recalibrate `model`, or learn a new model if it is None or an initial model.

    `anchors` or `model` is required. Raises RadiofixError if the scans contradict them.
    """
    _check_anchor_names(datasets, set(anchors.names if anchors else ()) | set(model.anchors if model else ()))
    if anchors:
        consistency.check_anchor_spacing(anchors.xy_m[anchors.has_position])
    with threadpool_limits(1):  # as in training, for reproducible floating-point sums
        if model and not model.is_initial:
            recalibrate = recalibrate_large_site if has_dense_map(model) else recalibrate_model
            return recalibrate(model, _concatenate_runs(datasets), anchors)
        if model and not anchors:
            anchors = Anchors.from_records(model.anchor_positions, rooms=model.rooms, floor_names=model.floor_names)
            anchors = replace(anchors, structure=model.structure)
        assert anchors
        surveys = [scans for scans in datasets if scans.xyz_m is not None]
        unlabelled = [scans for scans in datasets if scans.xyz_m is None]
        return learn_from_anchors(
            anchors,
            _concatenate_runs(datasets if model or not unlabelled else unlabelled),
            concatenate_scans(surveys) if surveys else None,
            links,
            size_budget.resolve_max_bytes(max_bytes),
        )


def build_initial_model(anchors: Anchors, log_path: Path) -> Model:
    """Return a model from the anchors' positions, and from the RSSI between them if the log exists and has any."""
    links: LinkRssi = {}
    if log_path.exists():
        with FixLog(log_path, create=False) as fix_log:
            links = log_scans.read_link_rssi(fix_log, anchors)
    return learn_from_scans([], anchors, None, None, links).model


def log_result(result: LearningResult, had_scans: bool) -> None:
    """Log the faults of `result`, and what the user should do if its coverage is insufficient."""
    coverage = result.coverage
    for fault in result.faults:
        log.info("%s", fault)
    for estimate in result.anchor_estimates or ():
        log.info("%s.", estimate)
    for x_m, y_m in result.mistaken_waypoints_m[:_MAX_LISTED_WAYPOINTS]:
        log.warning("The waypoint x = %.1f, y = %.1f contradicts the readings, so it is not used.", x_m, y_m)
    if (unlisted_count := len(result.mistaken_waypoints_m) - _MAX_LISTED_WAYPOINTS) > 0:
        log.warning("So do %d more. Check that waypoints and anchors have the same origin and axes.", unlisted_count)
    if not coverage.is_usable and had_scans:
        outcome = "The model is from the anchors alone" if result.is_changed else "The model is unchanged"
        log.warning("There is too little to learn from: the tag hardly moved. %s. %s", outcome, coverage.advice)
    elif not coverage.is_usable and result.is_changed:
        log.warning("This initial model is rough. Walk around with a tag for five minutes, and run `radiofix learn`.")
    elif not result.is_changed:
        log.info("No correction fits these scans better than the model, so it is unchanged.")
    elif coverage.unvisited_areas and not coverage.is_sufficient and not result.faults:
        percent = 100 * coverage.visited_fraction
        log.warning("The scans cover %.0f%% of the site; the rest is extrapolated. %s", percent, coverage.advice)
