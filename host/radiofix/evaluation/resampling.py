"""Groups the scans whose errors are correlated, for cross-validation and for confidence intervals."""

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array, ReferencePoints

from ..errors import RadiofixError
from ..io.scans import Scans, order_by_time
from ..training.reference_points import find_distinct_positions

CONFIDENCE = 0.95
_RESAMPLE_COUNT = 2000
_WALKED_SCANS_PER_POSITION_LIMIT = 3
_SEGMENT_COUNT = 10  # into which too few trajectories are split
_MIN_TRAJECTORIES_FOR_FOLDS = 3  # with two, each model would see only half of the survey
_MIN_TRAJECTORIES_FOR_BOOTSTRAP = 5  # with fewer, the interval would be far too narrow


def _compute_position_indices(scans: Scans) -> Array:
    floor = np.zeros(len(scans), int) if scans.floor is None else scans.floor
    return find_distinct_positions(ReferencePoints(scans.positions_m, floor))[1]


def is_walked(scans: Scans) -> bool:
    """Return whether `scans` have times, and few of them share a position."""
    median_scan_count = np.median(np.bincount(_compute_position_indices(scans)))
    return scans.time_s is not None and bool(median_scan_count < _WALKED_SCANS_PER_POSITION_LIMIT)


def group_scans(scans: Scans, min_trajectory_count: int) -> Array:
    """Return each scan's group, from 0: its position, or its trajectory if the scans are walked.

    Fewer than `min_trajectory_count` trajectories are split into contiguous segments.
    """
    if scans.time_s is None or not is_walked(scans):
        return _compute_position_indices(scans)
    track_ids = scans.compute_track_ids()
    if track_ids.max() + 1 >= min_trajectory_count:
        return track_ids
    ranks = np.argsort(order_by_time(scans.time_s, track_ids))
    return np.asarray(ranks * min(_SEGMENT_COUNT, len(scans)) // len(scans))


def split_survey(survey: Scans, fold_count: int) -> tuple[Array, Array]:
    """Return each scan's group and fold. There are fewer than `fold_count` folds if there are fewer groups.

    Raises RadiofixError if `fold_count` is below 2, or if the survey has fewer than 3 groups.
    """
    if not isinstance(fold_count, int) or fold_count < 2:
        raise RadiofixError(f"folds must be an integer of 2 or more, not {fold_count!r}")
    groups = group_scans(survey, _MIN_TRAJECTORIES_FOR_FOLDS)
    group_count = int(groups.max()) + 1
    if group_count < _MIN_TRAJECTORIES_FOR_FOLDS:
        raise RadiofixError(f"cross-validation needs 3 or more positions, and the survey has {group_count}")
    group_folds: Array = np.random.default_rng(0).permutation(group_count) % fold_count
    return groups, group_folds[groups]


def compute_mean_interval(errors_m: Array, scans: Scans) -> tuple[float, float]:
    """Return the confidence interval of the mean of `errors_m`, (scans,), by a percentile bootstrap of whole groups.

    NaN errors are ignored. The limits are NaN if all errors are in one group.
    """
    groups = group_scans(scans, _MIN_TRAJECTORIES_FOR_BOOTSTRAP)
    totals = pd.Series(errors_m).dropna().groupby(groups[np.isfinite(errors_m)]).agg(["sum", "count"]).to_numpy()
    if len(totals) < 2:
        return np.nan, np.nan
    rng = np.random.default_rng(0)
    resampled = np.array([rng.choice(totals, len(totals)).sum(axis=0) for _ in range(_RESAMPLE_COUNT)])
    means_m: Array = resampled[:, 0] / resampled[:, 1]
    low_m, high_m = np.quantile(means_m, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return low_m, high_m
