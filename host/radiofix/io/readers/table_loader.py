"""Loads a CSV, TSV or xlsx file, a DataFrame or an array as a RawTable, within size limits."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import RadiofixError
from ..text import decode_text
from . import columns, csv_format, workbook
from .options import ReadOptions
from .raw_table import MISSING_SPELLINGS, TYPE_SAMPLE_ROWS, RawTable

MAX_FILE_BYTES = 1_000_000_000
MAX_LINE_CHARS = 1_000_000
MAX_ROWS = 3_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 250_000_000
_HEAD_LINE_COUNT = 60  # the lines from which the delimiter and the header are detected
_MAX_UNCHUNKED_CELLS = 1_000_000  # pandas parses a larger file in chunks, to bound its memory
_TABLE_WIDTH_QUANTILE = 0.75  # of the lines' widths; titles and notes are narrower
_BINARY_SAMPLE_BYTES = 4096
_ZIP_MAGIC = b"PK\3\4"
_SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|count|summe|gesamt):?", re.IGNORECASE)
_MAX_SUMMARY_ROWS = 5
_MAX_TYPICAL_RSSI_DBM = -20  # a column with a lower median holds RSSI, where one digit means a truncated value
# The time, BSSID and RSSI in a log of the app GetSensorData, which the IPIN competitions use.
_PHONE_LOG_WIFI_LINE = re.compile(rb"^WIFI;([\d.]+);.*?;((?:\w\w:){5}\w\w);(?:\d+;)?(-\d+)", re.MULTILINE)
# What the CSV parser takes as missing in a column of numbers. Other spellings are matched later, more slowly.
_NA_VALUES = [*MISSING_SPELLINGS, *map(str.upper, MISSING_SPELLINGS), "NaN", "-NaN", "None"]


def load_table(source: object, options: ReadOptions, array_header: Sequence[str] | None = None) -> RawTable:
    """Load a file, a DataFrame, or an array whose column names are `array_header`.

    Label columns are read verbatim, so that an id such as 007 or a room named NA survives. Summary rows and ignored
    columns are dropped. Raises RadiofixError if the source is no table, has no rows, or exceeds a size limit.
    """
    table = _load_file(Path(source), options) if isinstance(source, str | Path) else _load_frame(source, array_header)
    if summary_rows := _find_summary_rows(table, options):
        table.notes.append(f"{table.row_label} {summary_rows[0]} is a summary, and is not used")
        table = replace(table, cells=table.cells.drop(summary_rows))
    table = _drop_columns(table, options.ignore)
    forced_columns = frozenset(column for name in options.use for column in table.find_named_columns(name, "--use"))
    table = replace(table, forced_anchor_columns=forced_columns)
    # In a table of only RSSI, an empty row is a scan with no detections. Elsewhere, a scan would have its labels.
    if columns.has_non_rssi_columns(table, options):
        table = replace(table, cells=table.cells.dropna(how="all"))
    if table.cells.empty:
        table.reject("the table has no rows below its header")
    return table


def _drop_columns(table: RawTable, names: Sequence[str]) -> RawTable:
    """Return `table` without the columns that --ignore `names`, and with the others renumbered."""
    dropped = {column for name in names for column in table.find_named_columns(name, "--ignore")}
    if not dropped:
        return table
    remaining = [column for column in range(len(table.column_names)) if column not in dropped]
    cells = table.cells[remaining].set_axis(range(len(remaining)), axis=1)
    return replace(table, column_names=[table.column_names[column] for column in remaining], cells=cells)


def _find_summary_rows(table: RawTable, options: ReadOptions) -> list[int]:
    """Return the last rows that a word such as "Total" marks. A label that several rows share is a name instead."""
    rows = set()
    for column, cells in table.cells[-_MAX_SUMMARY_ROWS:].select_dtypes(exclude="number").items():
        is_label = columns.is_label_column(table.column_names[column], options)
        for row, cell in cells.items():
            word = str(cell).strip()
            if _SUMMARY_LABEL.fullmatch(word) and (not is_label or (table.get_text(column) == word).sum() == 1):
                rows.add(row)
    return sorted(rows)


def _check_size(source_name: object, row_count: int, column_count: int) -> None:
    for unit, count, limit in (
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("cells", row_count * column_count, MAX_CELLS),
    ):
        if count > limit:
            raise RadiofixError(f"{source_name}: {count:,} {unit} are more than the limit of {limit:,}")


def _load_frame(source: object, array_header: Sequence[str] | None) -> RawTable:
    """Wrap a DataFrame or an array. A named index, or one of dates, becomes a column."""
    if isinstance(source, np.ndarray) and not source.dtype.names:
        if source.ndim != 2 or not array_header or source.shape[1] != len(array_header):
            expected = f"rows of {len(array_header)} columns" if array_header else "a DataFrame with named columns"
            raise RadiofixError(f"expected {expected}, and got an array of shape {source.shape}")
        frame = pd.DataFrame(source, columns=list(array_header))
    elif isinstance(source, np.ndarray):
        frame = pd.DataFrame(source)
    elif isinstance(source, pd.DataFrame):
        frame = source
    else:
        raise RadiofixError(f"expected a path, a DataFrame or an array, and got {type(source).__name__}")
    _check_size("the table", *frame.shape)
    if isinstance(frame.index, pd.DatetimeIndex) and not frame.index.name and "t" not in frame:
        frame = frame.rename_axis("t")
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    names = [str(name).strip() for name in frame.columns]
    return RawTable("the table", names, frame.set_axis(range(len(names)), axis=1), row_label="row")


def _count_lines(data: bytes) -> int:
    return max(data.count(b"\n"), data.count(b"\r"))


def _read_bytes(path: Path) -> bytes:
    """Return the content of a file or a pipe. Raises RadiofixError if it exceeds `MAX_FILE_BYTES`."""
    with path.open("rb") as file:
        if path.stat().st_size <= MAX_FILE_BYTES and len(data := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
            return data
    raise RadiofixError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")


def _load_file(path: Path, options: ReadOptions) -> RawTable:
    """Convert a workbook, a phone log or a text file to UTF-8 CSV, and parse that."""
    notes: list[str] = []
    data = _read_bytes(path)
    if data.startswith(_ZIP_MAGIC) or path.suffix.lower() == ".xlsx":
        data = workbook.convert_to_tsv(path, io.BytesIO(data), options.sheet, MAX_CELLS, notes)
    else:
        _check_size(path, _count_lines(data), 1)
        data = decode_text(data, path).encode(errors="replace")
    if b"\0" in data[:_BINARY_SAMPLE_BYTES]:
        raise RadiofixError(f"{path}: it contains NUL characters, so it is not a table; save it as CSV or xlsx")
    if data.startswith(b"%") and (readings := _PHONE_LOG_WIFI_LINE.findall(data)):
        notes.append("only its WIFI lines are used")
        data = b"\n".join([b"time_s,anchor,rssi", *map(b",".join, readings), b""])
    try:
        table = _parse_csv(path, data, options)
    except (pd.errors.ParserError, csv.Error) as error:
        raise RadiofixError(f"{path}: {csv_format.describe_parser_error(error)}") from error
    tail = data[-2 * MAX_LINE_CHARS :].decode(errors="replace")
    if len(table.cells) > 2 and _is_last_line_truncated(table, tail):
        notes.append(f"line {table.cells.index[-1]} is truncated, and is not used")
        table = replace(table, cells=table.cells[:-1])
    return replace(table, notes=notes)


def _is_last_line_truncated(table: RawTable, tail: str) -> bool:
    """Return whether the file's `tail` ends in a line that has no line ending, and lacks cells or digits of an RSSI."""
    *_, previous_cells, last_cells = (line.split(table.delimiter) for line in ["", *tail.splitlines()])
    if tail.endswith(("\n", "\r")) or not len(last_cells) <= len(previous_cells) == len(table.column_names):
        return False
    if len(last_cells) < len(previous_cells):
        return True
    last_column_values = pd.Series(table.parse_numbers(len(last_cells) - 1, TYPE_SAMPLE_ROWS).values).dropna()
    return bool(re.fullmatch(r"-\d?", last_cells[-1])) and last_column_values.median() < _MAX_TYPICAL_RSSI_DBM


def _parse_csv(path: Path, data: bytes, options: ReadOptions) -> RawTable:
    """Parse UTF-8 `data`, detecting its delimiter, decimal separator and header line."""
    line_count = _count_lines(data)
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
    head = csv_format.read_head(text, _HEAD_LINE_COUNT, MAX_LINE_CHARS)
    if not "".join(head).strip():
        raise RadiofixError(f"{path}: the file is empty")
    if max(map(len, head)) >= MAX_LINE_CHARS:
        raise RadiofixError(f"{path}: a line is longer than the limit of {MAX_LINE_CHARS} characters")
    delimiter = csv_format.detect_delimiter(head)
    head_rows = [csv_format.split_line(line, delimiter) for line in head]
    header_index = _find_header_index(head_rows)
    names = head_rows[header_index]
    data_lines = head[header_index + 1 :]
    first_row = next(csv.reader(data_lines, delimiter=delimiter, skipinitialspace=True), [])
    # Spare columns take delimiters at the end of each line. pandas would drop any cells beyond them.
    column_count = max(len(names) + 1, len(first_row))
    _check_size(path, line_count, column_count - 1)
    label_columns = {column for column, name in enumerate(names) if columns.is_label_column(name, options)}
    text.seek(0)
    cells = pd.read_csv(
        text,
        sep=delimiter,
        skiprows=header_index + 1,
        names=range(column_count),
        index_col=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        decimal=csv_format.detect_decimal_separator(data_lines, delimiter),
        dtype=dict.fromkeys(label_columns, str),
        keep_default_na=False,
        na_values={column: [""] if column in label_columns else _NA_VALUES for column in range(column_count)},
        low_memory=line_count * len(names) > _MAX_UNCHUNKED_CELLS,
    )
    cells.index += header_index + 2  # line numbers start at 1
    has_extra_cells = cells.iloc[:, len(names) :].notna().any(axis=1)
    if has_extra_cells.any():
        raise RadiofixError(f"{path}: line {has_extra_cells.idxmax()} has more cells than the header")
    cells = cells.iloc[:, : len(names)]
    # A blank line is dropped, but a line of bare delimiters may be a scan with no detections.
    if (is_empty := cells.isna().all(axis=1)).any():
        text.seek(0)
        blank_lines = [number for number, line in enumerate(text, 1) if not line.strip(" \n")]
        cells = cells[~(is_empty & cells.index.isin(blank_lines))]
    return RawTable(str(path), names, cells, delimiter)


def _find_header_index(rows: list[list[str]]) -> int:
    """Return the index of the first row that is as wide as the table and at least half filled, to skip titles."""
    widths = [max((index + 1 for index, cell in enumerate(row) if cell), default=0) for row in rows]
    table_width = int(np.quantile([width for width in widths if width] or [0], _TABLE_WIDTH_QUANTILE, method="lower"))
    for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
        if width >= table_width and 2 * sum(map(bool, row)) >= table_width:
            return index
    return widths.index(max(widths))
