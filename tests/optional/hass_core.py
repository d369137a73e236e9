"""Runs in Home Assistant's environment: python hass_core.py BROKER_PORT HTTP_PORT

It starts the core with only MQTT, keeps every entity's state in states.json, and logs warnings to warnings.log.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path

from hass_startup import set_up_core


async def add_broker(hass, port):
    """Fill in the MQTT integration's setup dialog."""
    flows = hass.config_entries.flow
    flow_id = (await flows.async_init("mqtt", context={"source": "user"}))["flow_id"]
    await flows.async_configure(flow_id, {"next_step_id": "broker"})
    form = {"broker": "127.0.0.1", "port": port, "other_settings": {"set_client_cert": False, "set_ca_cert": "off"}}
    result = await flows.async_configure(flow_id, form)
    assert result["type"] == "create_entry", result


async def main(broker_port, http_port):
    hass = await set_up_core(http_port, ["mqtt"])
    await hass.async_start()
    await add_broker(hass, broker_port)
    logging.basicConfig(filename="warnings.log", level=logging.WARNING, force=True)
    while True:
        Path("states.new").write_text(json.dumps({state.entity_id: state.state for state in hass.states.async_all()}))
        Path("states.new").replace("states.json")
        await asyncio.sleep(0.05)


asyncio.run(main(*map(int, sys.argv[1:])))
