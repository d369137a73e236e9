"""Selects, clusters and interpolates positions, without ever mixing floors."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array, ReferencePoints

_FLOOR_SEPARATION_M = 1e5  # large enough that nothing is clustered or smoothed across floors
_MIN_SPACING_M = 0.01
_DEFAULT_SPACING_M = 1.0  # for positions of which no two share a floor
_LLOYD_ITERATION_COUNT = 3
_RADIUS_TOLERANCE = 1.0001  # so that rounding does not decide about grid points at exactly the radius
# Distances in `cover_surveyed_area`, as multiples of its `step_m`.
_CLUSTER_RADIUS_STEPS = 0.75
_MIN_SPARSE_SPACING_STEPS = 1.3  # a denser survey needs no interpolated positions
_MIN_SEPARATION_STEPS = 0.6
_NEIGHBOUR_COUNT = 9  # a grid point and the eight around it
_DIAGONAL_SPACINGS = 1.5  # just over sqrt(2), so that diagonal neighbours on a grid are adjacent


def to_coordinates(positions: ReferencePoints) -> Array:
    """Return positions x 4 coordinates in metres, of which the last separates the floors by a large distance."""
    return np.c_[positions.xyz_m, positions.floor * _FLOOR_SEPARATION_M]


def _from_coordinates(coordinates: Array) -> ReferencePoints:
    floor = np.rint(coordinates[:, 3] / _FLOOR_SEPARATION_M)
    return ReferencePoints(coordinates[:, :3], floor.astype(np.int64))


def pad_to_xyz(points_m: Array) -> Array:
    """Return `points_m` (points x 2 or points x 3) as points x 3, with z = 0 if it has no z."""
    return np.pad(points_m, ((0, 0), (0, 3 - points_m.shape[1])))


def repeat_on_floors(xy_m: Array, floors: Array) -> ReferencePoints:
    """Return the positions `xy_m` (points x 2) on each of `floors`."""
    tiled_m = np.tile(xy_m, (len(floors), 1))
    return ReferencePoints(pad_to_xyz(tiled_m), np.repeat(floors, len(xy_m)))


def compute_bounds_m(xyz_m: Array) -> Array:
    """Return the lower and the upper corner (2 x 3) of the bounding box of `xyz_m`."""
    lower_m: Array = xyz_m.min(axis=0)
    upper_m: Array = xyz_m.max(axis=0)
    return np.stack([lower_m, upper_m])


def compute_horizontal_distances_m(first_m: Array, second_m: Array) -> Array:
    """Return the distance in x and y between corresponding rows of two arrays of positions."""
    offsets_m: Array = first_m[:, :2] - second_m[:, :2]
    distances_m: Array = np.linalg.norm(offsets_m, axis=1)
    return distances_m


def select_rows(positions: ReferencePoints, rows: Array) -> ReferencePoints:
    """Return the positions at `rows`, which are indices or a mask."""
    return ReferencePoints(positions.xyz_m[rows], positions.floor[rows])


def concatenate_positions(*parts: ReferencePoints) -> ReferencePoints:
    """Return the positions of all `parts`, in order."""
    xyz_m = np.concatenate([part.xyz_m for part in parts])
    return ReferencePoints(xyz_m, np.concatenate([part.floor for part in parts]))


def find_distinct_positions(positions: ReferencePoints) -> tuple[ReferencePoints, Array]:
    """Return the distinct positions, rounded to centimetres, and the index among them of each row."""
    coordinates, indices = np.unique(to_coordinates(positions).round(2), axis=0, return_inverse=True)
    return _from_coordinates(coordinates), indices


def compute_nearest_distances_m(positions: ReferencePoints, candidates: ReferencePoints) -> Array:
    """Return the distance from each of `positions` to the nearest of `candidates`."""
    distances_m, _ = KDTree(to_coordinates(candidates)).query(to_coordinates(positions))
    return np.asarray(distances_m)


def compute_spacing_m(positions: ReferencePoints) -> float:
    """Return the median distance from a position to its nearest neighbour on the same floor."""
    coordinates = to_coordinates(positions)
    distances_m = KDTree(coordinates).query(coordinates, 2)[0][:, 1]
    distances_m = distances_m[distances_m < _FLOOR_SEPARATION_M / 2]
    return max(float(np.median(distances_m)), _MIN_SPACING_M) if len(distances_m) else _DEFAULT_SPACING_M


def select_separated_rows(coordinates: Array, radius_m: float) -> list[int]:
    """Return row indices, chosen greedily in order, such that no two of the rows are within `radius_m`."""
    tree = KDTree(coordinates)
    is_covered = np.zeros(len(coordinates), bool)
    selected_rows = []
    for row in range(len(coordinates)):
        if not is_covered[row]:
            selected_rows.append(row)
            is_covered[tree.query_ball_point(coordinates[row], radius_m)] = True
    return selected_rows


def cluster_positions(positions: ReferencePoints, radius_m: float) -> tuple[ReferencePoints, Array]:
    """Return the centres of clusters of about `radius_m`, by Lloyd's algorithm, and each row's cluster index."""
    coordinates = to_coordinates(positions)
    centres = coordinates[select_separated_rows(coordinates, radius_m * _RADIUS_TOLERANCE)]
    for _ in range(_LLOYD_ITERATION_COUNT):
        _, nearest_centre = KDTree(centres).query(coordinates)
        _, cluster_index = np.unique(nearest_centre, return_inverse=True)
        centres = pd.DataFrame(coordinates).groupby(cluster_index).mean().to_numpy()
    return _from_coordinates(centres), cluster_index


def cover_surveyed_area(reference_points: ReferencePoints, step_m: float) -> ReferencePoints:
    """Return positions about `step_m` apart, at the reference points and on the lines between adjacent ones."""
    clusters, _ = cluster_positions(reference_points, _CLUSTER_RADIUS_STEPS * step_m)
    centres = to_coordinates(clusters)
    spacing_m = compute_spacing_m(reference_points)
    if spacing_m < _MIN_SPARSE_SPACING_STEPS * step_m:
        return clusters
    distances_m, neighbours = KDTree(centres).query(centres, min(_NEIGHBOUR_COUNT, len(centres)))
    max_distances_m = _DIAGONAL_SPACINGS * np.clip(distances_m[:, 1:2], spacing_m, 2 * spacing_m)
    parts = [centres]
    for row, rank in np.argwhere((distances_m > 0) & (distances_m <= max_distances_m)):
        point_count = round(distances_m[row, rank] / step_m) + 1
        parts.append(np.linspace(centres[row], centres[neighbours[row, rank]], point_count)[1:-1])
    coordinates = np.concatenate(parts)
    return _from_coordinates(coordinates[select_separated_rows(coordinates, _MIN_SEPARATION_STEPS * step_m)])
