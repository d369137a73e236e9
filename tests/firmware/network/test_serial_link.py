"""The serial link on a virtual board with MicroPython 1.29's USB-Serial-JTAG driver."""

import pytest

from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_codegen.firmware import build
from radiofix_node.protocol import serial_framing


@pytest.mark.parametrize("drain", ["link.flush()", "while link.queued_bytes: link.fill_fifo()"])
def test_output_of_whole_usb_packets_is_delivered_on_1_29(drain, real_micropython, monkeypatch):
    monkeypatch.setattr(build, "minify_modules", lambda texts, *_: texts)  # the app uses internal names
    monkeypatch.setattr(build, "link_modules", lambda texts, _: texts)
    messages = [b"a" * 17, b"b" * 20]
    expected = b"".join(map(serial_framing.encode_line, messages))
    assert len(expected) == 64
    app = f"""import time, radiofix_node
hardware = radiofix_node.load("hardware").Hardware()
port = hardware.load_peripherals().open_serial_port()
link = radiofix_node.load("serial_link").SerialLink(port, hardware.clock, 1000)
for message in {messages!r}: link.queue_message(message)
{drain}
time.sleep_ms(9000)
"""
    with VirtualSite(scenarios.create_office_site(3), scenarios.KEY) as virtual:
        board = virtual.add_node("tag1", "tag", (3, 3, 0), app=app.encode(), micropython_version=(1, 29, 0))
        virtual.sleep(6)
        assert board.output.endswith(expected)
