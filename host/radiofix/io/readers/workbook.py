"""Converts one sheet of an xlsx workbook to TSV. Rows are streamed, so that limits apply before it is in memory."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

lazy import openpyxl
lazy from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from ...errors import RadiofixError, format_names

type Row = tuple[object, ...]

MAX_UNPACKED_BYTES = 300_000_000
_MAX_GAP = 50  # a cell that is more columns or rows than this beyond the others is not part of the table
_HEAD_ROW_COUNT = 30  # the rows from which the sheet is chosen
_MAX_TITLE_ROWS = 5  # the header is among this many non-empty rows
_MAX_LISTED_SHEETS = 6


def _iterate_rows(worksheet: ReadOnlyWorksheet, notes: list[str]) -> Iterator[Row]:
    """Yield the rows of `worksheet` without trailing empty cells. Isolated cells are skipped, and added to `notes`."""
    worksheet.reset_dimensions()  # a sheet's stated size includes every cell that was ever edited
    last_column = last_row_number = 0
    for row_number, row in enumerate(worksheet.iter_rows(values_only=True), 1):
        filled_columns = [column for column, value in enumerate(row) if value is not None]
        if len(filled_columns) == 1 and last_row_number and row_number > last_row_number + _MAX_GAP:
            notes.append(f"the isolated cell in row {row_number} is not used")
            continue
        while filled_columns and last_column:
            if filled_columns[-1] <= max([last_column, *filled_columns[-2:-1]]) + _MAX_GAP:
                break
            notes.append(f"the isolated cell in row {row_number}, column {filled_columns.pop() + 1} is not used")
        if filled_columns:
            yield from [()] * (row_number - last_row_number - 1)  # so that line numbers equal row numbers
            yield row[: filled_columns[-1] + 1]
            last_column = max(last_column, filled_columns[-1])
            last_row_number = row_number


def convert_to_tsv(path: Path, file: IO[bytes], sheet_name: str | None, max_cells: int, notes: list[str]) -> bytes:
    """Return the sheet `sheet_name`, or else the one with the table, as UTF-8 TSV. `notes` gets what was skipped.

    Raises RadiofixError if the workbook is unreadable or too large, or if the sheet is missing or ambiguous.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
            raise RadiofixError(f"{path}: unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB; save it as CSV")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            heads = {sheet.title: head for sheet in workbook.worksheets if (head := _read_head(sheet))}
            cell_count = 0
            for row in _iterate_rows(workbook[_choose_sheet(path, heads, sheet_name, notes)], notes):
                cell_count += len(row)
                if cell_count > max_cells:
                    raise RadiofixError(f"{path}: more cells than the limit of {max_cells:,}")
                writer.writerow(row)
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, TypeError) as error:
        raise RadiofixError(f"{path}: not a readable xlsx workbook") from error
    return text.getvalue().encode()


def _read_head(worksheet: ReadOnlyWorksheet) -> list[Row]:
    """Return the non-empty rows among the first of `worksheet`."""
    return [row for row in itertools.islice(_iterate_rows(worksheet, []), _HEAD_ROW_COUNT) if row]


def _choose_sheet(path: Path, heads: dict[str, list[Row]], sheet_name: str | None, notes: list[str]) -> str:
    """Return `sheet_name`, or else the name of the sheet whose head has the most cells, which a cover sheet has not."""
    if not heads:
        raise RadiofixError(f"{path}: the file is empty")
    if sheet_name is not None:
        if sheet_name not in heads:
            available = format_names(list(heads), _MAX_LISTED_SHEETS)
            raise RadiofixError(f"{path}: no sheet with cells is named {sheet_name!r}; it has {available}")
        return sheet_name
    largest = max(heads, key=lambda name: sum(map(len, heads[name])))
    header = max(heads[largest][:_MAX_TITLE_ROWS], key=len)
    with_same_header = [name for name, rows in heads.items() if header in rows]
    if len(with_same_header) > 1:
        names = format_names(with_same_header)
        raise RadiofixError(f"{path}: sheets {names} have the same columns; join them, or choose with --sheet")
    if other_sheets := [name for name in heads if name != largest]:
        notes.append(f"from sheet {largest!r}, and not {format_names(other_sheets, _MAX_LISTED_SHEETS)} (see --sheet)")
    return largest
