"""The geometry of a floor plan: rooms as polygons, and grids over them."""

from collections.abc import Sequence

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array, Room


def compute_floor_outline(rooms: Sequence[Room], floor: int) -> shapely.Geometry:
    """Return the union of the rooms on `floor`, which is empty if it has none."""
    return shapely.union_all([shapely.Polygon(room.corners_m) for room in rooms if room.floor == floor])


def encode_rooms_for_node(rooms: Sequence[Room]) -> list[list[str | int | list[int]]]:
    """Return the content of a tag's rooms.json: each room's name, floor, and flattened corners in centimetres."""
    return [
        [room.name, room.floor, [round(100 * value_m) for corner_m in room.corners_m for value_m in corner_m]]
        for room in rooms
    ]


def find_room_indices(rooms: Sequence[Room], xy_m: Array, floor: Array) -> Array:
    """Return the index of the smallest room that contains each position, or -1. `xy_m` has shape (positions, 2)."""
    room_indices = np.full(len(xy_m), -1)
    polygons = [shapely.Polygon(room.corners_m) for room in rooms]
    for index in np.argsort([-polygon.area for polygon in polygons], kind="stable"):
        room_indices[shapely.intersects_xy(polygons[index], xy_m) & (floor == rooms[index].floor)] = index
    return room_indices


def _compute_cell_centres(start_m: float, end_m: float, step_m: float) -> Array:
    """Return the centres of equal cells, about `step_m` long, that fill the interval."""
    cell_count = max(round((end_m - start_m) / step_m), 1)
    return start_m + (end_m - start_m) * (np.arange(cell_count) + 0.5) / cell_count


def compute_serpentine_grid(area: shapely.Geometry, step_m: float) -> Array:
    """Return at least one point inside `area`, about `step_m` apart, with shape (points, 2).

    Alternate rows are reversed, so that the points are in walking order.
    """
    min_x_m, min_y_m, max_x_m, max_y_m = area.bounds
    x_m, y_m = np.meshgrid(
        _compute_cell_centres(min_x_m, max_x_m, step_m), _compute_cell_centres(min_y_m, max_y_m, step_m)
    )
    x_m[1::2] = x_m[1::2, ::-1]
    xy_m = np.c_[x_m.ravel(), y_m.ravel()]
    xy_m = xy_m[shapely.intersects_xy(area, xy_m)]
    if not len(xy_m):
        xy_m = shapely.get_coordinates(area.representative_point())
    return np.asarray(xy_m.round(2))
