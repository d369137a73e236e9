"""Drives the encoder pins of a virtual differential-drive robot, wired as examples/robot.py expects."""

import cmath
import math
from pathlib import Path

import numpy as np

from .stubs import protocol
from .virtual_board import VirtualBoard

ROBOT_SPEED_M_S = 0.5
_ENCODER_PINS = ((4, 5), (6, 7))  # the channels A and B of the left wheel, and of the right
_METRES_PER_PULSE = 0.005 * np.array([1.030, 1.026])  # the program assumes 5 mm, so its heading drifts 1 degree a metre
_WHEEL_SEPARATION_M = 0.25
_INTERVAL_US = 100_000  # the edges of this long are delivered together


def read_robot_program() -> bytes:
    """Return examples/robot.py, which a wheel installs inside the package."""
    installed_path = Path(__file__).parents[1] / "examples/robot.py"
    return (installed_path if installed_path.exists() else Path(__file__).parents[3] / "examples/robot.py").read_bytes()


class Wheels:
    """Sends `board` the encoder edges of its trajectory, on which it turns in place. `is_stalled` stops the edges."""

    def __init__(self, board: VirtualBoard) -> None:
        self.is_stalled = False
        self._board = board
        self._position_m = self._get_position_m()
        self._angle_rad = 0.0
        self._remainder_pulses = np.zeros(2)
        self._send_edges()

    def _get_position_m(self) -> complex:
        x_m, y_m, _ = self._board.trajectory(self._board.medium.time())
        return complex(x_m, y_m)

    def _send_edges(self) -> None:
        """Send the edges since the last call, and schedule the next call."""
        step_m = self._get_position_m() - self._position_m
        self._position_m += step_m
        turn_rad = math.remainder(cmath.phase(step_m) - self._angle_rad, math.tau) if step_m else 0.0
        self._angle_rad += turn_rad
        distances_m = abs(step_m) + turn_rad * _WHEEL_SEPARATION_M / 2 * np.array([-1, 1])
        pulses = self._remainder_pulses + distances_m / _METRES_PER_PULSE
        pulse_counts = np.rint(pulses).astype(int)
        self._remainder_pulses = pulses - pulse_counts
        levels = b""
        for (pin_a, pin_b), count in zip(_ENCODER_PINS, pulse_counts.tolist(), strict=True):
            levels += bytes([pin_b, count < 0, pin_a, 1, pin_a, 0]) * abs(count)
        if levels and not self.is_stalled:
            self._board.receive(protocol.INPUT_LEVELS, 0, levels)
        medium = self._board.medium
        medium.schedule_at(medium.now_us + _INTERVAL_US, self._send_edges)
