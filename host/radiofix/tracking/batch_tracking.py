"""Computes the fixes for a table of scans, with the kernel that a tag runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model.model_types import Array, Model, encode_rssi
from radiofix_codegen.odometry import generate_odometry_program, supports_odometry
from radiofix_codegen.runners import cpython, micropython
from radiofix_codegen.runners.batch import HEADING_X_COLUMN, HEADING_Y_COLUMN, STATUS_COLUMN, USAGE_COLUMN, Batch
from radiofix_node.positioning import kernel_runner, odometry
from radiofix_node.tracker import ZoneState
lazy from radiofix_codegen.runners import rv32, xtensa

from ..errors import RadiofixError
from ..io.model_file import resolve_model
from ..io.readers.datasets import Source, read_scans
from ..io.readers.options import ReadOptions
from ..io.scans import Scans, order_by_time
from ..site.floor_plan import encode_rooms_for_node
from .filter_selection import replace_filter
lazy from . import float_odometry, float_tracker, unscented
lazy from .smoothing import smooth_results

_RUNNER_NAMES = ("host", "micropython", "rv32", "xtensa")
_MIN_MICROPYTHON_WORKLOAD = 2_000_000  # scans times table bytes; below it, starting MicroPython saves no time


def compute_timeline(scans: Scans, filtered: bool) -> tuple[Array, Array]:
    """Return the scans' indices in tracking order, and the time in ms since the previous scan, in that order.

    The time is RESET_ELAPSED_MS where a track starts, and everywhere if the scans have no times or are not `filtered`.
    """
    if scans.time_s is None or not filtered or not len(scans):
        return np.arange(len(scans)), np.full(len(scans), kernel_runner.RESET_ELAPSED_MS)
    track_ids = scans.compute_track_ids()
    time_ms = np.rint((scans.time_s - scans.time_s.min()) * 1000)
    order = order_by_time(time_ms, track_ids)
    elapsed_ms = np.minimum(np.diff(time_ms[order], prepend=np.inf), kernel_runner.MAX_ELAPSED_MS)
    is_new_track = np.diff(track_ids[order], prepend=-1) != 0
    is_reset = is_new_track | (elapsed_ms < 0)  # a clock that goes back also resets the filter
    return order, np.where(is_reset, kernel_runner.RESET_ELAPSED_MS, elapsed_ms).astype(np.int64)


def build_batch(model: Model, scans: Scans, filtered: bool) -> tuple[Array, Batch]:
    """Return the scans' indices in tracking order, and the scans in that order as the kernel's input."""
    order, elapsed_ms = compute_timeline(scans, filtered and model.filter.kind != "none")
    return order, Batch(encode_rssi(scans.get_rssi_dbm(model.anchors))[order], elapsed_ms)


def encode_odometry(odometry_m: Array) -> Array:
    """Return the odometry kernel's inputs, (scans, 3), for `Scans.odometry_m`. A displacement takes precedence."""
    x_mm, y_mm, distance_mm = np.rint(1000 * odometry_m.T).clip(-odometry.MAX_TOTAL_MM, odometry.MAX_TOTAL_MM)
    has_displacement = np.isfinite(x_mm)
    kinds = np.select([has_displacement, np.isfinite(distance_mm)], [odometry.DISPLACEMENT, odometry.DISTANCE])
    return np.nan_to_num(np.c_[kinds, np.where(has_displacement, x_mm, distance_mm), y_mm]).astype(np.int64)


def compute_results(model: Model, batch: Batch, on: str | None = None) -> Array:
    """Return the kernel's results, a row for each scan, from the runner `on`, or from the fastest installed one.

    A host-only model runs in floating point. Raises RadiofixError if `on` is unknown or cannot run the model.
    """
    if on not in (None, *_RUNNER_NAMES):
        raise RadiofixError(f"cannot run on {on!r}; choose from {', '.join(_RUNNER_NAMES)}")
    if not can_run_on_node(model) and on in (None, "host"):
        if batch.odometry_inputs is not None:
            return np.asarray(np.rint(float_odometry.track_batch(model, batch)), np.int64)
        track_batch = unscented.track_batch if model.filter.kind == "ukf" else float_tracker.track_batch
        return np.asarray(np.rint(track_batch(model, batch.rssi_dbm, batch.elapsed_ms)), np.int64)
    program = generate_program(model) if batch.odometry_inputs is None else generate_odometry_program(model)
    if on == "rv32":
        return rv32.run_batch(program, batch)
    if on == "xtensa":
        return xtensa.run_batch(program, batch)
    is_large = len(batch) * len(program.table) > _MIN_MICROPYTHON_WORKLOAD
    if on == "micropython" or (on is None and is_large and micropython.find_installed_interpreter()):
        return micropython.run_batch(program, batch)
    return cpython.run_batch(program, batch)


def locate(
    model: Model | str | Path,
    scans: Source,
    filtered: bool = True,
    on: str | None = None,
    *,
    smooth: bool = False,
    filter: str | None = None,
    speed_m_s: float | None = None,
    options: ReadOptions | None = None,
) -> pd.DataFrame:
    """Return one fix for each scan, in the scans' order, with lengths in metres.

    `on` is "host", "micropython", "rv32" or "xtensa". All give the same fixes, and None selects the fastest installed.
    `smooth` lets each fix use later scans too. `filter` and `speed_m_s` override the model's filter settings.
    Scans with `dx` and `dy`, or `travel`, are fused with them, and the fixes gain `heading` and `odometry`.
    Raises RadiofixError for invalid input.
    """
    model = replace_filter(resolve_model(model), filter, speed_m_s)
    source = scans
    scans = read_scans(source, model.anchors, options)
    if smooth and (scans.time_s is None or not filtered or model.filter.kind == "none"):
        raise RadiofixError("smoothing needs scans with times, and the filter on")
    order, batch = build_batch(model, scans, filtered)
    if scans.odometry_m is not None and supports_odometry(model) and (batch.elapsed_ms >= 0).any():
        batch = replace(batch, odometry_inputs=encode_odometry(scans.odometry_m[order]))
        model = replace_filter(model, "adaptive" if model.filter.kind == "ukf" else None)  # ukf has no stepwise form
    results = compute_results(model, batch, on)
    if smooth:
        results = smooth_results(model, batch, results)
    fixes = build_fix_frame(model, results, batch.elapsed_ms).iloc[np.argsort(order)].reset_index(drop=True)
    if scans.tag is not None:
        fixes = fixes.assign(tag=scans.tag)
    if isinstance(source, pd.DataFrame) and len(source) == len(fixes):
        fixes = fixes.set_axis(source.index)
    return fixes


def build_fix_frame(model: Model, results: Array, elapsed_ms: Array) -> pd.DataFrame:
    """Convert the kernel's results to the columns that `locate` returns. `elapsed_ms` drives the zone filter."""
    statuses = results[:, STATUS_COLUMN]
    is_known = statuses != kernel_runner.UNKNOWN
    has_position = is_known & (not model.is_room_classifier)
    lengths_m = np.where(has_position[:, None], results / 100, np.nan)
    floors = results[:, kernel_runner.FLOOR]
    if model.is_room_classifier:
        floors = np.array([room.floor for room in model.rooms])[floors]
    columns: dict[str, Any] = {
        "x": lengths_m[:, kernel_runner.X_CM],
        "y": lengths_m[:, kernel_runner.Y_CM],
        "floor": pd.array(np.where(is_known, floors, np.nan), dtype="Int64"),
        "radius": lengths_m[:, kernel_runner.RADIUS_CM],
        "status": np.array(kernel_runner.STATUSES)[statuses & kernel_runner.STATUS_MASK],
    }
    if model.has_z:
        columns["z"] = lengths_m[:, kernel_runner.Z_CM]
    if model.rooms:
        zone_state = ZoneState(encode_rooms_for_node(model.rooms))
        rows = zip(results.tolist(), elapsed_ms.tolist(), strict=True)
        zones = [zone_state.update_zone(words[STATUS_COLUMN], words, step_ms) for words, step_ms in rows]
        columns["zone"] = np.array(zones, object)
    columns["outside"] = (statuses & kernel_runner.OUTSIDE) > 0
    if results.shape[1] > USAGE_COLUMN:
        rotations: Array = results[:, HEADING_X_COLUMN] + 1j * results[:, HEADING_Y_COLUMN]
        columns["heading"] = np.where(rotations != 0, np.angle(rotations), np.nan)
        columns["odometry"] = np.array(odometry.USAGES, object)[results[:, USAGE_COLUMN]]
    return pd.DataFrame(columns)
