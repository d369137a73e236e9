"""Follows the chosen devices from address to address, and passes on each scanner's packets from them."""

import struct
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from bluetooth_data_tools import get_cipher_for_irk, resolve_private_address
from homeassistant.components import bluetooth
from homeassistant.components.bluetooth import BluetoothServiceInfoBleak
from homeassistant.core import CALLBACK_TYPE, HomeAssistant, callback

from .devices import ADDRESS, IBEACON, PRIVATE, get_device_id

_APPLE_COMPANY_ID = 0x004C
_IBEACON_PREFIX = b"\x02\x15"  # then the UUID, and the major and minor in big-endian order
_IBEACON_ID_BYTES = len(_IBEACON_PREFIX) + 20
_MAX_ADDRESSES_PER_DEVICE = 4  # a phone may use several at once; the oldest is dropped
_RESOLUTION_CACHE_SIZE = 4096  # addresses, each of which costs an AES block for each key; the least recent is dropped


def _encode_ibeacon(beacon_id: str) -> bytes:
    """Return the start of the manufacturer data of the iBeacon `uuid_major_minor`."""
    beacon_uuid, major, minor = beacon_id.split("_")
    return _IBEACON_PREFIX + uuid.UUID(beacon_uuid).bytes + struct.pack(">HH", int(major), int(minor))


class AdvertisementListener:
    """Calls `add_reading` with the device's id and the packet, for each packet from one of the devices `keys`.

    Home Assistant gives every scanner's packets only to a callback for one address. A second callback, which gets
    each new address once, therefore finds the addresses that the devices rotate to.
    """

    def __init__(
        self, hass: HomeAssistant, keys: Iterable[str], add_reading: Callable[[str, BluetoothServiceInfoBleak], None]
    ) -> None:
        self._hass = hass
        self._add_reading = add_reading
        self._id_by_address = {}
        self._id_by_ibeacon = {}
        self._cipher_by_id = {}
        for key in keys:
            kind, _, identifier = key.partition(":")
            if kind == ADDRESS:
                self._id_by_address[identifier] = get_device_id(key)
            elif kind == IBEACON:
                self._id_by_ibeacon[_encode_ibeacon(identifier)] = get_device_id(key)
            elif kind == PRIVATE and (entry := hass.config_entries.async_get_entry(identifier)):
                self._cipher_by_id[get_device_id(key)] = get_cipher_for_irk(bytes.fromhex(entry.data["irk"]))
        self._resolve_address_cached = lru_cache(_RESOLUTION_CACHE_SIZE)(self._resolve_address)
        self._cancels_by_id = defaultdict[str, dict[str, CALLBACK_TYPE]](dict)  # by address, the oldest first

    @callback
    def start(self) -> CALLBACK_TYPE:
        """Start listening, and return the function that stops it."""
        for address, device_id in self._id_by_address.items():
            self._follow_address(device_id, address)
        cancel_discovery = bluetooth.async_register_callback(
            self._hass, self._handle_change, {"connectable": False}, bluetooth.BluetoothScanningMode.PASSIVE
        )

        @callback
        def stop() -> None:
            cancel_discovery()
            for cancels in self._cancels_by_id.values():
                for cancel in cancels.values():
                    cancel()

        return stop

    def _resolve_address(self, address: str) -> str | None:
        """Return the id of the device whose identity resolving key generated `address`, or None."""
        ciphers = self._cipher_by_id.items()
        return next((device_id for device_id, cipher in ciphers if resolve_private_address(cipher, address)), None)

    @callback
    def _handle_change(self, info: BluetoothServiceInfoBleak, _change: bluetooth.BluetoothChange) -> None:
        beacon_data = info.manufacturer_data.get(_APPLE_COMPANY_ID, b"")[:_IBEACON_ID_BYTES]
        for device_id in (self._resolve_address_cached(info.address), self._id_by_ibeacon.get(beacon_data)):
            if device_id and info.address not in self._cancels_by_id[device_id]:
                self._follow_address(device_id, info.address)

    def _follow_address(self, device_id: str, address: str) -> None:
        cancels = self._cancels_by_id[device_id]
        add_reading = partial(self._add_reading, device_id)
        cancels[address] = bluetooth.async_register_advertisement_callback(self._hass, add_reading, address)
        if len(cancels) > _MAX_ADDRESSES_PER_DEVICE:
            cancels.pop(next(iter(cancels)))()
