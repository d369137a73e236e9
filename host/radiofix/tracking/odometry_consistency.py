"""Finds the runs whose odometry contradicts their RSSI throughout, as with a wrong unit or a mirrored frame."""

import numpy as np

from radiofix_codegen.model.model_types import Array

_SEGMENT_SCAN_COUNT = 30  # long enough to contain a turn, and short enough that the heading hardly drifts
_MAX_RESIDUAL_VARIANCES = 2.25  # of the estimates: 1.5 standard deviations
# A frame is mirrored if mirroring it leaves less than this fraction of the squared residuals, and reduces them by
# more than this many of the estimates' variances. The second limit excludes short, straight and stationary runs.
_MAX_MIRRORED_RESIDUAL_FRACTION = 0.5
_MIN_MIRRORED_GAIN_VARIANCES = 20.0


def _sum_by_group(values: Array, group_ids: Array) -> Array:
    """Return for each element the sum of the complex `values` of its group."""
    sums: Array = np.bincount(group_ids, values.real) + 1j * np.bincount(group_ids, values.imag)
    return np.asarray(sums[group_ids])


def _compute_squared_residuals_m2(path_m: Array, estimates_m: Array, segment_ids: Array) -> Array:
    """Return the squared distances to `estimates_m` after a rigid fit of each segment of `path_m`. Both are complex."""
    scan_counts: Array = np.bincount(segment_ids)[segment_ids]
    path_m = path_m - _sum_by_group(path_m, segment_ids) / scan_counts
    estimates_m = estimates_m - _sum_by_group(estimates_m, segment_ids) / scan_counts
    angles_rad: Array = np.angle(_sum_by_group(estimates_m * path_m.conj(), segment_ids))
    return np.asarray(np.abs(estimates_m - np.exp(1j * angles_rad) * path_m) ** 2)


def find_contradicted_scans(xy_m: Array, variances_m2: Array, displacements_m: Array, elapsed_s: Array) -> Array:
    """Return a mask of the scans of each run whose displacements do not have the shape of the estimates `xy_m`.

    The arguments are those of `smooth_with_displacements`. A run is contradicted if no rotation and translation of its
    segments brings them near the estimates, or if their mirror images fit clearly better.
    """
    run_ids: Array = np.cumsum(elapsed_s < 0)
    is_unlinked: Array = np.isnan(displacements_m[:, 0]) | (elapsed_s < 0)
    segment_ids: Array = np.cumsum(is_unlinked | (np.arange(len(xy_m)) % _SEGMENT_SCAN_COUNT == 0))
    rows = np.flatnonzero(np.isfinite(variances_m2))
    path_m: Array = np.cumsum(np.nan_to_num(displacements_m) @ np.array([1, 1j]))[rows]
    estimates_m: Array = xy_m[rows] @ np.array([1, 1j])

    def sum_by_run(values: Array) -> Array:
        return np.bincount(run_ids[rows], values, minlength=run_ids.max() + 1)

    def sum_residuals(candidate_m: Array) -> Array:
        squared_residuals_m2 = _compute_squared_residuals_m2(candidate_m, estimates_m, segment_ids[rows])
        return sum_by_run(squared_residuals_m2 / (2 * variances_m2[rows]))

    residuals, mirrored_residuals = sum_residuals(path_m), sum_residuals(path_m.conj())
    is_distant: Array = residuals > _MAX_RESIDUAL_VARIANCES * sum_by_run(~is_unlinked[rows])
    is_mirrored: Array = mirrored_residuals < _MAX_MIRRORED_RESIDUAL_FRACTION * residuals
    is_mirrored &= residuals - mirrored_residuals > _MIN_MIRRORED_GAIN_VARIANCES
    return np.asarray((is_distant | is_mirrored)[run_ids])
