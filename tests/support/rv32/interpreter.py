"""Builds the RV32 MicroPython on first use, and provides it as the interpreter of a virtual board."""

import hashlib
import io
import os
import shlex
import shutil
import subprocess
import tarfile
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import platformdirs
from filelock import FileLock

from radiofix import simulator
from radiofix_codegen.runners import micropython

SOURCE_URL = "http://deb.debian.org/debian/pool/main/m/micropython/micropython_1.26.1+ds.orig.tar.xz"
SOURCE_SHA256 = "f5ad2ec89d3e921f753d448955af98b6005655f84ba26087dde6ba0e8d062f34"
CACHE_DIRECTORY = platformdirs.user_cache_path("radiofix") / "rv32"
PROFILE_PREFIX = "profile"
_PORT_DIRECTORY = Path(__file__).with_name("port")
_SOURCE_DIRECTORIES = ("py", "extmod", "lib", "shared", "tools")
_PRODUCTS = ("micropython.elf", "emulator")
_MPY_VERSION = 12038  # sys.implementation._mpy of an ESP32-C3
# A virtual board runs this with a desktop MicroPython's arguments. `-c` alone is the query for the architecture.
_LAUNCHER = """#!/bin/sh
[ "$1" = -c ] && exec echo {mpy_version}
rm -f from_rv32 to_rv32 {profile}.jumps {profile}.frames && mkfifo from_rv32 to_rv32
{rv32_command} >from_rv32 <to_rv32 &
exec {bridge_command}
"""


def _compute_digest(*contents):
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _download_source(directory):
    archive = urlopen(SOURCE_URL).read()
    if (digest := hashlib.sha256(archive).hexdigest()) != SOURCE_SHA256:
        raise ValueError(f"{SOURCE_URL} has the SHA-256 {digest}, not {SOURCE_SHA256}")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            member.name = member.name.partition("/")[2]
            if member.name.partition("/")[0] in _SOURCE_DIRECTORIES:
                tar.extract(member, directory, filter="data")


@cache
def build_programs():
    """Return the directory that holds micropython.elf and emulator. They are built once for each state of port/."""
    port_files = {path.name: path.read_bytes() for path in sorted(_PORT_DIRECTORY.iterdir())}
    output_directory = CACHE_DIRECTORY / _compute_digest(SOURCE_SHA256.encode(), *port_files.values())
    if output_directory.exists():
        return output_directory
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE_DIRECTORY / "lock"):
        if not output_directory.exists():
            # Make tracks the port's sources and headers, but not its compiler options.
            source_directory = CACHE_DIRECTORY / _compute_digest(SOURCE_SHA256.encode(), port_files["Makefile"])
            build_directory = source_directory / "ports/radiofix"
            if not build_directory.exists():
                _download_source(source_directory)
            (build_directory / "output").mkdir(parents=True, exist_ok=True)
            for name, content in port_files.items():
                if not (path := build_directory / name).exists() or path.read_bytes() != content:
                    path.write_bytes(content)
            subprocess.run(
                ["make", f"-j{os.process_cpu_count()}"], cwd=build_directory, stdout=subprocess.DEVNULL, check=True
            )
            for name in _PRODUCTS:
                shutil.copy(build_directory / name, build_directory / "output")
            (build_directory / "output").rename(output_directory)
    return output_directory


@cache
def get_interpreter(mode="qemu"):
    """Return the path of an interpreter for `VirtualSite.add_node`.

    `mode` is "qemu", "count" or "profile". The last two run on the counting emulator, and the board's clock then
    advances by the instructions that it executes.
    """
    directory = build_programs()
    program, emulator = (str(directory / name) for name in _PRODUCTS)
    rv32_commands = {
        "qemu": ["qemu-riscv32", program],
        "count": [emulator, program],
        "profile": [emulator, program, PROFILE_PREFIX],
    }
    bridge_arguments = [str(Path(__file__).with_name("bridge.py")), str(Path(simulator.__file__).parent)]
    script = _LAUNCHER.format(
        mpy_version=_MPY_VERSION,
        profile=PROFILE_PREFIX,
        rv32_command=shlex.join(rv32_commands[mode]),
        bridge_command=shlex.join([micropython.require_interpreter(), "-X", "heapsize=4M", *bridge_arguments]),
    )
    path = directory / f"{mode}-{_compute_digest(script.encode())}.sh"
    with FileLock(directory / "lock"):
        if not path.exists():
            path.write_text(script)
            path.chmod(0o755)
    return str(path)
