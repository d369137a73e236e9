"""Connects a monitor to an MQTT broker: to publish its state, to feed another monitor, or to join such feeds."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...log.state import StateSlot
from ...monitor.loop import Listener, Monitor
from .bridge import BridgePublisher, BridgeSubscriber
from .broker import Broker
from .publisher import Publisher, get_root_topic

DISCOVERY_PREFIX = "homeassistant"
_BROKER_SLOT = StateSlot("broker", dict[str, str], dict)  # `id` names this monitor in its feed topics
_MONITOR_ID_BYTES = 6


@contextmanager
def connect(
    monitor: Monitor,
    url: str,
    ca_file: Path | None,
    interval_s: float,
    bridge_mode: str | None,
    prefix: str = DISCOVERY_PREFIX,
) -> Iterator[list[Listener]]:
    """Connect to the broker at `url`, and yield the listeners that `monitor` must call. Raises as `Broker` does.

    With the `bridge_mode` "feed", fixes only go to another monitor. Otherwise the state is published, with
    `interval_s` and `prefix` as for `Publisher`; with "join", the other monitors' fixes are received too.
    """
    session = monitor.session
    root_topic = get_root_topic(session.site, session.is_simulated)
    monitor_id = session.log.load_state(_BROKER_SLOT).get("id") or secrets.token_hex(_MONITOR_ID_BYTES)
    session.log.save_state(_BROKER_SLOT, {"id": monitor_id})
    session.log.set_feeding(bridge_mode == "feed")
    if bridge_mode == "feed":
        feed_topic = f"{root_topic}/feeds/{monitor_id}"
        with Broker(url, ca_file, f"{feed_topic}/status", [f"{feed_topic}/receipt"]) as broker:
            yield [BridgePublisher(broker, session, f"{feed_topic}/batch")]
        return
    home_assistant_topic = f"{prefix}/status"
    topics = [home_assistant_topic]
    if bridge_mode:
        topics.append(f"{root_topic}/feeds/+/batch")
    with Broker(url, ca_file, f"{root_topic}/status", topics) as broker:
        publisher = Publisher(broker, monitor, interval_s, prefix)
        subscriber = BridgeSubscriber(broker, session) if bridge_mode else None
        if subscriber:
            monitor.is_feed_online = subscriber.is_feed_online

        def dispatch_messages(*_: object) -> None:
            for message in broker.pop_messages():
                if message.topic == home_assistant_topic:
                    publisher.clear_cache()
                elif subscriber:
                    subscriber.handle_batch(message.topic, bytes(message.payload))

        yield [publisher, subscriber, dispatch_messages] if subscriber else [publisher, dispatch_messages]
