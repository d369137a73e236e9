"""The two websocket commands, which only an administrator may use. docs/formats.md describes their messages."""

from functools import partial
from typing import Any

import probatio
from homeassistant.components import websocket_api
from homeassistant.const import MAX_LENGTH_STATE_STATE
from homeassistant.core import HomeAssistant, callback

from .const import DOMAIN
from .stream import STREAM, RoomReport

_MAX_ATTRIBUTE_COUNT = 16
_TEXT_SCHEMA = probatio.All(str, probatio.Length(max=MAX_LENGTH_STATE_STATE))
_ROOM_SCHEMA = {
    probatio.Required("device"): str,
    probatio.Required("room"): probatio.Any(None, _TEXT_SCHEMA),
    probatio.Optional("attributes", default=dict): probatio.All(
        {_TEXT_SCHEMA: probatio.Any(None, bool, int, float, _TEXT_SCHEMA)}, probatio.Length(max=_MAX_ATTRIBUTE_COUNT)
    ),
}


@callback
def register_commands(hass: HomeAssistant) -> None:
    """Add the commands to Home Assistant's websocket API."""
    websocket_api.async_register_command(hass, _handle_subscribe)
    websocket_api.async_register_command(hass, _handle_update)


@websocket_api.require_admin
@websocket_api.websocket_command({probatio.Required("type"): f"{DOMAIN}/subscribe"})
@callback
def _handle_subscribe(hass: HomeAssistant, connection: websocket_api.ActiveConnection, message: dict[str, Any]) -> None:
    stream = hass.data[STREAM]
    if not hass.config_entries.async_loaded_entries(DOMAIN):
        connection.send_error(message["id"], websocket_api.ERR_NOT_FOUND, "The radiofix integration is not set up.")
    elif connection in stream.subscribers:
        connection.send_error(message["id"], websocket_api.ERR_NOT_ALLOWED, "This connection is subscribed already.")
    else:
        connection.subscriptions[message["id"]] = partial(stream.unsubscribe, connection)
        connection.send_result(message["id"])
        stream.subscribe(connection, partial(connection.send_event, message["id"]))


@websocket_api.require_admin
@websocket_api.websocket_command(
    {probatio.Required("type"): f"{DOMAIN}/update", probatio.Required("rooms"): [_ROOM_SCHEMA]}
)
@callback
def _handle_update(hass: HomeAssistant, connection: websocket_api.ActiveConnection, message: dict[str, Any]) -> None:
    stream = hass.data[STREAM]
    if connection not in stream.subscribers:
        connection.send_error(message["id"], websocket_api.ERR_NOT_ALLOWED, f"Send {DOMAIN}/subscribe first.")
        return
    for item in message["rooms"]:
        stream.set_report(item["device"], RoomReport(item["room"], item["attributes"], connection))
    connection.send_result(message["id"])
