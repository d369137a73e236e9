"""Tracks which fix numbers of one session of one tag were received, for acknowledgements and loss counts."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from radiofix_node.protocol import messages

_MAX_NEWEST_OFFSET = 0xFFFF  # its field in an acknowledgement has 16 bits


class AckProgress(NamedTuple):
    """The fields of a selective acknowledgement, in the order of `messages.ACK`."""

    cumulative_number: int  # no fix up to this number is awaited
    newest_offset: int  # the highest received number, minus `cumulative_number`
    received_bits: int  # bit i is set if the fix numbered cumulative_number + 1 + i was received


@dataclass
class Stream:
    """One row of the `streams` table, whose columns have these names."""

    id: int
    counted_from: int | None = None  # lower numbers predate this log, and do not count as lost
    released: int = 0  # the tag no longer holds any fix up to this number
    first_ms: int | None = None
    last_ms: int | None = None
    earlier_lost: int = 0  # the loss count that was migrated from format 1
    edges: list[int] = field(default_factory=list)  # the sorted bounds of the received ranges [start, end)

    def has_received(self, number: int) -> bool:
        """Return whether the fix `number` was received."""
        return bool(bisect.bisect(self.edges, number) % 2)

    def mark_received(self, number: int, t_ms: int) -> bool:
        """Record the fix `number` with the epoch time `t_ms`. Return False if it is a duplicate."""
        if self.has_received(number):
            return False
        for edge in (number, number + 1):
            index = bisect.bisect_left(self.edges, edge)
            if index < len(self.edges) and self.edges[index] == edge:
                del self.edges[index]  # adjacent ranges merge
            else:
                self.edges.insert(index, edge)
        self.first_ms = t_ms if self.first_ms is None else min(self.first_ms, t_ms)
        self.last_ms = t_ms if self.last_ms is None else max(self.last_ms, t_ms)
        return True

    @property
    def max_number(self) -> int:
        """The highest received number, or 0."""
        return self.edges[-1] - 1 if self.edges else 0

    def get_ack_progress(self) -> AckProgress:
        """Return what to acknowledge. Fixes that the tag has released count as received."""
        index = bisect.bisect(self.edges, self.released + 1)
        is_in_range = index % 2
        cumulative_number = self.edges[index] - 1 if is_in_range else self.released
        if self.max_number <= cumulative_number:
            return AckProgress(cumulative_number, 0, 0)
        received_bits = sum(self.has_received(cumulative_number + 1 + bit) << bit for bit in range(messages.ACK_WINDOW))
        newest_offset = min(self.max_number - cumulative_number, _MAX_NEWEST_OFFSET)
        return AckProgress(cumulative_number, newest_offset, received_bits)

    def count_lost(self, has_ended: bool) -> int:
        """Return how many fixes are missing and released by the tag; if the session `has_ended`, all missing ones."""
        start = self.counted_from or (self.edges[0] if self.edges else 1)
        end = max(self.max_number if has_ended else 0, self.released) + 1
        ranges = zip(self.edges[::2], self.edges[1::2], strict=True)
        received_count = sum(max(min(range_end, end) - max(range_start, start), 0) for range_start, range_end in ranges)
        return self.earlier_lost + max(end - start, 0) - received_count
