"""Converts a log of an older format to the current one, in one transaction: a power cut leaves the old one whole."""

import itertools
import json
import logging
from typing import Any

from pydantic import TypeAdapter, ValidationError

from . import schema, visits
from .errors import DamagedLogError
from .fix_store import FixStore
from .records import Fix
from .schema import MAX_TIME_MS, to_ms
from .state import PRESENCE_SLOT_NAME, StateSlot

logger = logging.getLogger(__name__)
_FORMAT_1_FIELDS = "tag node session number t x y z floor radius status next_s hops phases_us scan".split()
_FORMAT_2_HEALED_SUFFIX = "; healed"


def _get_object_slot(name: str) -> StateSlot[dict[str, Any]]:
    return StateSlot(name, dict[str, Any], dict)


def _convert_format_1_fixes(log: FixStore) -> None:
    """Convert the fixes of format 1: one row of plain values each, with the phases and the scan as JSON."""
    logger.info("Migrating %s to the current format; this takes a minute per few million fixes", log.path)
    fix_adapter = TypeAdapter(Fix)
    for *values, phases_json, scan_json in log.database.execute("SELECT * FROM old_fixes ORDER BY rowid"):
        try:
            values += [json.loads(str(phases_json)), json.loads(str(scan_json))]
            fix = fix_adapter.validate_python(dict(zip(_FORMAT_1_FIELDS, values, strict=False)))
        except (json.JSONDecodeError, ValidationError) as error:
            raise DamagedLogError(log.path, "a row of fixes has an invalid value") from error
        log.add_fix(fix)
    for node, session, acknowledged, lost_count in log.query_rows("streams", (int,) * 4, "SELECT * FROM old_streams"):
        stream = log.open_stream(node, session)
        stream.counted_from = acknowledged + 1
        stream.released = acknowledged
        stream.earlier_lost = lost_count
    log.write_streams()


def _convert_saved_state(log: FixStore) -> None:
    """Key format 1's zones by node instead of by name, and move format 2's anchor faults into the health state."""
    presence_slot = _get_object_slot(PRESENCE_SLOT_NAME)
    health_slot = _get_object_slot("health")
    if not log.load_state(presence_slot):
        by_name = log.load_state(StateSlot("zones", dict[str, dict[str, Any]], dict))
        presence = {
            str(node): by_name[name] | {"name": name} for node, name in log.get_tag_names().items() if name in by_name
        }
        log.save_state(presence_slot, presence)
    faults = {
        anchor: {
            "description": text.removesuffix(_FORMAT_2_HEALED_SUFFIX),
            "healed": text.endswith(_FORMAT_2_HEALED_SUFFIX),
        }
        for anchor, text in log.load_state(StateSlot("faults", dict[str, str], dict)).items()
    }
    if faults:
        log.save_state(health_slot, log.load_state(health_slot) | {"faults": faults})
    log.database.execute("DELETE FROM notes WHERE name IN ('zones', 'faults', 'events_complete')")


def _convert_expired_visits(log: FixStore, node: int) -> None:
    """Convert the zone events from before the node's oldest fix to frozen segments. Format 2 stores no visits."""
    span_s = log.get_time_span_s(node=node)
    first_fix_ms = to_ms(span_s[0]) if span_s else MAX_TIME_MS
    query = "SELECT t, event, zone FROM events WHERE node = ? ORDER BY t, rowid"
    rows = log.query_rows("events", (int | float, str, str | None), query, node)
    events = [(to_ms(time_s), kind, zone) for time_s, kind, zone in rows]
    last_seen_ms = log.query_value("SELECT CAST(max(last_ms) AS INTEGER) FROM streams WHERE node = ?", node)
    segments = []
    for (start_ms, kind, zone), (next_ms, *_) in itertools.pairwise([*events, (last_seen_ms or 0, "", None)]):
        if kind == "enter" and zone and -MAX_TIME_MS < start_ms < first_fix_ms:
            deadline_ms = min(max(next_ms, start_ms), first_fix_ms)
            end_ms = min(deadline_ms, first_fix_ms - 1)
            segments.append(visits.Segment(start_ms, end_ms, visits.VisitState.ROOM, zone, deadline_ms))
    if segments:
        visits.insert_segments(log, node, segments)
        frozen_ms = segments[-1].end_ms + 1
        log.database.execute("INSERT INTO visit_progress VALUES (?1, ?2, ?2, NULL)", (node, frozen_ms))


def migrate(log: FixStore) -> None:
    """Convert `log` to the current format, unless it has that already. Raises DamagedLogError."""
    database = log.database
    if schema.get_version(database) == schema.FORMAT_VERSION:
        return
    database.execute("BEGIN IMMEDIATE")
    version = schema.get_version(database)  # another command may have migrated it before we had the lock
    if version < schema.FORMAT_VERSION:
        schema.create_history_tables(database)
        if version == 1:
            for table in ("fixes", "streams"):
                database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
            schema.create_fix_tables(database)
            _convert_format_1_fixes(log)
            for table in ("fixes", "streams"):
                database.execute(f"DROP TABLE old_{table}")
        _convert_saved_state(log)
        for node in log.get_tag_names():
            _convert_expired_visits(log, node)
    log.commit()
