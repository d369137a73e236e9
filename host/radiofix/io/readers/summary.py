"""Builds the one-line summary of how a table was read."""

from pathlib import Path

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array

from ..scans import Scans
from .raw_table import RawTable
from .timestamps import compute_median_step

_MAX_LISTED_NOTES = 8
_MAX_LISTED_COLUMNS = 12
_MAX_COLUMN_NAME_CHARS = 30


def describe_extent(positions_m: Array) -> str:
    """Return the size of the bounding box of `positions_m`, whose first two columns are x and y."""
    width_m, depth_m = np.ptp(positions_m[:, :2], axis=0)
    return f"over {width_m:.1f} x {depth_m:.1f} m"


def describe_scans(scans: Scans) -> str:
    """Return the counts, extent and scan interval of `scans` as a phrase."""
    phrases = [f"{len(scans):,} scans of {len(scans.anchors)} anchors"]
    if scans.xyz_m is not None:
        phrases.append(describe_extent(scans.xyz_m))
    for preposition, noun, labels in (
        ("on", "floor", scans.floor),
        ("in", "room", scans.room),
        ("from", "tag", scans.tag),
    ):
        if labels is not None:
            count = len(set(pd.unique(labels)) - {""})
            phrases.append(f"{preposition} {count} {noun}{'' if count == 1 else 's'}")
    if scans.time_s is not None and (step_s := compute_median_step(scans.time_s, scans.compute_track_ids())):
        phrases.append(f"about {step_s:.3g} s apart")
    extras = []
    if scans.waypoints is not None:
        count = int(np.isfinite(scans.waypoints[:, 0]).sum())
        extras.append(f"{count:,} waypoint{'' if count == 1 else 's'}")
    if scans.odometry_m is not None:
        extras.append("odometry")
    if extras:
        phrases.append(f"with {' and '.join(extras)}")
    return " ".join(phrases)


def summarise_table(table: RawTable, content: str) -> str:
    """Return the table's name, the description `content`, the reader's notes and the unused columns."""
    parts = [f"{Path(table.source_name).name}: {content}", *table.notes[:_MAX_LISTED_NOTES]]
    unused_names = [name for column, name in enumerate(table.column_names) if column not in table.used_columns]
    if unused_names:
        listed = ", ".join(name[:_MAX_COLUMN_NAME_CHARS] or "(unnamed)" for name in unused_names[:_MAX_LISTED_COLUMNS])
        if len(unused_names) > _MAX_LISTED_COLUMNS:
            listed += f" and {len(unused_names) - _MAX_LISTED_COLUMNS} more"
        parts.append(f"not used: {listed}")
    return "; ".join(parts)
