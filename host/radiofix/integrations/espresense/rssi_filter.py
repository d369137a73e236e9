"""Filters one device's ESPresense readings: compensates their lag, and detects stuck nodes and shared ids.

A link is a device as received by one node. A transmitter is a pair of id and MAC address: a phone can have several
at once, and ESPresense smooths each separately.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

MIN_RSSI_DBM = -127
READING_TIMEOUT_S = 12.0  # a node reports every 5 s, so one message may be lost
# A reading is the mean of the last 15 s, so it lags by 7.5 s. It is then used for half a report interval, and the
# position filter lags too. It is extrapolated linearly by the sum of these.
_LEAD_S = 14.5
_MIN_SLOPE_SPAN_S = 4.0
_MAX_TRANSMITTERS = 8  # of one device; the least recently received is evicted
_GAIN_EMA_WEIGHT = 0.2  # of one pair of readings, in the gain offset between two ids

_STUCK_AFTER_S = 60.0  # four smoothing windows with an identical mean
_STUCK_ALONE_AFTER_S = 300.0  # when no other node contradicts it
_SILENT_AFTER_S = 30.0  # six reports

_MIN_OVERLAP_S = 20.0  # when an address rotates, the old and the new one overlap by one report interval at most
_MAX_FINGERPRINT_SPREAD_DB = 10.0  # between two transmitters in one device, which differ only by a constant gain
# The 15 s mean of one device cannot alternate by this much, this many times, between reports.
_MIN_SWING_DB = 8.0
_MIN_SWING_COUNT = 5
_MIN_SWINGING_LINKS = 2


class _Sample(NamedTuple):
    time_s: float
    rssi_dbm: float


@dataclass(slots=True)
class _Series:
    """The readings of one transmitter at one node."""

    time_s: float = -math.inf
    rssi_dbm: float = math.nan
    step_db: float = 0.0
    swing_count: int = 0  # consecutive large steps of alternating sign
    slope_samples: list[_Sample] = field(default_factory=list)  # oldest first

    def add_reading(self, rssi_dbm: float, now_s: float) -> float:
        """Store a reading, and return it extrapolated by _LEAD_S."""
        step_db = rssi_dbm - self.rssi_dbm
        is_swing = abs(step_db) >= _MIN_SWING_DB and step_db * self.step_db < 0
        self.swing_count = self.swing_count + 1 if is_swing and now_s - self.time_s <= READING_TIMEOUT_S else 0
        self.time_s = now_s
        self.rssi_dbm = rssi_dbm
        self.step_db = step_db

        samples = [sample for sample in self.slope_samples if now_s - sample.time_s <= READING_TIMEOUT_S]
        is_too_soon = samples and now_s - samples[-1].time_s < _MIN_SLOPE_SPAN_S
        self.slope_samples = samples[-2:] if is_too_soon else [*samples[-1:], _Sample(now_s, rssi_dbm)]
        for sample_s, sample_dbm in reversed(samples):
            if now_s - sample_s >= _MIN_SLOPE_SPAN_S:
                slope_db_per_s = (rssi_dbm - sample_dbm) / (now_s - sample_s)
                return rssi_dbm + _LEAD_S * slope_db_per_s
        return rssi_dbm


@dataclass(slots=True)
class _Transmitter:
    device_id: str
    first_s: float
    last_s: float
    series: dict[str, _Series] = field(default_factory=dict)  # by anchor

    def get_recent_series(self, now_s: float) -> dict[str, _Series]:
        """Return the series whose last reading has not timed out, by anchor."""
        return {anchor: series for anchor, series in self.series.items() if now_s - series.time_s <= READING_TIMEOUT_S}


@dataclass(slots=True)
class _Link:
    time_s: float
    rssi_dbm: float
    constant_since_s: float
    has_varied: bool = False

    @property
    def constant_duration_s(self) -> float:
        """How long the RSSI has been exactly constant."""
        return self.time_s - self.constant_since_s


def _are_apart(first: _Transmitter, second: _Transmitter, now_s: float) -> bool:
    """Return whether two transmitters are active at once, with fingerprints that differ by more than a gain."""
    overlap_s = min(first.last_s, second.last_s) - max(first.first_s, second.first_s)
    first_dbm, second_dbm = (
        {anchor: series.rssi_dbm for anchor, series in transmitter.get_recent_series(now_s).items()}
        for transmitter in (first, second)
    )
    if overlap_s < _MIN_OVERLAP_S or not first_dbm or not second_dbm:
        return False
    common_anchors = first_dbm.keys() & second_dbm.keys()
    if common_anchors.isdisjoint(max(scan, key=scan.__getitem__) for scan in (first_dbm, second_dbm)):
        return True
    differences_db = [first_dbm[anchor] - second_dbm[anchor] for anchor in common_anchors]
    return max(differences_db) - min(differences_db) > _MAX_FINGERPRINT_SPREAD_DB


class DeviceLinks:
    """The links of one device. `is_online(anchor)` is whether its missing readings are non-detections.

    `stuck_rssi_dbm` has the repeated value of each stuck node, by anchor name.
    """

    def __init__(self, is_online: Callable[[str], bool]) -> None:
        self._is_online = is_online
        self._transmitters: dict[tuple[str, str], _Transmitter] = {}  # oldest first
        self._links: dict[str, _Link] = {}
        self._gain_offsets_db: dict[str, float] = {}  # by id, relative to the first id that was received
        self.stuck_rssi_dbm: dict[str, float] = {}

    def filter_reading(self, anchor: str, device_id: str, mac: str, rssi_dbm: float, now_s: float) -> float | None:
        """Return the RSSI in dBm, compensated for lag and the id's gain, or None if the reading must not be used.

        That is so if the node is stuck, or also reports an older transmitter, whose power may differ.
        """
        transmitter = self._get_transmitter(device_id, mac, now_s)
        series = transmitter.series.get(anchor) or transmitter.series.setdefault(anchor, _Series())
        previous_s = max(series.time_s, now_s - READING_TIMEOUT_S)
        compensated_dbm = series.add_reading(rssi_dbm, now_s)
        for older in self._transmitters.values():
            if older is transmitter:
                break
            if anchor in older.series and older.series[anchor].time_s > previous_s:
                self._update_gain_offset(device_id, older.device_id, older.series[anchor].rssi_dbm - rssi_dbm)
                return None
        self._update_link(anchor, rssi_dbm, now_s)
        if anchor in self.stuck_rssi_dbm:
            return None
        return min(max(compensated_dbm + self._gain_offsets_db[device_id], MIN_RSSI_DBM), -1)

    def is_id_shared(self, now_s: float) -> bool:
        """Return whether the recent readings of one id come from two positions."""
        for transmitter in self._transmitters.values():
            recent_series = transmitter.get_recent_series(now_s).values()
            if sum(series.swing_count >= _MIN_SWING_COUNT for series in recent_series) >= _MIN_SWINGING_LINKS:
                return True
        pairs = combinations(self._transmitters.values(), 2)
        return any(first.device_id == second.device_id and _are_apart(first, second, now_s) for first, second in pairs)

    def _get_transmitter(self, device_id: str, mac: str, now_s: float) -> _Transmitter:
        transmitters = self._transmitters
        key = (device_id, mac)
        if key not in transmitters:
            if len(transmitters) == _MAX_TRANSMITTERS:
                del transmitters[min(transmitters, key=lambda other: transmitters[other].last_s)]
            transmitters[key] = _Transmitter(device_id, now_s, now_s)
            self._gain_offsets_db.setdefault(device_id, 0.0)
        transmitters[key].last_s = now_s
        return transmitters[key]

    def _update_gain_offset(self, device_id: str, other_id: str, difference_db: float) -> None:
        """Track the difference in transmit power, so that a change of id does not look like a move.

        `difference_db` is the RSSI of `other_id` minus that of `device_id`, at one node.
        """
        offsets_db = self._gain_offsets_db
        if device_id == other_id:
            return
        step_db = _GAIN_EMA_WEIGHT * (difference_db + offsets_db[other_id] - offsets_db[device_id])
        if device_id == next(iter(offsets_db)):
            offsets_db[other_id] -= step_db
        else:
            offsets_db[device_id] += step_db

    def _update_link(self, anchor: str, rssi_dbm: float, now_s: float) -> None:
        link = self._links.get(anchor)
        if not link or link.rssi_dbm != rssi_dbm:
            self._links[anchor] = _Link(now_s, rssi_dbm, now_s, has_varied=bool(link))
            self.stuck_rssi_dbm.pop(anchor, None)
            return
        if now_s - link.time_s > READING_TIMEOUT_S:  # an outage or a slow advertiser does not imply a node fault
            link.constant_since_s = now_s
        link.time_s = now_s
        if link.constant_duration_s >= _STUCK_AFTER_S and self._is_stuck(link, now_s):
            self.stuck_rssi_dbm[anchor] = rssi_dbm

    def _is_stuck(self, link: _Link, now_s: float) -> bool:
        """Return whether `link`, whose RSSI is constant, outlasts the device.

        A stationary device can give a constant mean too, so the other nodes must have lost it. A fractional mean comes
        from varying samples, and is unlikely to repeat exactly, so it needs less of that evidence.
        """
        constant_count = missing_count = 0
        for anchor, other in self._links.items():
            if now_s - other.time_s >= _SILENT_AFTER_S:
                missing_count += other.time_s >= link.constant_since_s - READING_TIMEOUT_S and self._is_online(anchor)
            elif other.constant_duration_s >= _STUCK_AFTER_S:
                constant_count += 1
            else:
                return False
        if link.rssi_dbm.is_integer():
            return missing_count > constant_count
        is_frozen_alone = constant_count == 1 and link.has_varied and link.constant_duration_s >= _STUCK_ALONE_AFTER_S
        return missing_count >= constant_count or is_frozen_alone
