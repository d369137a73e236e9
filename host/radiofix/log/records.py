"""The records that the log stores: fixes, zone events and erased periods."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

SUMMARY_FIELDS = ("t", "tag", "x", "y", "z", "floor", "radius", "status")
Value = bool | int | float | str


@dataclass(frozen=True, slots=True)
class Fix:
    """One position estimate of a tag. Lengths are in metres, and None where there is no position.

    The field names are the JSON keys of `monitor --json` and of the MQTT bridge.
    """

    tag: str
    node: int
    session: int  # increases when the tag restarts without its state
    number: int  # consecutive within a session, from 1
    t: float  # epoch seconds
    x: float | None
    y: float | None
    z: float | None
    floor: int | None
    radius: float | None
    status: str
    next_s: int  # the announced interval to the next fix
    hops: int
    phases_us: dict[str, int]
    scan: dict[str, float]  # RSSI in dBm by anchor name
    outside: bool = False
    room: str | None = None  # from a model that names rooms, and gives no position
    values: dict[str, Value] = field(default_factory=dict)  # from the user's program
    skew_s: float = field(default=0.0, compare=False)  # wall-clock minus steady time when it arrived
    # Since the previous fix: dx and dy, or travel. Also the status, used or ignored, and the heading, where known.
    odometry: dict[str, float | str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[int, int, int]:
        """The unique id of this fix: node, session and number."""
        return self.node, self.session, self.number

    @property
    def steady_s(self) -> float:
        """The time of this fix on the host's steady clock."""
        return self.t - self.skew_s

    def to_summary(self) -> dict[str, Any]:
        """Return the SUMMARY_FIELDS, and `outside`, `room`, `values` and `odometry` where they are set."""
        optional_fields = {
            name: value for name in ("outside", "room", "values", "odometry") if (value := getattr(self, name))
        }
        return {name: getattr(self, name) for name in SUMMARY_FIELDS} | optional_fields


@dataclass(frozen=True)
class Event:
    """A tag's change of zone at the epoch time `t`."""

    t: float
    tag: str
    event: str  # enter, leave or away
    zone: str | None
    node: int = 0


class Erasure(NamedTuple):
    """A period that `forget` erased, with both ends included. A `node` of None means every tag."""

    node: int | None
    start_ms: int
    end_ms: int

    def overlaps(self, node: int, start_ms: int, end_ms: int) -> bool:
        """Return whether this covers any of `node`'s time from `start_ms` to `end_ms`."""
        return self.node in (None, node) and self.start_ms <= end_ms and start_ms <= self.end_ms
