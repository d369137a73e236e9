"""Copies Home Assistant's scanners, areas, floors and selected devices into a site file."""

import logging
from datetime import UTC, datetime
from typing import Any

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ...errors import RadiofixError, format_names
from ...site.document import SiteDocument
from ...site.entries import MAX_NAME_CHARS, is_reserved_room_name
from .protocol import DEVICE_ID_PREFIX, Layout, Scanner

log = logging.getLogger(__name__)
_NAME_SUFFIX_CHARS = 5  # reserved for the number that makes a name unique
_NEW_SITE_TEXT = """\
# A radiofix site whose anchors are Home Assistant's Bluetooth scanners. This file holds no secret.
# `radiofix monitor --home-assistant` keeps the floors, anchors and devices up to date. `radiofix edit` adds positions.
format = 1
name = "site"
radio = "ble"
interval_s = 1  # time between fixes
# keep_fixes_days = 30  # retention period of fixes; by default the log deletes nothing
"""


def _to_name(text: str) -> str:
    """Return `text` as a valid name in site.toml."""
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    return printable[: MAX_NAME_CHARS - _NAME_SUFFIX_CHARS].strip() or "unnamed"


def to_room_name(area_name: str) -> str:
    """Return the room name for an area. One that is also a device's state, such as "Outside", gets a suffix."""
    name = _to_name(area_name)
    return f"{name} area" if is_reserved_room_name(name) else name


def _make_unique_name(document: SiteDocument, text: str, scanner_id: str | None = None) -> str:
    """Return `text` as a name that no entry has or had, other than the anchor of `scanner_id`."""
    used_names = {
        normalise_anchor_name(name)
        for key in ("anchors", "tags", "devices")
        for entry in document.get(key, [])
        if not scanner_id or entry.get("scanner") != scanner_id
        for name in (entry["name"], *entry.get("former_names", []))
    }
    name = _to_name(text)
    candidates = (name, *(f"{name} {number}" for number in range(2, len(used_names) + 2)))
    return next(candidate for candidate in candidates if normalise_anchor_name(candidate) not in used_names)


def _sync_floors(document: SiteDocument, layout: Layout) -> dict[str, int]:
    """Add or rename the site's floors, and return the number for each name in Home Assistant."""
    current_names = {_to_name(floor.name) for floor in layout.floors}
    numbers = {}
    for floor in sorted(layout.floors, key=lambda floor: floor.level is None):
        name = _to_name(floor.name)
        entries = {entry.get("number", 0): entry for entry in document.get("floors", [])}
        number = next((number for number, entry in entries.items() if entry.get("name") == name), None)
        if number is None:
            number = floor.level or 0
            if number in entries and entries[number].get("name") not in current_names:
                entries[number]["name"] = name
            else:
                number = max(entries) + 1 if number in entries else number
                document.append_entry("floors", {"number": number, "name": name})
        numbers[floor.name] = int(number)
    return numbers


def _sync_name(document: SiteDocument, entry: Any, scanner: Scanner) -> None:
    name = _make_unique_name(document, scanner.name, scanner.id)
    if name != entry["name"]:
        log.info("The scanner %r is now called %r", str(entry["name"]), name)
        names = (*entry.get("former_names", []), entry["name"])
        entry["former_names"] = [str(former_name) for former_name in names if former_name != name]
        entry["name"] = name


def _sync_area(entry: Any, scanner: Scanner, layout: Layout, wall_s: float) -> None:
    """Update the anchor's area. If its previous area still exists, the scanner has moved; else the area was renamed."""
    previous_area = entry.get("area")
    if not scanner.area:
        entry.pop("area", None)
    elif (area := to_room_name(scanner.area)) != previous_area:
        entry["area"] = area
        if previous_area in {to_room_name(other.name) for other in layout.areas}:
            entry["moved_at"] = datetime.fromtimestamp(round(wall_s), UTC)
            hint = "; correct its position with `radiofix edit`" if "x" in entry else ""
            log.info("The scanner %r has moved to %r%s", str(entry["name"]), area, hint)
        elif previous_area:
            log.info("The area %r is now %r; `radiofix rename --room` renames its survey", str(previous_area), area)


def _sync_devices(document: SiteDocument, layout: Layout) -> None:
    """Add the newly selected devices, and remove those that are no longer selected and have no other kind of id."""
    selected_ids = {device.id for device in layout.devices}
    listed_ids = set()
    for index, entry in reversed(list(enumerate(document.get("devices", [])))):
        ids = {entry["id"]} if isinstance(entry["id"], str) else set(entry["id"])
        listed_ids |= ids
        if ids.isdisjoint(selected_ids) and all(device_id.startswith(DEVICE_ID_PREFIX) for device_id in ids):
            document.remove_entry("devices", index)
    for device in layout.devices:
        if device.id not in listed_ids:
            document.append_entry("devices", {"name": _make_unique_name(document, device.name), "id": device.id})


def apply_layout(document: SiteDocument, layout: Layout, wall_s: float) -> None:
    """Bring `document` up to date with `layout`, which has scanners, at the epoch time `wall_s`.

    An anchor is never removed, since a proxy leaves Home Assistant's list whenever it disconnects.
    """
    floor_numbers = _sync_floors(document, layout)
    for scanner in layout.scanners:
        if all(entry.get("scanner") != scanner.id for entry in document.get("anchors", [])):
            name = _make_unique_name(document, scanner.name)
            document.append_entry("anchors", {"name": name, "scanner": scanner.id})
        entry = next(entry for entry in document["anchors"] if entry.get("scanner") == scanner.id)
        _sync_name(document, entry, scanner)
        _sync_area(entry, scanner, layout, wall_s)
        floor_number = floor_numbers.get(layout.get_floor_name(scanner.area) or "")
        if floor_number is not None and floor_number != entry.get("floor", 0):
            entry["floor"] = floor_number
    _sync_devices(document, layout)


def list_layout_problems(layout: Layout) -> list[str]:
    """Return a message for each thing that the user still has to set up in Home Assistant."""
    problems = []
    if names := [scanner.name for scanner in layout.scanners if not scanner.area]:
        problems.append(f"Assign an area to {format_names(names)} in Home Assistant; a scanner with none names no room")
    if layout.scanners and not layout.devices:
        problems.append("No device is selected; select yours in the options of the radiofix integration")
    return problems


def build_site_text(layout: Layout) -> str:
    """Return the site.toml of a new site for `layout`. Raises RadiofixError if that has no scanner."""
    if not layout.scanners:
        raise RadiofixError("Home Assistant has no Bluetooth scanner; connect a proxy, and try again")
    document = SiteDocument(_NEW_SITE_TEXT)
    apply_layout(document, layout, wall_s=0)
    for problem in list_layout_problems(layout):
        log.warning("%s", problem)
    return document.to_text()
