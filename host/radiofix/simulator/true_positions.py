"""Records where the tags of a running virtual site are, and scores a log's fixes against that record."""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..log.fix_log import FixLog
from ..site.node_registry import NodeRegistry
from .building_model import Position
from .virtual_site import VirtualSite

TRUE_POSITIONS_FILE = "true-positions.csv"
_COLUMN_TYPES = {"t": float, "node": int, "x": float, "y": float, "floor": int}
_INTERVAL_US = 1_000_000  # linear interpolation is then exact, except in the second of a turn


class PositionRecorder:
    """Writes each tag's position to `file` as CSV, with the epoch time from `get_time_s`."""

    def __init__(self, virtual: VirtualSite, file: TextIO, get_time_s: Callable[[], float] = time.time) -> None:
        self._virtual = virtual
        self._file = file
        self._get_time_s = get_time_s
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(_COLUMN_TYPES)

    def _get_positions(self) -> dict[int, Position]:
        """Return the position of each tag by node number. A blank board counts once it is flashed as a tag."""
        virtual = self._virtual
        flashed_numbers = NodeRegistry(virtual.site, simulated=True).number_by_chip_id
        listed_numbers = {tag.name: tag.number for tag in virtual.site.tags if tag.name in virtual.roles}
        return {
            number: board.trajectory(virtual.time())
            for name, board in virtual.boards.items()
            if (number := flashed_numbers.get(board.mac.hex(), listed_numbers.get(name, 0))) > messages.MAX_ANCHOR
        }

    def record_periodically(self) -> None:
        """Write the positions now, and again every virtual second."""
        time_s = self._get_time_s()
        for number, (x_m, y_m, floor) in self._get_positions().items():
            self._writer.writerow([f"{time_s:.3f}", number, f"{x_m:.2f}", f"{y_m:.2f}", int(floor)])
        self._file.flush()
        medium = self._virtual.medium
        medium.schedule_at(medium.now_us + _INTERVAL_US, self.record_periodically)


def _read_true_positions(path: Path) -> pd.DataFrame:
    try:
        truth = pd.read_csv(path, usecols=list(_COLUMN_TYPES), dtype=_COLUMN_TYPES)
    except FileNotFoundError:
        raise RadiofixError(f"{path} does not exist; run `radiofix sim`, and `radiofix monitor` on its port") from None
    except (OSError, ValueError, OverflowError) as error:
        raise RadiofixError(f"{path} is not a table of {', '.join(_COLUMN_TYPES)}; run `radiofix sim` again") from error
    if truth.empty or not np.isfinite(truth.to_numpy(float)).all():
        raise RadiofixError(f"{path} has no rows, or an incomplete one; run `radiofix sim` again")
    return truth.sort_values("t")


def score_log(log_path: Path, truth_path: Path) -> dict[str, float]:
    """Return the error statistics of the log's fixes from the period of the true positions at `truth_path`.

    Raises RadiofixError if a file cannot be read, or if no fix with a position is from that period.
    """
    truth = _read_true_positions(truth_path)
    with FixLog(log_path, create=False) as log:
        rows = [
            (fix.t, fix.node, fix.x, fix.y, fix.floor, fix.radius)
            for fix in log.read_fixes(truth.t.min(), truth.t.max(), scans=False)
        ]
    fixes = pd.DataFrame(rows, columns=[*_COLUMN_TYPES, "radius"], dtype=float)
    fixes = fixes[fixes.node.isin(truth.node)]
    located = fixes.dropna(subset="x").assign(error_m=np.nan, true_floor=np.nan)
    if located.empty:
        raise RadiofixError(f"{log_path} has no position from the last run of `sim`; run `radiofix monitor` with it")
    for node, track in truth.groupby("node"):
        is_node = located.node == node
        x_m, y_m, floor = (np.interp(located.t[is_node], track.t, track[name]) for name in ("x", "y", "floor"))
        located.loc[is_node, "error_m"] = np.hypot(located.x[is_node] - x_m, located.y[is_node] - y_m)
        located.loc[is_node, "true_floor"] = floor.round()
    return {
        "tags": located.node.nunique(),
        "fixes": len(fixes),
        "fixes_with_position": len(located),
        "mean_m": float(located.error_m.mean()),
        "median_m": float(located.error_m.median()),
        "p90_m": float(located.error_m.quantile(0.9)),
        "floor_hit": float((located.floor == located.true_floor).mean()),
        "within_radius": float((located.error_m <= located.radius).mean()),
    }
