"""Detects the delimiter and the decimal separator of a CSV file, for tables and for current captures."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import TextIO


def read_head(file: TextIO, line_count: int, max_line_chars: int) -> list[str]:
    """Return the first `line_count` lines of `file`. A line longer than `max_line_chars` comes in pieces."""
    return list(itertools.islice(iter(lambda: file.readline(max_line_chars), ""), line_count))


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the unquoted and stripped cells of `line`. Raises csv.Error for a cell that is too long."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return a tab or a semicolon if it splits most non-blank `lines`, and otherwise a comma.

    The comma comes last, because decimal commas put one on most lines too.
    """
    non_blank_count = sum(bool(line.strip()) for line in lines)
    for delimiter in "\t;":
        if 2 * sum(len(split_line(line, delimiter)) > 1 for line in lines) > non_blank_count:
            return delimiter
    return ","


def detect_decimal_separator(data_lines: Sequence[str], delimiter: str) -> str:
    """Return a comma if one stands between digits in `data_lines` and is not the delimiter, and otherwise a point."""
    return "," if delimiter != "," and re.search(r"\d,\d", "".join(data_lines)) else "."


def describe_parser_error(error: Exception) -> str:
    """Return the message of a CSV parser's `error`, without pandas' prefix."""
    return str(error).split("error: ")[-1].strip()
