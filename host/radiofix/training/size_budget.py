"""Measures a model's size in bytes, also before it has been calibrated."""

from radiofix_codegen.generate import Program, generate_program
from radiofix_codegen.model.model_types import Array, Calibration, Estimator, FilterSettings, Model, RadioMap
from radiofix_codegen.mpy import ARCHITECTURES, compile_mpy

from ..errors import RadiofixError
from ..site.boards import Board
from ..site.memory_budget import compute_model_capacity_bytes, compute_ram_bytes
from ..tracking.float_estimators import PositionEstimates
from .data import TrainingData

DEFAULT_MAX_BYTES = 48 * 1024
MARGIN_BYTES = 200  # calibration changes the kernel's constants, and so its length


def check_size(size_bytes: int, max_bytes: int) -> None:
    """Raise RadiofixError if `size_bytes`, the size of the smallest model that a method can make, is too large."""
    if size_bytes > max_bytes:
        raise RadiofixError(
            f"the smallest model of this method takes {size_bytes:,} bytes, and the limit is {max_bytes:,}; "
            "raise --max-bytes"
        )


def resolve_max_bytes(max_bytes: int | None) -> int:
    """Return `max_bytes`, or the default for None. Raises RadiofixError unless it is a positive integer."""
    if max_bytes is not None and not (isinstance(max_bytes, int) and max_bytes > 0):
        raise RadiofixError(f"--max-bytes must be a positive number of bytes, not {max_bytes!r}")
    return max_bytes or DEFAULT_MAX_BYTES


def compute_bundle_bytes(program: Program) -> int:
    """Return the size of the table plus that of the compiled kernel, on the architecture where it is largest."""
    kernel_bytes = max(len(compile_mpy(program.source, architecture)) for architecture in ARCHITECTURES)
    return len(program.table) + kernel_bytes


def generate_draft(
    data: TrainingData,
    estimator: Estimator,
    bounds_m: Array,
    *,
    uses_motion_prior: bool,
    anchor_mask: Array | None = None,
) -> Program:
    """Return the program of `estimator` with a placeholder calibration, which is only good for measuring its size."""
    is_radio_map = isinstance(estimator, RadioMap)
    calibration = Calibration(
        error_m=data.spacing_m,
        bandwidth_m=data.spacing_m / 2,
        radius_scale=2.0,
        map_std_m=1.0,
        stationary_std_m=1.0,
        excess_cost_std_m=0.0 if is_radio_map else data.spacing_m,
        uncertainty_std_m=data.spacing_m if is_radio_map else 0.0,
    )
    filter_settings = FilterSettings("adaptive" if uses_motion_prior else "kalman")
    names = data.get_anchor_names(anchor_mask)
    model = Model("draft", names, data.floors, bounds_m, estimator, calibration, filter_settings, uses_motion_prior)
    return generate_program(model)


def describe_excess(draft: Program, max_bytes: int | None, board: Board | None) -> str:
    """Return how `draft` exceeds `max_bytes` or the RAM of `board`, as a predicate, or "" if it fits."""
    if max_bytes and (size_bytes := compute_bundle_bytes(draft) + MARGIN_BYTES) > max_bytes:
        return f"takes {size_bytes:,} bytes, and max_bytes is {max_bytes:,}"
    if board:
        ram_bytes = compute_ram_bytes(draft, compile_mpy(draft.source, board.march)) + MARGIN_BYTES
        if ram_bytes > (capacity_bytes := compute_model_capacity_bytes(board)):
            return f"needs {ram_bytes:,} bytes of RAM, and {board.name} has {capacity_bytes:,}"
    return ""


def compute_max_table_bytes(data: TrainingData, program: Program, max_bytes: int) -> int:
    """Return the largest table that fits in `max_bytes` beside the kernel of `program`, and in `max_table_bytes`."""
    kernel_bytes = compute_bundle_bytes(program) - len(program.table)
    available_bytes = max_bytes - kernel_bytes - MARGIN_BYTES
    return min(available_bytes, data.settings.max_table_bytes or available_bytes)


def describe_size_penalty(data: TrainingData, limited: PositionEstimates, unlimited: PositionEstimates) -> str:
    """Return a sentence that compares the mean errors of held-out estimates with and without the size limit."""
    penalty_m = data.compute_errors_m(limited).mean() - data.compute_errors_m(unlimited).mean()
    return f"The size limit adds {max(penalty_m, 0):.2f} m to the mean error"
