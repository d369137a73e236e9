"""Connects a survey or a guided walk to the web page: the route that receives commands, and the state that it shows.

The server's thread only validates and queues a command. The thread that owns the radio executes it, in `step`.
"""

import contextlib
import logging
import logging.handlers
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from aiohttp import web
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from radiofix_codegen.model.model_types import MAX_COORDINATE_M

from ..errors import RadiofixError, describe_os_error
from ..log.records import Fix
from ..monitor.site_state import SiteState
from ..survey.labels import MAX_ROOM_NAME_LENGTH, Label, Point
from ..survey.scan_receiver import ScanReceiver
from ..survey.surveyor import Surveyor
from ..survey.undo_history import Operation
from ..survey.walk_guide import GuidedWalk
from ..training.unsupervised.floor_uncertainty import FloorUncertainty
from .server import MapServer

log = logging.getLogger(__name__)
_QUEUE_SIZE = 8  # commands; a further one gets status 503
_MAX_REQUEST_IDS = 256  # that are stored to recognise a repeated request
_MAX_RECORD_DELAY_S = 8.0  # from the state that the user saw to the recording; after longer they may be elsewhere
_MAX_WAYPOINT_DELAY_S = 3.0  # from a tap to its arrival; in longer, the user has walked several metres
_OUTCOME_TIMEOUT_S = 60.0  # a locked phone does not poll, so this allows the user time to unlock it
_MAX_OUTCOME_LINES = 1000  # the capacity of the buffer of log records, which empties itself when full

type _RequestId = Annotated[str, StringConstraints(max_length=64)]
type _Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_M, le=MAX_COORDINATE_M, allow_inf_nan=False)]
type _RoomName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ROOM_NAME_LENGTH)]


class Command(BaseModel):
    """The body of POST /survey. A request with the `request_id` of an earlier one has no effect.

    `record` and `delete` take `point` (x and y in metres, and floor) or `room` (name and floor). `record` also takes
    `published_s`, from the state that the user saw, and its `request_id` becomes the recording's id. `cancel`, `undo`
    and `redo` take `target_id`, the id of the recording or operation that they are meant for. In a walk,
    `waypoint` takes `point`, `published_s` and the `node` of the tag that the user carries, and `undo` takes the
    `request_id` of a waypoint as its `target_id`.
    """

    action: Literal["record", "delete", "cancel", "undo", "redo", "waypoint", "finish"]
    request_id: _RequestId
    target_id: _RequestId = ""
    point: tuple[_Coordinate, _Coordinate, int] | None = None
    room: tuple[_RoomName, int] | None = None
    node: int = 0
    published_s: float = 0.0


class _ReceivedCommand(NamedTuple):
    """A command, and the epoch time at which the server received it."""

    command: Command
    received_s: float


def _describe_operation(operation: Operation | None) -> dict[str, Any] | None:
    return operation.model_dump(include={"id", "description"}) if operation else None


def _describe_uncertainty(uncertainty: FloorUncertainty) -> dict[str, Any]:
    """Return JSON data whose `cells` has x and y in metres, the floor and the uncertainty of each uncovered cell."""
    rows = np.c_[uncertainty.cells.xyz_m[:, :2], uncertainty.cells.floor, uncertainty.uncertainty]
    return {"cells": rows[uncertainty.uncertainty > 0].round(2).tolist(), "step_m": uncertainty.step_m}


class _CommandPage:
    """A context manager that serves the page in `mode` on the address `listen`, and queues its commands."""

    def __init__(self, receiver: ScanReceiver, listen: str, mode: str, actions: tuple[str, ...]) -> None:
        self.server = MapServer(receiver.session.site, listen, mode)
        self.server.routes.append(web.post("/survey", self._receive_command))
        self._receiver = receiver
        self._actions = actions
        self._site_state = SiteState(receiver.session.site)
        self._commands: queue.Queue[_ReceivedCommand] = queue.Queue(_QUEUE_SIZE)
        self._request_ids: deque[str] = deque(maxlen=_MAX_REQUEST_IDS)

    def __enter__(self) -> Self:
        self.server.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.server.__exit__(*exception)

    async def _receive_command(self, request: web.Request) -> web.StreamResponse:
        """Validate the `Command` in the request's body, and queue it unless its `request_id` is a duplicate."""
        if request.content_type != "application/json":
            raise RadiofixError(f"Content-Type is {request.content_type}; expected application/json")
        try:
            command = Command.model_validate_json(await request.read())
        except ValidationError as error:
            first_error = error.errors()[0]
            field = next(iter(first_error["loc"]), "body")
            raise RadiofixError(f"{field}: {first_error['msg']}") from None
        self._validate_command(command)
        if command.request_id not in self._request_ids:
            if self._commands.full():
                raise web.HTTPServiceUnavailable(text="radiofix is busy. Try again in a moment.")
            self._request_ids.append(command.request_id)
            self._commands.put_nowait(_ReceivedCommand(command, time.time()))
        return web.Response(status=204)

    def _validate_command(self, command: Command) -> None:
        if command.action not in self._actions:
            raise RadiofixError(f"action is {command.action!r}; expected one of {', '.join(self._actions)}")

    def _validate_label(self, command: Command, field: Literal["point", "room"]) -> None:
        """Raise RadiofixError unless `command` has `field`, on one of the site's floors."""
        if not (label := command.room if field == "room" else command.point):
            raise RadiofixError(f"{command.action} needs the field {field}")
        *_, floor_number = label
        floor_numbers = self._receiver.session.site.floor_numbers
        if floor_number not in floor_numbers:
            raise RadiofixError(f"the floor of {field} is {floor_number}; expected one of {floor_numbers}")

    def _publish_state(self, node: int | None, survey: dict[str, Any]) -> None:
        """Publish `survey`, with the latest readings of `node` and what the page needs to age them."""
        receiver = self._receiver
        survey = survey | {
            "published_s": time.time(),
            "readings": list(receiver.get_rssi_by_anchor(node).items()),
            "scan_age_s": receiver.get_age_s(node),
            "scan_timeout_s": receiver.get_timeout_s(node),
        }
        self.server.state = self._site_state.get_live_snapshot(receiver.session) | {"survey": survey}


class SurveyPage(_CommandPage):
    """The page of a survey of points or rooms."""

    def __init__(self, surveyor: Surveyor, listen: str) -> None:
        mode = "rooms" if surveyor.file.by_room else "survey"
        super().__init__(surveyor.receiver, listen, mode, ("record", "delete", "cancel", "undo", "redo"))
        self._surveyor = surveyor
        self._last_request_id = ""

    def step(self) -> None:
        """Execute the queued commands, receive scans for 0.25 s, and publish the state."""
        surveyor = self._surveyor
        while not self._commands.empty():
            self._execute_command(self._commands.get().command)
        surveyor.step()
        file = surveyor.file
        recording = surveyor.recording
        required_scan_count = surveyor.scans_per_point
        survey = {
            "done": [label for label, count in file.scan_counts.items() if count >= required_scan_count],
            "unfinished": [label for label, count in file.scan_counts.items() if count < required_scan_count],
            "remaining": surveyor.get_remaining_points(),
            "recording": {"id": recording.id, "label": recording.label} if recording else None,
            "progress": len(recording.fixes) / required_scan_count if recording else 0,
            "last_saved_id": surveyor.last_recording.id if surveyor.last_recording else None,
            "last_request_id": self._last_request_id,
            "undo": _describe_operation(file.next_undo),
            "redo": _describe_operation(file.next_redo),
            "message": surveyor.message,
            "error_message": surveyor.error_message,
        }
        self._publish_state(surveyor.node, survey)

    def _validate_command(self, command: Command) -> None:
        super()._validate_command(command)
        if command.action in ("record", "delete"):
            self._validate_label(command, "room" if self._surveyor.file.by_room else "point")

    def _resolve_label(self, command: Command) -> Label | None:
        """Return the label of `command`. If its room name is invalid, set the error message and return None."""
        if self._surveyor.file.by_room:
            assert command.room
            try:
                return self._surveyor.resolve_room(*command.room)
            except RadiofixError as error:
                self._surveyor.set_status(error_message=str(error))
                return None
        assert command.point
        return Point(*command.point)

    def _execute_command(self, command: Command) -> None:
        surveyor = self._surveyor
        self._last_request_id = command.request_id
        match command.action:
            case "record" if not abs(time.time() - command.published_s) < _MAX_RECORD_DELAY_S:
                surveyor.set_status(error_message="The request arrived late, so nothing was recorded. Try again.")
            case "record" if label := self._resolve_label(command):
                surveyor.start_recording(label, command.request_id)
            case "delete" if label := self._resolve_label(command):
                surveyor.delete(label)
            case "cancel":
                surveyor.cancel_recording(command.target_id)
            case "undo":
                surveyor.undo(command.target_id)
            case "redo":
                surveyor.redo(command.target_id)


class WalkPage(_CommandPage):
    """The page of a guided walk. `is_finish_requested` is whether the user has pressed the button that ends it."""

    def __init__(self, walk: GuidedWalk, listen: str) -> None:
        super().__init__(walk.receiver, listen, "walk", ("waypoint", "undo", "finish"))
        self.is_finish_requested = False
        self._walk = walk
        self._waypoint_error_message = ""
        self._was_opened = False
        self._outcome_log = logging.handlers.BufferingHandler(_MAX_OUTCOME_LINES)
        self._outcome_served = threading.Event()
        self._get_published_state = self.server.state_provider
        self.server.state_provider = self._serve_state

    def show_progress(self, fixes: list[Fix]) -> None:
        """Execute the queued commands, and publish the walk's state with the new `fixes` on the map."""
        while not self._commands.empty():
            self._execute_command(*self._commands.get())
        self._site_state.add_fixes(fixes, self._receiver.last_poll_s)
        self._publish_phase("walking", self._walk.advice, self._walk.error_message or self._waypoint_error_message)

    def show_learning(self) -> None:
        """Publish that the walk is over, and that the model is being trained."""
        self._outcome_log.flush()  # discards what the assessments during the walk logged
        self._publish_phase("learning", "The walk is over, and the model is being trained.")

    @contextlib.contextmanager
    def report_outcome(self) -> Iterator[list[str]]:
        """Show how the block ended. An exception is shown, and propagates.

        On success the page shows the lines that the block appends to the yielded list, and what learning logged.
        If the page was ever opened, wait until it has fetched the outcome, or for _OUTCOME_TIMEOUT_S.
        """
        lines: list[str] = []
        error_message = "radiofix stopped before the model was saved; see its terminal."
        learning_log = logging.getLogger("radiofix.training.unsupervised")
        learning_log.addHandler(self._outcome_log)
        try:
            yield lines
            lines += [record.getMessage() for record in self._outcome_log.buffer]
            error_message = ""
        except (RadiofixError, OSError) as error:
            error_message = f"No model was saved: {describe_os_error(error) if isinstance(error, OSError) else error}"
            raise
        finally:
            learning_log.removeHandler(self._outcome_log)
            self._publish_phase("failed" if error_message else "finished", " ".join(lines), error_message)
            if self._was_opened:
                log.info("Waiting for the page to show the outcome. Ctrl-C skips this.")
                with contextlib.suppress(KeyboardInterrupt):
                    self._outcome_served.wait(_OUTCOME_TIMEOUT_S)

    def _validate_command(self, command: Command) -> None:
        super()._validate_command(command)
        if command.action == "waypoint":
            self._validate_label(command, "point")

    def _execute_command(self, command: Command, received_s: float) -> None:
        """Execute `command`. A waypoint gets the time `received_s`, since an assessment may have delayed it."""
        self._waypoint_error_message = ""
        match command.action:
            case "waypoint" if not abs(received_s - command.published_s) < _MAX_WAYPOINT_DELAY_S:
                self._waypoint_error_message = "The tap arrived late, so it was not saved. Tap again."
            case "waypoint" if command.point:
                try:
                    self._walk.add_waypoint(command.request_id, command.node, command.point, time.time() - received_s)
                except RadiofixError as error:
                    self._waypoint_error_message = f"The tap was not saved: {error}."
            case "undo":
                self._walk.remove_waypoint(command.target_id)
            case "finish":
                self.is_finish_requested = True

    def _publish_phase(self, phase: str, advice: str, error_message: str = "") -> None:
        walk = self._walk
        survey = {
            "phase": phase,
            "advice": advice,
            "error_message": error_message,
            "progress": walk.uncertainty.covered_fraction if walk.uncertainty else 0,
            "uncertainty": _describe_uncertainty(walk.uncertainty) if walk.uncertainty else None,
            "target": walk.target,
            "waypoints": [{"id": point.id, "point": (point.x_m, point.y_m, point.floor)} for point in walk.waypoints],
            "tags": sorted((node, fix.tag) for node, fix in self._receiver.latest_fixes.items()),
        }
        self._publish_state(walk.node, survey)

    def _serve_state(self, time_s: float | None) -> dict[str, Any]:
        """Return the published state, and record that the page has requested it."""
        state = self._get_published_state(time_s)
        self._was_opened = True
        if state.get("survey", {}).get("phase") in ("finished", "failed"):
            self._outcome_served.set()
        return state
