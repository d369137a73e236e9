"""Typed state that commands save in the log, to survive a restart or to share it with another command."""

import sqlite3
from collections.abc import Callable

from pydantic import TypeAdapter, ValidationError

from .packing import dump_json


class StateSlot[Value]:
    """One named JSON value in the `notes` table, with its type and its default."""

    def __init__(self, name: str, value_type: type[Value], make_default: Callable[[], Value]) -> None:
        self.name = name
        self._adapter = TypeAdapter(value_type)
        self._make_default = make_default

    def read(self, database: sqlite3.Connection) -> Value:
        """Return the saved value, or the default if it is missing or invalid: its owner can rebuild it."""
        row = database.execute("SELECT CAST(value AS BLOB) FROM notes WHERE name = ?", (self.name,)).fetchone()
        try:
            return self._adapter.validate_json(row[0]) if row and row[0] else self._make_default()
        except ValidationError:
            return self._make_default()

    def write(self, database: sqlite3.Connection, value: Value) -> None:
        """Save `value` in the current transaction."""
        text = dump_json(self._adapter.dump_python(value, mode="json"))
        database.execute("REPLACE INTO notes VALUES (?, ?)", (self.name, text))


SIMULATED = StateSlot("simulated", bool, bool)
FEEDING = StateSlot("feeding", bool, bool)
PRESENCE_SLOT_NAME = "presence"  # the monitor's slot: an object for each node, with `seen_s`, which erasure edits
