"""Predicts a site's routes to its gateways and the load on its channel, and suggests which anchors to make gateways."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import dijkstra

from radiofix_codegen.model.model_types import Array
from radiofix_node.network.link_cost import compute_link_cost
from radiofix_node.protocol import messages

from ..errors import format_names
from ..site import Site
from . import building_model
from .medium import compute_airtime_us
from .planner import build_grid

# The highest loads that the virtual site has carried; see docs/benchmarks.md.
MAX_CHANNEL_UTILIZATION = 0.67
MAX_GATEWAY_FIXES_PER_S = 140
_FRAME_AIRTIME_S = (
    compute_airtime_us(32) / 1e6
)  # a typical payload; with it, the utilization matches the virtual site's
_FRAMES_PER_HOP = 2  # a report and its acknowledgement
_MIN_LINK_RSSI_DBM = building_model.SENSITIVITY_DBM + building_model.SHADOWING_STD_DB  # a margin for shadowing
# A link's weight is its cost times this, plus 1, so that a route's weight modulo this is its hop count.
_HOP_MODULUS = messages.MAX_ANCHOR + 1
_MAX_SUGGESTED_GATEWAYS = 16
_TAG_POINT_COUNT = 600


@dataclass(frozen=True)
class NetworkReport:
    """The modelled network with the anchors `gateways`. Each load is the highest at any anchor or gateway."""

    gateways: list[str]
    max_hop_count: int
    unreachable_anchors: list[str]  # without a route of at most MAX_HOPS hops
    uncovered_fraction: float  # of the area: where a tag has no link to an anchor with a route
    channel_utilization: float
    gateway_fixes_per_s: float

    @property
    def needs_gateway(self) -> bool:
        """Whether an anchor has no route, or a gateway is overloaded."""
        return bool(self.unreachable_anchors) or self.gateway_fixes_per_s > MAX_GATEWAY_FIXES_PER_S

    def describe_problems(self) -> list[str]:
        """Return one line for each limit that the network exceeds."""
        problems = []
        if self.unreachable_anchors:
            problems.append(
                f"no route of at most {messages.MAX_HOPS} hops reaches a gateway from "
                f"{format_names(self.unreachable_anchors)}; add gateways or anchors"
            )
        if round(self.uncovered_fraction, 2):
            problems.append(f"in {self.uncovered_fraction:.0%} of the area, a tag's reports cannot reach a gateway")
        if self.gateway_fixes_per_s > MAX_GATEWAY_FIXES_PER_S:
            problems.append(
                f"a gateway receives {self.gateway_fixes_per_s:.0f} fixes a second, above the limit of "
                f"{MAX_GATEWAY_FIXES_PER_S}; add gateways, or raise interval_s"
            )
        if self.channel_utilization > MAX_CHANNEL_UTILIZATION:
            problems.append(
                f"the channel utilization reaches {self.channel_utilization:.0%}, above the limit of "
                f"{MAX_CHANNEL_UTILIZATION:.0%}; raise interval_s, add gateways, or compare the other mode"
            )
        return problems


def _compute_link_weights(rssi_dbm: Array) -> Array:
    """Return the weight of each link from the firmware's routing cost, or infinity where there is no link."""
    is_link = rssi_dbm > _MIN_LINK_RSSI_DBM
    weights = np.full(rssi_dbm.shape, np.inf)
    weights[is_link] = [compute_link_cost(round(value)) * _HOP_MODULUS + 1 for value in rssi_dbm[is_link].tolist()]
    return weights


def compute_fix_rate_per_s(site: Site, tag_count: int | None) -> float:
    """Return the fixes a second of `tag_count` tags at the site's interval, or else of its own tags, all moving."""
    if tag_count is not None:
        return tag_count / site.interval_s
    return sum(1 / (tag.interval_s or site.interval_s) for tag in site.tags)


def has_network(site: Site) -> bool:
    """Return whether the site's reports travel by radio, over anchors of which at least one can be a gateway."""
    return site.report == "radio" and bool(site.numbered_anchors.keys() - site.ble_anchor_numbers)


class NetworkForecast:
    """The network of a site for which `has_network` is true, with `fix_rate_per_s` spread evenly over its area."""

    def __init__(self, site: Site, fix_rate_per_s: float) -> None:
        self._site = site
        anchors = [anchor for anchor in site.anchors if anchor.number]
        self._names = [anchor.name for anchor in anchors]
        ble_numbers = site.ble_anchor_numbers
        self._is_relay = np.array([anchor.number not in ble_numbers for anchor in anchors])
        building = building_model.BuildingModel(site)
        points, _ = build_grid(site, _TAG_POINT_COUNT)
        self._point_rate_per_s = fix_rate_per_s / len(points)
        positions = np.array([anchor.position for anchor in anchors])
        heights_m = np.array([building.get_relative_height_m(name) for name in self._names])
        targets = np.r_[positions, points]
        target_heights_m = np.pad(heights_m, (0, len(points)))
        rows_dbm = [
            building.compute_path_loss_rssi_dbm(position, targets, target_heights_m - height_m)
            for position, height_m in zip(positions, heights_m, strict=True)
        ]
        rssi_dbm = np.array(rows_dbm) + site.txpower_dbm - building_model.REFERENCE_TXPOWER_DBM
        self._anchor_rssi_dbm, self._tag_rssi_dbm = np.hsplit(rssi_dbm, [len(anchors)])
        weights = _compute_link_weights(np.where(self._is_relay[:, None], rssi_dbm, -np.inf))
        link_weights, self._tag_weights = np.hsplit(weights, [len(anchors)])
        # For each gateway and anchor: the weight of the cheapest route, and the anchor's next hop on it.
        self._route_weights, self._next_hops = dijkstra(link_weights, return_predecessors=True)

    @staticmethod
    def _count_hops(route_weights: Array) -> Array:
        """Return the hop count of each route, or one more than the limit where there is none."""
        return np.asarray(np.nan_to_num(route_weights, posinf=messages.MAX_HOPS + 1).astype(int) % _HOP_MODULUS)

    def _compute_utilization(self, relayed_per_s: Array) -> float:
        """Return the highest channel utilization at an anchor, when each forwards `relayed_per_s` fixes by radio."""
        site = self._site
        anchor_frames_per_s = _FRAMES_PER_HOP * relayed_per_s
        tag_frames_per_fix = _FRAMES_PER_HOP
        if site.mode == "beacon":
            anchor_frames_per_s += self._is_relay * 1000 / messages.BEACON_CYCLE_MS
        elif site.radio == "espnow":  # the ping carries the report, and every anchor that receives it replies
            tag_frames_per_fix = 1
            pinging_point_counts = (self._tag_rssi_dbm > building_model.SENSITIVITY_DBM).sum(axis=1)
            anchor_frames_per_s += self._is_relay * pinging_point_counts * self._point_rate_per_s
        frames_per_s = (self._anchor_rssi_dbm > _MIN_LINK_RSSI_DBM) @ anchor_frames_per_s
        point_counts = (self._tag_rssi_dbm > _MIN_LINK_RSSI_DBM).sum(axis=1)
        frames_per_s += tag_frames_per_fix * point_counts * self._point_rate_per_s
        return float(frames_per_s.max() * _FRAME_AIRTIME_S)

    def evaluate_gateways(self, gateway_names: list[str]) -> NetworkReport:
        """Return the network in which each anchor and tag takes its cheapest route to one of `gateway_names`."""
        gateways = np.array([self._names.index(name) for name in gateway_names])
        anchor_gateways = gateways[self._route_weights[gateways].argmin(axis=0)]
        route_weights = self._route_weights[gateways].min(axis=0)
        hop_counts = self._count_hops(route_weights)
        has_route = hop_counts <= messages.MAX_HOPS
        tag_route_weights = self._tag_weights + np.where(has_route, route_weights, np.inf)[:, None]
        is_covered = np.isfinite(tag_route_weights).any(axis=0)
        first_anchors = tag_route_weights.argmin(axis=0)[is_covered]
        fixes_per_s = np.bincount(first_anchors, minlength=len(self._names)) * float(self._point_rate_per_s)
        for anchor in np.argsort(-route_weights):  # children before their parents
            if has_route[anchor] and hop_counts[anchor]:
                fixes_per_s[self._next_hops[anchor_gateways[anchor], anchor]] += fixes_per_s[anchor]
        return NetworkReport(
            gateways=gateway_names,
            max_hop_count=int(hop_counts[np.isfinite(route_weights)].max()),
            unreachable_anchors=[self._names[index] for index in np.flatnonzero(~has_route)],
            uncovered_fraction=float(1 - is_covered.mean()),
            channel_utilization=self._compute_utilization(fixes_per_s * (hop_counts > 0)),
            gateway_fixes_per_s=float(fixes_per_s[gateways].max()),
        )

    def _find_best_gateway(self, other_gateways: list[int]) -> int:
        """Return the anchor that, beside `other_gateways`, leaves the fewest without a route, then the least cost."""
        other_weights = self._route_weights[other_gateways].min(axis=0, initial=np.inf)
        route_weights = np.minimum(self._route_weights, other_weights)
        unreachable_counts = (self._count_hops(route_weights) > messages.MAX_HOPS).sum(axis=1)
        total_weights = np.nan_to_num(route_weights, posinf=0).sum(axis=1)
        is_excluded = ~self._is_relay
        is_excluded[other_gateways] = True
        return int(np.lexsort([total_weights, unreachable_counts, is_excluded])[0])

    def suggest_gateways(self, min_count: int) -> NetworkReport:
        """Return the network with at least `min_count` gateways, and more while it needs them, by greedy selection."""
        max_count = min(max(min_count, _MAX_SUGGESTED_GATEWAYS), self._is_relay.sum())
        gateways: list[int] = []
        while True:
            gateways.append(self._find_best_gateway(gateways))
            for _ in range(len(gateways)):  # one pass of coordinate descent
                gateways = [*gateways[1:], self._find_best_gateway(gateways[1:])]
            report = self.evaluate_gateways([self._names[index] for index in sorted(gateways)])
            if len(gateways) == max_count or (len(gateways) >= min_count and not report.needs_gateway):
                return report
