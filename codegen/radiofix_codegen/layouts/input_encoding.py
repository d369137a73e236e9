"""The conversion of a scan to sparse (input index, value) pairs, for kernel regression and the networks."""

import math

import numpy as np

from ..builder import INT_MAX, ProgramBuilder
from ..model.model_types import TCGRNN_INPUT_COUNT, InputEncoding
from . import TemplateVariables, define_strongest_rssi_range, trilateration

_MAX_BYTE = 255
_MAX_UNNORMALISED_VALUE = 4095
_NORMALISATION_MARGIN = 1.05  # rounding can make a value exceed the vector's norm


def declare_encoding(builder: ProgramBuilder, encoding: InputEncoding) -> tuple[TemplateVariables, int]:
    """Store the encoding. Return the variables of input_encoding.py.j2, and the maximum value of an input."""
    input_count = TCGRNN_INPUT_COUNT if encoding.trilateration else len(builder.model.anchors)
    value_by_code = encoding.value_by_code
    if encoding.vector_norm:  # normalisation cancels the scale, so use the largest that the sum of squares allows
        scale = min(math.isqrt(INT_MAX // 2 // input_count) - 1, _MAX_UNNORMALISED_VALUE)
        value_by_code = value_by_code * scale / value_by_code.max()
    max_value = int(np.rint(value_by_code).max())
    builder.check_bound("the scan's sum of squares", input_count * max_value**2)
    is_wide = max_value > _MAX_BYTE
    builder.define_constants(
        VALUE_BY_CODE_OFFSET=builder.store_array(value_by_code, "<u2" if is_wide else "u1"),
        INPUTS_OFFSET=builder.reserve_scratch(input_count),
        VECTOR_NORM=round(encoding.vector_norm),
    )
    define_strongest_rssi_range(builder)
    variables: TemplateVariables = {
        "value_pointer": "ptr16" if is_wide else "ptr8",
        "is_normalised": bool(encoding.vector_norm),
        "is_poisson": False,
        "is_tcgrnn": encoding.trilateration is not None,
    }
    if encoding.trilateration:
        variables = trilateration.build_layout(builder, encoding.trilateration).variables | variables
        half_steps_per_q4 = builder.unit_m / 8 / encoding.position_step_m  # the kernel rounds the half step off
        variables["q4_to_half_steps"] = builder.plan_scaling("a position as an input", half_steps_per_q4, 2**18)
        return variables, _MAX_BYTE
    if encoding.vector_norm:
        return variables, min(round(encoding.vector_norm * _NORMALISATION_MARGIN), _MAX_BYTE)
    return variables, max_value
