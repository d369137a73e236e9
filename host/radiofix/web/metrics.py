"""The monitor's Prometheus metrics. No series has a tag's name, so their number does not grow with the tags."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from radiofix_node.positioning import kernel_runner

from ..log.records import Event, Fix
from ..monitor.site_state import TAG_STATUSES, count_tags_by_zone
from ..site import Site

# From one radio hop, past a fix that waits for the next ping, to one from a tag's backlog.
_DELAY_BUCKETS_S = (0.25, 0.5, 1, 2, 4, 6, 10, 30, 60, 600)


def _create_gauge(name: str, description: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge


class MonitorMetrics(Collector):
    """Counts what the monitor receives, and derives gauges from the live map's state, which `get_state` returns."""

    def __init__(self, site: Site, get_state: Callable[[], dict[str, Any]]) -> None:
        self._site = site
        self._get_state = get_state
        self._registry = registry = prometheus_client.CollectorRegistry()
        fix_counter = prometheus_client.Counter("radiofix_fixes", "Fixes logged.", ["status"], registry=registry)
        self._fix_counters = {status: fix_counter.labels(status) for status in kernel_runner.STATUSES}
        self._event_counter = prometheus_client.Counter("radiofix_events", "Events.", ["event"], registry=registry)
        self._delay_histogram = prometheus_client.Histogram(
            "radiofix_fix_delay_seconds", "Time from a fix to its logging.", buckets=_DELAY_BUCKETS_S, registry=registry
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def record_step(self, fixes: list[Fix], events: list[Event], now_s: float) -> None:
        """Count the results of one step of the monitor, which ended at `now_s` on the steady clock."""
        for fix in fixes:
            self._fix_counters[fix.status].inc()
            self._delay_histogram.observe(max(now_s - fix.steady_s, 0))
        for event in events:
            self._event_counter.labels(event.event).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges."""
        state = self._get_state()
        tag_counts = dict.fromkeys(TAG_STATUSES, 0) | Counter(row["status"] for row in state["tags"])
        yield _create_gauge("radiofix_tags", "Tags and devices by status.", "status", tag_counts)
        zone_counts = count_tags_by_zone(self._site, state["tags"])
        yield _create_gauge("radiofix_zone_tags", "Tags and devices in each zone.", "zone", zone_counts)
        anchor_gauge = GaugeMetricFamily(
            "radiofix_anchor_state", "1 for an anchor's state.", labels=["anchor", "state"]
        )
        for name, anchor_state in state["anchors"]:
            anchor_gauge.add_metric([name, anchor_state], 1)
        yield anchor_gauge
        yield GaugeMetricFamily("radiofix_connected", "1 while a gateway or a source responds.", state["connected"])
        yield GaugeMetricFamily("radiofix_state_age_seconds", "The age of these gauges.", state["snapshot_age_s"])

    async def send_metrics(self, _: web.Request) -> web.Response:
        """Respond in the Prometheus text format."""
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=prometheus_client.generate_latest(self._registry), headers=headers)
