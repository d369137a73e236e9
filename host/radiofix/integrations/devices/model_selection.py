"""Chooses the model that locates the site's devices, and updates it when anchors move in site.toml."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from radiofix_codegen.generate import can_run_on_node
from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, AnchorPosition, Model, RadioMap

from ...errors import RadiofixError, format_names
from ...gateway.session import GatewaySession
from ...io.model_file import load_model
from ...site import Site
from ...site.anchor_matching import has_moved, match_anchors
from ...site.model_compatibility import check_model_compatibility, map_site_to_model_names
from ...site.model_history import ModelHistory, compute_model_id
from ...training.data import to_local_rooms, to_local_structure
from ...training.propagation import AnchorLayout, PathLossModel
from ...training.unsupervised.fault_detection import MOVED
from ...training.unsupervised.learn import build_initial_model

log = logging.getLogger(__name__)
_POSITION_TOLERANCE_M = 0.01  # an initial model follows every larger change, since it has no measurements to lose


def _get_history(session: GatewaySession) -> ModelHistory:
    site = session.site.to_device_site()
    return ModelHistory(site.get_data_directory(session.is_simulated), site is not session.site)


def _find_moved_anchors(model: Model, site: Site) -> dict[str, AnchorPosition]:
    """Return the new position of each anchor that has moved, by its name in `model`."""
    current = match_anchors(model.anchor_positions, site.get_measured_anchors().to_records())
    return {
        old.name: replace(current[old.name], name=old.name)
        for old in model.anchor_positions
        if old.name in current and old.name in model.anchors and has_moved(old, current[old.name])
    }


def _has_same_anchors(model: Model, site: Site) -> bool:
    """Return whether `site` has exactly the model's anchors, at the same positions, where it gives any."""
    anchors = site.get_measured_anchors().to_records()
    current = match_anchors(model.anchor_positions, anchors)
    positioned_names = {anchor.name for anchor in anchors if not math.isnan(anchor.x_m)}
    if len(current) < len(model.anchor_positions) or positioned_names - {anchor.name for anchor in current.values()}:
        return False
    return not any(
        math.dist((old.x_m, old.y_m), (new.x_m, new.y_m)) > _POSITION_TOLERANCE_M or has_moved(old, new)
        for old in model.anchor_positions
        for new in [current[old.name]]
    )


def _move_anchors(model: Model, moved: dict[str, AnchorPosition], relearned_names: set[str]) -> Model | None:
    """Return `model` with the `moved` anchors, or None if it has no radio map or half of its anchors moved.

    The log-distance path-loss model is fitted to the map, and each moved anchor's RSSI changes by
    prediction(new position) - prediction(old position). Anchors in `relearned_names` keep their RSSI.
    """
    radio_map = model.estimator
    if not isinstance(radio_map, RadioMap) or 2 * len(moved) >= len(model.anchors):
        return None
    new_positions = tuple(moved.get(anchor.name, anchor) for anchor in model.anchor_positions)
    if any(anchor.floor not in (None, *model.floors) for anchor in moved.values()):
        return None
    names = [anchor.name for anchor in new_positions if anchor.name in model.anchors]
    columns = [model.anchors.index(name) for name in names]
    rooms = to_local_rooms(model.rooms, model.floors, np.zeros(3))
    structure = to_local_structure(model.structure, model.floors, np.zeros(3))

    def compute_loss_terms(anchors: tuple[AnchorPosition, ...]) -> np.ndarray:
        anchors = tuple(anchor for anchor in anchors if anchor.name in names)
        floors = [model.floors.index(anchor.floor) if anchor.floor in model.floors else math.nan for anchor in anchors]
        anchors_m = np.array([(anchor.x_m, anchor.y_m) for anchor in anchors])
        heights_m = np.array([structure.get_relative_height_m(anchor.height_m) for anchor in anchors])
        layout = AnchorLayout(anchors_m, np.array(floors, float), rooms, structure, heights_m)
        return layout.compute_loss_terms(radio_map.reference_points)

    old_terms = compute_loss_terms(model.anchor_positions)
    rssi_dbm = radio_map.rssi_dbm.copy()
    trend = PathLossModel.fit(old_terms, rssi_dbm[:, columns], np.ones((len(rssi_dbm), len(columns))))
    change_db = trend.predict_rssi_dbm(compute_loss_terms(new_positions)) - trend.predict_rssi_dbm(old_terms)
    change_db[:, np.isin(names, list(relearned_names))] = 0
    rssi_dbm[:, columns] = np.clip(
        rssi_dbm[:, columns] + np.round(2 * change_db) / 2, RSSI_DBM_BY_CODE[0], RSSI_DBM_BY_CODE[-1]
    )
    return replace(model, estimator=replace(radio_map, rssi_dbm=rssi_dbm), anchor_positions=new_positions)


def _adapt_unstored_model(model: Model, site: Site) -> Model:
    """Return `model` for the anchors' current positions. Raises RadiofixError if it cannot be adapted."""
    if not (moved := _find_moved_anchors(model, site)):
        return model
    if adapted := _move_anchors(model, moved, set()):
        return adapted
    raise RadiofixError(
        f"the model has {format_names(list(moved))} at other positions than {site.path}; "
        "run `radiofix monitor` without --model, which makes a new one"
    )


def _update_history(session: GatewaySession, model: Model) -> Model:
    """Return the history's current `model` for the anchors' current positions, and store it if it has changed."""
    site = session.site.to_device_site()
    history = _get_history(session)
    moved = _find_moved_anchors(model, site)
    if _has_same_anchors(model, site) if model.is_initial else not moved:
        return model
    relearned_names: set[str] = set()  # recalibration detected these moves before site.toml was edited
    for change in (change for change in history.read_changes() if not change.undone):
        names = {anchor for anchor, kind, _ in change.faults if kind == MOVED}
        relearned_names = relearned_names | names if change.by == "healing" else set()
    adapted = None if model.is_initial else _move_anchors(model, moved, relearned_names)
    adapted = adapted or build_initial_model(site.get_measured_anchors(), session.log.path)
    description = f"{format_names(list(moved))} moved in site.toml" if moved else "the anchors changed in site.toml"
    log.info("The devices have a new map: %s", description)
    history.add_model(adapted, description, "healing" if session.site.heal else "user", t=session.clock.wall_time())
    return adapted


def update_model(session: GatewaySession, model: Model, is_stored: bool) -> Model:
    """Return the devices' `model` after a change of site.toml. `is_stored` is as `select_device_model` returned it.

    Raises RadiofixError if no model fits the new anchors.
    """
    if is_stored:
        return _update_history(session, _get_history(session).load_current_model() or model)
    return _adapt_unstored_model(model, session.site.to_device_site())


def select_device_model(session: GatewaySession, path: Path | None) -> tuple[Model, bool]:
    """Return the devices' model, and whether it is stored in the history, where recalibration may replace it.

    It is the model at `path`, else the history's, else an initial one. A model at `path` is not stored if tags
    share the history. Raises RadiofixError if the model is not this site's.
    """
    site = session.site.to_device_site()
    history = _get_history(session)
    if not site.devices:
        log.warning("%s lists no devices, so none is located; `radiofix devices` finds yours", site.path)
    receivers = {normalise_anchor_name(anchor.name) for anchor in site.anchors if anchor.listen or not anchor.number}
    if not receivers:
        raise RadiofixError(f"{site.path} has no ESPresense node; list each as an anchor with no number")
    if path:
        source_model = load_model(path)
        model = _adapt_unstored_model(source_model, site)
    else:
        source_model = history.load_current_model() or build_initial_model(
            site.get_measured_anchors(), session.log.path
        )
        model = _update_history(session, source_model)
    if not receivers & (set(model.anchors) | map_site_to_model_names(site, model).keys()):
        raise RadiofixError(
            f"the model's anchors ({format_names(model.anchors)}) include no listening anchor or ESPresense node"
        )
    check_model_compatibility(site, model, session.is_simulated)
    if not can_run_on_node(model) or (path and site.tags):
        return model, False
    user_changes = [change for change in history.read_changes() if change.by == "user" and not change.undone]
    # A restart with the same model must not discard its later recalibrations.
    if not user_changes or (path and compute_model_id(source_model) not in history.get_model_ids(user_changes[-1])):
        history.add_model(source_model, f"given to monitor as {path.name}" if path else source_model.settings)
    return update_model(session, model, is_stored=True), True
