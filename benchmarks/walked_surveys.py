"""Error and radius coverage on walked surveys of large buildings: python benchmarks/walked_surveys.py DIRECTORY

Each site is a subdirectory with train.csv, test.csv and optionally anchors.csv. The `run` column separates the
trajectories. Models have the default settings, and fixes come from the generated fixed-point kernel.
"""

import time
from pathlib import Path

import click

import radiofix
from radiofix.benchmarks.cost import benchmark_model
from radiofix.cli.output import print_table


def measure_site(directory, cost):
    """Train on the site's train.csv, and return the metrics for its test.csv. `cost` adds the instruction count."""
    anchors_path = directory / "anchors.csv"
    started_s = time.process_time()
    model = radiofix.train(directory / "train.csv", anchors_path if anchors_path.exists() else None)
    row = {
        "site": directory.name,
        "train_cpu_s": round(time.process_time() - started_s, 1),
        "expected_m": model.calibration.error_m,
    }
    test = radiofix.read_scans(directory / "test.csv", model.survey.anchors, positions=True)
    for mode, is_filtered in (("scan", False), ("tracked", True)):
        metrics = radiofix.evaluate(model, test, filtered=is_filtered)
        row[f"{mode}_m"] = metrics["mean_m"]
        row[f"{mode}_in_radius"] = metrics["within_radius"]
        row[f"{mode}_ok"] = metrics["ok"] / metrics["scans"]
    row["smoothed_m"] = radiofix.evaluate(model, test, smooth=True)["mean_m"]
    if cost:
        rv32 = benchmark_model(model, test, "esp32c3")
        row["bytes"] = rv32["table_bytes"] + rv32["code_bytes"]
        row["rv32"] = rv32["instructions_per_fix"]
    return row


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--site", "sites", multiple=True, default=["mall-ble", "mall-wifi"], show_default=True)
@click.option("--cost/--no-cost", default=True, help="Count instructions too.")
def main(directory, sites, cost):
    print_table([measure_site(directory / site, cost) for site in sites])


if __name__ == "__main__":
    main()
