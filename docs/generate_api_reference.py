"""Write docs/api.md from the signatures and docstrings of the public API. `make api-reference` runs this script."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import radiofix
import radiofix_node
from radiofix_node.roles.tag.user_api import UserTag
from radiofix_node.tracker import Fix, Tracker

OUTPUT_PATH = Path(__file__).with_name("api.md")
MAX_SIGNATURE_WIDTH = 100
INTRODUCTION = """\
# API reference

This page lists the public Python API. Any name that is not here is internal. [The library](library.md) and
[your own program on the tag](on-the-tag.md) have examples, and the [glossary](glossary.md) defines the terms.
`make api-reference` generates this page from the docstrings.

A `Source` is a file, a DataFrame, an array or `Scans`. An `AnchorSource` is a table, a `site.toml`, a dict of positions
or `Anchors`. An `Array` is a numpy array."""
HOST_API = {f"radiofix.{name}": getattr(radiofix, name) for name in sorted(radiofix.__all__, key=str.lower)}
TAG_API = {
    "radiofix_node.start": radiofix_node.start,
    "UserTag": UserTag,
    "radiofix_node.tracker.Tracker": Tracker,
    "Fix": Fix,
}
# Programs receive these from other calls, so their constructors are internal.
RETURNED_CLASSES = (radiofix.Anchors, radiofix.Model, radiofix.Scans, radiofix.RadiofixError, UserTag, Fix)
# These are passed between calls unchanged, so their methods are internal too.
OPAQUE_CLASSES = (radiofix.Anchors, radiofix.Model, radiofix.ReadOptions, radiofix.Scans)


def format_definition(name: str, definition: object, heading: str) -> str:
    """Return the Markdown for one function or class: `heading`, its signature and its docstring."""
    paragraphs = [f"{heading} `{name}`"]
    if definition not in RETURNED_CLASSES:
        signature = inspect.signature(definition, annotation_format=Format.STRING)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
        signature = signature.replace(parameters=parameters)
        if inspect.isclass(definition):
            signature = signature.replace(return_annotation=signature.empty)
        text = signature.format(max_width=MAX_SIGNATURE_WIDTH, quote_annotation_strings=False)
        prefix = "async " if inspect.iscoroutinefunction(definition) else ""
        paragraphs.append(f"```text\n{prefix}{name.rpartition('.')[2]}{text}\n```")
    docstring = inspect.getdoc(definition, inherit_class_doc=False)
    if not docstring:
        raise ValueError(f"{name} is public and has no docstring")
    # An indented block follows a heading such as "Args:". Markdown shows it as code only after an empty line.
    paragraphs.append(re.sub(r"(?m)^(\S.*:)\n(?=    )", r"\1\n\n", docstring))
    return "\n\n".join(paragraphs)


def list_public_methods(definition: object) -> list[tuple[str, object]]:
    """Return the name and function of each public method of a class, except those from other libraries."""
    if not inspect.isclass(definition) or definition in OPAQUE_CLASSES:
        return []
    methods = inspect.getmembers(definition, inspect.isfunction)
    return [(name, method) for name, method in methods if name[0] != "_" and method.__module__.startswith("radiofix")]


def format_section(title: str, definitions: dict[str, object]) -> str:
    """Return the Markdown for `definitions`, with their methods. A shared method appears once."""
    paragraphs = [f"## {title}"]
    first_name_by_method: dict[object, str] = {}
    for name, definition in definitions.items():
        paragraphs.append(format_definition(name, definition, "###"))
        shared_methods = []
        for method_name, method in list_public_methods(definition):
            if method in first_name_by_method:
                shared_methods.append(f"`{first_name_by_method[method]}`")
            else:
                first_name_by_method[method] = f"{name.rpartition('.')[2]}.{method_name}"
                paragraphs.append(format_definition(first_name_by_method[method], method, "####"))
        if shared_methods:
            paragraphs.append(f"Its methods are the same as {', '.join(shared_methods)}.")
    return "\n\n".join(paragraphs)


def format_api_reference() -> str:
    """Return the text of docs/api.md. Raises ValueError if a public definition has no docstring."""
    sections = [INTRODUCTION, format_section("On the host", HOST_API), format_section("On the tag", TAG_API)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(format_api_reference(), encoding="utf-8")
