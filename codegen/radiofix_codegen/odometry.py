"""Generates the odometry kernel: a second Viper function, which fuses a tag's own motion with its scans.

It reads the model's table and runs after the model's kernel, so a tag without odometry never loads it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from radiofix_node.positioning import kernel_runner, odometry
from radiofix_node.positioning.model_table import Table

from .builder import MAX_LENGTH_UNITS, MAX_VARIANCE, ProgramBuilder
from .generate import Program, declare_kernel, generate_program, render_source
from .model import filter_constants, odometry_constants
from .model.model_types import Model

# The variables that hold the filter. Each is saved in a word of its own, with the bias added.
_FILTER_VARIABLES = (
    "x",
    "y",
    "rotation_x",
    "rotation_y",
    "lever_x",
    "lever_y",
    "position_variance",
    "rotation_variance",
)
_OTHER_WORDS = (
    "IS_FUSING",
    "RECOVERY_MM",
    "COASTING_MS",
    "UNAIDED_RADIUS",
    "DISAGREEMENT_X",
    "DISAGREEMENT_Y",
    "BASELINE_X",
    "BASELINE_Y",
)
_ROTATION_VARIANCE_SCALE = 2**22
_MIN_ROTATION_VARIANCE_Q22 = 256  # the kernel drops six bits of it in a product


class OdometryScales(NamedTuple):
    """The odometry filter's settings that follow from a model's expected error."""

    measurement_variance_m2: float
    correlation_length_m: float
    baseline_length_m: float
    recovery_distance_m: float


def supports_odometry(model: Model) -> bool:
    """Return whether odometry can improve the model's fixes: they must have a position, and be filtered."""
    return not model.is_room_classifier and model.filter.kind != "none"


def compute_scales(model: Model) -> OdometryScales:
    """Return the settings for `model`. Without a motion prior, a measurement's variance is the whole bandwidth's."""
    error_m = model.calibration.surveyed_error_m
    bandwidth_fraction = odometry_constants.BANDWIDTH_VARIANCE_FRACTION if model.uses_motion_prior else 1.0
    correlated_variance_m2 = (odometry_constants.MEASUREMENT_STD_ERRORS * error_m) ** 2
    return OdometryScales(
        measurement_variance_m2=correlated_variance_m2 + bandwidth_fraction * model.calibration.bandwidth_m**2,
        correlation_length_m=odometry_constants.CORRELATION_LENGTH_ERRORS * error_m,
        baseline_length_m=odometry_constants.BASELINE_LENGTH_ERRORS * error_m,
        recovery_distance_m=odometry_constants.RECOVERY_DISTANCE_ERRORS * error_m,
    )


def widen_gate(model: Model) -> Model:
    """Return `model` with the validation gate of the odometry filter's measurement. Its table is unchanged."""
    gate_variances = max(model.filter.gate_variances, odometry_constants.GATE_VARIANCES)
    return replace(model, filter=replace(model.filter, gate_variances=gate_variances))


def generate_odometry_program(model: Model) -> Program:
    """Return the result of `generate_program`, with the odometry kernel if the model `supports_odometry`."""
    program = generate_program(model)
    if not supports_odometry(model):
        return program
    builder, layout = declare_kernel(widen_gate(model))
    table = Table(program.table)
    persistent_word_count = _declare_words(builder, table)
    _declare_prediction(builder)
    _declare_measurement_and_report(builder)
    variables = {"filter_variables": _FILTER_VARIABLES, "adapts_to_map": False}
    source = render_source(builder, replace(layout, variables=layout.variables | variables), "odometry.py.j2")
    word_count = persistent_word_count + table.persistent_words - kernel_runner.FIX_WORDS
    source += f"\n\nMODEL_ID = {table.model_id}\nWORD_COUNT = {word_count}\n"
    source += f"PERSISTENT_WORD_COUNT = {persistent_word_count}\n"
    return replace(program, odometry_source=source, odometry_word_count=word_count)


def _declare_words(builder: ProgramBuilder, table: Table) -> int:
    """Declare the words that follow the model's state, and return the count of those that persist between fixes.

    They are the firmware's interface, the filter, and a backup of the model's persistent words.
    """
    names = [f"ODOMETRY_{name.upper()}" for name in _FILTER_VARIABLES] + list(_OTHER_WORDS)
    builder.define_constants(**{name: index for index, name in enumerate(names, odometry.INTERFACE_WORD_COUNT)})
    persistent_word_count = odometry.INTERFACE_WORD_COUNT + len(names)
    builder.define_constants(
        ODOMETRY_OFFSET=4 * table.state_words,
        BACKUP=persistent_word_count - kernel_runner.FIX_WORDS,
        PERSISTENT_WORDS=table.persistent_words,
        FIX_WORDS=kernel_runner.FIX_WORDS,
        BIAS=odometry.BIAS,
        KIND=odometry.KIND,
        INPUT_X_MM=odometry.INPUT_X_MM,
        INPUT_Y_MM=odometry.INPUT_Y_MM,
        UNAIDED_STATUS=odometry.UNAIDED_STATUS,
        USAGE=odometry.USAGE,
        HEADING_X=odometry.HEADING_X,
        HEADING_Y=odometry.HEADING_Y,
        DISPLACEMENT=odometry.DISPLACEMENT,
        DISTANCE=odometry.DISTANCE,
        UNUSED=odometry.UNUSED,
        USED=odometry.USED,
        IGNORED=odometry.IGNORED,
    )
    return persistent_word_count


def _declare_prediction(builder: ProgramBuilder) -> None:
    """Declare the constants of the prediction. A rate in Q15 is the amount for 2^15 ms or mm."""

    def quantise_position_rate(variance_m2: float) -> int:
        return min(round(variance_m2 / 1000 * 2**15 / builder.unit_m**2), MAX_VARIANCE)

    def quantise_rotation_rate(variance: float) -> int:
        return round(variance / 1000 * 2**15 * _ROTATION_VARIANCE_SCALE)

    direction_time_ms = round(1000 * odometry_constants.DIRECTION_TIME_S)
    builder.define_constants(
        MAX_GAP_MS=round(1000 * filter_constants.MAX_GAP_S),
        MAX_STEP_MS=round(1000 * odometry_constants.MAX_STEP_S),
        MAX_STEP_MM=round(1000 * odometry_constants.MAX_STEP_M),
        SPAN_MM=min(int(1000 * builder.unit_m * MAX_LENGTH_UNITS), odometry.MAX_TOTAL_MM),
        MAX_LEVER_Q4=MAX_LENGTH_UNITS << 4,
        UNKNOWN_SPEED_Q8=round(256 * odometry_constants.UNKNOWN_SPEED_M_S),
        MS_PER_MOVING_MM=round(1 / odometry_constants.MIN_MOVING_SPEED_M_S),
        PARKED_TIME_SHIFT=round(-math.log2(odometry_constants.PARKED_TIME_FRACTION)),
        POSITION_NOISE_PER_MS_Q15=quantise_position_rate(odometry_constants.POSITION_NOISE_M2_S),
        POSITION_NOISE_PER_MM_Q15=quantise_position_rate(odometry_constants.POSITION_NOISE_M2_M),
        ROTATION_NOISE_PER_MS_Q37=quantise_rotation_rate(odometry_constants.ROTATION_NOISE_PER_S),
        ROTATION_NOISE_PER_MM_Q37=quantise_rotation_rate(odometry_constants.ROTATION_NOISE_PER_M),
        INITIAL_ROTATION_VARIANCE=round(_ROTATION_VARIANCE_SCALE * odometry_constants.INITIAL_ROTATION_VARIANCE),
        MIN_ROTATION_VARIANCE=_MIN_ROTATION_VARIANCE_Q22,
        INITIAL_POSITION_STD_RADII=odometry_constants.INITIAL_POSITION_STD_RADII,
        DIRECTION_TIME_MS=direction_time_ms,
        MIN_DISTANCE_STEP_MS=round(1000 * odometry_constants.MIN_DISTANCE_STEP_S),
        DISTANCE_VARIANCE_MS_Q8=round(256 * odometry_constants.DISTANCE_VARIANCE_FRACTION * direction_time_ms),
    )


def _declare_measurement_and_report(builder: ProgramBuilder) -> None:
    """Declare the constants of the update, the fault detection and the reported fix."""
    scales = compute_scales(builder.model)
    map_error_stds = odometry_constants.MAP_ERROR_RADII / builder.model.calibration.radius_scale
    builder.define_constants(
        MEASUREMENT_VARIANCE=max(builder.quantise_variance(scales.measurement_variance_m2**0.5), 1),
        CORRELATION_LENGTH_MM=math.ceil(1000 * scales.correlation_length_m) or 1,
        CORRELATION_TIME_MS=round(1000 * odometry_constants.CORRELATION_TIME_S),
        BASELINE_LENGTH_MM=math.ceil(1000 * scales.baseline_length_m) or 1,
        RECOVERY_DISTANCE_MM=math.ceil(1000 * scales.recovery_distance_m) or 1,
        TYPICAL_SCALE_Q15=round(2**15 * odometry_constants.TYPICAL_SCALE),
        SCALE_VARIANCE=round(_ROTATION_VARIANCE_SCALE * odometry_constants.SCALE_VARIANCE),
        KNOWN_HEADING_VARIANCES=odometry_constants.KNOWN_HEADING_VARIANCES,
        DISAGREEMENT_TIME_CONSTANT_MS=round(1000 * odometry_constants.DISAGREEMENT_TIME_CONSTANT_S),
        MAX_DISAGREEMENT_RADII_Q8=round(256 * odometry_constants.MAX_DISAGREEMENT_RADII),
        MAX_STATIONARY_DISAGREEMENT_RADII_Q8=round(256 * odometry_constants.MAX_STATIONARY_DISAGREEMENT_RADII),
        MIN_SQUARED_SCALE=round(_ROTATION_VARIANCE_SCALE * odometry_constants.MIN_SQUARED_SCALE),
        MAX_SQUARED_SCALE=round(_ROTATION_VARIANCE_SCALE * odometry_constants.MAX_SQUARED_SCALE),
        SCALE_FAULT_VARIANCES=odometry_constants.SCALE_FAULT_VARIANCES,
        UNAIDED_WEIGHT_Q8=round(256 * odometry_constants.UNAIDED_WEIGHT),
        DISTANCE_UNAIDED_WEIGHT_Q8=round(256 * odometry_constants.DISTANCE_UNAIDED_WEIGHT),
        MAP_ERROR_STDS_PER_RADIUS_Q8=builder.check_bound("the map's error", 256 * map_error_stds, 2**17),
    )
