"""Predicts and plots the positioning error of an anchor layout.

Two positions are confused to the extent that their expected RSSI vectors are similar. The model uses only path loss,
because shadowing is unknown before a survey.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import euclidean_distances

from radiofix_codegen.model.model_types import Array

from ..evaluation import plots
from ..site import Anchor, Site
from ..site.floor_plan import compute_serpentine_grid
from . import building_model
from .medium import get_radio_gain_db

_NOISE_STD_DB = 3.5  # of one reading and of the radio map combined
# Multipath and flatter path loss make real errors larger. The factor is fitted to two sites; see docs/benchmarks.md.
_REAL_ERROR_FACTOR = 1.7
_FLOOR_HEIGHT_M = 4.0
_MIN_AREA_SIDE_M = 2.0  # around anchors that are in one line
_MAP_POINT_COUNT = 1500  # time and memory grow with the square of a grid's point count
_EDITOR_POINT_COUNT = 900
_MAX_DIVERGENCE = 30  # keeps the weights above float32's subnormal range
_MAX_PLOTTED_FLOORS = 8


def to_xyz_m(positions: Array) -> Array:
    """Convert rows of x, y and floor to rows of x, y and z, with a typical floor height."""
    return np.asarray(positions * [1, 1, _FLOOR_HEIGHT_M])


def _compute_floor_area(site: Site, floor: int) -> shapely.Geometry:
    """Return the floor's zones, or else the bounding box of all anchors, since these are usually on the walls."""
    area = site.compute_floor_area(floor)
    if any(zone.floor == floor for zone in site.zones):
        return area
    sides_m = np.ptp([(anchor.x, anchor.y) for anchor in site.positioned_anchors], axis=0).clip(min=_MIN_AREA_SIDE_M)
    centre_m = np.array(area.centroid.coords[0])
    return shapely.box(*(centre_m - sides_m / 2), *(centre_m + sides_m / 2))


def build_grid(site: Site, point_count: int) -> tuple[Array, float]:
    """Return about `point_count` grid points (n, 3) over all floors, and their spacing in metres."""
    areas = {floor: _compute_floor_area(site, floor) for floor in site.floor_numbers}
    step_m = (sum(area.area for area in areas.values()) / point_count) ** 0.5
    grids = [np.insert(compute_serpentine_grid(area, step_m), 2, floor, axis=1) for floor, area in areas.items()]
    return np.vstack(grids), step_m


class ErrorForecast:
    """Predicts the error of one scan at each of the grid `points` (n, 3) of a site."""

    def __init__(self, site: Site, point_count: int = _MAP_POINT_COUNT) -> None:
        self.points, self.step_m = build_grid(site, point_count)
        self._building = building_model.BuildingModel(site)
        self._structure = site.structure
        self._gain_db = get_radio_gain_db(site)
        points_m = to_xyz_m(self.points)
        self._distances_m = cdist(points_m, points_m).astype(np.float32)

    def compute_divergence(self, anchors: Sequence[Anchor]) -> Array:
        """Return the divergence (n, n) that `anchors` give each pair of points: D = |m_i - m_j|^2 / (4 sigma^2)."""
        if not anchors:
            return np.zeros_like(self._distances_m)
        rssi_dbm = np.empty((len(self.points), len(anchors)))
        for column, anchor in enumerate(anchors):
            height_m = self._structure.get_relative_height_m(anchor.height_m)
            position = np.array(anchor.position)
            rssi_dbm[:, column] = self._building.compute_path_loss_rssi_dbm(position, self.points, height_m)
        scaled_rssi = np.maximum(rssi_dbm + self._gain_db, building_model.SENSITIVITY_DBM) / (2 * _NOISE_STD_DB)
        return np.asarray(euclidean_distances(scaled_rssi, squared=True), np.float32)

    def predict_errors_from_divergence(self, divergence: Array) -> Array:
        """Return each point's error in metres (n,), from its mean distance to all points, weighted by exp(-D)."""
        weights = np.exp(-np.minimum(divergence, _MAX_DIVERGENCE))
        mean_distances_m = np.einsum("ij,ij->i", weights, self._distances_m) / weights.sum(axis=1)
        discretisation_error_m = self.step_m / 4
        return np.asarray(np.hypot(_REAL_ERROR_FACTOR * mean_distances_m / 2**0.5, discretisation_error_m))

    def predict_errors_m(self, layout: Site) -> Array:
        """Return each point's error (n,) with the anchors of `layout` that tags measure."""
        anchors = [anchor for anchor in layout.anchors if layout.is_measured_by_tags(anchor)]
        return self.predict_errors_from_divergence(self.compute_divergence(anchors))


def compute_floor_forecast(site: Site, floor_number: int) -> dict[str, Any]:
    """Return the modelled error of one scan on a floor: `cells` has rows of x, y and error, all in metres."""
    forecast = ErrorForecast(site, _EDITOR_POINT_COUNT)
    errors_m = forecast.predict_errors_m(site)
    is_on_floor = forecast.points[:, 2] == floor_number
    cells = np.c_[forecast.points[:, :2], errors_m][is_on_floor].round(2).tolist()
    return {"cells": cells, "step_m": forecast.step_m, "mean_m": float(errors_m[is_on_floor].mean())}


def plot_layouts(forecast: ErrorForecast, layouts: dict[str, tuple[Site, Array]], path: Path) -> None:
    """Plot an error map for each floor and layout to `path`. `layouts` maps a title to a site and its errors."""
    floors = np.unique(forecast.points[:, 2]).astype(int)[:_MAX_PLOTTED_FLOORS]
    figure, panels = plots.create_figure(len(floors), len(layouts), (6.5, 4.6))
    max_error_m = max(errors_m.max() for _, errors_m in layouts.values())
    for floor in floors:
        is_on_floor = forecast.points[:, 2] == floor
        xs, columns = np.unique(forecast.points[is_on_floor, 0], return_inverse=True)
        ys, rows = np.unique(forecast.points[is_on_floor, 1], return_inverse=True)
        for name, (site, errors_m) in layouts.items():
            cells = np.full((len(ys), len(xs)), np.nan)
            cells[rows, columns] = errors_m[is_on_floor]
            axes = panels.pop(0)
            mesh = axes.pcolormesh(xs, ys, cells, cmap="Oranges", vmin=0, vmax=1.5 * max_error_m)
            plots.draw_site(axes, site, floor)
            axes.set_title(f"{name}, floor {floor}: {errors_m[is_on_floor].mean():.2f} m on average")
    figure.colorbar(mesh, ax=figure.axes, label="error of one scan (m), modelled", shrink=0.8)
    plots.save_figure(figure, path)
