"""Against a real Home Assistant. `make home-assistant` installs one and runs this."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from radiofix.cli.sessions import open_gateway_session
from radiofix.integrations.mqtt import home_assistant
from radiofix.integrations.mqtt.connect import connect
from radiofix.monitor.loop import Monitor
from radiofix.site import load_site
from support.broker import find_free_port, wait_until
from support.commands import run_command
from support.manual import ROOT
from support.sites import change_site, get_cached_model, make_site, start_virtual_site

APP = b"""import radiofix_node
tag = radiofix_node.start()
for fix in tag:
    tag.send(battery=87, button=True, note="{{ 6 * 7 }}")
"""


@pytest.fixture
def read_states(mosquitto):
    """Start Home Assistant, and yield a function that returns its states. Any warning that it logs fails the test."""
    script = Path(__file__).with_name("hass_core.py")
    python = ROOT / ".venv/home-assistant/bin/python"
    with subprocess.Popen([python, script, str(mosquitto.port), str(find_free_port())]) as process:
        try:
            wait_until(lambda: Path("states.json").exists() or process.poll() is not None)
            assert process.poll() is None
            yield lambda: json.loads(Path("states.json").read_text())
        finally:
            process.kill()
    assert Path("warnings.log").read_text() == ""


def test_entities_appear_follow_a_tag_go_unavailable_survive_a_rename_and_vanish(mosquitto, read_states):
    make_site(tags=["keys"])
    site = change_site(name="flat", interval_s=1, still_interval_s=1, away_s=10)
    zone = "sensor.keys_zone"
    presence = "device_tracker.keys"

    @contextmanager
    def start_monitor():
        with open_gateway_session(load_site("."), [port]) as session:
            monitor = Monitor(session)
            with connect(monitor, mosquitto.url, None, 1, None) as listeners:
                yield lambda condition: wait_until(condition, lambda: monitor.run(listeners, 0.5))

    def has_states(expected):
        return lambda: expected.items() <= read_states().items()

    with start_virtual_site(site.model_copy(update={"tags": []}), key=site.load_key()) as (virtual, port):
        virtual.site = site
        virtual.add_node("keys", "tag", (2, 4, 0), get_cached_model(virtual), APP)
        with start_monitor() as monitor_until:
            monitor_until(has_states({zone: "Living room", presence: "home", "sensor.flat_anchor_hall": "ok"}))
            assert float(read_states()["sensor.keys_x"]) == pytest.approx(2, abs=2)
            assert read_states()["sensor.keys_floor_name"] == "Ground floor"
            assert read_states()["sensor.keys_last_seen"].startswith("1970-01-01T")
            values = {"sensor.keys_battery": "87", "sensor.keys_button": "True", "sensor.keys_note": "{{ 6 * 7 }}"}
            monitor_until(has_states(values))
            virtual.boards["keys"].set_position((10, 1.5, 0))
            monitor_until(has_states({zone: "Kitchen"}))
            virtual.boards["keys"].power_off()
            monitor_until(has_states({zone: "away", presence: "not_home"}))
            virtual.boards["keys"].power_on()
        wait_until(
            lambda: {state for entity, state in read_states().items() if entity != "zone.home"} == {"unavailable"}
        )
        entities = set(read_states())

        run_command("rename", "keys", "car keys")
        with start_monitor() as monitor_until:
            monitor_until(has_states({zone: "Kitchen", presence: "home"}))
            assert set(read_states()) == entities
            run_command("retire", "car keys")
            monitor_until(lambda: not any("keys" in entity for entity in read_states()))


def test_presence_is_unavailable_while_it_is_unknown_and_a_value_may_be_missing(mosquitto, read_states):
    config = home_assistant.make_discovery_payload(
        "test", "keys", "test/state", "test/status", home_assistant.make_tag_components({"battery": 1})
    )
    mosquitto.client.publish("homeassistant/device/test/config", json.dumps(config), retain=True)
    mosquitto.client.publish("test/status", "online", retain=True)
    for home, presence in ((True, "home"), (None, "unavailable"), (False, "not_home")):
        mosquitto.client.publish("test/state", json.dumps({"home": home, "values": {}}), retain=True)
        wait_until(lambda expected=presence: read_states().get("device_tracker.keys") == expected)
    assert read_states()["sensor.keys_battery"] == "unknown"
