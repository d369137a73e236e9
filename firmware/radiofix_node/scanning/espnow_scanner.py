"""RSSI from the site's anchors over ESP-NOW: of their replies to a ping, or of their beacons."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..network.beacon_uplink import BeaconUplink
    from ..runtime.context import Node
    from .scan_buffer import ScanBuffer


class EspNowScanner:
    """Implements `Scanner`. In ping mode, `uplink` may be a plain `RadioUplink`."""

    backlog_bytes = 3072
    fixes_per_collection = 16
    max_fixes_per_collection = 64

    def __init__(self, node: "Node", uplink: "BeaconUplink", scan: "ScanBuffer") -> None:
        self._uplink = uplink
        self._scan = scan
        self._add_reading = scan.add_reading  # bound once, since binding allocates
        self.can_piggyback: bool = node.settings["mode"] == "ping"

    def run_scan(self) -> bool:
        """Fill the scan buffer. Returns True in beacon mode, in which the radio stays on for the report."""
        uplink = self._uplink
        if self.can_piggyback:
            uplink.ping_anchors(self._add_reading)
            uplink.radio.turn_off()
            return False
        if not uplink.receive_beacons(self._scan, self._add_reading):
            uplink.ping_anchors(self._add_reading)
        return True
