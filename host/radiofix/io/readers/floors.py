"""Parses a table's floor column, which may hold numbers or names such as "B1" and "Ground floor"."""

import re

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array

from ..scans import FloorNames
from .columns import claim_column
from .options import ReadOptions
from .raw_table import RawTable

MAX_FLOORS = 100
_MAX_FLOOR_NUMBER = 9999
_MAX_LISTED_FLOORS = 8
_MAX_LISTED_NAME_CHARS = 20
_NUMBER_BY_WORD = dict.fromkeys(("b", "lg", "lower ground", "basement", "cellar"), -1)
_NUMBER_BY_WORD |= dict.fromkeys(("g", "gf", "ground", "eg"), 0)
_NUMBER_BY_WORD |= {word: number for number, word in enumerate(("first", "second", "third", "fourth", "fifth"), 1)}


def _parse_floor_name(name: str) -> int | None:
    """Return the floor number that `name` states, or None."""
    name = re.sub(r"\b(floor|level|storey)\b", "", name.lower()).strip(" _")
    if match := re.fullmatch(r"(?P<below>b|basement |-)?[lf]? ?(?P<number>\d{1,3})(?:\.0|st|nd|rd|th|f)?", name):
        return -int(match["number"]) if match["below"] else int(match["number"])
    return _NUMBER_BY_WORD.get(name)


def _number_floors(names: list[str], known_names: FloorNames) -> list[int]:
    """Return a number for each name: the one in `known_names`, the one it states, or the next above all others."""
    number_by_name = {name.lower(): number for name in names if (number := _parse_floor_name(name)) is not None}
    number_by_name |= {name.lower(): number for number, name in known_names}
    for name in sorted({name.lower() for name in names} - number_by_name.keys()):
        number_by_name[name] = max(number_by_name.values(), default=-1) + 1
    return [number_by_name[name.lower()] for name in names]


def read_floors(table: RawTable, options: ReadOptions, known_names: FloorNames = ()) -> tuple[Array | None, FloorNames]:
    """Return each row's floor number, or None without a floor column, and the names that the column has for them.

    Raises RadiofixError if a floor is missing or not an integer, or if there are more than `MAX_FLOORS`.
    """
    column = claim_column(table, "floor", options)
    if column is None or table.is_empty(column):
        return None, ()
    values, is_name = table.parse_numbers(column)
    floor_names: FloorNames = ()
    if is_name.any():
        codes, names = pd.factorize(table.get_text(column))
        table.check_cells(column, (names == "")[codes], "where a floor is needed")
        numbers = _number_floors(list(names), known_names)
        values = np.array(numbers, float)[codes]
        first_name_by_number = dict(zip(reversed(numbers), reversed(names), strict=True))
        floor_names = tuple(sorted(first_name_by_number.items()))
        listed = [f"{name[:_MAX_LISTED_NAME_CHARS]} = {number}" for number, name in floor_names[:_MAX_LISTED_FLOORS]]
        table.notes.append(f"floors {', '.join(listed)}")
    is_valid = (np.abs(values) <= _MAX_FLOOR_NUMBER) & (values % 1 == 0)
    table.check_cells(column, ~is_valid, f"but a floor is an integer from -{_MAX_FLOOR_NUMBER} to {_MAX_FLOOR_NUMBER}")
    if len(np.unique(values)) > MAX_FLOORS:
        table.reject(f"column {table.quote_name(column)} has more floors than the limit of {MAX_FLOORS}")
    return values.astype(np.int64), floor_names
