"""The sizes of the entries in a scan or a record. The build inlines this, so no node loads it."""

from ..viper import inline
from . import messages


@inline
def get_id_size(marker: int) -> int:
    """Return the size in bytes of the id in an entry that starts with `marker`."""
    return (
        0
        if marker <= messages.MAX_ANCHOR
        else messages.ADDRESS_BYTES
        if marker == messages.ADDRESS_ENTRY
        else messages.EDDYSTONE_BYTES
        if marker == messages.EDDYSTONE_ENTRY
        else messages.IBEACON_BYTES
    )
