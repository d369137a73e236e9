"""Downlink routing. A message to a node takes the reverse of the path of that node's last uplink message."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from radiofix_node.protocol import messages

from .ports import Connection

_MAX_ACKS_PER_LINE = 13  # with the longest route, such a line just fits a node's serial input buffer


class _Route(NamedTuple):
    connection: Connection
    path: bytes  # the numbers of the anchors from the gateway to the node

    def send(self, message: bytes) -> None:
        self.connection.send(bytes([len(self.path)]) + self.path + message)


class RoutingTable:
    """The route to each node that has been received, and the acknowledgements that are queued on each route."""

    def __init__(self) -> None:
        self._routes: dict[int, _Route] = {}
        self._acks: dict[_Route, list[bytes]] = defaultdict(list)

    def update_route(self, node: int, connection: Connection, path: bytes) -> None:
        """Store the route to `node`, and to each anchor on `path`, which has their numbers from the gateway on."""
        self._routes[node] = _Route(connection, path)
        for hop_count, anchor in enumerate(path, 1):
            self._routes[anchor] = _Route(connection, path[:hop_count])

    def get_relay(self, node: int) -> int | None:
        """Return the last anchor on the route to `node`, or None if it has no route or its own serial port."""
        route = self._routes.get(node)
        return route.path[-1] if route and route.path else None

    def send(self, node: int, message: bytes) -> None:
        """Send `message` to `node`. Raises KeyError if it has no route."""
        self._routes[node].send(message)

    def queue_ack(self, node: int, ack: bytes) -> None:
        """Queue `ack` for `send_acks`. It is dropped if `node` has no route."""
        if node in self._routes:
            self._acks[self._routes[node]].append(ack)

    def send_acks(self) -> None:
        """Send the queued acknowledgements. Those with the same route are batched into one line."""
        for route, acks in self._acks.items():
            for batch in itertools.batched(acks, _MAX_ACKS_PER_LINE, strict=False):
                route.send(bytes([messages.ACKS]) + b"".join(batch))
        self._acks.clear()
