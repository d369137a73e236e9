"""The reproduction of the two papers' simulations."""

import json
from pathlib import Path

import numpy as np
import pytest

from radiofix.papers import baselines, scenarios
from support.commands import run_command


def test_the_path_passes_through_the_papers_points():
    assert scenarios.TCGRNN_PATH_M[[7, 26, 34]].tolist() == [[24, 45], [79, 37], [95, 13]]


@pytest.mark.parametrize(("noise_db", "target_m"), [(3, 1.35), (6, 2.54), (9, 3.22)])
def test_the_default_beats_tcgrnn(noise_db, target_m):
    generator = np.random.default_rng(7)
    path_m = scenarios.TCGRNN_PATH_M
    trials = [scenarios.Trial.simulate(scenarios.TCGRNN_ANCHORS_M, path_m, 75, noise_db, generator) for _ in range(20)]
    estimates_m = [
        baselines.estimate_by_model(baselines.train_on_trial(trial, "auto"), trial, True) for trial in trials
    ]
    assert scenarios.compute_metrics(np.array(estimates_m), path_m)["error_m"] <= target_m


def test_reproduce_reports_our_metrics_beside_the_published_ones(real_micropython):
    rows = json.loads(run_command("reproduce", "tcgrnn", "--trials", 2, "--json"))["accuracy"]
    assert [row["published_error_m"] for row in rows if row["method"] == "TCGRNN, 4 strongest"] == [3.39, 6.37, 8.06]
    results = json.loads(run_command("reproduce", "rbfn-kf", "--trials", 2, "--json"))
    errors_m = {row["method"]: row["error_m"] for row in results["accuracy"]}
    assert errors_m["default, 8 anchors, filter"] < errors_m["RBFN+KF"] < errors_m["trilateration"]
    assert all(0 < row["percent_of_a_fix"] < 1 for row in results["energy"])
    assert len(list(Path().glob("radiofix-*.png"))) == 2
