"""A site's configuration: the schema of site.toml, loading and editing it, its keys, and the board definitions."""

# The imports are lazy, so that `radiofix --help` can list the boards without loading numpy.
lazy from .entries import Anchor, Device, Floor, Tag, Zone
lazy from .keys import KEY_FILE
lazy from .site import FIRST_TAG_NUMBER, SITE_FILE, SURVEY_POSITION_FILE, Site
lazy from .site_file import add_tag, create_site, edit_site, load_site

__all__ = [
    "FIRST_TAG_NUMBER",
    "KEY_FILE",
    "SITE_FILE",
    "SURVEY_POSITION_FILE",
    "Anchor",
    "Device",
    "Floor",
    "Site",
    "Tag",
    "Zone",
    "add_tag",
    "create_site",
    "edit_site",
    "load_site",
]
