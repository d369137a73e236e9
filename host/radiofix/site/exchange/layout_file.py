"""Imports a layout file into a site, and exports one. The file's suffix selects its format."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...errors import RadiofixError
from ...io.files import check_output_path, write_atomically
from ..site import Site
from ..site_file import edit_site
from .csv_format import format_csv, read_csv
from .features import ENTRY_TYPES, list_features
from .geojson_format import Origin, format_geojson, read_geojson
from .merging import merge_features

BACKUP_FILE = "site.before-import.toml"
_GEOJSON_SUFFIXES = (".geojson", ".json")


def _is_geojson(path: Path, origin: Origin | None) -> bool:
    is_geojson = path.suffix.lower() in _GEOJSON_SUFFIXES
    if origin and not is_geojson:
        raise RadiofixError(f"--origin is for GeoJSON, and {path} is a table, which is in metres")
    return is_geojson


def import_layout(site: Site, path: Path, replace: bool, origin: Origin | None) -> dict[str, Counter[str]]:
    """Merge the file `path` into the site's file, as `merge_features` does, and return its counts.

    If anything changes, BACKUP_FILE keeps the previous text. Raises RadiofixError, with the site unchanged.
    """
    if path.suffix.lower() == ".toml":
        raise RadiofixError(f"{path} is TOML; expected a table or GeoJSON. To restore it, copy it over {site.path}")
    floor_names = tuple((floor.number, floor.name) for floor in site.floors if floor.name)
    features = read_geojson(path, origin) if _is_geojson(path, origin) else read_csv(path, floor_names)
    previous_content = site.path.read_bytes()
    with edit_site(site) as document:
        counts = merge_features(site, document, features, replace)
    if site.path.read_bytes() != previous_content:
        write_atomically(site.directory / BACKUP_FILE, previous_content)
    return counts


def export_layout(site: Site, path: Path, kinds: Sequence[str], origin: Origin | None) -> Counter[str]:
    """Write the site's entries of `kinds`, or all if that is empty, to `path`, and return the count of each kind.

    Raises RadiofixError if there is none, the suffix is unknown, or a file of another origin would be replaced.
    """
    features = list_features(site, [kind for kind in ENTRY_TYPES if kind in kinds or not kinds])
    if not features:
        raise RadiofixError(f"{site.path} has no {' and no '.join(kinds)}")
    if _is_geojson(path, origin):
        text = format_geojson(features, origin)
        magic = text.partition("\n")[0]
    elif path.suffix.lower() == ".csv":
        text = format_csv(features)
        magic = "kind,"
    else:
        raise RadiofixError(f"{path} has an unknown suffix; expected .csv or .geojson")
    check_output_path(path, magic.encode(), "a layout from radiofix")
    write_atomically(path, text.encode())
    return Counter(feature.properties["kind"] for feature in features)
