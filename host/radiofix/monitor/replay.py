"""Replays a log: the site's state at any time, its fixes as CSV, or its positions recomputed by another model."""

import csv
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TextIO

import numpy as np

from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError
from ..io.files import escape_formula
from ..io.scans import Scans
from ..log import bulk
from ..log.fix_log import FixLog
from ..log.records import SUMMARY_FIELDS, Event, Fix
from ..log.retention import DAY_S
from ..log.schema import to_ms
from ..log.visits import Segment, VisitState
from ..tracking.batch_tracking import locate
from .history import History, format_iso_time
from .site_state import MAX_RECENT_EVENTS, MAX_TRAIL_FIXES, SiteState
from .zones import Presence

# These two bound the memory that recomputing takes.
_MAX_BATCH_READINGS = 2_000_000
_MAX_BATCH_SCANS = 50_000
_OVERLAP_SCANS = 200  # on either side of a batch, for the filter to converge and the smoother to look ahead
_EVENT_WINDOW_S = DAY_S  # older events are not listed
_LOCATED_FIELDS = ("x", "y", "z", "floor", "radius", "status", "outside", "room")


def _find_away_s(history: History, node: int, segment: Segment, next_start_s: float) -> float | None:
    """Return when the tag became away, between the start of `segment` and `next_start_s`, or None.

    A gap in its fixes counts only if the monitor logged an away event or other tags during it, which excludes outages.
    """
    end_s = segment.end_ms / 1000
    timeout_s = history.site.away_s
    if segment.state == VisitState.OUTSIDE and segment.start_ms / 1000 + timeout_s <= end_s:
        return segment.start_ms / 1000 + timeout_s
    if next_start_s - end_s <= timeout_s:
        return None
    announced_s = history.log.find_away_event_s(node, end_s, next_start_s)
    if announced_s is not None:
        return announced_s
    away_s = segment.deadline_ms / 1000 + timeout_s
    return away_s if away_s < next_start_s and history.log.get_time_span_s(away_s, away_s + timeout_s) else None


def _derive_events(history: History, node: int, name: str, segments: Sequence[Segment], until_s: float) -> list[Event]:
    """Return the zone events that a tag's consecutive visits imply, in order. The next visit starts at `until_s`."""
    events = []
    zone = None
    next_starts_s = [*(segment.start_ms / 1000 for segment in segments[1:]), until_s]
    for segment, next_start_s in zip(segments, next_starts_s, strict=False):
        if segment.zone != zone:
            changes = ("leave", zone), ("enter", segment.zone)
            events += [Event(segment.start_ms / 1000, name, kind, room, node) for kind, room in changes if room]
            zone = segment.zone
        away_s = _find_away_s(history, node, segment, next_start_s)
        if away_s is not None:
            events += [Event(away_s, name, "leave", zone, node)] if zone else []
            events.append(Event(away_s, name, "away", None, node))
            zone = None
    return events


def _restore_presence(history: History, fix: Fix, time_s: float) -> tuple[Presence, list[Event]]:
    """Return the presence at `time_s` of the tag whose last fix is `fix`, and its recent events."""
    presence = Presence(
        history.site.tracked_names.get(fix.node, fix.tag), fix.t, fix.next_s, away=False, placed_s=fix.t
    )
    window_start_s = time_s - _EVENT_WINDOW_S
    segments = history.get_segments(fix.node, to_ms(window_start_s), to_ms(time_s))
    started = [segment for segment in segments if segment.start_ms <= to_ms(time_s)]
    if not started:
        return presence, []
    until_s = segments[len(started)].start_ms / 1000 if len(segments) > len(started) else math.inf
    # One more than is shown, since the oldest lacks the zone before it.
    events = _derive_events(history, fix.node, presence.name, started[-MAX_RECENT_EVENTS - 1 :], until_s)
    events = [event for event in events if event.t <= time_s]
    presence.away = bool(events) and events[-1].event == "away" and to_ms(events[-1].t) >= started[-1].start_ms
    presence.zone = None if presence.away else started[-1].zone
    return presence, [event for event in events if event.t >= window_start_s]


def get_state(
    history: History,
    time_s: float | None,
    nodes: Collection[int] | None = None,
    start_s: float = -math.inf,
    end_s: float = math.inf,
) -> dict[str, Any]:
    """Return the map's state at the epoch time `time_s`, or at the newest moment if that is None.

    It has the keys of `SiteState.get_snapshot`, and `span`: the first and the last time of the log, within the given
    period and for `nodes` (default: every tag). Before the first time there is no tag; after the last, the tags age.
    """
    log = history.log
    node_filters: Iterable[int | None] = nodes or (None,)
    spans_s = [span for node in node_filters if (span := log.get_time_span_s(start_s, end_s, node))] or [(0.0, 0.0)]
    first_s = min(first for first, _ in spans_s)
    last_s = max(last for _, last in spans_s)
    for event in log.get_events(1):  # a tag becomes away after its last fix
        if event.t <= end_s and (nodes is None or event.node in nodes):
            last_s = max(last_s, event.t)
    time_s = last_s if time_s is None else min(time_s, end_s)
    site_state = SiteState(history.site)
    for fix in (*log.read_latest_fixes(time_s, 1, with_position=True), *log.read_latest_fixes(time_s, MAX_TRAIL_FIXES)):
        if fix.t >= start_s and (nodes is None or fix.node in nodes):
            site_state.update_tag(fix)
    events = []
    for node, fix in site_state.latest_fixes.items():
        site_state.zones.tags[node], node_events = _restore_presence(history, fix, time_s)
        events += [event for event in node_events if event.t >= start_s]
    site_state.add_events(sorted(events, key=lambda event: event.t))
    return site_state.get_snapshot(time_s, time_s, {}, True) | {"span": [first_s, last_s]}


def _locate_batch(model: Model, batch: bulk.ScanBatch, smooth: bool, names: dict[int, str]) -> Iterator[Fix]:
    odometry_m = batch.odometry_m if np.isfinite(batch.odometry_m).any() else None
    scans = Scans(model.anchors, batch.rssi_dbm, time_s=batch.time_s, run=batch.node, odometry_m=odometry_m)
    located = locate(model, scans, smooth=smooth)
    located = located.assign(z=located.get("z", 0 * located.x), room=located.zone if model.is_room_classifier else None)
    columns = {name: located[name].to_numpy(object, na_value=None).tolist() for name in _LOCATED_FIELDS}
    columns |= {name: getattr(batch, name).tolist() for name in ("node", "session", "number", "next_s")}
    columns["t"] = batch.time_s.tolist()
    for values in zip(*columns.values(), strict=True):
        fields = dict(zip(columns, values, strict=True))
        yield Fix(tag=names[fields["node"]], hops=0, phases_us={}, scan={}, **fields)


def recompute_fixes(
    log: FixLog,
    model: Model,
    smooth: bool = False,
    node: int | None = None,
    start_s: float = -math.inf,
    end_s: float = math.inf,
) -> Iterator[Fix]:
    """Yield a period's fixes as `model` locates their scans, tag by tag and without the scans.

    Raises RadiofixError if no scan has a reading of the model's anchors.
    """
    names_by_number = {anchor.number: anchor.name for anchor in model.anchor_positions if anchor.number}
    columns = bulk.map_anchor_columns(log, model.anchors, names_by_number)
    no_readings_error = RadiofixError(f"{log.path} has no scan of the model's anchors")
    if columns.max() < 0:  # before any row is printed
        raise no_readings_error
    batch_size = min(_MAX_BATCH_READINGS // len(model.anchors), _MAX_BATCH_SCANS)
    batches = bulk.read_scans(log, columns, len(model.anchors), batch_size, start_s, end_s, node)
    previous = None
    has_reading = False
    for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
        assert batch is not None
        has_reading |= bool(np.isfinite(batch.rssi_dbm).any())
        before = [array[-_OVERLAP_SCANS:] if previous else array[:0] for array in previous or batch]
        after = [array[:_OVERLAP_SCANS] if following else array[:0] for array in following or batch]
        padded = bulk.ScanBatch(*map(np.concatenate, zip(before, batch, after, strict=True)))
        first_index = len(before[0])
        fixes = _locate_batch(model, padded, smooth, log.get_tag_names())
        yield from itertools.islice(fixes, first_index, first_index + len(batch.time_s))
        previous = batch
    if previous and not has_reading:
        raise no_readings_error


def copy_into(target: FixLog, fixes: Iterable[Fix]) -> None:
    """Add `fixes` to `target` without their scans, and commit."""
    for fix in fixes:
        target.add_fix(replace(fix, scan={}) if fix.scan else fix)
    target.commit()


def write_csv(fixes: Iterable[Fix], stream: TextIO) -> None:
    """Write a row for each fix, with its time in ISO 8601 and its values as JSON."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["time", *SUMMARY_FIELDS[1:], "outside", "room", "values"])
    for fix in fixes:
        optional_cells = (
            int(fix.outside),
            fix.room and escape_formula(fix.room),
            json.dumps(fix.values) if fix.values else None,
        )
        writer.writerow(
            [
                format_iso_time(fix.t),
                escape_formula(fix.tag),
                fix.x,
                fix.y,
                fix.z,
                fix.floor,
                fix.radius,
                fix.status,
                *optional_cells,
            ]
        )
