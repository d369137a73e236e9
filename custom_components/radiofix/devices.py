"""The devices that the user can choose.

A device's key is a kind, a colon and an identifier: the entry of Private BLE Device, an iBeacon's UUID, major and
minor, or a fixed address. Only a hash of the key leaves Home Assistant.
"""

import hashlib

from homeassistant.components import bluetooth
from homeassistant.core import HomeAssistant
from homeassistant.helpers import device_registry

PRIVATE = "private_ble_device"  # these two kinds are also the domains of the integrations
IBEACON = "ibeacon"
ADDRESS = "address"
_ID_DIGITS = 12  # 48 bits, so that two devices do not collide
_IBEACON_FIELD_COUNT = 3  # iBeacon Tracker appends the address to these while it has not seen it rotate
_RESOLVABLE_FIRST_DIGITS = "4567"  # a resolvable private address starts with the bits 01
_MAX_NEARBY_DEVICES = 100


def get_device_id(key: str) -> str:
    """Return the id under which the host knows the device `key`."""
    return "ha:" + hashlib.sha256(key.encode()).hexdigest()[:_ID_DIGITS]


def list_known_devices(hass: HomeAssistant) -> dict[str, str]:
    """Return the current name of each device of Private BLE Device and iBeacon Tracker, by its key."""
    registry = device_registry.async_get(hass)
    names = {}
    for entry in hass.config_entries.async_entries(PRIVATE, include_ignore=False, include_disabled=False):
        devices = device_registry.async_entries_for_config_entry(registry, entry.entry_id)
        names[f"{PRIVATE}:{entry.entry_id}"] = (devices and devices[0].name_by_user) or entry.title
    for entry in hass.config_entries.async_entries(IBEACON, include_ignore=False, include_disabled=False):
        devices = device_registry.async_entries_for_config_entry(registry, entry.entry_id)
        for device in sorted(devices, key=lambda device: bool(device.name_by_user)):  # so that the user's name wins
            for _, identifier in device.identifiers:
                beacon_id = "_".join(identifier.split("_")[:_IBEACON_FIELD_COUNT])
                names[f"{IBEACON}:{beacon_id}"] = device.name_by_user or device.name or beacon_id
    return names


def list_nearby_devices(hass: HomeAssistant) -> dict[str, str]:
    """Return the name of each device in range whose address is probably fixed, by its key, the strongest first."""
    names = {}
    for info in sorted(bluetooth.async_discovered_service_info(hass, connectable=False), key=lambda info: -info.rssi):
        has_name = info.name.replace("-", ":") != info.address
        if has_name:
            names[f"{ADDRESS}:{info.address}"] = f"{info.name} ({info.address})"
        elif info.address[0] not in _RESOLVABLE_FIRST_DIGITS:
            names[f"{ADDRESS}:{info.address}"] = info.address
    return dict(list(names.items())[:_MAX_NEARBY_DEVICES])
