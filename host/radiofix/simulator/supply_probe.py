"""Converts a virtual board's power states and phase pins to the supply current that a virtual meter measures."""

import struct

from radiofix_node.protocol import phases

from ..energy.battery_model import ExtraLoad, get_currents_a
from ..energy.profile import PowerState
from ..site.boards import Supply
from .stubs import protocol
from .virtual_board import TraceEvent, VirtualBoard

AWAKE_STATES = {
    protocol.AWAKE: PowerState.CPU,
    protocol.RADIO: PowerState.RECEIVE,
    protocol.TRANSMIT: PowerState.TRANSMIT,
    protocol.SWITCHING: PowerState.RADIO_SWITCHING,
    protocol.BOOTING: PowerState.BOOT,
}


class SupplyProbe:
    """Consumes the trace of `board`, and sends its current and that of `load` to `meter`."""

    def __init__(self, board: VirtualBoard, meter: VirtualBoard, supply: Supply, load: ExtraLoad) -> None:
        self._meter = meter
        self._load = load
        self._trace: list[TraceEvent] = []
        board.trace = self._trace
        awake_currents_a = get_currents_a(supply)
        self._currents_a = {value: awake_currents_a[state] for value, state in AWAKE_STATES.items()}
        self._currents_a[protocol.LIGHT_SLEEP] = supply.light_sleep_ma / 1000
        self._currents_a[protocol.DEEP_SLEEP] = supply.deep_sleep_ma / 1000
        self._latest_values = {protocol.POWER: protocol.DEEP_SLEEP, protocol.PINS: 0}

    def _encode_step(self, time_us: int) -> bytes:
        power_state = self._latest_values[protocol.POWER]
        if power_state == protocol.DEEP_SLEEP:  # no pin is driven until the firmware has restarted
            self._latest_values[protocol.PINS] = 0
        code = self._latest_values[protocol.PINS]
        current_a = self._currents_a[power_state] + self._load.get_current_a(code == phases.APP_CODE)
        return struct.pack(protocol.SUPPLY_STEP, time_us, current_a, code)

    def send_steps(self) -> None:
        """Send the changes since the last call and the present state, and schedule the next call."""
        medium = self._meter.medium
        self._trace.sort(key=lambda event: event.time_us)
        steps = []
        while self._trace and self._trace[0].time_us <= medium.now_us:
            event = self._trace.pop(0)
            self._latest_values[event.kind] = event.value
            steps.append(self._encode_step(event.time_us))
        self._meter.receive(protocol.SUPPLY, 0, b"".join(steps) + self._encode_step(medium.now_us))
        medium.schedule_at(medium.now_us + protocol.SUPPLY_INTERVAL_US, self.send_steps)
