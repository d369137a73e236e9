"""Commands that run models on recorded scans: locate, evaluate, compare, bench and reproduce."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from ..errors import require_extra
from ..io.files import escape_formula
from ..io.readers.options import ReadOptions
from ..training import methods
from .options import (
    BOARD_HELP,
    FILTER_CHOICE,
    PATH,
    FiniteFloatRange,
    anchors_option,
    board_option,
    filter_options,
    json_option,
    model_argument,
    read_options,
    smooth_option,
)
from .output import print_metrics, print_table
lazy from ..benchmarks import comparison, cost
lazy from ..evaluation import accuracy
lazy from ..evaluation.report import write_report
lazy from ..io.model_file import load_model
lazy from ..io.readers.datasets import read_scans
lazy from ..papers.reproduce import ScenarioOptions, reproduce_paper
lazy from ..site import load_site
lazy from ..tracking import batch_tracking

_scans_argument = click.argument("scans_path", metavar="SCANS", type=PATH)
_no_filter_option = click.option(
    "--no-filter", is_flag=True, help="Disable the tracking filter, and locate each scan independently."
)


@click.command()
@model_argument
@_scans_argument
@_no_filter_option
@smooth_option
@filter_options
@click.option(
    "--on",
    "runner",
    type=click.Choice(["host", "micropython", "rv32", "xtensa"]),
    help="The interpreter or emulator that runs the tag's code.",
)
@read_options
def locate(model_path: Path, scans_path: Path, no_filter: bool, runner: str | None, **locate_options: Any) -> None:
    """Print a position fix for each scan, as CSV."""
    fixes = batch_tracking.locate(model_path, scans_path, not no_filter, runner, **locate_options)
    for column in {"zone", "tag"} & set(fixes):
        fixes[column] = fixes[column].map(escape_formula, na_action="ignore")
    fixes.astype({"outside": int}).to_csv(sys.stdout, index=False, float_format="%.2f", lineterminator="\n")


@click.command()
@model_argument
@_scans_argument
@_no_filter_option
@smooth_option
@filter_options
@json_option
@click.option("--report", "report_path", type=PATH, help="Also write a self-contained HTML report.")
@click.option("--site", "site_path", type=PATH, help="Draw this site's floor plan in the report.")
@read_options
def evaluate(
    model_path: Path,
    scans_path: Path,
    no_filter: bool,
    as_json: bool,
    report_path: Path | None,
    site_path: Path | None,
    options: ReadOptions,
    **locate_options: Any,
) -> None:
    """Measure a model's accuracy on scans with ground truth."""
    model = load_model(model_path)
    ground_truth = accuracy.read_ground_truth(model, scans_path, options, bool(report_path))
    fixes = batch_tracking.locate(model, ground_truth, not no_filter, **locate_options)
    metrics = accuracy.compute_metrics(model, ground_truth, fixes)
    if report_path:
        site = load_site(site_path) if site_path else None
        write_report(report_path, model, model_path.name, ground_truth, fixes, not no_filter, site)
    print_metrics(metrics, as_json)
    if metrics.get("confused") and not as_json:
        print_table(metrics["confused"], "Misclassified rooms")


@click.command()
@click.argument("survey_path", metavar="SURVEY", type=PATH)
@click.argument("test_path", metavar="[TEST]", type=PATH, required=False)
@anchors_option
@click.option(
    "--method",
    "method_names",
    type=click.Choice(methods.list_method_names()),
    multiple=True,
    help="A positioning method; repeat for several.  [default: all that can run]",
)
@click.option(
    "--filter",
    "filters",
    type=FILTER_CHOICE,
    multiple=True,
    help="A tracking filter; repeat for several.  [default: all but ukf, if the scans are a walk]",
)
@click.option("--board", default="esp32c3", show_default=True, help=BOARD_HELP)
@click.option(
    "--radio",
    type=click.Choice(["espnow", "ble", "wifi"]),
    default="espnow",
    show_default=True,
    help="The tag's radio, for the charge and the free RAM.",
)
@click.option(
    "--folds", type=click.IntRange(2), help="Without TEST: the number of cross-validation folds.  [default: 5]"
)
@click.option("--save", "model_directory", type=PATH, metavar="DIR", help="Save each model in this directory.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@json_option
@click.option("--plot", type=PATH, help="Plot the error distributions in this .png, .pdf or .svg file.")
@click.option("--cost-plot", type=PATH, help="Plot the error against instructions and RAM in this image file.")
@read_options
def compare(
    survey_path: Path,
    test_path: Path | None,
    anchors_path: Path | None,
    method_names: tuple[str, ...],
    filters: tuple[str, ...],
    folds: int | None,
    as_csv: bool,
    as_json: bool,
    **compare_options: Any,
) -> None:
    """Compare the error and cost of methods and filters. Without TEST, SURVEY is cross-validated."""
    if as_csv and as_json:
        raise click.UsageError("give only one of --csv and --json")
    if folds and test_path:
        raise click.UsageError("--folds applies to cross-validation; leave out --folds or TEST")
    compare_options |= {"folds": folds} if folds else {}
    results = comparison.compare(survey_path, test_path, anchors_path, method_names, filters, **compare_options)
    rows = results.astype(object).where(results.notna(), None).to_dict("records")
    if as_csv:
        results.to_csv(sys.stdout, index=False, lineterminator="\n")
    elif as_json:
        click.echo(json.dumps(rows))
    else:
        print_table([_summarise_comparison_row(row) for row in rows])
        margin_mc = 1000 * results.charge_per_fix_margin_c.fillna(0).max()
        click.echo(
            f"Errors are in metres, {'on the test scans' if test_path else 'by cross-validation'}. Costs are per fix "
            f"on {compare_options['board']}: emulated instructions, and modelled charge with a common margin of "
            f"{margin_mc:.2f} mC. A dash means host only. --csv and --json have more columns."
        )


def _summarise_comparison_row(row: dict[Any, Any]) -> dict[str, object]:
    """Return the cells of one row of `compare` that fit a terminal."""
    cells = {"method": row["method"], "filter": row["filter"], "mean": f"{row['mean_m']:.2f}"}
    cells["95% interval"] = row["mean_low_m"] and f"{row['mean_low_m']:.2f}-{row['mean_high_m']:.2f}"
    cells["p90"] = f"{row['p90_m']:.2f}"
    if "floor_hit" in row:
        cells["floor"] = f"{row['floor_hit']:.0%}"
    cells["bytes"] = row["tag_bytes"]
    cells["RAM"] = f"{row['ram_bytes']:,} (too large)" if row["fits"] is False else row["ram_bytes"]
    cells["instructions"] = row["instructions_per_fix"]
    cells["mC"] = row["charge_per_fix_c"] and f"{1000 * row['charge_per_fix_c']:.3f}"
    return cells


@click.command()
@model_argument
@_scans_argument
@board_option
@_no_filter_option
@json_option
@read_options
def bench(model_path: Path, scans_path: Path, board: str, no_filter: bool, as_json: bool, options: ReadOptions) -> None:
    """Count the instructions per fix, against emlearn's kNN."""
    require_extra("bench", "emlearn", "filterpy")
    model = load_model(model_path)
    anchors = model.survey.anchors if model.survey else model.anchors
    scans = read_scans(scans_path, anchors, options, positions=None, floor_names=model.floor_names)
    print_metrics(cost.benchmark_model(model, scans, board, not no_filter), as_json)


@click.command()
@click.argument("paper", type=click.Choice(["tcgrnn", "rbfn-kf"]))
@click.option("--trials", type=click.IntRange(1, 1000), help="The number of trials.  [default: the paper's]")
@click.option(
    "--noise", "noise_db", type=FiniteFloatRange(0.1, 30), help="The RSSI noise, in dB.  [default: the paper's]"
)
@click.option("--anchors", type=click.IntRange(4, 34), help="The number of anchors.  [default: the paper's]")
@click.option("--seed", type=click.IntRange(0, 10**6), default=0, show_default=True, help="The random seed.")
@click.option(
    "--save",
    "data_directory",
    type=PATH,
    metavar="DIR",
    help="Save each trial's survey, trajectory and anchors as CSV.",
)
@click.option("--plots", "plot_path", type=PATH, help="The .png, .pdf or .svg to write.  [default: radiofix-PAPER.png]")
@json_option
def reproduce(
    paper: str, plot_path: Path | None, data_directory: Path | None, as_json: bool, **scenario_options: Any
) -> None:
    """Rerun a paper's simulation, and compare the results with its own."""
    require_extra("bench", "emlearn", "filterpy")
    plot_path = plot_path or Path(f"radiofix-{paper}.png")
    results = reproduce_paper(paper, ScenarioOptions(**scenario_options), plot_path, data_directory)
    if as_json:
        print_metrics(results, as_json)
        return
    for name in ("accuracy", "energy"):
        if name in results:
            print_table(results[name], f"{name.capitalize()}: {results[f'{name}_basis']}")
    click.echo("\n".join(results["notes"]))


COMMANDS = (locate, evaluate, compare, bench, reproduce)
