"""Runs recorded scans and odometry through both kernels. CPython imports it, and desktop MicroPython runs it."""

import struct

from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import FIX_WORDS, Kernel
from radiofix_node.positioning.model_table import read_table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

RECORD_HEADER = "<5i"  # the odometry's kind, x and y in mm, the elapsed time in ms, and the scan's size in bytes


def replay_fused_scans(kernel: Kernel, module: Any, scans: Any, fixes: BinaryIO) -> None:
    """Compute a fix for each record of the stream `scans`, with the odometry kernel `module`.

    Each fix's words, its status and the odometry's output words are written to `fixes`.
    """
    runner = odometry.Odometry(kernel, module)
    while header := scans.read(struct.calcsize(RECORD_HEADER)):
        kind, x_mm, y_mm, elapsed_ms, size = struct.unpack(RECORD_HEADER, header)
        scans.readinto(memoryview(kernel.scan)[: size // 2])
        runner.set_input(kind, x_mm, y_mm)
        status = kernel.compute_fix(elapsed_ms)
        fixes.write(memoryview(kernel.state)[:FIX_WORDS])
        fixes.write(struct.pack("<i", status))
        fixes.write(runner.persistent_words[odometry.USAGE : odometry.INTERFACE_WORD_COUNT])


if __name__ == "__main__":
    with open("scans", "rb") as scan_file, open("fixes", "wb") as fix_file:
        main_kernel = Kernel(read_table("model.bin"), __import__("kernel"))
        replay_fused_scans(main_kernel, __import__("fusion"), scan_file, fix_file)
