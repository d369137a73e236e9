"""Serves simulated ESPresense nodes on loopback, as an MQTT 3.1.1 broker that has only their messages."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from statistics import fmean

from paho.mqtt.enums import MessageType

from ..integrations.espresense.topics import SIMULATED_URL_PREFIX, to_node_slug
from .devices import VirtualDevice, VirtualReceiver

_REPORT_INTERVAL_S = 5.0  # as in ESPresense
_RSSI_WINDOW_S = 15.0  # likewise
_PACKET_TYPE_MASK = 0xF0
_LENGTH_RADIX = 128  # a packet's length has 7 bits in each byte, and the top bit says that another follows
_PACKET_ID_BYTES = 2


def _encode_packet(packet_type: MessageType, body: bytes) -> bytes:
    header = bytearray([packet_type])
    length = len(body)
    while length >= _LENGTH_RADIX:
        length, digit = divmod(length, _LENGTH_RADIX)
        header.append(_LENGTH_RADIX + digit)
    return bytes([*header, length]) + body


async def _read_packet(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Return the type and the body of the next packet. Raises IncompleteReadError at the end of the stream."""
    first_byte, *digits = await reader.readexactly(2)
    while digits[-1] >= _LENGTH_RADIX:
        digits += await reader.readexactly(1)
    length = sum(digit % _LENGTH_RADIX * _LENGTH_RADIX**index for index, digit in enumerate(digits))
    return first_byte & _PACKET_TYPE_MASK, await reader.readexactly(length)


class EspresenseServer:
    """Sends each client the status and the readings of `receivers`, whatever it subscribes to."""

    def __init__(self, receivers: list[VirtualReceiver], devices: list[VirtualDevice]) -> None:
        self._receivers = receivers
        self._devices = devices

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Listen on a free port, and yield the URL."""
        async with await asyncio.start_server(self._handle_connection, "127.0.0.1", 0) as server:
            try:
                yield f"{SIMULATED_URL_PREFIX}127.0.0.1:{server.sockets[0].getsockname()[1]}"
            finally:
                server.close_clients()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            stack.callback(writer.close)
            while True:
                match await _read_packet(reader):
                    case MessageType.CONNECT, _:
                        writer.write(_encode_packet(MessageType.CONNACK, b"\0\0"))  # no session; accepted
                        stack.callback(asyncio.create_task(self._publish_reports(writer)).cancel)
                    case MessageType.SUBSCRIBE, body:
                        writer.write(_encode_packet(MessageType.SUBACK, body[:_PACKET_ID_BYTES] + b"\0"))  # QoS 0
                    case MessageType.PINGREQ, _:
                        writer.write(_encode_packet(MessageType.PINGRESP, b""))

    def _generate_messages(self) -> Iterator[tuple[str, str]]:
        """Yield the topic and the payload of each node's status, and of its mean RSSI for each device."""
        for receiver in self._receivers:
            node = to_node_slug(receiver.name)
            yield f"espresense/rooms/{node}/status", "online" if receiver.is_online else "offline"
            now_s = receiver.medium.time()
            for device in self._devices:
                if receiver.find_rssi_dbm(device, now_s - _REPORT_INTERVAL_S):
                    rssi_dbm = round(fmean(receiver.find_rssi_dbm(device, now_s - _RSSI_WINDOW_S)), 2)
                    reading = {"mac": device.mac.hex(), "rssi": rssi_dbm, "rawRssi": rssi_dbm}
                    yield f"espresense/devices/{device.device.id[0]}/{node}", json.dumps(reading)

    async def _publish_reports(self, writer: asyncio.StreamWriter) -> None:
        while True:
            for topic, payload in self._generate_messages():
                body = len(topic.encode()).to_bytes(2) + topic.encode() + payload.encode()
                writer.write(_encode_packet(MessageType.PUBLISH, body))
            await asyncio.sleep(_REPORT_INTERVAL_S)
