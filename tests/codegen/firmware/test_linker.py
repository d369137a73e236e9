"""Linking joins modules without changing what their names refer to."""

import subprocess
import sys
from pathlib import Path

import pytest

from radiofix_codegen.firmware import build
from radiofix_codegen.firmware.linker import link_modules
from radiofix_codegen.firmware.sources import BuildError

LOADER = "import importlib\ndef load(name): return importlib.import_module('package.' + name)\n"
MODULES = {
    "first": """import json
counter = 0
def get_name(): return "first"
def increment():
    global counter
    counter += 1
def shadowed(): return "global"
def min(): return "not the built-in"
""",
    "second": """import json
from . import first as library, load
from .first import get_name as get_first_name
def get_name(): return "second"
class Holder:
    def get_name(self): return [get_name(), get_first_name(), library.get_name()]
def collect(library_name):
    shadowed = library.shadowed()
    deferred = load("first")
    increment = load("first").increment
    increment()
    separate = load("separate")
    local_names = [get_name for get_name in "ab"]
    return [Holder().get_name(), shadowed, deferred.counter, separate.read_all(), local_names, min(1, 2), library_name]
""",
    "separate": """from . import first as library, load
from .second import get_name as get_name
def read_all():
    second = load("second")
    get_first_name = load("first").get_name
    library.counter += 10
    return [get_name(), second.get_name(), get_first_name(), library.counter]
""",
    "node": "",
}


def run_collect(texts, module, directory):
    package = Path(directory, "package")
    package.mkdir(parents=True)
    for name, text in (texts | {"__init__": LOADER}).items():
        (package / f"{name}.py").write_text(text)
    script = f"from package.{module} import collect; print(collect('argument'))"
    return subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True)


def test_colliding_shadowed_and_deferred_names_keep_their_meaning():
    linked = link_modules(MODULES, ["first", "second"])
    assert linked.keys() == {"linked", "separate", "node"}
    assert linked["linked"].count("import json") == 1
    expected = run_collect(MODULES, "second", "separate")
    assert "['second', 'second', 'first', 11]" in expected
    assert run_collect(linked, "linked", "linked") == expected


@pytest.mark.parametrize("statement", ["print(first)", "first.counter = 1"])
def test_using_a_linked_module_as_an_object_fails(statement):
    texts = {"first": "counter = 0\n", "second": f"from . import first as first\n{statement}\n"}
    with pytest.raises(BuildError, match="second, line 2: first is linked"):
        link_modules(texts, ["first", "second"])


@pytest.mark.parametrize("radio", build.SCANNER_MODULES)
def test_a_tags_start_is_one_module(radio):
    files = build.build_node_modules("tag", radio, "rv32imc")
    assert "linked.mpy" in files
    assert not {"startup.mpy", "fix_loop.mpy", "radio_link.mpy", f"{radio}_scanner.mpy"} & files.keys()
