"""Accuracy at rest, moving, under faults and after learning: python benchmarks/tracking.py DIRECTORY [PART]...

DIRECTORY is as for real_sites.py, with tetam-ble-walks, ble-flat-robot and uji-library in it. Every row uses default
settings and the generated kernel. No position is scored with a model that was fitted to its walk or reference point.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from radiofix import Tracker, learn, locate, read_anchors, read_survey, train
from radiofix.cli.output import print_table
from radiofix.evaluation.accuracy import compute_errors_m
from radiofix.io.scans import Scans
from radiofix.simulator import building_model
from radiofix.training.data import rank_within_groups
from radiofix.training.pipeline import suppress_training_log
from radiofix_codegen.model.model_types import Model, Room
from support.buildings import Building

OFFICE, FLAT = "tetam-ble-walks", "ble-flat-robot"
STATIONARY_WARMUP_S = 15  # the filter has converged by then
FAULT_WARMUP_S = 10
STUCK_RSSI_DBM = (-50, -60, -70, -80, -95)
FOLD_COUNT = 5
DEAD_ANCHOR_DRAW_COUNT = 20
FAULT_DRAW_COUNT = 8
RECALIBRATION_DRAW_COUNT = 4


@dataclass(frozen=True)
class Case:
    """Scans to locate with one model. Cases of one name are pooled, and `draw` labels each scan's fault draw."""

    name: str
    model: Model
    scans: Scans
    warmup_s: float = 0
    filtered: bool = True
    smooth: bool = False
    draw: np.ndarray | int = 0


def load_site(name):
    """Return the survey, the anchors or None, and the test scans of the site `name`."""
    directory = Path(sys.argv[1], name)
    anchors = read_anchors(directory / "anchors.csv") if (directory / "anchors.csv").exists() else None
    return read_survey(directory / "train.csv"), anchors, read_survey(directory / "test.csv")


def select_scans(scans, mask):
    """Return the scans for which `mask` is true."""
    return scans.select_rows(np.flatnonzero(mask))


def shift_rssi(scans, offset_db):
    """Return `scans` from a tag with a gain offset of `offset_db`."""
    return replace(scans, rssi_dbm=scans.rssi_dbm + offset_db)


def convert_to_stationary_runs(survey):
    """Return `survey` with each reference point's scans as one run, at 1 Hz."""
    run = np.unique(survey.xyz_m, axis=0, return_inverse=True)[1]
    return replace(survey, run=run, time_s=rank_within_groups(run).astype(float))


def speed_up(walks, factor):
    """Return `walks` at `factor` times their speed: every `factor`-th scan becomes a run, for each possible start."""
    track = walks.compute_track_ids()
    return replace(walks, run=track * factor + rank_within_groups(track) % factor, time_s=walks.time_s / factor)


def inject_fault(walks, fault, seed):
    """Return `walks` with gain offsets on four anchors, two swapped anchors or one stuck anchor."""
    rng, rssi_dbm = np.random.default_rng(seed), walks.rssi_dbm.copy()
    order = rng.permutation(len(walks.anchors))
    if fault == "four off":
        rssi_dbm[:, order[:4]] += rng.uniform(8, 10, 4) * rng.choice([-1, 1], 4)
    elif fault == "two swapped":
        rssi_dbm[:, order[:2]] = rssi_dbm[:, order[1::-1]]
    else:
        rssi_dbm[:, order[0]] = np.nanquantile(rssi_dbm[:, order[0]], rng.uniform(0.5, 1))
    return replace(walks, rssi_dbm=rssi_dbm)


def build_fault_case(name, model, walks, variants_dbm, warmup_s=FAULT_WARMUP_S):
    """Return one case that repeats `walks` for each RSSI array in `variants_dbm`."""
    draw, rows = np.divmod(np.arange(len(variants_dbm) * len(walks)), len(walks))
    run = draw * len(walks) + walks.compute_track_ids()[rows]
    scans = replace(walks.select_rows(rows), rssi_dbm=np.vstack(variants_dbm), run=run)
    return Case(name, model, scans, warmup_s, draw=draw)


def generate_walk_cases(model, walks, stuck_rssi_dbm=STUCK_RSSI_DBM):
    """Yield `walks` as recorded, faster, with a gain offset, and with dead or stuck anchors."""
    rssi_dbm, anchors, rng = walks.rssi_dbm, np.arange(len(walks.anchors)), np.random.default_rng(0)
    yield Case("walks", model, walks)
    yield Case("walks, no filter", model, walks, filtered=False)
    yield Case("walks, smoothed", model, walks, smooth=True)
    for factor in (3, 6):
        yield Case(f"walks, {factor}x speed", model, speed_up(walks, factor))
    for offset_db in (-6, -3, 6):
        yield Case(f"walks, {offset_db:+} dB", model, shift_rssi(walks, offset_db))
    dead_masks = [rng.permutation(anchors) < len(anchors) // 2 for _ in range(DEAD_ANCHOR_DRAW_COUNT)]
    variants_dbm = [np.where(is_dead, np.nan, rssi_dbm) for is_dead in dead_masks]
    yield build_fault_case("walks, half dead", model, walks, variants_dbm, warmup_s=0)
    for stuck_dbm in stuck_rssi_dbm:
        variants_dbm = [np.where(anchors == anchor, stuck_dbm, rssi_dbm) for anchor in anchors]
        yield build_fault_case(f"walks, stuck at {stuck_dbm} dBm", model, walks, variants_dbm)


def generate_office_cases():
    """Yield the surveyed office's cases: walks, faults, a stationary tag, and the half that was not surveyed."""
    survey, anchors, walks = load_site(OFFICE)
    model = train(survey, anchors)
    yield from generate_walk_cases(model, walks)
    for fault in ("four off", "two swapped"):
        variants_dbm = [inject_fault(walks, fault, seed).rssi_dbm for seed in range(FAULT_DRAW_COUNT)]
        yield build_fault_case(f"walks, {fault}", model, walks, variants_dbm)
    runs = convert_to_stationary_runs(survey)
    folds = np.random.default_rng(0).permutation(runs.run.max() + 1)[runs.run] % FOLD_COUNT
    for fold in range(FOLD_COUNT):
        model, held_out = train(select_scans(survey, folds != fold), anchors), select_scans(runs, folds == fold)
        yield Case("at rest", model, held_out, STATIONARY_WARMUP_S)
        yield Case("at rest, no filter", model, held_out, STATIONARY_WARMUP_S, filtered=False)
        yield Case("at rest, -6 dB", model, shift_rssi(held_out, -6), STATIONARY_WARMUP_S)
    centre_m = np.median(survey.xyz_m, axis=0)
    for axis, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        survey_side_m, walk_side_m = (sign * (scans.xyz_m - centre_m)[:, axis] for scans in (survey, walks))
        model = train(select_scans(survey, survey_side_m < 0), anchors)
        yield Case("at rest, unsurveyed half", model, select_scans(runs, survey_side_m > 1), STATIONARY_WARMUP_S)
        yield Case("walks, unsurveyed half", model, select_scans(walks, walk_side_m > 1))


def generate_flat_cases():
    """Yield the surveyed flat's cases."""
    survey, anchors, walks = load_site(FLAT)
    yield from generate_walk_cases(train(survey, anchors), walks, (-50, -80))


def add_multipath(building, scans):
    """Return `scans` with the simulator's multipath, which is constant at one position and too fine for a survey."""
    positions = np.c_[scans.xyz_m[:, :2], scans.floor]
    anchor_positions = [np.array(anchor.position) for anchor in building.site.anchors]
    multipath_db = [building.world.compute_multipath_db(position, positions) for position in anchor_positions]
    rssi_dbm = scans.rssi_dbm + np.transpose(multipath_db)
    return replace(scans, rssi_dbm=np.float32(np.where(rssi_dbm < building_model.SENSITIVITY_DBM, np.nan, rssi_dbm)))


def generate_simulated_cases(building):
    """Yield the cases of a simulated building, surveyed and learned."""
    model = train(add_multipath(building, building.simulate_survey()), building.anchors)
    walk = add_multipath(building, building.simulate_walk(400))
    yield from generate_walk_cases(model, walk, (-50,))
    positions = np.random.default_rng(0).uniform(0, (*building.site.zones[0].polygon[2], 0), (60, 3))
    runs = convert_to_stationary_runs(add_multipath(building, building.simulate_scans(np.repeat(positions, 60, 0))))
    yield Case("at rest", model, runs, STATIONARY_WARMUP_S)
    yield Case("at rest, no filter", model, runs, STATIONARY_WARMUP_S, filtered=False)
    yield Case("at rest, learned", learn(replace(walk, xyz_m=None), building.anchors), runs, STATIONARY_WARMUP_S)


def hold_out_walks(name, build_model, walks, draw=0):
    """Yield each walk with a model from the other walks, without their positions."""
    track = walks.compute_track_ids()
    for track_id in np.unique(track):
        model = build_model(replace(select_scans(walks, track != track_id), xyz_m=None))
        yield Case(name, model, select_scans(walks, track == track_id), draw=draw)


def generate_learning_cases():
    """Yield the cases of models that were learned without positions."""
    survey, anchors, walks = load_site(OFFICE)
    yield Case("office, initial model", learn((), anchors), walks)
    yield from hold_out_walks("office, walks", lambda others: learn(others, anchors), walks)
    model, runs = learn(replace(walks, xyz_m=None), anchors), convert_to_stationary_runs(survey)
    yield Case("office, at rest", model, runs, STATIONARY_WARMUP_S)
    yield Case("office, at rest, no filter", model, runs, STATIONARY_WARMUP_S, filtered=False)
    survey, anchors, walks = load_site(FLAT)
    yield Case("flat, walks", learn(replace(survey, xyz_m=None), anchors), walks)


def generate_recalibration_cases():
    """Yield the cases of the office's surveyed model, recalibrated from scans without positions."""
    survey, anchors, walks = load_site(OFFICE)
    model = train(survey, anchors)
    yield from hold_out_walks("no fault", lambda others: learn(others, model=model), walks)
    stationary = replace(select_scans(survey, (survey.xyz_m == survey.xyz_m[0]).all(axis=1)), xyz_m=None)
    yield Case("from a stationary tag", learn(stationary, model=model), walks)
    for fault in ("four off", "two swapped", "one stuck"):
        for seed in range(RECALIBRATION_DRAW_COUNT):
            faulty_walks = inject_fault(walks, fault, seed)
            yield from hold_out_walks(fault, lambda others: learn(others, model=model), faulty_walks, seed)


def score_case(case):
    """Return a row for each scan after the warm-up. A fix is overconfident if it is `ok` and outside its radius."""
    fixes, scans = locate(case.model, case.scans, case.filtered, smooth=case.smooth), case.scans
    age_s = scans.time_s - pd.Series(scans.time_s).groupby(scans.compute_track_ids()).transform("min").to_numpy()
    errors_m, is_ok = compute_errors_m(fixes, scans), fixes.status == "ok"
    columns = {"case": case.name, "draw": case.draw, "mean_m": errors_m, "radius_m": fixes.radius, "ok": is_ok}
    columns |= {"within": errors_m <= fixes.radius, "overconfident": is_ok & (errors_m > fixes.radius)}
    return pd.DataFrame(columns)[age_s >= case.warmup_s]


def summarize_cases(cases):
    """Return the means for each case name, and the fraction of overconfident fixes in its worst draw."""
    scores = pd.concat(map(score_case, cases))
    worst_fractions = scores.groupby(["case", "draw"]).overconfident.mean().groupby("case").max()
    means = scores.drop(columns="draw").groupby("case", sort=False).mean()
    return means.assign(worst_draw=worst_fractions).reset_index().to_dict("records")


def measure_unsurveyed_floors():
    """Yield the fraction of `ok` fixes on each floor of uji-library, when that floor was not surveyed."""
    survey, _, test = load_site("uji-library")
    for floor in np.unique(survey.floor):
        fixes = locate(train(select_scans(survey, survey.floor != floor)), select_scans(test, test.floor == floor))
        yield {"floor": floor, "ok": (fixes.status == "ok").mean()}


def measure_zone_stability():
    """Yield the zone changes of a stationary tag at each reference point, with zones of 5 m by 5 m."""
    survey, anchors, _ = load_site(OFFICE)
    positions, point_index = np.unique(survey.xyz_m, axis=0, return_inverse=True)
    boxes = [[(x, y), (x + 5, y), (x + 5, y + 5), (x, y + 5)] for x in range(-5, 25, 5) for y in range(-5, 25, 5)]
    model = replace(train(survey, anchors), rooms=tuple(Room(str(box[0]), 0, tuple(box)) for box in boxes))
    for gap_s in (1, 5, 15, 45):
        changes = []
        for index in range(len(positions)):
            tracker, scans = Tracker(model), survey.rssi_dbm[point_index == index].tolist()
            zones = [
                tracker.update(dict(zip(survey.anchors, readings, strict=True)), i * gap_s).zone
                for i, readings in enumerate(scans)
            ]
            changes.append(int(pd.Series(zones).dropna().pipe(lambda series: series != series.shift()).sum()) - 1)
        yield {
            "gap_s": gap_s,
            "positions": len(positions),
            "max_changes": max(changes),
            "over_one": sum(count > 1 for count in changes),
        }


PARTS = {
    "office": lambda: summarize_cases(generate_office_cases()),
    "flat": lambda: summarize_cases(generate_flat_cases()),
    "simulated-12": lambda: summarize_cases(generate_simulated_cases(Building())),
    "simulated-6": lambda: summarize_cases(generate_simulated_cases(Building(6, (14, 10), seed=1))),
    "learning": lambda: summarize_cases(generate_learning_cases()),
    "recalibration": lambda: summarize_cases(generate_recalibration_cases()),
    "floors": measure_unsurveyed_floors,
    "zones": measure_zone_stability,
}

if __name__ == "__main__":
    for part_name in sys.argv[2:] or PARTS:
        with suppress_training_log():
            print_table(list(PARTS[part_name]()), part_name)
