"""The INA219 and INA226 current monitors. Only the shunt voltage is sampled, which needs no calibration."""

from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from machine import I2C

_I2C_ADDRESS = const(0x40)
_CONFIGURATION_REGISTER = const(0)
_SHUNT_REGISTER = const(1)
_BUS_REGISTER = const(2)
_POWER_REGISTER = const(3)
_MASK_ENABLE_REGISTER = const(6)  # INA226 only
_RESET_BIT = const(0x8000)
_RESET_DELAY_MS = const(10)  # after a reset, both chips convert the shunt and the bus voltage
_SHUNT_CONTINUOUS = const(5)  # the mode without bus conversions, each of which could hide a whole transmission

_INA226_DEFAULT_CONFIGURATION = const(0x4127)
_INA226_CONFIGURATION = const(0x4100 | 5 << 3 | _SHUNT_CONTINUOUS)  # one conversion of 2.1 ms
_INA226_READY_BIT = const(8)
_INA219_DEFAULT_CONFIGURATION = const(0x399F)
_INA219_CONFIGURATION = const(0x2980 | 10 << 3 | _SHUNT_CONTINUOUS)  # a range of 80 mV; the mean of four conversions
_INA219_READY_BIT = const(2)


class CurrentSensor:
    """An INA219 or INA226. Each sample is the mean over about 2.1 ms, the highest rate that the serial link carries.

    Raises OSError if the chip is missing or is of another type.
    """

    def __init__(self, i2c: "I2C", sleep_ms: "Callable[[int], object]") -> None:
        self._i2c = i2c
        self._buffer = bytearray(2)
        self._write_register(_CONFIGURATION_REGISTER, _RESET_BIT)
        sleep_ms(_RESET_DELAY_MS)
        self._is_ina226 = self._read_register(_CONFIGURATION_REGISTER) == _INA226_DEFAULT_CONFIGURATION
        if not self._is_ina226 and self._read_register(_CONFIGURATION_REGISTER) != _INA219_DEFAULT_CONFIGURATION:
            raise OSError("the chip at I2C address 0x40 is no INA219 or INA226")
        bus_steps = self._read_register(_BUS_REGISTER)
        if self._is_ina226:
            self.bus_mv = bus_steps * 5 // 4
            self.step_nv = 2500
            self.full_scale_steps = 32767
            self.period_us = 2116
        else:
            self.bus_mv = (bus_steps >> 3) * 4
            self.step_nv = 10_000
            self.full_scale_steps = 8000
            self.period_us = 2130
        configuration = _INA226_CONFIGURATION if self._is_ina226 else _INA219_CONFIGURATION
        self._write_register(_CONFIGURATION_REGISTER, configuration)

    def _write_register(self, register: int, value: int) -> None:
        self._i2c.writeto_mem(_I2C_ADDRESS, register, value.to_bytes(2, "big"))

    def _read_register(self, register: int) -> int:
        self._i2c.readfrom_mem_into(_I2C_ADDRESS, register, self._buffer)
        return self._buffer[0] << 8 | self._buffer[1]

    def poll_conversion(self) -> bool:
        """Return whether a conversion has finished since the last call."""
        if self._is_ina226:
            return bool(self._read_register(_MASK_ENABLE_REGISTER) & _INA226_READY_BIT)
        if not self._read_register(_BUS_REGISTER) & _INA219_READY_BIT:
            return False
        self._read_register(_POWER_REGISTER)  # clears the ready bit
        return True

    def read_shunt_steps(self) -> int:
        """Return the signed shunt voltage, in units of `step_nv`."""
        return (self._read_register(_SHUNT_REGISTER) ^ 0x8000) - 0x8000
