"""The Poisson observation model of kernel regression, for scans that detect few of the anchors in range.

A detection is a pseudo-count c that grows with its RSSI, and a non-detection is 0. A fingerprint has the expected
count r of each anchor. Up to a constant, the negative log-likelihood is half the deviance. With the background count b:

    sum(r - c + c log(c / r)) = sum(c (log(c / b) - 1)) + sum(r) - c . log(r / b)

The three parts are the scan's term, the fingerprint's term and a dot product. A squared distance has the same form,
so the kernel computes both with the same sparse dot product.
"""

import numpy as np

from .model_types import RSSI_DBM_BY_CODE, Array

_BACKGROUND_COUNT = 0.003  # the expected count of an anchor that is out of range; it bounds the cost of an outlier
_INPUT_PER_COUNT = 32  # the fixed-point scale of an input
MAX_INPUT = 5 * _INPUT_PER_COUNT  # so that a scan term fits 16 bits
_ENTRY_PER_NAT = 24  # the fixed-point scale of log(r / b), so that a fingerprint's entry fits a byte
DIVERGENCE_PER_NAT = 2 * _INPUT_PER_COUNT * _ENTRY_PER_NAT  # the kernel doubles the dot product

# The pseudo-count of a detection. These values come from cross-validation on a walked BLE survey.
_ZERO_COUNT_DBM = -105.0
_UNIT_COUNT_DBM = -80.0
_COUNT_EXPONENT = 1.5


def compute_input_by_code() -> Array:
    """Return the input, an integer from 0 to MAX_INPUT, for each RSSI code."""
    relative_rssi: Array = (RSSI_DBM_BY_CODE - _ZERO_COUNT_DBM) / (_UNIT_COUNT_DBM - _ZERO_COUNT_DBM)
    counts: Array = relative_rssi.clip(min=0) ** _COUNT_EXPONENT
    inputs: Array = np.rint(_INPUT_PER_COUNT * counts)
    return inputs.clip(max=MAX_INPUT)


def encode_fingerprints(mean_inputs: Array) -> Array:
    """Return the unrounded entries, log(r / b), for the expected inputs, (points, anchors). r includes b."""
    log_ratios: Array = np.log1p(mean_inputs / (_INPUT_PER_COUNT * _BACKGROUND_COUNT))
    return _ENTRY_PER_NAT * log_ratios


def compute_scan_terms(inputs: Array) -> Array:
    """Return c (log(c / b) - 1) for each input, in the same shape. Rounding up keeps every divergence non-negative."""
    counts: Array = inputs / _INPUT_PER_COUNT
    ratios: Array = np.maximum(counts / _BACKGROUND_COUNT, 1)
    log_ratios: Array = np.log(ratios)
    terms: Array = DIVERGENCE_PER_NAT * counts * (log_ratios - 1)
    return np.ceil(terms)


def compute_fingerprint_terms(fingerprints: Array) -> Array:
    """Return sum(r), rounded up to an integer, for each row of `fingerprints`, (points, anchors)."""
    counts: Array = _BACKGROUND_COUNT * np.exp(fingerprints / _ENTRY_PER_NAT)
    terms: Array = np.ceil(DIVERGENCE_PER_NAT * counts.sum(axis=1))
    return terms.astype(np.int64)
