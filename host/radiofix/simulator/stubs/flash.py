"""Real littlefs on a file-backed block device. The host can cut the power during any write."""

import os
import sys

from . import protocol
from .core import core

_BLOCK_BYTES = protocol.FLASH_BLOCK_BYTES
_IOCTL_BLOCK_COUNT, _IOCTL_BLOCK_SIZE, _IOCTL_BLOCK_ERASE = 4, 5, 6


class BlockDevice:
    """MicroPython's extended block device interface, with the durations of flash operations."""

    def __init__(self) -> None:
        self._file = open(core.config["flash"], "r+b")  # noqa: SIM115
        self.writes_until_cut = 0  # once negative, it never reaches 0
        self.is_mounted = False

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        """Fill `buffer` from `block`, starting at `offset`."""
        core.charge_firmware_time(int(protocol.READ_BYTE_US * len(buffer)))
        self._file.seek(block * _BLOCK_BYTES + offset)
        self._file.readinto(buffer)

    def writeblocks(self, block: int, buffer: bytes, offset: int = 0) -> None:
        """Write `buffer`. At the configured power cut, write only its first half and reset."""
        core.advance_time(protocol.PROGRAM_US)
        self.writes_until_cut -= 1
        if self.is_mounted:
            core.send_record(protocol.FLASH_WRITE)
        self._file.seek(block * _BLOCK_BYTES + offset)
        self._file.write(buffer if self.writes_until_cut else buffer[: len(buffer) // 2])
        if not self.writes_until_cut:
            core.reset(protocol.POWER_ON_RESET)

    def ioctl(self, operation: int, block: int) -> int:
        """Erase `block`, or return the block count or the block size."""
        if operation == _IOCTL_BLOCK_ERASE:
            core.advance_time(protocol.ERASE_US)
            self.writeblocks(block, b"\xff" * _BLOCK_BYTES)
        return (
            int(core.config["blocks"])
            if operation == _IOCTL_BLOCK_COUNT
            else _BLOCK_BYTES * (operation == _IOCTL_BLOCK_SIZE)
        )


def mount() -> BlockDevice:
    """Mount the flash. Formatting a blank one and copying the preloaded files take no virtual time."""
    vfs = __import__("vfs")
    device = BlockDevice()
    start_us = core.now_us
    if core.config["is_flash_blank"]:
        vfs.VfsLfs2.mkfs(device)
    filesystem = vfs.VfsLfs2(device)
    if core.config["is_flash_blank"]:
        filesystem.open("boot.py", "w").close()
        core.now_us = start_us
    for path in core.config["preload"]:
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if parts[depth - 1] not in [entry[0] for entry in filesystem.ilistdir("/" + "/".join(parts[: depth - 1]))]:
                filesystem.mkdir("/".join(parts[:depth]))
        with open(core.config["directory"] + "/" + path, "rb") as source, filesystem.open(path, "wb") as target:
            while block := source.read(_BLOCK_BYTES):
                target.write(block)
        core.now_us = start_us
    mount_device(device)
    device.writes_until_cut = core.config["cut_at_write"]
    device.is_mounted = True
    return device


def mount_device(device: object) -> None:
    """Make `device` the root file system, with a board's module search path."""
    vfs = __import__("vfs")
    vfs.umount("/")
    vfs.mount(vfs.VfsLfs2(device), "/")
    os.chdir("/")
    sys.path[:] = ["", ".frozen", "/lib"]
