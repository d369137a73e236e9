"""Reads the fields of a radio frame's header, which are big-endian. The build inlines them, so no node loads this.

`frame` is a buffer, or in a Viper function its `ptr8`.
"""

from ..viper import inline
from . import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..viper import Pointer

MAX_KIND = 15  # a kind is used as a shift count, which must stay below the word size
TIME_BYTES = messages.MESSAGE_OFFSET - messages.BODY_OFFSET


@inline
def read_site_id(frame: "Pointer") -> int:
    """Return the id of the frame's site."""
    return int(frame[0] << 8 | frame[1])


@inline
def read_destination(frame: "Pointer") -> int:
    """Return the number of the node that the frame addresses, or 0 for all nodes."""
    return int(frame[messages.DESTINATION_OFFSET] << 8 | frame[messages.DESTINATION_OFFSET + 1])


@inline
def read_sender(frame: "Pointer") -> int:
    """Return the number of the node that sent the frame."""
    return int(frame[messages.SENDER_OFFSET] << 8 | frame[messages.SENDER_OFFSET + 1])


@inline
def read_body_size(frame: "Pointer") -> int:
    """Return the size of the body in bytes, as the header states it."""
    return int(frame[messages.SIZE_OFFSET] << 8 | frame[messages.SIZE_OFFSET + 1])


@inline
def read_message_size(frame: "Pointer") -> int:
    """Return the size in bytes of the message, which follows the site time in the body."""
    return read_body_size(frame) - TIME_BYTES


@inline
def has_valid_header(frame: "Pointer", site_id: int, body_size: int) -> bool:
    """Return whether the site id, kind and size are valid. `body_size` is the received size less BODY_OFFSET."""
    return (
        body_size >= 0
        and body_size <= messages.MAX_BODY_BYTES
        and read_site_id(frame) == site_id
        and int(frame[messages.KIND_OFFSET]) <= MAX_KIND
        and read_body_size(frame) == body_size
    )
