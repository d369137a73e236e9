"""The time that a site's anchors share. It is monotonic, so a replayed frame's time is always in the past."""

from ..hal import storage
from ..protocol import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hardware import Clock
    from .radio_link import RadioLink

# A frame's site time is rounded up, and its arrival time down. Without this correction the anchors would keep advancing
# each other's clocks, by about 0.5% in beacon mode.
ROUNDING_MS = 1


class SiteClock:
    """Maintains the site time of an anchor's `link`.

    `join_lead_ms` is the site time at which this anchor started, less the link's; it is above -SPAN_MS.
    """

    def __init__(self, clock: "Clock", link: "RadioLink") -> None:
        self._clock = clock
        self._link = link
        self._era = int(storage.read_text(storage.ERA) or "0")
        self.join_lead_ms = 0

    def get_site_ms(self) -> int:
        """Return the current site time, counted from the start of the link's span."""
        return self._link.site_ms + self._clock.ticks_diff(self._clock.ticks_ms(), self._link.sync_ticks_ms)

    def synchronize_time(self) -> None:
        """Set the site time to that of the last received frame, less ROUNDING_MS."""
        link = self._link
        self._shift_join_time(link.get_time_lead_ms() if link.span else 0)
        link.synchronize_time(self._clock.ticks_add(link.get_arrival_ms(), ROUNDING_MS))
        self._store_era()

    def start_era(self) -> None:
        """Set the site time later than any that this anchor has used. For an anchor with no neighbour."""
        self._link.span = self._era + 1 << messages.ERA_BITS
        self._link.sync_ticks_ms = self._clock.ticks_ms()
        self._store_era()

    def rebase_time(self) -> None:
        """Move the link's reference tick count to the present, so that tick differences cannot wrap."""
        link = self._link
        now_ms = self._clock.ticks_ms()
        elapsed_ms = self._clock.ticks_diff(now_ms, link.sync_ticks_ms)
        self._shift_join_time(elapsed_ms)
        span_count, link.site_ms = divmod(link.site_ms + elapsed_ms, messages.SPAN_MS)
        link.span += span_count
        link.sync_ticks_ms = now_ms

    def _shift_join_time(self, advance_ms: int) -> None:
        self.join_lead_ms = max(self.join_lead_ms - advance_ms, 1 - messages.SPAN_MS)

    def _store_era(self) -> None:
        if self._link.span >> messages.ERA_BITS > self._era:
            self._era = self._link.span >> messages.ERA_BITS
            storage.write_text(storage.ERA, str(self._era))
