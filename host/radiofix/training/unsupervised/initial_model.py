"""Builds a model from the anchors' positions and any trajectories, waypoints, rooms, links and surveyed points."""

import logging
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.spatial.distance import pdist

from radiofix_codegen.layouts.radio_map import MAX_ANCHORS
from radiofix_codegen.model.model_types import Room

from ...errors import RadiofixError, format_names
from ...io.scans import Anchors, Scans
from ...site.anchor_estimates import AnchorEstimate
from .. import calibration, pipeline
from .. import reference_points as geometry
from ..ranging import MIN_ANCHOR_COUNT
from ..room_outlines import infer_room_outlines
from . import anchor_search, consistency, coverage, map_fitting
from .anchor_positions import PositionEstimates
from .expectation_maximization import LinkRssi
from .large_site import learning as large_site
from .local_site import LocalSite, compute_link_means_dbm
from .map_fitting import FittedMap
from .model_builder import ModelBuilder
from .result import LearningResult
from .state_grid import PositionPosterior, StateGrid
from .trajectories import Trajectories, build_trajectories
from .waypoints import localise_waypoints

log = logging.getLogger(__name__)
_CHECK_CELL_COUNT = 150  # a coarse grid is enough to compare assignments of ids
_MIN_ROOM_PEAK_FRACTION = 0.1  # a cluster belongs to a room if its probability exceeds this fraction of the peak
_MIN_READING_COUNT = 10  # to locate an anchor from trajectories
_RADIUS_PER_RMS_ERROR = 2.5  # wide, since the posterior omits antenna patterns; it holds 3 real anchors in 4
_MIN_REPORTED_CORRECTION_M = 0.5


def _compute_mirror_error_m(site: LocalSite) -> float:
    """Return the error that the radius must allow for because the anchors are collinear, or else zero."""
    if site.is_unbounded:  # the map covers only the line, and the site may be as wide as it is long
        return float(pdist(site.layout.anchors_m).max()) / 2
    if not consistency.is_collinear(site.layout.anchors_m):
        return 0.0
    return float(np.quantile(consistency.compute_mirror_distances_m(site.grid), calibration.RADIUS_COVERAGE))


def _check_trajectories(site: LocalSite, trajectories: Trajectories) -> float:
    """Return the error in metres that the radius must allow for because the ids are in doubt, which is normally zero.

    Raises `RadiofixError` for collinear anchors, and as `consistency.check_scans` does.
    """
    if site.is_unbounded:
        raise RadiofixError(
            "the anchors are collinear, so a position and its mirror image across their line have the same "
            "readings; add an anchor away from that line, or draw the site's zones"
        )
    grid = StateGrid.from_areas(site.layout, site.areas, _CHECK_CELL_COUNT)
    if not (suspect_names := consistency.check_scans(grid, trajectories, site.anchor_names)):
        return 0.0
    log.warning(
        "The scans fit better with the positions of %s exchanged, so the radius covers most of the site. "
        "Check each anchor's id and position, or survey the site.",
        format_names(suspect_names),
    )
    return float(np.quantile(pdist(grid.cells.xyz_m), calibration.RADIUS_COVERAGE))


def _infer_rooms(site: LocalSite, trajectories: Trajectories, posterior: PositionPosterior) -> tuple[Room, ...]:
    """Return outlines in site coordinates, by assigning each cluster to the room whose scans are most likely there."""
    distributions = site.grid.compute_room_distributions(trajectories, posterior)
    room_index = distributions.argmax(axis=0)
    is_assigned = distributions.max(axis=0) > _MIN_ROOM_PEAK_FRACTION * distributions.max(axis=1)[room_index]
    clusters = geometry.select_rows(site.grid.clusters, is_assigned)
    names = np.array(trajectories.room_names, object)[room_index[is_assigned]]
    origin_x_m, origin_y_m = site.origin_m[:2].tolist()
    return tuple(
        Room(room.name, site.floors[room.floor], tuple((x + origin_x_m, y + origin_y_m) for x, y in room.corners_m))
        for room in infer_room_outlines(clusters.xyz_m[:, :2], clusters.floor, names, site.areas)
    )


def _select_locatable_anchors(anchors: Anchors, scans: Scans | None, links: LinkRssi) -> Anchors:
    """Return `anchors` without those that have neither a position nor enough readings or links to estimate one."""
    if anchors.has_position.all():
        return anchors
    trajectories = build_trajectories(scans, anchors.names)
    is_locatable = anchors.has_position
    if coverage.has_motion(trajectories):
        is_locatable |= np.isfinite(trajectories.rssi_dbm).sum(axis=0) >= _MIN_READING_COUNT
    is_locatable |= np.isfinite(compute_link_means_dbm(links, anchors.names)).sum(axis=0) >= MIN_ANCHOR_COUNT
    if not is_locatable.all():
        log.warning(
            "%s: no position, and too few readings to estimate one, so left out of the model",
            format_names(list(compress(anchors.names, ~is_locatable))),
        )
    return anchors.select(is_locatable)


def _locate_anchors(site: LocalSite, trajectories: Trajectories | None) -> PositionEstimates:
    """Return the positions of all anchors. Raises RadiofixError if the given ones cannot orient the others."""
    if site.is_given.all():
        return PositionEstimates(site.layout.anchors_m, np.zeros(len(site.anchor_names)))
    if site.is_unbounded:
        raise RadiofixError(
            "the anchors that have a position are collinear, so the others could be on either side of their line; "
            "give the position of an anchor away from that line"
        )
    if not trajectories:
        return anchor_search.locate_from_links(site)
    consistency.check_not_noise(trajectories)
    return anchor_search.locate_from_trajectories(site, trajectories)


def _build_anchor_estimates(fitted: FittedMap, located: PositionEstimates) -> tuple[AnchorEstimate, ...]:
    """Return the anchors that had no position in `located`, and those whose given position the fit corrected."""
    site = fitted.site
    rms_errors_m = located.rms_errors_m + (fitted.refined_positions.rms_errors_m if fitted.refined_positions else 0)
    corrections_m = geometry.compute_horizontal_distances_m(site.layout.anchors_m, located.anchors_m)
    fitted_m = (site.layout.anchors_m + site.origin_m[:2]).round(2).tolist()
    given_m = (located.anchors_m + site.origin_m[:2]).round(2).tolist()
    return tuple(
        AnchorEstimate(
            name=site.anchor_names[index],
            position_m=fitted_m[index],
            radius_m=round(_RADIUS_PER_RMS_ERROR * rms_errors_m[index], 1),
            given_m=given_m[index] if site.is_given[index] else None,
        )
        for index in np.flatnonzero(~site.is_given | (corrections_m >= _MIN_REPORTED_CORRECTION_M)).tolist()
    )


def _fill_positions(anchors: Anchors, estimates: tuple[AnchorEstimate, ...]) -> Anchors:
    """Return `anchors` with the estimates of those that have no position. A given one stays, to match the site's."""
    xy_m = anchors.xy_m.copy()
    for estimate in estimates:
        if not estimate.given_m:
            xy_m[anchors.names.index(estimate.name)] = estimate.position_m
    return replace(anchors, xy_m=xy_m)


def learn_from_anchors(
    anchors: Anchors, scans: Scans | None, survey: Scans | None, links: LinkRssi, max_bytes: int
) -> LearningResult:
    """Return a model of at most `max_bytes`, how much of the site `scans` cover, and the anchors' estimates.

    It is an initial model if the tag hardly moved. Raises `RadiofixError` if the scans contradict the anchors.
    """
    anchors = _select_locatable_anchors(anchors, scans, links)
    if len(anchors.names) > MAX_ANCHORS:
        anchors = large_site.select_positioned_anchors(anchors)
    if len(anchors.names) > MAX_ANCHORS:
        return large_site.learn_large_site(anchors, scans, survey, links, max_bytes)
    site = LocalSite(anchors, survey, links)
    if scans and scans.waypoints is not None:
        site.check_waypoints(scans.waypoints[:, :2])
    trajectories = localise_waypoints(build_trajectories(scans, site.anchor_names), site.origin_m, site.floors)
    has_motion = coverage.has_motion(trajectories)
    if has_motion:
        site = site.with_waypoints(trajectories.waypoints[trajectories.has_waypoint, :2])
    located = _locate_anchors(site, trajectories if has_motion else None)
    site = site.with_anchor_positions(located.anchors_m)
    unresolved_m = _compute_mirror_error_m(site)
    if has_motion:
        unresolved_m = max(unresolved_m, _check_trajectories(site, trajectories))
        fitted = map_fitting.fit_trajectories(site, trajectories)
    else:
        fitted = map_fitting.fit_without_trajectories(site)
    site = fitted.site
    estimates = _build_anchor_estimates(fitted, located)
    model = ModelBuilder(fitted, trajectories).build_model(unresolved_m, max_bytes)
    is_simulated = any(source.simulated for source in (scans, survey) if source)
    model = pipeline.attach_site(replace(model, simulated=is_simulated), _fill_positions(anchors, estimates))
    if fitted.posterior and not anchors.rooms and len(trajectories.room_names) > 1:
        model = replace(model, rooms=_infer_rooms(site, trajectories, fitted.posterior))
    return LearningResult(
        model,
        coverage.compute_coverage(site.grid, trajectories, fitted.posterior, site.origin_m, site.floors),
        anchor_estimates=estimates,
        mistaken_waypoints_m=fitted.mistaken_waypoints_m,
    )
