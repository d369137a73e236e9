"""A board's clock, sleep modes, watchdog and RTC memory, and access to its other hardware."""

import gc
import sys
import time

import machine
import micropython
from cryptolib import aes

from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .espnow_radio import EspNowRadio
    from .hal_types import AesFactory
    from .peripherals import Peripherals

# In the order of `machine.reset_cause()`. One string takes half the heap of a tuple.
_RESET_CAUSES = "unknown,power-on or brown-out,reset or panic,watchdog,deep sleep,soft reset"
_SUSPENDED_WATCHDOG_MS = const(86_400_000)
_CTRL_C = const(3)


class Clock:
    """MicroPython's tick functions. Ticks wrap at 2^30, and restart at each boot."""

    def __init__(self) -> None:
        # Bound directly, since a Python wrapper costs several times as much as the built-in function.
        self.ticks_ms: "Callable[[], int]" = time.ticks_ms  # type: ignore[assignment,unused-ignore]
        self.ticks_us: "Callable[[], int]" = time.ticks_us  # type: ignore[assignment,unused-ignore]
        self.ticks_add: "Callable[[int, int], int]" = time.ticks_add  # type: ignore[assignment,unused-ignore]
        self.ticks_diff: "Callable[[int, int], int]" = time.ticks_diff  # type: ignore[assignment,unused-ignore]
        self.sleep_ms = time.sleep_ms
        self.sleep_us = time.sleep_us
        self.idle = machine.idle

    def get_deadline(self, delay_ms: int) -> int:
        """Return the tick count `delay_ms` from now."""
        return self.ticks_add(self.ticks_ms(), delay_ms)

    def get_remaining_ms(self, deadline_ms: int) -> int:
        """Return the time until the tick count `deadline_ms`; negative if it has passed."""
        return self.ticks_diff(deadline_ms, self.ticks_ms())

    def get_earlier(self, first_ms: int, second_ms: int) -> int:
        """Return the earlier of two tick counts."""
        return first_ms if self.ticks_diff(first_ms, second_ms) <= 0 else second_ms

    def idle_before(self, deadline_ms: int) -> bool:
        """Yield the CPU once and return True, or return False if `deadline_ms` has passed. For polling loops."""
        if self.ticks_diff(deadline_ms, self.ticks_ms()) <= 0:
            return False
        self.idle()
        return True

    def get_rtc_ms(self) -> int:
        """Return the time of the real-time clock, which keeps running in deep sleep."""
        return time.time_ns() // 1_000_000


class Power:
    """Sleep modes, resets, the watchdog and RTC memory."""

    def __init__(self) -> None:
        cause = machine.reset_cause()
        names = _RESET_CAUSES.split(",")
        self.reset_cause = names[cause if cause < len(names) else 0]
        self.is_deep_sleep_wake = cause == machine.DEEPSLEEP_RESET
        self._has_watchdog = False
        self.feed_watchdog: "Callable[[], None]" = lambda: None  # until `start_watchdog` binds the driver's function

    def start_watchdog(self, timeout_ms: int) -> None:
        """Start the watchdog, or change its timeout."""
        self.feed_watchdog = machine.WDT(timeout=timeout_ms).feed
        self._has_watchdog = True

    def suspend_watchdog(self) -> None:
        """Set the watchdog's timeout to a day. It cannot be stopped, and would reset the node during a file upload."""
        if self._has_watchdog:
            self.start_watchdog(_SUSPENDED_WATCHDOG_MS)

    def set_ctrl_c_enabled(self, is_enabled: bool) -> None:
        """Set whether Ctrl-C on the console raises KeyboardInterrupt."""
        micropython.kbd_intr(_CTRL_C if is_enabled else -1)

    def light_sleep(self, duration_ms: int) -> None:
        """Sleep for at most `duration_ms`. Returns at once if the chip rejects the sleep."""
        self.feed_watchdog()
        try:
            machine.lightsleep(duration_ms)
        except OSError:  # MicroPython 1.30 reports a rejected sleep; 1.29 only returns
            pass
        self.feed_watchdog()

    def deep_sleep(self, duration_ms: int) -> None:
        """Sleep for `duration_ms`, and then restart. Never returns."""
        machine.deepsleep(max(duration_ms, 1))  # 0 would disable the wake timer

    def was_woken_by_pin(self) -> bool:
        """Return whether a pin ended the last sleep."""
        return machine.wake_reason() not in (0, machine.TIMER_WAKE)

    def reset(self) -> None:
        """Reset the chip. Never returns."""
        machine.reset()

    def read_rtc_memory(self) -> bytes:
        """Return the contents of RTC memory, which survives deep sleep and resets but not a power loss."""
        return machine.RTC().memory()

    def write_rtc_memory(self, data: bytes) -> None:
        """Replace the contents of RTC memory by `data`, of at most 2048 bytes."""
        machine.RTC().memory(data)


class Hardware:
    """The root of all hardware access. Drivers that only some nodes need are imported on first use."""

    def __init__(self) -> None:
        self.power = Power()
        self.clock = Clock()
        self.aes: "AesFactory" = aes  # type: ignore[assignment,unused-ignore]
        self.mpy_version = sys.implementation._mpy
        self.mem_free = gc.mem_free

    def create_espnow_radio(self, channel: int, txpower_dbm: float, rx_ring_bytes: int) -> "EspNowRadio":
        """Return the ESP-NOW radio, turned on."""
        from .espnow_radio import EspNowRadio

        return EspNowRadio(self.clock, channel, txpower_dbm, rx_ring_bytes)

    def load_peripherals(self) -> "Peripherals":
        """Return the hardware that a basic ESP-NOW tag does not use."""
        from .peripherals import Peripherals

        return Peripherals()
