"""An archive's first module. It makes the flashed loader stream each later module, and starts the node.

The loader itself reads a whole module into RAM, which limits its size to `LARGEST` and fragments the heap.
It also parses the whole index, which takes 3 KB of heap; this module searches the index's text instead.
"""

import gc
import io

from ..loader import LARGEST, Archive, forget_index
from ..viper import const

_INDEX_SIZE_OFFSET = const(33)  # after an archive's SHA-256 and a zero byte
_INDEX_SIZE_BYTES = const(2)
HEAP_MODE = "heap mode placeholder"  # the build replaces this by "packed" or "normal"
_COLLECTION_BYTES = const(12_000)  # the heap must hold a tag (35 KB), this much garbage, and a kernel (11 KB)
_PACKED_COLLECTION_BYTES = const(2500)
_MAX_READ_BYTES = const(255)  # the largest buffer that MicroPython's importer accepts
_S_IFREG = const(0x8000)
_STAT_FIELD_COUNT = const(10)
_ENOENT = const(2)


def _find_module(archive: Archive, path: str) -> int:
    """Return the offset of the module `path` in the archive's file. Raises OSError if there is no such module."""
    if path.endswith(".mpy"):  # the importer first tries a directory and a source file
        file = archive.file
        file.seek(_INDEX_SIZE_OFFSET)
        index = file.read(int.from_bytes(file.read(_INDEX_SIZE_BYTES), "little"))
        key = ('"%s":' % path).encode()
        if (start := index.find(key)) >= 0:
            entry = int(index[start + len(key) : index.find(b",", start)])  # for the last, -1 excludes the brace
            return _INDEX_SIZE_OFFSET + _INDEX_SIZE_BYTES + len(index) + entry // LARGEST
    raise OSError(_ENOENT)


def _stat_module(archive: Archive, path: str) -> "tuple[int, ...]":
    _find_module(archive, path)
    return (_S_IFREG,) * _STAT_FIELD_COUNT


class _ModuleStream(io.IOBase):
    """The archive's file, positioned at the module `path`. The importer stops reading at the module's end."""

    def __init__(self, archive: Archive, path: str) -> None:
        archive.file.seek(_find_module(archive, path))
        self.readinto = archive.file.readinto

    def ioctl(self, _request: int, _argument: int) -> int:
        """Answer the importer's request for a buffer size. Its other request, to close the file, is ignored."""
        return _MAX_READ_BYTES


def run() -> None:
    """Run the node's role. The function's name is frozen."""
    from . import startup

    startup.run()


# Collections during the start pack what stays, and so leave one free block for a table. BLE fails once Python's heap
# has grown, so a node that uses it spends more time on them. They end once the role has started.
gc.threshold(_PACKED_COLLECTION_BYTES if HEAP_MODE == "packed" else _COLLECTION_BYTES)
Archive.open = lambda archive, path, _mode: _ModuleStream(archive, path)  # type: ignore[assignment,method-assign]
Archive.stat = _stat_module  # type: ignore[assignment,method-assign]
forget_index()
