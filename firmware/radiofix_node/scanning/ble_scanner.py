"""RSSI from BLE advertisements: of the site's anchors, of iBeacon and Eddystone, and of any address in the model."""

from ..positioning import kernel_runner
from ..protocol import frame_fields, messages
from ..protocol.entry_sizes import get_id_size
from ..protocol.frame_encryption import ReplayGuard
from ..viper import const, micropython, ptr8, ptr32
from . import advertisements
from .advertisements import AdvertisementReceiver, BleRadio
from .mean_power import PowerAverager
from .scan_buffer import MAX_SCAN_ANCHORS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..network.radio_uplink import RadioUplink
    from ..runtime.context import Node
    from .scan_buffer import ScanBuffer

_PRIMING_MS = const(250)  # covers two advertisements of each anchor


class BleScanner:
    """Implements `Scanner` with a passive BLE scan of `window_ms`."""

    can_piggyback = False
    backlog_bytes = 3072
    fixes_per_collection = 4
    max_fixes_per_collection = 32

    def __init__(self, node: "Node", uplink: "RadioUplink", scan: "ScanBuffer") -> None:
        self._clock = node.clock
        self._scan = scan
        codec = uplink.link.codec
        self.receiver = AdvertisementReceiver(node.clock, BleRadio(node, uplink.radio))
        self._entry_refs = (
            self.receiver.ring,
            bytearray(messages.BODY_OFFSET),
            codec.site_id,
            codec.apply_ccm,
            ReplayGuard(MAX_SCAN_ANCHORS).admit_frame,
            scan.add_reading,
        )
        self._window_ms = node.settings["window_ms"]
        self._is_primed = False
        self._entry_handler = self._handle_entry  # bound once, since binding allocates
        scan.allocate_entries(messages.IBEACON_BYTES, PowerAverager(MAX_SCAN_ANCHORS))

    def run_scan(self) -> bool:
        """Fill the scan buffer, and return False."""
        self.receiver.start()
        if not self._is_primed:  # after a restart, the replay guard first needs each anchor's current counter
            self.receiver.process_until(self._clock.get_deadline(_PRIMING_MS), self._entry_handler)
            self._scan.clear()
            self._is_primed = True
        self.receiver.process_until(self._clock.get_deadline(self._window_ms), self._entry_handler)
        self.receiver.stop()
        return False

    @micropython.viper
    def _handle_entry(self, offset: int) -> None:
        """Add the advertisement at `offset` in the ring to the scan. A radiofix frame must be authentic and new."""
        ring_buffer, frame, site_id, apply_ccm, admit_frame, add_reading = self._entry_refs
        ring = ptr8(ring_buffer)
        marker = ring[offset + advertisements.MARKER_OFFSET]
        rssi_half_dbm = ring[offset + advertisements.RSSI_OFFSET] - kernel_runner.RSSI_CODE_AT_0_DBM
        if marker != advertisements.FRAME_MARKER:
            self._handle_third_party(offset, marker, rssi_half_dbm)
            return
        header = ptr8(frame)
        first_word = offset + advertisements.ID_OFFSET >> 2
        for i in range(messages.BODY_OFFSET // 4):
            ptr32(header)[i] = ptr32(ring)[first_word + i]
        if (
            frame_fields.has_valid_header(header, int(site_id), 0)
            and header[messages.KIND_OFFSET] == messages.ADVERTISEMENT
            and not apply_ccm(frame, 1)
            and admit_frame(frame)
        ):
            add_reading(header[messages.SENDER_OFFSET + 1], None, 0, rssi_half_dbm)

    def _handle_third_party(self, offset: int, marker: int, rssi_half_dbm: int) -> None:
        """Add another vendor's advertisement if the model has its id or address, or if any id is being recorded."""
        ring = self.receiver.ring
        scan = self._scan
        if marker and scan.find_anchor(ring, offset + advertisements.ID_OFFSET, get_id_size(marker)) >= 0:
            scan.add_reading(marker, ring, offset + advertisements.ID_OFFSET, rssi_half_dbm)
        elif scan.find_anchor(ring, offset + advertisements.ADDRESS_OFFSET, messages.ADDRESS_BYTES) >= 0:
            scan.add_reading(messages.ADDRESS_ENTRY, ring, offset + advertisements.ADDRESS_OFFSET, rssi_half_dbm)
        elif marker and scan.accepts_unknown_ids():
            scan.add_reading(marker, ring, offset + advertisements.ID_OFFSET, rssi_half_dbm)
