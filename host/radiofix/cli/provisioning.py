"""Commands that install, update and diagnose boards: flash, deploy and doctor."""

import contextlib
import json
import logging
import time
from pathlib import Path

import click

from ..errors import RadiofixError
from .options import PATH, FiniteFloatRange, json_option, port_option, single_path_option, site_option
from .output import print_table, require_confirmation
from .sessions import choose_port, create_no_gateway_error, open_session
lazy from ..energy.board_measurements import MAGIC
lazy from ..gateway import ports
lazy from ..io.files import check_output_path, write_atomically
lazy from ..io.model_file import load_model
lazy from ..provisioning import deploy, flash
lazy from ..provisioning.app_reader import read_app
lazy from ..provisioning.diagnostics import measure_tag
lazy from ..simulator.assumptions import compare_with_assumptions
lazy from ..site import load_site
lazy from ..site.model_compatibility import check_model_compatibility
lazy from ..site.model_history import ModelHistory

log = logging.getLogger(__name__)
_PORT_POLL_INTERVAL_S = 0.3
_USB_REATTACH_S = 3  # a native USB port reappears after the reset, and must not count as a new board
_MAX_MAGIC_OFFSET = 200  # in a file of `radiofix doctor`
_app_option = single_path_option(
    "--app",
    "app_path",
    "A MicroPython program for tags: a file, or a directory with main.py. An empty file removes it.",
    hint="a tag runs one app, so put its files in a directory with a main.py, and give that",
)


def _wait_for_new_port() -> str:
    """Wait until exactly one port is newly attached, and return it."""
    known_ports = set(ports.list_attached_ports())
    log.info("Plug in the next board. Ctrl-C ends the batch.")
    while len(new_ports := ports.list_attached_ports().keys() - known_ports) != 1:
        if new_ports:
            log.info("Several boards were attached at once; plug them in one at a time.")
        known_ports = set(ports.list_attached_ports())
        time.sleep(_PORT_POLL_INTERVAL_S)
    return new_ports.pop()


@click.command()
@port_option
@click.option(
    "--role", type=click.Choice(["anchor", "gateway", "tag", "meter"]), required=True, help="The node's role."
)
@click.option("--name", help="The node's name in site.toml.  [default: the next that has no board]")
@click.option("--model", "model_path", type=PATH, help="A tag's model.  [default: its current one, or the site's]")
@_app_option
@click.option(
    "--firmware",
    "image_path",
    type=PATH,
    help="A MicroPython image (.bin) to install.  [default: the official one, if needed]",
)
@click.option("--batch", is_flag=True, help="Flash each board as it is plugged in.")
@click.option("--yes", is_flag=True, help="Erase other files and replace boards without confirmation.")
@site_option
def flash_command(
    port: str | None,
    role: str,
    name: str | None,
    model_path: Path | None,
    app_path: Path | None,
    image_path: Path | None,
    batch: bool,
    yes: bool,
    site_path: Path,
) -> None:
    """Install the firmware on a board over USB, and test it."""
    site = load_site(site_path)
    model = load_model(model_path) if model_path else None
    app = read_app(app_path) if app_path else None
    request = flash.FlashRequest(role, name, model, image_path, app, batch)
    confirm = (lambda _question: None) if yes else require_confirmation
    if not batch:
        click.echo(flash.flash_board(site, choose_port(port), request, confirm))
        return
    if name or port:
        raise RadiofixError("--batch finds and names each board itself; leave out --port and --name")
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            port = _wait_for_new_port()
            try:
                click.echo(flash.flash_board(site, port, request, confirm))
            except RadiofixError as error:
                log.error("%s", error)
            time.sleep(_USB_REATTACH_S)


def _print_deploy_results(results: dict[str, str]) -> None:
    """Print each node's result, and raise RadiofixError if any is a failure."""
    click.echo("\n".join(f"{name}: {result}" for name, result in results.items()))
    failures = [f"{name}: {result}" for name, result in results.items() if result not in deploy.NON_FAILURES]
    if failures:
        raise RadiofixError(f"{len(failures)} of {len(results)} nodes were not updated; {failures[0]}")


@click.command()
@click.argument("model_path", metavar="[MODEL]", type=PATH, required=False)
@port_option
@click.option(
    "--over",
    "transport",
    type=click.Choice(["auto", "radio", "serial"]),
    default="auto",
    help="The transport.  [default: auto, which is radio if a gateway answers]",
)
@click.option("--to", "node_names", multiple=True, help="Update only this node, by radio.  [default: all]")
@click.option("--wait", "timeout_s", type=FiniteFloatRange(1), help="The timeout without progress, in seconds.")
@_app_option
@site_option
def deploy_command(
    model_path: Path | None,
    app_path: Path | None,
    port: str | None,
    transport: str,
    node_names: tuple[str, ...],
    timeout_s: float | None,
    site_path: Path,
) -> None:
    """Update the nodes' firmware, settings, model and app."""
    site = load_site(site_path)
    model = load_model(model_path) if model_path else None
    app = read_app(app_path) if app_path else None
    results = None
    if transport != "serial":
        with open_session(site, port) as session:
            port = session.port
            simulated = session.is_simulated
            if model:
                check_model_compatibility(site, model, simulated)
            if session.wait_for_gateway():
                results = deploy.deploy_over_radio(session, model, list(node_names), timeout_s, app)
            elif transport == "radio" or node_names or not port:
                raise create_no_gateway_error(port)
    if results is None:
        port = choose_port(port)
        simulated = ports.is_simulated(port, site)
        if model and transport == "serial":
            check_model_compatibility(site, model, simulated)
        results = deploy.deploy_over_serial(site, model, port, app)
    has_any_succeeded = bool({deploy.UPDATED, deploy.UP_TO_DATE} & set(results.values()))
    if model and model_path and has_any_succeeded and not node_names:
        ModelHistory(site.get_data_directory(simulated)).add_model(model, f"deployed {model_path.name}")
    _print_deploy_results(results)


@click.command()
@port_option
@click.option(
    "-o", "--output", type=PATH, default="radiofix-doctor.json", show_default=True, help="The measurements to write."
)
@json_option
@site_option
def doctor(port: str | None, output: Path, as_json: bool, site_path: Path) -> None:
    """Measure a tag's timing and memory against the assumed values. A powered anchor must be in range."""
    site = load_site(site_path)
    check_output_path(output, MAGIC.encode(), "a file of `radiofix doctor`", _MAX_MAGIC_OFFSET)
    port = choose_port(port)
    log.info("This takes half a minute, and the tag restarts twice")
    measurements, problems = measure_tag(site, port)
    write_atomically(output, measurements.model_dump_json(indent=1).encode())
    if as_json:
        click.echo(json.dumps(measurements.model_dump() | {"problems": problems}))
        return
    subject = "A simulated tag" if measurements.simulated else "A tag"
    print_table(compare_with_assumptions(measurements), f"{subject} on {measurements.board}")
    click.echo("\n".join(problems) or "No problem was found.")
    click.echo(f"`radiofix energy estimate --doctor {output}` uses these times.")


COMMANDS = (flash_command, deploy_command, doctor)
