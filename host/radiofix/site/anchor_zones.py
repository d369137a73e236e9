"""Finds the zone in which each anchor is mounted."""

import numpy as np

from .floor_plan import find_room_indices
from .site import Site


def find_anchor_zones(site: Site) -> dict[str, str]:
    """Return the name of the zone that contains each anchor, by the anchor's name, for those that are in one."""
    positions = np.reshape([anchor.position for anchor in site.anchors], (-1, 3))
    zone_indices = find_room_indices(site.rooms, positions[:, :2], positions[:, 2])
    pairs = zip(site.anchors, zone_indices, strict=True)
    return {anchor.name: site.zones[index].name for anchor, index in pairs if index >= 0}
