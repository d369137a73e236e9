"""Stubs of the console: `sys` with its streams on the virtual serial port, `select` and `print`."""

import sys

from . import protocol
from .core import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RING_BYTES = 259
_FIFO_US = 128 * protocol.SERIAL_BYTE_US  # to drain the UART's transmit FIFO
_TICK_US = 10_000
_CTRL_C = 3
_USB_PACKET_BYTES = 64
_WITHHOLDS_FULL_PACKETS = core.config["usb_serial_jtag"] and core.config["micropython_version"] < [1, 30]


class Stream:
    """Standard input and output. Input that overflows the ring is lost; output blocks while the FIFO is full."""

    def __init__(self) -> None:
        self.buffer = self
        self.ring = self._withheld = b""
        self.is_ctrl_c_enabled = True
        self.drained_us = 0
        core.handlers[protocol.INPUT] = self._on_input

    def _on_input(self, _time_us: int, _argument: int, data: bytes) -> None:
        is_interrupted = self.is_ctrl_c_enabled and bytes([_CTRL_C]) in data
        self.ring = (self.ring + (data.replace(b"\3", b"") if is_interrupted else data))[:_RING_BYTES]
        core.is_interrupted = core.is_interrupted or is_interrupted

    def read(self, byte_count: int) -> bytes:
        """Block until `byte_count` bytes have arrived, and return them."""
        while len(self.ring) < byte_count:
            core.wait(protocol.FOREVER_US)
        data, self.ring = self.ring[:byte_count], self.ring[byte_count:]
        core.has_progress = True
        return data

    def readinto(self, buffer: bytearray) -> int:
        """Block until `buffer` is full, and return its length."""
        buffer[:] = self.read(len(buffer))
        return len(buffer)

    def write(self, data: bytes) -> None:
        """Send `data`. Before 1.30, USB-Serial-JTAG withholds a write of whole packets until the next write."""
        self.drained_us = max(self.drained_us, core.now_us) + protocol.SERIAL_BYTE_US * len(data)
        self._withheld += bytes(data)
        if len(data) % _USB_PACKET_BYTES or not _WITHHOLDS_FULL_PACKETS:
            core.send_record(protocol.OUTPUT, 0, self._withheld, self.drained_us)
            self._withheld = b""
        if self.drained_us - _FIFO_US > core.now_us:
            core.now_us = -((_FIFO_US - self.drained_us) // _TICK_US) * _TICK_US
        core.poll()


stream = Stream()


def print_text(*values: object, end: str = "\n") -> None:
    """Replace `print`, with CRLF line endings."""
    stream.write((" ".join([str(value) for value in values]) + end).replace("\n", "\r\n").encode())


class Select:
    """Stub of both `select` and its poll object. Only standard input can be polled."""

    POLLIN, POLLOUT = 1, 4
    _is_registered = False

    def poll(self) -> "Select":
        """Return a new poll object."""
        return Select()

    def register(self, source: Stream, events: int) -> None:
        """Register standard input."""
        assert source is System.stdin
        self._is_registered = True

    def ipoll(self, timeout_ms: int) -> tuple:
        """Return the ready streams. With none registered, sleep for `timeout_ms`."""
        core.poll()
        if not self._is_registered:  # asyncio, waiting for its next task
            core.sleep(1000 * timeout_ms)
            return ()
        return ((stream, self.POLLIN),) if stream.ring else ()


class MicroPython:
    """Stub of `micropython`."""

    const = staticmethod(int)
    if sys.implementation.name == "micropython":  # so that a program can prove that it allocates nothing
        from micropython import heap_lock, heap_unlock

        heap_lock, heap_unlock = staticmethod(heap_lock), staticmethod(heap_unlock)

    def kbd_intr(self, byte: int) -> None:
        """Enable Ctrl-C if `byte` is 3, and otherwise disable it."""
        stream.is_ctrl_c_enabled = byte == _CTRL_C


class Implementation:
    """Stub of `sys.implementation`."""

    name, version = "micropython", tuple(core.config["micropython_version"]) + ("",)
    _mpy = getattr(sys.implementation, "_mpy", 0)  # the desktop's own, so the host compiles kernels that run here
    _build = core.config["image"]


class System:
    """Stub of `sys`. Other attributes come from the real module."""

    stdin = stdout = stream
    platform, implementation = "esp32", Implementation

    def print_exception(self, error: BaseException, file: "Any") -> None:
        """Write the traceback of `error` to `file`."""
        file.write(format_traceback(error))

    def __getattr__(self, name: str) -> object:
        return getattr(sys, name)


def format_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, on either interpreter."""
    if sys.implementation.name != "micropython":
        return "".join(__import__("traceback").format_exception(error))
    text = __import__("io").StringIO()
    sys.print_exception(error, text)  # type: ignore[attr-defined]
    return str(text.getvalue())
