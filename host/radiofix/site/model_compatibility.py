"""Checks that a model was made for a site, and maps between the model's anchor names and the site's."""

import logging
import math

import numpy as np

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import AnchorPosition, Model

from ..errors import RadiofixError, format_names
from .anchor_matching import has_moved, match_anchors
from .site import Site

log = logging.getLogger(__name__)
# Of the site's extent: the limit on the median distance from an anchor to its RSSI peak in the survey.
_MAX_ANCHOR_OFFSET_FRACTION = 0.3
_MIN_ANCHORS_FOR_OFFSET_TEST = 3


def _match_positioned_anchors(site: Site, model: Model) -> dict[str, AnchorPosition]:
    """Return the site's anchor for the name of each anchor whose position the model recorded."""
    return match_anchors(model.anchor_positions, site.get_measured_anchors().to_records())


def _map_model_to_site_names(site: Site, model: Model) -> dict[str, str]:
    """Return the site's name for each of the model's anchors. One without a recorded position matches by name."""
    positioned_names = {anchor.name for anchor in model.anchor_positions}
    by_name = {name: name for name in model.anchors if name not in positioned_names and name in site.anchor_names}
    matches = _match_positioned_anchors(site, model)
    return by_name | {name: anchor.name for name, anchor in matches.items() if name in model.anchors}


def map_site_to_model_names(site: Site, model: Model) -> dict[str, str]:
    """Return the model's name for the normalised name of each of the site's anchors that the model has."""
    return {site_name: model_name for model_name, site_name in _map_model_to_site_names(site, model).items()}


def map_numbers_to_model_names(site: Site, model: Model) -> dict[int, str]:
    """Return the model's name for the node number of each of the site's anchors that the model has."""
    model_names = map_site_to_model_names(site, model)
    site_names = {number: normalise_anchor_name(name) for number, name in site.numbered_anchors.items()}
    return {number: model_names[name] for number, name in site_names.items() if name in model_names}


def _is_survey_from_another_site(site: Site, model: Model, site_names: dict[str, str]) -> bool:
    """Return whether a model without anchor positions has its RSSI peaks far from the site's anchors."""
    survey = model.survey
    if not survey or model.anchor_positions or model.is_room_classifier:
        return False
    points_m = survey.reference_points.xyz_m[:, :2]
    peak_indices = np.nan_to_num(survey.rssi_dbm.astype(float), nan=-math.inf).argmax(axis=0)
    positions_m = {normalise_anchor_name(anchor.name): (anchor.x, anchor.y) for anchor in site.positioned_anchors}
    offsets_m = []
    for name, peak_index in zip(survey.anchors, peak_indices, strict=True):
        if site_names.get(name) in positions_m:
            distances_m = np.linalg.norm(points_m - positions_m[site_names[name]], axis=1)
            # An anchor outside the surveyed area peaks at its edge, so the nearest reference point is the baseline.
            offsets_m.append(distances_m[peak_index] - distances_m.min())
    max_offset_m = _MAX_ANCHOR_OFFSET_FRACTION * site.extent_m
    return len(offsets_m) >= _MIN_ANCHORS_FOR_OFFSET_TEST and float(np.median(offsets_m)) > max_offset_m


def check_model_compatibility(site: Site, model: Model, simulated: bool) -> None:
    """Raise RadiofixError unless `model` has the anchors of `site` at their positions.

    A model from simulated scans is accepted only if the boards are `simulated`.
    """
    if model.simulated and not simulated:
        raise RadiofixError("the model was made from simulated scans, and these boards are real; make one from theirs")
    site_names = _map_model_to_site_names(site, model)
    # Access points and third-party beacons need not be listed, so only the site's own nodes can contradict a model.
    has_measured_nodes = any(anchor.number for anchor in site.anchors if site.is_measured_by_tags(anchor))
    if not site_names and (site.radio == "espnow" or has_measured_nodes):
        raise RadiofixError(f"the model's anchors ({format_names(model.anchors)}) are none of this site's")
    matches = _match_positioned_anchors(site, model)
    moved_names = [
        matches[anchor.name].name
        for anchor in model.anchor_positions
        if anchor.name in site_names and has_moved(anchor, matches[anchor.name])
    ]
    if moved_names:
        raise RadiofixError(
            f"the model has {format_names(moved_names)} at other positions than site.toml; "
            "walk around, and run `radiofix learn --model`"
        )
    if _is_survey_from_another_site(site, model, site_names):
        raise RadiofixError(
            "in the model's survey, the anchors are strongest far from their positions in site.toml; is it this site's?"
        )
    if site.radio == "espnow" and (missing := sorted(set(model.anchors) - site_names.keys())):
        if 2 * len(missing) >= len(model.anchors):
            raise RadiofixError(f"most of the model's anchors ({format_names(missing)}) are not this site's")
        log.warning("The model's anchors %s are not in site.toml, so tags will not detect them", format_names(missing))
