"""Serves a virtual board's stubs to the RV32 MicroPython: micropython bridge.py SIMULATOR_DIRECTORY

It runs on desktop MicroPython, so the stubs use none of the firmware's heap, stack or instructions.

A message is its length (u32) and a sequence of items. An item is a tag byte and a word (i32), which is a value, a
handle, an item count, or the length of data that follows. Messages from the RV32 side start with port.h's `usage_t`.

    Requests to the stubs    G(handle) name;  C(handle) positional_count arguments
    Replies                  R(cost) updates result;  M(cost) for a missing attribute;  E(cost) type arguments
    Requests to the RV32     C(callback) count arguments;  X(length) source;  A(bytes) allocates the receive ring
    Values                   N none, B bool, i small int, q int, f float, s str, b bytes, w writable buffer, t tuple,
                             l list, o stub object, c callback, p peer address, m and T borrowed view and tuple
    Updates of an argument   = unchanged, W new buffer content, L list of updates, or a new value
"""

import struct
import sys

sys.path.append(sys.argv[1])

from stubs import boot, espnow, flash, heaps, protocol, repl, terminal
from stubs.core import core

# Assumed instructions for the work inside a driver, which is not emulated.
ATTRIBUTE_INSTRUCTIONS = 40  # a lookup in a built-in module or type
CALL_INSTRUCTIONS = 150
TICK_ARITHMETIC_INSTRUCTIONS = 40
AES_BLOCK_INSTRUCTIONS = 1000  # the chip's peripheral and its driver, taken to cost what AES in software does

AES_BLOCK_BYTES = 16
SMALL_INT_LIMIT = 1 << 30
ITEM = "<Bi"
ITEM_BYTES = 5
USAGE = "<6I"
USAGE_BYTES = 24
IGNORES_HEAP_LIMITS = core.config.get("ignore_heap_limits")  # those of the system heap and of BLE
MAX_SYSTEM_HEAP_BYTES = 400_000  # fits link.ld
REMOTE_MODULES = ("bluetooth", "cryptolib", "esp32", "espnow", "machine", "network", "select", "time")


def encode_item(tag, word, data=b""):
    return struct.pack(ITEM, ord(tag), word) + data


def encode_data(tag, data):
    return encode_item(tag, len(data), data)


class Board:
    """What the port's C code needs of the board, besides its modules."""

    seed = core.config["seed"]
    system_heap_bytes = MAX_SYSTEM_HEAP_BYTES if IGNORES_HEAP_LIMITS else core.config["total_heap_bytes"]
    kbd_intr = terminal.MicroPython().kbd_intr
    len = len

    @staticmethod
    def print(text):
        terminal.stream.write(text.replace(b"\n", b"\r\n"))


class Bridge:
    """The connection to the RV32 process. It appends the time and the usage at each message to usage.bin."""

    def __init__(self):
        self.requests = open("from_rv32", "rb")  # noqa: SIM115
        self.replies = open("to_rv32", "wb")  # noqa: SIM115
        self.usage_file = open("usage.bin", "wb")  # noqa: SIM115
        self.objects = [Board, terminal.stream] + [boot._MODULES[name] for name in REMOTE_MODULES]
        self.handles = {id(value): handle for handle, value in enumerate(self.objects)}
        self.function_names = {}  # by handle
        self.receive_buffer = bytearray()  # one object, since the stub of `recvinto` remembers its capacity
        self.message = b""
        self.offset = 0
        self.charged_count = self.heap_bytes = self.code_bytes = self.ring_bytes = 0
        self.is_started = False

    def get_handle(self, value, key):
        if key not in self.handles:
            self.handles[key] = len(self.objects)
            self.objects.append(value)
        return self.handles[key]

    def encode(self, value, is_borrowed=False):
        if value is None or value is True or value is False:
            return encode_item("N" if value is None else "B", bool(value))
        if isinstance(value, int):
            is_small = -SMALL_INT_LIMIT <= value < SMALL_INT_LIMIT
            return encode_item("i", value) if is_small else encode_data("q", struct.pack("<q", value))
        if isinstance(value, float):
            return encode_data("f", struct.pack("<f", value))
        if isinstance(value, str):
            return encode_data("s", value.encode())
        if isinstance(value, (bytes, memoryview)):
            return encode_data("m" if is_borrowed else "b", bytes(value))
        if isinstance(value, (tuple, list)):
            tag = "l" if isinstance(value, list) else "T" if is_borrowed else "t"
            return encode_item(tag, len(value), b"".join([self.encode(item, is_borrowed) for item in value]))
        return encode_item("o", self.get_handle(value, id(value)))

    def encode_update(self, argument):
        if isinstance(argument, bytearray):
            return encode_data("W", argument)
        if isinstance(argument, list) and argument[0]:  # the entry that `recvinto` filled
            address, payload, rssi, time_ms = argument
            updates = encode_data("p", address) + encode_data("W", payload) + self.encode(rssi) + self.encode(time_ms)
            return encode_item("L", len(argument), updates)
        return encode_item("=", 0)

    def decode_item(self):
        tag, word = struct.unpack_from(ITEM, self.message, self.offset)
        self.offset += ITEM_BYTES
        return chr(tag), word

    def decode(self):
        tag, word = self.decode_item()
        if tag in "NBi":
            return word if tag == "i" else bool(word) if tag == "B" else None
        if tag == "o":
            return self.objects[word]
        if tag == "c":
            return lambda *arguments: self.call_handler(word, arguments)
        if tag in "tl":
            items = [self.decode() for _ in range(word)]
            if tag == "t":
                return tuple(items)
            self.receive_buffer[:] = items[1]
            return [None, self.receive_buffer, 0, 0]  # only `recvinto` takes a list
        self.offset += word
        data = self.message[self.offset - word : self.offset]
        if tag == "f":
            return struct.unpack("<f", data)[0]
        return data.decode() if tag == "s" else bytearray(data) if tag == "w" else data

    def receive(self):
        """Read a message, and advance the clock by the instructions that were counted since the last one."""
        header = self.requests.read(4)
        if not header:
            sys.exit("the RV32 process ended")
        self.message = self.requests.read(struct.unpack("<I", header)[0])
        self.offset = USAGE_BYTES
        instruction_count, _, self.heap_bytes, _, self.code_bytes, _ = struct.unpack_from(USAGE, self.message)
        if not IGNORES_HEAP_LIMITS:
            heaps.PythonHeap.size_bytes = self.heap_bytes
        if instruction_count:
            core.charge_firmware_time = lambda *_: None  # in place of the stubs' estimates
            elapsed_us = (instruction_count - self.charged_count) * protocol.INSTRUCTION_NS // 1000
            self.charged_count += elapsed_us * 1000 // protocol.INSTRUCTION_NS
            core.now_us += elapsed_us
        self.usage_file.write(struct.pack("<q", core.now_us) + self.message[:USAGE_BYTES])
        return self.decode_item()

    def send(self, message):
        self.replies.write(struct.pack("<I", len(message)) + message)

    def serve_attribute(self, handle):
        name = self.decode()
        if name.startswith("_") or not hasattr(self.objects[handle], name):
            return encode_item("M", 0)
        value = getattr(self.objects[handle], name)
        if not callable(value):
            return encode_item("R", ATTRIBUTE_INSTRUCTIONS, self.encode(value))
        function_handle = self.get_handle(value, (handle, name))
        self.function_names[function_handle] = name
        return encode_item("R", ATTRIBUTE_INSTRUCTIONS, encode_item("o", function_handle))

    def serve_call(self, handle):
        name = self.function_names.get(handle)
        positional_count, values = self.decode(), self.decode()
        arguments = values[:positional_count]
        keywords = {values[i]: values[i + 1] for i in range(positional_count, len(values), 2)}
        cost = TICK_ARITHMETIC_INSTRUCTIONS if name in ("ticks_add", "ticks_diff") else CALL_INSTRUCTIONS
        if name == "encrypt":
            cost += AES_BLOCK_INSTRUCTIONS * len(arguments[0]) // AES_BLOCK_BYTES
        try:
            result = self.objects[handle](*arguments, **keywords)
        except (Exception, KeyboardInterrupt) as error:
            return encode_item("E", cost, self.encode(type(error).__name__) + self.encode(error.args, True))
        if name == "active":
            self.update_receive_ring()
        updates = [self.encode_update(argument) for argument in arguments]
        return encode_item("R", cost, b"".join(updates) + self.encode(result, name == "ipoll"))

    def update_receive_ring(self):
        """ESP-NOW's ring is on the Python heap, so allocate the stub's there."""
        ring_bytes = len(getattr(espnow.ESPNow(), "_ring_allocation", b""))
        if ring_bytes != self.ring_bytes:
            self.ring_bytes = ring_bytes
            self.request(encode_item("A", ring_bytes))

    def serve_until_reply(self):
        while True:
            kind, handle = self.receive()
            if kind == "R":
                return self.decode()
            self.send(self.serve_attribute(handle) if kind == "G" else self.serve_call(handle))

    def request(self, message):
        self.send(message)
        return self.serve_until_reply()

    def call_handler(self, index, arguments):
        encoded = b"".join([self.encode(argument, True) for argument in arguments])
        if error_name := self.request(encode_item("C", index, struct.pack("<I", len(arguments)) + encoded)):
            raise RuntimeError(error_name)

    def execute(self, source, _namespace):
        """Replace `repl.execute`: run `source` on the RV32 side, which starts at the first call."""
        if not self.is_started:
            self.is_started = True
            self.serve_until_reply()
        terminal.stream.is_ctrl_c_enabled = True
        traceback = self.request(encode_data("X", source))
        terminal.stream.is_ctrl_c_enabled = core.is_interrupted = False
        return traceback.replace(b"\n", b"\r\n")


def main():
    bridge = Bridge()
    mount = flash.mount

    def mount_and_share():
        Board.flash = mount()
        return Board.flash

    flash.mount = mount_and_share
    repl.execute = bridge.execute
    heaps.get_python_heap_bytes = lambda: bridge.heap_bytes
    heaps.get_system_free_bytes = lambda: Board.system_heap_bytes - bridge.heap_bytes - bridge.code_bytes
    boot.boot([None])


main()
