"""Builds a large site's model from the anchors' positions and any trajectories, waypoints, links and survey."""

import logging
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import MapSource

from ....errors import RadiofixError, format_names
from ....io.scans import Anchors, Scans
from ... import pipeline, site_area
from .. import coverage, map_fitting, model_builder
from ..consistency import InconsistentScansError
from ..expectation_maximization import LinkRssi
from ..local_site import LocalSite
from ..result import LearningResult
from ..state_grid import PositionPosterior
from ..trajectories import Trajectories, build_trajectories, select_informative_rows
from ..waypoints import localise_waypoints
from .dense_map import SCANS_PER_ANCHOR, DenseMap, fit_dense_map
from .sparse_model import SparseModelBuilder
from .tiled_grid import CELLS_PER_ANCHOR, TiledGrid

log = logging.getLogger(__name__)
MAX_AREA_M2 = 100_000  # of all floors; a model of the default size then has a fingerprint about every 10 m
_MOTION_SAMPLE_SCAN_COUNT = 900  # counting distinct fingerprints takes quadratic time
_NEIGHBOUR_COUNT = 12  # a scan's second strongest anchor is among this many nearest to its strongest
_MIN_NEIGHBOUR_FRACTION = 0.5  # of the scans; random ids give at most a quarter


def select_positioned_anchors(anchors: Anchors) -> Anchors:
    """Return the anchors that have a position, and warn about the others."""
    if not anchors.has_position.all():
        log.warning(
            "%s: no position, and a site of %d anchors is too large to estimate one, so left out of the model",
            format_names(list(compress(anchors.names, ~anchors.has_position))),
            len(anchors.names),
        )
    return anchors.select(anchors.has_position)


def prepare_trajectories(site: LocalSite, scans: Scans | None) -> Trajectories:
    """Return the informative scans that have a reading, with local waypoints. Raises for one far outside `site`."""
    if scans and scans.waypoints is not None:
        site.check_waypoints(scans.waypoints[:, :2])
    trajectories = build_trajectories(scans, site.anchor_names, SCANS_PER_ANCHOR * len(site.anchor_names))
    trajectories = trajectories.select_rows(np.flatnonzero(np.isfinite(trajectories.rssi_dbm).any(axis=1)))
    return localise_waypoints(trajectories, site.origin_m, site.floors)


def sample_motion(trajectories: Trajectories) -> Trajectories:
    """Return the scans with the most motion, few enough for the functions of `coverage`."""
    is_labelled = np.zeros(len(trajectories), bool)
    rows = select_informative_rows(trajectories.rssi_dbm, is_labelled, _MOTION_SAMPLE_SCAN_COUNT)
    return trajectories.select_rows(rows)


def compute_site_coverage(
    dense_map: DenseMap, sample: Trajectories, posterior: PositionPosterior | None
) -> coverage.Coverage:
    """Return the coverage on the site's coarse grid, of a `posterior` on the map's and a `sample_motion` sample."""
    site = dense_map.site
    if posterior:
        cell_count = dense_map.grid.cell_count
        indices = np.arange(cell_count), site.grid.find_nearest_cells(dense_map.grid.cells)
        membership = sparse.csr_array((np.ones(cell_count, np.float32), indices), (cell_count, site.grid.cell_count))
        posterior = replace(posterior, probabilities=posterior.probabilities @ membership)
    return coverage.compute_coverage(site.grid, sample, posterior, site.origin_m, site.floors)


def check_strongest_anchors(site: LocalSite, trajectories: Trajectories) -> None:
    """Raise InconsistentScansError unless the two strongest anchors of most scans are near each other."""
    rssi_dbm = trajectories.rssi_dbm[np.isfinite(trajectories.rssi_dbm).sum(axis=1) > 1]
    strongest, second = np.argsort(-rssi_dbm, axis=1)[:, :2].T
    anchors_m = site.layout.anchors_m
    # Stacked floors have their anchors at similar positions.
    neighbour_count = min(_NEIGHBOUR_COUNT * len(site.floors), len(anchors_m) // 4)
    _, neighbours = KDTree(anchors_m).query(anchors_m, neighbour_count + 1)
    fraction = (neighbours[strongest] == second[:, None]).any(axis=1).mean()
    if fraction < _MIN_NEIGHBOUR_FRACTION:
        raise InconsistentScansError(
            f"the anchors' ids do not match their positions, or the readings are noise: a scan's two strongest anchors "
            f"are neighbours in {fraction:.0%} of the scans, and at least {_MIN_NEIGHBOUR_FRACTION:.0%} is expected; "
            "check each anchor's id, x, y and floor"
        )


def _build_grid(site: LocalSite) -> TiledGrid:
    """Return the cells of `site`. Raises RadiofixError if its area exceeds MAX_AREA_M2."""
    area_m2 = sum(area.area for area in site.large_site_areas)
    if area_m2 > MAX_AREA_M2:
        raise RadiofixError(
            f"the site's floors cover {area_m2:,.0f} square metres, and learning accepts at most {MAX_AREA_M2:,}; "
            "check that the coordinates are metres, draw zones, or divide the site"
        )
    step_m = (area_m2 / (CELLS_PER_ANCHOR * len(site.anchor_names))) ** 0.5
    return TiledGrid(site.layout, site_area.build_lattice(site.large_site_areas, step_m), step_m)


def learn_large_site(
    anchors: Anchors, scans: Scans | None, survey: Scans | None, links: LinkRssi, max_bytes: int
) -> LearningResult:
    """Return a model of at most `max_bytes`, and how much of the site `scans` cover. Every anchor has a position.

    It is an initial model if no tag moved. Raises RadiofixError if the site has too many anchors or too large an area,
    or if the scans contradict the anchors.
    """
    site = LocalSite(anchors, survey, links)
    grid = _build_grid(site)
    trajectories = prepare_trajectories(site, scans)
    sample = sample_motion(trajectories)
    source: MapSource = "anchor_links" if site.links else "anchor_positions"
    posterior = None
    if coverage.has_motion(sample):
        check_strongest_anchors(site, trajectories)
        source = "trajectories"
        dense_map, posterior = fit_dense_map(site, grid, trajectories)
    else:
        expected_dbm = map_fitting.fit_without_trajectories(site).estimate.path_loss.predict_rssi_dbm(grid.loss_terms)
        noise_db = model_builder.INITIAL_NOISE_DB
        dense_map = DenseMap(site, grid, expected_dbm, noise_db, model_builder.DEFAULT_SENSITIVITY_DBM)
    model = SparseModelBuilder(dense_map, source).build_model(max_bytes)
    is_simulated = any(dataset.simulated for dataset in (scans, survey) if dataset)
    model = pipeline.attach_site(replace(model, simulated=is_simulated), anchors)
    return LearningResult(model, compute_site_coverage(dense_map, sample, posterior), anchor_estimates=())
