"""Minification shortens internal names, and changes neither behaviour nor the names that are used from outside."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from radiofix_codegen.firmware.build import build_modules
from radiofix_codegen.firmware.minify import STATIC_NAMES, minify_modules
from radiofix_codegen.firmware.sources import BuildError
from radiofix_codegen.generate import generate_program
from radiofix_codegen.mpy import compile_mpy
from radiofix_codegen.runners import micropython
from support.buildings import get_building, get_trained_model

LIBRARY = """import time

_call_count = 0


class Counter:
    default_step = 2

    def __init__(self, start_value):
        self.current_value = start_value
        self.looked_up = "é"; self.other_text = "current_value is not renamed in a string"
        self.time_ns = time.time_ns

    def add_steps(self, step_count, passed_by_keyword=0):
        from_bytes = int.from_bytes(b"\\1")  # a local with the name of a built-in method
        self.current_value += sum(self.default_step for _ in range(step_count)) + passed_by_keyword + from_bytes
        return self.current_value


def create_counter(start_value):
    return Counter(start_value)
"""
API = """from .library import create_counter as create_counter


def run_counter(start_value):
    counter = create_counter(start_value)
    return [counter.add_steps(3, passed_by_keyword=10), getattr(counter, "looked_up"), counter.time_ns() > 0]
"""
TRACKER_SCRIPT = """
import json
from radiofix_node.tracker import Tracker
tracker = Tracker(directory="model")
with open("scans.json") as scans, open("fixes", "w") as fixes:
    for readings in json.load(scans):
        fix = tracker.update(readings=readings, elapsed_ms=1000)
        print(fix.status, fix.zone, fix.x, fix.y, fix.z, fix.radius, fix.floor, fix.outside, file=fixes)
"""


def run_package(texts, script):
    """Write the modules `texts` to `package`, run `script` on CPython, and return its output."""
    Path("package").mkdir()
    for module, text in texts.items():
        Path(f"package/{module}.py").write_text(text, encoding="utf-8")
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_internal_names_are_shortened_and_the_result_is_unchanged():
    texts = minify_modules({"library": LIBRARY, "api": API}, {"api"}, {"run_counter"})
    for name in ("_call_count", "default_step", "step_count", "self.current_value"):
        assert name not in texts["library"] + texts["api"]
    assert "current_value is not renamed" in texts["library"]
    assert "def add_steps(" in texts["library"]
    script = "from package.api import run_counter; print(ascii(run_counter(start_value=100)))"
    assert run_package(texts, script) == ascii([117, "é", True])


def test_a_reused_name_does_not_collide_in_a_subclass_or_on_another_object():
    texts = {
        "base": "class Base:\n def __init__(self): self._base_id = 1\n def get_base(self): return self._base_id\n",
        "derived": "from .base import Base\nclass Derived(Base):\n def set_derived(self): self._derived_value = 2\n",
        "writer": "def set_foreign(target): target._foreign_value = 3\n",
    }
    script = (
        "from package import derived, writer; instance = derived.Derived(); instance.set_derived(); "
        "writer.set_foreign(instance); print(instance.get_base(), sorted(vars(instance).values()))"
    )
    assert run_package(minify_modules(texts, (), ()), script) == "1 [1, 2, 3]"


def test_multiple_inheritance_fails():
    with pytest.raises(BuildError, match="probe, line 1: cannot minify a class with several base classes"):
        minify_modules({"probe": "class Derived(First, Second):\n def run(self): pass\n"}, (), ())


def test_a_compiled_module_stores_no_static_name():
    code = compile_mpy("".join(f"self.{name}\n" for name in (*STATIC_NAMES, "not_static")), None)
    assert b"not_static" in code
    assert [name for name in STATIC_NAMES if name.encode() in code] == []


def test_a_minified_tracker_gives_the_same_fixes_on_micropython(real_micropython):
    model = get_trained_model()
    program = generate_program(model)
    march = micropython.query_architecture()
    survey = get_building().simulate_survey()
    scans = [
        dict(zip(survey.anchors, row, strict=True)) for row in np.nan_to_num(survey.rssi_dbm[:60], nan=100).tolist()
    ]
    files = {
        "scans.json": json.dumps(scans).encode(),
        "model/model.bin": program.table,
        "model/kernel.mpy": compile_mpy(program.source, march),
        "model/zones.json": json.dumps([["all", 0, [-9000, -9000, 9000, -9000, 9000, 9000, -9000, 9000]]]).encode(),
    }
    Path("script.py").write_text(TRACKER_SCRIPT)
    outputs = []
    for minify in (False, True):
        modules = {f"radiofix_node/{name}": code for name, code in build_modules(["tracker"], march, minify).items()}
        outputs.append(micropython.run_script(Path("script.py").resolve(), files | modules, "fixes"))
    assert outputs[0] == outputs[1]
    assert b"ok all" in outputs[0]
