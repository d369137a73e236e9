"""Synthetic fixes, and a clock that takes no real time."""

import itertools
import zlib

from radiofix.log.records import Fix

_fix_numbers = itertools.count(1)


def make_fix(t, x, y, tag="tag1", status="ok", radius=1.5, floor=0, node=None, scan=None):
    """Return a fix with the next fix number, at the epoch time `t`. Lengths are in metres."""
    node = node or (1001 if tag == "tag1" else 2000 + zlib.crc32(tag.encode()) % 60_000)
    return Fix(tag, node, 1, next(_fix_numbers), t, x, y, 0.0, floor, radius, status, 1, 1, {}, scan or {})


class SteppedClock:
    """A clock whose `sleep` advances it by at least `min_step_s`, and returns at once."""

    def __init__(self, now_s=0.0, min_step_s=0.0):
        self.now_s = now_s
        self._min_step_s = min_step_s

    def time(self):
        return self.now_s

    wall_time = time

    def sleep(self, seconds):
        self.now_s += max(seconds, self._min_step_s)
