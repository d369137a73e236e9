"""The experiment of the TCGRNN paper (Jondhale et al., 2021), and its published results."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import baselines, experiment, scenarios
from .baselines import Estimates
from .experiment import ScenarioOptions
from .scenarios import TCGRNN_ANCHORS_M, TCGRNN_PATH_M, Trial

TRIAL_COUNT = 50
NOISES_DB = (3, 6, 9)
_ANCHOR_COUNT = len(TCGRNN_ANCHORS_M)
_SURVEY_SIZE = 75


class _PublishedMetrics(NamedTuple):
    error_m: float | None = None
    rmse_m: float | None = None
    r_x: float | None = None
    r_y: float | None = None


# By method and noise in dB.
_PUBLISHED_METRICS: dict[tuple[str, float], _PublishedMetrics] = {
    ("trilateration", 3): _PublishedMetrics(10.66, 37.64),
    ("trilateration", 6): _PublishedMetrics(19.32, 41.07),
    ("trilateration", 9): _PublishedMetrics(41.91, 165.37),
    ("GRNN", 3): _PublishedMetrics(4.43, 5.32, 0.988, 0.958),
    ("GRNN", 6): _PublishedMetrics(8.75, 11.09, 0.934, 0.730),
    ("GRNN", 9): _PublishedMetrics(9.64, 13.27, 0.912, 0.645),
    ("TCGRNN", 3): _PublishedMetrics(3.39, 4.91, 0.990, 0.956),
    ("TCGRNN", 6): _PublishedMetrics(6.37, 8.98, 0.961, 0.826),
    ("TCGRNN", 9): _PublishedMetrics(8.06, 10.21, 0.951, 0.872),
}
_NOTES = (
    "GRNN and TCGRNN keep the paper's bandwidth of 3.5 at every noise level; nothing is tuned to match.",
    "We take the paper's noise as a standard deviation, the hardest interpretation, and every anchor is detected.",
    "Our trilateration is clipped to the square, so it lacks the outliers behind the published RMSE.",
    "Four fixed anchors, drawn for each trial, make TCGRNN's centroid a constant; the four strongest do not.",
    experiment.LEAKAGE_NOTE,
)


def simulate_trial(options: ScenarioOptions, noise_db: float, trial_index: int) -> tuple[Trial, Trial]:
    """Return a trial, and the same with four random anchors. Anchors beyond the paper's 15 are at random positions."""
    generator = np.random.default_rng([round(noise_db), options.compute_trial_seed(trial_index)])
    anchor_count = options.anchors or _ANCHOR_COUNT
    extra_anchors_m = generator.uniform(0, scenarios.SIDE_M, (max(anchor_count - _ANCHOR_COUNT, 0), 2))
    anchors_m = np.r_[TCGRNN_ANCHORS_M[:anchor_count], extra_anchors_m]
    trial = Trial.simulate(anchors_m, TCGRNN_PATH_M, _SURVEY_SIZE, noise_db, generator)
    return trial, trial.select_anchors(np.sort(generator.choice(anchor_count, 4, replace=False)))


def _run_trial(options: ScenarioOptions, noise_db: float, trial_index: int) -> Estimates:
    trial, four_anchor_trial = simulate_trial(options, noise_db, trial_index)
    return {
        "trilateration": baselines.estimate_by_trilateration(trial),
        "GRNN, 4 anchors": baselines.estimate_by_published_grnn(four_anchor_trial, is_tcgrnn=False),
        "TCGRNN, 4 anchors": baselines.estimate_by_published_grnn(four_anchor_trial, is_tcgrnn=True),
        "TCGRNN, 4 strongest": baselines.estimate_by_published_grnn(trial, is_tcgrnn=True),
        f"unscented filter, {len(trial.anchors.names)} anchors": baselines.estimate_by_unscented_filter(
            trial, noise_db
        ),
    } | baselines.estimate_by_default_method(trial, four_anchor_trial)


def run_experiment(options: ScenarioOptions, figure_path: Path) -> dict[str, Any]:
    """Run the trials at each noise level, save the figure, and return the `accuracy` rows and the `notes`."""
    noises_db = [options.noise_db] if options.noise_db else NOISES_DB
    estimates_by_noise = {noise_db: experiment.run_trials(_run_trial, options, noise_db) for noise_db in noises_db}
    anchor_count = options.anchors or _ANCHOR_COUNT
    methods = ["trilateration", "GRNN, 4 anchors", "TCGRNN, 4 strongest", f"default, {anchor_count} anchors, filter"]
    first_trial, _ = simulate_trial(options, min(noises_db), 0)
    experiment.plot_estimates(estimates_by_noise, methods, TCGRNN_PATH_M, first_trial.anchors.xy_m, figure_path)
    published_metrics = _PUBLISHED_METRICS if anchor_count == _ANCHOR_COUNT else {}
    rows = []
    for noise_db, estimates in estimates_by_noise.items():
        for name, estimates_m in estimates.items():
            published = published_metrics.get((name.split(",")[0], noise_db), _PublishedMetrics())
            row: dict[str, Any] = {"noise_db": noise_db, "method": name}
            row |= scenarios.compute_metrics(estimates_m, TCGRNN_PATH_M)
            row |= {f"published_{key}": value for key, value in published._asdict().items()}
            rows.append(row)
    return {"accuracy": rows, "notes": list(_NOTES)}
