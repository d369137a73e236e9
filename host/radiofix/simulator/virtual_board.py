"""One virtual board: its interpreter process, flash, power state and serial port."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RadiofixError
from ..provisioning.micropython_images import MICROPYTHON_VERSION
from ..site.boards import Board
from ..site.memory_budget import MACHINE_CODE_BYTES
from .building_model import REFERENCE_TXPOWER_DBM, Position, Trajectory
from .medium import Medium, Transceiver, Transmission
from .stubs import protocol

_RECORD = struct.Struct(protocol.RECORD)
_RESET_HEADER = struct.Struct(protocol.RESET_HEADER)
_STUBS_PARENT_DIRECTORY = str(Path(__file__).parent)
_SERIAL_CHUNK_BYTES = 32
_SERIAL_BUFFER_BYTES = 65536  # older output is dropped, as by a serial driver with no reader
_MAX_MESSAGE_BYTES = 2**24  # a crashed process prints text, which would parse as a huge length
_CRASH_OUTPUT_BYTES = 300
_CALIBRATION_SEGMENT_COUNT = 4
_HEAP_BYTES = 600_000  # for the firmware and the stubs
_STUB_HEAP_BYTES = 150_000  # added to a heap size that `config` sets
_MAX_CLOCK_DRIFT = 0.003  # of the oscillator that times sleep
_INPUT_ONLY_PINS = {"ESP32": (34, 35, 36, 37, 38, 39)}
_USB_SERIAL_JTAG_CHIPS = ("ESP32-C3", "ESP32-C6")  # whose native USB console is that peripheral
_INPUT_DISABLED_STATES = (protocol.LIGHT_SLEEP, protocol.DEEP_SLEEP, protocol.BOOTING)
_DEFAULT_CONFIG: dict[str, Any] = {
    "blocks": 512,  # of flash
    "ticks_ms": 0,  # the tick counter at the next boot
    "heap_bytes": 0,  # if nonzero, the free heap when main.py starts
    "cut_at_write": 0,  # if nonzero, the power fails during the flash write with this number
    "meter": None,  # the current sensor's wiring; see VirtualSite.add_meter
    "motion_pin": None,
    "moving": False,
    "pin_uv": 1_950_000,  # the ADC's reading
    "count": "",  # what `segments` records: "us" or "bytes"
    "count_from_us": 0,
    "costs": {},  # overrides of the durations in stubs.protocol, by name
    "max_txpower_dbm": 21,  # above this, the board silently transmits nothing
    "channel_offset": 0,  # added to the Wi-Fi channel that the firmware sets
    "ble_leak_bytes": 0,  # of system heap, at each start of BLE
    "micropython_version": MICROPYTHON_VERSION,
    "sleep_rejection_probability": 0.002,
}


class TraceEvent(NamedTuple):
    """A change of a board's power state or phase pins."""

    time_us: int
    kind: int  # protocol.POWER or protocol.PINS
    value: int


class Segment(NamedTuple):
    """A measurement of the firmware's work between two stub calls, in the unit that `config["count"]` selects."""

    end_us: int
    value: int


class _BootState(NamedTuple):
    """The state that survives a reset."""

    cause: int
    rtc_memory: bytes
    watchdog_us: int


def find_event_times_us(trace: list[TraceEvent], kind: int, value: int) -> list[int]:
    """Return the times of the events in `trace` that have `kind` and `value`."""
    return [event.time_us for event in trace if event.kind == kind and event.value == value]


def sum_segment_counts(segments: list[Segment], start_us: int, end_us: int) -> int:
    """Sum the `segments` that ended in [start_us, end_us), less the overhead that the calibration segments show."""
    overhead = segments[_CALIBRATION_SEGMENT_COUNT - 2].value
    measured = segments[_CALIBRATION_SEGMENT_COUNT:]
    return sum(segment.value - overhead for segment in measured if start_us <= segment.end_us < end_us)


def _build_chip_config(board: Board) -> dict[str, Any]:
    return {
        "image": board.image,
        "light_sleep": board.light_sleep,
        "phase_pins": board.phase_pins,
        "wake_source": board.wake_source,
        "wake_pins": board.wake_pins,
        "first_heap_bytes": board.first_heap_bytes,
        "total_heap_bytes": board.heap_bytes,
        "ble_heap_bytes": board.ble_heap_bytes or board.heap_bytes,
        "code_bytes": MACHINE_CODE_BYTES,
        "code_heap": "python" if board.code_in_heap else "iram" if board.code_in_iram else "system",
        "input_only_pins": _INPUT_ONLY_PINS.get(board.chip, ()),
        "usb_serial_jtag": board.chip in _USB_SERIAL_JTAG_CHIPS,
        "dual_core": board.march == "xtensawin",
    }


class VirtualBoard(Transceiver):
    """A board whose firmware runs in a subprocess, in lockstep with the medium.

    The stubs read `config` at each boot. With no `interpreter`, CPython runs the firmware.
    """

    def __init__(
        self, medium: Medium, position: Position | Trajectory, board: Board, directory: Path, interpreter: str | None
    ) -> None:
        super().__init__(medium, position)
        self.board = board
        self.directory = directory
        self.interpreter = interpreter
        self.config = _DEFAULT_CONFIG | {"drift": 1 + medium.random.uniform(-_MAX_CLOCK_DRIFT, _MAX_CLOCK_DRIFT)}
        self.output = bytearray()
        self.is_connected = True
        self.flash_write_count = 0
        self.reset_causes: list[int] = []
        self.trace: list[TraceEvent] | None = None  # set it to a list to record events
        self.segments: list[Segment] = []  # since the last boot
        self._is_wake_pin_armed = self._was_woken_by_pin = self._wakes_on_input = False
        self._wake_state: _BootState | None = None  # set during deep sleep
        self._power_state = protocol.DEEP_SLEEP
        self._process: subprocess.Popen[bytes] | None = None
        self._inbox: list[bytes] = []
        # A scheduled event carries these counters, and is ignored if they have advanced since.
        self._power_cycle = self._exchange_count = 0
        self._busy_until_us = self._serial_idle_us = 0
        directory.mkdir(parents=True, exist_ok=True)

    @property
    def is_in_deep_sleep(self) -> bool:
        """Whether the board is in deep sleep, as opposed to running or powered off."""
        return self._wake_state is not None

    def preload_files(self, files: dict[str, bytes]) -> None:
        """Add `files`, by path, to the board's flash at its next boot."""
        for name, data in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_bytes(data)
        self.config["preload"] = list(files)

    def power_on(self, cause: int = protocol.POWER_ON_RESET, rtc_memory: bytes = b"", watchdog_us: int = 0) -> None:
        """Boot the board, after stopping it if it runs. Raises RadiofixError if its process fails."""
        self.power_off()
        flash_path = self.directory / "flash.bin"
        config: dict[str, Any] = {
            "preload": [],
            "is_flash_blank": not flash_path.exists(),
            "flash": str(flash_path),
            "directory": str(self.directory),
            **self.config,
            **_build_chip_config(self.board),
            "now_us": self.medium.now_us,
            "cause": cause,
            "rtc": list(rtc_memory),
            "watchdog_us": watchdog_us,
            "mac": list(self.mac),
            "seed": self.medium.random.randrange(2**30),
            "woken_by_pin": self._was_woken_by_pin,
        }
        self.config.pop("preload", None)
        self.config["ticks_ms"] = 0
        self._is_wake_pin_armed = self._was_woken_by_pin = False
        with flash_path.open("ab") as file:
            file.truncate(protocol.FLASH_BLOCK_BYTES * config["blocks"])
        self._process = self._start_process(config["heap_bytes"])
        self.reset_causes.append(cause)
        self.segments = []
        self._exchange_records(json.dumps(config).encode())

    def _start_process(self, reserved_bytes: int) -> subprocess.Popen[bytes]:
        heap_bytes = reserved_bytes + _STUB_HEAP_BYTES if reserved_bytes else _HEAP_BYTES
        command = [self.interpreter, "-X", f"heapsize={heap_bytes}"] if self.interpreter else [sys.executable, "-B"]
        setup = f"reserve = [bytearray({reserved_bytes})]; import sys; sys.path.append({_STUBS_PARENT_DIRECTORY!r})"
        return subprocess.Popen(
            [*command, "-c", f"{setup}; import stubs.boot; stubs.boot.boot(reserve)"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.directory,
            start_new_session=os.name == "posix",  # only the host receives Ctrl-C, and it stops the boards
        )

    def schedule_power_on(
        self, delay_us: int, cause: int = protocol.POWER_ON_RESET, rtc_memory: bytes = b"", watchdog_us: int = 0
    ) -> None:
        """Boot the board after `delay_us`, unless it is powered on or off before then."""
        state = _BootState(cause, rtc_memory, watchdog_us)
        self.medium.schedule_at(self.medium.now_us + delay_us, self._power_on_if_current, self._power_cycle, state)

    def _power_on_if_current(self, power_cycle: int, state: _BootState) -> None:
        if power_cycle == self._power_cycle:
            self.power_on(*state)

    def power_off(self) -> None:
        """Stop the board's process and radio, and cancel its scheduled events."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = self._wake_state = None
        self._inbox = []
        self._wakes_on_input = False
        self._power_cycle += 1
        self.medium.set_channel(self, 0)
        self.medium.set_advertisement(self, 0, b"")
        self._handle_event(self._power_cycle, protocol.POWER, protocol.DEEP_SLEEP, b"")

    def write(self, data: bytes) -> None:
        """Send `data` to the board's serial input, at the port's baud rate."""
        for offset in range(0, len(data), _SERIAL_CHUNK_BYTES):
            chunk = data[offset : offset + _SERIAL_CHUNK_BYTES]
            self._serial_idle_us = max(self._serial_idle_us, self.medium.now_us) + protocol.SERIAL_BYTE_US * len(chunk)
            self.medium.schedule_at(self._serial_idle_us, self.receive, protocol.INPUT, 0, chunk)

    def set_motion(self, is_moving: bool) -> None:
        """Set the output of the motion sensor, which may wake the board from deep sleep."""
        self.config["moving"] = is_moving
        if is_moving and self._is_wake_pin_armed and self._wake_state:
            self._was_woken_by_pin = True
            self.power_on(*self._wake_state)
        else:
            self.receive(protocol.MOTION, is_moving, b"")

    def receive(self, kind: int, argument: int, data: bytes) -> None:
        """Queue a record for the process. A sleeping or booting board receives only motion."""
        if self._process and (self._power_state not in _INPUT_DISABLED_STATES or kind == protocol.MOTION):
            self._inbox.append(_RECORD.pack(kind, self.medium.now_us, argument, len(data)) + data)
            if self._wakes_on_input:
                self._wakes_on_input = False
                self._schedule_resume(max(self.medium.now_us, self._busy_until_us))

    def record_transmission(self, duration_us: int) -> None:
        """Add the transmission's power states to `trace`."""
        if self.trace is not None:
            self.trace.append(TraceEvent(self.medium.now_us, protocol.POWER, protocol.TRANSMIT))
            self.trace.append(TraceEvent(self.medium.now_us + duration_us, protocol.POWER, protocol.RADIO))

    def _schedule_resume(self, time_us: int) -> None:
        self.medium.schedule_at(time_us, self._resume_process, self._power_cycle, self._exchange_count)

    def _resume_process(self, power_cycle: int, exchange_count: int) -> None:
        if (power_cycle, exchange_count) == (self._power_cycle, self._exchange_count):
            inbox, self._inbox = self._inbox, []
            self._exchange_records(b"".join([_RECORD.pack(protocol.RESUME, self.medium.now_us, 0, 0), *inbox]))

    def _exchange_records(self, message: bytes) -> None:
        """Send `message`, let the process run until it waits, and schedule the events that it reports."""
        assert self._process and self._process.stdin and self._process.stdout
        self._exchange_count += 1
        self._process.stdin.write(len(message).to_bytes(4, "little") + message)
        self._process.stdin.flush()
        header = self._process.stdout.read(4)
        size = int.from_bytes(header, "little")
        reply = self._process.stdout.read(min(size, _MAX_MESSAGE_BYTES))
        if not size or len(reply) < size:
            output = (header + reply)[-_CRASH_OUTPUT_BYTES:].decode("latin-1")
            raise RadiofixError(f"a virtual board stopped with exit status {self._process.wait()}: {output}")
        offset = 0
        while offset < size:
            kind, time_us, argument, length = _RECORD.unpack_from(reply, offset)
            offset += protocol.RECORD_BYTES + length
            data = reply[offset - length : offset]
            if kind == protocol.WAIT:
                self._busy_until_us = time_us
                self._wakes_on_input = bool(argument)
                deadline_us = max(int.from_bytes(data, "little"), time_us)
                if deadline_us < protocol.FOREVER_US:
                    self._schedule_resume(deadline_us)
            elif kind == protocol.FLASH_WRITE:  # counted here, so that the countdown continues across a restart
                self.flash_write_count += 1
                self.config["cut_at_write"] = max(self.config["cut_at_write"] - 1, 0)
            elif kind == protocol.SEGMENT:
                self.segments.append(Segment(time_us, argument))
            else:
                self._wakes_on_input = False
                self.medium.schedule_at(time_us, self._handle_event, self._power_cycle, kind, argument, data)

    def _handle_event(self, power_cycle: int, kind: int, argument: int, data: bytes) -> None:
        medium = self.medium
        if power_cycle != self._power_cycle:
            return
        if kind == protocol.SEND:
            channel = argument >> 1 & 127
            gain_db = (argument >> 8) / 2 - REFERENCE_TXPOWER_DBM
            medium.send(Transmission(self, data, channel, gain_db, needs_confirmation=bool(argument & 1)))
        elif kind == protocol.OUTPUT:
            self.output += data
            del self.output[:-_SERIAL_BUFFER_BYTES]
        elif kind == protocol.LISTEN:
            medium.set_channel(self, argument)
        elif kind == protocol.ADVERTISE:
            medium.set_advertisement(self, argument, data)
        elif kind == protocol.SCAN:
            medium.scan_access_points(self)
        elif kind == protocol.RESET:
            self._handle_reset(argument, data)
        elif kind == protocol.WAKE_PIN_ARMED:
            self._is_wake_pin_armed = bool(argument)
        else:
            if kind == protocol.POWER:
                self._power_state = argument
            if self.trace is not None:
                self.trace.append(TraceEvent(medium.now_us, kind, argument))

    def _handle_reset(self, cause: int, data: bytes) -> None:
        """Restart after the requested sleep. RTC memory survives unless power fails; the watchdog only a soft reset."""
        sleep_us, watchdog_us = _RESET_HEADER.unpack_from(data)
        rtc_memory = b"" if cause == protocol.POWER_ON_RESET else data[_RESET_HEADER.size :]
        state = _BootState(cause, rtc_memory, watchdog_us if cause == protocol.SOFT_RESET else 0)
        self.power_off()
        self.schedule_power_on(sleep_us, *state)
        if cause == protocol.DEEP_SLEEP_RESET:
            self._wake_state = state
