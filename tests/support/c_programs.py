"""Builds C and C++ programs for this computer, with every warning an error and undefined behaviour fatal."""

import subprocess
from pathlib import Path

from .commands import require_program

WARNING_OPTIONS = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wcast-align=strict", "-Werror")
SANITIZER_OPTIONS = ("-fsanitize=undefined", "-fno-sanitize-recover=all")


def build_program(source_path, compiler="gcc", options=()):
    """Compile `source_path` in the working directory, and return the executable's path."""
    standard = "-std=c99" if compiler == "gcc" else "-std=c++11"
    command = [require_program(compiler, compiler), standard, "-O1", *WARNING_OPTIONS, *SANITIZER_OPTIONS, *options]
    result = subprocess.run([*command, "-I.", source_path, "-o", "program"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Path("program").resolve()
