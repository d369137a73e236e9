"""Describes the home to the host: its scanners, areas and floors, and the chosen devices."""

from typing import Any

from homeassistant.components import bluetooth
from homeassistant.config_entries import ConfigEntry
from homeassistant.core import HomeAssistant
from homeassistant.helpers import area_registry, device_registry, floor_registry

from .const import CONF_DEVICES, DOMAIN, PROTOCOL_VERSION
from .devices import get_device_id, list_known_devices

_SOURCE_DEVICE_KEY = "source_device_id"  # in the data of a proxy's Bluetooth entry: its ESPHome or Shelly device


def _describe_scanner_entry(hass: HomeAssistant, entry: ConfigEntry) -> dict[str, Any]:
    """Return the name and the area of the scanner of a Bluetooth entry.

    A proxy has two devices. The Bluetooth one copies its area once, so the ESPHome or Shelly one takes precedence.
    """
    registry = device_registry.async_get(hass)
    source_device = registry.async_get(entry.data[_SOURCE_DEVICE_KEY]) if entry.data.get(_SOURCE_DEVICE_KEY) else None
    candidates = [source_device, *device_registry.async_entries_for_config_entry(registry, entry.entry_id)]
    devices = [device for device in candidates if device]
    names = [*(device.name_by_user for device in devices), *(device.name for device in devices), entry.title]
    area_id = next(filter(None, (device_registry.async_get_effective_area_id(hass, device) for device in devices)), "")
    area = area_registry.async_get(hass).async_get_area(area_id)
    return {"name": next(filter(None, names), entry.unique_id), "area": area.name if area else None}


def _list_scanners(hass: HomeAssistant) -> list[dict[str, Any]]:
    """Return every scanner. A proxy that has disconnected is known only by its Bluetooth entry, and is not online."""
    scanners: dict[str, dict[str, Any]] = {}
    for entry in hass.config_entries.async_entries(bluetooth.DOMAIN, include_ignore=False, include_disabled=False):
        if entry.unique_id:
            scanners[entry.unique_id] = _describe_scanner_entry(hass, entry) | {"online": False}
    for scanner in bluetooth.async_current_scanners(hass):
        description = scanners.setdefault(scanner.source, {"name": scanner.name, "area": None})
        description["online"] = scanner.scanning or scanner.connecting_count > 0  # a connection pauses it briefly
    return [{"id": source} | scanners[source] for source in sorted(scanners)]


def get_device_names(hass: HomeAssistant, entry: ConfigEntry) -> dict[str, str]:
    """Return the current name of each device that `entry` has chosen, by its id."""
    known_names = list_known_devices(hass)
    return {get_device_id(key): known_names.get(key, name) for key, name in entry.options[CONF_DEVICES].items()}


def describe_layout(hass: HomeAssistant) -> dict[str, Any]:
    """Return the `layout` event. While the integration is not loaded, it has no scanner."""
    floor_by_id = {floor.floor_id: floor for floor in floor_registry.async_get(hass).async_list_floors()}
    areas = [
        {"name": area.name, "floor": floor_by_id[area.floor_id].name if area.floor_id in floor_by_id else None}
        for area in area_registry.async_get(hass).async_list_areas()
    ]
    entries = hass.config_entries.async_entries(DOMAIN)
    return {
        "protocol": PROTOCOL_VERSION,
        "scanners": _list_scanners(hass) if hass.config_entries.async_loaded_entries(DOMAIN) else [],
        "areas": areas,
        "floors": [{"name": floor.name, "level": floor.level} for floor in floor_by_id.values()],
        "devices": [
            {"id": device_id, "name": name}
            for entry in entries
            for device_id, name in get_device_names(hass, entry).items()
        ],
    }
