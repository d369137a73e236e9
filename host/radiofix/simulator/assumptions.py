"""Compares the measurements of `radiofix doctor` with the simulator's assumptions, and overrides those with them."""

from typing import Any

from ..energy.board_measurements import BoardMeasurements
from ..energy.profile import estimate_execution_time_s
from ..site import memory_budget, sleep_policy
from ..site.boards import load_board
from .medium import FRAME_LOSS_PROBABILITY
from .stubs import protocol

_ASSUMED_FRAME_US = protocol.FRAME_US + protocol.CCM_US + protocol.BLOCK_US + protocol.CALL_US  # to receive a reply


def derive_cost_overrides(measurements: BoardMeasurements) -> dict[str, float]:
    """Return durations in microseconds that replace those in `stubs.protocol`, by constant name.

    Every firmware cost is scaled by the ratio of the measured to the assumed time to receive a frame.
    """
    costs_us: dict[str, float] = {
        name: round(getattr(protocol, name) * measurements.frame_us / _ASSUMED_FRAME_US)
        for name in protocol.FIRMWARE_COST_NAMES
    }
    costs_us["RADIO_START_US"] = measurements.radio_start_us
    costs_us["RADIO_STOP_US"] = measurements.radio_stop_us
    costs_us["COLLECT_US"] = measurements.collect_us
    if measurements.wake_us is not None:
        costs_us["WAKE_US"] = max(measurements.wake_us, 0)
    if measurements.restart_ms:
        restart_ratio = measurements.restart_ms / sleep_policy.RESTART_MS
        costs_us["BOOT_US"] = round(restart_ratio * protocol.BOOT_US)
        costs_us["READ_BYTE_US"] = restart_ratio * protocol.READ_BYTE_US
    return costs_us


def _format_row(quantity: str, measured: float | None, assumed: float | None, divisor: float) -> dict[str, Any]:
    values = {"measured": measured, "assumed": assumed}
    scaled_values = {key: None if value is None else round(value / divisor, 2) for key, value in values.items()}
    return {"quantity": quantity, **scaled_values}


def compare_with_assumptions(measurements: BoardMeasurements) -> list[dict[str, Any]]:
    """Return table rows with the keys `quantity`, `measured` and `assumed`. An unknown value is None."""
    board = load_board(measurements.board)
    code_bytes = memory_budget.MACHINE_CODE_BYTES["tag"]
    heap_used_bytes = memory_budget.TAG_BYTES + code_bytes * board.code_in_heap
    system_code_bytes = 0 if board.code_in_heap or board.code_in_iram else code_bytes
    system_free_bytes = board.heap_bytes - board.first_heap_bytes - system_code_bytes
    instruction_count = measurements.kernel_instructions
    kernel_us = 1e6 * estimate_execution_time_s(instruction_count) if instruction_count else None
    reply_loss = 1 - (1 - FRAME_LOSS_PROBABILITY) ** 2  # either the ping or the reply is lost
    return [
        _format_row("Radio start, ms", measurements.radio_start_us, protocol.RADIO_START_US, 1000),
        _format_row("Radio stop, ms", measurements.radio_stop_us, protocol.RADIO_STOP_US, 1000),
        _format_row("Processing a reply, ms", measurements.frame_us, _ASSUMED_FRAME_US, 1000),
        _format_row("Replies lost, %", measurements.replies_lost, reply_loss, 0.01),
        _format_row("Replies late for their slot, %", measurements.slots_missed, 0, 0.01),
        _format_row("Kernel, ms", measurements.kernel_us, kernel_us, 1000),
        _format_row("Garbage collection, ms", measurements.collect_us, protocol.COLLECT_US, 1000),
        _format_row("Waking from light sleep, ms", measurements.wake_us, protocol.WAKE_US, 1000),
        _format_row("Restarting from deep sleep, ms", measurements.restart_ms, sleep_policy.RESTART_MS, 1),
        _format_row("Python heap used, KB (assumed: no model)", measurements.heap_used_bytes, heap_used_bytes, 1000),
        _format_row("System heap free, KB", measurements.system_free_bytes, system_free_bytes, 1000),
    ]
