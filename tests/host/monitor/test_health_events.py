"""Faults of nodes are announced once when they start and once when they end, also across a restart of the monitor."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from radiofix.gateway.session import GatewaySession
from radiofix.integrations.mqtt.publisher import Publisher
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from support.commands import run_command
from support.fixes import SteppedClock, make_fix
from support.sites import make_site, start_virtual_site


def run_monitor(site, clock, fixes):
    """Start a monitor, give it `fixes`, and return its health events on MQTT and the problem of the first tag."""
    payloads = []

    def publish(topic, payload, **_):
        if topic.endswith("/health"):
            payloads.append(json.loads(payload))

    broker = SimpleNamespace(client=SimpleNamespace(publish=publish, is_connected=lambda: False))
    with FixLog(Path("fixes.db")) as fix_log, GatewaySession(site, fix_log, [], clock) as session:
        monitor = Monitor(session)
        for fix in fixes:
            session.add_fix(fix)
        monitor.run([Publisher(broker, monitor, 1, "homeassistant")], 2)
        problem = next(row["problem"] for row in session.health.get_status_rows() if row["name"] == "tag1")
    return [(payload["event"], payload["tag"], payload["detail"]) for payload in payloads], problem


@pytest.mark.parametrize(
    ("key", "full", "low", "marginal", "detail"),
    [("battery_v", 4.1, 3.3, 3.45, "3.3 V"), ("battery", 90, 9, 18, "9 %")],
)
def test_a_low_battery_is_announced_once(key, full, low, marginal, detail):
    site = make_site()
    clock = SteppedClock(1.8e9)

    def make_battery_fix(value):
        return replace(make_fix(clock.time(), 1, 1, node=site.tags[0].number), values={key: value})

    backlog_fix = make_battery_fix(full)
    assert run_monitor(site, clock, [make_battery_fix(full), make_battery_fix("low")]) == ([], None)
    events, problem = run_monitor(site, clock, [make_battery_fix(low), backlog_fix])
    assert (events, problem) == ([("battery_low", "tag1", detail)], f"low battery: {detail}")
    assert run_monitor(site, clock, [make_battery_fix(marginal)])[0] == []
    assert run_monitor(site, clock, [make_battery_fix(full)]) == ([("battery_recovered", "tag1", "")], None)


def test_a_tag_has_its_own_battery_threshold():
    site = make_site()
    site.tags[0].battery_low_v = 2.2
    fix = replace(make_fix(1.8e9, 1, 1, node=site.tags[0].number), values={"battery_v": 2.9})
    assert run_monitor(site, SteppedClock(1.8e9), [fix]) == ([], None)


@pytest.mark.usefixtures("real_micropython")
def test_a_dead_anchor_and_a_dead_gateway_are_announced_once():
    site = make_site(tags=())
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, port):

        def collect_events(duration_s):
            output = run_command("monitor", "--port", port, "--json", "--duration", duration_s)
            return [(line["event"], line["name"]) for line in map(json.loads, output.splitlines())]

        assert collect_events(25) == []
        virtual.boards["hall"].power_off()
        assert collect_events(45) == [("anchor_dead", "hall")]
        assert collect_events(45) == []
        virtual.boards["desk"].power_off()
        assert "desk gateway_dead does not report" in run_command("monitor", "--port", port, "--duration", 15)
        assert collect_events(15) == []
        virtual.boards["desk"].power_on()
        virtual.boards["hall"].power_on()
        assert sorted(collect_events(45)) == [("anchor_recovered", "hall"), ("gateway_recovered", "desk")]
