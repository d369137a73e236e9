"""Stub of `network`. Starting Wi-Fi resets the channel and the transmit power, and a scan changes the channel."""

from . import heaps, protocol
from .core import core

_POWERS_DBM = (2, 5, 7, 8.5, 11, 13, 14, 15, 16.5, 18, 20)  # the driver rounds down to one of these
_SWITCHING_JITTER = 0.04


class RadioState:
    """The state of the Wi-Fi and BLE radios, shared with the other stubs."""

    wifi = has_wifi_started = ble = is_scanning = False
    channel = 1
    txpower: float = 20


def is_any_radio_on() -> bool:
    """Return whether Wi-Fi or BLE is active."""
    return RadioState.wifi or RadioState.ble


def update_channel() -> None:
    """Report the receive channel to the host. ESP-NOW receives nothing while BLE is active."""
    ble_channel = protocol.BLE_CHANNEL * RadioState.is_scanning
    core.send_record(protocol.LISTEN, ble_channel if RadioState.ble else RadioState.channel * RadioState.wifi)


def set_radio_power(name: str, is_on: bool) -> None:
    """Start or stop the radio `name`, "wifi" or "ble", and charge the time that this takes."""
    if getattr(RadioState, name) != is_on:
        setattr(RadioState, name, False)
        update_channel()
        core.send_record(protocol.POWER, protocol.SWITCHING)
        core.advance_time(protocol.RADIO_START_US if is_on else protocol.RADIO_STOP_US, _SWITCHING_JITTER)
        setattr(RadioState, name, is_on)
        core.send_record(protocol.POWER, protocol.RADIO if is_any_radio_on() else protocol.AWAKE)
        update_channel()


class WLAN:
    """A Wi-Fi interface. Only the station interface has an effect."""

    IF_STA, IF_AP, PM_NONE = 0, 1, 0

    def __init__(self, interface: int) -> None:
        self._is_station = interface == self.IF_STA

    def active(self, is_on: bool) -> None:
        """Start or stop Wi-Fi. Raises OSError if the Python heap has left no memory for the first start."""
        if self._is_station and is_on != RadioState.wifi:
            if (
                is_on
                and not RadioState.has_wifi_started
                and heaps.get_python_heap_bytes() > core.config["total_heap_bytes"]
            ):
                raise OSError("WiFi Out of Memory")
            RadioState.channel = 1
            RadioState.txpower = 20
            RadioState.has_wifi_started = RadioState.has_wifi_started or is_on
            set_radio_power("wifi", is_on)

    def config(self, name: str = "", channel: int = 0, txpower: float = 0, pm: int = 0) -> float:
        """Set `channel` or `txpower` in dBm. Return the channel if `name` is "channel", and otherwise the power."""
        core.advance_time(4 * protocol.CALL_US)
        if not RadioState.wifi:
            raise OSError("Wifi Not Started")
        if not (0 <= channel <= 11 and (not txpower or 2 <= txpower <= 21)):
            raise RuntimeError("Wifi Unknown Error 0x0102")
        if txpower:
            RadioState.txpower = max([step for step in _POWERS_DBM if step <= txpower])
        if channel:
            RadioState.channel = channel + core.config["channel_offset"]
            update_channel()
        return RadioState.channel if name == "channel" else RadioState.txpower

    def scan(self) -> list:
        """Block for a scan, and return (ssid, bssid, channel, RSSI, security, hidden) for each access point."""
        if not RadioState.wifi:
            raise OSError("STA must be active")
        access_points: list = []
        core.handlers[protocol.ACCESS_POINT] = lambda _, rssi, data: access_points.append(
            (b"\xff\xfe", data, 1, rssi, 9, False)
        )
        core.send_record(protocol.LISTEN, 0)
        core.sleep(protocol.WIFI_SCAN_US // 2)
        core.send_record(protocol.SCAN)
        core.sleep(protocol.WIFI_SCAN_US // 2)
        RadioState.channel = RadioState.channel % 11 + 1
        update_channel()
        for _ in access_points:
            core.charge_firmware_time(protocol.ACCESS_POINT_US)
        return access_points
