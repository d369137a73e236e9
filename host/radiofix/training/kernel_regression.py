"""Nadaraya-Watson regression over the survey's scans. GRNN and TCGRNN differ only in their input encoding."""

import bisect

import numpy as np

from radiofix_codegen.generate import Program
from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Array, InputEncoding, KernelRegression

from ..tracking import float_estimators
from . import reference_points as geometry
from . import size_budget
from .data import MISSING_RSSI_DBM, FitResult, TrainingData, rank_within_groups

# The input value for each RSSI code: whole decibels above the RSSI that replaces a non-detection.
INPUT_DB_BY_CODE: Array = (RSSI_DBM_BY_CODE - MISSING_RSSI_DBM).clip(min=0).round()
MAX_SAMPLE_COUNT = 3000
EXCLUDED_SQUARED_DISTANCE = 1e12  # gives a held-out sample zero weight
_MIN_SAMPLE_COUNT = 20
_CANDIDATE_SPREADS_DB = (1, 1.5, 2.2, 3.5, 5, 7, 10, 14, 20, 30)


def _order_samples(data: TrainingData) -> Array:
    """Return scan indices in an order of which every prefix samples the reference points evenly."""
    shuffled_rows = np.random.default_rng(data.settings.seed).permutation(len(data.point_index))
    ranks = rank_within_groups(data.point_index[shuffled_rows])
    return shuffled_rows[np.argsort(ranks, kind="stable")][:MAX_SAMPLE_COUNT]


def fit_kernel_regression(data: TrainingData, encoding: InputEncoding, bounds_m: Array, max_bytes: int) -> FitResult:
    """Fit a Gaussian kernel regression to as many scans as fit in `max_bytes`, and cross-validate its spread."""
    rows = _order_samples(data)
    inputs = float_estimators.encode_inputs(encoding, data.rssi_dbm[rows], bounds_m)
    fingerprints = inputs.round().astype(np.uint8)

    def build_estimator(sample_count: int, spread_db: float = 1.0) -> KernelRegression:
        positions = geometry.select_rows(data.positions, rows[:sample_count])
        return KernelRegression(positions, encoding, fingerprints[:sample_count], 0.5 / spread_db**2)

    def generate_draft(sample_count: int) -> Program:
        return size_budget.generate_draft(data, build_estimator(sample_count), bounds_m, uses_motion_prior=False)

    sample_count = len(rows)
    full_program = generate_draft(sample_count)
    max_table_bytes = size_budget.compute_max_table_bytes(data, full_program, max_bytes)
    if len(full_program.table) > max_table_bytes:
        counts = range(1, sample_count)
        max_count = bisect.bisect(counts, max_table_bytes, key=lambda count: len(generate_draft(count).table))
        sample_count = max(max_count, min(_MIN_SAMPLE_COUNT, sample_count))

    validation_inputs = float_estimators.encode_inputs(encoding, data.validation_dbm, bounds_m)
    squared_distances = float_estimators.compute_squared_distances(validation_inputs, fingerprints[:sample_count])
    scan_fold = data.point_fold[data.point_index]
    is_same_fold = scan_fold[data.validation_rows, None] == scan_fold[rows[:sample_count]]
    squared_distances[is_same_fold] = EXCLUDED_SQUARED_DISTANCE
    held_out = {}
    for spread_db in [data.settings.spread_db] if data.settings.spread_db else _CANDIDATE_SPREADS_DB:
        estimator = build_estimator(sample_count, spread_db)
        costs = squared_distances * estimator.gamma
        held_out[spread_db] = float_estimators.estimate_from_costs(costs, estimator.reference_points)
    best_db = min(held_out, key=lambda spread_db: data.compute_loss_m(held_out[spread_db]))
    description = f"a spread of {best_db:g} dB over {sample_count:,} of the survey's scans"
    return FitResult(build_estimator(sample_count, best_db), bounds_m, held_out[best_db], description)
