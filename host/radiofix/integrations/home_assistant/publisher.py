"""Sets each device's room sensor in Home Assistant."""

import math

from ...monitor.loop import Monitor
from ...monitor.zones import AWAY, UNKNOWN
from .client import HomeAssistantClient
from .protocol import Layout, RoomState

_ATTRIBUTE_INTERVAL_S = 10.0  # Home Assistant records every change, so a position within one room is rate-limited
_AWAY_DELAY_S = 10.0  # after a connection, in which a device that came back during the outage is detected
_MARGIN_S = 2.0  # for the jitter of the monitor's steps
_POSITION_KEYS = ("x", "y", "radius")


class RoomPublisher:
    """A listener of the monitor that keeps `client.rooms` up to date."""

    def __init__(self, client: HomeAssistantClient, monitor: Monitor) -> None:
        self._client = client
        self._monitor = monitor
        self._offline_s = monitor.session.clock.time()  # the last time with no scanner online
        self._changed_s: dict[str, float] = {}  # by device id

    def __call__(self, *_: object) -> None:
        """Update the state of each selected device."""
        now_s = self._monitor.session.clock.time()
        layout = self._client.layout or Layout()
        if not any(scanner.online for scanner in layout.scanners):
            self._offline_s = now_s
        numbers = {key: device.number for device in self._monitor.session.site.devices for key in device.id}
        rooms = {}
        for device_id in (device.id for device in layout.devices if device.id in numbers):
            state = self._build_state(numbers[device_id], layout, now_s)
            previous = self._client.rooms.get(device_id)
            is_due = now_s - self._changed_s.get(device_id, -math.inf) >= _ATTRIBUTE_INTERVAL_S
            if previous and previous["room"] == state["room"] and not is_due:
                state = previous
            elif state != previous:
                self._changed_s[device_id] = now_s
            rooms[device_id] = state
        self._client.rooms = rooms

    def _build_state(self, number: int, layout: Layout, now_s: float) -> RoomState:
        site_state = self._monitor.site_state
        presence = site_state.zones.tags.get(number)
        # The away timeout starts after two missed fixes. The room lasts as long, so that no `unknown` precedes `away`.
        room = site_state.zones.get_state(presence, now_s - 2 * presence.next_s - _MARGIN_S) if presence else UNKNOWN
        if room == UNKNOWN or (room == AWAY and now_s - self._offline_s < _AWAY_DELAY_S):
            return RoomState(room=None, attributes={})
        attributes: dict[str, float | str] = {}
        if room != AWAY and (fix := site_state.latest_fixes.get(number)):
            if fix.floor is not None:
                site = self._monitor.session.site
                attributes["floor"] = layout.get_floor_name(room) or site.get_floor_name(fix.floor)
            if fix.x is not None:
                attributes |= {key: round(getattr(fix, key), 1) for key in _POSITION_KEYS}
        return RoomState(room=room, attributes=attributes)
