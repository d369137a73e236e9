"""The floating-point implementation of each estimator, for independent scans. Tests compare the kernel with it.

`rssi_dbm` has the shape (scans, anchors), with NaN for a non-detection. `bounds_m` is `Model.bounds_m`.
A cost is a negative log-likelihood in nats.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
lazy from sklearn.neighbors import KNeighborsRegressor

from radiofix_codegen.layouts.radio_map import compute_row_weights
from radiofix_codegen.layouts.trilateration import MAX_SINGULAR_DETERMINANT, MAX_STEPS
from radiofix_codegen.model import filter_constants, poisson
from radiofix_codegen.model.model_types import (
    RESIDUALS_DB,
    RSSI_DBM_BY_CODE,
    Array,
    Estimator,
    ExternalEstimator,
    InputEncoding,
    KernelRegression,
    Layer,
    Multilateration,
    NearestNeighbours,
    Network,
    RadioMap,
    ReferencePoints,
    Trilateration,
    WeightedCentroid,
    encode_rssi,
)

MISSING_RSSI_DBM = -105.0  # imputed for a non-detection by the methods that need a number
_ZERO_RESIDUAL_INDEX = len(RESIDUALS_DB) // 2
_MAX_CHUNK_COSTS = 2_000_000  # scans times reference points; bounds the memory of the cost matrix
_MULTILATERATION_ITERATIONS = 40
_MIN_WEIGHTED_RANGE_M = 0.5  # a shorter range gets no more weight
# Values for a missing anchor that make its weight negligible.
_NEGLIGIBLE_RSSI_DBM = -300
_NEGLIGIBLE_RANGE_M = 1e9


@dataclass(frozen=True)
class PositionEstimates:
    """An estimator's output for each scan."""

    xyz_m: Array  # (scans, 3)
    floor: Array  # indices into Model.floors
    variance_m2: Array  # per axis; zero if the estimator has no variance
    min_cost_nats: Array  # over the reference points; zero if the estimator has no costs

    @staticmethod
    def from_positions(xyz_m: Array, floor: Array) -> PositionEstimates:
        """Create estimates with zero variance and cost from positions, (scans, 2) or (scans, 3)."""
        xyz_m = np.pad(xyz_m, ((0, 0), (0, 3 - xyz_m.shape[1])))
        return PositionEstimates(xyz_m, floor, np.zeros(len(floor)), np.zeros(len(floor)))

    @staticmethod
    def concatenate(parts: list[PositionEstimates], order: Array | slice = slice(None)) -> PositionEstimates:
        """Concatenate `parts`, and index the result with `order`."""
        columns = (np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(PositionEstimates))
        return PositionEstimates(*(column[order] for column in columns))


def compute_radio_map_costs(
    radio_map: RadioMap, rssi_dbm: Array, prior_weight: Array | float = 1.0, outside: bool = False
) -> Array:
    """Return the costs, (scans, points), followed by columns for the points around the site if `outside` is set.

    cost = row weight * (sum of the anchors' costs - the reduction by the best gain offset) + base cost
    + prior_weight * prior cost. For a residual sum u, that reduction is u^2 / (2 noise^2 temperature n) less a penalty,
    where n is the number of readings plus the gain offset's prior count.
    """
    map_codes = encode_rssi(radio_map.all_rssi_dbm)
    expected_codes = map_codes if outside else map_codes[: len(radio_map.rssi_dbm)]
    scan_codes = encode_rssi(rssi_dbm)
    margin = round(2 * filter_constants.RSSI_MARGIN_DB)
    clipped_codes = np.clip(np.arange(len(RSSI_DBM_BY_CODE)), map_codes.min() - margin, map_codes.max() + margin)
    max_residual_db = radio_map.max_residual_codes / 2
    clipped_residuals_db = np.clip(RESIDUALS_DB, -max_residual_db, max_residual_db)
    costs: Array = np.zeros((len(scan_codes), len(expected_codes)), np.float32)
    residual_sums_db: Array = np.zeros_like(costs)
    for anchor_codes, anchor_expected_codes in zip(scan_codes.T, expected_codes.T, strict=True):
        unique_codes, inverse = np.unique(anchor_codes, return_inverse=True)  # each distinct reading is looked up once
        residuals: Array = clipped_codes[unique_codes, None] - anchor_expected_codes
        indices: Array = np.clip(residuals + _ZERO_RESIDUAL_INDEX, 0, len(RESIDUALS_DB) - 1)
        anchor_costs = radio_map.residual_cost_nats[indices]
        anchor_costs[unique_codes < 0] = radio_map.missing_cost_nats[anchor_expected_codes]
        anchor_residuals_db = clipped_residuals_db[indices]
        anchor_residuals_db[unique_codes < 0] = 0
        costs += anchor_costs.astype(np.float32)[inverse]
        residual_sums_db += anchor_residuals_db.astype(np.float32)[inverse]

    counts: Array = (scan_codes >= 0).sum(axis=1, keepdims=True) + radio_map.gain_offset_prior_count
    divisors: Array = 2 * radio_map.noise_db**2 * radio_map.temperature * counts
    reductions: Array = residual_sums_db**2 / divisors.astype(np.float32)
    costs -= np.maximum(reductions - filter_constants.GAIN_OFFSET_PENALTY_NATS / radio_map.temperature, 0)
    row_weights = compute_row_weights(radio_map, radio_map.all_uncertainty[: len(expected_codes)])
    costs *= row_weights.cost.astype(np.float32)
    base_costs = radio_map.base_cost_nats
    if radio_map.prior_cost_nats is not None:
        base_costs = base_costs + prior_weight * radio_map.prior_cost_nats
    if outside and radio_map.outside_cost_nats is not None:
        base_costs = np.r_[base_costs, radio_map.outside_cost_nats]
    return np.asarray(costs + base_costs.astype(np.float32))


def find_strongest_anchors(rssi_dbm: Array, count: int) -> tuple[Array, Array]:
    """Return the indices and the RSSI codes, each (scans, count), of each scan's strongest anchors.

    If a scan has fewer, its strongest anchor is repeated.
    """
    codes = np.pad(encode_rssi(rssi_dbm), ((0, 0), (0, count)), constant_values=-1)
    anchors = np.argsort(-codes, axis=1, kind="stable")[:, :count]
    is_missing = np.take_along_axis(codes, anchors, 1) < 0
    anchors = np.where(is_missing, anchors[:, :1], anchors)
    return anchors, np.take_along_axis(codes, anchors, 1)


def trilaterate(trilateration: Trilateration, rssi_dbm: Array, bounds_m: Array) -> PositionEstimates:
    """Trilaterate from the three strongest anchors, or take their centroid if they are collinear.

    Relative to the strongest anchor, the position p solves a_i . p = (d_0^2 - d_i^2 + |a_i|^2) / 2 for i = 1, 2.
    """
    anchors, codes = find_strongest_anchors(rssi_dbm, 3)
    extent_m = float(np.ptp(bounds_m, axis=0).max())
    anchors_m = trilateration.anchors_m[anchors]
    squared_ranges_m2: Array = np.minimum(trilateration.distance_m_by_code[codes], extent_m) ** 2
    baselines_m: Array = anchors_m[:, 1:] - anchors_m[:, :1]
    squared_baselines_m2: Array = (baselines_m**2).sum(axis=2)
    right_sides_m2: Array = (squared_ranges_m2[:, :1] - squared_ranges_m2[:, 1:] + squared_baselines_m2) / 2
    is_solvable = np.abs(np.linalg.det(baselines_m)) > MAX_SINGULAR_DETERMINANT * (extent_m / MAX_STEPS) ** 2
    offsets_m = np.linalg.solve(baselines_m[is_solvable], right_sides_m2[is_solvable, :, None])[..., 0]
    xy_m = anchors_m.mean(axis=1)
    xy_m[is_solvable] = anchors_m[is_solvable, 0] + offsets_m
    return PositionEstimates.from_positions(np.clip(xy_m, *bounds_m[:, :2]), trilateration.floor[anchors[:, 0]])


def encode_inputs(encoding: InputEncoding, rssi_dbm: Array, bounds_m: Array) -> Array:
    """Return the input vectors, (scans, inputs), of kernel regression or a network."""
    if encoding.trilateration:
        anchors, codes = find_strongest_anchors(rssi_dbm, 4)
        codes_by_anchor_index = np.take_along_axis(codes, np.argsort(anchors, axis=1), 1)
        xy_m = trilaterate(encoding.trilateration, rssi_dbm, bounds_m).xyz_m[:, :2]
        centroids_m = encoding.trilateration.anchors_m[anchors].mean(axis=1)
        positions_m: Array = np.c_[xy_m, centroids_m] - np.tile(bounds_m[0, :2], 2)
        position_inputs = np.minimum(positions_m / encoding.position_step_m, 255)
        rssi_inputs: Array = encoding.value_by_code[codes_by_anchor_index]
        inputs: Array = np.c_[rssi_inputs, position_inputs]
        return inputs.astype(np.float32)
    value_by_code = np.append(encoding.value_by_code, 0).astype(np.float32)  # code -1 selects the zero
    vectors = value_by_code[encode_rssi(rssi_dbm)]
    return scale_to_norm(vectors, encoding.vector_norm) if encoding.vector_norm else vectors


def scale_to_norm(vectors: Array, norm: float) -> Array:
    """Scale each row of `vectors` to the Euclidean norm `norm`. A row of zeros is unchanged."""
    norms: Array = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return np.asarray(vectors * (norm / norms))


def compute_squared_distances(vectors: Array, fingerprints: Array) -> Array:
    """Return the squared Euclidean distances, (vectors, fingerprints), as |v|^2 + |f|^2 - 2 v . f."""
    fingerprints = fingerprints.astype(np.float32)
    norm_sums: Array = (vectors**2).sum(axis=1, keepdims=True) + (fingerprints**2).sum(axis=1)
    return np.asarray(norm_sums - 2 * vectors @ fingerprints.T)


def compute_divergences(regression: KernelRegression, vectors: Array) -> Array:
    """Return the divergence of each input vector from each fingerprint, (vectors, fingerprints)."""
    if not regression.is_poisson:
        return compute_squared_distances(vectors, regression.fingerprints)
    scan_terms: Array = poisson.compute_scan_terms(vectors).sum(axis=1, keepdims=True)
    fingerprint_terms = poisson.compute_fingerprint_terms(regression.fingerprints).astype(np.float32)
    dot_products: Array = vectors @ regression.fingerprints.T.astype(np.float32)
    return np.asarray(scan_terms + fingerprint_terms - 2 * dot_products)


def compute_costs(estimator: RadioMap | KernelRegression, rssi_dbm: Array, bounds_m: Array) -> Array:
    """Return the cost of each scan at each reference point, (scans, points)."""
    if isinstance(estimator, RadioMap):
        return np.maximum(compute_radio_map_costs(estimator, rssi_dbm), 0)
    vectors = encode_inputs(estimator.encoding, rssi_dbm, bounds_m)
    return compute_divergences(estimator, vectors) * np.float32(estimator.gamma)


def compute_softmin_weights(costs: Array, cutoff_bits: int = filter_constants.CUTOFF_BITS) -> Array:
    """Return exp(-costs), normalised along the last axis. A weight below 2^-cutoff_bits of the largest is zero."""
    cutoff_nats = cutoff_bits * math.log(2)
    excess: Array = costs - costs.min(axis=-1, keepdims=True)  # or every weight would underflow
    weights: Array = np.exp(-np.minimum(excess, cutoff_nats))
    weights = weights * (excess < cutoff_nats)
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def estimate_from_costs(
    costs: Array, points: ReferencePoints, cutoff_bits: int = filter_constants.CUTOFF_BITS
) -> PositionEstimates:
    """Estimate by Nadaraya-Watson regression, with the softmin of `costs`, (scans, points), as weights."""
    weights = compute_softmin_weights(costs, cutoff_bits)
    return replace(estimate_from_weights(weights, points), min_cost_nats=costs.min(axis=1))


def estimate_from_weights(weights: Array, points: ReferencePoints) -> PositionEstimates:
    """Return the points' weighted mean and variance, and the floor of most weight, for `weights`, (scans, points)."""
    weights = weights.astype(np.float64)
    weights /= weights.sum(axis=1, keepdims=True)
    centre_m = points.xyz_m.mean(axis=0)  # centring avoids cancellation in the variance
    offsets_m: Array = points.xyz_m - centre_m
    means_m: Array = weights @ offsets_m
    mean_squares_m2: Array = weights @ (offsets_m[:, :2] ** 2).sum(axis=1)
    variances_m2: Array = (mean_squares_m2 - (means_m[:, :2] ** 2).sum(axis=1)) / 2
    floor_weights: Array = weights @ np.eye(points.floor.max() + 1)[points.floor]
    floors = floor_weights.argmax(axis=1)
    return PositionEstimates(means_m + centre_m, floors, np.maximum(variances_m2, 0), np.zeros(len(weights)))


def run_layers(layers: tuple[Layer, ...], values: Array) -> Array:
    """Return the outputs, (scans, units), of a forward pass on the inputs `values`, (scans, inputs)."""
    for layer in layers:
        sums: Array = values @ layer.weights + layer.bias
        if layer.gamma:
            exponents: Array = sums - layer.gamma * (values**2).sum(axis=1, keepdims=True)
            sums = np.exp(np.minimum(exponents, 0))
        values = np.clip(sums, 0, layer.relu_max) if layer.relu_max else sums
    return values


def run_network(network: Network, rssi_dbm: Array, bounds_m: Array) -> Array:
    """Return scans x outputs: x, y and z in metres from the lower bounds, then a score for each floor."""
    return run_layers(network.layers, encode_inputs(network.encoding, rssi_dbm, bounds_m).astype(np.float64))


def _estimate_by_network(network: Network, rssi_dbm: Array, bounds_m: Array) -> PositionEstimates:
    outputs = run_network(network, rssi_dbm, bounds_m)
    xyz_m = np.clip(outputs[:, :3] + bounds_m[0], *bounds_m)
    return PositionEstimates.from_positions(xyz_m, outputs[:, 3:].argmax(axis=1))


def _estimate_by_neighbours(neighbours: NearestNeighbours, rssi_dbm: Array) -> PositionEstimates:
    points = neighbours.reference_points
    survey_dbm = np.nan_to_num(neighbours.rssi_dbm, nan=MISSING_RSSI_DBM)
    one_hot_floors = np.eye(points.floor.max() + 1)[points.floor]
    regressor = KNeighborsRegressor(min(neighbours.k, len(points.floor)), weights="distance", algorithm="brute")
    regressor.fit(survey_dbm, np.c_[points.xyz_m, one_hot_floors])
    means = regressor.predict(np.nan_to_num(rssi_dbm, nan=MISSING_RSSI_DBM).astype(survey_dbm.dtype))
    return PositionEstimates.from_positions(means[:, :3], means[:, 3:].argmax(axis=1))


def _estimate_by_centroid(centroid: WeightedCentroid, rssi_dbm: Array) -> PositionEstimates:
    weights: Array = 10 ** (np.nan_to_num(rssi_dbm.astype(float), nan=_NEGLIGIBLE_RSSI_DBM) / centroid.db_per_decade)
    xy_m = weights @ centroid.anchors_m / weights.sum(axis=1, keepdims=True)
    return PositionEstimates.from_positions(xy_m, centroid.floor[weights.argmax(axis=1)])


def compute_distance_m(rssi_dbm: Array, rssi_at_1m_dbm: Array | float, exponent: float) -> Array:
    """Invert the log-distance path-loss model, RSSI = rssi_at_1m_dbm - 10 exponent log10(distance)."""
    return np.asarray(10 ** ((rssi_at_1m_dbm - rssi_dbm) / (10 * exponent)))


def _multilaterate(estimator: Multilateration, rssi_dbm: Array, bounds_m: Array) -> PositionEstimates:
    """Minimise the sum of w_i (|p - a_i| - d_i)^2 by majorisation (SMACOF), from the weighted centroid.

    Each iteration, p = sum of w_i (a_i + d_i (p - a_i) / |p - a_i|), cannot increase that sum.
    """
    initial = _estimate_by_centroid(WeightedCentroid(estimator.anchors_m, estimator.floor, db_per_decade=10), rssi_dbm)
    ranges_m = compute_distance_m(rssi_dbm, estimator.rssi_at_1m_dbm, estimator.path_loss_exponent)
    ranges_m = np.nan_to_num(ranges_m, nan=_NEGLIGIBLE_RANGE_M)
    weights: Array = np.maximum(ranges_m, _MIN_WEIGHTED_RANGE_M) ** -estimator.weight_exponent
    weights /= weights.sum(axis=1, keepdims=True)
    anchors_m: Array = estimator.anchors_m @ [1, 1j]  # positions as complex numbers
    positions_m: Array = initial.xyz_m[:, :2] @ [1, 1j]
    for _ in range(_MULTILATERATION_ITERATIONS):
        offsets_m: Array = positions_m[:, None] - anchors_m
        distances_m: Array = np.maximum(np.abs(offsets_m), 1e-6)
        targets_m: Array = anchors_m + offsets_m * ranges_m / distances_m
        positions_m = (weights * targets_m).sum(axis=1)
    xy_m = np.clip(np.c_[positions_m.real, positions_m.imag], *bounds_m[:, :2])
    return PositionEstimates.from_positions(xy_m, initial.floor)


def _regress_in_chunks(estimator: RadioMap | KernelRegression, rssi_dbm: Array, bounds_m: Array) -> PositionEstimates:
    chunk_size = max(_MAX_CHUNK_COSTS // len(estimator.reference_points.floor), 1)
    cutoff_bits = filter_constants.CUTOFF_BITS if isinstance(estimator, RadioMap) else estimator.cutoff_bits
    parts = []
    for start in range(0, max(len(rssi_dbm), 1), chunk_size):
        costs = compute_costs(estimator, rssi_dbm[start : start + chunk_size], bounds_m)
        parts.append(estimate_from_costs(costs, estimator.reference_points, cutoff_bits))
    return PositionEstimates.concatenate(parts)


def estimate_positions(estimator: Estimator, rssi_dbm: Array, bounds_m: Array) -> PositionEstimates:
    """Estimate each scan's position independently, with any kind of estimator."""
    match estimator:
        case RadioMap() | KernelRegression():
            return _regress_in_chunks(estimator, rssi_dbm, bounds_m)
        case Trilateration():
            return trilaterate(estimator, rssi_dbm, bounds_m)
        case Network():
            return _estimate_by_network(estimator, rssi_dbm, bounds_m)
        case NearestNeighbours():
            return _estimate_by_neighbours(estimator, rssi_dbm)
        case WeightedCentroid():
            return _estimate_by_centroid(estimator, rssi_dbm)
        case Multilateration():
            return _multilaterate(estimator, rssi_dbm, bounds_m)
        case ExternalEstimator():
            return PositionEstimates.from_positions(estimator.predict_xy_m(rssi_dbm), np.zeros(len(rssi_dbm), int))


def compute_excess_cost_nats(
    estimator: Estimator, detection_cost_nats: float, min_cost_nats: Array, reading_count: Any
) -> Array:
    """Return each scan's minimum cost, less the cost expected for its `reading_count` (a number or an array)."""
    expected_cost_nats = reading_count * detection_cost_nats
    if isinstance(estimator, RadioMap) and estimator.tolerates_missing_anchors:
        codes = encode_rssi(estimator.all_rssi_dbm)
        max_missing_cost_nats = estimator.missing_cost_nats[codes.min() : codes.max() + 1].max()
        expected_cost_nats = expected_cost_nats + (codes.shape[1] - reading_count) * max_missing_cost_nats
    return np.asarray(min_cost_nats - expected_cost_nats)
