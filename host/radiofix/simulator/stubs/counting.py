"""Reports the bytes that the firmware allocates in segments, each from the end of one stub call to the next call."""

import gc

from . import protocol
from .core import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KEYWORD_CALLABLES = ("config", "WDT", "Pin", "init", "ADC", "I2C", "gap_advertise")
_OMITTED = object()
_SEGMENTS_PER_COLLECTION = 200  # so that the stubs' garbage never triggers a collection inside a segment
_get_allocated_bytes = getattr(gc, "mem_alloc", int)
_segment_count = _start_bytes = 0
_is_counting = False


def _end_segment() -> None:
    global _segment_count, _is_counting
    allocated_bytes = _get_allocated_bytes() - _start_bytes
    if _is_counting:
        core.send_record(protocol.SEGMENT, allocated_bytes)
    _segment_count += 1
    if _segment_count % _SEGMENTS_PER_COLLECTION == 0:
        core.wait(core.now_us, False)
        gc.collect()
    if not _is_counting and core.now_us >= core.config["count_from_us"]:
        _is_counting = True
        _calibrate()


def _begin_segment() -> None:
    global _start_bytes
    _start_bytes = _get_allocated_bytes()


def _call_uncounted(function: "Any", a: object, b: object, c: object, d: object, keywords: "dict | None") -> object:
    _end_segment()
    try:
        result = function(*[argument for argument in (a, b, c, d) if argument is not _OMITTED], **(keywords or {}))
        return UncountedProxy(result) if getattr(type(result), "__module__", "").startswith("stubs") else result
    finally:
        _begin_segment()


def _wrap_function(name: str, function: object) -> object:
    """Return `function` with its work excluded. Fixed parameters avoid allocating an argument tuple in a segment."""

    def call(a: object = _OMITTED, b: object = _OMITTED, c: object = _OMITTED, d: object = _OMITTED) -> object:
        return _call_uncounted(function, a, b, c, d, None)

    def call_with_keywords(
        a: object = _OMITTED, b: object = _OMITTED, c: object = _OMITTED, **keywords: object
    ) -> object:
        return _call_uncounted(function, a, b, c, _OMITTED, keywords)

    return call_with_keywords if name in _KEYWORD_CALLABLES else call


class UncountedProxy:
    """A proxy that excludes the work of the stub `inner` from the segments."""

    def __init__(self, inner: object) -> None:
        self.inner = inner
        for name in dir(inner):
            if not name.startswith("_"):
                value = getattr(inner, name)
                is_class_of_constants = name in ("WLAN", "Pin", "ADC")
                value = _ClassProxy(name, value) if is_class_of_constants else value
                setattr(
                    self, name, _wrap_function(name, value) if callable(value) and not is_class_of_constants else value
                )


class _ClassProxy:
    def __init__(self, name: str, inner: type) -> None:
        self._construct: "Any" = _wrap_function(name, inner)
        for constant in dir(inner):
            if constant.isupper():
                setattr(self, constant, getattr(inner, constant))

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._construct(*arguments, **keywords)


def call_counted(handler: "Any", event: int, data: tuple) -> None:
    """Call the firmware's `handler` from a stub, as a segment of its own."""
    _begin_segment()
    handler(event, data)
    _end_segment()


def _calibrate() -> None:
    """Record empty segments, which measure the overhead that the host subtracts from each later one."""
    call: "Any" = _wrap_function("", int)
    _begin_segment()
    call()
    call()
    call()
