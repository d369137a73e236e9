"""Prepares a survey for fitting and cross-validation: reference points, folds and validation scans."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist

from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import (
    Array,
    Calibration,
    Estimator,
    FilterSettings,
    KernelRegression,
    ReferencePoints,
    Room,
    Structure,
    SurveySummary,
)

from ..errors import RadiofixError, format_names
from ..io.scans import Anchors, Scans
from ..tracking.float_estimators import MISSING_RSSI_DBM as MISSING_RSSI_DBM
from ..tracking.float_estimators import PositionEstimates, estimate_positions
from . import reference_points as geometry
from .anchor_history import reconcile_scans
from .settings import Settings

log = logging.getLogger(__name__)
FOLD_COUNT = 10
SEARCH_FOLD_COUNT = 5  # for searches that refit an estimator for each fold and each candidate
EARLY_STOP_LOSS_RATIO = 1.03  # a search over kernel widths ends when the loss exceeds the best by this factor
_EQUIVALENT_LOSS_RATIO = 1.01  # cross-validation cannot distinguish losses within this factor
WRONG_FLOOR_PENALTY_M = 6.0  # the height of one or two storeys

# These bound the training time.
MAX_REFERENCE_POINT_COUNT = 1000
MAX_VALIDATION_SCAN_COUNT = 2500
MAX_SCANS_PER_POINT = 200
_MAX_SCAN_COUNT = 40_000

_MAX_EXTENT_RATIO = 40  # between the anchors and the survey; beyond it, their units differ

# A survey that was recorded in motion has many positions, and few scans at each. It is walked if it has times, and
# continuous if its steps are short.
_MOVING_POSITION_COUNT_THRESHOLD = 200
_MOVING_SCANS_PER_POSITION_LIMIT = 3
CONTINUOUS_CLUSTER_RADIUS_M = 0.2
_CONTINUOUS_MAX_SEGMENT_COUNT = 2 * FOLD_COUNT  # FOLD_COUNT trajectories or fewer never split into more
_CONTINUOUS_MIN_STEPS_PER_EXTENT = 20
_CONTINUOUS_MAX_STEP_M = 1
_MIN_VISITS_PER_CLUSTER = 1.3  # on average, for whole segments to be held out
_MAX_FOLD_GAP_RADII = 5  # trajectories that are more cluster radii apart cannot predict each other
_MIN_RADIUS_GROWTH = 1.1

type EstimatorBuilder = Callable[[Array], Estimator]  # takes a training mask


@dataclass(frozen=True)
class TrackingResult:
    """The settings that were fitted by tracking held-out trajectories, and the horizontal errors of their scans."""

    calibration: Calibration
    filter_settings: FilterSettings
    scan_errors_m: Array  # (scans,), without the filter
    tracked_errors_m: Array  # (scans,)


@dataclass(frozen=True)
class SimulatedErrors:
    """The mean errors of simulated single scans."""

    surveyed_m: float  # over the surveyed area, with a map of that area alone, as in cross-validation
    floor_m: float  # over the whole site


@dataclass(frozen=True)
class FitResult:
    """A method's estimator in local coordinates, with its cross-validation results."""

    estimator: Estimator
    bounds_m: Array  # the lower and the upper x, y and z
    held_out: PositionEstimates  # of each validation scan, by an estimator that was fitted without its fold
    description: str  # of the chosen hyperparameters, for display
    bandwidth_m: float = 0.0  # standard deviation of one fingerprint; non-zero if the estimator takes a motion prior
    mean_reading_nats: float = 0.0  # mean negative log-likelihood of a detected reading
    anchor_mask: Array | None = None  # the survey's anchors that the estimator uses; None for all
    size_note: str = ""  # what the size limit cost, for display
    is_within_limit: bool = True
    # As `held_out`, but without gain offsets and anchor dropout. It is set for a radio map.
    unperturbed_held_out: PositionEstimates | None = None
    simulated_errors: SimulatedErrors | None = None  # set for a radio map, if the site's extent is known
    # Refits a sparse map to the reference points of a training mask, with all the survey's anchors.
    build_map: Callable[[Array], KernelRegression] | None = None
    tracking: TrackingResult | None = None  # if set, it replaces the calibration from `held_out`


def rank_within_groups(group_index: Array) -> Array:
    """Return for each row the number of earlier rows in its group."""
    return np.asarray(pd.Series(group_index).groupby(group_index).cumcount())


def sample_evenly(group_index: Array, max_count: int) -> Array:
    """Return the indices of up to `max_count` evenly spaced rows of each group, so that no group dominates."""
    group_sizes: Array = np.bincount(group_index)[group_index]
    sample_sizes = group_sizes.clip(max=max_count)
    phases: Array = rank_within_groups(group_index) * sample_sizes % group_sizes
    return np.flatnonzero(phases < max_count)


def select_widest_near_best(losses: Sequence[float]) -> int:
    """Return the index of the widest kernel whose loss is equivalent to the best. `losses` go from narrow to wide.

    A wide kernel is more robust to differences between the survey and real use.
    """
    return max(index for index, loss in enumerate(losses) if loss <= _EQUIVALENT_LOSS_RATIO * min(losses))


def compute_group_means(group_index: Array, values: Array) -> Array:
    """Return the means (groups x columns) of `values` (rows x columns), ignoring NaN; NaN where a group has none."""
    rows = np.arange(len(group_index))
    membership = sparse.csr_array((np.ones(len(rows), values.dtype), (group_index, rows)))
    counts: Array = membership @ np.isfinite(values).astype(values.dtype)
    sums: Array = membership @ np.nan_to_num(values)
    counts[counts == 0] = np.nan
    return sums / counts


def compute_detection_rates(group_index: Array, rssi_dbm: Array) -> Array:
    """Return the fraction of each group's scans that detected each anchor (groups x anchors)."""
    return compute_group_means(group_index, np.isfinite(rssi_dbm).astype(np.float32))


def _to_local_points(points_m: tuple[tuple[float, float], ...], origin_m: Array) -> tuple[tuple[float, float], ...]:
    return tuple(map(tuple, (points_m - origin_m[:2]).round(4)))


def to_local_rooms(rooms: Sequence[Room], floors: tuple[int, ...], origin_m: Array) -> tuple[Room, ...]:
    """Return the rooms on `floors`, with corners relative to `origin_m` and floors as indices into `floors`."""
    return tuple(
        replace(room, floor=floors.index(room.floor), corners_m=_to_local_points(room.corners_m, origin_m))
        for room in rooms
        if room.floor in floors
    )


def to_local_structure(structure: Structure, floors: tuple[int, ...], origin_m: Array) -> Structure:
    """Return the part of `structure` that is on `floors`, in the coordinates of `to_local_rooms`."""
    obstacles = tuple(
        replace(obstacle, floor=floors.index(obstacle.floor), points_m=_to_local_points(obstacle.points_m, origin_m))
        for obstacle in structure.obstacles
        if obstacle.floor in floors
    )
    attenuations_db = tuple(
        (floors.index(floor), attenuation_db)
        for floor, attenuation_db in structure.floor_attenuations_db
        if floor in floors
    )
    return replace(structure, obstacles=obstacles, floor_attenuations_db=attenuations_db)


class TrainingData:
    """A survey in local coordinates, grouped into reference points and split into folds.

    For each anchor, in the order of its id on the node: `anchor_names`, `anchors_m` and `anchor_floor`, which are NaN
    if unknown, and `relative_heights_m`, above the tags. For each reference point: `reference_points` and `point_fold`.
    For each sampled scan: `rssi_dbm`, `is_absent`, `positions` and `point_index`. `validation_rows` indexes the scans
    that cross-validation scores.
    A walked survey also has `segment_index` and `time_s` for each sampled scan; otherwise they are None.

    Raises RadiofixError if the survey has no readings or one position, or if `anchors` does not match it.
    """

    def __init__(
        self, survey: Scans, anchors: Anchors | None, settings: Settings, filter_settings: FilterSettings
    ) -> None:
        self.settings = settings
        self.filter_settings = filter_settings
        self.anchor_list = anchors
        survey = reconcile_scans(survey, anchors)
        is_detected: Array = np.isfinite(survey.rssi_dbm)
        if not is_detected.any():
            raise RadiofixError("the survey has no readings")
        detected_names = [survey.anchors[column] for column in np.flatnonzero(is_detected.any(axis=0))]
        self.anchor_names = tuple(sorted(detected_names, key=encode_anchor_id))
        survey = survey.select_rows(np.flatnonzero(is_detected.any(axis=1)))
        floor_numbers = np.zeros(len(survey), int) if survey.floor is None else survey.floor
        floors, floor_index = np.unique(floor_numbers, return_inverse=True)
        self.floors: tuple[int, ...] = tuple(floors.tolist())
        # Local coordinates make the result independent of where the site's own origin is.
        self.origin_m: Array = survey.positions_m.min(axis=0).round(2)
        positions = ReferencePoints((survey.positions_m - self.origin_m).round(4), floor_index)
        self.bounds_m = geometry.compute_bounds_m(positions.xyz_m)
        self.rooms = to_local_rooms(anchors.rooms if anchors else (), self.floors, self.origin_m)
        self.structure = to_local_structure(anchors.structure if anchors else Structure(), self.floors, self.origin_m)
        self.relative_heights_m: Array = np.zeros(len(self.anchor_names))
        self.anchors_m: Array = np.full((len(self.anchor_names), 2), np.nan)
        self.anchor_floor: Array = np.full(len(self.anchor_names), np.nan)
        if anchors:
            self._set_anchor_positions(anchors)
            _check_same_unit(anchors, float(self.bounds_m[1, :2].max()))

        distinct_positions, position_index = geometry.find_distinct_positions(positions)
        if len(distinct_positions.floor) < 2:
            raise RadiofixError("the survey has a single place; measure at 2 or more, and preferably at dozens")
        rssi_dbm = survey.get_rssi_dbm(self.anchor_names)
        self._summary = SurveySummary(
            self.anchor_names,
            distinct_positions,
            compute_group_means(position_index, rssi_dbm).astype(np.float16),
            self.anchors_m,
            compute_detection_rates(position_index, rssi_dbm).astype(np.float16),
        )
        segment_index = _split_trajectories(survey, position_index)
        self.spacing_m, self.reference_points, point_index, self.point_fold = _assign_reference_points(
            distinct_positions, position_index, segment_index, settings.seed
        )
        self.point_count = len(self.point_fold)

        rows = sample_evenly(point_index, min(MAX_SCANS_PER_POINT, _MAX_SCAN_COUNT // self.point_count))
        self.point_index: Array = point_index[rows]
        self.rssi_dbm: Array = rssi_dbm[rows]
        self.segment_index: Array | None = None
        self.time_s: Array | None = None
        if segment_index is not None and survey.time_s is not None:
            self.segment_index = segment_index[rows]
            self.time_s = survey.time_s[rows]
        self.is_absent: Array = survey.get_absent_mask(self.anchor_names)[rows]
        self.positions = geometry.select_rows(positions, rows)
        self.validation_rows = sample_evenly(self.point_index, max(MAX_VALIDATION_SCAN_COUNT // self.point_count, 1))
        self.validation_positions = geometry.select_rows(self.positions, self.validation_rows)
        self.validation_dbm: Array = self.rssi_dbm[self.validation_rows]

    def _set_anchor_positions(self, anchors: Anchors) -> None:
        indices = pd.Index(anchors.names).get_indexer(pd.Index(self.anchor_names))
        is_listed = indices >= 0
        if not is_listed.any():
            raise RadiofixError(f"the anchor list has none of the survey's anchors ({self.anchor_names[0]}, ...)")
        if not is_listed.all():
            log.warning("The anchor list gives no position for %s", format_names(self.get_anchor_names(~is_listed)))
        rows = indices[is_listed]
        self.anchors_m[is_listed] = (anchors.xy_m[rows] - self.origin_m[:2]).round(4)
        self.relative_heights_m[is_listed] = anchors.relative_heights_m[rows]
        if anchors.floor is not None:
            # The index of a floor that was not surveyed is interpolated or extrapolated.
            floor_numbers = anchors.floor[rows]
            floors_beyond_survey = floor_numbers - floor_numbers.clip(self.floors[0], self.floors[-1])
            floor_index = np.interp(floor_numbers, self.floors, range(len(self.floors)))
            self.anchor_floor[is_listed] = floor_index + floors_beyond_survey

    @property
    def full_training_mask(self) -> Array:
        """The training mask that selects every reference point."""
        return np.ones(self.point_count, bool)

    def get_anchor_names(self, anchor_mask: Array | None) -> tuple[str, ...]:
        """Return the names that `anchor_mask` selects, or all of them if it is None."""
        return self.anchor_names if anchor_mask is None else tuple(itertools.compress(self.anchor_names, anchor_mask))

    def get_survey_summary(self) -> SurveySummary:
        """Return the mean RSSI and the detection rate of every anchor at each distinct position of the survey."""
        return self._summary

    def iterate_folds(self, fold_count: int = FOLD_COUNT) -> Iterator[tuple[Array, Array]]:
        """Yield each fold's training mask, and the indices into `validation_dbm` of its held-out scans."""
        point_fold = self.point_fold % fold_count
        validation_fold = point_fold[self.point_index[self.validation_rows]]
        for fold in np.unique(point_fold):
            yield point_fold != fold, np.flatnonzero(validation_fold == fold)

    def estimate_held_out(
        self, estimate: Callable[[Array, Array], PositionEstimates], fold_count: int = FOLD_COUNT
    ) -> PositionEstimates:
        """Return `estimate(training_mask, held_out_rows)` of all folds, in the order of the validation scans."""
        folds = list(self.iterate_folds(fold_count))
        order = np.argsort(np.concatenate([rows for _, rows in folds]))
        return PositionEstimates.concatenate([estimate(training_mask, rows) for training_mask, rows in folds], order)

    def cross_validate(self, build: EstimatorBuilder, bounds_m: Array, fold_count: int) -> PositionEstimates:
        """Return the estimate of each validation scan by the estimator that `build` fits without its fold."""

        def estimate_fold(training_mask: Array, rows: Array) -> PositionEstimates:
            return estimate_positions(build(training_mask), self.validation_dbm[rows], bounds_m)

        return self.estimate_held_out(estimate_fold, fold_count)

    def compute_errors_m(self, estimates: PositionEstimates) -> Array:
        """Return the horizontal error of the estimate of each validation scan."""
        return geometry.compute_horizontal_distances_m(estimates.xyz_m, self.validation_positions.xyz_m)

    def compute_loss_m(self, estimates: PositionEstimates) -> float:
        """Return the mean 3D error over the validation scans, with a penalty for each wrong floor."""
        offsets_m: Array = estimates.xyz_m - self.validation_positions.xyz_m
        errors_m: Array = np.linalg.norm(offsets_m, axis=1)
        is_wrong_floor: Array = estimates.floor != self.validation_positions.floor
        return float((errors_m + WRONG_FLOOR_PENALTY_M * is_wrong_floor).mean())

    def select_anchors(self, anchor_mask: Array) -> TrainingData:
        """Return a copy with only the anchors that `anchor_mask` selects."""
        subset = copy.copy(self)
        subset.anchor_names = self.get_anchor_names(anchor_mask)
        subset.anchors_m = self.anchors_m[anchor_mask]
        subset.anchor_floor = self.anchor_floor[anchor_mask]
        subset.relative_heights_m = self.relative_heights_m[anchor_mask]
        subset.rssi_dbm = self.rssi_dbm[:, anchor_mask]
        subset.validation_dbm = self.validation_dbm[:, anchor_mask]
        subset.is_absent = self.is_absent[:, anchor_mask]
        return subset

    def fit_best_candidate(
        self, candidates: dict[str, EstimatorBuilder], bounds_m: Array, fold_count: int = SEARCH_FOLD_COUNT
    ) -> FitResult:
        """Cross-validate `candidates`, whose keys describe them, and fit the best to all reference points."""
        held_out = {name: self.cross_validate(build, bounds_m, fold_count) for name, build in candidates.items()}
        best = min(held_out, key=lambda name: self.compute_loss_m(held_out[name]))
        return FitResult(candidates[best](self.full_training_mask), bounds_m, held_out[best], best)


def _check_same_unit(anchors: Anchors, survey_extent_m: float) -> None:
    """Raise RadiofixError if the extents of the anchors and of the survey differ as much as two units would."""
    if len(anchors.names) <= 2 or survey_extent_m <= 1:
        return
    anchor_extent_m = float(np.ptp(anchors.xy_m, axis=0).max())
    if not 1 / _MAX_EXTENT_RATIO < anchor_extent_m / survey_extent_m < _MAX_EXTENT_RATIO:
        raise RadiofixError(
            f"the anchors span {anchor_extent_m:,.2f} m and the survey {survey_extent_m:,.1f} m; "
            "give both in one unit, since --unit applies to both"
        )


def _is_recorded_in_motion(position_index: Array) -> bool:
    """Return whether there are many distinct positions, with few scans at each. `position_index` has each scan's."""
    scan_counts: Array = np.bincount(position_index)
    median_scan_count = float(np.median(scan_counts))
    return len(scan_counts) > _MOVING_POSITION_COUNT_THRESHOLD and median_scan_count < _MOVING_SCANS_PER_POSITION_LIMIT


def _split_trajectories(survey: Scans, position_index: Array) -> Array | None:
    """Return each scan's segment index, or None unless the survey is walked: it has times and was recorded in motion.

    A segment is a whole trajectory, or a part of one with 1 / FOLD_COUNT of the survey's scans. `survey` must be
    ordered by trajectory and time.
    """
    if survey.time_s is None or not _is_recorded_in_motion(position_index):
        return None
    track_ids = survey.compute_track_ids()
    part_index: Array = rank_within_groups(track_ids) * FOLD_COUNT // len(survey)
    segment_index: Array = np.unique(track_ids * FOLD_COUNT + part_index, return_inverse=True)[1]
    return segment_index


def _compute_median_step_m(positions: ReferencePoints, position_index: Array) -> float:
    """Return the median distance between consecutive scans, at `position_index` of the distinct `positions`."""
    steps_m: Array = np.diff(geometry.to_coordinates(positions)[position_index], axis=0)
    step_lengths_m: Array = np.linalg.norm(steps_m, axis=1)
    return float(np.median(step_lengths_m))


def _compute_fold_gap_m(points: ReferencePoints, point_fold: Array) -> float:
    """Return the median distance from a reference point to the nearest one of another fold."""
    coordinates = geometry.to_coordinates(points)
    distances_m: Array = cdist(coordinates, coordinates)
    distances_m[point_fold[:, None] == point_fold] = np.inf
    return float(np.median(distances_m.min(axis=1)))


def _assign_reference_points(
    positions: ReferencePoints, position_index: Array, segment_index: Array | None, seed: int
) -> tuple[float, ReferencePoints, Array, Array]:
    """Return the spacing in metres, the reference points, each scan's point index and each point's fold.

    Consecutive scans in motion have correlated errors. A fold is therefore a contiguous part of a continuous survey,
    or a set of whole segments of a walked one. A cluster of positions that two folds visit becomes two points.
    """
    scan_count = len(position_index)
    step_m = _compute_median_step_m(positions, position_index)
    extent_m = float(np.ptp(positions.xyz_m, axis=0).max())
    max_step_m = min(extent_m / _CONTINUOUS_MIN_STEPS_PER_EXTENT, _CONTINUOUS_MAX_STEP_M)
    is_continuous = _is_recorded_in_motion(position_index) and step_m < max_step_m
    if is_continuous and segment_index is not None and segment_index.max() < _CONTINUOUS_MAX_SEGMENT_COUNT:
        segment_index = None  # contiguous parts of so few trajectories are long enough
    scan_fold: Array = np.zeros(scan_count, int)
    radius_m = 0.0
    if segment_index is not None:
        scan_fold = segment_index % FOLD_COUNT
        radius_m = max(CONTINUOUS_CLUSTER_RADIUS_M, step_m)
    elif is_continuous:
        scan_fold = np.arange(scan_count) * FOLD_COUNT // scan_count
        radius_m = CONTINUOUS_CLUSTER_RADIUS_M
    clusters = positions
    cluster_index: Array = np.arange(len(positions.floor))
    while True:
        if radius_m:
            clusters, cluster_index = geometry.cluster_positions(positions, radius_m)
        visit_ids: Array = cluster_index[position_index] * FOLD_COUNT + scan_fold
        visits, point_index = np.unique(visit_ids, return_inverse=True)
        if len(visits) <= MAX_REFERENCE_POINT_COUNT:
            break
        growth = max((len(visits) / MAX_REFERENCE_POINT_COUNT) ** 0.5, _MIN_RADIUS_GROWTH)
        radius_m = max(radius_m, geometry.compute_spacing_m(positions) / 2) * growth
    visit_cluster, point_fold = np.divmod(visits, FOLD_COUNT)
    points = geometry.select_rows(clusters, visit_cluster)
    is_revisited = len(visits) > _MIN_VISITS_PER_CLUSTER * len(clusters.floor)
    if segment_index is not None:  # a trajectory crosses only a part of a cluster
        points = ReferencePoints(compute_group_means(point_index, positions.xyz_m[position_index]), points.floor)
        is_revisited |= _compute_fold_gap_m(points, point_fold) < _MAX_FOLD_GAP_RADII * radius_m
    # If the route never returns, no other fold covers a held-out one, so points are held out individually.
    if not is_revisited:
        point_fold = np.random.default_rng(seed).permutation(len(visits)) % FOLD_COUNT
    return geometry.compute_spacing_m(clusters), points, point_index, point_fold
