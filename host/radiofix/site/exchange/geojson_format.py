"""Reads and writes features as GeoJSON, in the site's metres or, given an origin, in WGS 84 degrees."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from radiofix_codegen.model.model_types import Array

from ...errors import RadiofixError, format_names
from ...io.readers.positions import MAX_DEGREES, MAX_EXTENT_DEGREES
from ...io.text import decode_text
from .features import PROPERTY_NAMES, Feature

log = logging.getLogger(__name__)
MAX_FILE_BYTES = 10_000_000  # ten times the largest site file
_EQUATORIAL_RADIUS_M = 6_378_137.0  # of the WGS 84 ellipsoid
_SQUARED_ECCENTRICITY = 6.69437999014e-3
_DEGREE_DECIMALS = 9  # 0.1 mm
_MAX_METRE_DECIMALS = 3  # a coordinate that is finer than a millimetre is probably in degrees
_MAX_ORIGIN_DISTANCE_M = 10_000  # further out, the tangent plane is metres off


class Origin(NamedTuple):
    """The longitude and the latitude, in degrees, of x = 0 and y = 0. The x axis points east, and y north."""

    longitude: float
    latitude: float

    @property
    def metres_per_degree(self) -> Array:
        """The scale of longitude and latitude there, from the ellipsoid's two radii of curvature."""
        latitude_rad = math.radians(self.latitude)
        factor = 1 - _SQUARED_ECCENTRICITY * math.sin(latitude_rad) ** 2
        east_radius_m = _EQUATORIAL_RADIUS_M * math.cos(latitude_rad) / factor**0.5
        north_radius_m = _EQUATORIAL_RADIUS_M * (1 - _SQUARED_ECCENTRICITY) / factor**1.5
        return np.array([east_radius_m, north_radius_m]) * math.pi / 180

    def to_metres(self, degrees: Array) -> Array:
        """Convert longitudes and latitudes, (points, 2), to site coordinates."""
        return np.asarray((degrees - np.array(self)) * self.metres_per_degree)

    def to_degrees(self, xy_m: Array) -> Array:
        """Convert site coordinates, (points, 2), to longitudes and latitudes."""
        return np.asarray(np.round(xy_m / self.metres_per_degree + np.array(self), _DEGREE_DECIMALS))


def format_geojson(features: Sequence[Feature], origin: Origin | None) -> str:
    """Return a FeatureCollection with one feature on each line."""
    lines = []
    for feature in features:
        geometry = shapely.orient_polygons(feature.geometry)  # RFC 7946 requires counterclockwise rings
        if origin:
            geometry = shapely.transform(geometry, origin.to_degrees)
        mapping = None if geometry is None else shapely.geometry.mapping(geometry)
        lines.append(
            json.dumps({"type": "Feature", "properties": feature.properties, "geometry": mapping}, ensure_ascii=False)
        )
    return '{"type": "FeatureCollection", "features": [\n' + ",\n".join(lines) + "\n]}\n"


def _parse_feature(item: Any, location: str) -> Feature:
    """Return a GeoJSON feature with all its properties that are set, named in lower case."""
    if not (isinstance(item, dict) and "geometry" in item and isinstance(item.get("properties") or {}, dict)):
        raise RadiofixError(f"{location}: expected an object with geometry and properties")
    properties = {
        name.lower(): value for name, value in (item.get("properties") or {}).items() if value not in (None, "")
    }
    if type(properties.get("name")) is int:
        properties["name"] = str(properties["name"])
    try:
        geometry = item["geometry"] and shapely.from_geojson(json.dumps(item["geometry"]))
    except shapely.errors.GEOSException as error:
        raise RadiofixError(f"{location}: the geometry is invalid: {error}") from error
    return Feature(geometry or None, properties, location)


def _check_units(path: Path, coordinates: Array, origin: Origin | None) -> None:
    """Raise RadiofixError if the coordinates, (points, 2), are degrees without an `origin`, or are far from it."""
    if origin:
        if np.abs(origin.to_metres(coordinates)).max() > _MAX_ORIGIN_DISTANCE_M:
            raise RadiofixError(
                f"{path}: {coordinates[0].tolist()} is over {_MAX_ORIGIN_DISTANCE_M // 1000} km from --origin; "
                "give the longitude first, or no --origin for a file in metres"
            )
        return
    is_small = np.abs(coordinates).max() <= MAX_DEGREES and np.ptp(coordinates, axis=0).max() < MAX_EXTENT_DEGREES
    if is_small and (coordinates != coordinates.round(_MAX_METRE_DECIMALS)).any():
        longitude, latitude = coordinates.min(axis=0)
        raise RadiofixError(
            f"{path}: the coordinates look like degrees; give the position of x = 0, y = 0, such as "
            f"--origin {longitude:.6f},{latitude:.6f}"
        )


def read_geojson(path: Path, origin: Origin | None) -> list[Feature]:
    """Read a FeatureCollection, which is in degrees if `origin` is given. Raises RadiofixError if it is invalid."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RadiofixError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
    try:
        document = json.loads(decode_text(path.read_bytes(), path))
    except (ValueError, RecursionError) as error:
        raise RadiofixError(f"{path} is not JSON: {error}") from error
    if not (isinstance(document, dict) and isinstance(document.get("features"), list) and document["features"]):
        raise RadiofixError(f"{path}: expected a GeoJSON FeatureCollection with at least one feature")
    features = [
        _parse_feature(item, f"{path}, feature {number}") for number, item in enumerate(document["features"], 1)
    ]
    if unused_names := {name for feature in features for name in feature.properties}.difference(PROPERTY_NAMES):
        log.info("Not used: the properties %s", format_names(sorted(unused_names)))
    coordinates = shapely.get_coordinates([feature.geometry for feature in features])
    if len(coordinates):
        _check_units(path, coordinates, origin)
    if origin:
        return [
            replace(feature, geometry=shapely.transform(feature.geometry, origin.to_metres)) for feature in features
        ]
    return features
