"""Runs the firmware's Viper functions that need no runtime as the ESP32's machine code, under qemu-xtensa."""

import ast
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

from radiofix_codegen.firmware.build import load_sources
from radiofix_codegen.firmware.flatten import flatten_module
from radiofix_codegen.mpy import compile_mpy, extract_machine_code
from radiofix_codegen.runners import memory_image, xtensa

_CASTS = {"int", "uint", "ptr8", "ptr16", "ptr32"}
_BUFFER_STRIDE = 1024  # between the buffers of a call


def _needs_runtime(function):
    """Return whether the function uses an attribute, a list or a call, which only MicroPython's runtime provides."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    ranges = [node.iter for node in nodes if isinstance(node, ast.For)]
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call) and node not in ranges}
    return bool(calls - _CASTS) or any(isinstance(node, ast.Attribute | ast.Try | ast.Raise) for node in nodes)


def find_runtime_free_functions():
    """Return, by (module, name), the source of each such function as the build compiles it, with its constants."""
    sources = load_sources()
    functions = {}
    for module in sources.texts:
        if "@micropython.viper" in sources.texts[module]:
            tree = ast.parse(flatten_module(sources, module, True).text)
            constants = [text for text in map(ast.unparse, tree.body) if "= const(" in text.partition("\n")[0]]
            for node in ast.walk(tree):
                is_viper = "micropython.viper" in map(ast.unparse, getattr(node, "decorator_list", []))
                if is_viper and not _needs_runtime(node):
                    functions[module, node.name] = "\n".join([*constants, ast.unparse(node)])
    return functions


def _build_executable(code, argument_count, data):
    """Return an ELF file that calls `code` with the arguments at the start of `data`.

    It stores the result over the first argument, and writes all of `data` to standard output.
    """
    literals = [memory_image.RUNTIME_ADDRESS, memory_image.TABLE_ADDRESS, memory_image.CODE_ADDRESS, len(data)]
    runtime_index, data_index, code_index, size_index = range(len(literals))
    harness = bytearray(struct.pack("<4I", *literals))
    entry_address = xtensa._HARNESS_ADDRESS + len(harness)

    def emit_load_literal(register, index):
        harness.extend(xtensa._encode_word(0x01 | register << 4 | (index - (len(harness) + 3) // 4 & 0xFFFF) << 8))

    for register, index in ((10, runtime_index), (13, data_index), (8, code_index), (3, data_index), (4, size_index)):
        emit_load_literal(register, index)
    harness.extend(xtensa._encode_movi(11, argument_count) + xtensa._encode_movi(12, 0) + xtensa._CALLX8_A8)
    harness.extend(xtensa._STORE_A10_AT_A3)
    for syscall, first_argument in ((xtensa._SYSCALL_WRITE, 1), (xtensa._SYSCALL_EXIT, 0)):
        harness.extend(xtensa._encode_movi(2, syscall) + xtensa._encode_movi(6, first_argument) + xtensa._SYSCALL)
    segments = memory_image.build_segments(SimpleNamespace(table=data, scan_bytes=4, state_bytes=4))
    segments[memory_image.CODE_ADDRESS] = code
    segments[memory_image.STUBS_ADDRESS] = xtensa._assemble_stubs()
    segments[xtensa._HARNESS_ADDRESS] = bytes(harness)
    return xtensa._build_elf(segments, entry_address)


def call_function(source, arguments):
    """Run the one Viper function in `source`, and return its result. It changes the bytearrays among `arguments`."""
    addresses = [memory_image.TABLE_ADDRESS + _BUFFER_STRIDE * (i + 1) for i in range(len(arguments))]
    data = bytearray(_BUFFER_STRIDE * (len(arguments) + 1))  # the argument words, and then the buffers
    for i, argument in enumerate(arguments):
        struct.pack_into("<i", data, 4 * i, argument if isinstance(argument, int) else addresses[i])
        if not isinstance(argument, int):
            data[_BUFFER_STRIDE * (i + 1) : _BUFFER_STRIDE * (i + 1) + len(argument)] = argument
    code = extract_machine_code(compile_mpy(source, "xtensawin"))
    path = Path("function.elf")
    path.write_bytes(_build_executable(code, len(arguments), bytes(data)))
    path.chmod(0o700)
    output = subprocess.check_output(["qemu-xtensa", "-cpu", "dc233c", path])
    for i, argument in enumerate(arguments):
        if isinstance(argument, bytearray):
            argument[:] = output[_BUFFER_STRIDE * (i + 1) :][: len(argument)]
    return struct.unpack_from("<i", output)[0]
