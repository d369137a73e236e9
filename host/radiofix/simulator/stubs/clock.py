"""Stub of `time`, with ticks that wrap at 2^30, as on a 32-bit chip."""

from . import protocol
from .core import core

_PERIOD = 1 << 30
_last_unit_us = 1000
_last_difference = 0


def get_uptime_us() -> int:
    """Return the unwrapped time since boot, plus the configured tick offset."""
    return int(core.now_us - core.boot_us + 1000 * core.config["ticks_ms"])


def ticks_ms() -> int:
    """Return the wrapping millisecond counter."""
    global _last_unit_us
    _last_unit_us = 1000
    core.charge_firmware_time(protocol.TICKS_US, 0)
    return get_uptime_us() // 1000 % _PERIOD


def ticks_us() -> int:
    """Return the wrapping microsecond counter."""
    global _last_unit_us
    _last_unit_us = 1
    core.charge_firmware_time(protocol.TICKS_US, 0)
    return get_uptime_us() % _PERIOD


def time_ns() -> int:
    """Return the virtual time in nanoseconds."""
    return int(1000 * core.now_us)


def ticks_diff(later: int, earlier: int) -> int:
    """Return the signed difference, and store it for `idle`. Raises OverflowError for an invalid tick value."""
    global _last_difference
    if not (0 <= later < _PERIOD and 0 <= earlier < _PERIOD):
        raise OverflowError("a ticks_diff argument is outside 0 to 2**30 - 1, which a chip would not detect")
    _last_difference = (later - earlier + _PERIOD // 2) % _PERIOD - _PERIOD // 2
    return _last_difference


def ticks_add(ticks: int, delta: int) -> int:
    """Return `ticks` plus `delta`, wrapped. Raises OverflowError if `delta` is half a period or more."""
    if not -_PERIOD // 2 < delta < _PERIOD // 2:
        raise OverflowError("ticks interval overflow")
    return (ticks + delta) % _PERIOD


def idle() -> None:
    """Wait for input, at most for the last `ticks_diff` result, which a polling loop computes before it idles."""
    if core.has_progress or _last_difference <= 0:
        core.poll()
    else:
        core.wait(core.now_us + _last_difference * _last_unit_us - get_uptime_us() % _last_unit_us)
        core.charge_firmware_time(protocol.CALL_US, 2)
    core.has_progress = False


def sleep(duration_s: float) -> None:
    """Block for `duration_s` of virtual time."""
    core.sleep(int(1e6 * duration_s))


def sleep_ms(duration_ms: int) -> None:
    """Block for `duration_ms` of virtual time."""
    core.sleep(1000 * duration_ms)


def sleep_us(duration_us: int) -> None:
    """Busy-wait for `duration_us` of virtual time."""
    core.poll(duration_us)
