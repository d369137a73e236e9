"""Labels the scans of one tag with the reference point or the room that the user specifies."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from radiofix_node.protocol import messages

from ..errors import RadiofixError, format_names
from ..gateway.session import RadioSession
from ..io.files import write_atomically
from ..log.records import Fix
from ..site import SURVEY_POSITION_FILE, Site
from ..site.site_file import check_new_room_name
from .labels import MAX_ROOM_NAME_LENGTH, Label, Point, RoomLabel, describe_label
from .scan_receiver import ScanReceiver
from .survey_file import SurveyFile

MAX_POINTS = 20_000
_MAX_GRID_CANDIDATES = 50 * MAX_POINTS  # in the site's bounding square, most of which may be outside its zones
_MATCH_RADIUS_FRACTION = 0.49  # of the minimum point spacing; below a half, so a label matches at most one point
_MAX_SPACING_M = 10.0  # caps the spacing from which the match radius is computed
_SETTLING_TIME_S = 0.6  # skips the scans that the hand on the key or button would attenuate
_FLOOR_SEPARATION_M = 1e5  # keeps points on different floors from being neighbours
_MAX_LEG_FIXES = 2400  # ten minutes at the survey rate; a longer leg keeps its end


def create_reference_grid(site: Site, step_m: float) -> list[Point]:
    """Return reference points `step_m` apart on every floor. Raises RadiofixError if there would be too many."""
    if (site.extent_m / step_m) ** 2 > _MAX_GRID_CANDIDATES:
        raise RadiofixError(f"a step of {step_m:g} m makes more than {MAX_POINTS:,} points; use a larger --step")
    return [Point(x, y, int(floor)) for x, y, floor in site.compute_grid(step_m).tolist()]


def _build_tree(points: Sequence[Label]) -> KDTree:
    """Return a k-d tree of `points`, whose third coordinate is the floor number times _FLOOR_SEPARATION_M."""
    return KDTree(np.reshape(points, (-1, 3)) * [1, 1, _FLOOR_SEPARATION_M])


def _compute_match_radius_m(point_tree: KDTree) -> float:
    """Return the distance within which a recorded label counts as a recording of a point in `point_tree`."""
    distances_m, _ = point_tree.query(point_tree.data, k=2)
    spacings_m = distances_m[:, 1]  # column 0 is each point's distance to itself
    return _MATCH_RADIUS_FRACTION * float(spacings_m[spacings_m > 0].min(initial=_MAX_SPACING_M))


def find_carried_node(site: Site, tag: str | None) -> int | None:
    """Return the node number of `tag`, or of the site's only tag. None means that the site lists no tag.

    `tag` may be the default name of an unlisted tag, such as tag-1001.
    Raises RadiofixError if `tag` is unknown or an anchor, or if it is None and the site has several tags.
    """
    if not tag and len(site.tracked_names) > 1:
        raise RadiofixError(
            f"the site has several tags; select one with --tag: {format_names(list(site.tracked_names.values()))}"
        )
    if tag and (unlisted_node := site.parse_unlisted_tag_number(tag)):
        return unlisted_node
    node = site.get_node_number(tag) if tag else next(iter(site.tracked_names), None)
    if node and node <= messages.MAX_ANCHOR:
        raise RadiofixError(f"{tag!r} is an anchor; --tag names the tag that you carry")
    return node


@dataclass
class Recording:
    """The scans of one label. They stay in memory until there are enough to save."""

    id: str
    label: Label
    start_s: float
    fixes: list[Fix] = field(default_factory=list)


class Surveyor:
    """One survey session, which saves `scans_per_point` scans for each recording into `file`.

    `message` describes the last action that succeeded, and `error_message` the last that failed; one of them is empty.
    If the site lists no tag, the first tag that reports is used.
    """

    def __init__(
        self, session: RadioSession, file: SurveyFile, points: list[Point], scans_per_point: int, tag: str | None
    ) -> None:
        self.session = session
        self.file = file
        self.points = points
        self.scans_per_point = scans_per_point
        self.node = find_carried_node(session.site, tag)
        self.receiver = ScanReceiver(session)
        self.skipped: set[Point] = set()
        self.recording: Recording | None = None
        self.last_recording: Recording | None = None  # the last one that was saved
        self.message = self.error_message = ""
        self._recent_fixes: deque[Fix] = deque(maxlen=_MAX_LEG_FIXES)
        self._leg_start = Point(0, 0, 0)
        self._leg_start_s = 0.0
        self._is_run_open = False
        self._point_tree = _build_tree(points or [Point(0, 0, 0)])
        self._match_radius_m = _compute_match_radius_m(self._point_tree)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        (self.session.site.directory / SURVEY_POSITION_FILE).unlink(missing_ok=True)

    def get_remaining_points(self, is_walk: bool = False) -> list[Point]:
        """Return the points that are not skipped and have no complete recording nearby, or if `is_walk`, no scan."""
        if not self.points:  # a survey of rooms
            return []
        recorded = [label for label, count in self.file.scan_counts.items() if is_walk or count >= self.scans_per_point]
        distances_m, _ = _build_tree(recorded).query(self._point_tree.data)
        uncovered = (
            point
            for point, distance_m in zip(self.points, distances_m, strict=True)
            if distance_m > self._match_radius_m
        )
        return [point for point in uncovered if point not in self.skipped]

    def resolve_room(self, name: str, floor: int | None = None) -> RoomLabel:
        """Return the known room that `name` matches, ignoring case, or else a new one on `floor` (by default 0).

        Raises RadiofixError if the room is new, and `name` is blank or reserved.
        """
        name = " ".join(name.split())[:MAX_ROOM_NAME_LENGTH].rstrip()
        zones = [RoomLabel(zone.name, zone.floor) for zone in self.session.site.zones]
        areas = [RoomLabel(anchor.area, anchor.floor) for anchor in self.session.site.anchors if anchor.area]
        for room in (*zones, *areas, *self.file.scan_counts):
            if isinstance(room, RoomLabel) and room.name.casefold() == name.casefold() and floor in (None, room.floor):
                return room
        check_new_room_name(name)
        return RoomLabel(name, floor or 0)

    def move_simulated_tag(self, point: Point) -> None:
        """Notify `radiofix sim`, if it is running, that the tag is being carried to `point`."""
        if self.session.is_simulated and (path := self.session.site.directory / SURVEY_POSITION_FILE).parent.is_dir():
            write_atomically(path, json.dumps({"node": self.node, "place": point}).encode())

    def start_recording(self, label: Label, recording_id: str = "") -> None:
        """Start to collect scans for `label`, unless a recording is running. `step` saves them once it has enough."""
        if self.recording:
            if self.recording.label != label:
                self.set_status(error_message=f"{self._describe_label(self.recording.label)} is still being recorded.")
            return
        if isinstance(label, Point):
            self.move_simulated_tag(label)
        self.recording = Recording(recording_id, label, self.session.clock.time() + _SETTLING_TIME_S)
        self.set_status()

    def cancel_recording(self, recording_id: str) -> None:
        """Discard the running recording if it has `recording_id`."""
        if self.recording and self.recording.id == recording_id:
            self.set_status(f"Cancelled the recording of {self._describe_label(self.recording.label)}.")
            self.recording = None
        elif self.last_recording and self.last_recording.id == recording_id:
            self.set_status(
                error_message=f"{self._describe_label(self.last_recording.label)} was already saved. Undo removes it."
            )

    def delete(self, label: Label) -> None:
        """Remove the scans of `label`, if it has any."""
        if self.file.delete(label):
            self.set_status(f"Deleted {self._describe_label(label)}.")

    def undo(self, operation_id: str) -> None:
        """Revert the file's last operation if it has `operation_id`."""
        if operation := self.file.undo(operation_id):
            self.set_status(f"Undid the {operation.description}.")

    def redo(self, operation_id: str) -> None:
        """Apply the last operation that was undone, if it has `operation_id`."""
        if operation := self.file.redo(operation_id):
            self.set_status(f"Redid the {operation.description}.")

    def set_status(self, message: str = "", error_message: str = "") -> None:
        """Replace both `message` and `error_message`."""
        self.message = message
        self.error_message = error_message

    def start_walk(self, point: Point) -> None:
        """Start a new run, whose first leg begins at `point`, now."""
        self._leg_start = point
        self._leg_start_s = self.session.clock.time()
        self._is_run_open = False

    def check_leg_timeout(self) -> None:
        """Raise RadiofixError if the tag has timed out during the current leg."""
        leg_fixes = [fix for fix in self._recent_fixes if fix.steady_s > self._leg_start_s]
        is_at_survey_rate = bool(leg_fixes) or self._is_run_open
        last_scan_s = max((fix.steady_s for fix in leg_fixes), default=self._leg_start_s)
        if self.receiver.last_poll_s - last_scan_s > self.receiver.get_timeout_s(self.node, is_at_survey_rate):
            raise RadiofixError(
                f"{self.receiver.describe_inactive_device()} stopped reporting, so the walk stopped and the leg from "
                f"{self._describe_label(self._leg_start)} was not saved; the same command resumes it"
            )

    def end_leg(self, point: Point) -> int:
        """Save the leg's scans, interpolated in time along the straight line to `point`, and return their count.

        A leg between floors saves none. Raises RadiofixError if the tag has timed out.
        """
        start = self._leg_start
        start_s = self._leg_start_s
        end_s = self.session.clock.time()
        if start.floor != point.floor:
            self.start_walk(point)
            return 0
        self.step()  # a scan is reported with the tag's next ping
        self.step()
        while not any(fix.steady_s > start_s for fix in self._recent_fixes):  # the leg was short, or the tag has failed
            self.check_leg_timeout()
            self.step()
        self.check_leg_timeout()
        scans: list[tuple[Fix, Label]] = []
        for fix in self._recent_fixes:
            if start_s < fix.steady_s <= end_s:
                fraction = (fix.steady_s - start_s) / (end_s - start_s)
                x = round(start.x + fraction * (point.x - start.x), 2)
                y = round(start.y + fraction * (point.y - start.y), 2)
                scans.append((fix, Point(x, y, point.floor)))
        if scans:
            self.file.add_scans(scans, f"walk to {self._describe_label(point)}", continue_run=self._is_run_open)
            self._is_run_open = True
        self._leg_start = point
        self._leg_start_s = end_s
        return len(scans)

    def wait_for_tag(self) -> None:
        """Block until the tag reports. Raises RadiofixError if it misses two of its longest intervals."""
        max_interval_s = self.session.site.get_awake_interval_s(self.node or 0)  # a survey moves the tag
        timeout_s = max(self.receiver.get_timeout_s(self.node, is_at_survey_rate=False), 2 * max_interval_s)
        deadline_s = self.session.clock.time() + timeout_s
        while not self.receiver.is_live(self.node):
            if self.session.clock.time() > deadline_s:
                device = self.receiver.describe_inactive_device()
                raise RadiofixError(f"{device} sent nothing for {timeout_s:.0f} s; `radiofix status` shows why")
            self.step()

    def step(self) -> None:
        """Receive for 0.25 s. Save the recording if it is complete, and end it on a timeout."""
        if self.node and self.node <= messages.MAX_NODE:
            self.session.request_flags[self.node] = messages.REQUEST_SURVEY
        for fix in self.receiver.poll():
            self.node = self.node or fix.node
            if fix.node == self.node and fix.scan:
                self._recent_fixes.append(fix)
                self._add_to_recording(fix)
        if self.recording and self._has_timed_out(self.recording, self.receiver.last_poll_s):
            device = self.receiver.describe_inactive_device().capitalize()
            label = self._describe_label(self.recording.label)
            self.set_status(error_message=f"{device} stopped reporting, so {label} was not recorded. Try again.")
            self.recording = None

    def _add_to_recording(self, fix: Fix) -> None:
        """Append `fix` to the running recording, and save the recording once it has `scans_per_point` scans."""
        recording = self.recording
        if not recording or fix.steady_s < recording.start_s or self._has_timed_out(recording, fix.steady_s):
            return
        recording.fixes.append(fix)
        if len(recording.fixes) >= self.scans_per_point:
            self.file.add_recording(recording.label, recording.fixes)
            self.last_recording = recording
            self.recording = None
            self.set_status(f"Recorded {self._describe_label(recording.label)}.")

    def _has_timed_out(self, recording: Recording, now_s: float) -> bool:
        last_scan_s = recording.fixes[-1].steady_s if recording.fixes else recording.start_s
        return now_s - last_scan_s > self.receiver.get_timeout_s(self.node, is_at_survey_rate=bool(recording.fixes))

    def _describe_label(self, label: Label) -> str:
        return describe_label(label, self.session.site)
