"""A fake gateway session for survey tests. The test sets its tag's position, independently of the recorded label."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from radiofix.log.fix_log import LOG_FILE, FixLog
from radiofix.simulator import scenarios
from radiofix.site import Floor
from support.fixes import SteppedClock, make_fix


def make_two_floor_site():
    """Return the office site with the floors Ground and Loft."""
    site = scenarios.create_office_site()
    site.floors = [Floor(number=0, name="Ground"), Floor(number=1, name="Loft")]
    return site


def make_scan(position):
    """Encode `position` in three RSSI values, so that a stored scan shows the tag's true position."""
    return {anchor: -40.0 - value for anchor, value in zip(("a1", "a2", "a3"), position, strict=True)}


def read_max_label_error_m(path):
    """Return the largest difference between a stored scan's label and the tag's true position."""
    scans = pd.read_csv(path).pivot(index=["scan", "x", "y", "floor"], columns="anchor", values="rssi").reset_index()
    return abs(scans[["x", "y", "floor"]].to_numpy() + 40 + scans[["a1", "a2", "a3"]].to_numpy()).max()


class FakeSession:
    """Reports one scan from `position` in each step. None reports no scan. `is_paused` stops the clock."""

    is_simulated = False
    is_connected = True

    def __init__(self, site, position):
        self.site = site
        self.position = position
        self.is_paused = False
        self.clock = SteppedClock(1.8e9)
        self.health = SimpleNamespace(get_anchor_states=lambda: {anchor.name: "ok" for anchor in site.anchors})
        self.request_flags = {}

    @cached_property
    def log(self):
        """A log in the working directory, which holds no fixes."""
        return FixLog(Path(LOG_FILE))

    def step(self):
        """Advance the clock by 0.25 s, and return the new fixes."""
        if self.is_paused:
            return []
        self.clock.sleep(0.25)
        position = self.position
        return [make_fix(self.clock.time(), None, None, status="unknown", scan=make_scan(position))] if position else []
