"""Runs the ESP32's machine code under qemu-xtensa, and counts its instructions.

No package has an assembler for this core, so the test harness around the kernel is encoded here.
None of it goes to a node.
"""

import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import FIX_WORDS

from ..errors import RadiofixError
from ..generate import Program
from ..model.model_types import Array
from . import memory_image
from .batch import Batch

_HARNESS_ADDRESS = 0x210000
_STATUS_ADDRESS = memory_image.RUNTIME_ADDRESS + 0x80
_SYSCALL_READ, _SYSCALL_WRITE, _SYSCALL_EXIT = 12, 13, 118  # Linux on Xtensa
_PAGE_BYTES = 4096
_TRACE_LINE = re.compile(rb"Trace [^/]*/(\w+)")  # the group is the program counter


def _encode_word(word: int) -> bytes:
    return word.to_bytes(3, "little")


def _encode_movi(register: int, value: int) -> bytes:
    return _encode_word(0xA002 | register << 4 | value & 0xF00 | (value & 0xFF) << 16)


def _encode_rrr(opcode: int, result: int, left: int, right: int) -> bytes:
    """Encode an instruction with three register operands."""
    return _encode_word(opcode << 16 | result << 12 | left << 8 | right << 4)


def _encode_branch(opcode: int, register: int, skipped_bytes: int) -> bytes:
    """Encode beqz or bgez. The offset counts from four bytes past the instruction's start."""
    return _encode_word(opcode | register << 8 | (skipped_bytes - 1 & 0xFFF) << 12)


_BEQZ, _BGEZ, _REMS, _QUOS, _XOR = 0x16, 0xD6, 0xF2, 0xD2, 0x30  # opcodes
_ENTRY = _encode_word(0x004136)
_RETW = b"\x1d\xf0"
_SYSCALL = _encode_word(0x005000)
_CALLX8_A8 = _encode_word(0x0008E0)
_DECREMENT_A2 = _encode_word(0xFFC222)
_STORE_A10_AT_A3 = _encode_word(0x0063A2)


def _assemble_stubs() -> bytes:
    """Assemble the runtime functions. The two conversions return their argument."""
    # quos truncates, so the quotient is decremented if the remainder is not zero and differs from the divisor in sign.
    floor_divide = _encode_rrr(_REMS, 4, 2, 3) + _encode_rrr(_QUOS, 2, 2, 3) + _encode_branch(_BEQZ, 4, 9)
    floor_divide += _encode_rrr(_XOR, 4, 4, 3) + _encode_branch(_BGEZ, 4, 3) + _DECREMENT_A2
    code_by_slot = {
        memory_image.FROM_OBJECT_SLOT: _ENTRY + _RETW,
        memory_image.TO_OBJECT_SLOT: _ENTRY + _RETW,
        memory_image.FLOOR_DIVIDE_SLOT: _ENTRY + floor_divide + _RETW,
    }
    return memory_image.build_stubs(code_by_slot)


def _assemble_harness(program: Program, odometry_address: int | None) -> tuple[bytes, int]:
    """Assemble a loop that reads an elapsed time and a scan from stdin, calls the kernel and writes the result.

    With `odometry_address`, it also reads the odometry's inputs, calls that kernel and writes its outputs.
    Return the code and its entry address.
    """
    scan_bytes = program.scan_bytes
    input_address, unaided_status_address, output_address = (
        memory_image.get_odometry_word_address(program, index)
        for index in (odometry.KIND, odometry.UNAIDED_STATUS, odometry.USAGE)
    )
    input_bytes, output_bytes = 4 * odometry.INPUT_WORD_COUNT, 4 * odometry.OUTPUT_WORD_COUNT
    literals = [
        memory_image.ELAPSED_MS_ADDRESS,
        memory_image.SCAN_ADDRESS,
        scan_bytes,
        memory_image.RUNTIME_ADDRESS,
        memory_image.ARGUMENTS_ADDRESS,
        memory_image.CODE_ADDRESS,
        _STATUS_ADDRESS,
        memory_image.STATE_ADDRESS,
        4,
        4 * FIX_WORDS,
    ]
    if odometry_address:
        literals += [odometry_address, input_address, unaided_status_address, output_address, input_bytes, output_bytes]
    code = bytearray(struct.pack(f"<{len(literals)}I", *literals))
    entry_offset = len(code)

    def emit_load_literal(register: int, value: int) -> None:
        word_offset = literals.index(value) - (len(code) + 3) // 4
        code.extend(_encode_word(0x01 | register << 4 | (word_offset & 0xFFFF) << 8))  # l32r

    def emit_io_syscall(syscall: int, address: int, size: int) -> None:
        file_descriptor = 1 if syscall == _SYSCALL_WRITE else 0
        emit_load_literal(3, address)
        emit_load_literal(4, size)
        code.extend(_encode_movi(2, syscall) + _encode_movi(6, file_descriptor) + _SYSCALL)

    def emit_kernel_call(address: int, status_address: int) -> None:
        # a10 to a13 are MicroPython's calling convention: the function object, two argument counts and the arguments.
        emit_load_literal(10, memory_image.RUNTIME_ADDRESS)
        emit_load_literal(13, memory_image.ARGUMENTS_ADDRESS)
        emit_load_literal(8, address)
        code.extend(_encode_movi(11, memory_image.ARGUMENT_COUNT) + _encode_movi(12, 0) + _CALLX8_A8)
        emit_load_literal(3, status_address)
        code.extend(_STORE_A10_AT_A3)

    emit_io_syscall(_SYSCALL_READ, memory_image.ELAPSED_MS_ADDRESS, 4)
    exit_code = _encode_movi(2, _SYSCALL_EXIT) + _encode_movi(6, 0) + _SYSCALL
    code += _DECREMENT_A2 + _encode_branch(_BGEZ, 2, len(exit_code)) + exit_code  # exit at the end of the input
    emit_io_syscall(_SYSCALL_READ, memory_image.SCAN_ADDRESS, scan_bytes)
    if odometry_address:
        emit_io_syscall(_SYSCALL_READ, input_address, input_bytes)
        emit_kernel_call(memory_image.CODE_ADDRESS, unaided_status_address)
    emit_kernel_call(odometry_address or memory_image.CODE_ADDRESS, _STATUS_ADDRESS)
    emit_io_syscall(_SYSCALL_WRITE, memory_image.STATE_ADDRESS, 4 * FIX_WORDS)
    emit_io_syscall(_SYSCALL_WRITE, _STATUS_ADDRESS, 4)
    if odometry_address:
        emit_io_syscall(_SYSCALL_WRITE, output_address, output_bytes)
    code += _encode_word(0x06 | (entry_offset - len(code) - 4 & 0x3FFFF) << 6)  # j to the entry
    return bytes(code), _HARNESS_ADDRESS + entry_offset


def _build_elf(segments: dict[int, bytes], entry_address: int) -> bytes:
    """Build a 32-bit little-endian ELF executable. Segments below RUNTIME_ADDRESS are code; the others are writable."""
    et_exec, em_xtensa, pt_load = 2, 94, 1
    file_header_bytes, program_header_bytes = 52, 32
    read_execute, read_write = 5, 6
    header = b"\x7fELF\1\1\1".ljust(16, b"\0")
    header += struct.pack("<HHIIIII", et_exec, em_xtensa, 1, entry_address, file_header_bytes, 0, 0x300)
    header += struct.pack("<6H", file_header_bytes, program_header_bytes, len(segments), 0, 0, 0)
    body = b""
    for address, data in sorted(segments.items()):
        flags = read_execute if address < memory_image.RUNTIME_ADDRESS else read_write
        file_offset = _PAGE_BYTES + len(body)
        header += struct.pack("<8I", pt_load, file_offset, address, address, len(data), len(data), flags, _PAGE_BYTES)
        body += data + bytes(-len(data) % _PAGE_BYTES)
    return header.ljust(_PAGE_BYTES, b"\0") + body


def _count_instructions(trace_path: Path, odometry_address: int) -> list[int]:
    """Return the instruction count of each fix in QEMU's execution trace."""
    counts: list[int] = []
    previous_address = 0
    with trace_path.open("rb") as lines:
        for match in filter(None, map(_TRACE_LINE.match, lines)):
            address = int(match[1], 16)
            if address == previous_address:  # retried after a register window was spilled
                continue
            previous_address = address
            if address == memory_image.CODE_ADDRESS:
                counts.append(memory_image.CALL_INSTRUCTIONS)
            elif address == odometry_address:
                counts[-1] += memory_image.CALL_INSTRUCTIONS
            if address < memory_image.STUBS_ADDRESS:
                counts[-1] += 1
            elif address == memory_image.FLOOR_DIVIDE_ADDRESS:
                counts[-1] += memory_image.DIVIDE_INSTRUCTIONS
    return counts


def run_batch(program: Program, batch: Batch, counts: list[int] | None = None) -> Array:
    """Return the results, (scans, RESULT_WORDS), and append each fix's instruction count to `counts`, if given.

    Raises RadiofixError if qemu-xtensa is missing or the code faults.
    """
    qemu = shutil.which("qemu-xtensa")
    if not qemu:
        raise RadiofixError("qemu-xtensa is not on PATH; install the qemu-user package")
    code, odometry_address = memory_image.build_code(program, "xtensawin")
    harness, entry_address = _assemble_harness(program, None if batch.odometry_inputs is None else odometry_address)
    segments = memory_image.build_segments(program) | {
        memory_image.CODE_ADDRESS: code,
        memory_image.STUBS_ADDRESS: _assemble_stubs(),
        _HARNESS_ADDRESS: harness,
    }
    with tempfile.TemporaryDirectory() as directory:
        executable_path = Path(directory, "kernel")
        executable_path.write_bytes(_build_elf(segments, entry_address))
        executable_path.chmod(0o700)
        scans_path = Path(directory, "scans")  # a file, since a read from a pipe may return part of a scan
        with scans_path.open("wb") as file:
            records = zip(batch.encode_scans(), batch.encode_odometry(odometry.BIAS), strict=True)
            for (elapsed_ms, scan), inputs in records:
                file.write(struct.pack("<i", elapsed_ms) + scan.ljust(program.scan_bytes, b"\0") + inputs)
        trace_path = Path(directory, "trace")
        command = [qemu, "-cpu", "dc233c"]
        if counts is not None:
            usage = subprocess.run([qemu, "-h"], capture_output=True).stdout
            step_option = "-one-insn-per-tb" if b"one-insn-per-tb" in usage else "-singlestep"  # renamed in QEMU 8.1
            command += [step_option, "-d", "exec,nochain", "-D", str(trace_path)]
        with scans_path.open("rb") as file:
            result = subprocess.run([*command, executable_path], stdin=file, capture_output=True, cwd=directory)
        if result.returncode or len(result.stdout) != 4 * batch.result_word_count * len(batch):
            raise RadiofixError(f"the Xtensa code faulted: {' '.join(result.stderr.decode().split())[-200:]}")
        if counts is not None:
            counts += _count_instructions(trace_path, odometry_address)
    return batch.decode_results(result.stdout)
