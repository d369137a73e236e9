"""Infers the outlines of rooms that were named in scans, but not drawn."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import shapely

from radiofix_codegen.model.model_types import Array, Room

_MARGIN_M = 1.0  # around the outermost positions
_OVERLAP_M = 1e-3  # so that adjacent Voronoi cells merge in spite of rounding
_MIN_PART_FRACTION = 0.1  # of a room's area; a smaller separate part comes from mislabelled scans
_SIMPLIFY_TOLERANCE_M = 0.1


def _compute_voronoi_regions(
    labels: pd.DataFrame, area: shapely.Geometry | None
) -> Iterator[tuple[str, shapely.Geometry]]:
    """Yield each room's name, and the union of the Voronoi cells of its positions within `area`."""
    labels = labels.groupby(["x", "y"]).name.agg(lambda names: names.mode()[0]).reset_index()
    points = shapely.multipoints(labels[["x", "y"]].to_numpy())
    if area is None:
        area = points.convex_hull.buffer(_MARGIN_M, join_style="mitre")
    cells = shapely.get_parts(shapely.voronoi_polygons(points, extend_to=area))
    if len(cells) != len(labels):  # a single position has no Voronoi diagram
        cells = np.array([area] * len(labels))
    point_indices, cell_indices = shapely.STRtree(cells).query(shapely.get_parts(points), "intersects")
    for name, room_cell_indices in pd.Series(cell_indices).groupby(labels.name.to_numpy()[point_indices]):
        room_cells = shapely.buffer(cells[room_cell_indices.to_numpy()], _OVERLAP_M, join_style="mitre")
        yield str(name), shapely.union_all(room_cells) & area


def infer_room_outlines(
    xy_m: Array, floor: Array | None, room_names: Array, floor_areas: list[shapely.Geometry] | None = None
) -> tuple[Room, ...]:
    """Return rooms that each cover the area nearer to their own positions than to any other room's.

    `xy_m`, `floor` and `room_names` have a row for each position; an empty name is unlabelled. The rooms are clipped
    to `floor_areas`, indexed by floor, or else to the positions' convex hull plus a margin.
    """
    columns = {"x": xy_m[:, 0].round(1), "y": xy_m[:, 1].round(1), "floor": 0 if floor is None else floor}
    labels = pd.DataFrame(columns | {"name": room_names})
    rooms = []
    for floor_number, floor_labels in labels[labels.name != ""].groupby("floor"):
        area = None if floor_areas is None else floor_areas[floor_number]
        for name, region in _compute_voronoi_regions(floor_labels, area):
            for part in shapely.get_parts(region):
                if part.area > _MIN_PART_FRACTION * region.area:
                    corners_m = shapely.get_coordinates(part.simplify(_SIMPLIFY_TOLERANCE_M).exterior)[:-1].round(2)
                    rooms.append(Room(name, int(floor_number), tuple(map(tuple, corners_m.tolist()))))
    return tuple(rooms)
