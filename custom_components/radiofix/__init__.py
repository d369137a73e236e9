"""Streams the Bluetooth proxies' RSSI of chosen devices to `radiofix monitor`, and shows its rooms as sensors."""

from homeassistant.config_entries import ConfigEntry
from homeassistant.const import Platform
from homeassistant.core import HomeAssistant
from homeassistant.helpers import config_validation, device_registry
from homeassistant.helpers.typing import ConfigType

from .advertisements import AdvertisementListener
from .const import CONF_DEVICES, DOMAIN
from .devices import get_device_id
from .stream import STREAM, Stream
from .websocket import register_commands

CONFIG_SCHEMA = config_validation.config_entry_only_config_schema(DOMAIN)
_PLATFORMS = [Platform.SENSOR]


async def async_setup(hass: HomeAssistant, _config: ConfigType) -> bool:
    """Register the websocket commands. The stream outlives the entry, so that a reload disconnects no host."""
    hass.data[STREAM] = Stream(hass)
    register_commands(hass)
    return True


async def async_setup_entry(hass: HomeAssistant, entry: ConfigEntry) -> bool:
    """Listen to the chosen devices and add their sensors. Those of a device that is no longer chosen are removed."""
    identifiers = {(DOMAIN, get_device_id(key)) for key in entry.options[CONF_DEVICES]}
    registry = device_registry.async_get(hass)
    for device in device_registry.async_entries_for_config_entry(registry, entry.entry_id):
        if device.identifiers.isdisjoint(identifiers):
            registry.async_remove_device(device.id)
    stream = hass.data[STREAM]
    listener = AdvertisementListener(hass, entry.options[CONF_DEVICES], stream.add_reading)
    entry.async_on_unload(listener.start())
    await hass.config_entries.async_forward_entry_setups(entry, _PLATFORMS)
    return True


async def async_unload_entry(hass: HomeAssistant, entry: ConfigEntry) -> bool:
    """Unload the sensors."""
    return await hass.config_entries.async_unload_platforms(entry, _PLATFORMS)
