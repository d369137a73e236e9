"""Generates the integer table and the Viper kernel source for a floating-point model."""

import keyword
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any
from zlib import crc32

import jinja2
import numpy as np

from radiofix_node.positioning import kernel_runner
from radiofix_node.positioning.model_table import Table

from .builder import ProgramBuilder
from .errors import RadiofixError
from .filters import NodeFilter, adaptive, kalman, none
from .layouts import Layout, kernel_regression, network, radio_map, trilateration
from .model import filter_constants, model_types
from .model.model_types import Model

NODE_FILTERS = {
    "adaptive": NodeFilter(adaptive.declare_filter, adaptive.AdaptiveFilter),
    "kalman": NodeFilter(kalman.declare_filter, kalman.KalmanFilter),
    "none": NodeFilter(none.declare_filter, none.PassThroughFilter),
}
_LAYOUT_BUILDERS: dict[type, Callable[[ProgramBuilder, Any], Layout]] = {
    model_types.RadioMap: radio_map.build_layout,
    model_types.KernelRegression: kernel_regression.build_layout,
    model_types.Network: network.build_layout,
    model_types.Trilateration: trilateration.build_layout,
}
_RESERVED_WORDS = frozenset((*keyword.kwlist, "int", "ptr8", "ptr16", "ptr32"))
_HOUR_MS = 3_600_000
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class Program:
    """A model's table, and the source of the kernel that reads it."""

    table: bytes
    source: str
    layout: str
    bounds: dict[str, int]  # the proven maximum of each sum that depends on the table
    odometry_source: str = ""  # of the odometry kernel; only `generate_odometry_program` sets it
    odometry_word_count: int = 0  # the words that it appends to the state

    @property
    def state_bytes(self) -> int:
        """The size of the kernel's state buffer."""
        return 4 * (Table(self.table).state_words + self.odometry_word_count)

    @property
    def scan_bytes(self) -> int:
        """The size of a scan buffer that holds every anchor, in whole words."""
        return 4 + 4 * Table(self.table).anchor_count


def can_run_on_node(model: Model) -> bool:
    """Return whether a kernel exists for both the model's estimator and its filter."""
    return type(model.estimator) in _LAYOUT_BUILDERS and model.filter.kind in NODE_FILTERS


def has_correlated_error(model: Model) -> bool:
    """Return whether the filter adds the error that consecutive scans have in common to its measurement noise."""
    return model.uses_motion_prior and model.filter.kind == "adaptive"


def get_floor_time_constant_s(model: Model) -> float:
    """Return the time constant of the moving average that selects the floor, or a room classifier's room."""
    return filter_constants.ROOM_TIME_CONSTANT_S if model.is_room_classifier else filter_constants.FLOOR_TIME_CONSTANT_S


def flags_single_anchor(model: Model) -> bool:
    """Return whether a scan of one anchor can make a fix `doubtful`, since one RSSI leaves a circle of positions.

    A radio map decides that for each fix, by whether it expects another anchor there. Any other model decides it for
    the site, by whether its survey has such scans. One anchor may well identify a room.
    """
    if model.is_room_classifier or len(model.anchors) == 1:
        return False
    if isinstance(model.estimator, model_types.RadioMap) or not model.survey:
        return True
    detected_counts = np.isfinite(model.survey.rssi_dbm).sum(axis=1)
    return bool((detected_counts == 1).mean() < filter_constants.SPARSE_SITE_FRACTION)


def generate_program(model: Model) -> Program:
    """Generate the table and the kernel. The source contains only numbers from the model; names go into the table.

    Raises RadiofixError if the model runs only on the host, or if its arithmetic could overflow 32 bits.
    """
    builder, layout = declare_kernel(model)
    source = render_source(builder, layout, "step.py.j2")
    # The model id is the table's CRC. With this word in the table, it identifies the kernel too.
    builder.store_array(np.array([compute_code_checksum(source)], "<u4"))
    table = builder.build_table()
    return Program(table, f"{source}\n\nMODEL_ID = {Table(table).model_id}\n", layout.name, builder.bounds)


def declare_kernel(model: Model) -> tuple[ProgramBuilder, Layout]:
    """Declare the table, the state and the constants of every stage. Raises as `generate_program` does."""
    if not can_run_on_node(model):
        has_layout = type(model.estimator) in _LAYOUT_BUILDERS
        component = f"filter {model.filter.kind}" if has_layout else f"method {model.method}"
        raise RadiofixError(f"{component} runs only on the host; train with the defaults for a tag")
    builder = ProgramBuilder(model)
    _declare_step(builder)
    _declare_report(builder)
    _declare_floor_selection(builder)
    NODE_FILTERS[model.filter.kind].declare(builder)
    layout = _LAYOUT_BUILDERS[type(model.estimator)](builder, model.estimator)
    builder.define_constants(SCRATCH_OFFSET=4 * builder.persistent_words)
    return builder, layout


def compute_code_checksum(source: str) -> int:
    """Return a CRC-32 of kernel source that ignores comments, blank lines and the spelling of identifiers."""
    indices: dict[str, int] = {}

    def replace_identifier(match: re.Match[str]) -> str:
        word = match[0]
        return word if word in _RESERVED_WORDS else f"${indices.setdefault(word, len(indices))}"

    lines = (line.partition("#")[0].rstrip() for line in source.splitlines())
    code = "\n".join(filter(None, lines))
    return crc32(re.sub(r"\b[A-Za-z_]\w*", replace_identifier, code).encode())


@cache
def get_template_environment() -> jinja2.Environment:
    """Return the environment of templates/, in which a line that starts with `%` is a statement."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        line_statement_prefix="%",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )


def render_source(builder: ProgramBuilder, layout: Layout, template: str) -> str:
    """Render the `step` function of `template`, preceded by the constants that it uses."""
    model = builder.model
    defaults = {
        "anchor_count": len(model.anchors),
        "floor_count": len(model.floors),
        "is_room_classifier": model.is_room_classifier and len(model.floors) > 1,
        "has_z": model.has_z,
        "uses_motion_prior": model.uses_motion_prior,
        "has_correlated_error": has_correlated_error(model),
        "adapts_to_map": True,
        "inflates_radius": False,
        "is_tempered": False,
        "has_doubt_flags": flags_single_anchor(model),
        "flags_single_anchor": flags_single_anchor(model),
        "estimator_template": layout.template,
        "filter_template": f"filters/{model.filter.kind}.py.j2",
    }
    environment = get_template_environment()
    body = environment.get_template(template).render(defaults | layout.variables)
    body = re.sub(r"\n\s*\n(\s*\n)+", "\n\n", body)
    used_names = set(re.findall(r"\b_[A-Z]\w*", re.sub("#.*", "", body)))
    constants = {name: value for name, value in builder.constants.items() if name in used_names}
    header = environment.get_template("header.py.j2").render(constants=constants, unit_mm=1000 * builder.unit_m)
    return f"{header}\n\n{body.strip()}\n"


def _declare_step(builder: ProgramBuilder) -> None:
    """Declare the state and the constants that all stages share.

    Variances are clamped to 26 bits and speeds to 19, so the filters' sums cannot overflow for any table.
    """
    model = builder.model
    builder.reserve_state("IS_TRACKING", "X", "Y", "PXX")
    upper_bounds = builder.quantise_positions(model.bounds_m[1])
    for axis, origin_cm, upper_bound in zip("XYZ", builder.origin_cm, upper_bounds, strict=True):
        builder.define_constants(**{f"ORIGIN_{axis}_CM": origin_cm, f"MAX_{axis}_Q4": upper_bound << 4})
    builder.define_constants(
        OK=kernel_runner.OK,
        COASTING=kernel_runner.COASTING,
        DOUBTFUL=kernel_runner.DOUBTFUL,
        UNKNOWN=kernel_runner.UNKNOWN,
        OUTSIDE=kernel_runner.OUTSIDE,
        X_CM=kernel_runner.X_CM,
        Y_CM=kernel_runner.Y_CM,
        Z_CM=kernel_runner.Z_CM,
        FLOOR=kernel_runner.FLOOR,
        RADIUS_CM=kernel_runner.RADIUS_CM,
        STATIONARY_MS=kernel_runner.STATIONARY_MS,
        ANCHOR_COUNT=len(model.anchors),
        UNIT_Q4_CM=builder.unit_q4_cm,
        HOUR_MS=_HOUR_MS,
        SECONDS_PER_MS_Q22=round(2**22 / 1000),
        TRACK_LOSS_VARIANCE=builder.quantise_variance(model.track_loss_std_m),
        BANDWIDTH_VARIANCE=max(builder.quantise_variance(model.calibration.bandwidth_m), 1),
    )


def _declare_report(builder: ProgramBuilder) -> None:
    """Declare the state and the constants of report.py.j2: the radius and the stationarity test."""
    calibration = builder.model.calibration
    builder.check_bound("the radius", calibration.radius_scale * 256 * 2**15)
    builder.reserve_state("POSITION_STD", "STATIONARY_X", "STATIONARY_Y", "RECENT_X", "RECENT_Y")
    tolerances = {"FIX": filter_constants.FIX_TOLERANCE, "RECENT": filter_constants.RECENT_MEAN_TOLERANCE}
    for prefix, tolerance in tolerances.items():
        constants = {
            f"{prefix}_TOLERANCE_RADII_Q8": round(256 * tolerance.radii),
            f"{prefix}_TOLERANCE_LENGTH": round(tolerance.length_m / builder.unit_m),
            f"{prefix}_TOLERANCE_MAX_LENGTH_RADII_Q8": round(256 * tolerance.max_length_radii),
        }
        builder.define_constants(**constants)
    initial_std = round(0.6 * calibration.error_m / builder.unit_m)  # only the first guess of a square root
    builder.define_constants(
        DAY_MS=_DAY_MS,
        MAP_VARIANCE=builder.quantise_variance(calibration.map_std_m),
        STATIONARY_VARIANCE=builder.quantise_variance(calibration.stationary_std_m),
        TRACKED_VARIANCE_REDUCTION_Q8=round(256 * (1 - builder.model.tracked_variance_factor)),
        INITIAL_POSITION_STD=min(max(initial_std, 16), 8192),
        RADIUS_SCALE_Q8=round(256 * calibration.radius_scale),
        STATIONARY_AFTER_MS=round(1000 * filter_constants.STATIONARY_AFTER_S),
        STATIONARY_TIME_CONSTANT_MS=round(1000 * filter_constants.STATIONARY_MEAN_TIME_CONSTANT_S),
        RECENT_TIME_CONSTANT_MS=round(1000 * filter_constants.RECENT_MEAN_TIME_CONSTANT_S),
        STATIONARY_HYSTERESIS_RADII_Q8=round(256 * filter_constants.STATIONARY_HYSTERESIS_RADII),
        INTERVAL_TOLERANCE_SHIFT=round(math.log2(1000 / 256 / filter_constants.INTERVAL_TOLERANCE_RADII_PER_S)),
        MAX_INTERVAL_TOLERANCE_RADII_Q8=round(256 * filter_constants.MAX_INTERVAL_TOLERANCE_RADII),
    )


def _declare_floor_selection(builder: ProgramBuilder) -> None:
    """Declare the state and the constants of floor.py.j2. A model of one floor needs only that floor's number."""
    floors = np.array(builder.model.floors)
    builder.define_constants(FIRST_FLOOR=floors[0])
    if len(floors) == 1:
        return
    builder.reserve_state("FLOOR_INDEX")
    builder.reserve_state("FLOOR_PROBABILITIES", word_count=len(floors))
    builder.define_constants(
        FLOOR_COUNT=len(floors),
        FLOOR_NUMBERS_OFFSET=builder.store_array(floors - floors[0], "<u2"),
        FLOOR_WEIGHTS_OFFSET=builder.reserve_scratch(len(floors)),
        FLOOR_TIME_CONSTANT_MS=round(1000 * get_floor_time_constant_s(builder.model)),
        MIN_FLOOR_STEP_MS=round(1000 * filter_constants.MIN_FLOOR_STEP_S),
    )
    if not builder.model.is_room_classifier:
        builder.define_constants(FLOOR_HYSTERESIS_Q12=round(4096 * filter_constants.FLOOR_HYSTERESIS))
        return
    builder.reserve_state("TIME_UNTIL_RESIDENT_MS")
    builder.define_constants(
        ROOM_HYSTERESIS_Q12=round(4096 * filter_constants.ROOM_HYSTERESIS),
        RESIDENT_HYSTERESIS_Q12=round(4096 * filter_constants.RESIDENT_HYSTERESIS),
        RESIDENT_AFTER_MS=round(1000 * filter_constants.RESIDENT_AFTER_S),
        ROOM_RESET_INTERVAL_MS=round(1000 * filter_constants.ROOM_RESET_INTERVAL_S),
    )
