"""Measures whether trajectories are sufficient to learn from, and finds the areas that they miss."""

from dataclasses import dataclass

import numpy as np

from radiofix_codegen.model.model_types import Array

from .floor_uncertainty import FloorUncertainty, compute_floor_uncertainty
from .state_grid import PositionPosterior, StateGrid
from .trajectories import Trajectories

MIN_DISTINCT_FINGERPRINT_COUNT = 3  # a straight walk of a minute has about this many
BLOCK_SCAN_COUNT = 8  # consecutive scans that are averaged into one fingerprint
_MIN_FINGERPRINT_DISTANCE_DB = 3.2  # standard deviation over the anchors; a stationary tag's varies by half of this
_MIN_VISITED_SCAN_COUNT = 0.5  # expected scans in a cluster
_MIN_ROOM_VISITED_FRACTION = 0.35
_MIN_SITE_VISITED_FRACTION = 0.6
_MIN_DURATION_S = 180
_MAX_INTERVAL_S = 5  # a longer pause between scans does not add to the duration
_MAX_ADVICE_AREA_COUNT = 6
# For a site without rooms, gaps are listed until only one cell in ten remains.
_MAX_GAP_COUNT = 4
_CELLS_PER_IGNORED_CELL = 10
_GAP_RADII_PER_EXTENT = 3


def count_distinct_fingerprints(trajectories: Trajectories) -> int:
    """Return the number of clearly different block means, by greedy clustering.

    This uses the readings alone, because a map that is being fitted can explain noise as motion.
    """
    scan_count = len(trajectories) // BLOCK_SCAN_COUNT * BLOCK_SCAN_COUNT
    anchor_count = trajectories.rssi_dbm.shape[1]
    blocks_dbm = np.ma.masked_invalid(trajectories.rssi_dbm[:scan_count]).reshape(-1, BLOCK_SCAN_COUNT, anchor_count)
    means_dbm = np.ma.masked_where(blocks_dbm.count(axis=1) < BLOCK_SCAN_COUNT // 2, blocks_dbm.mean(axis=1))
    remaining = np.flatnonzero(means_dbm.count(axis=1) > 1)
    fingerprint_count = 0
    while len(remaining):
        distances_db = (means_dbm[remaining] - means_dbm[remaining[0]]).std(axis=1).filled(np.inf)
        remaining = remaining[distances_db > _MIN_FINGERPRINT_DISTANCE_DB]
        fingerprint_count += 1
    return fingerprint_count


def has_motion(trajectories: Trajectories) -> bool:
    """Return whether the tag moved enough for learning."""
    return count_distinct_fingerprints(trajectories) >= MIN_DISTINCT_FINGERPRINT_COUNT


@dataclass(frozen=True)
class Coverage:
    """How much of a site some trajectories cover."""

    duration_s: float
    distinct_fingerprint_count: int
    visited_fraction: float  # of the site's cells
    visited_rooms: tuple[str, ...]
    unvisited_areas: tuple[str, ...]  # room names, or coordinates if the site has no rooms
    floor_uncertainty: FloorUncertainty

    @property
    def is_usable(self) -> bool:
        """Whether the tag moved enough for learning."""
        return self.distinct_fingerprint_count >= MIN_DISTINCT_FINGERPRINT_COUNT

    @property
    def is_sufficient(self) -> bool:
        """Whether the trajectories are long enough, and cover most of the site and every room."""
        has_unvisited_room = self.visited_rooms and self.unvisited_areas
        return (
            self.is_usable
            and self.duration_s >= _MIN_DURATION_S
            and self.visited_fraction >= _MIN_SITE_VISITED_FRACTION
            and not has_unvisited_room
        )

    @property
    def is_complete(self) -> bool:
        """Whether the trajectories are long enough, and have passed every part of every floor."""
        return self.is_usable and self.duration_s >= _MIN_DURATION_S and self.floor_uncertainty.covered_fraction == 1

    @property
    def advice(self) -> str:
        """A sentence that tells the user where to walk next."""
        if not self.unvisited_areas:
            return "Keep walking, through every part of the site."
        ellipsis = ", ..." if len(self.unvisited_areas) > _MAX_ADVICE_AREA_COUNT else ""
        return f"Walk through {', '.join(self.unvisited_areas[:_MAX_ADVICE_AREA_COUNT])}{ellipsis}."


def _describe_gaps(grid: StateGrid, is_visited: Array, origin_m: Array, floors: tuple[int, ...]) -> list[str]:
    """Return the site coordinates of the centres of the largest unvisited areas, as text."""
    remaining = np.flatnonzero(~is_visited)
    radius_m = np.ptp(grid.cells.xyz_m, axis=0).max() / _GAP_RADII_PER_EXTENT
    descriptions: list[str] = []
    while len(remaining) > grid.cell_count // _CELLS_PER_IGNORED_CELL and len(descriptions) < _MAX_GAP_COUNT:
        offsets_m: Array = grid.coordinates[remaining[:, None]] - grid.coordinates[remaining]
        distances_m: Array = np.linalg.norm(offsets_m, axis=2)
        is_near = distances_m < radius_m
        centre = int(is_near.sum(axis=1).argmax())
        x_m, y_m = grid.cells.xyz_m[remaining[centre], :2] + origin_m[:2]
        floor_text = f" on floor {floors[grid.cells.floor[remaining[centre]]]}" if len(floors) > 1 else ""
        descriptions.append(f"(x = {x_m:z.0f}, y = {y_m:z.0f}){floor_text}")
        remaining = remaining[~is_near[centre]]
    return descriptions


def compute_coverage(
    grid: StateGrid,
    trajectories: Trajectories,
    posterior: PositionPosterior | None,
    origin_m: Array,
    floors: tuple[int, ...],
) -> Coverage:
    """Return the coverage of `grid`. Nothing is visited if `posterior` is None, as for a stationary tag.

    `origin_m` and `floors` convert the grid's local coordinates to the site's.
    """
    is_visited: Array = np.zeros(grid.cell_count, bool)
    if posterior:
        is_cluster_visited = posterior.occupancy @ grid.cluster_membership > _MIN_VISITED_SCAN_COUNT
        is_visited = grid.cluster_membership @ is_cluster_visited.astype(float) > 0
    fractions = {name: is_visited[grid.room_names == name].mean() for name in dict.fromkeys(grid.room_names) if name}
    visited_rooms = [name for name, fraction in fractions.items() if fraction >= _MIN_ROOM_VISITED_FRACTION]
    if grid.layout.rooms:
        unvisited_areas = [name for name in fractions if name not in visited_rooms]
    else:
        unvisited_areas = _describe_gaps(grid, is_visited, origin_m, floors)
    duration_s = float(trajectories.elapsed_s.clip(0, _MAX_INTERVAL_S).sum())
    return Coverage(
        duration_s or float(len(trajectories)),  # a scan without a time counts as one second
        count_distinct_fingerprints(trajectories),
        float(is_visited.mean()),
        tuple(visited_rooms),
        tuple(unvisited_areas),
        compute_floor_uncertainty(grid, posterior, origin_m, floors),
    )
