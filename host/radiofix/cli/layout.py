"""The `layout` commands, which import and export a site's anchors, zones, walls and racks."""

from pathlib import Path

import click

from .options import PATH, site_option
lazy from ..site import load_site
lazy from ..site.exchange import layout_file
lazy from ..site.exchange.geojson_format import Origin

_MAX_LATITUDE = 85  # nearer a pole, a degree of longitude is too short for a flat projection


def _parse_origin(_context: click.Context, _option: click.Parameter, text: str | None) -> Origin | None:
    if text is None:
        return None
    try:
        longitude, latitude = map(float, text.split(","))
        if not (abs(longitude) <= 180 and abs(latitude) <= _MAX_LATITUDE):
            raise ValueError(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is no longitude and latitude; write 13.4050,52.5200.") from None
    return Origin(longitude, latitude)


_file_argument = click.argument("path", metavar="FILE", type=PATH)
_origin_option = click.option(
    "--origin",
    metavar="LON,LAT",
    callback=_parse_origin,
    help="The GeoJSON is in degrees, and x = 0, y = 0 is here, with x east and y north.  [default: it is in metres]",
)


@click.group()
def layout() -> None:
    """Import or export anchors, zones, walls and racks as CSV or GeoJSON."""


@layout.command("import")
@_file_argument
@click.option("--replace", is_flag=True, help="Also remove the site's other entries of the kinds that FILE has.")
@_origin_option
@site_option
def import_command(path: Path, replace: bool, origin: Origin | None, site_path: Path) -> None:
    """Add the entries in FILE to site.toml, and update those of the same name."""
    site = load_site(site_path)
    counts_by_kind = layout_file.import_layout(site, path, replace, origin)
    for kind, counts in counts_by_kind.items():
        click.echo(f"{kind}s: {', '.join(f'{count:,} {outcome}' for outcome, count in counts.items())}")
    if any(counts.keys() != {"unchanged"} for counts in counts_by_kind.values()):
        click.echo(f"To undo this, copy {site.directory / layout_file.BACKUP_FILE} over {site.path}.", err=True)


@layout.command("export")
@_file_argument
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(["anchor", "zone", "wall", "rack"]),
    multiple=True,
    help="Only these entries; repeat for several.  [default: all]",
)
@_origin_option
@site_option
def export_command(path: Path, kinds: tuple[str, ...], origin: Origin | None, site_path: Path) -> None:
    """Write the site's entries to FILE, a .csv or a .geojson."""
    counts = layout_file.export_layout(load_site(site_path), path, kinds, origin)
    click.echo(f"{path}: {', '.join(f'{kind}s: {count:,}' for kind, count in counts.items())}")
