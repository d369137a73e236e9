"""Reduces a GRNN to prototypes, whose inputs, targets and bandwidth are optimised to reproduce its predictions."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from radiofix_codegen.model.model_types import Array

_BATCH_SIZE = 1000  # of predictions; bounds the memory of the distance matrix
_NEIGHBOURHOOD_FRACTION = 0.04  # of the scans, so that a neighbourhood spans a few reference points
_NEIGHBOURHOOD_SIZE_RANGE = (2, 200)
_MAX_EXPONENT = 30.0  # beyond it a weight is negligible, and float32 arithmetic on it would be subnormal and slow
_STEP_COUNT = 1000
_MINIBATCH_SIZE = 200
# Adam's initial step sizes, which decay linearly to zero.
_INPUT_STEP_SPREADS = 0.04
_TARGET_STEP_STDS = 0.02
_LOG_GAMMA_STEP = 0.01
_ADAM_DECAYS = (0.9, 0.99)
_EPSILON = 1e-12


@dataclass(frozen=True)
class Prototypes:
    """The parameters of a GRNN, which predicts the mean of `targets` with Gaussian weights on `inputs`."""

    inputs: Array  # (prototypes, inputs), in dB
    targets: Array  # (prototypes, axes)
    spread_db: float

    def select_rows(self, rows: Array) -> Prototypes:
        """Return the prototypes at the indices `rows`."""
        return Prototypes(self.inputs[rows], self.targets[rows], self.spread_db)

    def compute_squared_distances(self, inputs: Array) -> Array:
        """Return (scans, prototypes). Centring avoids cancellation in |a|^2 + |b|^2 - 2 a.b."""
        means = self.inputs.mean(axis=0)
        queries = inputs - means
        samples = self.inputs - means
        query_norms = (queries**2).sum(axis=1, keepdims=True)
        sample_norms = (samples**2).sum(axis=1)
        return np.asarray(query_norms + sample_norms - 2 * queries @ samples.T)

    def predict_from_distances(self, squared_distances: Array) -> Array:
        """Return the predictions, (scans, axes), for `squared_distances`, (scans, prototypes)."""
        return np.asarray(_compute_weights(squared_distances / (2 * self.spread_db**2)) @ self.targets)

    def predict(self, inputs: Array) -> Array:
        """Return the predictions, (scans, axes), for `inputs`, (scans, inputs)."""
        batches = np.split(inputs, range(_BATCH_SIZE, len(inputs), _BATCH_SIZE))
        return np.concatenate([self.predict_from_distances(self.compute_squared_distances(batch)) for batch in batches])


def _compute_weights(costs: Array) -> Array:
    """Return exp(-costs), normalised in each row."""
    excess: Array = costs - costs.min(axis=1, keepdims=True)
    weights: Array = np.exp(-np.minimum(excess, _MAX_EXPONENT))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def synthesize_scans(rssi_dbm: Array, targets: Array, scan_count: int, seed: int) -> Array:
    """Return `scan_count` new scans. Each takes every reading from one of two scans whose `targets` are close.

    The training scans would not do as queries, since a GRNN predicts them from themselves.
    """
    rng = np.random.default_rng(seed)
    neighbour_count = int(np.clip(_NEIGHBOURHOOD_FRACTION * len(targets), *_NEIGHBOURHOOD_SIZE_RANGE))
    neighbour_count = min(neighbour_count, len(targets))
    rows = rng.integers(len(targets), size=scan_count)
    _, neighbours = KDTree(targets).query(targets[rows], range(1, neighbour_count + 1))
    partners = neighbours[np.arange(scan_count), rng.integers(neighbour_count, size=scan_count)]
    is_swapped = rng.random((scan_count, rssi_dbm.shape[1])) < 0.5
    return np.where(is_swapped, rssi_dbm[partners], rssi_dbm[rows])


def sample_prototypes(full: Prototypes, prototype_count: int) -> Prototypes:
    """Return a reproducible random sample of `full`, which contains every smaller sample."""
    return full.select_rows(np.random.default_rng(0).permutation(len(full.inputs))[:prototype_count])


def _compute_gradients(parameters: list[Array], queries: Array, expected: Array) -> list[Array]:
    """Return the gradients of the mean Euclidean difference from `expected`, by inputs, targets and log(gamma)."""
    inputs, targets, log_gamma = parameters
    gamma = np.exp(log_gamma)
    # |query|^2 is common to a row, so it does not affect the weights.
    costs: Array = gamma * ((inputs**2).sum(axis=1) - 2 * queries @ inputs.T)
    weights = _compute_weights(costs)
    predictions: Array = weights @ targets
    residuals: Array = predictions - expected
    directions: Array = residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + _EPSILON)
    projections: Array = (directions * predictions).sum(axis=1, keepdims=True)
    by_cost: Array = weights * (projections - directions @ targets.T)
    by_input: Array = 2 * gamma * (by_cost.sum(axis=0)[:, None] * inputs - by_cost.T @ queries)
    return [by_input, weights.T @ directions, np.vdot(by_cost, costs)]


def optimise_prototypes(full: Prototypes, prototype_count: int, queries: Array) -> Prototypes:
    """Return `prototype_count` prototypes that reproduce the predictions of `full` for `queries`, (scans, inputs).

    Adam starts from `sample_prototypes`. An input of zero, a non-detection, stays zero, so a sparse table does not
    grow. Inputs and targets stay within the range of those of `full`.
    """
    initial = sample_prototypes(full, prototype_count)
    centre = full.targets.mean(axis=0)  # float32 cannot resolve coordinates that are far from their origin
    expected = (full.predict(queries) - centre).astype(np.float32)
    queries = queries.astype(np.float32)
    initial_values = initial.inputs, initial.targets - centre, math.log(0.5 / full.spread_db**2)
    parameters = [np.array(values, np.float32) for values in initial_values]
    inputs, targets, log_gamma = parameters
    target_step = _TARGET_STEP_STDS * float(full.targets.std(axis=0).max())
    step_sizes = _INPUT_STEP_SPREADS * full.spread_db, target_step, _LOG_GAMMA_STEP
    max_inputs = np.where(inputs > 0, full.inputs.max(axis=0), 0)
    target_range = full.targets.min(axis=0) - centre, full.targets.max(axis=0) - centre
    means = [np.zeros_like(values) for values in parameters]
    mean_squares = [np.zeros_like(values) for values in parameters]
    mean_decay, square_decay = _ADAM_DECAYS
    rng = np.random.default_rng(0)
    for step in range(1, _STEP_COUNT + 1):
        rows = rng.integers(len(queries), size=_MINIBATCH_SIZE)
        gradients = _compute_gradients(parameters, queries[rows], expected[rows])
        bias_correction = math.sqrt(1 - square_decay**step) / (1 - mean_decay**step)
        rate = bias_correction * (1 - step / _STEP_COUNT)
        for index, gradient in enumerate(gradients):
            means[index] += (1 - mean_decay) * (gradient - means[index])
            mean_squares[index] += (1 - square_decay) * (gradient**2 - mean_squares[index])
            parameters[index] -= rate * step_sizes[index] * means[index] / np.sqrt(mean_squares[index] + _EPSILON)
        np.clip(inputs, 0, max_inputs, out=inputs)
        np.clip(targets, *target_range, out=targets)
    return Prototypes(inputs.astype(float), targets + centre, math.sqrt(0.5 / math.exp(log_gamma)))
