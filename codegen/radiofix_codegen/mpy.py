"""Compiles source with mpy-cross, and extracts the machine code from a .mpy file for the emulators."""

import io
import re
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

import mpy_cross

from .errors import RadiofixError

ARCHITECTURES = ("rv32imc", "xtensawin")
_ARCHITECTURE_BY_CODE = {1: "x86", 2: "x64", 10: "xtensawin", 11: "rv32imc"}
_MPY_VERSION = 3 << 8 | 6  # version 6, sub-version 3
_HEADER_BYTES = 4
_HAS_ARCHITECTURE_FLAGS = 0x40  # in the header's third byte
_VIPER_KIND, _ASSEMBLER_KIND = 2, 3  # kinds of code record; 0 is bytecode and 1 is native code


class CompileError(RadiofixError):
    """mpy-cross rejected the source `name`. `cause` is its message, and `line_number` is None if it gave none."""

    def __init__(self, name: str, stderr: str) -> None:
        line_match = re.search(r'", line (\d+)', stderr)
        self.line_number = int(line_match[1]) if line_match else None
        self.cause = stderr.strip().rpartition("\n")[2]
        super().__init__(f"mpy-cross could not compile {name}, line {self.line_number or '?'}: {self.cause}")


def get_mpy_architecture(mpy_version: int) -> str | None:
    """Return mpy-cross's -march for a `sys.implementation._mpy`, or None if it cannot load our machine code."""
    if mpy_version & 0x3FF != _MPY_VERSION:
        return None
    return _ARCHITECTURE_BY_CODE.get(mpy_version >> 10 & 15)


@lru_cache(maxsize=512)
def compile_mpy(source: str, march: str | None, name: str = "kernel.py", line_numbers: bool = True) -> bytes:
    """Compile `source` to a .mpy file for the architecture `march`, or to portable bytecode if that is None.

    `name` is the file name in tracebacks. Raises CompileError if mpy-cross fails.
    """
    options = ["-s", name]
    if march:
        options.append(f"-march={march}")
    if not line_numbers:
        options.append("-O3")
    with tempfile.TemporaryDirectory() as directory:
        source_path = Path(directory, "module.py")
        source_path.write_text(source, encoding="utf-8")
        process = mpy_cross.run(*options, str(source_path), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        _, stderr = process.communicate()
        output_path = source_path.with_suffix(".mpy")
        if not output_path.exists():
            raise CompileError(name, stderr)
        return output_path.read_bytes()


def _read_varint(stream: io.BytesIO) -> int:
    """Read an unsigned integer of 7 bits a byte, most significant first."""
    value = 0
    while True:
        byte = stream.read(1)[0]
        value = value << 7 | byte & 0x7F
        if not byte & 0x80:
            return value


def extract_machine_code(mpy: bytes) -> bytes:
    """Return the code of a compiled kernel's only Viper function, which needs no relocation.

    Raises RadiofixError if the kernel refers to a constant object, which the emulators cannot supply.
    """
    stream = io.BytesIO(mpy[_HEADER_BYTES:])
    if mpy[2] & _HAS_ARCHITECTURE_FLAGS:
        _read_varint(stream)
    string_count = _read_varint(stream)
    object_count = _read_varint(stream)
    for _ in range(string_count):
        string_header = _read_varint(stream)
        if not string_header & 1:  # an odd header is the index of a built-in string, and has no body
            stream.read(string_header // 2 + 1)
    if any(stream.read(object_count)):  # type 0, the runtime's function table, has no body
        raise RadiofixError("the kernel has a constant that is not a machine integer")
    while True:
        record_header = _read_varint(stream)
        kind = record_header & 3
        code = stream.read(record_header >> 3)
        if kind == _VIPER_KIND:
            return code
        for _ in range(3 if kind == _ASSEMBLER_KIND else kind):  # the record's trailing fields
            _read_varint(stream)
        if record_header & 4:
            _read_varint(stream)  # the count of child records, which follow
