"""The entries of a site file: anchors, tags, third-party devices, zones, walls, racks and floors."""

import math
import re
import zlib
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import shapely
from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, field_serializer, model_validator

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import MAX_COORDINATE_M, Array
from radiofix_node.protocol import messages

_FIRST_DEVICE_NUMBER = 2**32  # above every node's number
DEFAULT_BATTERY_LOW_V = 3.4  # a lithium-ion cell is nearly empty, and a 3.3 V regulator starts to drop out
_MAX_DEVICE_IDS = 16
SIMULATED_SCANNER_PREFIX = "simulated:"  # of the id of a scanner that `radiofix sim` serves
MAX_INTERVAL_S = 3600
MAX_NAME_CHARS = 64
_MAX_HEIGHT_M = 50  # above the roof of a high-bay warehouse
_MAX_ATTENUATION_DB = 60  # more leaves no signal at any distance
RESERVED_ROOM_NAMES = ("away", "no zone", "outside", "unknown", "unobserved")  # states that `history` and MQTT report
_PIXEL_STEP_BY_DIRECTION = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Metres = Annotated[float, Field(ge=-MAX_COORDINATE_M, le=MAX_COORDINATE_M)]
Seconds = Annotated[float, Field(ge=0.1, le=MAX_INTERVAL_S)]
Height = Annotated[float, Field(ge=0, le=_MAX_HEIGHT_M)]
Attenuation = Annotated[float, Field(ge=0, le=_MAX_ATTENUATION_DB)]
DeviceId = Annotated[str, Field(min_length=1, max_length=128)]
Direction = Literal["right", "left", "down", "up"]


def is_reserved_room_name(name: str) -> bool:
    """Return whether `name` is in RESERVED_ROOM_NAMES, ignoring case and extra whitespace."""
    return " ".join(name.split()).casefold() in RESERVED_ROOM_NAMES


class Entry(BaseModel):
    """The base of every table in site.toml. It rejects unknown keys, and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Anchor(Entry):
    """A fixed radio at `x` and `y`, in metres. One without a `number` is a third-party device.

    `x` and `y` are NaN if site.toml omits them, for `learn` to estimate. `scanner` is the id of a Bluetooth
    scanner in Home Assistant, and the fields after it are copied from there.
    """

    name: Name
    number: int | None = Field(None, ge=1, le=messages.MAX_ANCHOR)
    x: Metres = math.nan
    y: Metres = math.nan
    floor: int = 0
    height_m: Height | None = None  # above its floor
    gateway: bool = False
    relay: bool = False
    listen: bool = False
    scanner: DeviceId | None = Field(None, exclude=True)
    area: Name | None = Field(None, exclude=True)  # the room that it is in
    former_names: list[Name] = Field([], exclude=True)  # under which a survey of rooms may have its readings
    moved_at: AwareDatetime | None = Field(None, exclude=True)  # its earlier readings in that survey are not used

    @property
    def position(self) -> tuple[float, float, float]:
        """x and y in metres, and the floor."""
        return self.x, self.y, self.floor

    @property
    def has_position(self) -> bool:
        """Whether x and y are known."""
        return not math.isnan(self.x)

    @field_serializer("x", "y")
    def _serialise_coordinate(self, value_m: float) -> float | None:
        return None if math.isnan(value_m) else value_m  # JSON has no NaN

    @model_validator(mode="after")
    def _check_coordinates(self) -> Self:
        if math.isnan(self.x) != math.isnan(self.y):
            raise ValueError("an anchor needs both x and y, or neither")
        return self

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.listen and (self.relay or not self.number):
            raise ValueError("an anchor that listens needs a number, and cannot relay")
        if self.gateway and (self.listen or not self.number):
            raise ValueError("a gateway needs a number, and cannot listen")
        if self.scanner and self.number:
            raise ValueError("an anchor that is a scanner of Home Assistant has no number")
        return self


class Tag(Entry):
    """A mobile node that computes its own position. Its intervals override the site's."""

    name: Name
    number: int = Field(gt=messages.MAX_ANCHOR, le=65_000)
    interval_s: Seconds | None = None
    still_interval_s: Seconds | None = None
    motion_pin: int | None = Field(None, ge=0, le=48)
    battery_pin: int | None = Field(None, ge=0, le=48)
    battery_divider: float = Field(2, ge=1, le=100)
    battery_low_v: float = Field(DEFAULT_BATTERY_LOW_V, ge=0, le=1000)


def _to_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class Device(Entry):
    """A phone or beacon. In site.toml, `id` is one id or a list of them."""

    name: Name
    id: Annotated[list[DeviceId], BeforeValidator(_to_list), Field(min_length=1, max_length=_MAX_DEVICE_IDS)]

    @cached_property
    def keys(self) -> list[str]:
        """The normalised form of each id."""
        return [normalize_device_id(device_id) for device_id in self.id]

    @cached_property
    def number(self) -> int:
        """Its node number in the log, which depends only on the first id."""
        return _FIRST_DEVICE_NUMBER + zlib.crc32(self.keys[0].encode())

    @model_validator(mode="after")
    def _check_no_irk(self) -> Self:
        if any(device_id.lower().startswith("irk:") or device_id.endswith("==") for device_id in self.id):
            raise ValueError(
                "an IRK is a secret, and this file is not; add the device with `radiofix devices --add NAME --id ID`"
            )
        return self


def normalize_device_id(text: str) -> str:
    """Return the normalised form of a device id. Addresses, iBeacons and `eddystone:` ids become hexadecimal."""
    text = re.sub(r"^(known|ibeacon|eddystone):", "", text.strip().lower())
    if match := re.fullmatch(r"([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})[-_](\d{1,5})[-_](\d{1,5})", text):
        text = f"{match[1]}{int(match[2]):04x}{int(match[3]):04x}"
    return normalise_anchor_name(text)


def to_advertised_key(key: str) -> str:
    """Return the Eddystone UID for ESPresense's `eddy:` key, which repeats the fifth byte; other keys are unchanged.

    This is not part of `normalize_device_id`, because logs identify a device by a checksum of that.
    """
    match = re.fullmatch(r"eddy:([0-9a-f]{8})([0-9a-f]{2})\2([0-9a-f]{10})-([0-9a-f]{12})", key)
    return "".join(match.groups()) if match else key


def to_espresense_key(key: str) -> str:
    """Return ESPresense's `eddy:` key for an Eddystone UID; other keys are unchanged."""
    return f"eddy:{key[:10]}{key[8:20]}-{key[20:]}" if re.fullmatch(r"[0-9a-f]{32}", key) else key


class _Area(Entry):
    """A polygon on one floor. Its corners are in metres."""

    floor: int = 0
    polygon: list[tuple[Metres, Metres]] = Field(min_length=3)

    @cached_property
    def shape(self) -> shapely.Polygon:
        """The polygon as a geometry."""
        return shapely.Polygon(self.polygon)

    @model_validator(mode="after")
    def _check_polygon(self) -> Self:
        if not self.shape.is_valid:
            raise ValueError("polygon crosses itself or has no area")
        return self


class Zone(_Area):
    """A named area, such as a room. Its edges are walls, unless it is `open`, as a bay of a hall is."""

    name: Name
    open: bool = False


class Rack(_Area):
    """An obstacle with an area, such as shelving. A path through it loses `attenuation_db`."""

    name: Name | None = None
    attenuation_db: Attenuation = 6.0


class Wall(Entry):
    """A polyline through `points`, in metres. A path across it loses `attenuation_db`."""

    name: Name | None = None
    floor: int = 0
    points: list[tuple[Metres, Metres]] = Field(min_length=2)
    attenuation_db: Attenuation = 3.0

    @cached_property
    def shape(self) -> shapely.LineString:
        """The polyline as a geometry."""
        return shapely.LineString(self.points)


class Floor(Entry):
    """A floor, with an optional plan image and the transform from site coordinates to its pixels."""

    number: int = 0
    name: Name | None = None
    attenuation_db: Attenuation | None = None  # of a path between this floor and the one below
    plan: str | None = None
    metres_per_pixel: float | None = Field(None, gt=0)
    origin_px: tuple[float, float] = (0, 0)
    x_axis: Direction = "right"
    y_axis: Direction = "up"

    @property
    def axes(self) -> Array:
        """The unit vectors of x and y in image coordinates (right, down), as the rows of a 2 x 2 array."""
        return np.array([_PIXEL_STEP_BY_DIRECTION[self.x_axis], _PIXEL_STEP_BY_DIRECTION[self.y_axis]])

    @model_validator(mode="after")
    def _check_plan(self) -> Self:
        if self.plan and not self.metres_per_pixel:
            raise ValueError("a plan needs metres_per_pixel")
        if self.axes[0] @ self.axes[1]:
            raise ValueError("x_axis and y_axis must be at right angles")
        return self
