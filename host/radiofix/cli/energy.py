"""The energy commands: measure, analyze and estimate."""

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .options import (
    APP_LOAD_HELP,
    BOARD_HELP,
    LOAD_HELP,
    LOAD_RANGE_MA,
    PATH,
    Callback,
    FiniteFloatRange,
    json_option,
    port_option,
    single_path_option,
)
from .output import print_metrics, print_table
from .sessions import choose_port
lazy from ..energy import analysis, measure
lazy from ..energy.board_measurements import load_board_measurements
lazy from ..evaluation.plots import check_figure_output
lazy from ..io.model_file import load_model
lazy from ..provisioning.app_reader import read_app
lazy from ..simulator.battery_estimate import Usage, estimate_battery_life
lazy from ..site import load_site

_MAX_COMBINATIONS = 48  # each one runs the firmware in the simulator
_MILLI_UNIT_BY_KEY = {"time_s": "ms", "charge_c": "mC", "energy_j": "mJ"}
_volts_option = click.option(
    "--volts", type=FiniteFloatRange(0.1, 60), help="The supply voltage.  [default: the capture's, or 3.3]"
)
_plot_option = click.option(
    "--plot", "plot_path", type=PATH, help="Plot the current and the phases of a fix in this .png, .pdf or .svg file."
)


def _print_energy_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    """Print `metrics`, and in text form also a table of the phases of one fix, and the notes."""
    print_metrics(metrics, as_json)
    if as_json:
        return
    rows = []
    for phase in metrics["phases"]:
        values = {unit: phase[key] and 1000 * phase[key] for key, unit in _MILLI_UNIT_BY_KEY.items()}
        rows.append({"phase": phase["phase"]} | values)
    if rows:
        print_table(rows, f"One fix, {metrics['basis'].split(',')[0]}")
    click.echo("\n".join(metrics["notes"]))


def _analyze_capture(path: Path, volts: float | None, plot_path: Path | None, as_json: bool) -> None:
    capture_analysis = analysis.CaptureAnalysis(path, volts)
    if plot_path:
        analysis.plot_capture(capture_analysis, plot_path)
    _print_energy_metrics(capture_analysis.compute_metrics(), as_json)


@click.group()
def energy() -> None:
    """Measure the energy per fix, and estimate the battery life."""


@energy.command()
@port_option
@click.option("-o", "--output", type=PATH, required=True, help="The capture file to write.")
@click.option(
    "--meter",
    type=click.Choice(["node", "ppk2"]),
    default="node",
    show_default=True,
    help="A meter node with an INA219 or INA226, or a Power Profiler Kit II.",
)
@click.option(
    "--duration",
    "duration_s",
    type=FiniteFloatRange(0.1, 86_400),
    default=30.0,
    show_default=True,
    help="The recording time, in seconds.",
)
@click.option(
    "--shunt",
    "shunt_ohms",
    type=FiniteFloatRange(0.001, 1000),
    default=0.1,
    show_default=True,
    help="The meter node's shunt resistance, in ohms.",
)
@click.option(
    "--source-volts",
    type=FiniteFloatRange(),
    help="Power the 3V3 pin from the PPK2 at this voltage.  [default: it only measures]",
)
@_volts_option
@_plot_option
@json_option
def measure_command(
    port: str | None,
    output: Path,
    meter: str,
    duration_s: float,
    shunt_ohms: float,
    source_volts: float | None,
    volts: float | None,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    """Record a tag's supply current, and analyze it."""
    if plot_path:
        check_figure_output(plot_path)
    if meter == "ppk2":
        measure.record_ppk2(port, output, duration_s, source_volts)
    elif source_volts is not None:
        raise click.UsageError("only --meter ppk2 can supply power")
    else:
        measure.record_meter_node(choose_port(port), output, duration_s, shunt_ohms)
    _analyze_capture(output, volts, plot_path, as_json)


@energy.command()
@click.argument("path", metavar="CAPTURE", type=PATH)
@_volts_option
@_plot_option
@json_option
def analyze(path: Path, volts: float | None, plot_path: Path | None, as_json: bool) -> None:
    """Compute charge and energy from a current capture. It may be from radiofix, the PPK2 app or Joulescope."""
    _analyze_capture(path, volts, plot_path, as_json)


def _repeatable_option(name: str, field: str, value_type: Any, help_text: str) -> Callable[[Callback], Callback]:
    """Return an option for the `Usage` field `field`, which is repeated to compare values."""
    return click.option(name, field, type=value_type, multiple=True, help=help_text)


def _expand_combinations(values_by_field: dict[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    """Return the Cartesian product of the options' values. Raises click.UsageError if it is too large."""
    if math.prod(map(len, values_by_field.values())) > _MAX_COMBINATIONS:
        raise click.UsageError(f"those options make more than {_MAX_COMBINATIONS} combinations")
    return [dict(zip(values_by_field, values, strict=True)) for values in itertools.product(*values_by_field.values())]


def _print_comparison(varied_options: list[dict[str, Any]], results: list[dict[str, Any]], as_json: bool) -> None:
    """Print each of `results` with the values of the options that differ between them."""
    pairs = list(zip(varied_options, results, strict=True))
    if as_json:
        click.echo(json.dumps([options | result for options, result in pairs]))
        return
    rows = []
    for options, result in pairs:
        row = options | {"sleep mode": result["sleep"], "mC per fix": 1000 * result["charge_per_fix_c"]}
        rows.append(row | {"95% margin": 1000 * result["charge_per_fix_margin_c"], "days": result["battery_days"]})
    print_table(rows, results[0]["basis"].capitalize())


@energy.command()
@click.option("--board", multiple=True, required=True, help=BOARD_HELP)
@_repeatable_option("--radio", "radio", click.Choice(["espnow", "ble", "wifi"]), "The radio.  [default: the site's]")
@_repeatable_option(
    "--interval",
    "interval_s",
    FiniteFloatRange(0.1, 3600),
    "The time between fixes, in seconds.  [default: the site's]",
)
@click.option(
    "--battery-mah", type=FiniteFloatRange(0, min_open=True), multiple=True, required=True, help="The battery capacity."
)
@_repeatable_option(
    "--anchors", "anchors", click.IntRange(3, 48), "The number of anchors.  [default: the site's, the model's, or 8]"
)
@_repeatable_option(
    "--supply",
    "supply",
    click.Choice(["chip", "devboard"]),
    "Use the currents of a bare chip or of a development board.  [default: the site's, or devboard]",
)
@_repeatable_option(
    "--sleep", "sleep", click.Choice(["auto", "light", "deep"]), "The sleep mode.  [default: the site's, or auto]"
)
@_repeatable_option(
    "--mode", "mode", click.Choice(["ping", "beacon"]), "The ESP-NOW scan mode.  [default: the site's, or ping]"
)
@_repeatable_option(
    "--still", "still_share", FiniteFloatRange(0, 1), "The fraction of time that the tag is stationary."
)
@_repeatable_option("--app-ms", "app_ms", FiniteFloatRange(0, 60_000), "The time that an app stays awake after a fix.")
@single_path_option("--app", "app_path", "Run this app on the simulated tag, and count its awake time.")
@_repeatable_option("--load-ma", "load_ma", LOAD_RANGE_MA, LOAD_HELP)
@_repeatable_option("--app-load-ma", "app_load_ma", LOAD_RANGE_MA, APP_LOAD_HELP)
@click.option("--motion-pin", is_flag=True, help="A motion sensor wakes the tag, so it sleeps longer while stationary.")
@single_path_option("--site", "site_path", "Use the anchors and settings of this site.")
@single_path_option("--model", "model_path", "The tag's model.  [default: one for the simulated building]")
@single_path_option("--doctor", "doctor_path", "Use the timings that `radiofix doctor` measured.")
@single_path_option("--calibrate", "capture_path", "Use the currents of a capture that has phase pins.")
@json_option
def estimate_command(
    site_path: Path | None,
    model_path: Path | None,
    app_path: Path | None,
    doctor_path: Path | None,
    capture_path: Path | None,
    motion_pin: bool,
    as_json: bool,
    **repeatable_options: tuple[Any, ...],
) -> None:
    """Model the energy per fix and the battery life. Repeat an option to compare its values."""
    site = load_site(site_path) if site_path else None
    values_by_field = {field: values for field, values in repeatable_options.items() if values}
    required_options = {"radio": "--radio", "interval_s": "--interval"}
    missing_options = [option for field, option in required_options.items() if field not in values_by_field]
    if not site and missing_options:
        raise click.UsageError(f"without --site, also give {' and '.join(missing_options)}")
    if site and "anchors" in values_by_field:
        raise click.UsageError("the site has its own anchors; leave out --anchors or --site")
    combinations = _expand_combinations(values_by_field)
    common_fields = site.model_dump(include={"radio", "interval_s", "supply", "sleep", "mode"}) if site else {}
    common_fields |= {
        "site": site,
        "motion_pin": motion_pin,
        "model": load_model(model_path) if model_path else None,
        "app": read_app(app_path) if app_path else None,
        "board_measurements": load_board_measurements(doctor_path) if doctor_path else None,
    }
    capture_metrics = analysis.CaptureAnalysis(capture_path, None).compute_metrics() if capture_path else None
    results = [estimate_battery_life(Usage(**common_fields | fields), capture_metrics) for fields in combinations]
    if len(results) == 1:
        _print_energy_metrics(results[0], as_json)
        return
    varied_fields = [field for field, values in values_by_field.items() if len(values) > 1]
    _print_comparison([{field: fields[field] for field in varied_fields} for fields in combinations], results, as_json)


COMMANDS = (energy,)
