"""`init` and `monitor` against a real Home Assistant. `make home-assistant` installs one and runs this."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.commands import run_command
from support.real_home_assistant import RealHomeAssistant

KITCHEN, BEDROOM = "AA:00:00:00:00:01", "AA:00:00:00:00:02"
ADDRESS = "C4:11:22:33:44:55"
SENSOR = "sensor.keys_c4_11_22_33_44_55_room"
ADVERTISING_INTERVAL_S = 0.3
TIMEOUT_S = 180


def connect_proxies(home):
    home.call("connect_proxy", KITCHEN, "Kitchen proxy", "Kitchen", "Ground floor")
    home.call("connect_proxy", BEDROOM, "Bedroom proxy", "Bedroom", "First floor")


def send_packets(home, nearest_proxy):
    packets = [(proxy, ADDRESS, -55 if proxy == nearest_proxy else -80, "Keys") for proxy in (KITCHEN, BEDROOM)]
    home.call("send_packets", packets)


def wait_for_room(home, nearest_proxy, expected_room):
    """Send packets until the sensor shows `expected_room`, and return its attributes. It must never show `away`."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while (sensor := home.call("get_states")[SENSOR])["state"] != expected_room:
        assert sensor["state"] != "away"
        assert time.monotonic() < deadline_s, sensor
        send_packets(home, nearest_proxy)
        time.sleep(ADVERTISING_INTERVAL_S)
    return sensor


def test_the_sensor_shows_the_room_also_after_a_restart(monkeypatch):
    with RealHomeAssistant() as home:
        connect_proxies(home)
        send_packets(home, KITCHEN)
        home.call("choose_devices", [f"Keys ({ADDRESS})"])
        monkeypatch.setenv("RADIOFIX_HA_TOKEN", home.tokens["admin"])
        assert "scanners: 2, their areas: 2, devices: 1" in run_command("init", "home", "--home-assistant", home.url)
        command = [sys.executable, "-m", "radiofix", "monitor", "--json", "--home-assistant", home.url]
        with Path("output.txt").open("w") as output, subprocess.Popen(command, cwd="home", stdout=output) as monitor:
            try:
                assert wait_for_room(home, KITCHEN, "Kitchen")["floor"] == "Ground floor"
                assert wait_for_room(home, BEDROOM, "Bedroom")["floor"] == "First floor"
                home.stop()
                home.start()
                connect_proxies(home)
                wait_for_room(home, BEDROOM, "Bedroom")
                home.call("move_proxy", BEDROOM, "Study")
                wait_for_room(home, BEDROOM, "Study")
            finally:
                monitor.send_signal(signal.SIGTERM)
    assert monitor.returncode == os.EX_OK
    events = map(json.loads, Path("output.txt").read_text().splitlines())
    changes = [(event["event"], event["zone"]) for event in events if event["event"] in ("enter", "away")]
    assert changes == [("enter", "Kitchen"), ("enter", "Bedroom"), ("enter", "Study")]
