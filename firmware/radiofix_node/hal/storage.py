"""A node's files in flash. On littlefs a rename is atomic, so a power loss leaves the old file or the new one."""

import os
from binascii import crc32

from ..viper import const

# The files of a release. It is unpacked into whichever of two directories is not active.
SETTINGS = "settings.json"
TABLE = "model.bin"
KERNEL = "kernel.mpy"
TEST_VECTORS = "check.bin"
ANCHOR_NUMBERS = "numbers.json"  # the model's id for each anchor number; renaming an anchor does not change it
ROOMS = "rooms.json"  # the model's rooms, with their corners
ROOM_NAMES = "names.json"  # the classes of a model that gives only a room
ZONES = "zones.json"  # the site's zones
APP = "app.py"  # APP_MANIFEST_PREFIX and a JSON object, or the program's source as 0.2.0 stored it; empty for no app
APP_DIRECTORY = "app"  # the app's modules and data files
DEVICES = "devices.bin"

APP_MANIFEST_PREFIX = "#radiofix-app "
APP_ENTRY_MODULE = "main"
APP_LIBRARY_DIRECTORY = "lib"  # in APP_DIRECTORY; it is searched for modules too

# The stages of a release's file, and the reason for which the last release was rejected.
INCOMING = "incoming.bin"
STAGED = "staged.bin"
VERIFYING = "trying.bin"
REJECTION = "refused"

ARCHIVE = "firmware-a.bin"
OTHER_ARCHIVE = "firmware-b.bin"
IDENTITY = "identity.json"
CURRENT_RELEASE = "current"  # names the active release's directory
BOOT_COUNT = "boots"
ERA = "era"  # the latest era of the site clock
RTC_OVERFLOW = "kept.bin"  # saved state that does not fit RTC memory
PARTIAL = "partial"  # the temporary file of an atomic write
DIAGNOSTICS = "checkup"
QUEUE = "queue"  # the directory of a tag's flash queue

# Indices into the space-separated fields of the loader's pointer file. `boot.rollback` describes them.
POINTER_ACTIVE = 0
POINTER_PENDING = 1
POINTER_DEADLINE = 3

_ST_SIZE = const(6)
_ENOENT = const(2)


def get_size(path: str) -> int:
    """Return the size of a file in bytes, or -1 if it does not exist."""
    try:
        return os.stat(path)[_ST_SIZE]
    except OSError:
        return -1


def read_text(path: str) -> str:
    """Return the contents of a file, or an empty string if it does not exist."""
    try:
        with open(path) as file:
            return file.read()
    except OSError as error:
        if error.errno != _ENOENT:
            raise
        return ""


def compute_checksum(path: str) -> int:
    """Return the top 30 bits of a text file's CRC-32, a small integer on a chip. It is 0 for an empty or no file."""
    return crc32(read_text(path).encode()) >> 2


def write_text(path: str, text: str) -> None:
    """Replace the contents of a file atomically."""
    with open(PARTIAL, "w") as file:
        file.write(text)
    os.rename(PARTIAL, path)


def remove_file(path: str) -> None:
    """Delete a file, if it exists."""
    if get_size(path) >= 0:
        os.remove(path)


def increment_counter(path: str) -> int:
    """Increment the counter in a file, and return it. It is written before it is used, so no value is used twice."""
    count = int(read_text(path) or "0") + 1
    write_text(path, str(count))
    return count
