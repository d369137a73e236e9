"""RBFN and MLP: dense layers of 16-bit weights, each of which reads and writes sparse (index, value) pairs."""

import math

import numpy as np

from ..builder import ProgramBuilder
from ..model.model_types import Array, Network
from . import Layout, input_encoding

_MAX_ACTIVATION = 4095
_MAX_RELU_ACTIVATION = _MAX_ACTIVATION - 8  # leaves room for the rounding error of the scaling
_MAX_WEIGHT = 2**15 - 1
_WEIGHT_BIAS = 2**15  # keeps the stored weights non-negative
_SUM_BIAS = 2**30 - 1  # keeps the stored sums non-negative
_EXP_STEPS_PER_BIT = 256  # the resolution of the table of 2^-x
_EXP_SUBSTEPS = 16  # between two entries; large output weights would amplify the error of a whole step
_EXP_TABLE_SCALE = 16  # the table has four more bits than an activation, for rounding
_FLOOR_SCORE_SCALE = 4096  # gives floor scores about the same range as positions in length units


def _compute_max_sum(weights: Array, bias: Array, max_input: int) -> float:
    """Return the maximum magnitude of any unit's weighted sum, for inputs from 0 to `max_input`."""
    return float((np.abs(weights).sum(axis=0) * max_input + np.abs(bias)).max())


def build_layout(builder: ProgramBuilder, network: Network) -> Layout:
    """Quantise each layer with the largest scale at which its sums cannot overflow, and store it."""
    variables, max_input = input_encoding.declare_encoding(builder, network.encoding)
    input_step = 1.0  # the value, in the floating-point model, of one integer step of the layer's input
    layers = []
    for number, layer in enumerate(network.layers, 1):
        weights = layer.weights * input_step
        bias = layer.bias
        if layer is network.layers[-1]:
            output_scales = np.where(np.arange(len(bias)) < 3, 1 / builder.unit_m, _FLOOR_SCORE_SCALE)
            weights = weights * output_scales
            bias = bias * output_scales
        max_norm_term = layer.gamma * len(weights) * max_input**2  # of gamma * |input|^2
        max_float_sum = _compute_max_sum(weights, bias, max_input) + max_norm_term
        scale = min(_MAX_WEIGHT / max(np.abs(weights).max(), 1e-9), 0.9 * _SUM_BIAS / max(max_float_sum, 1e-9))
        weights = np.rint(weights * scale)
        bias = np.rint(bias * scale)
        description = f"a sum of layer {number}"
        max_sum = builder.check_bound(description, _compute_max_sum(weights, bias, max_input), _SUM_BIAS)
        constants = {
            "UNIT_COUNT": len(bias),
            "WEIGHTS_OFFSET": builder.store_array(weights + _WEIGHT_BIAS, "<u2"),
            "BIAS_OFFSET": builder.store_array(bias + _SUM_BIAS, "<u4"),
        }
        if layer.gamma:
            activation = "gaussian"
            saturation = 12 * math.log(2) * scale  # above this exponent, the 12-bit activation is zero
            factor = _EXP_STEPS_PER_BIT * _EXP_SUBSTEPS / math.log(2) / scale
            input_step = 1 / _MAX_ACTIVATION
            exp_table = _MAX_ACTIVATION * 2 ** (-np.arange(_EXP_STEPS_PER_BIT) / _EXP_STEPS_PER_BIT)
            builder.define_constants(
                EXP_TABLE_OFFSET=builder.store_array(_EXP_TABLE_SCALE * exp_table, "<u2"),
                EXP_SLOPE_Q16=round(2**16 * math.log(2) / _EXP_STEPS_PER_BIT / _EXP_SUBSTEPS),
                GAMMA_Q12=builder.check_bound("gamma", round(layer.gamma * scale * 4096), 2**30 - 1),
            )
            builder.check_bound("the exponent of a Gaussian unit", max_sum + max_norm_term * scale + saturation)
        elif layer.relu_max:
            activation = "relu"
            saturation = min(layer.relu_max * scale, _SUM_BIAS)
            factor = _MAX_RELU_ACTIVATION / (layer.relu_max * scale)
            input_step = layer.relu_max / _MAX_RELU_ACTIVATION
        else:
            activation = "linear"
            saturation = min(2**14 * scale, _SUM_BIAS)
            factor = 16 / scale  # to Q4 length units
        scaling = builder.plan_scaling(f"{description}, scaled", factor, saturation)
        constants["SATURATION"] = int(min(saturation, _SUM_BIAS))
        builder.define_constants(**{f"LAYER{number}_{name}": value for name, value in constants.items()})
        layers.append({"activation": activation, "scaling": scaling})
        max_input = _MAX_ACTIVATION
    max_unit_count = max(len(layer.bias) for layer in network.layers)
    builder.define_constants(
        WEIGHT_BIAS=_WEIGHT_BIAS,
        SUM_BIAS=_SUM_BIAS,
        SUMS_OFFSET=builder.reserve_scratch(max_unit_count),
        ACTIVATIONS_OFFSET=builder.reserve_scratch(max_unit_count),
    )
    return Layout("network", "estimators/network.py.j2", variables | {"layers": layers})
