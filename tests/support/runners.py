"""Compares the runners of a generated program."""

import numpy as np

from radiofix_codegen.runners import cpython, micropython, rv32, xtensa

from .commands import require_program


def assert_program_runs_identically(program, batch):
    """Assert that MicroPython and both chips' code give the results of CPython with traps, and return those."""
    require_program("qemu-xtensa", "qemu-user")
    expected = cpython.run_batch(program, batch, traps=True)
    for runner in (micropython, rv32, xtensa):
        np.testing.assert_array_equal(runner.run_batch(program, batch), expected, runner.__name__)
    return expected
