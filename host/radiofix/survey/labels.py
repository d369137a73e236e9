"""The ground truth that a survey attaches to a scan: a reference point or a room."""

from typing import NamedTuple

from ..site import Site

MAX_ROOM_NAME_LENGTH = 64  # the limit of a zone's name in site.toml


class Point(NamedTuple):
    """A reference point, with `x` and `y` in metres."""

    x: float
    y: float
    floor: int


class RoomLabel(NamedTuple):
    """A room, in a survey that has no coordinates."""

    name: str
    floor: int


type Label = Point | RoomLabel


def describe_label(label: Label, site: Site) -> str:
    """Return `label` as text for the user. The floor is named only if `site` has more than one."""
    text = label.name if isinstance(label, RoomLabel) else f"({label.x:.10g}, {label.y:.10g})"
    return text if site.floor_numbers == [label.floor] else f"{text}, {site.get_floor_name(label.floor)}"
