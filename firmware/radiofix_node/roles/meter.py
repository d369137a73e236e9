"""Samples an INA219 or INA226 in a tag's supply and the tag's phase pins, and streams both to the host."""

import struct

from ..hal.current_sensor import CurrentSensor
from ..network.serial_link import SerialLink
from ..protocol import messages
from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..runtime.context import Node

_SAMPLES_PER_MESSAGE = const(24)
_QUEUE_BYTES = const(1000)
_TIME_UNIT_US = const(16)


class MeterRole:
    """Implements `Role` without a radio."""

    def __init__(self, node: "Node") -> None:
        peripherals = node.hardware.load_peripherals()
        self._node = node
        self._serial_link = SerialLink(peripherals.open_serial_port(), node.clock, _QUEUE_BYTES)
        self._pins = peripherals.create_input_pins(node.settings["phase_pins"])
        self._message = bytearray(messages.SAMPLES_HEADER_BYTES + _SAMPLES_PER_MESSAGE * messages.SAMPLE_BYTES)
        self._i2c = peripherals.open_i2c(*node.settings["i2c_pins"])

    def run(self) -> None:
        """Send SAMPLES messages forever. Raises OSError if the sensor is missing or unknown."""
        clock = self._node.clock
        message = self._message
        pins = self._pins
        sensor = CurrentSensor(self._i2c, clock.sleep_ms)  # here, so that a wiring fault does not reject the release
        header = messages.SAMPLES, sensor.step_nv, sensor.full_scale_steps, sensor.period_us, sensor.bus_mv
        while True:
            first_us = 0
            for offset in range(messages.SAMPLES_HEADER_BYTES, len(message), messages.SAMPLE_BYTES):
                while not sensor.poll_conversion():
                    self._serial_link.fill_fifo()
                now_us = clock.ticks_us()
                if offset == messages.SAMPLES_HEADER_BYTES:
                    first_us = now_us
                phase_code = pins[0].value() | pins[1].value() << 1 | pins[2].value() << 2
                time_units = min(clock.ticks_diff(now_us, first_us) // _TIME_UNIT_US, 0xFFFF)
                struct.pack_into(messages.SAMPLE, message, offset, time_units, sensor.read_shunt_steps(), phase_code)
            struct.pack_into(messages.SAMPLES_HEADER, message, 0, *(header + (first_us,)))
            self._serial_link.queue_message(bytes(message))
            self._node.power.feed_watchdog()

    def stop(self, sleep_duration_ms: int) -> None:
        """Save the node's counters."""
        from ..runtime import rtc_state

        rtc_state.save_state(self._node, {}, [], sleep_duration_ms)
