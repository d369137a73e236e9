"""Runs on MicroPython: feeds a million mutated or random bytes to each parser, each input followed by a valid one."""

import random

from cryptolib import aes
from radiofix_node.frame_encryption import FrameCodec
from radiofix_node.model_table import Table, TableError
from radiofix_node.radio_link import RadioLink
from radiofix_node.serial_link import SerialLink

from radiofix_node import advertisements, frame_encryption, serial_framing

MESSAGE = b"a fix" * 20
IBEACON_PAYLOAD = b"\x02\x01\x06\x1a\xff\x4c\x00\x02\x15" + bytes(21)


class FakePort:
    """A serial port that returns `data`, and its clock."""

    data = b""
    offset = 0

    def ticks_us(self):
        return 0

    def ipoll(self, _):
        return (1,) * (self.offset < len(self.data))

    def readinto(self, buffer):
        buffer[0] = self.data[self.offset]
        self.offset += 1


class FakeNode:
    """Node 1, its stopped clock, and a radio that returns `rx_buffer` once for each of `frame_sizes`."""

    number = 1
    allocate_sequence = idle = None

    def __init__(self):
        self.clock = self
        self.rx_buffer = bytearray(1470)
        self.rx_fields = [None, self.rx_buffer, 0, 0]
        self.frame_sizes = []

    def create_codec(self):
        return codec

    def ticks_ms(self):
        return 0

    def ticks_diff(self, later, earlier):
        return later - earlier

    def receive_into(self, _fields, _timeout_ms):
        return self.frame_sizes.pop() if self.frame_sizes else 0


random.seed(1)
codec = FrameCodec(bytes(32), aes)
radio = FakeNode()
frame_encryption.ReplayGuard.admit_frame = lambda *_: True  # the valid frame is repeated
link = RadioLink(radio, radio, 1)
port = FakePort()
serial_link = SerialLink(port, port, 100)


def mutate_input(valid):
    data = bytearray(valid if random.getrandbits(2) else [random.getrandbits(8) for _ in range(random.randrange(99))])
    for _ in range(random.randrange(1, 4)):
        if data:
            data[random.randrange(len(data))] = random.getrandbits(8)
    return bytes(data if random.getrandbits(1) else data[: random.randrange(len(data) + 1)])


def parse_line(data):
    port.data = data
    port.offset = 0
    message = None
    while port.offset < len(data):
        message = serial_link.poll_message()
    return message


def parse_frame(frame):
    radio.frame_sizes.append(len(frame))
    radio.rx_buffer[: len(frame)] = frame
    is_accepted = link.wait_for_frame(0xFFFF, 0)
    return bytes(radio.rx_buffer[24 : len(frame)]) if is_accepted else None


def parse_table(data):
    try:
        return Table(data).anchor_count
    except TableError:
        return None


def fuzz_parser(parse, valid, expected, is_authenticated):
    """Return the count of mutated bytes. A parser of authenticated input must reject every mutation."""
    byte_count = 0
    while byte_count < 1_000_000:
        data = mutate_input(valid)
        byte_count += len(data)
        result = parse(data)
        assert not is_authenticated or data == valid or result is None, data
        assert parse(valid) == expected
    return byte_count


with open("model.bin", "rb") as file:
    table = file.read()
codec.tx_buffer[24:124] = MESSAGE
byte_counts = [
    fuzz_parser(parse_line, serial_framing.encode_line(MESSAGE), MESSAGE, False),
    fuzz_parser(parse_frame, bytes(codec.encrypt_frame(3, 1, 2, 3, 4, 100)), MESSAGE, True),
    fuzz_parser(lambda data: advertisements.find_id(data, len(data)), IBEACON_PAYLOAD, 9 << 16 | 20 << 8 | 253, False),
    fuzz_parser(parse_table, table, Table(table).anchor_count, True),
]
with open("byte_count", "w") as file:
    file.write(str(min(byte_counts)))
