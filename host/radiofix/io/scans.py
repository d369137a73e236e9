"""The in-memory types for scans and anchor positions, independent of their source."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import AnchorPosition, Array, Room, Structure

type FloorNames = tuple[tuple[int, str], ...]  # pairs of floor number and name

MAX_TIME_S = 9e12  # beyond this, a float64 no longer resolves a millisecond
ODOMETRY_COLUMNS = ("dx", "dy", "travel")
_ROW_FIELDS = ("rssi_dbm", "xyz_m", "floor", "time_s", "run", "tag", "room", "absent_mask", "waypoints", "odometry_m")
_MAX_SAMPLED_HASHES = 4000  # bounds their size in a model file
_MIN_ANCHORS_FOR_UNIQUE_HASH = 8  # with fewer, unrelated scans often have equal RSSI vectors
# Of a track's time steps, the fraction that may go against its direction. A shuffle reverses half of them, and a
# clock that restarts reverses very few.
_MAX_REVERSED_FRACTION = 0.2


def order_by_time(time_s: Array, track: Array) -> Array:
    """Return the row indices grouped by `track`, with each track's rows in chronological order.

    Both arrays have shape (rows,). A track that is listed oldest or newest first keeps that sequence, so that a clock
    that restarted does not interleave the rows before and after it. Any other track is sorted by time.
    """
    times = pd.Series(time_s)
    steps = times.groupby(track).diff()

    def count_in_track(mask: pd.Series) -> Array:
        return np.asarray(mask.groupby(track).transform("sum"))

    forward_count, backward_count = count_in_track(steps > 0), count_in_track(steps < 0)
    # Short recordings that each start at the same time are no shuffle.
    restart_count = count_in_track((steps < 0) & (times == times.groupby(track).transform("min")))
    max_reversed_count = _MAX_REVERSED_FRACTION * (forward_count + backward_count)
    newest_first = (backward_count > 0) & (forward_count <= max_reversed_count)
    oldest_first = backward_count - restart_count <= max_reversed_count
    row = np.arange(len(times))
    return np.lexsort((np.select([newest_first, oldest_first], [-row, row], time_s), track))


def merge_waypoints(waypoints: Array, group_index: Array) -> Array:
    """Return the last x, y and floor that `waypoints` (rows, 3) has in each group of rows, or NaN if it has none."""
    return np.asarray(pd.DataFrame(waypoints).groupby(group_index).last(), float)


@dataclass(frozen=True, repr=False)
class Anchors:
    """The positions of a site's anchors, with its rooms, floor names and structure where the source has them."""

    names: tuple[str, ...]
    xy_m: Array  # shape (anchors, 2); NaN for an anchor whose position is unknown
    floor: Array | None = None  # shape (anchors,)
    numbers: tuple[int | None, ...] = ()  # node numbers; None for a third-party device
    rooms: tuple[Room, ...] = ()
    floor_names: FloorNames = ()
    heights_m: tuple[float | None, ...] = ()  # above the floor; None where unknown
    structure: Structure = field(default_factory=Structure)

    def __repr__(self) -> str:
        return f"<radiofix.Anchors: {len(self.names)} anchors, {len(self.rooms)} rooms>"

    @property
    def has_position(self) -> Array:
        """A mask of the anchors whose x and y are known."""
        return np.asarray(np.isfinite(self.xy_m[:, 0]))

    @property
    def relative_heights_m(self) -> Array:
        """How far each anchor is above the tags; 0 where its height is unknown."""
        return np.array([self.structure.get_relative_height_m(anchor.height_m) for anchor in self.to_records()])

    def select(self, mask: Array) -> Anchors:
        """Return the anchors for which `mask`, with shape (anchors,), is true."""
        return replace(
            self,
            names=tuple(compress(self.names, mask)),
            xy_m=self.xy_m[mask],
            floor=None if self.floor is None else self.floor[mask],
            numbers=tuple(compress(self.numbers, mask)),
            heights_m=tuple(compress(self.heights_m, mask)),
        )

    def to_records(self) -> tuple[AnchorPosition, ...]:
        """Return one record for each anchor, as a model stores them."""
        floors = [None] * len(self.names) if self.floor is None else self.floor.tolist()
        numbers = self.numbers or [None] * len(self.names)
        heights_m = self.heights_m or [None] * len(self.names)
        return tuple(map(AnchorPosition, self.names, *self.xy_m.T.tolist(), floors, numbers, heights_m, strict=True))

    @staticmethod
    def from_records(
        records: tuple[AnchorPosition, ...], rooms: tuple[Room, ...] = (), floor_names: FloorNames = ()
    ) -> Anchors:
        """Build anchors from a model's records. `floor` is None unless every record has a floor."""
        floors = [record.floor for record in records]
        return Anchors(
            names=tuple(record.name for record in records),
            xy_m=np.array([(record.x_m, record.y_m) for record in records], float).reshape(-1, 2),
            floor=None if None in floors else np.array(floors),
            numbers=tuple(record.number for record in records),
            rooms=rooms,
            floor_names=floor_names,
            heights_m=tuple(record.height_m for record in records),
        )


@dataclass(frozen=True, repr=False)
class Scans:
    """RSSI vectors with optional labels. A survey is scans that have positions or room names.

    Every array has one row for each scan.
    """

    anchors: tuple[str, ...]
    rssi_dbm: Array  # shape (scans, anchors); NaN for a non-detection
    xyz_m: Array | None = None  # shape (scans, 3)
    floor: Array | None = None
    time_s: Array | None = None
    run: Array | None = None  # the label of the recording; tracking is reset between runs
    description: str = ""  # of the source, for display
    tag: Array | None = None
    room: Array | None = None  # an empty name where the room is unknown
    # Shape (scans, anchors). True where the anchor was not installed, so that a non-detection is no evidence.
    absent_mask: Array | None = None
    recorded_anchors: Anchors | None = None  # the anchor positions that the survey file recorded
    floor_names: FloorNames = ()
    simulated: bool = False
    # Shape (scans, 3): dx, dy and travel since the track's previous scan, in the odometry's frame; NaN where unknown.
    odometry_m: Array | None = None
    # Shape (scans, 3): an imprecise x and y in metres and a floor number, NaN where unknown. Only learning uses them.
    waypoints: Array | None = None

    def __len__(self) -> int:
        return len(self.rssi_dbm)

    def __repr__(self) -> str:
        return f"<radiofix.Scans: {len(self):,} scans of {len(self.anchors)} anchors>"

    @property
    def positions_m(self) -> Array:
        """`xyz_m`, for scans that are known to have positions."""
        assert self.xyz_m is not None, "only surveys have positions"
        return self.xyz_m

    def select_rows(self, rows: Array) -> Scans:
        """Return the scans that `rows` selects, by index or by boolean mask."""
        columns = {name: getattr(self, name) for name in _ROW_FIELDS}
        return replace(self, **{name: values[rows] for name, values in columns.items() if values is not None})

    def get_rssi_dbm(self, anchors: tuple[str, ...]) -> Array:
        """Return the RSSI with shape (scans, len(anchors)). An anchor that these scans lack is NaN."""
        return self._select_columns(self.rssi_dbm, anchors, np.nan)

    def get_absent_mask(self, anchors: tuple[str, ...]) -> Array:
        """Return `absent_mask` with shape (scans, len(anchors)). An anchor that these scans lack is True."""
        absent_mask = np.zeros(self.rssi_dbm.shape, bool) if self.absent_mask is None else self.absent_mask
        return self._select_columns(absent_mask, anchors, True)

    def _select_columns(self, values: Array, anchors: tuple[str, ...], fill_value: float) -> Array:
        if anchors == self.anchors:
            return values
        source_columns = pd.Index(self.anchors).get_indexer(pd.Index(anchors))
        is_present = source_columns >= 0
        selected = np.full((len(self), len(anchors)), fill_value, values.dtype)
        selected[:, is_present] = values[:, source_columns[is_present]]
        return selected

    def compute_track_ids(self) -> Array:
        """Return an integer for each scan that is shared by the scans of one run of one tag."""
        keys = {name: labels for name in ("tag", "run") if (labels := getattr(self, name)) is not None}
        if not keys:
            return np.zeros(len(self), int)
        return np.asarray(pd.DataFrame(keys).groupby(list(keys), sort=False, dropna=False).ngroup())

    def compute_hashes(self, anchors: tuple[str, ...]) -> Array:
        """Return a uint32 hash of each scan's position and of its RSSI from `anchors`. Model files store these."""
        weights = np.random.default_rng(0).random(len(anchors))
        projections = np.nan_to_num(self.get_rssi_dbm(anchors).astype(float)) @ weights
        if self.xyz_m is not None:
            projections += self.xyz_m @ [np.pi, np.e, 1]
        elif len(anchors) < _MIN_ANCHORS_FOR_UNIQUE_HASH:  # a sequence of three scans does not repeat by chance
            projections = projections + np.pi * np.roll(projections, 1) + np.e * np.roll(projections, 2)
        return np.asarray(pd.util.hash_array(projections.round(4)), np.uint32)

    def sample_hashes(self, anchors: tuple[str, ...]) -> Array:
        """Return the smallest distinct hashes: a bottom-k sketch, which is a uniform sample of the scans."""
        return np.unique(self.compute_hashes(anchors))[:_MAX_SAMPLED_HASHES]

    def to_frame(self) -> pd.DataFrame:
        """Return the scans in the layout of a survey file, with a column for each label and each anchor."""
        columns = {}
        if self.xyz_m is not None:
            columns = {"x": self.xyz_m[:, 0], "y": self.xyz_m[:, 1]}
            if self.xyz_m[:, 2].any():
                columns["z"] = self.xyz_m[:, 2]
        elif self.waypoints is not None:
            columns = dict(zip(("x", "y", "floor"), self.waypoints.T, strict=True))
        labels = {"floor": self.floor, "t": self.time_s, "run": self.run, "tag": self.tag, "room": self.room}
        columns |= {name: values for name, values in labels.items() if values is not None}
        if self.odometry_m is not None:
            lengths_m = zip(ODOMETRY_COLUMNS, self.odometry_m.T, strict=True)
            columns |= {name: values for name, values in lengths_m if np.isfinite(values).any()}
        return pd.DataFrame(columns | dict(zip(self.anchors, self.rssi_dbm.T, strict=True)))


def concatenate_scans(parts: list[Scans]) -> Scans:
    """Concatenate `parts` over the union of their anchors, with a distinct run for each of their tracks.

    A label that some parts lack is dropped, except for the room and the waypoints, which are then empty.
    """
    anchors = tuple(dict.fromkeys(name for part in parts for name in part.anchors))

    def concatenate_field(name: str) -> Array | None:
        arrays = [getattr(part, name) for part in parts]
        return None if any(array is None for array in arrays) else np.concatenate(arrays)

    rooms = [np.full(len(part), "", object) if part.room is None else part.room for part in parts]
    waypoints = [np.full((len(part), 3), np.nan) if part.waypoints is None else part.waypoints for part in parts]
    odometry_m = [np.full((len(part), 3), np.nan) if part.odometry_m is None else part.odometry_m for part in parts]
    return Scans(
        anchors=anchors,
        rssi_dbm=np.concatenate([part.get_rssi_dbm(anchors) for part in parts]),
        xyz_m=concatenate_field("xyz_m"),
        floor=concatenate_field("floor"),
        time_s=concatenate_field("time_s"),
        run=np.concatenate([part.compute_track_ids() * len(parts) + index for index, part in enumerate(parts)]),
        tag=concatenate_field("tag"),
        room=np.concatenate(rooms) if any(part.room is not None for part in parts) else None,
        absent_mask=np.concatenate([part.get_absent_mask(anchors) for part in parts]),
        odometry_m=np.concatenate(odometry_m) if any(part.odometry_m is not None for part in parts) else None,
        simulated=any(part.simulated for part in parts),
        waypoints=np.concatenate(waypoints) if any(part.waypoints is not None for part in parts) else None,
    )
