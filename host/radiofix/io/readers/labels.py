"""Reads a table's columns of names: the room, tag, run and scan."""

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array

from .columns import claim_column, find_candidates
from .options import ReadOptions
from .raw_table import RawTable
from .rssi import has_rssi_values


def read_labels(table: RawTable, role: str, options: ReadOptions, fallback_role: str | None = None) -> Array | None:
    """Return the names in the column of `role`, or else of `fallback_role`, with shape (rows,); None without either.

    A column that holds RSSI is an anchor, whatever its name. Rooms that differ only in case get their first spelling.
    """
    is_selected = getattr(options, role, None)
    candidates = find_candidates(table, role)
    if not is_selected and all(has_rssi_values(table, column, ReadOptions()) for column in candidates):
        return read_labels(table, fallback_role, options) if fallback_role else None
    column = claim_column(table, role, options)
    if column is None or table.is_empty(column):
        return None
    codes, names = pd.factorize(table.get_text(column))
    names = names.str.normalize("NFC")  # macOS stores an accent as a separate character
    if "NA" in names:  # R writes this for a missing value
        table.notes.append(f"'NA' in column {table.quote_name(column)} is read as a name")
    first_spellings = {name.casefold(): name for name in reversed(names)} if role in ("room", "location") else {}
    return np.array([first_spellings.get(name.casefold(), name) for name in names], object)[codes]
