"""An anchor that reports the RSSI of the site's BLE devices to the host. On a BLE site it advertises too."""

import struct

from ..hal import storage
from ..protocol import messages
from ..scanning import advertisements
from ..scanning.advertisements import AdvertisementReceiver
from ..scanning.device_filter import DeviceFilter
from ..scanning.mean_power import PowerAverager
from ..scanning.unknown_devices import UnknownDevices
from ..viper import const
from .advertiser import AdvertiserRole

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hal_types import JsonObject
    from ..runtime.context import Node

_POLL_DURATION_MS = const(120)  # two changes of radio and a ping
_MAX_SCAN_MS = const(20_000)  # below the watchdog's timeout
_DISCOVERY_POLLS = const(3)  # after the host's last survey request


class ListenerRole(AdvertiserRole):
    """An advertiser that scans during its BLE phase, and reports each device's mean RSSI."""

    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        self._devices = DeviceFilter(node.release_directory + "/" + storage.DEVICES, node.hardware.aes)
        self._receiver = AdvertisementReceiver(self.clock, self.ble)
        self._averager = PowerAverager(self._devices.device_count)
        self._rssi_codes = bytearray(self._devices.device_count)  # 0 for a device that was not detected
        self._unknown_devices: "UnknownDevices | None" = None
        self._discovery_polls_left = 0
        mean_scan_ms = min(max(node.settings["interval_ms"] - _POLL_DURATION_MS, _POLL_DURATION_MS), _MAX_SCAN_MS)
        self._scan_ms = mean_scan_ms * 16 // 15  # jitter shortens it by 1/16 on average

    def _receive_until(self, deadline_ms: int) -> None:
        self._receiver.process_until(deadline_ms, self._handle_entry)

    def _handle_entry(self, offset: int) -> None:
        ring = self._receiver.ring
        if (index := self._devices.find_device(ring, offset)) >= 0:
            rssi_code = ring[offset + advertisements.RSSI_OFFSET]
            self._rssi_codes[index] = self._averager.add_reading(index, rssi_code, not self._rssi_codes[index]) or 1
        elif self._unknown_devices:
            self._unknown_devices.add_advertisement(ring, offset)

    def run_ble_phase(self, duration_ms: int) -> int:
        """Scan for one fix interval, whatever `duration_ms`. Writes a DETECTIONS message, and returns its size."""
        self._receiver.start()
        start_ms = self.clock.ticks_ms()
        end_ms = self.get_jittered_deadline(self._scan_ms)
        if self.node.identity["radio"] == "ble":
            self.advertise_until(end_ms, self._receive_until)
        else:
            self._receive_until(end_ms)
        self._receiver.stop()
        scan_ms = self.clock.ticks_diff(end_ms, start_ms)
        message = bytearray(struct.pack(messages.DETECTIONS_HEADER, messages.DETECTIONS, scan_ms))
        for index, rssi_code in enumerate(self._rssi_codes):
            if rssi_code:
                message += struct.pack(messages.DETECTION_ENTRY, self._devices.get_code(index), rssi_code)
                self._rssi_codes[index] = 0
        return self.link.write_message(message)

    def handle_flags(self, flags: int) -> None:
        """Report the unknown devices. They are recorded only while the host requests a survey, to add a device."""
        if self._unknown_devices:
            self.uplink.send_message(self._unknown_devices.encode_message())
        if flags & messages.REQUEST_SURVEY:
            self._discovery_polls_left = _DISCOVERY_POLLS
        elif self._discovery_polls_left:
            self._discovery_polls_left -= 1
        self._unknown_devices = UnknownDevices() if self._discovery_polls_left else None

    def get_health(self) -> "JsonObject":
        """Return the advertiser's status fields, with the scan's losses included."""
        fields = super().get_health()
        fields["dropped"] += self._receiver.dropped_count
        return fields
