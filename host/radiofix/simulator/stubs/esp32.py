"""Stub of `esp32`: the system heap, and pin wake-up with only the chip's own wake source and pins."""

from . import heaps, protocol
from .core import core

WAKEUP_ANY_HIGH = True
HEAP_DATA = 4


class MotionPin:
    """The state of the motion sensor's pin, which the host drives."""

    is_high = bool(core.config["moving"])
    is_armed = is_asleep = is_interrupt_enabled = False
    is_held = False  # an "ext1" sleep holds the pad, which then reads low until it is released
    on_rising: object = None
    caused_wake = bool(core.config["woken_by_pin"])


def _on_motion(_time_us: int, level: int, _data: bytes) -> None:
    MotionPin.is_high = bool(level)
    if (
        level and not (MotionPin.is_asleep or MotionPin.is_held) and callable(MotionPin.on_rising)
    ):  # sleep stops edge detection
        MotionPin.on_rising()


def _wake_on(pins: tuple, level: bool) -> None:
    if not all(pin.number in core.config["wake_pins"] for pin in pins):
        raise ValueError("invalid pin")
    MotionPin.is_armed = bool(pins) and level
    core.send_record(protocol.WAKE_PIN_ARMED, MotionPin.is_armed)


def idf_heap_info(_kind: int) -> list:
    """Return one region: its size, free bytes, largest free block and minimum free bytes."""
    free_bytes = max(heaps.get_system_free_bytes() - heaps.SystemHeap.leaked_bytes, 0)
    return [(core.config["total_heap_bytes"], free_bytes, free_bytes, free_bytes)]


core.handlers[protocol.MOTION] = _on_motion
globals()["wake_on_" + core.config["wake_source"]] = _wake_on
