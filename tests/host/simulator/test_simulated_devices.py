"""`radiofix sim` with devices, through each of the three sources."""

import asyncio
import contextlib
import json
import queue
import threading
from pathlib import Path

import pytest

from radiofix.gateway.session import GatewaySession
from radiofix.integrations.devices.listeners import ListenerSource
from radiofix.integrations.devices.tracking import DeviceTracker
from radiofix.log.fix_log import FixLog
from radiofix.simulator import espresense_server, serve
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import create_site, edit_site, load_site, operations
from support.ble_devices import IBEACON_UUID, make_listening_site
from support.commands import get_error_message, run_command


@contextlib.contextmanager
def serve_in_thread(site, as_proxies, command):
    """Yield the URL of the site's receivers, after queueing `command`."""
    commands, urls = queue.Queue(), queue.Queue()
    commands.put(command)
    with VirtualSite(site, site.load_key()) as virtual, contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(serve.serve_receivers(virtual, as_proxies, commands, urls.put))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
        thread.start()
        try:
            yield urls.get(timeout=30)
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


def run_monitor_until_fix(*arguments):
    for duration_s in (2, 5, 15):
        lines = map(json.loads, run_command("monitor", *arguments, "--json", "--duration", duration_s).splitlines())
        if fixes := [line for line in lines if line["event"] == "fix"]:
            return fixes[-1]
    pytest.fail("the monitor printed no fix")


def test_proxies_give_a_room_in_a_simulated_log(monkeypatch):
    monkeypatch.setenv("RADIOFIX_HA_TOKEN", "any")
    with serve_in_thread(create_site(Path("building")), True, "move phone 11 7") as url:
        run_command("init", ".", "--home-assistant", url)
        assert run_monitor_until_fix("--home-assistant", url)["room"] == "Bedroom"
        assert Path("sim/fixes.db").exists()
        assert not Path("fixes.db").exists()
        real_text = Path("site.toml").read_text().replace("simulated:", "")
        Path("site.toml").write_text(real_text)
        assert "must not mix" in get_error_message("monitor", "--home-assistant", url, "--duration", 30)
    assert Path("site.toml").read_text() == real_text


def test_proxies_keep_their_url_after_a_restart():
    site = create_site(Path())
    with serve_in_thread(site, True, None) as first_url, serve_in_thread(site, True, None) as concurrent_url:
        assert concurrent_url != first_url
    with serve_in_thread(site, True, None) as restarted_url:
        assert restarted_url == first_url


def test_espresense_nodes_give_a_position_in_a_simulated_log(monkeypatch):
    monkeypatch.setattr(espresense_server, "_REPORT_INTERVAL_S", 0.5)
    site = create_site(Path())
    with edit_site(site) as document:
        document["radio"] = "ble"
        for anchor in document["anchors"]:
            del anchor["number"]
        document.append_entry("devices", {"name": "phone", "id": "phone-" + "x" * 100})
    with serve_in_thread(site, False, "off desk") as url:
        fix = run_monitor_until_fix("--espresense", url)
    assert fix["x"] is not None
    assert "desk" not in fix["scan"]
    assert not Path("fixes.db").exists()


def test_listening_anchors_detect_each_kind_of_device(real_micropython):
    site = make_listening_site()
    ids = ["c0:ff:ee:00:00:01", f"iBeacon:{IBEACON_UUID}-1-2", "eddystone:" + "ab" * 16, "irk:" + "5a" * 16]
    for index, device_id in enumerate(ids):
        operations.add_device(site, f"device {index}", device_id)
    site = load_site(".")
    with VirtualSite(site, site.load_key()) as virtual, FixLog(Path("fixes.db")) as fix_log:
        port = virtual.add_anchors()
        serve.add_devices(virtual, site.devices)
        serve.handle_command(virtual, "off 'device 0'")
        with GatewaySession(site, fix_log, [port]) as session:
            ListenerSource(DeviceTracker(session, None))
            names = set()
            while virtual.time() < 10:
                names |= {fix.tag for fix in session.step()}
    assert names == {"device 1", "device 2", "device 3"}
