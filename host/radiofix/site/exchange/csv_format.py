"""Reads and writes features as a table: a point as `x` and `y`, and a line or a polygon as `wkt`."""

import csv
import io
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array

from ...io.files import escape_formula
from ...io.readers.columns import find_candidates, normalise_column_name
from ...io.readers.floors import read_floors
from ...io.readers.options import ReadOptions
from ...io.readers.positions import find_positioned_rows, read_optional_positions_m
from ...io.readers.raw_table import RawTable
from ...io.readers.summary import summarise_table
from ...io.readers.table_loader import load_table
from ...io.scans import FloorNames
from .features import PROPERTY_NAMES, Feature

log = logging.getLogger(__name__)
MAX_ROWS = 20_000  # more entries than the largest site file holds
_COLUMNS = ("kind", "name", "x", "y", *PROPERTY_NAMES[2:], "wkt")
# The normalised names of the columns, other than the name, the floor and the coordinates.
_TEXT_COLUMNS: dict[str, tuple[str, ...]] = {"kind": ("kind", "type")}
_TEXT_COLUMNS |= {name: (name,) for name in ("gateway", "relay", "listen", "open")}
_NUMBER_COLUMNS = {
    "number": ("number",),
    "height_m": ("height m", "height"),
    "attenuation_db": ("attenuation db", "attenuation"),
}
_WKT_COLUMNS = ("wkt", "geometry")
_MIN_CORNER_COUNT = 3


def format_csv(features: Sequence[Feature]) -> str:
    """Return a table with a row for each feature, and the columns that any of them needs."""
    rows = []
    for feature in features:
        row = {name: escape_formula(value) if name == "name" else value for name, value in feature.properties.items()}
        if row["kind"] != "anchor":
            row["wkt"] = shapely.to_wkt(feature.geometry)
        elif feature.geometry:
            row |= {"x": feature.geometry.x, "y": feature.geometry.y}
        rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, [name for name in _COLUMNS if any(name in row for row in rows)], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _claim_column(table: RawTable, names: Sequence[str]) -> int | None:
    """Return the column that has the first of the normalised `names` that occurs, and mark it as used."""
    normalised_names = list(map(normalise_column_name, table.column_names))
    for name in names:
        if normalised_names.count(name) > 1:
            table.reject(f"two columns are named {name!r}; remove one")
        if name in normalised_names:
            table.used_columns.add(normalised_names.index(name))
            return normalised_names.index(name)
    return None


def _read_properties(table: RawTable, name_column: int | None, floor_names: FloorNames) -> list[dict[str, Any]]:
    """Return the properties of each row. An empty cell sets none."""
    columns: dict[str, list[Any]] = {}
    if name_column is not None:
        table.used_columns.add(name_column)
        columns["name"] = table.get_text(name_column).tolist()
    floors, _ = read_floors(table, ReadOptions(), floor_names)
    if floors is not None:
        columns["floor"] = floors.tolist()
    for key, names in _TEXT_COLUMNS.items():
        if (column := _claim_column(table, names)) is not None:
            columns[key] = (
                table.get_text(column).str.removesuffix(".0").tolist()
            )  # 1 and 0 with gaps are read as floats
    for key, names in _NUMBER_COLUMNS.items():
        if (column := _claim_column(table, names)) is not None:
            values, is_invalid = table.parse_numbers(column)
            table.check_cells(column, is_invalid, "where a number is needed")
            columns[key] = ["" if np.isnan(value) else value for value in values.tolist()]
    return [{key: cells[row] for key, cells in columns.items() if cells[row] != ""} for row in range(len(table.cells))]


def _read_geometries(table: RawTable, wkt_column: int | None) -> Array:
    """Return each row's geometry from its WKT, or else from its x and y, or else None."""
    geometries = np.full(len(table.cells), None)
    if wkt_column is None or find_positioned_rows(table, ReadOptions()).any():
        xy_m = read_optional_positions_m(table, ReadOptions())
        has_position = np.isfinite(xy_m[:, 0])
        geometries[has_position] = shapely.points(xy_m[has_position])
    if wkt_column is not None:
        texts = table.get_text(wkt_column).to_numpy(object)
        has_text = texts != ""
        geometries[has_text] = shapely.from_wkt(texts[has_text], on_invalid="ignore")
        reason = "which is no geometry such as POLYGON ((0 0, 4 0, 4 3, 0 0))"
        table.check_cells(wkt_column, has_text & shapely.is_missing(geometries), reason)
    return geometries


def _join_corners(features: Sequence[Feature]) -> list[Feature]:
    """Return a zone for each run of points that have the same name and floor."""
    zones = []
    for _, run in itertools.groupby(features, lambda row: (row.properties.get("name"), row.properties.get("floor"))):
        corners = list(run)
        if len(corners) < _MIN_CORNER_COUNT or any(corner.geometry is None for corner in corners):
            corners[0].reject("a zone needs consecutive rows with the x and y of at least three corners")
        polygon = shapely.Polygon([corner.geometry for corner in corners])
        zones.append(Feature(polygon, corners[0].properties, corners[0].location))
    return zones


def read_csv(path: Path, floor_names: FloorNames) -> list[Feature]:
    """Read a table of features, or one of the corners of zones. Raises RadiofixError if it is invalid.

    Its floor column may hold the site's `floor_names`.
    """
    table = load_table(path, ReadOptions())
    if len(table.cells) > MAX_ROWS:
        table.reject(f"{len(table.cells):,} rows are more than the limit of {MAX_ROWS:,}")
    # A GIS adds a column `id` beside `name`.
    name_column = _claim_column(table, ["name"])
    if name_column is None:
        name_column = next(iter(find_candidates(table, "anchor", "id")), None)
    wkt_column = _claim_column(table, _WKT_COLUMNS)
    has_corner_rows = False
    if name_column is None and (zone_columns := find_candidates(table, "room")):
        name_column = zone_columns[0]
        has_corner_rows = wkt_column is None
    rows = zip(_read_geometries(table, wkt_column), _read_properties(table, name_column, floor_names), strict=True)
    locations = [f"{path}, {table.row_label} {number}" for number in table.cells.index]
    features = [Feature(*row, location) for row, location in zip(rows, locations, strict=True)]
    log.info("Read %s", summarise_table(table, f"{len(features)} rows"))
    return _join_corners(features) if has_corner_rows else features
