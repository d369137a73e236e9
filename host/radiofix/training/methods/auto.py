"""The default method: a radio map or a cosine-distance map, whichever has the lower cross-validation loss.

If the cosine-distance map wins on a walked survey, it then competes with a Poisson map on the tracked error.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from radiofix_codegen.model.model_types import RadioMap

from .. import calibration, radio_map, sparse_map, trajectory_tuning
from ..cosine_map import CosineMapBuilder
from ..data import FitResult, TrainingData
from ..poisson_map import PoissonMapBuilder

log = logging.getLogger(__name__)
SETTINGS = ("max_table_bytes",)
_MAX_RADIO_MAP_ANCHOR_COUNT = 34  # a radio map's run time grows with each anchor, detected or not
_MIN_RADIO_MAP_SCAN_COVERAGE = 0.999  # fraction of the scans that must detect one of its anchors
_MIN_COSINE_ANCHOR_COUNT = 8  # with fewer, a scan's direction alone carries too little information
_RADIO_MAP_ADVANTAGE = 1.03  # only a radio map estimates the tag's gain offset, which single scans do not reward


def fit(data: TrainingData, max_bytes: int) -> FitResult:
    """Fit each kind of map that suits the anchors, and return the best. This perturbs `data.validation_dbm`."""
    unperturbed_dbm = data.validation_dbm
    data.validation_dbm = calibration.perturb_scans(unperturbed_dbm)
    results = []
    anchor_mask = radio_map.select_informative_anchors(data, _MAX_RADIO_MAP_ANCHOR_COUNT)
    if np.isfinite(unperturbed_dbm[:, anchor_mask]).any(axis=1).mean() > _MIN_RADIO_MAP_SCAN_COVERAGE:
        log.info("Trying a radio map")
        result = radio_map.fit_radio_map(data.select_anchors(anchor_mask), unperturbed_dbm[:, anchor_mask], max_bytes)
        results.append(replace(result, anchor_mask=anchor_mask))
    cosine_fits: Iterator[FitResult] = iter(())
    if len(data.anchor_names) >= _MIN_COSINE_ANCHOR_COUNT:
        log.info("Trying a cosine-distance map")
        cosine_fits = sparse_map.iterate_fits(CosineMapBuilder(data), max_bytes)
        results.append(next(cosine_fits))

    def compute_adjusted_loss_m(result: FitResult) -> float:
        advantage = _RADIO_MAP_ADVANTAGE if isinstance(result.estimator, RadioMap) else 1.0
        return data.compute_loss_m(result.held_out) / advantage

    best = min([result for result in results if result.is_within_limit] or results, key=compute_adjusted_loss_m)
    if best.build_map and data.segment_index is not None:
        log.info("Trying a Poisson map, and tracking held-out trajectories")
        poisson_fits = sparse_map.iterate_fits(PoissonMapBuilder(data), max_bytes)
        best = trajectory_tuning.select_by_tracking(data, [best, *cosine_fits, *poisson_fits])
    if not best.size_note and any(result.size_note or not result.is_within_limit for result in results):
        return replace(best, size_note="The other kind of map exceeded the size limit at full resolution")
    return best
