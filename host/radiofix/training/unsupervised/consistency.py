"""Rejects anchors and scans that cannot describe one site, before a model with a small radius is fitted to them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment, quadratic_assignment
from scipy.spatial import KDTree
from scipy.special import chdtrc, logsumexp

from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.model_types import Array

from ...errors import RadiofixError, format_names
from ..propagation import TYPICAL_LOSSES
from . import coverage
from .expectation_maximization import RadioMapLearner
from .state_grid import StateGrid, estimate_noise_scale_db
from .trajectories import Trajectories

_MAX_SPACING_M = 100.0  # beyond the indoor range of BLE and Wi-Fi, and what a spacing of 1 m is in centimetres
_MIN_ASPECT_RATIO = 0.15  # anchors within this fraction of their length from one line do not resolve its two sides
_SIGNIFICANCE_LEVEL = 1e-3
# Limits on the likelihood gain of the given ids, as a fraction of the best assignment's. Correct ids mostly reach 0.8,
# but only about 0.5 where the readings also depend strongly on something other than position.
_MIN_ACCEPTED_GAIN = 1 / 3
_MIN_TRUSTED_GAIN = 1 / 2
_SPEED_INTERVAL_S = 10.0  # long enough for the displacement to exceed the positions' own error
# These bound the run time. A segment is a sequence of consecutive scans, and a block is averaged to reduce fading.
_SEGMENT_COUNT = 12
_SEGMENT_SCAN_COUNT = 48
_BLOCK_SCAN_COUNT = 4
_RANDOM_START_COUNT = 12
_CANDIDATE_COUNT = 4
_MIXTURE_ITERATION_COUNT = 15
_LEARNER_ITERATION_COUNT = 4
# Without these, the mixture would collapse to a flat map or to a few cells.
_MIN_LOSS_SCALE = 0.7
_UNIFORM_PRIOR_FRACTION = 0.1


class InconsistentScansError(RadiofixError):
    """The scans so far contradict the anchors' positions, or carry no information about position."""


def check_anchor_spacing(xy_m: Array) -> None:
    """Raise `RadiofixError` if the anchors (anchors x 2) are too far apart for their coordinates to be metres."""
    distinct_m = np.unique(xy_m, axis=0)
    if len(distinct_m) < 2:
        return
    spacing_m = float(np.median(KDTree(distinct_m).query(distinct_m, 2)[0][:, 1]))
    if spacing_m > _MAX_SPACING_M:
        raise RadiofixError(
            f"the median distance from an anchor to the nearest other is {spacing_m:,.0f} m, and at most "
            f"{_MAX_SPACING_M:.0f} m is accepted; give the anchors' x and y in metres, or their "
            "unit with --unit cm, mm or ft"
        )


def is_collinear(xy_m: Array) -> bool:
    """Return whether the points (points x 2) lie along one line, by the ratio of their principal axes."""
    major_axis, minor_axis = np.linalg.svd(xy_m - xy_m.mean(axis=0), compute_uv=False)
    return bool(minor_axis < _MIN_ASPECT_RATIO * major_axis)


def compute_mirror_distances_m(grid: StateGrid) -> Array:
    """Return each cell's distance from its mirror image across the anchors' line, or zero if that is off the site."""
    centre_m = grid.layout.anchors_m.mean(axis=0)
    normal = np.linalg.svd(grid.layout.anchors_m - centre_m)[2][1]
    lateral_m = (grid.cells.xyz_m[:, :2] - centre_m) @ normal
    images = grid.coordinates.copy()
    images[:, :2] -= 2 * lateral_m[:, None] * normal
    is_on_site = KDTree(grid.coordinates).query(images)[0] < grid.step_m
    return np.asarray(2 * np.abs(lateral_m) * is_on_site)


def check_not_noise(trajectories: Trajectories) -> None:
    """Raise `InconsistentScansError` if readings correlate neither between anchors nor between consecutive scans.

    This is a portmanteau test: for white noise, the sum of n r^2 over those correlations is chi-squared distributed.
    """
    readings = pd.DataFrame(trajectories.rssi_dbm, dtype=float)
    readings -= readings.groupby(trajectories.gain_group).transform(
        "mean"
    )  # a tag's gain offset says nothing of position
    scores = np.nan_to_num((readings / readings.std()).to_numpy())
    first, second = np.triu_indices(scores.shape[1], 1)
    products = np.c_[scores[:, first] * scores[:, second], scores * np.roll(scores, 1, axis=0)]
    variances = (products**2).sum(axis=0)
    statistics = products.sum(axis=0)[variances > 0] ** 2 / variances[variances > 0]
    if not chdtrc(len(statistics), statistics.sum()) < _SIGNIFICANCE_LEVEL:
        raise InconsistentScansError(
            "the readings are indistinguishable from random noise: they correlate neither between anchors nor from "
            "one scan to the next; record the RSSI in dBm of a tag that is carried through the site"
        )


@dataclass(frozen=True)
class _MixtureFit:
    log_likelihood: float
    assignment: tuple[int, ...]  # for each column of readings, the index of the anchor position that explains it
    posteriors: Array  # blocks x cells


def _fit_mixture(block_dbm: Array, loss_db: Array, assignment: Array, reassign: bool) -> _MixtureFit:
    """Fit a Gaussian mixture over cells, reading = gain[anchor] - scale * loss[cell, assignment[anchor]], by EM.

    `block_dbm` is blocks x anchors and `loss_db` is cells x anchors. With `reassign`, each M-step also solves the
    linear assignment of positions to columns. Time is ignored, which makes this much faster than the HMM.
    """
    detected = np.isfinite(block_dbm).astype(np.float32)
    counts = detected.sum(axis=0) + 1e-6
    reading_count = counts.sum()
    columns = np.arange(len(assignment))
    means_dbm = np.nansum(block_dbm, axis=0) / counts
    centred_db = np.nan_to_num(block_dbm - means_dbm)
    shape_db = np.float32(loss_db.mean() - loss_db)
    total_db2 = (centred_db**2).sum()
    gains_db = np.average(means_dbm, weights=counts) - means_dbm
    scale = 1.0
    variance_db2 = total_db2 / reading_count
    priors = np.full(len(loss_db), 1 / len(loss_db))
    for _ in range(_MIXTURE_ITERATION_COUNT):
        expected_db = gains_db + scale * shape_db[:, assignment]
        log_joint = (centred_db @ expected_db.T - detected @ expected_db.T**2 / 2) / variance_db2 + np.log(priors)
        log_marginals = logsumexp(log_joint, axis=1, keepdims=True)
        log_likelihood = log_marginals.sum() - (total_db2 / variance_db2 + reading_count * np.log(variance_db2)) / 2
        posteriors = np.exp(log_joint - log_marginals)

        priors = (1 - _UNIFORM_PRIOR_FRACTION) * posteriors.mean(axis=0) + _UNIFORM_PRIOR_FRACTION / len(priors)
        occupancy = detected.T @ posteriors
        shape_means = occupancy @ shape_db / counts[:, None]  # this and the next two are columns x positions
        shape_squares = occupancy @ shape_db**2 - counts[:, None] * shape_means**2
        cross_products = centred_db.T @ posteriors @ shape_db
        if reassign:
            assignment = linear_sum_assignment(scale * shape_squares - 2 * cross_products)[1]
        square = shape_squares[columns, assignment].sum()
        cross = cross_products[columns, assignment].sum()
        scale = max(cross / max(square, 1e-6), _MIN_LOSS_SCALE)
        gains_db = -scale * shape_means[columns, assignment]
        variance_db2 = max((total_db2 - 2 * scale * cross + scale**2 * square) / reading_count, 1.0)
    return _MixtureFit(float(log_likelihood), tuple(assignment.tolist()), posteriors)


def _propose_assignments(block_dbm: Array, loss_db: Array) -> list[tuple[int, ...]]:
    """Return likely assignments of positions to columns, from matching measured and predicted covariances."""
    centred_db = pd.DataFrame(block_dbm).pipe(lambda blocks: blocks - blocks.mean()).fillna(0).to_numpy()
    measured, predicted = (np.nan_to_num(pd.DataFrame(values).corr().to_numpy()) for values in (centred_db, loss_db))
    options = {"maximize": True, "P0": "randomized", "rng": np.random.default_rng(0), "maxiter": 10}
    starts = {
        tuple(quadratic_assignment(measured, predicted, options=options).col_ind) for _ in range(_RANDOM_START_COUNT)
    }
    starts.add(tuple(range(len(measured))))
    fits = [_fit_mixture(block_dbm, loss_db, np.array(start), reassign=True) for start in sorted(starts)]
    fits.sort(key=lambda fit: -fit.log_likelihood)
    return list(dict.fromkeys(fit.assignment for fit in fits))[:_CANDIDATE_COUNT]


def _compute_map_log_likelihood(grid: StateGrid, trajectories: Trajectories, assignment: tuple[int, ...]) -> float:
    """Return the mean marginal log-likelihood of a scan under a path-loss map that is learned with `assignment`."""
    reassigned = replace(trajectories, rssi_dbm=trajectories.rssi_dbm[:, np.argsort(assignment)])
    learner = RadioMapLearner(grid, reassigned)
    _, posterior = learner.run_iterations(learner.build_initial_estimate(), _LEARNER_ITERATION_COUNT)
    return posterior.mean_log_likelihood


def _compute_null_log_likelihood(grid: StateGrid, trajectories: Trajectories) -> float:
    """Return the mean log-likelihood of a scan under a map in which each anchor has one RSSI everywhere."""
    means_dbm = pd.DataFrame(trajectories.rssi_dbm).mean().fillna(trajectories.sensitivity_dbm).to_numpy()
    noise_scale_db = estimate_noise_scale_db(trajectories, np.ones((len(trajectories), 1)), means_dbm[None])
    flat_map_dbm = np.tile(means_dbm, (grid.cell_count, 1))
    return grid.compute_posterior(trajectories, flat_map_dbm, noise_scale_db).mean_log_likelihood


def _sample_segments(trajectories: Trajectories) -> Trajectories:
    """Return evenly spaced segments of the scans, without room labels and waypoints, which constrain the positions."""
    segments = np.arange(len(trajectories)) // _SEGMENT_SCAN_COUNT
    selected_segments = np.linspace(0, segments[-1], _SEGMENT_COUNT).round()
    sample = trajectories.select_rows(np.flatnonzero(np.isin(segments, selected_segments)))
    return replace(sample, room=np.full(len(sample), "", object), waypoints=np.full_like(sample.waypoints, np.nan))


def _check_speed(blocks: pd.DataFrame, xy_m: Array) -> None:
    """Raise if the positions `xy_m` of `blocks`, which has `run` and `time_s`, move faster than a tag can."""
    track = blocks.assign(x=xy_m[:, 0], y=xy_m[:, 1])
    intervals = track.groupby(["run", track.time_s // _SPEED_INTERVAL_S])[["time_s", "x", "y"]].mean()
    steps = intervals.groupby("run").diff().dropna()
    if steps.empty:
        return
    speed_m_s = (np.hypot(steps.x, steps.y) / steps.time_s).median()
    if speed_m_s > filter_constants.MAX_SPEED_M_S:
        raise InconsistentScansError(
            f"with these anchors the tag's median speed would be {speed_m_s:.0f} m/s, and at most "
            f"{filter_constants.MAX_SPEED_M_S:.0f} m/s is accepted; "
            "give the anchors' x and y in metres, and t in seconds"
        )


def check_scans(grid: StateGrid, trajectories: Trajectories, anchor_names: tuple[str, ...]) -> list[str]:
    """Return the anchors whose ids may be at each other's positions, which is normally none.

    This is a likelihood-ratio test between the given assignment of positions to ids and the best one that is found,
    since an absolute limit on the fit would differ from building to building. Raises `InconsistentScansError` if the
    ids are clearly wrong, if the readings are white noise, or if the tag's speed would be impossible.
    """
    check_not_noise(trajectories)
    sample = _sample_segments(trajectories)
    times = pd.DataFrame({"run": np.cumsum(sample.elapsed_s < 0), "time_s": np.maximum(sample.elapsed_s, 0).cumsum()})
    block_index = np.cumsum(times.groupby("run").cumcount().to_numpy() % _BLOCK_SCAN_COUNT == 0)
    block_dbm = pd.DataFrame(sample.rssi_dbm).groupby(block_index).mean().to_numpy(np.float32)
    loss_db = grid.loss_terms @ TYPICAL_LOSSES
    identity = tuple(range(len(anchor_names)))
    posteriors = _fit_mixture(block_dbm, loss_db, np.array(identity), reassign=False).posteriors
    _check_speed(times.groupby(block_index).mean(), posteriors @ grid.cells.xyz_m[:, :2])

    null_log_likelihood = _compute_null_log_likelihood(grid, sample)
    candidates = dict.fromkeys([identity, *_propose_assignments(block_dbm, loss_db)])
    gains = {
        candidate: _compute_map_log_likelihood(grid, sample, candidate) - null_log_likelihood
        for candidate in candidates
    }
    best = max(gains, key=gains.__getitem__)
    # The best of n! assignments must repay its prior probability, and scans from one position repeat their evidence.
    scan_count = min(len(sample), coverage.BLOCK_SCAN_COUNT * coverage.count_distinct_fingerprints(sample))
    is_significant = (gains[best] - gains[identity]) * scan_count > math.log(math.factorial(len(identity)))
    if not is_significant or gains[identity] >= _MIN_TRUSTED_GAIN * gains[best]:
        return []
    suspect_names = [name for index, name in enumerate(anchor_names) if best[index] != index]
    if gains[identity] < _MIN_ACCEPTED_GAIN * gains[best]:
        raise InconsistentScansError(
            f"the anchors' ids do not match their positions: the scans fit far better with the positions of "
            f"{format_names(suspect_names)} exchanged; check each anchor's id, x, y and floor"
        )
    return suspect_names
