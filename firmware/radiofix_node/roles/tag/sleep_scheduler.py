"""Schedules a tag's fixes, and sleeps between them. The interval grows while the tag is stationary or out of range."""

import random

from ...protocol import messages
from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...hal.motion_pin import MotionPin
    from ...runtime.context import Node

_SURVEY_INTERVAL_MS = const(250)
_SURVEY_FIXES = const(40)  # after the host's last survey request
_MIN_LIGHT_SLEEP_MS = const(20)
_MAX_JITTER_MS = const(120)
_MAX_EARLY_MS = const(200)  # one beacon cycle
_MAX_FIRST_DELAY_MS = const(1000)
_LATCHED_POLL_MS = const(250)  # the maximum delay to detect motion while awake
_UNLATCHED_POLL_MS = const(3)  # below the duration of a vibration switch's pulse, about 5 ms
_MAX_WAKE_MS = const(2000)  # from the start of motion to the fix that it causes
_MAX_IDLE_MS = const(86_400_000)  # keeps the counters small integers


class FixScheduler:
    """`next_fix_ms` is the tick count at which the next fix is due.

    `no_signal_ms` is the time since a scan had a reading, and `no_motion_ms` since the motion sensor was active.
    `is_report_urgent` is whether the last fix is a heartbeat, or the first one after the motion sensor woke the tag.
    Odometry sets `has_moved`, also from an interrupt handler, to end a stationary tag's wait.
    """

    def __init__(self, node: "Node") -> None:
        self._node = node
        self._clock = node.clock
        settings = node.settings
        self._interval_ms: int = settings["interval_ms"]
        self._max_interval_ms: int = settings["still_interval_ms"]
        self._jitter_ms = min(self._interval_ms // 8, _MAX_JITTER_MS)
        self.survey_fixes = self.no_signal_ms = self.no_motion_ms = 0
        self.is_stationary = self.is_report_urgent = self.has_moved = False
        self._has_heartbeat: bool = settings.get("heartbeat", False)
        self._motion_pin: "MotionPin | None" = None
        if (pin := settings.get("motion_pin")) is not None:
            peripherals = node.hardware.load_peripherals()
            self._motion_pin = peripherals.create_motion_pin(pin, settings["wake_source"], node.power)
            self.has_moved = node.power.is_deep_sleep_wake and node.power.was_woken_by_pin()  # the pulse may be over
        delay_ms = 0 if self.has_moved else random.randrange(min(self._interval_ms, _MAX_FIRST_DELAY_MS))
        self.next_fix_ms = node.clock.get_deadline(delay_ms)
        self._needs_random_phase = not node.power.is_deep_sleep_wake

    def start_survey_rate(self) -> None:
        """Take the next `_SURVEY_FIXES` fixes at the survey interval."""
        if not self.survey_fixes:
            self.next_fix_ms = self._clock.get_deadline(_SURVEY_INTERVAL_MS)
        self.survey_fixes = _SURVEY_FIXES

    def keep_awake(self) -> None:
        """Treat the tag as moving, and take the next fix within the interval of a moving tag."""
        self.no_motion_ms = 0
        self.is_stationary = False
        self.next_fix_ms = self._clock.get_earlier(self.next_fix_ms, self._clock.get_deadline(self._interval_ms))

    def schedule_retry(self) -> None:
        """Advance the next fix after an unacknowledged heartbeat. The delay grows with the time without motion."""
        delay_ms = min(messages.HEARTBEAT_RETRY_FACTOR * self.no_motion_ms, self._max_interval_ms)
        self.next_fix_ms = self._clock.get_earlier(self.next_fix_ms, self._clock.get_deadline(delay_ms))

    def limit_motion_time(self, elapsed_ms: int) -> int:
        """Return for how much of `elapsed_ms` the tag may have moved. Motion would have ended a stationary sleep."""
        return min(elapsed_ms, _MAX_WAKE_MS) if self.no_motion_ms >= messages.STATIONARY_AFTER_MS else elapsed_ms

    def update_idle_time(self, elapsed_ms: int, scan_size: int, stationary_ms: int) -> int:
        """Return for how long, in ms, the tag has been stationary or has detected no anchor. Call it at each fix.

        `stationary_ms` is the kernel's estimate. With a motion sensor, the result is 0 or the maximum interval.
        """
        self.no_signal_ms = 0 if scan_size else min(self.no_signal_ms + max(elapsed_ms, 0), _MAX_IDLE_MS)
        if not self._motion_pin:
            return stationary_ms if stationary_ms > self.no_signal_ms else self.no_signal_ms
        # The motion sensor overrides the RSSI-based stationarity estimate.
        # Firmware that is pending verification must reach the host before its rollback deadline.
        has_moved = self._motion_pin.poll_motion() or self.has_moved or self._node.rollback_deadline_ms
        self.has_moved = False
        self.is_report_urgent = bool(has_moved) and self.no_motion_ms >= messages.STATIONARY_AFTER_MS
        self.no_motion_ms = 0 if has_moved else min(self.no_motion_ms + max(elapsed_ms, 0), _MAX_IDLE_MS)
        if self.no_motion_ms < messages.STATIONARY_AFTER_MS:
            return 0
        self.is_report_urgent = self._has_heartbeat and not self.survey_fixes
        return self._max_interval_ms

    def schedule_fix(self, last_fix_ms: int, idle_ms: int) -> int:
        """Set `next_fix_ms` after a fix at the tick count `last_fix_ms`, and return the interval in ms."""
        wait_ms = self._interval_ms
        self.is_stationary = idle_ms >= messages.STATIONARY_AFTER_MS or idle_ms == self._max_interval_ms
        if self.is_stationary:
            wait_ms = min(max(idle_ms, wait_ms), self._max_interval_ms)
        if self.survey_fixes:
            self.survey_fixes -= 1
            wait_ms = min(self._interval_ms, _SURVEY_INTERVAL_MS) if self.survey_fixes else wait_ms
        # Jitter does not shift the schedule. A fix that is very late, or that a program took early, restarts it.
        early_ms = self._clock.ticks_diff(self.next_fix_ms, last_fix_ms)
        if -wait_ms < early_ms < (_MAX_EARLY_MS if wait_ms > _MAX_EARLY_MS else wait_ms) + wait_ms // 100:
            last_fix_ms = self.next_fix_ms
        if self._needs_random_phase:  # tags that were powered on together would otherwise stay synchronised
            self._needs_random_phase = False
            wait_ms -= random.randrange(max(wait_ms - _MAX_FIRST_DELAY_MS, 1))
        self.next_fix_ms = self._clock.ticks_add(last_fix_ms, wait_ms)
        return wait_ms

    def get_jittered_fix_ms(self) -> int:
        """Return `next_fix_ms` plus a random delay, so that two tags' pings do not keep colliding."""
        return self._clock.ticks_add(self.next_fix_ms, random.randrange(self._jitter_ms))

    def configure_motion_wake(self) -> None:
        """Let motion end the next sleep, but only if the tag is stationary; a moving one would never sleep."""
        if self._motion_pin:
            self._motion_pin.set_wake_enabled(self.is_stationary)

    def poll_motion(self) -> bool:
        """Return whether a stationary tag has moved, and make a fix due at once if so."""
        if self.is_stationary and (self.has_moved or (self._motion_pin and self._motion_pin.poll_motion())):
            self.has_moved = True
            self.is_stationary = False
            self.next_fix_ms = self._clock.ticks_ms()
            return True
        return False

    def start_motion_polling(self) -> int:
        """Prepare to wait awake, and return the interval in ms at which `poll_motion` must then be called."""
        if self._motion_pin and self.is_stationary and not self._motion_pin.start_latching():
            return _UNLATCHED_POLL_MS
        return _LATCHED_POLL_MS

    def sleep_until(self, deadline_ms: int) -> None:
        """Wait until the tick count `deadline_ms`, or until a stationary tag moves. Uses light sleep if enabled."""
        node = self._node
        clock = self._clock
        while (remaining_ms := clock.ticks_diff(deadline_ms, clock.ticks_ms())) > 0:  # a rejected sleep returns at once
            if self.is_stationary and self.poll_motion():
                return
            if not node.settings["light_sleep"]:
                clock.sleep_ms(min(remaining_ms, self.start_motion_polling()))
            elif remaining_ms > _MIN_LIGHT_SLEEP_MS:
                if self._motion_pin is not None:
                    self.configure_motion_wake()
                node.power.light_sleep(remaining_ms)
            else:
                clock.sleep_ms(remaining_ms)
