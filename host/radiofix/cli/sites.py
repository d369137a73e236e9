"""Commands that create and change site.toml: init, edit, layout, plan, devices, rename and retire."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import click

from ..errors import RadiofixError
from .layout import layout
from .options import PATH, FiniteFloatRange, json_option, listen_option, port_option, site_option
from .output import print_table, require_confirmation
from .planning import plan
from .sessions import create_no_gateway_error, open_session
lazy from ..gateway.session import GatewaySession
lazy from ..integrations.devices.listeners import scan_nearby_devices
lazy from ..integrations.espresense.companion import convert_to_site_toml
lazy from ..integrations.espresense.source import list_nearby_devices, open_broker
lazy from ..integrations.home_assistant.client import HomeAssistantClient
lazy from ..integrations.home_assistant.site_sync import build_site_text
lazy from ..monitor.log_selection import rename_node_and_history
lazy from ..provisioning.gateways import may_be_only_gateway
lazy from ..simulator import planner
lazy from ..site import KEY_FILE, SITE_FILE, create_site, load_site, operations
lazy from ..site.site import ROOMS_FILE, Site
lazy from ..survey import rooms
lazy from ..web.editor import create_editor_server

log = logging.getLogger(__name__)
_LISTENER_RESPONSE_INTERVALS = 3  # a listening anchor needs this many polls of the host to get a request and answer it
_room_option = click.option("--room", "is_room", is_flag=True, help="Select the room, if a node has the same name.")


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.option(
    "--companion",
    "companion_path",
    type=PATH,
    help="Import floors, rooms and nodes from ESPresense Companion's config.yaml.",
)
@click.option(
    "--home-assistant",
    "home_assistant_url",
    metavar="URL",
    help="Import scanners, areas, floors and devices from Home Assistant. The token is in RADIOFIX_HA_TOKEN.",
)
def init(directory: Path, companion_path: Path | None, home_assistant_url: str | None) -> None:
    """Create a site: its site.toml and its encryption key."""
    if companion_path and home_assistant_url:
        raise RadiofixError("give only one of --companion and --home-assistant")
    if home_assistant_url:
        site = create_site(directory, build_site_text(HomeAssistantClient(home_assistant_url).fetch_layout()))
        area_count = len({anchor.area for anchor in site.anchors if anchor.area})
        click.echo(
            f"Created {site.path} (scanners: {len(site.anchors)}, their areas: {area_count}, "
            f"devices: {len(site.devices)})."
        )
    elif companion_path:
        site = create_site(directory, convert_to_site_toml(companion_path))
        click.echo(f"Created {site.path}, with {len(site.anchors)} anchors and {len(site.zones)} rooms.")
    else:
        create_site(directory)
        click.echo(f"Created {directory / SITE_FILE}; add your anchors and rooms. Keep {directory / KEY_FILE} secret.")


@click.command()
@listen_option
@site_option
def edit(listen: str, site_path: Path) -> None:
    """Edit rooms and anchor positions on a floor plan, in a browser."""
    create_editor_server(load_site(site_path), listen, planner.compute_floor_forecast).serve_until_interrupted()


def _scan_with_espresense(broker_url: str, duration_s: float) -> list[dict[str, Any]]:
    """Return a row for each device that ESPresense nodes report within `duration_s`."""
    with open_broker(broker_url) as broker:
        time.sleep(duration_s)
        if not broker.connection_count:
            raise RadiofixError("the broker did not answer")
        return list_nearby_devices(broker.pop_messages())


def _scan_with_listeners(site_path: Path, port: str | None, duration_s: float) -> list[dict[str, Any]]:
    """Return a row for each unlisted device that the site's listening anchors detect within `duration_s`."""
    site = load_site(site_path)
    if not site.listener_numbers:
        raise RadiofixError(f"no anchor in {site.path} has `listen = true`; set that, or give --espresense URL")
    with open_session(site, port) as session:
        if not isinstance(session, GatewaySession):
            raise RadiofixError("unlisted devices are never logged, so this needs the port; stop `radiofix monitor`")
        if not session.wait_for_gateway():
            raise create_no_gateway_error(session.port)
        return scan_nearby_devices(session, duration_s + _LISTENER_RESPONSE_INTERVALS * site.interval_s)


def _prompt_for_device_id(rows: list[dict[str, Any]]) -> str:
    """Prompt for one of the listed `rows`, and return its id. Raises RadiofixError if that is a rotating address."""
    row = rows[click.prompt("Which one", type=click.IntRange(1, len(rows)), err=True) - 1]
    if row.get("kind") == "rotating":
        raise RadiofixError("that address changes every few minutes; add the device by its key, with --irk")
    return str(row["id"])


@click.command()
@port_option
@click.option(
    "--espresense", "broker_url", metavar="URL", help="Use the ESPresense nodes on this MQTT broker as receivers."
)
@click.option(
    "--duration",
    "duration_s",
    type=FiniteFloatRange(0.1, 120),
    default=10.0,
    show_default=True,
    help="The scan duration, in seconds.",
)
@click.option("--add", "name", metavar="NAME", help="Add the device that you select to site.toml, under this name.")
@click.option("--id", "device_id", help="With --add: the device's id, instead of a scan.")
@click.option("--irk", "prompt_for_irk", is_flag=True, help="With --add: prompt for its identity resolving key (IRK).")
@json_option
@site_option
@click.argument("extra_arguments", nargs=-1, metavar="")
def devices(
    port: str | None,
    broker_url: str | None,
    duration_s: float,
    name: str | None,
    device_id: str | None,
    prompt_for_irk: bool,
    as_json: bool,
    site_path: Path,
    extra_arguments: tuple[str, ...],
) -> None:
    """List nearby BLE devices by RSSI, and add one to the site."""
    if extra_arguments:  # click's own message would print the argument, which may be a key
        raise click.UsageError("this command takes only options; --irk asks for the key, to keep it out of the history")
    if (device_id or prompt_for_irk) and not name:
        raise RadiofixError("--id and --irk need --add NAME")
    site = load_site(site_path) if name else None
    if prompt_for_irk:
        device_id = "irk:" + click.prompt("Paste the IRK", hide_input=True, err=True).strip().removeprefix("irk:")
    if not device_id:
        log.info("Scanning; hold your device close to an anchor")
        if broker_url:
            rows = _scan_with_espresense(broker_url, duration_s)
        else:
            rows = _scan_with_listeners(site_path, port, duration_s)
        if not rows:
            raise RadiofixError("no device was detected that the site does not list already")
        if as_json:
            click.echo(json.dumps(rows))
        else:
            print_table([{"": number} | row for number, row in enumerate(rows, 1)])
        device_id = _prompt_for_device_id(rows) if name else None
    if site and name and device_id:
        operations.add_device(site, name, device_id)
        hint = "; `radiofix deploy` updates the anchors" if site.listener_numbers else ""
        click.echo(f"{name} is added to {site.path}{hint}", err=True)


def _print_room_change(site: Site, description: str, zone_count: int, scan_count: int) -> None:
    click.echo(f"{description} (zones: {zone_count}, surveyed scans: {scan_count})")
    if scan_count and not site.has_scanners:  # `monitor --home-assistant` reloads the survey itself
        click.echo(f"Train on {ROOMS_FILE} again, to change the model too.", err=True)


@click.command()
@click.argument("old_name", metavar="OLD")
@click.argument("new_name", metavar="NEW")
@_room_option
@site_option
def rename(old_name: str, new_name: str, is_room: bool, site_path: Path) -> None:
    """Rename a tag, a device, an anchor or a room. A node's history and the models stay valid."""
    site = load_site(site_path)
    if is_room or not operations.has_node(site, old_name):
        _print_room_change(site, f"The room {old_name} is now {new_name}", *rooms.rename_room(site, old_name, new_name))
    else:
        rename_node_and_history(site, old_name, new_name)
        click.echo(f"{old_name} is now {new_name}")


@click.command()
@click.argument("name")
@_room_option
@click.option("--yes", is_flag=True, help="Retire the only gateway without confirmation.")
@site_option
def retire(name: str, is_room: bool, yes: bool, site_path: Path) -> None:
    """Remove a tag, a device, an anchor or a room. Its logged fixes stay."""
    site = load_site(site_path)
    if is_room or not operations.has_node(site, name):
        _print_room_change(site, f"The room {name} is removed", *rooms.remove_room(site, name))
        return
    if not yes and may_be_only_gateway(site, name):
        require_confirmation(f"No anchor but {name!r} is known to be a gateway, and fixes need one. Retire it?")
    previous_device_count = len(site.devices)
    operations.retire_node(site, name)
    needs_deploy = site.listener_numbers and len(site.devices) < previous_device_count
    hint = "; `radiofix deploy` removes it from the anchors" if needs_deploy else ""
    click.echo(f"{name} is retired, and is no longer logged or published{hint}")


COMMANDS = (init, edit, layout, plan, devices, rename, retire)
