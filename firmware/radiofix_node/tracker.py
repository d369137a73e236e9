"""The tracker for your own program: converts RSSI readings in dBm to a position and a zone."""

import json
from array import array

from .hal import storage
from .positioning import kernel_runner, zone_filter, zones
from .positioning.kernel_runner import load_kernel
from .protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from .positioning.kernel_runner import Kernel
    from .positioning.odometry import Odometry
    from .positioning.zones import Room

MISSING_MARKERS = (100, 127)  # the RSSI that data sets and Bluetooth controllers give for a non-detection
MIN_RSSI_DBM = -127.5  # anything lower, such as -200, is a marker too
MAX_RSSI_DBM = 21  # the highest transmit power, so a larger value is no RSSI; probably its minus sign is missing
MAX_QUOTED_CHARS = 40  # of an invalid value in an error message


class Fix:
    """A position estimate: `x`, `y`, `z` and `radius` in metres, `floor`, and `zone`, the room's name.

    Each of those is None when it is not known. `status` is "ok", "coasting", "doubtful" or "unknown", and `outside`
    is True if the tag appears to have left the site. `odometry` is "used", "ignored", or None if none was given.
    `heading` is the rotation in radians from the odometry's frame to the site's, or None while it is unknown.
    `t` is the fix's time in seconds, and `time_ms` in whole ms modulo 2^30; on a tag that is `time.ticks_ms()`.
    `scan` has the RSSI in dBm by anchor. `velocity` is (vx, vy) in m/s, or None until a track has two positions.
    """

    # Defaults of the class cost a fix no instruction and no memory.
    x: "float | None" = None
    y: "float | None" = None
    z: "float | None" = None
    radius: "float | None" = None
    outside = False
    details_loader: "Callable[[Fix], None] | None" = None  # on a tag, it sets `scan` and `velocity` when one is read
    odometry: "str | None" = None
    heading: "float | None" = None
    time_ms = 0
    t: "float | None"
    scan: "dict[Any, Any] | None"
    velocity: "tuple[float, float] | None"

    def __init__(
        self, status: int, fix_words: "Sequence[int]", zone: "str | None", room_floor: "int | None" = None
    ) -> None:
        # `room_floor` is the floor from a model that classifies rooms and gives no position.
        self.status = kernel_runner.STATUSES[status & kernel_runner.STATUS_MASK]
        if status & kernel_runner.OUTSIDE:
            self.outside = True
        self.zone = zone
        self.floor = room_floor
        if status != kernel_runner.UNKNOWN and room_floor is None:
            self.x = fix_words[kernel_runner.X_CM] / 100
            self.y = fix_words[kernel_runner.Y_CM] / 100
            self.z = fix_words[kernel_runner.Z_CM] / 100
            self.floor = fix_words[kernel_runner.FLOOR]
            self.radius = fix_words[kernel_runner.RADIUS_CM] / 100

    def __getattr__(self, name: str) -> "Any":
        # Not properties: on MicroPython, a class that has one makes every assignment to an instance slower.
        if name == "t":
            return self.time_ms / 1000
        if name not in ("scan", "velocity") or not Fix.details_loader:
            raise AttributeError("'Fix' object has no attribute '%s'" % name)
        Fix.details_loader(self)
        return getattr(self, name)

    def __repr__(self) -> str:
        position = "" if self.x is None else "x=%.2f, y=%.2f, radius=%.2f, " % (self.x, self.y or 0, self.radius or 0)
        return "Fix(%sfloor=%r, status=%r, zone=%r)" % (position, self.floor, self.status, self.zone)


class ZoneState:
    """The `table` and `state` of one tag's zone filter. The tag, `locate` and `monitor` all update it here.

    `rooms` is as in rooms.json. If its rooms have no corners, the kernel's floor is an index into it.
    """

    def __init__(self, rooms: "Sequence[Room]") -> None:
        self.rooms_by_index = rooms if rooms and not rooms[0][zones.ROOM_CORNERS] else []
        self.names: "list[str]" = [room[zones.ROOM_NAME] for room in rooms]
        self.table = zones.build_zone_table(rooms)
        self.state = array("i", bytearray(4 * zone_filter.STATE_WORDS))

    def get_name(self, zone: int) -> "str | None":
        """Return the name of a zone of the filter, or None for NO_ZONE."""
        return None if zone == zone_filter.NO_ZONE else self.names[zone]

    def update_zone(self, status: int, fix_words: "Sequence[int]", elapsed_ms: int) -> "str | None":
        """Update the state as `zone_filter.update_zone` does, and return the zone's name or None."""
        return self.get_name(zone_filter.update_zone(self.table, self.state, status, fix_words, elapsed_ms))

    def create_fix(self, status: int, fix_words: "Sequence[int]", elapsed_ms: int) -> Fix:
        """Update the state as `update_zone` does, and return the kernel's output as a `Fix`."""
        room_floor = None
        if self.rooms_by_index and status != kernel_runner.UNKNOWN:
            room_floor = self.rooms_by_index[fix_words[kernel_runner.FLOOR]][zones.ROOM_FLOOR]
        return Fix(status, fix_words, self.update_zone(status, fix_words, elapsed_ms), room_floor)


def load_zone_state(directory: str) -> ZoneState:
    """Return a new state for the model's room classes in `directory`, else the site's zones, else the model's rooms."""
    for name in (storage.ROOM_NAMES, storage.ZONES, storage.ROOMS):
        if text := storage.read_text(directory + "/" + name):
            return ZoneState(json.loads(text))
    return ZoneState([])


def parse_rssi(anchor: object, rssi_dbm: "Any") -> "int | None":
    """Return a reading as the kernel's RSSI code, or None if it marks a non-detection.

    Raises ValueError if `rssi_dbm` is not None, a marker, or a number up to MAX_RSSI_DBM.
    """
    if rssi_dbm is None:
        return None
    if type(rssi_dbm) in (int, float):
        if MIN_RSSI_DBM <= rssi_dbm <= MAX_RSSI_DBM:
            return kernel_runner.encode_rssi(rssi_dbm)
        if not rssi_dbm > MAX_RSSI_DBM or rssi_dbm in MISSING_MARKERS:  # NaN fails every comparison
            return None
    text = repr(rssi_dbm)[:MAX_QUOTED_CHARS]
    raise ValueError("readings[%r] is %s; expected an RSSI of at most %d dBm, or None" % (anchor, text, MAX_RSSI_DBM))


class ScanTracker:
    """Validates each scan and runs it through a kernel. The tag's `Tracker` and the host's both use it.

    `find_index` returns an anchor's index in the model, or -1. `load_odometry` is called when odometry is first given,
    and returns the runner that it attached to `kernel`, or None if the model cannot use odometry.
    """

    def __init__(
        self,
        kernel: "Kernel",
        zone_state: ZoneState,
        find_index: "Callable[[Any], int]",
        load_odometry: "Callable[[], Odometry | None]",
    ) -> None:
        from .positioning.velocity import VelocityEstimator

        self._estimator = VelocityEstimator()
        self._track_ms = 0
        self._kernel = kernel
        self._zone_state = zone_state
        self._find_index = find_index
        self._has_started = False
        self._load_odometry = load_odometry
        self._has_odometry = False
        self._odometry: "Odometry | None" = None

    def update(
        self,
        readings: "Mapping[Any, object]",
        elapsed_ms: "float | None" = None,
        displacement: "Sequence[float] | None" = None,
        distance: "float | None" = None,
    ) -> Fix:
        """Return the fix for one scan.

        `readings` has the RSSI in dBm by anchor name or address; anchors that the model lacks are ignored.
        `elapsed_ms` is the time since the previous scan. None or a negative time resets the filter.
        `displacement` is (dx, dy) in metres since the previous scan, in the odometry's own frame; `distance` is the
        length alone. None is unknown.
        Raises ValueError for an invalid argument, and the state is then unchanged.
        """
        if not hasattr(readings, "items"):
            raise ValueError("readings is a %s; expected a dict of RSSI in dBm by anchor" % type(readings).__name__)
        if elapsed_ms is None:
            elapsed_ms = kernel_runner.RESET_ELAPSED_MS
        if not isinstance(elapsed_ms, (int, float)) or elapsed_ms != elapsed_ms:
            text = repr(elapsed_ms)[:MAX_QUOTED_CHARS]
            raise ValueError("elapsed_ms is %s; expected a number of milliseconds, or None" % text)
        detections = []
        scan = {}
        for anchor, rssi_dbm in readings.items():
            index = self._find_index(anchor)
            if index >= 0 and (rssi_code := parse_rssi(anchor, rssi_dbm)) is not None:
                detections.append((index, rssi_code))
                scan[anchor] = rssi_dbm
        is_odometry_given = displacement is not None or distance is not None
        if is_odometry_given or self._odometry:
            self._set_odometry(displacement, distance)
        detections.sort()  # the kernel breaks ties by order, which must not depend on the dict's
        for index, rssi_code in detections:
            self._kernel.add_reading(index, rssi_code)
        step_ms = kernel_runner.RESET_ELAPSED_MS
        if self._has_started and elapsed_ms >= 0:
            step_ms = int(min(elapsed_ms, kernel_runner.MAX_ELAPSED_MS))
        self._has_started = True
        self._track_ms = self._track_ms + step_ms & messages.TICK_MASK if step_ms >= 0 else 0
        fix = self._zone_state.create_fix(self._kernel.compute_fix(step_ms), self._kernel.state, step_ms)
        fix.time_ms = self._track_ms
        fix.scan = scan
        fix.velocity = self._estimator.update_velocity(fix.x, fix.y, fix.status, step_ms)
        if self._odometry:
            from .positioning import odometry

            odometry.annotate_fix(fix, *self._odometry.get_output())
        elif is_odometry_given:
            fix.odometry = "ignored"
        return fix

    def _set_odometry(self, displacement: "Sequence[float] | None", distance: "float | None") -> None:
        """Validate the next fix's odometry, and pass it to the runner, which is loaded at the first call."""
        from .positioning import odometry

        kind, x_mm, y_mm = odometry.parse_input(displacement, distance)
        if not self._has_odometry:
            self._has_odometry = True
            self._odometry = self._load_odometry()
        if self._odometry:
            self._odometry.set_input(kind, x_mm, y_mm)


class Tracker(ScanTracker):
    """Tracks with the model that `radiofix export` wrote to `directory`. By default that is where mip installed it."""

    def __init__(self, directory: str = "") -> None:
        directory = directory or __file__.rsplit("/", 2)[0] + "/radiofix_model"
        super().__init__(
            load_kernel(directory), load_zone_state(directory), self._look_up_anchor, self._attach_odometry
        )
        self._directory = directory
        self._indices_by_name: "dict[str, int]" = {}

    def _attach_odometry(self) -> "Odometry | None":
        from .positioning import odometry

        return odometry.load_odometry(self._kernel, self._directory)

    def _look_up_anchor(self, anchor: object) -> int:
        if isinstance(anchor, (bytes, bytearray, memoryview)):
            return self._kernel.table.find_anchor(anchor, 0, len(anchor))
        name = str(anchor)
        if name not in self._indices_by_name:
            from .positioning.anchor_ids import encode_anchor_id

            index = self._look_up_anchor(encode_anchor_id(name))
            if index < 0:  # not cached, since the number of unknown names is unbounded
                return index
            self._indices_by_name[name] = index
        return self._indices_by_name[name]
