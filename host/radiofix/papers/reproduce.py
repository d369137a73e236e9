"""Runs a paper's experiment with a fixed seed, and returns our metrics beside the published ones."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from ..errors import RadiofixError
from ..evaluation import plots
from . import rbfn_kf, tcgrnn
from .experiment import ScenarioOptions as ScenarioOptions
from .scenarios import Trial


class _Paper(Protocol):
    """The interface of a paper's module."""

    @property
    def TRIAL_COUNT(self) -> int: ...

    @property
    def NOISES_DB(self) -> tuple[int, ...]: ...

    def simulate_trial(self, options: ScenarioOptions, noise_db: float, trial_index: int) -> tuple[Trial, Trial]: ...

    def run_experiment(self, options: ScenarioOptions, figure_path: Path) -> dict[str, Any]: ...


_PAPERS: dict[str, _Paper] = {"tcgrnn": tcgrnn, "rbfn-kf": rbfn_kf}


def _save_trial(directory: Path, trial: Trial) -> None:
    """Write the trial as CSV files that `train`, `evaluate` and `compare` read."""
    x_m, y_m = trial.anchors.xy_m.T
    frames = {
        "survey": trial.survey.to_frame(),
        "walk": trial.trajectory.to_frame(),
        "anchors": pd.DataFrame({"id": trial.anchors.names, "x": x_m, "y": y_m}),
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        frame.round(2).to_csv(directory / f"{name}.csv", index=False, mode="x")


def reproduce_paper(
    name: str, options: ScenarioOptions, figure_path: Path, data_directory: Path | None = None
) -> dict[str, Any]:
    """Run the experiment `name`, "tcgrnn" or "rbfn-kf", save its figure, and return what `radiofix reproduce` prints.

    Every trial's scans go into `data_directory`, if given. Raises RadiofixError if that exists and is not empty, or if
    `figure_path` cannot be written.
    """
    plots.check_figure_output(figure_path)
    if data_directory and data_directory.exists() and (not data_directory.is_dir() or any(data_directory.iterdir())):
        raise RadiofixError(f"{data_directory} exists and is not empty; choose another directory")
    paper = _PAPERS[name]
    trial_count = options.trials or paper.TRIAL_COUNT
    options = replace(options, trials=trial_count)
    basis = f"simulated, mean of {trial_count} trials; error is the mean of |dx| and |dy|"
    results = {"accuracy_basis": basis, "plots": str(figure_path)} | paper.run_experiment(options, figure_path)
    if data_directory:
        for noise_db in [options.noise_db] if options.noise_db else paper.NOISES_DB:
            for trial_index in range(trial_count):
                trial, _ = paper.simulate_trial(options, noise_db, trial_index)
                _save_trial(data_directory / f"{noise_db:g}dB-{trial_index + 1:03}", trial)
    return results
