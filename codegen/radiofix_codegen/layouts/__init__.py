"""One module for each table layout of an estimator. The templates in templates/estimators read these layouts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..builder import ProgramBuilder
from ..model.model_types import encode_rssi

TemplateVariables = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The kernel's measurement stage, which estimates a position from a scan."""

    name: str  # as `radiofix bench` prints it
    template: str
    variables: TemplateVariables  # those that change the source's structure; the builder holds the plain constants


def define_strongest_rssi_range(builder: ProgramBuilder) -> None:
    """Define the range of a scan's strongest RSSI code outside which a fix is doubtful."""
    min_code, max_code = encode_rssi(np.array(builder.model.calibration.strongest_rssi_range_dbm))
    builder.define_constants(MIN_STRONGEST_CODE=min_code, MAX_STRONGEST_CODE=max_code)
