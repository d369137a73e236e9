"""A self-contained HTML report of a model's accuracy, and of where more surveying would help."""

import base64
import logging
from collections.abc import Callable
from functools import partial
from itertools import batched, compress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model.model_types import Array, Model, SurveySummary

from ..errors import RadiofixError
from ..io.files import check_output_path, write_atomically
from ..io.scans import Anchors, Scans
from ..site import Site
from ..tracking.batch_tracking import compute_timeline, locate
from ..training import pipeline, size_budget
from . import plots
from .accuracy import compute_errors_m, describe_leakage, get_true_floors, get_true_rooms, score_fixes
from .knn_baseline import locate_with_tuned_knn
from .weak_areas import WeakArea, find_weak_areas

log = logging.getLogger(__name__)
_SIGNATURE = b'<meta name="generator" content="radiofix">'
_MAX_SIGNATURE_OFFSET = 200  # in bytes from the start of the file
_MAX_SCAN_COUNT = 20_000
_MAX_PANEL_COUNT = 12  # floors, or anchors, that get a map
_MAX_TRAJECTORY_COUNT = 4
_MAX_TRAJECTORY_SCAN_COUNT = 400
_MAX_TUNING_SCAN_COUNT = 1000
_CANDIDATE_SPEEDS_M_S = (0.25, 0.5, 1.0, 2.0)
_NARROW_WIDTH_IN = 3.7  # a 390 px phone shows this at about 96 px an inch, so 9 pt text is 12 px high
_NARROW_DPI = 190  # two image pixels for each CSS pixel
_ANCHORS_PER_FIGURE = 4
_MAX_TITLE_LENGTH = 17  # characters above an anchor's map; a MAC address fits


def _encode_figure(figure: Figure, dpi: int = _NARROW_DPI) -> str:
    """Return `figure` as a data URL of a PNG."""
    return "data:image/png;base64," + base64.b64encode(plots.encode_figure(figure, dpi=dpi)).decode()


def _encode_both_sizes(draw: Callable[[bool], Figure]) -> dict[str, str]:
    """Return the images for wide and narrow screens. The argument of `draw` is true for the narrow one."""
    return {"wide": _encode_figure(draw(False), plots.DEFAULT_DPI), "narrow": _encode_figure(draw(True))}


def _get_floor_name(model: Model, site: Site | None, floor: int) -> str:
    """Return the floor's name in `site`, or else in `model`, or else its number as "Floor 1"."""
    names = dict(model.floor_names) | {
        entry.number: entry.name for entry in (site.floors if site else ()) if entry.name
    }
    return names.get(floor, f"Floor {floor}")


def _fit_multilateration(model: Model, summary: SurveySummary) -> Model | None:
    """Return multilateration fitted to the mean RSSI at each reference point, or None without anchor positions."""
    floor = np.array(model.floors)[summary.reference_points.floor]
    survey = Scans(summary.anchors, summary.rssi_dbm.astype(np.float32), summary.reference_points.xyz_m, floor)
    has_position = np.isfinite(summary.anchors_m[:, 0])
    anchors = (
        Anchors(tuple(compress(summary.anchors, has_position)), summary.anchors_m[has_position])
        if has_position.any()
        else None
    )
    try:
        return pipeline.train_quietly(survey, anchors, "multilateration")
    except RadiofixError:
        log.info("The report has no multilateration: the model was trained without --anchors")
        return None


def _locate_with_tuned_filter(baseline: Model, truth: Scans, filtered: bool) -> pd.DataFrame:
    """Return the baseline's fixes, with its filter's speed tuned on the test scans themselves."""
    if not filtered or truth.time_s is None:
        return locate(baseline, truth, False)
    tuning_scans = truth.select_rows(np.arange(min(len(truth), _MAX_TUNING_SCAN_COUNT)))

    def compute_mean_error_m(speed_m_s: float) -> float:
        fixes = locate(baseline, tuning_scans, speed_m_s=speed_m_s)
        return float(pd.Series(compute_errors_m(fixes, tuning_scans)).mean())

    return locate(baseline, truth, speed_m_s=min(_CANDIDATE_SPEEDS_M_S, key=compute_mean_error_m))


def _draw_error_maps(
    model: Model, site: Site | None, positions: Array, errors_m: Array, weak_areas: list[WeakArea]
) -> list[dict[str, str]]:
    """Return a map of the mean error at each true position for each floor, with `weak_areas` numbered."""
    means_m = pd.Series(errors_m).groupby(list(positions.T)).mean().sort_values()
    x, y, floors = (means_m.index.get_level_values(level) for level in range(3))
    style = {"cmap": "YlOrRd", "vmin": 0, "vmax": np.nanquantile(errors_m, 0.95), "edgecolors": "#0003"}

    def draw_floor(floor: int, is_narrow: bool) -> Figure:
        figure, (axes,) = plots.create_figure(size_in=(_NARROW_WIDTH_IN, 3.9) if is_narrow else (7, 5))
        if site:
            plots.draw_site(axes, site, floor)
        else:
            plots.draw_layout(axes, model.rooms, model.structure.obstacles, model.anchor_positions, floor)
        on_floor = floors == floor
        dots = axes.scatter(x[on_floor], y[on_floor], 22, means_m[on_floor], linewidths=0.3, **style)
        for rank, area in enumerate(weak_areas, 1):
            if area.floor == floor:
                axes.text(area.x, area.y, rank, color="white", ha="center", va="center", bbox={"boxstyle": "circle"})
        axes.set_title(_get_floor_name(model, site, floor))
        figure.colorbar(dots, ax=axes, label="error (m)", shrink=0.7, location="bottom" if is_narrow else "right")
        return figure

    return [_encode_both_sizes(partial(draw_floor, int(floor))) for floor in np.unique(floors)[:_MAX_PANEL_COUNT]]


def _summarise_floors(fixes: pd.DataFrame, true_floors: Array, errors_m: Array) -> list[dict[str, Any]]:
    """Return a row for each true floor, with the three floors that it is most often mistaken for."""
    rows = pd.DataFrame({"floor": true_floors.astype(int), "error_m": errors_m, "estimate": fixes.floor}).dropna()
    return [
        {
            "floor": floor,
            "fixes": len(group),
            "error_m": group.error_m.mean(),
            "hit_rate": (group.estimate == floor).mean(),
            "confusion_counts": group.estimate[group.estimate != floor].astype(int).value_counts()[:3].to_dict(),
        }
        for floor, group in rows.groupby("floor")
    ]


def _draw_trajectories(truth: Scans, fixes: pd.DataFrame) -> list[str]:
    """Return an image of the true and estimated trajectory for each of the longest runs."""
    order, elapsed_ms = compute_timeline(truth, True)
    runs = sorted(np.split(order, np.flatnonzero(elapsed_ms < 0)[1:]), key=len, reverse=True)
    images = []
    for run in runs[:_MAX_TRAJECTORY_COUNT]:
        rows = run[:_MAX_TRAJECTORY_SCAN_COUNT]
        figure, (axes,) = plots.create_figure(size_in=(_NARROW_WIDTH_IN, 3.3))
        plots.configure_map_axes(axes)
        plots.draw_trajectories(axes, truth.positions_m[rows], fixes[["x", "y"]].to_numpy()[rows])
        images.append(_encode_figure(figure))
    return images


def _summarise_anchors(model: Model, truth: Scans) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each anchor's detection rate and RSSI range, and RSSI maps of the most often detected ones."""
    readings = pd.DataFrame(truth.get_rssi_dbm(model.anchors), columns=model.anchors)
    table = pd.DataFrame({"rate": readings.notna().mean(), "min_dbm": readings.min(), "max_dbm": readings.max()})
    table = table.sort_values("rate", ascending=False, kind="stable")
    style = {"cmap": "viridis", "vmin": table.min_dbm.min(), "vmax": table.max_dbm.max()}
    images = []
    for names in batched(table.index[:_MAX_PANEL_COUNT], _ANCHORS_PER_FIGURE, strict=False):
        figure, panels = plots.create_figure(2, 2, (_NARROW_WIDTH_IN / 2, 1.9))
        for name, axes in zip(names, panels, strict=False):
            axes.plot(*truth.positions_m[readings[name].isna()].T[:2], ".", color="#e2e8f0", markersize=3, zorder=0)
            dots = axes.scatter(*truth.positions_m.T[:2], 6, readings[name], **style)
            axes.set(aspect="equal", xticks=[], yticks=[])
            axes.set_title(name[:_MAX_TITLE_LENGTH], fontsize=9)
        for axes in panels[len(names) :]:
            axes.set_axis_off()
        figure.colorbar(dots, ax=panels, label="RSSI (dBm); grey is not detected", shrink=0.7, location="bottom")
        images.append(_encode_figure(figure))
    return table.reset_index(names="name").to_dict("records"), images


def _compute_radius_coverage(fixes: pd.DataFrame, errors_m: Array) -> list[dict[str, Any]]:
    """Return the mean radius, the mean error and the fraction within the radius, for each quartile of the radius."""
    table = pd.DataFrame({"radius_m": fixes.radius, "error_m": errors_m, "within": errors_m <= fixes.radius}).dropna()
    quartiles = table.groupby(np.ceil(4 * table.radius_m.rank(pct=True)))
    return list(quartiles.mean().join(quartiles.size().rename("fixes")).to_dict("records"))


def _build_position_sections(
    model: Model, truth: Scans, fixes: pd.DataFrame, filtered: bool, site: Site | None
) -> dict[str, Any]:
    """Return the template's variables for the sections that need true positions."""
    name = f"radiofix ({model.method})"
    fixes_by_method = {name: fixes}
    knn_settings = None
    if model.survey:
        fixes_by_method["kNN"], knn_settings = locate_with_tuned_knn(model.survey, model.floors, truth, filtered)
        if multilateration := _fit_multilateration(model, model.survey):
            fixes_by_method["multilateration"] = _locate_with_tuned_filter(multilateration, truth, filtered)
    fixes_by_method = {method: frame for method, frame in fixes_by_method.items() if frame.x.notna().any()}
    scores = {method: score_fixes(frame, truth) for method, frame in fixes_by_method.items()}
    errors_m = {method: compute_errors_m(fixes_by_method[method], truth) for method in scores}
    true_floors = get_true_floors(model, truth)
    positions = np.c_[truth.positions_m[:, :2], true_floors]
    weak_areas = find_weak_areas(positions, errors_m[name])
    anchors, anchor_maps = _summarise_anchors(model, truth)
    return {
        "scores": scores,
        "knn_settings": knn_settings,
        "distribution": _encode_both_sizes(
            lambda is_narrow: plots.draw_error_distribution(errors_m, (_NARROW_WIDTH_IN, 3) if is_narrow else (7, 3.6))
        ),
        "error_maps": _draw_error_maps(model, site, positions, errors_m[name], weak_areas),
        "floors": _summarise_floors(fixes, true_floors, errors_m[name]) if len(model.floors) > 1 else [],
        "paths": [] if truth.time_s is None else _draw_trajectories(truth, fixes),
        "radius_coverage": _compute_radius_coverage(fixes, errors_m[name]),
        "anchors": anchors,
        "anchor_maps": anchor_maps,
        "weak_areas": weak_areas,
    }


def write_report(
    path: Path, model: Model, model_name: str, truth: Scans, fixes: pd.DataFrame, filtered: bool, site: Site | None
) -> None:
    """Write the report on `fixes`, which `model` made from the scans `truth`, to `path`.

    `filtered` says whether the tracking filter was on, and `site` adds floor plans. Only the first 20,000 scans
    are used. Raises RadiofixError if `path` exists and is not a report.
    """
    check_output_path(path, _SIGNATURE, "a radiofix report", _MAX_SIGNATURE_OFFSET)
    scan_count = len(truth)
    truth = truth.select_rows(np.arange(min(scan_count, _MAX_SCAN_COUNT)))
    fixes = fixes[:_MAX_SCAN_COUNT]
    metrics = score_fixes(fixes, truth, get_true_rooms(model, truth))
    program = generate_program(model) if can_run_on_node(model) else None
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html.j2").render(
        model=model,
        title=f"{site.name}: {model_name}" if site else model_name,
        description=truth.description,
        leakage_warning=describe_leakage(model, truth),
        simulated=model.simulated or truth.simulated,
        omitted_count=scan_count - len(truth),
        tracked=filtered and truth.time_s is not None,
        metrics=metrics,
        get_floor_name=partial(_get_floor_name, model, site),
        table_bytes=program and len(program.table),
        bundle_bytes=program and size_budget.compute_bundle_bytes(program),
        **(_build_position_sections(model, truth, fixes, filtered, site) if "mean_m" in metrics else {}),
    )
    write_atomically(path, page.encode())
