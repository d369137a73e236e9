"""Distance-vector routing: an anchor's parent is the neighbour with the lowest cost to a gateway."""

from ..protocol import messages
from ..viper import const, micropython, ptr8
from .link_cost import compute_link_cost

_MAX_COST = const(60)  # ends the count to infinity in a routing loop


class Route:
    """An anchor's `parent` (0 for none) and its `cost`. The route expires after `timeout_s` without an update."""

    def __init__(self, number: int, timeout_s: int) -> None:
        self._number = number  # 0 for a gateway
        self._timeout_s = timeout_s
        self._age_s = 0
        self.parent = 0
        self.cost = messages.NO_ROUTE
        # By neighbour: the exponential moving average of -2 * RSSI in dBm, and whether it was received recently.
        self._attenuations = bytearray(messages.MAX_ANCHOR + 1)
        self._recent_flags = bytearray(messages.MAX_ANCHOR + 1)

    def make_root(self, cost: int) -> None:
        """Make this the route of a gateway, which has no parent and sets its own cost."""
        self._number = 0
        self.cost = cost

    @micropython.viper
    def update_neighbour(self, neighbour: int, rssi_dbm: int, cost: int, neighbour_parent: int) -> None:
        """Process the route `cost` that `neighbour` announced, and make it the parent if that lowers the cost.

        `neighbour` must be at most MAX_ANCHOR.
        """
        attenuations = ptr8(self._attenuations)
        number = int(self._number)
        attenuation = 1 if rssi_dbm >= 0 else 255 if rssi_dbm < -127 else -2 * rssi_dbm
        previous = attenuations[neighbour]
        if previous:
            attenuation = 3 * previous + attenuation + 2 >> 2
        attenuations[neighbour] = attenuation
        ptr8(self._recent_flags)[neighbour] = 1
        mean_rssi_dbm = 0 - attenuation >> 1
        cost += compute_link_cost(mean_rssi_dbm)
        if cost > _MAX_COST or neighbour_parent == number:  # split horizon
            cost = messages.NO_ROUTE
        if number and (neighbour == int(self.parent) or cost < int(self.cost)):
            self.parent = 0 if cost == messages.NO_ROUTE else neighbour
            self.cost = cost
            self._age_s = 0

    def advance_second(self) -> None:
        """Age the route by one second, and delete it at its timeout."""
        self._age_s += 1
        if self._number and self._age_s > self._timeout_s:
            self.parent = 0
            self.cost = messages.NO_ROUTE
            self._age_s = 0

    def pop_neighbours(self, max_count: int) -> "list[list[int]]":
        """Return the number and RSSI in dBm of the strongest neighbours that were received since the last call."""
        neighbours = []
        while (number := self._recent_flags.find(b"\1")) >= 0:
            neighbours.append((self._attenuations[number], number))
            self._recent_flags[number] = 0
        return [[number, -(attenuation // 2)] for attenuation, number in sorted(neighbours)[:max_count]]
