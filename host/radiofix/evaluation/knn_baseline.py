"""The report's baseline: distance-weighted kNN, with moving averages of the readings and of the positions.

A model stores its survey without trajectories, so cross-validation on it would leak between the scans of one walk and
choose too little smoothing. The baseline is tuned on the test scans instead, which can only favour it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.neighbors import NearestNeighbors

from radiofix_codegen.model.model_types import Array, SurveySummary

from ..io.scans import Scans
from ..tracking.batch_tracking import compute_timeline
from ..tracking.float_estimators import MISSING_RSSI_DBM
from ..training.reference_points import compute_horizontal_distances_m

_METRICS = ("euclidean", "cosine")
_NEIGHBOUR_COUNTS = (1, 2, 3, 5, 10, 20, 50)
_READING_WINDOWS_S: tuple[float, ...] = (0, 2, 6)
_POSITION_WINDOWS_S: tuple[float, ...] = (0, 1, 2, 3, 5, 9)
_TRACK_GAP_S = 60.0  # inserted between tracks; longer than every window
_MIN_DISTANCE = 1e-9  # keeps the weight of an exact match finite


class KnnSettings(NamedTuple):
    """The baseline's hyperparameters. A window of 0 s holds only the current scan."""

    metric: str
    neighbour_count: int
    reading_window_s: float
    position_window_s: float


def _compute_moving_means(values: Array, time_s: Array, window_s: float) -> Array:
    """Return the means of `values` (rows x columns) over the `window_s` up to each row, ignoring NaN."""
    if not window_s:
        return values
    frame = pd.DataFrame(values, index=pd.to_timedelta(time_s, "s"))
    return frame.rolling(pd.Timedelta(seconds=window_s)).mean().to_numpy()


def _iterate_candidates(
    survey: SurveySummary, rssi_dbm: Array, time_s: Array | None
) -> Iterator[tuple[KnnSettings, Array, Array]]:
    """Yield each candidate's settings, positions (scans x 2) and floor indices. `time_s` increases, or is None."""
    points = survey.reference_points
    fingerprints_db = survey.compute_imputed_rssi_dbm(MISSING_RSSI_DBM) - MISSING_RSSI_DBM
    neighbour_counts = [count for count in _NEIGHBOUR_COUNTS if count <= len(fingerprints_db)]
    targets = np.c_[points.xyz_m[:, :2], np.eye(points.floor.max() + 1)[points.floor]]
    reading_windows_s, position_windows_s = _READING_WINDOWS_S, _POSITION_WINDOWS_S
    if time_s is None:
        time_s = np.zeros(len(rssi_dbm))
        reading_windows_s, position_windows_s = (0,), (0,)
    for reading_window_s, metric in itertools.product(reading_windows_s, _METRICS):
        inputs_db = np.nan_to_num(_compute_moving_means(rssi_dbm, time_s, reading_window_s) - MISSING_RSSI_DBM)
        search = NearestNeighbors(n_neighbors=neighbour_counts[-1], metric=metric, algorithm="brute")
        distances, neighbours = search.fit(fingerprints_db).kneighbors(inputs_db)
        weights: Array = 1 / distances.clip(min=_MIN_DISTANCE)
        for count in neighbour_counts:
            sums: Array = np.einsum("sn,snt->st", weights[:, :count], targets[neighbours[:, :count]])
            means: Array = sums / weights[:, :count].sum(axis=1, keepdims=True)
            for position_window_s in position_windows_s:
                smoothed = _compute_moving_means(means, time_s, position_window_s)
                settings = KnnSettings(metric, count, reading_window_s, position_window_s)
                yield settings, smoothed[:, :2], smoothed[:, 2:].argmax(axis=1)


def locate_with_tuned_knn(
    survey: SurveySummary, floors: tuple[int, ...], truth: Scans, filtered: bool
) -> tuple[pd.DataFrame, KnnSettings]:
    """Return the fixes of `truth`, laid out as by `locate`, and the settings that give them the lowest mean error.

    `floors` has the number of each floor index. Moving averages are tried if `filtered` and `truth` has times. A scan
    that detects none of the survey's anchors is `unknown`, and at least one scan must detect one.
    """
    order, elapsed_ms = compute_timeline(truth, filtered)
    time_s: Array = np.where(elapsed_ms < 0, _TRACK_GAP_S, (elapsed_ms / 1000).clip(max=_TRACK_GAP_S)).cumsum()
    rssi_dbm = truth.get_rssi_dbm(survey.anchors)[order]
    has_readings = np.isfinite(rssi_dbm).any(axis=1)
    rows = order[has_readings]
    is_tracked = bool((elapsed_ms >= 0).any())
    settings, xy_m, floor_index = min(
        _iterate_candidates(survey, rssi_dbm[has_readings], time_s[has_readings] if is_tracked else None),
        key=lambda candidate: float(compute_horizontal_distances_m(candidate[1], truth.positions_m[rows]).mean()),
    )
    columns = {"x": xy_m[:, 0], "y": xy_m[:, 1], "floor": np.array(floors)[floor_index], "radius": np.nan}
    fixes = pd.DataFrame(columns, index=rows).assign(status="ok").reindex(range(len(truth)))
    return fixes.fillna({"status": "unknown"}), settings
