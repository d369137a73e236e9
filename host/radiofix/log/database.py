"""An open connection to a log, with type-checked queries and access to the saved state."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import state
from .errors import ColumnTypes, check_row


class LogDatabase:
    """The connection `database` to the log at `path`. It and the `query_` methods are for this package's modules."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self.database = database

    def query_value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        return (self.database.execute(query, values).fetchone() or [None])[0]

    def query_rows(self, table: str, column_types: ColumnTypes, query: str, *values: object) -> Iterator[Any]:
        """Yield the rows of a query on `table`. Raises DamagedLogError at one that lacks the `column_types`."""
        for row in self.database.execute(query, values):
            check_row(self.path, table, row, column_types)
            yield row

    def lock_for_writing(self) -> None:
        """Take the write lock, so that no other command changes what is read before the next `commit`."""
        if not self.database.in_transaction:
            self.database.execute("BEGIN IMMEDIATE")

    def load_state[Saved](self, slot: state.StateSlot[Saved]) -> Saved:
        """Return the value that is saved in `slot`, or its default."""
        return slot.read(self.database)

    def save_state[Saved](self, slot: state.StateSlot[Saved], value: Saved) -> None:
        """Save `value` in `slot`, in the current transaction."""
        slot.write(self.database, value)
