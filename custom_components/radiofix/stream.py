"""The state that the hosts and the sensors share: batches of readings out, and rooms in."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from homeassistant.components.bluetooth import MONOTONIC_TIME, BluetoothServiceInfoBleak
from homeassistant.core import CALLBACK_TYPE, HomeAssistant, callback
from homeassistant.helpers.dispatcher import async_dispatcher_send
from homeassistant.helpers.event import async_track_time_interval
from homeassistant.util.hass_dict import HassKey

from .const import DOMAIN
from .layout import describe_layout

STREAM: HassKey[Stream] = HassKey(DOMAIN)
_BATCH_INTERVAL = timedelta(seconds=0.5)
_LAYOUT_INTERVAL_S = 1.0  # polling costs less code than listening to three registries and the scanners
_MAX_BATCH_READINGS = 10_000  # ten times a large home's; newer ones are dropped

type SendEvent = Callable[[dict[str, Any]], None]


class RoomReport(NamedTuple):
    """A device's room, which is None if it is unknown, and the subscriber that reported it."""

    room: str | None
    attributes: dict[str, Any]
    subscriber: object


def get_room_signal(device_id: str) -> str:
    """Return the dispatcher signal that is sent when the device's report changes."""
    return f"{DOMAIN}_room_{device_id}"


class Stream:
    """Sends events to the subscribers, and holds their `reports` by device id. It is idle without a subscriber."""

    def __init__(self, hass: HomeAssistant) -> None:
        self._hass = hass
        self.reports: dict[str, RoomReport] = {}
        self.subscribers: dict[object, SendEvent] = {}
        self._readings: list[tuple[str, str, int, float]] = []  # device id, scanner, RSSI in dBm and monotonic time
        self._layout: dict[str, Any] = {}
        self._layout_s = 0.0
        self._stop_timer: CALLBACK_TYPE | None = None

    @callback
    def add_reading(self, device_id: str, info: BluetoothServiceInfoBleak) -> None:
        """Add a packet to the next batch."""
        if self.subscribers and len(self._readings) < _MAX_BATCH_READINGS:
            self._readings.append((device_id, info.source, info.rssi, info.time))

    @callback
    def subscribe(self, subscriber: object, send_event: SendEvent) -> None:
        """Send the layout now, and the later events until `unsubscribe`."""
        self._update_layout()
        self.subscribers[subscriber] = send_event
        send_event({"layout": self._layout})
        self._stop_timer = self._stop_timer or async_track_time_interval(
            self._hass, self._send_batch, _BATCH_INTERVAL, cancel_on_shutdown=True
        )

    @callback
    def unsubscribe(self, subscriber: object) -> None:
        """Stop sending to `subscriber`, and withdraw its reports, which would otherwise grow stale."""
        del self.subscribers[subscriber]
        for device_id in [device_id for device_id, report in self.reports.items() if report.subscriber is subscriber]:
            del self.reports[device_id]
            async_dispatcher_send(self._hass, get_room_signal(device_id))
        if not self.subscribers and self._stop_timer:
            self._stop_timer()
            self._stop_timer = None
            self._readings = []

    @callback
    def set_report(self, device_id: str, report: RoomReport) -> None:
        """Store the report of a chosen device. That of any other is ignored."""
        if any(device["id"] == device_id for device in self._layout["devices"]):
            self.reports[device_id] = report
            async_dispatcher_send(self._hass, get_room_signal(device_id))

    def _broadcast(self, event: dict[str, Any]) -> None:
        for send_event in list(self.subscribers.values()):
            send_event(event)

    def _update_layout(self) -> None:
        self._layout_s = MONOTONIC_TIME()
        if (layout := describe_layout(self._hass)) != self._layout:
            self._layout = layout
            self._broadcast({"layout": layout})

    @callback
    def _send_batch(self, _time: datetime) -> None:
        now_s = MONOTONIC_TIME()
        if now_s - self._layout_s >= _LAYOUT_INTERVAL_S:
            self._update_layout()
        readings = [
            (device_id, source, rssi_dbm, int(1000 * (now_s - time_s)) / 1000)
            for device_id, source, rssi_dbm, time_s in self._readings
        ]
        self._readings = []
        self._broadcast({"readings": readings})
