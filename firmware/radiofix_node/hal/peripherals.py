"""The hardware that only some nodes use. It is a separate module, so that the others save its heap."""

import io
import sys

import machine

from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from bluetooth import BLE

    from .hal_types import WakeSource
    from .motion_pin import MotionPin
    from .serial_port import SerialPort

_I2C_HZ = const(400_000)
_REGION_FREE_BYTES = const(1)  # an index into a region of `esp32.idf_heap_info`
_MAX_ERROR_CHARS = const(100)  # the summary must fit a status message and RTC memory


class Peripherals:
    """Creates the drivers for the console, BLE, pins and I2C."""

    def open_serial_port(self) -> "SerialPort":
        """Return the board's console."""
        from .serial_port import SerialPort

        return SerialPort()

    def open_ble(self) -> "BLE":
        """Return the BLE stack, without activating it."""
        import bluetooth

        return bluetooth.BLE()

    def create_output_pins(self, numbers: "list[int]") -> "list[machine.Pin]":
        """Return the GPIOs `numbers` as outputs, set low."""
        return [machine.Pin(number, machine.Pin.OUT, value=0) for number in numbers]

    def create_input_pins(self, numbers: "list[int]") -> "list[machine.Pin]":
        """Return the GPIOs `numbers` as inputs with pull-down resistors."""
        return [machine.Pin(number, machine.Pin.IN, machine.Pin.PULL_DOWN) for number in numbers]

    def create_motion_pin(self, number: int, wake_source: str, power: "WakeSource") -> "MotionPin":
        """Return the motion sensor on GPIO `number`."""
        from .motion_pin import MotionPin

        return MotionPin(number, wake_source, power)

    def read_volts(self, number: int) -> float:
        """Return the calibrated voltage at GPIO `number`."""
        return machine.ADC(machine.Pin(number), atten=machine.ADC.ATTN_11DB).read_uv() / 1e6

    def open_i2c(self, sda: int, scl: int) -> machine.I2C:
        """Return an I2C bus on the GPIOs `sda` and `scl`."""
        return machine.I2C(0, sda=machine.Pin(sda), scl=machine.Pin(scl), freq=_I2C_HZ)

    def get_system_free_bytes(self) -> int:
        """Return the free size of ESP-IDF's heap, from which the radio drivers and Python's heap allocate."""
        import esp32

        return sum([region[_REGION_FREE_BYTES] for region in esp32.idf_heap_info(esp32.HEAP_DATA)])

    def report_exception(self, error: BaseException) -> str:
        """Print the traceback, and return a one-line summary."""
        sys.print_exception(error, traceback := io.StringIO())
        print(traceback.getvalue(), end="")
        return "%s: %s" % (type(error).__name__, str(error)[:_MAX_ERROR_CHARS])
