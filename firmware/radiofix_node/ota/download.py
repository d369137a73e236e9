"""Downloads a release from the host in chunks. They are stored in flash, so it resumes after sleep or a power loss."""

import os
import struct

from ..hal import storage
from ..protocol import messages
from ..viper import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..network.uplink_types import Uplink
    from ..runtime.context import Node

_FLUSH_BYTES = const(2048)  # each append costs a sector erase
_RELEASE_ID_BYTES = const(4)  # the start of the release's hash
_MAX_FETCH_MS = const(8000)  # between two fixes
_MAX_CONSECUTIVE_TIMEOUTS = const(12)


class Download:
    """The state of one download. `is_finished` is set when it ends, and `is_staged` too if the release is complete."""

    def __init__(self, node: "Node") -> None:
        self._node = node
        self._token = self._release_id = b""
        self._unflushed_chunks: "list[bytes | bytearray]" = []  # joining them would need two large blocks of heap
        self._received_bytes = max(storage.get_size(storage.INCOMING), 0)
        self.is_finished = self.is_staged = False
        if self._received_bytes:
            with open(storage.INCOMING, "rb") as file:
                self._release_id = file.read(_RELEASE_ID_BYTES)
        storage.remove_file(storage.REJECTION)
        node.rejection = ""

    def encode_request(self) -> bytes:
        """Return a FETCH message for the next chunk. Each chunk has a new token, so a replayed response is ignored."""
        if not self._token:
            self._token = struct.pack("<II", self._node.boot_count, self._node.allocate_sequence())
        return struct.pack(messages.FETCH_HEADER, messages.FETCH, self._token, self._release_id, self._received_bytes)

    def accept_chunk(self, message: "bytes | bytearray") -> bool:
        """Store `message` and return True if it is the response to the last request."""
        if len(message) < messages.CHUNK_HEADER_BYTES:
            return False
        kind, _, token, release_id, release_size, offset = struct.unpack_from(messages.CHUNK_HEADER, message)
        if kind != messages.CHUNK or token != self._token:
            return False
        self._token = b""
        if not release_size:  # the host has no release for this node
            self.is_finished = True
            return True
        if not offset:
            storage.remove_file(storage.INCOMING)
            self._release_id = release_id
            self._unflushed_chunks.clear()
            self._received_bytes = 0
        self._unflushed_chunks.append(message[messages.CHUNK_HEADER_BYTES :])
        self._received_bytes += len(message) - messages.CHUNK_HEADER_BYTES
        if self._received_bytes >= release_size or sum(map(len, self._unflushed_chunks)) >= _FLUSH_BYTES:
            self.flush()
        if self._received_bytes >= release_size and not self.is_finished:
            os.rename(storage.INCOMING, storage.STAGED)
            self.is_finished = self.is_staged = True
        return True

    def flush(self) -> None:
        """Append the buffered chunks to the file. If the flash is full, the download is deleted and ends."""
        try:
            if self._unflushed_chunks:
                with open(storage.INCOMING, "ab") as file:
                    for chunk in self._unflushed_chunks:
                        file.write(chunk)
        except OSError:
            storage.remove_file(storage.INCOMING)
            self._node.rejection = "the flash is full"
            self.is_finished = True
        self._unflushed_chunks.clear()


def fetch_release(node: "Node", uplink: "Uplink") -> bool:
    """Download synchronously for at most `_MAX_FETCH_MS`, and return whether the release is now staged."""
    download = Download(node)
    deadline_ms = node.clock.get_deadline(_MAX_FETCH_MS)
    timeout_count = 0
    while not download.is_finished and timeout_count < _MAX_CONSECUTIVE_TIMEOUTS:
        if node.clock.get_remaining_ms(deadline_ms) <= 0:
            break
        response = uplink.send_request(download.encode_request())
        timeout_count = 0 if download.accept_chunk(response) else timeout_count + 1
    download.flush()
    return download.is_staged
