"""The options that specify what the table reader cannot infer from a table."""

import math
from dataclasses import dataclass

from ...errors import RadiofixError

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "days": 86_400.0}
# The command-line option that selects the column of each role.
COLUMN_OPTIONS = {role: f"--{role}" for role in ("x", "y", "z", "floor", "time")}
COLUMN_OPTIONS |= {role: f"--{role}-column" for role in ("anchor", "rssi", "scan", "run", "tag", "room")}


@dataclass(frozen=True)
class ReadOptions:
    """Column names, units and missing-value markers, named like the command-line options.

    A field that is named after a role in `COLUMN_OPTIONS` holds the name of that role's column. Raises RadiofixError
    for an unknown unit, or a `window_s` that is not positive.
    """

    x: str | None = None
    y: str | None = None
    floor: str | None = None
    time: str | None = None
    unit: str | None = None  # of positions
    unheard: tuple[float, ...] = ()  # further RSSI values that mark a non-detection
    positive_rssi: bool = False  # the table omits the minus sign
    window_s: float = 1.0  # the duration of one scan in a packet log
    z: str | None = None
    anchor: str | None = None
    rssi: str | None = None
    scan: str | None = None
    run: str | None = None
    tag: str | None = None
    room: str | None = None
    use: tuple[str, ...] = ()  # columns that are anchors, whatever their names suggest
    ignore: tuple[str, ...] = ()  # columns to drop
    time_unit: str | None = None
    sheet: str | None = None  # of an xlsx workbook

    def __post_init__(self) -> None:
        for name, units in (("unit", METRES_PER_UNIT), ("time_unit", SECONDS_PER_UNIT)):
            if (unit := getattr(self, name)) not in (None, *units):
                raise RadiofixError(f"{name} must be one of {', '.join(units)}, and is {unit!r}")
        if not (isinstance(self.window_s, int | float) and 0 < self.window_s < math.inf):
            raise RadiofixError(f"window_s must be a positive number of seconds, and is {self.window_s!r}")
        for name in ("unheard", "use", "ignore"):  # each also accepts a single value
            value = getattr(self, name)
            object.__setattr__(self, name, tuple(value) if isinstance(value, list | tuple) else (value,))


def resolve_options(options: ReadOptions | None) -> ReadOptions:
    """Return `options`, or the defaults for None. Raises RadiofixError for any other type."""
    if not isinstance(options, ReadOptions | None):
        raise RadiofixError(f"options must be a ReadOptions, and got {type(options).__name__}")
    return options or ReadOptions()
