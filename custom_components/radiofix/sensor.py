"""A sensor for each chosen device, whose state is its room. It is unavailable while no host reports that."""

from typing import Any

from homeassistant.components.sensor import SensorEntity
from homeassistant.config_entries import ConfigEntry
from homeassistant.const import MATCH_ALL
from homeassistant.core import HomeAssistant
from homeassistant.helpers.device_registry import DeviceInfo
from homeassistant.helpers.dispatcher import async_dispatcher_connect
from homeassistant.helpers.entity_platform import AddConfigEntryEntitiesCallback

from .const import DOMAIN
from .layout import get_device_names
from .stream import STREAM, Stream, get_room_signal


async def async_setup_entry(
    hass: HomeAssistant, entry: ConfigEntry, async_add_entities: AddConfigEntryEntitiesCallback
) -> None:
    """Add the sensors."""
    device_names = get_device_names(hass, entry)
    async_add_entities(RoomSensor(hass.data[STREAM], device_id, name) for device_id, name in device_names.items())


class RoomSensor(SensorEntity):
    """The room of one device. The attributes have its position, which changes too often for the recorder."""

    _attr_has_entity_name = True
    _attr_icon = "mdi:floor-plan"
    _attr_should_poll = False
    _attr_translation_key = "room"
    _unrecorded_attributes = frozenset({MATCH_ALL})

    def __init__(self, stream: Stream, device_id: str, device_name: str) -> None:
        self._stream = stream
        self._device_id = self._attr_unique_id = device_id
        self._attr_device_info = DeviceInfo(identifiers={(DOMAIN, device_id)}, name=device_name)

    async def async_added_to_hass(self) -> None:
        """Follow the device's reports."""
        signal = get_room_signal(self._device_id)
        self.async_on_remove(async_dispatcher_connect(self.hass, signal, self.async_write_ha_state))

    @property
    def available(self) -> bool:
        """Whether a connected host has reported the device."""
        return self._device_id in self._stream.reports

    @property
    def native_value(self) -> str | None:
        """The room's name, or None if it is unknown."""
        report = self._stream.reports.get(self._device_id)
        return report.room if report else None

    @property
    def extra_state_attributes(self) -> dict[str, Any] | None:
        """The position, if the host has one."""
        report = self._stream.reports.get(self._device_id)
        return report.attributes if report else None
