"""Reads what an RV32 board recorded: its usage at each driver call, and the profile of its instructions."""

import ast
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import NamedTuple
from unittest import mock

import numpy as np

from radiofix_codegen.firmware import build
from radiofix_codegen.firmware.boot_interface import LINKED_MODULE_NAME, get_flat_name

from . import interpreter

# The fields of usage_t, in port/port.h.
_USAGE_FIELDS = ("instruction_count", "allocated_bytes", "heap_bytes", "free_bytes", "code_bytes", "collection_count")
_USAGE_RECORD = np.dtype([("time_us", "<i8"), *((name, "<u4") for name in _USAGE_FIELDS)])
_JUMP_RECORD = np.dtype([("instruction_count", "<u4"), ("pc", "<u4"), ("frame", "<u4")])
_C_FUNCTION_LABELS = {"code_start": "(Viper and native code)", "exchange_messages": "(drivers, assumed)"}


class Profile(NamedTuple):
    """Instructions by C function, by Python function without its Python callees, and with them."""

    c_functions: Counter
    python_self: Counter
    python_total: Counter


def read_usage(board):
    """Return a record array of the board's cumulative usage at each driver call since its last boot."""
    return np.fromfile(board.directory / "usage.bin", _USAGE_RECORD).view(np.recarray)


@contextmanager
def record_function_names():
    """Yield a dict that the firmware builds in this context fill with the source names of "module:function".

    The keys have minified names, or "#INDEX" for machine code.
    """
    names = {}
    machine_code_names = {}  # by flat module name, in the order of their definition
    minify_modules, link_modules = build.minify_modules, build.link_modules

    def minify_and_record(texts, *arguments):
        minified = minify_modules(texts, *arguments)
        for module, text in minified.items():
            prefix = get_flat_name(module) + ":"
            pairs = list(zip(_list_functions(text), _list_functions(texts[module]), strict=True))
            names.update({prefix + short.name: prefix + full.name for short, full in pairs})
            compiled = [full for _, full in pairs if any("micropython" in ast.unparse(d) for d in full.decorator_list)]
            names.update({f"{prefix}#{i}": f"{prefix}{full.name} (machine code)" for i, full in enumerate(compiled)})
            machine_code_names[get_flat_name(module)] = [names[f"{prefix}#{i}"] for i in range(len(compiled))]
        return minified

    def link_and_record(texts, linked_names):
        compiled = [name for module in linked_names for name in machine_code_names[module]]
        names.update({f"{LINKED_MODULE_NAME}:#{i}": name for i, name in enumerate(compiled)})
        return link_modules(texts, linked_names)

    with mock.patch.multiple(build, minify_modules=minify_and_record, link_modules=link_and_record):
        yield names


def _list_functions(text):
    functions = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    return sorted(functions, key=lambda function: function.lineno)


def _read_call_stacks(board, function_names):
    """Return, for each frame of the call tree, the names of the Python functions from the root to it."""
    stacks = [("(start-up)",)]
    for line in (board.directory / f"{interpreter.PROFILE_PREFIX}.frames").read_text().splitlines():
        parent, _, name = line.partition(" ")
        source, _, function = name.partition(":")
        module = PurePosixPath(source.removesuffix(".mpy")).name.removeprefix("radiofix_node.")
        stacks.append((*stacks[int(parent)], function_names.get(f"{module}:{function}", f"{module}:{function}")))
    return stacks


def _read_symbols():
    """Return the start addresses of the interpreter's C functions in ascending order, and their names."""
    command = ["riscv64-unknown-elf-nm", "--numeric-sort", interpreter.build_programs() / "micropython.elf"]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    rows = [row for row in rows if len(row) == 3]
    return np.array([int(row[0], 16) for row in rows]), [_C_FUNCTION_LABELS.get(row[2], row[2]) for row in rows]


def read_profile(board, first_count, last_count, function_names):
    """Return the `Profile` of the board's instructions from number `first_count` to `last_count`."""
    jumps = np.memmap(board.directory / f"{interpreter.PROFILE_PREFIX}.jumps", _JUMP_RECORD, "r")
    jumps = jumps[slice(*np.searchsorted(jumps["instruction_count"], [first_count, last_count], "right"))]
    counts = np.diff(jumps["instruction_count"], prepend=first_count)
    profile = Profile(Counter(), Counter(), Counter())
    addresses, symbols = _read_symbols()
    for index, count in enumerate(np.bincount(np.searchsorted(addresses, jumps["pc"], "right") - 1, counts)):
        profile.c_functions[symbols[index]] += count
    for stack, count in zip(
        _read_call_stacks(board, function_names), np.bincount(jumps["frame"], counts), strict=False
    ):
        profile.python_self[stack[-1]] += count
        profile.python_total.update(dict.fromkeys(stack, count))
    return profile
