"""A user's program for tags, and its files in a release, compiled for one chip."""

import ast
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from radiofix_codegen.firmware.source_editor import SourceEditor
from radiofix_codegen.mpy import CompileError, compile_mpy
from radiofix_node.hal import storage

from ..errors import RadiofixError

MODULE_SUFFIXES = (".py", ".mpy")
_HASH_DIGITS = 16


@dataclass(frozen=True, eq=False)
class App:
    """A program's `files` by their path in `directory`, with sources in UTF-8. One without files removes a tag's app.

    `entry_path` is the file that a tag runs. `name` and `version` are what `radiofix status` shows.
    """

    files: dict[str, bytes]
    entry_path: str = storage.APP
    name: str = storage.APP
    version: str = ""
    directory: Path = Path()

    def __bool__(self) -> bool:
        return bool(self.files)

    @property
    def data_paths(self) -> list[str]:
        """The paths of the files that are not modules."""
        return [path for path in self.files if path != self.entry_path and not path.endswith(MODULE_SUFFIXES)]

    @property
    def source_paths(self) -> list[str]:
        """The paths of the files to compile."""
        return [path for path in self.files if path == self.entry_path or path.endswith(".py")]

    def create_error(self, path: str, line_number: int | None, cause: str) -> RadiofixError:
        """Return the error for a `cause` in the app's file `path`, at `line_number` if that is known."""
        return RadiofixError(f"{self.directory / path}{f', line {line_number}' if line_number else ''}: {cause}")

    def parse_source(self, path: str) -> ast.Module:
        """Return the syntax tree of the source file `path`. Raises RadiofixError if it is not Python."""
        try:
            return ast.parse(self.files[path].decode(), path)
        except SyntaxError as error:
            raise self.create_error(path, error.lineno, f"SyntaxError: {error.msg}") from error

    def encode_manifest(self) -> bytes:
        """Return a release's app.py. It is the same for every chip, and its checksum is the app's id."""
        if not self.files:
            return b""
        contents = repr(sorted(self.files.items())).encode()
        manifest = {"name": self.name, "version": self.version, "sources": self.source_paths, "data": self.data_paths}
        manifest["hash"] = hashlib.sha256(contents).hexdigest()[:_HASH_DIGITS]
        return (storage.APP_MANIFEST_PREFIX + json.dumps(manifest, ensure_ascii=False)).encode()


def _prepare_entry_source(app: App) -> str:
    """Return the entry's source with `"__main__"` for `__name__` in comparisons, since a .mpy can only be imported."""
    editor = SourceEditor(app.files[app.entry_path].decode())
    for node in ast.walk(app.parse_source(app.entry_path)):
        if isinstance(node, ast.Compare):
            for operand in (node.left, *node.comparators):
                if isinstance(operand, ast.Name) and operand.id == "__name__":
                    editor.replace_node(operand, '"__main__"')
    return editor.render()


def build_app_files(app: App, march: str | None) -> dict[str, bytes]:
    """Return the app's files by their path in a release. With no `march` they stay source, for a node on CPython.

    Raises RadiofixError, with the file and the line, if mpy-cross rejects a source.
    """
    source_paths = app.source_paths
    files = {path: data for path, data in app.files.items() if path not in source_paths}
    for path in source_paths:
        is_entry = path == app.entry_path
        source = _prepare_entry_source(app) if is_entry else app.files[path].decode()
        stem = storage.APP_ENTRY_MODULE if is_entry else path.removesuffix(".py")
        try:
            files |= {f"{stem}.mpy": compile_mpy(source, march, path)} if march else {f"{stem}.py": source.encode()}
        except CompileError as error:
            raise app.create_error(path, error.line_number, f"{error.cause}, for MicroPython") from error
    app_files = {f"{storage.APP_DIRECTORY}/{path}": data for path, data in files.items()}
    return {storage.APP: app.encode_manifest()} | app_files
