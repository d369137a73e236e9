"""Converts the rooms of rooms.json to the table that `zone_filter` reads."""

from array import array

from .zone_filter import RECORD_CORNERS, TABLE_CLASS_COUNT, TABLE_END, TABLE_HEADER_WORDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, TypeAlias

    Room: TypeAlias = Sequence[Any]  # as in rooms.json

# Indices into a room. Its corners are a flat list of integer centimetres: x, y, x, y and so on. The rooms of a
# classifier have no corners.
ROOM_NAME, ROOM_FLOOR, ROOM_CORNERS = 0, 1, 2


def _compute_double_area(corners: "list[int]") -> int:
    """Return twice a polygon's area, by the shoelace formula."""
    return abs(sum([corners[i - 2] * corners[i + 1] - corners[i] * corners[i - 1] for i in range(0, len(corners), 2)]))


def build_zone_table(rooms: "Sequence[Room]") -> "array[int]":
    """Return the table of `rooms`. A polygon's zone is the index of the first room that has its name."""
    names = [room[ROOM_NAME] for room in rooms]
    words = [0] * TABLE_HEADER_WORDS
    # The index breaks ties, since MicroPython's sort is not stable.
    for _, index in sorted([(_compute_double_area(room[ROOM_CORNERS]), index) for index, room in enumerate(rooms)]):
        name, floor, corners = rooms[index]
        if not corners:
            words[TABLE_CLASS_COUNT] += 1
            continue
        xs = [corners[i] for i in range(0, len(corners), 2)]
        ys = [corners[i] for i in range(1, len(corners), 2)]
        record_end = len(words) + RECORD_CORNERS + len(corners) + 2
        words += [record_end, names.index(name), floor, min(xs), min(ys), max(xs), max(ys)] + corners + corners[:2]
    words[TABLE_END] = len(words)
    return array("i", words)
