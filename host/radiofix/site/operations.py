"""Renames, retires and adds the nodes and devices in a site file."""

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ..errors import RadiofixError
from .device_list import get_entry_type
from .document import SiteDocument
from .entries import normalize_device_id, to_advertised_key
from .keys import parse_hex_key, parse_irk, read_irks, redact_irk, write_irks
from .site import Site
from .site_file import check_new_name, edit_site


def _is_same_name(first: str, second: str) -> bool:
    return normalise_anchor_name(first) == normalise_anchor_name(second)


def has_node(site: Site, name: str) -> bool:
    """Return whether `site` has an anchor, a tag or a device called `name`."""
    names = [*site.anchor_names, *site.tracked_names.values()]
    return any(_is_same_name(other_name, name) for other_name in names)


def _find_entry(site: Site, document: SiteDocument, name: str) -> tuple[str, int]:
    """Return the array and the index of the node or device `name`. Raises RadiofixError if there is none."""
    for key in ("anchors", "tags", "devices"):
        for index, entry in enumerate(document.get(key, [])):
            if _is_same_name(entry["name"], name):
                return key, index
    raise RadiofixError(f"{site.path} has nothing named {name!r}")


def rename_node(site: Site, old_name: str, new_name: str) -> None:
    """Rename a node or a device. Raises RadiofixError if `old_name` is unknown, or `new_name` is invalid or in use."""
    check_new_name(new_name)
    with edit_site(site) as document:
        key, index = _find_entry(site, document, old_name)
        if key == "anchors" and "number" not in document[key][index]:
            raise RadiofixError(f"{old_name!r} is a third-party anchor, and its readings are identified by that name")
        document[key][index]["name"] = new_name


def record_gateway(site: Site, number: int, is_gateway: bool) -> None:
    """Add or remove `gateway = true` in the entry of the anchor `number`. Any other node is ignored."""
    if site.is_stored and any(anchor.number == number and anchor.gateway != is_gateway for anchor in site.anchors):
        with edit_site(site) as document:
            entry = next(entry for entry in document["anchors"] if entry.get("number") == number)
            if is_gateway:
                entry["gateway"] = True
            else:
                entry.pop("gateway", None)


def retire_entry(document: SiteDocument, key: str, index: int) -> None:
    """Remove the entry at `index` of the array `key`, and add its node number, if it has one, to `retired`."""
    if number := document[key][index].get("number"):
        if "retired" not in document:
            document["retired"] = []
        document["retired"].append(int(number))
    document.remove_entry(key, index)


def retire_node(site: Site, name: str) -> None:
    """Remove a node, or a device and its IRKs. Raises RadiofixError if `name` is unknown.

    A node's number is never reused, so that a board that is still powered stays out of the log.
    """
    with edit_site(site) as document:
        key, index = _find_entry(site, document, name)
        device_ids = next((device.id for device in site.devices if _is_same_name(device.name, name)), [])
        retire_entry(document, key, index)
    irks = read_irks(site.directory)
    if irks.keys() & device_ids:
        write_irks(site.directory, {device_id: irk for device_id, irk in irks.items() if device_id not in device_ids})


def add_device(site: Site, name: str, device_id: str) -> None:
    """Add the device `name`, or add `device_id` to the ids of the device that has this name.

    An IRK is stored in its own file, and site.toml gets only its hash. Raises RadiofixError if the id is listed
    already, or if no receiver of the site could match it.
    """
    irk = parse_irk(device_id)
    listed_id = redact_irk(f"irk:{irk.hex()}") if irk else device_id.strip()
    irks = read_irks(site.directory)
    if parse_hex_key(listed_id):
        raise RadiofixError(
            "32 digits may be a secret; add an IRK with --irk, or put eddystone: before an Eddystone id"
        )
    key = to_advertised_key(normalize_device_id(listed_id))
    has_only_listeners = site.listener_numbers and all(anchor.number for anchor in site.anchors)  # no ESPresense node
    if has_only_listeners and not irk and not get_entry_type(key):
        raise RadiofixError("listening anchors need an address of six bytes, an iBeacon, an Eddystone UID or an IRK")
    is_listed = any(key in map(to_advertised_key, device.keys) for device in site.devices)
    if is_listed and (not irk or listed_id in irks):
        raise RadiofixError(f"{site.path} lists that device already")
    if not is_listed:
        check_new_name(name)
        with edit_site(site) as document:
            _add_device_id(document, name, listed_id)
    if irk:
        write_irks(site.directory, irks | {listed_id: irk})


def _add_device_id(document: SiteDocument, name: str, device_id: str) -> None:
    """Append `device_id` to the ids of the device `name`, creating its entry if there is none."""
    for entry in document.get("devices", []):
        if _is_same_name(entry["name"], name):
            if isinstance(entry["id"], str):
                entry["id"] = [str(entry["id"])]
            entry["id"].append(device_id)
            return
    document.append_entry("devices", {"name": name, "id": device_id})
