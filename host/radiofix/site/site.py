"""The schema of site.toml, and the values that are derived from it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import shapely
from pydantic import Field, PrivateAttr, model_validator
lazy from PIL import Image, ImageOps

from radiofix_codegen.firmware.build import SCANNER_MODULES
from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import DEFAULT_TAG_HEIGHT_M, MAX_EXTENT_M, Array, Obstacle, Room, Structure

from ..errors import RadiofixError, format_names
from ..io.scans import Anchors
from .entries import (
    MAX_INTERVAL_S,
    SIMULATED_SCANNER_PREFIX,
    Anchor,
    Device,
    Entry,
    Floor,
    Height,
    Name,
    Rack,
    Seconds,
    Tag,
    Wall,
    Zone,
)
from .floor_plan import compute_serpentine_grid
from .keys import read_key
from .sleep_policy import MIN_HEARTBEAT_S

SITE_FILE = "site.toml"
ROOMS_FILE = "rooms.csv"
SIMULATION_DIRECTORY = "sim"
# The position that a survey has asked its user to go to. A virtual tag follows it.
SURVEY_POSITION_FILE = f"{SIMULATION_DIRECTORY}/here.json"
FORMAT_VERSION = 1
PLAN_FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
FIRST_TAG_NUMBER = 1001
SAFE_TXPOWER_DBM = 8.5  # many small ESP32-C3 boards cannot transmit at a higher power
RADIOS = sorted(SCANNER_MODULES)
_MAX_LISTED_NODES = 12  # in an error message
_MAX_NODE_NUMBER = 0xFFFF  # the protocol's field has 16 bits
_STATIONARY_INTERVAL_FACTOR = 6  # the default stationary interval, in fix intervals
_DEFAULT_HEARTBEAT_S = 3600.0  # the stationary interval of a tag that its motion sensor wakes
_MIN_STATUS_INTERVAL_S = 10
_MAX_STATUS_REPORTS_PER_S = 2  # from all anchors, so that they do not saturate the gateway's serial link
_MIN_EXTENT_M = 2.0
_DEFAULT_EXTENT_M = 12.0
_ANCHOR_MARGIN_M = 1.0  # of the area around the anchors, on a floor without zones


class FixIntervals(NamedTuple):
    """The time between a tag's fixes while it moves, and while it is stationary."""

    moving_s: float
    stationary_s: float


def _check_unique(key: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{key} {value!r} is used twice")


class Site(Entry):
    """A validated site.toml. The fields are its keys, which docs/site-file.md describes."""

    format: int = FORMAT_VERSION
    name: Name = "site"
    radio: str = "espnow"
    mode: Literal["ping", "beacon"] = "ping"
    channel: int = Field(6, ge=1, le=11)
    txpower_dbm: float = Field(SAFE_TXPOWER_DBM, ge=2, le=21)
    window_ms: int = Field(500, ge=100, le=5000)
    interval_s: Seconds = 2
    still_interval_s: Seconds | None = None
    away_s: float = Field(60, ge=1)
    report: Literal["radio", "serial"] = "radio"
    sleep: Literal["auto", "light", "deep"] = "auto"
    supply: Literal["chip", "devboard"] = "devboard"
    phase_pins: bool = False
    heal: bool = True
    tag_height_m: Height = DEFAULT_TAG_HEIGHT_M
    keep_fixes_days: float | None = Field(None, gt=0)
    keep_visits_days: float | None = Field(None, gt=0)
    retired: list[int] = Field([])
    floors: list[Floor] = Field([])
    anchors: list[Anchor] = Field(min_length=1, max_length=1000)
    zones: list[Zone] = Field([])
    walls: list[Wall] = Field([])
    racks: list[Rack] = Field([])
    tags: list[Tag] = Field([])
    devices: list[Device] = Field([], max_length=2000)
    _path: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        nodes: list[Anchor | Tag] = [*self.anchors, *self.tags]
        named_entries: list[Anchor | Tag | Device] = [*nodes, *self.devices]
        _check_unique("name", (normalise_anchor_name(entry.name) for entry in named_entries))
        _check_unique("number", [*(node.number for node in nodes if node.number), *set(self.retired)])
        _check_unique("devices.id", (key for device in self.devices for key in device.keys))
        _check_unique("anchors.scanner", (anchor.scanner for anchor in self.anchors if anchor.scanner))
        _check_unique("floors.number", (floor.number for floor in self.floors))
        if self.radio not in RADIOS:
            raise ValueError(f"radio must be one of {', '.join(RADIOS)}, and is {self.radio!r}")
        if self.mode == "beacon" and self.radio != "espnow":
            raise ValueError('mode "beacon" needs radio "espnow"')
        if ble_gateways := [anchor for anchor in self.gateways if anchor.number in self.ble_anchor_numbers]:
            raise ValueError(f"anchors: the gateway {ble_gateways[0].name!r} needs `relay = true` on a BLE site")
        unnumbered_names = [anchor.name for anchor in self.anchors if not anchor.number]
        if self.radio == "espnow" and not self.devices and 0 < len(unnumbered_names) < len(self.anchors):
            raise ValueError(f"anchors: {unnumbered_names[0]!r} needs a number")
        if not self.positioned_anchors and not self.has_scanners:
            raise ValueError("anchors: none has x and y; `radiofix learn` can estimate the others from three that do")
        if self.extent_m > MAX_EXTENT_M:
            raise ValueError(f"anchors and zones span more than the limit of {MAX_EXTENT_M} m")
        return self

    @property
    def directory(self) -> Path:
        """The directory that contains the site file."""
        return self.path.parent

    @property
    def path(self) -> Path:
        """The site file; one in the working directory for a site that was not loaded from a file."""
        return self._path or Path(SITE_FILE)

    @property
    def is_stored(self) -> bool:
        """Whether the site was loaded from a file."""
        return self._path is not None

    def get_data_directory(self, simulated: bool) -> Path:
        """Return the directory for the log, surveys and models. Simulated data is separate from real data."""
        return self.directory / SIMULATION_DIRECTORY if simulated else self.directory

    def update_from(self, other: Site) -> None:
        """Copy the fields of `other` in place, so that every holder of this object sees them."""
        self.__dict__.clear()  # including the cached properties
        self.__dict__.update(other.__dict__)

    @cached_property
    def _tag_index_hints(self) -> dict[int | None, int]:
        """Where each tag was last found in `tags`, by node number. A copy of the site may have other tags."""
        return {}

    def find_tag(self, node: int | None) -> Tag | None:
        """Return the entry of the tag with the number `node`, or None. A repeated search takes constant time."""
        index = self._tag_index_hints.get(node, len(self.tags))
        if index < len(self.tags) and self.tags[index].number == node:
            return self.tags[index]
        for index, tag in enumerate(self.tags):
            if tag.number == node:
                self._tag_index_hints[node] = index
                return tag
        return None

    def get_intervals_s(self, node: int | None = None) -> FixIntervals:
        """Return the fix intervals of the tag with the number `node`, or the site's defaults."""
        tag = self.find_tag(node)
        moving_s = (tag and tag.interval_s) or self.interval_s
        if tag and tag.motion_pin is not None:
            default_stationary_s = _DEFAULT_HEARTBEAT_S
        else:
            default_stationary_s = min(_STATIONARY_INTERVAL_FACTOR * moving_s, MAX_INTERVAL_S)
        stationary_s = (tag and tag.still_interval_s) or self.still_interval_s or default_stationary_s
        return FixIntervals(moving_s, max(stationary_s, moving_s))

    def get_heartbeat_s(self, node: int) -> float | None:
        """Return the heartbeat of the tag `node`: its stationary interval if that is long and it has a motion pin."""
        tag = self.find_tag(node)
        stationary_s = self.get_intervals_s(node).stationary_s if tag and tag.motion_pin is not None else 0
        return stationary_s if stationary_s >= MIN_HEARTBEAT_S else None

    def get_awake_interval_s(self, node: int) -> float:
        """Return the longest time between two fixes of the tag `node`, other than a heartbeat."""
        moving_s, stationary_s = self.get_intervals_s(node)
        return moving_s if self.get_heartbeat_s(node) else stationary_s

    @property
    def max_interval_s(self) -> float:
        """The longest time between two fixes of any tag."""
        customised_numbers = [tag.number for tag in self.tags if tag.model_fields_set - {"name", "number"}]
        return max(self.get_intervals_s(number).stationary_s for number in [None, *customised_numbers])

    @cached_property
    def tracked_names(self) -> dict[int, str]:
        """The name of each tag and device, by node number."""
        return {tag.number: tag.name for tag in self.tags} | {device.number: device.name for device in self.devices}

    @cached_property
    def anchor_names(self) -> set[str]:
        """The normalised name of every anchor."""
        return {normalise_anchor_name(anchor.name) for anchor in self.anchors}

    def get_floor_name(self, number: int) -> str:
        """Return the configured name of a floor, or else "Floor" and its number."""
        return next((floor.name for floor in self.floors if floor.number == number and floor.name), f"Floor {number}")

    @property
    def status_interval_s(self) -> int:
        """The time between an anchor's status reports, which grows with the number of anchors."""
        return max(_MIN_STATUS_INTERVAL_S, len(self.numbered_anchors) // _MAX_STATUS_REPORTS_PER_S)

    @property
    def floor_numbers(self) -> list[int]:
        """Every floor that is declared, or that has an anchor or a zone, in ascending order."""
        entries: list[Anchor | Zone] = [*self.anchors, *self.zones]
        return sorted({floor.number for floor in self.floors} | {entry.floor for entry in entries})

    @property
    def positioned_anchors(self) -> list[Anchor]:
        """The anchors whose x and y are known."""
        return [anchor for anchor in self.anchors if anchor.has_position]

    @property
    def has_scanners(self) -> bool:
        """Whether an anchor is a Bluetooth scanner of Home Assistant. Such a site needs no position."""
        return any(anchor.scanner for anchor in self.anchors)

    @property
    def has_simulated_scanners(self) -> bool:
        """Whether the site was made from the scanners of `radiofix sim --home-assistant`."""
        return any((anchor.scanner or "").startswith(SIMULATED_SCANNER_PREFIX) for anchor in self.anchors)

    @property
    def extent_m(self) -> float:
        """The longer side of the bounding box of the anchors and zones, or a typical home's if it has no points."""
        points_m = [(anchor.x, anchor.y) for anchor in self.positioned_anchors]
        points_m += [corner for zone in self.zones for corner in zone.polygon]
        return max(float(np.ptp(points_m, axis=0).max()), _MIN_EXTENT_M) if points_m else _DEFAULT_EXTENT_M

    @property
    def node_names(self) -> dict[int, str]:
        """The name of each anchor and tag that runs the firmware, by node number."""
        return self.numbered_anchors | {tag.number: tag.name for tag in self.tags}

    @property
    def numbered_anchors(self) -> dict[int, str]:
        """The name of each anchor that runs the firmware, by node number."""
        return {anchor.number: anchor.name for anchor in self.anchors if anchor.number}

    @property
    def gateways(self) -> list[Anchor]:
        """The anchors with `gateway = true`. A site that was flashed before that key existed has none."""
        return [anchor for anchor in self.anchors if anchor.gateway]

    @property
    def listener_numbers(self) -> set[int]:
        """The node numbers of the anchors that scan for BLE devices."""
        return {anchor.number for anchor in self.anchors if anchor.listen and anchor.number}

    @property
    def ble_anchor_numbers(self) -> set[int]:
        """The node numbers of the anchors that scan or advertise. They do not relay, and only poll the host."""
        if self.radio != "ble":
            return self.listener_numbers
        return {anchor.number for anchor in self.anchors if anchor.number and not anchor.relay}

    @property
    def next_tag_number(self) -> int:
        """The node number for a new tag, which is above every current and retired one."""
        retired_numbers = [number for number in self.retired if number <= _MAX_NODE_NUMBER]
        return max([FIRST_TAG_NUMBER - 1, *self.node_names, *retired_numbers]) + 1

    def get_node_number(self, name: str) -> int:
        """Return the number of the anchor, tag or device `name`. Raises RadiofixError if there is none."""
        for number, node_name in (self.node_names | self.tracked_names).items():
            if normalise_anchor_name(node_name) == normalise_anchor_name(name):
                return number
        raise RadiofixError(f"{self.path} has no node named {name!r}{self.describe_nodes(name)}")

    def parse_unlisted_tag_number(self, name: str) -> int | None:
        """Return N if `name` is tag-N, the default name of a tag that is neither listed nor retired, and else None."""
        names = self.node_names | self.tracked_names
        key = normalise_anchor_name(name)
        match = re.fullmatch(r"tag-([0-9]{1,5})", name.strip().casefold())
        if not match or key in map(normalise_anchor_name, names.values()):
            return None
        number = int(match[1])
        is_listed = number in names or number in self.retired
        return number if FIRST_TAG_NUMBER <= number <= _MAX_NODE_NUMBER and not is_listed else None

    def describe_nodes(self, unknown_name: str) -> str:
        """Return the suffix of an error about `unknown_name`: the site's nodes, and how to list an unlisted tag."""
        names = [*self.tracked_names.values(), *(anchor.name for anchor in self.anchors)]
        description = f"; its nodes are {format_names(names, _MAX_LISTED_NODES)}"
        if number := self.parse_unlisted_tag_number(unknown_name):
            description += f'; to list that tag, add a [[tags]] entry with name = "tag-{number}" and number = {number}'
        return description

    def is_measured_by_tags(self, anchor: Anchor) -> bool:
        """Return whether tags measure the RSSI of `anchor`. Other anchors only relay, or scan for devices."""
        if not anchor.number:
            return True
        if self.radio == "ble":
            return not anchor.relay
        return self.radio == "espnow" and not anchor.listen

    def to_device_site(self) -> Site:
        """Return the site in which devices are located.

        Where tags do not use BLE, that is a separate site of the anchors that receive BLE, with its own model.
        """
        if self.radio == "ble" or not self.listener_numbers:
            return self
        receivers = [anchor for anchor in self.anchors if anchor.listen or not anchor.number]
        fields = {name: getattr(self, name) for name in Site.model_fields}
        device_site = Site(**fields | {"radio": "ble", "mode": "ping", "tags": [], "anchors": receivers})
        device_site._path = self._path
        return device_site

    def compute_floor_area(self, floor: int) -> shapely.Geometry:
        """Return where a tag can be on `floor`: the union of its zones, or else a box around all anchors.

        Raises RadiofixError if there is neither a zone nor an anchor with a position.
        """
        if shapes := [zone.shape for zone in self.zones if zone.floor == floor]:
            return shapely.union_all(shapes)
        anchors_m = [(anchor.x, anchor.y) for anchor in self.positioned_anchors]
        if not anchors_m:
            raise RadiofixError(f"no anchor in {self.path} has x and y; place the anchors with `radiofix edit`")
        return shapely.multipoints(anchors_m).buffer(_ANCHOR_MARGIN_M).envelope

    def compute_floor_grid(self, floor: int, step_m: float) -> Array:
        """Return points about `step_m` apart over `floor`, in serpentine order, with shape (points, 2)."""
        return compute_serpentine_grid(self.compute_floor_area(floor), step_m)

    def compute_grid(self, step_m: float) -> Array:
        """Return the grid points of every floor, as rows of x, y and floor."""
        grids_m = {floor: self.compute_floor_grid(floor, step_m) for floor in self.floor_numbers}
        return np.vstack([np.c_[xy_m, np.full(len(xy_m), floor)] for floor, xy_m in grids_m.items()])

    @property
    def rooms(self) -> tuple[Room, ...]:
        """The zones, as a model stores them."""
        return tuple(Room(zone.name, zone.floor, tuple(zone.polygon), zone.open) for zone in self.zones)

    @property
    def structure(self) -> Structure:
        """The walls, the racks, the floors' attenuations and the tags' height, as a model stores them."""
        walls = [Obstacle(wall.floor, tuple(wall.points), wall.attenuation_db) for wall in self.walls]
        racks = [Obstacle(rack.floor, tuple(rack.polygon), rack.attenuation_db, is_rack=True) for rack in self.racks]
        floors = [(floor.number, floor.attenuation_db) for floor in self.floors if floor.attenuation_db is not None]
        return Structure((*walls, *racks), tuple(floors), self.tag_height_m)

    def get_measured_anchors(self) -> Anchors:
        """Return the anchors whose RSSI tags measure, with the site's rooms, floor names and structure."""
        anchors = [anchor for anchor in self.anchors if self.is_measured_by_tags(anchor)]
        return Anchors(
            names=tuple(normalise_anchor_name(anchor.name) for anchor in anchors),
            xy_m=np.array([(anchor.x, anchor.y) for anchor in anchors], float).reshape(-1, 2),
            floor=np.array([anchor.floor for anchor in anchors], int),
            numbers=tuple(anchor.number for anchor in anchors),
            rooms=self.rooms,
            floor_names=tuple((floor.number, floor.name) for floor in self.floors if floor.name),
            heights_m=tuple(anchor.height_m for anchor in anchors),
            structure=self.structure,
        )

    def load_plan_image(self, floor: Floor) -> Image.Image:
        """Load the floor plan in its EXIF orientation, as a browser shows it. Raises RadiofixError if unreadable."""
        try:
            with Image.open(self.directory / str(floor.plan), formats=PLAN_FORMATS) as image:
                return ImageOps.exif_transpose(image)
        except (OSError, Image.DecompressionBombError) as error:
            raise RadiofixError(f"floor plan {floor.plan!r} is missing, or is no PNG, JPEG, WebP or GIF") from error

    def load_key(self) -> bytes:
        """Read the site's encryption key. Raises RadiofixError if it is missing or damaged."""
        return read_key(self.directory)
