"""The odometry kernel: it agrees on every runner, cannot overflow, and follows its floating-point reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from radiofix.simulator.odometry_model import simulate_displacements_m
from radiofix.tracking import float_odometry
from radiofix.tracking.batch_tracking import build_batch
from radiofix_codegen.generate import generate_program
from radiofix_codegen.odometry import generate_odometry_program
from radiofix_codegen.runners import cpython
from radiofix_codegen.runners.batch import HEADING_X_COLUMN, RESULT_WORDS, USAGE_COLUMN
from radiofix_node.positioning import odometry
from support.buildings import get_building, get_trained_model
from support.extreme_models import make_extreme_model, make_extreme_scans
from support.runners import assert_program_runs_identically

KINDS = [odometry.NO_INPUT, odometry.DISPLACEMENT, odometry.DISTANCE]


def build_walk_batch(model, building_kind, scan_count, seed=0, kinds=(odometry.DISPLACEMENT,)):
    walk = get_building(building_kind).simulate_walk(scan_count)
    generator = np.random.default_rng(seed)
    inputs = np.c_[
        generator.choice(kinds, scan_count), 1000 * simulate_displacements_m(walk.xyz_m[:, :2], generator)
    ].astype(int)
    is_distance = inputs[:, 0] == odometry.DISTANCE
    inputs[is_distance, 1] = np.hypot(*inputs[is_distance, 1:].T)
    inputs[is_distance, 2] = 0
    return replace(build_batch(model, walk, True)[1], odometry_inputs=inputs)


def build_extreme_batch(model, generator, scan_count):
    batch = make_extreme_scans(len(model.anchors), generator, scan_count)
    span_mm = 1000 * model.extent_m
    lengths_mm = generator.choice([0, 1, span_mm / 100, span_mm / 4, span_mm, odometry.MAX_TOTAL_MM], (scan_count, 2))
    kinds = generator.choice(KINDS, scan_count, p=[0.1, 0.75, 0.15])
    signs = np.where(kinds[:, None] == odometry.DISTANCE, 1, generator.choice([-1, 1], (scan_count, 2)))
    elapsed_ms = np.r_[-1, np.abs(batch.elapsed_ms[1:])]
    return replace(batch, elapsed_ms=elapsed_ms, odometry_inputs=np.c_[kinds, signs * lengths_mm].astype(int))


def assert_runners_agree(model, batch):
    return assert_program_runs_identically(generate_odometry_program(model), batch)


@pytest.mark.usefixtures("real_micropython")
@pytest.mark.parametrize(
    ("kind", "method"), [("flat", "auto"), ("flat", "tcgrnn"), ("flat", "rbfn"), ("house", "grnn")]
)
def test_trained_models_agree_on_all_runners(kind, method):
    model = get_trained_model(kind, method)
    results = assert_runners_agree(model, build_walk_batch(model, kind, 30, kinds=[*KINDS, *[KINDS[1]] * 8]))
    assert (results[:, USAGE_COLUMN] == odometry.USED).any()


@pytest.mark.usefixtures("real_micropython")
@pytest.mark.parametrize(("form", "anchor_count"), [("dense", 256), ("radio_map", 36)])
def test_the_kernels_with_the_most_locals_agree_on_all_runners(form, anchor_count):
    generator = np.random.default_rng(0)
    model = make_extreme_model(form, anchor_count, 24, 2000.0, True, generator)
    assert_runners_agree(model, build_extreme_batch(model, generator, 30))


@settings(max_examples=10)
@given(
    st.sampled_from(["radio_map", "plain", "poisson"]),
    st.sampled_from([1.0, 30.0, 2000.0]),
    st.booleans(),
    st.integers(0, 2**30),
)
@example("radio_map", 2000.0, True, 0)
@example("radio_map", 1.0, True, 38049223)
def test_extreme_inputs_do_not_overflow(form, extent_m, uses_motion_prior, seed):
    generator = np.random.default_rng(seed)
    model = make_extreme_model(form, 3, 12, extent_m, uses_motion_prior or form == "radio_map", generator)
    results = cpython.run_batch(generate_odometry_program(model), build_extreme_batch(model, generator, 120), True)
    is_used = results[:, USAGE_COLUMN] == odometry.USED
    assert (np.abs(results[is_used, :2] - 50 * extent_m) <= 50.5 * extent_m + 2).all()


@settings(max_examples=6)
@given(st.sampled_from(["auto", "grnn", "mlp"]), st.sampled_from([KINDS[1:2], KINDS[2:], KINDS]), st.integers(0, 2**30))
def test_the_kernel_follows_the_reference(method, kinds, seed):
    model = get_trained_model("flat", method)
    batch = build_walk_batch(model, "flat", 40, seed, kinds)
    results = cpython.run_batch(generate_odometry_program(model), batch, traps=True)
    differences = np.abs(results - float_odometry.track_batch(model, batch))
    median_differences = np.median(differences, axis=0)
    assert median_differences[:5].max() < 3  # cm
    assert median_differences[HEADING_X_COLUMN:].max() < 0.02 * odometry.HEADING_SCALE
    assert (differences[:, USAGE_COLUMN] == 0).mean() > 0.9


def test_the_unaided_track_is_unchanged_wherever_odometry_is_not_used():
    model = get_trained_model("flat", "auto")
    batch = build_walk_batch(model, "flat", 60, kinds=KINDS)
    program = generate_odometry_program(model)
    results = cpython.run_batch(program, batch)
    unaided = cpython.run_batch(program, replace(batch, odometry_inputs=None))
    is_unused = results[:, USAGE_COLUMN] != odometry.USED
    assert 10 < is_unused.sum() < 50
    np.testing.assert_array_equal(results[is_unused, :RESULT_WORDS], unaided[is_unused])
    assert (program.table, program.source) == (generate_program(model).table, generate_program(model).source)
