"""A differential-drive robot: two wheel encoders give the odometry that the tag fuses with its RSSI fixes."""

import asyncio
import math

from machine import Pin

import radiofix_node

LEFT_PINS = (4, 5)  # the channels A and B of each quadrature encoder
RIGHT_PINS = (6, 7)
METRES_PER_PULSE = 0.005  # the wheel's circumference over the pulses of channel A in one turn
WHEEL_SEPARATION_M = 0.25
CONTROL_INTERVAL_MS = 50


class Encoder:
    """Counts the rising edges of channel A: up while channel B is low, and down while it is high."""

    def __init__(self, pins):
        self._count = self._reported_count = 0
        self._channel_b = Pin(pins[1], Pin.IN)
        Pin(pins[0], Pin.IN).irq(self._count_edge, Pin.IRQ_RISING)

    def _count_edge(self, _pin):
        self._count += -1 if self._channel_b.value() else 1

    def read_distance_m(self):
        """Return how far the wheel has rolled since the last call."""
        pulse_count = self._count - self._reported_count
        self._reported_count += pulse_count
        return pulse_count * METRES_PER_PULSE


async def integrate_odometry(tag):
    """Pass the robot's motion to the tag. The frame is that of its pose at the start; the tag finds the site's."""
    left, right = Encoder(LEFT_PINS), Encoder(RIGHT_PINS)
    angle_rad = 0.0
    while True:
        left_m, right_m = left.read_distance_m(), right.read_distance_m()
        forward_m = (left_m + right_m) / 2
        turn_rad = (right_m - left_m) / WHEEL_SEPARATION_M
        mean_angle_rad = angle_rad + turn_rad / 2
        tag.add_displacement(forward_m * math.cos(mean_angle_rad), forward_m * math.sin(mean_angle_rad))
        angle_rad = (angle_rad + turn_rad) % (2 * math.pi)
        # A controller would steer here, by tag.get_position() and by angle_rad + fix.heading.
        await asyncio.sleep_ms(CONTROL_INTERVAL_MS)


async def main():
    """Take fixes while the control loop runs, and send the room to the log and MQTT with each."""
    tag = radiofix_node.start()
    control_task = asyncio.create_task(integrate_odometry(tag))
    while not control_task.done():
        fix = await tag.next_fix()
        tag.send(in_kitchen=fix.zone == "Kitchen")


asyncio.run(main())
