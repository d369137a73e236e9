"""Locates the anchors that have no position, from trajectories and from the RSSI between anchors.

The likelihood has local maxima, such as a site that is folded over the known anchors. The search therefore starts from
several layouts, improves each by expectation-maximisation, and keeps the most likely.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.linalg import orthogonal_procrustes
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array

from ..propagation import PathLossModel
from .anchor_positions import PositionEstimates, estimate_unknown_positions
from .expectation_maximization import Measurements, Observations, RadioMapLearner, fit_measurements
from .local_site import LocalSite
from .state_grid import StateGrid
from .trajectories import Trajectories

_CELL_COUNT = 200  # a coarse grid is enough, since an anchor's error is metres
_CELLS_PER_ANCHOR = 15
_ROUND_COUNT = 3  # further rounds fit the layout to the shadowing, and make it worse
_ITERATION_COUNT = 2  # of expectation-maximisation, in each round
_MIN_EXPONENT = 1.6  # with few anchors and no bounds the exponent is underestimated, which stretches the site
_CORRELATION_START_NATS = 0.15  # a penalty for each scan, since that start finds distorted layouts that fit well
_LINK_ROUND_COUNT = 6
_INITIAL_MARGIN_SPACINGS = 0.6  # by which the site may extend beyond the known anchors
_SEARCH_RADIUS_SPACINGS = 2.0
_SMOOTHING_SCAN_COUNT = 7  # averages out fading, but not a walk from one anchor to the next
_LINK_DECADE_DB = 30.0  # the loss over a tenfold distance, walls included


@dataclass(frozen=True)
class _Candidate:
    """A layout, and the mean marginal log-likelihood of a scan under it."""

    estimates: PositionEstimates
    log_likelihood: float


def _compute_spacing_m(anchors_m: Array) -> float:
    """Return the mean distance from each of `anchors_m` to its two nearest neighbours."""
    return float(KDTree(anchors_m).query(anchors_m, 3)[0][:, 1:].mean())


def _embed_anchors(site: LocalSite, gram_matrix: Array) -> Array:
    """Return a layout by classical multidimensional scaling, rotated, reflected and scaled onto the given positions."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    embedded = eigenvectors[:, -2:] * np.sqrt(eigenvalues[-2:].clip(min=1e-9))
    embedded -= embedded[site.is_given].mean(axis=0)
    given_m = site.layout.anchors_m[site.is_given]
    centred_m = given_m - given_m.mean(axis=0)
    rotation, _ = orthogonal_procrustes(embedded[site.is_given], centred_m)
    scale = np.linalg.norm(centred_m) / (np.linalg.norm(embedded[site.is_given]) + 1e-9)
    return np.where(site.is_given[:, None], site.layout.anchors_m, given_m.mean(axis=0) + scale * embedded @ rotation)


def _start_from_links(site: LocalSite, links: Measurements) -> Array:
    """Return a layout from the shortest paths through the links, whose lengths follow from their RSSI (Isomap)."""
    lengths = 10 ** ((np.nanmax(links.rssi_dbm) - links.rssi_dbm.astype(float)) / _LINK_DECADE_DB)
    paths = shortest_path(np.nan_to_num(lengths), directed=False)
    paths = np.where(np.isfinite(paths), paths, paths[np.isfinite(paths)].max())
    centring = np.eye(len(paths)) - 1 / len(paths)
    return _embed_anchors(site, -centring @ np.where(np.isfinite(lengths), lengths, paths) ** 2 @ centring / 2)


def _start_from_correlations(site: LocalSite, trajectories: Trajectories) -> Array:
    """Return a layout in which anchors are close if their readings rise and fall together."""
    readings = pd.DataFrame(trajectories.rssi_dbm).rolling(_SMOOTHING_SCAN_COUNT, center=True, min_periods=1).mean()
    correlations = readings.fillna(trajectories.sensitivity_dbm).corr().fillna(0)
    return _embed_anchors(site, correlations.to_numpy())


def _start_from_given_anchors(site: LocalSite, trajectories: Trajectories, cell_count: int) -> tuple[Array, Array]:
    """Return a layout from the trajectories as the given anchors alone locate them, and those anchors' losses."""
    layout = site.layout
    given_m = layout.anchors_m[site.is_given]
    spacing_m = _compute_spacing_m(given_m)
    areas = site.compute_rectangles(_INITIAL_MARGIN_SPACINGS * spacing_m)
    given_layout = layout.select_anchors(site.is_given)
    given_grid = StateGrid.from_areas(given_layout, areas, cell_count)
    given_scans = replace(trajectories, rssi_dbm=trajectories.rssi_dbm[:, site.is_given])
    given_learner = RadioMapLearner(given_grid, given_scans)
    losses = given_learner.fit_path_loss()[0].path_loss.losses.clip(min=[_MIN_EXPONENT, 0, 0])
    initial = given_learner.build_initial_estimate(losses)
    estimate, posterior = given_learner.run_iterations(initial, _ITERATION_COUNT, fix_exponent=True)

    # Each other anchor is first put at its strongest reading, which gives the search a centre.
    no_map_dbm = np.zeros((given_grid.cell_count, len(site.anchor_names)))
    means_dbm, scan_counts = given_grid.pool_residuals(trajectories, posterior, no_map_dbm, estimate.noise_scale_db)
    shrunk_dbm = (means_dbm - trajectories.sensitivity_dbm) * scan_counts / (scan_counts + 1)
    peaks_m = given_grid.clusters.xyz_m[shrunk_dbm.argmax(axis=0), :2]
    start = replace(layout, anchors_m=np.where(site.is_given[:, None], layout.anchors_m, peaks_m))
    learner = RadioMapLearner(StateGrid.from_areas(start, areas, cell_count), trajectories)
    initial = learner.build_initial_estimate(losses)
    observed = learner.pool_observations(initial, posterior)
    path_loss = replace(initial.path_loss, rssi_at_1m_dbm=estimate.path_loss.rssi_at_1m_dbm)
    radius_m = _SEARCH_RADIUS_SPACINGS * spacing_m
    estimates = estimate_unknown_positions(observed, start, path_loss, ~site.is_given, areas, radius_m)
    return estimates.anchors_m, losses


def _update_positions(site: LocalSite, observed: Observations, path_loss: PathLossModel) -> PositionEstimates:
    radius_m = _SEARCH_RADIUS_SPACINGS * _compute_spacing_m(site.layout.anchors_m)
    areas = site.compute_rectangles()
    return estimate_unknown_positions(observed, site.layout, path_loss, ~site.is_given, areas, radius_m)


def _improve_layout(
    site: LocalSite, trajectories: Trajectories, anchors_m: Array, losses: Array, cell_count: int
) -> _Candidate:
    """Alternate between locating the trajectories and locating the anchors, from the layout `anchors_m`."""
    for _ in range(_ROUND_COUNT):
        site = site.with_anchor_positions(anchors_m)
        grid = StateGrid.from_areas(site.layout, site.compute_rectangles(), cell_count)
        learner = RadioMapLearner(grid, trajectories, site.measurements)
        initial = learner.build_initial_estimate(losses)
        estimate, posterior = learner.run_iterations(initial, _ITERATION_COUNT, fix_exponent=True)
        estimates = _update_positions(site, learner.pool_observations(estimate, posterior), estimate.path_loss)
        anchors_m = estimates.anchors_m
    # The trajectories' error is shared by all readings of an anchor, so their number does not reduce it.
    _, variances_m2 = grid.compute_mean_positions(posterior)
    rms_errors_m = np.sqrt(estimates.rms_errors_m**2 + variances_m2.mean()) * ~site.is_given
    return _Candidate(PositionEstimates(anchors_m, rms_errors_m), posterior.mean_log_likelihood)


def locate_from_links(site: LocalSite) -> PositionEstimates:
    """Return the positions of the anchors of `site`, which has `links`, with the unknown ones estimated from those."""
    assert site.links
    anchors_m = _start_from_links(site, site.links)
    for _ in range(_LINK_ROUND_COUNT):
        site = site.with_anchor_positions(anchors_m)
        estimates = _update_positions(site, *fit_measurements(site.layout, site.measurements))
        anchors_m = estimates.anchors_m
    # The other ends of an anchor's links are estimates too.
    shared_variance_m2 = (estimates.rms_errors_m**2).mean()
    return PositionEstimates(anchors_m, np.sqrt(estimates.rms_errors_m**2 + shared_variance_m2) * ~site.is_given)


def locate_from_trajectories(site: LocalSite, trajectories: Trajectories) -> PositionEstimates:
    """Return the positions of the anchors of `site`, with the unknown ones estimated from the scans and any links."""
    cell_count = max(_CELL_COUNT, _CELLS_PER_ANCHOR * len(site.anchor_names))
    first_start_m, losses = _start_from_given_anchors(site, trajectories, cell_count)
    starts = [(first_start_m, 0.0), (_start_from_correlations(site, trajectories), _CORRELATION_START_NATS)]
    if site.links:
        starts.append((locate_from_links(site).anchors_m, 0.0))
    candidates = [_improve_layout(site, trajectories, start_m, losses, cell_count) for start_m, _ in starts]
    scores = [candidate.log_likelihood - nats for candidate, (_, nats) in zip(candidates, starts, strict=True)]
    return candidates[int(np.argmax(scores))].estimates
