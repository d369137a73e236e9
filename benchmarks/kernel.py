"""Instruction counts of the kernel and of emlearn, and the host's throughput: python benchmarks/kernel.py"""

import time

import numpy as np

from radiofix import Tracker, evaluate, train
from radiofix.benchmarks import emlearn_peer
from radiofix.benchmarks.cost import benchmark_model
from radiofix.cli.output import print_table
from radiofix.energy.profile import count_mean_instructions
from radiofix.tracking.batch_tracking import build_batch
from radiofix.tracking.float_estimators import MISSING_RSSI_DBM
from radiofix.training.kernel_regression import INPUT_DB_BY_CODE
from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import (
    Calibration,
    FilterSettings,
    InputEncoding,
    KernelRegression,
    Model,
    ReferencePoints,
)
from support.buildings import Building


def compare_on_same_table(anchors):
    """Return both instruction counts on 256 fingerprints in which every anchor is detected, so none is skipped."""
    building = Building(anchors, (32, 32), gain_db=10)
    survey, scans = building.simulate_survey(1), building.simulate_walk(20)
    names = tuple(sorted(survey.anchors, key=encode_anchor_id))
    survey.rssi_dbm[:], scans.rssi_dbm[:] = (np.nan_to_num(dataset.rssi_dbm, nan=-90) for dataset in (survey, scans))
    vectors = np.clip(survey.get_rssi_dbm(names) - MISSING_RSSI_DBM, 0, 105).astype(int)
    estimator = KernelRegression(
        ReferencePoints(survey.xyz_m, survey.floor), InputEncoding(INPUT_DB_BY_CODE), vectors, 0.5 / 6**2
    )
    model = Model(
        "grnn",
        names,
        (0,),
        np.array([[0, 0, 0], [32, 32, 0]]),
        estimator,
        Calibration(2, 1, 2, 1, 1),
        FilterSettings("kalman"),
    )
    kernel_count = count_mean_instructions(model, build_batch(model, scans, False)[1])
    peer_count = np.mean(emlearn_peer.count_instructions(survey.rssi_dbm, scans.rssi_dbm)[0])
    row = {"rows": len(vectors), "anchors": anchors, "layout": generate_program(model).layout}
    return row | {"ours": round(kernel_count), "peer": round(peer_count), "ratio": kernel_count / peer_count}


def measure_tracked_fix(anchors, size_m):
    """Return the instructions for each tracked fix and the mean error, in a building of `size_m`."""
    building = Building(anchors, size_m, step_m=2.5, gain_db=-10 if anchors > 12 else 5)
    model, walk = train(building.simulate_survey(), building.anchors), building.simulate_walk(300)
    row = {"area_m2": size_m[0] * size_m[1], "anchors": anchors, "layout": generate_program(model).layout}
    count = round(count_mean_instructions(model, build_batch(model, walk, True)[1]))
    return row | {"instructions": count, "mean_m": evaluate(model, walk)["mean_m"]}


def measure_untracked_fix():
    """Return the instructions and the error of the kernel and of emlearn, without a motion prior."""
    building = Building(36, (50, 46), step_m=2.5, gain_db=-5)
    metrics = benchmark_model(
        train(building.simulate_survey(), building.anchors), building.simulate_walk(100), "esp32c3", False
    )
    return {
        key: metrics[key]
        for key in ("peer_rows", "instructions_per_fix", "peer_instructions_per_fix", "mean_m", "peer_mean_m")
    }


def measure_host_throughput():
    """Return the fixes for each CPU second of 500 trackers."""
    building = Building()
    model = train(building.simulate_survey(), building.anchors)
    scans = building.simulate_walk(20).to_frame()[list(building.anchors.names)]
    trackers, started_s = [Tracker(model) for _ in range(500)], time.process_time()
    for time_s, readings in enumerate(scans.to_dict("records")):
        for tracker in trackers:
            tracker.update(readings, time_s)
    return {"fixes_per_s": 500 * len(scans) / (time.process_time() - started_s)}


if __name__ == "__main__":
    print_table([measure_untracked_fix()], "36 anchors, with no prior")
    print_table([compare_on_same_table(anchors) for anchors in (16, 32, 64, 128, 256)], "RV32 instructions, emulated")
    print_table(
        [measure_tracked_fix(12, (20, 16)), measure_tracked_fix(12, (63, 51)), measure_tracked_fix(120, (63, 51))],
        "A tracked fix, simulated site",
    )
    print_table([measure_host_throughput()], "radiofix.Tracker, on one core")
