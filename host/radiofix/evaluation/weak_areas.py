"""Finds the separate areas of a site in which a model's error is high."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array

_MAX_AREAS = 8
_NEIGHBOUR_COUNT = 15  # scans whose mean error is a position's local error
_MIN_SMOOTHING_RADIUS_M = 0.05
_FLOOR_SEPARATION_M = 1000.0  # keeps positions on different floors from being neighbours
_DIAGONAL_SPACINGS = 1.5  # just over sqrt(2), so that diagonal neighbours on a grid are adjacent


@dataclass(frozen=True)
class WeakArea:
    """The worst position of an area, with the mean error around it. Lengths are in metres."""

    x: float
    y: float
    floor: int
    error_m: float


def find_weak_areas(positions: Array, errors_m: Array) -> list[WeakArea]:
    """Return the peaks of the local error that exceed its median, worst first and one for each area.

    `positions` is (n, 3), with x and y in metres and the floor. `errors_m` is (n,), with NaN for no fix.
    Errors are averaged over a radius of their own median. A peak's area is the connected region above half of
    its height over the median, so a large bad area gets one entry and does not crowd the others out.
    """
    has_fix = np.isfinite(errors_m)
    positions, errors_m = positions[has_fix], errors_m[has_fix]
    if len(positions) < 2:
        return []
    radius_m = max(float(np.median(errors_m)), _MIN_SMOOTHING_RADIUS_M)
    points = positions * [1, 1, _FLOOR_SEPARATION_M]
    distances_m, neighbours = KDTree(points).query(points, min(_NEIGHBOUR_COUNT, len(points)))
    local_errors_m = np.mean(errors_m[neighbours], axis=1, where=distances_m <= radius_m)

    # Keep the worst scan of each grid cell, in descending order of error, so that the graph below stays small.
    order = np.argsort(-local_errors_m, kind="stable")
    _, first_indices = np.unique(np.floor(points[order] / radius_m), axis=0, return_index=True)
    cells = order[np.sort(first_indices)]
    if len(cells) < 2:
        return []
    cell_errors_m, tree = local_errors_m[cells], KDTree(points[cells])
    spacing_m = np.median(tree.query(tree.data, 2)[0][:, 1])
    link_m = min(max(2 * radius_m, _DIAGONAL_SPACINGS * spacing_m), _FLOOR_SEPARATION_M / 2)
    adjacency = tree.sparse_distance_matrix(tree, link_m).tocsr() > 0

    median_m = np.median(cell_errors_m)
    areas: list[WeakArea] = []
    for peak in np.flatnonzero(cell_errors_m > median_m):
        if (adjacency[[peak]].indices < peak).any():  # a neighbour is worse
            continue
        # The cells are sorted, so those above the peak's half height are a prefix, and cells before it are worse.
        count = np.count_nonzero(cell_errors_m >= (cell_errors_m[peak] + median_m) / 2)
        _, components = connected_components(adjacency[:count, :count], directed=False)
        if components[peak] in components[:peak]:
            continue
        x, y, floor = positions[cells[peak]].tolist()
        areas.append(WeakArea(x, y, int(floor), float(cell_errors_m[peak])))
        if len(areas) == _MAX_AREAS:
            break
    return areas
