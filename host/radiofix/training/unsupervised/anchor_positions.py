"""The posterior of each anchor's position, given mean readings at known or estimated positions.

Each anchor is fitted on its own lattice of candidates, to the observations nearest to it, so the cost is linear in the
number of anchors.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from radiofix_codegen.model.model_types import Array

from .. import reference_points as geometry
from ..propagation import AnchorLayout, PathLossModel, compute_log_distances
from .expectation_maximization import MIN_VISITED_SCAN_COUNT, SHADOWING_KERNEL, Observations

_GAIN_STD_DB = 3.0  # between the anchors of one site
_MAX_OBSERVATION_COUNT = 80  # for one anchor; more distant ones say little about its position
_CANDIDATE_OFFSETS = np.stack(np.meshgrid(*[np.linspace(-1, 1, 25)] * 2), axis=-1).reshape(-1, 2)  # includes zero
_OUTSIDE_NATS = 12.0  # the prior cost of a candidate outside the site

# The hypotheses for the standard deviation per axis of the given positions' errors. The first is that they are exact.
_ERROR_STDS_M = np.array([0.01, 0.7, 1.0, 1.4, 2.0])
_REFINEMENT_RADIUS_M = 5.0
# Antenna patterns and walls imitate a displacement, by up to 0.9 nats for each correctly placed anchor on real sites.
_MIN_EVIDENCE_NATS_PER_ANCHOR = 1.3


@dataclass(frozen=True)
class PositionEstimates:
    """Each anchor's posterior mean (anchors x 2) and RMS distance from it, which is zero for a position as given."""

    anchors_m: Array
    rms_errors_m: Array


def _compute_log_likelihoods(
    observed: Observations, layout: AnchorLayout, path_loss: PathLossModel, anchor: int, candidates_m: Array
) -> Array:
    """Return the log-likelihood of the readings of `anchor` for each of `candidates_m` (candidates x 2).

    Its gain and its shadowing are integrated out. The walls and floors in each path stay as they are in `layout`.
    """
    rows = np.flatnonzero(observed.scan_counts[:, anchor] > MIN_VISITED_SCAN_COUNT)
    distances_m = cdist(observed.positions.xyz_m[rows, :2], layout.anchors_m[[anchor]])[:, 0]
    rows = rows[np.argsort(distances_m)[:_MAX_OBSERVATION_COUNT]]
    positions = geometry.select_rows(observed.positions, rows)
    coordinates = geometry.to_coordinates(positions)
    covariance_db2 = SHADOWING_KERNEL.compute_covariance(cdist(coordinates, coordinates)) + _GAIN_STD_DB**2
    covariance_db2 += SHADOWING_KERNEL.compute_noise_covariance(observed.scan_counts[rows, anchor])
    obstacle_losses_db = observed.loss_terms[rows, anchor, 1:] @ path_loss.losses[1:]
    relative_db = observed.means_dbm[rows, anchor] + obstacle_losses_db - np.median(path_loss.rssi_at_1m_dbm)
    log_distances = compute_log_distances(positions.xyz_m, candidates_m, layout.anchor_heights_m[anchor])
    residuals_db = relative_db[:, None] + path_loss.exponent * log_distances
    whitened = solve_triangular(np.linalg.cholesky(covariance_db2), residuals_db, lower=True)
    return np.asarray(-(whitened**2).sum(axis=0) / 2)


def _summarise_posterior(log_weights: Array, candidates_m: Array) -> tuple[Array, float]:
    """Return the weighted mean of `candidates_m`, and their RMS distance from it."""
    probabilities = softmax(log_weights)
    mean_m = probabilities @ candidates_m
    squared_distances_m2 = ((candidates_m - mean_m) ** 2).sum(axis=1)
    return mean_m, float(np.sqrt(probabilities @ squared_distances_m2))


def estimate_unknown_positions(
    observed: Observations,
    layout: AnchorLayout,
    path_loss: PathLossModel,
    is_unknown: Array,
    areas: list[shapely.Geometry],
    radius_m: float,
) -> PositionEstimates:
    """Return new positions for the anchors in the mask `is_unknown`, within `radius_m` of those in `layout`.

    The prior is uniform over the area of the anchor's floor.
    """
    anchors_m = layout.anchors_m.copy()
    rms_errors_m = np.zeros(len(anchors_m))
    for anchor in np.flatnonzero(is_unknown).tolist():
        candidates_m = anchors_m[anchor] + radius_m * _CANDIDATE_OFFSETS
        is_outside = ~shapely.intersects_xy(areas[int(layout.anchor_floor[anchor])], candidates_m)
        log_likelihoods = _compute_log_likelihoods(observed, layout, path_loss, anchor, candidates_m)
        anchors_m[anchor], rms_errors_m[anchor] = _summarise_posterior(
            log_likelihoods - _OUTSIDE_NATS * is_outside, candidates_m
        )
    return PositionEstimates(anchors_m, rms_errors_m)


def refine_given_positions(
    observed: Observations, layout: AnchorLayout, path_loss: PathLossModel, is_given: Array
) -> PositionEstimates:
    """Return the positions of `layout`, with those in the mask `is_given` corrected if the readings call for that.

    This is empirical Bayes: all anchors together choose how precise the given positions are. None changes unless
    the evidence against exact positions is strong.
    """
    offsets_m = _REFINEMENT_RADIUS_M * _CANDIDATE_OFFSETS
    anchors = np.flatnonzero(is_given).tolist()
    log_likelihoods = np.array(
        [
            _compute_log_likelihoods(observed, layout, path_loss, anchor, layout.anchors_m[anchor] + offsets_m)
            for anchor in anchors
        ]
    )
    log_priors = -(offsets_m**2).sum(axis=1) / (2 * _ERROR_STDS_M[:, None] ** 2)  # hypotheses x candidates
    log_priors -= logsumexp(log_priors, axis=1, keepdims=True)
    log_evidences = logsumexp(log_likelihoods + log_priors[:, None], axis=2).sum(axis=1)
    anchors_m = layout.anchors_m.copy()
    rms_errors_m = np.zeros(len(anchors_m))
    hypothesis = log_evidences.argmax()
    if log_evidences[hypothesis] - log_evidences[0] > _MIN_EVIDENCE_NATS_PER_ANCHOR * len(anchors):
        for anchor, log_weights in zip(anchors, log_likelihoods + log_priors[hypothesis], strict=True):
            anchors_m[anchor], rms_errors_m[anchor] = _summarise_posterior(log_weights, anchors_m[anchor] + offsets_m)
    return PositionEstimates(anchors_m, rms_errors_m)
