"""Runs a scenario's trials in parallel, and plots their estimates."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from radiofix_codegen.model.model_types import Array

from ..evaluation import plots
from .baselines import Estimates
from .scenarios import SIDE_M

log = logging.getLogger(__name__)
LEAKAGE_NOTE = "As in the paper, the survey lies on the test path, which favours every fingerprint method."
_TRIALS_PER_SEED = 1000  # keeps the trials of different seeds distinct
_MAX_SERIAL_TRIALS = 4  # for so few, starting worker processes takes longer than it saves
_PANELS_PER_ROW = 4


@dataclass(frozen=True)
class ScenarioOptions:
    """A user's changes to a paper's scenario. None selects the paper's value."""

    trials: int | None = None
    noise_db: float | None = None
    anchors: int | None = None
    seed: int = 0

    def compute_trial_seed(self, trial_index: int) -> int:
        """Return the random seed of one trial."""
        return trial_index + _TRIALS_PER_SEED * self.seed


def run_trials(
    run_trial: Callable[[ScenarioOptions, float, int], Estimates], options: ScenarioOptions, noise_db: float
) -> Estimates:
    """Call `run_trial(options, noise_db, trial_index)` for each trial, and stack the estimates: (trials, steps, 2)."""
    trial_count = options.trials or 1
    log.info("Running %d trials at %g dB", trial_count, noise_db)
    parallel = Parallel(n_jobs=-1 if trial_count > _MAX_SERIAL_TRIALS else 1)
    results = parallel(delayed(run_trial)(options, noise_db, index) for index in range(trial_count))
    return {name: np.array([estimates[name] for estimates in results]) for name in results[0]}


def plot_estimates(
    estimates_by_noise: dict[float, Estimates], methods: list[str], true_m: Array, anchors_m: Array, path: Path
) -> None:
    """Save a figure with a row for each noise in dB: the first trial's paths, the mean error, and two regressions."""
    figure, axes = plots.create_figure(len(estimates_by_noise), _PANELS_PER_ROW, (4.2, 3.8))
    for row, (noise_db, estimates) in enumerate(estimates_by_noise.items()):
        map_axes, error_axes, *regression_axes = axes[_PANELS_PER_ROW * row : _PANELS_PER_ROW * (row + 1)]
        map_axes.plot(*true_m.T, color=plots.BLACK, linewidth=2)
        for method in methods:
            first_trial_m = estimates[method][0]
            map_axes.plot(*first_trial_m.T, ".-", linewidth=0.6, markersize=4)
            error_axes.plot(np.abs(estimates[method] - true_m).mean(axis=(0, 2)), label=method)
            for coordinate, panel in enumerate(regression_axes):
                panel.plot(true_m[:, coordinate], first_trial_m[:, coordinate], ".", markersize=4)
        map_axes.plot(*anchors_m.T, "^", color=plots.BLACK)
        plots.configure_map_axes(map_axes)
        map_axes.set_title(f"First trial and its anchors, {noise_db:g} dB (simulated)")
        error_axes.set(title="Mean error at each step", xlabel="step", ylabel="error (m)", ylim=0)
        for coordinate_name, panel in zip("xy", regression_axes, strict=True):
            panel.axline((SIDE_M / 2, SIDE_M / 2), slope=1, color=plots.GREY)
            panel.set(title=f"Regression of {coordinate_name}", xlabel="true (m)", ylabel="estimated (m)")
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=len(methods))
    plots.save_figure(figure, path)
