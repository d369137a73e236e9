"""An anchor's queue of frames that are scheduled for transmission."""

from ..viper import const, micropython

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hardware import Clock

_CAPACITY = const(24)
_DUE_MS = const(0)  # an index into a queued frame


class SendQueue:
    """`frames` holds (due time, kind, destination, message), earliest first. A full queue drops the new frame."""

    def __init__(self, clock: "Clock") -> None:
        self._clock = clock
        self.frames: "list[tuple[int, int, int, bytes | bytearray]]" = []
        self.dropped_count = 0

    @micropython.native
    def add_frame(self, due_ms: int, kind: int, destination: int, message: "bytes | bytearray") -> None:
        """Insert a frame that is to be sent at the tick count `due_ms`."""
        frames = self.frames
        index = len(frames)
        if index == _CAPACITY:
            self.dropped_count += 1
            return
        while index and self._clock.ticks_diff(due_ms, frames[index - 1][_DUE_MS]) < 0:  # type: ignore[arg-type]
            index -= 1
        frames.insert(index, (due_ms, kind, destination, message))

    def get_next_deadline(self, timer_ms: int) -> int:
        """Return the earlier of the first frame's due time and the tick count `timer_ms`."""
        if not self.frames:
            return timer_ms
        due_ms, _, _, _ = self.frames[0]
        return due_ms if self._clock.ticks_diff(due_ms, timer_ms) < 0 else timer_ms
