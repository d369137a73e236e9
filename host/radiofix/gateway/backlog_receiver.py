"""Receives the blocks of fixes that tags stored in flash during an outage, and reconstructs their times."""

import struct
import zlib
from dataclasses import dataclass, replace

from radiofix_node.protocol import messages

from ..log.fix_log import FixLog
from ..log.records import Fix
from .clock import Clock
from .reports import decode_record

_LEASE_S = 0.6  # outlasts a tag's retry, which comes after 250 ms
_ERA_MS = messages.SPAN_MS << messages.ERA_BITS
# The site clock is distrusted if it differs from the tag's own by more than an RC oscillator and a clock step explain.
_MAX_DRIFT_FRACTION = 0.05
_MAX_CLOCK_STEP_S = 5.0
_MIN_ESTIMATED_AGE_S = 60.0  # beyond a fix's own interval, so that a fix of unknown age is never taken as current


@dataclass(frozen=True)
class ClockReading:
    """A tag's session, and its queue clock and the site clock in ms at one instant. An unknown site clock is 0."""

    session: int
    queue_ms: int
    site_ms: int


@dataclass(frozen=True)
class Block:
    """Consecutive fixes of one session. `clocks` were read at the last fix, and each `t` is relative to that, in s."""

    clocks: ClockReading
    fixes: list[Fix]


def decode_block(data: bytes, node: int, hops: int, names: dict[int, str]) -> Block:
    """Decode one block of a tag's flash queue. Raises struct.error or LookupError if it is malformed."""
    checksum, size, version, session, first_number, queue_ms, site_ms = struct.unpack_from(messages.BLOCK_HEADER, data)
    if (checksum, size, version) != (zlib.crc32(data[messages.BLOCK_CRC_BYTES :]), len(data), messages.BLOCK_VERSION):
        raise struct.error(f"block of {len(data)} bytes has a wrong CRC, size ({size}) or version ({version})")
    records = []
    block_ids: list[str] = []
    offset = messages.BLOCK_HEADER_BYTES
    header_bytes = struct.calcsize(messages.RECORD_HEADER)
    while offset < size:
        record_bytes, ticks_ms = struct.unpack_from(messages.RECORD_HEADER, data, offset)
        if not header_bytes < record_bytes <= size - offset:
            raise struct.error(f"record of {record_bytes} bytes at offset {offset} does not fit its block")
        records.append((ticks_ms, decode_record(data[offset + header_bytes : offset + record_bytes], names, block_ids)))
        offset += record_bytes
    tag = names.get(node, f"tag-{node}")
    last_ms, _ = records[-1]
    fixes = [
        Fix(tag, node, session, number, -(last_ms - ticks_ms & messages.TICK_MASK) / 1000, hops=hops, **fields)
        for number, (ticks_ms, fields) in enumerate(records, first_number)
    ]
    return Block(ClockReading(session, queue_ms, site_ms), fixes)


def measure_age_s(earlier: ClockReading, later: ClockReading) -> float | None:
    """Return the time between two readings, or None if neither clock ran throughout.

    The site clock is preferred: it runs on the anchors' crystals, and the tag's on an RC oscillator while it sleeps.
    """
    queue_age_s = (later.queue_ms - earlier.queue_ms) / 1000
    site_age_s = (later.site_ms - earlier.site_ms) / 1000
    tolerance_s = _MAX_CLOCK_STEP_S + _MAX_DRIFT_FRACTION * abs(queue_age_s)
    is_same_era = earlier.site_ms > 0 and earlier.site_ms // _ERA_MS == later.site_ms // _ERA_MS
    if earlier.session == later.session:
        return site_age_s if is_same_era and abs(site_age_s - queue_age_s) <= tolerance_s else queue_age_s
    # The queue clock stops while the tag has no power, so it gives only a lower bound.
    return site_age_s if is_same_era and site_age_s >= queue_age_s - tolerance_s else None


@dataclass
class _Lease:
    """The tag that may upload until `expires_s`, and its clocks at `started_s`. Both are on the steady clock."""

    node: int
    clocks: ClockReading
    started_s: float
    expires_s: float


@dataclass(frozen=True)
class _SessionOrigin:
    """The steady time at which the queue clock of a past session read 0."""

    session: int
    time_s: float
    is_estimated: bool


class BacklogReceiver:
    """Serves one tag at a time, so at most one block is ahead of a live fix in a gateway's serial queue."""

    def __init__(self, log: FixLog, clock: Clock) -> None:
        self._log = log
        self._clock = clock
        self._lease: _Lease | None = None
        self._origins: dict[int, _SessionOrigin] = {}  # by node

    def handle_request(self, node: int, hops: int, message: bytes, names: dict[int, str]) -> tuple[list[Fix], bytes]:
        """Return the fixes of an upload message, and the response to send once they are on disk.

        Raises struct.error or LookupError if the message is malformed.
        """
        kind, token = struct.unpack_from(messages.UPLOAD_HEADER, message)
        payload = message[messages.UPLOAD_HEADER_BYTES :]
        now_s = self._clock.time()
        fixes = []
        lease = self._lease
        if kind == messages.UPLOAD_START and (not lease or lease.node == node or now_s >= lease.expires_s):
            lease = _Lease(node, ClockReading(*struct.unpack(messages.UPLOAD_CLOCKS, payload)), now_s, now_s)
            self._lease = lease
        if lease and lease.node == node:
            lease.expires_s = now_s + _LEASE_S
            if kind == messages.UPLOAD_BLOCK:
                fixes = self._assign_times(decode_block(payload, node, hops, names), lease)
        is_accepted = lease is not None and lease.node == node
        return fixes, struct.pack(messages.UPLOAD_ACK_FIELDS, messages.UPLOAD_ACK, node, token, is_accepted, b"")

    def _assign_times(self, block: Block, lease: _Lease) -> list[Fix]:
        """Return the block's fixes with wall-clock times."""
        skew_s = self._clock.wall_time() - self._clock.time()
        queue_s = block.clocks.queue_ms / 1000
        origin = self._origins.get(lease.node)
        if (age_s := measure_age_s(block.clocks, lease.clocks)) is not None:
            origin = _SessionOrigin(block.clocks.session, lease.started_s - max(age_s, 0) - queue_s, False)
        elif not origin or origin.session != block.clocks.session:
            origin = self._infer_origin(block, lease, skew_s)
        if block.clocks.session != lease.clocks.session:
            self._origins[lease.node] = origin
        marker = {"time_estimated": True} if origin.is_estimated else {}
        end_s = origin.time_s + queue_s + skew_s
        return [
            replace(fix, t=round(end_s + fix.t, 3), skew_s=skew_s, values=fix.values | marker) for fix in block.fixes
        ]

    def _infer_origin(self, block: Block, lease: _Lease, skew_s: float) -> _SessionOrigin:
        """Estimate the origin when no clock spans a power cut: from the preceding logged fix, else as a brief cut."""
        first_fix = block.fixes[0]
        session = block.clocks.session
        latest_s = lease.started_s - lease.clocks.queue_ms / 1000
        if logged_fix := self._log.find_last_fix(first_fix.node, session, first_fix.number - 1, first_fix.number):
            is_repeat = logged_fix.number == first_fix.number
            if is_repeat or logged_fix.scan:  # an empty fix stands for an unknown number of intervals
                first_s = logged_fix.t - skew_s + (0 if is_repeat else logged_fix.next_s)
                time_s = min(first_s - first_fix.t - block.clocks.queue_ms / 1000, latest_s)
                return _SessionOrigin(session, time_s, "time_estimated" in logged_fix.values)
        return _SessionOrigin(session, latest_s - _MIN_ESTIMATED_AGE_S - max(fix.next_s for fix in block.fixes), True)
