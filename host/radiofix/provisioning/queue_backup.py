"""Preserves a tag's flash queue of undelivered fixes across the flash erase that installing MicroPython needs."""

from collections.abc import Iterable
from pathlib import Path

from radiofix_node.hal import storage

from ..io.files import write_atomically
from .repl import Repl

_BACKUP_DIRECTORY = "queue-backup"
_READ_CHUNK_BYTES = 1024


def is_queue_path(path: str) -> bool:
    """Return whether a path on a board is the queue's directory or one of its segment files."""
    directory, _, name = path.partition("/")
    return directory == storage.QUEUE and path != storage.QUEUE and (not name or name.isdecimal())


def save_queue(repl: Repl, board_paths: Iterable[str], data_directory: Path, node: int) -> None:
    """Copy the segment files among `board_paths` to the host, where they stay until `restore_queue` has run."""
    for path in board_paths:
        if is_queue_path(path) and not path.endswith("/"):
            target = data_directory / _BACKUP_DIRECTORY / str(node) / Path(path).name
            write_atomically(target, bytes(repl.fs_readfile(path, chunk_size=_READ_CHUNK_BYTES)), private=True)


def restore_queue(repl: Repl, data_directory: Path, node: int) -> None:
    """Move any saved segment files of tag `node` back to the board, without replacing one that it holds."""
    directory = data_directory / _BACKUP_DIRECTORY / str(node)
    for source in sorted(directory.glob("[0-9]*"), key=lambda path: (len(path.name), path.name)):
        index = int(source.name)
        while repl.fs_exists(f"{storage.QUEUE}/{index}"):
            index += 1
        repl.write_file(f"{storage.QUEUE}/{index}", source.read_bytes())
        source.unlink()
