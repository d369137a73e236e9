"""Phones and beacons on the virtual site, and a site whose anchors listen for them."""

import json
import random
from pathlib import Path

from radiofix.simulator.devices import make_private_address
from radiofix.simulator.medium import Transceiver
from radiofix.site import load_site

from .sites import make_site

IBEACON_UUID = "e2c56db5dffb48d2b060d0f5a71096e0"
ADVERTISING_FLAGS = b"\x02\x01\x06"


def make_ibeacon_payload(major, minor):
    return ADVERTISING_FLAGS + bytes.fromhex(f"1aff4c000215{IBEACON_UUID}{major:04x}{minor:04x}c5")


def make_eddystone_payload(uid):
    return bytes.fromhex(f"0303aafe1716aafe00ee{uid}0000")


def add_ble_device(virtual, position, payload=ADVERTISING_FLAGS, mac=None, irk=None, rotation_s=900, interval_s=0.2):
    """Add an advertising device, and return it. With an `irk` its address rotates; `addresses` lists all it had."""
    medium = virtual.medium
    device = Transceiver(virtual.medium, position, mac)
    rng = random.Random(device.index)
    device.addresses = [device.mac]

    def rotate(delay_s):
        device.mac = make_private_address(irk, rng)
        device.addresses.append(device.mac)
        medium.schedule_at(medium.now_us + round(1e6 * delay_s), rotate, rotation_s)

    if irk:
        rotate(rng.uniform(0, rotation_s))
    first_us = medium.now_us + round(1e6 * rng.uniform(0, interval_s))
    medium.schedule_at(first_us, medium.set_advertisement, device, round(1e6 * interval_s), payload)
    return device


def add_anchors(positions, first_number, **fields):
    """Append anchors at `positions`, by name, to site.toml, each with the extra `fields`. Return the site."""
    entries = [
        {"name": name, "number": number, "x": x, "y": y} | fields
        for number, (name, (x, y)) in enumerate(positions.items(), first_number)
    ]
    with Path("site.toml").open("a") as file:
        file.writelines(
            "\n[[anchors]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in entry.items())
            for entry in entries
        )
    return load_site(".")


def make_listening_site(tags=("tag1",), **settings):
    """Return the site of `make_site`, with a listening anchor called "NAME ear" beside each anchor."""
    site = make_site(tags, **settings)
    return add_anchors({f"{anchor.name} ear": (anchor.x, anchor.y) for anchor in site.anchors}, 11, listen=True)
