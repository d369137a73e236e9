"""The HTTP server of the pages. It runs in a thread, and rejects cross-origin requests."""

import asyncio
import contextlib
import io
import ipaddress
import logging
import math
import os
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from xstatic.pkg import leaflet

from ..errors import RadiofixError
from ..monitor.history import History, write_csv
from ..site import Floor, Site
from ..site.anchor_zones import find_anchor_zones

log = logging.getLogger(__name__)
_STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_UPLOAD_BYTES = 20_000_000
MAX_REQUEST_TIME_S = 1e11  # the year 5138
_MAX_READ_ONLY_BODY_BYTES = 1024  # for a server with only GET routes, which reads no request body
_NODE_NUMBER_LIMIT = 2**40  # above every node number, and within SQLite's integer range
_MAX_TAGS_WITH_TRAILS = 30  # with more, only the followed tag gets its trail, which is most of a row
_MIN_COMPRESSED_BYTES = 20_000  # a smaller response is sent in a few packets anyway
_DEFAULT_PORT = 8421
_TOKEN_BYTES = 12  # 96 random bits, in 16 characters
_SHUTDOWN_TIMEOUT_S = 0.2  # bounds how long a pending request delays Ctrl-C
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _format_url_host(host: str) -> str:
    """Return `host` as a URL contains it: the host name for a wildcard address, and an IPv6 address in brackets."""
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


def _describe_floor(site: Site, floor: Floor) -> dict[str, Any]:
    """Return a floor as JSON data. `plan` has the plan image's corners, in metres right and down from the origin."""
    description: dict[str, Any] = {"number": floor.number, "name": site.get_floor_name(floor.number)}
    if floor.plan and floor.metres_per_pixel:
        scale = floor.metres_per_pixel
        origin_column, origin_row = floor.origin_px
        corners_px = ((0, 0), site.load_plan_image(floor).size)
        description["plan"] = [
            ((column - origin_column) * scale, (row - origin_row) * scale) for column, row in corners_px
        ]
    return description | {"axes": floor.axes.tolist(), "file": floor.plan}


class MapServer:
    """Serves the page for `site` on `listen` (HOST:PORT or PORT) while it is entered as a context manager.

    `mode` selects the page, and `note` is shown in its header. The page polls `state_provider`, which takes an epoch
    time or None for now, and returns `state` by default. Add `routes` before entering. Raises RadiofixError if
    `listen` cannot be bound.
    """

    def __init__(self, site: Site, listen: str, mode: str, note: str = "") -> None:
        self._site = site
        self._mode = mode
        self._note = note
        self.refresh_site_response()
        self.state = {"connected": False, "tags": [], "anchors": [], "events": []}
        self.state_provider: Callable[[float | None], dict[str, Any]] = self.get_published_state
        self.history: History | None = None
        self.routes: list[web.RouteDef] = []  # additional routes, with the same access check
        try:
            address = urlsplit(f"//127.0.0.1:{listen}" if listen.isdigit() else f"//{listen}")
            host = address.hostname or "127.0.0.1"
            port = _DEFAULT_PORT if address.port is None else address.port
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, ValueError) as error:
            raise RadiofixError(f"cannot listen on {listen} ({error}); give another HOST:PORT with --listen") from error
        self._token = (
            "" if _is_loopback(host) else os.environ.get("RADIOFIX_TOKEN") or secrets.token_urlsafe(_TOKEN_BYTES)
        )
        query = f"?token={quote(self._token)}" if self._token else ""
        self.url = f"http://{_format_url_host(host)}:{self._socket.getsockname()[1]}/{query}"

    @property
    def state(self) -> dict[str, Any]:
        """The snapshot that the page shows. Assigning one restarts its age."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._state = state
        self._published_s = time.monotonic()

    def get_published_state(self, _time_s: float | None = None) -> dict[str, Any]:
        """Return `state` with its age, which grows while the thread that publishes it is blocked."""
        return self._state | {"snapshot_age_s": time.monotonic() - self._published_s}

    def refresh_site_response(self, extra_fields: dict[str, Any] | None = None) -> None:
        """Rebuild the response of `GET /site`, with `extra_fields`. An open page requests it again if it changed."""
        site = self._site
        floor_by_number = {floor.number: floor for floor in site.floors}
        floors = [floor_by_number.get(number) or Floor(number=number) for number in site.floor_numbers]
        description = site.model_dump(include={"name", "anchors", "zones", "walls", "racks"})
        description |= {"mode": self._mode, "note": self._note}
        description["anchor_zones"] = find_anchor_zones(site)
        description |= extra_fields or {}
        description["floors"] = [_describe_floor(site, floor) for floor in floors]
        self._plan_path_by_floor = {str(floor.number): site.directory / floor.plan for floor in floors if floor.plan}
        self._site_response: dict[str, Any] = description | {"version": zlib.crc32(repr(description).encode())}

    def __enter__(self) -> Self:
        is_read_only = all(route.method == "GET" for route in self.routes)
        application = web.Application(
            middlewares=[self._check_access],
            client_max_size=_MAX_READ_ONLY_BODY_BYTES if is_read_only else MAX_UPLOAD_BYTES,
        )
        application.add_routes(
            [
                web.get("/", self._send_page),
                web.get("/site", self._send_site),
                web.get("/state", self._send_state),
                web.get("/plan/{floor}", self._send_plan),
                web.get("/history", self._send_history),
                *self.routes,
                web.static("/static", _STATIC_DIRECTORY),
                web.static("/leaflet", leaflet.BASE_DIR),
            ]
        )
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(application, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run_on_loop(self._runner.setup())
        self._run_on_loop(web.SockSite(self._runner, self._socket).start())
        return self

    def __exit__(self, *_: object) -> None:
        self._run_on_loop(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def serve_until_interrupted(self) -> None:
        """Log the page's URL, and serve it until Ctrl-C."""
        with self, contextlib.suppress(KeyboardInterrupt):
            log.info("Ctrl-C stops the page, which is at %s", self.url)
            while True:
                time.sleep(3600)

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _has_valid_token(self, request: web.Request) -> bool:
        """Return whether X-Token, a bearer token or the query has the server's token, compared in constant time."""
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        request_token = unquote(request.headers.get("X-Token", "")) or request.query.get("token", "")
        if not request_token and scheme.lower() == "bearer":
            request_token = credentials
        return secrets.compare_digest(request_token.encode(errors="replace"), self._token.encode(errors="replace"))

    @web.middleware
    async def _check_access(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Reject cross-origin requests and wrong tokens, and turn a RadiofixError into status 400.

        The token is a header and not a cookie, since browsers send cookies to every port of a host.
        """
        origin = f"http://{request.host}"
        is_cross_origin = request.headers.get("Origin", origin) != origin
        is_cross_origin |= not self._token and not _is_loopback(urlsplit(origin).hostname)  # DNS rebinding
        if is_cross_origin:
            raise web.HTTPForbidden(text="Cross-origin requests are not allowed.")
        is_public = request.path.startswith(("/static/", "/leaflet/"))
        if self._token and not is_public and not self._has_valid_token(request):
            raise web.HTTPUnauthorized(text="The token is missing or invalid. Open the full URL that radiofix printed.")
        try:
            response = await handler(request)
        except RadiofixError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        response.headers.update(_RESPONSE_HEADERS)
        if isinstance(response, web.Response) and (response.content_length or 0) > _MIN_COMPRESSED_BYTES:
            response.enable_compression()
        return response

    async def _send_page(self, _: web.Request) -> web.StreamResponse:
        return web.FileResponse(_STATIC_DIRECTORY / "index.html")

    async def _send_site(self, _: web.Request) -> web.StreamResponse:
        return web.json_response(self._site_response)

    async def _send_state(self, request: web.Request) -> web.StreamResponse:
        try:
            time_s = float(request.query.get("t", "nan"))
        except ValueError:
            raise web.HTTPBadRequest(text=f"t is {request.query['t']!r}; it must be a number of seconds.") from None
        state = self.state_provider(min(max(time_s, 0), MAX_REQUEST_TIME_S) if math.isfinite(time_s) else None)
        if len(state["tags"]) > _MAX_TAGS_WITH_TRAILS:
            followed_node = request.query.get("follow")
            tags = [tag if str(tag["node"]) == followed_node else tag | {"trail": []} for tag in state["tags"]]
            state = state | {"tags": tags}
        return web.json_response(
            state | {"version": self._site_response["version"], "has_history": self.history is not None}
        )

    async def _send_history(self, request: web.Request) -> web.StreamResponse:
        """Send the history of the query's `node` between the epoch times `from` and `to`: JSON, or CSV with `csv`."""
        try:
            node = int(request.query["node"])
            start_s = float(request.query["from"])
            end_s = float(request.query["to"])
            if not self.history or not 0 <= start_s <= end_s < MAX_REQUEST_TIME_S or not 0 <= node < _NODE_NUMBER_LIMIT:
                raise ValueError(node)
        except KeyError, ValueError:
            raise web.HTTPBadRequest(text="Choose a tag, and a period that ends after it begins.") from None
        if "csv" not in request.query:
            return web.json_response(await asyncio.to_thread(self.history.summarize, node, start_s, end_s))
        visits = await asyncio.to_thread(self.history.get_visits, [node], start_s, end_s)
        text = io.StringIO()
        write_csv(visits, text)
        return web.Response(text=text.getvalue(), content_type="text/csv")

    async def _send_plan(self, request: web.Request) -> web.StreamResponse:
        if request.match_info["floor"] not in self._plan_path_by_floor:
            raise web.HTTPNotFound()
        return web.FileResponse(self._plan_path_by_floor[request.match_info["floor"]])
