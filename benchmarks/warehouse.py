"""Learning and recalibration in a simulated warehouse, without firmware. Prints each measurement beside its target."""

import argparse
import resource
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import radiofix
from radiofix.io.scans import Scans
from radiofix.simulator.warehouse import ScanSampler, create_warehouse_site
from radiofix.site import memory_budget
from radiofix.site.boards import load_board
from radiofix.tracking.float_estimators import estimate_positions
from radiofix.training.unsupervised.learn import learn_from_scans
from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import Model
from radiofix_codegen.mpy import compile_mpy

AREA_PER_MOVING_TAG_M2 = 200
SURVEY_STEP_M = 4.0
TEST_TAG_COUNT = 20
TEST_DURATION_S = 600
KIB_PER_GB = 1e9 / 1024


def run_timed[Result](name: str, function: Callable[[], Result], target: str) -> Result:
    """Return the result of `function`, and print its CPU time and the peak memory of the process so far."""
    start_s = time.process_time()
    result = function()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KIB_PER_GB
    print(f"{name}: {time.process_time() - start_s:.0f} s of CPU, peak {peak_gb:.2f} GB ({target})", flush=True)
    return result


def measure_error_m(name: str, model: Model, truth: Scans) -> float:
    """Return the mean error of single scans, and print it with the floor accuracy."""
    estimates = estimate_positions(model.estimator, truth.get_rssi_dbm(model.anchors), model.bounds_m)
    error_m = float(np.linalg.norm((estimates.xyz_m - truth.positions_m)[:, :2], axis=1).mean())
    floor_accuracy = np.mean(np.array(model.floors)[estimates.floor] == truth.floor)
    print(
        f"{name}: mean error {error_m:.2f} m (stated {model.calibration.error_m:.2f} m), "
        f"right floor {floor_accuracy:.1%}; {model.settings}",
        flush=True,
    )
    return error_m


def remove_positions(scans: Scans) -> Scans:
    """Return `scans` as a log has them."""
    return replace(scans, xyz_m=None, floor=None)


def main() -> None:
    """Learn, compare with a survey, and recalibrate after four faults."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=float, default=200, help="in metres")
    parser.add_argument("--width", type=float, default=100, help="in metres")
    parser.add_argument("--minutes", type=float, default=60, help="the duration of the scans")
    arguments = parser.parse_args()
    site = create_warehouse_site(arguments.length, arguments.width)
    anchors = site.get_measured_anchors()
    sampler = ScanSampler(site)
    tag_count = round(arguments.length * arguments.width / AREA_PER_MOVING_TAG_M2)
    scans = remove_positions(sampler.sample_trajectories(tag_count, 60 * arguments.minutes))
    truth = sampler.sample_trajectories(TEST_TAG_COUNT, TEST_DURATION_S)
    reading_count = np.isfinite(scans.rssi_dbm).sum(axis=1).mean()
    print(f"Simulated: {len(anchors.names)} anchors, {len(scans):,} scans of {reading_count:.0f} readings", flush=True)

    target = "target: 120 s and 2 GB"
    learned = run_timed("learn", lambda: learn_from_scans([scans], anchors, None, None, {}), target).model
    learned_error_m = measure_error_m("learned", learned, truth)
    board = load_board("esp32c3")
    program = generate_program(learned)
    ram_bytes = memory_budget.compute_ram_bytes(program, compile_mpy(program.source, board.march))
    print(f"RAM: {ram_bytes:,} bytes (target: a C3's {memory_budget.compute_model_capacity_bytes(board):,})")
    initial = run_timed("initial model", lambda: radiofix.learn(anchors=anchors), "no target")
    measure_error_m("initial", initial, truth)
    survey = sampler.sample_survey(SURVEY_STEP_M)

    # Four faults, far apart in the hall: a gain, a swap, a move and a stuck reading.
    weaker, first, second, moved, stuck = (np.array([0.15, 0.3, 0.45, 0.6, 0.75]) * len(anchors.names)).astype(int) + 2
    sampler.anchor_gains_db[weaker] -= 10
    sampler.anchor_positions[[first, second]] = sampler.anchor_positions[[second, first]]
    sampler.anchor_positions[moved, :2] += (12, -8)
    faulty = remove_positions(sampler.sample_trajectories(tag_count, 60 * arguments.minutes))
    faulty_truth = sampler.sample_trajectories(TEST_TAG_COUNT, TEST_DURATION_S)
    for dataset in (faulty, faulty_truth):
        dataset.rssi_dbm[np.isfinite(dataset.rssi_dbm[:, stuck]), stuck] = -60
    healed = run_timed("recalibration", lambda: learn_from_scans([faulty], anchors, learned, None, {}), target)
    names = anchors.names
    x_m, y_m, _ = sampler.anchor_positions[moved]
    print(f"injected: {names[weaker]} is 10 dB weaker; {names[first]} and {names[second]} are swapped; ", end="")
    print(f"{names[moved]} is at x = {x_m:.1f}, y = {y_m:.1f}; {names[stuck]} is stuck")
    print(f"detected: {'; '.join(map(str, healed.faults))}")
    measure_error_m("with the faults", learned, faulty_truth)
    measure_error_m("recalibrated", healed.model, faulty_truth)

    surveyed = run_timed("train on a survey", lambda: radiofix.train(survey, anchors), "no target")
    ratio = learned_error_m / measure_error_m(f"surveyed every {SURVEY_STEP_M:.0f} m", surveyed, truth)
    print(f"learned / surveyed: {ratio:.2f} (target: 1.25)")


if __name__ == "__main__":
    main()
