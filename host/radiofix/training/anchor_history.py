"""Updates a survey or a model for anchors that have been renamed, moved or removed since it was made."""

import logging
from dataclasses import replace

import numpy as np

from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import AnchorPosition, Model, RadioMap

from ..errors import format_names
from ..io.scans import Anchors, Scans
from ..site.anchor_matching import has_moved, match_anchors

log = logging.getLogger(__name__)


def find_moved_anchors(
    previous: tuple[AnchorPosition, ...], current: tuple[AnchorPosition, ...]
) -> dict[str, AnchorPosition]:
    """Return the current record of each previous anchor that has moved, by its previous name."""
    matches = match_anchors(previous, current)
    return {
        anchor.name: matches[anchor.name]
        for anchor in previous
        if anchor.name in matches and has_moved(anchor, matches[anchor.name])
    }


def rename_model_anchors(model: Model, anchors: Anchors) -> Model:
    """Return `model`, whose estimator is a radio map, with the names that its anchors have in `anchors`.

    The model is returned unchanged if renaming would give two anchors one name.
    """
    matches = match_anchors(model.anchor_positions, anchors.to_records())

    def get_current_name(name: str) -> str:
        return matches[name].name if name in matches else name

    names = tuple(map(get_current_name, model.anchors))
    if names == model.anchors or len(set(names)) < len(names):
        return model
    radio_map = model.estimator
    assert isinstance(radio_map, RadioMap)
    order = sorted(range(len(names)), key=lambda column: encode_anchor_id(names[column]))
    outside_dbm = None if radio_map.outside_rssi_dbm is None else radio_map.outside_rssi_dbm[:, order]
    positions = tuple(replace(anchor, name=get_current_name(anchor.name)) for anchor in model.anchor_positions)
    return replace(
        model,
        anchors=tuple(names[column] for column in order),
        estimator=replace(radio_map, rssi_dbm=radio_map.rssi_dbm[:, order], outside_rssi_dbm=outside_dbm),
        anchor_positions=positions,
        survey=model.survey and replace(model.survey, anchors=tuple(map(get_current_name, model.survey.anchors))),
    )


def reconcile_scans(scans: Scans, anchors: Anchors | None) -> Scans:
    """Return `scans` with the current names in `anchors`, and without the anchors that were moved or removed."""
    if not scans.recorded_anchors or not anchors or scans.recorded_anchors is anchors:
        return scans
    previous = scans.recorded_anchors.to_records()
    matches = match_anchors(previous, anchors.to_records())
    moved_names = list(find_moved_anchors(previous, anchors.to_records()))
    if moved_names:
        log.warning(
            "%s moved after the survey, so it is left out; `radiofix learn --model` learns it again",
            format_names(moved_names),
        )
    has_numbers = any(anchors.numbers)
    removed_names = [anchor.name for anchor in previous if has_numbers and anchor.number and anchor.name not in matches]
    valid_names = tuple(name for name in scans.anchors if name not in removed_names and name not in moved_names)
    return replace(
        scans,
        anchors=tuple(matches[name].name if name in matches else name for name in valid_names),
        rssi_dbm=np.asarray(scans.get_rssi_dbm(valid_names)),
        absent_mask=scans.get_absent_mask(valid_names),
    )
