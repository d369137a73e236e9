"""The observation model of a radio map: the distribution of residuals, and the probability of a non-detection."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.stats import t as student_t
from sklearn.linear_model import LogisticRegression

from radiofix_codegen.model.model_types import (
    RESIDUALS_DB,
    RSSI_DBM_BY_CODE,
    Array,
    RadioMap,
    ReferencePoints,
    encode_rssi,
)

# Range of the probability of a non-detection: a strong anchor may be dead, and a weak one may have a rare peak.
MIN_MISSING_PROBABILITY = 0.15
_MAX_MISSING_PROBABILITY = 0.98
_MIN_INFORMATIVE_MISSING_FRACTION = 0.1  # below it, a non-detection is more often a dead anchor than a distant one
_LOGISTIC_CENTRE_DBM = -80
_LOGISTIC_L2_PENALTY = 100.0  # keeps the logistic curve from becoming a step

_MIN_NOISE_DB = 1.0
_RESIDUAL_BIN_DB = 0.5  # the spacing of RESIDUALS_DB
_RELATIVE_BANDWIDTH_RANGE = (0.3, 0.9)  # of the density estimate, in standard deviations of the residuals
_KERNEL_RADIUS_BANDWIDTHS = 8
# A Student t component in the density keeps a single outlier from deciding a fix.
_OUTLIER_WEIGHT = 0.01
_OUTLIER_DEGREES_OF_FREEDOM = 4
_OUTLIER_SCALE_PER_NOISE = 1.5

_MIN_UNCERTAINTY_PER_NOISE = 0.5  # a smaller one is not worth a multiplication for each fingerprint on the tag
_OUTSIDE_PRIOR_NATS = 3.0  # about the cost of a 6 dB gain offset, so that a weak tag is not classified as outside
_WEAK_SCAN_QUANTILE = 0.1  # this fraction of the scans inside the site is also tested against the outside points


def bound_missing_probability(probability: Array) -> Array:
    """Rescale `probability` from 0 to 1 into the range that allows for dead anchors and rare peaks."""
    return MIN_MISSING_PROBABILITY + (_MAX_MISSING_PROBABILITY - MIN_MISSING_PROBABILITY) * probability


def _estimate_residual_nats(residuals_db: Array, noise_db: float, independent_count: int) -> Array:
    """Return the negative log density at RESIDUALS_DB, relative to its mode, by kernel density estimation.

    Unlike a Gaussian, this keeps the skew of fading. The bandwidth follows Scott's rule for `independent_count`.
    """
    min_bandwidth, max_bandwidth = _RELATIVE_BANDWIDTH_RANGE
    relative_bandwidth = min(max(independent_count**-0.2, min_bandwidth), max_bandwidth)
    shrunk_db = residuals_db * np.sqrt(1 - relative_bandwidth**2)  # so that smoothing preserves the variance
    bin_edges_db = np.append(RESIDUALS_DB - _RESIDUAL_BIN_DB / 2, RESIDUALS_DB[-1] + _RESIDUAL_BIN_DB / 2)
    counts, _ = np.histogram(shrunk_db, bin_edges_db)
    bandwidth_bins = relative_bandwidth * noise_db / _RESIDUAL_BIN_DB
    density = gaussian_filter1d(counts / len(shrunk_db), bandwidth_bins, truncate=_KERNEL_RADIUS_BANDWIDTHS)
    outlier_scale_db = _OUTLIER_SCALE_PER_NOISE * noise_db
    density += _OUTLIER_WEIGHT * student_t.pdf(RESIDUALS_DB, df=_OUTLIER_DEGREES_OF_FREEDOM, scale=outlier_scale_db)
    return np.asarray(np.log(density.max() / density))


def _fit_missing_probability(expected_dbm: Array, is_missing: Array) -> Array:
    """Return the probability of a non-detection for each expected RSSI code, by logistic regression.

    The curve is flat if packets are lost at random, and steep if distant anchors fall below the sensitivity.
    """
    probability = np.zeros(len(RSSI_DBM_BY_CODE))
    if _MIN_INFORMATIVE_MISSING_FRACTION < is_missing.mean() < 1:
        regression = LogisticRegression(alpha=_LOGISTIC_L2_PENALTY)
        regression.fit(expected_dbm[:, None] - _LOGISTIC_CENTRE_DBM, is_missing)
        probability = regression.predict_proba(RSSI_DBM_BY_CODE[:, None] - _LOGISTIC_CENTRE_DBM)[:, 1]
    return bound_missing_probability(probability)


@dataclass(frozen=True)
class NoiseModel:
    """How readings deviate from a radio map, and how often they are missing. Costs are negative log-likelihoods."""

    noise_db: float  # standard deviation of the residuals
    residual_nats: Array  # the cost of each of RESIDUALS_DB
    mean_reading_nats: float
    missing_probability: Array  # by expected RSSI code
    mean_detected_count: float  # anchors in a scan
    weak_scan_dbm: float  # a low quantile of the scans' strongest readings

    @staticmethod
    def fit(rssi_dbm: Array, expected_dbm: Array, is_absent: Array, max_independent_count: int) -> NoiseModel:
        """Fit to scans and to their held-out predictions `expected_dbm`. All three arrays are scans x anchors.

        `is_absent` marks anchors that were not installed, and so are not non-detections. At most
        `max_independent_count` of the residuals are independent.
        """
        # A path-loss model from few reference points can extrapolate beyond the range of the codes.
        expected_dbm = np.clip(expected_dbm, RSSI_DBM_BY_CODE[0], RSSI_DBM_BY_CODE[-1])
        is_detected = np.isfinite(rssi_dbm)
        residuals_db = (rssi_dbm - expected_dbm)[is_detected]
        noise_db = max(float(residuals_db.std()), _MIN_NOISE_DB)
        residual_nats = _estimate_residual_nats(residuals_db, noise_db, min(len(residuals_db), max_independent_count))
        strongest_dbm: Array = np.fmax.reduce(rssi_dbm, axis=1)
        return NoiseModel(
            noise_db=noise_db,
            residual_nats=residual_nats,
            mean_reading_nats=float(np.interp(residuals_db, RESIDUALS_DB, residual_nats).mean()),
            missing_probability=_fit_missing_probability(expected_dbm[~is_absent], ~is_detected[~is_absent]),
            mean_detected_count=float(is_detected.sum(axis=1).mean()),
            weak_scan_dbm=float(np.nanquantile(strongest_dbm, _WEAK_SCAN_QUANTILE)),
        )

    def simulate_scans(self, expected_dbm: Array, rng: np.random.Generator) -> Array:
        """Return a random scan for each row of `expected_dbm` (scans x anchors), with NaN for a non-detection."""
        density: Array = np.exp(-self.residual_nats)
        residuals_db: Array = rng.choice(RESIDUALS_DB, expected_dbm.shape, p=density / density.sum())
        # The lower bound on the probability allows for dead anchors, which an ordinary scan does not have.
        probabilities: Array = self.missing_probability[encode_rssi(expected_dbm)] - MIN_MISSING_PROBABILITY
        return np.where(rng.random(expected_dbm.shape) < probabilities, np.nan, expected_dbm + residuals_db)

    def build_radio_map(
        self,
        positions: ReferencePoints,
        expected_dbm: Array,
        temperature: float = 1.0,
        prior_nats: Array | None = None,
        uncertainty: Array | None = None,
        uncertainty_std_db: float = 0.0,
    ) -> RadioMap:
        """Return a radio map whose likelihood costs are divided by `temperature`.

        `expected_dbm` has a row for each of `positions`, and may have further rows for points outside the site.
        `prior_nats` and `uncertainty` (0 to 1) have one value for each position. An uncertainty of 1 adds
        `uncertainty_std_db` to the noise.
        """
        if uncertainty_std_db <= _MIN_UNCERTAINTY_PER_NOISE * self.noise_db:
            uncertainty_std_db = 0.0
        codes = encode_rssi(expected_dbm)
        inside_count = len(positions.floor)
        has_outside = len(codes) > inside_count
        # The base cost assumes that every anchor is detected, and each non-detection adds the difference.
        detection_nats = -np.log1p(-self.missing_probability)
        missing_nats = -np.log(self.missing_probability) - detection_nats
        missing_nats -= missing_nats[codes.min() : codes.max() + 1].min()
        base_nats = detection_nats[codes].sum(axis=1)
        base_nats = (base_nats - base_nats[:inside_count].min()) / temperature
        # A wider distribution has lower residual costs, so its normalising constant is added.
        row_uncertainty = np.ones(len(codes))
        row_uncertainty[:inside_count] = 0 if uncertainty is None else uncertainty
        log_variance_ratios = np.log1p(row_uncertainty * (uncertainty_std_db / self.noise_db) ** 2)
        base_nats += self.mean_detected_count / 2 * log_variance_ratios / temperature
        return RadioMap(
            reference_points=positions,
            rssi_dbm=RSSI_DBM_BY_CODE[codes[:inside_count]],
            base_cost_nats=base_nats[:inside_count],
            residual_cost_nats=self.residual_nats / temperature,
            missing_cost_nats=missing_nats / temperature,
            noise_db=self.noise_db,
            temperature=temperature,
            prior_cost_nats=prior_nats,
            uncertainty=uncertainty,
            uncertainty_std_db=uncertainty_std_db,
            outside_rssi_dbm=RSSI_DBM_BY_CODE[codes[inside_count:]] if has_outside else None,
            outside_cost_nats=base_nats[inside_count:] + _OUTSIDE_PRIOR_NATS if has_outside else None,
            outside_threshold_dbm=self.weak_scan_dbm,
        )
