"""Commands for a running site: monitor and status."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click
lazy from rich.console import Group
lazy from rich.filesize import decimal as format_size
lazy from rich.live import Live

from ..errors import RadiofixError
from ..gateway.node_states import NODE_STATES
from .options import PATH, FiniteFloatRange, fixed_port_web_options, json_option, port_option, site_option
from .output import build_table, print_table
from .sessions import check_has_boards, choose_port, create_no_gateway_error, open_gateway_session, open_session
lazy from ..integrations.device_setup import attach_devices, lock_log
lazy from ..integrations.espresense.source import open_broker
lazy from ..integrations.espresense.topics import SIMULATED_URL_PREFIX
lazy from ..integrations.home_assistant.client import HomeAssistantClient
lazy from ..integrations.mqtt.connect import connect
lazy from ..log.records import Event, Fix
lazy from ..log.usage import DiskUsage, measure_usage
lazy from ..monitor import node_overview
lazy from ..monitor.history import format_iso_time
lazy from ..monitor.loop import Listener, Monitor
lazy from ..monitor.recalibration import Recalibrator
lazy from ..site import load_site
lazy from ..web.maps import serve_live_map

_LIVE_COLUMNS = ("name", "role", "state", "seen_s_ago", "via", "link_dbm", "problem")
_MAX_LISTED_NODES = 60  # on a larger site, `status` lists only problems by default
_REDRAW_COST_IN_SNAPSHOTS = 4  # a redraw also builds every node's status row
_MAX_LIVE_ROWS = 30  # in each table of the terminal display
_NODE_COLUMNS = ("name", "role", "state", "zone", "seen_s_ago", "version", "model", "reset")
_APP_COLUMNS = ("name", "app", "app_version", "app_id")
_LINK_COLUMNS = ("name", "via", "link_dbm", "dropped", "rejected", "lost", "gaps")
_TOPIC_PREFIX_PATTERN = r"[^#+$/\0][^#+\0]*"  # no wildcard, and not one of the broker's own $ topics


def _select_columns(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> list[dict[str, object]]:
    return [{column: row[column] for column in columns} for row in rows]


def _create_json_printer(monitor: Monitor) -> Listener:
    """Return a listener that prints a line of JSON for each fix, zone event and health event."""

    def print_lines(fixes: list[Fix], events: list[Event]) -> None:
        for fix in fixes:
            click.echo(json.dumps({"event": "fix"} | fix.to_summary() | {"scan": fix.scan}))
        for event in (*events, *monitor.health_events):
            click.echo(json.dumps(vars(event)))

    return print_lines


def _create_journal_printer(monitor: Monitor) -> Listener:
    """Return a listener that prints a line for each event, and for each change in an anchor's state."""
    previous_states: dict[str, str] = {}

    def print_lines(_fixes: list[Fix], events: list[Event]) -> None:
        for event in events:
            click.echo(f"{format_iso_time(event.t)} {event.tag} {event.event} {event.zone or ''}".strip())
        for health_event in monitor.health_events:
            fields = (format_iso_time(health_event.t), health_event.name, health_event.event, health_event.detail)
            click.echo(" ".join(" ".join(fields).split()))  # an app's error may have several lines
        for name, state in monitor.session.health.get_anchor_states().items():
            if state not in (previous_states.get(name, "unknown"), "dead"):  # which has a health event
                click.echo(f"{format_iso_time(monitor.session.clock.wall_time())} {name} is {state}")
            previous_states[name] = state

    return print_lines


def _create_terminal_display(stack: contextlib.ExitStack, monitor: Monitor) -> Listener:
    """Return a listener that redraws the tags, the anchors and any node with a problem, until `stack` closes."""
    session = monitor.session
    display = stack.enter_context(Live(auto_refresh=False))
    next_redraw_s = -math.inf

    def redraw(*_: object) -> None:
        nonlocal next_redraw_s
        if session.clock.time() < next_redraw_s:
            return
        next_redraw_s = session.clock.time() + _REDRAW_COST_IN_SNAPSHOTS * monitor.site_state.refresh_interval_s
        anchor_names = {anchor.name for anchor in session.site.anchors}
        node_rows = [row for row in session.health.get_status_rows() if row["problem"] or row["name"] in anchor_names]
        tag_rows = monitor.site_state.get_tag_rows(session.clock.time())
        title = "Tags" if session.is_connected else "No gateway answers"
        if len(tag_rows) > _MAX_LIVE_ROWS:
            title += f" (the first {_MAX_LIVE_ROWS} of {len(tag_rows):,}, problems first)"
            tag_rows.sort(key=lambda row: row["status"] in ("ok", "coasting"))
        node_title = node_overview.describe_states(node_rows) if len(node_rows) > _MAX_LIVE_ROWS else None
        node_rows = _select_columns(node_overview.sort_problems_first(node_rows)[:_MAX_LIVE_ROWS], _LIVE_COLUMNS)
        tables = build_table(tag_rows[:_MAX_LIVE_ROWS], title), build_table(node_rows, node_title)
        display.update(Group(*tables), refresh=True)

    return redraw


@click.command()
@click.option(
    "--port",
    "ports",
    multiple=True,
    help="A gateway's serial port; repeat for several.  [default: the only attached board]",
)
@click.option("--log", "log_path", type=PATH, help="The log to append to.  [default: the site's fixes.db]")
@click.option("--duration", "duration_s", type=FiniteFloatRange(0.1), help="Stop after this many seconds.")
@json_option
@fixed_port_web_options
@click.option(
    "--mqtt", "mqtt_url", metavar="URL", help="Publish to mqtt://[USER[:PASSWORD]@]HOST[:PORT], or to mqtts:// for TLS."
)
@click.option("--mqtt-ca", "ca_path", type=PATH, help="The CA certificate for verifying the broker.")
@click.option(
    "--mqtt-interval",
    "publish_interval_s",
    type=FiniteFloatRange(0),
    default=10.0,
    show_default=True,
    help="The time between a tag's state messages, in seconds.",
)
@click.option(
    "--discovery-prefix", default="homeassistant", show_default=True, help="Home Assistant's MQTT discovery prefix."
)
@click.option(
    "--espresense", "espresense_url", metavar="URL", help="Receive the devices' RSSI from ESPresense on this broker."
)
@click.option(
    "--home-assistant",
    "home_assistant_url",
    metavar="URL",
    help="Use Home Assistant's Bluetooth proxies, and set its room sensors. The token is in RADIOFIX_HA_TOKEN.",
)
@click.option(
    "--model", "model_path", type=PATH, help="The model for locating devices.  [default: the site's, or an initial one]"
)
@click.option("--feed", "bridge_role", flag_value="feed", help="Forward fixes over MQTT to a monitor that has --join.")
@click.option("--join", "bridge_role", flag_value="join", help="Also receive the fixes of monitors that have --feed.")
@site_option
def monitor_command(
    ports: tuple[str, ...],
    log_path: Path | None,
    duration_s: float | None,
    as_json: bool,
    listen: str | None,
    mqtt_url: str | None,
    ca_path: Path | None,
    publish_interval_s: float,
    discovery_prefix: str,
    espresense_url: str | None,
    home_assistant_url: str | None,
    model_path: Path | None,
    bridge_role: str | None,
    site_path: Path,
) -> None:
    """Log every fix, show it live, and publish it over MQTT."""
    site = load_site(site_path)
    has_device_receivers = bool(espresense_url or home_assistant_url or site.listener_numbers)
    if bridge_role and not mqtt_url:
        raise RadiofixError(f"--{bridge_role} needs --mqtt URL")
    if model_path and not has_device_receivers:
        raise RadiofixError("--model is for devices; tags get theirs from `radiofix deploy`")
    if not re.fullmatch(_TOPIC_PREFIX_PATTERN, discovery_prefix):
        raise RadiofixError("--discovery-prefix must be the start of a topic, with no wildcard")
    needs_gateway = bridge_role != "join" and not espresense_url and not home_assistant_url
    if needs_gateway and not ports:
        check_has_boards(site)
    if home_assistant_url and not site.has_scanners:
        raise RadiofixError(f"{site.path} has no scanner; create a site with `radiofix init DIR --home-assistant URL`")
    home_assistant = HomeAssistantClient(home_assistant_url) if home_assistant_url else None
    port_names = [choose_port(None)] if needs_gateway and not ports else list(ports)
    simulated_flags = [espresense_url.startswith(SIMULATED_URL_PREFIX)] if espresense_url else []
    simulated_flags += [site.has_simulated_scanners] if home_assistant else []
    with contextlib.ExitStack() as stack:
        monitor = Monitor(stack.enter_context(open_gateway_session(site, port_names, log_path, simulated_flags)))
        broker = None
        if espresense_url:
            stack.enter_context(lock_log(monitor.session.log.path))
            broker = open_broker(espresense_url, ca_path if espresense_url.startswith("mqtts:") else None)
        if home_assistant:
            stack.enter_context(lock_log(monitor.session.log.path, "home-assistant"))
        recalibrator = Recalibrator(monitor.session)
        listeners: list[Listener] = [recalibrator]
        if has_device_receivers:
            listeners += attach_devices(monitor, recalibrator, model_path, broker, home_assistant)
        if broker:
            stack.enter_context(broker)
        if home_assistant:
            stack.enter_context(home_assistant)
        if listen:
            listeners.append(serve_live_map(stack, monitor, listen))
        if mqtt_url:
            connection = connect(monitor, mqtt_url, ca_path, publish_interval_s, bridge_role, discovery_prefix)
            listeners += stack.enter_context(connection)
        if as_json:
            listeners.append(_create_json_printer(monitor))
        elif sys.stdout.isatty():
            listeners.append(_create_terminal_display(stack, monitor))
        else:
            listeners.append(_create_journal_printer(monitor))
        monitor.run(listeners, duration_s)


def _describe_usage(usage: DiskUsage, keep_fixes_days: float | None) -> str:
    """Return one line on the log's size, growth, retention and free disk space."""
    parts = [f"Log: {format_size(usage.size_bytes)}, {usage.fix_count:,} fixes"]
    if usage.growth_bytes_per_day is not None:
        parts.append(f"grows by {format_size(round(usage.growth_bytes_per_day))} a day")
    parts.append(f"keeps fixes for {keep_fixes_days:g} days" if keep_fixes_days else "keeps every fix")
    parts.append(f"{format_size(usage.free_bytes)} free on its disk")
    return "; ".join(parts)


def _print_nodes(rows: Sequence[node_overview.Row], lists_all: bool) -> None:
    """Print the nodes with problems first. Of too many, print only the first problems, unless `lists_all`."""
    listed_rows = node_overview.sort_problems_first(rows)
    if len(rows) > _MAX_LISTED_NODES and not lists_all:
        listed_rows = list(filter(node_overview.has_problem, listed_rows))[:_MAX_LISTED_NODES]
    if listed_rows:
        print_table(_select_columns(listed_rows, _NODE_COLUMNS))
        print_table(_select_columns(listed_rows, _LINK_COLUMNS))
    if app_rows := [row for row in listed_rows if row["app"]]:
        print_table(_select_columns(app_rows, _APP_COLUMNS))
    for row in listed_rows:
        if row["problem"]:
            click.echo(f"{row['name']}: {row['problem']}")
    if len(listed_rows) < len(rows):
        click.echo(f"{node_overview.describe_states(rows)}. --search, --zone, --state or --all lists more.")
    elif not rows:
        click.echo("No node matches.")


@click.command()
@port_option
@click.option("--wait", "timeout_s", type=FiniteFloatRange(0), help="The timeout for the nodes' replies, in seconds.")
@click.option("--accept", is_flag=True, help="Make the current RSSI between anchors the baseline; clears `moved?`.")
@click.option("--search", default="", metavar="TEXT", help="Only the nodes whose name contains this.")
@click.option("--zone", metavar="NAME", help="Only the nodes in this zone.")
@click.option("--state", "states", type=click.Choice(NODE_STATES), multiple=True, help="Only the nodes in this state.")
@click.option("--all", "lists_all", is_flag=True, help=f"List every node, also if there are over {_MAX_LISTED_NODES}.")
@json_option
@site_option
def status(
    port: str | None,
    timeout_s: float | None,
    accept: bool,
    search: str,
    zone: str | None,
    states: tuple[str, ...],
    lists_all: bool,
    as_json: bool,
    site_path: Path,
) -> None:
    """Show each node's health and link, and the log's size."""
    with open_session(load_site(site_path), port) as session:
        if zone is not None:
            node_overview.check_zone(session, zone)
        if accept and not session.port:
            raise RadiofixError("--accept needs the gateway's port; stop `radiofix monitor` first")
        if not session.wait_for_gateway():
            raise create_no_gateway_error(session.port)
        if accept:
            session.health.reset_link_baseline()
        if not session.port:  # the running monitor has recent reports
            timeout_s = timeout_s or 0
        session.request_statuses(timeout_s)
        rows = node_overview.filter_rows(node_overview.read_rows(session), search, zone, states)
        usage = _describe_usage(measure_usage(session.log, session.clock.wall_time()), session.site.keep_fixes_days)
    if as_json:
        click.echo(json.dumps(rows))
        click.echo(usage, err=True)
        return
    if len(rows) > _MAX_LISTED_NODES:
        print_table(node_overview.count_nodes_by_zone(rows, session.site))
    _print_nodes(rows, lists_all or bool(search or zone or states))
    click.echo(usage)


COMMANDS = (monitor_command, status)
