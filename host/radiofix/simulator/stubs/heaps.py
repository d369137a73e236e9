"""Models a chip's two heaps. The Python heap doubles, out of the system heap, when nearly full, and never shrinks."""

import gc
import json

from .core import core

_OBJECT_SIZE_RATIO = 0.72 if __import__("sys").maxsize > 2**32 else 1  # on a chip, relative to this interpreter
_MAX_OCCUPANCY = 0.92  # above this, fragmentation makes an allocation fail even after a collection
_get_allocated_bytes = getattr(gc, "mem_alloc", int)


class PythonHeap:
    """The state of the garbage-collected heap."""

    baseline_bytes = 0  # used by the stubs
    unmodelled_bytes = 0  # allocated on a chip, but not by the stubs
    size_bytes: int = core.config["first_heap_bytes"]


class SystemHeap:
    """The state of ESP-IDF's heap."""

    leaked_bytes = 0
    code_bytes = 0  # of the firmware's machine code, once the node's role is known


def _get_code_bytes(heap: str) -> int:
    """Return the bytes of the firmware's machine code that `heap`, "python" or "system", holds on this chip."""
    if core.config["code_heap"] != heap:
        return 0
    if not SystemHeap.code_bytes:
        try:
            with open("identity.json") as file:
                identity = json.load(file)
        except OSError:  # not flashed yet
            return 0
        role = identity["role"]
        SystemHeap.code_bytes = core.config["code_bytes"][
            "ble tag" if role == "tag" and identity["radio"] == "ble" else role
        ]
    return SystemHeap.code_bytes


def record_baseline() -> None:
    """Record the stubs' heap use, which later measurements exclude."""
    gc.collect()
    PythonHeap.baseline_bytes = _get_allocated_bytes()


def measure_used_bytes() -> int:
    """Collect garbage, and return the bytes that the firmware would use on a chip's Python heap."""
    code_bytes = _get_code_bytes("python")
    core.wait(core.now_us, False)  # flush the queued records, so that they are not counted
    gc.collect()
    return int(
        _OBJECT_SIZE_RATIO * (_get_allocated_bytes() - PythonHeap.baseline_bytes)
        + PythonHeap.unmodelled_bytes
        + code_bytes
    )


def get_python_heap_bytes() -> int:
    """Grow the Python heap if it is nearly full, and return its size."""
    # Counting proxies and heap ballast would be mistaken for the firmware's objects.
    can_grow = not core.config["count"] and not core.config["heap_bytes"]
    while can_grow and measure_used_bytes() > _MAX_OCCUPANCY * PythonHeap.size_bytes:
        PythonHeap.size_bytes *= 2
    return PythonHeap.size_bytes


def get_system_free_bytes() -> int:
    """Return what Python's heap and the firmware's machine code leave of the system heap; negative if overcommitted."""
    return int(core.config["total_heap_bytes"]) - get_python_heap_bytes() - _get_code_bytes("system")
