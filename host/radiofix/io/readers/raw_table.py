"""A table of unparsed cells, with errors that name the line and the column."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array

from ...errors import MAX_QUOTED_CHARS, RadiofixError

# The lower-case spellings of a missing number.
MISSING_SPELLINGS = ["", "nan", "-nan", "na", "<na>", "#na", "n/a", "#n/a", "null", "none"]
MISSING_SPELLINGS += ["-", "--", "\N{EN DASH}", "\N{EM DASH}"]
TYPE_SAMPLE_ROWS = 1000  # enough to infer a column's type


class ParsedNumbers(NamedTuple):
    """A column parsed as numbers. Both arrays have shape (rows,)."""

    values: Array  # NaN where the cell is missing or invalid
    is_invalid: Array  # the cell has text that is neither a number nor a missing-value marker


@dataclass(frozen=True)
class RawTable:
    """The cells of a file or a DataFrame, and a record of how the reader has used them. Columns go by index."""

    source_name: str
    column_names: list[str]
    cells: pd.DataFrame  # its columns are indices into `column_names`, and its index is the line number in the file
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)  # the reader's decisions, which are reported to the user
    used_columns: set[int] = field(default_factory=set)
    forced_anchor_columns: frozenset[int] = frozenset()  # those that --use names
    row_label: str = "line"  # what messages call a row

    def reject(self, message: str) -> NoReturn:
        """Raise RadiofixError with `message`, prefixed by the name of the source."""
        raise RadiofixError(f"{self.source_name}: {message}")

    def check_cells(self, column: int, is_invalid: Array, reason: str) -> None:
        """Raise RadiofixError with the line and value of the first cell of `column` where `is_invalid` is true."""
        if np.any(is_invalid):
            row = int(np.argmax(is_invalid))
            value = self.cells[column].iloc[row]
            quoted_value = "nothing" if pd.isna(value) else repr(str(value)[:MAX_QUOTED_CHARS])
            location = f"{self.row_label} {self.cells.index[row]}"
            self.reject(f"{location} has {quoted_value} in column {self.quote_name(column)}, {reason}")

    def quote_name(self, column: int) -> str:
        """Return the name of `column`, shortened and quoted for a message."""
        return repr(self.column_names[column][:MAX_QUOTED_CHARS])

    def find_named_columns(self, name: str, option: str) -> list[int]:
        """Return the columns called `name`, ignoring case if none matches exactly. Raises RadiofixError if none."""
        exact_matches = [index for index, other in enumerate(self.column_names) if other == name]
        matches = [index for index, other in enumerate(self.column_names) if other.lower() == str(name).lower()]
        return exact_matches or matches or self.reject(f"{option} is {name!r}, but no column has that name")

    def is_empty(self, column: int) -> bool:
        """Return whether every cell of `column` is missing."""
        return bool(self.cells[column].isna().all())

    def get_text(self, column: int) -> pd.Series:
        """Return the cells of `column` as stripped strings, which are empty where missing."""
        return self.cells[column].astype("string").fillna("").astype(str).str.strip()

    def parse_numbers(self, column: int, max_rows: int | None = None) -> ParsedNumbers:
        """Parse the first `max_rows` cells of `column`, accepting a decimal comma and a "dBm" suffix.

        Raises RadiofixError if a comma could be either a decimal or a thousands separator.
        """
        cells = self.cells[column][:max_rows]
        if cells.dtype.kind in "fiu":
            return ParsedNumbers(cells.to_numpy(np.float64, na_value=np.nan), np.zeros(len(cells), bool))
        codes, distinct_text = pd.factorize(self.get_text(column)[:max_rows])
        text = pd.Series(distinct_text).str.lower().str.replace("\N{MINUS SIGN}", "-")
        text = text.str.removesuffix("dbm").str.strip()
        with_comma = text[text.str.contains(",")]
        if self.delimiter == "," and len(with_comma) and with_comma.str.fullmatch(r"-?\d{1,3}(,\d{3})+").all():
            self.check_cells(column, codes == with_comma.index[0], "which may be decimals or thousands; use a point")
        values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(np.float64)
        is_invalid = np.isnan(values) & ~text.isin(MISSING_SPELLINGS).to_numpy()
        return ParsedNumbers(values[codes], is_invalid[codes])

    def parse_required_numbers(self, column: int) -> Array:
        """Return the numbers in `column`. Raises RadiofixError unless every row has a finite one."""
        values = self.parse_numbers(column).values
        self.check_cells(column, ~np.isfinite(values), "where a number is needed")
        return values
