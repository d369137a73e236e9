"""Serves simulated Bluetooth proxies on loopback, by the protocol of the Home Assistant integration."""

import asyncio
import contextlib
import logging
import zlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from ..integrations.home_assistant.protocol import DEVICE_ID_PREFIX, PROTOCOL_VERSION
from ..loopback import LOOPBACK_HOST, choose_port
from ..site import Site
from ..site.anchor_zones import find_anchor_zones
from ..site.entries import SIMULATED_SCANNER_PREFIX
from .devices import VirtualDevice, VirtualReceiver

log = logging.getLogger(__name__)
_EVENT_INTERVAL_S = 0.5
_PORTS = range(20_000, 30_000)  # below the ephemeral ports of Linux and macOS


class ProxyServer:
    """Shows `receivers` as scanners and the site's zones as areas, accepts any token, and logs the room sensors."""

    def __init__(self, site: Site, receivers: list[VirtualReceiver], devices: list[VirtualDevice]) -> None:
        self._site = site
        self._areas = find_anchor_zones(site)
        self._receivers = {f"{SIMULATED_SCANNER_PREFIX}{receiver.name}": receiver for receiver in receivers}
        self._devices = {
            f"{DEVICE_ID_PREFIX}{zlib.crc32(device.device.keys[0].encode()):08x}": device for device in devices
        }
        self._rooms: dict[str, str | None] = {}

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Listen, and yield the URL. A site keeps its port while that is free, so clients reconnect after a restart."""
        preferred_port = _PORTS[zlib.crc32(bytes(self._site.directory.resolve())) % len(_PORTS)]
        application = web.Application()
        application.router.add_get("/api/websocket", self._handle_connection)
        runner = web.AppRunner(application, shutdown_timeout=_EVENT_INTERVAL_S)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK_HOST, choose_port(preferred_port)).start()
            yield f"http://{LOOPBACK_HOST}:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    def _build_layout(self) -> dict[str, Any]:
        site = self._site
        return {
            "protocol": PROTOCOL_VERSION,
            "scanners": [
                {"id": key, "name": receiver.name, "area": self._areas.get(receiver.name), "online": receiver.is_online}
                for key, receiver in self._receivers.items()
            ],
            "areas": [{"name": zone.name, "floor": site.get_floor_name(zone.floor)} for zone in site.zones],
            "floors": [{"name": site.get_floor_name(number), "level": number} for number in site.floor_numbers],
            "devices": [{"id": key, "name": device.device.name} for key, device in self._devices.items()],
        }

    async def _handle_connection(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "auth_required"})
        await socket.receive()
        await socket.send_json({"type": "auth_ok"})
        with contextlib.ExitStack() as stack:
            async for message in socket:
                command = message.json()
                await socket.send_json({"id": command["id"], "type": "result", "success": True})
                if command["type"] == "radiofix/subscribe":
                    stack.callback(asyncio.create_task(self._send_events(socket, command["id"])).cancel)
                for update in command.get("rooms", []):
                    self._log_room(update["device"], update["room"])
        return socket

    def _log_room(self, device_id: str, room: str | None) -> None:
        if room != self._rooms.get(device_id):
            log.info("The room sensor of %s shows %s", self._devices[device_id].device.name, room or "unknown")
        self._rooms[device_id] = room

    async def _send_events(self, socket: web.WebSocketResponse, subscription_id: int) -> None:
        medium = next(iter(self._receivers.values())).medium
        envelope = {"id": subscription_id, "type": "event"}
        sent_layout = None
        sent_s = medium.time()
        with contextlib.suppress(ConnectionError):
            while True:
                if (layout := self._build_layout()) != sent_layout:
                    sent_layout = layout
                    await socket.send_json(envelope | {"event": {"layout": layout}})
                readings = [
                    (device_id, scanner_id, rssi_dbm, _EVENT_INTERVAL_S / 2)
                    for scanner_id, receiver in self._receivers.items()
                    for device_id, device in self._devices.items()
                    for rssi_dbm in receiver.find_rssi_dbm(device, sent_s)
                ]
                sent_s = medium.time()
                await socket.send_json(envelope | {"event": {"readings": readings}})
                await asyncio.sleep(_EVENT_INTERVAL_S)
