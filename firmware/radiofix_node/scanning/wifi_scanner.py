"""RSSI from a scan of the existing Wi-Fi access points."""

from ..hal.driver_fields import WIFI_BSSID, WIFI_RSSI
from ..protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ..network.radio_uplink import RadioUplink
    from ..runtime.context import Node
    from .scan_buffer import ScanBuffer


class WifiScanner:
    """Implements `Scanner` with a Wi-Fi scan of all channels."""

    can_piggyback = False
    backlog_bytes = 6000
    fixes_per_collection = 1
    max_fixes_per_collection = 4  # a scan allocates about 130 bytes for each access point

    def __init__(self, node: "Node", uplink: "RadioUplink", scan: "ScanBuffer") -> None:
        self._radio = uplink.radio
        self._scan = scan
        scan.allocate_entries(messages.ADDRESS_BYTES)

    def run_scan(self) -> bool:
        """Fill the scan buffer, strongest first so that an overflow drops the weakest, and return False."""
        scan = self._scan
        self._radio.turn_on()
        results: "Sequence[Sequence[Any]]" = self._radio.wlan.scan()
        for result in sorted(results, key=lambda result: -result[WIFI_RSSI]):
            if scan.accepts_unknown_ids() or scan.find_anchor(result[WIFI_BSSID], 0, messages.ADDRESS_BYTES) >= 0:
                scan.add_reading(messages.ADDRESS_ENTRY, result[WIFI_BSSID], 0, 2 * result[WIFI_RSSI])
        self._radio.apply_settings()
        return False
