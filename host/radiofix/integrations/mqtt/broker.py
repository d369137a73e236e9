"""A connection to an MQTT broker that reconnects by itself, and never blocks the logging of fixes."""

import logging
import os
import re
import ssl
import zlib
from collections import deque
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from ...errors import RadiofixError

log = logging.getLogger(__name__)
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MAX_PAYLOAD_BYTES = 8_000_000  # a larger message is dropped
_MAX_QUEUED_MESSAGES = 20_000  # each way; when full, the newest outgoing or the oldest incoming message is dropped
_KEEPALIVE_S = 20
_MIN_RECONNECT_DELAY_S = 1
_MAX_RECONNECT_DELAY_S = 15
_OFFLINE_PUBLISH_TIMEOUT_S = 2


def to_slug(name: str) -> str:
    """Return `name` as a topic level and Home Assistant id. An altered name gets a checksum, to stay unique."""
    safe_name = re.sub(r"[^a-zA-Z0-9_-]+", "_", name)
    return name if safe_name == name else f"{safe_name.strip('_')}-{zlib.crc32(name.encode()):08x}"


class _BrokerUrl(NamedTuple):
    host: str
    port: int
    has_tls: bool
    user: str
    password: str


def _parse_url(url: str) -> _BrokerUrl:
    """Parse a broker's URL. Raises RadiofixError, which does not quote the URL, since that may hold a password."""
    error = RadiofixError("a broker's URL is mqtt://[USER[:PASSWORD]@]HOST[:PORT], or mqtts:// for TLS")
    scheme, _, remainder = (url if re.match(r"\w+://", url) else f"mqtt://{url}").partition("://")
    # The credentials are split off first, since `urlsplit` would end the host at a #, / or ? in the password.
    credentials, _, location = remainder.rpartition("@")
    user, _, password = credentials.partition(":")
    try:
        parts = urlsplit(f"{scheme}://{location}")
        port = parts.port
    except ValueError:
        raise error from None
    if (
        not parts.hostname
        or parts.scheme not in _DEFAULT_PORTS
        or parts.path.strip("/")
        or parts.query
        or parts.fragment
    ):
        raise error
    has_tls = parts.scheme == "mqtts"
    return _BrokerUrl(parts.hostname, port or _DEFAULT_PORTS[parts.scheme], has_tls, unquote(user), unquote(password))


class Broker:
    """An MQTT client that subscribes to `topics`, and is connected on a thread inside its `with` block.

    `will_topic` gets a retained "offline" when this program exits or dies. `connection_count` increases at each
    connection. Construction raises RadiofixError if `url` or `ca_file` is invalid.
    """

    def __init__(self, url: str, ca_file: Path | None, will_topic: str | None, topics: list[str], qos: int = 1) -> None:
        parsed_url = _parse_url(url)
        if ca_file and not parsed_url.has_tls:
            raise RadiofixError("--mqtt-ca needs an mqtts:// URL")
        self._address = parsed_url.host, parsed_url.port
        self._will_topic = will_topic
        self._topics = topics
        self._qos = qos
        self._last_warning = ""
        self.connection_count = 0
        self.max_payload_bytes = _MAX_PAYLOAD_BYTES
        self.inbox: deque[MQTTMessage] = deque(maxlen=_MAX_QUEUED_MESSAGES)
        # The topics of the messages, other than retained ones, that exceeded `max_payload_bytes`.
        self.oversized_topics: deque[str] = deque(maxlen=_MAX_QUEUED_MESSAGES)
        client = self.client = Client(CallbackAPIVersion.VERSION2)
        if parsed_url.user:
            client.username_pw_set(parsed_url.user, parsed_url.password or os.environ.get("RADIOFIX_MQTT_PASSWORD"))
        failure_cause = "is unreachable"
        if parsed_url.has_tls:
            failure_cause += ", or its certificate is not trusted"
            try:
                client.tls_set_context(ssl.create_default_context(cafile=ca_file))
            except OSError as error:
                raise RadiofixError(f"{ca_file} is missing, or is not a PEM certificate") from error
        if will_topic:
            client.will_set(will_topic, "offline", qos=1, retain=True)
        client.max_queued_messages_set(_MAX_QUEUED_MESSAGES)
        client.reconnect_delay_set(_MIN_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S)
        client.on_connect = self._on_connect
        client.on_connect_fail = lambda *_: self._warn_once(failure_cause)
        client.on_message = self._on_message

    def __enter__(self) -> Self:
        self.client.connect_async(*self._address, keepalive=_KEEPALIVE_S)
        self.client.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._will_topic:  # the broker discards the will at a clean disconnect
            message_info = self.client.publish(self._will_topic, "offline", qos=1, retain=True)
            if not message_info.rc:
                message_info.wait_for_publish(_OFFLINE_PUBLISH_TIMEOUT_S)
        self.client.disconnect()
        self.client.loop_stop()

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning:
            log.warning("The broker at %s:%d %s; retrying, and still logging fixes", *self._address, cause)
        self._last_warning = cause

    def _on_connect(
        self, client: Client, _userdata: object, _flags: object, reason: ReasonCode, _properties: object
    ) -> None:
        if reason.is_failure:
            self._warn_once(f"rejected the connection: {reason}")
            return
        log.info("Connected to the broker at %s:%d", *self._address)
        for topic in self._topics:
            client.subscribe(topic, qos=self._qos)
        self._last_warning = ""
        self.connection_count += 1

    def _on_message(self, _client: Client, _userdata: object, message: MQTTMessage) -> None:
        if len(message.payload) <= self.max_payload_bytes:
            self.inbox.append(message)
        elif not message.retain:
            self.oversized_topics.append(message.topic)

    def pop_messages(self) -> list[MQTTMessage]:
        """Remove and return the received messages, oldest first."""
        return [self.inbox.popleft() for _ in range(len(self.inbox))]
