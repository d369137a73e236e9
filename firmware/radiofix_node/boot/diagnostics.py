"""Measures on a real tag the durations that the host only models. `radiofix doctor` calls these in the REPL."""

import gc
import json

from ..hal import storage
from ..protocol import frame_fields, messages
from ..runtime import rtc_state
from ..runtime.context import create_node
from ..viper import const
from . import startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..hal.hal_types import JsonObject
    from ..network.radio_link import RadioLink
    from ..positioning.kernel_runner import Kernel
    from ..roles.tag.tag_role import TagRole
    from ..runtime.context import Node

_PING_COUNT = const(50)
_REPEAT_COUNT = const(7)  # odd, so that the median is a sample
_LISTEN_MS = const(100)  # longer than a tag's reply window, so that a late reply is detected
_RX_RING_BYTES = const(4000)  # holds all replies to one ping
_LIGHT_SLEEP_MS = const(200)
_DEEP_SLEEP_MS = const(1000)
_FIX_INTERVAL_MS = const(1000)


def _measure_median_us(node: "Node", task: "Callable[[], object]", setup: "Callable[[], object] | None" = None) -> int:
    """Return the median duration of `task`. `setup` runs before each repetition, and is not timed."""
    durations_us = []
    for _ in range(_REPEAT_COUNT):
        if setup:
            setup()
        start_us = node.clock.ticks_us()
        task()
        durations_us.append(node.clock.ticks_diff(node.clock.ticks_us(), start_us))
    return sorted(durations_us)[_REPEAT_COUNT // 2]


def _measure_replies(node: "Node", link: "RadioLink") -> "JsonObject":
    """Return each anchor's reply delays, and the median time to process one reply once all have arrived."""
    clock = node.clock
    delays_ms: "dict[str, list[int]]" = {}
    durations_us = []
    frame = link.rx_buffer
    for _ in range(_PING_COUNT):
        link.wait_for_frame(0, clock.ticks_ms())  # discards the queued frames
        link.send_ping()
        sent_ms = clock.ticks_ms()
        clock.sleep_ms(_LISTEN_MS)
        gc.collect()
        now_ms = clock.ticks_ms()
        start_us = clock.ticks_us()
        while link.wait_for_frame(1 << messages.REPLY, now_ms):
            durations_us.append(clock.ticks_diff(clock.ticks_us(), start_us))
            sender = frame_fields.read_sender(frame)
            delays_ms.setdefault(str(sender), []).append(clock.ticks_diff(link.get_arrival_ms(), sent_ms))
            start_us = clock.ticks_us()
    return {
        "pings": _PING_COUNT,
        "delays_ms": delays_ms,
        "frame_us": sorted(durations_us)[len(durations_us) // 2] if durations_us else None,
    }


def _add_test_readings(kernel: "Kernel") -> None:
    for anchor_index in range(messages.DIAGNOSTIC_ANCHOR_COUNT):
        kernel.add_reading(anchor_index, messages.DIAGNOSTIC_RSSI_CODE)


def measure_awake() -> None:
    """Print as JSON the durations of the radio, the garbage collector and the kernel, and the memory use."""
    node = create_node()
    from ..network.radio_uplink import RadioUplink

    RadioUplink.rx_ring_bytes = _RX_RING_BYTES
    role: "TagRole" = startup.start_role(node)  # type: ignore[assignment]
    try:
        radio = role.link.radio
        metrics = {"slots": node.settings["slots"]}
        metrics["radio_stop_us"] = _measure_median_us(node, radio.turn_off, radio.turn_on)
        metrics["radio_start_us"] = _measure_median_us(node, radio.turn_on, radio.turn_off)
        metrics.update(_measure_replies(node, role.link), **radio.get_health())
        metrics.update(collect_us=_measure_median_us(node, gc.collect), heap_used_bytes=gc.mem_alloc())
        metrics["system_free_bytes"] = node.hardware.load_peripherals().get_system_free_bytes()
        if kernel := role.tag.kernel:
            metrics["model"] = kernel.table.model_id
            metrics["kernel_us"] = _measure_median_us(
                node, lambda: kernel.compute_fix(_FIX_INTERVAL_MS), lambda: _add_test_readings(kernel)
            )
    finally:
        role.stop(0)
    print(json.dumps(metrics))


def measure_sleep() -> None:
    """Time the wake from light sleep, and enter deep sleep. The result is saved, since sleep disconnects USB."""
    node = create_node()
    role = startup.start_role(node)
    wake_us = None
    if node.settings["light_sleep"]:
        wake_us = _measure_median_us(node, lambda: node.power.light_sleep(_LIGHT_SLEEP_MS)) - 1000 * _LIGHT_SLEEP_MS
    storage.write_text(storage.DIAGNOSTICS, json.dumps(wake_us))
    role.stop(_DEEP_SLEEP_MS)
    node.power.deep_sleep(_DEEP_SLEEP_MS)


def print_sleep_results() -> None:
    """Print as JSON the wake times from light and deep sleep, after `measure_sleep`."""
    node = create_node()
    rtc_state.resave_state(node)
    wake_us = json.loads(storage.read_text(storage.DIAGNOSTICS) or "null")
    storage.remove_file(storage.DIAGNOSTICS)
    print(json.dumps({"wake_us": wake_us, "restart_ms": node.saved_fields.get("restart")}))
