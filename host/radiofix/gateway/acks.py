"""Builds the acknowledgements of the tags' reports. They also carry the host's request flags to each node."""

import struct
from typing import NamedTuple

from radiofix_node.protocol import messages

from ..log.fix_log import FixLog
from .health import HealthTracker
from .routes import RoutingTable

_MAX_STATUS_AGE_S = 600  # then a tag's status is requested again
_SESSION_MASK = 0xFFFF  # an acknowledgement has only the low 16 bits of the session number


class _PendingReport(NamedTuple):
    session: int
    oldest_number: int  # of the fixes that the tag still holds


class Acknowledger:
    """Collects the tags that have reported, and queues one acknowledgement for each in the routing table."""

    def __init__(self, log: FixLog, health: HealthTracker, routes: RoutingTable) -> None:
        self._log = log
        self._health = health
        self._routes = routes
        self._pending_reports: dict[int, _PendingReport] = {}  # by node
        self._status_requested_s: dict[int, float] = {}  # by node

    def register_report(self, node: int, session: int, oldest_number: int) -> None:
        """Record that `node` needs an acknowledgement, and holds no fix numbered below `oldest_number`."""
        self._pending_reports[node] = _PendingReport(session, max(oldest_number, 1))

    def _is_status_outdated(self, node: int, now_s: float) -> bool:
        status = self._health.statuses.get(node)
        session = self._pending_reports[node].session
        return not status or status.session < session or now_s - status.t > _MAX_STATUS_AGE_S

    def queue_acks(self, request_flags: dict[int, int], now_s: float, include_anchors: bool) -> None:
        """Queue the pending acknowledgements, with each node's `request_flags`. Send them only after a log commit.

        With `include_anchors`, each anchor that has request flags gets an otherwise empty acknowledgement.
        """
        # Only one tag's status is requested at a time, since a status occupies the serial link as long as three fixes.
        outdated_nodes = (node for node in self._pending_reports if self._is_status_outdated(node, now_s))
        status_node = min(outdated_nodes, key=lambda node: self._status_requested_s.get(node, 0), default=None)
        for node, (session, oldest_number) in self._pending_reports.items():
            flags = request_flags.get(node, 0)
            if node == status_node:
                flags |= messages.REQUEST_STATUS
                self._status_requested_s[node] = now_s
            progress = self._log.get_ack_progress(node, session, oldest_number)
            self._routes.queue_ack(node, struct.pack(messages.ACK, node, session & _SESSION_MASK, *progress, flags))
        self._pending_reports = {}
        if include_anchors:
            for node, flags in request_flags.items():
                if flags and node <= messages.MAX_ANCHOR:
                    self._routes.queue_ack(node, struct.pack(messages.ACK, node, 0, 0, 0, 0, flags))
