"""The forward-backward algorithm for a hidden Markov model whose states are (motion mode, grid point)."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array

FLOOR_SEPARATION_M = 1e5  # as a further coordinate, it keeps neighbour searches on one floor

# The motion modes are stationary, walking and running. Each is a random walk with this process noise per axis.
_MODE_PROCESS_NOISES_M2_S = np.array([0.35, 2.0, 8.0])
_MODE_PRIORS = np.array([0.8, 0.15, 0.05])
_MODE_SWITCH_RATE_PER_S = 0.04
_JUMP_RATE_PER_S = 1e-4  # to any point, as after a change of floor or a move without detections
_ROOM_CHANGE_FACTOR = 0.3  # on the probability of a step into another room
_MIN_STEP_S = 0.02
_MAX_GAP_S = 600.0  # after a longer interval, the position is independent of the previous one
_VARIANCE_BINS_PER_OCTAVE = 2  # step variances are quantised, so that transition matrices can be cached
_MAX_STEP_STDS = 3.2  # longer steps are dropped, which keeps the matrices sparse
_MIN_DENSE_FRACTION = 1 / 12  # with more non-zero entries, a dense product is faster
_ERROR_CORRELATION_TIME_S = 4.0
_MAX_RELATIVE_COST_NATS = 30  # keeps every likelihood above zero in float32
# Long runs are split into overlapping segments, since distant scans carry almost no information.
_SEGMENT_SCANS = 300
_OVERLAP_SCANS = 40
_MAX_BATCH_VALUES = 4_000_000  # scans times points; bounds the memory

CostFunction = Callable[[Array], Array]  # from scan indices to costs in nats, (scans, points)


class Posteriors(NamedTuple):
    """The result for a subset of the scans."""

    rows: Array  # the scans' indices
    probabilities: Array  # (scans, points)
    log_likelihoods: Array  # of each scan, given the earlier ones


class _Segment(NamedTuple):
    """The scan indices whose posteriors one pass computes, and those that it reads."""

    context_start: int
    start: int
    end: int
    context_end: int

    @property
    def length(self) -> int:
        return self.context_end - self.context_start


def compute_scan_weights(elapsed_s: Array) -> Array:
    """Return each scan's likelihood exponent, from 0.1 to 1. It discounts frequent scans, whose errors correlate."""
    intervals_s = np.where(elapsed_s < 0, 1, elapsed_s)
    return np.asarray(np.sqrt(np.clip(intervals_s / _ERROR_CORRELATION_TIME_S, 0.01, 1)))


def _split_into_segments(elapsed_s: Array) -> list[_Segment]:
    """Return the segments of every run, longest first."""
    run_starts: list[int] = np.flatnonzero(np.r_[True, elapsed_s[1:] < 0]).tolist()
    segments = []
    for run_start, run_end in zip(run_starts, [*run_starts[1:], len(elapsed_s)], strict=True):
        for start in range(run_start, run_end, _SEGMENT_SCANS):
            end = min(start + _SEGMENT_SCANS, run_end)
            context_start = max(start - _OVERLAP_SCANS, run_start)
            segments.append(_Segment(context_start, start, end, min(end + _OVERLAP_SCANS, run_end)))
    return sorted(segments, key=lambda segment: -segment.length)


class GridSmoother:
    """Computes position posteriors over the points `xy_m`, (points, 2), which are about `step_m` apart.

    `floor` and the optional `room` hold each point's floor and room index.
    """

    def __init__(self, xy_m: Array, floor: Array, step_m: float, room: Array | None = None) -> None:
        self._tree = KDTree(np.c_[xy_m, floor * FLOOR_SEPARATION_M])
        self._point_count = len(xy_m)
        self._room = room
        self._min_variance_m2 = (0.6 * step_m) ** 2  # the narrowest Gaussian that the grid can represent
        self._max_variance_m2 = 200 * self._min_variance_m2 + 50  # bounds the size of a transition matrix
        self._get_transitions = cache(self._build_transitions)

    def _build_transitions(self, variance_bin: int) -> tuple[Array, Array]:
        """Return the transition matrix, (from, to), of a Gaussian step, and its transpose.

        A step that is too small for the grid is modelled as a mixture of staying and the smallest possible step.
        """
        variance_m2 = 2 ** (variance_bin / _VARIANCE_BINS_PER_OCTAVE)
        kernel_variance_m2 = max(variance_m2, self._min_variance_m2)
        max_step_m = _MAX_STEP_STDS * kernel_variance_m2**0.5
        pairs = self._tree.sparse_distance_matrix(self._tree, max_step_m, output_type="ndarray")
        weights = np.exp(-(pairs["v"] ** 2) / (2 * kernel_variance_m2))
        if self._room is not None:
            weights *= np.where(self._room[pairs["i"]] == self._room[pairs["j"]], 1, _ROOM_CHANGE_FACTOR)
        kernel = sparse.csr_array((weights, (pairs["i"], pairs["j"])), shape=(self._point_count, self._point_count))
        move_probability = variance_m2 / kernel_variance_m2
        moves = sparse.diags_array(move_probability / kernel.sum(axis=1)) @ kernel
        transitions = (moves + (1 - move_probability) * sparse.eye_array(self._point_count)).astype(np.float32)
        if transitions.nnz > _MIN_DENSE_FRACTION * self._point_count**2:
            return transitions.toarray(), transitions.T.toarray()
        return transitions.tocsr(), transitions.T.tocsr()

    def _propagate(self, messages: Array, elapsed_s: Array, is_backward: bool) -> Array:
        """Apply one transition to `messages`, (modes, points, segments): mode switch, random walk, then jump."""
        switch_probabilities: Array = -np.expm1(-_MODE_SWITCH_RATE_PER_S * elapsed_s).astype(np.float32)
        mode_priors: Array = _MODE_PRIORS.astype(np.float32)[:, None, None]
        if not is_backward:
            switched: Array = mode_priors * messages.sum(axis=0)
            messages = messages + switch_probabilities * (switched - messages)
        result = np.empty_like(messages)
        for mode, process_noise_m2_s in enumerate(_MODE_PROCESS_NOISES_M2_S):
            variances_m2 = np.minimum(process_noise_m2_s * np.maximum(elapsed_s, _MIN_STEP_S), self._max_variance_m2)
            variance_bins = np.rint(_VARIANCE_BINS_PER_OCTAVE * np.log2(variances_m2)).astype(int)
            unique_bins = np.unique(variance_bins).tolist()
            for variance_bin in unique_bins:
                columns = slice(None) if len(unique_bins) == 1 else variance_bins == variance_bin
                transitions, transposed = self._get_transitions(variance_bin)
                result[mode][:, columns] = (transitions if is_backward else transposed) @ messages[mode][:, columns]
        jump_probabilities: Array = np.where(elapsed_s >= _MAX_GAP_S, 1, _JUMP_RATE_PER_S * (elapsed_s + _MIN_STEP_S))
        result += jump_probabilities.astype(np.float32) * (messages.mean(axis=1, keepdims=True) - result)
        if is_backward:
            switched = (mode_priors * result).sum(axis=0)
            result += switch_probabilities * (switched - result)
        return result

    def compute_posteriors(self, compute_costs: CostFunction, elapsed_s: Array) -> Iterator[Posteriors]:
        """Yield the posteriors of all scans, in batches. `elapsed_s`, (scans,), is negative where a run starts."""
        segments = _split_into_segments(elapsed_s)
        index = 0
        while index < len(segments):
            segment_count = max(_MAX_BATCH_VALUES // (segments[index].length * self._point_count), 1)
            yield self._smooth_segments(segments[index : index + segment_count], compute_costs, elapsed_s)
            index += segment_count

    def _smooth_segments(self, segments: list[_Segment], compute_costs: CostFunction, elapsed_s: Array) -> Posteriors:
        """Run the scaled forward and backward recursions on several segments at once, padded to one length."""
        context_starts, starts, ends, context_ends = np.array(segments).T
        step_count = max(segment.length for segment in segments)
        rows: Array = context_starts + np.arange(step_count)[:, None]  # (steps, segments)
        is_scan: Array = rows < context_ends
        scan_weights = compute_scan_weights(elapsed_s[rows[is_scan]]).astype(np.float32)
        costs: Array = compute_costs(rows[is_scan]) * scan_weights[:, None]
        min_costs: Array = costs.min(axis=1)
        likelihoods: Array = np.ones((*rows.shape, self._point_count), np.float32)
        likelihoods[is_scan] = np.exp(np.maximum(min_costs[:, None] - costs, -_MAX_RELATIVE_COST_NATS))
        likelihoods = np.ascontiguousarray(likelihoods.transpose(0, 2, 1))  # (steps, points, segments)
        steps_s = np.where(is_scan, elapsed_s[np.minimum(rows, len(elapsed_s) - 1)], 1.0)

        forward: Array = np.empty((step_count, len(_MODE_PRIORS), *likelihoods.shape[1:]), np.float32)
        normalisers: Array = np.zeros(rows.shape)
        prior: Array = _MODE_PRIORS[:, None, None] / self._point_count
        for step in range(step_count):
            if step:
                prior = self._propagate(forward[step - 1], steps_s[step], is_backward=False)
            forward[step] = prior * likelihoods[step]
            normalisers[step] = forward[step].sum(axis=(0, 1))
            forward[step] /= normalisers[step].astype(np.float32)

        backward: Array = np.ones_like(forward[0])
        posteriors = likelihoods  # each step overwrites its likelihood after the last use, to save memory
        for step in reversed(range(step_count)):
            posterior = (forward[step] * backward).sum(axis=0)
            if step:
                backward = self._propagate(backward * likelihoods[step], steps_s[step], is_backward=True)
                backward /= backward.max(axis=(0, 1))
            posteriors[step] = posterior

        log_likelihoods = np.log(normalisers)
        log_likelihoods[is_scan] -= min_costs
        is_output = (rows >= starts) & (rows < ends)
        probabilities = posteriors.transpose(0, 2, 1)[is_output]
        probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
        return Posteriors(rows[is_output], probabilities, log_likelihoods[is_output])
