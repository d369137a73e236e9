"""The one rule that turns logged fixes into visits, for every command and page.

A tag's fixes are replayed in time order through the live zone filter. An observation is a fix that locates the tag:
in a room, in no zone, or outside. The tag stays there until its next observation, provided that this comes within
three fix intervals plus 10 s and that nothing in between was erased. Otherwise the time between is unobserved.
"""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ..log import retention
from ..log import visits as stored
from ..log.fix_log import FixLog
from ..log.records import Erasure, Fix
from ..log.schema import MAX_TIME_MS, to_ms
from ..log.visits import Segment, VisitState
from ..site import Site
from ..site.floor_plan import encode_rooms_for_node
from .zones import Presence, PresenceTracker

_RULE_VERSION = 2  # increment when the rule changes, so that stored visits are derived again
_MAX_MISSED_INTERVALS = 3
_GAP_MARGIN_S = 10.0  # for a tag's restart, or a scan that is repeated
_MAX_FIXES_PER_UPDATE = 4000  # then the gateway is served again


class Block(NamedTuple):
    """The segments that one hour of a tag's fixes gives."""

    segments: list[Segment]
    end_ms: int
    fix_count: int


def compute_rule_id(site: Site) -> int:
    """Return a checksum of everything other than the fixes that visits depend on."""
    return zlib.crc32(repr((_RULE_VERSION, encode_rooms_for_node(site.rooms), site.away_s)).encode())


def _observe(zones: PresenceTracker, fix: Fix) -> tuple[VisitState, str | None] | None:
    """Update `zones` with `fix`. Return the tag's state and room, or None if `fix` is no observation."""
    zones.add_fix(fix)
    presence = zones.tags[fix.node]
    if fix.outside and not presence.zone:
        return VisitState.OUTSIDE, None
    if presence.placed_s != fix.t:
        return None
    return (VisitState.ROOM, presence.zone) if presence.zone else (VisitState.NO_ZONE, None)


def _derive_segments(
    site: Site, fixes: Sequence[Fix], previous: Segment | None, erasures: Sequence[Erasure]
) -> list[Segment]:
    """Return the segments of one block of one tag's `fixes`. `previous` is the last segment before the block."""
    zones = PresenceTracker(site)
    node = fixes[0].node
    if previous:
        seen_s = previous.end_ms / 1000
        zones.tags[node] = Presence(fixes[0].tag, seen_s, zone=previous.zone, away=False, placed_s=seen_s)
    segments: list[Segment] = []
    for fix in fixes:
        observation = _observe(zones, fix)
        if not observation:
            continue
        time_ms = to_ms(fix.t)
        deadline_ms = to_ms(fix.t + _GAP_MARGIN_S + _MAX_MISSED_INTERVALS * fix.next_s)
        last = segments[-1] if segments else previous
        if (
            last
            and time_ms <= last.deadline_ms
            and not any(erasure.overlaps(node, last.end_ms, time_ms) for erasure in erasures)
        ):
            start_ms = segments.pop().start_ms if segments else last.end_ms
            segments.append(Segment(start_ms, time_ms, last.state, last.zone, deadline_ms))
            if observation == (last.state, last.zone):
                continue
        segments.append(Segment(time_ms, time_ms, *observation, deadline_ms))
    return segments


def derive_block(
    log: FixLog, site: Site, node: int, from_ms: int, previous: Segment | None, until_s: float = math.inf
) -> Block | None:
    """Derive the first block from `from_ms` on that has a fix of `node`.

    `previous` is the last segment before `from_ms`. Return None if there is no such block that ends by `until_s`.
    """
    span_s = log.get_time_span_s(from_ms / 1000, node=node)
    if not span_s:
        return None
    end_ms = stored.get_block_start_ms(to_ms(span_s[0])) + stored.BLOCK_MS
    if end_ms > 1000 * until_s:
        return None
    fixes = list(log.read_fixes(span_s[0], (end_ms - 1) / 1000, node, scans=False))
    segments = _derive_segments(site, fixes, previous, log.get_erasures()) if fixes else []
    return Block(segments, end_ms, len(fixes))


def read_last_segment(log: FixLog, node: int, before_ms: int) -> Segment | None:
    """Return the node's last stored segment that ends before `before_ms`, or None."""
    return next(iter(stored.read_segments(log, node, -MAX_TIME_MS, before_ms, 1, newest_first=True)), None)


def store_visits(log: FixLog, site: Site, now_s: float) -> bool:
    """Derive and commit the visits of some hours that have ended by `now_s`. Return whether more may remain."""
    rule_id = compute_rule_id(site)
    fix_count = 0
    log.commit()
    log.lock_for_writing()
    for node in log.get_tag_names():
        while fix_count < _MAX_FIXES_PER_UPDATE:
            derived_ms = stored.get_derived_ms(log, node, rule_id)
            block = derive_block(log, site, node, derived_ms, read_last_segment(log, node, derived_ms), now_s)
            if not block:
                break
            stored.store_block(log, node, rule_id, block.segments, block.end_ms)
            fix_count += block.fix_count
    log.commit()
    return fix_count >= _MAX_FIXES_PER_UPDATE


def maintain_log(log: FixLog, site: Site, now_s: float) -> bool:
    """Store visits, then apply the site's retention limits, with bounded work. Return whether more remains."""
    has_more_visits = store_visits(log, site, now_s)
    has_more_expired = retention.expire(log, site.keep_fixes_days, site.keep_visits_days, now_s)
    return has_more_visits or has_more_expired
