"""Decides whether a battery is low, from the values `battery_v` and `battery` that come with a tag's fixes."""

from pydantic import BaseModel

from ..log.records import Fix
from ..site import Site
from ..site.entries import DEFAULT_BATTERY_LOW_V

_VOLTAGE_KEY = "battery_v"
_PERCENT_KEY = "battery"
_LOW_PERCENT = 15
_UNITS = {_VOLTAGE_KEY: "V", _PERCENT_KEY: "%"}
# A low battery must exceed its threshold by this to recover, since noise, load and temperature move a reading.
_HYSTERESIS = {_VOLTAGE_KEY: 0.15, _PERCENT_KEY: 10}


class BatteryReading(BaseModel):
    """The newest value of one key, and the `session` and `number` of the fix that had it."""

    value: float
    is_low: bool
    session: int
    number: int


type BatteryReadings = dict[str, BatteryReading]  # by the value's key


def _get_threshold(site: Site, node: int, key: str) -> float:
    if key == _PERCENT_KEY:
        return _LOW_PERCENT
    return next((tag.battery_low_v for tag in site.tags if tag.number == node), DEFAULT_BATTERY_LOW_V)


def update_readings(readings: BatteryReadings, fix: Fix, site: Site) -> BatteryReadings:
    """Return a tag's `readings` with those of `fix`. A fix from its backlog does not replace a newer reading."""
    for key, hysteresis in _HYSTERESIS.items():
        value = fix.values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        previous = readings.get(key)
        if previous and (fix.session, fix.number) < (previous.session, previous.number):
            continue
        threshold = _get_threshold(site, fix.node, key) + (hysteresis if previous and previous.is_low else 0)
        reading = BatteryReading(value=value, is_low=value < threshold, session=fix.session, number=fix.number)
        readings = readings | {key: reading}
    return readings


def describe_low_battery(readings: BatteryReadings) -> str:
    """Return the readings that are low, with their units, or an empty string."""
    return ", ".join(f"{reading.value:g} {_UNITS[key]}" for key, reading in readings.items() if reading.is_low)
