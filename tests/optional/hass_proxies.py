"""Runs in Home Assistant's environment: python hass_proxies.py HTTP_PORT

It starts the core on loopback, with the working directory as its configuration, and with real remote scanners that a
test controls. Each line of standard input is JSON: a method of `Home`, then its arguments. Each result is one line of
JSON on standard output, after a first line with the tokens. Warnings go to warnings.log.
"""

import asyncio
import json
import logging
import sys
import time
from unittest import mock

from habluetooth import BaseHaRemoteScanner
from hass_startup import set_up_core
from homeassistant.auth.const import GROUP_ID_ADMIN, GROUP_ID_USER
from homeassistant.components import bluetooth
from homeassistant.helpers import area_registry, device_registry, floor_registry
from homeassistant.setup import async_setup_component

PROXY_DOMAIN = "proxy"  # from proxy_integration/, beside this file
APPLE_COMPANY_ID = 76
REPLAY_STEP_S = 0.05  # a proxy forwards its packets in batches


class Home:
    def __init__(self, hass):
        self.hass = hass
        self.scanners = {}
        self.disconnect_callbacks = {}

    async def get_proxy_entry(self, source):
        entries = self.hass.config_entries
        await entries.flow.async_init(PROXY_DOMAIN, context={"source": "user"}, data={"source": source})
        return entries.async_entry_for_domain_unique_id(PROXY_DOMAIN, source)

    async def get_proxy_device(self, source, **fields):
        entry = await self.get_proxy_entry(source)
        registry = device_registry.async_get(self.hass)
        return registry.async_get_or_create(
            config_entry_id=entry.entry_id, identifiers={(PROXY_DOMAIN, source)}, **fields
        )

    async def connect_proxy(self, source, name, area=None, floor=None):
        """Register a scanner as ESPHome does."""
        device = await self.get_proxy_device(source, name=name)
        if area:
            await self.move_proxy(source, area, floor)
        scanner = self.scanners[source] = BaseHaRemoteScanner(source, name)
        entry = await self.get_proxy_entry(source)
        self.disconnect_callbacks[source] = (
            scanner.async_setup(),
            bluetooth.async_register_scanner(
                self.hass, scanner, None, PROXY_DOMAIN, "proxy", entry.entry_id, device.id
            ),
        )
        await self.hass.async_block_till_done()

    async def disconnect_proxy(self, source):
        del self.scanners[source]
        for disconnect in self.disconnect_callbacks.pop(source):
            disconnect()

    async def move_proxy(self, source, area_name, floor_name=None):
        areas = area_registry.async_get(self.hass)
        area = areas.async_get_or_create(area_name)
        if floor_name:
            floors = floor_registry.async_get(self.hass)
            floor = floors.async_get_floor_by_name(floor_name) or floors.async_create(
                floor_name, level=len(floors.floors)
            )
            areas.async_update(area.id, floor_id=floor.floor_id)
        device = await self.get_proxy_device(source)
        device_registry.async_get(self.hass).async_update_device(device.id, area_id=area.id)

    async def rename_proxy(self, source, name):
        device = await self.get_proxy_device(source)
        device_registry.async_get(self.hass).async_update_device(device.id, name_by_user=name)

    def receive_packet(self, source, address, rssi_dbm, name=None, apple_data_hex=None):
        if scanner := self.scanners.get(source):
            manufacturer_data = {APPLE_COMPANY_ID: bytes.fromhex(apple_data_hex)} if apple_data_hex else {}
            now_s = bluetooth.MONOTONIC_TIME()
            scanner._async_on_advertisement(address, rssi_dbm, name, [], {}, manufacturer_data, None, {}, now_s)

    async def send_packets(self, packets):
        """Deliver `packets` now. Each has the arguments of `receive_packet`."""
        for packet in packets:
            self.receive_packet(*packet)
        await self.hass.async_block_till_done()

    async def replay_packets(self, timed_packets):
        """Deliver each packet at the time in seconds that precedes it, and return the event loop's CPU time in s."""
        started_s = time.monotonic()
        started_cpu_s = time.thread_time()
        for time_s, *packet in timed_packets:
            while time.monotonic() - started_s < time_s:
                await asyncio.sleep(REPLAY_STEP_S)
            self.receive_packet(*packet)
        return time.thread_time() - started_cpu_s

    async def start_replay(self, timed_packets):
        self.hass.async_create_background_task(self.replay_packets(timed_packets), "replay")

    async def add_integration(self, domain, form):
        """Fill in an integration's dialog, after loading it without `bluetooth_adapters`, which would load ESPHome."""
        self.hass.config.components.add("bluetooth_adapters")
        flows = self.hass.config_entries.flow
        result = await flows.async_configure(
            (await flows.async_init(domain, context={"source": "user"}))["flow_id"], form
        )
        await self.hass.async_block_till_done()
        return result["type"]

    async def choose_devices(self, labels):
        """Fill in radiofix's dialog, or its options once it is set up, and return its labels and defaults."""
        if entries := self.hass.config_entries.async_entries("radiofix"):
            flows = self.hass.config_entries.options
            form = await flows.async_init(entries[0].entry_id)
        else:
            flows = self.hass.config_entries.flow
            form = await flows.async_init("radiofix", context={"source": "user"})
        [(field, selector)] = form["data_schema"].schema.items()
        key_by_label = {option["label"]: option["value"] for option in selector.config["options"]}
        await flows.async_configure(form["flow_id"], {"devices": [key_by_label[label] for label in labels]})
        await self.hass.async_block_till_done()
        return {
            "labels": list(key_by_label),
            "defaults": [label for label, key in key_by_label.items() if key in field.default()],
        }

    async def get_states(self):
        return {state.entity_id: {"state": state.state, **state.attributes} for state in self.hass.states.async_all()}


async def create_token(hass, name, group_id):
    user = next((user for user in await hass.auth.async_get_users() if user.name == name), None)
    if not user:
        user = await hass.auth.async_create_user(name, group_ids=[group_id])
        await hass.auth.async_create_refresh_token(user, "http://127.0.0.1/")
    return hass.auth.async_create_access_token(next(iter(user.refresh_tokens.values())))


async def start_core(http_port):
    # The tests must not use this computer's own USB devices.
    hass = await set_up_core(http_port, ["websocket_api", "bluetooth"], skipped_domains=["usb"])
    if hass.config_entries.async_entries("radiofix"):
        assert await async_setup_component(hass, "radiofix", {})
    await hass.async_start()
    return hass


async def main(http_port):
    adapters = mock.AsyncMock(adapters={}, history={})  # in place of BlueZ, which is reached through the system's D-Bus
    with (
        mock.patch("habluetooth.manager.get_adapters", return_value=adapters),
        mock.patch("homeassistant.components.bluetooth.get_adapters", return_value=adapters),
        mock.patch("habluetooth.manager.MGMTBluetoothCtl", return_value=mock.AsyncMock(close=mock.Mock())),
        mock.patch("homeassistant.components.bluetooth.usb"),
    ):
        hass = await start_core(http_port)
    tokens = {
        "admin": await create_token(hass, "admin", GROUP_ID_ADMIN),
        "user": await create_token(hass, "user", GROUP_ID_USER),
    }
    logging.basicConfig(filename="warnings.log", level=logging.WARNING, force=True)
    logging.getLogger("homeassistant.loader").setLevel(logging.ERROR)  # it warns about any custom integration
    print(json.dumps(tokens), flush=True)
    home = Home(hass)
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        print(json.dumps(await getattr(home, method)(*arguments), default=str), flush=True)
    await hass.async_stop(force=True)


asyncio.run(main(int(sys.argv[1])))
