"""Mounts the firmware archive as a file system, and imports modules from it.

The build makes this module part of the package's `__init__`. Only flashing replaces it, so the names that an archive
imports from it are frozen; `radiofix_codegen.firmware.boot_interface` lists them.
"""

import io
import json
import sys

from .viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

POINTER = "firmware"  # frozen name: the file that names the active archive, and any that is pending verification
LARGEST = const(16384)  # frozen name: a module's size in bytes is below this
_INDEX_OFFSET = const(35)  # an archive starts with a SHA-256, a zero byte and the size of the index (u16)
_MOUNT_POINT = "/.fw"
_S_IFDIR = const(0x4000)
_S_IFREG = const(0x8000)
_STAT_FIELD_COUNT = const(10)
_ENOENT = const(2)
_archive: "Archive | None" = None


class Archive:
    """A read-only VFS in one file. littlefs takes five times as long to find a module as MicroPython takes to load it.

    The index is a JSON object. A file's entry is its offset * LARGEST + its size, and a directory's is 0.
    The names `Archive`, `file` and `index` are frozen; MicroPython's VFS interface dictates the other methods' names.
    """

    def __init__(self, path: str) -> None:
        self.file = open(path, "rb")  # noqa: SIM115
        self._index_size = int.from_bytes(self.file.read(_INDEX_OFFSET)[-2:], "little")
        self.entries: "dict[str, int] | None" = None

    def index(self) -> "dict[str, int]":
        """Return the index, reading it from the file if it is not cached. The name is frozen."""
        if not self.entries:
            self.file.seek(_INDEX_OFFSET)
            self.entries = json.loads(self.file.read(self._index_size))
        return self.entries  # type: ignore[return-value,unused-ignore]

    def mount(self, _read_only: bool, _format: bool) -> None:
        """Accept the mount; there is nothing to prepare."""

    def ilistdir(self, _path: str) -> "Iterator[tuple[str, int, int]]":
        """Return an empty listing, since importing needs none."""
        return iter(())

    def stat(self, path: str) -> "tuple[int, ...]":
        """Return a stat result in which only the mode is valid. Raises OSError if `path` does not exist."""
        if path not in self.index():
            raise OSError(_ENOENT)
        return (_S_IFREG if self.index()[path] else _S_IFDIR,) * _STAT_FIELD_COUNT

    def open(self, path: str, _mode: str) -> "io.BytesIO":
        """Return a stream of the contents of the file `path`."""
        offset, size = divmod(self.index()[path], LARGEST)
        self.file.seek(_INDEX_OFFSET + self._index_size + offset)
        return io.BytesIO(self.file.read(size))


def load(name: str) -> "Any":
    """Import and return the firmware module with the flat name `name`. The function's name is frozen.

    Flash is removed from `sys.path` meanwhile: searching it for each built-in module would double the start-up time.
    """
    name = "radiofix_node." + name
    if name in sys.modules:
        return sys.modules[name]
    original_path = sys.path[:]
    sys.path[:] = [directory for directory in original_path if directory not in ("", "/lib")]
    try:
        return __import__(name, None, None, ["*"])
    finally:
        sys.path[:] = original_path


def forget_index() -> None:
    """Free the archive's cached index (2 KB); the next import reads it again. The function's name is frozen."""
    if _archive:
        _archive.entries = None


def mount_archive(path: str) -> str:
    """Mount the archive in the file `path`, and return the directory at which its modules appear."""
    import vfs

    global _archive
    _archive = Archive(path)
    vfs.mount(_archive, _MOUNT_POINT)
    return _MOUNT_POINT
