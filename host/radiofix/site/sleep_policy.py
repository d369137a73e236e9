"""Decides when a tag takes deep sleep, from the charge that a restart costs.

The costs were measured on the 5 V line of ESP32 and ESP32-S3 boards.
Source: github.com/glenn20/upy-esp32-experiments, with MicroPython 1.19 and 1.20 and a PPK2.
"""

import math

from .boards import Board, Supply

_BOOT_MC = 26.5  # from deep sleep to main.py
_BOOT_MS = 418
_RADIO_SWITCHING_MC = 4.4  # starting and stopping the radio
_RADIO_SWITCHING_MS = 49
_LOADING_MS = 250  # for the tag's firmware and model: 10.7 million instructions (benchmarks/whole_fix.py) of 23 ns
_MIN_SAVING_MA = 1e-3  # avoids a division by zero where deep sleep saves nothing
BOOT_MA = _BOOT_MC / (_BOOT_MS / 1000)
RADIO_SWITCHING_MA = _RADIO_SWITCHING_MC / (_RADIO_SWITCHING_MS / 1000)
RESTART_MS = _BOOT_MS + _LOADING_MS + _RADIO_SWITCHING_MS
MAX_SLEEP_RATIO = 1.02  # of a sleep's true duration to its nominal one, since an RC oscillator times it
MIN_HEARTBEAT_S = 300  # a shorter stationary interval does not pay for the two pings that confirm its report
MIN_DEEP_SLEEP_MS = 1600  # allows for a board that restarts more slowly


def compute_break_even_s(board: Board, supply: Supply) -> float:
    """Return the shortest sleep for which deep sleep saves charge: restart charge / (idle - deep sleep current)."""
    idle_ma = supply.light_sleep_ma if board.light_sleep else supply.awake_ma
    restart_mc = _BOOT_MC + _RADIO_SWITCHING_MC + _LOADING_MS / 1000 * supply.awake_ma
    saving_ma = max(idle_ma - supply.deep_sleep_ma, _MIN_SAVING_MA)
    return max(restart_mc / saving_ma, MIN_DEEP_SLEEP_MS / 1000)


def compute_deep_sleep_threshold_s(board: Board, supply_name: str, sleep: str) -> float:
    """Return the wait in seconds above which a tag takes deep sleep, or infinity if it never does.

    This is the sleep policy of both a tag's settings and the energy model. `sleep` is "auto", "light" or "deep".
    """
    if sleep == "deep":
        return MIN_DEEP_SLEEP_MS / 1000
    if sleep == "light":
        return math.inf
    return compute_break_even_s(board, board.supply[supply_name])
