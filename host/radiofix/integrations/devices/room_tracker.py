"""Follows one device from room to room: it smooths each anchor's RSSI, and changes the room with hysteresis."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

from .room_map import MIN_DETECTED_DBM, UNDETECTED_DBM, RoomMap, to_dbm, to_milliwatts

_RSSI_TIME_CONSTANT_S = 2.8
_BASELINE_TIME_CONSTANT_S = 6.0
_MAX_TIME_STEP_S = 2.0  # so that a slow beacon is also smoothed over several scans
_RESET_GAP_S = 30.0  # after this long with no scan, the device may be anywhere
_SETTLING_SCAN_COUNT = 9  # after a reset, the device counts as moving for this many scans
_MOTION_THRESHOLD_DB = 2.0  # of the RMS difference between the smoothed RSSI and its baseline
_MOVING_MARGIN_DB = 1.5
_STATIONARY_MARGIN_DB = 8.0


@dataclass
class _Ema:
    """An exponential moving average, corrected for its start from no samples."""

    time_constant_s: float
    value: float = 0.0
    weight: float = 0.0

    def add_sample(self, sample: float, time_step_s: float) -> None:
        gain = 1 - math.exp(-time_step_s / self.time_constant_s)
        self.weight += gain * (1 - self.weight)
        self.value += gain / self.weight * (sample - self.value)


class _Link:
    """The smoothed RSSI at one anchor, and its slower baseline."""

    def __init__(self) -> None:
        self._power_mw = _Ema(_RSSI_TIME_CONSTANT_S)
        self._baseline_ema = _Ema(_BASELINE_TIME_CONSTANT_S)
        self.rssi_dbm = self.baseline_dbm = UNDETECTED_DBM

    def add_reading(self, rssi_dbm: float, time_step_s: float) -> None:
        self._power_mw.add_sample(to_milliwatts(max(rssi_dbm, UNDETECTED_DBM)), time_step_s)
        self.rssi_dbm = to_dbm(self._power_mw.value)
        self._baseline_ema.add_sample(self.rssi_dbm, time_step_s)
        self.baseline_dbm = self._baseline_ema.value


class RoomTracker:
    """One device's room. Another room needs a small lead in score while the device moves.

    At rest it needs a large one, and the scores come from the slower baseline RSSI.
    """

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}  # by anchor
        self._room: str | None = None
        self._room_map: RoomMap | None = None
        self._last_scan_s = -math.inf
        self._scan_count = 0

    def update_room(
        self, room_map: RoomMap, scan: Mapping[str, float], online_anchors: Collection[str], time_s: float
    ) -> str | None:
        """Add a `scan` (RSSI in dBm by anchor) at `time_s`, and return the room, or None if none is possible.

        An anchor that is offline keeps its last RSSI until the device moves, so its restart changes no room.
        """
        online_anchors = {*online_anchors, *scan}
        gap_s = time_s - self._last_scan_s
        self._last_scan_s = time_s
        if gap_s > _RESET_GAP_S:
            self._links = {anchor: link for anchor, link in self._links.items() if anchor not in online_anchors}
            self._scan_count = 0
        if room_map is not self._room_map:  # so that a new survey also applies to a device at rest
            self._room_map = room_map
            self._scan_count = 0
        self._scan_count += 1
        for anchor in online_anchors:
            link = self._links.setdefault(anchor, _Link())
            link.add_reading(scan.get(anchor, UNDETECTED_DBM), min(gap_s, _MAX_TIME_STEP_S))
        has_motion = self._detect_motion(online_anchors)
        if has_motion:
            self._links = {anchor: self._links[anchor] for anchor in online_anchors}
        is_moving = has_motion or self._scan_count <= _SETTLING_SCAN_COUNT
        rssi_dbm = {anchor: link.rssi_dbm if is_moving else link.baseline_dbm for anchor, link in self._links.items()}
        scores_db = room_map.score_rooms(rssi_dbm)
        best_room = max(scores_db, key=scores_db.__getitem__, default=None)
        margin_db = _MOVING_MARGIN_DB if is_moving else _STATIONARY_MARGIN_DB
        if best_room is None or self._room not in scores_db or scores_db[best_room] - scores_db[self._room] > margin_db:
            self._room = best_room
        return self._room

    def _detect_motion(self, online_anchors: Collection[str]) -> bool:
        links = [self._links[anchor] for anchor in online_anchors]
        squared_changes = [
            (link.rssi_dbm - link.baseline_dbm) ** 2 for link in links if link.rssi_dbm > MIN_DETECTED_DBM
        ]
        return bool(squared_changes) and fmean(squared_changes) > _MOTION_THRESHOLD_DB**2
