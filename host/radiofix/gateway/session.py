"""A session with the gateways: logs fixes, acknowledges them once they are on disk, and serves releases."""

import json
import struct
from collections.abc import Callable, Sequence
from typing import Self

from cryptography.fernet import InvalidToken

from radiofix_node.protocol import messages

from ..log import requests
from ..log.fix_log import FixLog
from ..log.records import Fix
from ..site import Site
from .acks import Acknowledger
from .backlog_receiver import BacklogReceiver
from .clock import HOST_CLOCK, Clock
from .health import HealthTracker
from .ports import Connection
from .release_server import ReleaseServer, make_offer_cipher
from .reports import decode_report
from .routes import RoutingTable

COMMIT_INTERVAL_S = 0.25  # batches the disk writes, and bounds the delay of an acknowledgement
_POLL_INTERVAL_S = 0.005
_IDLE_POLL_INTERVAL_S = 0.05  # for a session without a serial port
_HEARTBEAT_INTERVAL_S = 1.0
_HEARTBEAT = bytes([0, messages.ACKS])  # no hops and no acknowledgement; the gateway answers with a receipt
_GATEWAY_TIMEOUT_S = 4.0
_SOURCE_TIMEOUT_S = 2 * _GATEWAY_TIMEOUT_S
_STARTUP_TIMEOUT_S = 8.0
_STATUS_MARGIN_S = 2  # beyond the status timeout, so that a silent anchor is reported as dead
_NODE_NUMBER_BYTES = 2
_ARRIVAL_TIMED_KINDS = (messages.FIXES, messages.UPLOAD_START)  # timestamps are computed from their arrival time
# Raised by a line that is no uplink message, such as a current meter's samples.
_MALFORMED_MESSAGE_ERRORS = (struct.error, LookupError, ValueError, RecursionError, InvalidToken)


class RadioSession:
    """A command's access to the site's nodes: directly (`GatewaySession`) or through a monitor (`LogClient`).

    `request_flags` has the flags to send with each node's acknowledgements, by node number.
    """

    def __init__(self, site: Site, log: FixLog, clock: Clock) -> None:
        self.site = site
        self.log = log
        self.clock = clock
        self.health = HealthTracker(site, log, clock)
        self.releases = ReleaseServer()
        self.request_flags: dict[int, int] = {}
        self.port: str | None = None  # the first of the serial ports that is open
        self.is_simulated = log.is_simulated

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @property
    def is_connected(self) -> bool:
        """Whether a gateway, or another source of fixes, is responding."""
        raise NotImplementedError

    def step(self) -> list[Fix]:
        """Receive for up to COMMIT_INTERVAL_S, and return the new fixes, which are by then on disk."""
        raise NotImplementedError

    def wait_for_gateway(self) -> bool:
        """Return whether a gateway responds within the startup timeout. Opening its port may have reset it."""
        end_s = self.clock.time() + _STARTUP_TIMEOUT_S
        while not self.is_connected and self.clock.time() < end_s:
            self.step()
        return self.is_connected

    def request_statuses(self, timeout_s: float | None) -> None:
        """Request every node's status, and wait for them. With no `timeout_s`, wait until a silent anchor is dead."""
        if timeout_s is None:
            timeout_s = self.health.status_timeout_s + _STATUS_MARGIN_S
        start_s = self.clock.time()
        pending_nodes = set(self.site.node_names)
        while pending_nodes and self.clock.time() < start_s + timeout_s:
            pending_nodes -= {node for node, status in self.health.statuses.items() if status.t >= start_s}
            self.request_flags = dict.fromkeys(pending_nodes, messages.REQUEST_STATUS)
            self.step()
        self.request_flags = {}


class GatewaySession(RadioSession):
    """A session that owns the serial `ports` of any number of gateways. Construction raises as `open_port` does.

    `handlers` has a function (node, hop count, message) for each message kind. `sources` are called before each
    commit, to add fixes of another origin; such a source sets `source_online_s` to the steady time while it is up.
    """

    def __init__(self, site: Site, log: FixLog, ports: Sequence[str], clock: Clock | None = None) -> None:
        self._connections = [Connection(name) for name in ports]
        super().__init__(site, log, clock or (self._connections[0].clock if ports else HOST_CLOCK))
        self.has_ports = bool(ports)
        self.was_paused = False  # whether the last step followed a pause, and so may have dropped reports
        self.routes = RoutingTable()
        self.port = next(iter(ports), None)
        self._acks = Acknowledger(log, self.health, self.routes)
        self._backlog_receiver = BacklogReceiver(log, self.clock)
        self._upload_responses: dict[int, bytes] = {}  # by node; sent after the next commit
        self.source_online_s = float("-inf")
        self.sources: list[Callable[[], None]] = []
        self.handlers: dict[int, Callable[[int, int, bytes], None]] = {
            messages.FIXES: self._handle_fixes,
            messages.STATUS: self._handle_status,
            messages.FETCH: self._handle_fetch,
            messages.UPLOAD_START: self._handle_upload,
            messages.UPLOAD_BLOCK: self._handle_upload,
        }
        self._new_fixes: list[Fix] = []
        self._client_request_flags: dict[int, int] = {}
        self._committed_s = self._heartbeat_s = float("-inf")
        self.reload_site()

    def reload_site(self) -> None:
        """Load the site's node names, and store them in the log. Call it again after the site has changed."""
        self._node_names = self.site.node_names
        self.log.set_node_names(self.site.numbered_anchors, self.site.tracked_names)

    def __exit__(self, _exception_type: object = None, error: object = None, *_: object) -> None:
        for connection in self._connections:
            connection.close()
        if not isinstance(error, Exception):  # after an error the disk may be full, so nothing is written
            self.health.save(is_running=False)
            self.log.commit()

    @property
    def is_gateway_responding(self) -> bool:
        """Whether a gateway on one of the serial ports has sent a receipt within the timeout."""
        now_s = self.clock.time()
        return any(
            connection.last_receipt_s is not None and now_s - connection.last_receipt_s < _GATEWAY_TIMEOUT_S
            for connection in self._connections
        )

    @property
    def is_connected(self) -> bool:
        """Whether a gateway, or another source of fixes, is responding."""
        return self.is_gateway_responding or self.clock.time() - self.source_online_s < _SOURCE_TIMEOUT_S

    def add_fix(self, fix: Fix) -> None:
        """Add `fix` to the log and to the next result of `step`, unless it is a duplicate, erased or retired."""
        if self.log.add_fix(fix, store=fix.node not in self.site.retired):
            self._new_fixes.append(fix)
            self.health.record_fix(fix)

    def step(self) -> list[Fix]:
        """Receive until the next commit is due, commit, acknowledge, and return the new fixes."""
        self.was_paused = False
        while True:
            for connection in self._connections:
                for line in connection.poll():
                    self._handle_line(connection, line)
                if connection.is_delayed:  # receive for a whole interval, or a slow caller would get no fix at all
                    self._committed_s = self.clock.time()
                    self.was_paused = True
            is_commit_due = self.clock.time() - self._committed_s >= COMMIT_INTERVAL_S
            if is_commit_due or self._upload_responses:  # an uploading tag waits for its response
                return self._commit()
            self.clock.sleep(_POLL_INTERVAL_S if self._connections else _IDLE_POLL_INTERVAL_S)

    def _handle_line(self, connection: Connection, line: bytes) -> None:
        """Dispatch an uplink line: hop count, path, node number and message. A malformed one is ignored.

        A report that was buffered while the host was paused is dropped unacknowledged, so that the tag retransmits
        its fixes with their current ages.
        """
        hops = line[messages.HOP_COUNT_OFFSET]
        node_offset = messages.NEXT_HOP_OFFSET + hops
        message_offset = node_offset + _NODE_NUMBER_BYTES
        path = line[messages.NEXT_HOP_OFFSET : node_offset]
        node = int.from_bytes(line[node_offset:message_offset], "little")
        message = line[message_offset:]
        try:
            if hops <= messages.MAX_HOPS and (handler := self.handlers.get(message[0])):
                self.routes.update_route(node, connection, path)
                if not (connection.is_delayed and message[0] in _ARRIVAL_TIMED_KINDS):
                    handler(node, hops, message)
        except _MALFORMED_MESSAGE_ERRORS:
            return

    def _handle_fixes(self, node: int, hops: int, message: bytes) -> None:
        now_s = self.clock.time()
        report = decode_report(message, node, hops, now_s, self._node_names, skew_s=self.clock.wall_time() - now_s)
        self._acks.register_report(node, report.session, report.oldest_number)
        for fix in report.fixes:
            self.add_fix(fix)

    def _handle_upload(self, node: int, hops: int, message: bytes) -> None:
        fixes, response = self._backlog_receiver.handle_request(node, hops, message, self._node_names)
        for fix in fixes:
            self.add_fix(fix)
        self._upload_responses[node] = response

    def _handle_status(self, node: int, hops: int, message: bytes) -> None:
        self.health.record_status(node, json.loads(message[1:]), hops)

    def _handle_fetch(self, node: int, _hops: int, message: bytes) -> None:
        if node in self._client_request_flags:
            encrypted = requests.get_offer(self.log, node)
            self.releases.offers[node] = make_offer_cipher(self.site).decrypt(encrypted) if encrypted else b""
        self.routes.send(node, self.releases.get_chunk(node, message))

    def _serve_log_clients(self) -> None:
        """Read the requests that other commands have put in the log, and write back progress and health."""
        self._client_request_flags = requests.get_requests(self.log, self.clock.wall_time())
        for node in self._client_request_flags.keys() & self.releases.served_bytes.keys():
            requests.set_served_bytes(self.log, node, self.releases.served_bytes.pop(node))
        if self._client_request_flags:
            self.health.save()

    def _commit(self) -> list[Fix]:
        """Commit the log, then send the acknowledgements and upload responses. Return the new fixes."""
        now_s = self._committed_s = self.clock.time()
        upload_responses = self._upload_responses
        self._upload_responses = {}  # discarded if the commit fails
        for source in self.sources:
            source()
        self._serve_log_clients()
        is_heartbeat_due = now_s - self._heartbeat_s >= _HEARTBEAT_INTERVAL_S
        if is_heartbeat_due:
            self._heartbeat_s = now_s
            self.health.update_connection(self.is_connected)
            for connection in self._connections:
                connection.send(_HEARTBEAT)
        self._acks.queue_acks(self.request_flags | self._client_request_flags, now_s, include_anchors=is_heartbeat_due)
        self.log.commit()
        self.routes.send_acks()
        for node, response in upload_responses.items():
            self.routes.send(node, response)
        new_fixes = self._new_fixes
        self._new_fixes = []
        return new_fixes
