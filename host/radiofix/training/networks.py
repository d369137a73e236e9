"""What RBFN and MLP share: their training examples, their maximum width, and the fitting of their layers."""

import bisect
import itertools
import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor

from radiofix_codegen.model.model_types import Array, InputEncoding, Layer, Network

from ..tracking import float_estimators
from . import size_budget
from .data import TrainingData, sample_evenly
from .kernel_regression import INPUT_DB_BY_CODE

INPUT_ENCODING = InputEncoding(INPUT_DB_BY_CODE)
POSITION_OUTPUT_COUNT = 3  # x, y and z come before the floors' scores
RIDGE_PENALTY = 0.003  # also keeps the output weights small enough for 12-bit activations
_MAX_EXAMPLE_COUNT = 6000
_MIN_WIDTH = 2
_MAX_KMEANS_ITERATION_COUNT = 30
_BATCH_SIZE = 200  # scikit-learn's default
_MAX_EPOCH_COUNT = 400
_L2_PENALTY = 0.05
_LEARNING_RATE = 0.005
_RELU_HEADROOM = 2  # a unit saturates at this multiple of the layer's largest activation in training
# These keep the scaling finite for constant data.
_MIN_INPUT_STD_DB = 1.0
_MIN_TARGET_STD_M = 0.1
_MIN_ACTIVATION = 0.1


def build_examples(data: TrainingData, training_mask: Array) -> tuple[Array, Array]:
    """Return inputs (examples x anchors) and targets: x, y and z from the lower bounds, then the floor one-hot."""
    rows = sample_evenly(data.point_index, max(_MAX_EXAMPLE_COUNT // data.point_count, 1))
    rows = rows[training_mask[data.point_index[rows]]]
    inputs = float_estimators.encode_inputs(INPUT_ENCODING, data.rssi_dbm[rows], data.bounds_m).astype(np.float64)
    one_hot_floors = np.eye(len(data.floors))[data.positions.floor[rows]]
    return inputs, np.c_[data.positions.xyz_m[rows] - data.bounds_m[0], one_hot_floors]


def compute_position_scale_m(positions_m: Array) -> float:
    """Return one scale for all axes of `positions_m` (examples x axes): their largest standard deviation."""
    return max(float(positions_m.std(axis=0).max()), _MIN_TARGET_STD_M)


def find_max_width(data: TrainingData, hidden_layer_count: int, max_width: int, max_bytes: int) -> int:
    """Return the largest width of the hidden layers, from 2 to `max_width`, at which a network fits in `max_bytes`."""

    def compute_size_bytes(width: int) -> int:
        widths = [len(data.anchor_names), *[width] * hidden_layer_count]
        layers = [Layer(np.ones(shape), np.ones(width), gamma=0.01) for shape in itertools.pairwise(widths)]
        output_count = POSITION_OUTPUT_COUNT + len(data.floors)
        layers.append(Layer(np.ones((width, output_count)), np.ones(output_count)))
        network = Network(INPUT_ENCODING, tuple(layers))
        program = size_budget.generate_draft(data, network, data.bounds_m, uses_motion_prior=False)
        return size_budget.compute_bundle_bytes(program) + size_budget.MARGIN_BYTES

    if compute_size_bytes(max_width) <= max_bytes:
        return max_width
    return max(bisect.bisect(range(1, max_width), max_bytes, key=compute_size_bytes), _MIN_WIDTH)


def fit_rbf_centres(inputs: Array, centre_count: int, seed: int) -> tuple[Array, float]:
    """Return up to `centre_count` k-means centres, and the RMS distance in dB from an input to its centre."""
    cluster_count = min(centre_count, len(np.unique(inputs, axis=0)))
    clusters = KMeans(cluster_count, n_init=1, max_iter=_MAX_KMEANS_ITERATION_COUNT, random_state=seed).fit(inputs)
    # The inertia is zero if every distinct input has its own centre.
    min_variance_db2 = max(inputs.var(axis=0).sum() / centre_count, 1e-9)
    return clusters.cluster_centers_, max(clusters.inertia_ / len(inputs), min_variance_db2) ** 0.5


def fit_rbf_layers(inputs: Array, targets: Array, centres: Array, spread_db: float) -> tuple[Layer, ...]:
    """Return a layer of units exp(-|input - centre|^2 / (2 spread_db^2)), and an output layer by ridge regression."""
    gamma = 0.5 / spread_db**2
    hidden_layer = Layer(2 * gamma * centres.T, -gamma * (centres**2).sum(axis=1), gamma=gamma)
    activations = float_estimators.run_layers((hidden_layer,), inputs)
    ridge = Ridge(RIDGE_PENALTY * len(inputs) ** 0.5).fit(activations, targets)
    return hidden_layer, Layer(ridge.coef_.reshape(targets.shape[1], -1).T, np.atleast_1d(ridge.intercept_))


def fit_mlp_layers(
    inputs: Array,
    targets: Array,
    target_scales: Array,
    hidden_widths: tuple[int, ...],
    seed: int,
    step_count: int = 1500,
) -> tuple[Layer, ...]:
    """Return the layers of a ReLU network, trained for about `step_count` minibatches.

    Each column of `targets` is divided by its element of `target_scales` during training.
    """
    input_means = inputs.mean(axis=0)
    input_scale = max(float(inputs.std(axis=0).max()), _MIN_INPUT_STD_DB)
    target_means = targets.mean(axis=0)
    scaled_targets = (targets - target_means) / target_scales
    mlp = MLPRegressor(
        hidden_layer_sizes=hidden_widths,
        alpha=_L2_PENALTY,
        learning_rate_init=_LEARNING_RATE,
        max_iter=min(step_count * _BATCH_SIZE // len(inputs) + 1, _MAX_EPOCH_COUNT),
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # stopping early is intended
        mlp.fit((inputs - input_means) / input_scale, scaled_targets if targets.shape[1] > 1 else scaled_targets[:, 0])

    # The kernel takes decibels and returns metres, so both standardisations are folded into the weights.
    weights = [mlp.coefs_[0] / input_scale, *mlp.coefs_[1:]]
    biases = [mlp.intercepts_[0] - input_means @ weights[0], *mlp.intercepts_[1:]]
    layers = []
    activations = inputs
    for layer_weights, bias in zip(weights[:-1], biases[:-1], strict=True):
        max_activation = max(float((activations @ layer_weights + bias).max()), _MIN_ACTIVATION)
        layers.append(Layer(layer_weights, bias, relu_max=_RELU_HEADROOM * max_activation))
        activations = float_estimators.run_layers((layers[-1],), activations)
    return *layers, Layer(weights[-1] * target_scales, biases[-1] * target_scales + target_means)
