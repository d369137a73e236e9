"""Groups the rows of a packet log, which has one reading in each row, into scans.

Here `packets` is a `Scans` with one row for each packet and a single column of RSSI.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array
from radiofix_node.scanning.mean_power import POWER_DECADE_DB

from ..scans import Anchors, Scans, merge_waypoints
from .positions import POSITION_DECIMALS
from .raw_table import RawTable

# What `radiofix survey` records of each anchor beside its reading.
ANCHOR_HISTORY_COLUMNS = ("anchor_number", "anchor_x", "anchor_y", "anchor_floor")
MIN_ANCHOR_MOVE_M = 1.0  # a smaller change is a corrected measurement of the same position
_MAX_BURST_GAP_S = 0.1  # between the timestamps that a phone gives the readings of one scan
_MAX_INTERMEDIATE_GAP_FRACTION = 0.01  # with more gaps between that and the window, packets are a continuous stream
_MIN_SHARED_TIMESTAMP_FRACTION = 0.8  # of the packets, from which the log has one timestamp for each scan
_WINDOW_EPSILON = 1e-5  # keeps a packet on a window's boundary in the later window despite rounding


@dataclass(frozen=True)
class AnchorHistory:
    """The anchors of a packet log, after applying the renames and moves that it records."""

    names: Array  # shape (rows,): the latest name of each row's anchor
    is_current: Array  # shape (rows,): the anchor has not been moved or replaced since that row
    latest_anchors: Anchors | None = None


def read_anchor_history(table: RawTable, names: Array) -> AnchorHistory:
    """Apply the table's `ANCHOR_HISTORY_COLUMNS`, if it has them, to the anchor name of each row."""
    if not set(ANCHOR_HISTORY_COLUMNS) <= set(table.column_names):
        return AnchorHistory(names, np.ones(len(names), bool))
    rows = pd.DataFrame({"name": names})
    for column_name in ANCHOR_HISTORY_COLUMNS:
        column = table.column_names.index(column_name)
        table.used_columns.add(column)
        rows[column_name.removeprefix("anchor_")] = table.parse_numbers(column).values
    identities = np.where(rows.number.isna(), names, "#" + rows.number.astype(str))
    latest = rows.groupby(identities).transform("last")
    # A name that was reassigned refers to the last board that had it.
    numbers = latest.number.fillna(0)
    is_last_board = (numbers == numbers.groupby(latest.name).transform("last")).to_numpy()
    distance_m = np.hypot(rows.x - latest.x, rows.y - latest.y)
    has_moved = (distance_m > MIN_ANCHOR_MOVE_M) | ((rows.floor - latest.floor).abs() > 0)
    if has_moved.any():
        table.notes.append(f"readings from before {latest.name[has_moved].iloc[0]!r} was moved are not used")
    records = latest[is_last_board].drop_duplicates("name").dropna(subset=["x", "y", "floor"])
    anchors = Anchors(
        names=tuple(records.name),
        xy_m=records[["x", "y"]].to_numpy(),
        floor=records.floor.to_numpy(int),
        numbers=tuple(None if np.isnan(number) else int(number) for number in records.number),
    )
    is_current = is_last_board & ~has_moved.to_numpy()
    return AnchorHistory(latest.name.to_numpy(object), is_current, anchors if len(records) else None)


def _number_distinct_rows(keys: pd.DataFrame) -> Array:
    """Return an integer for each row that is shared by equal rows, in order of first appearance."""
    return np.asarray(keys.groupby(list(keys.columns), sort=False).ngroup())


def has_coarse_timestamps(packets: Scans, anchor_ids: Array, window_s: float) -> bool:
    """Return whether one timestamp typically covers several scans."""
    if packets.time_s is None:
        return False
    keys = pd.DataFrame({"track": packets.compute_track_ids(), "time_s": packets.time_s, "anchor": anchor_ids})
    steps_s = np.diff(np.unique(packets.time_s))
    return bool(keys.duplicated().mean() > 0.5 and (not len(steps_s) or np.median(steps_s) > 2 * window_s))


def has_one_position_per_timestamp(packets: Scans) -> bool:
    """Return whether each timestamp has a single position or room, as when a survey timestamps its points."""
    position_ids = packets.room if packets.xyz_m is None else _number_distinct_rows(pd.DataFrame(packets.xyz_m))
    return position_ids is not None and bool(pd.Series(position_ids).groupby(packets.time_s).nunique().max() == 1)


def assign_scan_indices(packets: Scans, anchor_ids: Array, scan_labels: Array | None, window_s: float) -> Array:
    """Return the index of each packet's scan, in order of first appearance. No scan spans tracks, floors or rooms."""
    keys = pd.DataFrame({"track": packets.compute_track_ids()})
    for name, labels in (("floor", packets.floor), ("room", packets.room)):
        if labels is not None:
            keys[name] = labels
    xyz_m = packets.xyz_m
    position_ids = np.zeros(len(packets)) if xyz_m is None else _number_distinct_rows(pd.DataFrame(xyz_m))
    if scan_labels is not None:
        keys["position"] = position_ids
        keys["scan"] = scan_labels
    elif packets.time_s is None:  # the nth packet of an anchor at a position belongs to the nth scan there
        keys["position"] = position_ids
        keys["scan"] = keys.assign(anchor=anchor_ids).groupby([*keys.columns, "anchor"]).cumcount()
    else:
        time_s = pd.Series(packets.time_s)
        keys["scan"] = _group_by_time(pd.DataFrame({"track": keys["track"], "time_s": time_s}), window_s)
        dwell_s = time_s.groupby(position_ids).max() - time_s.groupby(position_ids).min()
        if dwell_s.median() >= window_s:  # a stationary survey, in which a scan must not span two positions
            keys["position"] = position_ids
    return _number_distinct_rows(keys)


def _group_by_time(packet_times: pd.DataFrame, window_s: float) -> pd.Series:
    """Return a scan key for each row of `track` and `time_s`: its timestamp, its burst, or its window."""
    time_s = packet_times.time_s
    packets_per_timestamp = packet_times.groupby(["track", "time_s"]).time_s.transform("size")
    if (packets_per_timestamp > 1).mean() > _MIN_SHARED_TIMESTAMP_FRACTION:
        return time_s
    if (burst_ids := _find_bursts(packet_times, window_s)) is not None:
        return burst_ids
    elapsed_s = time_s - time_s.groupby(packet_times.track).transform("min")
    return np.floor(elapsed_s / window_s + _WINDOW_EPSILON)


def _find_bursts(packet_times: pd.DataFrame, window_s: float) -> pd.Series | None:
    """Return each packet's burst, where short bursts are more than `window_s` apart; None for a continuous stream.

    Fixed windows could split such a burst.
    """
    ordered = packet_times.sort_values(["track", "time_s"], kind="stable")
    gaps_s = ordered.groupby("track").time_s.diff()
    intermediate_fraction = gaps_s.between(_MAX_BURST_GAP_S, window_s).mean()
    if intermediate_fraction > _MAX_INTERMEDIATE_GAP_FRACTION or not (gaps_s > window_s).any():
        return None
    burst_ids = (~(gaps_s < _MAX_BURST_GAP_S)).cumsum()  # a track's first gap is NaN, and starts a burst
    median_duration_s = ordered.time_s.groupby(burst_ids).agg(np.ptp).median()
    return burst_ids.sort_index() if median_duration_s < window_s / 2 else None


def aggregate_packets(
    packets: Scans, anchor_indices: Array, names: tuple[str, ...], scan_indices: Array, recorded_anchors: Anchors | None
) -> Scans:
    """Return one row for each scan, with the mean position and each anchor's mean power in dBm.

    `anchor_indices` indexes `names`, and is -1 for a packet to drop. Each of `recorded_anchors` has a row in every scan
    for which it was installed, so it is marked absent from the others.
    """
    scans = packets.select_rows(np.unique(scan_indices, return_index=True)[1])
    is_used = anchor_indices >= 0
    powers = pd.Series(10 ** (packets.rssi_dbm[is_used, 0].astype(float) / POWER_DECADE_DB))
    mean_powers = powers.groupby([scan_indices[is_used], anchor_indices[is_used]]).mean()
    cells = mean_powers.index.get_level_values(0), mean_powers.index.get_level_values(1)
    rssi_dbm = np.full((len(scans), len(names)), np.nan, np.float32)
    rssi_dbm[cells] = (POWER_DECADE_DB * np.log10(mean_powers)).round(3)
    scans = replace(scans, anchors=names, rssi_dbm=rssi_dbm)
    if recorded_anchors:
        absent_mask = np.tile([name in recorded_anchors.names for name in names], (len(scans), 1))
        absent_mask[cells] = False
        scans = replace(scans, absent_mask=absent_mask, recorded_anchors=recorded_anchors)
    if packets.xyz_m is not None:
        mean_xyz_m = pd.DataFrame(packets.xyz_m).groupby(scan_indices).mean().to_numpy()
        scans = replace(scans, xyz_m=mean_xyz_m.round(POSITION_DECIMALS))
    if packets.waypoints is not None:
        scans = replace(scans, waypoints=merge_waypoints(packets.waypoints, scan_indices))
    return scans
