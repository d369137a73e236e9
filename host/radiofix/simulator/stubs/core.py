"""A node's virtual clock, in lockstep with the host. It advances while the node runs, and synchronises at each wait."""

import json
import struct
import sys

from . import protocol

_stdin = sys.stdin.buffer
_stdout = sys.stdout.buffer
_MAX_LEAD_US = 2000  # how far a polling node's clock may lead the host's
# A Lehmer generator, whose products fit small integers. It leaves the firmware's `random` untouched.
_RANDOM_MODULUS = 65521
_RANDOM_MULTIPLIER = 17364


class Core:
    """The node's clock, configuration and record exchange, shared by all stubs."""

    def __init__(self) -> None:
        self.config = json.loads(self._read_message())
        for name, value in self.config["costs"].items():
            setattr(protocol, name, value)
        self.now_us: int = self.config["now_us"]
        self.boot_us = self._synced_us = self.now_us
        self.handlers: dict = {}  # by record kind; each takes time_us, argument and data
        self.has_progress = False  # input arrived or was read, so a polling loop must run again
        self.is_interrupted = False
        self.watchdog_us: int = self.config["watchdog_us"]
        self.watchdog_fed_us = self.now_us
        self.rtc_memory = bytes(self.config["rtc"])
        self._outbox: list[bytes] = []
        self._random_state: int = self.config["seed"] % _RANDOM_MODULUS + 1

    def _read_message(self) -> bytes:
        header = _stdin.read(4)
        if len(header) < 4:
            sys.exit()
        return _stdin.read(struct.unpack("<I", header)[0])

    def sample_uniform(self) -> float:
        """Return a deterministic pseudo-random number in (0, 1)."""
        self._random_state = self._random_state * _RANDOM_MULTIPLIER % _RANDOM_MODULUS
        return self._random_state / _RANDOM_MODULUS

    def advance_time(self, duration_us: float, jitter: float = 0.3) -> None:
        """Advance the clock by `duration_us`, with uniform relative noise of total width `jitter`."""
        self.now_us += int(duration_us * (1 + jitter * (self.sample_uniform() - 0.5)))

    def charge_firmware_time(self, duration_us: int, jitter: float = 0.3) -> None:
        """Advance the clock for the firmware's own instructions, and report the time if it is being counted."""
        self.advance_time(duration_us, jitter)
        if self.config["count"] == "us" and self.now_us >= self.config["count_from_us"]:
            self.send_record(protocol.SEGMENT, duration_us)

    def send_record(self, kind: int, argument: int = 0, data: bytes = b"", time_us: int = 0) -> None:
        """Queue a record for the next exchange. `time_us` defaults to the current time."""
        self._outbox.append(struct.pack(protocol.RECORD, kind, time_us or self.now_us, argument, len(data)) + data)

    def _exchange_records(self) -> bytes:
        data, self._outbox = b"".join(self._outbox), []
        _stdout.write(struct.pack("<I", len(data)) + data)
        _stdout.flush()
        return self._read_message()

    def wait(self, until_us: int, wake_on_input: bool = True) -> None:
        """Block until `until_us` or, with `wake_on_input`, earlier input. Raises KeyboardInterrupt on Ctrl-C."""
        watchdog_deadline_us = self.watchdog_fed_us + self.watchdog_us if self.watchdog_us else protocol.FOREVER_US
        self.send_record(protocol.WAIT, wake_on_input, struct.pack("<q", min(until_us, watchdog_deadline_us)))
        data = self._exchange_records()
        offset = 0
        self.now_us = self._synced_us = max(self.now_us, struct.unpack_from(protocol.RECORD, data)[1])
        if self.now_us >= watchdog_deadline_us:
            self.reset(protocol.WATCHDOG_RESET)
        while (offset := offset + protocol.RECORD_BYTES) < len(data):
            kind, time_us, argument, size = struct.unpack_from(protocol.RECORD, data, offset)
            self.has_progress = True
            self.handlers[kind](
                time_us, argument, data[offset + protocol.RECORD_BYTES : offset + protocol.RECORD_BYTES + size]
            )
            offset += size
        if self.is_interrupted:
            self.is_interrupted = False
            raise KeyboardInterrupt

    def sleep(self, duration_us: int) -> None:
        """Block for `duration_us`, and handle any input meanwhile."""
        until_us = self.now_us + duration_us
        while self.now_us < until_us:
            self.wait(until_us)

    def poll(self, driver_us: int = 0) -> None:
        """Charge the time of a driver call, and synchronise if the clock leads by more than _MAX_LEAD_US."""
        self.now_us += driver_us
        self.charge_firmware_time(protocol.CALL_US, 0)
        if self.now_us - self._synced_us > _MAX_LEAD_US:
            self.wait(self.now_us)

    def reset(self, cause: int, sleep_us: int = 0) -> None:
        """Reset the node after `sleep_us`. The host kills this process, so the call does not return."""
        self.send_record(
            protocol.RESET, cause, struct.pack(protocol.RESET_HEADER, sleep_us, self.watchdog_us) + self.rtc_memory
        )
        self._exchange_records()


core = Core()
