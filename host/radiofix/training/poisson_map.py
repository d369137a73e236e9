"""For scans that detect few of the anchors in range: kernel regression by Poisson deviance, on expected counts."""

import numpy as np
from scipy.spatial.distance import cdist

from radiofix_codegen.model import poisson
from radiofix_codegen.model.model_types import Array, InputEncoding, KernelRegression

from .propagation import compute_matern_correlation
from .sparse_map import Candidate, Hyperparameters, SparseMapBuilder, prune_entries

_TEMPERATURE = 0.6  # below 1, because a detection's RSSI is more informative than a count of that size
_PRIOR_SCAN_COUNT = 0.1  # empty scans in each mean, so that a fingerprint far from all data expects no detection


class PoissonMapBuilder(SparseMapBuilder):
    """Builds maps whose fingerprints are the logarithms of expected counts, as the module `poisson` defines them."""

    length_scale_spacings = (1.0, 1.5, 2.2, 3.3)  # shorter than a Gaussian process's, since a weighted mean blurs more

    def select_initial_parameters(self) -> Hyperparameters:
        """Return the gamma that converts a divergence to a tempered negative log-likelihood."""
        return Hyperparameters(self.data.spacing_m, gamma=1 / (_TEMPERATURE * poisson.DIVERGENCE_PER_NAT))

    def create_encoding(self, parameters: Hyperparameters) -> InputEncoding:
        """Return the encoding of each RSSI as a pseudo-count."""
        return InputEncoding(poisson.compute_input_by_code())

    def compute_smoothing_weights(
        self, sources_m: Array, targets_m: Array, scan_counts: Array, length_scale_m: float
    ) -> Array:
        """Return the weights, (targets, sources), of a kernel-weighted mean over scans. None is negative."""
        weights: Array = compute_matern_correlation(cdist(targets_m, sources_m), length_scale_m) * scan_counts
        totals: Array = weights.sum(axis=1, keepdims=True) + _PRIOR_SCAN_COUNT
        weights /= totals
        return weights

    def create_estimator(self, parameters: Hyperparameters, mean_inputs: Array) -> KernelRegression:
        """Return the map of `mean_inputs`, (fingerprints, anchors). A pruned entry has the background count."""
        entries = prune_entries(poisson.encode_fingerprints(mean_inputs), parameters.max_entry_count)
        fingerprints = entries.round().astype(np.uint8)
        positions = self.get_positions(parameters.step_m)
        encoding = self.create_encoding(parameters)
        return KernelRegression(positions, encoding, fingerprints, parameters.gamma, is_poisson=True)

    def tune_gamma(self, parameters: Hyperparameters) -> Candidate:
        """Cross-validate `parameters` unchanged, since the likelihood determines gamma."""
        costs: Array = self.compute_held_out_divergences(parameters) * np.float32(parameters.gamma)
        return self.score_costs(parameters, costs)

    def describe_map(self, parameters: Hyperparameters, size_description: str) -> str:
        """Return the kind of map and its size, for display."""
        return f"a Poisson map: {size_description}"
