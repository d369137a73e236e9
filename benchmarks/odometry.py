"""Tracking with odometry, and under its faults: python benchmarks/odometry.py DIRECTORY

RSSI is real. A site with an odometry.csv has real odometry; elsewhere it is simulated from the true path.
Fixes come from the generated fixed-point kernels.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import click
import numpy as np
import pandas as pd

import radiofix
from radiofix.cli.output import print_table
from radiofix.evaluation.accuracy import compute_errors_m
from radiofix.simulator.odometry_model import simulate_displacements_m
from tracking import speed_up

OFFICE, FLAT, MALLS = "tetam-ble-walks", "ble-flat-robot", ("mall-ble", "mall-wifi")
FAULT_SPAN = (0.3, 0.7)  # the part of each run in which the odometry is faulty
SLIP_SPEED_M_S = 0.5


@cache
def load_site(directory):
    """Return the site's model and its test scans, with any real odometry."""
    anchors_path = directory / "anchors.csv"
    model = radiofix.train(directory / "train.csv", anchors_path if anchors_path.exists() else None)
    frame = pd.read_csv(directory / "test.csv")
    if (directory / "odometry.csv").exists():
        frame = frame.merge(pd.read_csv(directory / "odometry.csv"), "left", on=["run", "t"])
    return model, radiofix.read_scans(frame, model.survey.anchors, positions=True)


def add_simulated_odometry(scans, seed):
    generator = np.random.default_rng(seed)
    odometry_m = np.full((len(scans), 3), np.nan)
    track_ids = scans.compute_track_ids()
    for track_id in np.unique(track_ids):
        rows = track_ids == track_id
        odometry_m[rows, :2] = simulate_displacements_m(scans.xyz_m[rows, :2], generator)
    return replace(scans, odometry_m=odometry_m)


def keep_distance_only(scans):
    return replace(scans, odometry_m=np.c_[scans.odometry_m[:, :2] * np.nan, np.hypot(*scans.odometry_m[:, :2].T)])


def add_fault(scans, fault):
    """Return `scans` with faulty odometry in FAULT_SPAN of each run, and the mask of the scans that it affects."""
    times_s = pd.Series(scans.time_s).groupby(scans.compute_track_ids())
    progress = times_s.rank(pct=True).to_numpy()
    is_faulty = (progress > FAULT_SPAN[0]) & (progress <= FAULT_SPAN[1])
    odometry_m = scans.odometry_m.copy()
    if fault == "slipping":
        odometry_m[is_faulty, 0] += SLIP_SPEED_M_S * times_s.diff().to_numpy()[is_faulty]
    else:
        odometry_m[is_faulty, :2] = 0
    if fault == "picked up":  # it is put down facing the other way
        odometry_m[progress > FAULT_SPAN[1], :2] *= -1
        is_faulty = progress > FAULT_SPAN[0]
    return replace(scans, odometry_m=odometry_m), is_faulty


def compute_row(name, model, variants, rows=slice(None), smooth=False):
    """Return the mean metrics of `rows` over `variants`, which differ only in their odometry."""
    truth = variants[0]
    unaided = radiofix.locate(model, replace(truth, odometry_m=None), smooth=smooth)
    unaided_m = np.nanmean(compute_errors_m(unaided, truth)[rows])
    runs = [radiofix.locate(model, scans, smooth=smooth) for scans in variants]
    fixes = pd.concat([run.assign(error=compute_errors_m(run, truth))[rows] for run in runs], keys=range(len(runs)))
    return {
        "case": name,
        "without_m": unaided_m,
        "with_m": fixes.error.mean(),
        "worst_seed_m": fixes.error.groupby(level=0).mean().max(),
        "ratio": fixes.error.mean() / unaided_m,
        "ok_outside_radius": ((fixes.status == "ok") & (fixes.error > fixes.radius)).mean(),
        "ignored": (fixes.odometry == "ignored").mean(),
    }


def measure_tracking(directory, seeds):
    """Yield a row for each site: with displacements, smoothed, and with distances alone."""
    office_model, walks = load_site(directory / OFFICE)
    cases = {"office": (office_model, walks), "office, 3x speed": (office_model, speed_up(walks, 3))}
    cases |= {name: load_site(directory / name) for name in (FLAT, *MALLS)}
    for name, (model, scans) in cases.items():
        variants = [add_simulated_odometry(scans, seed) for seed in seeds] if scans.odometry_m is None else [scans]
        yield compute_row(name, model, variants)
        yield compute_row(f"{name}, smoothed", model, variants, smooth=True)
        yield compute_row(f"{name}, distance only", model, list(map(keep_distance_only, variants)))


def measure_faults(directory, seeds):
    """Yield a row for each fault, of the scans that it affects."""
    for name in (OFFICE, FLAT):
        model, scans = load_site(directory / name)
        for fault in ("stalled", "slipping", "picked up"):
            variants, masks = zip(
                *(add_fault(add_simulated_odometry(scans, seed), fault) for seed in seeds), strict=True
            )
            yield compute_row(f"{name}, {fault}", model, variants, masks[0])


def measure_learning(directory, seeds):
    """Yield the error in the flat without odometry, for maps from the robot's training runs."""
    site = directory / FLAT
    surveyed, test = load_site(site)
    survey = radiofix.read_survey(site / "train.csv")

    def learn(scans):
        return radiofix.learn(replace(scans, xyz_m=None, floor=None), site / "anchors.csv")

    models = {
        "train, with true positions": [surveyed],
        "learn": [learn(survey)],
        "learn, with odometry": [learn(add_simulated_odometry(survey, seed)) for seed in seeds],
    }
    for name, variants in models.items():
        errors_m = [
            [radiofix.evaluate(model, test, filtered)["mean_m"] for filtered in (False, True)] for model in variants
        ]
        yield {"map": name} | dict(zip(("scan_m", "tracked_m"), np.mean(errors_m, axis=0), strict=True))


PARTS = {"tracking": measure_tracking, "faults": measure_faults, "learning": measure_learning}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "parts", multiple=True, type=click.Choice(list(PARTS)), default=list(PARTS))
@click.option("--seeds", "seed_count", default=5, show_default=True, help="Of the simulated odometry.")
def main(directory, parts, seed_count):
    for part in parts:
        print_table(list(PARTS[part](directory, range(seed_count))), part.capitalize())


if __name__ == "__main__":
    main()
