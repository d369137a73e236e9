"""Accesses a chip's ROM loader through esptool, which runs as a separate process because it is GPL."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..errors import RadiofixError
from ..gateway import ports
from ..site.boards import Board, load_all_boards
from .micropython_images import PARTITION_TABLE_ADDRESS

ESPTOOL = [sys.executable, "-m", "esptool"]
_MIN_FLASH_MB = 4
_PORT_TIMEOUT_S = 10.0
_PORT_POLL_INTERVAL_S = 0.5  # MicroPython disconnects USB only 250 ms after a request for the loader
_ERROR_HINTS = {
    "Failed to connect": "does not answer; run this again and hold BOOT down until it says Installed",
    "Could not open": "is busy or gone; close any program that has it open, and plug it in again",
    "stopped responding": "stopped answering; use a shorter cable or a powered hub",
}


class RomLoader:
    """The ROM loader at `port`. The chip stays in it between calls, so that no firmware runs before confirmation."""

    def __init__(self, port: str) -> None:
        self.port = port
        self._usb_location = ports.get_usb_location(port)
        self._is_native_usb = ports.is_native_usb(port)

    def _wait_for_port(self) -> bool:
        for _ in range(round(_PORT_TIMEOUT_S / _PORT_POLL_INTERVAL_S)):
            time.sleep(_PORT_POLL_INTERVAL_S)
            if (port := ports.find_port_after_reset(self.port, self._usb_location)) in ports.list_attached_ports():
                self.port = port
                return True
        return False

    def _run_esptool(self, *arguments: str, after: str = "no-reset") -> str:
        """Run esptool and return its output. Raises RadiofixError, with a hint, if it fails."""
        self.port = ports.find_port_after_reset(self.port, self._usb_location)
        for attempt in range(2):  # an S3 on native USB disconnects while entering the loader, and may keep its name
            command = [*ESPTOOL, f"--port={self.port}", "--after", after, *arguments]
            environment = os.environ | {"NO_COLOR": "1", "COLUMNS": "500", "PYTHONUTF8": "1"}
            result = subprocess.run(
                command, capture_output=True, encoding="utf-8", env=environment, stdin=subprocess.DEVNULL
            )
            if not result.returncode:
                return result.stdout
            if attempt or not self._is_native_usb or not self._wait_for_port():
                break
        output = " ".join((result.stdout + result.stderr).split())
        hint = next((hint for symptom, hint in _ERROR_HINTS.items() if symptom in output), None)
        cause = hint or f"could not be flashed: {output.split('error occurred:')[-1][-200:]}"
        raise RadiofixError(f"the board on {self.port} {cause}")

    def identify_board(self) -> Board:
        """Return the chip's board definition. Raises RadiofixError if the chip or its flash size is unsupported."""
        output = self._run_esptool("flash-id")
        chip = re.search(r"Connected to (\S+) on", output)
        size = re.search(r"Detected flash size: (\d+)(MB|KB)", output)
        boards = {board.chip: board for board in load_all_boards()}
        if not chip or chip[1] not in boards:
            raise RadiofixError(f"{self.port} has {chip[1] if chip else 'an unknown chip'}; use {', '.join(boards)}")
        if not size:
            raise RadiofixError(f"the flash chip on {self.port} does not answer; disconnect every wire from the board")
        if size[2] == "KB" or int(size[1]) < _MIN_FLASH_MB:
            raise RadiofixError(f"{self.port} has {size[1]} {size[2]} of flash; MicroPython needs {_MIN_FLASH_MB} MB")
        return boards[chip[1]]

    def is_blank(self) -> bool:
        """Return whether the start of the partition table is erased."""
        with tempfile.TemporaryDirectory() as directory:
            self._run_esptool(
                "read-flash", hex(PARTITION_TABLE_ADDRESS), "32", str(path := Path(directory, "table.bin"))
            )
            return set(path.read_bytes()) == {0xFF}

    def install_image(self, board: Board, image: Path) -> None:
        """Write `image` after a full erase, without which MicroPython would report a corrupt file system."""
        chip = board.chip.lower().replace("-", "")
        write_arguments = "write-flash", "--erase-all", hex(board.flash_offset), str(image.resolve())
        self._run_esptool("--chip", chip, "--baud", "460800", *write_arguments, after="hard-reset")
