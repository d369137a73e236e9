"""A tag's odometry between and at its fixes. It is loaded when the user's program first gives any."""

import math
import struct

from ...positioning import odometry
from ...protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...tracker import Fix
    from .tag_types import TagState


class TagOdometry:
    """Collects the motion since the last fix, and passes it to the odometry kernel and to the fix's record."""

    def __init__(self, tag: "TagState") -> None:
        self._tag = tag
        self._runner = odometry.load_odometry(tag.kernel, tag.node.release_directory) if tag.kernel else None
        self._kind = odometry.NO_INPUT
        self._x_mm = self._y_mm = self._distance_mm = 0
        self._input = (odometry.NO_INPUT, 0, 0)  # of the fix that is being taken
        tag.has_optional_fields = True

    def add_motion(self, kind: int, x_mm: int, y_mm: int, distance_mm: int) -> None:
        """Add to the motion since the last fix. Once a displacement has been given, distances are not used."""
        if self._kind != odometry.DISPLACEMENT:
            self._kind = kind
        self._x_mm += x_mm
        self._y_mm += y_mm
        self._distance_mm += distance_mm

    def start_fix(self) -> None:
        """Make the motion so far the input of the next fix."""
        x_mm = self._x_mm if self._kind == odometry.DISPLACEMENT else self._distance_mm
        self._input = (self._kind, odometry.limit_length(x_mm), odometry.limit_length(self._y_mm))
        self._x_mm = self._y_mm = self._distance_mm = 0
        if self._runner:
            self._runner.set_input(*self._input)

    def finish_fix(self, fix: "Fix") -> None:
        """Set the odometry's fields of `fix`, and keep the tag at its moving interval if it moved."""
        odometry.annotate_fix(fix, *self._get_output())
        scheduler = self._tag.scheduler
        scheduler.has_moved = False
        if self._has_motion():
            scheduler.keep_awake()

    def _has_motion(self) -> bool:
        _, x_mm, y_mm = self._input
        return bool(x_mm or y_mm)

    def _get_output(self) -> "tuple[int, int, int]":
        return self._runner.get_output() if self._runner else (odometry.IGNORED, 0, 0)

    def encode_entry(self, has_readings: bool) -> bytes:
        """Return the entry for the fix's record. Without readings or motion it is empty, so that it can be skipped."""
        kind, x_mm, y_mm = self._input
        if not kind or not (has_readings or self._has_motion()):
            return b""
        usage, heading_x, heading_y = self._get_output()
        heading = odometry.UNKNOWN_HEADING
        if heading_x or heading_y:
            heading = round(math.atan2(heading_y, heading_x) * odometry.HEADING_STEPS_PER_RAD)
        payload = struct.pack(odometry.ENTRY_FIELDS, kind, usage, x_mm, y_mm, heading)
        return bytes((messages.VALUES_ENTRY, len(payload))) + payload

    def compute_offset_m(self) -> "tuple[float, float]":
        """Return the displacement since the last fix in the site's frame, which is zero until the heading is known."""
        _, heading_x, heading_y = self._get_output()
        divisor = 1000.0 * odometry.HEADING_SCALE
        x = self._x_mm / divisor
        y = self._y_mm / divisor
        return x * heading_x - y * heading_y, x * heading_y + y * heading_x

    def get_state(self) -> "list[int]":
        """Return the pending motion and the filter's words, for `restore_state` after deep sleep."""
        words = list(self._runner.persistent_words) if self._runner else []
        return [self._kind, self._x_mm, self._y_mm, self._distance_mm] + words

    def restore_state(self, state: "list[int]") -> None:
        """Restore the result of `get_state`, which must be of the same model."""
        self.add_motion(state[0], state[1], state[2], state[3])
        if self._runner:
            for index, word in enumerate(state[4:]):
                self._runner.persistent_words[index] = word
            self._runner.set_input(odometry.NO_INPUT, 0, 0)
