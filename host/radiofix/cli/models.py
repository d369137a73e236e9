"""Commands that collect training data and produce models: survey, train, learn, heal, info and export."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import click

lazy from radiofix_codegen.generate import generate_program
lazy from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError
from ..io.readers.options import ReadOptions
from ..training import methods
from .options import (
    BOARD_HELP,
    PATH,
    FiniteFloatRange,
    anchors_option,
    filter_options,
    json_option,
    model_argument,
    port_option,
    read_options,
    site_option,
    web_options,
)
from .output import print_metrics
from .sessions import open_session
lazy from ..evaluation.accuracy import read_ground_truth
lazy from ..evaluation.quantisation import describe_quantisation
lazy from ..io.keyboard import start_stdin_reader
lazy from ..io.model_file import check_model_output, describe_model_file, load_model, save_model
lazy from ..io.readers.position_tables import read_points
lazy from ..monitor.history import format_iso_time
lazy from ..provisioning import c_header_file, model_bundle
lazy from ..site import SITE_FILE, Site, load_site
lazy from ..site.anchor_estimates import save_anchor_estimates
lazy from ..site.anchor_source import is_site_path, read_anchors
lazy from ..site.model_history import ModelHistory
lazy from ..site.site import ROOMS_FILE
lazy from ..survey.labels import Point
lazy from ..survey.survey_file import SurveyFile
lazy from ..survey.survey_guide import TerminalGuide
lazy from ..survey.surveyor import Surveyor, create_reference_grid
lazy from ..survey.walk_guide import GuidedWalk
lazy from ..training import pipeline
lazy from ..training.unsupervised import learn
lazy from ..training.unsupervised.result import LearningResult
lazy from ..web.survey_routes import SurveyPage, WalkPage

log = logging.getLogger(__name__)
_output_option = click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
_max_bytes_option = click.option(
    "--max-bytes", type=int, help="The size limit for the model's table and kernel together.  [default: 49152]"
)
_devices_option = click.option(
    "--devices", "for_devices", is_flag=True, help="Select the model for BLE devices, if tags use other anchors."
)


def _save_and_report(model: Model, output: Path) -> None:
    """Save `model`, and print its expected error or, for a room classifier, its number of rooms."""
    save_model(model, output)
    if model.is_room_classifier:
        click.echo(f"{output}: {len(model.rooms)} rooms")
    else:
        click.echo(f"{output}: expected error {model.calibration.error_m:.2f} m")


@click.command()
@port_option
@click.option("--tag", help="The tag that you carry.  [default: the only one]")
@click.option(
    "-o", "--output", type=PATH, help="The survey file to write or to resume.  [default: the site's survey.csv]"
)
@click.option(
    "--step",
    "step_m",
    type=FiniteFloatRange(0.1),
    default=2.0,
    show_default=True,
    help="The grid spacing of the reference points, in metres.",
)
@click.option(
    "--points", "points_path", type=PATH, help="A table of reference points (x, y and floor), instead of the grid."
)
@click.option(
    "--scans",
    "scan_count",
    type=click.IntRange(1, 10_000),
    default=20,
    show_default=True,
    help="The number of scans at each reference point.",
)
@click.option("--walk", is_flag=True, help="Record continuously while you walk from point to point.")
@click.option("--rooms", is_flag=True, help="Label the scans with room names instead of positions.")
@click.option("--redo", type=click.IntRange(1), metavar="POINT", help="Record the point with this number again.")
@web_options
@site_option
def survey(
    port: str | None,
    tag: str | None,
    output: Path | None,
    step_m: float,
    points_path: Path | None,
    scan_count: int,
    walk: bool,
    rooms: bool,
    redo: int | None,
    listen: str | None,
    site_path: Path,
) -> None:
    """Record RSSI fingerprints at reference points, or by room."""
    site = load_site(site_path)
    if walk + bool(redo) + bool(listen) > 1 or (rooms and (walk or redo)):
        raise RadiofixError("give only one of --walk, --web and --redo; and with --rooms, only --web")
    points: list[Point] = []
    if not rooms:
        points = (
            [Point(*row) for row in read_points(points_path)] if points_path else create_reference_grid(site, step_m)
        )
    with open_session(site, port, with_devices=True) as session:
        default_path = site.get_data_directory(session.is_simulated) / (ROOMS_FILE if rooms else "survey.csv")
        file = SurveyFile(output or default_path, site, session.is_simulated, rooms)
        if redo and (redo > len(points) or points[redo - 1] not in file.scan_counts):
            raise RadiofixError(f"{file.path} has no point {redo}; give the --step or --points that it was made with")
        with contextlib.suppress(KeyboardInterrupt), Surveyor(session, file, points, scan_count, tag) as surveyor:
            if listen:
                with SurveyPage(surveyor, listen) as page:
                    log.info("Tap where you stand on this page. Ctrl-C ends the survey.\n%s", page.server.url)
                    while True:
                        page.step()
            elif rooms:
                TerminalGuide(surveyor).survey_rooms()
            elif redo:
                TerminalGuide(surveyor).repeat_recording(points[redo - 1])
            elif walk:
                TerminalGuide(surveyor).survey_walk()
            else:
                TerminalGuide(surveyor).survey_points()
    noun = "location" if len(file.scan_counts) == 1 else "locations"
    click.echo(f"{file.path}: {file.scan_counts.total():,} scans at {len(file.scan_counts):,} {noun}")


def _parse_layer_widths(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    widths = text.split(",")
    if not all(width.strip().isdecimal() for width in widths):
        raise click.BadParameter("give the width of each hidden layer, as in 32,16.")
    return tuple(map(int, widths))


@click.command()
@click.argument("survey_path", metavar="[SURVEY]", type=PATH, required=False)
@anchors_option
@click.option(
    "--method",
    type=click.Choice(methods.list_method_names()),
    default="auto",
    show_default=True,
    help="The positioning method.",
)
@_max_bytes_option
@click.option("--max-table-bytes", type=int, help="For auto: the size limit for the table alone, as for BLE on a C3.")
@_output_option
@click.option(
    "--spread",
    "spread_db",
    type=FiniteFloatRange(0.1, 1000),
    help="For grnn, tcgrnn and rbfn: the kernel bandwidth, in dB.",
)
@click.option("--centres", type=int, help="For rbfn: the number of radial basis functions.")
@click.option("--layers", callback=_parse_layer_widths, metavar="N,N", help="For mlp: the width of each hidden layer.")
@click.option("--seed", type=int, help="The random seed.")
@filter_options
@read_options
def train(
    survey_path: Path | None,
    anchors_path: Path | None,
    method: str,
    max_bytes: int | None,
    output: Path,
    options: ReadOptions,
    **settings: Any,
) -> None:
    """Fit a model to a survey of positions or of rooms."""
    check_model_output(output)
    if survey_path:
        model = pipeline.train(survey_path, anchors_path, method, max_bytes, options=options, **settings)
    elif anchors_path and method == "auto" and all(value is None for value in settings.values()):
        model = learn.learn((), anchors_path, max_bytes=max_bytes, options=options)
    else:
        raise RadiofixError("name a survey; only the default method and settings can start from --anchors alone")
    _save_and_report(model, output)


@click.command()
@click.argument("scan_paths", metavar="[SCANS]...", type=PATH, nargs=-1)
@anchors_option
@click.option("--model", "model_path", type=PATH, help="A model to refine.")
@_output_option
@_devices_option
@_max_bytes_option
@port_option
@web_options
@site_option
@read_options
def learn_command(
    scan_paths: tuple[Path, ...],
    anchors_path: Path | None,
    model_path: Path | None,
    output: Path,
    for_devices: bool,
    max_bytes: int | None,
    port: str | None,
    listen: str | None,
    site_path: Path,
    options: ReadOptions,
) -> None:
    """Fit or refine a model from scans with few or no positions. SCANS are tables or logs; none guides a walk."""

    def select_site(site: Site) -> Site:
        return site.to_device_site() if for_devices else site

    check_model_output(output)
    model = load_model(model_path) if model_path else None
    if not scan_paths and not anchors_path:
        site = load_site(site_path)
        with open_session(site, port, with_devices=True) as session:
            walk = GuidedWalk(session, select_site(site).get_measured_anchors(), model, max_bytes)
            _store_estimates(site, _learn_from_walk(walk, listen, output))
        return
    anchors = read_anchors(anchors_path, options) if anchors_path else None
    anchors_site = load_site(anchors_path) if anchors_path and is_site_path(anchors_path) else None
    if not anchors and (site_path.is_file() or (site_path / SITE_FILE).exists()):
        site = select_site(load_site(site_path))
        if not model or site.anchor_names & set(model.anchors):  # otherwise the model is of another site
            anchors = site.get_measured_anchors()
            anchors_site = site
    result = learn.learn_from_sources(scan_paths, anchors, model, max_bytes, options)
    learn.log_result(result, bool(scan_paths))
    _save_and_report(result.model, output)
    if anchors_site:
        _store_estimates(anchors_site, result)


def _store_estimates(site: Site, result: LearningResult) -> None:
    """Save the anchor positions that `result` estimated, for the site editor."""
    if result.anchor_estimates is not None:
        save_anchor_estimates(site, result.model.anchors, result.anchor_estimates)
    if result.anchor_estimates:
        log.info("`radiofix edit` shows the estimated positions, for you to accept or drag.")


def _learn_from_walk(walk: GuidedWalk, listen: str | None, output: Path) -> LearningResult:
    """Run `walk` until it has covered the site or the user ends it. Save its model to `output`, and return it."""
    input_lines = start_stdin_reader()
    with WalkPage(walk, listen) if listen else contextlib.nullcontext() as page:
        log.info("Enter ends the walk.%s", f" Follow it on your phone at {page.server.url}" if page else "")
        with page.report_outcome() if page else contextlib.nullcontext(list[str]()) as outcome_lines:
            with contextlib.suppress(KeyboardInterrupt):
                while not walk.is_coverage_sufficient and not (page and page.is_finish_requested):
                    if input_lines.qsize() and input_lines.get() is not None:
                        break
                    fixes = walk.step()
                    if page:
                        page.show_progress(fixes)
            if page:
                page.show_learning()
            result = walk.finish()
            learn.log_result(result, True)
            _save_and_report(result.model, output)
            error_m = result.model.calibration.error_m
            outcome_lines.append(f"The model is saved as {output}. Its expected error is {error_m:.2f} m.")
    return result


@click.command()
@click.option("--undo", is_flag=True, help="Restore the model from before the last change.")
@click.option("--simulated", is_flag=True, help="Select the models of `radiofix sim`.")
@_devices_option
@site_option
def heal(undo: bool, simulated: bool, for_devices: bool, site_path: Path) -> None:
    """List the model's deployments and recalibrations, or undo one."""
    history = ModelHistory(load_site(site_path).get_data_directory(simulated), for_devices)
    if undo:
        change = history.undo_latest_change()
        click.echo(f"Undone: {change.what}. `radiofix monitor` sends the earlier model to the tags.")
        return
    changes = history.read_changes()
    for change in changes:
        description = f"{change.what} (undone)" if change.undone else change.what
        click.echo(f"{format_iso_time(change.t)}  {history.get_model_path(change)}  by {change.by}: {description}")
    if not changes:
        click.echo("No model has been deployed yet.", err=True)


@click.command()
@click.argument("path", metavar="FILE", type=PATH)
@click.option("--source", is_flag=True, help="Print the source code of a model's generated kernel.")
@json_option
def info(path: Path, source: bool, as_json: bool) -> None:
    """Validate and describe a model or an exported table."""
    if source:
        click.echo(generate_program(load_model(path)).source, nl=False)
    else:
        print_metrics(describe_model_file(path), as_json)


@click.command()
@model_argument
@click.option("--board", help=f"For a MicroPython package: {BOARD_HELP}")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["micropython", "c"]),
    default="micropython",
    show_default=True,
    help="A package for mip, or the C99 header radiofix_model.h, which suits any board.",
)
@click.option("-o", "--output", "directory", type=PATH, required=True, help="The directory to write.")
@click.option(
    "--scans",
    "scans_path",
    type=PATH,
    help="Compare floating and fixed point on these scans, which have positions.  [default: the model's survey]",
)
@read_options
def export(
    model_path: Path,
    board: str | None,
    output_format: str,
    directory: Path,
    scans_path: Path | None,
    options: ReadOptions,
) -> None:
    """Write a model and its runtime as a MicroPython package or a C header."""
    if output_format == "micropython" and not board:
        raise RadiofixError(f"a MicroPython package needs --board: {BOARD_HELP.removesuffix('.')}")
    model = load_model(model_path)
    scans = read_ground_truth(model, scans_path, options) if scans_path else None
    quantisation_summary = describe_quantisation(model, scans)
    if board and output_format == "micropython":
        bundle = model_bundle.export(model, board, directory)
        click.echo(f"{directory / 'model.bin'}: {len(bundle.table):,} bytes")
        click.echo(f"{directory / 'kernel.mpy'}: {len(bundle.kernel):,} bytes")
        next_step = f"Install it with: mpremote mip install {directory / 'package.json'}"
    else:
        click.echo(c_header_file.export_c(model, directory))
        next_step = "Include it in one source file. Its first lines show the calls."
    if quantisation_summary:
        click.echo(quantisation_summary)
    click.echo(next_step, err=True)


COMMANDS = (survey, train, learn_command, heal, info, export)
