"""Turns --port into a serial port, prompting if necessary, and opens a session with the site's nodes."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from ..errors import RadiofixError
lazy from ..gateway import ports
lazy from ..gateway.log_client import LogClient
lazy from ..gateway.session import GatewaySession, RadioSession
lazy from ..integrations.devices.listeners import ListenerSource
lazy from ..integrations.devices.tracking import DeviceTracker
lazy from ..log.fix_log import LOG_FILE, FixLog
lazy from ..site import Site

_ATTACH_TIMEOUT_S = 30
_POLL_INTERVAL_S = 0.1


def _wait_for_attached_ports() -> dict[str, str]:
    """Return the description of each attached port. In a terminal, wait for one: a sleeping tag has no USB port."""
    descriptions = ports.list_attached_ports()
    if not descriptions and sys.stdin.isatty():
        click.echo("Waiting for a board; plug one in, or press its reset button.", err=True)
        deadline_s = time.monotonic() + _ATTACH_TIMEOUT_S
        while not (descriptions := ports.list_attached_ports()) and time.monotonic() < deadline_s:
            time.sleep(_POLL_INTERVAL_S)
    return descriptions


def choose_port(port: str | None) -> str:
    """Return `port`, or else the only attached board's, or else prompt. Raises RadiofixError if none is chosen."""
    if port:
        return port
    descriptions = _wait_for_attached_ports()
    names = list(descriptions)
    if not names:
        raise RadiofixError("no board is attached; plug one in with a cable that carries data, or name it with --port")
    if len(names) == 1:
        return names[0]
    for number, name in enumerate(names, 1):
        click.echo(f"{number}  {name}  {descriptions[name]}", err=True)
    try:
        return names[click.prompt("Which board", type=click.IntRange(1, len(names)), err=True) - 1]
    except click.Abort:
        click.echo(err=True)
        raise RadiofixError(f"several boards are attached; choose with --port: {', '.join(names)}") from None


def check_has_boards(site: Site) -> None:
    """Raise RadiofixError if the site's readings come from Home Assistant alone, so that no serial port can help."""
    if site.has_scanners and not site.numbered_anchors:
        raise RadiofixError("this site's anchors are Home Assistant's; start `radiofix monitor --home-assistant URL`")


def create_no_gateway_error(port: str | None) -> RadiofixError:
    """Return the error for a port on which no gateway responds."""
    location = f" on {port}" if port else ""
    return RadiofixError(f"no gateway answers{location}; check the port, or flash one with --role gateway")


@contextmanager
def open_gateway_session(
    site: Site, port_names: list[str], log_path: Path | None = None, simulated_source_flags: Collection[bool] = ()
) -> Iterator[GatewaySession]:
    """Open the gateways' ports with the site's log. Every command logs, since a tag deletes an acknowledged fix.

    `simulated_source_flags` says of each further source of readings whether it is simulated. Raises RadiofixError if
    simulated and real ports, sources or logs would be mixed.
    """
    simulated_flags = {ports.is_simulated(port, site) for port in port_names} | set(simulated_source_flags)
    if len(simulated_flags) > 1:
        raise RadiofixError("some of these ports or sources are simulated and some are real; their fixes must not mix")
    simulated = any(simulated_flags)
    if any(simulated_source_flags):
        site.get_data_directory(simulated).mkdir(exist_ok=True)
    with FixLog(log_path or site.get_data_directory(simulated) / LOG_FILE) as fix_log:
        fix_log.set_simulated(simulated if simulated_flags else fix_log.is_simulated)
        with GatewaySession(site, fix_log, port_names) as session:
            yield session


@contextmanager
def open_session(site: Site, port: str | None, with_devices: bool = False) -> Iterator[RadioSession]:
    """Connect through the log if `monitor` is running and `port` is not free, and otherwise open the gateway's port.

    With `with_devices`, a direct session also receives the scans of listening anchors.
    """
    simulated_flags = [bool(port and ports.is_simulated(port, site))]
    if not port and not site.numbered_anchors:  # a monitor of simulated receivers has no port that could identify it
        simulated_flags.append(True)
    for log_path in filter(Path.exists, (site.get_data_directory(flag) / LOG_FILE for flag in simulated_flags)):
        with FixLog(log_path) as fix_log, LogClient(site, fix_log) as client:
            if client.health.is_monitor_running and not (port and ports.is_free(port)):
                yield client
                return
    if not port:
        check_has_boards(site)
    with open_gateway_session(site, [choose_port(port)]) as session:
        if with_devices and site.listener_numbers:
            ListenerSource(DeviceTracker(session, None))  # registers itself with the session
        yield session
