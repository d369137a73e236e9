"""Guides a walk: takes waypoints, and leads the user to where the map is still uncertain."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from radiofix_codegen.model.model_types import Model
from radiofix_node.protocol import messages

from ..errors import RadiofixError, format_names
from ..gateway.session import RadioSession
from ..io.scans import Anchors
from ..log import waypoints as waypoint_store
from ..log.records import Fix
from ..log.state import StateSlot
from ..log.waypoints import Waypoint
from ..training.unsupervised import log_scans
from ..training.unsupervised.coverage import Coverage
from ..training.unsupervised.floor_uncertainty import FloorUncertainty, Position
from ..training.unsupervised.learn import learn_from_scans
from ..training.unsupervised.local_site import LocalSite
from ..training.unsupervised.result import LearningResult
from .scan_receiver import ScanReceiver

log = logging.getLogger(__name__)
_ASSESSMENT_INTERVAL_S = 20.0  # each assessment fits a model, which takes seconds
_MAX_PAUSE_S = 3600.0  # an unfinished walk resumes within this time; later, anchors or furniture may have moved


@dataclass(frozen=True)
class _UnfinishedWalk:
    """When a walk that has not yet covered the site began, and when it last ran, in epoch seconds."""

    start_s: float
    last_active_s: float


_UNFINISHED_WALKS = StateSlot("unfinished walks", list[_UnfinishedWalk], list)  # at most one


class GuidedWalk:
    """A walk that learns a model, or improves `model`. Scans of all tags are used; learning ignores stationary ones.

    `advice` and `target` state where to walk, `uncertainty` what is covered, and `error_message` what timed out.
    Scans and waypoints are in the log, so a walk that ended before it was complete resumes.
    """

    def __init__(self, session: RadioSession, anchors: Anchors, model: Model | None, max_bytes: int | None) -> None:
        self.session = session
        self.receiver = ScanReceiver(session)
        self.uncertainty: FloorUncertainty | None = None
        self.target: Position | None = None
        self.is_coverage_sufficient = False
        self.error_message = ""
        self._anchors = anchors
        self._model = model
        self._max_bytes = max_bytes
        self._coverage: Coverage | None = None
        self._start_wall_s = self._assessed_wall_s = session.clock.wall_time()
        for unfinished in _UNFINISHED_WALKS.read(session.log.database):
            if 0 <= self._start_wall_s - unfinished.last_active_s < _MAX_PAUSE_S:
                self._start_wall_s = unfinished.start_s
                log.info("Resuming the unfinished walk.")
        self.waypoints = self._read_waypoints()
        self._next_assessment_s = session.clock.time()
        self._set_advice("Carry the tag through every room, along the walls and across the middle.")

    @property
    def node(self) -> int | None:
        """The tag that sent the newest scan."""
        fixes = self.receiver.latest_fixes
        return max(fixes, key=lambda node: fixes[node].steady_s, default=None)

    def step(self) -> list[Fix]:
        """Assess the coverage if that is due, receive for 0.25 s, and return the new fixes."""
        session = self.session
        if session.clock.time() >= self._next_assessment_s:
            self._assess_coverage()
            self._save_progress()
            self._next_assessment_s = session.clock.time() + _ASSESSMENT_INTERVAL_S
        session.request_flags = dict.fromkeys((tag.number for tag in session.site.tags), messages.REQUEST_SURVEY)
        was_waiting = self.node is None
        fixes = self.receiver.poll()
        if was_waiting and self.node is not None:
            self._update_guidance()
        error_message = self._describe_timeouts()
        if error_message != self.error_message:
            log.warning("%s", error_message or "Scans are arriving again.")
        self.error_message = error_message
        return fixes

    def add_waypoint(self, waypoint_id: str, node: int, position: Position, age_s: float) -> None:
        """Save that the tag `node` was at `position`, `age_s` ago.

        Raises RadiofixError if the tag is not reporting, or if the position is far outside the site.
        """
        if not self.receiver.is_live(node):
            raise RadiofixError("the tag is not reporting, so no scan belongs to that position")
        LocalSite(self._anchors, None, {}).check_waypoints(np.array([position[:2]]))
        time_s = self.session.clock.wall_time() - age_s
        waypoint_store.add_waypoint(self.session.log, Waypoint(waypoint_id, node, time_s, *position))
        self._apply_waypoint_change()

    def remove_waypoint(self, waypoint_id: str) -> None:
        """Delete the waypoint `waypoint_id`, if it exists."""
        waypoint_store.delete_waypoints(self.session.log, lambda waypoint: waypoint.id == waypoint_id)
        self._apply_waypoint_change()

    def finish(self) -> LearningResult:
        """Learn from the whole walk. Raises RadiofixError if no tag reported, or if learning rejects the scans."""
        self.session.request_flags = {}
        self._set_advice("The walk is over, and the model is being trained.")
        self._save_progress()
        if self.node is None and not (self._coverage and self._coverage.is_usable):
            raise RadiofixError("no tag reported a scan, so there is no training data; `radiofix status` shows why")
        return self._learn_model()

    def _read_waypoints(self) -> list[Waypoint]:
        stored = waypoint_store.read_waypoints(self.session.log)
        return [waypoint for waypoint in stored if waypoint.time_s >= self._start_wall_s]

    def _apply_waypoint_change(self) -> None:
        self._save_progress()
        self.waypoints = self._read_waypoints()
        self._update_guidance()

    def _save_progress(self) -> None:
        """Commit the log, with the state from which the walk resumes unless it is complete."""
        unfinished = _UnfinishedWalk(self._start_wall_s, self.session.clock.wall_time())
        _UNFINISHED_WALKS.write(self.session.log.database, [] if self.is_coverage_sufficient else [unfinished])
        self.session.log.commit()

    def _learn_model(self) -> LearningResult:
        """Learn from the scans that were logged since the walk started."""
        scans = log_scans.read_log_scans(self.session.log, self._anchors, self._start_wall_s, model=self._model)
        link_rssi = log_scans.read_link_rssi(self.session.log, self._anchors)
        return learn_from_scans([scans], self._anchors, self._model, self._max_bytes, link_rssi)

    def _describe_timeouts(self) -> str:
        """Return an error message that names the tags or the gateway that timed out, or "" if none did."""
        receiver = self.receiver
        names = sorted(fix.tag for node, fix in receiver.latest_fixes.items() if not self._is_reporting(node))
        if not names:
            return ""
        if not self.session.is_connected:
            return "The gateway is not responding. Check its cable."
        if len(names) == 1:
            return f"The tag {format_names(names)} is not reporting."
        return f"The tags {format_names(names)} are not reporting."

    def _is_reporting(self, node: int) -> bool:
        """Return whether `node` is within the timeout of its announced interval, which may exceed the survey rate's."""
        receiver = self.receiver
        return (receiver.get_age_s(node) or 0) < receiver.get_timeout_s(node, is_at_survey_rate=False)

    def _assess_coverage(self) -> None:
        """Fit a model to the walk so far, and update the coverage attributes and `advice` from it."""
        start_wall_s = self.session.clock.wall_time()
        try:
            self._coverage = self._learn_model().coverage
        except RadiofixError as error:  # more scans may resolve it; if not, `finish` raises it
            self._set_advice(f"No model can be trained yet: {error}")
            return
        self._assessed_wall_s = start_wall_s
        self.is_coverage_sufficient = self._coverage.is_complete
        self._update_guidance()

    def _update_guidance(self) -> None:
        """Set `uncertainty`, `target` and `advice` from the last assessment and the waypoints since then."""
        if not self._coverage:
            return
        uncertainty = self._coverage.floor_uncertainty
        for waypoint in self.waypoints:
            if waypoint.time_s >= self._assessed_wall_s:
                uncertainty = uncertainty.with_visit((waypoint.x_m, waypoint.y_m, waypoint.floor))
        self.uncertainty = uncertainty
        self.target = None
        advice = (
            "That is enough." if self.is_coverage_sufficient else "Keep walking, along the walls and across the middle."
        )
        if (cell := uncertainty.find_target()) is not None:
            x_m, y_m, _ = uncertainty.cells.xyz_m[cell].tolist()
            floor = int(uncertainty.cells.floor[cell])
            self.target = x_m, y_m, floor
            site = self.session.site
            floor_name = site.get_floor_name(floor) if len(site.floor_numbers) > 1 else ""
            parts = (uncertainty.room_names[cell], floor_name, f"x = {x_m:.0f}, y = {y_m:.0f}")
            advice = f"Walk to {', '.join(filter(None, parts))}."
        if self.node is None:
            advice = f"Waiting for {self.receiver.describe_inactive_device()}."
        # Rounded down, so that 100% means all of it.
        self._set_advice(f"{math.floor(100 * uncertainty.covered_fraction)}% of the site is covered. {advice}")

    def _set_advice(self, advice: str) -> None:
        self.advice = advice
        log.info("%s", advice)
