"""Finds the column for each role, such as x, time or room, from the column names and the options."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from radiofix_codegen.model.model_types import Array

from .options import COLUMN_OPTIONS, ReadOptions
from .raw_table import RawTable

# The time unit that each word in a column name implies.
TIME_UNIT_BY_WORD = {"s": "s", "sec": "s", "seconds": "s", "ms": "ms", "millis": "ms", "min": "min"}
TIME_UNIT_BY_WORD |= {"us": "us", "µs": "us", "micros": "us", "ns": "ns", "nanos": "ns"}
_POSITION_WORD = "(?:pos|position|coord|coordinate|loc|location|true|real|gt|ref|est|estimated)"
_LENGTH_UNIT = r"(?: (m|cm|mm|ft))?"
# Each pattern is matched against a normalised name. Its only group, if it has one, captures the unit.
_NAME_PATTERN_BY_ROLE = {
    "x": rf"(?:(?:{_POSITION_WORD} ?)?x(?: ?{_POSITION_WORD}| \d)?|easting){_LENGTH_UNIT}",
    "y": rf"(?:(?:{_POSITION_WORD} ?)?y(?: ?{_POSITION_WORD}| \d)?|northing){_LENGTH_UNIT}",
    "z": rf"(?:{_POSITION_WORD} ?)?z(?: ?{_POSITION_WORD})?{_LENGTH_UNIT}",
    "longitude": r"lon|lng|long|longitude",
    "latitude": r"lat|latitude",
    "floor": r"(?:building ?)?floor(?: ?id| ?no| ?nr| ?num| ?number| ?level| ?name| ?index)?|storey|story",
    "time": r"(?:ts|t|times|time|time ?stamp|date ?time|date|epoch|uptime|elapsed|seconds|millis|micros|nanos)"
    rf"(?: ?({'|'.join(TIME_UNIT_BY_WORD)}|utc))?",
    "run": r"run(?: ?id)?",
    "scan": r"scan(?: ?id)?",
    "tag": r"(?:tag|device|tracker)(?: ?id| ?name)?",
    "room": r"(?:room|zone)(?: ?id| ?name)?",
    "location": r"location|place|area|label",  # taken as the room in a table without coordinates
    "anchor": r"(?:anchor|mac|bssid|ap|beacon|sensor|receiver|address)(?: ?id| ?address| ?name)?",
    "id": r"id|name",
    "rssi": r"(?:rssi?|signal|level)(?: dbm)?|dbm",
}
_LABEL_ROLES = ("anchor", "id", "run", "tag", "room", "location")  # their cells are names, and never numbers


def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, with each run of punctuation replaced by one space."""
    return re.sub(r"[\W_]+", " ", name.lower()).strip()


def _match_role(name: str, role: str) -> re.Match[str] | None:
    return re.fullmatch(_NAME_PATTERN_BY_ROLE[role], normalise_column_name(name))


def is_label_column(name: str, options: ReadOptions) -> bool:
    """Return whether the column `name` holds names, going by `name` itself or by an option that selects it."""
    selected = {str(getattr(options, role)).lower() for role in _LABEL_ROLES if getattr(options, role, None)}
    return name.lower() in selected or any(_match_role(name, role) for role in _LABEL_ROLES)


def find_candidates(table: RawTable, *roles: str) -> list[int]:
    """Return the columns whose names suggest one of `roles`, except those that --use makes anchors."""
    return [
        column
        for role in roles
        for column, name in enumerate(table.column_names)
        if _match_role(name, role) and column not in table.forced_anchor_columns
    ]


def claim_column(table: RawTable, role: str, options: ReadOptions) -> int | None:
    """Return the column of `role` and mark it as used, or return None. Raises RadiofixError if there are several."""
    option = COLUMN_OPTIONS.get(role, "--anchor-column")
    selected_name = getattr(options, role, None)
    if selected_name is None:
        matches = [column for column in find_candidates(table, role) if column not in table.used_columns]
    else:
        matches = table.find_named_columns(selected_name, option)
    if len(matches) > 1:
        table.reject(f"{' and '.join(map(table.quote_name, matches[:3]))} could each be {role}; choose with {option}")
    table.used_columns.update(matches)
    return matches[0] if matches else None


def has_non_rssi_columns(table: RawTable, options: ReadOptions) -> bool:
    """Return whether the table has a column for a position, a time, a label or an id."""
    roles = COLUMN_OPTIONS.keys() - {"anchor", "rssi"}  # a wide table may have an anchor named "beacon"
    return any(getattr(options, role) for role in roles) or bool(find_candidates(table, *roles, "id"))


def find_filled_rows(table: RawTable, role: str, options: ReadOptions) -> Array:
    """Return a mask of the rows that have a value in a column for `role`. None do if there is no such column."""
    selected_name = getattr(options, role)
    matches = table.find_named_columns(selected_name, f"--{role}") if selected_name else find_candidates(table, role)
    is_filled = np.zeros(len(table.cells), bool)
    for column in matches:
        values, is_text = table.parse_numbers(column)
        is_filled |= is_text | ~np.isnan(values)
    return is_filled


def get_unit_from_name(table: RawTable, role: str, column: int) -> str | None:
    """Return the unit in the name of a coordinate or time `column`, such as "cm" in "x (cm)", or None."""
    match = _match_role(table.column_names[column], role)
    return match[1] if match else None


def check_unique_anchors(table: RawTable, names: Sequence[str]) -> None:
    """Raise RadiofixError if one of the anchor `names` in `table` repeats."""
    for name, count in Counter(names).most_common(1):
        if count > 1:
            table.reject(f"anchor {name!r} appears {count} times; rename or remove the repeats")
