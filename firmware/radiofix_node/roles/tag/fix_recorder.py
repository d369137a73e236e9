"""Adds `scan` and `velocity` to a tag's fixes. It is loaded when the user's program first reads one of them."""

import json
from binascii import unhexlify

from ...hal import storage
from ...positioning import kernel_runner
from ...positioning.velocity import VelocityEstimator
from ...protocol import messages
from ...protocol.entry_sizes import get_id_size
from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...scanning.scan_buffer import ScanBuffer
    from ...tracker import Fix

_ENTRY_HEADER_BYTES = const(2)  # the marker and the RSSI code, which the id follows


def _decode_anchor_name(hex_id: str) -> str:
    """Return the name that an anchor's id spells, or `hex_id` if it is an address or a hash."""
    try:
        name = unhexlify(hex_id).decode()
    except ValueError:
        return hex_id
    return name if min(name) >= " " else hex_id


class FixRecorder:
    """Reads the last scan from `scan`, and the anchors' names from the release in `directory`."""

    def __init__(self, scan: "ScanBuffer", directory: str) -> None:
        self._scan = scan
        anchors = json.loads(storage.read_text(directory + "/" + storage.SETTINGS))["anchors"]
        self._names = {number: _decode_anchor_name(hex_id) for number, hex_id in anchors}
        self._estimator = VelocityEstimator()

    def add_details(self, fix: "Fix", elapsed_ms: int) -> None:
        """Set `scan` and `velocity` of `fix`, which must be the newest, taken `elapsed_ms` after the previous one."""
        fix.velocity = self._estimator.update_velocity(fix.x, fix.y, fix.status, elapsed_ms)
        readings = {}
        entries = self._scan.entries
        offset = 0
        while offset < self._scan.finished_bytes:
            marker = entries[offset]
            end = offset + _ENTRY_HEADER_BYTES + get_id_size(marker)
            if marker > messages.MAX_ANCHOR:
                name = entries[offset + _ENTRY_HEADER_BYTES : end].hex()
            else:
                name = self._names.get(marker) or "anchor-%d" % marker
            readings[name] = (entries[offset + 1] - kernel_runner.RSSI_CODE_AT_0_DBM) / 2
            offset = end
        fix.scan = readings
