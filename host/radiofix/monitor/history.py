"""Where tags have been: their visits to rooms, their paths, and the time that they spent at each position."""

import csv
import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TextIO

import numpy as np
import pandas as pd

from ..io.files import escape_formula
from ..log import bulk
from ..log import visits as stored
from ..log.fix_log import FixLog
from ..log.schema import MAX_TIME_MS, to_ms
from ..log.visits import Segment, VisitState
from ..site import Site
from .visits import compute_rule_id, derive_block, read_last_segment

# Limits of a summary, so that a phone draws it without delay.
_MAX_PATH_POINTS = 1500
_MAX_SAMPLES = 40_000
_MAX_LISTED_VISITS = 500
_HEAT_CELLS_ACROSS = 40
_MAX_PATH_GAP_STEPS = 3  # no line joins samples that are further apart


def format_iso_time(time_s: float) -> str:
    """Return an epoch time in ISO 8601, in UTC, to the millisecond."""
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Visit:
    """A tag's continuous time in one state, in epoch seconds. `zone` is the room's name, or else the state's."""

    tag: str
    zone: str
    state: VisitState
    start_s: float
    end_s: float


@dataclass
class _UnstoredSegments:
    """A node's segments after the stored ones, derived up to `end_ms`. They are valid while `key` is unchanged."""

    key: object
    end_ms: int
    segments: list[Segment] = field(default_factory=list)


def _merge_segments(segments: Iterable[Segment]) -> list[Segment]:
    """Join the segments of a visit that crosses blocks."""
    merged: list[Segment] = []
    for segment in segments:
        last = merged[-1] if merged else None
        if last and (last.end_ms, last.state, last.zone) == (segment.start_ms, segment.state, segment.zone):
            merged[-1] = segment._replace(start_ms=last.start_ms)
        else:
            merged.append(segment)
    return merged


class History:
    """Queries on the visits in a log. It never writes: what the monitor has not stored is derived in memory."""

    def __init__(self, log: FixLog, site: Site) -> None:
        self.log = log
        self.site = site
        self._unstored: dict[int, _UnstoredSegments] = {}
        self._unstored_lock = threading.Lock()  # the page queries from two threads

    def _derive_unstored(self, node: int, rule_id: int, derived_ms: int, end_ms: int) -> list[Segment]:
        """Return the segments from `derived_ms` on, at least up to the first that ends after `end_ms`."""
        key = rule_id, derived_ms, stored.get_revision(self.log, node)
        if node not in self._unstored or self._unstored[node].key != key:
            self._unstored[node] = _UnstoredSegments(key, derived_ms)
        unstored = self._unstored[node]
        while not unstored.segments or unstored.segments[-1].end_ms <= end_ms:
            previous = unstored.segments[-1] if unstored.segments else read_last_segment(self.log, node, derived_ms)
            block = derive_block(self.log, self.site, node, unstored.end_ms, previous)
            if not block:
                break
            unstored.segments += block.segments
            unstored.end_ms = block.end_ms
        return unstored.segments

    def get_segments(self, node: int, start_ms: int, end_ms: int) -> list[Segment]:
        """Return the node's observed time in order, as one segment for each visit, and not cut to the period.

        It covers the period and the nearest observation on either side. The outermost visits may be incomplete.
        """
        rule_id = compute_rule_id(self.site)
        derived_ms = stored.get_derived_ms(self.log, node, rule_id)
        previous = read_last_segment(self.log, node, min(start_ms, derived_ms))
        within = stored.read_segments(self.log, node, start_ms, min(end_ms + 1, derived_ms))
        following = stored.read_segments(self.log, node, end_ms + 1, derived_ms, max_count=1)
        if not following:
            with self._unstored_lock:
                following = list(self._derive_unstored(node, rule_id, derived_ms, end_ms))
        return _merge_segments([*([previous] if previous else []), *within, *following])

    def _get_node_visits(self, node: int, name: str, start_ms: int, end_ms: int) -> Iterator[Visit]:
        observed = self.get_segments(node, start_ms, end_ms)
        gaps_ms = [(first.end_ms, second.start_ms) for first, second in itertools.pairwise(observed)]
        span_s = self.log.get_time_span_s()
        if observed and span_s and node in self.site.tracked_names and to_ms(span_s[1]) > observed[-1].deadline_ms:
            gaps_ms.append((observed[-1].end_ms, to_ms(span_s[1])))
        unobserved = [
            Segment(first, last, VisitState.UNOBSERVED, None, last) for first, last in gaps_ms if first < last
        ]
        for segment in observed + unobserved:
            from_ms = max(segment.start_ms, start_ms)
            to_time_ms = min(segment.end_ms, end_ms)
            is_single_fix = segment.start_ms == segment.end_ms
            if from_ms < to_time_ms or (from_ms == to_time_ms and is_single_fix):
                yield Visit(name, segment.zone or segment.state, segment.state, from_ms / 1000, to_time_ms / 1000)

    def get_visits(
        self, nodes: Iterable[int] | None = None, start_s: float = -math.inf, end_s: float = math.inf
    ) -> list[Visit]:
        """Return the visits of `nodes` (default: every tag), cut to the period and ordered by their start.

        Unobserved time is included between a tag's observations, and from its last one to the end of the log
        while the site lists the tag.
        """
        names = self.log.get_tag_names()
        visits = [
            visit
            for node in (names if nodes is None else nodes)
            if node in names
            for visit in self._get_node_visits(node, names[node], to_ms(start_s), to_ms(end_s))
        ]
        return sorted(visits, key=lambda visit: (visit.start_s, visit.end_s))

    def get_zone_names(self) -> set[str]:
        """Return the name of every room that any tag has visited."""
        segments = (
            segment
            for node in self.log.get_tag_names()
            for segment in self.get_segments(node, -MAX_TIME_MS, MAX_TIME_MS)
        )
        return {segment.zone for segment in segments if segment.zone}

    def _sample_positions(self, node: int, visits: list[Visit]) -> pd.DataFrame:
        """Return evenly spaced positions in the observed `visits`, each with the `seconds` that it stands for."""
        observed = [visit for visit in visits if visit.state != VisitState.UNOBSERVED]
        starts_ms = np.array([to_ms(visit.start_s) for visit in observed] or [0])
        ends_ms = np.array([to_ms(visit.end_s) for visit in observed] or [-1])
        step_ms = max(int(ends_ms[-1] - starts_ms[0]) // _MAX_SAMPLES, 1000)
        samples = bulk.sample_positions(self.log, node, int(starts_ms[0]), int(ends_ms[-1]), step_ms)
        visit_indices = np.searchsorted(starts_ms, samples[:, 0], side="right") - 1
        samples = samples[samples[:, 0] <= ends_ms[visit_indices]]
        return pd.DataFrame(samples, columns=["t_ms", "x", "y", "floor"]).assign(seconds=step_ms / 1000)

    def summarize(self, node: int, start_s: float, end_s: float) -> dict[str, Any]:
        """Return one tag's period for the page, as JSON values.

        `visits` are newest first. `totals` has [room, seconds], and `unobserved_s` the unobserved time. `path` has
        [x, y, floor, index of the polyline], and `heat` has [x, y, floor, seconds] for cells of `cell_m`.
        """
        visits = self.get_visits([node], start_s, end_s)
        room_durations_s = Counter[str]()
        for visit in visits:
            if visit.state == VisitState.ROOM:
                room_durations_s.update({visit.zone: visit.end_s - visit.start_s})
        samples = self._sample_positions(node, visits)
        cell_m = self.site.extent_m / _HEAT_CELLS_ACROSS
        cells = samples.assign(**{axis: (np.floor(samples[axis] / cell_m) + 0.5) * cell_m for axis in ("x", "y")})
        heat = cells.groupby(["x", "y", "floor"]).seconds.sum().reset_index()
        line_indices = (samples.t_ms.diff() > 1000 * _MAX_PATH_GAP_STEPS * samples.seconds).cumsum()
        path = samples[["x", "y", "floor"]].assign(line=line_indices)[:: len(samples) // _MAX_PATH_POINTS + 1]
        return {
            "visits": [vars(visit) for visit in visits[::-1][:_MAX_LISTED_VISITS]],
            "totals": room_durations_s.most_common(),
            "unobserved_s": sum(
                visit.end_s - visit.start_s for visit in visits if visit.state == VisitState.UNOBSERVED
            ),
            "path": path.to_numpy(float).tolist(),
            "heat": heat.to_numpy(float).round(2).tolist(),
            "cell_m": cell_m,
        }


def write_csv(visits: Iterable[Visit], stream: TextIO) -> None:
    """Write `visits` with the columns tag, zone, from, to and seconds."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["tag", "zone", "from", "to", "seconds"])
    for visit in visits:
        names = escape_formula(visit.tag), escape_formula(visit.zone)
        writer.writerow(
            [*names, format_iso_time(visit.start_s), format_iso_time(visit.end_s), round(visit.end_s - visit.start_s)]
        )
