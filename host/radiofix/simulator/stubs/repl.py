"""The parts of the REPL that mpremote uses: the interactive prompt, raw mode and raw-paste mode."""

import struct

from . import protocol
from .core import core
from .terminal import format_traceback, stream

_RAW_BANNER = b"raw REPL; CTRL-B to exit\r\n>"
_WINDOW_BYTES = 128
_COMPILE_BYTE_US = 20


def execute(source: bytes, namespace: dict) -> bytes:
    """Run `source` in `namespace`, and return its traceback, or no bytes if it succeeds."""
    core.advance_time(_COMPILE_BYTE_US * len(source))
    stream.is_ctrl_c_enabled = True
    try:
        exec(source.decode(), namespace)
    except (Exception, KeyboardInterrupt) as error:
        return format_traceback(error).replace("\n", "\r\n").encode()
    finally:
        stream.is_ctrl_c_enabled = core.is_interrupted = False
    return b""


def _read_raw_paste() -> bytes:
    stream.write(b"R\1" + struct.pack("<H", _WINDOW_BYTES) + b"\1")
    source = bytearray()
    while (byte := stream.read(1)) != b"\4":
        source += byte
        if len(source) % _WINDOW_BYTES == 0:
            stream.write(b"\1")
    stream.write(b"\4")
    return bytes(source)


def _serve_raw_repl(namespace: dict) -> None:
    """Serve until Ctrl-B. Ctrl-D executes the input, or soft-resets if there is none; Ctrl-E A Ctrl-A pastes."""
    stream.write(_RAW_BANNER)
    line = b""
    while (byte := stream.read(1)) != b"\2":
        if byte == b"\1" and line == b"\5A":
            line = _read_raw_paste()
        elif byte == b"\4":
            stream.write(b"OK")
            if not line:
                stream.write(b"\r\nMPY: soft reboot\r\n")
                core.now_us = stream.drained_us
                core.reset(protocol.SOFT_RESET)
        else:
            line = b"" if byte in b"\1\3" else line + byte
            if byte == b"\1":
                stream.write(_RAW_BANNER)
            continue
        stream.write(b"\4" + execute(line, namespace) + b"\4>")
        line = b""


def serve(is_raw: bool) -> None:
    """Serve the REPL forever, starting in raw mode if `is_raw` is true."""
    namespace: dict = {}
    stream.is_ctrl_c_enabled = False
    while True:
        if is_raw:
            _serve_raw_repl(namespace)
        stream.write(b"\r\n>>> ")
        while (byte := stream.read(1)) not in b"\1\3\r":
            stream.write(byte)
        is_raw = byte == b"\1"
