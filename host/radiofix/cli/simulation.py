"""Commands that run the firmware in a simulated building: demo and sim."""

import contextlib
import logging
from pathlib import Path
lazy import asyncio

import click

from .options import (
    APP_LOAD_HELP,
    BOARD_HELP,
    LOAD_HELP,
    LOAD_RANGE_MA,
    PATH,
    FiniteFloatRange,
    json_option,
    site_option,
    web_options,
)
from .output import print_metrics
lazy from ..energy.battery_model import ExtraLoad
lazy from ..evaluation.plots import check_figure_output
lazy from ..io.keyboard import start_stdin_reader
lazy from ..io.model_file import load_model
lazy from ..log.fix_log import LOG_FILE
lazy from ..monitor.loop import Monitor
lazy from ..simulator import demo, scenarios, serve, true_positions
lazy from ..simulator.virtual_site import VirtualSite
lazy from ..site import load_site
lazy from ..web.maps import serve_live_map

log = logging.getLogger(__name__)
# By default the demo runs for this many fixes, within a time limit, but never for fewer than the minimum.
_DEMO_FIX_COUNT = 60
_MAX_DEMO_DURATION_S = 300
_MIN_DEMO_FIX_COUNT = 3


@click.command()
@click.option(
    "--tags", "tag_count", type=click.IntRange(1, 200), default=1, show_default=True, help="The number of tags."
)
@click.option(
    "--anchors", "anchor_count", type=click.IntRange(3, 48), default=8, show_default=True, help="The number of anchors."
)
@click.option(
    "--mode",
    type=click.Choice(["ping", "beacon"]),
    default="ping",
    show_default=True,
    help="Whether tags request replies from the anchors, or receive periodic beacons.",
)
@click.option(
    "--interval",
    "interval_s",
    type=FiniteFloatRange(0.1, 600),
    default=1.0,
    show_default=True,
    help="The time between fixes, in seconds.",
)
@click.option(
    "--duration",
    "duration_s",
    type=FiniteFloatRange(1, 86_400),
    help="The simulated time, in seconds.  [default: 60 intervals, or fewer long ones]",
)
@click.option(
    "--picture", "plot_path", type=PATH, default="radiofix-demo.png", show_default=True, help="The plot to write."
)
@click.option("--robot", is_flag=True, help="Add a robot with wheel encoders, which carries the first tag.")
@json_option
@web_options
def demo_command(
    tag_count: int,
    anchor_count: int,
    mode: str,
    interval_s: float,
    duration_s: float | None,
    plot_path: Path,
    robot: bool,
    as_json: bool,
    listen: str | None,
) -> None:
    """Survey a simulated office, train a model, and track tags."""
    check_figure_output(plot_path)
    site = scenarios.create_office_site(
        anchor_count, tag_count, mode=mode, interval_s=interval_s, still_interval_s=interval_s
    )
    if robot:
        site = demo.add_robot_to_site(site)
    with (
        demo.start_demo_site(site, use_current_date=bool(listen)) as (virtual_site, session),
        contextlib.ExitStack() as stack,
    ):
        if listen:
            monitor = Monitor(session)
            with contextlib.suppress(KeyboardInterrupt):
                update_map = serve_live_map(stack, monitor, listen, "simulated")
                monitor.run([update_map, demo.create_real_time_throttle(virtual_site)], duration_s)
            return
        max_duration_s = max(_MAX_DEMO_DURATION_S, _MIN_DEMO_FIX_COUNT * interval_s)
        duration_s = duration_s or min(_DEMO_FIX_COUNT * interval_s, max_duration_s)
        metrics, trajectory = demo.measure_tracking(virtual_site, session, duration_s)
    demo.plot_trajectory(site, trajectory, plot_path)
    print_metrics(metrics | {"picture": str(plot_path)}, as_json)


def _simulate_receivers(site_path: Path, as_proxies: bool) -> None:
    site = load_site(site_path)
    with contextlib.suppress(KeyboardInterrupt), VirtualSite(site, site.load_key()) as virtual_site:
        log.info(serve.CONTROLS_HELP)
        asyncio.run(serve.serve_receivers(virtual_site, as_proxies, start_stdin_reader(), click.echo))


@click.command()
@click.option("--tags", "min_tag_count", type=click.IntRange(1, 200), default=1, help="The minimum number of tags.")
@click.option("--model", "model_path", type=PATH, help="The tags' model.  [default: one for the simulated building]")
@click.option("--blank", is_flag=True, help="Start boards that have only MicroPython, to try `flash`.")
@click.option("--meter", is_flag=True, help="Add a meter node in the first tag's supply, to try `energy measure`.")
@click.option("--load-ma", type=LOAD_RANGE_MA, default=0.0, help=f"With --meter: {LOAD_HELP.lower()}")
@click.option("--app-load-ma", type=LOAD_RANGE_MA, default=0.0, help=f"With --meter: {APP_LOAD_HELP.lower()}")
@click.option("--board", default="esp32c3", show_default=True, help=BOARD_HELP)
@click.option(
    "--home-assistant",
    "receiver_kind",
    flag_value="home-assistant",
    help="Simulate the anchors as Home Assistant's Bluetooth proxies, and print the URL.",
)
@click.option(
    "--espresense",
    "receiver_kind",
    flag_value="espresense",
    help="Simulate the anchors that have no number as ESPresense nodes, and print the broker's URL.",
)
@click.option("--score", is_flag=True, help="Start nothing, and print the logged fixes' errors in the last run.")
@json_option
@site_option
def sim(
    min_tag_count: int,
    model_path: Path | None,
    blank: bool,
    meter: bool,
    load_ma: float,
    app_load_ma: float,
    board: str,
    receiver_kind: str | None,
    score: bool,
    as_json: bool,
    site_path: Path,
) -> None:
    """Simulate the site's devices, and its boards with virtual serial ports."""
    if as_json and not score:
        raise click.UsageError("give --score with --json")
    if score:
        directory = load_site(site_path).get_data_directory(simulated=True)
        metrics = true_positions.score_log(directory / LOG_FILE, directory / true_positions.TRUE_POSITIONS_FILE)
        print_metrics(metrics, as_json)
        return
    if (load_ma or app_load_ma) and not meter:
        raise click.UsageError("give --meter with --load-ma or --app-load-ma")
    if receiver_kind:
        if blank or meter or model_path:
            raise click.UsageError(f"--{receiver_kind} simulates no boards, so it takes no --blank, --meter or --model")
        _simulate_receivers(site_path, as_proxies=receiver_kind == "home-assistant")
        return
    site = serve.limit_tag_count(serve.ensure_tag_count(load_site(site_path), min_tag_count))
    serve.raise_open_file_limit()
    if meter:
        site = site.model_copy(update={"phase_pins": True})
    model = load_model(model_path) if model_path else None
    with contextlib.suppress(KeyboardInterrupt), VirtualSite(site, site.load_key(), board=board) as virtual_site:
        serve.populate_site(virtual_site, model, blank)
        if meter:
            virtual_site.add_meter(site.tags[0].name, ExtraLoad(load_ma, app_load_ma))
        truth_path = site.get_data_directory(simulated=True) / true_positions.TRUE_POSITIONS_FILE
        with serve.open_terminals(virtual_site) as terminals, truth_path.open("w") as truth_file:
            true_positions.PositionRecorder(virtual_site, truth_file).record_periodically()
            for name, (port, _) in terminals.items():
                click.echo(f"{port}\t{virtual_site.roles.get(name, 'blank')}\t{name}")
            log.info(serve.CONTROLS_HELP)
            serve.run_in_real_time(virtual_site, terminals, start_stdin_reader())


COMMANDS = (demo_command, sim)
