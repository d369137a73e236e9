"""Messages on a serial port: `~`, base64 of the message and its CRC-32, and a line feed.

Base64 never contains Ctrl-C, and a reader resynchronises at the next `~` after any boot output.
"""

from binascii import a2b_base64, crc32

from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..viper import Buffer

START_BYTE = 0x7E
END_BYTE = 0x0A
MAX_DOWNLINK_CHARS = 250  # a node's input ring buffer holds 259 bytes
_CRC_BYTES = const(4)
_BASE64_DIGITS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_BASE64_PADDING = const(0x3D)


@micropython.viper
def get_line_size(message_size: int) -> int:
    """Return the size in bytes of the line of a message, with its start and end bytes."""
    return (message_size + _CRC_BYTES + 2) // 3 * 4 + 2


@micropython.viper
def write_line(target: "Buffer", offset: int, message: "bytes | bytearray") -> None:
    """Write `message` as a line at `offset` in `target`, with no bounds check.

    `b2a_base64` would need four temporary copies, whose collection was a gateway's largest cost after the cipher.
    """
    line = ptr8(target)
    data = ptr8(message)
    digits = ptr8(_BASE64_DIGITS)
    size = int(len(message))
    checksum = int(crc32(message))
    line[offset] = START_BYTE
    start = 0
    while start < size + _CRC_BYTES:
        group = 0
        if start + 3 <= size:
            group = data[start] << 16 | data[start + 1] << 8 | data[start + 2]
        else:  # the message's last bytes, the little-endian CRC, and zeros
            for i in range(start, start + 3):
                group <<= 8
                if i < size:
                    group |= data[i]
                elif i < size + _CRC_BYTES:
                    group |= checksum >> 8 * (i - size) & 255
        line[offset + 1] = digits[group >> 18]
        line[offset + 2] = digits[group >> 12 & 63]
        line[offset + 3] = digits[group >> 6 & 63]
        line[offset + 4] = digits[group & 63]
        offset += 4
        start += 3
    for i in range(start - size - _CRC_BYTES):
        line[offset - i] = _BASE64_PADDING
    line[offset + 1] = END_BYTE


def encode_line(message: "bytes | bytearray") -> bytes:
    """Return `message` as a line, with its start and end bytes."""
    line = bytearray(get_line_size(len(message)))
    write_line(line, 0, message)
    return bytes(line)


def decode_line(text: "bytes | bytearray") -> "bytes | None":
    """Return the message in the `text` between a line's start and end bytes, or None if it is corrupt."""
    try:
        data = a2b_base64(text)  # type: ignore[arg-type,unused-ignore]
    except ValueError:
        return None
    message = data[:-_CRC_BYTES]
    is_valid = len(data) >= _CRC_BYTES and crc32(message).to_bytes(_CRC_BYTES, "little") == data[-_CRC_BYTES:]
    return message if is_valid else None
