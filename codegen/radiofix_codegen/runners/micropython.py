"""Finds or installs a desktop MicroPython with Viper, and runs a program on it."""

import asyncio
import logging
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
lazy import rattler

from .. import FIRMWARE_DIRECTORY
from ..errors import RadiofixError
from ..generate import Program
from ..model.model_types import Array
from ..mpy import get_mpy_architecture
from .batch import Batch

log = logging.getLogger(__name__)
_INSTALL_TIMEOUT_S = 120
# Prints 42 on an interpreter that has Viper and cryptolib. Releases before 1.29 miscompile some Viper code.
_PROBE_SOURCE = """import sys, micropython, cryptolib
@micropython.viper
def double(n: int) -> int:
    return n + n
print(sys.implementation.version >= (1, 29) and double(21))"""


def _is_supported(interpreter: str | Path | None) -> bool:
    if not interpreter or not Path(interpreter).exists():
        return False
    return subprocess.run([interpreter, "-c", _PROBE_SOURCE], capture_output=True).stdout.strip() == b"42"


async def _install_interpreter(prefix: Path) -> None:
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["micropython=1.29"], virtual_packages=virtual_packages)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def _get_cache_prefix() -> Path:
    return platformdirs.user_cache_path("radiofix") / "micropython-1.29"


@cache
def find_installed_interpreter() -> str | None:
    """Return the path of a supported interpreter on PATH or in the user's cache, or None. Downloads nothing."""
    candidates = (shutil.which("micropython"), _get_cache_prefix() / "bin" / "micropython")
    return next((str(candidate) for candidate in candidates if _is_supported(candidate)), None)


@cache
def find_or_install_interpreter() -> str | None:
    """Return the path of a supported interpreter, and download conda-forge's if there is none. None if that fails.

    Call it only for work that needs MicroPython; to run faster where there is one, call `find_installed_interpreter`.
    """
    prefix = _get_cache_prefix()
    if not find_installed_interpreter() and not (prefix / "bin" / "micropython").exists():
        log.info("Installing MicroPython 1.29 from conda-forge into %s", prefix)
        try:
            asyncio.run(asyncio.wait_for(_install_interpreter(prefix), _INSTALL_TIMEOUT_S))
        except Exception as error:  # rattler's errors share no base class
            log.warning("Could not install MicroPython: %s", " ".join(str(error).split())[:200] or "timed out")
        find_installed_interpreter.cache_clear()
    return find_installed_interpreter()


def require_interpreter() -> str:
    """Return the result of `find_or_install_interpreter`. Raises RadiofixError if there is none."""
    interpreter = find_or_install_interpreter()
    if not interpreter:
        raise RadiofixError("no MicroPython 1.29 with Viper is on PATH, and conda-forge's could not be used")
    return interpreter


@cache
def query_architecture(interpreter: str | None = None) -> str | None:
    """Return mpy-cross's -march for the interpreter, or None if it cannot load precompiled machine code."""
    command = [interpreter or require_interpreter(), "-c", "import sys; print(sys.implementation._mpy)"]
    result = subprocess.run(command, capture_output=True)
    return get_mpy_architecture(int(result.stdout))


def run_script(script: Path, files: dict[str, bytes], output_name: str, *options: str) -> bytes:
    """Run `script` in a temporary directory of `files`, and return the content of the file `output_name`.

    The firmware is importable, and `options` go to the interpreter. Raises RadiofixError if the script fails.
    """
    with tempfile.TemporaryDirectory() as directory:
        for name, data in (files | {"main.py": script.read_bytes()}).items():
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        environment = os.environ | {"MICROPYPATH": os.pathsep.join([directory, str(FIRMWARE_DIRECTORY.parent)])}
        command = [require_interpreter(), *options, "main.py"]
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if result.returncode:
            lines = (result.stdout + result.stderr).strip().splitlines() or [f"exit status {result.returncode}"]
            raise RadiofixError(f"MicroPython failed: {lines[-1]}")
        return Path(directory, output_name).read_bytes()


def build_replay_files(program: Program, batch: Batch) -> dict[str, bytes]:
    """Return the input files of replay_main.py by name."""
    return {"model.bin": program.table, "kernel.py": program.source.encode(), "scans": batch.encode_records()}


def run_batch(program: Program, batch: Batch) -> Array:
    """Return the results, (scans, RESULT_WORDS). Raises RadiofixError if MicroPython is missing or fails."""
    script = Path(__file__).with_name("replay_main.py" if batch.odometry_inputs is None else "fused_replay.py")
    files = build_replay_files(program, batch) | {"fusion.py": program.odometry_source.encode()}
    return batch.decode_results(run_script(script, files, "fixes", "-X", "heapsize=32M"))
