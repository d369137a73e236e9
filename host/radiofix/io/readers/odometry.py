"""Reads the odometry columns: `dx` and `dy`, a displacement, and `travel`, a distance without a direction."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import Array
from radiofix_node.positioning.odometry import MAX_MOVE_M

from .columns import normalise_column_name
from .options import METRES_PER_UNIT
from .raw_table import RawTable

_NAME_PATTERN = re.compile(rf"(dx|dy|travel)(?: ({'|'.join(METRES_PER_UNIT)}))?")


class _Column(NamedTuple):
    table_index: int
    metres_per_unit: float


def _find_columns(table: RawTable, model_anchors: Collection[str]) -> dict[str, _Column]:
    """Return the odometry columns by role. A column that is an anchor by --use or in the model is none of them."""
    columns: dict[str, _Column] = {}
    for index, name in enumerate(table.column_names):
        match = _NAME_PATTERN.fullmatch(normalise_column_name(name))
        is_taken = index in table.used_columns or index in table.forced_anchor_columns
        if match and not is_taken and normalise_anchor_name(name) not in model_anchors:
            if match[1] in columns:
                names = f"{table.quote_name(columns[match[1]].table_index)} and {table.quote_name(index)}"
                table.reject(f"{names} could each be {match[1]}; drop one with --ignore")
            columns[match[1]] = _Column(index, METRES_PER_UNIT[match[2] or "m"])
    return columns


def _read_lengths_m(table: RawTable, column: _Column | None, min_m: int) -> Array:
    """Return the lengths in `column`, with NaN for an empty cell, or for every row if there is no such column."""
    if not column:
        return np.full(len(table.cells), np.nan)
    table.used_columns.add(column.table_index)
    values, is_invalid = table.parse_numbers(column.table_index)
    lengths_m: Array = values * column.metres_per_unit
    is_invalid = is_invalid | (lengths_m < min_m) | (lengths_m > MAX_MOVE_M)
    table.check_cells(column.table_index, is_invalid, f"where {min_m} to {MAX_MOVE_M} m, or an empty cell, is needed")
    return lengths_m


def read_odometry_m(table: RawTable, model_anchors: Collection[str]) -> Array | None:
    """Return dx, dy and travel in metres, (rows, 3), with NaN where unknown, or None if no row has any.

    Raises RadiofixError for a value that is no length within MAX_MOVE_M, and for dx without dy or the reverse.
    """
    columns = _find_columns(table, model_anchors)
    if not columns:
        return None
    min_lengths_m = {"dx": -MAX_MOVE_M, "dy": -MAX_MOVE_M, "travel": 0}
    lengths_m = {role: _read_lengths_m(table, columns.get(role), min_m) for role, min_m in min_lengths_m.items()}
    for role, other_role in (("dx", "dy"), ("dy", "dx")):
        if role in columns:
            is_alone = np.isfinite(lengths_m[role]) & np.isnan(lengths_m[other_role])
            table.check_cells(columns[role].table_index, is_alone, f"but no {other_role}; give both, or neither")
    odometry_m = np.column_stack(list(lengths_m.values()))
    return odometry_m if np.isfinite(odometry_m).any() else None


def aggregate_odometry_m(table: RawTable, odometry_m: Array, scan_indices: Array) -> Array:
    """Return each scan's odometry from a packet log's, which has it in one of the scan's rows or repeats it in several.

    Raises RadiofixError if the rows of one scan have different values.
    """
    scans = pd.DataFrame(odometry_m).groupby(scan_indices)
    is_inconsistent = (scans.transform("nunique") > 1).any(axis=1).to_numpy()
    if is_inconsistent.any():
        location = f"{table.row_label} {table.cells.index[is_inconsistent.argmax()]}"
        table.reject(f"the scan at {location} has several values of dx, dy or travel; give one, for the whole scan")
    return np.asarray(scans.first())
