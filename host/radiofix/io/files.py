"""Writes output files atomically, and protects files of another type from being overwritten."""

import os
from pathlib import Path

from ..errors import RadiofixError

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def check_output_path(path: Path, magic: bytes, file_type: str, max_magic_offset: int = 0) -> None:
    """Raise RadiofixError unless `path` is missing, empty, or a file of `file_type` that may be replaced.

    A file has that type if `magic` begins within its first `max_magic_offset` bytes.
    """
    if path.is_dir():
        raise RadiofixError(f"{path} is a directory; name a file")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if magic not in file.read(len(magic) + max_magic_offset):
                raise RadiofixError(f"{path} exists and is not {file_type}; choose another name")


def write_atomically(path: Path, data: bytes, private: bool = False) -> None:
    """Write `data` to a temporary file, sync it, and rename it to `path`, creating missing directories.

    A `private` file is accessible only to its owner. Raises OSError, with `path` unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    mode = 0o600 if private else 0o666
    try:
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_formula(text: str) -> str:
    """Return `text` with a leading space if a spreadsheet would run it as a formula. The table reader strips it."""
    return f" {text}" if text.startswith(_FORMULA_PREFIXES) else text
