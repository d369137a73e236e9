"""Finds a site's gateways from site.toml and from the node statuses in the log, since an older site marks none."""

from itertools import product

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ..gateway.clock import HOST_CLOCK
from ..gateway.health import HealthTracker
from ..log.fix_log import LOG_FILE, FixLog
from ..site import Site
from ..site.node_registry import NodeRegistry


def _read_roles(site: Site, is_simulated: bool) -> dict[int, str]:
    """Return the role that each of the site's anchors last reported, by number."""
    if not (log_path := site.get_data_directory(is_simulated) / LOG_FILE).exists():
        return {}
    with FixLog(log_path, create=False) as fix_log:
        statuses = HealthTracker(site, fix_log, HOST_CLOCK).statuses
    return {number: statuses[number].role for number in site.numbered_anchors if number in statuses}


def may_be_only_gateway(site: Site, name: str) -> bool:
    """Return whether the anchor `name` may be the only gateway, of the real boards or of the simulated ones.

    An anchor that has never reported may be a gateway if it was flashed, or has `gateway = true`.
    """
    numbers = [
        number
        for number, anchor in site.numbered_anchors.items()
        if normalise_anchor_name(anchor) == normalise_anchor_name(name)
    ]
    for number, is_simulated in product(numbers, (False, True)):
        roles = _read_roles(site, is_simulated)
        is_flashed = number in NodeRegistry(site, is_simulated).number_by_chip_id.values()
        is_marked = not is_simulated and any(anchor.number == number for anchor in site.gateways)
        role = roles.pop(number, "gateway" if is_flashed or is_marked else "")
        if role == "gateway" and "gateway" not in roles.values():
            return True
    return False
