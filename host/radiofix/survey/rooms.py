"""Renames and removes a room, in the site's zones and in its surveys of rooms. Names are case-insensitive."""

from pydantic import TypeAdapter, ValidationError

from ..errors import RadiofixError, format_names
from ..site import Site
from ..site.entries import Name
from ..site.site import ROOMS_FILE
from ..site.site_file import check_new_room_name, edit_site
from .labels import MAX_ROOM_NAME_LENGTH, RoomLabel
from .survey_file import SurveyFile

_MAX_LISTED_NAMES = 12  # in an error message


def _open_surveys(site: Site) -> list[SurveyFile]:
    """Return the real and the simulated room survey, omitting any whose file does not exist."""
    paths = {simulated: site.get_data_directory(simulated) / ROOMS_FILE for simulated in (False, True)}
    return [SurveyFile(path, site, simulated, by_room=True) for simulated, path in paths.items() if path.exists()]


def _find_zone_indices(site: Site, name: str) -> list[int]:
    return [index for index, zone in enumerate(site.zones) if zone.name.casefold() == name.strip().casefold()]


def _collect_names(site: Site, surveys: list[SurveyFile], required_name: str) -> dict[str, str]:
    """Return the rooms' names by their case-folded form. Raises RadiofixError if `required_name` is not one."""
    names = [label.name for survey in surveys for label in survey.scan_counts if isinstance(label, RoomLabel)]
    name_by_key = {name.casefold(): name for name in [*names, *(zone.name for zone in site.zones)]}
    if required_name.strip().casefold() not in name_by_key:
        known_rooms = (
            f"; its rooms are {format_names(sorted(name_by_key.values()), _MAX_LISTED_NAMES)}" if name_by_key else ""
        )
        raise RadiofixError(
            f"{site.path} has nothing named {required_name!r}{known_rooms}{site.describe_nodes(required_name)}"
        )
    return name_by_key


def rename_room(site: Site, old_name: str, new_name: str) -> tuple[int, int]:
    """Rename a room, merging it with any room called `new_name`, and return the counts of zones and scans changed.

    Raises RadiofixError if there is no such room, or `new_name` is invalid.
    """
    check_new_room_name(new_name)
    try:
        new_name = TypeAdapter(Name).validate_python(new_name.strip())
    except ValidationError:
        raise RadiofixError(
            f"the name {new_name!r} must have 1 to {MAX_ROOM_NAME_LENGTH} characters and no control character"
        ) from None
    surveys = _open_surveys(site)
    zone_indices = _find_zone_indices(site, old_name)
    names = _collect_names(site, surveys, old_name)
    del names[old_name.strip().casefold()]
    new_name = names.get(new_name.casefold(), new_name)
    if zone_indices:
        with edit_site(site) as document:
            for index in zone_indices:
                document["zones"][index]["name"] = new_name
    return len(zone_indices), sum(survey.rename_room(old_name, new_name) for survey in surveys)


def remove_room(site: Site, name: str) -> tuple[int, int]:
    """Remove a room's zones, move its scans to the survey's archive, and return the counts of both.

    Raises RadiofixError if there is no such room.
    """
    surveys = _open_surveys(site)
    zone_indices = _find_zone_indices(site, name)
    _collect_names(site, surveys, name)
    if zone_indices:
        with edit_site(site) as document:
            for index in reversed(zone_indices):
                document.remove_entry("zones", index)
    return len(zone_indices), sum(survey.delete_room(name) for survey in surveys)
