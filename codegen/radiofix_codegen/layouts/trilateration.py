"""Trilateration: the anchors' positions and a distance for each RSSI code, in steps of 1/MAX_STEPS of the site."""

import numpy as np

from ..builder import ProgramBuilder
from ..model.model_types import Trilateration
from . import Layout, define_strongest_rssi_range

MAX_STEPS = 640  # the numerators of Cramer's rule, up to 6 * MAX_STEPS^3, must fit 31 bits
MAX_SINGULAR_DETERMINANT = 15  # in squared steps; up to this, the three anchors count as collinear


def build_layout(builder: ProgramBuilder, trilateration: Trilateration) -> Layout:
    """Store the anchors' positions and the distance table."""
    step_m = builder.model.extent_m / MAX_STEPS
    anchor_steps = np.clip((trilateration.anchors_m - builder.origin_cm[:2] / 100) / step_m, 0, MAX_STEPS)
    distance_steps = np.minimum(trilateration.distance_m_by_code / step_m, MAX_STEPS)
    builder.check_bound("trilateration's numerator", 6 * MAX_STEPS**3)
    builder.define_constants(
        ANCHOR_POSITIONS_OFFSET=builder.store_array(np.c_[anchor_steps, trilateration.floor], "<u2"),
        DISTANCE_BY_CODE_OFFSET=builder.store_array(distance_steps, "<u2"),
        MAX_STEPS=MAX_STEPS,
        MAX_SINGULAR_DETERMINANT=MAX_SINGULAR_DETERMINANT,
    )
    define_strongest_rssi_range(builder)
    scaling = builder.plan_scaling("a trilaterated position", step_m / builder.unit_m * 4, 4 * MAX_STEPS)
    return Layout("circles", "estimators/trilateration.py.j2", {"quarter_steps_to_q4": scaling, "is_tcgrnn": False})
