"""Compares the accuracy and the cost of methods and filters, on a test set or by cross-validation."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model.model_types import Array, ExternalEstimator, Model
from radiofix_codegen.mpy import compile_mpy

from ..errors import RadiofixError, translate_path_errors
from ..evaluation import plots, resampling
from ..evaluation.accuracy import compute_errors_m, describe_leakage, score_fixes
from ..io.model_file import check_model_output, save_model
from ..io.readers.datasets import Source, read_scans, read_survey
from ..io.readers.options import ReadOptions
from ..io.scans import Anchors, Scans
from ..simulator.battery_estimate import ChargeEstimator, Usage, count_anchors_in_range, create_charge_estimator
from ..site.anchor_source import AnchorSource, read_anchors
from ..site.boards import load_board
from ..site.memory_budget import check_tag_memory, compute_ram_bytes
from ..tracking.batch_tracking import locate
from ..tracking.filter_selection import check_filter_kind, replace_filter
from ..training import external_regressors, pipeline, size_budget
from ..training.methods import list_method_names
from . import cost

log = logging.getLogger(__name__)
_RANGE_BASED_METHODS = ("centroid", "multilateration", "tcgrnn", "trilateration")
_RADIOS = ("espnow", "ble", "wifi")
_METRIC_COLUMNS = ("median_m", "p90_m", "within_radius", "floor_hit", "doubtful", "unknown")
_COST_COLUMN_TYPES = {
    "tag_bytes": "Int64",
    "ram_bytes": "Int64",
    "fits": "boolean",
    "instructions_per_fix": "Int64",
    "charge_per_fix_c": "float64",
    "charge_per_fix_margin_c": "float64",
}
_INTERVAL_S = 10.0  # between fixes; it decides only whether a board restarts for each
_BATTERY_MAH = 1.0  # does not affect the charge of a fix

type Trainer = Callable[[Scans], Model]


class _CostEstimator:
    """Computes a model's size and cost per fix on one board. All models share one simulation of the radio."""

    def __init__(self, board: str, radio: str, scans: Scans) -> None:
        if radio not in _RADIOS:
            raise RadiofixError(f"no radio is named {radio!r}; choose from {', '.join(_RADIOS)}")
        self._board = load_board(board)
        cost.check_emulator(self._board)
        check_tag_memory(self._board, radio)
        self._usage = Usage(board, radio, _INTERVAL_S, _BATTERY_MAH)
        self._scans = scans
        self._anchor_count = 0
        self._get_charge_estimator = cache(self._simulate_firmware)

    def _simulate_firmware(self) -> ChargeEstimator:
        log.info("Simulating a tag with %d anchors, for the charge of a fix", self._anchor_count)
        return create_charge_estimator(replace(self._usage, anchors=self._anchor_count))

    def estimate_costs(self, model: Model) -> dict[str, Any]:
        """Return the values of _COST_COLUMN_TYPES for a model that runs on a node."""
        program = generate_program(model)
        kernel = compile_mpy(program.source, self._board.march)
        try:
            check_tag_memory(self._board, self._usage.radio, compute_ram_bytes(program, b""), len(kernel))
            fits = True
        except RadiofixError:
            fits = False
        batch = cost.sample_batch(model, program, self._scans, filtered=True)
        self._anchor_count = self._anchor_count or count_anchors_in_range(model.survey)
        charge = self._get_charge_estimator()(model, batch)
        instruction_count = charge.instruction_count
        if self._board.march != "rv32imc":
            instruction_count = round(float(np.mean(cost.count_instructions(program, batch, self._board))))
        return {
            "tag_bytes": len(program.table) + len(kernel),
            "ram_bytes": compute_ram_bytes(program, kernel),
            "fits": fits,
            "instructions_per_fix": instruction_count,
            "charge_per_fix_c": charge.charge_c,
            "charge_per_fix_margin_c": charge.margin_c,
        }


def _name_methods(methods: Any, anchors: Anchors | None) -> dict[str, Any]:
    """Return each method's name or regressor by the name of its rows. Raises RadiofixError for an invalid one."""
    if isinstance(methods, str) or hasattr(methods, "fit"):
        methods = [methods]
    if not methods:
        methods = [name for name in list_method_names() if anchors or name not in _RANGE_BASED_METHODS]
    named_methods = {str(name): method for name, method in methods.items()} if isinstance(methods, Mapping) else {}
    for method in () if named_methods else methods:
        name = method if isinstance(method, str) else type(method).__name__
        is_repeated = name in named_methods and not isinstance(method, str)
        named_methods[f"{name} {len(named_methods) + 1}" if is_repeated else name] = method
    for method in named_methods.values():
        if isinstance(method, str):
            pipeline.check_method_name(method)
        else:
            external_regressors.check_regressor(method)
    return named_methods


def _train_model(name: str, method: Any, anchors: Anchors | None, board: str | None, survey: Scans) -> Model:
    if isinstance(method, str):
        return pipeline.train_quietly(survey, anchors, method)
    return external_regressors.fit_regressor(name, method, survey, anchors, board)


def _cross_validate(train: Trainer, survey: Scans, folds: Array, filters: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return, for each filter, the fix of each scan by a model that was trained without the scan's fold."""
    parts: dict[str, list[pd.DataFrame]] = {name: [] for name in filters}
    for fold in np.unique(folds):
        model = train(survey.select_rows(folds != fold))
        rows = np.flatnonzero(folds == fold)
        for name in filters:
            parts[name].append(locate(model, survey.select_rows(rows), filter=name).set_axis(rows))
    return {name: pd.concat(frames).sort_index() for name, frames in parts.items()}


def _select_filters(filters: str | Sequence[str], test: Scans, is_cross_validated: bool) -> list[str]:
    """Return the filters' names. A survey of stationary scans has no motion, so by default it is not filtered."""
    is_tracked = resampling.is_walked(test) if is_cross_validated else test.time_s is not None
    filters = [filters] if isinstance(filters, str) else filters
    names = list(dict.fromkeys(filters or (("none", "kalman", "adaptive") if is_tracked else ("none",))))
    for name in names:
        check_filter_kind(name)
    if test.time_s is None and names != ["none"]:
        raise RadiofixError("the test has no times, so there is nothing to filter")
    return names


def _plan_model_paths(directory: Path, names: Sequence[str], filters: Sequence[str]) -> dict[tuple[str, str], Path]:
    """Return the path of each model. Raises RadiofixError if two are equal, or one is a file of another kind."""
    stems = {name: re.sub(r"\W+", "-", name).strip("-").lower() for name in names}
    if len(set(stems.values())) < len(stems):
        raise RadiofixError(f"two of the methods {', '.join(names)} would be saved as one file; rename one")
    directory.mkdir(parents=True, exist_ok=True)
    paths = {(name, kind): directory / f"{stem}-{kind}.model" for name, stem in stems.items() for kind in filters}
    for path in paths.values():
        check_model_output(path)
    return paths


def _score_accuracy(fixes: pd.DataFrame, test: Scans, estimates_floors: bool) -> dict[str, Any]:
    metrics = score_fixes(fixes, test if estimates_floors else replace(test, floor=None))
    low_m, high_m = resampling.compute_mean_interval(compute_errors_m(fixes, test), test)
    row = {"mean_m": metrics["mean_m"], "mean_low_m": round(low_m, 4), "mean_high_m": round(high_m, 4)}
    return row | {name: metrics.get(name) for name in _METRIC_COLUMNS if name != "floor_hit" or test.floor is not None}


@translate_path_errors
def compare(
    survey: Source,
    test: Source | None = None,
    anchors: AnchorSource | None = None,
    methods: Sequence[Any] | Mapping[str, Any] = (),
    filters: Sequence[str] = (),
    *,
    board: str | None = "esp32c3",
    radio: str = "espnow",
    folds: int = 5,
    plot: str | Path | None = None,
    cost_plot: str | Path | None = None,
    model_directory: str | Path | None = None,
    options: ReadOptions | None = None,
) -> pd.DataFrame:
    """Return a row of accuracy and cost for each method and filter, in order of mean error.

    Without `test`, the survey is cross-validated in `folds` folds of whole positions or walks. `methods` has names
    and scikit-learn regressors, optionally by label; the default is every method that can run. `mean_low_m` and
    `mean_high_m` are a 95% confidence interval. The costs are for `board` and `radio`, and are missing for a method
    that runs only on the host; with `board` None, only `tag_bytes` is computed. `plot` and `cost_plot` name image
    files, for the error distributions and for error against cost. The models are saved in `model_directory`.
    Raises RadiofixError if a table has no positions, or if a filter is requested and the scans have no times.
    """
    for path in filter(None, (plot, cost_plot)):
        plots.check_figure_output(Path(path))
    if cost_plot and (not board or (plot and Path(plot) == Path(cost_plot))):
        raise RadiofixError("the plot of error against cost needs a board, and a file of its own")
    survey = read_survey(survey, options)
    scored = survey if test is None else read_scans(test, survey.anchors, options, True, survey.floor_names)
    if survey.xyz_m is None or scored.xyz_m is None:
        raise RadiofixError("comparing methods needs x and y in both tables")
    anchor_list = survey.recorded_anchors if anchors is None else read_anchors(anchors, options, survey.floor_names)
    named_methods = _name_methods(methods, anchor_list)
    filters = _select_filters(filters, scored, is_cross_validated=test is None)
    if test is None:
        groups, scan_folds = resampling.split_survey(survey, folds)
        # The filter restarts in each group, since the scans between two groups may be in another fold.
        scored = replace(survey, run=groups * (survey.compute_track_ids().max() + 1) + survey.compute_track_ids())
    cost_estimator = _CostEstimator(board, radio, scored) if board else None
    model_paths = _plan_model_paths(Path(model_directory), list(named_methods), filters) if model_directory else {}

    rows = []
    errors_m: dict[str, Array] = {}
    for name, method in named_methods.items():
        log.info("Training %s", name)
        train = partial(_train_model, name, method, anchor_list, board)
        trained = train(survey)
        held_out = _cross_validate(train, scored, scan_folds, filters) if test is None else {}
        for filter_name in filters:
            model = replace_filter(trained, filter_name)
            fixes = held_out[filter_name] if held_out else locate(model, scored)
            row = {"method": name, "filter": filter_name} | _score_accuracy(fixes, scored, isinstance(method, str))
            row |= dict.fromkeys(_COST_COLUMN_TYPES if board else ["tag_bytes"])
            if can_run_on_node(model) and cost_estimator:
                row |= cost_estimator.estimate_costs(model)
            elif can_run_on_node(model):
                row["tag_bytes"] = size_budget.compute_bundle_bytes(generate_program(model))
            row["settings"] = model.settings
            if model_paths and not isinstance(model.estimator, ExternalEstimator):
                save_model(model, model_paths[name, filter_name])
                row["model_file"] = str(model_paths[name, filter_name])
            rows.append(row)
            errors_m[name if filter_name == "none" else f"{name}, {filter_name}"] = compute_errors_m(fixes, scored)
    if test is not None and (warning := describe_leakage(model, scored)):
        log.warning("%s", warning)
    results = pd.DataFrame(rows)
    results = results.astype({name: dtype for name, dtype in _COST_COLUMN_TYPES.items() if name in results})
    if plot:
        plots.save_figure(plots.draw_error_distribution(errors_m), Path(plot))
    if cost_plot and board:
        plots.save_figure(plots.draw_error_against_cost(results, load_board(board).name), Path(cost_plot))
    return results.sort_values("mean_m", kind="stable", ignore_index=True)
