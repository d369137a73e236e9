"""The fields that only some tags add to a record: room name, battery voltage, phase times, odometry and user values."""

import json

from ...positioning import kernel_runner, zones
from ...protocol import messages
from ...viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ...tracker import ZoneState
    from .tag_types import TagState

_BATTERY_INTERVAL_FIXES = const(32)
_MAX_TEXT_BYTES = const(255)  # an entry's length is one byte


def get_zone_state(tag: "TagState") -> "ZoneState":
    """Return the tag's zone state. It is loaded on first use, since the host computes the zones of other tags."""
    if not tag.zone_state:
        from ...tracker import load_zone_state

        tag.zone_state = load_zone_state(tag.node.release_directory)
    return tag.zone_state


def _encode_text_entry(marker: int, text: str) -> bytes:
    data = text.encode()[:_MAX_TEXT_BYTES]
    return bytes([marker, len(data)]) + data


def add_record(
    tag: "TagState", status: int, next_s: int, fix_words: "Sequence[int]", scan_entries: bytearray, scan_size: int
) -> None:
    """Add a fix with its optional fields to the backlog.

    A fix without readings gets no battery voltage or phase times, so that the backlog can still skip it.
    """
    entries = scan_entries[:scan_size]
    if "battery" in tag.node.settings and entries and tag.backlog.next % _BATTERY_INTERVAL_FIXES == 1:
        pin, divider_ratio = tag.node.settings["battery"]
        tag.values["battery_v"] = round(tag.node.hardware.load_peripherals().read_volts(pin) * divider_ratio, 2)
    if tag.phase_marker and entries:
        entries += tag.phase_marker.encode_entry()
    if tag.odometry and not tag.classifies_rooms:  # a room's name may need the space
        entries += tag.odometry.encode_entry(scan_size > 0)
    if tag.classifies_rooms and status != kernel_runner.UNKNOWN:
        room = get_zone_state(tag).rooms_by_index[fix_words[kernel_runner.FLOOR]]
        status |= messages.NO_POSITION
        fix_words = (0, 0, 0, room[zones.ROOM_FLOOR], 0)
        entries += _encode_text_entry(messages.ROOM_ENTRY, room[zones.ROOM_NAME])
    if tag.values:
        entries += _encode_text_entry(messages.VALUES_ENTRY, json.dumps(tag.values))
        tag.values = {}
    tag.backlog.add(tag.last_fix_ms, status, next_s, fix_words, entries, len(entries))
