"""What the range-based methods share: anchors with known positions, and a fitted log-distance path-loss model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Array, Trilateration

from ..errors import RadiofixError
from ..tracking.float_estimators import compute_distance_m
from .data import FitResult, TrainingData
from .propagation import LOSS_DEVIATIONS, PathLossModel, infer_anchor_floors

MIN_ANCHOR_COUNT = 3
_MIN_DISTANCE_M = 0.5  # the log-distance model does not hold closer to an anchor
_EXPONENT_RANGE = (1.0, 6.0)  # ranging divides by the exponent, so it must stay well above zero
_FLAT_EXPONENT_PRIOR = np.r_[1e3, LOSS_DEVIATIONS[1:]]  # the published methods use ordinary least squares


def fit_with_positioned_anchors(data: TrainingData, fit: Callable[[TrainingData, Array], FitResult]) -> FitResult:
    """Return `fit(data, bounds_m)` with only the anchors whose position is known, and bounds that contain them.

    Raises RadiofixError if there are fewer than three such anchors.
    """
    has_position: Array = np.isfinite(data.anchors_m[:, 0])
    anchors_m = data.anchors_m[has_position]
    if len(anchors_m) < MIN_ANCHOR_COUNT:
        raise RadiofixError(
            f"this method needs the positions of {MIN_ANCHOR_COUNT} or more anchors, and has {len(anchors_m)}; "
            "give them with --anchors"
        )
    bounds_m = data.bounds_m.copy()
    points_m = np.r_[bounds_m[:, :2], anchors_m]
    bounds_m[0, :2] = points_m.min(axis=0)
    bounds_m[1, :2] = points_m.max(axis=0)
    return replace(fit(data.select_anchors(has_position), bounds_m), anchor_mask=has_position)


def get_anchor_floors(data: TrainingData) -> Array:
    """Return each anchor's floor index: as listed, or else that of its strongest reading, within the survey's."""
    floors = infer_anchor_floors(data.anchor_floor, data.positions, data.rssi_dbm)
    return floors.clip(0, len(data.floors) - 1).astype(np.int64)


def fit_fold_path_loss(data: TrainingData, training_mask: Array) -> tuple[Array, float]:
    """Return `fit_path_loss` of the scans at the reference points that `training_mask` selects."""
    rows = training_mask[data.point_index]
    return fit_path_loss(data.positions.xyz_m[rows, :2], data.rssi_dbm[rows], data.anchors_m)


def fit_path_loss(xy_m: Array, rssi_dbm: Array, anchors_m: Array) -> tuple[Array, float]:
    """Return each anchor's RSSI at 1 m and the shared exponent n of RSSI = RSSI(1 m) - 10 n log10(distance).

    `xy_m` is scans x 2, `rssi_dbm` is scans x anchors with NaN for a non-detection, and `anchors_m` is anchors x 2.
    """
    distances_m: Array = cdist(xy_m, anchors_m).clip(min=_MIN_DISTANCE_M)
    loss_terms = np.zeros((*rssi_dbm.shape, 3))  # no floors or walls, since ranging cannot know them
    loss_terms[..., 0] = 10 * np.log10(distances_m)
    weights = np.isfinite(rssi_dbm).astype(float)
    path_loss = PathLossModel.fit(
        loss_terms, rssi_dbm, weights, prior_deviations=_FLAT_EXPONENT_PRIOR, exponent_range=_EXPONENT_RANGE
    )
    return path_loss.rssi_at_1m_dbm, path_loss.exponent


def fit_distance_table_m(xy_m: Array, rssi_dbm: Array, anchors_m: Array) -> Array:
    """Return the distance for each RSSI code, by one path-loss model for all anchors. See `fit_path_loss`."""
    rssi_at_1m_dbm, exponent = fit_path_loss(xy_m, rssi_dbm, anchors_m)
    return compute_distance_m(RSSI_DBM_BY_CODE, float(rssi_at_1m_dbm.mean()), exponent)


def build_trilateration(data: TrainingData, training_mask: Array) -> Trilateration:
    """Return a trilateration that is fitted to the reference points that `training_mask` selects."""
    rows = training_mask[data.point_index]
    distances_m = fit_distance_table_m(data.positions.xyz_m[rows, :2], data.rssi_dbm[rows], data.anchors_m)
    return Trilateration(data.anchors_m, get_anchor_floors(data), distances_m)
