"""The dialogs that set the integration up and change its options. Both ask only which devices to locate."""

from collections.abc import Iterable, Mapping
from typing import Any

import probatio
from homeassistant.config_entries import ConfigEntry, ConfigFlow, ConfigFlowResult, OptionsFlowWithReload
from homeassistant.core import HomeAssistant, callback
from homeassistant.helpers.selector import SelectOptionDict, SelectSelector, SelectSelectorConfig

from .const import CONF_DEVICES, DOMAIN
from .devices import PRIVATE, list_known_devices, list_nearby_devices


def _list_choices(hass: HomeAssistant, chosen_names: Mapping[str, str]) -> dict[str, str]:
    """Return the name of each device by its key: those that are chosen, even if out of range, the known, the nearby."""
    return {**chosen_names, **list_known_devices(hass), **list_nearby_devices(hass)}


def _build_schema(choices: Mapping[str, str], default_keys: Iterable[str]) -> probatio.Schema:
    options = [SelectOptionDict(value=key, label=name) for key, name in choices.items()]
    selector = SelectSelector(SelectSelectorConfig(options=options, multiple=True))
    return probatio.Schema({probatio.Required(CONF_DEVICES, default=list(default_keys)): selector})


def _build_options(choices: Mapping[str, str], user_input: Mapping[str, Any]) -> dict[str, Any]:
    return {CONF_DEVICES: {key: choices[key] for key in user_input[CONF_DEVICES]}}


class RadiofixConfigFlow(ConfigFlow, domain=DOMAIN):
    """Sets the integration up. The default is the private devices, since the user has given each one's key."""

    _choices: dict[str, str]

    async def async_step_user(self, user_input: dict[str, Any] | None = None) -> ConfigFlowResult:
        """Show the devices, or create the entry with those that were chosen."""
        if user_input is not None:
            return self.async_create_entry(title=DOMAIN, data={}, options=_build_options(self._choices, user_input))
        self._choices = _list_choices(self.hass, {})
        default_keys = (key for key in self._choices if key.startswith(PRIVATE))
        return self.async_show_form(step_id="user", data_schema=_build_schema(self._choices, default_keys))

    @staticmethod
    @callback
    def async_get_options_flow(_config_entry: ConfigEntry) -> RadiofixOptionsFlow:
        """Return the dialog behind the entry's Configure button."""
        return RadiofixOptionsFlow()


class RadiofixOptionsFlow(OptionsFlowWithReload):
    """Changes the chosen devices."""

    _choices: dict[str, str]

    async def async_step_init(self, user_input: dict[str, Any] | None = None) -> ConfigFlowResult:
        """Show the devices, or save those that were chosen."""
        if user_input is not None:
            return self.async_create_entry(data=_build_options(self._choices, user_input))
        chosen_names = self.config_entry.options[CONF_DEVICES]
        self._choices = _list_choices(self.hass, chosen_names)
        return self.async_show_form(step_id="init", data_schema=_build_schema(self._choices, chosen_names))
