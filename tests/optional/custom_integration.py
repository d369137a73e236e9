"""The custom integration inside a real Home Assistant. `make home-assistant` installs one and runs this."""

import asyncio
import json
import uuid

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from support.real_home_assistant import RealHomeAssistant

KITCHEN, HALL = "AA:00:00:00:00:01", "AA:00:00:00:00:02"
IRK = "ec0234a357c8ad05341010a60a397d9b"
BEACON_UUID = uuid.UUID("426c7565-4368-6172-6d42-6561636f6e73")
BEACON_DATA = f"0215{BEACON_UUID.hex}00070102c5"
KEYS_ADDRESS, STRANGER_ADDRESS = "C4:11:22:33:44:55", "D0:99:88:77:66:55"
KEYS_LABEL = f"Keys ({KEYS_ADDRESS})"


def make_private_address(rotation):
    random_part = bytes([0x40 | rotation, 0x81, 0x94])
    block = Cipher(algorithms.AES(bytes.fromhex(IRK)), modes.ECB()).encryptor().update(bytes(13) + random_part)
    return (random_part + block[-3:]).hex(":").upper()


@pytest.fixture
def home():
    """A home with two proxies, a phone in Private BLE Device, an iBeacon, a key ring and a stranger."""
    with RealHomeAssistant() as home:
        home.call("connect_proxy", KITCHEN, "Kitchen proxy", "Kitchen", "Ground floor")
        home.call("connect_proxy", HALL, "Hall proxy")
        assert home.call("add_integration", "ibeacon", {}) == "create_entry"
        packets = [
            (KITCHEN, make_private_address(0), -60, "Phone"),
            (KITCHEN, "E0:00:00:00:00:01", -61, "Badge", BEACON_DATA),
            (KITCHEN, KEYS_ADDRESS, -62, "Keys"),
            (KITCHEN, STRANGER_ADDRESS, -63, "Stranger"),
            (KITCHEN, "55:00:00:00:00:09", -64),
        ]
        home.call("send_packets", packets)
        assert home.call("add_integration", "private_ble_device", {"irk": IRK}) == "create_entry"
        yield home
    assert [line for line in home.read_warnings().splitlines() if "Unauthorized" not in line] == []


def get_device_ids(client):
    return {device["name"]: device["id"] for device in client.layout["devices"]}


def test_an_administrator_gets_every_packet_of_the_chosen_devices_and_nothing_else(home):
    async def run():
        async with home.connect() as client:
            assert await client.send_command("radiofix/subscribe") == "unknown_command"
            form = home.call("choose_devices", ["Phone", "Badge 0001", KEYS_LABEL])
            assert form["defaults"] == ["Phone"]
            assert not any("55:00" in label for label in form["labels"])
            assert await client.send_command("radiofix/update", rooms=[]) == "not_allowed"
            assert await client.send_command("radiofix/subscribe") is None
            await client.wait_until(lambda: client.layout)
            ids = get_device_ids(client)
            expected = []
            for rotation in range(1, 7):
                senders = {
                    "Phone": (make_private_address(rotation), None, None),
                    "Badge 0001": (f"E0:00:00:00:01:{rotation:02}", None, BEACON_DATA),
                    KEYS_LABEL: (KEYS_ADDRESS, "Keys", None),
                    None: (STRANGER_ADDRESS, "Stranger", BEACON_DATA.replace("0007", "0008")),
                }
                # The first packet of a new address only identifies it.
                first_packets = [(KITCHEN, address, -99, *rest) for address, *rest in senders.values()]
                home.call("send_packets", first_packets)
                for name, (address, *rest) in senders.items():
                    readings = [(KITCHEN, -50 - rotation), (HALL, -80), (HALL, -80)]
                    home.call("send_packets", [(source, address, rssi_dbm, *rest) for source, rssi_dbm in readings])
                    expected += [[ids[name], *reading] for reading in readings if name]

            def list_readings():
                return [reading[:3] for reading in client.readings if reading[2] != -99]

            await client.wait_until(lambda: len(list_readings()) >= len(expected))
            assert list_readings() == expected
            assert all(0 <= reading[3] < 30 for reading in client.readings)
            text = json.dumps(client.events).lower()
            assert not any(secret.lower() in text for secret in (IRK, "Stranger", STRANGER_ADDRESS, "55:00:00"))
        async with home.connect("user") as client:
            assert await client.send_command("radiofix/subscribe") == "unauthorized"
            assert await client.send_command("radiofix/update", rooms=[]) == "unauthorized"

    asyncio.run(run())


def test_the_layout_and_the_sensors_follow_changes_and_restarts(home):
    def get_sensors():
        return {name: state["state"] for name, state in home.call("get_states").items() if name.endswith("_room")}

    async def run():
        home.call("choose_devices", ["Phone", "Badge 0001"])
        assert set(get_sensors().values()) == {"unavailable"}
        async with home.connect() as client:
            await client.send_command("radiofix/subscribe")
            await client.wait_until(lambda: client.layout)
            kitchen = {"id": KITCHEN, "name": "Kitchen proxy", "area": "Kitchen", "online": True}
            assert client.layout["scanners"] == [kitchen, kitchen | {"id": HALL, "name": "Hall proxy", "area": None}]
            assert {"name": "Kitchen", "floor": "Ground floor"} in client.layout["areas"]
            assert client.layout["floors"] == [{"name": "Ground floor", "level": 0}]
            home.call("rename_proxy", KITCHEN, "Study proxy")
            home.call("move_proxy", KITCHEN, "Study")
            home.call("disconnect_proxy", KITCHEN)
            study = {"id": KITCHEN, "name": "Study proxy", "area": "Study", "online": False}
            await client.wait_until(lambda: client.layout["scanners"][0] == study)

            ids = get_device_ids(client)
            rooms = [
                {"device": ids["Phone"], "room": "{{ 6 * 7 }}", "attributes": {"x": 1.5}},
                {"device": ids["Badge 0001"], "room": None},
                {"device": "ha:unchosen", "room": "Hall"},
            ]
            assert await client.send_command("radiofix/update", rooms=rooms) is None
            assert get_sensors() == {"sensor.phone_room": "{{ 6 * 7 }}", "sensor.badge_0001_room": "unknown"}
            assert home.call("get_states")["sensor.phone_room"]["x"] == 1.5
            async with home.connect() as other_client:
                await other_client.send_command("radiofix/subscribe")
            assert home.call("choose_devices", ["Phone"])["defaults"] == ["Phone", "Badge 0001"]
            await client.wait_until(lambda: len(client.layout["devices"]) == 1)
            assert get_sensors() == {"sensor.phone_room": "{{ 6 * 7 }}"}
        async with asyncio.timeout(10):
            while get_sensors() != {"sensor.phone_room": "unavailable"}:
                await asyncio.sleep(0.05)

        home.stop()
        home.start()
        assert get_sensors() == {"sensor.phone_room": "unavailable"}
        async with home.connect() as client:
            await client.send_command("radiofix/subscribe")
            await client.wait_until(lambda: client.layout)
            assert get_device_ids(client) == {"Phone": ids["Phone"]}
            assert [scanner["online"] for scanner in client.layout["scanners"]] == [False, False]

    asyncio.run(run())
