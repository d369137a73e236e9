"""The memory map of a kernel in an emulator, with the few structures of MicroPython's runtime that it reads."""

import struct

from radiofix_node.positioning.model_table import Table

from ..generate import Program
from ..mpy import compile_mpy, extract_machine_code

CODE_ADDRESS = 0x100000
STUBS_ADDRESS = 0x200000  # a stub of STUB_BYTES for each slot of mp_fun_table, the table of runtime functions
RUNTIME_ADDRESS = 0x300000
SCAN_ADDRESS = 0x310000
STATE_ADDRESS = 0x320000
TABLE_ADDRESS = 0x400000
ARGUMENTS_ADDRESS = RUNTIME_ADDRESS + 0x40  # the words table, elapsed_ms, scan and state
ELAPSED_MS_ADDRESS = ARGUMENTS_ADDRESS + 4
ARGUMENT_COUNT = 4
STUB_BYTES = 32
SLOT_COUNT = 96
# The slots of the only runtime functions that a kernel may call.
FROM_OBJECT_SLOT = 3
TO_OBJECT_SLOT = 4
FLOOR_DIVIDE_SLOT = 46
FLOOR_DIVIDE_ADDRESS = STUBS_ADDRESS + FLOOR_DIVIDE_SLOT * STUB_BYTES
# Entering Viper from Python took 1,446 RV32 instructions with seven arguments and 1,564 with eight.
CALL_INSTRUCTIONS = 1446 - (7 - ARGUMENT_COUNT) * (1564 - 1446)
# An allowance for the body of mp_small_int_floor_divide, which is two sign tests and a division.
DIVIDE_INSTRUCTIONS = 12


def build_code(program: Program, march: str) -> tuple[bytes, int]:
    """Return the segment at CODE_ADDRESS for the architecture `march`, and the odometry kernel's address in it."""
    code = extract_machine_code(compile_mpy(program.source, march))
    code += bytes(-len(code) % 4)
    odometry_address = CODE_ADDRESS + len(code)
    if program.odometry_source:
        code += extract_machine_code(compile_mpy(program.odometry_source, march))
    return code, odometry_address


def get_odometry_word_address(program: Program, index: int) -> int:
    """Return the address of a word of the odometry kernel's interface."""
    return STATE_ADDRESS + 4 * (Table(program.table).state_words + index)


def build_segments(program: Program) -> dict[int, bytes]:
    """Return the data segments by address.

    The function object is at RUNTIME_ADDRESS. It points to a module context, that to an object table, and the first
    object to mp_fun_table.
    """
    context_offset, objects_offset, functions_offset = 0x10, 0x20, 0x100
    runtime = bytearray(functions_offset)
    struct.pack_into("<I", runtime, 4, RUNTIME_ADDRESS + context_offset)
    struct.pack_into("<I", runtime, context_offset + 12, RUNTIME_ADDRESS + objects_offset)
    struct.pack_into("<I", runtime, objects_offset, RUNTIME_ADDRESS + functions_offset)
    struct.pack_into("<4I", runtime, ARGUMENTS_ADDRESS - RUNTIME_ADDRESS, TABLE_ADDRESS, 0, SCAN_ADDRESS, STATE_ADDRESS)
    runtime += struct.pack(f"<{SLOT_COUNT}I", *(STUBS_ADDRESS + slot * STUB_BYTES for slot in range(SLOT_COUNT)))
    return {
        RUNTIME_ADDRESS: bytes(runtime),
        SCAN_ADDRESS: bytes(program.scan_bytes),
        STATE_ADDRESS: bytes(program.state_bytes),
        TABLE_ADDRESS: program.table,
    }


def build_stubs(code_by_slot: dict[int, bytes]) -> bytes:
    """Return the segment at STUBS_ADDRESS. The other slots hold zeros, an illegal instruction on both chips."""
    return b"".join(code_by_slot.get(slot, b"").ljust(STUB_BYTES, b"\0") for slot in range(SLOT_COUNT))
