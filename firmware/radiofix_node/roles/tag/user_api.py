"""The tag's interface for the user's program. It is a separate module, so that other tags save its heap."""

import json

from ...positioning import kernel_runner, odometry
from ...protocol import messages
from ...tracker import Fix
from ...viper import const
from .optional_fields import get_zone_state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .fix_loop import Tag
    from .tag_odometry import TagOdometry

_SERIAL_RECEIVE_MS = const(25)  # to read the acknowledgement that arrived during the wait
_TOTAL_MASK = const(0x1FFFFFFF)  # the odometry's totals wrap, so that they stay small integers
_TOTAL_SIGN = const(0x10000000)


def _check_length(name: str, length_mm: int, min_mm: int) -> None:
    if not isinstance(length_mm, int) or not min_mm <= length_mm <= odometry.MAX_MOVE_MM:
        limits = (min_mm, odometry.MAX_MOVE_MM)
        raise ValueError("%s is %r; expected a whole number of mm from %d to %d" % ((name, length_mm) + limits))


class UserTag:
    """What `radiofix_node.start` returns. `wait()` sleeps until a fix is due; iterating waits and takes each fix."""

    def __init__(self, tag: "Tag") -> None:
        self._tag = tag
        tag.max_upload_ms = 0  # one block of the flash queue per fix, since the program waits for `fix` to return
        # Only the calls that add odometry write these totals, and only `_collect_motion` writes the collected ones,
        # so an interrupt handler loses no update. All exist from the start, so that it allocates nothing.
        self._odometry_kind = odometry.NO_INPUT
        self._total_x_mm = self._total_y_mm = self._total_distance_mm = 0
        self._collected_mm = (0, 0, 0)
        self._last_fix: "Fix | None" = None
        Fix.details_loader = self._load_details

    def _load_details(self, fix: Fix) -> None:
        """Record the scan and the velocity of every later fix, and of `fix` if the tag still holds its scan."""
        from .fix_recorder import FixRecorder

        tag = self._tag
        tag.fix_recorder = tag.fix_recorder or FixRecorder(tag.scan_buffer, tag.node.release_directory)
        if fix.time_ms == tag.last_fix_ms:
            tag.fix_recorder.add_details(fix, tag.elapsed_ms)
        else:
            fix.scan = fix.velocity = None

    def _mark_app(self, is_running: bool) -> None:
        if self._tag.phase_marker:
            self._tag.phase_marker.mark_app(is_running)

    def wait(self, deep: bool = False) -> None:
        """Sleep until the next fix is due. With `deep`, a long wait uses deep sleep, which restarts the program."""
        self._collect_motion()  # so that it is saved before deep sleep
        self._mark_app(False)
        self._tag.wait_for_fix(deep)
        self._mark_app(True)

    def fix(self) -> "Fix":
        """Take a fix now, report it and return it. The board restarts in this call when an update has arrived."""
        tag = self._tag
        tag_odometry = self._collect_motion()
        if tag_odometry:
            tag_odometry.start_fix()
        status = tag.take_fix()
        self._mark_app(True)
        fix_words = tag.kernel.state if tag.kernel else (0,) * kernel_runner.FIX_WORDS
        fix = self._last_fix = get_zone_state(tag).create_fix(status, fix_words, tag.elapsed_ms)
        fix.time_ms = tag.last_fix_ms
        if tag.fix_recorder:
            tag.fix_recorder.add_details(fix, tag.elapsed_ms)
        if tag_odometry:
            tag_odometry.finish_fix(fix)
        return fix

    def add_displacement(self, dx: float, dy: float) -> None:
        """Add metres moved, in the odometry's own frame, to the next fix. Raises ValueError unless within 1000 m."""
        from ...positioning.odometry import convert_to_mm

        self.add_displacement_mm(convert_to_mm("dx", dx), convert_to_mm("dy", dy))

    def add_displacement_mm(self, dx_mm: int, dy_mm: int) -> None:
        """Do as `add_displacement`, for whole mm. It allocates nothing, so an interrupt handler may call it."""
        _check_length("dx_mm", dx_mm, -odometry.MAX_MOVE_MM)
        _check_length("dy_mm", dy_mm, -odometry.MAX_MOVE_MM)
        self._total_x_mm = self._total_x_mm + dx_mm & _TOTAL_MASK
        self._total_y_mm = self._total_y_mm + dy_mm & _TOTAL_MASK
        self._odometry_kind = odometry.DISPLACEMENT
        if dx_mm or dy_mm:
            self._tag.scheduler.has_moved = True

    def add_distance(self, distance: float) -> None:
        """Add metres moved in an unknown direction, such as one step. Raises ValueError unless from 0 to 1000."""
        from ...positioning.odometry import convert_to_mm

        self.add_distance_mm(convert_to_mm("distance", distance, 0))

    def add_distance_mm(self, distance_mm: int) -> None:
        """Do as `add_distance`, for whole mm. It allocates nothing, so an interrupt handler may call it."""
        _check_length("distance_mm", distance_mm, 0)
        self._total_distance_mm = self._total_distance_mm + distance_mm & _TOTAL_MASK
        self._odometry_kind = self._odometry_kind or odometry.DISTANCE
        if distance_mm:
            self._tag.scheduler.has_moved = True

    def get_position(self) -> "tuple[float, float] | None":
        """Return (x, y) in metres: the last fix, moved by the displacement since then once the heading is known.

        It uses no radio. The result is None if the last fix had no position, or this program has taken none.
        """
        fix = self._last_fix
        if not fix or fix.x is None or fix.y is None:
            return None
        tag_odometry = self._collect_motion()
        x, y = tag_odometry.compute_offset_m() if tag_odometry else (0, 0)
        return fix.x + x, fix.y + y

    def _collect_motion(self) -> "TagOdometry | None":
        """Move what was added since the last call to the tag's odometry, and return that. It is loaded if needed."""
        tag = self._tag
        if self._odometry_kind:
            from .tag_odometry import TagOdometry

            totals_mm = (self._total_x_mm, self._total_y_mm, self._total_distance_mm)
            changes_mm = [
                (total_mm - collected_mm + _TOTAL_SIGN & _TOTAL_MASK) - _TOTAL_SIGN
                for total_mm, collected_mm in zip(totals_mm, self._collected_mm)
            ]
            tag.odometry = tag.odometry or TagOdometry(tag)
            tag.odometry.add_motion(self._odometry_kind, *changes_mm)
            self._collected_mm = totals_mm
        return tag.odometry

    def send(self, **values: "float | str") -> None:
        """Add named numbers, strings or booleans to the next fix.

        Raises TypeError for any other value, and ValueError if the fix's values would exceed 160 bytes as JSON.
        """
        for name, value in values.items():
            if not isinstance(value, (bool, int, float, str)):
                raise TypeError("%s is a %s; expected a number, a string or a boolean" % (name, type(value).__name__))
        merged_values = dict(self._tag.values, **values)
        size = len(json.dumps(merged_values).encode())
        if size > messages.MAX_VALUE_BYTES:
            raise ValueError("the values take %d bytes as JSON; the maximum is %d" % (size, messages.MAX_VALUE_BYTES))
        self._tag.values = merged_values

    async def next_fix(self) -> "Fix":
        """Let other tasks run until a fix is due, and then take it. They are blocked while the tag measures."""
        import asyncio

        tag = self._tag
        clock = tag.node.clock
        wake_ms = tag.get_wake_ms()
        poll_ms = tag.scheduler.start_motion_polling()
        while (remaining_ms := clock.get_remaining_ms(wake_ms)) > 0 and not tag.scheduler.poll_motion():
            await asyncio.sleep_ms(min(remaining_ms, poll_ms))
        if tag.serial_uplink:
            tag.serial_uplink.receive_message(clock.get_deadline(_SERIAL_RECEIVE_MS))
        return self.fix()

    def __iter__(self) -> "UserTag":
        return self

    def __next__(self) -> "Fix":
        self.wait()
        return self.fix()
