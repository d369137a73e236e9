"""A radio map of few anchors: one RSSI code for each reference point and anchor, and lookup tables of costs.

The kernel offsets a pointer into the cost table by each reading, so one anchor's cost takes a single lookup.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ..builder import COSTS_PER_NAT, ProgramBuilder
from ..errors import RadiofixError
from ..model import filter_constants
from ..model.model_types import RESIDUALS_DB, Array, RadioMap, encode_rssi
from . import Layout, define_strongest_rssi_range
from .grid_search import GridIndex

MAX_ANCHORS = 48
_RESIDUAL_BITS = 12  # a word of a cost table is cost << 12 | residual + _RESIDUAL_BIAS, so one sum adds up both
_RESIDUAL_BIAS = 40  # the maximum of RadioMap.max_residual_codes
_EMA_BIAS = 16 * _RESIDUAL_BIAS  # the residual EMAs are in Q4
_UNIT_WEIGHT = 128  # row weights are in Q7
# RV32 instruction counts, used only to choose the early exits.
_ANCHOR_INSTRUCTIONS = 9
_EXIT_TEST_INSTRUCTIONS = 38
_ROW_INSTRUCTIONS = 50
_SIMULATED_SCAN_COUNT = 24
_MAX_SIMULATED_ROWS = 300
_MAX_EXIT_COST_RATIO = 0.85  # the exits must save this much on a full search, since they only slow a tracked fix


class RowWeights(NamedTuple):
    """Factors, one for each row, that reduce the influence of rows whose RSSI is uncertain."""

    cost: Array
    ema_variance: Array  # on the variance of the residual EMAs


def _has_row_weights(radio_map: RadioMap) -> bool:
    return bool(radio_map.uncertainty_std_db and radio_map.all_uncertainty.any())


def compute_row_weights(radio_map: RadioMap, uncertainty: Array) -> RowWeights:
    """Return the weights of rows with `uncertainty`, (rows,), rounded up to the kernel's resolution."""
    if not _has_row_weights(radio_map):
        return RowWeights(np.ones(len(uncertainty)), np.ones(len(uncertainty)))
    typical_variance_db2 = (filter_constants.RESIDUAL_EMA_TYPICAL_STDS * radio_map.noise_db) ** 2
    # The position estimate absorbs much of the map's error, so only half of its std remains in the residuals.
    map_variance_db2 = uncertainty * radio_map.uncertainty_std_db**2 / 4
    ema_weights = typical_variance_db2 / (typical_variance_db2 + map_variance_db2)
    return RowWeights(
        cost=np.ceil(radio_map.compute_cost_weights(uncertainty) * _UNIT_WEIGHT) / _UNIT_WEIGHT,
        ema_variance=np.ceil(ema_weights * _UNIT_WEIGHT) / _UNIT_WEIGHT,
    )


def compute_min_ema_divisor(anchor_count: int) -> int:
    """Return the minimum divisor of the EMAs' sum of squares. An anchor keeps its EMA for a while after it is lost."""
    return max(anchor_count // 2, 1)


def compute_stuck_inflation(anchor_count: int) -> float:
    """Return the relative increase of a fix's variance while a stuck anchor is excluded."""
    return min(filter_constants.STUCK_INFLATION_ANCHORS / anchor_count, filter_constants.MAX_VARIANCE_INFLATION)


def _estimate_survival_rates(radio_map: RadioMap) -> Array:
    """Return, for each number of anchors summed, the fraction of rows still below the cutoff on simulated scans."""
    generator = np.random.default_rng(0)
    point_count, anchor_count = radio_map.rssi_dbm.shape
    true_rows = generator.integers(point_count, size=_SIMULATED_SCAN_COUNT)
    scans_dbm = generator.normal(radio_map.rssi_dbm[true_rows], radio_map.noise_db)
    residuals_db: Array = scans_dbm[:, None] - radio_map.rssi_dbm[:: point_count // _MAX_SIMULATED_ROWS + 1]
    partial_costs: Array = np.interp(residuals_db, RESIDUALS_DB, radio_map.residual_cost_nats).cumsum(axis=2)
    max_residual_db = radio_map.max_residual_codes / 2
    residual_sums_db: Array = residuals_db.clip(-max_residual_db, max_residual_db).cumsum(axis=2)
    divisors: Array = 2 * radio_map.noise_db**2 * radio_map.temperature * np.arange(1, anchor_count + 1)
    partial_costs -= residual_sums_db**2 / divisors  # the part that a gain offset explains
    cutoffs: Array = partial_costs[..., -1].min(axis=1) + filter_constants.CUTOFF_BITS * np.log(2)
    return np.asarray((partial_costs < cutoffs[:, None, None]).mean(axis=(0, 1)))


def _choose_early_exits(radio_map: RadioMap) -> tuple[int, ...]:
    """Return up to two anchor counts after which the kernel skips a row whose partial cost exceeds the cutoff."""
    anchor_count = radio_map.rssi_dbm.shape[1]
    survival_rates = _estimate_survival_rates(radio_map)

    def estimate_row_instructions(exits: tuple[int, ...]) -> float:
        segment_rates = np.r_[1, survival_rates[[count - 1 for count in exits]]]
        segment_anchor_counts = np.diff([0, *exits, anchor_count])
        overheads = [_EXIT_TEST_INSTRUCTIONS] * len(exits) + [_ROW_INSTRUCTIONS]
        return float(segment_rates @ (_ANCHOR_INSTRUCTIONS * segment_anchor_counts + overheads))

    counts = range(4, anchor_count - 4, 2)
    candidates: list[tuple[int, ...]] = [*itertools.combinations(counts, 1), *itertools.combinations(counts, 2)]
    best = min(candidates, key=estimate_row_instructions, default=())
    return best if estimate_row_instructions(best) < _MAX_EXIT_COST_RATIO * estimate_row_instructions(()) else ()


def _build_prior_fields(builder: ProgramBuilder, radio_map: RadioMap) -> dict[str, Array]:
    """Return each row's scan-independent cost, for a full search and for a tracked one."""
    base_nats = np.r_[
        radio_map.base_cost_nats, [] if radio_map.outside_cost_nats is None else radio_map.outside_cost_nats
    ]
    prior_nats = np.zeros(len(base_nats))
    if radio_map.prior_cost_nats is not None:
        prior_nats[: len(radio_map.prior_cost_nats)] = radio_map.prior_cost_nats
    builder.check_bound("a reference point's prior cost", (base_nats + prior_nats).max() * COSTS_PER_NAT, 2**16 - 1)
    tracked_weights = builder.model.compute_tracked_prior_weights()
    tracked_nats = base_nats + np.pad(tracked_weights, (0, len(base_nats) - len(tracked_weights))) * prior_nats
    return {
        "ROW_PRIOR_COST": np.rint((base_nats + prior_nats) * COSTS_PER_NAT).astype("<u2"),
        "ROW_TRACKED_PRIOR_COST": np.rint(tracked_nats * COSTS_PER_NAT).astype("<u2"),
    }


def build_layout(builder: ProgramBuilder, radio_map: RadioMap) -> Layout:
    """Store the cost tables and the map's rows. Raises RadiofixError for more than MAX_ANCHORS anchors."""
    point_count, anchor_count = radio_map.rssi_dbm.shape
    if anchor_count > MAX_ANCHORS:
        raise RadiofixError(f"the radio map has {anchor_count} anchors; the limit is {MAX_ANCHORS}")
    codes = encode_rssi(radio_map.all_rssi_dbm)
    min_code, max_code = int(codes.min()), int(codes.max())
    missing_costs = np.rint(radio_map.missing_cost_nats[min_code : max_code + 1] * COSTS_PER_NAT)
    _store_cost_tables(builder, radio_map, missing_costs, min_code, max_code)
    _declare_adaptation(builder, radio_map)
    _declare_change_tests(builder, anchor_count)

    fields = _build_prior_fields(builder, radio_map)
    uncertainty = radio_map.all_uncertainty
    has_uncertainty = bool(builder.model.calibration.uncertainty_std_m and uncertainty[:point_count].any())
    if has_uncertainty:
        fields["ROW_UNCERTAINTY"] = np.rint(255 * uncertainty).astype("u1")
    if _has_row_weights(radio_map):
        weights = compute_row_weights(radio_map, uncertainty)
        fields["ROW_COST_WEIGHT"] = np.rint(weights.cost * _UNIT_WEIGHT).astype("u1")
        fields["ROW_EMA_WEIGHT"] = np.rint(weights.ema_variance * _UNIT_WEIGHT).astype("u1")
    fields["ROW_CODES"] = (codes - min_code).astype("u1")
    grid = GridIndex(builder, radio_map.reference_points)
    variables = grid.store_rows(fields)

    early_exits = _choose_early_exits(radio_map)
    if early_exits:
        builder.define_constants(
            STRONGEST_ROW_BY_ANCHOR_OFFSET=builder.store_array(codes[grid.row_order].argmax(axis=0), "<u2"),
            ROW_RANGES_OFFSET=builder.reserve_scratch(grid.width // 2 + 2),
        )
    if radio_map.tolerates_missing_anchors:
        builder.define_constants(MISSING_COST=missing_costs.max())
    variables |= {
        "cost_template": "estimators/radio_map.py.j2",
        "early_exits": early_exits,
        "has_row_weights": _has_row_weights(radio_map),
        "has_uncertainty": has_uncertainty,
        "has_priors": True,
        "has_outside_points": len(codes) > point_count,
        "has_doubt_flags": True,
        "inflates_radius": True,
        "flags_single_anchor": False,  # radio_map.py.j2 has its own test
        "estimator_reset_word": "_GAIN_OFFSET_COUNT",
    }
    return Layout("levels", "estimators/grid_search.py.j2", variables)


def _store_cost_tables(
    builder: ProgramBuilder, radio_map: RadioMap, missing_costs: Array, min_code: int, max_code: int
) -> None:
    """Store the cost of a reading by descending residual, and of a non-detection by the expected RSSI code."""
    anchor_count = radio_map.rssi_dbm.shape[1]
    margin = round(2 * filter_constants.RSSI_MARGIN_DB)
    residuals = np.arange(max_code + margin - min_code, min_code - margin - max_code - 1, -1)
    residual_costs = np.rint(np.interp(residuals / 2, RESIDUALS_DB, radio_map.residual_cost_nats) * COSTS_PER_NAT)
    max_cost = max(residual_costs.max(), missing_costs.max())
    builder.check_bound("the sum of a row's costs", anchor_count * (max_cost + 1) * 2**_RESIDUAL_BITS)
    biased_residuals = np.clip(residuals, -radio_map.max_residual_codes, radio_map.max_residual_codes) + _RESIDUAL_BIAS
    define_strongest_rssi_range(builder)
    builder.define_constants(
        RESIDUAL_COSTS_OFFSET=builder.store_array(residual_costs * 2**_RESIDUAL_BITS + biased_residuals, "<u4"),
        MISSING_COSTS_OFFSET=builder.store_array(missing_costs * 2**_RESIDUAL_BITS + _RESIDUAL_BIAS, "<u4"),
        COST_POINTERS_OFFSET=builder.reserve_scratch(anchor_count),
        OUTSIDE_THRESHOLD_CODE=encode_rssi(np.array([radio_map.outside_threshold_dbm]))[0],
        RELIABLE_ROW_CODE=encode_rssi(np.array([filter_constants.RELIABLE_RSSI_DBM]))[0] - min_code,
        MAX_CODE=max_code + margin,
        CODE_RANGE=max_code - min_code + 2 * margin,
        RESIDUAL_BITS=_RESIDUAL_BITS,
        RESIDUAL_MASK=2**_RESIDUAL_BITS - 1,
        RESIDUAL_BIAS=_RESIDUAL_BIAS,
    )


def _declare_change_tests(builder: ProgramBuilder, anchor_count: int) -> None:
    """Declare the tests for static scans and stuck anchors. An anchor's state is `repeat count << 8 | RSSI code`."""
    builder.reserve_state("STATIC_SCAN_COUNT")
    builder.reserve_state("PREVIOUS_READINGS", word_count=anchor_count)
    builder.define_constants(
        MIN_CHANGE_SQUARED=round(2 * filter_constants.MIN_RSSI_CHANGE_DB) ** 2,
        MAX_STATIC_SCAN_COUNT=filter_constants.STATIC_SCAN_COUNT,
        STUCK_REPEAT_COUNT_Q8=256 * filter_constants.STUCK_REPEAT_COUNT,
        STUCK_MIN_READING_COUNT=filter_constants.STUCK_MIN_READING_COUNT,
        STUCK_INFLATION_Q8=round(256 * compute_stuck_inflation(anchor_count)),
    )


def _declare_adaptation(builder: ProgramBuilder, radio_map: RadioMap) -> None:
    """Declare what the kernel estimates across scans: the gain offset, the residual EMAs and the outside evidence."""
    anchor_count = radio_map.rssi_dbm.shape[1]
    noise_codes = 2 * radio_map.noise_db
    # The gain offset that explains a residual sum u lowers the cost by u^2 / (2 noise^2 (readings + prior count)).
    reduction_q16 = COSTS_PER_NAT / (2 * noise_codes**2 * radio_map.temperature) * 2**16
    max_reduction = anchor_count * radio_map.max_residual_codes**2 * reduction_q16 / 16
    builder.check_bound("the cost reduction by a gain offset", max_reduction)
    builder.check_bound("the squared sum of the residual EMAs", (anchor_count * _EMA_BIAS) ** 2)
    typical_variance_q8 = (16 * filter_constants.RESIDUAL_EMA_TYPICAL_STDS * noise_codes) ** 2
    penalty_nats = filter_constants.GAIN_OFFSET_PENALTY_NATS / radio_map.temperature
    builder.reserve_state("GAIN_OFFSET_Q8", "GAIN_OFFSET_COUNT", "OUTSIDE_EVIDENCE", "IS_CORRECTING")
    builder.reserve_state("RESIDUAL_EMAS", word_count=anchor_count)
    builder.define_constants(
        COST_REDUCTION_Q16=round(reduction_q16),
        GAIN_OFFSET_PENALTY_COST=round(penalty_nats * COSTS_PER_NAT),
        MAX_GAIN_OFFSET_Q8=round(512 * filter_constants.MAX_GAIN_OFFSET_DB),
        GAIN_OFFSET_PRIOR_COUNT_Q4=max(round(16 * radio_map.gain_offset_prior_count), 1),
        GAIN_OFFSET_INITIAL_COUNT=filter_constants.GAIN_OFFSET_INITIAL_COUNT,
        GAIN_OFFSET_MAX_COUNT=filter_constants.GAIN_OFFSET_MAX_COUNT,
        GAIN_OFFSET_FREEZE_MS=round(1000 * filter_constants.GAIN_OFFSET_FREEZE_S),
        EMA_BIAS=_EMA_BIAS,
        EMA_TIME_CONSTANT_MS=round(1000 * filter_constants.RESIDUAL_EMA_TIME_CONSTANT_S),
        EMA_STATIONARY_WEIGHT_Q4=round(16 * filter_constants.RESIDUAL_EMA_STATIONARY_WEIGHT),
        EMA_MAX_ALPHA_Q8=256 // filter_constants.RESIDUAL_EMA_MIN_SCANS,
        EMA_DEAD_BAND_Q4=round(16 * filter_constants.RESIDUAL_EMA_DEAD_BAND_STDS * noise_codes),
        EMA_MIN_DIVISOR=compute_min_ema_divisor(anchor_count),
        EMA_TYPICAL_VARIANCE_Q8=round(typical_variance_q8),
        EMA_DOUBTFUL_VARIANCE_Q8=round((16 * filter_constants.RESIDUAL_EMA_DOUBTFUL_STDS * noise_codes) ** 2),
        EMA_VARIANCE_PER_INFLATION=max(round(typical_variance_q8 / filter_constants.VARIANCE_INFLATION_SLOPE / 256), 1),
        MAX_INFLATION_Q8=round(256 * filter_constants.MAX_VARIANCE_INFLATION),
        VARIANCE_PER_UNCERTAINTY=builder.quantise_variance(builder.model.calibration.uncertainty_std_m) // 255,
        OUTSIDE_MAX_STEP_COST=round(filter_constants.OUTSIDE_MAX_STEP_NATS * COSTS_PER_NAT),
        OUTSIDE_THRESHOLD_COST=round(filter_constants.OUTSIDE_THRESHOLD_NATS * COSTS_PER_NAT),
        OUTSIDE_MAX_COST=round(filter_constants.OUTSIDE_MAX_NATS * COSTS_PER_NAT),
    )
