"""Wrappers that charge virtual time for the interpreter's checksums, ciphers and garbage collection."""

import binascii
import gc
import sys

from . import heaps, protocol
from .core import core

ON_MICROPYTHON = sys.implementation.name == "micropython"
_cryptolib = __import__("cryptolib" if ON_MICROPYTHON else "stubs.on_cpython", None, None, ["aes"])


class Collector:
    """Stub of `gc`, which reports the modelled heap of a chip."""

    def collect(self) -> None:
        """Collect garbage."""
        core.charge_firmware_time(protocol.COLLECT_US)
        if ON_MICROPYTHON:
            gc.collect()

    def threshold(self, amount: int) -> None:
        """Set the allocation threshold, except while bytes are counted."""
        if core.config["count"] != "bytes":  # the stubs' garbage would trigger it
            getattr(gc, "threshold", int)(amount)

    def mem_alloc(self) -> int:
        """Return the bytes in use on a chip's Python heap."""
        return heaps.measure_used_bytes()

    def mem_free(self) -> int:
        """Return the free bytes on a chip's Python heap."""
        return heaps.get_python_heap_bytes() - heaps.measure_used_bytes()


class Aes:
    """Stub of `cryptolib.aes`."""

    def __init__(self, key: bytes, mode: int, *iv: bytes) -> None:
        self._encrypt = _cryptolib.aes(key, mode, *iv).encrypt
        self._cost_us = protocol.CCM_US if iv else protocol.BLOCK_US  # each frame has one CBC call

    def encrypt(self, data: bytes, target: bytearray) -> None:
        """Encrypt `data` into `target`."""
        core.charge_firmware_time(self._cost_us)
        self._encrypt(data, target)


class Library:
    """Stub of both `cryptolib` and `binascii`."""

    aes = Aes

    @staticmethod
    def crc32(data: bytes) -> int:
        """Return the CRC-32 of `data`."""
        core.charge_firmware_time(protocol.CRC_US)
        return binascii.crc32(data)

    a2b_base64, b2a_base64 = staticmethod(binascii.a2b_base64), staticmethod(binascii.b2a_base64)
    unhexlify = staticmethod(binascii.unhexlify)


class TimedKernel:
    """Wraps a kernel, and charges the time of the bytecode around it. Its own time is modelled on the host."""

    def __init__(self, kernel: object) -> None:
        self.MODEL_ID, self._step = (getattr(kernel, name) for name in ("MODEL_ID", "step"))

    def step(self, table: bytes, elapsed_ms: int, scan: list, state: list) -> int:
        """Run the kernel. `scan[0]` is the number of readings."""
        core.charge_firmware_time(protocol.READING_US * (1 + scan[0]))
        return int(self._step(table, elapsed_ms, scan, state))
