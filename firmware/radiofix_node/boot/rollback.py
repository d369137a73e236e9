"""Decides whether firmware that was installed by radio may run. Only flashing replaces this module.

The pointer file holds the active archive's path. During an update, the pending archive's path and its verification
timeout in seconds follow; and once that archive has started, the RTC time in seconds at which it is rolled back.
"""

import os
import time

import machine

from ..loader import POINTER

_WATCHDOG_MS = 30_000  # until the firmware starts its own watchdog; resets firmware that fails to load


def _write_atomically(path: str, text: str) -> None:
    with open("partial", "w") as file:
        file.write(text)
    os.rename("partial", path)


def choose(fields: "list[str]") -> str:
    """Return the path of the archive to run, given the pointer file's `fields`. The function's name is frozen.

    The pending archive is rolled back at its deadline, and after any reset other than a wake from deep sleep.
    """
    active_path, pending_path, timeout_s, *deadline_s = fields
    now_s = time.time_ns() // 1_000_000_000
    if not deadline_s:
        _write_atomically(POINTER, "%s %s %s %d" % (active_path, pending_path, timeout_s, now_s + int(timeout_s)))
    elif (has_timed_out := now_s >= int(deadline_s[0])) or machine.reset_cause() != machine.DEEPSLEEP_RESET:
        _write_atomically("refused", "the new firmware " + ("did not reach the host" if has_timed_out else "restarted"))
        _write_atomically(POINTER, active_path)
        return active_path
    machine.WDT(timeout=_WATCHDOG_MS)
    return pending_path
