"""Readings that are left-censored at the receiver's sensitivity: a Gaussian reading below it is not detected."""

import numpy as np
from scipy.special import erfcx, ndtr

from radiofix_codegen.model.model_types import Array

from ..noise_model import bound_missing_probability

_SENSITIVITY_QUANTILE = 0.005  # the minimum would follow a single outlier


def estimate_sensitivity_dbm(rssi_dbm: Array) -> float:
    """Return the weakest RSSI that the receivers report. `rssi_dbm` has at least one value that is not NaN."""
    return float(np.nanquantile(rssi_dbm, _SENSITIVITY_QUANTILE))


def compute_missing_probability(mean_dbm: Array, deviation_db: float, sensitivity_dbm: float) -> Array:
    """Return the probability that a reading is missing, for each element of `mean_dbm`."""
    return bound_missing_probability(ndtr((sensitivity_dbm - mean_dbm) / deviation_db))


def compute_truncation(mean_dbm: Array, deviation_db: float, sensitivity_dbm: float) -> tuple[Array, Array]:
    """Return the bias in dB of the detected readings' mean, and that mean's derivative with respect to `mean_dbm`.

    For a truncated normal distribution with a = (sensitivity - mean) / deviation and the inverse Mills ratio
    m = pdf(a) / (1 - cdf(a)), the bias is deviation * m and the derivative is 1 - m (m - a).
    """
    standardised = (sensitivity_dbm - mean_dbm.astype(float)) / deviation_db
    mills_ratio = np.sqrt(2 / np.pi) / erfcx(standardised / np.sqrt(2))
    return deviation_db * mills_ratio, 1 - mills_ratio * (mills_ratio - standardised)
