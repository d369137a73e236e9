"""Learning with waypoints and inexact anchor positions: python benchmarks/waypoints.py DIRECTORY [PART]...

DIRECTORY has the real office, tetam-ble-walks, whose test.csv has walks with true positions, and train.csv a standing
survey. CONTRIBUTING.md says how to prepare it. The parts are waypoints, misplaced, withheld and floor.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

import radiofix
from radiofix.cli.output import print_table
from radiofix.training.unsupervised.learn import learn_from_sources

WAYPOINT_INTERVAL_S = 20
WAYPOINT_STD_M = 0.5  # per axis; each waypoint is also up to a second early or late
SETTLING_S = 15  # a resting tag is scored from then on
REST_DURATION_S = 25


def keep_waypoints(walks, seed, mistake_count=0):
    """Return `walks` with an imprecise position every 20 s, of which `mistake_count` are those of random scans."""
    rng = np.random.default_rng(seed)
    walks = walks.reset_index(drop=True)
    rows = np.arange(rng.integers(WAYPOINT_INTERVAL_S), len(walks), WAYPOINT_INTERVAL_S)
    source_rows = (rows + rng.integers(-1, 2, len(rows))).clip(0, len(walks) - 1)
    source_rows = np.where(walks.run[source_rows].to_numpy() == walks.run[rows].to_numpy(), source_rows, rows)
    xy_m = walks.loc[source_rows, ["x", "y"]].to_numpy() + rng.normal(0, WAYPOINT_STD_M, (len(rows), 2))
    xy_m[rng.permutation(len(rows))[:mistake_count]] = walks.sample(mistake_count, random_state=seed)[["x", "y"]]
    walks = walks.assign(x=np.nan, y=np.nan)
    walks.loc[rows, ["x", "y"]] = xy_m
    return walks


def remove_positions(walks, _seed=0):
    return walks.drop(columns=["x", "y"])


def compute_errors_m(model, scans, **options):
    fixes = radiofix.locate(model, remove_positions(scans), **options)
    return np.hypot(fixes.x.to_numpy() - scans.x.to_numpy(), fixes.y.to_numpy() - scans.y.to_numpy())


def measure_waypoints(walks, _survey, anchors):
    """Yield the tracked error on each walk, by a model from the other walks."""
    fits = {
        "no positions": lambda others, _: radiofix.learn(remove_positions(others), anchors),
        "waypoints": lambda others, seed: radiofix.learn(keep_waypoints(others, seed), anchors),
        "two mistaken": lambda others, seed: radiofix.learn(keep_waypoints(others, seed, 2), anchors),
        "train, true positions": lambda others, _: radiofix.train(others, anchors),
    }
    for name, fit in fits.items():
        errors_m = {
            run: compute_errors_m(fit(walks[walks.run != run], seed), walk)
            for seed, (run, walk) in enumerate(walks.groupby("run", sort=False))
        }
        means_m = {run[:11]: errors.mean() for run, errors in errors_m.items()}
        yield {"training": name, "all_m": np.concatenate(list(errors_m.values())).mean()} | means_m


def measure_anchor_fit(walks, training, true_anchors, xy_m):
    """Return the metrics of a model that is learned from `training` with the anchors' positions `xy_m`."""
    result = learn_from_sources([training], replace(true_anchors, xy_m=xy_m), None, None)
    fitted_m = xy_m.copy()
    rows = [true_anchors.names.index(estimate.name) for estimate in result.anchor_estimates]
    fitted_m[rows] = np.reshape([estimate.position_m for estimate in result.anchor_estimates], (-1, 2))
    errors_m = np.linalg.norm(fitted_m - true_anchors.xy_m, axis=1)
    radii_m = np.array([estimate.radius_m for estimate in result.anchor_estimates])
    is_unknown = np.isnan(xy_m[:, 0])
    return {
        "tracked_m": compute_errors_m(result.model, walks).mean(),
        "anchor_error_m": errors_m[is_unknown].mean() if is_unknown.any() else errors_m.mean(),
        "reported": len(rows),
        "in_radius": int((errors_m[rows] <= radii_m).sum()),
        "radius_m": radii_m.mean() if rows else None,
    }


def measure_misplaced(walks, _survey, anchors):
    """Yield the results with every anchor's position wrong by a fixed distance, in random directions."""
    for prepare in (remove_positions, keep_waypoints):
        for seed, distance_m in enumerate((0, 1, 1, 2, 2, 2)):
            angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, len(anchors.names))
            xy_m = anchors.xy_m + distance_m * np.c_[np.cos(angles), np.sin(angles)]
            row = {"waypoints": prepare is keep_waypoints, "wrong_by_m": distance_m}
            yield row | measure_anchor_fit(walks, prepare(walks, seed), anchors, xy_m)


def measure_withheld(walks, _survey, anchors):
    """Yield the results with half of the positions withheld: every second one, one side of the site, or at random."""
    indices = np.arange(len(anchors.names))
    rng = np.random.default_rng(0)
    masks = {"none": indices < 0, "odd": indices % 2 == 1, "even": indices % 2 == 0}
    masks["one side"] = anchors.xy_m[:, 0] > np.median(anchors.xy_m[:, 0])
    masks |= {f"random {number}": rng.permutation(indices) % 2 == 0 for number in range(5)}
    for prepare in (remove_positions, keep_waypoints):
        for name, is_withheld in masks.items():
            xy_m = np.where(is_withheld[:, None], np.nan, anchors.xy_m)
            row = {"waypoints": prepare is keep_waypoints, "withheld": name}
            yield row | measure_anchor_fit(walks, prepare(walks, 0), anchors, xy_m)


def measure_floor(walks, survey, anchors):
    """Yield the error that `learn` prints, beside the errors at the surveyed positions, which reach the walls."""
    resting = survey.assign(run=survey.groupby(["x", "y"]).ngroup())
    resting = resting.assign(t=resting.groupby("run").cumcount()).query(f"t < {REST_DURATION_S}")
    for prepare in (remove_positions, keep_waypoints):
        model = radiofix.learn(prepare(walks, 0), anchors)
        yield {
            "waypoints": prepare is keep_waypoints,
            "printed_m": model.calibration.error_m,
            "one_scan_m": compute_errors_m(model, resting, filtered=False).mean(),
            "at_rest_m": compute_errors_m(model, resting)[resting.t >= SETTLING_S].mean(),
        }


PARTS = {
    "waypoints": measure_waypoints,
    "misplaced": measure_misplaced,
    "withheld": measure_withheld,
    "floor": measure_floor,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1)
def main(directory, parts):
    """Print a table for each of `parts`, or for all."""
    directory /= "tetam-ble-walks"
    walks, survey = (pd.read_csv(directory / name) for name in ("test.csv", "train.csv"))
    anchors = radiofix.read_anchors(directory / "anchors.csv")
    for part in parts or PARTS:
        print_table(list(PARTS[part](walks, survey, anchors)))


if __name__ == "__main__":
    main()
