"""A simulated warehouse of any size, and its tags' scans, sampled from the building model without running firmware."""

from dataclasses import replace

import numpy as np

from radiofix_codegen.model.model_types import Array

from ..io.scans import Scans
from ..site import Anchor, Floor, Site, Zone
from ..site.entries import Rack
from . import building_model
from .medium import FRAME_LOSS_PROBABILITY, get_radio_gain_db

FIX_INTERVAL_S = 5.0
_AREA_PER_ANCHOR_M2 = 100
_MEZZANINE_FRACTION = 0.1  # of the length, and of the anchors
_MOUNTING_STD_M = 1.0  # anchors are not exactly on a grid
_RACK_PITCH_M = 10.0
_RACK_DEPTH_M = 2.0
_RACK_LENGTH_M = 30.0
_CROSS_AISLE_M = 10.0
_MAX_SCAN_ANCHOR_COUNT = 64  # the capacity of a tag's scan buffer


def _create_rectangle(x_m: float, y_m: float, length_m: float, width_m: float) -> list[tuple[float, float]]:
    return [(x_m, y_m), (x_m + length_m, y_m), (x_m + length_m, y_m + width_m), (x_m, y_m + width_m)]


def _spread_anchors(count: int, length_m: float, width_m: float, rng: np.random.Generator) -> Array:
    """Return x and y of `count` anchors in evenly spaced rows over a rectangle."""
    row_count = max(round((count * width_m / length_m) ** 0.5), 1)
    positions_m = [
        ((index + 0.5) * length_m / len(row), (row_index + 0.5) * width_m / row_count)
        for row_index, row in enumerate(np.array_split(np.arange(count), row_count))
        for index in range(len(row))
    ]
    return np.asarray(rng.normal(positions_m, _MOUNTING_STD_M).round(1))


def create_warehouse_site(length_m: float = 200, width_m: float = 100) -> Site:
    """Return a hall with racks, a mezzanine over one end, and an anchor for each 100 square metres of the hall."""
    rng = np.random.default_rng(0)
    anchor_count = round(length_m * width_m / _AREA_PER_ANCHOR_M2)
    mezzanine_count = round(_MEZZANINE_FRACTION * anchor_count)
    mezzanine_m = _MEZZANINE_FRACTION * length_m
    positions = [
        (x_m, y_m, floor)
        for floor, (count, floor_m) in enumerate(
            [(anchor_count - mezzanine_count, length_m), (mezzanine_count, mezzanine_m)]
        )
        for x_m, y_m in _spread_anchors(count, floor_m, width_m, rng).tolist()
    ]
    return Site(
        name="Warehouse",
        interval_s=FIX_INTERVAL_S,
        floors=[Floor(name="Hall"), Floor(name="Mezzanine", number=1)],
        anchors=[Anchor(name=f"a{i}", number=i, x=x, y=y, floor=floor) for i, (x, y, floor) in enumerate(positions, 1)],
        zones=[
            Zone(name="Hall", polygon=_create_rectangle(0, 0, length_m, width_m)),
            Zone(name="Mezzanine", floor=1, polygon=_create_rectangle(0, 0, mezzanine_m, width_m)),
        ],
        racks=[
            Rack(polygon=_create_rectangle(x_m, y_m, _RACK_LENGTH_M, _RACK_DEPTH_M))
            for x_m in np.arange(mezzanine_m, length_m - _RACK_LENGTH_M, _RACK_LENGTH_M + _CROSS_AISLE_M).tolist()
            for y_m in np.arange(_RACK_PITCH_M, width_m - _RACK_DEPTH_M, _RACK_PITCH_M).tolist()
        ],
    )


class ScanSampler:
    """Samples scans of `site`. Change `anchor_positions` (anchors x 3) or `anchor_gains_db` to simulate a fault."""

    def __init__(self, site: Site, seed: int = 0) -> None:
        self._site = site
        self._building = building_model.BuildingModel(site, seed)
        self._rng = np.random.default_rng(seed)
        self.anchor_positions: Array = np.array([anchor.position for anchor in site.anchors], float)
        self.anchor_gains_db: Array = self._rng.normal(0, building_model.BOARD_GAIN_STD_DB, len(site.anchors))

    def _sample_rssi_dbm(self, positions: Array, tag_gains_db: Array, repeat_count: int = 1) -> Array:
        """Return `repeat_count` consecutive scans at each of `positions`, (n, 3). A full scan keeps the strongest."""
        building = self._building
        columns_dbm = [
            building.compute_mean_rssi_dbm(anchor, positions) + building.compute_multipath_db(anchor, positions)
            for anchor in self.anchor_positions
        ]
        means_dbm = np.array(columns_dbm).T + tag_gains_db[:, None] + self.anchor_gains_db
        noise_db = np.hypot(building_model.FADING_STD_DB, building_model.DRIFT_STD_DB)
        rssi_dbm: Array = self._rng.normal(means_dbm.repeat(repeat_count, 0) + get_radio_gain_db(self._site), noise_db)
        is_lost = self._rng.random(rssi_dbm.shape) < 2 * FRAME_LOSS_PROBABILITY  # the ping or the reply
        rssi_dbm[is_lost | (rssi_dbm < building_model.SENSITIVITY_DBM)] = np.nan
        np.put_along_axis(rssi_dbm, np.argsort(-rssi_dbm, axis=1)[:, _MAX_SCAN_ANCHOR_COUNT:], np.nan, axis=1)
        return rssi_dbm.round().astype(np.float32)

    def _create_scans(self, rssi_dbm: Array, positions: Array) -> Scans:
        names = self._site.get_measured_anchors().names
        return Scans(names, rssi_dbm, positions * [1, 1, 0], positions[:, 2].astype(int), simulated=True)

    def sample_survey(self, step_m: float, scans_per_point: int = 10) -> Scans:
        """Return a survey of every floor, on a grid with the spacing `step_m`."""
        points = self._site.compute_grid(step_m)
        rssi_dbm = self._sample_rssi_dbm(points, np.zeros(len(points)), scans_per_point)
        return self._create_scans(rssi_dbm, points.repeat(scans_per_point, 0))

    def sample_trajectories(self, tag_count: int, duration_s: float) -> Scans:
        """Return the scans and true positions of new walking tags, of which every tenth is on the mezzanine."""
        times_s = np.arange(0, duration_s, FIX_INTERVAL_S)
        positions: list[building_model.Position] = []
        for index in range(tag_count):
            floor = int(index % round(1 / _MEZZANINE_FRACTION) == 0)
            get_position = building_model.generate_trajectory(self._site, int(self._rng.integers(2**32)), floor=floor)
            positions += map(get_position, times_s.tolist())
        run = np.arange(tag_count).repeat(len(times_s))
        gains_db = self._rng.normal(0, building_model.BOARD_GAIN_STD_DB, tag_count)[run]
        scans = self._create_scans(self._sample_rssi_dbm(np.array(positions), gains_db), np.array(positions))
        return replace(scans, time_s=np.tile(times_s, tag_count), run=run)
