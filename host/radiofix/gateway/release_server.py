"""Serves the chunks of a release, which is an update of a node's files, to the nodes that request them."""

import base64
import hmac
import struct

from cryptography.fernet import Fernet

from radiofix_node.protocol import messages

from ..site import Site

CHUNK_BYTES = 144  # with the longest route, such a line just fits a node's serial input buffer
_RELEASE_ID_BYTES = 4


class ReleaseServer:
    """Holds the release that is offered to each node, and each node's download progress, by node number."""

    def __init__(self) -> None:
        self.offers: dict[int, bytes] = {}
        self.served_bytes: dict[int, int] = {}  # the end offset of the last chunk served

    def get_chunk(self, node: int, request: bytes) -> bytes:
        """Return the CHUNK message that answers `node`'s FETCH `request`. Raises struct.error if that is malformed.

        A request for another release, or beyond the end, gets the first chunk.
        """
        _, token, release_id, offset = struct.unpack(messages.FETCH_HEADER, request)
        offer = self.offers.get(node, b"")
        if release_id != offer[:_RELEASE_ID_BYTES] or offset >= len(offer):
            offset = 0
        self.served_bytes[node] = min(offset + CHUNK_BYTES, len(offer))
        header = struct.pack(
            messages.CHUNK_HEADER, messages.CHUNK, node, token, offer[:_RELEASE_ID_BYTES], len(offer), offset
        )
        return header + offer[offset : offset + CHUNK_BYTES]


def make_offer_cipher(site: Site) -> Fernet:
    """Return the cipher for offers that pass between commands through the log, since they may hold devices' IRKs."""
    return Fernet(base64.urlsafe_b64encode(hmac.digest(site.load_key(), b"radiofix 2 offer", "sha256")))
