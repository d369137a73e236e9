"""The form that CSV and GeoJSON have in common: a geometry with properties, and its entries in site.toml."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import shapely
from pydantic import ValidationError

from ...errors import MAX_QUOTED_CHARS, RadiofixError
from ..entries import Anchor, Rack, Wall, Zone
from ..site import Site
from ..site_file import check_new_name, check_new_room_name, describe_validation_error

type LayoutEntry = Anchor | Zone | Wall | Rack

# A kind's array in site.toml is its plural.
ENTRY_TYPES: dict[str, type[LayoutEntry]] = {"anchor": Anchor, "zone": Zone, "wall": Wall, "rack": Rack}
_GEOMETRY_TYPES = {"anchor": "Point", "zone": "Polygon", "wall": "LineString", "rack": "Polygon"}
_DEFAULT_KINDS = {"Point": "anchor", "Polygon": "zone", "LineString": "wall"}
_GEOMETRY_KEYS = {"x", "y", "polygon", "points"}
# In the order of a table's columns.
PROPERTY_NAMES = ("kind", "name", "floor", "number", "height_m", "gateway", "relay", "listen", "open", "attenuation_db")
_COORDINATE_DECIMALS = 3  # a millimetre, which removes the noise of a projection


@dataclass(frozen=True)
class Feature:
    """A `geometry` in metres, which is None for an anchor without a position, and its PROPERTY_NAMES that are set.

    `location` names the file and the line or the feature, for messages.
    """

    geometry: shapely.Geometry | None
    properties: dict[str, Any]
    location: str = ""

    def reject(self, message: str) -> NoReturn:
        """Raise RadiofixError with `message`, prefixed by the location."""
        raise RadiofixError(f"{self.location}: {message}")


def list_features(site: Site, kinds: Sequence[str]) -> list[Feature]:
    """Return the site's entries of `kinds` as features."""
    features = []
    for kind in kinds:
        for entry in getattr(site, f"{kind}s"):
            if kind == "anchor":
                geometry = shapely.Point(entry.x, entry.y) if entry.has_position else None
            else:
                geometry = entry.shape
            features.append(
                Feature(geometry, {"kind": kind} | entry.model_dump(exclude=_GEOMETRY_KEYS, exclude_none=True))
            )
    return features


def _to_geometry_fields(feature: Feature, kind: str, part: shapely.Geometry | None) -> dict[str, Any]:
    """Return the keys of an entry that hold the single geometry `part`."""
    if part is None:
        return {}
    if part.geom_type != _GEOMETRY_TYPES[kind]:
        feature.reject(f"the geometry of a {kind} must be a {_GEOMETRY_TYPES[kind]}, and is a {part.geom_type}")
    if kind in ("zone", "rack") and part.interiors:
        feature.reject("the polygon has a hole; remove it, since the smaller of two overlapping zones wins anyway")
    points = shapely.get_coordinates(part).round(_COORDINATE_DECIMALS).tolist()
    if kind == "anchor":
        return dict(zip("xy", points[0], strict=True))
    return {"points": points} if kind == "wall" else {"polygon": points[:-1]}  # a ring repeats its first corner


def to_entries(feature: Feature) -> Iterator[tuple[str, LayoutEntry]]:
    """Yield the kind and the entry of each part of `feature`. Raises RadiofixError if one is invalid.

    A property that does not apply to the kind is dropped, since a layer of a GIS has the same fields for every kind.
    """
    has_geometry = feature.geometry is not None and not feature.geometry.is_empty
    for part in shapely.get_parts(feature.geometry) if has_geometry else [None]:
        default_kind = "anchor" if part is None else _DEFAULT_KINDS.get(part.geom_type, part.geom_type)
        kind = str(feature.properties.get("kind", default_kind)).lower().removesuffix("s").replace("room", "zone")
        if kind not in ENTRY_TYPES:
            feature.reject(f"the kind is {kind[:MAX_QUOTED_CHARS]!r}; expected one of {', '.join(ENTRY_TYPES)}")
        entry_type = ENTRY_TYPES[kind]
        fields = {name: value for name, value in feature.properties.items() if name in entry_type.model_fields}
        fields |= _to_geometry_fields(feature, kind, part)
        try:
            entry = entry_type.model_validate(fields)
            if entry.name is not None:
                (check_new_room_name if kind == "zone" else check_new_name)(entry.name)
        except ValidationError as error:
            feature.reject(describe_validation_error(error))
        except RadiofixError as error:
            feature.reject(str(error))
        yield kind, entry
