"""Encodes the site's devices as the table against which a listening anchor matches BLE advertisements."""

import re

from radiofix_node.protocol import messages

from ..errors import RadiofixError
from .entries import Device, to_advertised_key
from .keys import read_irks
from .site import Site

_IRK_ENTRY = 0
_ENTRY_TYPE_BY_ID_BYTES = {
    messages.ADDRESS_BYTES: messages.ADDRESS_ENTRY,
    messages.EDDYSTONE_BYTES: messages.EDDYSTONE_ENTRY,
    messages.IBEACON_BYTES: messages.IBEACON_ENTRY,
}


def get_device_code(device: Device) -> bytes:
    """Return the short code under which an anchor reports `device`, whichever of its ids it received."""
    return (device.number % 2 ** (8 * messages.CODE_BYTES)).to_bytes(messages.CODE_BYTES)


def get_entry_type(key: str) -> int | None:
    """Return the table's entry type for a normalised id, or None if no advertisement contains such an id."""
    return _ENTRY_TYPE_BY_ID_BYTES.get(len(key) // 2) if re.fullmatch("([0-9a-f]{2})+", key) else None


def _build_records(device: Device, irks: dict[str, bytes]) -> list[bytes]:
    """Return one record for each id of `device` that an anchor can match."""
    records = []
    for device_id, key in zip(device.id, map(to_advertised_key, device.keys), strict=True):
        if irk := irks.get(device_id):
            records.append(get_device_code(device) + bytes([_IRK_ENTRY]) + irk)
        elif entry_type := get_entry_type(key):
            records.append(get_device_code(device) + bytes([entry_type]) + bytes.fromhex(key))
    return records


def find_unmatchable_devices(site: Site) -> list[str]:
    """Return the names of the devices that no anchor can match: those with an ESPresense-only id or no IRK."""
    irks = read_irks(site.directory)
    return [device.name for device in site.devices if not _build_records(device, irks)]


def build_device_table(site: Site) -> bytes:
    """Return the device table for a listening anchor. Raises RadiofixError if it has too many ids."""
    irks = read_irks(site.directory)
    records = [record for device in site.devices for record in _build_records(device, irks)]
    if len(records) > messages.MAX_DEVICES:
        raise RadiofixError(
            f"{site.path} lists {len(records)} ids, more than the {messages.MAX_DEVICES} devices that an anchor "
            "can track"
        )
    return b"".join(record.ljust(messages.DEVICE_BYTES, b"\0") for record in records)
