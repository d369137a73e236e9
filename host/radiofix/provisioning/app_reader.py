"""Reads and validates the file or the directory that `--app` names."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from radiofix_codegen.mpy import ARCHITECTURES
from radiofix_node.hal import storage
from radiofix_node.loader import POINTER

from ..errors import RadiofixError
from ..io.text import decode_text
from ..log.fix_log import LOG_FILE
from ..site.keys import IRK_FILE, KEY_FILE
from .app_bundle import App, build_app_files
from .app_imports import check_imports

# An update stores the app twice, in the 512 KB that the flash queue leaves free. A file takes whole blocks of 4 KB.
MAX_APP_BYTES = 128_000
MAX_APP_FILES = 48
_MAX_PATH_BYTES = 80  # a crash's file name, the app's name and its version must fit one status message
_MAX_LABEL_BYTES = 32
_ENTRY_FILE = f"{storage.APP_ENTRY_MODULE}.py"
# What the firmware opens in a node's root directory. A data file of such a name would be opened in its place.
_NODE_ROOT_NAMES = {
    *("a", "b", POINTER, storage.ARCHIVE, storage.OTHER_ARCHIVE, storage.IDENTITY, storage.CURRENT_RELEASE),
    *(storage.INCOMING, storage.STAGED, storage.VERIFYING, storage.REJECTION, storage.BOOT_COUNT, storage.ERA),
    *(storage.RTC_OVERFLOW, storage.PARTIAL, storage.DIAGNOSTICS, storage.QUEUE),
}


def _is_excluded(path: Path) -> bool:
    """Return whether `path` is hidden, a cache, or a site's key or log, a backup of one or a link to one."""
    is_private = any(name.startswith((KEY_FILE, IRK_FILE, LOG_FILE)) for name in (path.name, path.resolve().name))
    return is_private or path.name.startswith(".") or path.name == "__pycache__"


def _find_files(directory: Path, prefix: str = "") -> Iterator[str]:
    """Yield the relative path of each of the app's files in `directory`, after `prefix`. Links are followed."""
    for path in sorted(directory.iterdir()):
        relative_path = prefix + path.name
        if _is_excluded(path):
            continue
        if not relative_path.isprintable() or '"' in relative_path or len(relative_path.encode()) > _MAX_PATH_BYTES:
            raise RadiofixError(
                f"{str(path)!r}: an app's path has at most {_MAX_PATH_BYTES} bytes, and no quote or control character"
            )
        if path.is_dir():
            yield from _find_files(path, f"{relative_path}/")
        elif path.is_file():
            yield relative_path


def _check_size(app_path: Path, paths: list[Path]) -> None:
    sizes = {path: path.stat().st_size for path in paths}
    if len(paths) > MAX_APP_FILES:
        raise RadiofixError(f"{app_path} has {len(paths):,} files; the limit of an app is {MAX_APP_FILES}")
    if (total_bytes := sum(sizes.values())) > MAX_APP_BYTES:
        raise RadiofixError(
            f"{app_path} has {total_bytes:,} bytes; the limit of an app is {MAX_APP_BYTES:,}, "
            f"and its largest file is {max(sizes, key=sizes.__getitem__)}"
        )


def _read_source(path: Path) -> bytes:
    data = path.read_bytes()
    return decode_text(data, path).replace("\r\n", "\n").encode() if data else b""


def _find_version(tree: ast.Module) -> str:
    """Return the constant that a module assigns to `__version__`, or an empty string."""
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name("__version__")], ast.Constant(value)):
                return str(value)
            case ast.AnnAssign(ast.Name("__version__"), _, ast.Constant(value)):
                return str(value)
    return ""


def _to_label(text: str) -> str:
    return "".join(filter(str.isprintable, text)).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")


def _check_compilation(app: App) -> None:
    """Raise RadiofixError unless the app compiles for some chip. Inline assembly compiles for only one."""
    errors = []
    for march in ARCHITECTURES:
        try:
            build_app_files(app, march)
            return
        except RadiofixError as error:
            errors.append(error)
    raise errors[0]


def read_app(path: Path) -> App:
    """Return the app in a source file, or in a directory with a main.py. An empty file gives one that removes the app.

    Raises RadiofixError if it is too large, does not compile, or imports a module that a tag lacks.
    """
    if path.is_dir():
        directory, entry_path, file_paths = path, _ENTRY_FILE, list(_find_files(path))
        if entry_path not in file_paths:
            raise RadiofixError(f"{path} has no {_ENTRY_FILE}, which is the file that a tag runs")
    else:
        directory, entry_path, file_paths = path.parent, path.name, [path.name]
    _check_size(path, [directory / file_path for file_path in file_paths])
    files = {}
    for file_path in file_paths:
        is_source = file_path == entry_path or file_path.endswith(".py")
        files[file_path] = (_read_source if is_source else Path.read_bytes)(directory / file_path)
    if files == {entry_path: b""}:
        return App({})
    app = App(files, entry_path, _to_label(path.resolve().name), directory=directory)
    for data_path in app.data_paths:
        if (root_name := data_path.partition("/")[0]) in _NODE_ROOT_NAMES:
            raise app.create_error(data_path, None, f"the firmware uses the name {root_name!r}; rename it")
    _check_compilation(app)
    check_imports(app)
    return replace(app, version=_to_label(_find_version(app.parse_source(entry_path))))
