"""Converts the anchors, rooms, survey and link RSSI of a site to the local coordinates in which a map is learned."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import shapely

from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import Array, ReferencePoints
from radiofix_node.protocol.messages import MAX_ANCHOR

from ...errors import RadiofixError
from ...io.scans import Anchors, Scans
from .. import reference_points as geometry
from .. import site_area
from ..data import compute_group_means, to_local_rooms, to_local_structure
from ..propagation import AnchorLayout
from ..radio_map import MARGIN_M
from ..ranging import MIN_ANCHOR_COUNT
from .consistency import is_collinear
from .expectation_maximization import LinkRssi, Measurements
from .state_grid import StateGrid
from .waypoints import check_waypoints_in_bounds

MAX_ANCHOR_COUNT = MAX_ANCHOR  # as many as can have a node number
_MAX_CELL_COUNT = 500
_MIN_EXTENT_M = 0.5
_SURVEY_CLUSTER_RADIUS_M = 0.7
# Weights in independent scans.
_MAX_SURVEY_POINT_SCAN_COUNT = 20.0
_LINK_SCAN_COUNT = 3.0


def compute_link_means_dbm(links: LinkRssi, anchor_names: tuple[str, ...]) -> Array:
    """Return the mean RSSI over both directions of each link (anchors x anchors), with NaN where there is none."""
    table = pd.DataFrame(np.nan, anchor_names, anchor_names)
    for (listener, sender), rssi_dbm in links.items():
        if listener in anchor_names and sender in anchor_names:
            table.loc[listener, sender] = rssi_dbm
    directed_dbm = table.to_numpy()
    return compute_group_means(np.tile(np.arange(len(anchor_names)), 2), np.r_[directed_dbm, directed_dbm.T])


class LocalSite:
    """A site with its origin at the anchors' lower corner, its anchors in the node's order and its floors as indices.

    `is_given` marks the anchors that came with a position. The others have NaN until `with_anchor_positions`.
    Raises RadiofixError if there are too few or too many anchors, or if they are all at one position.
    """

    def __init__(self, anchors: Anchors, survey: Scans | None, links: LinkRssi) -> None:
        anchor_count = len(anchors.names)
        given_m = anchors.xy_m[anchors.has_position]
        if len(given_m) < MIN_ANCHOR_COUNT or anchor_count > MAX_ANCHOR_COUNT:
            count = anchor_count if anchor_count > MAX_ANCHOR_COUNT else len(given_m)
            raise RadiofixError(
                f"learning needs the positions of {MIN_ANCHOR_COUNT} to {MAX_ANCHOR_COUNT} anchors, and has {count}"
            )
        extent_m = np.ptp(given_m, axis=0).max()
        if extent_m < _MIN_EXTENT_M:
            raise RadiofixError(
                f"the anchors span {extent_m:.2f} m, and at least {_MIN_EXTENT_M} m is needed; "
                "give their positions in metres"
            )
        order = sorted(range(anchor_count), key=lambda index: encode_anchor_id(anchors.names[index]))
        self.anchor_names = tuple(anchors.names[index] for index in order)
        floor_numbers = np.zeros(anchor_count, int) if anchors.floor is None else anchors.floor[order]
        self.floors: tuple[int, ...] = tuple(sorted({*floor_numbers.tolist(), *(room.floor for room in anchors.rooms)}))
        self.origin_m: Array = np.r_[given_m.min(axis=0).round(2), 0]
        self.layout = AnchorLayout(
            anchors.xy_m[order] - self.origin_m[:2],
            np.searchsorted(self.floors, floor_numbers).astype(float),
            to_local_rooms(anchors.rooms, self.floors, self.origin_m),
            to_local_structure(anchors.structure, self.floors, self.origin_m),
            anchors.relative_heights_m[order],
        )
        self.is_given: Array = anchors.has_position[order]
        self.surveyed = self._build_survey_measurements(survey) if survey else None
        self.links = self._build_link_measurements(links)
        self._waypoints_m: Array = np.empty((0, 2))

    @property
    def measurements(self) -> list[Measurements]:
        """The surveyed points and the links, as far as there are any."""
        return [known for known in (self.surveyed, self.links) if known]

    @property
    def is_unbounded(self) -> bool:
        """Whether the site's width is unknown, because it has no rooms and all given positions lie on one line."""
        return not self.layout.rooms and is_collinear(self._get_known_points_m(self.is_given))

    @cached_property
    def areas(self) -> list[shapely.Geometry]:
        """Each floor's rooms, or else the convex hull of the anchors, the surveyed points and the waypoints."""
        # Floors are usually stacked, so a floor without rooms gets the footprint of the whole site.
        known_m = self._get_known_points_m(np.isfinite(self.layout.anchors_m[:, 0]))
        footprint = geometry.repeat_on_floors(known_m, np.arange(len(self.floors)))
        return site_area.compute_floor_areas(self.layout, footprint, len(self.floors), MARGIN_M)

    @cached_property
    def large_site_areas(self) -> list[shapely.Geometry]:
        """Each floor's rooms, or else a rectangle that reaches half the anchors' spacing beyond them."""
        anchors = ReferencePoints(geometry.pad_to_xyz(self.layout.anchors_m), self.layout.anchor_floor.astype(int))
        return self.compute_rectangles(max(geometry.compute_spacing_m(anchors) / 2, MARGIN_M))

    @cached_property
    def grid(self) -> StateGrid:
        """The states of the hidden Markov model, over `areas`."""
        return StateGrid.from_areas(self.layout, self.areas, _MAX_CELL_COUNT)

    def compute_rectangles(self, margin_m: float = MARGIN_M) -> list[shapely.Geometry]:
        """Return each floor's rooms, or else a rectangle that reaches `margin_m` beyond the points of `areas`."""
        return site_area.extend_to_rectangles(self.areas, self.layout, margin_m - MARGIN_M)

    def to_local_points(self, xyz_m: Array, floor_numbers: Array) -> ReferencePoints:
        """Return positions (n x 3) in site coordinates, on floors that the site has, in local coordinates."""
        return ReferencePoints(xyz_m - self.origin_m, np.searchsorted(self.floors, floor_numbers))

    def check_waypoints(self, xy_m: Array) -> None:
        """Raise RadiofixError if one of `xy_m` (waypoints x 2, in site coordinates) is far outside the site."""
        corners_m = [corner for room in self.layout.rooms for corner in room.corners_m]
        points_m = np.r_[self._get_known_points_m(self.is_given), np.reshape(corners_m, (-1, 2))]
        tolerance = 1 if corners_m else 1 / self.is_given.mean()
        check_waypoints_in_bounds(xy_m, points_m + self.origin_m[:2], tolerance)

    def with_anchor_positions(self, anchors_m: Array) -> LocalSite:
        """Return a copy whose anchors are at `anchors_m` (anchors x 2)."""
        site = self._copy_without_geometry()
        site.layout = replace(self.layout, anchors_m=anchors_m)
        if self.links:
            positions = replace(self.links.positions, xyz_m=geometry.pad_to_xyz(anchors_m))
            site.links = replace(self.links, positions=positions)
        return site

    def with_waypoints(self, xy_m: Array) -> LocalSite:
        """Return a copy in which a floor without rooms extends to `xy_m` (waypoints x 2)."""
        site = self._copy_without_geometry()
        site._waypoints_m = xy_m
        return site

    def _copy_without_geometry(self) -> LocalSite:
        site = copy.copy(self)
        for cached_name in ("areas", "large_site_areas", "grid"):
            vars(site).pop(cached_name, None)
        return site

    def _get_known_points_m(self, anchor_mask: Array) -> Array:
        """Return x and y of the anchors in `anchor_mask`, of the waypoints and of the surveyed points."""
        surveyed_m = self.surveyed.positions.xyz_m[:, :2] if self.surveyed else np.empty((0, 2))
        return np.concatenate([self.layout.anchors_m[anchor_mask], self._waypoints_m, surveyed_m])

    def _build_survey_measurements(self, survey: Scans) -> Measurements:
        floor_index: Array = np.zeros(len(survey), int)
        if survey.floor is not None:
            floor_index = np.abs(survey.floor[:, None] - self.floors).argmin(axis=1)
        positions = ReferencePoints((survey.positions_m - self.origin_m) * [1, 1, 0], floor_index)
        clusters, cluster_index = geometry.cluster_positions(positions, _SURVEY_CLUSTER_RADIUS_M)
        means_dbm = compute_group_means(cluster_index, survey.get_rssi_dbm(self.anchor_names)).astype(float)
        return Measurements(clusters, means_dbm, np.minimum(np.bincount(cluster_index), _MAX_SURVEY_POINT_SCAN_COUNT))

    def _build_link_measurements(self, links: LinkRssi) -> Measurements | None:
        """Return the links as measurements at the anchors' positions, or None if there are too few."""
        anchor_count = len(self.anchor_names)
        means_dbm = compute_link_means_dbm(links, self.anchor_names)
        # An anchor without a position may depend on the few that there are.
        if np.isfinite(means_dbm).sum() < (anchor_count if self.is_given.all() else 1):
            return None
        positions = ReferencePoints(geometry.pad_to_xyz(self.layout.anchors_m), self.layout.anchor_floor.astype(int))
        return Measurements(
            positions, means_dbm, np.full(anchor_count, _LINK_SCAN_COUNT), self.layout.relative_heights_m
        )
