"""Fits a radio map and the anchors' positions to a site's trajectories, waypoints, links and surveyed points."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import ReferencePoints

from ...tracking.odometry_smoothing import find_linked_scans
from .. import reference_points as geometry
from ..data import compute_detection_rates, compute_group_means
from ..propagation import PathLossModel, ShadowingKernel
from . import waypoints
from .anchor_positions import PositionEstimates, refine_given_positions
from .expectation_maximization import INITIAL_LOSSES, MapEstimate, RadioMapLearner, Shadowing, fit_measurements
from .local_site import LocalSite
from .odometry_route import remove_contradicted_odometry
from .state_grid import PositionPosterior
from .trajectories import Trajectories

log = logging.getLogger(__name__)
_TYPICAL_RSSI_AT_1M_DBM = -50.0
_SHADOWING_ITERATION_COUNT = 4
_ODOMETRY_ITERATION_COUNT = 14  # with odometry, further iterations remove the map's distortion and do not overfit
_MIN_ROUTE_CLUSTER_RADIUS_M = 0.7
_MAX_WAYPOINT_AGE_S = 30.0  # a scan that is further in time from every waypoint gains nothing from them
_MIN_KNOWN_FRACTION = 0.5  # of the scans, for the route to count as known


@dataclass(frozen=True)
class FittedMap:
    """A map of `site`, whose layout has the fitted positions of the anchors.

    `posterior` is None if no trajectories were used. `route` has each scan's position if waypoints or odometry give it.
    """

    site: LocalSite
    estimate: MapEstimate
    posterior: PositionPosterior | None = None
    route: ReferencePoints | None = None
    refined_positions: PositionEstimates | None = None  # of the anchors whose positions were given
    mistaken_waypoints_m: tuple[tuple[float, float], ...] = ()  # in site coordinates


def fit_without_trajectories(site: LocalSite) -> FittedMap:
    """Return a path-loss map from the prior, and from the links and the surveyed points if there are any."""
    path_loss = PathLossModel(np.full(len(site.anchor_names), _TYPICAL_RSSI_AT_1M_DBM), INITIAL_LOSSES)
    if site.measurements:
        _, path_loss = fit_measurements(site.layout, site.measurements)
    return FittedMap(site, MapEstimate(path_loss, path_loss.predict_rssi_dbm(site.grid.loss_terms)))


def _is_route_known(trajectories: Trajectories) -> bool:
    """Return whether most scans are linked by odometry, or close in time to a waypoint of their own run."""
    steps_s = np.where(trajectories.elapsed_s < 0, 2 * _MAX_WAYPOINT_AGE_S, trajectories.elapsed_s)
    time_s = steps_s.cumsum()[:, None]
    ages_s, _ = KDTree(time_s[trajectories.has_waypoint]).query(time_s)
    is_linked = find_linked_scans(trajectories.displacements_m, trajectories.elapsed_s)
    return bool(np.mean(is_linked | (ages_s <= _MAX_WAYPOINT_AGE_S)) >= _MIN_KNOWN_FRACTION)


def _fit_route_shadowing(
    site: LocalSite, trajectories: Trajectories, route: ReferencePoints, path_loss: PathLossModel
) -> Shadowing:
    """Return shadowing with a kernel that is fitted as for a survey, since `route` has the scans' positions."""
    radius_m = max(_MIN_ROUTE_CLUSTER_RADIUS_M, site.grid.step_m / 2)
    clusters, cluster_index = geometry.cluster_positions(route, radius_m)
    means_dbm = compute_group_means(cluster_index, trajectories.rssi_dbm)
    residuals_db = np.nan_to_num(means_dbm - path_loss.predict_rssi_dbm(site.layout.compute_loss_terms(clusters)))
    scan_counts = np.bincount(cluster_index)
    detection_counts = scan_counts[:, None] * compute_detection_rates(cluster_index, trajectories.rssi_dbm)
    bearing_features = site.layout.compute_bearing_features(clusters)
    kernel = ShadowingKernel.fit(
        clusters, residuals_db, bearing_features, scan_counts, geometry.compute_spacing_m(clusters)
    )
    return Shadowing.fit(site.layout, clusters, residuals_db, detection_counts, kernel)


def _check_odometry(site: LocalSite, trajectories: Trajectories, posterior: PositionPosterior) -> Trajectories:
    """Return `trajectories` without the displacements that `posterior` contradicts, and warn if there are any."""
    checked = remove_contradicted_odometry(site.grid, trajectories, posterior)
    is_removed = np.isnan(checked.displacements_m[:, 0]) & np.isfinite(trajectories.displacements_m[:, 0])
    if is_removed.any():
        log.warning(
            "The odometry of %d scans contradicts the readings, so it is not used. Check that dx and dy are metres "
            "since the previous scan, and that their frame is not a mirror image of the site's.",
            is_removed.sum(),
        )
    return checked


def fit_trajectories(site: LocalSite, trajectories: Trajectories) -> FittedMap:
    """Return the map that expectation-maximisation learns. Every anchor of `site` has a position.

    A path-loss map comes first. It is too stiff to fit a mistaken waypoint or a misplaced anchor, and so reveals them.
    Shadowing is fitted after those are corrected.
    """
    learner = RadioMapLearner(site.grid, trajectories, site.measurements)
    estimate, posterior = learner.fit_path_loss(has_survey=bool(site.surveyed))
    trajectories = _check_odometry(site, trajectories, posterior)
    learner = RadioMapLearner(site.grid, trajectories, site.measurements)
    refined = refine_given_positions(
        learner.pool_observations(estimate, posterior), site.layout, estimate.path_loss, site.is_given
    )
    positions, variances_m2 = site.grid.compute_mean_positions(posterior)
    is_mistaken = waypoints.find_mistaken_waypoints(trajectories, positions, site.grid.step_m)
    mistaken_m = trajectories.waypoints[is_mistaken, :2] + site.origin_m[:2]
    if refined.rms_errors_m.any() or is_mistaken.any():
        trajectories = replace(trajectories, waypoints=np.where(is_mistaken[:, None], np.nan, trajectories.waypoints))
        site = site.with_anchor_positions(refined.anchors_m)
        site = site.with_waypoints(trajectories.waypoints[trajectories.has_waypoint, :2])
        learner = RadioMapLearner(site.grid, trajectories, site.measurements)
        estimate, _ = learner.fit_path_loss(has_survey=bool(site.surveyed))
    is_route_known = _is_route_known(trajectories)
    if trajectories.has_waypoint.any():
        trajectories = waypoints.interpolate_waypoints(trajectories, positions, variances_m2)
        learner = RadioMapLearner(site.grid, trajectories, site.measurements)
    has_odometry = find_linked_scans(trajectories.displacements_m, trajectories.elapsed_s).mean() >= _MIN_KNOWN_FRACTION
    iteration_count = _ODOMETRY_ITERATION_COUNT if has_odometry else _SHADOWING_ITERATION_COUNT
    estimate, posterior = learner.run_iterations(estimate, iteration_count, fix_exponent=True, fit_shadowing=True)
    route = None
    if is_route_known and not site.surveyed:  # the shadowing of the route alone would discard the survey's
        route, _ = site.grid.compute_mean_positions(posterior)
        estimate = replace(estimate, shadowing=_fit_route_shadowing(site, trajectories, route, estimate.path_loss))
    return FittedMap(site, estimate, posterior, route, refined, tuple((x_m, y_m) for x_m, y_m in mistaken_m.tolist()))
