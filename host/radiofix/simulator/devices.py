"""Phones and beacons, and the third-party receivers that detect them, on a virtual site's medium."""

import random
from collections import deque
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from radiofix_node.protocol import messages

from ..site import Device
from ..site.device_list import get_entry_type
from ..site.entries import to_advertised_key
from .building_model import Position, Trajectory
from .medium import Medium, Transceiver
from .stubs import protocol

_ADVERTISING_INTERVAL_US = 300_000  # about a phone's
_MAX_BUFFERED_PACKETS = 10_000  # when full, the oldest is dropped
_FLAGS_ONLY_ADVERTISEMENT = b"\x02\x01\x06"  # of a beacon that is identified by its MAC address
_ADVERTISEMENT_AFFIXES = {  # the bytes before and after a beacon id, by the id's length
    messages.IBEACON_BYTES: (b"\x02\x01\x06\x1a\xff\x4c\x00\x02\x15", b"\xc5"),
    messages.EDDYSTONE_BYTES: (b"\x03\x03\xaa\xfe\x17\x16\xaa\xfe\x00\xee", b"\0\0"),
}


def build_advertisement(beacon_id: bytes) -> bytes:
    """Return the advertising data for an iBeacon's or an Eddystone beacon's id; for any other id, only the flags."""
    prefix, suffix = _ADVERTISEMENT_AFFIXES.get(len(beacon_id), (b"", b""))
    return prefix + beacon_id + suffix if prefix else _FLAGS_ONLY_ADVERTISEMENT


def make_private_address(irk: bytes, rng: random.Random) -> bytes:
    """Return a resolvable private address (Bluetooth Core, volume 3, part H, 2.2.2)."""
    prand = (rng.getrandbits(22) | 1 << 22).to_bytes(3)
    return prand + Cipher(algorithms.AES(irk), modes.ECB()).encryptor().update(bytes(13) + prand)[13:]


class VirtualDevice(Transceiver):
    """The site's `device`, which advertises its first id. `irks` has the site's identity resolving keys, by id."""

    def __init__(self, medium: Medium, trajectory: Trajectory, device: Device, irks: dict[str, bytes]) -> None:
        key = to_advertised_key(device.keys[0])
        beacon_id = bytes.fromhex(key) if get_entry_type(key) else b""
        mac = beacon_id if len(beacon_id) == messages.ADDRESS_BYTES else None
        if irk := irks.get(device.id[0]):
            mac = make_private_address(irk, medium.random)
        super().__init__(medium, trajectory, mac)
        self.device = device
        self._advertisement = build_advertisement(beacon_id)
        self.power_on()

    def power_on(self) -> None:
        """Start to advertise."""
        self.medium.set_advertisement(self, _ADVERTISING_INTERVAL_US, self._advertisement)

    def power_off(self) -> None:
        """Stop advertising."""
        self.medium.set_advertisement(self, 0, b"")


class ReceivedPacket(NamedTuple):
    """An advertisement from the address `mac`, at the virtual time `time_s`."""

    time_s: float
    mac: bytes
    rssi_dbm: int


class VirtualReceiver(Transceiver):
    """A Bluetooth proxy or an ESPresense node. `packets` has the advertisements that it has received, oldest first."""

    def __init__(self, medium: Medium, position: Position, name: str) -> None:
        super().__init__(medium, position)
        self.name = name
        self.set_relative_height(medium.building.get_relative_height_m(name))
        self.packets: deque[ReceivedPacket] = deque(maxlen=_MAX_BUFFERED_PACKETS)
        self.power_on()

    @property
    def is_online(self) -> bool:
        """Whether it is powered."""
        return bool(self.channel)

    def power_on(self) -> None:
        """Start to scan."""
        self.medium.set_channel(self, protocol.BLE_CHANNEL)

    def power_off(self) -> None:
        """Stop scanning, and drop the packets."""
        self.medium.set_channel(self, 0)
        self.packets.clear()

    def receive(self, kind: int, argument: int, data: bytes) -> None:
        """Store an advertisement, whose RSSI is `argument`."""
        self.packets.append(ReceivedPacket(self.medium.time(), data[: messages.ADDRESS_BYTES], argument))

    def find_rssi_dbm(self, device: VirtualDevice, start_s: float) -> list[int]:
        """Return the RSSI of each stored packet of `device` that arrived after `start_s`."""
        return [packet.rssi_dbm for packet in self.packets if packet.mac == device.mac and packet.time_s > start_s]
