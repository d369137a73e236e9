"""The firmware's Viper functions that need no runtime give the same results as an ESP32's machine code."""

import copy
import importlib
import random

import pytest

from support.commands import require_program
from support.xtensa_functions import call_function, find_runtime_free_functions

_IBEACON = b"\x02\x01\x06\x1a\xff\x4c\x00\x02\x15" + bytes(range(21))
_EDDYSTONE = b"\x03\x03\xaa\xfe\x17\x16\xaa\xfe\x00\xee" + bytes(range(18))
_FRAME = b"\x1b\xff\xff\xff" + bytes(range(24))
_NOISE = random.Random(0).randbytes(64)
_PAYLOADS = [_IBEACON, _IBEACON[:-1], _EDDYSTONE, _FRAME, _NOISE[:31], b""]
ARGUMENTS_BY_FUNCTION = {
    ("network.backlog", "_write_varint"): [
        (bytearray(8), 1, value) for value in (0, 63, 64, -64, -65, 8192, 2**30, -(2**31), 2**31 - 1)
    ],
    ("protocol.frame_encryption", "copy_bytes"): [
        (bytearray(64), target_offset, _NOISE, source_offset, size)
        for target_offset, source_offset, size in ((0, 0, 0), (0, 0, 64), (3, 1, 30), (62, 5, 2))
    ],
    ("scanning.advertisements", "find_id"): [(payload, len(payload)) for payload in _PAYLOADS],
    ("protocol.serial_framing", "get_line_size"): [(size,) for size in (0, 1, 2, 3, 250)],
}


@pytest.fixture(scope="module")
def sources():
    require_program("qemu-xtensa", "qemu-user")
    return find_runtime_free_functions()


def test_every_runtime_free_function_has_arguments(sources):
    assert sources.keys() == ARGUMENTS_BY_FUNCTION.keys()


@pytest.mark.parametrize(("module", "name"), ARGUMENTS_BY_FUNCTION)
def test_xtensa_code_matches_cpython(sources, module, name):
    function = getattr(importlib.import_module(f"radiofix_node.{module}"), name)
    for arguments in ARGUMENTS_BY_FUNCTION[module, name]:
        xtensa_arguments, cpython_arguments = copy.deepcopy(arguments), copy.deepcopy(arguments)
        result = call_function(sources[module, name], xtensa_arguments)
        expected = function(*cpython_arguments)
        assert expected is None or result == expected, arguments
        assert xtensa_arguments == cpython_arguments
