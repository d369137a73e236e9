"""The timing of the replies to a ping, counted from its end. The build inlines all of it, so no node loads this."""

from ..viper import inline

LEAD_US = 800  # before the first slot; an anchor decrypts the ping and encrypts its reply in this time
# A reply's airtime, 0.86 ms, and the difference of two backoffs of carrier sense, 99% of which are below 0.54 ms.
SLOT_US = 1400
MAX_TRANSIT_US = 2200  # from the start of a slot to the arrival of its reply, on an idle channel
# A tag's longest wait allows for a busy channel, a garbage collection, and the 2 ms slots of firmware before 0.3.0.
MAX_WINDOW_BASE_MS = 15
MAX_WINDOW_SLOT_MS = 2
LATE_MARGIN_MS = 4  # after a late reply; it covers one frame of 400 bytes


@inline
def get_slot(anchor_number: int, slot_count: int) -> int:
    """Return the index of an anchor's slot, for its replies and its beacons."""
    return (anchor_number - 1) % slot_count


@inline
def get_slot_start_us(slot: int) -> int:
    """Return the time at which an anchor sends its reply in `slot`."""
    return LEAD_US + slot * SLOT_US


@inline
def get_max_delay_ms(slot: int) -> int:
    """Return the largest difference of tick counts between a ping and a punctual reply in `slot`."""
    return (get_slot_start_us(slot) + MAX_TRANSIT_US + 999) // 1000


@inline
def get_window_ms(slot_count: int) -> int:
    """Return for how long a tag waits for punctual replies: until the last one's tick has ended."""
    return get_max_delay_ms(slot_count - 1) + 1


@inline
def get_late_window_ms(delay_ms: int, later_slot_count: int) -> int:
    """Return for how long a tag waits after a late reply, which took `delay_ms` and precedes `later_slot_count`."""
    return delay_ms + later_slot_count * MAX_WINDOW_SLOT_MS + LATE_MARGIN_MS


@inline
def get_max_window_ms(slot_count: int) -> int:
    """Return the longest time for which a tag waits."""
    return MAX_WINDOW_BASE_MS + slot_count * MAX_WINDOW_SLOT_MS
