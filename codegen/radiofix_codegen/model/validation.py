"""Checks a model that was read from a file against the assumptions of the generator and the estimators."""

import math
import types
import typing
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from . import filter_constants, model_types, poisson
from .anchor_ids import encode_anchor_id
from .model_types import RESIDUALS_DB, RSSI_DBM_BY_CODE, Array, Model

FILTER_KINDS = ("adaptive", "kalman", "ukf", "none")
MIN_SPEED_M_S, MAX_SPEED_M_S = 0.01, 100  # the range of FilterSettings.speed_m_s
_MAX_SCALAR = 1e9
_MAX_PROCESS_NOISE_M2_S = 1e4  # above what a site of the maximum extent needs
_MAX_FLOOR = 2**14 - 1  # the table stores the difference between two floors in 16 bits
_FIELDS_THAT_ALLOW_NAN = ("rssi_dbm", "anchors_m", "detection_rate")
_BOUNDS_TOLERANCE_M = 0.02  # stored positions are rounded


class InvalidModelError(ValueError):
    """A model's field has the wrong type, shape or range. The message names the field."""


def _require(condition: object, field_name: str) -> None:
    if not condition:
        raise InvalidModelError(f"{field_name} is invalid")


def _has_type(value: Any, annotation: Any, field_name: str) -> bool:
    """Return whether `value` matches `annotation` and is finite. Raises InvalidModelError for a nested field."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_has_type(value, alternative, field_name) for alternative in arguments)
    if origin is typing.Literal:
        return isinstance(value, str) and value in arguments
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        item_types = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(value) != len(item_types):
            return False
        return all(_has_type(item, item_type, field_name) for item, item_type in zip(value, item_types, strict=True))
    if annotation == Array:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
            return False
        is_invalid = np.isinf(value) if field_name in _FIELDS_THAT_ALLOW_NAN else ~np.isfinite(value)
        return not is_invalid.any()
    if annotation in (int, float):
        return type(value) in (int, annotation) and math.isfinite(value) and abs(value) < _MAX_SCALAR
    if is_dataclass(annotation) and type(value) is annotation:
        for field in fields(annotation):
            _require(_has_type(getattr(value, field.name), field.type, field.name), field.name)
    return type(value) is annotation


def _check_shapes(part: object, **expected_shapes: tuple[int, ...]) -> None:
    """Check the shape of each named array of `part`, unless it is None."""
    for field_name, expected_shape in expected_shapes.items():
        array = getattr(part, field_name)
        _require(array is None or array.shape == expected_shape, field_name)


def _check_floor_indices(floor: Array, model: Model) -> None:
    _require(floor.dtype.kind in "iu" and floor.size, "floor")
    _require(floor.min() >= 0 and floor.max() < len(model.floors), "floor")


def _check_reference_points(points: model_types.ReferencePoints, model: Model) -> int:
    """Check the points, and return their count."""
    point_count = points.floor.size
    _check_shapes(points, xyz_m=(point_count, 3), floor=(point_count,))
    _check_floor_indices(points.floor, model)
    _require((points.xyz_m >= model.bounds_m[0] - _BOUNDS_TOLERANCE_M).all(), "bounds_m")
    _require((points.xyz_m <= model.bounds_m[1] + _BOUNDS_TOLERANCE_M).all(), "bounds_m")
    return point_count


def _check_anchor_positions(anchors_m: Array, floor: Array, model: Model) -> None:
    _require(anchors_m.shape == (len(model.anchors), 2) and np.isfinite(anchors_m).all(), "anchors_m")
    _require(floor.shape == (len(model.anchors),), "floor")
    _check_floor_indices(floor, model)


def _check_encoding(encoding: model_types.InputEncoding, model: Model) -> int:
    """Check the encoding, and return the number of inputs that it produces."""
    _check_shapes(encoding, value_by_code=RSSI_DBM_BY_CODE.shape)
    _require(encoding.value_by_code.min() >= 0 and encoding.value_by_code.max() > 0, "value_by_code")
    _require(0 <= encoding.vector_norm <= 255, "vector_norm")
    _require(encoding.position_step_m > 0, "position_step_m")
    if not encoding.trilateration:
        return len(model.anchors)
    _check_estimator(encoding.trilateration, model)
    return model_types.TCGRNN_INPUT_COUNT


def _check_radio_map(radio_map: model_types.RadioMap, model: Model) -> None:
    point_count = _check_reference_points(radio_map.reference_points, model)
    outside_count = 0 if radio_map.outside_cost_nats is None else radio_map.outside_cost_nats.size
    _check_shapes(
        radio_map,
        rssi_dbm=(point_count, len(model.anchors)),
        residual_cost_nats=RESIDUALS_DB.shape,
        missing_cost_nats=RSSI_DBM_BY_CODE.shape,
        base_cost_nats=(point_count,),
        prior_cost_nats=(point_count,),
        uncertainty=(point_count,),
        outside_rssi_dbm=(outside_count, len(model.anchors)),
        outside_cost_nats=(outside_count,),
    )
    _require((radio_map.outside_rssi_dbm is None) == (outside_count == 0), "outside_rssi_dbm")
    _require(np.isfinite(radio_map.all_rssi_dbm).all(), "rssi_dbm")
    _require(0.5 <= radio_map.noise_db <= 100, "noise_db")
    _require(0.1 <= radio_map.temperature <= 100, "temperature")
    _require(1 <= radio_map.gain_offset_std_db <= 30, "gain_offset_std_db")
    _require(0 <= radio_map.uncertainty_std_db <= 100, "uncertainty_std_db")
    _require(model.uses_motion_prior, "uses_motion_prior")


def _check_kernel_regression(regression: model_types.KernelRegression, model: Model) -> None:
    encoding = regression.encoding
    point_count = _check_reference_points(regression.reference_points, model)
    _check_shapes(regression, fingerprints=(point_count, _check_encoding(encoding, model)))
    _require(0 < regression.gamma < 1e3, "gamma")
    max_cutoff_bits = filter_constants.CUTOFF_BITS if model.uses_motion_prior else filter_constants.MAX_CUTOFF_BITS
    _require(filter_constants.CUTOFF_BITS <= regression.cutoff_bits <= max_cutoff_bits, "cutoff_bits")
    if regression.is_poisson:
        _require(not encoding.vector_norm and not encoding.trilateration, "is_poisson")
        _require(encoding.value_by_code.max() <= poisson.MAX_INPUT, "value_by_code")


def _check_network(network: model_types.Network, model: Model) -> None:
    width = _check_encoding(network.encoding, model)
    for layer in network.layers:
        _check_shapes(layer, weights=(width, layer.bias.size), bias=(layer.bias.size,))
        is_hidden = layer is not network.layers[-1]
        has_activation = max(layer.relu_max, layer.gamma) > 0
        _require(min(layer.relu_max, layer.gamma) == 0 and has_activation == is_hidden, "layers")
        width = layer.bias.size
    _require(network.layers and width == 3 + len(model.floors), "layers")


def _check_estimator(estimator: model_types.Estimator, model: Model) -> None:
    match estimator:
        case model_types.RadioMap():
            _check_radio_map(estimator, model)
        case model_types.KernelRegression():
            _check_kernel_regression(estimator, model)
        case model_types.Network():
            _check_network(estimator, model)
        case model_types.Trilateration():
            _check_anchor_positions(estimator.anchors_m, estimator.floor, model)
            _check_shapes(estimator, distance_m_by_code=RSSI_DBM_BY_CODE.shape)
        case model_types.NearestNeighbours():
            point_count = _check_reference_points(estimator.reference_points, model)
            _check_shapes(estimator, rssi_dbm=(point_count, len(model.anchors)))
            _require(estimator.k > 0, "k")
        case model_types.WeightedCentroid():
            _check_anchor_positions(estimator.anchors_m, estimator.floor, model)
            _require(estimator.db_per_decade >= 1, "db_per_decade")
        case model_types.Multilateration():
            _check_anchor_positions(estimator.anchors_m, estimator.floor, model)
            _check_shapes(estimator, rssi_at_1m_dbm=(len(model.anchors),))
            _require(estimator.path_loss_exponent >= 0.5, "path_loss_exponent")
            _require(0 <= estimator.weight_exponent < 9, "weight_exponent")


def _check_survey(survey: model_types.SurveySummary, model: Model) -> None:
    point_count = survey.reference_points.floor.size
    shape = point_count, len(survey.anchors)
    _check_shapes(survey, rssi_dbm=shape, detection_rate=shape, anchors_m=(len(survey.anchors), 2))
    _check_shapes(survey.reference_points, xyz_m=(point_count, 3))
    _check_floor_indices(survey.reference_points.floor, model)
    _require(set(model.anchors) <= set(survey.anchors), "survey")


def validate_model(model: Model) -> None:
    """Check the type, shape and range of every field. Raises InvalidModelError for the first invalid one."""
    _require(_has_type(model, Model, "model"), "model")
    anchor_ids = [encode_anchor_id(name) for name in model.anchors]
    _require(anchor_ids and all(anchor_ids) and anchor_ids == sorted(set(anchor_ids)), "anchors")
    _require(model.floors and list(model.floors) == sorted(set(model.floors)), "floors")
    _require(max(map(abs, model.floors)) <= _MAX_FLOOR, "floors")
    _require(model.bounds_m.shape == (2, 3) and (model.bounds_m[0] <= model.bounds_m[1]).all(), "bounds_m")
    _require(model.filter.kind in FILTER_KINDS, "filter")
    _require(MIN_SPEED_M_S <= model.filter.speed_m_s <= MAX_SPEED_M_S, "speed_m_s")
    _require(0 < model.filter.correlation_time_s < 100, "correlation_time_s")
    _require(0 < model.filter.process_noise_m2_s < _MAX_PROCESS_NOISE_M2_S, "process_noise_m2_s")
    _require(1 <= model.filter.gate_variances <= filter_constants.MAX_GATE_VARIANCES, "gate_variances")
    _require(model.filter.min_scans_to_reset >= 1, "min_scans_to_reset")
    calibration = model.calibration
    _require(min(calibration.error_m, calibration.bandwidth_m, calibration.radius_scale) > 0, "calibration")
    _require(calibration.floor_error_ratio >= 1, "floor_error_ratio")
    if model.uses_motion_prior:
        _require(isinstance(model.estimator, model_types.RadioMap | model_types.KernelRegression), "uses_motion_prior")
    if model.is_room_classifier:
        _require(len(model.rooms) == len(model.floors) == model.floors[-1] + 1, "rooms")
    else:
        _require(all(len(room.corners_m) > 2 for room in model.rooms), "rooms")
    _require(all(len(obstacle.points_m) > 1 for obstacle in model.structure.obstacles), "obstacles")
    _check_estimator(model.estimator, model)
    if model.survey:
        _check_survey(model.survey, model)
