"""The firmware build: import resolution, module selection, line numbers and the frozen boot interface."""

import ast
import shutil
from pathlib import Path

import pytest

from radiofix_codegen.firmware import boot_interface, build
from radiofix_codegen.firmware.flatten import flatten_module
from radiofix_codegen.firmware.sources import BuildError, get_bound_names
from radiofix_codegen.runners import micropython

NODES = [("tag", radio) for radio in build.SCANNER_MODULES]
NODES += [(role, "ble") for role in build.ROLE_MODULES if role != "tag"]
BASE_ROLES = {"gateway": "anchor", "listener": "advertiser"}
TRACEBACK_SCRIPT = """
import sys
from radiofix_node import load
try:
    load("context").Node.unload_module(None, None)
except AttributeError as error:
    with open("traceback", "w") as file:
        sys.print_exception(error, file)
"""


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    """A copy of the firmware's source, which the build uses instead."""
    directory = shutil.copytree(build.FIRMWARE_DIRECTORY, tmp_path / "radiofix_node")
    monkeypatch.setattr(build, "FIRMWARE_DIRECTORY", directory)
    build.load_sources.cache_clear()
    yield directory
    build.load_sources.cache_clear()


def get_top_level_names(text):
    return {name for statement in ast.parse(text).body for name in get_bound_names(statement)}


def get_line_numbers(nodes):
    return sorted(node.lineno for node in nodes if isinstance(node, ast.FunctionDef | ast.Return | ast.Raise))


@pytest.mark.parametrize(
    "statement",
    [
        "from .hal import no_such_module",
        "from .hal.storage import no_such_name",
        "from .no_such_package import storage",
        "import numpy",
        "from typing import Protocol",
        "import radiofix_node.hal.storage",
    ],
)
@pytest.mark.parametrize("template", ["\n{}\n", "def function():\n    {}\n"], ids=["at module level", "in a function"])
def test_an_unresolvable_import_fails_with_its_module_and_line(source_directory, statement, template):
    (source_directory / "probe.py").write_text(template.format(statement))
    with pytest.raises(BuildError, match=f"probe, line 2: cannot resolve `{statement}`"):
        build.build_modules(["probe"], None)


def test_an_unknown_member_of_a_firmware_module_fails(source_directory):
    (source_directory / "probe.py").write_text("from .protocol import messages\nprint(messages.NO_SUCH_CONSTANT)\n")
    with pytest.raises(BuildError, match=r"probe, line 2: cannot resolve `messages\.NO_SUCH_CONSTANT`"):
        build.build_modules(["probe"], None)


def test_an_import_that_a_flashed_loader_may_lack_fails(source_directory):
    (source_directory / "probe.py").write_text("from .loader import mount_archive\nmount_archive('')\n")
    with pytest.raises(BuildError, match="probe imports mount_archive from the loader"):
        build.build_modules(["probe"], None)


def test_two_modules_with_one_flat_name_fail(source_directory):
    (source_directory / "network" / "storage.py").touch()
    with pytest.raises(BuildError, match=r"network\.storage and hal\.storage would both be named storage"):
        build.load_sources()


@pytest.mark.parametrize(("role", "radio"), NODES)
def test_a_node_gets_only_its_role_and_radio_and_no_module_of_types_or_constants(role, radio):
    names = {file_name.removesuffix(".py") for file_name in build.build_node_modules(role, radio, None)}
    roles = {name for name, module in build.ROLE_MODULES.items() if boot_interface.get_flat_name(module) in names}
    radios = {name for name, module in build.SCANNER_MODULES.items() if boot_interface.get_flat_name(module) in names}
    assert roles == {role, BASE_ROLES.get(role, role)}
    assert radios == ({radio} if role == "tag" else set())
    assert not [name for name in names if name.endswith("_types") or name in ("messages", "driver_fields")]


def test_every_statement_keeps_its_line_number():
    sources = build.load_sources()
    files = build.build_node_modules("gateway", "espnow", None) | build.build_node_modules("tag", "ble", None)
    modules = [module for module in sources.texts if boot_interface.get_flat_name(module) + ".py" in files]
    assert len(modules) > 40
    for module in set(modules) - {"__init__", "loader"}:  # those two are concatenated
        expected = get_line_numbers(sources.walk_runtime_nodes(module))
        minified = files[boot_interface.get_flat_name(module) + ".py"]
        assert get_line_numbers(ast.walk(ast.parse(minified))) == expected, module
        assert get_line_numbers(ast.walk(ast.parse(flatten_module(sources, module, True).text))) == expected, module


def test_the_frozen_names_exist_after_minification():
    files = build.build_node_modules("tag", "espnow", None)
    assert get_top_level_names(files["__init__.py"]) >= {"run", "start", *boot_interface.LOADER_EXPORTS}
    assert "choose" in get_top_level_names(files["trial.py"])
    assert "run" in get_top_level_names(files["node.py"])
    assert get_top_level_names(files["entries.py"]) >= {"start_tag", "self_test"}
    for module, functions in boot_interface.ENTRY_FUNCTIONS.items():
        assert get_top_level_names(files[boot_interface.get_flat_name(module) + ".py"]) >= set(functions)


def test_a_traceback_names_the_module_and_the_function(real_micropython):
    modules = build.build_node_modules("anchor", "espnow", micropython.query_architecture())
    files = {f"radiofix_node/{name}": code for name, code in modules.items()}
    Path("script.py").write_text(TRACEBACK_SCRIPT)
    frame = micropython.run_script(Path("script.py").resolve(), files, "traceback").decode().splitlines()[-2]
    source_lines = build.load_sources().texts["runtime.context"].splitlines()
    line_number = source_lines.index("        del sys.modules[module.__name__]") + 1
    assert frame == f'  File "radiofix_node.context", line {line_number}, in unload_module'
