"""Simulated buildings with surveys and walks, and no firmware, for tests of training and tracking."""

from dataclasses import replace
from functools import cache

import numpy as np

from radiofix.io.scans import Scans
from radiofix.simulator import building_model
from radiofix.site import Anchor, Site, Zone
from radiofix.training.pipeline import train

PACKET_LOSS_PROBABILITY = 0.03


class Building:
    """A rectangular site with one zone on each floor and `anchors` access points on a jittered grid."""

    def __init__(self, anchors=12, size_m=(20, 16), floors=1, step_m=2.0, gain_db=-10, seed=0):
        self.step_m = step_m
        self.gain_db = gain_db
        width_m, depth_m = size_m
        column_count = int(np.ceil(np.sqrt(anchors / floors)))
        cell_index = np.arange(anchors) // floors
        jitter = np.random.default_rng(seed).uniform(0.1, 0.9, (anchors, 2))
        grid = np.c_[cell_index % column_count, cell_index // column_count] + jitter
        xy_m = (grid / np.ceil(grid.max(axis=0)) * size_m).round(2)
        outline = [(0, 0), (width_m, 0), (width_m, depth_m), (0, depth_m)]
        self.site = Site(
            radio="wifi",
            anchors=[Anchor(name=f"ap{i}", x=x, y=y, floor=i % floors) for i, (x, y) in enumerate(xy_m)],
            zones=[Zone(name=f"floor {floor}", floor=floor, polygon=outline) for floor in range(floors)],
        )
        self.world = building_model.BuildingModel(self.site, seed)
        self.anchors = self.site.get_measured_anchors()

    def simulate_scans(self, positions, interval_s=None, seed=1):
        """Return a scan for each row of x, y and floor in `positions`, with times unless `interval_s` is None."""
        positions = np.asarray(positions, float)
        rng = np.random.default_rng(seed)
        means_dbm = np.array(
            [self.world.compute_mean_rssi_dbm(np.array(anchor.position), positions) for anchor in self.site.anchors]
        ).T
        rssi_dbm = rng.normal(means_dbm + self.gain_db, building_model.FADING_STD_DB).round()
        rssi_dbm[
            (rssi_dbm < building_model.SENSITIVITY_DBM) | (rng.random(rssi_dbm.shape) < PACKET_LOSS_PROBABILITY)
        ] = np.nan
        time_s = None if interval_s is None else np.cumsum(np.broadcast_to(interval_s, len(positions)))
        return Scans(
            self.anchors.names, np.float32(rssi_dbm), positions * [1, 1, 0], positions[:, 2].astype(int), time_s
        )

    def simulate_survey(self, scans_per_point=8):
        """Return a stationary survey on a grid of `step_m` on every floor."""
        site = self.site
        positions = [
            (x, y, floor) for floor in site.floor_numbers for x, y in site.compute_floor_grid(floor, self.step_m)
        ]
        return self.simulate_scans(np.repeat(positions, scans_per_point, axis=0), seed=0)

    def simulate_walk(self, count=300, interval_s=1.0, seed=1):
        """Return `count` scans along a random trajectory."""
        trajectory = building_model.generate_trajectory(self.site, seed)
        return self.simulate_scans([trajectory(i * interval_s) for i in range(count)], interval_s, seed)


def replace_rssi(scans, rssi_dbm):
    return replace(scans, rssi_dbm=np.float32(rssi_dbm))


BUILDING_KINDS = {
    "flat": {},
    "house": {"floors": 2, "size_m": (14, 10)},
    "campus": {"anchors": 120, "floors": 2, "size_m": (90, 60), "step_m": 6.0, "gain_db": -18},
}


@cache
def get_building(kind="flat"):
    return Building(**BUILDING_KINDS[kind])


@cache
def get_trained_model(kind="flat", method="auto"):
    """Return the cached model of a building. The campus is trained without anchor positions."""
    building = get_building(kind)
    return train(building.simulate_survey(), None if kind == "campus" else building.anchors, method)
