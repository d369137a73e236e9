"""Migrates the manifest of a stored model from each earlier format version to the current one."""

from collections.abc import Iterator
from typing import Any

FORMAT_VERSION = 3
# The texts that format 2 stored in `settings`. They are part of that format and must not be reworded.
_FORMAT_2_ANCHOR_POSITIONS_PREFIX = "a first map, from the anchors' positions"
_FORMAT_2_SOURCE_PREFIXES = (
    (f"{_FORMAT_2_ANCHOR_POSITIONS_PREFIX} and the levels between them", "anchor_links"),
    (_FORMAT_2_ANCHOR_POSITIONS_PREFIX, "anchor_positions"),
    ("a map learned from walks", "trajectories"),
)
# Format 1 stored each part under its class name.
_FORMAT_1_PART_NAMES = {
    "Model": "model",
    "Patterns": "patterns",
    "LevelMap": "level map",
    "Circles": "circles",
    "Inputs": "inputs",
    "VectorMap": "vector map",
    "Layer": "layer",
    "Network": "network",
    "Neighbours": "neighbours",
    "Centroid": "centroid",
    "Ranges": "ranges",
    "Trust": "calibration",
    "SurveyDigest": "survey digest",
}
# The parts that format 3 renames.
_FORMAT_2_PART_NAMES = {
    "patterns": "reference points",
    "level map": "radio map",
    "circles": "trilateration",
    "inputs": "input encoding",
    "vector map": "kernel regression",
    "ranges": "multilateration",
    "survey digest": "survey summary",
}
# The fields that format 3 renames, by the part's name in format 2.
_FORMAT_2_FIELD_NAMES = {
    "model": {
        "steered": "uses_motion_prior",
        "placed": "anchor_positions",
    },
    "level map": {
        "patterns": "reference_points",
        "pattern_nats": "base_cost_nats",
        "residual_nats": "residual_cost_nats",
        "silence_nats": "missing_cost_nats",
        "prior_nats": "prior_cost_nats",
        "blindness": "uncertainty",
        "blind_db": "uncertainty_std_db",
        "outside_dbm": "outside_rssi_dbm",
        "outside_nats": "outside_cost_nats",
        "faint_dbm": "outside_threshold_dbm",
        "offset_db": "gain_offset_std_db",
        "excuses_silence": "tolerates_missing_anchors",
    },
    "circles": {"distance_m": "distance_m_by_code"},
    "inputs": {
        "by_level": "value_by_code",
        "length": "vector_norm",
        "circles": "trilateration",
        "step": "position_step_m",
    },
    "vector map": {
        "patterns": "reference_points",
        "inputs": "encoding",
        "vectors": "fingerprints",
        "nats_per_square": "gamma",
    },
    "layer": {"cap": "relu_max"},
    "network": {"inputs": "encoding"},
    "neighbours": {"patterns": "reference_points"},
    "centroid": {"decade_db": "db_per_decade"},
    "ranges": {
        "at_1m_dbm": "rssi_at_1m_dbm",
        "exponent": "path_loss_exponent",
        "weight_power": "weight_exponent",
    },
    "calibration": {
        "blur_m": "bandwidth_m",
        "map_m": "map_std_m",
        "still_m": "stationary_std_m",
        "strongest_dbm": "strongest_rssi_range_dbm",
        "heard_nats": "detection_cost_nats",
        "usual_nats": "typical_excess_nats",
        "doubt_nats": "doubtful_excess_nats",
        "misfit_m": "excess_cost_std_m",
        "blind_m": "uncertainty_std_m",
    },
    "survey digest": {
        "places": "reference_points",
        "heard": "detection_rate",
    },
    "filter": {"independent_s": "correlation_time_s"},
}


def _iterate_parts(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every JSON object in `value` that represents a dataclass. The caller may modify the yielded object."""
    if isinstance(value, dict):
        if "type" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _iterate_parts(child)


def _migrate_format_1(model: dict[str, Any]) -> None:
    """Rename the parts, and move the filter's settings into a part of their own."""
    for part in _iterate_parts(model):
        part["type"] = _FORMAT_1_PART_NAMES[part["type"]]
    settings = {name: model.pop(name) for name in ("speed_m_s", "independent_s")}
    model["filter"] = {"type": "filter", "kind": "adaptive" if model["steered"] else "kalman"} | settings
    model["calibration"] = model.pop("trust")
    del model["lone_anchor_s"]  # a setting of a filter that no longer exists


def _migrate_format_2(model: dict[str, Any]) -> None:
    """Derive `map_source` from the display text in `settings`, and rename the parts and their fields."""
    description = model.get("settings", "")  # absent from format 1
    sources = (source for prefix, source in _FORMAT_2_SOURCE_PREFIXES if description.startswith(prefix))
    model["map_source"] = next(sources, "survey")
    for part in _iterate_parts(model):
        for old_name, new_name in _FORMAT_2_FIELD_NAMES.get(part["type"], {}).items():
            if old_name in part:
                part[new_name] = part.pop(old_name)
        part["type"] = _FORMAT_2_PART_NAMES.get(part["type"], part["type"])


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}


def migrate_model(model: dict[str, Any], format_version: int) -> None:
    """Update the manifest's `model` object in place from `format_version` to `FORMAT_VERSION`.

    Raises `LookupError`, `TypeError` or `AttributeError` if the object is not of that format.
    """
    for version in range(format_version, FORMAT_VERSION):
        _MIGRATIONS[version](model)
