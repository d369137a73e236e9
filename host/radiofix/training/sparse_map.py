"""Fits kernel regression on smoothed, sparse fingerprints within a size limit, for any divergence between scans."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from radiofix_codegen.generate import Program
from radiofix_codegen.model.model_types import Array, InputEncoding, KernelRegression, ReferencePoints

from ..tracking import float_estimators
from . import reference_points as geometry
from . import size_budget
from .data import SEARCH_FOLD_COUNT, FitResult, TrainingData, compute_group_means
from .radio_map import BANDWIDTH_PER_STEP, MAX_FINGERPRINT_COUNT

_MIN_SMOOTHING_WEIGHT = 1e-9  # smaller weights would be slow subnormal numbers in float32
_MIN_ENTRY_VALUE = 6.0  # smaller entries of a fingerprint are set to zero

# The spacing of the fingerprints, and the factors by which it grows to meet the limits on their count and size.
_STEP_PER_ERROR = 0.3
_MIN_STEP_SPACINGS = 0.8
_STEP_GROWTH_FOR_COUNT = 1.2
_STEP_GROWTH_FOR_SIZE = 1.3
_MAX_PRUNING_ITERATION_COUNT = 8
ENTRY_BYTES = 2
PRUNING_MARGIN_ENTRIES = 8  # the table's padding makes an entry's size inexact


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that determine a map, given its training data."""

    length_scale_m: float  # of the smoothing
    power: float = 1.0  # to which a cosine-distance map raises the RSSI above MISSING_RSSI_DBM
    step_m: float = 0.0  # between fingerprints; zero puts one at each reference point
    max_entry_count: int = 10**9  # of non-zero entries in all fingerprints
    gamma: float = 0.0


@dataclass(frozen=True)
class Candidate:
    """Hyperparameters with their cross-validation results."""

    parameters: Hyperparameters
    held_out: float_estimators.PositionEstimates
    loss_m: float


def select_best(candidates: Iterable[Candidate]) -> Candidate:
    """Return the candidate with the lowest loss."""
    return min(candidates, key=lambda candidate: candidate.loss_m)


def prune_entries(vectors: Array, max_entry_count: int) -> Array:
    """Return `vectors`, (fingerprints, anchors), with at most `max_entry_count` non-zero entries.

    Entries are kept by their rank within their row. One threshold on the values would instead remove the most from
    fingerprints with many anchors of similar RSSI, and bias the fixes away from them.
    """
    order = np.argsort(-vectors, axis=1, kind="stable")
    ranked: Array = np.take_along_axis(vectors, order, axis=1).T  # (ranks, fingerprints)
    is_kept: Array = ranked >= ranked[0].clip(max=_MIN_ENTRY_VALUE)  # each fingerprint keeps its largest entry
    cumulative_counts: Array = is_kept.cumsum().reshape(is_kept.shape)
    is_kept &= cumulative_counts <= max_entry_count
    pruned = np.empty_like(vectors)
    np.put_along_axis(pruned, order, (ranked * is_kept).T, axis=1)
    return pruned


class SparseMapBuilder(ABC):
    """Builds maps from any subset of the reference points, and caches what hyperparameters have in common."""

    length_scale_spacings: tuple[float, ...]  # the candidate length scales, in spacings of the reference points

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self._coordinates = geometry.to_coordinates(data.reference_points)
        self._means_by_power: dict[float, Array] = {}
        self._smoothing_matrices: dict[tuple[float, float, bytes], Array] = {}
        self._positions_by_step: dict[float, ReferencePoints] = {0.0: data.reference_points}

    @abstractmethod
    def select_initial_parameters(self) -> Hyperparameters:
        """Return the hyperparameters from which the search over length scales starts."""

    @abstractmethod
    def create_encoding(self, parameters: Hyperparameters) -> InputEncoding:
        """Return the conversion of a scan to an input vector."""

    @abstractmethod
    def compute_smoothing_weights(
        self, sources_m: Array, targets_m: Array, scan_counts: Array, length_scale_m: float
    ) -> Array:
        """Return the weights, (targets, sources), that interpolate means of `scan_counts` scans at `sources_m`."""

    @abstractmethod
    def create_estimator(self, parameters: Hyperparameters, mean_inputs: Array) -> KernelRegression:
        """Return the pruned map for the expected inputs, (fingerprints, anchors)."""

    @abstractmethod
    def tune_gamma(self, parameters: Hyperparameters) -> Candidate:
        """Return `parameters` with their gamma, cross-validated."""

    @abstractmethod
    def describe_map(self, parameters: Hyperparameters, size_description: str) -> str:
        """Return the kind of map and its settings, for display."""

    @property
    def length_scales_m(self) -> list[float]:
        """The candidate length scales of the smoothing."""
        return [spacings * self.data.spacing_m for spacings in self.length_scale_spacings]

    def get_positions(self, step_m: float) -> ReferencePoints:
        """Return the positions of fingerprints that are `step_m` apart."""
        if step_m not in self._positions_by_step:
            self._positions_by_step[step_m] = geometry.cover_surveyed_area(self.data.reference_points, step_m)
        return self._positions_by_step[step_m]

    def _get_mean_inputs(self, parameters: Hyperparameters) -> Array:
        """Return the mean encoded scan at each reference point."""
        if parameters.power not in self._means_by_power:
            data = self.data
            inputs = float_estimators.encode_inputs(self.create_encoding(parameters), data.rssi_dbm, data.bounds_m)
            self._means_by_power[parameters.power] = compute_group_means(data.point_index, inputs).astype(np.float32)
        return self._means_by_power[parameters.power]

    def _get_smoothing_matrix(self, parameters: Hyperparameters, training_mask: Array) -> Array:
        """Return the smoothing weights, (fingerprints, selected reference points)."""
        key = parameters.length_scale_m, parameters.step_m, training_mask.tobytes()
        if key not in self._smoothing_matrices:
            sources_m = self._coordinates[training_mask]
            targets_m = geometry.to_coordinates(self.get_positions(parameters.step_m))
            scan_counts: Array = np.bincount(self.data.point_index)[training_mask]
            weights = self.compute_smoothing_weights(sources_m, targets_m, scan_counts, parameters.length_scale_m)
            is_negligible = np.abs(weights) < _MIN_SMOOTHING_WEIGHT
            self._smoothing_matrices[key] = np.where(is_negligible, 0, weights).astype(np.float32)
        return self._smoothing_matrices[key]

    def build_estimator(self, parameters: Hyperparameters, training_mask: Array) -> KernelRegression:
        """Return the map from the reference points that `training_mask` selects, with all the survey's anchors."""
        mean_inputs = self._get_mean_inputs(parameters)[training_mask]
        smoothed: Array = self._get_smoothing_matrix(parameters, training_mask) @ mean_inputs
        return self.create_estimator(parameters, np.maximum(smoothed, 0))

    def compute_held_out_divergences(self, parameters: Hyperparameters) -> Array:
        """Return the divergences, (validation scans, fingerprints), each on a map without the scan's fold."""
        data = self.data
        inputs = float_estimators.encode_inputs(self.create_encoding(parameters), data.validation_dbm, data.bounds_m)
        fingerprint_count = len(self.get_positions(parameters.step_m).floor)
        divergences = np.empty((len(inputs), fingerprint_count), np.float32)
        for training_mask, rows in data.iterate_folds(SEARCH_FOLD_COUNT):
            estimator = self.build_estimator(parameters, training_mask)
            divergences[rows] = float_estimators.compute_divergences(estimator, inputs[rows])
        return divergences

    def score_costs(self, parameters: Hyperparameters, costs: Array) -> Candidate:
        """Return the candidate whose held-out costs in nats are `costs`, (validation scans, fingerprints)."""
        held_out = float_estimators.estimate_from_costs(costs, self.get_positions(parameters.step_m))
        return Candidate(parameters, held_out, self.data.compute_loss_m(held_out))

    def build_final_map(self, parameters: Hyperparameters) -> tuple[KernelRegression, Array]:
        """Return the map from all reference points without its all-zero columns, and the mask of the other anchors."""
        estimator = self.build_estimator(parameters, self.data.full_training_mask)
        anchor_mask = np.asarray(estimator.fingerprints.any(axis=0))
        return replace(estimator, fingerprints=estimator.fingerprints[:, anchor_mask]), anchor_mask

    def generate_draft(self, estimator: KernelRegression, anchor_mask: Array) -> Program:
        """Return a program of the right size for a result of `build_final_map`."""
        data = self.data
        return size_budget.generate_draft(
            data, estimator, data.bounds_m, uses_motion_prior=True, anchor_mask=anchor_mask
        )

    def prune_to_size(self, parameters: Hyperparameters, max_table_bytes: int) -> Hyperparameters | None:
        """Return `parameters` with a `max_entry_count` that fits in `max_table_bytes`, or None if there is none."""
        for _ in range(_MAX_PRUNING_ITERATION_COUNT):
            estimator, anchor_mask = self.build_final_map(parameters)
            excess_bytes = len(self.generate_draft(estimator, anchor_mask).table) - max_table_bytes
            if excess_bytes <= 0:
                return parameters
            entry_count = int(np.count_nonzero(estimator.fingerprints))
            entry_count -= excess_bytes // ENTRY_BYTES + PRUNING_MARGIN_ENTRIES
            if entry_count < len(estimator.fingerprints):
                break
            parameters = replace(parameters, max_entry_count=entry_count)
        return None


def _tune_unlimited(builder: SparseMapBuilder) -> Candidate:
    """Return the best candidate of any size, by choosing the length scale and then the step."""
    data = builder.data
    initial = builder.select_initial_parameters()
    variants = [replace(initial, length_scale_m=length_m) for length_m in builder.length_scales_m]
    best = select_best(map(builder.tune_gamma, variants))
    error_m = float(data.compute_errors_m(best.held_out).mean())
    step_m = max(_STEP_PER_ERROR * error_m, _MIN_STEP_SPACINGS * data.spacing_m)
    while len(builder.get_positions(step_m).floor) > MAX_FINGERPRINT_COUNT:
        step_m *= _STEP_GROWTH_FOR_COUNT
    return builder.tune_gamma(replace(best.parameters, step_m=step_m))


def _tune_limited(builder: SparseMapBuilder, parameters: Hyperparameters, max_table_bytes: int) -> Candidate | None:
    """Return the best candidate that fits, if any, by trading fingerprints for entries until two steps gain nothing."""
    candidates = []
    for exponent in itertools.count():
        step_m = parameters.step_m * _STEP_GROWTH_FOR_SIZE**exponent
        if pruned := builder.prune_to_size(replace(parameters, step_m=step_m), max_table_bytes):
            candidates.append(builder.tune_gamma(pruned))
        is_past_best = len(candidates) > 2 and select_best(candidates[-2:]).loss_m > select_best(candidates).loss_m
        if is_past_best or len(builder.get_positions(step_m).floor) <= len(builder.data.floors):
            break
    return select_best(candidates) if candidates else None


def _build_fit(builder: SparseMapBuilder, candidate: Candidate, unlimited: Candidate | None) -> FitResult:
    """Return the result for `candidate`. `unlimited` is the best candidate of any size, if that was too large."""
    data = builder.data
    parameters = candidate.parameters
    estimator, anchor_mask = builder.build_final_map(parameters)
    step_m = max(geometry.compute_spacing_m(estimator.reference_points), parameters.step_m)
    entry_count = np.count_nonzero(estimator.fingerprints)
    return FitResult(
        estimator,
        data.bounds_m,
        candidate.held_out,
        builder.describe_map(parameters, f"{len(estimator.fingerprints)} fingerprints, {entry_count:,} entries"),
        bandwidth_m=BANDWIDTH_PER_STEP * step_m,
        anchor_mask=anchor_mask,
        size_note=size_budget.describe_size_penalty(data, candidate.held_out, unlimited.held_out) if unlimited else "",
        is_within_limit=candidate is not unlimited,
        build_map=partial(builder.build_estimator, parameters),
    )


def iterate_fits(builder: SparseMapBuilder, max_bytes: int) -> Iterator[FitResult]:
    """Yield the best map for single scans, pruned to `max_bytes` if that is possible, and then its variants.

    The variants have the other length scales, which may be better for tracking. Each is fitted when it is requested.
    """
    best = _tune_unlimited(builder)
    program = builder.generate_draft(*builder.build_final_map(best.parameters))
    max_table_bytes = size_budget.compute_max_table_bytes(builder.data, program, max_bytes)
    unlimited = None
    if len(program.table) > max_table_bytes:
        unlimited = best
        best = _tune_limited(builder, unlimited.parameters, max_table_bytes) or unlimited
    yield _build_fit(builder, best, unlimited)
    for length_m in builder.length_scales_m:
        if length_m == best.parameters.length_scale_m:
            continue
        if variant := builder.prune_to_size(replace(best.parameters, length_scale_m=length_m), max_table_bytes):
            yield _build_fit(builder, builder.tune_gamma(variant), unlimited)
