"""Accesses a board's files and firmware functions through mpremote's raw REPL."""

import contextlib
import errno
import hashlib
import io
import logging
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import serial
from mpremote.transport import TransportError, TransportExecError
from mpremote.transport_serial import SerialTransport

from radiofix_codegen.mpy import get_mpy_architecture
from radiofix_node.hal import storage

from ..errors import RadiofixError
from ..gateway import ports

log = logging.getLogger(__name__)
_PROBE_INTERVAL_S = 0.025  # a tag is awake for longer than this at each fix
_BOOT_TIMEOUT_S = 15.0  # a first boot formats the flash
_READ_TIMEOUT_S = 5.0  # mpremote's handshake reads only once, and a flash erase can stall a board for 0.5 s a sector
_RECENT_OUTPUT_BYTES = 2048  # of a board's output, kept to diagnose a failure; a panic dump and a boot banner fit
_FAILURE_MARKERS = {  # the first two precede the boot banner, so they come first
    b"Brownout": "restarted after a brown-out; use a supply that gives 500 mA",
    b"Guru Meditation": "restarted after a panic; install MicroPython again with --firmware FILE",
    b"rst:0x": "restarted unexpectedly; check its supply and its cable",
}
_CALL_TIMEOUT_S = 60
_WRITE_TIMEOUT_S = 5
_RESET_TIMEOUT_S = 5  # from a hardware reset to the REPL
_REOPEN_INTERVAL_S = 0.2
_PROBE_BUFFER_BYTES = 4096
_WRITE_CHUNK_BYTES = 1024
_CTRL_A = b"\x01"  # enters the raw REPL
_CTRL_C = b"\x03"
_CALL_TEMPLATE = "import radiofix_node; radiofix_node.load({!r}).{}()"


class NoResponseError(RadiofixError):
    """No MicroPython REPL responded on the port."""


@dataclass(frozen=True)
class BoardInfo:
    """A board's MicroPython version, chip id and file listing."""

    version: tuple[int, ...]
    build: str
    mpy: int
    unique_id: bytes
    files: list[str]  # each directory, with a final slash, follows its contents

    @property
    def march(self) -> str | None:
        """The mpy-cross architecture of the board's machine code, or None if it is unsupported."""
        return get_mpy_architecture(self.mpy)


class Repl(SerialTransport):  # type: ignore[misc]
    """mpremote's transport on a port that is open already."""

    def __init__(self, port: serial.SerialBase) -> None:
        self.serial = port
        self.device_name = port.name
        self.in_raw_repl = self.mounted = False
        self.use_raw_paste = self.is_pty = True
        self._recent_output = b""

    def read_until(self, *arguments: Any, **options: Any) -> bytes:
        """Read as mpremote does, and keep the end of the output for `describe_failure`."""
        data: bytes = super().read_until(*arguments, **options)
        self._recent_output = (self._recent_output + data)[-_RECENT_OUTPUT_BYTES:]
        return data

    def describe_failure(self, error: Exception) -> str:
        """Return the cause of a failed exchange and a hint, as a predicate to follow "the board"."""
        for marker, description in _FAILURE_MARKERS.items():
            if marker in self._recent_output:
                return description
        if isinstance(error, serial.SerialException):
            return "stopped answering, because its port failed; check its cable"
        return "stopped answering in the raw REPL; check its cable, and that no other program has the port"

    def exec_raw_no_follow(self, command: str | bytes) -> None:
        """Start `command` on the board. Raises TransportError if the handshake fails."""
        self._recent_output = b""
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # mpremote prints the bytes that it did not expect
                super().exec_raw_no_follow(command)
        except struct.error as error:
            raise TransportError("the raw-paste window size is truncated") from error

    def soft_reset(self) -> None:
        """Restart the interpreter and enter the raw REPL. Raises TransportError if the board does not answer."""
        with contextlib.redirect_stdout(io.StringIO()):
            self.enter_raw_repl()

    def read_board_info(self) -> BoardInfo:
        """Run on_board.py on the board, and return its report."""
        self.exec(Path(__file__).with_name("on_board.py").read_bytes())
        return BoardInfo(*self.eval("get_board_info()"))

    def read_text(self, path: str) -> str:
        """Return the start of a file, or an empty string if it is missing. Call `read_board_info` first."""
        return str(self.eval(f"read_head({path!r})").decode(errors="replace"))

    def remove_path(self, path: str) -> None:
        """Remove a file, or an empty directory if `path` ends in a slash."""
        (self.fs_rmdir if path.endswith("/") else self.fs_rmfile)(path.rstrip("/"))

    def write_file(self, path: str, data: bytes) -> None:
        """Write a file atomically, creating its directories. Raises RadiofixError if its SHA-256 does not match."""
        for depth in range(1, path.count("/") + 1):
            if not self.fs_exists(directory := "/".join(path.split("/")[:depth])):
                self.fs_mkdir(directory)
        try:
            self.fs_writefile(storage.PARTIAL, data, chunk_size=_WRITE_CHUNK_BYTES)
        except OSError:
            self.exec_raw(f"import os\ntry: f.close()\nfinally: os.remove({storage.PARTIAL!r})")
            raise
        if self.fs_hashfile(storage.PARTIAL, "sha256") != hashlib.sha256(data).digest():
            raise RadiofixError(f"{path} was corrupted in transfer to {self.device_name}; try another cable")
        self.rename_file(storage.PARTIAL, path)

    def rename_file(self, path: str, new_path: str) -> None:
        """Rename a file on the board, replacing any file at `new_path`."""
        self.exec(f"import os; os.rename({path!r}, {new_path!r})")

    def _run_firmware_function(self, module: str, function: str) -> tuple[str, str]:
        """Return the standard output and the error output of the call."""
        output, error_output = self.exec_raw(_CALL_TEMPLATE.format(module, function), timeout=_CALL_TIMEOUT_S)
        return output.decode(errors="replace"), error_output.decode(errors="replace")

    def install_release(self, release: bytes) -> str:
        """Stage `release`, run the node's self-test, which installs it, and return the result of the ping test.

        Raises OSError if the flash is full, and RadiofixError if the self-test fails.
        """
        self.write_file(storage.STAGED, release)
        output, error_output = self._run_firmware_function("entries", "self_test")
        if error_output:
            cause = error_output.strip().splitlines()[-1]
            if cause.endswith(("ENOSPC", f"OSError: {errno.ENOSPC}")):
                raise OSError(errno.ENOSPC, cause)
            raise RadiofixError(f"the board on {self.device_name} failed its self-test: {cause}")
        return ["", *output.split()][-1]

    def call_function(self, module: str, function: str) -> str:
        """Call a firmware function after a soft reset, and return its output. Raises TransportExecError if it fails."""
        self.soft_reset()
        output, error_output = self._run_firmware_function(module, function)
        if error_output:
            raise TransportExecError(output.encode(), error_output)
        return output

    def start_function(self, module: str, function: str) -> None:
        """Start a firmware function that ends in a restart, without waiting for it."""
        self.soft_reset()
        self.exec_raw_no_follow(_CALL_TEMPLATE.format(module, function))
        self.in_raw_repl = False

    def reset_board(self) -> None:
        """Request a hard reset, and ignore a failure of the port."""
        with contextlib.suppress(OSError, TransportError):  # a native USB port disconnects immediately
            self.exec_raw_no_follow("import machine; machine.reset()")


def _probe_repl(port: serial.SerialBase, timeout_s: float) -> bool:
    """Interrupt the board's program, and return whether it entered the raw REPL within `timeout_s`."""
    output = b""
    for _ in range(round(timeout_s / _PROBE_INTERVAL_S)):
        with contextlib.suppress(serial.SerialTimeoutException):  # other firmware may never read its USB port
            port.write(_CTRL_C if b">>> " not in output else _CTRL_A)
        output = (output + port.read(_PROBE_BUFFER_BYTES))[-_PROBE_BUFFER_BYTES:]
        if b"raw REPL" in output:
            return True
        if not output:
            port.write(_CTRL_A)  # a board left in raw mode answers nothing else
    return False


def _connect_repl(port_name: str, timeout_s: float, is_restarting: bool) -> serial.SerialBase:
    """Open the port and enter the raw REPL. A board that does not respond is reset, and interrupted during boot."""
    usb_location = ports.get_usb_location(port_name)
    deadline_s = time.monotonic() + timeout_s + 2 * _BOOT_TIMEOUT_S
    while time.monotonic() < deadline_s:
        try:
            port = ports.open_port(ports.find_port_after_reset(port_name, usb_location), _PROBE_INTERVAL_S)
        except RadiofixError:
            if not is_restarting:
                raise
            time.sleep(_REOPEN_INTERVAL_S)
            continue
        port.write_timeout = _PROBE_INTERVAL_S
        with contextlib.suppress(OSError):  # a native USB port disconnects during a reset or a sleep
            if not (has_responded := _probe_repl(port, _BOOT_TIMEOUT_S if is_restarting else timeout_s)):
                if not (was_reset := ports.reset_board(port)):
                    log.info("No answer on %s yet; if it is a sleeping tag, press its reset button", port_name)
                has_responded = _probe_repl(
                    port, _BOOT_TIMEOUT_S if is_restarting or not was_reset else _RESET_TIMEOUT_S
                )
            if has_responded:
                port.timeout = _READ_TIMEOUT_S
                port.write_timeout = _WRITE_TIMEOUT_S
                return port
            deadline_s = 0
        ports.close_port(port)
        is_restarting = True
    raise NoResponseError(
        f"no MicroPython answers on {port_name}; press the board's reset button and try again, or flash it"
    )


@contextlib.contextmanager
def open_repl(port_name: str, timeout_s: float = 1.0, is_restarting: bool = False) -> Iterator[Repl]:
    """Yield the board's raw REPL, and reset the board afterwards.

    Waits `timeout_s` for a sleeping board, and with `is_restarting` also for its port to reappear. Raises
    NoResponseError if no REPL responds, and RadiofixError if a later exchange fails.
    """
    repl = Repl(_connect_repl(port_name, timeout_s, is_restarting))
    try:
        repl.soft_reset()
        yield repl
    except TransportExecError as error:
        raise RadiofixError(
            f"the board on {port_name} failed: {error.error_output.strip().splitlines()[-1]}"
        ) from error
    except (TransportError, serial.SerialException) as error:
        raise RadiofixError(f"the board on {port_name} {repl.describe_failure(error)}, and run this again") from error
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise RadiofixError(
            f"the flash on {port_name} is full; remove other files, or train with --max-bytes"
        ) from error
    finally:
        if repl.in_raw_repl:
            repl.reset_board()
        ports.close_port(repl.serial)
