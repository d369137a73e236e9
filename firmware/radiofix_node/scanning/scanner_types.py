"""The interface of a scanner. Only the type checker reads this module; the build never ships it."""

from typing import Protocol


class Scanner(Protocol):
    """Measures RSSI with one radio. Its constructor takes the node, the radio uplink and the scan buffer to fill."""

    can_piggyback: bool  # whether a scan sends a ping, which can carry the previous fix's report
    backlog_bytes: int  # the capacity of the tag's RAM backlog
    fixes_per_collection: int  # the tag collects garbage after this many fixes, with the radio off
    max_fixes_per_collection: int  # the same, for a tag on which only the scanner allocates

    def run_scan(self) -> bool:
        """Fill the scan buffer. Returns True if it received a beacon cycle, and has left the radio on."""
