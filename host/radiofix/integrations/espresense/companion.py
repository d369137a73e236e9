"""Converts the config.yaml of ESPresense Companion into the text of a site file."""

import logging
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import shapely
import tomlkit
import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ...errors import RadiofixError
from ...io.text import decode_text
from ...site.entries import Metres, is_reserved_room_name, normalize_device_id
from ...site.keys import redact_irk
from ...site.site import FORMAT_VERSION, Site
from ...site.site_file import MAX_SITE_BYTES
from .topics import to_node_slug

log = logging.getLogger(__name__)
_MAX_VALUE_COUNT = 400_000  # YAML's aliases can expand a small file without limit
_TXPOWER_DBM = 8.5  # every supported board can transmit at this power
_GLOB_CHARACTERS = re.compile(r"[*?\[]")
_SYNTAX_HINTS = {
    "\t": "replace the file's tabs with spaces",
    "\N{NO-BREAK SPACE}": "replace the file's no-break spaces with ordinary ones",
    "```": "remove the lines with ```",
}

Point = Annotated[list[Metres], Field(min_length=2)]  # x, y and optionally z


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, as Companion does for ids. YAML 1.1 would read the id `010` as 8."""


_TextLoader.yaml_implicit_resolvers = {
    character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


class _Entry(BaseModel):
    """A mapping in Companion's file. An empty value counts as absent, and unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)
    id: str = ""
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @property
    def label(self) -> str:
        """The text that identifies this entry in a message."""
        return self.name or self.id


class _Room(_Entry):
    points: list[Point] = []


class _Floor(_Entry):
    bounds: list[Point] = []
    rooms: list[_Room] = []

    @property
    def base_m(self) -> float:
        """The lowest height of the floor's bounds."""
        return min((corner[2] for corner in self.bounds if len(corner) > 2), default=0)


class _Node(_Entry):
    point: Point | None = None
    floors: list[str] = []
    enabled: bool = True
    stationary: bool = True


class _Config(_Entry):
    floors: list[_Floor] = []
    nodes: list[_Node] = Field(min_length=1)
    devices: list[_Entry] = []
    exclude_devices: list[_Entry] = []


def _check_size(path: Path, document: Any) -> None:
    """Raise RadiofixError if `document` has more than _MAX_VALUE_COUNT values with its aliases expanded."""
    pending = [document]
    value_count = 0
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
            value_count += len(value)
        if value_count > _MAX_VALUE_COUNT:
            raise RadiofixError(f"{path} has more than the limit of {_MAX_VALUE_COUNT:,} values")


def _describe_error(error: ValidationError, document: Any) -> str:
    """Return the first error's location and cause. List items are given by name, and no value is quoted."""
    first_error = error.errors()[0]
    location = ""
    for part in first_error["loc"]:
        if isinstance(document, list) and isinstance(part, int) and part < len(document):
            document = document[part]
            name = document.get("name") if isinstance(document, dict) else None
            location += f"[{name!r:.70}]" if name else f"[{part + 1}]"
        elif isinstance(document, dict):
            document = document.get(part)
            location += f".{part}"
    cause = "expected a mapping" if first_error["type"] == "model_type" else first_error["msg"]
    return ": ".join(filter(None, [location.lstrip("."), cause.removeprefix("Value error, ")]))


def _read_config(path: Path) -> _Config:
    if path.stat().st_size > MAX_SITE_BYTES:
        raise RadiofixError(f"{path} is larger than the limit of {MAX_SITE_BYTES // 10**6} MB")
    text = decode_text(path.read_bytes(), path)
    try:
        document = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a password
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        hints = [f"; {hint}" for token, hint in _SYNTAX_HINTS.items() if token in text]
        raise RadiofixError(f"{path}: line {line_number} is not YAML{''.join(hints)}") from None
    except yaml.YAMLError, ValueError, RecursionError:
        raise RadiofixError(f"{path} is not YAML") from None
    if not isinstance(document, dict):
        raise RadiofixError(f"{path} is empty, or is not a Companion configuration with `floors` and `nodes`")
    _check_size(path, document)
    try:
        return _Config.model_validate(document)
    except ValidationError as error:
        raise RadiofixError(f"{path}: {_describe_error(error, document)}") from None


def _choose_floor(node: _Node, floors: list[_Floor]) -> int:
    """Return the index of the highest of the node's floors that starts below it. `floors` is sorted by height."""
    indices = {(floor.id or to_node_slug(floor.name)).casefold(): index for index, floor in enumerate(floors)}
    floor_indices = []
    for floor_id in node.floors:
        if (index := indices.get(floor_id.casefold())) is None:
            log.warning("Node %r lists the floor %r, which is not defined and is ignored", node.label, floor_id)
        else:
            floor_indices.append(index)
    floor_indices = floor_indices or list(range(len(floors)))
    heights_m = (node.point or [])[2:3]
    indices_below = [index for index in floor_indices if heights_m and floors[index].base_m <= heights_m[0]]
    if not heights_m and len(floor_indices) > 1:
        log.warning("Node %r has no height, so it is put on %r", node.label, floors[min(floor_indices)].label)
    return max(indices_below, default=min(floor_indices, default=0))


def _convert_nodes(nodes: list[_Node], floors: list[_Floor]) -> list[dict[str, Any]]:
    anchors = {}
    for index, node in enumerate(nodes, 1):
        name = node.id or to_node_slug(node.name)
        if not name:
            log.warning("Node %r is left out: it has neither an id nor a name with ASCII letters", node.name or index)
        elif not node.enabled:
            log.warning("Node %r is left out: it has `enabled: false`", node.label)
        elif not node.stationary:
            log.warning("Node %r is left out: it has `stationary: false`, and an anchor must not move", node.label)
        elif not node.point:
            log.warning("Node %r is left out: it has no point", node.label)
        else:
            if normalise_anchor_name(name) in anchors:
                log.warning("Node %r is listed twice; as in Companion, the last entry is used", name)
            x_m, y_m = node.point[:2]
            anchors[normalise_anchor_name(name)] = {
                "name": name,
                "x": x_m,
                "y": y_m,
                "floor": _choose_floor(node, floors),
            }
    return list(anchors.values())


def _repair_polygon(points: list[Point]) -> list[list[list[float]]]:
    """Return the valid polygons that `points` enclose: spurs are removed, and a self-crossing outline is split."""
    corners = [point[:2] for point in points]
    if len(corners) < 3:
        return []
    if (polygon := shapely.Polygon(corners)).is_valid:
        return [corners]
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    return [shapely.get_coordinates(part.exterior)[:-1].tolist() for part in parts if part.area]


def _convert_rooms(floors: list[_Floor]) -> list[dict[str, Any]]:
    zones: list[dict[str, Any]] = []
    for floor_number, floor in enumerate(floors):
        for index, room in enumerate(floor.rooms, 1):
            name = room.label or f"Room {floor_number}.{index}"
            if is_reserved_room_name(name):
                log.warning("Room %r has the name of a tag's state, so it becomes %r", name, name := f"{name} area")
            polygons = _repair_polygon(room.points)
            if not polygons:
                log.warning("Room %r is left out: its points enclose no area", name)
            zones += [{"name": name, "floor": floor_number, "polygon": polygon} for polygon in polygons]
    return zones


def _get_omission_cause(device: _Entry, exclusions: list[_Entry]) -> str | None:
    """Return why `device` cannot be imported, or None if it can."""
    if _GLOB_CHARACTERS.search(device.id or device.name):
        return "it is a pattern, and radiofix tracks only listed devices"
    if not device.id:
        return "it has a name and no id, and radiofix matches devices by id"
    for exclusion in exclusions:
        for text, pattern in ((device.id, exclusion.id), (device.name, exclusion.name)):
            if text and pattern and fnmatchcase(text, pattern):
                return "it matches exclude_devices"
    return None


def _convert_devices(config: _Config, anchor_names: set[str]) -> list[dict[str, Any]]:
    """Return the devices. Entries with the same name become one device with several ids."""
    names: dict[str, str] = {}
    ids_by_name: dict[str, list[str]] = {}
    keys = set()
    for device in config.devices:
        device_id = redact_irk(device.id)
        name = device.name or device_id
        if cause := _get_omission_cause(device, config.exclude_devices):
            log.warning("Device %r is left out: %s. Add it with `radiofix devices --add NAME`", name, cause)
        elif normalize_device_id(device_id) not in keys:
            keys.add(normalize_device_id(device_id))
            if normalise_anchor_name(name) in anchor_names:
                log.warning("Device %r has the name of a node, so it becomes %r", name, name := f"{name} device")
            ids_by_name.setdefault(names.setdefault(normalise_anchor_name(name), name), []).append(device_id)
    return [{"name": name, "id": ids if len(ids) > 1 else ids[0]} for name, ids in ids_by_name.items()]


def convert_to_site_toml(path: Path) -> str:
    """Return the site.toml for the Companion configuration at `path`, and log a warning for each entry left out.

    Raises RadiofixError, naming the entry, if the file is invalid or gives no valid site.
    """
    config = _read_config(path)
    floors = sorted(config.floors, key=lambda floor: floor.base_m)
    if not (anchors := _convert_nodes(config.nodes, floors)):
        raise RadiofixError(f"{path} has no enabled, stationary node with a point")
    entries = {
        "floors": [{"number": index, "name": floor.label or f"Floor {index}"} for index, floor in enumerate(floors)],
        "anchors": anchors,
        "zones": _convert_rooms(floors),
        "devices": _convert_devices(config, {normalise_anchor_name(anchor["name"]) for anchor in anchors}),
    }
    document: dict[str, Any] = {"format": FORMAT_VERSION, "name": "site", "radio": "ble", "txpower_dbm": _TXPOWER_DBM}
    document |= {key: tables for key, tables in entries.items() if tables}
    try:
        Site.model_validate(document)
    except ValidationError as error:
        raise RadiofixError(f"{path} gives no valid site: {_describe_error(error, document)}") from None
    return tomlkit.dumps(document)
