"""MQTT publishing and the bridge between monitors, against a real Mosquitto on loopback."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from radiofix.cli.sessions import open_gateway_session
from radiofix.gateway.session import GatewaySession
from radiofix.integrations.mqtt.broker import Broker, to_slug
from radiofix.integrations.mqtt.connect import connect
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.site import load_site
from support.broker import wait_until
from support.commands import get_error_message, run_command
from support.fixes import make_fix
from support.sites import make_site, start_virtual_site

UNSAFE_NAME = '<b>Bob\'s "keys"/+#'


@pytest.fixture
def start_monitor(real_micropython):
    """Yield a function that starts a monitor of a virtual site, and returns it and a function that steps it."""
    site = make_site(tags=[UNSAFE_NAME], interval_s=1)
    with start_virtual_site(site, key=site.load_key()) as (virtual, port), ExitStack() as stack:

        def start_monitor(url, ca_file=None, bridge_mode=None, ports=(port,), log="fixes.db"):
            monitor = Monitor(stack.enter_context(open_gateway_session(load_site("."), list(ports), Path(log))))
            listeners = stack.enter_context(connect(monitor, url, ca_file, 10, bridge_mode))
            monitor.virtual = virtual
            return monitor, lambda: monitor.run(listeners, 0.2)

        yield start_monitor


@given(st.text(min_size=1), st.text(min_size=1))
def test_every_name_has_a_unique_and_safe_slug(first, second):
    assert to_slug(first).isascii()
    assert to_slug(first).replace("-", "a").replace("_", "a").isalnum()
    assert (to_slug(first) == to_slug(second)) == (first == second)


def test_home_assistant_finds_the_zone_as_a_sensor_and_is_not_flooded(mosquitto, start_monitor):
    monitor, step = start_monitor(mosquitto.url)
    wait_until(lambda: len(mosquitto.get_payloads("fix")) >= 60, step)
    config = next(
        config for config in map(json.loads, mosquitto.get_payloads("config")) if "zone" in config["components"]
    )
    sensor = config["components"]["zone"]
    tracker = config["components"]["presence"]
    assert (config["device"]["name"], sensor["platform"]) == (UNSAFE_NAME, "sensor")
    assert tracker["json_attributes_topic"] == sensor["state_topic"]
    assert "state_topic" not in config | tracker  # Home Assistant 2027.7 drops it for device trackers
    states = [json.loads(payload) for topic, payload in mosquitto.received if topic == sensor["state_topic"]]
    assert {state["zone"] for state in states} >= {"Living room", "Kitchen"}
    assert len(states) <= 8 + len(mosquitto.get_payloads("event"))
    assert (sensor["availability_topic"], b"online") in mosquitto.received

    mosquitto.client.publish("homeassistant/status", "online")
    wait_until(lambda: len(mosquitto.get_payloads("config")) == 4, step)
    monitor.virtual.boards["desk"].power_off()
    wait_until(lambda: mosquitto.get_payloads("status")[-1] == b"offline", step)


def test_an_outage_loses_nothing_from_the_log_and_ends_by_itself(mosquitto, start_monitor):
    monitor, step = start_monitor(mosquitto.url)
    wait_until(lambda: mosquitto.get_payloads("fix"), step)
    mosquitto.stop()
    for _ in range(200):
        step()
    mosquitto.received.clear()
    mosquitto.start()
    wait_until(lambda: mosquitto.get_payloads("config") and mosquitto.get_payloads("fix"), step)
    numbers = sorted(fix.number for fix in monitor.session.log.read_fixes())
    assert numbers[:45] == list(range(1, 46))


def test_tls_and_a_password(mosquitto, start_monitor, caplog):
    address = f"127.0.0.1:{mosquitto.tls_port}"
    start_monitor(f"mqtts://me:s%40cret@{address}", ports=(), log="a.db")
    start_monitor(f"mqtts://me:wrong@{address}", Path("ca.pem"), ports=(), log="b.db")
    wait_until(lambda: "not trusted" in caplog.text and "rejected the connection" in caplog.text)
    _, step = start_monitor(f"mqtts://me:s%40cret@{address}", Path("ca.pem"))
    wait_until(lambda: mosquitto.get_payloads("fix"), step)
    assert "cret" not in caplog.text


def test_a_killed_monitor_triggers_its_mqtt_last_will(mosquitto):
    make_site()
    command = [sys.executable, "-m", "radiofix", "monitor", "--json", "--join", "--mqtt", mosquitto.url]
    with subprocess.Popen(command) as monitor:
        try:
            wait_until(lambda: mosquitto.get_payloads("status"))
        finally:
            monitor.kill()
    wait_until(lambda: len(mosquitto.get_payloads("status")) == 2)
    assert mosquitto.get_payloads("status")[1] == b"offline"


def test_two_gateways_join_into_one_map(mosquitto, start_monitor):
    feeder, step_feeder = start_monitor(mosquitto.url, bridge_mode="feed", log="feeder.db")
    with FixLog(Path("fixes.db")) as log:
        log.set_simulated(simulated=True)
    joiner, step_joiner = start_monitor(mosquitto.url, bridge_mode="join", ports=())
    joiner.session.add_fix(make_fix(time.time(), 1, 1, tag="here", node=2000))
    wait_until(lambda: len(joiner.site_state.latest_fixes) == 2, lambda: (step_feeder(), step_joiner()))
    wait_until(
        lambda: joiner.session.is_connected and joiner.session.health.statuses, lambda: (step_feeder(), step_joiner())
    )
    assert {fix.key for fix in joiner.session.log.read_fixes() if fix.node == 1001} <= {
        fix.key for fix in feeder.session.log.read_fixes()
    }

    topic, payload = next((topic, payload) for topic, payload in mosquitto.received if b'"node":1001' in payload)
    mosquitto.client.publish(topic, payload.replace(b'"node":1001', b'"node":1002'), qos=1).wait_for_publish()
    for _ in range(3):
        step_joiner()
    assert 1002 not in {fix.node for fix in joiner.session.log.read_fixes()}


def test_a_feed_resends_its_fixes_after_a_broker_outage(mosquitto, start_monitor):
    feeder, step_feeder = start_monitor(mosquitto.url, bridge_mode="feed", log="feeder.db")
    with FixLog(Path("fixes.db")) as log:
        log.set_simulated(simulated=True)
    joiner, step_joiner = start_monitor(mosquitto.url, bridge_mode="join", ports=())

    def read_keys(monitor):
        return {fix.key for fix in monitor.session.log.read_fixes()}

    wait_until(lambda: read_keys(joiner), lambda: (step_feeder(), step_joiner()))
    mosquitto.stop()
    wait_until(lambda: len(read_keys(feeder) - read_keys(joiner)) > 20, step_feeder)
    expected_keys = read_keys(feeder)
    mosquitto.start()
    wait_until(lambda: expected_keys <= read_keys(joiner), lambda: (step_feeder(), step_joiner()))


def test_a_tag_that_vanished_long_ago_is_not_published_as_in_its_room(mosquitto, start_monitor):
    monitor, step = start_monitor(mosquitto.url)
    wait_until(
        lambda: any(b"Living room" in state or b"Kitchen" in state for state in mosquitto.get_payloads("state")), step
    )
    monitor.virtual.boards[UNSAFE_NAME].power_off()
    monitor.virtual.medium.wall_offset_s += 36_000
    with FixLog(Path("fixes.db")) as log:
        restarted = Monitor(GatewaySession(load_site("."), log, [], monitor.virtual.medium))
        assert [
            restarted.site_state.zones.get_state(presence, monitor.virtual.time())
            for presence in restarted.site_state.zones.tags.values()
        ] == ["unknown"]


def test_a_retired_tag_leaves_nothing_retained(mosquitto, start_monitor):
    _, step = start_monitor(mosquitto.url)
    wait_until(lambda: mosquitto.get_payloads("state"), step)
    run_command("retire", UNSAFE_NAME)
    wait_until(lambda: b"" in mosquitto.get_payloads("state") and b"" in mosquitto.get_payloads("config"), step)


def test_a_password_may_contain_url_delimiters():
    assert Broker("mqtt://me:12#s/s@host", None, None, [])._address == ("host", 1883)


def test_an_invalid_url_is_rejected_without_printing_its_password():
    make_site()
    assert "hunter2" not in get_error_message("monitor", "--join", "--mqtt", "http://me:hunter2@127.0.0.1")
    assert "needs --mqtt" in get_error_message("monitor", "--join")
