"""Reads a model table: a header, sorted anchor ids, the kernel's data and a CRC-32."""

import struct
from binascii import crc32

from ..viper import const, micropython, ptr8

MAGIC = b"RFIX"
FORMAT_VERSION = 1
# magic, version, anchor count, total bytes, state words, state words that persist through deep sleep, bytes per id
HEADER = "<4sHHIIHH"
HEADER_BYTES = const(20)
_CRC_BYTES = const(4)
_SEEK_END = const(2)


class TableError(ValueError):
    """A table is invalid, or does not match its kernel."""


class Table:
    """A validated model table. Raises TableError if `data` is no table, is truncated or corrupt, or is too new."""

    def __init__(self, data: "bytes | bytearray") -> None:
        if data[: len(MAGIC)] != MAGIC[: len(data)]:
            raise TableError("not a radiofix table")
        if len(data) < HEADER_BYTES + _CRC_BYTES:
            raise TableError("table is truncated")
        _, version, anchor_count, size, state_words, persistent_words, id_bytes = struct.unpack_from(HEADER, data)
        if version > FORMAT_VERSION:
            raise TableError("table has a newer format version (%d); upgrade radiofix" % version)
        if len(data) < size:
            raise TableError("table is truncated: %d of %d bytes" % (len(data), size))
        checksum = crc32(memoryview(data)[:-_CRC_BYTES])
        if len(data) > size or checksum != struct.unpack_from("<I", data, len(data) - _CRC_BYTES)[0]:
            raise TableError("table is corrupt: wrong checksum")
        self.data = data
        self.model_id: int = checksum & 0x3FFFFFFF  # stays a small integer on a 32-bit chip
        self.anchor_count: int = anchor_count
        self.state_words: int = state_words
        self.persistent_words: int = persistent_words
        self.id_bytes: int = id_bytes

    @micropython.viper
    def find_anchor(self, buffer: object, start: int, length: int) -> int:
        """Return the index of the anchor whose id is buffer[start:start + length], or -1.

        It is a binary search of the zero-padded ids, and allocates nothing.
        """
        data = ptr8(self.data)
        key = ptr8(buffer)
        id_bytes = int(self.id_bytes)
        low = 0
        high = int(self.anchor_count) if length <= id_bytes else 0
        while low < high:
            middle = (low + high) >> 1
            offset = HEADER_BYTES + middle * id_bytes
            difference = i = 0
            while difference == 0 and i < id_bytes:
                difference = (key[start + i] if i < length else 0) - data[offset + i]
                i += 1
            if difference == 0:
                return middle
            if difference < 0:
                high = middle
            else:
                low = middle + 1
        return -1


def read_table(path: str) -> Table:
    """Read the table in the file `path`. Raises TableError if it is invalid."""
    with open(path, "rb") as file:
        data = bytearray(file.seek(0, _SEEK_END))  # one allocation, word-aligned as the kernel requires
        file.seek(0)
        file.readinto(data)
    return Table(data)
