"""A motion sensor that wakes the tag."""

import machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .hal_types import WakeSource


class MotionPin:
    """An input that is high while the tag moves. `wake_source` is the chip's: "ext1" or "gpio".

    Light sleep makes a "gpio" wake pin level-triggered. If its interrupt is enabled then, the chip panics on waking.
    MicroPython cannot disable it again: `Pin.irq(None)` installs a null handler and enables it. So a "gpio" pin never
    gets an interrupt, and a tag that waits awake must poll it often.
    """

    def __init__(self, number: int, wake_source: str, power: "WakeSource") -> None:
        self._pin = machine.Pin(number)
        self._wake_source = wake_source
        self._power = power
        self._is_wake_enabled = False
        self._is_latching = False
        self._has_pulsed = False
        self._configure_input()

    def _configure_input(self) -> None:
        """Configure the pad. An "ext1" sleep moves it to the RTC domain and holds it, so this follows each sleep."""
        self._pin.init(machine.Pin.IN, machine.Pin.PULL_DOWN, hold=False)  # type: ignore[call-arg,unused-ignore]

    def _latch_pulse(self, _pin: machine.Pin) -> None:
        self._has_pulsed = True

    def start_latching(self) -> bool:
        """Latch rising edges until the next reset, so that polling misses no pulse. Returns False if that is unsafe."""
        if self._wake_source != "gpio" and not self._is_latching:
            self._is_latching = True
            self._pin.irq(self._latch_pulse, machine.Pin.IRQ_RISING)
        return self._is_latching

    def poll_motion(self) -> bool:
        """Return whether the input is high, pulsed since the last call, or ended the last sleep. Disables the wake."""
        has_moved, self._has_pulsed = self._has_pulsed, False
        if self._is_wake_enabled:
            has_moved = has_moved or self._power.was_woken_by_pin()
            self.set_wake_enabled(False)
            self._configure_input()
        return has_moved or bool(self._pin.value())

    def set_wake_enabled(self, is_enabled: bool) -> None:
        """Set whether a high level ends the next sleep."""
        import esp32

        self._is_wake_enabled = is_enabled
        wake_on = esp32.wake_on_gpio if self._wake_source == "gpio" else esp32.wake_on_ext1
        wake_on((self._pin,) if is_enabled else (), esp32.WAKEUP_ANY_HIGH)
