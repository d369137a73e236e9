"""In place of ESPHome: an integration whose entries own the proxies' devices."""


async def async_setup_entry(_hass, _entry):
    return True
