"""A log's scans and link RSSI, in the form that learning uses."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from radiofix_codegen.layouts.radio_map import MAX_ANCHORS
from radiofix_codegen.model.model_types import Array, Model, RadioMap

from ...io.scans import Anchors, Scans
from ...log import bulk, links
from ...log.fix_log import FixLog
from ...log.waypoints import Waypoint, read_waypoints
from . import trajectories
from .expectation_maximization import LinkRssi
from .large_site.dense_map import SCANS_PER_ANCHOR

_BATCH_SCAN_COUNT = 50_000
_LINK_WINDOW_S = 3600
_MAX_WAYPOINT_GAP_S = 2.0  # to the nearest scan; in longer, the user has walked several metres
_MAX_ANCHOR_COUNT = 1000  # bounds the memory for a log with many third-party transmitters


class _Part(NamedTuple):
    """Some of a log's scans. Every array has a row for each scan, as in `Scans`."""

    rssi_dbm: Array
    time_s: Array
    run: Array
    waypoints: Array
    odometry_m: Array


def _get_names_by_number(anchors: Anchors | None) -> dict[int, str]:
    pairs = zip(anchors.numbers, anchors.names, strict=False) if anchors else ()
    return {number: name for number, name in pairs if number}


def _assign_waypoints(batch: bulk.ScanBatch, waypoints: list[Waypoint]) -> Array:
    """Return x, y and floor for each scan of `batch`: those of a waypoint for the scan nearest to it, and else NaN."""
    assigned = np.full((len(batch.time_s), 3), np.nan)
    for waypoint in waypoints:
        gaps_s = np.where(batch.node == waypoint.node, np.abs(batch.time_s - waypoint.time_s), np.inf)
        if gaps_s.min() <= _MAX_WAYPOINT_GAP_S:
            assigned[gaps_s.argmin()] = waypoint.x_m, waypoint.y_m, waypoint.floor
    return assigned


def _concatenate_parts(parts: list[_Part]) -> _Part:
    return _Part(*map(np.concatenate, zip(*parts, strict=True)))


def _select_informative_scans(part: _Part, max_count: int) -> _Part:
    rows = trajectories.select_informative_rows(part.rssi_dbm, np.isfinite(part.waypoints[:, 0]), max_count)
    selected = _Part(*(values[rows] for values in part))
    selected.odometry_m[np.diff(rows, prepend=-2) != 1] = np.nan  # the omitted scans held part of the motion
    return selected


def read_log_scans(
    log: FixLog,
    anchors: Anchors | None,
    start_s: float = -math.inf,
    end_s: float = math.inf,
    model: Model | None = None,
) -> Scans:
    """Return a period's scans of `anchors` (default: the log's), with a run for each session of each tag.

    They have the waypoints of guided walks, and any odometry. Of a long log, only the informative scans are returned,
    so that memory stays bounded. A large site gets more of them, unless they are to recalibrate a radio map `model`.
    """
    names = anchors.names if anchors else tuple(log.get_anchor_names().values())[:_MAX_ANCHOR_COUNT]
    columns = bulk.map_anchor_columns(log, names, _get_names_by_number(anchors))
    is_radio_map = model and isinstance(model.estimator, RadioMap)
    is_large_site = anchors and anchors.has_position.sum() > MAX_ANCHORS and not is_radio_map
    empty_dbm = np.empty((0, len(names)), np.float32)
    parts = [_Part(empty_dbm, np.empty(0), np.empty(0, int), np.empty((0, 3)), np.empty((0, 3)))]
    stored_waypoints = read_waypoints(log)
    for batch in bulk.read_scans(log, columns, len(names), _BATCH_SCAN_COUNT, start_s, end_s):
        waypoints = _assign_waypoints(batch, stored_waypoints)
        part = _Part(batch.rssi_dbm, batch.time_s, batch.stream, waypoints, batch.odometry_m)
        if is_large_site:  # one batch may have all of its moving tags, and several batches would fill the memory
            parts = [_select_informative_scans(_concatenate_parts([*parts, part]), SCANS_PER_ANCHOR * len(names))]
        else:
            parts.append(_select_informative_scans(part, 2 * trajectories.MAX_SCAN_COUNT))
    rssi_dbm, time_s, run, waypoints, odometry_m = _concatenate_parts(parts)
    scans = Scans(names, rssi_dbm, time_s=time_s, run=run, simulated=log.is_simulated, waypoints=waypoints)
    return replace(scans, odometry_m=odometry_m) if np.isfinite(odometry_m).any() else scans


def read_link_rssi(log: FixLog, anchors: Anchors | None) -> LinkRssi:
    """Return the mean RSSI in dBm between anchors over the log's last hour, by (listener, sender)."""
    names = links.get_anchor_names(log) | _get_names_by_number(anchors)
    return {
        (names[listener], names[sender]): rssi_dbm
        for (listener, sender), rssi_dbm in links.get_mean_links(log, _LINK_WINDOW_S).items()
        if listener in names and sender in names
    }


def read_scans_and_links(path: Path, anchors: Anchors | None, model: Model | None = None) -> tuple[Scans, LinkRssi]:
    """Return the scans and the link RSSI of the log at `path`. Raises RadiofixError if it cannot be read."""
    with FixLog(path, create=False) as log:
        return read_log_scans(log, anchors, model=model), read_link_rssi(log, anchors)
