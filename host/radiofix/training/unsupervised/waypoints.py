"""Waypoints: the imprecise positions that a user gives for a few scans of a trajectory."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.spatial.distance import cdist

from radiofix_codegen.model.model_types import Array, ReferencePoints

from ...errors import RadiofixError
from .. import reference_points as geometry
from .trajectories import Trajectories

_STD_M = 0.6  # per axis, of a tap on a floor plan that is also a second early or late
_MISTAKE_NATS = 6.0  # the cost of ignoring a waypoint: about one in twenty is a mistake, anywhere in a room's area
_MIN_MISTAKE_M = 1.5  # plus a grid step; a waypoint that is accepted pulls its scan closer than this
_INTERPOLATED_STD_M = 2.0  # weak, since every scan of a leg repeats the same error
_MAX_LEG_S = 60.0
_MAX_LEG_VARIANCE_RATIO = 4.0  # two standard deviations
# A waypoint may lie this far outside the site's bounds: a fraction of their longer side, and at least a distance.
_MAX_OUTSIDE_FRACTION = 0.5
_MIN_OUTSIDE_LIMIT_M = 10.0


def check_waypoints_in_bounds(xy_m: Array, site_points_m: Array, tolerance: float = 1.0) -> None:
    """Raise RadiofixError if one of `xy_m` (waypoints x 2) is far outside the bounding box of `site_points_m`.

    `tolerance` multiplies the accepted distance, for points that outline only a part of the site.
    """
    lower_m, upper_m = site_points_m.min(axis=0), site_points_m.max(axis=0)
    limit_m = tolerance * max(_MAX_OUTSIDE_FRACTION * (upper_m - lower_m).max(), _MIN_OUTSIDE_LIMIT_M)
    distances_m = np.nan_to_num(np.linalg.norm(xy_m - xy_m.clip(lower_m, upper_m), axis=1))
    if (distances_m > limit_m).any():
        x_m, y_m = xy_m[distances_m.argmax()]
        raise RadiofixError(
            f"the waypoint x = {x_m:g}, y = {y_m:g} is {distances_m.max():,.0f} m outside the site (x from "
            f"{lower_m[0]:g} to {upper_m[0]:g}, y from {lower_m[1]:g} to {upper_m[1]:g}), and at most {limit_m:,.0f} m "
            "is accepted; correct it, and give waypoints and anchors in one unit"
        )


def localise_waypoints(trajectories: Trajectories, origin_m: Array, floors: tuple[int, ...]) -> Trajectories:
    """Return `trajectories` with its waypoints relative to `origin_m`, and their floors as indices into `floors`.

    Raises RadiofixError if a site with several floors does not have a waypoint's floor.
    """
    floor_numbers = trajectories.waypoints[:, 2]
    has_floor = np.isfinite(floor_numbers) & (len(floors) > 1)
    if len(unknown_numbers := np.setdiff1d(floor_numbers[has_floor], floors)):
        raise RadiofixError(
            f"a waypoint is on floor {unknown_numbers[0]:.0f}, and the site's floors are {', '.join(map(str, floors))}"
        )
    floor_index = np.where(has_floor, np.searchsorted(floors, floor_numbers), np.nan)
    return replace(trajectories, waypoints=np.c_[trajectories.waypoints[:, :2] - origin_m[:2], floor_index])


def compute_waypoint_costs(trajectories: Trajectories, rows: Array, cells: ReferencePoints, step_m: float) -> Array:
    """Return the negative log-likelihood of the waypoints at `rows` in each of `cells`, which are `step_m` apart.

    It is a mixture of a Gaussian and a constant, so that the scans around a mistaken waypoint can overrule it.
    """
    waypoints = trajectories.waypoints[rows]
    variances_m2 = np.where(trajectories.is_interpolated[rows], _INTERPOLATED_STD_M, _STD_M) ** 2 + step_m**2 / 12
    squared_distances_m2: Array = np.nan_to_num(cdist(waypoints[:, :2], cells.xyz_m[:, :2], "sqeuclidean"))
    is_other_floor = np.abs(waypoints[:, 2:] - cells.floor) > 0
    log_likelihoods = np.where(is_other_floor, -np.inf, -squared_distances_m2 / (2 * variances_m2[:, None]))
    return np.asarray(-np.logaddexp(log_likelihoods, -_MISTAKE_NATS))


def find_mistaken_waypoints(trajectories: Trajectories, positions: ReferencePoints, step_m: float) -> Array:
    """Return a mask of the scans whose waypoint was overruled: their estimate in `positions` is far from it."""
    distances_m = geometry.compute_horizontal_distances_m(trajectories.waypoints, positions.xyz_m)
    is_other_floor = np.abs(trajectories.waypoints[:, 2] - positions.floor) > 0
    return np.asarray(trajectories.has_waypoint & ((distances_m > _MIN_MISTAKE_M + step_m) | is_other_floor))


def interpolate_waypoints(trajectories: Trajectories, positions: ReferencePoints, variances_m2: Array) -> Trajectories:
    """Return `trajectories` with weak waypoints on the line between two consecutive ones, at a constant speed.

    People mostly walk straight from one waypoint to the next, which a random walk does not express. A leg is left as
    it is if the scans' estimates, `positions` with their `variances_m2`, show another route.
    """
    waypoints = trajectories.waypoints.copy()
    time_s = trajectories.elapsed_s.clip(min=0).cumsum()
    for start, end in pairwise(np.flatnonzero(trajectories.has_waypoint).tolist()):
        is_new_run = (trajectories.elapsed_s[start + 1 : end + 1] < 0).any()
        duration_s = time_s[end] - time_s[start]
        if end == start + 1 or is_new_run or not 0 < duration_s <= _MAX_LEG_S:
            continue
        rows = slice(start + 1, end)
        fractions = (time_s[rows, None] - time_s[start]) / duration_s
        line_m = (1 - fractions) * waypoints[start, :2] + fractions * waypoints[end, :2]
        deviations_m = geometry.compute_horizontal_distances_m(line_m, positions.xyz_m[rows])
        if (deviations_m**2).mean() < _MAX_LEG_VARIANCE_RATIO * variances_m2[rows].mean():
            waypoints[rows, :2] = line_m
    is_interpolated = np.isfinite(waypoints[:, 0]) & ~trajectories.has_waypoint
    return replace(trajectories, waypoints=waypoints, is_interpolated=is_interpolated)
