"""Stub of an INA219 or INA226, in the supply of a virtual board.

The current follows the host's SUPPLY records, or repeats the wiring's waveform of (us, amperes, phase code) steps.
"""

import struct

from . import protocol
from .core import core

_wiring = core.config["meter"]
# Register addresses. Reading _READY_CLEARING_REGISTER clears the conversion-ready flag.
_CONFIGURATION, _SHUNT_VOLTAGE, _BUS_VOLTAGE = 0, 1, 2
_READY_CLEARING_REGISTER = {"ina219": 3, "ina226": 6}
_RESET_BIT = 0x8000
# Conversion times and sample counts, indexed by fields of the configuration register.
_INA226_US = (140, 204, 332, 588, 1100, 2116, 4156, 8244)
_INA226_AVERAGES = (1, 4, 16, 64, 128, 256, 512, 1024)
_INA219_US = (84, 148, 276, 532) * 2 + (532, 1060, 2130, 4260, 8510, 17020, 34050, 68100)
_MAX_SUPPLY_AGE_US = 200_000  # longer than any conversion that the firmware configures
_supply_steps = [(0, 0.0, 0, 0.0)]  # start time in us, amperes, phase code, and microcoulombs up to the start


def _add_supply_steps(time_us: int, _argument: int, data: bytes) -> None:
    for offset in range(0, len(data), protocol.SUPPLY_STEP_BYTES):
        start_us, current_a, code = struct.unpack_from(protocol.SUPPLY_STEP, data, offset)
        start_us += protocol.SUPPLY_DELAY_US
        _supply_steps.append((start_us, current_a, code, _integrate_supply(start_us)[0]))
    while len(_supply_steps) > 1 and _supply_steps[1][0] < time_us - _MAX_SUPPLY_AGE_US:
        del _supply_steps[0]


core.handlers[protocol.SUPPLY] = _add_supply_steps


def _integrate_supply(time_us: int) -> "tuple[float, int]":
    index = len(_supply_steps) - 1
    while index and _supply_steps[index][0] > time_us:
        index -= 1
    start_us, current_a, code, charge_uc = _supply_steps[index]
    return charge_uc + (time_us - start_us) * current_a, code


def _integrate_waveform(time_us: int) -> "tuple[float, int]":
    """Return the charge in microcoulombs up to `time_us`, and the phase code at that time."""
    if "waveform" not in _wiring:
        return _integrate_supply(time_us)
    steps = _wiring["waveform"]
    period_count, remaining_us = divmod(time_us, sum([step[0] for step in steps]))
    charge_uc = period_count * sum([step[0] * step[1] for step in steps])
    for duration_us, current_a, code in steps:
        charge_uc += min(remaining_us, duration_us) * current_a
        remaining_us -= duration_us
        if remaining_us < 0:
            return charge_uc, code
    raise AssertionError


def get_phase_code() -> int:
    """Return the current code on the phase pins, or 0 if no sensor is wired."""
    return _integrate_waveform(core.now_us)[1] if _wiring else 0


class Ina:
    """The sensor's 16-bit registers, with the layouts and reset values of the data sheets."""

    def __init__(self) -> None:
        self._is_ina226 = _wiring["chip"] == "ina226"
        self.write(_CONFIGURATION, _RESET_BIT)

    def write(self, register: int, value: int) -> None:
        """Write a register. Only the configuration register has an effect."""
        if register == _CONFIGURATION:
            self._configuration = (0x4127 if self._is_ina226 else 0x399F) if value & _RESET_BIT else value
            self._configured_us = core.now_us
            self._acknowledged_count = 0

    def _get_conversion_times_us(self) -> "tuple[int, int]":
        """Return the shunt and the bus conversion times; a disabled conversion takes 0."""
        configuration = self._configuration
        if self._is_ina226:
            sample_count = _INA226_AVERAGES[configuration >> 9 & 7]
            shunt_us, bus_us = (
                sample_count * _INA226_US[configuration >> 3 & 7],
                sample_count * _INA226_US[configuration >> 6 & 7],
            )
        else:
            shunt_us, bus_us = _INA219_US[configuration >> 3 & 15], _INA219_US[configuration >> 7 & 15]
        return shunt_us * (configuration & 1), bus_us * (configuration >> 1 & 1)

    def read(self, register: int) -> int:
        """Return a register's value after the last completed conversion."""
        shunt_us, bus_us = self._get_conversion_times_us()
        conversion_count = (core.now_us - self._configured_us) // (shunt_us + bus_us) if self._configuration & 4 else 0
        is_ready = conversion_count > self._acknowledged_count
        if register == _READY_CLEARING_REGISTER[_wiring["chip"]]:
            self._acknowledged_count = conversion_count
            return is_ready << 3 if self._is_ina226 else 0
        if register == _SHUNT_VOLTAGE and conversion_count and shunt_us:
            start_us = self._configured_us + (conversion_count - 1) * (shunt_us + bus_us)
            volts = (
                (_integrate_waveform(start_us + shunt_us)[0] - _integrate_waveform(start_us)[0])
                / shunt_us
                * _wiring["ohms"]
            )
            step, limit = (2.5e-6, 32767) if self._is_ina226 else (1e-5, 4000 << (self._configuration >> 11 & 3))
            return int(max(min(round(volts / step), limit), -limit)) & 0xFFFF
        if register == _BUS_VOLTAGE:
            volts = _wiring["volts"] * bool(conversion_count or not bus_us)
            return int(round(volts / 0.00125) if self._is_ina226 else round(volts / 0.004) << 3 | is_ready << 1)
        if register == _CONFIGURATION:
            return self._configuration
        return {0xFE: 0x5449, 0xFF: 0x2260}.get(register, 0) if self._is_ina226 else 0  # manufacturer and die ids


def create_sensor() -> "Ina | None":
    """Return a new sensor, or None if the board has none."""
    return Ina() if _wiring else None
