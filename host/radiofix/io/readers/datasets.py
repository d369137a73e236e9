"""Reads surveys and scans from files, DataFrames or arrays.

A wide table has a row for each scan and a column for each anchor. A packet log has a row for each reading.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import Array

from ...errors import RadiofixError, format_names, translate_path_errors
from ..scans import FloorNames, Scans
from . import columns, packets, rssi, timestamps
from .floors import read_floors
from .labels import read_labels
from .odometry import aggregate_odometry_m, read_odometry_m
from .options import ReadOptions, resolve_options
from .positions import find_positioned_rows, read_positions_m, read_waypoints
from .raw_table import RawTable
from .summary import describe_scans, summarise_table
from .table_loader import MAX_CELLS, load_table

log = logging.getLogger(__name__)
type Source = str | Path | pd.DataFrame | Array | Scans
MAX_ANCHORS = 1000
_MAX_LISTED_NAMES = 6
# Indoors, no site of this extent has this fraction of its readings above this RSSI.
_MIN_LARGE_EXTENT_M = 150
_MAX_STRONG_FRACTION = 0.7
_STRONG_RSSI_DBM = -85
_COARSE_TIMES_NOTE = "its times are too coarse for tracking, so each scan is located independently"


def read_survey(source: Source, options: ReadOptions | None = None) -> Scans:
    """Read scans that have positions or rooms, with every anchor in the table. Raises RadiofixError."""
    return read_scans(source, None, options, positions=True)


@translate_path_errors
def read_scans(
    source: Source,
    anchors: Sequence[str] | None = None,
    options: ReadOptions | None = None,
    positions: bool | None = False,
    floor_names: FloorNames = (),
) -> Scans:
    """Read scans from a wide table or a packet log. Raises RadiofixError if it is invalid or ambiguous.

    With `anchors`, such as a model's, other anchors are dropped, and an array has a column for each. Positions or
    rooms are required if `positions` is True, ignored if it is False, and read where present if it is None.
    In that last case, positions that only some rows have become `waypoints`.
    `floor_names` gives the numbers of named floors.
    """
    if isinstance(source, Scans):
        if positions and source.xyz_m is None and source.room is None:
            raise RadiofixError("these scans have no positions or rooms; read them with read_survey")
        return source
    options = resolve_options(options)
    anchors = anchors and tuple(normalise_anchor_name(str(name)) for name in anchors)
    table = load_table(source, options, anchors)
    rows = _read_row_labels(table, options, positions, floor_names)
    rows = replace(rows, odometry_m=read_odometry_m(table, anchors or ()))
    read_layout = _read_packet_log if _is_packet_log(table, options, anchors) else _read_wide_table
    scans = read_layout(table, rows, anchors, options)
    if missing := sorted(set(anchors or ()) - set(scans.anchors)):
        message = "%s lacks %d of the model's anchors, so they count as not detected: %s"
        log.warning(message, table.source_name, len(missing), format_names(missing))
    if anchors is None and len(scans.anchors) > MAX_ANCHORS:
        table.reject(f"{len(scans.anchors):,} anchors are more than the limit of {MAX_ANCHORS:,}")
    if not options.unit:
        _check_extent_is_plausible(table, scans)
    scans = replace(scans, description=summarise_table(table, describe_scans(scans)))
    log.info("Read %s", scans.description)
    return scans


def _check_extent_is_plausible(table: RawTable, scans: Scans) -> None:
    """Raise RadiofixError if the RSSI is too strong for the extent, as when centimetres are read as metres."""
    if scans.xyz_m is None or any(columns.normalise_column_name(name).endswith(" m") for name in table.column_names):
        return
    extent_m = np.ptp(scans.xyz_m, axis=0).max()
    if extent_m >= _MIN_LARGE_EXTENT_M and (scans.rssi_dbm > _STRONG_RSSI_DBM).mean() > _MAX_STRONG_FRACTION:
        table.reject(
            f"the positions span {extent_m:,.0f} m, yet every anchor is strong throughout; give --unit cm, mm or m"
        )


def _read_row_labels(table: RawTable, options: ReadOptions, positions: bool | None, floor_names: FloorNames) -> Scans:
    """Return a `Scans` with a row for each of the table's, and every field except the time and the RSSI."""
    has_x_column = bool(options.x or columns.find_candidates(table, "x", "longitude"))
    room = None
    if positions is not False:
        room = read_labels(table, "room", options, fallback_role=None if has_x_column else "location")
    waypoints = None
    has_positions = positions and (has_x_column or room is None)
    if positions is not False:
        is_positioned = find_positioned_rows(table, options)
        has_waypoints = is_positioned.any() and not is_positioned.all()
        if has_waypoints and positions:
            table.reject(
                f"{table.row_label} {table.cells.index[is_positioned.argmin()]} has no x and y, and every row needs "
                f"them; `radiofix learn` accepts a table in which only some rows have them, as {is_positioned.sum():,} "
                f"of these {len(is_positioned):,} do"
            )
        waypoints = read_waypoints(table, options, floor_names) if has_waypoints else None
        has_positions = has_positions or bool(is_positioned.all())
    xyz_m = read_positions_m(table, options) if has_positions else None
    has_floors = has_positions or (room is not None and waypoints is None)
    floor, floor_names = read_floors(table, options, floor_names) if has_floors else (None, ())
    if not has_positions:
        table.used_columns.update(columns.find_candidates(table, "x", "y", "z", "floor"))
    is_simulated = _read_simulated_flag(table)
    return Scans(
        anchors=(),
        rssi_dbm=np.empty((len(table.cells), 0), np.float32),
        xyz_m=xyz_m,
        floor=floor,
        run=read_labels(table, "run", options),
        tag=read_labels(table, "tag", options),
        room=room,
        floor_names=floor_names,
        simulated=is_simulated,
        waypoints=waypoints,
    )


def _read_simulated_flag(table: RawTable) -> bool:
    """Return whether any row has a 1 in the `simulated` column, which `radiofix survey` writes."""
    if "simulated" not in table.column_names:
        return False
    column = table.column_names.index("simulated")
    table.used_columns.add(column)
    return bool((table.parse_numbers(column).values == 1).any())


def _is_packet_log(table: RawTable, options: ReadOptions, model_anchors: Sequence[str] | None) -> bool:
    """Return whether the table has an anchor column and an RSSI column, and no columns for several anchors."""
    if options.anchor or options.rssi:
        return True
    rssi_columns = columns.find_candidates(table, "rssi")
    if not rssi_columns or not columns.find_candidates(table, "anchor", "id"):
        return False
    if model_anchors:
        anchors_with_columns = set(model_anchors) & set(map(normalise_anchor_name, table.column_names))
        return len(anchors_with_columns) < min(2, len(model_anchors))
    if options.positive_rssi:
        return True
    other_columns = set(rssi.find_anchor_columns(table, options)) - set(rssi_columns)
    return sum(not table.column_names[column].startswith("anchor_") for column in other_columns) < 2


def _check_anchor_names(
    table: RawTable, names: Sequence[str], model_anchors: Sequence[str] | None, names_in_table: Sequence[str]
) -> None:
    """Raise RadiofixError if the selected anchor `names` are empty or repeat."""
    if not names and model_anchors:
        available = format_names(names_in_table, _MAX_LISTED_NAMES)
        table.reject(f"the table has none of the model's anchors ({format_names(model_anchors)}); it has {available}")
    if not names:
        table.reject("no column holds RSSI in dBm; name one with --use")
    columns.check_unique_anchors(table, names)


def _read_wide_table(table: RawTable, rows: Scans, model_anchors: Sequence[str] | None, options: ReadOptions) -> Scans:
    """Add the times and the RSSI of a wide table to its labelled `rows`."""
    track_ids = rows.compute_track_ids()
    time_s = timestamps.read_times_s(table, options, track_ids, None)
    if time_s is not None:
        time_s = timestamps.spread_tied_times(time_s, track_ids)
        if time_s is None:
            table.notes.append(_COARSE_TIMES_NOTE)
    if model_anchors is None:
        anchor_columns = rssi.find_anchor_columns(table, options)
    else:
        expected_names = set(model_anchors)
        anchor_columns = [
            column
            for column, name in enumerate(table.column_names)
            if normalise_anchor_name(name) in expected_names and column not in table.used_columns
        ]
    generic_columns = columns.find_candidates(table, "rssi")
    if len(anchor_columns) < 2 and generic_columns and set(anchor_columns) <= set(generic_columns):
        table.reject("no column says which anchor each reading is from; name it with --anchor-column")
    names = tuple(normalise_anchor_name(table.column_names[column]) for column in anchor_columns)
    _check_anchor_names(table, names, model_anchors, table.column_names)
    table.used_columns.update(anchor_columns)
    return replace(rows, anchors=names, rssi_dbm=rssi.read_rssi_dbm(table, anchor_columns, options), time_s=time_s)


def _read_packet_log(table: RawTable, rows: Scans, model_anchors: Sequence[str] | None, options: ReadOptions) -> Scans:
    """Add the times and the RSSI of a packet log to its labelled `rows`, and aggregate those into scans."""
    anchor_column = columns.claim_column(table, "anchor", options)
    rssi_column = columns.claim_column(table, "rssi", options)
    if anchor_column is None:
        anchor_column = columns.claim_column(table, "id", options)
    if anchor_column is None or rssi_column is None:
        table.reject("a packet log needs two columns; name them with --anchor-column and --rssi-column")
    codes, spellings = pd.factorize(table.get_text(anchor_column))
    row_names = np.array([normalise_anchor_name(name) for name in spellings], object)[codes]
    history = packets.read_anchor_history(table, row_names)
    anchor_ids, all_names = pd.factorize(history.names)
    names = tuple(name for name in all_names if name and (model_anchors is None or name in model_anchors))
    _check_anchor_names(table, names, model_anchors, list(spellings))
    time_s = timestamps.read_times_s(table, options, rows.compute_track_ids(), anchor_ids)
    rows = replace(rows, rssi_dbm=rssi.read_rssi_dbm(table, [rssi_column], options), time_s=time_s)
    scan_labels = read_labels(table, "scan", options)
    if scan_labels is None and packets.has_coarse_timestamps(rows, anchor_ids, options.window_s):
        if not packets.has_one_position_per_timestamp(rows):
            table.reject("the times are too coarse to separate the scans; a spreadsheet may have rounded them")
        table.notes.append(_COARSE_TIMES_NOTE)
        rows = replace(rows, time_s=None)
    scan_indices = packets.assign_scan_indices(rows, anchor_ids, scan_labels, options.window_s)
    if (cell_count := (int(scan_indices.max()) + 1) * len(names)) > MAX_CELLS:
        table.reject(f"scans times anchors come to {cell_count:,}, more than the limit of {MAX_CELLS:,}")
    table.notes.insert(0, f"from {len(rows):,} packets")
    anchor_indices = np.where(history.is_current, pd.Index(names).get_indexer(all_names)[anchor_ids], -1)
    scans = packets.aggregate_packets(rows, anchor_indices, names, scan_indices, history.latest_anchors)
    if rows.odometry_m is not None:
        scans = replace(scans, odometry_m=aggregate_odometry_m(table, rows.odometry_m, scan_indices))
    return scans
