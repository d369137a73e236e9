"""Converts an anchor's name to its id in a model table."""

from binascii import unhexlify
from hashlib import sha256

from ..viper import const

MAX_ID_BYTES = const(20)
ID_SEPARATORS = ":.-_ "  # ignored in a hexadecimal id
# In digits: a MAC address, an Eddystone namespace and instance, or an iBeacon UUID, major and minor.
_HEX_LENGTHS = (12, 32, 40)
_HASHED_ID_BYTES = const(8)


def is_hex_id(text: str) -> bool:
    """Return whether `text`, in lower case and without separators, is a hexadecimal id."""
    return len(text) in _HEX_LENGTHS and not text.strip("0123456789abcdef")


def normalize_name(name: str) -> str:
    """Return `name` stripped and in lower case, and without separators if it is a hexadecimal id."""
    name = digits = name.strip().lower()
    for separator in ID_SEPARATORS:
        digits = digits.replace(separator, "")
    return digits if is_hex_id(digits) else name


def encode_anchor_id(name: str) -> bytes:
    """Return the bytes of a hexadecimal id, else the normalised name in UTF-8, or its hash if that is too long."""
    name = normalize_name(name)
    if is_hex_id(name):
        return unhexlify(name)
    data = name.encode()
    return data if len(data) <= MAX_ID_BYTES else sha256(data).digest()[:_HASHED_ID_BYTES]
