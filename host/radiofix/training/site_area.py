"""Computes the area in which a tag can be, and positions for fingerprints inside and outside of it."""

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array, ReferencePoints

from ..site import floor_plan
from . import reference_points as geometry
from .propagation import AnchorLayout

_MITRE_LIMIT = 1.5  # keeps right angles sharp, and bevels more acute ones
_MIN_GAP_STEPS = 0.9  # distance from an added position to any other
_CANDIDATES_PER_STEP = 3
_MIN_STEP_GROWTH = 1.05
_RING_DIRECTION_COUNT = 8
# Each ring's distance beyond the site's edge: as a fraction of the site's extent, and its minimum in metres.
_RING_MARGINS = ((0.4, 7.0), (1.5, 25.0))
_MAX_OUTSIDE_POINT_COUNT = 64
_MAX_ALIGNED_AREA_RATIO = 1.5  # to the rotated rectangle; above it, the walls do not follow the coordinate axes


def compute_floor_areas(
    layout: AnchorLayout, positions: ReferencePoints, floor_count: int, margin_m: float
) -> list[shapely.Geometry]:
    """Return each floor's area: its rooms, or else the convex hull of its anchors and `positions` plus `margin_m`."""
    has_position = np.isfinite(layout.anchors_m[:, 0])
    areas = []
    for floor in range(floor_count):
        anchors_m = layout.anchors_m[has_position & (layout.anchor_floor == floor)]
        points_m = np.r_[positions.xyz_m[positions.floor == floor, :2], anchors_m]
        area = floor_plan.compute_floor_outline(layout.rooms, floor)
        if area.is_empty:
            hull = shapely.multipoints(points_m).convex_hull if len(points_m) else shapely.Polygon()
            area = hull.buffer(margin_m, join_style="mitre", mitre_limit=_MITRE_LIMIT)
        areas.append(area)
    return areas


def compute_surveyed_areas(positions: ReferencePoints, floor_count: int, step_m: float) -> list[shapely.Geometry]:
    """Return for each floor the union of the squares of side `step_m` that are centred on `positions`."""
    squares = shapely.buffer(shapely.points(positions.xyz_m[:, :2]), step_m / 2, cap_style="square")
    return [shapely.union_all(squares[positions.floor == floor]) for floor in range(floor_count)]


def extend_to_rectangles(
    areas: list[shapely.Geometry], layout: AnchorLayout, margin_m: float = 0.0
) -> list[shapely.Geometry]:
    """Return each floor's bounding rectangle plus `margin_m`, or its area unchanged if the floor has rooms.

    Anchors and surveys seldom reach a building's corners, so their convex hull omits positions where tags rest.
    The rectangle follows the coordinate axes, unless a rotated one is much smaller.
    """
    extended_areas = []
    for floor, area in enumerate(areas):
        if floor_plan.compute_floor_outline(layout.rooms, floor).is_empty:
            aligned, rotated = area.envelope, area.oriented_envelope
            rectangle = aligned if aligned.area <= _MAX_ALIGNED_AREA_RATIO * rotated.area else rotated
            extended_areas.append(rectangle.buffer(margin_m, join_style="mitre"))
        else:
            extended_areas.append(area)
    return extended_areas


def _compute_cell_centres_m(lower_m: float, upper_m: float, step_m: float) -> Array:
    """Return the centres of the equal cells, about `step_m` long, that fill an interval."""
    cell_count = max(round((upper_m - lower_m) / step_m), 1)
    return lower_m + (upper_m - lower_m) * (np.arange(cell_count) + 0.5) / cell_count


def build_lattice(areas: list[shapely.Geometry], step_m: float, z_m: float = 0.0) -> ReferencePoints:
    """Return a rectangular lattice of about `step_m` inside each floor's area, with at least one point in each."""
    parts = [ReferencePoints(np.empty((0, 3)), np.empty(0, np.int64))]
    for floor, area in enumerate(areas):
        if area.is_empty:
            continue
        min_x_m, min_y_m, max_x_m, max_y_m = area.bounds
        x_m = _compute_cell_centres_m(min_x_m, max_x_m, step_m)
        y_m = _compute_cell_centres_m(min_y_m, max_y_m, step_m)
        xy_m = np.stack(np.meshgrid(x_m, y_m), axis=-1).reshape(-1, 2)
        xy_m = xy_m[shapely.intersects_xy(area, xy_m)]
        if not len(xy_m):
            xy_m = shapely.get_coordinates(area.representative_point())
        parts.append(ReferencePoints(np.c_[xy_m, np.full(len(xy_m), z_m)], np.full(len(xy_m), floor, np.int64)))
    return geometry.concatenate_positions(*parts)


def fill_gaps(
    positions: ReferencePoints, areas: list[shapely.Geometry], step_m: float, max_added_count: int
) -> ReferencePoints:
    """Return `positions`, then up to `max_added_count` more, `step_m` or further apart, where `areas` have none."""
    z_m = float(np.median(positions.xyz_m[:, 2]))
    area_per_position_m2 = sum(area.area for area in areas) / (max_added_count + len(positions.floor))
    step_m = max(step_m, (area_per_position_m2 / 4) ** 0.5)  # this bounds the number of candidates
    while max_added_count > 0:
        min_gap_m = _MIN_GAP_STEPS * step_m
        lattice = build_lattice(areas, step_m / _CANDIDATES_PER_STEP, z_m)
        is_in_gap = geometry.compute_nearest_distances_m(lattice, positions) > min_gap_m
        candidates = geometry.select_rows(lattice, is_in_gap)
        rows = geometry.select_separated_rows(geometry.to_coordinates(candidates), min_gap_m)
        if len(rows) <= max_added_count:
            return geometry.concatenate_positions(positions, geometry.select_rows(candidates, np.array(rows, int)))
        step_m *= max((len(rows) / max_added_count) ** 0.5, _MIN_STEP_GROWTH)
    return positions


def build_outside_points(positions: ReferencePoints) -> ReferencePoints:
    """Return two rings of points around `positions`, on each of the lowest floors, for detecting a tag outside."""
    xy_m = positions.xyz_m[:, :2]
    lower_m, upper_m = geometry.compute_bounds_m(xy_m)
    centre_m = (lower_m + upper_m) / 2
    extent_m = (upper_m - lower_m).max()
    angles: Array = 2 * np.pi * np.arange(_RING_DIRECTION_COUNT) / _RING_DIRECTION_COUNT
    directions = np.c_[np.cos(angles), np.sin(angles)]
    edge_distances_m = ((xy_m - centre_m) @ directions.T).max(axis=0)
    rings_m = []
    for extent_fraction, min_margin_m in _RING_MARGINS:
        radii_m = edge_distances_m + max(extent_fraction * extent_m, min_margin_m)
        rings_m.append(centre_m + directions * radii_m[:, None])
    points_m = np.vstack(rings_m)
    floors = np.unique(positions.floor)[: _MAX_OUTSIDE_POINT_COUNT // len(points_m)]
    return geometry.repeat_on_floors(points_m, floors)


def extend_bounds(positions: ReferencePoints, bounds_m: Array) -> Array:
    """Return the smallest bounds (2 x 3) that contain `bounds_m` and `positions`."""
    return geometry.compute_bounds_m(np.r_[positions.xyz_m, bounds_m])
