"""A simulated building: path loss, walls, racks, floors, and shadowing and multipath that are correlated in space."""

from collections.abc import Callable

import numpy as np

from radiofix_codegen.model.model_types import Array

from ..errors import RadiofixError, format_names
from ..site import Site
from ..site.obstacles import Obstacles, compute_floor_losses_db, compute_squared_heights_m2

Position = tuple[float, float, float]  # x (m), y (m) and floor
Trajectory = Callable[[float], Position]  # a function of the time in seconds
REFERENCE_TXPOWER_DBM = 20  # every RSSI in this module is for this transmit power
RSSI_AT_1M_DBM = -38.0
PATH_LOSS_EXPONENT = 2.8
WALL_LOSS_DB = 3.0
FLOOR_LOSS_DB = 15.0
SHADOWING_STD_DB = 4.0
SHADOWING_LENGTH_M = 2.5
FADING_STD_DB = 3.0
SENSITIVITY_DBM = -94.0
# Effects that a survey cannot capture, fitted to real data; docs/benchmarks.md compares the two.
MULTIPATH_STD_DB = 3.3
MULTIPATH_LENGTH_M = 0.15
DRIFT_STD_DB = 1.2  # caused by people and doors
DRIFT_TIME_CONSTANT_S = 4.0
BOARD_GAIN_STD_DB = 2.0
WALKING_SPEED_M_S = 1.3
_FOURIER_FEATURE_COUNT = 48
_FLOOR_SEPARATION_M = 100  # in a random field's coordinates, so that floors are uncorrelated
_WAYPOINT_COUNT = 200
_WAYPOINT_GRID_STEPS = 30  # across the site
_LEG_OVERHEAD_S = 0.5  # added to the walking time between two waypoints


class _RandomField:
    """A random field over links, symmetric in their two ends, built from random Fourier features."""

    def __init__(self, rng: np.random.Generator, std_db: float, length_m: float) -> None:
        self._wave_vectors = rng.normal(0, 1 / length_m, (3, _FOURIER_FEATURE_COUNT)) * [
            [1],
            [1],
            [_FLOOR_SEPARATION_M],
        ]
        self._phases = rng.uniform(0, 2 * np.pi, _FOURIER_FEATURE_COUNT)
        self._amplitudes_db = rng.choice([-1, 1], _FOURIER_FEATURE_COUNT) * 2 * std_db / np.sqrt(_FOURIER_FEATURE_COUNT)

    def __call__(self, position: Array, other_positions: Array) -> Array:
        features = np.cos(np.vstack([position, other_positions]) @ self._wave_vectors + self._phases)
        return np.asarray(features[1:] @ (features[0] * self._amplitudes_db))


class BuildingModel:
    """The reciprocal radio channel of a site. The edges of its zones are walls, unless a zone is open.

    Each method takes one `position` (3,) and `other_positions` (n, 3), and returns (n,) values, one per link.
    `height_differences_m` is the difference in height between the ends of each link.
    """

    def __init__(self, site: Site, seed: int = 0) -> None:
        if names := [anchor.name for anchor in site.anchors if not anchor.has_position]:
            raise RadiofixError(f"a simulation needs x and y for every anchor, and {format_names(names)} has none")
        rng = np.random.default_rng(seed)
        self._structure = site.structure
        self._obstacles = Obstacles(site.rooms, self._structure)
        self._height_m_by_name = {anchor.name: anchor.height_m for anchor in site.anchors}
        self._shadowing_field = _RandomField(rng, SHADOWING_STD_DB, SHADOWING_LENGTH_M)
        self._multipath_field = _RandomField(rng, MULTIPATH_STD_DB, MULTIPATH_LENGTH_M)

    def get_relative_height_m(self, name: str) -> float:
        """Return how far the node `name` is above the tags; 0 unless it is an anchor with a height."""
        return self._structure.get_relative_height_m(self._height_m_by_name.get(name))

    def compute_path_loss_rssi_dbm(
        self, position: Array, other_positions: Array, height_differences_m: Array | float = 0.0
    ) -> Array:
        """Apply the multi-wall model: RSSI = RSSI(1 m) - 10 n log10(d) - the losses in floors, walls and racks."""
        squared_distances_m2 = ((other_positions[:, :2] - position[:2]) ** 2).sum(axis=1)
        squared_distances_m2 = squared_distances_m2 + compute_squared_heights_m2(height_differences_m)
        floor_loss_db = compute_floor_losses_db(self._structure, other_positions[:, 2], position[2], FLOOR_LOSS_DB)
        loss_db = 5 * PATH_LOSS_EXPONENT * np.log10(squared_distances_m2) + floor_loss_db
        loss_db += self._obstacles.compute_attenuation_db(position, other_positions)
        wall_counts = self._obstacles.count_room_edges(position, other_positions)
        return np.asarray(RSSI_AT_1M_DBM - loss_db - WALL_LOSS_DB * wall_counts)

    def compute_multipath_db(self, position: Array, other_positions: Array) -> Array:
        """Return the static small-scale fading, which adds to the local mean."""
        return self._multipath_field(position, other_positions)

    def compute_mean_rssi_dbm(
        self, position: Array, other_positions: Array, height_differences_m: Array | float = 0.0
    ) -> Array:
        """Return the local mean RSSI: path loss and shadowing, without multipath."""
        return np.asarray(
            self.compute_path_loss_rssi_dbm(position, other_positions, height_differences_m)
            + self._shadowing_field(position, other_positions)
        )


def sample_drift_db(rng: np.random.Generator, steps_s: Array, link_count: int) -> Array:
    """Sample an Ornstein-Uhlenbeck process for each link after each time step. The shape is (step, link)."""
    drifts_db = rng.normal(0, DRIFT_STD_DB, (len(steps_s), link_count))
    correlations = np.exp(-steps_s / DRIFT_TIME_CONSTANT_S)
    for row in range(1, len(drifts_db)):
        drifts_db[row] = correlations[row] * drifts_db[row - 1] + (1 - correlations[row] ** 2) ** 0.5 * drifts_db[row]
    return drifts_db


def generate_trajectory(
    site: Site, seed: int, speed_m_s: float = WALKING_SPEED_M_S, floor: int | None = None
) -> Trajectory:
    """Return a random-waypoint trajectory on `floor`, by default the first. It repeats after its last waypoint."""
    floor = site.floor_numbers[0] if floor is None else floor
    candidates = site.compute_floor_grid(floor, site.extent_m / _WAYPOINT_GRID_STEPS)
    waypoints = candidates[np.random.default_rng(seed).integers(len(candidates), size=_WAYPOINT_COUNT)]
    waypoints = np.vstack([waypoints, waypoints[0]])
    times_s = np.r_[0, np.cumsum(np.linalg.norm(np.diff(waypoints, axis=0), axis=1) / speed_m_s + _LEG_OVERHEAD_S)]

    def get_position(time_s: float) -> Position:
        x, y = (float(np.interp(time_s % times_s[-1], times_s, axis)) for axis in waypoints.T)
        return x, y, floor

    return get_position
