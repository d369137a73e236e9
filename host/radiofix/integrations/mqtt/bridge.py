"""Bridges monitors on several computers through an MQTT broker, for `monitor --feed` and `monitor --join`.

The publisher sends signed batches of fixes from its log, and repeats each until the subscriber's receipt arrives.
"""

import hmac
import logging
import math
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from ...gateway.clock import compute_age_s
from ...gateway.node_status import NodeStatus
from ...gateway.session import GatewaySession
from ...log import feed_queue
from ...log.records import Event, Fix
from .broker import Broker

log = logging.getLogger(__name__)
_HEARTBEAT_INTERVAL_S = 2.0  # between empty batches
_RESEND_INTERVAL_S = 2.0
_FEED_TIMEOUT_S = 4 * _HEARTBEAT_INTERVAL_S
_SIGNATURE_CHARS = 64  # SHA-256 in hexadecimal
_MAX_BATCH_FIXES = 400
_MAX_STATUS_AGE_S = 5.0  # the subscriber dates a status by its arrival, so an older one is not sent
_MAX_PENDING_RECEIPTS = 16  # a late receipt for any of these attempts is accepted; the oldest is dropped
_MAX_REJECTED_TOPICS = 10  # further ones are ignored without a warning


class _Batch(BaseModel):
    """The JSON that follows the signature in a message. Its field names are part of the protocol."""

    connected: bool
    sent_t: float  # on the publisher's wall clock, from which the age of each fix follows
    behind: bool = False  # more fixes are queued, so a tag without recent fixes is not marked as away
    simulated: bool = False
    fixes: list[Fix]
    statuses: dict[int, NodeStatus]


def _sign(key: bytes, body: bytes) -> bytes:
    """Return the HMAC-SHA-256 of `body` in hexadecimal, under a key derived from the site's."""
    return hmac.digest(hmac.digest(key, b"radiofix 2 feed", "sha256"), body, "sha256").hex().encode()


def _make_receipt(key: bytes, payload: bytes) -> bytes:
    return _sign(key, b"receipt" + payload[:_SIGNATURE_CHARS])


class BridgePublisher:
    """A listener of the monitor that publishes the log's feed queue to `topic`, one batch at a time."""

    def __init__(self, broker: Broker, session: GatewaySession, topic: str) -> None:
        self._broker = broker
        self._session = session
        self._topic = topic
        self._key = session.site.load_key()
        self._sent_s = -math.inf
        self._pending_receipts: dict[bytes, int] = {}  # by receipt, the batch's last index in the queue

    def _make_batch(self, queued: feed_queue.QueuedFixes, now_s: float) -> _Batch:
        session = self._session
        min_status_s = max(self._sent_s, now_s - _MAX_STATUS_AGE_S)
        return _Batch(
            connected=session.is_connected,
            sent_t=session.clock.wall_time(),
            behind=queued.is_full,
            simulated=session.is_simulated,
            fixes=queued.fixes,
            statuses={node: status for node, status in session.health.statuses.items() if status.t >= min_status_s},
        )

    def __call__(self, _fixes: list[Fix], _events: list[Event]) -> None:
        """Remove the confirmed fixes from the queue, and publish the next batch if it is due."""
        fix_log = self._session.log
        now_s = self._session.clock.time()
        for message in self._broker.pop_messages():
            if (last_index := self._pending_receipts.get(bytes(message.payload))) is not None:
                feed_queue.remove_fixes(fix_log, last_index)
                self._pending_receipts = {}
        if self._pending_receipts:
            interval_s = _RESEND_INTERVAL_S
        else:
            interval_s = _HEARTBEAT_INTERVAL_S if feed_queue.is_empty(fix_log) else 0
        if now_s - self._sent_s < interval_s or not self._broker.client.is_connected():
            return
        queued = feed_queue.peek_fixes(fix_log, _MAX_BATCH_FIXES)
        body = self._make_batch(queued, now_s).model_dump_json().encode()
        payload = _sign(self._key, body) + body
        self._broker.client.publish(self._topic, payload)
        self._sent_s = now_s
        if queued.last_index:
            self._pending_receipts[_make_receipt(self._key, payload)] = queued.last_index
            if len(self._pending_receipts) > _MAX_PENDING_RECEIPTS:
                del self._pending_receipts[next(iter(self._pending_receipts))]


class BridgeSubscriber:
    """Receives the batches of feeding monitors, and sends a receipt for each once it is on disk."""

    def __init__(self, broker: Broker, session: GatewaySession) -> None:
        self._broker = broker
        self._session = session
        self._key = session.site.load_key()
        self._online_s: dict[str, float] = {}  # by topic: when that feed's gateway last responded
        self._sent_t: dict[str, float] = {}  # by topic: `sent_t` of its last batch
        self._topics_by_node: dict[int, str] = {}
        self._received_keys: set[tuple[int, int, int]] = set()
        self._rejected_topics: set[str] = set()

    def _parse_batch(self, payload: bytes) -> _Batch | None:
        """Return the batch, or None if it is invalid, wrongly signed, or would mix simulated and real fixes."""
        signature = payload[:_SIGNATURE_CHARS]
        body = payload[_SIGNATURE_CHARS:]
        if not hmac.compare_digest(signature, _sign(self._key, body)):
            return None
        try:
            batch = _Batch.model_validate_json(body)
        except ValidationError:
            return None
        return batch if batch.simulated == self._session.is_simulated else None

    def handle_batch(self, topic: str, payload: bytes) -> None:
        """Log the batch in `payload`, commit, and publish its receipt. An invalid one is ignored, with a warning."""
        session = self._session
        now_s = session.clock.time()
        batch = self._parse_batch(payload)
        if not batch:
            if len(self._rejected_topics) < _MAX_REJECTED_TOPICS and topic not in self._rejected_topics:
                self._rejected_topics.add(topic)
                log.warning(
                    "Ignoring %r: it is simulated, from another version, or not signed with this site's key", topic
                )
            return
        if batch.connected and not batch.behind and batch.sent_t != self._sent_t.get(topic):
            self._online_s[topic] = session.source_online_s = now_s
        self._sent_t[topic] = batch.sent_t
        names = session.site.tracked_names
        for fix in batch.fixes:
            skew_s = fix.t - now_s + compute_age_s(batch.sent_t, fix.t)
            session.add_fix(replace(fix, tag=names.get(fix.node, fix.tag), skew_s=skew_s))
            self._topics_by_node[fix.node] = topic
            self._received_keys.add(fix.key)
        for node, status in batch.statuses.items():
            session.health.record_status(node, status, status.hops + 1)
        session.log.commit()
        self._broker.client.publish(topic.removesuffix("batch") + "receipt", _make_receipt(self._key, payload))

    def __call__(self, fixes: list[Fix], _events: list[Event]) -> None:
        """Dissociate each tag from its feed whose new fix came through a local gateway."""
        for fix in fixes:
            if fix.key not in self._received_keys:
                self._topics_by_node.pop(fix.node, None)
        self._received_keys.clear()

    def is_feed_online(self, node: int) -> bool | None:
        """Return whether the gateway of the feed that delivers `node` responds, or None for a local gateway's tag."""
        if node in self._topics_by_node:
            online_s = self._online_s.get(self._topics_by_node[node], -math.inf)
        elif self._session.has_ports:
            return None
        else:
            online_s = self._session.source_online_s
        return self._session.clock.time() - online_s < _FEED_TIMEOUT_S
