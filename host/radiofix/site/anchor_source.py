"""Reads anchor positions from a site file or from a table."""

from pathlib import Path

from ..errors import translate_path_errors
from ..io.readers.options import ReadOptions
from ..io.readers.position_tables import AnchorTable, read_anchor_table
from ..io.scans import Anchors, FloorNames
from .site_file import load_site

type AnchorSource = AnchorTable | Anchors


def is_site_path(path: Path) -> bool:
    """Return whether `path` names a site file or its directory, and not a table."""
    return path.suffix == ".toml" or path.is_dir()


@translate_path_errors
def read_anchors(source: AnchorSource, options: ReadOptions | None = None, floor_names: FloorNames = ()) -> Anchors:
    """Read anchors from a site.toml or its directory, or from a table of id, x, y and optionally floor.

    A table is read with the survey's `options` and `floor_names`. Raises RadiofixError if the source is invalid.
    """
    if isinstance(source, Anchors):
        return source
    if isinstance(source, str | Path) and is_site_path(Path(source)):
        return load_site(source).get_measured_anchors()
    return read_anchor_table(source, options, floor_names)
