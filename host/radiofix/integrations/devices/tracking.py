"""Turns RSSI readings of the site's devices, from any source, into fixes in the log."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import shapely

from radiofix_codegen.model.model_types import Model

from ...gateway.session import GatewaySession
from ...log.records import Fix, Value
from ...site import Device, Site
from ...site.entries import to_advertised_key, to_espresense_key
from ...site.model_compatibility import map_site_to_model_names
from ...tracking.tracker import Tracker
from .room_map import RoomMap
from .room_tracker import RoomTracker

_MAX_FIXES_PER_SECOND = 100  # for all devices together, which bounds the host's CPU load
_MAX_BURST_S = 15.0  # all receivers report one advertisement within this time
_MAX_ADVERTISING_INTERVAL_S = 600.0  # a longer gap is an absence
_GAP_COUNT = 3  # the advertising interval is the minimum of this many gaps, since advertisements can be missed
_RANGE_MARGIN_DB = 10.0  # a receiver within this of the strongest reading is in range of the device
_MIN_TIME_STEP_S = 0.001  # the log's resolution; a device's fixes have strictly increasing times


class DeviceReading(NamedTuple):
    """One receiver's reading of a device."""

    rssi_dbm: float
    latency_s: float  # from the measurement to its arrival; 0 if the RSSI is extrapolated to the present
    timeout_s: float  # how long it stays valid after its arrival
    interval_s: float = 0  # between the device's advertisements, if the receiver reports it


class _ReceivedReading(NamedTuple):
    reading: DeviceReading
    received_s: float


@dataclass
class _DeviceState:
    """The tracker and the latest readings of one device. Times are on the steady clock."""

    device: Device
    due_s: float
    tracker: Tracker | None = None
    room_tracker: RoomTracker = field(default_factory=RoomTracker)
    fix_number: int = 0
    has_new_readings: bool = False
    last_fix_s: float = -math.inf
    readings: dict[str, _ReceivedReading] = field(default_factory=dict)  # by anchor
    values: dict[str, Value] = field(default_factory=dict)
    received_s: float = -math.inf
    burst_start_s: float = -math.inf  # a burst is a sequence of readings with no gap
    gaps_s: deque[float] = field(default_factory=lambda: deque(maxlen=_GAP_COUNT))

    def estimate_advertising_interval_s(self) -> float:
        """Return the time between advertisements, or 0 if it is unknown or the readings are continuous."""
        if self.received_s - self.burst_start_s > _MAX_BURST_S:
            return 0
        reported_s = [reading.interval_s for reading, _ in self.readings.values() if reading.interval_s]
        return min(min(self.gaps_s or reported_s, default=0), _MAX_ADVERTISING_INTERVAL_S)


def _is_in_zone(fix: Fix, site: Site) -> bool:
    return any(zone.floor == fix.floor and shapely.intersects_xy(zone.shape, fix.x, fix.y) for zone in site.zones)


class DeviceTracker:
    """Locates the site's devices. Receivers report independently, so a scan is each anchor's latest valid reading.

    Each DeviceSource calls `add_reading` and then `step`, and has its `get_online_until_s` in `sources`.
    A device's fixes are `doubtful` until the time that `doubtful_until_s` has for its number. Without a `model`,
    fixes have a scan and no position. With a `room_map` they also name a room, unless the model has better ones.
    """

    def __init__(self, session: GatewaySession, model: Model | None) -> None:
        self.session = session
        self.model = model
        self.room_map: RoomMap | None = None
        self.scans_per_interval = 1
        self.sources: list[Callable[[str], float]] = []
        self.doubtful_until_s: dict[int, float] = {}
        self._session_number = max(int(session.clock.wall_time()), session.log.get_max_session() + 1)
        self._states: dict[int, _DeviceState] = {}  # by device number
        self.reload_site()

    def reload_site(self) -> None:
        """Load the site's devices. `devices_by_key` has each by every key under which a receiver may report it."""
        site = self.session.site
        self._devices_by_number = {device.number: device for device in site.devices}
        self.devices_by_key = {
            variant: device
            for device in site.devices
            for key in device.keys
            for variant in (to_advertised_key(key), to_espresense_key(key))
        }
        self.devices_by_key |= {key: device for device in site.devices for key in device.keys}
        self._period_s = max(site.interval_s / self.scans_per_interval, len(site.devices) / _MAX_FIXES_PER_SECOND)
        self._model_anchor_names = map_site_to_model_names(site.to_device_site(), self.model) if self.model else {}
        self._states = {number: state for number, state in self._states.items() if number in self._devices_by_number}
        for state in self._states.values():
            state.device = self._devices_by_number[state.device.number]
            state.readings = {}

    def set_model(self, model: Model) -> None:
        """Use `model` from now on, and reset every tracker."""
        self.model = model
        self.reload_site()
        for state in self._states.values():
            state.tracker = None

    def get_coverage_time_s(self, node: int, last_fix: Fix | None) -> float | None:
        """Return the latest time at which a receiver in range of the device was reporting, or -inf if none is.

        A device that no receiver could detect is not away. Returns None if `node` is not a device.
        """
        if node not in self._devices_by_number:
            return None
        scan = last_fix.scan if last_fix else {}
        anchor_names = self.session.site.anchor_names
        min_rssi_dbm = max(scan.values(), default=0) - _RANGE_MARGIN_DB
        in_range = {anchor for anchor in anchor_names & scan.keys() if scan[anchor] >= min_rssi_dbm} or anchor_names
        return max((source(anchor) for source in self.sources for anchor in in_range), default=-math.inf)

    def add_reading(
        self, device: Device, anchor: str, reading: DeviceReading, now_s: float, values: dict[str, Value]
    ) -> None:
        """Add the reading of `device` that arrived from `anchor` at `now_s`. `values` go into the next fix."""
        if device.number not in self._states:
            self._states[device.number] = _DeviceState(device, now_s)
        state = self._states[device.number]
        if (gap_s := now_s - state.received_s) > reading.timeout_s:
            if state.received_s - state.burst_start_s > _MAX_BURST_S:
                state.gaps_s.clear()
            elif gap_s <= _MAX_ADVERTISING_INTERVAL_S:
                state.gaps_s.append(gap_s)
            state.burst_start_s = now_s
            state.due_s = now_s + self._period_s  # wait for the other receivers' reports
        state.received_s = now_s
        state.readings[anchor] = _ReceivedReading(reading, now_s)
        state.has_new_readings = True
        state.values |= values

    def step(self) -> None:
        """Add a fix to the session for each device that has new readings and is due."""
        now_s = self.session.clock.time()
        for state in self._states.values():
            if not state.has_new_readings or now_s < state.due_s:
                continue
            state.has_new_readings = False
            is_on_schedule = now_s < state.due_s + self._period_s / 2
            state.due_s = (state.due_s if is_on_schedule else now_s) + self._period_s
            state.readings = {
                anchor: entry
                for anchor, entry in state.readings.items()
                if now_s - entry.received_s <= entry.reading.timeout_s
            }
            if state.readings:
                self.session.add_fix(self._add_room(self._make_fix(state, now_s), state))

    def _is_online(self, anchor: str) -> bool:
        return any(source(anchor) > -math.inf for source in self.sources)

    def _add_room(self, fix: Fix, state: _DeviceState) -> Fix:
        """Return `fix` with the room from `room_map`, unless a room classifier or the site's zones determine it.

        Zones do so for a position within them, until rooms are surveyed. A position that is not `ok` is dropped, since
        only an `ok` fix can change a device's room.
        """
        if not self.room_map or (self.model and self.model.is_room_classifier):
            return fix
        site = self.session.site
        online_anchors = [name for name in site.anchor_names if self._is_online(name)]
        room = state.room_tracker.update_room(self.room_map, fix.scan, online_anchors, state.last_fix_s)
        has_position = fix.status == "ok" and not fix.outside
        if not room or (has_position and not self.room_map.is_surveyed and _is_in_zone(fix, site)):
            return fix
        if has_position:
            return replace(fix, room=room)
        floor = self.room_map.floors[room]
        return replace(fix, room=room, floor=floor, status="ok", outside=False, x=None, y=None, z=None, radius=None)

    def _make_fix(self, state: _DeviceState, now_s: float) -> Fix:
        """Update the device's tracker with its readings, and return its next fix, at their mean measurement time."""
        state.fix_number += 1
        values = state.values
        state.values = {}
        if self.model and not state.tracker:
            state.tracker = Tracker(self.model)
        scan = {anchor: reading.rssi_dbm for anchor, (reading, _) in state.readings.items()}
        measured_s = fmean(
            received_s - reading.latency_s if reading.latency_s else now_s
            for reading, received_s in state.readings.values()
        )
        state.last_fix_s = max(measured_s, state.last_fix_s + _MIN_TIME_STEP_S)
        skew_s = self.session.clock.wall_time() - now_s
        model_scan = {self._model_anchor_names.get(anchor, anchor): rssi_dbm for anchor, rssi_dbm in scan.items()}
        estimate = state.tracker.update(model_scan, state.last_fix_s) if state.tracker else None
        status = estimate.status if estimate else "unknown"
        if status == "ok" and now_s < self.doubtful_until_s.get(state.device.number, -math.inf):
            status = "doubtful"
        report_interval_s = max(reading.timeout_s / 2 for reading, _ in state.readings.values())
        return Fix(
            tag=state.device.name,
            node=state.device.number,
            session=self._session_number,
            number=state.fix_number,
            t=round(state.last_fix_s + skew_s, 3),
            **{name: getattr(estimate, name, None) for name in ("x", "y", "z", "floor", "radius")},
            status=status,
            next_s=math.ceil(max(self._period_s, report_interval_s, state.estimate_advertising_interval_s())),
            hops=0,
            phases_us={},
            scan=scan,
            outside=bool(estimate and estimate.outside),
            room=estimate.zone if estimate and estimate.x is None else None,
            values=values,
            odometry={},
            skew_s=skew_s,
        )
