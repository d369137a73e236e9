"""Estimates a radio map's error over whole floors, including the parts that were not surveyed.

Cross-validation scores only the surveyed positions. Here, scans are simulated on a lattice over each floor from the
Gaussian process: its prediction, its posterior variance, and the noise that was fitted to held-out residuals.
"""

from collections.abc import Callable

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array, RadioMap, ReferencePoints

from ..tracking import float_estimators
from . import reference_points as geometry
from . import site_area
from .noise_model import NoiseModel

_POSITION_COUNT = 400  # in the lattice over all floors
_MAX_LATTICE_SIZE = 100_000
_SCAN_COUNT = 2000  # gives the mean error a standard error of about 2%

# Returns the mean RSSI in dBm (positions x anchors), and the variance in dB^2 (positions,) that the noise omits.
type RssiPredictor = Callable[[ReferencePoints], tuple[Array, Array]]


def build_test_positions(areas: list[shapely.Geometry], radio_map: RadioMap) -> ReferencePoints:
    """Return a lattice of a few hundred positions over `areas`, one for each floor, at the height of `radio_map`."""
    extents_m2 = [area.envelope.area for area in areas]
    # The second term bounds the lattice's size if the areas fill little of their bounding boxes.
    cell_area_m2 = max(sum(area.area for area in areas) / _POSITION_COUNT, sum(extents_m2) / _MAX_LATTICE_SIZE)
    return site_area.build_lattice(areas, cell_area_m2**0.5, float(np.median(radio_map.reference_points.xyz_m[:, 2])))


def simulate_floor_errors_m(
    radio_map: RadioMap, noise: NoiseModel, predict_rssi: RssiPredictor, areas: list[shapely.Geometry]
) -> Array:
    """Return the horizontal errors, (scans,), of `radio_map` on simulated scans over `areas`, one for each floor."""
    rng = np.random.default_rng(0)
    positions = build_test_positions(areas, radio_map)
    means_dbm, variances_db2 = predict_rssi(positions)
    rows = np.arange(_SCAN_COUNT) * len(means_dbm) // _SCAN_COUNT
    scans_dbm = noise.simulate_scans(rng.normal(means_dbm[rows], np.sqrt(variances_db2[rows, None])), rng)
    bounds_m = geometry.compute_bounds_m(radio_map.reference_points.xyz_m)
    estimates = float_estimators.estimate_positions(radio_map, scans_dbm, bounds_m)
    return geometry.compute_horizontal_distances_m(estimates.xyz_m, positions.xyz_m[rows])
