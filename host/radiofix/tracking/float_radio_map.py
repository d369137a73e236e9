"""The floating-point reference of the kernel's adaptation to a radio map (estimators/radio_map.py.j2)."""

import math
from typing import NamedTuple

import numpy as np

from radiofix_codegen.layouts.radio_map import compute_min_ema_divisor, compute_row_weights
from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Array, RadioMap

from . import float_estimators


class MapMismatch(NamedTuple):
    """The effect on a fix of residual EMAs that differ between the anchors."""

    inflation: float  # the fix's variance is multiplied by 1 + inflation
    is_doubtful: bool


class ChangeDetector:
    """Compares a track's consecutive scans, to find static scans and anchors that repeat one RSSI while others vary."""

    def __init__(self, anchor_count: int) -> None:
        self._previous_dbm: Array = np.full(anchor_count, RSSI_DBM_BY_CODE[0])
        self._repeat_counts: Array = np.zeros(anchor_count, int)
        self._static_scan_count = 0

    @property
    def is_static(self) -> bool:
        """Whether few readings changed in each of the last STATIC_SCAN_COUNT scans."""
        return self._static_scan_count >= filter_constants.STATIC_SCAN_COUNT

    def find_stuck_anchors(self, rssi_dbm: Array) -> Array:
        """Record a scan, (anchors,) with NaN for a non-detection, and return the indices of the anchors to exclude."""
        is_detected = np.isfinite(rssi_dbm)
        reading_count = int(is_detected.sum())
        changes_db: Array = np.abs(rssi_dbm - self._previous_dbm)
        self._repeat_counts[changes_db > 0] = 0
        self._repeat_counts[changes_db == 0] += self._static_scan_count == 0
        self._previous_dbm[is_detected] = rssi_dbm[is_detected]
        changed_count = int((changes_db >= filter_constants.MIN_RSSI_CHANGE_DB).sum())
        self._static_scan_count = 0 if 2 * changed_count >= reading_count else self._static_scan_count + 1
        stuck_anchors = np.flatnonzero(is_detected & (self._repeat_counts >= filter_constants.STUCK_REPEAT_COUNT))
        return stuck_anchors[: max(reading_count - filter_constants.STUCK_MIN_READING_COUNT, 0)]


class RadioMapState:
    """The estimates that one track accumulates: the gain offset, the anchors' residual EMAs and the outside evidence.

    `rssi_dbm` is one scan, (anchors,), with NaN for a non-detection. Values are rounded where the kernel rounds them.
    """

    def __init__(self, radio_map: RadioMap) -> None:
        self.radio_map = radio_map
        self.change_detector = ChangeDetector(radio_map.rssi_dbm.shape[1])
        self._gain_offset_db = 0.0
        self._gain_offset_count = filter_constants.GAIN_OFFSET_INITIAL_COUNT
        self._residual_emas_db: Array = np.zeros(radio_map.rssi_dbm.shape[1])
        self._is_correcting = False
        self._outside_evidence_nats = filter_constants.OUTSIDE_THRESHOLD_NATS
        self._outside_cost_nats = math.inf

    @property
    def _applied_offset_db(self) -> float:
        """The gain offset, rounded to whole RSSI codes."""
        return math.floor(2 * self._gain_offset_db + 0.5) / 2

    def _correct_rssi(self, rssi_dbm: Array) -> Array:
        """Subtract the gain offset and, while correcting, the part of each residual EMA beyond the dead band."""
        dead_band_db = filter_constants.RESIDUAL_EMA_DEAD_BAND_STDS * self.radio_map.noise_db
        excess_db: Array = self._residual_emas_db - np.clip(self._residual_emas_db, -dead_band_db, dead_band_db)
        corrections_db: Array = np.trunc(2 * excess_db * self._is_correcting) / 2
        return np.asarray(rssi_dbm - self._applied_offset_db - corrections_db)

    def compute_costs(self, rssi_dbm: Array, prior_weight: Array | float) -> Array:
        """Return the cost at each reference point, and store the minimum cost outside the site."""
        point_count = len(self.radio_map.rssi_dbm)
        corrected_dbm = self._correct_rssi(rssi_dbm)[None]
        costs = float_estimators.compute_radio_map_costs(self.radio_map, corrected_dbm, prior_weight, outside=True)[0]
        threshold_dbm = round(2 * self.radio_map.outside_threshold_dbm) / 2
        is_weak = np.nanmax(rssi_dbm) - self._applied_offset_db < threshold_dbm
        self._outside_cost_nats = max(costs[point_count:].min(initial=np.inf), 0) if is_weak else math.inf
        return np.asarray(costs[:point_count])

    def update_outside_evidence(self, inside_cost_nats: float, is_below_range: bool) -> bool:
        """Add the last scan's log-likelihood ratio to the evidence, and return whether the tag is outside.

        `is_below_range` says that the scan's strongest RSSI is weaker than anywhere inside.
        """
        max_step_nats = filter_constants.OUTSIDE_MAX_STEP_NATS
        if is_below_range and self.radio_map.outside_rssi_dbm is not None:
            step_nats = max_step_nats
        else:
            step_nats = min(max(inside_cost_nats - self._outside_cost_nats, -max_step_nats), max_step_nats)
        evidence_nats = max(self._outside_evidence_nats + step_nats, 0.0)
        self._outside_evidence_nats = min(evidence_nats, filter_constants.OUTSIDE_MAX_NATS)
        return bool(self._outside_evidence_nats > filter_constants.OUTSIDE_THRESHOLD_NATS)

    def expects_missing_anchor(self, rssi_dbm: Array, point_index: int) -> bool:
        """Return whether an anchor that the scan did not detect is in range of that reference point."""
        expected_dbm = self.radio_map.rssi_dbm[point_index] + self._applied_offset_db
        return bool((expected_dbm[np.isnan(rssi_dbm)] >= filter_constants.RELIABLE_RSSI_DBM).any())

    def adapt(self, rssi_dbm: Array, point_index: int, dt_s: float, is_ok: bool, stationary_s: float) -> MapMismatch:
        """Update the residual EMAs and the gain offset from the residuals at the best point.

        The gain offset is updated only if the fix `is_ok`, and `stationary_s` is below GAIN_OFFSET_FREEZE_S.
        """
        is_stationary = stationary_s >= filter_constants.STATIONARY_AFTER_S
        reading_count = int(np.isfinite(rssi_dbm).sum())
        max_residual_db = self.radio_map.max_residual_codes / 2
        residuals_db: Array = self._correct_rssi(rssi_dbm) - self.radio_map.rssi_dbm[point_index]
        residuals_db = np.nan_to_num(np.clip(residuals_db, -max_residual_db, max_residual_db))
        alpha = dt_s / (dt_s + filter_constants.RESIDUAL_EMA_TIME_CONSTANT_S)
        alpha = math.floor(256 * min(alpha, 1 / filter_constants.RESIDUAL_EMA_MIN_SCANS)) / 256
        residual_weight = filter_constants.RESIDUAL_EMA_STATIONARY_WEIGHT if is_stationary else 1.0
        self._residual_emas_db += alpha * (residuals_db * residual_weight - self._residual_emas_db)
        if is_ok and stationary_s < filter_constants.GAIN_OFFSET_FREEZE_S:
            self._update_gain_offset(float(residuals_db.sum()), reading_count)
        return self._assess_mismatch(point_index, reading_count)

    def _update_gain_offset(self, residual_sum_db: float, reading_count: int) -> None:
        """Update the running mean. Half of the readings count, since the position absorbs part of the residuals."""
        unexplained_db = residual_sum_db + (self._applied_offset_db - self._gain_offset_db) * reading_count
        offset_db = self._gain_offset_db + unexplained_db / (reading_count + self._gain_offset_count)
        max_offset_db = filter_constants.MAX_GAIN_OFFSET_DB
        self._gain_offset_db = min(max(offset_db, -max_offset_db), max_offset_db)
        count = self._gain_offset_count + (reading_count + 1) // 2
        self._gain_offset_count = min(count, filter_constants.GAIN_OFFSET_MAX_COUNT)

    def _assess_mismatch(self, point_index: int, reading_count: int) -> MapMismatch:
        """Compare the EMAs' variance over the detected anchors, relative to the noise variance, with its limits."""
        radio_map = self.radio_map
        anchor_count = len(self._residual_emas_db)
        divisor = max(reading_count, compute_min_ema_divisor(anchor_count))
        variance = float(self._residual_emas_db.var()) * anchor_count / divisor / radio_map.noise_db**2
        variance *= compute_row_weights(radio_map, radio_map.all_uncertainty[[point_index]]).ema_variance[0]
        doubtful_variance = filter_constants.RESIDUAL_EMA_DOUBTFUL_STDS**2
        ratio = min(variance, doubtful_variance) / filter_constants.RESIDUAL_EMA_TYPICAL_STDS**2
        inflation = filter_constants.VARIANCE_INFLATION_SLOPE * (ratio - 1)
        self._is_correcting = bool(inflation > 0)
        inflation = min(max(inflation, 0.0), filter_constants.MAX_VARIANCE_INFLATION)
        return MapMismatch(inflation, bool(variance > doubtful_variance))
