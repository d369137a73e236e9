"""The log's tables, and opening its file."""

import math
import os
import sqlite3
from pathlib import Path

from radiofix_node.positioning import kernel_runner
from radiofix_node.protocol import messages, phases

from ..errors import RadiofixError
from .packing import RSSI_SHIFT

FORMAT_VERSION = 3
MAX_TIME_MS = 10**14  # the year 5138; stands for infinity in queries
_APPLICATION_ID = int.from_bytes(b"RFIX")
_LOCK_TIMEOUT_S = 600  # `monitor` must wait while `forget` rewrites the whole file
_STATUS_CASES_SQL = " ".join(f"WHEN {code} THEN '{name}'" for code, name in enumerate(kernel_runner.STATUSES))
_PHASE_FIELDS_SQL = ", ".join(
    f"'{name}', (unicode(substr(phases, {i}, 1)) - 1) * {messages.PHASE_UNIT_US}"
    for i, name in enumerate(phases.NAMES[:-1], 1)
)
# Columns that join tables have a type, since SQLite uses no index between a typed column and one without.
_FIX_TABLES = f"""
CREATE TABLE records (stream INTEGER, t_ms INTEGER, number INTEGER, x_cm, y_cm, z_cm, floor, radius_cm, flags, next_s,
    hops, scan, phases, more, PRIMARY KEY (stream, t_ms, number)) WITHOUT ROWID;
CREATE TABLE streams (id INTEGER PRIMARY KEY, node INTEGER, session INTEGER, counted_from, released, first_ms, last_ms,
    earlier_lost, edges, UNIQUE (node, session));
CREATE TABLE tags (node INTEGER PRIMARY KEY, name);
CREATE TABLE anchors (id INTEGER PRIMARY KEY, name UNIQUE, number UNIQUE);
CREATE TABLE events (node INTEGER, t, event, zone);
CREATE INDEX events_by_node ON events (node, t);
CREATE INDEX events_by_time ON events (t);
CREATE TABLE links (t, listener, sender, rssi_dbm, PRIMARY KEY (t, listener, sender)) WITHOUT ROWID;
CREATE TABLE unfed (place INTEGER PRIMARY KEY AUTOINCREMENT, stream INTEGER, t_ms INTEGER, number INTEGER);
CREATE TABLE requests (node INTEGER PRIMARY KEY, flags, t);
CREATE TABLE offers (node INTEGER PRIMARY KEY, release, served);
CREATE TABLE IF NOT EXISTS notes (name PRIMARY KEY, value);
CREATE VIEW fixes AS SELECT tags.name AS tag, node, session, number, t_ms / 1000.0 AS t, x_cm / 100.0 AS x,
    y_cm / 100.0 AS y, z_cm / 100.0 AS z, floor, radius_cm / 100.0 AS radius,
    CASE flags & {kernel_runner.STATUS_MASK} {_STATUS_CASES_SQL} END AS status, next_s, hops,
    CASE WHEN phases IS NULL THEN '{{}}' ELSE json_object({_PHASE_FIELDS_SQL}) END AS phases_us,
    (WITH RECURSIVE at(i) AS (SELECT 1 UNION ALL SELECT i + 2 FROM at WHERE i + 2 < length(scan))
     SELECT json_group_object(anchors.name, ((unicode(substr(scan, i + 1, 1)) + {RSSI_SHIFT - 1}) % 256 - 255) / 2.0)
     FROM at JOIN anchors ON anchors.id = unicode(substr(scan, i, 1))) AS scan, more
    FROM records JOIN streams ON stream = streams.id JOIN tags USING (node)"""
_HISTORY_TABLES = """
CREATE TABLE visits (node INTEGER, start_ms INTEGER, end_ms INTEGER, state, zone, deadline_ms INTEGER);
CREATE INDEX visits_by_node ON visits (node, end_ms, start_ms);
CREATE TABLE visit_progress (node INTEGER PRIMARY KEY, frozen_ms INTEGER, derived_ms INTEGER, rule_id INTEGER);
CREATE TABLE erasures (node INTEGER, start_ms INTEGER, end_ms INTEGER)"""


def to_ms(time_s: float) -> int:
    """Return an epoch time in whole ms, clamped to ±MAX_TIME_MS. `time_s` may be infinite."""
    return round(1000 * time_s) if abs(1000 * time_s) < MAX_TIME_MS else int(math.copysign(MAX_TIME_MS, time_s))


def is_log(path: Path) -> bool:
    """Return whether `path` is an SQLite file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _execute_statements(database: sqlite3.Connection, script: str) -> None:
    """Run `script` in the caller's transaction, which `executescript` would commit."""
    for statement in script.split(";"):
        database.execute(statement)


def create_fix_tables(database: sqlite3.Connection) -> None:
    """Create the tables that format 2 introduced."""
    _execute_statements(database, _FIX_TABLES)


def create_history_tables(database: sqlite3.Connection) -> None:
    """Create the tables that format 3 introduced, and mark the file with the current version."""
    _execute_statements(database, _HISTORY_TABLES)
    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def get_version(database: sqlite3.Connection) -> int:
    """Return the version of the log's format."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _open_database(path: Path, writable: bool) -> sqlite3.Connection:
    """Reading in WAL mode needs two more files beside the log, so a read-only log without them opens as immutable."""
    if writable or (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        return sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, check_same_thread=False)
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    uri = f"{path.resolve().as_uri()}?{mode}"
    return sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_S, check_same_thread=False, uri=True)


def connect(path: Path, writable: bool) -> sqlite3.Connection:
    """Open the log at `path`, which is created if it is missing and `writable` is set.

    Without `writable`, a log of an older format is opened as a temporary copy, so that migrating leaves it unchanged.
    Raises RadiofixError if the file is missing, is no log, or has a newer format.
    """
    if writable and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT, 0o600))  # it records where people have been
    if not path.is_file():
        raise RadiofixError(f"{path}: no such log")
    database = _open_database(path, writable)
    try:
        if writable and not database.execute("PRAGMA page_count").fetchone()[0]:
            database.execute("BEGIN")
            create_fix_tables(database)
            create_history_tables(database)
            database.commit()
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise RadiofixError(f"{path} is not a radiofix log")
        if get_version(database) > FORMAT_VERSION:
            raise RadiofixError(f"{path} is from a newer radiofix; upgrade")
        if writable:
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        elif get_version(database) < FORMAT_VERSION:
            database.backup(copy := sqlite3.connect("", check_same_thread=False))
            database.close()
            return copy
    except BaseException:
        database.close()
        raise
    return database
