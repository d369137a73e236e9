"""Learning and recalibration in a simulated house: python benchmarks/recalibration.py [PART]..."""

import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from radiofix import evaluate, learn, train
from radiofix.cli.output import print_table
from radiofix.evaluation.accuracy import get_true_rooms
from radiofix.io.scans import Scans
from radiofix.log.fix_log import FixLog
from radiofix.monitor import replay
from radiofix.monitor.history import History
from radiofix.monitor.loop import Monitor
from radiofix.monitor.recalibration import find_better_model
from radiofix.monitor.visits import store_visits
from radiofix.provisioning import deploy
from radiofix.simulator import building_model, scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import Anchor, Site, Tag, Zone
from radiofix.training.pipeline import suppress_training_log
from radiofix.training.unsupervised.learn import build_initial_model
from support.fixes import make_fix

DAY_S = 86_400
CHECKS_PER_DAY = 2
STAY_S = 120
ROOMS = {"living": (0, 0, 6, 9), "kitchen": (6, 0, 12, 4.5), "study": (6, 4.5, 12, 9)}
ANCHOR_POSITIONS_M = [(0.5, 0.5), (0.5, 8.5), (5, 4.5), (11.5, 0.5), (11.5, 8.5)]


def build_site():
    """Return a house of two floors, with three rooms and five anchors on each."""
    anchors = [(x, y, floor) for floor in (0, 1) for x, y in ANCHOR_POSITIONS_M]
    return Site(
        txpower_dbm=20,
        interval_s=1,
        still_interval_s=2,
        anchors=[Anchor(name=f"a{i}", number=i, x=x, y=y, floor=f) for i, (x, y, f) in enumerate(anchors, 1)],
        zones=[
            Zone(name=f"{name} {floor}", floor=floor, polygon=[(a, b), (c, b), (c, d), (a, d)])
            for floor in (0, 1)
            for name, (a, b, c, d) in ROOMS.items()
        ],
        tags=[Tag(name="tag", number=1001)],
    )


def build_two_floor_trajectory(site, seed, floor_duration_s=150):
    """Return a function from time in seconds to x, y and floor, which alternates between the floors."""
    trajectories = [building_model.generate_trajectory(site, seed + floor, floor=floor) for floor in (0, 1)]
    return lambda time_s: trajectories[int(time_s // floor_duration_s) % 2](time_s)


def build_stay_trajectory(site, seed):
    """Return a trajectory that walks to one grid point after another, and takes STAY_S for each."""
    positions = np.random.default_rng(seed).permutation(site.compute_grid(1.0))

    def get_position(time_s):
        number, offset_s = divmod(time_s, STAY_S)
        start, end = positions[int(number)], positions[int(number) + 1]
        fraction = min(building_model.WALKING_SPEED_M_S * offset_s / max(np.linalg.norm(end - start), 1), 1)
        return *(start + fraction * (end - start))[:2], end[2]

    return get_position


def measure_room_accuracy(virtual, session, model, path, duration_s):
    """Deploy `model`, move the tag along `path`, and return the fraction of fixes in the right room."""
    assert set(deploy.deploy_over_radio(session, model, ["tag"], None).values()) <= {deploy.UPDATED, deploy.UP_TO_DATE}
    start_s, relative_path = virtual.time(), path
    path = lambda time_s: relative_path(max(time_s - start_s, 0))  # noqa: E731
    virtual.boards["tag"].set_position(path)
    monitor, samples = Monitor(session), []

    def record_fixes(fixes, _):
        samples.extend(
            (*path(fix.t), monitor.site_state.zones.tags[fix.node].zone)
            for fix in fixes
            if monitor.site_state.zones.tags
        )

    monitor.run([record_fixes], duration_s)
    positions = np.array([sample[:3] for sample in samples], float)
    truth = Scans((), np.empty((len(positions), 0)), positions * [1, 1, 0], positions[:, 2].astype(int))
    return float(np.mean(get_true_rooms(model, truth) == [sample[3] for sample in samples]))


def measure_firmware():
    """Yield the room accuracy of each kind of model on the firmware, and the time to detect a moved anchor."""
    for seed in range(2):
        site = build_site()
        with (
            VirtualSite(site, scenarios.KEY, seed) as virtual,
            scenarios.open_session(virtual, virtual.add_anchors()) as session,
        ):
            virtual.add_node("tag", "tag", build_two_floor_trajectory(site, seed))
            scenarios.collect_fixes(session, 300)
            models = {"initial": build_initial_model(site.get_measured_anchors(), session.log.path)}
            models |= {"learned": learn(session.log.path, site.get_measured_anchors())}
            models |= {"surveyed": train(virtual.synthesize_survey(1.5, 20), site.get_measured_anchors())}
            row = {
                f"{name}, stays": measure_room_accuracy(
                    virtual, session, candidate, build_stay_trajectory(site, seed), 20 * STAY_S
                )
                for name, candidate in models.items()
            }
            del models["initial"]
            row |= {
                f"{name}, walking": measure_room_accuracy(
                    virtual, session, candidate, build_two_floor_trajectory(site, 7), 300
                )
                for name, candidate in models.items()
            }
            virtual.boards["a3"].set_position((9, 1.5, 0))
            moved_s = virtual.time()
            while session.health.get_anchor_states()["a3"] == "ok" and virtual.time() < moved_s + 600:
                scenarios.collect_fixes(session, 5)
            yield row | {"move_detected_s": virtual.time() - moved_s}


def simulate_scans(site, building, positions, time_s, seed):
    """Return scans at `positions` (x, y and floor), with multipath, drift, fading and lost readings."""
    rng, anchors = np.random.default_rng(seed), [np.array(anchor.position) for anchor in site.anchors]
    means_dbm = np.array(
        [
            building.compute_mean_rssi_dbm(anchor, positions) + building.compute_multipath_db(anchor, positions)
            for anchor in anchors
        ]
    ).T
    means_dbm += building_model.sample_drift_db(rng, np.diff(time_s, prepend=0), len(anchors))
    rssi_dbm = (2 * rng.normal(means_dbm, building_model.FADING_STD_DB / 2**0.5)).round() / 2
    rssi_dbm[(rssi_dbm < building_model.SENSITIVITY_DBM) | (rng.random(rssi_dbm.shape) < 0.04)] = np.nan
    return Scans(
        site.get_measured_anchors().names,
        np.float32(rssi_dbm),
        positions * [1, 1, 0],
        positions[:, 2].astype(int),
        time_s,
    )


def simulate_walk(site, building, seed, count=600):
    """Return `count` scans at 1 Hz, on both floors."""
    path = build_two_floor_trajectory(site, seed)
    return simulate_scans(
        site, building, np.array([path(t) for t in range(count)], float), np.arange(count, dtype=float), seed
    )


def simulate_day(site, building, day):
    """Return a day of scans: each half hour has 20 s of walking at 2 s a fix, and then rest at 12 s a fix."""
    path, time_s, walked_s = build_two_floor_trajectory(site, day, 240), [], []
    for period in range(48):
        offset_s = np.r_[np.arange(0, 20, 2), np.arange(20, 1800, 12)]
        time_s += list(day * DAY_S + 1800 * period + offset_s)
        walked_s += list(20 * period + np.minimum(offset_s, 20))
    return simulate_scans(site, building, np.array([path(t) for t in walked_s], float), np.array(time_s, float), day)


def write_scans(log, scans):
    """Add each of `scans` to `log` as a fix, and commit."""
    for time_s, readings_dbm in zip(scans.time_s.tolist(), scans.rssi_dbm.tolist(), strict=True):
        log.add_fix(
            make_fix(
                time_s, 1, 1, scan={name: dbm for name, dbm in zip(scans.anchors, readings_dbm, strict=True) if dbm < 0}
            )
        )
    log.commit()


def run_recalibration(days, site, true_site, building, model, log):
    """Return the model after `days` of recalibration, and its change count. The scans come from `true_site`."""
    since_s = changes = 0
    for day in range(days):
        scans = simulate_day(true_site, building, day)
        for rows in np.array_split(np.arange(len(scans)), CHECKS_PER_DAY):
            write_scans(log, part := scans.select_rows(rows))
            if result := find_better_model(
                log.path, model, site.get_measured_anchors(), max(since_s, part.time_s[-1] - DAY_S)
            ):
                model, since_s, changes = result.model, part.time_s[-1], changes + 1
    return model, changes


def measure_recalibration():
    """Yield the learning time, and the error before and after recalibration with and without a moved anchor."""
    site = build_site()
    building, moved = building_model.BuildingModel(site, 0), site.model_copy(deep=True)
    moved.anchors[2].x, moved.anchors[2].y = 9, 1.5
    started_s = time.perf_counter()
    model = learn(replace(simulate_walk(site, building, 1), xyz_m=None, floor=None), site.get_measured_anchors())
    yield {"case": "ten minutes of walking, learned", "result": f"{time.perf_counter() - started_s:.1f} s"}
    before_m = evaluate(model, simulate_walk(site, building, 9, 1500))["mean_m"]
    for name, true_site, days in (("an anchor moved, a day", moved, 1), ("no fault, 30 days", site, 30)):
        with tempfile.TemporaryDirectory() as directory, FixLog(Path(directory, "fixes.db")) as log:
            recalibrated, changes = run_recalibration(days, site, true_site, building, model, log)
            errors_m = [
                evaluate(candidate, simulate_walk(true_site, building, 9, 1500))["mean_m"]
                for candidate in (model, recalibrated)
            ]
            yield {
                "case": name,
                "result": f"{before_m:.2f} m; then {errors_m[0]:.2f}; after {changes} changes {errors_m[1]:.2f}",
            }


def measure_month():
    """Yield the log's size, and the time to learn from it and to query it, after a fix every 2 s for 30 days."""
    site = build_site()
    day = simulate_walk(site, building_model.BuildingModel(site, 0), 1, DAY_S // 2)
    with tempfile.TemporaryDirectory() as directory, FixLog(Path(directory, "fixes.db")) as log:
        for number in range(30):
            write_scans(log, replace(day, time_s=2 * day.time_s + number * DAY_S))
        while store_visits(log, site, 31 * DAY_S):
            pass
        log.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        started_s = time.perf_counter()
        learn(log.path, site.get_measured_anchors())
        learned_s = time.perf_counter()
        replay.get_state(History(log, site), 15 * DAY_S)
        yield {
            "bytes_per_fix": log.path.stat().st_size / 30 / len(day),
            "learn_s": learned_s - started_s,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "state_query_s": time.perf_counter() - learned_s,
        }


PARTS = {"firmware": measure_firmware, "recalibration": measure_recalibration, "month": measure_month}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        with suppress_training_log():
            print_table(list(PARTS[part_name]()), part_name)
