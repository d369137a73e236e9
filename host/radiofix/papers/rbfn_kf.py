"""The experiment of the paper on an RBFN with a Kalman filter (Jondhale et al., 2023), and its published results."""

from pathlib import Path
from typing import Any

import numpy as np

from ..energy.profile import count_mean_instructions, estimate_execution_time_s
from ..simulator.battery_estimate import Usage, estimate_battery_life
from ..site.boards import load_board
from ..tracking.batch_tracking import build_batch
from . import baselines, experiment, scenarios
from .baselines import Estimates
from .experiment import ScenarioOptions
from .scenarios import RBFN_PATH_M, Trial

TRIAL_COUNT = 40
NOISES_DB = (3,)
_ANCHOR_COUNT = 8
_SURVEY_SIZE = 100
_PUBLISHED_ERROR_M = 1.0  # of RBFN+KF
# The fraction by which RBFN+KF lowers each method's metric.
_PUBLISHED_REDUCTIONS = {
    "trilateration": {"error": 0.86, "rmse": 0.88},
    "MLP": {"error": 0.71, "rmse": 0.79},
    "RBFN": {"error": 0.63, "rmse": 0.75},
}
_METHODS_BY_NAME = {"trilateration": "trilateration", "MLP": "mlp", "RBFN": "rbfn", "GRNN": "grnn", "TCGRNN": "tcgrnn"}
_FILTERED_METHODS_BY_NAME = {"RBFN+KF": "rbfn", "default with filter": "auto"}
_FOUR_ANCHOR_METHODS = ("mlp", "rbfn", "grnn")  # the others select the strongest anchors themselves
_NOTES = (
    "A cut is the fraction by which RBFN+KF's metric is lower than that method's.",
    "Our copy of the paper lacks its anchors, path and matrices. We use a 100 m square, eight random anchors, "
    "a path with three abrupt turns, and the first four anchors as the networks' inputs.",
    "No filter here is given a true position, not even to start. Four readings with 3 dB of noise, tens of metres "
    "from their anchors, do not support the published 1 m.",
    experiment.LEAKAGE_NOTE,
)


def simulate_trial(options: ScenarioOptions, noise_db: float, trial_index: int) -> tuple[Trial, Trial]:
    """Return a trial with anchors at random positions, and the same with its first four anchors."""
    generator = np.random.default_rng(options.compute_trial_seed(trial_index))
    anchors_m = generator.uniform(0, scenarios.SIDE_M, (options.anchors or _ANCHOR_COUNT, 2))
    trial = Trial.simulate(anchors_m, RBFN_PATH_M, _SURVEY_SIZE, noise_db, generator)
    return trial, trial.select_anchors(np.arange(4))


def _run_trial(options: ScenarioOptions, noise_db: float, trial_index: int) -> Estimates:
    trial, four_anchor_trial = simulate_trial(options, noise_db, trial_index)
    estimates: Estimates = {}
    for name, method in _METHODS_BY_NAME.items():
        variant = four_anchor_trial if method in _FOUR_ANCHOR_METHODS else trial
        model = baselines.train_on_trial(variant, method)
        estimates[name] = baselines.estimate_by_model(model, variant, filtered=False)
        if method == "rbfn":
            estimates["RBFN+KF"] = baselines.estimate_by_model(model, variant, filtered=True)
    unscented_name = f"unscented filter, {len(trial.anchors.names)} anchors"
    estimates[unscented_name] = baselines.estimate_by_unscented_filter(trial, noise_db)
    return estimates | baselines.estimate_by_default_method(trial, four_anchor_trial)


def _build_accuracy_rows(estimates: Estimates) -> list[dict[str, Any]]:
    """Return each method's metrics and, where the paper gives one, our and its reduction by RBFN+KF."""
    metrics_by_name = {name: scenarios.compute_metrics(xy_m, RBFN_PATH_M) for name, xy_m in estimates.items()}
    rows = []
    for name, metrics in metrics_by_name.items():
        row: dict[str, Any] = {"method": name}
        row |= metrics
        row["published_error_m"] = _PUBLISHED_ERROR_M if name == "RBFN+KF" else None
        for key in ("error", "rmse"):
            published_reduction = _PUBLISHED_REDUCTIONS.get(name, {}).get(key)
            reduction = round(1 - metrics_by_name["RBFN+KF"][f"{key}_m"] / metrics[f"{key}_m"], 2)
            row[f"{key}_cut"] = reduction if published_reduction else None
            row[f"published_{key}_cut"] = published_reduction
        rows.append(row)
    return rows


def _compare_energy() -> tuple[list[dict[str, Any]], str]:
    """Return each method's modelled computation energy on an ESP32-C3, in ascending order, and a summary sentence."""
    trial, four_anchor_trial = simulate_trial(ScenarioOptions(), NOISES_DB[0], 0)
    supply = load_board("esp32c3").supply["chip"]
    fix_energy_j = estimate_battery_life(Usage("esp32c3", "espnow", 1, 1000, supply="chip"))["energy_per_fix_j"]
    rows: list[dict[str, Any]] = []
    for name, method in (_METHODS_BY_NAME | _FILTERED_METHODS_BY_NAME).items():
        variant = four_anchor_trial if method in _FOUR_ANCHOR_METHODS else trial
        model = baselines.train_on_trial(variant, method)
        _, batch = build_batch(model, variant.trajectory, filtered=name in _FILTERED_METHODS_BY_NAME)
        instruction_count = count_mean_instructions(model, batch)
        energy_j = estimate_execution_time_s(instruction_count) * supply.awake_ma / 1000 * supply.volts
        rows.append(
            {
                "method": name,
                "instructions": round(instruction_count),
                "energy_uj": round(1e6 * energy_j, 2),
                "percent_of_a_fix": round(100 * energy_j / fix_energy_j, 3),
            }
        )
    rows.sort(key=lambda row: row["instructions"])
    ranking = ", ".join(row["method"] for row in rows)
    summary = f"Energy, lowest first: {ranking}. The paper has RBFN, MLP, trilateration."
    return rows, f"{summary} A fix takes {1e3 * fix_energy_j:.0f} mJ."


def run_experiment(options: ScenarioOptions, figure_path: Path) -> dict[str, Any]:
    """Run the trials, save the figure, and return the `accuracy` and `energy` rows and the `notes`."""
    noise_db = options.noise_db or NOISES_DB[0]
    estimates = experiment.run_trials(_run_trial, options, noise_db)
    default_name = f"default, {options.anchors or _ANCHOR_COUNT} anchors, filter"
    methods = ["trilateration", "MLP", "RBFN", "RBFN+KF", default_name]
    first_trial, _ = simulate_trial(options, noise_db, 0)
    experiment.plot_estimates({noise_db: estimates}, methods, RBFN_PATH_M, first_trial.anchors.xy_m, figure_path)
    energy_rows, energy_summary = _compare_energy()
    return {
        "accuracy": _build_accuracy_rows(estimates),
        "energy": energy_rows,
        "energy_basis": "modelled for a bare ESP32-C3, from instructions counted under emulation",
        "notes": [*_NOTES, energy_summary],
    }
