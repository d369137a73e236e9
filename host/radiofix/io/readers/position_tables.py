"""Reads tables that list positions: anchors, and the reference points of a survey."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import Array

from ...errors import translate_path_errors
from ..scans import Anchors, FloorNames
from .columns import check_unique_anchors, find_candidates
from .floors import read_floors
from .options import ReadOptions, resolve_options
from .positions import read_optional_positions_m, read_positions_m
from .summary import describe_extent, summarise_table
from .table_loader import load_table

log = logging.getLogger(__name__)
type AnchorTable = str | Path | pd.DataFrame | Array | Mapping[str, Sequence[float]]
_ARRAY_HEADER = ("id", "x", "y", "floor")


def _name_id_index(source: AnchorTable) -> object:
    """Return a mapping, or a DataFrame that is indexed by name, as a DataFrame whose index becomes a column."""
    if isinstance(source, Mapping):
        rows = [pd.Series(position) for position in source.values()]
        source = pd.DataFrame(rows, list(source)).rename(columns=dict(enumerate(_ARRAY_HEADER[1:])))
    if isinstance(source, pd.DataFrame) and source.index.dtype.kind not in "iu":
        return source.rename_axis(source.index.name or "id")
    return source


def read_anchor_table(source: AnchorTable, options: ReadOptions | None, known_floor_names: FloorNames) -> Anchors:
    """Read a table of id, x, y and optionally floor, or a mapping from id to those. `options` are the survey's.

    x and y may both be empty for an anchor whose position is unknown.
    Raises RadiofixError if a column or an id is missing, an id repeats, or a position is invalid.
    """
    options = resolve_options(options)
    array_header = _ARRAY_HEADER[: source.shape[-1]] if isinstance(source, np.ndarray) else None
    table = load_table(_name_id_index(source), ReadOptions(), array_header)
    id_columns = find_candidates(table, "anchor", "id")
    if not id_columns:
        table.reject("an anchor list needs the columns id, x and y, and a row for each anchor")
    names = tuple(map(normalise_anchor_name, table.get_text(id_columns[0])))
    table.check_cells(id_columns[0], np.array(names) == "", "where an anchor's id is needed")
    check_unique_anchors(table, names)
    table.used_columns.add(id_columns[0])
    # The survey's column names apply only to a table that has no standard x column.
    options = ReadOptions(unit=options.unit) if find_candidates(table, "x") else replace(options, floor=None, z=None)
    xy_m = read_optional_positions_m(table, options)
    floor, floor_names = read_floors(table, options, known_floor_names)
    anchors = Anchors(names, xy_m, floor, floor_names=floor_names)
    if unpositioned_count := int((~anchors.has_position).sum()):
        table.notes.append(f"{unpositioned_count} without a position")
    log.info("Read %s", summarise_table(table, f"{len(names)} anchors {describe_extent(xy_m[anchors.has_position])}"))
    return anchors


@translate_path_errors
def read_points(path: str | Path) -> list[tuple[float, float, int]]:
    """Return x and y in metres, and the floor, for each row of a table. Raises RadiofixError if it is invalid."""
    options = ReadOptions()
    table = load_table(path, options)
    xy_m = read_positions_m(table, options)[:, :2].round(2).tolist()
    floor, _ = read_floors(table, options)
    floors = [0] * len(xy_m) if floor is None else floor.tolist()
    log.info("Read %s", summarise_table(table, f"{len(xy_m)} points"))
    return [(x_m, y_m, number) for (x_m, y_m), number in zip(xy_m, floors, strict=True)]
