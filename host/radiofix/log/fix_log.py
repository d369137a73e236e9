"""The log of fixes: one SQLite file, so that a kill or a power cut loses nothing that was acknowledged."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from ..errors import RadiofixError
from . import migrations, schema, state
from .errors import raise_for_database_error
from .fix_store import FixStore
from .records import Event
from .schema import to_ms

LOG_FILE = "fixes.db"


class FixLog(FixStore):
    """An open log: its fixes, its zone events, and whether it is simulated.

    With `create`, the file is created or migrated as needed. Without it, the log is read-only and the file is never
    changed. Opening, and leaving a `with` block, raise RadiofixError for a fault of the file or its disk.
    """

    def __init__(self, path: Path, create: bool = True) -> None:
        try:
            database = schema.connect(path, create)
        except Exception as error:
            raise_for_database_error(path, error)
            raise
        super().__init__(path, database)
        try:
            migrations.migrate(self)
            self.database.execute(f"PRAGMA query_only = {not create}")
            self._is_feeding = self.load_state(state.FEEDING)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _exception_type: object, error: BaseException | None, _traceback: object) -> None:
        self.database.close()
        raise_for_database_error(self.path, error)

    def set_feeding(self, is_feeding: bool) -> None:
        """Set whether every command that adds a fix also queues it for the feed, and commit."""
        self._is_feeding = is_feeding
        self.save_state(state.FEEDING, is_feeding)
        self.commit()

    @property
    def is_simulated(self) -> bool:
        """Whether the fixes come from a virtual site."""
        return self.load_state(state.SIMULATED)

    def set_simulated(self, simulated: bool) -> None:
        """Mark the log as simulated or real, and commit. Raises RadiofixError if it holds fixes of the other kind."""
        if self.query_value("SELECT 1 FROM streams") and self.is_simulated != simulated:
            kinds = ("real", "simulated")
            raise RadiofixError(
                f"{self.path} holds {kinds[not simulated]} fixes, and these are {kinds[simulated]}; use another log"
            )
        self.save_state(state.SIMULATED, simulated)
        self.commit()

    def add_events(self, events: Iterable[Event]) -> None:
        """Add zone events that the monitor announced to the current transaction, except in an erased period."""
        # With no rows, `executemany` would leave a transaction open that fails once another command has written.
        for event in events:
            if self._is_erased(event.node, to_ms(event.t)):
                continue
            self.database.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?)", (event.node, event.t, event.event, event.zone)
            )

    def get_events(self, max_count: int = -1) -> list[Event]:
        """Return the last `max_count` zone events that the monitor announced, oldest first; by default all."""
        query = """SELECT t, name, event, zone, node FROM events CROSS JOIN tags USING (node)
            ORDER BY t DESC, events.rowid DESC LIMIT ?"""
        rows = self.query_rows("events", (int | float, str, str, str | None, int), query, max_count)
        return [Event(*row) for row in rows][::-1]

    def find_away_event_s(self, node: int, start_s: float, end_s: float) -> float | None:
        """Return when the monitor first announced `node` as away between two epoch times, or None."""
        query = "SELECT min(t) + 0.0 FROM events WHERE node = ? AND t > ? AND t < ? AND event = 'away'"
        away_s: float | None = self.query_value(query, node, start_s, end_s)
        return away_s
