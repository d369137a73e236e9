"""Home Assistant's side of the integration's protocol: a fake on loopback, and a stub on a stepped clock."""

import asyncio
import copy
import math
import threading
from pathlib import Path

import numpy as np
from aiohttp import web

from radiofix.gateway.session import GatewaySession
from radiofix.integrations.device_setup import attach_devices
from radiofix.integrations.home_assistant.protocol import Layout, SubscriptionEvent
from radiofix.integrations.home_assistant.site_sync import build_site_text
from radiofix.monitor.loop import Monitor
from radiofix.monitor.recalibration import Recalibrator
from radiofix.site import create_site, load_site
from support.fixes import SteppedClock

TOKEN = "test-token-5f1c"
PHONE_ID = "ha:0a1b2c3d"
SCANNER_POSITIONS_M = {"AA:01": (0, 0), "AA:02": (10, 0), "AA:03": (5, 9)}
KITCHEN_M, BEDROOM_M, HALL_M = (1, 1), (9, 1), (4.5, 2.5)


def make_layout():
    scanners = zip(SCANNER_POSITIONS_M, ("Stove", "Bedside", "Desk"), ("Kitchen", "Bedroom", "Study"), strict=True)
    return {
        "protocol": 1,
        "scanners": [{"id": key, "name": name, "area": area, "online": True} for key, name, area in scanners],
        "areas": [{"name": name, "floor": "Ground floor"} for name in ("Kitchen", "Bedroom", "Study", "Hall")],
        "floors": [{"name": "Ground floor", "level": 0}],
        "devices": [{"id": PHONE_ID, "name": "Phone"}],
    }


def simulate_readings(position_m, layout, rng):
    """Return one packet for each scanner that is online, with log-distance path loss and 2 dB of noise."""
    return [
        [PHONE_ID, scanner["id"], round(rng.normal(-55 - 25 * math.log10(1 + distance_m), 2)), 0.1]
        for scanner in layout["scanners"]
        if scanner["online"] and scanner["id"] in SCANNER_POSITIONS_M
        for distance_m in [math.dist(position_m, SCANNER_POSITIONS_M[scanner["id"]])]
    ]


class FakeHomeAssistant:
    """Serves the protocol at `url` inside its `with` block. `updates` has the rooms that each connection was sent."""

    def __init__(self):
        self.layout = make_layout()
        self.error_codes = []  # the results of the next subscriptions
        self.login_count = 0
        self.updates = []
        self.is_restart_requested = False
        self.redirect_path = None
        self._rng = np.random.default_rng(0)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        application = web.Application()
        application.router.add_get("/api/websocket", self._handle_connection)
        self._runner = web.AppRunner(application, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle_connection(self, request):
        if self.redirect_path:
            location, self.redirect_path = self.redirect_path, None
            raise web.HTTPFound(location)
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "auth_required"})
        self.login_count += 1
        if await socket.receive_json() != {"type": "auth", "access_token": TOKEN}:
            await socket.send_json({"type": "auth_invalid"})
            return socket
        await socket.send_json({"type": "auth_ok"})
        command = await socket.receive_json()
        assert command["type"] == "radiofix/subscribe"
        result = {"id": command["id"], "type": "result", "success": not self.error_codes}
        if self.error_codes:
            await socket.send_json(result | {"error": {"code": self.error_codes.pop(0)}})
            return socket
        await socket.send_json(result)
        self.updates.append([])
        sender = asyncio.create_task(self._send_events(socket, command["id"]))
        async for message in socket:
            update = message.json()
            self.updates[-1] += update["rooms"]
            await socket.send_json({"id": update["id"], "type": "result", "success": True})
        sender.cancel()
        return socket

    async def _send_events(self, socket, subscription_id):
        event = {"layout": self.layout}
        while not self.is_restart_requested:
            await socket.send_json({"id": subscription_id, "type": "event", "event": event})
            await asyncio.sleep(0.05)
            event = {"readings": simulate_readings(KITCHEN_M, self.layout, self._rng)}
        self.is_restart_requested = False
        await socket.close()


class ProxyHome:
    """A stub of HomeAssistantClient, and a monitor of the site in the working directory that receives it.

    `fields` is the layout to edit. `states` has the phone's room sensor states, without repeats.
    """

    def __init__(self, fix_log):
        self.fields = make_layout()
        self.is_connected = True
        self.clock = SteppedClock(1.8e9, min_step_s=0.5)
        self.fixes = []
        self.states = []
        self._fix_log = fix_log
        self._rng = np.random.default_rng(0)
        create_site(Path(), build_site_text(Layout.model_validate(self.fields)))
        self.restart_monitor()

    def restart_monitor(self):
        self.layout = self._sent_fields = None
        self.rooms = {}
        self._inbox = []
        self.monitor = Monitor(GatewaySession(load_site("."), self._fix_log, [], self.clock))
        self._listeners = attach_devices(self.monitor, Recalibrator(self.monitor.session), None, None, self)

    def pop_events(self):
        events, self._inbox = self._inbox, []
        return events

    def run(self, duration_s, position_m=None):
        """Step the monitor while the phone is at `position_m`, or is absent, and return its last room."""
        end_s = self.clock.time() + duration_s
        while self.clock.time() < end_s:
            if (fields := self.fields if self.is_connected else None) != self._sent_fields:
                self._sent_fields = copy.deepcopy(fields)
                self.layout = fields and Layout.model_validate(fields)
            if fields and position_m:
                readings = simulate_readings(position_m, fields, self._rng)
                self._inbox.append((self.clock.time(), SubscriptionEvent(readings=readings)))
            fixes, events = self.monitor.step()
            self.fixes += fixes
            for listener in self._listeners:
                listener(fixes, events)
            if PHONE_ID in self.rooms and [self.rooms[PHONE_ID]["room"]] != self.states[-1:]:
                self.states.append(self.rooms[PHONE_ID]["room"])
        return self.states[-1]
