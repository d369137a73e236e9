"""What a straight radio path crosses: the edges of rooms, walls, racks and floors.

A position is x and y in metres, and the floor. Inside this module, a point is the complex number x + iy.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array, Room, Structure

from .floor_plan import compute_floor_outline, find_room_indices

_MIN_SQUARED_HEIGHT_DIFFERENCE_M2 = 1.0  # keeps the path loss finite at an anchor
_BEARING_TOLERANCE_RAD = 1e-6  # rounding must not exclude a path from the exact test

type _Segment = tuple[complex, complex, float]  # its two ends, and the weight of a crossing


def compute_squared_heights_m2(height_differences_m: Array | float) -> Array:
    """Return what each height difference adds to a squared horizontal distance. It is at least 1 m^2."""
    differences_m: Array = np.asarray(height_differences_m)
    squares_m2: Array = differences_m**2
    clamped_m2: Array = np.maximum(squares_m2, _MIN_SQUARED_HEIGHT_DIFFERENCE_M2)
    return np.asarray(clamped_m2)


def compute_floor_losses_db(structure: Structure, floors: Array, other_floors: Array, default_db: float) -> Array:
    """Return the loss between `floors` and `other_floors`, which broadcast, or NaN where either is NaN.

    A floor without an attenuation in `structure` loses `default_db`.
    """
    losses_db: Array = default_db * np.abs(floors - other_floors)
    for floor, attenuation_db in structure.floor_attenuations_db:
        losses_db = losses_db + (attenuation_db - default_db) * ((floors >= floor) != (other_floors >= floor))
    return losses_db


def find_enclosure_indices(rooms: Sequence[Room], structure: Structure, xy_m: Array, floor: Array) -> Array | None:
    """Return a label for each of `xy_m` (positions, 2), which two positions share unless walls enclose them apart.

    Returns None if the site has no wall.
    """
    enclosures = [room for room in rooms if not room.is_open]
    walls = [obstacle for obstacle in structure.obstacles if not obstacle.is_rack]
    for number in sorted({wall.floor for wall in walls}):
        lines = [shapely.LineString(wall.points_m) for wall in walls if wall.floor == number]
        lines += [shapely.LinearRing(room.corners_m) for room in rooms if room.floor == number and not room.is_open]
        if not (outline := compute_floor_outline(rooms, number)).is_empty:
            lines.append(outline.boundary)  # a wall that reaches it divides the floor
        faces = shapely.get_parts(shapely.polygonize([shapely.union_all(lines)]))
        enclosures += [Room("", number, tuple(face.exterior.coords)) for face in faces]
    return find_room_indices(enclosures, xy_m, floor) if enclosures else None


def _compute_sides(origins: Array | complex, directions: Array, points: Array | complex) -> Array:
    """Return 1, 0 or -1 for a point to the left of, on, or to the right of the line through its origin."""
    return np.asarray(np.sign((directions.conj() * (points - origins)).imag))


class _SegmentSet:
    """The weighted line segments of one floor.

    A path through a segment's end gets `end_fraction` of its weight. With one half, a corner counts as one crossing.
    """

    def __init__(self, segments: Sequence[_Segment], end_fraction: float) -> None:
        self._starts, self._ends, weights = np.array(segments, complex).T
        self._weights: Array = weights.real
        self._fraction_by_side_difference = np.array([0, end_fraction, 1])

    def _find_candidate_pairs(self, source: complex, targets: Array) -> tuple[Array, Array]:
        """Return the indices of each segment and target whose bearings from `source` overlap.

        This angular sweep leaves a few percent of all pairs in a warehouse.
        """
        bearings_rad = np.angle(targets - source)
        order = np.argsort(bearings_rad)
        first_turn_rad: Array = bearings_rad[order]
        second_turn_rad: Array = first_turn_rad + 2 * np.pi
        two_turns_rad = np.concatenate([first_turn_rad, second_turn_rad])
        start_offsets, end_offsets = self._starts - source, self._ends - source
        spans_rad = np.angle(end_offsets * start_offsets.conj())
        lower_rad = np.angle(np.where(spans_rad > 0, start_offsets, end_offsets)) - _BEARING_TOLERANCE_RAD
        lower_rad = (lower_rad + np.pi) % (2 * np.pi) - np.pi
        first_ranks = two_turns_rad.searchsorted(lower_rad)
        counts = two_turns_rad.searchsorted(lower_rad + np.abs(spans_rad) + 2 * _BEARING_TOLERANCE_RAD) - first_ranks
        segment_indices = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(segment_indices)) + (first_ranks + counts - counts.cumsum())[segment_indices]
        return segment_indices, order.take(ranks, mode="wrap")

    def sum_crossings(self, source: complex, targets: Array) -> Array:
        """Return the total weight of the segments that the path from `source` to each of `targets` crosses."""
        segment_indices, target_indices = self._find_candidate_pairs(source, targets)
        # Two segments intersect if the line through each separates the ends of the other.
        directions = self._ends - self._starts
        source_sides = _compute_sides(self._starts, directions, source)[segment_indices]
        target_sides = _compute_sides(
            self._starts[segment_indices], directions[segment_indices], targets[target_indices]
        )
        is_separated = source_sides * target_sides < 0
        segment_indices, target_indices = segment_indices[is_separated], target_indices[is_separated]
        paths = targets[target_indices] - source
        start_sides = _compute_sides(source, paths, self._starts[segment_indices])
        end_sides = _compute_sides(source, paths, self._ends[segment_indices])
        fractions = self._fraction_by_side_difference[np.abs(start_sides - end_sides).astype(int)]
        return np.bincount(target_indices, fractions * self._weights[segment_indices], len(targets))


def _split_into_segments(points_m: Array, weight: float) -> list[_Segment]:
    return [(start, end, weight) for start, end in itertools.pairwise(points_m @ [1, 1j])]


class Obstacles:
    """The edges of the `rooms` that are not open, and the walls and racks of `structure`.

    Each method takes one `source` (3,) and `targets` (n, 3), and returns (n,) values, one per path.
    """

    def __init__(self, rooms: Sequence[Room], structure: Structure) -> None:
        closed_rooms = [room for room in rooms if not room.is_open]
        self._room_edges: dict[float, _SegmentSet] = {}
        for floor in {room.floor for room in closed_rooms}:
            rings = [shapely.LinearRing(room.corners_m) for room in closed_rooms if room.floor == floor]
            lines = shapely.get_parts(shapely.union_all(rings))  # an edge that two rooms share is one wall
            edges = [edge for line in lines for edge in _split_into_segments(shapely.get_coordinates(line), 1)]
            self._room_edges[floor] = _SegmentSet(edges, end_fraction=0)

        segments = defaultdict[float, list[_Segment]](list)
        for obstacle in structure.obstacles:
            points_m, loss_db = obstacle.points_m, obstacle.attenuation_db
            if obstacle.is_rack:  # a path through it crosses two edges
                points_m, loss_db = (*points_m, points_m[0]), loss_db / 2
            segments[obstacle.floor] += _split_into_segments(np.array(points_m), loss_db)
        self._attenuating_edges = {floor: _SegmentSet(edges, end_fraction=0.5) for floor, edges in segments.items()}

    def count_room_edges(self, source: Array, targets: Array) -> Array:
        """Return how many edges of rooms each path crosses; 0 between floors."""
        counts = np.zeros(len(targets))
        if edges := self._room_edges.get(source[2]):
            rows = targets[:, 2] == source[2]
            counts[rows] = edges.sum_crossings(complex(*source[:2]), targets[rows, :2] @ [1, 1j])
        return counts

    def compute_attenuation_db(self, source: Array, targets: Array) -> Array:
        """Return the loss in the walls and racks on each path. Between two floors, it is the mean of their losses."""
        losses_db = np.zeros(len(targets))
        for floor, edges in self._attenuating_edges.items():
            fractions = ((targets[:, 2] == floor) + float(source[2] == floor)) / 2
            rows = fractions > 0
            losses_db[rows] += fractions[rows] * edges.sum_crossings(complex(*source[:2]), targets[rows, :2] @ [1, 1j])
        return losses_db
