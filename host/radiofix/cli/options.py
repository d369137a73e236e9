"""The parameter types, options and arguments that several commands share."""

import functools
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ..io.readers.options import COLUMN_OPTIONS, METRES_PER_UNIT, SECONDS_PER_UNIT, ReadOptions
from ..loopback import LOOPBACK_HOST, choose_port
from ..site.boards import list_board_names

type Callback = Callable[..., Any]  # a command's function

PATH = click.Path(path_type=Path)
FILTER_CHOICE = click.Choice(["adaptive", "kalman", "ukf", "none"])
DEFAULT_MAP_PORT = 8421
BOARD_HELP = f"{', '.join(list_board_names())}, or the path of a board definition (.toml)."


def _format_default_address(allow_free_port: bool) -> str:
    """Return the default of --listen. With `allow_free_port`, its port is 0 while DEFAULT_MAP_PORT is in use."""
    return f"{LOOPBACK_HOST}:{choose_port(DEFAULT_MAP_PORT) if allow_free_port else DEFAULT_MAP_PORT}"


def _describe_listen_option(allow_free_port: bool) -> str:
    alternative = ", or a free port if that is in use" if allow_free_port else ""
    return f"The web server's address.  [default: {LOOPBACK_HOST}:{DEFAULT_MAP_PORT}{alternative}]"


class FiniteFloatRange(click.FloatRange):
    """A range that also rejects infinity and NaN, which passes every comparison that FloatRange makes."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """Return `value` as a float. Raises click.BadParameter unless it is finite and in range."""
        number: float = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a number.", param, ctx)


model_argument = click.argument("model_path", metavar="MODEL", type=PATH)
anchors_option = click.option(
    "--anchors", "anchors_path", type=PATH, help="The anchor positions: a table of id, x and y, or a site.toml."
)
board_option = click.option("--board", required=True, help=BOARD_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
listen_option = click.option(
    "--listen",
    default=functools.partial(_format_default_address, allow_free_port=True),
    metavar="HOST:PORT",
    help=_describe_listen_option(allow_free_port=True),
)
port_option = click.option("--port", help="A serial port or pyserial URL.  [default: the only attached board]")
site_option = click.option(
    "--site", "site_path", type=PATH, default=".", help="The site's directory or site.toml.  [default: .]"
)
smooth_option = click.option(
    "--smooth", is_flag=True, help="Smooth each trajectory, so that a fix also uses the later scans of its run."
)


def single_path_option(
    name: str, parameter: str, help_text: str, hint: str = "it cannot be compared; give it once"
) -> Callable[[Callback], Callback]:
    """Return an option for a path that rejects repetition, where click would silently take the last value."""

    def get_only_path(_context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
        if len(paths) > 1:
            raise click.UsageError(f"{name} is given {len(paths)} times; {hint}")
        return paths[0] if paths else None

    return click.option(name, parameter, type=PATH, multiple=True, callback=get_only_path, help=help_text)


def read_options(callback: Callback) -> Callback:
    """Add the options of the table reader, and pass them to `callback` as the ReadOptions `options`."""

    @functools.wraps(callback)
    def wrapper(**arguments: Any) -> Any:
        options = ReadOptions(**{field.name: arguments.pop(field.name) for field in fields(ReadOptions)})
        return callback(options=options, **arguments)

    role_descriptions = {axis: f"{axis} coordinate" for axis in "xyz"}
    role_descriptions |= {"time": "timestamp", "anchor": "anchor id in a packet log", "rssi": "RSSI in a packet log"}
    role_descriptions |= {"scan": "scan id in a packet log", "run": "run id", "tag": "tag name", "room": "room name"}
    decorators = [
        click.option(name, role, metavar="COLUMN", help=f"The column with the {role_descriptions.get(role, role)}.")
        for role, name in COLUMN_OPTIONS.items()
    ]
    decorators += [
        click.option("--unit", type=click.Choice(list(METRES_PER_UNIT)), help="The unit of positions.  [default: m]"),
        click.option(
            "--time-unit",
            type=click.Choice(list(SECONDS_PER_UNIT)),
            help="The unit of timestamps.  [default: inferred]",
        ),
        click.option("--unheard", type=float, multiple=True, help="A further RSSI value that marks a non-detection."),
        click.option("--positive-rssi", is_flag=True, help="The table omits the minus sign of its RSSI values."),
        click.option(
            "--window",
            "window_s",
            type=FiniteFloatRange(0.001),
            default=1.0,
            show_default=True,
            help="The duration of one scan in a packet log, in seconds.",
        ),
        click.option("--use", multiple=True, metavar="COLUMN", help="Read this column as an anchor, despite its name."),
        click.option("--ignore", multiple=True, metavar="COLUMN", help="Do not read this column."),
        click.option("--sheet", help="The sheet to read from an xlsx workbook."),
    ]
    for decorator in reversed(decorators):
        wrapper = decorator(wrapper)
    return wrapper


def filter_options(callback: Callback) -> Callback:
    """Add --filter and --speed, which `callback` receives as `filter` and `speed_m_s`."""
    filter_option = click.option("--filter", type=FILTER_CHOICE, help="The tracking filter.  [default: the model's]")
    speed_option = click.option(
        "--speed",
        "speed_m_s",
        type=FiniteFloatRange(0.01, 100),
        help="For kalman and ukf: the typical speed along one axis, in m/s.",
    )
    return filter_option(speed_option(callback))


def web_options(callback: Callback, allow_free_port: bool = True) -> Callback:
    """Add --web and --listen, and pass `callback` the address `listen`, which is None without either.

    With `allow_free_port`, --web uses a free port if the default is in use, as it is while `monitor --web` runs.
    """

    @functools.wraps(callback)
    def wrapper(web: bool, listen: str | None, **arguments: Any) -> Any:
        return callback(listen=listen or (_format_default_address(allow_free_port) if web else None), **arguments)

    web_option = click.option("--web", is_flag=True, help="Serve a map as a web page.")
    address_option = click.option("--listen", metavar="HOST:PORT", help=_describe_listen_option(allow_free_port))
    return web_option(address_option(wrapper))


def fixed_port_web_options(callback: Callback) -> Callback:
    """Add `web_options` to a command that serves the HTTP API, whose clients depend on the port."""
    return web_options(callback, allow_free_port=False)


LOAD_RANGE_MA = FiniteFloatRange(0, 1000)
LOAD_HELP = "The constant current of other hardware, such as a sensor."
APP_LOAD_HELP = "The current that other hardware adds while the app runs."
