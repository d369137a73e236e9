"""Runs in a board's raw REPL, without the firmware, and reports the board's version and files."""

import os
import sys

import machine

_DIRECTORY_TYPE = 0x4000
_MAX_READ_BYTES = 4000


def list_paths(directory: str) -> "list[str]":
    """List `directory` recursively. A directory ends in a slash, and follows its contents."""
    paths = []
    for entry in os.ilistdir(directory):  # type: ignore[attr-defined]
        path = (directory + "/" + entry[0]).lstrip("/")
        paths += list_paths(path) + [path + "/"] if entry[1] == _DIRECTORY_TYPE else [path]  # noqa: RUF005
    return paths


def read_head(path: str) -> bytes:
    """Return the start of the file, or no bytes if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_READ_BYTES)
    except OSError:
        return b""


def get_board_info() -> "tuple[object, ...]":
    """Return the fields of the host's BoardInfo."""
    version = tuple(sys.implementation.version[:3])
    build = getattr(sys.implementation, "_build", "")
    return version, build, getattr(sys.implementation, "_mpy", 0), machine.unique_id(), list_paths("")
