"""Turns SQLite's errors and invalid stored values into one-line errors that name the cause."""

import functools
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from types import UnionType

from ..errors import RadiofixError

type ColumnTypes = tuple[type | UnionType, ...]
_CAUSES = {
    "SQLITE_FULL": "the disk is full, so no further fix is logged or acknowledged; free some space, and keep this file",
    "SQLITE_IOERR": "the disk is full or failing, so no further fix is logged or acknowledged; keep this file",
    "SQLITE_CANTOPEN": "cannot be opened; the disk may be full, or its directory not writable",
    "SQLITE_READONLY": "is not writable",
    "SQLITE_BUSY": "is locked by another program",
    "SQLITE_NOTADB": "is not a radiofix log",
    "SQLITE_CORRUPT": "is damaged; sqlite3's .recover may save what it holds",
}


class DamagedLogError(RadiofixError):
    """The log holds a value that radiofix never writes."""

    def __init__(self, path: Path, detail: str) -> None:
        super().__init__(f"{path}: has been altered or damaged ({detail})")


def raise_for_database_error(path: Path, error: BaseException | None) -> None:
    """Raise RadiofixError if `error` is SQLite's report of a fault in the file at `path`, or in its disk.

    Any other exception, including a misuse of the sqlite3 API, is a bug and is left to the caller.
    """
    if not isinstance(error, sqlite3.DatabaseError) or isinstance(error, sqlite3.ProgrammingError):
        return
    for code, cause in _CAUSES.items():
        if getattr(error, "sqlite_errorname", "").startswith(code):
            raise RadiofixError(f"{path}: {cause}") from error
    raise DamagedLogError(path, str(error)) from error


@functools.cache
def _match_types(actual: tuple[type, ...], expected: ColumnTypes) -> bool:
    return len(actual) == len(expected) and all(map(issubclass, actual, expected, strict=True))


def check_row(path: Path, table: str, row: Sequence[object], column_types: ColumnTypes) -> None:
    """Raise DamagedLogError unless each value of `row`, read from `table`, has its column's type."""
    if not _match_types(tuple(map(type, row)), column_types):
        raise DamagedLogError(path, f"a row of {table} has a value of the wrong type")
