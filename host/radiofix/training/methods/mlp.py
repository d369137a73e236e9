"""Multilayer perceptron with ReLU activations, and by default two hidden layers."""

import numpy as np

from radiofix_codegen.model.model_types import Array, Network

from .. import networks
from ..data import FitResult, TrainingData

SETTINGS = ("layers",)
_MAX_DEFAULT_WIDTH = 32
_DEFAULT_HIDDEN_LAYER_COUNT = 2
_FOLD_COUNT = 3  # each fold trains a network


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Train a network with the hidden layers of the settings, or else with the widest that fit in `max_bytes`."""
    hidden_widths = data.settings.layers
    if not hidden_widths:
        width = networks.find_max_width(data, _DEFAULT_HIDDEN_LAYER_COUNT, _MAX_DEFAULT_WIDTH, max_bytes)
        hidden_widths = (width,) * _DEFAULT_HIDDEN_LAYER_COUNT

    def build_estimator(training_mask: Array) -> Network:
        inputs, targets = networks.build_examples(data, training_mask)
        target_scales = np.ones(targets.shape[1])
        target_scales[: networks.POSITION_OUTPUT_COUNT] = networks.compute_position_scale_m(targets[:, :2])
        layers = networks.fit_mlp_layers(inputs, targets, target_scales, hidden_widths, data.settings.seed)
        return Network(networks.INPUT_ENCODING, layers)

    description = f"layers of {', '.join(map(str, hidden_widths))} units"
    return data.fit_best_candidate({description: build_estimator}, data.bounds_m, _FOLD_COUNT)
