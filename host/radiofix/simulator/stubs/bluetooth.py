"""Stub of `bluetooth`: scanning and advertising, with the driver's failure modes."""

from . import heaps, network, protocol
from .core import core
from .network import RadioState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_IRQ_SCAN_RESULT = 5
_IRQ_SCAN_DONE = 6
_RANDOM_ADDRESS = 1
_ADV_NONCONN_IND = 3
_RSSI_UNAVAILABLE = 127
_RSSI_UNAVAILABLE_PROBABILITY = 0.01
_MAX_ADVERTISEMENT_BYTES = 31
_ENODEV = 19
_EINVAL = 22
_ETIMEDOUT = 116
_EALREADY = 120


def _has_memory() -> bool:
    return heaps.get_system_free_bytes() >= 0 and heaps.PythonHeap.size_bytes <= core.config["ble_heap_bytes"]


class _Stack:
    def __init__(self) -> None:
        self._duty_cycle = 0.0
        self._handlers: list = []
        self.invoke_handler: "Any" = lambda handler, event, data: handler(event, data)
        core.handlers[protocol.ADVERTISEMENT] = self._on_advertisement

    def active(self, is_on: bool) -> None:
        if is_on and not RadioState.ble and not _has_memory():
            raise OSError(_ETIMEDOUT, "ETIMEDOUT")
        heaps.SystemHeap.leaked_bytes += core.config["ble_leak_bytes"] * is_on
        RadioState.is_scanning = False
        core.send_record(protocol.ADVERTISE)
        network.set_radio_power("ble", is_on)

    def irq(self, handler: object) -> None:
        self._handlers = [handler]

    def gap_scan(
        self, duration_ms: "int | None", interval_us: int = 1_280_000, window_us: int = 11_250, active: bool = False
    ) -> None:
        if not RadioState.ble:
            raise OSError(_ENODEV)
        if RadioState.is_scanning and duration_ms is not None:
            raise OSError(_EALREADY)
        RadioState.is_scanning = duration_ms is not None
        self._duty_cycle = window_us / interval_us
        network.update_channel()
        if duration_ms is None:
            self._dispatch_irq(_IRQ_SCAN_DONE, (0,))

    def gap_advertise(self, interval_us: "int | None", adv_data: bytes = b"", connectable: bool = True) -> None:
        if not RadioState.ble or len(adv_data) > _MAX_ADVERTISEMENT_BYTES:
            raise OSError(_EINVAL if RadioState.ble else _ENODEV)
        core.charge_firmware_time(protocol.SEND_US)
        core.send_record(protocol.ADVERTISE, interval_us or 0, bytes(adv_data))

    def _on_advertisement(self, _time_us: int, rssi: int, data: bytes) -> None:
        if RadioState.is_scanning and core.sample_uniform() <= self._duty_cycle:
            core.charge_firmware_time(protocol.ADVERTISEMENT_US)
            view = memoryview(bytearray(data))
            if core.sample_uniform() < _RSSI_UNAVAILABLE_PROBABILITY:
                rssi = _RSSI_UNAVAILABLE
            result = _RANDOM_ADDRESS, view[: protocol.MAC_BYTES], _ADV_NONCONN_IND, rssi, view[protocol.MAC_BYTES :]
            self._dispatch_irq(_IRQ_SCAN_RESULT, result)
            view[:] = bytes(len(view))  # as on a board, the view is invalid after the handler returns

    def _dispatch_irq(self, event: int, data: tuple) -> None:
        """Call the handler. As on a board, an exception is printed and removes the handler."""
        try:
            for handler in self._handlers:
                self.invoke_handler(handler, event, data)
        except Exception as error:
            print(repr(error))
            self._handlers = []


_stack = _Stack()


def BLE() -> _Stack:
    """Return the BLE singleton."""
    return _stack
