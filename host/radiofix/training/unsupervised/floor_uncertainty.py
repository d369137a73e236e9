"""Where on each floor a learned map is still uncertain, walls and corners included, and where to walk next."""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array, ReferencePoints

from ...site import floor_plan
from .. import reference_points as geometry
from .. import site_area
from .state_grid import PositionPosterior, StateGrid

_MAX_CELL_COUNT = 400
_MIN_STEP_M = 1.0
_MIN_BANDWIDTH_M = 1.5  # about the correlation distance of shadowing; a pass then covers 2.5 m to each side
_KERNEL_RADIUS_BANDWIDTHS = 3
_MAX_SCANS_PER_M = 1.0  # standing still, or passing again, does not cover more of the floor
_COVERED_SCAN_COUNT = 0.7  # the smoothed number of scans at which a cell's uncertainty is zero
_WAYPOINT_RADIUS_BANDWIDTHS = 1.5
_DETOUR_WEIGHT = 0.4  # a metre of walking to a target, against a metre of its distance from the covered area

type Position = tuple[float, float, int]  # x and y in metres, and the floor's number


@dataclass(frozen=True)
class FloorUncertainty:
    """The `uncertainty`, from 0 (covered) to 1 (no scans nearby), of square `cells` with the side `step_m`.

    `cells` are in site coordinates, with floor numbers. `room_names` is empty for a cell that is in no room.
    `last_position` is that of the newest scan, if there is one.
    """

    cells: ReferencePoints
    step_m: float
    room_names: Array
    uncertainty: Array
    last_position: Position | None

    @property
    def covered_fraction(self) -> float:
        """The fraction of the cells that are covered."""
        return float(np.mean(self.uncertainty == 0))

    def _compute_distances_m(self, position: Position) -> Array:
        x_m, y_m, floor = position
        point = ReferencePoints(np.array([[x_m, y_m, 0]]), np.array([floor]))
        return geometry.compute_nearest_distances_m(self.cells, point)

    def with_visit(self, position: Position) -> FloorUncertainty:
        """Return a copy in which the cells around `position`, in its room, are covered."""
        distances_m = self._compute_distances_m(position)
        is_near = distances_m <= _WAYPOINT_RADIUS_BANDWIDTHS * max(_MIN_BANDWIDTH_M, self.step_m)
        is_same_room = self.room_names == self.room_names[distances_m.argmin()]
        return replace(self, uncertainty=np.where(is_near & is_same_room, 0, self.uncertainty), last_position=position)

    def find_target(self) -> int | None:
        """Return the index of the cell to walk to, or None if all are covered.

        It is far from the covered area, which leads to walls and corners, but not far from `last_position`.
        """
        is_covered = self.uncertainty == 0
        if is_covered.all():
            return None
        coordinates = geometry.to_coordinates(self.cells)
        extent_m = np.ptp(self.cells.xyz_m, axis=0).max()
        scores_m: Array = KDTree(coordinates[is_covered]).query(coordinates)[0].clip(max=extent_m)
        if self.last_position:
            scores_m = scores_m - _DETOUR_WEIGHT * self._compute_distances_m(self.last_position)
        return int(np.where(is_covered, -np.inf, scores_m).argmax())


def _build_square_lattice(areas: list[shapely.Geometry], step_m: float) -> ReferencePoints:
    """Return the centres of the squares of side `step_m` that fill the area of each floor."""
    parts = []
    for floor, area in enumerate(areas):
        if not area.is_empty:
            lower_m, upper_m = np.reshape(area.bounds, (2, 2))
            half_size_m = step_m * np.rint((upper_m - lower_m) / step_m).clip(min=1) / 2
            centre_m = (lower_m + upper_m) / 2
            lattice = site_area.build_lattice([shapely.box(*centre_m - half_size_m, *centre_m + half_size_m)], step_m)
            xy_m = lattice.xyz_m[shapely.intersects_xy(area, lattice.xyz_m[:, :2]), :2]
            if not len(xy_m):
                xy_m = shapely.get_coordinates(area.representative_point())
            parts.append(geometry.repeat_on_floors(xy_m, np.array([floor])))
    return geometry.concatenate_positions(*parts)


def _count_nearby_scans(
    grid: StateGrid, occupancy: Array, cells: ReferencePoints, room_names: Array, bandwidth_m: float
) -> Array:
    """Return for each of `cells` the scans in its room, weighted by a Gaussian of their distance."""
    pairs = KDTree(geometry.to_coordinates(cells)).sparse_distance_matrix(
        KDTree(grid.coordinates), _KERNEL_RADIUS_BANDWIDTHS * bandwidth_m, output_type="ndarray"
    )
    is_same_room = room_names[pairs["i"]] == grid.room_names[pairs["j"]]
    weights = np.exp(-((pairs["v"] / bandwidth_m) ** 2) / 2) * is_same_room
    # A passing tag's posterior spreads its scans over about two bandwidths.
    max_occupancy = _MAX_SCANS_PER_M * grid.step_m**2 / (2 * _MIN_BANDWIDTH_M)
    return np.bincount(pairs["i"], weights * occupancy.clip(max=max_occupancy)[pairs["j"]], len(room_names))


def compute_floor_uncertainty(
    grid: StateGrid, posterior: PositionPosterior | None, origin_m: Array, floors: tuple[int, ...]
) -> FloorUncertainty:
    """Return the uncertainty over each floor's rooms, or else over the rectangle around `grid`.

    Nothing is covered if `posterior` is None. `origin_m` and `floors` convert local coordinates to the site's.
    """
    layout = grid.layout
    hulls = site_area.compute_floor_areas(layout, grid.cells, len(floors), grid.step_m / 2)
    areas = site_area.extend_to_rectangles(hulls, layout)
    step_m = max((sum(area.area for area in areas) / _MAX_CELL_COUNT) ** 0.5, _MIN_STEP_M)
    cells = _build_square_lattice(areas, step_m)
    room_index = floor_plan.find_room_indices(layout.rooms, cells.xyz_m[:, :2], cells.floor)
    room_names = np.array([*(room.name for room in layout.rooms), ""], object)[room_index]
    scan_counts: Array = np.zeros(len(room_names))
    last_position = None
    if posterior:
        scan_counts = _count_nearby_scans(grid, posterior.occupancy, cells, room_names, max(_MIN_BANDWIDTH_M, step_m))
        last_cell = posterior.probabilities[-1].argmax()
        x_m, y_m = (grid.cells.xyz_m[last_cell] + origin_m)[:2].tolist()
        last_position = x_m, y_m, floors[grid.cells.floor[last_cell]]
    site_cells = ReferencePoints(cells.xyz_m + origin_m * [1, 1, 0], np.array(floors)[cells.floor])
    uncertainty = (1 - scan_counts / _COVERED_SCAN_COUNT).clip(min=0)
    return FloorUncertainty(site_cells, step_m, room_names, uncertainty, last_position)
