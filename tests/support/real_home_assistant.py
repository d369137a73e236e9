"""Controls a real Home Assistant that has the custom integration. `make home-assistant` installs one."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from .broker import find_free_port
from .manual import ROOT

PYTHON = ROOT / ".venv/home-assistant/bin/python"
TIMEOUT_S = 60


class RealHomeAssistant:
    """A context manager for the process. `call` runs a method of `Home` in tests/optional/hass_proxies.py."""

    def __init__(self, directory="home-assistant"):
        self.directory = Path(directory).resolve()
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        shutil.copytree(ROOT / "custom_components", self.directory / "custom_components")
        shutil.copytree(ROOT / "tests/optional/proxy_integration", self.directory / "custom_components/proxy")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start it with its stored configuration. `tokens` then has those of an `admin` and a `user`."""
        command = [PYTHON, ROOT / "tests/optional/hass_proxies.py", str(self.port)]
        self._process = subprocess.Popen(
            command, cwd=self.directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.tokens = json.loads(self._process.stdout.readline())

    def stop(self):
        try:
            self._process.communicate(timeout=TIMEOUT_S)
        finally:
            self._process.kill()

    def call(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def read_warnings(self):
        return (self.directory / "warnings.log").read_text()

    @asynccontextmanager
    async def connect(self, user="admin"):
        """Yield an authenticated websocket client."""
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/api/websocket") as socket:
            await socket.receive_json()
            await socket.send_json({"type": "auth", "access_token": self.tokens[user]})
            assert (await socket.receive_json())["type"] == "auth_ok"
            yield WebsocketClient(socket)


class WebsocketClient:
    """Sends commands, and collects every event in `events`."""

    def __init__(self, socket):
        self._socket = socket
        self._command_count = 0
        self.events = []

    async def _receive(self):
        message = await self._socket.receive_json()
        if message["type"] == "event":
            self.events.append(message["event"])
        return message

    async def send_command(self, command_type, **fields):
        """Return the command's error code, or None if it succeeded."""
        self._command_count += 1
        await self._socket.send_json({"id": self._command_count, "type": command_type, **fields})
        while (message := await self._receive())["type"] != "result":
            pass
        return message.get("error", {}).get("code")

    async def wait_until(self, condition):
        async with asyncio.timeout(TIMEOUT_S):
            while not condition():
                await self._receive()

    @property
    def layout(self):
        return next((event["layout"] for event in reversed(self.events) if "layout" in event), None)

    @property
    def readings(self):
        return [reading for event in self.events for reading in event.get("readings", [])]
