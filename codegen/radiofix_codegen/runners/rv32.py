"""Runs the ESP32-C3's machine code in Unicorn, and counts its instructions."""

import struct
from collections.abc import Sequence

from unicorn import UC_ARCH_RISCV, UC_HOOK_BLOCK, UC_HOOK_CODE, UC_MODE_RISCV32, Uc, UcError
from unicorn.riscv_const import UC_RISCV_REG_A0, UC_RISCV_REG_A1, UC_RISCV_REG_RA, UC_RISCV_REG_SP

from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import FIX_WORDS

from ..errors import RadiofixError
from ..generate import Program
from ..model.model_types import Array
from . import memory_image
from .batch import Batch
from .memory_image import CODE_ADDRESS

_RETURN_INSTRUCTION = b"\x82\x80"  # c.ret
_STACK_ADDRESS = 0x80000
_STACK_BYTES = 0x4000
_EXIT_ADDRESS = 0x1000  # the return address of a call, where emulation stops
_PAGE_BYTES = 4096


def _to_signed(word: int) -> int:
    """Return the unsigned 32-bit `word` as a two's complement integer."""
    return (word ^ 2**31) - 2**31


class Rv32Emulator:
    """An RV32 core without an operating system, with `code` at CODE_ADDRESS and the data `segments` by address.

    With `counting`, `instruction_count` holds the number of instructions of `code` that the last call executed.
    """

    def __init__(self, code: bytes, segments: dict[int, bytes], counting: bool) -> None:
        self.core = Uc(UC_ARCH_RISCV, UC_MODE_RISCV32)
        self.instruction_count = 0
        self._code = code
        self._block_instruction_counts: dict[tuple[int, int], int] = {}
        fixed_segments = {CODE_ADDRESS: code, _STACK_ADDRESS: bytes(_STACK_BYTES), _EXIT_ADDRESS: _RETURN_INSTRUCTION}
        for address, data in (segments | fixed_segments).items():
            self.core.mem_map(address, len(data) + -len(data) % _PAGE_BYTES)
            self.core.mem_write(address, data)
        if counting:
            self.core.hook_add(UC_HOOK_BLOCK, self._count_block, begin=CODE_ADDRESS, end=CODE_ADDRESS + len(code) - 1)

    def _count_block(self, _core: Uc, address: int, size: int, _data: object) -> None:
        """Add the instructions of a basic block, which is decoded on its first execution."""
        if (address, size) not in self._block_instruction_counts:
            offset = address - CODE_ADDRESS
            end_offset = offset + size
            count = 0
            while offset < end_offset:
                offset += 4 if self._code[offset] & 3 == 3 else 2  # other low bits mark a compressed instruction
                count += 1
            self._block_instruction_counts[address, size] = count
        self.instruction_count += self._block_instruction_counts[address, size]

    def call(self, entry_address: int, arguments: Sequence[int]) -> int:
        """Call a function with up to eight integers, and return its signed result. Raises RadiofixError on a fault."""
        self.instruction_count = 0
        for index, value in enumerate(arguments):
            self.core.reg_write(UC_RISCV_REG_A0 + index, value)
        self.core.reg_write(UC_RISCV_REG_SP, _STACK_ADDRESS + _STACK_BYTES)
        self.core.reg_write(UC_RISCV_REG_RA, _EXIT_ADDRESS)
        try:
            self.core.emu_start(entry_address, _EXIT_ADDRESS)
        except UcError as error:
            raise RadiofixError(f"the RV32 code faulted: {error}") from error
        return _to_signed(self.core.reg_read(UC_RISCV_REG_A0))


def run_batch(program: Program, batch: Batch, counts: list[int] | None = None) -> Array:
    """Return the results, (scans, RESULT_WORDS), and append each fix's instruction count to `counts`, if given."""
    slots = (memory_image.FROM_OBJECT_SLOT, memory_image.TO_OBJECT_SLOT, memory_image.FLOOR_DIVIDE_SLOT)
    segments = memory_image.build_segments(program)
    segments[memory_image.STUBS_ADDRESS] = memory_image.build_stubs(dict.fromkeys(slots, _RETURN_INSTRUCTION))
    code, odometry_address = memory_image.build_code(program, "rv32imc")
    emulator = Rv32Emulator(code, segments, counting=counts is not None)

    def emulate_floor_divide(core: Uc, *_: object) -> None:
        quotient = _to_signed(core.reg_read(UC_RISCV_REG_A0)) // _to_signed(core.reg_read(UC_RISCV_REG_A1))
        core.reg_write(UC_RISCV_REG_A0, quotient & 0xFFFFFFFF)
        emulator.instruction_count += memory_image.DIVIDE_INSTRUCTIONS

    divide_address = memory_image.FLOOR_DIVIDE_ADDRESS
    emulator.core.hook_add(UC_HOOK_CODE, emulate_floor_divide, begin=divide_address, end=divide_address)
    # MicroPython's calling convention: the function object, the positional and keyword counts, and the arguments.
    arguments = (memory_image.RUNTIME_ADDRESS, memory_image.ARGUMENT_COUNT, 0, memory_image.ARGUMENTS_ADDRESS)
    output = bytearray()
    input_address = memory_image.get_odometry_word_address(program, odometry.KIND)
    output_address = input_address + 4 * odometry.USAGE
    for inputs, (elapsed_ms, scan) in zip(batch.encode_odometry(odometry.BIAS), batch.encode_scans(), strict=True):
        emulator.core.mem_write(memory_image.SCAN_ADDRESS, scan)
        emulator.core.mem_write(memory_image.ELAPSED_MS_ADDRESS, struct.pack("<i", elapsed_ms))
        status = emulator.call(CODE_ADDRESS, arguments)
        instruction_count = emulator.instruction_count + memory_image.CALL_INSTRUCTIONS
        if inputs:
            emulator.core.mem_write(input_address, inputs + struct.pack("<i", status))  # UNAIDED_STATUS follows them
            status = emulator.call(odometry_address, arguments)
            instruction_count += emulator.instruction_count + memory_image.CALL_INSTRUCTIONS
        output += emulator.core.mem_read(memory_image.STATE_ADDRESS, 4 * FIX_WORDS) + struct.pack("<i", status)
        if inputs:
            output += emulator.core.mem_read(output_address, 4 * odometry.OUTPUT_WORD_COUNT)
        if counts is not None:
            counts.append(instruction_count)
    return batch.decode_results(bytes(output))
