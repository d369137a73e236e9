"""The messages of the custom integration's websocket commands, `radiofix/subscribe` and `radiofix/update`."""

from typing import Annotated, NamedTuple, TypedDict

from pydantic import BaseModel, Field

PROTOCOL_VERSION = 1
DEVICE_ID_PREFIX = "ha:"
_Id = Annotated[str, Field(min_length=1, max_length=128)]


class Scanner(BaseModel):
    """A Bluetooth proxy or adapter. Its `id` stays the same when it is renamed."""

    id: _Id
    name: str
    area: str | None = None
    online: bool


class Area(BaseModel):
    """A room in Home Assistant, and the name of its floor."""

    name: str
    floor: str | None = None


class Floor(BaseModel):
    """A floor in Home Assistant."""

    name: str
    level: int | None = None


class SelectedDevice(BaseModel):
    """A device that the user selected in the integration's options."""

    id: _Id
    name: str


class Layout(BaseModel):
    """What Home Assistant knows of the site. It has no scanner while the integration is unloaded."""

    scanners: list[Scanner] = []
    areas: list[Area] = []
    floors: list[Floor] = []
    devices: list[SelectedDevice] = []

    def get_floor_name(self, area_name: str | None) -> str | None:
        """Return the name of the floor of the area `area_name`, or None if it has none or is no area."""
        return next((area.floor for area in self.areas if area.name == area_name), None)


class Packet(NamedTuple):
    """One advertisement, as one scanner received it `age_s` before the event was sent."""

    device_id: str
    scanner_id: str
    rssi_dbm: float
    age_s: float


class SubscriptionEvent(BaseModel):
    """An event of `radiofix/subscribe`: a new layout, or the packets since the previous event."""

    layout: Layout | None = None
    readings: list[Packet] = []


class RoomState(TypedDict):
    """The state of a device's room sensor. A `room` of None is unknown."""

    room: str | None
    attributes: dict[str, float | str]
