"""Outputs a tag's current phase on three pins for a meter, and times the phases for the log."""

import struct

from ...protocol import messages
from ...protocol.phases import CODES, PIN_COUNT, SLEEP, WAKE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...runtime.context import Node


class PhaseMarker:
    """`durations` has the last duration of each phase before SLEEP, in units of PHASE_UNIT_US."""

    def __init__(self, node: "Node", pin_numbers: "list[int]") -> None:
        self._clock = node.clock
        self._pins = node.hardware.load_peripherals().create_output_pins(pin_numbers)
        self._phase_start_us = 0
        self.durations = [0] * SLEEP

    def start_phase(self, phase: int) -> None:
        """End the previous phase, and output the code of `phase`. Phases must be started in order."""
        now_us = self._clock.ticks_us()
        if phase != WAKE:
            duration_us = self._clock.ticks_diff(now_us, self._phase_start_us)
            self.durations[phase - 1] = min(duration_us // messages.PHASE_UNIT_US, 0xFFFF)
        self._phase_start_us = now_us
        for bit in range(PIN_COUNT):
            self._pins[bit].value(CODES[phase] >> bit & 1)

    def mark_app(self, is_running: bool) -> None:
        """Change from the code of SLEEP to APP_CODE, or back. Both pass through the code of REPORT, never of WAKE."""
        for bit in (2, 0) if is_running else (0, 2):
            self._pins[bit].value(int(is_running))

    def encode_entry(self) -> bytes:
        """Return the durations as an entry of a record."""
        data = struct.pack(messages.PHASE_TIMES, *self.durations)
        return bytes([messages.PHASES_ENTRY, len(data)]) + data
