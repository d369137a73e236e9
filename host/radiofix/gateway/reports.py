"""Decodes a tag's report into fixes."""

import json
import math
import re
import struct
from typing import Any, NamedTuple

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_node.positioning import kernel_runner, odometry
from radiofix_node.protocol import messages, phases
from radiofix_node.protocol.entry_sizes import get_id_size

from ..log.packing import decode_rssi
from ..log.records import Fix, Value

# MicroPython writes nan and inf, which are not JSON. Strings are matched too, so that their content stays as it is.
_STRING_OR_NON_FINITE = re.compile(rb'(?P<string>"(?:[^"\\]|\\.)*")|-?(?:nan|inf)')
_ODOMETRY_KEY = -1  # for the payload of a VALUES_ENTRY that holds odometry
_ODOMETRY_PREFIXES = (bytes([odometry.DISPLACEMENT]), bytes([odometry.DISTANCE]))
_MAX_LEB128_SHIFT = 28  # a number has at most five bytes


class Report(NamedTuple):
    """A tag's report. `oldest_number` is the number of the oldest fix that the tag still holds."""

    session: int
    oldest_number: int
    fixes: list[Fix]


def _parse_values(text: bytes) -> dict[str, Value]:
    """Parse the JSON object from `tag.send`. Non-finite numbers are omitted, and invalid JSON gives no values."""
    try:
        values = json.loads(_STRING_OR_NON_FINITE.sub(lambda match: match["string"] or b"null", text))
        return {
            key: value
            for key, value in values.items()
            if isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))
        }
    except ValueError, AttributeError, OverflowError:
        return {}


def _parse_odometry(payload: bytes) -> dict[str, float | str]:
    """Return `Fix.odometry` for an odometry entry. Raises struct.error or LookupError if it is malformed."""
    kind, usage, x_mm, y_mm, heading = struct.unpack(odometry.ENTRY_FIELDS, payload)
    fields: dict[str, float | str] = {"travel": x_mm / 1000}
    if kind == odometry.DISPLACEMENT:
        fields = {"dx": x_mm / 1000, "dy": y_mm / 1000}
    if usage_name := odometry.USAGES[usage]:
        fields["status"] = usage_name
    if heading != odometry.UNKNOWN_HEADING:
        fields["heading"] = heading / odometry.HEADING_STEPS_PER_RAD
    return fields


class _Leb128Reader:
    """Reads signed LEB128 integers from `data`, starting at `offset`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def read_int(self) -> int:
        """Return the next integer. Raises IndexError at the end of the data."""
        value = shift = 0
        while True:
            byte = self._data[self.offset]
            self.offset += 1
            if not byte & 0x80 or shift >= _MAX_LEB128_SHIFT:
                signed_bits = (byte & 0x7F ^ 0x40) - 0x40  # bit 6 of the last byte is the sign
                return value | signed_bits << shift
            value |= (byte & 0x7F) << shift
            shift += 7


def _decode_entries(
    data: bytes, names: dict[int, str], block_ids: list[str]
) -> tuple[dict[str, float], dict[int, bytes]]:
    """Return a record's scan, as RSSI in dBm by anchor name, and the payloads of its other entries by marker."""
    scan = {}
    payloads = {}
    max_anchor = messages.MAX_ANCHOR - len(block_ids)
    offset = 0
    while offset < len(data):
        marker = data[offset]
        size_or_rssi_code = data[offset + 1]
        start = offset + 2
        if marker in (messages.VALUES_ENTRY, messages.ROOM_ENTRY, messages.PHASES_ENTRY):
            offset = start + size_or_rssi_code
            is_odometry = marker == messages.VALUES_ENTRY and data.startswith(_ODOMETRY_PREFIXES, start, offset)
            payloads[_ODOMETRY_KEY if is_odometry else marker] = data[start:offset]
        else:
            offset = start + get_id_size(marker)
            if marker > messages.MAX_ANCHOR:
                name = data[start:offset].hex()
                block_ids.append(name)
            elif marker > max_anchor:
                name = block_ids[messages.MAX_ANCHOR - marker]
            else:
                name = normalise_anchor_name(names.get(marker, f"anchor-{marker}"))
            scan[name] = decode_rssi(size_or_rssi_code)
    if offset != len(data):
        raise struct.error(f"entries of {offset} bytes do not fit the record's remaining {len(data)}")
    return scan, payloads


def decode_record(data: bytes, names: dict[int, str], block_ids: list[str] | None = None) -> dict[str, Any]:
    """Return the fields of `Fix` that a record's body holds. Raises struct.error or LookupError if it is malformed.

    In a flash queue block, `block_ids` has the hexadecimal ids of the earlier records, and gains this record's.
    """
    reader = _Leb128Reader(data)
    flags, next_s, x_cm, y_cm, z_cm, floor, radius_cm = (reader.read_int() for _ in range(messages.RECORD_FIELD_COUNT))
    scan, payloads = _decode_entries(data[reader.offset :], names, [] if block_ids is None else block_ids)
    status = flags & kernel_runner.STATUS_MASK
    has_position = status != kernel_runner.UNKNOWN and not flags & messages.NO_POSITION
    lengths_cm = {"x": x_cm, "y": y_cm, "z": z_cm, "radius": radius_cm}
    packed_phases = payloads.get(messages.PHASES_ENTRY)
    unit_counts = struct.unpack(messages.PHASE_TIMES, packed_phases) if packed_phases else ()
    durations_us = [count * messages.PHASE_UNIT_US for count in unit_counts]
    return {name: length_cm / 100 if has_position else None for name, length_cm in lengths_cm.items()} | {
        "floor": None if status == kernel_runner.UNKNOWN else floor,
        "status": kernel_runner.STATUSES[status],
        "next_s": next_s,
        "phases_us": dict(zip(phases.NAMES, durations_us, strict=False)),
        "scan": scan,
        "outside": bool(flags & kernel_runner.OUTSIDE),
        "room": payloads[messages.ROOM_ENTRY].decode(errors="replace") if messages.ROOM_ENTRY in payloads else None,
        "values": _parse_values(payloads[messages.VALUES_ENTRY]) if messages.VALUES_ENTRY in payloads else {},
        "odometry": _parse_odometry(payloads[_ODOMETRY_KEY]) if _ODOMETRY_KEY in payloads else {},
    }


def decode_report(
    message: bytes, node: int, hops: int, now_s: float, names: dict[int, str], skew_s: float = 0.0
) -> Report:
    """Decode a FIXES message from `node`. Raises struct.error or LookupError if it is malformed.

    `now_s` is the steady time of its arrival, `skew_s` is wall minus steady time, and `names` is by node number.
    """
    reader = _Leb128Reader(message)
    _kind, session, oldest_number = (reader.read_int() for _ in range(3))
    tag = names.get(node, f"tag-{node}")
    fixes = []
    while reader.offset < len(message):
        number = oldest_number + reader.read_int()
        age_ms = reader.read_int()
        size = reader.read_int()
        if not 0 < size <= len(message) - reader.offset:
            raise struct.error(f"record of {size} bytes at offset {reader.offset} does not fit its report")
        fields = decode_record(message[reader.offset : reader.offset + size], names)
        reader.offset += size
        time_s = round(now_s + skew_s - age_ms / 1000, 3)
        fixes.append(Fix(tag, node, session, number, time_s, hops=hops, skew_s=skew_s, **fields))
    return Report(session, oldest_number, fixes)
