"""The default for many anchors: kernel regression by cosine distance, on smoothed and sparse fingerprints."""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve
from scipy.spatial.distance import cdist

from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Array, InputEncoding, KernelRegression

from ..tracking import float_estimators
from .data import EARLY_STOP_LOSS_RATIO, MISSING_RSSI_DBM, select_widest_near_best
from .propagation import compute_matern_correlation
from .sparse_map import Candidate, Hyperparameters, SparseMapBuilder, prune_entries, select_best

VECTOR_LENGTH = 240.0  # the norm of every vector, so that an entry fits in a byte
_CANDIDATE_POWERS = (1.0, 1.5, 2.0, 2.5)
_INITIAL_LENGTH_SCALE_SPACINGS = 6
# Values of 1 / gamma, as fractions of the median squared distance from a scan to its nearest fingerprint.
_CANDIDATE_KERNEL_WIDTHS = (0.03, 0.045, 0.07, 0.1, 0.15, 0.22, 0.33, 0.5, 0.75, 1.1)
_MIN_MEDIAN_SQUARED_DISTANCE = 30.0  # keeps gamma finite for a survey without noise
_NOISE_TO_SIGNAL_VARIANCE = 0.1  # of the Gaussian process


def create_cosine_encoding(power: float) -> InputEncoding:
    """Return the encoding (RSSI - MISSING_RSSI_DBM)^power, scaled to the norm VECTOR_LENGTH."""
    return InputEncoding((RSSI_DBM_BY_CODE - MISSING_RSSI_DBM).clip(min=0) ** power, VECTOR_LENGTH)


def build_cosine_fingerprints(mean_inputs: Array, max_entry_count: int) -> Array:
    """Return `mean_inputs`, (fingerprints, anchors), as bytes, normalised before and after pruning."""
    vectors = float_estimators.scale_to_norm(mean_inputs, VECTOR_LENGTH)
    pruned = prune_entries(vectors, max_entry_count)
    return np.asarray(float_estimators.scale_to_norm(pruned, VECTOR_LENGTH).round().astype(np.uint8))


class CosineMapBuilder(SparseMapBuilder):
    """Builds maps whose fingerprints are vectors of one norm, smoothed by Gaussian process regression."""

    length_scale_spacings = (3.0, 6.0, 12.0, 24.0)

    def select_initial_parameters(self) -> Hyperparameters:
        """Return the power of the RSSI that cross-validation selects at a typical length scale."""
        length_m = _INITIAL_LENGTH_SCALE_SPACINGS * self.data.spacing_m
        return select_best(self.tune_gamma(Hyperparameters(length_m, power)) for power in _CANDIDATE_POWERS).parameters

    def create_encoding(self, parameters: Hyperparameters) -> InputEncoding:
        """Return the encoding for `parameters.power`."""
        return create_cosine_encoding(parameters.power)

    def compute_smoothing_weights(
        self, sources_m: Array, targets_m: Array, scan_counts: Array, length_scale_m: float
    ) -> Array:
        """Return the weights, (targets, sources), of a Gaussian process with equal noise at every source."""
        covariance = compute_matern_correlation(cdist(sources_m, sources_m), length_scale_m)
        covariance += _NOISE_TO_SIGNAL_VARIANCE * np.eye(len(sources_m))
        cross_covariance = compute_matern_correlation(cdist(sources_m, targets_m), length_scale_m)
        weights: Array = solve(covariance, cross_covariance, assume_a="pos")
        return weights.T

    def create_estimator(self, parameters: Hyperparameters, mean_inputs: Array) -> KernelRegression:
        """Return the map of `mean_inputs`, (fingerprints, anchors)."""
        fingerprints = build_cosine_fingerprints(mean_inputs, parameters.max_entry_count)
        positions = self.get_positions(parameters.step_m)
        return KernelRegression(positions, self.create_encoding(parameters), fingerprints, parameters.gamma)

    def tune_gamma(self, parameters: Hyperparameters) -> Candidate:
        """Return `parameters` with the gamma that cross-validation selects."""
        squared_distances = self.compute_held_out_divergences(parameters)
        median_nearest = max(float(np.median(squared_distances.min(axis=1))), _MIN_MEDIAN_SQUARED_DISTANCE)
        candidates = []
        for relative_width in _CANDIDATE_KERNEL_WIDTHS:
            width = relative_width * median_nearest
            costs: Array = squared_distances / np.float32(width)
            candidates.append(self.score_costs(replace(parameters, gamma=1 / width), costs))
            if candidates[-1].loss_m > EARLY_STOP_LOSS_RATIO * select_best(candidates).loss_m:
                break
        return candidates[select_widest_near_best([candidate.loss_m for candidate in candidates])]

    def describe_map(self, parameters: Hyperparameters, size_description: str) -> str:
        """Return the kind of map, its size and its power, for display."""
        return f"a cosine-distance map: {size_description}, RSSI to the power {parameters.power:g}"
