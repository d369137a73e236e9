"""Runs recorded scans through a kernel, to verify it on the target."""

import struct

from ..viper import const
from . import kernel_runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedIOBase, BytesIO

    from .kernel_runner import Kernel

_SCAN_HEADER_BYTES = const(8)


def replay_scans(kernel: "Kernel", scans: "BufferedIOBase | BytesIO", fixes: "BufferedIOBase | BytesIO") -> None:
    """Compute a fix for each scan in the stream `scans`, and write its words and status (i32) to `fixes`.

    A scan is its elapsed time in ms (i32), its size in bytes (i32), and the contents of `Kernel.scan`.
    """
    scan = memoryview(kernel.scan)
    fix_words = memoryview(kernel.state)[: kernel_runner.FIX_WORDS]
    while header := scans.read(_SCAN_HEADER_BYTES):
        elapsed_ms, size = struct.unpack("<ii", header)
        scans.readinto(scan[: size // 2])
        status = kernel.compute_fix(elapsed_ms)
        fixes.write(fix_words)
        fixes.write(struct.pack("<i", status))
