"""A site's secrets: the key that encrypts its frames, and the identity resolving keys (IRKs) of its BLE devices."""

import base64
import hashlib
import re
from pathlib import Path

from ..errors import RadiofixError
from ..io.files import write_atomically

KEY_FILE = "site.key"
KEY_BYTES = 32
IRK_FILE = "devices.key"  # one IRK on each line, in hexadecimal
_IRK_PATTERN = re.compile(r"[0-9a-f]{32}", re.IGNORECASE)
_REDACTED_ID_DIGITS = 12


def read_key(site_directory: Path) -> bytes:
    """Return the site's encryption key. Raises RadiofixError if its file is missing or damaged."""
    path = site_directory / KEY_FILE
    try:
        key = bytes.fromhex(path.read_text(encoding="ascii"))
    except FileNotFoundError:
        raise RadiofixError(f"{path} is missing; copy it from where `radiofix init` made this site") from None
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise RadiofixError(f"{path} is damaged: a key is {2 * KEY_BYTES} hexadecimal digits")
    return key


def redact_irk(device_id: str) -> str:
    """Return `private:` and a hash for an `irk:` id, which contains a secret. Other ids are unchanged."""
    if not device_id.lower().startswith("irk:"):
        return device_id
    digest = hashlib.sha256(b"radiofix device" + device_id.lower().encode()).hexdigest()
    return f"private:{digest[:_REDACTED_ID_DIGITS]}"


def parse_hex_key(text: str) -> bytes | None:
    """Return the 16 bytes that `text` spells in hexadecimal with any separators, or None if it does not."""
    digits = re.sub(r"[\s:-]", "", text)
    return bytes.fromhex(digits) if _IRK_PATTERN.fullmatch(digits) else None


def parse_irk(device_id: str) -> bytes | None:
    """Return the IRK in `device_id`, or None if it is another kind of id. Raises RadiofixError if it is malformed.

    An IRK is `irk:` and hexadecimal, or base64 in the reversed byte order of Apple's keychain.
    """
    device_id = device_id.strip()
    encoded_key = re.sub(r"(?i)^irk:\s*", "", device_id)
    if re.fullmatch(r"[A-Za-z0-9+/]{22}==", encoded_key):
        return base64.b64decode(encoded_key)[::-1]
    if encoded_key == device_id:
        return None
    if not (irk := parse_hex_key(encoded_key)):
        raise RadiofixError("an IRK is 32 hexadecimal digits, or 24 characters of base64")
    return irk


def read_irks(site_directory: Path) -> dict[str, bytes]:
    """Return each stored IRK by its redacted id, which site.toml has. Raises RadiofixError if the file is damaged."""
    path = site_directory / IRK_FILE
    hex_keys = path.read_text(encoding="utf-8-sig", errors="replace").split() if path.exists() else []
    if not all(map(_IRK_PATTERN.fullmatch, hex_keys)):
        raise RadiofixError(f"{path} is damaged: each line is a key of 32 hexadecimal digits")
    return {redact_irk(f"irk:{hex_key}"): bytes.fromhex(hex_key) for hex_key in hex_keys}


def write_irks(site_directory: Path, irks: dict[str, bytes]) -> None:
    """Replace the stored IRKs, in a file that only its owner can read and that git ignores."""
    gitignore_path = site_directory / ".gitignore"
    if not gitignore_path.exists() or IRK_FILE.encode() not in gitignore_path.read_bytes():
        with gitignore_path.open("a", encoding="utf-8") as file:
            file.write(f"\n{IRK_FILE}\n")
    content = "".join(f"{irk.hex()}\n" for irk in irks.values())
    write_atomically(site_directory / IRK_FILE, content.encode(), private=True)
