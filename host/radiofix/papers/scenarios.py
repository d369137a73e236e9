"""The papers' simulated scenarios on a 100 m square: anchors, paths, path-loss model and error metrics."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from radiofix_codegen.model.model_types import Array

from ..io.scans import Anchors, Scans

RSSI_AT_1M_DBM = -30.0  # our choice; the papers give none
PATH_LOSS_EXPONENT = 2.84
SIDE_M = 100
BOUNDS_M = np.array([[0.0, 0, 0], [SIDE_M, SIDE_M, 0]])
TCGRNN_ANCHORS_M = np.array(
    [
        [14, 25, 35, 37, 50, 70, 62, 85, 92, 68, 59, 48, 32, 10, 67],
        [8, 30, 45, 80, 65, 70, 42, 70, 40, 18, 80, 50, 41, 40, 32],
    ],
    float,
).T


def _build_path(*legs: tuple[int, float, float]) -> Array:
    """Return a position for each second, (steps, 2), from (10, 10). Each leg is (step count, dx, dy) in m a step."""
    steps_m = [(dx, dy) for step_count, dx, dy in legs for _ in range(step_count)]
    return np.cumsum([(10.0, 10.0), *steps_m], axis=0)


TCGRNN_PATH_M = _build_path((8, 2, 5), (7, 5, 2), (2, 0, 0), (17, 2, -3))
RBFN_PATH_M = _build_path((10, 1, 4), (10, 3, -2), (10, 2, 4), (5, 3, -3))  # our choice: three abrupt turns


@dataclass(frozen=True)
class Trial:
    """One random draw of a scenario: the training survey and the test trajectory."""

    anchors: Anchors
    survey: Scans
    trajectory: Scans

    @staticmethod
    def simulate(
        anchors_m: Array, path_m: Array, survey_size: int, noise_db: float, generator: np.random.Generator
    ) -> Trial:
        """Simulate scans with Gaussian RSSI noise. As in the papers, the survey lies on the test path."""
        names = tuple(f"a{index:02}" for index in range(len(anchors_m)))
        path_times_s = np.arange(len(path_m), dtype=float)

        def simulate_scans(time_s: Array) -> Scans:
            xy_m = np.array([np.interp(time_s, path_times_s, coordinates) for coordinates in path_m.T]).T
            rssi_dbm = generator.normal(compute_expected_rssi_dbm(xy_m, anchors_m), noise_db).astype(np.float32)
            return Scans(names, rssi_dbm, np.pad(xy_m, ((0, 0), (0, 1))), time_s=time_s)

        survey = simulate_scans(np.linspace(0, path_times_s[-1], survey_size))
        return Trial(Anchors(names, anchors_m), survey, simulate_scans(path_times_s))

    def select_anchors(self, indices: Array) -> Trial:
        """Return the trial with only the anchors at `indices`."""
        names = tuple(self.anchors.names[index] for index in indices)

        def select_columns(scans: Scans) -> Scans:
            return Scans(names, scans.get_rssi_dbm(names), scans.xyz_m, time_s=scans.time_s)

        anchors = Anchors(names, self.anchors.xy_m[indices])
        return Trial(anchors, select_columns(self.survey), select_columns(self.trajectory))


def compute_expected_rssi_dbm(xy_m: Array, anchors_m: Array) -> Array:
    """Return the RSSI, (positions, anchors), of the log-distance path-loss model."""
    distances_m = np.maximum(cdist(xy_m, anchors_m), 1.0)
    return np.asarray(RSSI_AT_1M_DBM - 10 * PATH_LOSS_EXPONENT * np.log10(distances_m))


def compute_metrics(estimates_m: Array, true_m: Array) -> dict[str, float]:
    """Return the papers' metrics, averaged over the trials, for `estimates_m`, (trials, steps, 2).

    The error is the mean of |dx| and |dy|, the RMSE the mean of the two axes' RMSEs, and r is Pearson's correlation.
    """
    errors_m: Array = estimates_m - true_m
    centred_m: Array = estimates_m - estimates_m.mean(axis=1, keepdims=True)
    true_centred_m: Array = true_m - true_m.mean(axis=0)
    covariances_m2: Array = (centred_m * true_centred_m).mean(axis=1)
    std_products_m2: Array = np.maximum(centred_m.std(axis=1) * true_centred_m.std(axis=0), 1e-9)
    r_x, r_y = (covariances_m2 / std_products_m2).mean(axis=0)
    rmses_m: Array = np.sqrt((errors_m**2).mean(axis=1))
    metrics = {"error_m": np.abs(errors_m).mean(), "rmse_m": rmses_m.mean(), "r_x": r_x, "r_y": r_y}
    return {name: round(float(value), 3) for name, value in metrics.items()}
