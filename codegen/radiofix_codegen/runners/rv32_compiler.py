"""Compiles a C test harness to a flat image for the RV32 emulator."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import RadiofixError
from .memory_image import CODE_ADDRESS

COMPILER = "riscv64-unknown-elf-gcc"
_OBJCOPY = "riscv64-unknown-elf-objcopy"
# rv32imac is the nearest architecture for which Debian has picolibc. No atomic instruction is generated.
_OPTIONS = ("--specs=picolibc.specs", "-march=rv32imac", "-mabi=ilp32", "-O2", "-nostartfiles", "-Wl,--no-relax")
_SECTIONS = "KEEP(*(.entry)) *(.text* .rodata* .srodata* .data* .sdata*) KEEP(*(.trailer))"
_LINKER_SCRIPT = f"SECTIONS {{ . = {CODE_ADDRESS:#x}; .text : {{ {_SECTIONS} }} }}"
_MAX_MESSAGE_CHARS = 200


def compile_for_rv32(source: str, headers: Mapping[str, str], options: Sequence[str] = ()) -> bytes:
    """Compile the C `source` to an image for CODE_ADDRESS, with the section `.entry` first and `.trailer` last.

    `headers` has the text of include files by name. Raises RadiofixError if a tool is missing or fails.
    """
    if not shutil.which(COMPILER):
        raise RadiofixError(
            f"{COMPILER} is not on PATH; install gcc-riscv64-unknown-elf and picolibc-riscv64-unknown-elf"
        )
    compile_command = [
        COMPILER,
        *_OPTIONS,
        *options,
        f"-Wl,-e,{CODE_ADDRESS:#x}",
        "-Timage.ld",
        "main.c",
        "-o",
        "image",
    ]
    with tempfile.TemporaryDirectory() as directory:
        for name, text in {**headers, "main.c": source, "image.ld": _LINKER_SCRIPT}.items():
            Path(directory, name).write_text(text)
        for command in (compile_command, [_OBJCOPY, "-O", "binary", "image", "image.bin"]):
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            if result.returncode:
                stderr = " ".join(result.stderr.split())[:_MAX_MESSAGE_CHARS]
                raise RadiofixError(f"{command[0]} failed (is picolibc installed?): {stderr}")
        return Path(directory, "image.bin").read_bytes()
