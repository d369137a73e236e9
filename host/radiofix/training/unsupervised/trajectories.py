"""Orders unlabelled scans into trajectories, and selects the informative ones: most scans repeat one position."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Array

from ...io.scans import Scans, merge_waypoints
from ...tracking.batch_tracking import compute_timeline
from .censoring import estimate_sensitivity_dbm

MAX_SCAN_COUNT = 2400
_MIN_INTERVAL_S = 0.7  # more frequent scans have correlated errors, and are averaged over each second
_INTERVAL_QUANTILE = 0.1  # that is compared with the minimum
_SEGMENT_SCAN_COUNT = 30  # scans are selected in segments of this length
_BLOCK_SCAN_COUNT = 10  # motion is detected between the means of blocks of this length
_MIN_NOISE_VARIANCE_DB2 = 0.05  # keeps the motion score finite for constant readings
_MAX_MOTION_SCORE = 6.0  # a stationary tag scores 1 to 2, so this is certainly motion
_MIN_GAIN_GROUP_SCAN_COUNT = 10  # a shorter run cannot separate its gain offset from its position


@dataclass(frozen=True)
class Trajectories:
    """Scans with few or no positions, in order of time within each run. Every array has one row for each scan."""

    rssi_dbm: Array  # scans x anchors, less `gain_offset_db`
    elapsed_s: Array  # since the previous scan; negative where a run starts
    room: Array  # names, empty where unlabelled
    gain_group: Array  # scans with one number are from one tag, and share its gain offset
    gain_offset_db: Array
    waypoints: Array  # scans x 3: x and y in metres and the floor, NaN where unknown
    is_interpolated: Array  # the waypoint is not the user's, but lies on the line between two of those
    displacements_m: Array  # scans x 2: the odometry since the previous scan, NaN where unknown
    sensitivity_dbm: float  # of the receivers, before any gain offset is removed

    @staticmethod
    def create_empty(anchor_count: int) -> Trajectories:
        """Return trajectories without scans."""
        return Trajectories(
            rssi_dbm=np.empty((0, anchor_count), np.float32),
            elapsed_s=np.empty(0),
            room=np.empty(0, object),
            gain_group=np.empty(0, int),
            gain_offset_db=np.empty(0),
            waypoints=np.empty((0, 3)),
            is_interpolated=np.empty(0, bool),
            displacements_m=np.empty((0, 2)),
            sensitivity_dbm=float(RSSI_DBM_BY_CODE[0]),
        )

    def __len__(self) -> int:
        return len(self.rssi_dbm)

    @property
    def room_names(self) -> list[str]:
        """The distinct room labels, sorted."""
        return sorted(set(self.room) - {""})

    @property
    def has_waypoint(self) -> Array:
        """A mask of the scans that have an x and a y."""
        return np.asarray(np.isfinite(self.waypoints[:, 0]))

    def select_rows(self, rows: Array) -> Trajectories:
        """Return the scans at the ascending indices `rows`. A new run starts after each gap."""
        is_consecutive = np.diff(rows, prepend=-2) == 1
        return Trajectories(
            self.rssi_dbm[rows],
            np.where(is_consecutive, self.elapsed_s[rows], -1),
            self.room[rows],
            self.gain_group[rows],
            self.gain_offset_db[rows],
            self.waypoints[rows],
            self.is_interpolated[rows],
            self.displacements_m[rows],
            self.sensitivity_dbm,
        )

    def remove_gain_offsets(self, offsets_db: Array) -> Trajectories:
        """Return the scans with `offsets_db`, one for each scan, subtracted from their readings."""
        rssi_dbm = (self.rssi_dbm - offsets_db[:, None]).astype(np.float32)
        return replace(self, rssi_dbm=rssi_dbm, gain_offset_db=self.gain_offset_db + offsets_db)


def _assign_gain_groups(scans: Scans) -> Array:
    """Return an id for each scan; scans with the same id share one fitted gain offset.

    A long run has its own id, since runs may come from different tags. The short runs of one tag share an id.
    """
    run_ids = scans.compute_track_ids()
    tag_ids = replace(scans, run=None).compute_track_ids()
    is_long_run = np.bincount(run_ids)[run_ids] >= _MIN_GAIN_GROUP_SCAN_COUNT
    return np.where(is_long_run, run_ids, -1 - tag_ids)


def _merge_displacements(displacements_m: Array, group_ids: Array) -> Array:
    """Return the displacements between the mean positions of consecutive groups; NaN if a group has an unknown one."""
    path_m = pd.DataFrame(np.nan_to_num(displacements_m).cumsum(axis=0))
    is_unknown = pd.DataFrame(np.isnan(displacements_m)).groupby(group_ids).any()
    return np.asarray(path_m.groupby(group_ids).mean().diff().mask(is_unknown))


def _downsample_scans(trajectories: Trajectories) -> Trajectories:
    """Return frequent scans averaged over each second, but never across runs or room labels."""
    is_run_start = trajectories.elapsed_s < 0
    intervals_s = trajectories.elapsed_s[trajectories.elapsed_s >= 0]
    if not len(intervals_s) or np.quantile(intervals_s, _INTERVAL_QUANTILE) >= _MIN_INTERVAL_S:
        return trajectories
    time_s = pd.Series(trajectories.elapsed_s.clip(min=0)).groupby(is_run_start.cumsum()).cumsum().to_numpy()
    is_new_second = np.diff(np.floor(time_s), prepend=-1) != 0
    is_new_room = trajectories.room != np.roll(trajectories.room, 1)
    is_group_start = is_run_start | is_new_second | is_new_room
    group_intervals_s = np.diff(time_s[is_group_start], prepend=0)
    return replace(
        trajectories.select_rows(np.flatnonzero(is_group_start)),
        rssi_dbm=pd.DataFrame(trajectories.rssi_dbm).groupby(is_group_start.cumsum()).mean().to_numpy(np.float32),
        elapsed_s=np.where(is_run_start[is_group_start], -1, group_intervals_s),
        waypoints=merge_waypoints(trajectories.waypoints, is_group_start.cumsum()),
        displacements_m=_merge_displacements(trajectories.displacements_m, is_group_start.cumsum()),
    )


def _compute_motion_scores(rssi_dbm: Array) -> Array:
    """Return for each segment an F ratio: the variance of its blocks' means, over the variance that noise explains."""
    padded_dbm = np.pad(rssi_dbm, ((0, -len(rssi_dbm) % _SEGMENT_SCAN_COUNT), (0, 0)), "edge")
    shape = -1, _SEGMENT_SCAN_COUNT // _BLOCK_SCAN_COUNT, _BLOCK_SCAN_COUNT, rssi_dbm.shape[1]
    blocks_dbm = np.ma.masked_invalid(padded_dbm).reshape(shape)
    differences_db = blocks_dbm[:, :, 1:] - blocks_dbm[:, :, :-1]
    noise_variances_db2 = (differences_db**2).mean(axis=(1, 2, 3)) / 2 / _BLOCK_SCAN_COUNT
    block_variances_db2 = blocks_dbm.mean(axis=2).var(axis=1, ddof=1).mean(axis=1)
    return np.asarray(np.ma.filled(block_variances_db2 / (noise_variances_db2 + _MIN_NOISE_VARIANCE_DB2), 0))


def select_informative_rows(rssi_dbm: Array, is_labelled: Array, max_count: int) -> Array:
    """Return up to `max_count` row indices: labelled segments for up to half, then those with most motion."""
    rows = np.arange(len(rssi_dbm))
    if len(rows) <= max_count:
        return rows
    segment_index = rows // _SEGMENT_SCAN_COUNT
    scores = _compute_motion_scores(rssi_dbm).clip(max=_MAX_MOTION_SCORE)
    scores = scores + np.random.default_rng(0).random(len(scores))  # breaks ties at random
    labelled_segments = np.flatnonzero(np.bincount(segment_index, is_labelled))
    stride = 2 * len(labelled_segments) * _SEGMENT_SCAN_COUNT // max_count + 1
    scores[labelled_segments[::stride]] = np.inf
    selected_segments = np.argsort(-scores)[: max_count // _SEGMENT_SCAN_COUNT]
    return np.flatnonzero(np.isin(segment_index, selected_segments))


def build_trajectories(
    scans: Scans | None, anchor_names: tuple[str, ...], max_count: int = MAX_SCAN_COUNT
) -> Trajectories:
    """Return up to `max_count` informative scans, with a column for each of `anchor_names`."""
    if not scans:
        return Trajectories.create_empty(len(anchor_names))
    order, elapsed_ms = compute_timeline(scans, True)
    rssi_dbm = scans.get_rssi_dbm(anchor_names)[order]
    if not np.isfinite(rssi_dbm).any():
        return Trajectories.create_empty(len(anchor_names))
    trajectories = Trajectories(
        rssi_dbm=rssi_dbm,
        elapsed_s=elapsed_ms / 1000,
        room=np.full(len(order), "", object) if scans.room is None else scans.room[order],
        gain_group=_assign_gain_groups(scans)[order],
        gain_offset_db=np.zeros(len(order)),
        waypoints=np.full((len(order), 3), np.nan) if scans.waypoints is None else scans.waypoints[order],
        is_interpolated=np.zeros(len(order), bool),
        displacements_m=np.full((len(order), 2), np.nan) if scans.odometry_m is None else scans.odometry_m[order, :2],
        sensitivity_dbm=estimate_sensitivity_dbm(rssi_dbm),
    )
    trajectories = _downsample_scans(trajectories)
    is_labelled = (trajectories.room != "") | trajectories.has_waypoint
    rows = select_informative_rows(trajectories.rssi_dbm, is_labelled, max_count)
    return trajectories.select_rows(rows)
