"""Measures the machine code in a .mpy file, by the layout in MicroPython's docs/reference/mpyfiles.rst."""

import io

_STR, _BYTES, _TUPLE = 5, 6, 10  # constant types; those below _STR have no body
_BYTECODE, _ASSEMBLER = 0, 3


def _read_varint(stream):
    value, byte = 0, 0x80
    while byte & 0x80:
        byte = stream.read(1)[0]
        value = value << 7 | byte & 0x7F
    return value


def _skip_constant(stream):
    kind = stream.read(1)[0]
    if kind == _TUPLE:
        for _ in range(_read_varint(stream)):
            _skip_constant(stream)
    elif kind >= _STR:
        stream.read(_read_varint(stream) + (kind in (_STR, _BYTES)))  # those two end in a NUL


def _count_function_bytes(stream):
    header = _read_varint(stream)
    kind, has_children, size = header & 3, header & 4, header >> 3
    stream.read(size)
    for _ in range(3 if kind == _ASSEMBLER else min(kind, 1)):
        _read_varint(stream)
    child_count = _read_varint(stream) if has_children else 0
    return size * (kind != _BYTECODE) + sum(_count_function_bytes(stream) for _ in range(child_count))


def count_machine_code_bytes(mpy):
    """Return the total size of the native and Viper functions in the file."""
    stream = io.BytesIO(mpy[4:])
    name_count, constant_count = _read_varint(stream), _read_varint(stream)
    for _ in range(name_count):
        if not (size := _read_varint(stream)) & 1:  # an odd value refers to a built-in string
            stream.read(size // 2 + 1)
    for _ in range(constant_count):
        _skip_constant(stream)
    return _count_function_bytes(stream)
