"""Runs the radiofix command line inside the test process."""

import contextlib
import io
import shutil
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from radiofix import cli


def require_program(program, package):
    """Return the path of `program`, or skip the test and name the Debian `package` that has it."""
    return shutil.which(program) or shutil.which(program, path="/usr/sbin") or pytest.skip(f"apt install {package}")


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


def invoke_command(*arguments, stdin_text=""):
    """Run the command with `stdin_text` as its standard input, and return its result whether or not it succeeds."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_code = 0
    with (
        mock.patch.object(sys, "argv", ["radiofix", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.StringIO(stdin_text)),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            cli.main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_command(*arguments, stdin_text=""):
    """Assert that the command succeeds, and return its standard output."""
    result = invoke_command(*arguments, stdin_text=stdin_text)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def get_error_message(*arguments, stdin_text=""):
    """Assert that the command fails with a one-line error, and return that line."""
    result = invoke_command(*arguments, stdin_text=stdin_text)
    assert result.exit_code != 0
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("radiofix: ")
    return last_line
