"""A connection to Home Assistant's websocket API that reconnects by itself, and never blocks the logging of fixes."""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections import deque
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from ...errors import RadiofixError
from ...gateway.clock import HOST_CLOCK
from .protocol import PROTOCOL_VERSION, Layout, RoomState, SubscriptionEvent

log = logging.getLogger(__name__)
TOKEN_VARIABLE = "RADIOFIX_HA_TOKEN"
_RESPONSE_TIMEOUT_S = 10.0
_EVENT_TIMEOUT_S = 5.0  # the integration sends an event every 0.5 s
_CLOSE_TIMEOUT_S = 1.0
_MIN_RECONNECT_DELAY_S = 0.5
_MAX_RECONNECT_DELAY_S = 10.0
_MAX_QUEUED_EVENTS = 100  # when full, the oldest is dropped
_SUBSCRIPTION_ID = 1
_CAUSE_BY_ERROR_CODE = {
    "unknown_command": "has not loaded the radiofix integration: install and add it, or wait until it has started",
    "not_found": "has no radiofix entry: add it under Settings > Devices & services",
}
# Their text may quote what the server sent, so no message repeats it.
_INVALID_MESSAGE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class _RetryableError(Exception):
    """A failure that a later connection may not have. Its text completes "Home Assistant at URL ..."."""


def _parse_url(url: str) -> str:
    """Return the origin of `url`. Raises RadiofixError, which does not quote the URL, since that may hold a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_extras = "@" in parts.netloc or parts.path.strip("/") or parts.query or parts.fragment
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not has_extras:
            return f"{parts.scheme}://{parts.netloc}"
    raise RadiofixError("--home-assistant must be http://HOST[:PORT] or https://HOST[:PORT], with nothing else")


async def _reject_redirect(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Send `request`, and fail unless it opens a websocket, so that the token goes only to the host that was named."""
    response = await handler(request)
    if response.status != HTTPStatus.SWITCHING_PROTOCOLS:
        response.close()
        raise _RetryableError(f"answers with HTTP status {response.status}, and not with its websocket API")
    return response


async def _receive_message(socket: aiohttp.ClientWebSocketResponse, timeout_s: float) -> Any:
    async with asyncio.timeout(timeout_s):
        message = await socket.receive()
    if message.type is not aiohttp.WSMsgType.TEXT:
        raise _RetryableError("closed the connection")
    return message.json()


class HomeAssistantClient:
    """A subscription to the radiofix integration at `url`, which runs on a thread inside its `with` block.

    `layout` is the current connection's, or None. `rooms` has the state to show for each device id: assign a new
    dictionary to change it. Construction raises RadiofixError if `url` is invalid or the token is not set.
    """

    def __init__(self, url: str) -> None:
        self.url = _parse_url(url)
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not self._token:
            raise RadiofixError(f"set {TOKEN_VARIABLE} to an administrator's long-lived access token")
        self.layout: Layout | None = None
        self.rooms: dict[str, RoomState] = {}
        self._inbox: deque[tuple[float, SubscriptionEvent]] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._fatal_error: RadiofixError | None = None
        self._last_warning = ""

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._run_forever())
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def pop_events(self) -> list[tuple[float, SubscriptionEvent]]:
        """Remove and return the events, oldest first, each after its steady time of arrival.

        Raises RadiofixError if the token or the protocol version was rejected. That is not retried, since Home
        Assistant can ban an address for failed logins.
        """
        if self._fatal_error:
            raise self._fatal_error
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def fetch_layout(self) -> Layout:
        """Connect once, outside a `with` block, and return the layout. Raises RadiofixError if that fails."""
        try:
            asyncio.run(self._run_connection(until_layout=True))
        except _RetryableError as error:
            raise RadiofixError(f"Home Assistant at {self.url} {error}") from None
        assert self.layout
        return self.layout

    def _run_thread(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _run_forever(self) -> None:
        delay_s = _MIN_RECONNECT_DELAY_S
        while True:
            try:
                await self._run_connection(until_layout=False)
            except RadiofixError as error:
                self._fatal_error = error
                return
            except _RetryableError as error:
                self._warn_once(f"{error}; retrying")
            delay_s = _MIN_RECONNECT_DELAY_S if self.layout else min(2 * delay_s, _MAX_RECONNECT_DELAY_S)
            self.layout = None
            await asyncio.sleep(delay_s)

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning:
            log.warning("Home Assistant at %s %s", self.url, cause)
        self._last_warning = cause

    async def _run_connection(self, until_layout: bool) -> None:
        """Connect and exchange messages. Raises _RetryableError or RadiofixError, unless it ends `until_layout`."""
        try:
            async with (
                aiohttp.ClientSession(
                    timeout=aiohttp.ClientTimeout(total=_RESPONSE_TIMEOUT_S), middlewares=[_reject_redirect]
                ) as session,
                session.ws_connect(
                    f"{self.url}/api/websocket", timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_TIMEOUT_S)
                ) as socket,
            ):
                await self._subscribe(socket)
                await self._exchange_messages(socket, until_layout)
        except TimeoutError:
            raise _RetryableError("does not respond") from None
        except aiohttp.ClientConnectorCertificateError:
            raise _RetryableError("has no trusted TLS certificate: SSL_CERT_FILE can name your CA's") from None
        except aiohttp.ClientSSLError:
            raise _RetryableError("failed the TLS handshake: if it serves plain HTTP, use http://") from None
        except aiohttp.ClientError, OSError:
            raise _RetryableError("is unreachable") from None
        except _INVALID_MESSAGE_ERRORS:
            raise _RetryableError("sent a message that is not of the radiofix integration's protocol") from None

    async def _subscribe(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        if (await _receive_message(socket, _RESPONSE_TIMEOUT_S))["type"] != "auth_required":
            raise ValueError("expected auth_required")
        await socket.send_json({"type": "auth", "access_token": self._token})
        if (await _receive_message(socket, _RESPONSE_TIMEOUT_S))["type"] != "auth_ok":
            raise RadiofixError(f"Home Assistant at {self.url} rejected the token in {TOKEN_VARIABLE}")
        await socket.send_json({"id": _SUBSCRIPTION_ID, "type": "radiofix/subscribe"})
        result = await _receive_message(socket, _RESPONSE_TIMEOUT_S)
        if not result["success"]:
            code = result["error"]["code"]
            if code == "unauthorized":
                raise RadiofixError(f"the token in {TOKEN_VARIABLE} is not an administrator's")
            raise _RetryableError(_CAUSE_BY_ERROR_CODE.get(code, "rejected the subscription: see its log"))

    async def _exchange_messages(self, socket: aiohttp.ClientWebSocketResponse, until_layout: bool) -> None:
        """Receive events, and after each send the rooms that have changed. A new layout sends them all again."""
        command_ids = itertools.count(_SUBSCRIPTION_ID + 1)
        sent_rooms: dict[str, RoomState] = {}
        while not (until_layout and self.layout):
            message = await _receive_message(socket, _EVENT_TIMEOUT_S)
            if message["type"] != "event":
                if not message["success"]:
                    self._warn_once("rejected an update of the room sensors: see its log")
                continue
            if layout := self._handle_event(message["event"]):
                sent_rooms = {}
                self.layout = layout
            rooms = self.rooms if self.layout and self.layout.scanners else {}
            if changes := [{"device": key, **state} for key, state in rooms.items() if state != sent_rooms.get(key)]:
                await socket.send_json({"id": next(command_ids), "type": "radiofix/update", "rooms": changes})
                sent_rooms = rooms

    def _handle_event(self, fields: Any) -> Layout | None:
        """Queue an event, and return its layout if it has one. Raises RadiofixError for another protocol version."""
        if "layout" in fields and fields["layout"]["protocol"] != PROTOCOL_VERSION:
            raise RadiofixError(
                f"the integration at {self.url} does not use protocol {PROTOCOL_VERSION}; "
                "install the same version of it and of radiofix"
            )
        event = SubscriptionEvent.model_validate(fields)
        self._inbox.append((HOST_CLOCK.time(), event))
        if event.layout and not self.layout:
            log.info("Connected to Home Assistant at %s", self.url)
            self._last_warning = ""
        return event.layout
