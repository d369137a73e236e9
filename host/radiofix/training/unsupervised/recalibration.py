"""Builds a recalibrated model from the faults that are detected, if it explains held-out scans better."""

from dataclasses import replace

import numpy as np

from radiofix_codegen.layouts.radio_map import MAX_ANCHORS
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, AnchorPosition, Array, Model, RadioMap, encode_rssi

from ...errors import RadiofixError
from ...io.scans import Anchors, Scans
from ..anchor_history import find_moved_anchors, rename_model_anchors
from ..ranging import MIN_ANCHOR_COUNT
from . import consistency
from .coverage import compute_coverage, has_motion
from .fault_detection import (
    MIN_INDEPENDENT_POSITION_COUNT,
    NEW,
    SCORE_ITERATION_COUNT,
    STUCK,
    Fault,
    FaultDetector,
    apply_changes,
    create_gain_fault,
    create_stuck_fault,
    find_stuck_anchors,
    get_mapped_mask,
)
from .result import LearningResult
from .trajectories import Trajectories, build_trajectories
from .waypoints import check_waypoints_in_bounds, localise_waypoints

_MIN_IMPROVEMENT_NATS = 0.02  # in the marginal log-likelihood of each held-out scan
_SHADOWING_LEARNING_RATE = 0.5  # for a map that was itself learned from trajectories


def _remove_stuck_anchors(detector: FaultDetector, trajectories: Trajectories, expected_dbm: Array) -> list[Fault]:
    """Set the columns of stuck anchors to NaN in place, but keep at least three anchors."""
    columns = np.flatnonzero(find_stuck_anchors(trajectories) & get_mapped_mask(expected_dbm))
    faults = []
    for column in columns[: len(detector.model.anchors) - MIN_ANCHOR_COUNT].tolist():
        faults.append(create_stuck_fault(detector.anchor_names[column], trajectories, column))
        expected_dbm[:, column] = np.nan
    return faults


def _learn_declared_anchors(
    detector: FaultDetector, trajectories: Trajectories, expected_dbm: Array, moved_anchors: dict[str, AnchorPosition]
) -> list[Fault]:
    """Fit the columns of `moved_anchors` and of the new anchors in place, where there are enough readings."""
    positions = {
        detector.anchor_names.index(name): detector.to_local_position(replace(anchor, floor=anchor.floor or 0))
        for name, anchor in moved_anchors.items()
    }
    for column in range(len(detector.model.anchors), len(detector.anchor_names)):
        positions[column] = detector.anchor_positions[column]
    if not positions:
        return []
    _, posterior = detector.estimate_anchor_gains(trajectories, expected_dbm, SCORE_ITERATION_COUNT, list(positions))
    is_stuck = find_stuck_anchors(trajectories)
    position_counts = detector.count_independent_positions(trajectories, posterior, expected_dbm)
    faults = []
    for column, position in positions.items():
        if is_stuck[column] or position_counts[column] < MIN_INDEPENDENT_POSITION_COUNT:
            continue
        if np.isnan(position).any():
            position = detector.estimate_anchor_position(trajectories, posterior, column)
        _, expected_dbm[:, column] = detector.relearn_column(trajectories, posterior, expected_dbm, column, position)
        detector.anchor_positions[column] = position
        faults.append(Fault(detector.anchor_names[column], NEW, f"is learned at {detector.format_position(position)}"))
    return faults


def _correct_gains(detector: FaultDetector, trajectories: Trajectories, expected_dbm: Array) -> list[Fault]:
    """Add each significant change of an anchor's gain to its column, in place."""
    faults = []
    for column, gain_db in detector.find_gain_changes_db(trajectories, expected_dbm).items():
        expected_dbm[:, column] += gain_db
        faults.append(create_gain_fault(detector.anchor_names[column], gain_db))
    return faults


def recalibrate_map(
    detector: FaultDetector, trajectories: Trajectories, moved_anchors: dict[str, AnchorPosition]
) -> tuple[Array, list[Fault]]:
    """Return the corrected map and the faults. `moved_anchors` has declared new positions, by anchor name."""
    expected_dbm = detector.expected_dbm.copy()
    faults = _remove_stuck_anchors(detector, trajectories, expected_dbm)
    faults += _learn_declared_anchors(detector, trajectories, expected_dbm, moved_anchors)
    changes = detector.select_changes(trajectories, expected_dbm)
    for change in changes:
        faults = [fault for fault in faults if fault.anchor != change.fault.anchor] + [change.fault]
    expected_dbm = apply_changes(expected_dbm, changes, with_shadowing=True)
    reported_names = {fault.anchor for fault in faults}
    faults += [
        fault for fault in _correct_gains(detector, trajectories, expected_dbm) if fault.anchor not in reported_names
    ]
    return expected_dbm, faults


def _build_model(detector: FaultDetector, expected_dbm: Array) -> Model:
    """Return the model with the map `expected_dbm`. Its survey summary is dropped if it lacks an anchor."""
    columns = np.flatnonzero(get_mapped_mask(expected_dbm)).tolist()
    columns.sort(key=lambda column: encode_anchor_id(detector.anchor_names[column]))
    names = tuple(detector.anchor_names[column] for column in columns)
    quantised_dbm = RSSI_DBM_BY_CODE[encode_rssi(expected_dbm[:, columns])]
    radio_map = detector.model.estimator
    assert isinstance(radio_map, RadioMap)
    radio_map = replace(
        radio_map,
        rssi_dbm=quantised_dbm[: len(radio_map.rssi_dbm)],
        outside_rssi_dbm=None if radio_map.outside_rssi_dbm is None else quantised_dbm[detector.grid.cell_count :],
    )
    survey = detector.model.survey
    if survey and not set(names) <= set(survey.anchors):
        survey = None
    return replace(detector.model, anchors=names, estimator=radio_map, survey=survey)


def _split_for_validation(trajectories: Trajectories) -> tuple[Trajectories, Trajectories]:
    """Return the first two thirds of the scans, and the rest."""
    rows = np.arange(len(trajectories))
    training_count = 2 * len(rows) // 3
    return trajectories.select_rows(rows[:training_count]), trajectories.select_rows(rows[training_count:])


def _find_new_anchors(model: Model, scans: Scans | None, anchors: Anchors | None) -> dict[str, AnchorPosition]:
    """Return, by name, the anchors that have a position and readings and are not in `model`, as many as it can take."""
    if not anchors or not scans:
        return {}
    new = [
        anchor for anchor in anchors.to_records() if anchor.name in scans.anchors and anchor.name not in model.anchors
    ]
    return {anchor.name: anchor for anchor in new[: MAX_ANCHORS - len(model.anchors)]}


def recalibrate_model(model: Model, scans: Scans | None, anchors: Anchors | None) -> LearningResult:
    """Correct `model` for faulty, moved and new anchors, if a correction from the earlier scans fits the later better.

    Raises RadiofixError if the model is not a radio map, or if the scans are white noise.
    """
    if model.is_room_classifier:
        raise RadiofixError("a room classifier has no map to recalibrate; survey more rooms, or learn with --anchors")
    if not isinstance(model.estimator, RadioMap):
        raise RadiofixError(
            f"only a radio map can be recalibrated, and this {model.method} model has none; "
            "the default method makes one on a site with a few dozen anchors at most, and `learn` on a larger one"
        )
    moved_anchors = {}
    if anchors:
        model = rename_model_anchors(model, anchors)
        all_moved = find_moved_anchors(model.anchor_positions, anchors.to_records())
        moved_anchors = {name: anchor for name, anchor in all_moved.items() if name in model.anchors}
    new_anchors = _find_new_anchors(model, scans, anchors)
    positions = (
        *(anchor for anchor in model.anchor_positions if anchor.name not in new_anchors),
        *new_anchors.values(),
    )
    detector = FaultDetector(replace(model, anchor_positions=positions), tuple(new_anchors))

    if scans and scans.waypoints is not None:
        check_waypoints_in_bounds(scans.waypoints[:, :2], model.bounds_m[:, :2])
    trajectories = localise_waypoints(build_trajectories(scans, detector.anchor_names), detector.origin_m, model.floors)
    posterior = None
    if has_motion(trajectories):
        consistency.check_not_noise(trajectories)
        trajectories = detector.remove_gain_offsets(trajectories)
        _, posterior = detector.estimate_anchor_gains(trajectories, detector.expected_dbm)
    coverage = compute_coverage(detector.grid, trajectories, posterior, detector.origin_m, model.floors)
    if not posterior:
        return LearningResult(model, coverage, is_changed=False)
    is_learned = model.map_source == "trajectories"

    def refit_map(subset: Trajectories) -> tuple[Array, list[Fault]]:
        expected_dbm, faults = recalibrate_map(detector, subset, moved_anchors)
        if is_learned:
            gains_db, subset_posterior = detector.estimate_anchor_gains(subset, expected_dbm)
            shadowing_db = detector.estimate_shadowing_db(subset, subset_posterior, expected_dbm + gains_db)
            expected_dbm = expected_dbm + _SHADOWING_LEARNING_RATE * shadowing_db
        return expected_dbm, faults

    training, validation = _split_for_validation(trajectories)
    expected_dbm, faults = refit_map(training)
    is_in_both = get_mapped_mask(expected_dbm) & get_mapped_mask(detector.expected_dbm)
    excluded_columns = np.flatnonzero(~is_in_both).tolist()
    improvement_nats = detector.compute_log_likelihood(validation, expected_dbm, excluded_columns)
    improvement_nats -= detector.compute_log_likelihood(validation, detector.expected_dbm, excluded_columns)
    # Adding, removing or redeclaring an anchor need only leave the fit of the other anchors no worse.
    is_structural = moved_anchors or any(fault.anchor in new_anchors or fault.kind == STUCK for fault in faults)
    if improvement_nats <= (-_MIN_IMPROVEMENT_NATS if is_structural else _MIN_IMPROVEMENT_NATS):
        return LearningResult(model, coverage, is_changed=False)

    expected_dbm, faults = refit_map(trajectories)
    positions = tuple(moved_anchors.get(anchor.name, anchor) for anchor in positions)
    recalibrated = replace(
        _build_model(detector, expected_dbm),
        anchor_positions=tuple(anchor for anchor in positions if np.isfinite(anchor.x_m)),
        simulated=model.simulated or bool(scans and scans.simulated),
    )
    return LearningResult(recalibrated, coverage, tuple(faults), bool(faults) or is_learned)
