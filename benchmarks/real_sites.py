"""Error, radius coverage and cost of the default method on real sites: python benchmarks/real_sites.py DIRECTORY

DIRECTORY has a subdirectory for each site, with train.csv, test.csv and optionally anchors.csv. A baselines.csv beside
them, with the columns case and mean_m, adds the ratio to each site's best baseline.
CONTRIBUTING.md says how to prepare them.
"""

import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
from scipy.stats import gmean

import radiofix
from radiofix.benchmarks.cost import benchmark_model
from radiofix.cli.output import print_table


def measure_robustness(model, test):
    """Return the error under gain offsets and anchor dropout, as a multiple of the unperturbed error."""
    rng = np.random.default_rng(0)
    anchor_count = len(test.anchors)

    def evaluate_readings(rssi_dbm):
        return radiofix.evaluate(model, replace(test, rssi_dbm=rssi_dbm))

    def measure_dropout_error_m(fraction):
        masks = (rng.permutation(anchor_count) < int(fraction * anchor_count) for _ in range(20))
        return np.mean(
            [evaluate_readings(np.where(is_dropped, np.nan, test.rssi_dbm))["mean_m"] for is_dropped in masks]
        )

    errors_m = {f"{db:+}_db": evaluate_readings(test.rssi_dbm + db)["mean_m"] for db in (-6, 6)}
    errors_m |= {"half_dropped": measure_dropout_error_m(0.5), "5%_dropped": measure_dropout_error_m(0.05)}
    baseline_m = evaluate_readings(test.rssi_dbm)["mean_m"]
    shuffled = evaluate_readings(rng.permuted(test.rssi_dbm, axis=1))
    return {name: error_m / baseline_m for name, error_m in errors_m.items()} | {
        "shuffled_ok": shuffled["ok"] / len(test)
    }


def measure_site(directory, cost, robustness):
    """Return the row of one site. `cost` adds instruction counts, and `robustness` adds the robustness metrics."""
    started_s = time.perf_counter()
    anchors = radiofix.read_anchors(directory / "anchors.csv") if (directory / "anchors.csv").exists() else None
    model = radiofix.train(radiofix.read_survey(directory / "train.csv"), anchors)
    row = {
        "site": directory.name,
        "train_s": round(time.perf_counter() - started_s, 1),
        "expected_m": model.calibration.error_m,
    }
    test = radiofix.read_scans(directory / "test.csv", model.survey.anchors, positions=True)
    unfiltered = radiofix.evaluate(model, test, filtered=False)
    tracked = {} if test.time_s is None else radiofix.evaluate(model, test)
    row |= {
        "scan_m": unfiltered["mean_m"],
        "in_radius": unfiltered["within_radius"],
        "ok": unfiltered["ok"] / unfiltered["scans"],
    }
    row |= {"floor": unfiltered.get("floor_hit"), "tracked_m": tracked.get("mean_m")}
    row["tracked_in_radius"] = tracked.get("within_radius")
    row |= measure_robustness(model, test) if robustness else {}
    if cost:
        rv32, xtensa = (benchmark_model(model, test, board) for board in ("esp32c3", "esp32s3"))
        row |= {"bytes": rv32["table_bytes"] + rv32["code_bytes"], "rv32": rv32["instructions_per_fix"]}
        row |= {"xtensa": xtensa["instructions_per_fix"], "peer": rv32["peer_instructions_per_fix"]}
        row |= {"c": rv32["c_instructions_per_fix"], "c_bytes": rv32["c_flash_bytes"]}
        row |= {"peer_m": rv32["peer_mean_m"], "peer_bytes": rv32["peer_table_bytes"]}
    return row


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--cost/--no-cost", default=True, help="Count instructions too.")
@click.option(
    "--robustness/--no-robustness", default=True, help="Also measure the error under gain offsets and anchor dropout."
)
def main(directory, cost, robustness):
    """Print a row for each site in `directory`."""
    rows = [measure_site(path.parent, cost, robustness) for path in sorted(directory.glob("*/train.csv"))]
    if (directory / "baselines.csv").exists():
        best_m = pd.read_csv(directory / "baselines.csv").groupby("case").mean_m.min()
        for row in rows:
            row["ratio"] = row["scan_m"] / best_m[row["site"]]
        click.echo(f"Geometric mean of the ratios: {gmean([row['ratio'] for row in rows]):.3f}")
    print_table(rows)


if __name__ == "__main__":
    main()
