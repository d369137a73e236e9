"""One kernel must give identical results under CPython, on MicroPython, and as either chip's machine code."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from radiofix.tracking.batch_tracking import build_batch
from radiofix.training.pipeline import train
from radiofix_codegen.firmware.build import build_modules
from radiofix_codegen.generate import generate_program
from radiofix_codegen.layouts import kernel_regression
from radiofix_codegen.mpy import compile_mpy
from radiofix_codegen.runners import cpython, micropython, rv32
from radiofix_codegen.runners.batch import Batch
from support.buildings import Building, get_building, get_trained_model
from support.extreme_models import NODE_MODELS, make_extreme_model, make_extreme_scans
from support.runners import assert_program_runs_identically

pytestmark = pytest.mark.usefixtures("real_micropython")


def assert_runners_agree(model, batch):
    expected = assert_program_runs_identically(generate_program(model), batch)
    assert np.abs(expected).max() < 2**30
    return expected


@pytest.mark.parametrize(("kind", "method"), NODE_MODELS)
def test_trained_models_agree_on_all_runners(kind, method):
    model = get_trained_model(kind, method)
    _, walk = build_batch(model, get_building(kind).simulate_walk(30), True)
    extreme = make_extreme_scans(len(model.anchors), np.random.default_rng(0))
    fixes = assert_runners_agree(
        model, Batch(np.r_[walk.rssi_codes, extreme.rssi_codes], np.r_[walk.elapsed_ms, extreme.elapsed_ms])
    )
    assert len(np.unique(fixes[:30, 0])) > 10


@pytest.mark.parametrize("method", ["auto", "grnn", "rbfn"])
def test_heights_are_estimated_and_agree_on_all_runners(method):
    survey = get_building().simulate_survey(4)
    survey = replace(survey, xyz_m=survey.xyz_m + survey.xyz_m[:, :1] * [0, 0, 0.2])  # a ramp
    model = train(survey, None, method)
    scans = survey.select_rows(np.arange(0, len(survey), 9))
    fixes = assert_runners_agree(model, build_batch(model, scans, False)[1])
    assert np.abs(fixes[:, 2] / 100 - scans.xyz_m[:, 2]).mean() < 0.45


@settings(max_examples=30)
@given(
    st.sampled_from(["radio_map", "plain", "dense", "cosine", "poisson"]),
    st.sampled_from([1, 2, 3, 17, 36, 256, 1000]),
    st.integers(2, 24),
    st.sampled_from([1.0, 30.0, 2000.0]),
    st.booleans(),
    st.integers(0, 2**30),
)
@example("poisson", 1000, 24, 2000.0, True, 0)
@example("poisson", 17, 24, 30.0, True, 1)
def test_extreme_tables_agree_on_all_runners(form, anchor_count, point_count, extent_m, uses_motion_prior, seed):
    generator = np.random.default_rng(seed)
    if form == "radio_map":
        anchor_count = min(anchor_count, 36)
    model = make_extreme_model(
        form, anchor_count, point_count, extent_m, uses_motion_prior or form == "radio_map", generator
    )
    assert_runners_agree(model, make_extreme_scans(anchor_count, generator, 12))


def test_the_traps_catch_an_overflow_that_64_bits_would_hide():
    source = "MODEL_ID = 0\ndef step(table, elapsed_ms, scan, state):\n    return elapsed_ms * elapsed_ms"
    with pytest.raises(cpython.ArithmeticTrapError):
        cpython.load_kernel(source, traps=True).step(b"", 2**16, bytearray(2), bytearray(4))


LOCKED_HEAP_SCRIPT = """
import gc, micropython
from radiofix_node.model_table import read_table
from radiofix_node.kernel_runner import Kernel
import kernel

def main():
    tracker, total = Kernel(read_table("model.bin"), kernel), 0
    micropython.heap_lock()
    for fix in range(1000):
        for anchor in range(10):
            tracker.add_reading(anchor, 90 + (fix * 7 + anchor * 13) % 50)
        total += tracker.compute_fix(1000) < 3
    micropython.heap_unlock()
    with open("position_count", "w") as file:
        file.write(str(total))
main()
"""


@pytest.mark.parametrize(("kind", "heap"), [("flat", "56K"), ("campus", "96K")])
def test_a_thousand_fixes_run_on_a_small_locked_heap(kind, heap):
    program = generate_program(get_trained_model(kind))
    modules = build_modules(["positioning.kernel_runner"], micropython.query_architecture())
    files = {f"radiofix_node/{path}": data for path, data in modules.items()}
    files |= {"model.bin": program.table, "kernel.mpy": compile_mpy(program.source, micropython.query_architecture())}
    Path("locked.py").write_text(LOCKED_HEAP_SCRIPT)
    assert micropython.run_script(Path("locked.py"), files, "position_count", "-X", f"heapsize={heap}") == b"1000"


def test_early_exit_changes_no_fix(monkeypatch):
    building = Building(64, gain_db=10)
    model = train(building.simulate_survey(1), None, "grnn")
    _, batch = build_batch(model, building.simulate_walk(20), False)
    early_exit_program = generate_program(model)
    monkeypatch.setattr(kernel_regression, "_MIN_GROUPS_FOR_EARLY_EXIT", 999)
    assert early_exit_program.source.count("continue") > generate_program(model).source.count("continue")
    np.testing.assert_array_equal(rv32.run_batch(early_exit_program, batch), assert_runners_agree(model, batch))
