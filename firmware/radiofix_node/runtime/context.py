"""The identity, counters and hardware that every role of a node shares."""

import json
import sys
from binascii import crc32, unhexlify

from ..hal import storage
from ..loader import POINTER
from ..protocol import messages
from ..protocol.frame_encryption import FrameCodec
from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from ..hal.espnow_radio import EspNowRadio
    from ..hal.hal_types import JsonObject
    from ..hal.hardware import Hardware, Power

_FILES_FORMAT_VERSION = const(1)
_CRC_BYTES = const(4)


class Node:
    """The state that every role shares. Raises ValueError if the node's files have a newer format.

    `saved_fields` and `saved_bytes` are what `rtc_state.save_state` stored before the last deep sleep or reset.
    `are_files_unchanged` is True after a tag's scheduled deep sleep with no update in progress. The files that describe
    updates are then not read, since littlefs takes about 100,000 instructions to find each.
    """

    def __init__(self, hardware: "Hardware") -> None:
        self.hardware = hardware
        self.power = power = hardware.power
        self.clock = hardware.clock
        self.identity: "JsonObject" = json.loads(storage.read_text(storage.IDENTITY))
        if self.identity["format"] > _FILES_FORMAT_VERSION:
            raise ValueError("this node's files are from a newer radiofix; flash it again")
        self.number: int = self.identity["number"]
        saved, self.saved_bytes = _load_saved_state(power)
        self.saved_fields = saved
        self.clock_shift_ms: int = saved.get("clock", 0)  # the previous boot's tick count at this boot's tick 0
        if "wake_rtc" in saved:  # a pin may have ended the sleep early, or the node may have waited in the REPL
            delay_ms = self.clock.get_rtc_ms() - saved["wake_rtc"] - self.clock.ticks_ms()
            self.clock_shift_ms = self.clock_shift_ms + delay_ms & messages.TICK_MASK
        self.crash: str = saved.get("crash", "")  # the summary of the last uncaught exception
        is_resumed = power.is_deep_sleep_wake and "boot" in saved
        self.boot_count: int = saved["boot"] if is_resumed else storage.increment_counter(storage.BOOT_COUNT)
        self.sequence: int = saved["sequence"] if is_resumed else 0
        self.reset_cause: str = saved.get("reset", power.reset_cause)
        self.release_directory: str = saved.pop("release", "")
        self.are_files_unchanged = is_resumed and self.release_directory != ""
        self.rejection = ""  # why the last update was rejected
        self.is_verifying_release = False  # True while the role first starts with new settings or a new model
        # The RTC time at which firmware that is pending verification is rolled back; 0 for confirmed firmware.
        self.rollback_deadline_ms = 0
        if not self.are_files_unchanged:
            self._read_update_state()
        self.settings: "JsonObject" = {}
        self.is_supervised = False  # by `startup.run`; the user's own main.py has no watchdog

    def _read_update_state(self) -> None:
        self.release_directory = storage.read_text(storage.CURRENT_RELEASE)
        self.rejection = storage.read_text(storage.REJECTION)
        pointer_fields = storage.read_text(POINTER).split(" ")
        if len(pointer_fields) > storage.POINTER_DEADLINE:
            self.rollback_deadline_ms = 1000 * int(pointer_fields[storage.POINTER_DEADLINE])

    def convert_saved_ticks(self, ticks_ms: int) -> int:
        """Convert a tick count of the previous boot to this boot's clock."""
        return ticks_ms - self.clock_shift_ms & messages.TICK_MASK

    def confirm_firmware(self) -> None:
        """Make firmware that is pending verification permanent, once it has exchanged messages with the host."""
        if self.rollback_deadline_ms:
            storage.write_text(POINTER, storage.read_text(POINTER).split(" ")[storage.POINTER_PENDING])
            self.rollback_deadline_ms = 0
            if not self.is_supervised:
                self.power.suspend_watchdog()

    def is_rollback_due(self) -> bool:
        """Return whether the firmware's verification has timed out. A restart then restores the previous firmware."""
        return self.rollback_deadline_ms > 0 and self.clock.get_rtc_ms() >= self.rollback_deadline_ms

    def create_codec(self) -> FrameCodec:
        """Return the node's frame codec. Call it once only: it removes the site key from `identity`."""
        return FrameCodec(unhexlify(self.identity.pop("key")), self.hardware.aes)

    def create_radio(self, rx_ring_bytes: int) -> "EspNowRadio":
        """Return the ESP-NOW radio, with the site's channel and transmit power."""
        return self.hardware.create_espnow_radio(self.identity["channel"], self.identity["txpower_dbm"], rx_ring_bytes)

    def allocate_sequence(self) -> int:
        """Return the next sequence number. On overflow it increments `boot_count`, so the pair never repeats."""
        if self.sequence >= messages.MAX_SEQUENCE:
            self.boot_count = storage.increment_counter(storage.BOOT_COUNT)
            self.sequence = 0
        self.sequence += 1
        return self.sequence

    def encode_status(self, fields: "JsonObject") -> bytes:
        """Add the fields that all roles share to the role's `fields`, and return them as a STATUS message."""
        for key in ("role", "board", "radio", "channel", "txpower_dbm"):
            fields[key] = self.identity[key]
        fields.update(
            version=messages.VERSION,
            build=messages.BUILD,
            trial=self.rollback_deadline_ms > 0,
            mpy=self.hardware.mpy_version,
            settings=self.settings["id"],
            free=self.hardware.mem_free(),
        )
        fields.update(stamp=[self.boot_count, self.allocate_sequence()], reset=self.reset_cause)
        fields.update(crash=self.crash, refused=self.rejection)
        return bytes([messages.STATUS]) + json.dumps(fields).encode()

    def unload_module(self, module: "ModuleType") -> None:
        """Let the garbage collector free a loaded module. On a C3, BLE fails once Python's heap has grown."""
        del sys.modules[module.__name__]
        package, _, name = module.__name__.rpartition(".")
        delattr(sys.modules[package], name)


def _load_saved_state(power: "Power") -> "tuple[JsonObject, bytes]":
    """Return the fields and the binary data in RTC memory, or empty ones if its CRC is wrong.

    The memory is cleared, so that a watchdog reset cannot restore the same sequence number twice.
    """
    data = power.read_rtc_memory()
    power.write_rtc_memory(b"")
    if len(data) <= _CRC_BYTES or crc32(data[_CRC_BYTES:]) != int.from_bytes(data[:_CRC_BYTES], "little"):
        return {}, b""
    json_end = data.find(b"\n", _CRC_BYTES)
    return json.loads(data[_CRC_BYTES:json_end]), data[json_end + 1 :]


def create_node() -> Node:
    """Return the node on this board's hardware."""
    from ..hal.hardware import Hardware

    return Node(Hardware())
