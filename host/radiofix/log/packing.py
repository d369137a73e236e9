"""The packed forms of a scan and of phase times, and their only decoders outside the `fixes` view.

A scan is text with two characters for each anchor: its id in the `anchors` table, and its RSSI in steps of 0.5 dB.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from radiofix_codegen.model.model_types import Array
from radiofix_node.positioning import kernel_runner
from radiofix_node.protocol import messages, phases

from .errors import DamagedLogError

RSSI_SHIFT = 54  # moves typical RSSI values into ASCII, where a character takes one byte
_BEFORE_SURROGATES = 0xD7FF
_AFTER_SURROGATES = 0xE000  # UTF-8 cannot encode the surrogate code points between these two
_INVALID_SCAN = "a scan has an odd length or an unlisted anchor id"


def get_next_anchor_id(last_id: int) -> int:
    """Return the anchor id that follows `last_id`."""
    return _AFTER_SURROGATES if last_id == _BEFORE_SURROGATES else last_id + 1


def pack_rssi(rssi_dbm: float) -> str:
    """Return the character for one RSSI value."""
    return chr((kernel_runner.encode_rssi(rssi_dbm) - RSSI_SHIFT) % 256 + 1)


def decode_rssi[Codes: (float, Array)](rssi_codes: Codes) -> Codes:
    """Return the RSSI in dBm of the firmware's one-byte codes. It is the inverse of `kernel_runner.encode_rssi`."""
    return (rssi_codes - kernel_runner.RSSI_CODE_AT_0_DBM) / 2


def _unpack_rssi[Codes: (float, Array)](code_points: Codes) -> Codes:
    return decode_rssi((code_points + RSSI_SHIFT - 1) % 256)


def unpack_scan(path: Path, packed: str, anchor_names: Mapping[int, str]) -> dict[str, float]:
    """Return one scan of the log at `path` as RSSI in dBm by anchor name. Raises DamagedLogError."""
    anchor_ids = list(map(ord, packed[::2]))
    if len(packed) % 2 or not all(map(anchor_names.__contains__, anchor_ids)):
        raise DamagedLogError(path, _INVALID_SCAN)
    return {
        anchor_names[anchor_id]: _unpack_rssi(ord(character))
        for anchor_id, character in zip(anchor_ids, packed[1::2], strict=True)
    }


def unpack_scans(path: Path, packed: Sequence[str], column_by_id: Array, column_count: int) -> Array:
    """Return RSSI in dBm, shape (len(packed), column_count), with NaN for a missing reading.

    `column_by_id` has each anchor id's column, or -1 to omit that anchor. Raises DamagedLogError.
    """
    lengths = np.fromiter(map(len, packed), int, len(packed))
    code_points = np.frombuffer("".join(packed).encode("utf-32-le"), "<u4").astype(np.int64)
    anchor_ids = code_points[::2]
    rssi_codes = code_points[1::2]
    if (lengths % 2).any() or (anchor_ids >= len(column_by_id)).any():
        raise DamagedLogError(path, _INVALID_SCAN)
    rows = np.repeat(np.arange(len(packed)), lengths // 2)
    columns = column_by_id[anchor_ids]
    selected = columns >= 0
    rssi_dbm = np.full((len(packed), column_count), np.nan, np.float32)
    rssi_dbm[rows[selected], columns[selected]] = _unpack_rssi(rssi_codes[selected])
    return rssi_dbm


def pack_phases(phases_us: Mapping[str, int]) -> str | None:
    """Return a character for each phase's duration, or None if the fix has no phase times."""
    if not phases_us:
        return None
    unit_counts = (phases_us.get(name, 0) // messages.PHASE_UNIT_US for name in phases.NAMES[:-1])
    return "".join(chr(min(count + 1, _BEFORE_SURROGATES)) for count in unit_counts)


def unpack_phases(packed: str | None) -> dict[str, int]:
    """Return each phase's duration in µs, by name."""
    if not packed:
        return {}
    return {
        name: (ord(character) - 1) * messages.PHASE_UNIT_US
        for name, character in zip(phases.NAMES, packed, strict=False)
    }


def dump_json(value: object) -> str:
    """Return `value` as JSON without spaces."""
    return json.dumps(value, separators=(",", ":"))
