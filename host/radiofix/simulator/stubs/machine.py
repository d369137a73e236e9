"""Stub of `machine`: sleep, resets, the watchdog, RTC memory, pins, the ADC and I2C."""

from . import clock, current_sensor, network, protocol
from .core import core
from .esp32 import MotionPin

PWRON_RESET, HARD_RESET, WDT_RESET, DEEPSLEEP_RESET, SOFT_RESET = range(1, 6)
TIMER_WAKE = 4
_GPIO_WAKE = 7
_HANG_US = 9_000_000  # until the watchdog resets a chip on which light sleep hangs
_RTC_MEMORY_BYTES = 2048
_SENSOR_ADDRESS = 0x40
_ENODEV = 19
idle = clock.idle


def wake_reason() -> int:
    """Return whether the pin or the timer ended the last sleep."""
    return _GPIO_WAKE if MotionPin.caused_wake else TIMER_WAKE


def reset_cause() -> int:
    """Return the cause of this boot."""
    return int(core.config["cause"])


def unique_id() -> bytes:
    """Return the board's MAC address."""
    return bytes(core.config["mac"])


def reset() -> None:
    """Perform a hard reset."""
    core.reset(protocol.HARD_RESET)


def lightsleep(duration_ms: int) -> None:
    """Sleep for `duration_ms`, or until an armed pin is high. From 1.30, a rejected sleep raises OSError."""
    if network.is_any_radio_on():
        raise RuntimeError("sleep with a radio on")
    if not core.config["light_sleep"]:
        core.sleep(_HANG_US)
        core.reset(protocol.WATCHDOG_RESET)
    MotionPin.caused_wake = False
    if core.sample_uniform() < core.config["sleep_rejection_probability"] or (MotionPin.is_armed and MotionPin.is_high):
        _panic_on_level_interrupt()
        core.poll()
        if core.config["micropython_version"] >= [1, 30]:
            raise OSError("sleep rejected")
        return
    core.send_record(protocol.POWER, protocol.LIGHT_SLEEP)
    sleep_start_us = core.now_us
    MotionPin.is_asleep = True
    try:
        core.wait(core.now_us + int(1000 * duration_ms * core.config["drift"]), MotionPin.is_armed)
    finally:  # a Ctrl-C that came just before the sleep is raised by the wait
        MotionPin.is_asleep = False
        MotionPin.caused_wake = MotionPin.is_armed and MotionPin.is_high
        core.boot_us += int((core.now_us - sleep_start_us) * (1 - 1 / core.config["drift"]))  # oscillator drift
        core.send_record(protocol.POWER, protocol.AWAKE)
    _panic_on_level_interrupt()
    MotionPin.is_held = MotionPin.is_held or (MotionPin.is_armed and core.config["wake_source"] == "ext1")
    core.advance_time(protocol.WAKE_US)


def _panic_on_level_interrupt() -> None:
    """Light sleep makes a "gpio" wake pin level-triggered, so an enabled interrupt fires endlessly while it is high."""
    if (
        core.config["wake_source"] == "gpio"
        and MotionPin.is_armed
        and MotionPin.is_high
        and MotionPin.is_interrupt_enabled
    ):
        core.send_record(protocol.OUTPUT, 0, b"Guru Meditation Error: Core 0 panic'ed\r\n")
        core.reset(protocol.HARD_RESET)


def deepsleep(duration_ms: int) -> None:
    """Reset after `duration_ms`, or when an armed pin goes high. Raises RuntimeError if a radio is on."""
    if network.is_any_radio_on():
        raise RuntimeError("sleep with a radio on")
    core.reset(protocol.DEEP_SLEEP_RESET, int(1000 * duration_ms * core.config["drift"]) or protocol.FOREVER_US // 2)


class WDT:
    """The watchdog timer, with `timeout` in milliseconds."""

    def __init__(self, timeout: int = 5000) -> None:
        core.watchdog_us = 1000 * timeout
        self.feed()

    def feed(self) -> None:
        """Restart the timeout."""
        core.watchdog_fed_us = core.now_us


class RTC:
    """The memory that survives deep sleep."""

    def memory(self, data: "bytes | None" = None) -> bytes:
        """Store `data` if it is given, and return the contents. Raises ValueError if it is too long."""
        if data is not None:
            if len(data) > _RTC_MEMORY_BYTES:
                raise ValueError("buffer too long")
            core.rtc_memory = bytes(data)
        return core.rtc_memory


class Pin:
    """A GPIO. Only the motion pin, the phase pins and the inputs that the host drives have an effect."""

    IN, OUT, PULL_DOWN, IRQ_RISING = 1, 3, 1, 1
    _levels = 0
    input_levels: dict = {}  # noqa: RUF012
    rising_handlers: dict = {}  # noqa: RUF012

    def __init__(self, number: int, mode: int = 0, pull: int = 0, value: int = 0) -> None:
        self.number = number
        pins = core.config["phase_pins"]
        self._bit = 1 << pins.index(number) if number in pins else 0

    def init(self, mode: int, pull: int, hold: bool) -> None:
        """Release the pad's hold. MicroPython ignores `hold` on an input-only pin."""
        if self.number not in core.config["input_only_pins"]:
            MotionPin.is_held = hold
        core.poll()

    def irq(self, handler: object, trigger: int = 0) -> None:
        """Set the handler. The interrupt is enabled even if `handler` is None."""
        on_rising = (lambda: handler(self)) if callable(handler) else None
        if self.number == core.config["motion_pin"]:
            MotionPin.is_interrupt_enabled = True
            MotionPin.on_rising = on_rising
        else:
            Pin.rising_handlers[self.number] = on_rising

    def value(self, level: "int | None" = None) -> int:
        """Set the output to `level`, or read the input if that is None."""
        if level is None and self.number == core.config["motion_pin"]:
            return int(MotionPin.is_high and not MotionPin.is_held)
        if level is None and self.number in Pin.input_levels:
            return int(Pin.input_levels[self.number])
        if level is None:
            return int(bool(current_sensor.get_phase_code() & self._bit))
        if bool(Pin._levels & self._bit) != bool(level):
            Pin._levels ^= self._bit
            core.send_record(protocol.PINS, Pin._levels)
        return level


def _on_input_levels(_time_us: int, _argument: int, data: bytes) -> None:
    for offset in range(0, len(data), 2):
        number, level = data[offset : offset + 2]
        is_rising = level and not Pin.input_levels.get(number)
        Pin.input_levels[number] = level
        if is_rising and (on_rising := Pin.rising_handlers.get(number)):
            on_rising()


core.handlers[protocol.INPUT_LEVELS] = _on_input_levels


class ADC:
    """An analogue input with a constant, configured voltage."""

    ATTN_11DB = 3

    def __init__(self, pin: Pin, atten: int) -> None:
        core.poll()

    def read_uv(self) -> int:
        """Return the pin's voltage in microvolts."""
        return int(core.config["pin_uv"])


class I2C:
    """A bus with only the current sensor on it. Any other address raises OSError."""

    def __init__(self, number: int, sda: Pin, scl: Pin, freq: int) -> None:
        self._chip = current_sensor.create_sensor()

    def _select_device(self, address: int) -> current_sensor.Ina:
        core.poll(protocol.I2C_US - protocol.CALL_US)
        if self._chip is None or address != _SENSOR_ADDRESS:
            raise OSError(_ENODEV, "ENODEV")
        return self._chip

    def writeto_mem(self, address: int, register: int, data: bytes) -> None:
        """Write a big-endian register."""
        self._select_device(address).write(register, int.from_bytes(data, "big"))

    def readfrom_mem_into(self, address: int, register: int, buffer: bytearray) -> None:
        """Read a 16-bit big-endian register into `buffer`."""
        buffer[:] = self._select_device(address).read(register).to_bytes(2, "big")
