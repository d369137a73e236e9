"""Writes and reads the fixes of a log, and tracks which of them each tag may discard."""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.positioning import kernel_runner

from . import packing, visits
from .database import LogDatabase
from .errors import ColumnTypes, DamagedLogError
from .records import Erasure, Fix, Value
from .schema import MAX_TIME_MS, to_ms
from .streams import AckProgress, Stream

_SELECT_FIXES = """SELECT node, session, t_ms, number, x_cm, y_cm, z_cm, floor, radius_cm, flags, next_s, hops, scan,
    phases, more FROM streams CROSS JOIN records ON stream = id"""
_FIX_TYPES: ColumnTypes = (*[int] * 4, *[int | None] * 5, int, int | float, int, str, str | None, str | None)
_STREAM_TYPES: ColumnTypes = (int, int, int, int | None, int, int | None, int | None, int, str)
_EDGES_ADAPTER = TypeAdapter(list[int])


class _OptionalFields(BaseModel):
    """The JSON in a record's `more` column."""

    room: str | None
    values: dict[str, Value]
    odometry: dict[str, float | str] = {}


def _to_cm(length_m: float | None) -> int | None:
    return None if length_m is None else round(100 * length_m)


class LossCounts(NamedTuple):
    """By node: the fixes that will never arrive, and the restarts, each of which may have lost uncounted ones."""

    lost_counts: Counter[int]
    restart_counts: Counter[int]


class FixStore(LogDatabase):
    """The fixes of a log. Tags and our own anchors are stored by number, so their history follows a change of name."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        super().__init__(path, database)
        self._is_feeding = False
        self._anchor_characters: dict[str, str] = {}
        self._clear_transaction_state()

    def _clear_transaction_state(self) -> None:
        """Discard the cached rows, since another command may change them between two transactions."""
        self._open_streams: dict[tuple[int, int], Stream] = {}
        self._oldest_added_ms: dict[int, int] = {}
        self._erasures: list[Erasure] | None = None

    def query_fixes(self, clauses: str, *values: object, scans: bool = True) -> Iterator[Fix]:
        """Yield the fixes that the SQL `clauses` select. Raises DamagedLogError."""
        tag_names = self.get_tag_names()
        anchor_names = self.get_anchor_names() if scans else None
        for row in self.query_rows("records", _FIX_TYPES, f"{_SELECT_FIXES} {clauses}", *values):
            yield self._decode_fix(row, tag_names, anchor_names)

    def _decode_fix(self, row: Any, tag_names: Mapping[int, str], anchor_names: Mapping[int, str] | None) -> Fix:
        node, session, t_ms, number, x_cm, y_cm, z_cm, floor, radius_cm, flags, next_s, hops, scan, phases, more = row
        status_index = flags & kernel_runner.STATUS_MASK
        has_position = x_cm is not None
        if (
            node not in tag_names
            or abs(t_ms) >= MAX_TIME_MS
            or status_index >= len(kernel_runner.STATUSES)
            or not 0 <= next_s < MAX_TIME_MS / 1000
            or (has_position and None in (y_cm, floor, radius_cm))
        ):
            raise DamagedLogError(self.path, f"fix {number} of node {node} has a missing or out-of-range value")
        try:
            optional = _OptionalFields.model_validate_json(more) if more else None
        except ValidationError as error:
            raise DamagedLogError(self.path, f"fix {number} of node {node} has invalid JSON in `more`") from error
        return Fix(
            tag=tag_names[node],
            node=node,
            session=session,
            number=number,
            t=t_ms / 1000,
            x=x_cm / 100 if has_position else None,
            y=y_cm / 100 if has_position else None,
            z=(z_cm or 0) / 100 if has_position else None,
            floor=floor,
            radius=radius_cm / 100 if has_position else None,
            status=kernel_runner.STATUSES[status_index],
            next_s=next_s,
            hops=hops,
            phases_us=packing.unpack_phases(phases),
            scan={} if anchor_names is None else packing.unpack_scan(self.path, scan, anchor_names),
            outside=bool(flags & kernel_runner.OUTSIDE),
            room=optional.room if optional else None,
            values=optional.values if optional else {},
            odometry=optional.odometry if optional else {},
        )

    def open_stream(self, node: int, session: int) -> Stream:
        """Return the stream of one session of one tag, created if it is new. `commit` saves changes to it."""
        key = node, session
        if key not in self._open_streams:
            self.database.execute(
                "INSERT OR IGNORE INTO streams VALUES (NULL, ?, ?, NULL, 0, NULL, NULL, 0, '[]')", key
            )
            self._open_streams |= self._read_streams("WHERE node = ? AND session = ?", *key)
        return self._open_streams[key]

    def _read_streams(self, where: str = "", *values: object) -> dict[tuple[int, int], Stream]:
        streams = {}
        rows = self.query_rows("streams", _STREAM_TYPES, f"SELECT * FROM streams {where}", *values)
        for stream_id, node, session, counted_from, released, first_ms, last_ms, earlier_lost, edges_json in rows:
            try:
                edges = _EDGES_ADAPTER.validate_json(edges_json)
            except ValidationError as error:
                raise DamagedLogError(self.path, f"stream {stream_id} has invalid `edges`") from error
            streams[node, session] = Stream(stream_id, counted_from, released, first_ms, last_ms, earlier_lost, edges)
        return streams

    def _get_anchor_character(self, name: str) -> str:
        """Return the character that stands for the anchor in packed scans; a new anchor is added."""
        if name not in self._anchor_characters:
            anchor_id = self.query_value("SELECT id FROM anchors WHERE name = ?", name)
            if not anchor_id:
                anchor_id = packing.get_next_anchor_id(self.query_value("SELECT max(id) FROM anchors") or 0)
                self.database.execute("INSERT INTO anchors VALUES (?, ?, NULL)", (anchor_id, name))
            self._anchor_characters[name] = chr(anchor_id)
        return self._anchor_characters[name]

    def set_node_names(self, anchors: dict[int, str], tags: dict[int, str]) -> None:
        """Store the site's current names, given by node number, and commit.

        An anchor that has lost its name to another is stored under its number.
        """
        execute = self.database.execute
        names = {number: normalise_anchor_name(name) for number, name in anchors.items()}
        for number, name in names.items():
            execute(
                "UPDATE OR IGNORE anchors SET number = ? WHERE number IS NULL AND name IN (?, ?)",
                (number, name, f"anchor-{number}"),
            )
        for anchor_id, name, number in execute("SELECT * FROM anchors").fetchall():
            if names.get(number, name) != name or (name in names.values() and number not in names):
                placeholder = f"anchor-{number}" if number else f"{name} ({anchor_id})"
                execute("UPDATE anchors SET name = ? WHERE id = ?", (placeholder, anchor_id))
        self._anchor_characters = {}
        for number, name in names.items():
            if not execute("UPDATE anchors SET name = ? WHERE number = ?", (name, number)).rowcount:
                execute("UPDATE anchors SET number = ? WHERE id = ?", (number, ord(self._get_anchor_character(name))))
        self.database.executemany("UPDATE tags SET name = ?2 WHERE node = ?1", tags.items())
        self.commit()

    def _is_erased(self, node: int, t_ms: int) -> bool:
        if self._erasures is None:
            self.lock_for_writing()
            # A period that ends in the future means that the clock was set back, and must not drop live fixes.
            self._erasures = [erasure for erasure in self.get_erasures() if erasure.end_ms <= to_ms(time.time())]
        return any(erasure.overlaps(node, t_ms, t_ms) for erasure in self._erasures)

    def add_fix(self, fix: Fix, store: bool = True) -> bool:
        """Add `fix` to the current transaction, and return whether it was stored.

        A duplicate is not stored. Without `store`, or in an erased period, a fix is only counted as received.
        """
        stream = self.open_stream(fix.node, fix.session)
        t_ms = to_ms(fix.t)
        store = store and not self._is_erased(fix.node, t_ms)
        time_bounds = stream.first_ms, stream.last_ms
        if not stream.mark_received(fix.number, t_ms) or not store:
            stream.first_ms, stream.last_ms = time_bounds
            return False
        if fix.node not in self._oldest_added_ms:
            self.database.execute(
                "INSERT INTO tags VALUES (?1, ?2) ON CONFLICT DO UPDATE SET name = ?2 WHERE name IS NOT ?2",
                (fix.node, fix.tag),
            )
        self._oldest_added_ms[fix.node] = min(t_ms, self._oldest_added_ms.get(fix.node, t_ms))
        key = stream.id, t_ms, fix.number
        position = _to_cm(fix.x), _to_cm(fix.y), _to_cm(fix.z), fix.floor, _to_cm(fix.radius)
        flags = kernel_runner.STATUSES.index(fix.status) | kernel_runner.OUTSIDE * fix.outside
        scan = "".join([self._get_anchor_character(name) + packing.pack_rssi(dbm) for name, dbm in fix.scan.items()])
        more = None
        if fix.room or fix.values or fix.odometry:
            odometry = {"odometry": fix.odometry} if fix.odometry else {}
            more = packing.dump_json({"room": fix.room, "values": fix.values} | odometry)
        self.database.execute(
            f"REPLACE INTO records VALUES ({'?, ' * 13}?)",
            (*key, *position, flags, fix.next_s, fix.hops, scan, packing.pack_phases(fix.phases_us), more),
        )
        if self._is_feeding:
            self.database.execute("INSERT INTO unfed VALUES (NULL, ?, ?, ?)", key)
        return True

    def write_streams(self) -> None:
        """Write the open streams to the current transaction."""
        query = """UPDATE streams SET counted_from = :counted_from, released = :released, first_ms = :first_ms,
            last_ms = :last_ms, earlier_lost = :earlier_lost, edges = :edges WHERE id = :id"""
        rows = [vars(stream) | {"edges": packing.dump_json(stream.edges)} for stream in self._open_streams.values()]
        self.database.executemany(query, rows)

    def commit(self) -> None:
        """Write the current transaction to disk. Only then may its fixes be acknowledged."""
        self.write_streams()
        for node, oldest_ms in self._oldest_added_ms.items():
            visits.invalidate(self, node, oldest_ms)
        self.database.commit()
        self._clear_transaction_state()

    def roll_back(self) -> None:
        """Discard the current transaction."""
        self.database.rollback()
        self._anchor_characters = {}
        self._clear_transaction_state()

    def get_ack_progress(self, node: int, session: int, oldest_number: int) -> AckProgress:
        """Return what to acknowledge to a tag that holds no fix numbered below `oldest_number`."""
        stream = self.open_stream(node, session)
        if stream.counted_from is None:  # a known tag's new session is expected from its first fix
            is_known = self.query_value("SELECT 1 FROM streams WHERE node = ? AND session < ?", node, session)
            stream.counted_from = 1 if is_known else oldest_number
        stream.released = max(stream.released, oldest_number - 1)
        return stream.get_ack_progress()

    def count_losses(self) -> LossCounts:
        """Return the counts of lost fixes and of restarts, by node."""
        streams = self._read_streams() | self._open_streams
        lost_counts = Counter[int]()
        restart_counts = Counter[int]()
        newest_sessions = dict(sorted(streams))
        for (node, session), stream in streams.items():
            has_ended = session < newest_sessions[node]
            lost_counts[node] += stream.count_lost(has_ended)
            restart_counts[node] += has_ended and stream.counted_from is not None
        return LossCounts(lost_counts, restart_counts)

    def get_max_session(self) -> int:
        """Return the highest session number of any node, or 0."""
        return max((session for _, session in self._read_streams()), default=0)

    def get_tag_names(self) -> dict[int, str]:
        """Return the name of each tag and device, by node number. A retired node's name may have been reused."""
        return dict(self.query_rows("tags", (int, str), "SELECT node, name FROM tags"))

    def get_anchor_names(self) -> dict[int, str]:
        """Return the anchors' names, by the id that packed scans use."""
        return dict(self.query_rows("anchors", (int, str), "SELECT id, name FROM anchors"))

    def get_erasures(self) -> list[Erasure]:
        """Return the erased periods, in the order in which they were erased."""
        query = "SELECT * FROM erasures ORDER BY rowid"
        return [Erasure(*row) for row in self.query_rows("erasures", (int | None, int, int), query)]

    def get_time_span_s(
        self, start_s: float = -math.inf, end_s: float = math.inf, node: int | None = None
    ) -> tuple[float, float] | None:
        """Return the epoch times of the first and the last fix in a period, or None if it has no fix."""
        in_period = "FROM records WHERE stream = id AND t_ms BETWEEN ?1 AND ?2"
        query = f"""SELECT min((SELECT min(t_ms) {in_period})), max((SELECT max(t_ms) {in_period}))
            FROM streams WHERE coalesce(node = ?3, 1)"""
        ((first_ms, last_ms),) = self.query_rows(
            "records", (int | None,) * 2, query, to_ms(start_s), to_ms(end_s), node
        )
        return None if first_ms is None else (first_ms / 1000, last_ms / 1000)

    def read_fixes(
        self, start_s: float = -math.inf, end_s: float = math.inf, node: int | None = None, scans: bool = True
    ) -> Iterator[Fix]:
        """Yield the fixes of a period, both ends included, in time order. Without `scans`, each scan is empty."""
        where = "last_ms >= ?1 AND first_ms <= ?2 AND t_ms BETWEEN ?1 AND ?2 AND coalesce(node = ?3, 1)"
        return self.query_fixes(f"WHERE {where} ORDER BY t_ms, number", to_ms(start_s), to_ms(end_s), node, scans=scans)

    def find_last_fix(self, node: int, session: int, min_number: int, max_number: int) -> Fix | None:
        """Return the newest fix of a session whose number is in the given range, ends included, or None."""
        clauses = "WHERE node = ? AND session = ? AND number BETWEEN ? AND ? ORDER BY t_ms DESC LIMIT 1"
        fixes = list(self.query_fixes(clauses, node, session, min_number, max_number))
        return fixes[0] if fixes else None

    def read_latest_fixes(self, time_s: float, max_count: int, with_position: bool = False) -> Iterator[Fix]:
        """Yield each tag's last `max_count` fixes up to the epoch time `time_s`, oldest first and without scans.

        With `with_position`, only fixes that have x and y count.
        """
        query = "SELECT id FROM (SELECT id, max(min(last_ms, ?1)) FROM streams WHERE first_ms <= ?1 GROUP BY node)"
        position_filter = "AND x_cm IS NOT NULL" if with_position else ""
        clauses = f"WHERE id = ? AND t_ms <= ? {position_filter} ORDER BY t_ms DESC LIMIT ?"
        for (stream_id,) in self.database.execute(query, (to_ms(time_s),)).fetchall():
            yield from reversed(list(self.query_fixes(clauses, stream_id, to_ms(time_s), max_count, scans=False)))
