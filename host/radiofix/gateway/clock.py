"""The host's two clocks. Timeouts use a steady clock, since the wall clock can be set; records use wall time."""

import functools
import time
from typing import Protocol

_MAX_FUTURE_S = 1  # a time that is further ahead was recorded before the wall clock was set back
_UNKNOWN_AGE_S = 86_400  # longer than every timeout

# Unlike CLOCK_MONOTONIC, CLOCK_BOOTTIME runs while the computer is suspended.
_read_steady_clock = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic
)


class Clock(Protocol):
    """A source of time: `HostClock`, or a virtual site's medium."""

    def time(self) -> float:
        """Return the steady time in s, which never steps."""

    def wall_time(self) -> float:
        """Return the wall-clock time in epoch seconds."""

    def sleep(self, seconds: float, /) -> None:
        """Wait for `seconds` of steady time."""


class HostClock:
    """The operating system's clocks. The steady time equals the wall-clock time at construction."""

    def __init__(self) -> None:
        self._offset_s = time.time() - _read_steady_clock()

    def time(self) -> float:
        """Return the steady time in s."""
        return self._offset_s + _read_steady_clock()

    def wall_time(self) -> float:
        """Return the wall-clock time in epoch seconds."""
        return time.time()

    def sleep(self, seconds: float, /) -> None:
        """Block for `seconds`."""
        time.sleep(seconds)


HOST_CLOCK = HostClock()


def compute_age_s(now_s: float, recorded_s: float) -> float:
    """Return `now_s` - `recorded_s`, both in wall-clock time. A time in the future has an unknown age: one day."""
    age_s = now_s - recorded_s
    return age_s if age_s > -_MAX_FUTURE_S else _UNKNOWN_AGE_S


def to_wall_time(clock: Clock, steady_s: float) -> float:
    """Convert a steady time to epoch seconds."""
    return steady_s + clock.wall_time() - clock.time()


def to_steady_time(clock: Clock, wall_s: float) -> float:
    """Convert a stored epoch time to a steady time, with its age from `compute_age_s`."""
    age_s = compute_age_s(clock.wall_time(), wall_s)
    return clock.time() - age_s
