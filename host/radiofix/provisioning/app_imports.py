"""Checks that a tag can import every module that an app needs."""

import ast
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from radiofix_codegen import FIRMWARE_DIRECTORY
from radiofix_node.hal import storage
from radiofix_node.positioning import odometry

from ..errors import RadiofixError
from .app_bundle import MODULE_SUFFIXES, App

# The modules of MicroPython's official ESP32 images. Those in C also answer to their name with a leading `u`.
_C_MODULES = frozenset(
    "__main__ _asyncio _espnow _onewire _thread _webrepl array binascii bluetooth btree builtins cmath collections "
    "cryptolib deflate errno esp esp32 framebuf gc hashlib heapq io json machine math micropython network os platform "
    "random re select socket struct sys time tls uctypes vfs websocket".split()
)
_FROZEN_MODULES = frozenset(
    "aioespnow apa106 asyncio asyncio.core asyncio.event asyncio.funcs asyncio.lock asyncio.stream dht ds18x20 espnow "
    "flashbdev inisetup mip neopixel ntptime onewire requests ssl uasyncio umqtt umqtt.robust umqtt.simple upysh "
    "urequests webrepl webrepl_setup".split()
)
_BOARD_MODULES = _C_MODULES | _FROZEN_MODULES | {f"u{name}" for name in _C_MODULES}
_GENERATED_MODULES = {PurePosixPath(name).stem for name in (storage.KERNEL, odometry.KERNEL_FILE)}
# An app's module of such a name would be ignored, or would replace one that the firmware imports.
_RESERVED_MODULES = (_C_MODULES - {"__main__"}) | _GENERATED_MODULES | {FIRMWARE_DIRECTORY.name, "asyncio", "espnow"}
_IMPORT_ERROR_CLASSES = {"ImportError", "Exception", "BaseException"}
_PLATFORM_NAMES = {"TYPE_CHECKING", "implementation", "platform"}  # an `if` that reads one may be false on every tag


class _Import(NamedTuple):
    """An import of `module`. `members` are the names of a `from` import, which may be submodules."""

    module: str
    members: list[str]
    line_number: int


def _find_names(node: ast.AST) -> set[str]:
    """Return the variable and attribute names in `node`."""
    children = list(ast.walk(node))
    variables = {child.id for child in children if isinstance(child, ast.Name)}
    return variables | {child.attr for child in children if isinstance(child, ast.Attribute)}


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(_find_names(handler.type) & _IMPORT_ERROR_CLASSES)


def _find_required_imports(node: ast.AST, package: list[str], is_entry: bool) -> Iterator[_Import]:
    """Yield the imports under `node` that no `try` or platform test guards. `package` resolves relative ones."""
    children: list[ast.AST] = []
    match node:
        case ast.Import(aliases):
            yield from (_Import(alias.name, [], node.lineno) for alias in aliases)
        case ast.ImportFrom(module, aliases, level):
            parents = package[: len(package) - level + 1] if level else []
            name = "." * level + (module or "") if level > len(package) else ".".join(filter(None, [*parents, module]))
            yield _Import(name, [alias.name for alias in aliases], node.lineno)
        case ast.Try(handlers=handlers) if any(map(_catches_import_error, handlers)):
            children += node.finalbody
        case ast.If(test=ast.Constant(value)):
            children += node.body if value else node.orelse
        case ast.If(test=test) if _find_names(test) & (_PLATFORM_NAMES if is_entry else {*_PLATFORM_NAMES, "__name__"}):
            pass
        case _:
            children += ast.iter_child_nodes(node)
    for child in children:
        yield from _find_required_imports(child, package, is_entry)


def _get_module_parts(path: str) -> tuple[str, ...]:
    """Return the parts of the module name of the file `path`, with `__init__` for a package."""
    return PurePosixPath(path.removeprefix(f"{storage.APP_LIBRARY_DIRECTORY}/")).with_suffix("").parts


def _index_modules(app: App) -> dict[str, str | None]:
    """Return the file of each of the app's modules by name, or None for a package without an `__init__`."""
    paths: dict[str, str | None] = {}
    for path in app.files:
        if path != app.entry_path and path.endswith(MODULE_SUFFIXES):
            parts = _get_module_parts(path)
            if parts[0] in _RESERVED_MODULES:
                raise app.create_error(path, None, f"a tag has its own module {parts[0]!r}; rename this one")
            for length in range(1, len(parts)):
                paths.setdefault(".".join(parts[:length]), None)
            paths[".".join(parts).removesuffix(".__init__")] = path
    return paths | {storage.APP_ENTRY_MODULE: app.entry_path}


def _create_missing_module_error(app: App, path: str, required: _Import) -> RadiofixError:
    return app.create_error(
        path,
        required.line_number,
        f"a tag has no module {required.module!r}; give --app a directory with main.py and that module, "
        "or guard the import with `except ImportError`",
    )


def check_imports(app: App) -> None:
    """Raise RadiofixError, with the file and the line, for an import that would fail on a tag.

    Only the entry file, and the sources that it imports directly or indirectly, are checked.
    """
    module_paths = _index_modules(app)
    source_paths = app.source_paths
    checked_paths = [app.entry_path]
    for path in checked_paths:
        package = list(_get_module_parts(path)[:-1])
        for required in _find_required_imports(app.parse_source(path), package, path == app.entry_path):
            parts = required.module.split(".")
            if required.module not in module_paths:
                if required.module in _BOARD_MODULES or parts[0] == FIRMWARE_DIRECTORY.name:
                    continue
                raise _create_missing_module_error(app, path, required)
            names = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
            for name in names + [f"{required.module}.{member}" for member in required.members]:
                module_path = module_paths.get(name)
                if module_path and module_path in source_paths and module_path not in checked_paths:
                    checked_paths.append(module_path)
