"""Suggests positions for a number of anchors, and assigns a site's anchors to them."""

from collections import Counter
from itertools import count

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from radiofix_codegen.model.model_types import Array
from radiofix_node.protocol.messages import MAX_ANCHOR

from ..errors import RadiofixError
from ..site import Anchor, Site
from .planner import ErrorForecast, build_grid, to_xyz_m

_MIN_ANCHORS_PER_FLOOR = 3  # with fewer, a position and its mirror image have the same RSSI
_MAX_SEARCHED_ANCHOR_COUNT = 24  # the search's grid cannot resolve the errors of a denser layout
_SEARCH_POINT_COUNT = 300
_CANDIDATE_COUNT = 120
_PASS_COUNT = 2  # one to add the anchors, and one to move them
_CLUSTERED_POINTS_PER_ANCHOR = 40


def _build_candidates(site: Site, point_count: int) -> Array:
    """Return the points (n, 3) of a grid of about `point_count` that are not inside a rack."""
    points, _ = build_grid(site, point_count)
    is_free = np.ones(len(points), bool)
    for rack in site.racks:
        is_free &= (points[:, 2] != rack.floor) | ~shapely.contains_xy(rack.shape, points[:, :2])
    return np.asarray(points[is_free])


def _search_positions(site: Site, anchor_count: int, height_m: float | None) -> Array:
    """Return positions (anchors, 3) from greedy selection and one pass of coordinate descent on the forecast error."""
    forecast = ErrorForecast(site, _SEARCH_POINT_COUNT)
    candidates = _build_candidates(site, _CANDIDATE_COUNT)
    if len(candidates) < anchor_count:
        return _spread_positions(site, anchor_count)
    divergences = [
        forecast.compute_divergence([Anchor(name="candidate", x=x, y=y, floor=int(floor), height_m=height_m)])
        for x, y, floor in candidates.tolist()
    ]
    selected_indices: list[int] = []
    for iteration in range(_PASS_COUNT * anchor_count):
        fixed_indices = selected_indices[1:] if iteration >= anchor_count else selected_indices
        fixed_divergence = sum((divergences[index] for index in fixed_indices), np.zeros_like(divergences[0]))
        floor_counts = Counter(candidates[fixed_indices, 2].tolist())
        sparse_floors = {floor for floor in site.floor_numbers if floor_counts[floor] < _MIN_ANCHORS_PER_FLOOR}
        mean_errors_m = np.full(len(candidates), np.inf)
        for index, divergence in enumerate(divergences):
            if index not in fixed_indices and (not sparse_floors or candidates[index, 2] in sparse_floors):
                mean_errors_m[index] = forecast.predict_errors_from_divergence(fixed_divergence + divergence).mean()
        if np.isinf(mean_errors_m.min()):  # a small floor has too few candidates
            return _spread_positions(site, anchor_count)
        selected_indices = [*fixed_indices, int(np.argmin(mean_errors_m))]
    return np.asarray(candidates[selected_indices])


def _spread_positions(site: Site, anchor_count: int) -> Array:
    """Return evenly spread positions (anchors, 3), by k-means. Floors share the anchors in proportion to their areas.

    Raises RadiofixError if a floor has too little area outside its racks.
    """
    candidates = _build_candidates(site, _CLUSTERED_POINTS_PER_ANCHOR * anchor_count)
    floor_points = [candidates[candidates[:, 2] == floor] for floor in site.floor_numbers]
    point_counts = np.array([len(points) for points in floor_points])
    anchor_counts = np.full(len(floor_points), _MIN_ANCHORS_PER_FLOOR)
    for _ in range(anchor_count - anchor_counts.sum()):
        anchor_counts[np.argmax(point_counts / anchor_counts)] += 1
    positions = []
    for floor, points, cluster_count in zip(site.floor_numbers, floor_points, anchor_counts.tolist(), strict=True):
        if len(points) < cluster_count:
            raise RadiofixError(f"floor {floor} has too little area outside its racks for {cluster_count} anchors")
        centres = KMeans(cluster_count, random_state=0).fit(points).cluster_centers_
        _, rows = linear_sum_assignment(cdist(centres, points))  # a centre may be in a rack, or outside the floor
        positions.append(points[rows])
    return np.vstack(positions)


def _create_anchors(site: Site, anchor_count: int, height_m: float | None) -> list[Anchor]:
    """Return new anchors with unused names and numbers. Raises RadiofixError if too few numbers are free."""
    used_numbers = {*site.numbered_anchors, *site.retired}
    numbers = [number for number in range(1, MAX_ANCHOR + 1) if number not in used_numbers]
    if len(numbers) < anchor_count:
        raise RadiofixError(f"--anchors needs {anchor_count} new anchor numbers, and {len(numbers)} are free")
    used_names = site.anchor_names | {name.casefold() for name in site.tracked_names.values()}
    names = (name for index in count(len(site.anchors) + 1) if (name := f"a{index}") not in used_names)
    has_numbers = any(anchor.number for anchor in site.anchors if site.is_measured_by_tags(anchor))
    return [
        Anchor(name=next(names), number=number if has_numbers else None, height_m=height_m)
        for number in numbers[:anchor_count]
    ]


def suggest_layout(site: Site, anchor_count: int) -> Site:
    """Return `site` with `anchor_count` anchors for tags to measure, at suggested positions and the median height.

    The site's own anchors keep their names and numbers, and take the positions that move them least. Raises
    RadiofixError if `anchor_count` is too small for the number of floors.
    """
    min_count = _MIN_ANCHORS_PER_FLOOR * len(site.floor_numbers)
    if anchor_count < min_count:
        raise RadiofixError(f"each floor needs {_MIN_ANCHORS_PER_FLOOR} anchors; give --anchors {min_count} or more")
    measured = [anchor for anchor in site.anchors if site.is_measured_by_tags(anchor)]
    heights_m = [anchor.height_m for anchor in measured if anchor.height_m is not None]
    height_m = float(np.median(heights_m)) if heights_m else None
    if anchor_count <= _MAX_SEARCHED_ANCHOR_COUNT:
        positions = _search_positions(site, anchor_count, height_m)
    else:
        positions = _spread_positions(site, anchor_count)
    positions = positions[np.lexsort(positions.T)].round(1)

    current_positions = np.reshape([anchor.position for anchor in measured], (-1, 3))
    position_indices, anchor_indices = linear_sum_assignment(cdist(to_xyz_m(positions), to_xyz_m(current_positions)))
    anchor_index_by_position = dict(zip(position_indices.tolist(), anchor_indices.tolist(), strict=True))
    new_anchors = iter(_create_anchors(site, anchor_count - len(anchor_indices), height_m))
    anchors = []
    for index, (x, y, floor) in enumerate(positions.tolist()):
        anchor = measured[anchor_index_by_position[index]] if index in anchor_index_by_position else next(new_anchors)
        anchors.append(anchor.model_copy(update={"x": x, "y": y, "floor": int(floor), "height_m": height_m}))
    anchors += [anchor for anchor in site.anchors if not site.is_measured_by_tags(anchor)]
    return site.model_copy(update={"anchors": anchors})
