"""Guides a survey at the terminal: point by point, on a walk, or room by room."""

import itertools
import sys
import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..errors import RadiofixError
from ..io.keyboard import start_stdin_reader
from .labels import Label, Point
from .surveyor import Surveyor

_MAX_SHOWN_ANCHORS = 8
_ENTER = ""
_QUIT = "q"
_READER_DELAY_S = 0.02  # lets the thread that reads standard input queue its next line
_NO_POINTS_MESSAGE = "No point is left. For more, give a smaller --step, other --points, or a new file with -o."


class TerminalGuide:
    """Prompts on standard error, and reads the answers from standard input. The end of the input quits."""

    def __init__(self, surveyor: Surveyor) -> None:
        self._surveyor = surveyor
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._input_lines = start_stdin_reader()

    def survey_rooms(self) -> None:
        """Record in each room whose name the user types, until they quit."""
        while True:
            self._console.print(f"Type the room that you are in, and move about it ({self._describe_undo()}q quits).")
            self._wait_until(self._input_lines.qsize)
            answer = self._input_lines.get()
            if answer is None or answer == _QUIT:
                return
            if answer == "u":
                self._undo_last_operation()
            elif answer:
                self._record_room(answer)

    def _record_room(self, name: str) -> None:
        try:
            room = self._surveyor.resolve_room(name)
        except RadiofixError as error:
            self._console.print(str(error))
        else:
            self._record_label(room)

    def survey_points(self) -> None:
        """Record at each remaining point in turn, until none is left or the user quits."""
        surveyor = self._surveyor
        recent_skips: list[Point] = []  # since the last recording; `u` undoes these first
        while remaining_points := surveyor.get_remaining_points():
            undo_hint = "u undoes the skip, " if recent_skips else self._describe_undo()
            instruction = f"Stand there and press Enter (s skips it, r redoes the last, {undo_hint}q quits)."
            key = self._prompt_at_point(remaining_points[0], instruction, "sruq")
            if key == _QUIT:
                return
            if key == "s":
                surveyor.skipped.add(remaining_points[0])
                recent_skips.append(remaining_points[0])
            elif key == "u" and recent_skips:
                surveyor.skipped.remove(recent_skips.pop())
            elif key == "u":
                self._undo_last_operation()
            elif key == _ENTER:
                if self._record_label(remaining_points[0]):
                    recent_skips.clear()
            elif surveyor.last_recording and isinstance(point := surveyor.last_recording.label, Point):
                if not self.repeat_recording(point):
                    return
                recent_skips.clear()
        self._console.print(_NO_POINTS_MESSAGE)

    def repeat_recording(self, point: Point) -> bool:
        """Prompt for `point` until it is recorded. Return False if the user quits first."""
        while self._prompt_at_point(point, "Stand there and press Enter to measure it again (q quits).") != _QUIT:
            if self._record_label(point):
                return True
        return False

    def survey_walk(self) -> None:
        """Record while the user walks through the remaining points. Raises RadiofixError if the tag times out."""
        surveyor = self._surveyor
        if not (remaining_points := surveyor.get_remaining_points(is_walk=True)):
            self._console.print(_NO_POINTS_MESSAGE)
            return
        start_index = max(surveyor.points.index(remaining_points[0]) - 1, 0)  # a resumed walk repeats its last point
        route = surveyor.points[start_index:]
        self._console.print("Waiting for the tag.")
        surveyor.wait_for_tag()
        if self._prompt_at_point(route[0], "Go there, press Enter, and start walking immediately (q quits).") == _QUIT:
            return
        surveyor.start_walk(route[0])
        instruction = "Walk straight there at a slow, even pace, and press Enter as you pass."
        for previous, point in itertools.pairwise(route):
            is_same_floor = previous.floor == point.floor
            check_timeout = surveyor.check_leg_timeout if is_same_floor else None
            if self._prompt_at_point(point, instruction, check_timeout=check_timeout) == _QUIT:
                return
            scan_count = surveyor.end_leg(point)
            self._console.print(f"  {scan_count} scans" if is_same_floor else "  Nothing is recorded between floors.")

    def _wait_until(self, is_done: Callable[[], object], check_timeout: Callable[[], None] | None = None) -> None:
        """Receive scans and show a status line until `is_done`. `check_timeout` runs after each step, and may raise."""
        with Live(console=self._console, transient=True, auto_refresh=False) as status_line:
            while not is_done():
                self._surveyor.step()
                if check_timeout:
                    check_timeout()
                status_line.update(Text(self._format_status(), no_wrap=True), refresh=True)

    def _format_status(self) -> str:
        surveyor = self._surveyor
        progress = f"{len(surveyor.recording.fixes)}/{surveyor.scans_per_point}" if surveyor.recording else ""
        readings = [f"{name} {dbm:.0f}" for name, dbm in surveyor.receiver.get_rssi_by_anchor(surveyor.node).items()]
        if not readings:
            return f"  {progress} waiting for {surveyor.receiver.describe_inactive_device()}"
        return f"  {progress} RSSI of {len(readings)}: {'  '.join(readings[:_MAX_SHOWN_ANCHORS])}"

    def _prompt_at_point(
        self, point: Point, instruction: str, keys: str = _QUIT, check_timeout: Callable[[], None] | None = None
    ) -> str:
        """Prompt the user to go to `point`, and return the key pressed: one of `keys`, or _ENTER."""
        points = self._surveyor.points
        heading = f"Point {points.index(point) + 1} of {len(points)}: x = {point.x:g}, y = {point.y:g}"
        if any(other.floor != point.floor for other in points):
            heading += f", {self._surveyor.session.site.get_floor_name(point.floor)}"
        self._surveyor.move_simulated_tag(point)
        # Discard type-ahead: an Enter that was pressed at the previous point must not record this one.
        while sys.stdin.isatty() and self._input_lines.qsize():
            if (line := self._input_lines.get()) is None or line.lower().startswith(_QUIT):
                return _QUIT
            time.sleep(_READER_DELAY_S)
        while True:
            self._console.print(f"{heading}. {instruction}")
            self._wait_until(self._input_lines.qsize, check_timeout)
            line = self._input_lines.get()
            key = _QUIT if line is None else line[:1].lower()
            if key in (_ENTER, *keys):
                return key

    def _record_label(self, label: Label) -> bool:
        """Record `label`, and return whether it was saved."""
        surveyor = self._surveyor
        surveyor.start_recording(label)
        self._wait_until(lambda: not surveyor.recording)
        self._console.print(surveyor.error_message or surveyor.message)
        return not surveyor.error_message

    def _describe_undo(self) -> str:
        operation = self._surveyor.file.next_undo
        return f"u undoes the {operation.description}, " if operation else ""

    def _undo_last_operation(self) -> None:
        surveyor = self._surveyor
        surveyor.set_status("There is nothing to undo.")
        if operation := surveyor.file.next_undo:
            surveyor.undo(operation.id)
        self._console.print(surveyor.message)
