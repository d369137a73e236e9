"""Matches the anchors that a model or a survey recorded to those of the current site."""

import math

from radiofix_codegen.model.model_types import AnchorPosition

from ..io.readers.packets import MIN_ANCHOR_MOVE_M


def has_moved(previous: AnchorPosition, current: AnchorPosition) -> bool:
    """Return whether the anchor changed floor, or moved by more than `MIN_ANCHOR_MOVE_M`."""
    has_changed_floor = None not in (previous.floor, current.floor) and previous.floor != current.floor
    distance_m = math.dist((previous.x_m, previous.y_m), (current.x_m, current.y_m))
    return has_changed_floor or distance_m > MIN_ANCHOR_MOVE_M


def _round_position(anchor: AnchorPosition) -> tuple[float, float]:
    """Return x and y in metres, rounded to centimetres."""
    return round(anchor.x_m, 2), round(anchor.y_m, 2)


def match_anchors(
    previous: tuple[AnchorPosition, ...], current: tuple[AnchorPosition, ...]
) -> dict[str, AnchorPosition]:
    """Return the `current` anchor for the name of each `previous` anchor that still exists.

    Anchors match by node number where both sides have numbers. Otherwise they match by name, and then by position.
    """
    previous_names = {anchor.name for anchor in previous}
    by_number = {anchor.number: anchor for anchor in current if anchor.number}
    by_name = {anchor.name: anchor for anchor in current}
    by_position = {_round_position(anchor): anchor for anchor in current if anchor.name not in previous_names}
    matches = {}
    for anchor in previous:
        if anchor.number and by_number:
            match = by_number.get(anchor.number)
        else:
            match = by_name.get(anchor.name) or by_position.get(_round_position(anchor))
        if match:
            matches[anchor.name] = match
    return matches
