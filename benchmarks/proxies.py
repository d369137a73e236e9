"""Rooms from Bluetooth proxies against Bermuda's rule, on real data: python benchmarks/proxies.py DIRECTORY

DIRECTORY is as for real_sites.py. The receivers act as Home Assistant's scanners, and their readings pass through the
source that `monitor --home-assistant` uses. Neither site has room outlines, so each is divided in several ways. Labels
come from train.csv, and moving devices from test.csv. For a device at rest, half of the office's reference points give
the labels, and the other half are scored; then the halves swap.
"""

import itertools
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

import bermuda
from radiofix.cli.output import print_table
from radiofix.gateway.session import GatewaySession
from radiofix.integrations.devices.room_map import RoomMap, read_surveyed_rooms
from radiofix.integrations.devices.room_tracker import RoomTracker
from radiofix.integrations.devices.tracking import DeviceTracker
from radiofix.integrations.home_assistant.protocol import Layout, SubscriptionEvent
from radiofix.integrations.home_assistant.site_sync import build_site_text
from radiofix.integrations.home_assistant.source import HomeAssistantSource
from radiofix.log.fix_log import FixLog
from radiofix.site import Anchor, Site, create_site
from radiofix.survey.labels import RoomLabel
from radiofix.survey.survey_file import SurveyFile

OFFICE = "tetam-ble-walks"
FLAT = "ble-flat-robot"
RAW_PACKET_RUN = "straight_04"  # the office's walk in packets.csv; its other runs have one mean for each second
DEVICE_ID = "ha:01"
EVENT_INTERVAL_S = 0.5  # the integration's
RUN_GAP_S = 1000
SCORING_STEP_S = 0.25
START_S = 2  # of a run, which is not scored, since neither method has a room yet
SETTLING_S = 10  # after which a change of a device at rest is false
LABEL_SEGMENT_COUNT = 24  # spread over a room, so that they resemble two minutes of moving about it
LABEL_SEGMENT_SCANS = 5
MIDDLE_ROOMS = (2, 3)  # of the division into 3 x 2


@dataclass
class Run:
    """A recording: packets as (time, scanner, RSSI), the true `t`, `x` and `y`, and each fix after its time."""

    packets: list
    truth: pd.DataFrame
    timed_fixes: list

    def get_positions_m(self, times_s):
        return np.column_stack([np.interp(times_s, self.truth.t, self.truth[axis]) for axis in "xy"])

    def get_scoring_times_s(self):
        """Return regular times, without the start and the gaps of the recording."""
        row_times_s = self.truth.t.to_numpy()
        times_s = np.arange(row_times_s[0] + START_S, row_times_s[-1], SCORING_STEP_S)
        return times_s[times_s - row_times_s[np.searchsorted(row_times_s, times_s, "right") - 1] < 1]


def read_runs(path, scanners):
    table = pd.read_csv(path)
    if "t" not in table:  # a standing survey, with one row for each second
        table["run"] = table.groupby(["x", "y"]).ngroup()
        table["t"] = table.groupby("run").cumcount()
    runs = []
    for name, rows in table.groupby("run"):
        if name == RAW_PACKET_RUN:
            rows = packets = pd.read_csv(path.with_name("packets.csv"))
        else:
            packets = rows.melt("t", scanners, "anchor", "rssi").dropna().sort_values("t")
        runs.append(Run(list(packets[["t", "anchor", "rssi"]].itertuples(index=False)), rows[["t", "x", "y"]], []))
    return runs


def compute_fixes(runs, scanners, directory):
    """Fill each run's `timed_fixes` from the Home Assistant source, on a stepped clock. Return the site."""
    layout = Layout(
        scanners=[{"id": name, "name": name, "area": name, "online": True} for name in scanners],
        devices=[{"id": DEVICE_ID, "name": "beacon"}],
    )
    site = create_site(directory, build_site_text(layout))
    now_s = start_s = 0
    events = []
    clock = SimpleNamespace(time=lambda: start_s + now_s, wall_time=lambda: start_s + now_s)
    with FixLog(directory / "fixes.db") as fix_log:
        session = GatewaySession(site, fix_log, [], clock)
        session.add_fix = lambda fix: run.timed_fixes.append((now_s, fix))
        devices = DeviceTracker(session, None)
        source = HomeAssistantSource(SimpleNamespace(layout=layout, pop_events=lambda: events), devices)
        devices.room_map = None  # each division of the site has its own
        for run in runs:
            start_s += now_s + RUN_GAP_S
            pending = deque(run.packets)
            now_s = pending[0].t - EVENT_INTERVAL_S / 2
            while pending:
                now_s += EVENT_INTERVAL_S
                readings = []
                while pending and pending[0].t <= now_s:
                    time_s, scanner, rssi_dbm = pending.popleft()
                    readings.append((DEVICE_ID, scanner, rssi_dbm, now_s - time_s))
                events = [(clock.time(), SubscriptionEvent(readings=readings))]
                source.poll(clock.time())
                devices.step()
    return site


def build_divisions(scanners_m, points_m):
    """Return, by name, functions that give the room number of each position."""
    lower_m, upper_m = points_m.min(axis=0), points_m.max(axis=0)

    def divide_into_grid(*counts):
        def find_rooms(xy_m):
            cells = ((xy_m - lower_m) / (upper_m - lower_m) * counts).astype(int)
            return np.ravel_multi_index(cells.T, counts, mode="clip")

        return find_rooms

    return {
        "one per scanner": lambda xy_m: np.linalg.norm(xy_m[:, None] - scanners_m, axis=2).argmin(axis=1),
        "2 x 2": divide_into_grid(2, 2),
        "3 x 2": divide_into_grid(3, 2),
    }


def survey_rooms(site, runs, find_rooms, room_numbers):
    """Label two minutes of scans from `runs` in each of the rooms, and return them as the monitor reads them."""
    fixes = [fix for run in runs for _, fix in run.timed_fixes]
    rooms = np.concatenate([find_rooms(run.get_positions_m([t for t, _ in run.timed_fixes])) for run in runs])
    scans = [
        (fixes[index], RoomLabel(str(room), 0))
        for room in room_numbers
        for segment in np.array_split(np.flatnonzero(rooms == room), LABEL_SEGMENT_COUNT)
        for index in segment[:LABEL_SEGMENT_SCANS]
    ]
    with tempfile.TemporaryDirectory() as directory:
        survey = SurveyFile(Path(directory, "rooms.csv"), site, by_room=True)
        survey.add_scans(scans, "labels")
        return read_surveyed_rooms(survey.path, site)


def track_with_bermuda(run, areas):
    times_s = np.arange(run.truth.t.iloc[0], run.truth.t.iloc[-1], bermuda.UPDATE_INTERVAL_S)
    packets = [packet for packet in run.packets if packet.anchor in areas]
    return times_s, [areas.get(scanner) for scanner in bermuda.track_nearest_scanner(packets, times_s)]


def track_with_radiofix(run, areas, room_map):
    tracker = RoomTracker()
    rooms = [
        tracker.update_room(room_map, {name: fix.scan[name] for name in fix.scan if name in areas}, areas, fix.t)
        for _, fix in run.timed_fixes
    ]
    return [time_s for time_s, _ in run.timed_fixes], rooms


def score_runs(runs, find_rooms, track, *arguments):
    """Return the fraction of the time in a wrong room, and the number of room changes after SETTLING_S."""
    is_wrong = []
    change_count = 0
    for run in runs:
        output_times_s, rooms = track(run, *arguments)
        times_s = run.get_scoring_times_s()
        shown_rooms = np.array([None, *rooms])[np.searchsorted(output_times_s, times_s, "right")]
        is_wrong += list(shown_rooms != find_rooms(run.get_positions_m(times_s)).astype(str))
        change_count += sum(old != new for old, new in itertools.pairwise(shown_rooms[times_s >= SETTLING_S]))
    return np.mean(is_wrong), change_count


class Division(NamedTuple):
    """Rooms of a site. The scanners in `empty_rooms` are removed, and `labelled_rooms` is None for all."""

    find_rooms: Callable
    empty_rooms: tuple = ()
    labelled_rooms: tuple | None = None


def measure_division(site, scanners, division, label_runs, test_runs):
    """Return the scores of Bermuda, of radiofix with no set-up, and of radiofix with labels."""
    find_rooms = division.find_rooms
    scanner_rooms = dict(zip(scanners.index, find_rooms(scanners.to_numpy()), strict=True))
    areas = {name: str(room) for name, room in scanner_rooms.items() if room not in division.empty_rooms}
    surveyed = survey_rooms(site, label_runs, find_rooms, division.labelled_rooms or set(scanner_rooms.values()))
    site = Site(radio="ble", anchors=[Anchor(name=name, scanner=name, area=area) for name, area in areas.items()])
    return [
        score_runs(test_runs, find_rooms, track_with_bermuda, areas),
        score_runs(test_runs, find_rooms, track_with_radiofix, areas, RoomMap(site, {})),
        score_runs(test_runs, find_rooms, track_with_radiofix, areas, RoomMap(site, surveyed)),
    ]


def measure_site(directory):
    """Yield a row for each division of the site: for a moving device, and in the office also for one at rest."""
    scanners = pd.read_csv(directory / "anchors.csv", index_col="id")
    train_runs, test_runs = (read_runs(directory / name, list(scanners.index)) for name in ("train.csv", "test.csv"))
    with tempfile.TemporaryDirectory() as site_directory:
        site = compute_fixes(train_runs + test_runs, scanners.index, Path(site_directory))
    points_m = pd.concat(run.truth for run in train_runs)[["x", "y"]].to_numpy()
    room_finders = build_divisions(scanners.to_numpy(), points_m)
    divisions = {name: Division(find_rooms) for name, find_rooms in room_finders.items()}
    divisions["3 x 2, two with no scanner"] = Division(room_finders["3 x 2"], MIDDLE_ROOMS)
    divisions["only those two labelled"] = Division(room_finders["3 x 2"], MIDDLE_ROOMS, MIDDLE_ROOMS)
    folds_by_motion = {"moving": [(train_runs, test_runs)]}
    if directory.name == OFFICE:
        folds_by_motion["at rest"] = list(itertools.permutations([train_runs[::2], train_runs[1::2]]))
    for (motion, folds), (name, division) in itertools.product(folds_by_motion.items(), divisions.items()):
        scores = np.array([measure_division(site, scanners, division, *fold) for fold in folds])
        wrong_percentages = [f"{fraction:.1%}" for fraction in scores[..., 0].mean(axis=0)]
        change_counts = " / ".join(f"{count:.0f}" for count in scores[..., 1].sum(axis=0))
        row = {"site": directory.name, "device": motion, "rooms": name}
        row |= dict(zip(("bermuda", "no_setup", "labelled"), wrong_percentages, strict=True))
        yield row | {"false_changes": change_counts if motion == "at rest" else ""}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory):
    print_table([row for site in (OFFICE, FLAT) for row in measure_site(directory / site)], "Time in a wrong room")


if __name__ == "__main__":
    main()
