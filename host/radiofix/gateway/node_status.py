"""The status message that a node sends about itself."""

import re

from pydantic import BaseModel

from radiofix_codegen.firmware.build import get_build_id
from radiofix_node.protocol import messages

_APP_CRASH_PREFIX = "app: "


def _parse_version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", text)]


class NodeStatus(BaseModel):
    """A node's status message, with the time of its arrival. The field names are the JSON keys on the radio."""

    role: str
    board: str
    version: str
    radio: str
    channel: int  # as configured
    txpower: float  # in dBm, as the radio reports it
    mpy: int  # the .mpy format version
    settings: int  # the id of its settings
    stamp: tuple[int, int]  # boot count and sequence number, which order the messages
    reset: str  # the cause of the last reset
    crash: str  # the last uncaught exception, or ""
    refused: str  # why it rejected an update, or ""
    free: int  # heap, in bytes
    parent: int  # the next anchor towards a gateway
    rejected: int  # the count of frames that it rejected
    dropped: int  # the count of frames that overflowed its queues
    heard: list[tuple[int, int]] = []  # each neighbour's number and RSSI in dBm
    model: int = 0  # the id of its model
    session: int = 0
    app: int = 0  # the id of the user's program
    app_name: str = ""
    app_version: str = ""  # the app's `__version__`
    app_crash: int | None = None  # the sequence number at the app's crash, or 0 while it runs; 0.2.0 does not send it
    twin: int = 0  # a node number that it has received from two boards
    build: str = ""  # the hash of its firmware's source
    trial: bool = False  # its firmware is pending verification
    txpower_dbm: float = 0  # as configured
    tuned: int = 0  # the channel, as the radio reports it
    t: float = 0  # the steady time of arrival, which the host sets
    hops: int = 0  # the length of its route, which the host sets

    @property
    def app_error(self) -> str:
        """The summary of the app's last crash, or an empty string."""
        return self.crash.removeprefix(_APP_CRASH_PREFIX) if self.crash.startswith(_APP_CRASH_PREFIX) else ""

    @property
    def app_crash_id(self) -> str:
        """An id that differs between two crashes of the app, or an empty string unless a crash has stopped it."""
        boot_count, _ = self.stamp
        return f"{boot_count} {self.app_crash} {self.app_error}" if self.app_error and self.app_crash != 0 else ""

    @property
    def is_newer(self) -> bool:
        """Whether the node's firmware version is higher than the host's."""
        return _parse_version(self.version) > _parse_version(messages.VERSION)

    @property
    def version_problem(self) -> str:
        """A message if the node's firmware differs from the host's build, else an empty string."""
        if self.is_newer:
            return f"runs firmware {self.version}, which is newer than this radiofix; upgrade radiofix"
        return "" if self.build == get_build_id() else "runs older firmware; `radiofix deploy` updates it"
