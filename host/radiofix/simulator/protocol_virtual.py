"""pyserial's handler for virtual:// ports. A blocking read advances virtual time, so runs are deterministic."""

import errno
from typing import Any
from weakref import WeakValueDictionary

import serial

from .virtual_board import VirtualBoard

BOARDS: WeakValueDictionary[str, VirtualBoard] = WeakValueDictionary()
_STEP_US = 1000
_DEFAULT_TIMEOUT_S = 10  # replaces a blocking read
_IN_WAITING_TIMEOUT_US = 300_000
serial.protocol_handler_packages.append(__package__)


class Serial(serial.SerialBase):
    """The serial port of a virtual board. Operations raise SerialException while the board is disconnected."""

    def open(self) -> None:
        """Attach to the board that BOARDS holds for this URL, and discard its earlier output."""
        self._board = BOARDS[str(self.port)]
        self.clock = self._board.medium
        self.is_open = True
        self._get_connected_board().output.clear()

    def close(self) -> None:
        """Mark the port as closed. The board keeps running."""
        self.is_open = False

    def _get_connected_board(self) -> VirtualBoard:
        if not self._board.is_connected:
            raise serial.SerialException(errno.ENOENT, f"could not open port {self.port}: No such file or directory")
        return self._board

    def _wait_for_bytes(self, byte_count: int, timeout_us: float) -> bytearray:
        board = self._get_connected_board()
        deadline_us = board.medium.now_us + timeout_us
        while len(board.output) < byte_count and board.medium.now_us < deadline_us:
            board.medium.run_until(board.medium.now_us + _STEP_US)
        return board.output

    @property
    def in_waiting(self) -> int:
        """The number of buffered bytes, after advancing virtual time briefly if there are none."""
        return len(self._wait_for_bytes(1, _IN_WAITING_TIMEOUT_US))

    def read(self, size: int = 1) -> bytes:
        """Advance virtual time until `size` bytes arrive or the timeout expires, and return up to `size` bytes."""
        output = self._wait_for_bytes(size, 1e6 * (_DEFAULT_TIMEOUT_S if self.timeout is None else self.timeout))
        data = bytes(output[:size])
        del output[:size]
        return data

    def write(self, data: Any) -> int:
        """Send `data` to the board, and return its length."""
        self._get_connected_board().write(bytes(data))
        return len(data)

    def _update_rts_state(self) -> None:
        if self.rts and not self.dtr:  # the auto-reset circuit of a development board
            self._get_connected_board().power_on()

    _update_dtr_state = _update_rts_state

    def _reconfigure_port(self) -> None:
        pass
