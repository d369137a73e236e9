"""Exports a model as a C header, for firmware that is not MicroPython."""

from pathlib import Path
from typing import Any

from radiofix_codegen.c_export.header import HEADER_MAGIC, HEADER_NAME, generate_header
from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError, translate_path_errors
from ..io.files import check_output_path, write_atomically
from ..io.model_file import resolve_model
from ..site.floor_plan import encode_rooms_for_node


def build_c_header(model: Model) -> str:
    """Return the text of the header. Raises RadiofixError if the model runs only on the host."""
    return generate_header(model, encode_rooms_for_node(model.rooms))


@translate_path_errors
def export_c(model: Model | str | Path | Any, directory: str | Path) -> Path:
    """Write the model and its tracker as one C99 header, radiofix_model.h in `directory`, and return its path.

    `model` is a model, a model file or a fitted radiofix regressor. Raises RadiofixError if it runs only on the host,
    if `directory` ends in .h, or if a file that radiofix did not write would be replaced.
    """
    if Path(directory).suffix.lower() == ".h":
        raise RadiofixError(f"{directory} names a header; expected the directory in which to write {HEADER_NAME}")
    header = build_c_header(resolve_model(model))
    path = Path(directory) / HEADER_NAME
    check_output_path(path, HEADER_MAGIC, "a header from radiofix")
    write_atomically(path, header.encode())
    return path
