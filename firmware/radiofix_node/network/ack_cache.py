"""The acknowledgements that an anchor holds until their tags are in range."""

from ..protocol import messages
from ..protocol.frame_encryption import copy_bytes
from ..viper import const, micropython, ptr8

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..viper import Buffer

_SLOT_COUNT = const(512)  # a power of two
_INITIAL_TTL = const(2)  # `expire_acks` halves it, so an entry survives one call
_MAX_ACKS_PER_BEACON = const(16)


class AckCache:
    """A direct-mapped cache, by tag number. A collision replaces the older entry; acknowledgements are cumulative."""

    def __init__(self) -> None:
        self._acks = bytearray(_SLOT_COUNT * messages.ACK_BYTES)
        self._ttls = bytearray(_SLOT_COUNT)  # 0 marks an empty slot
        self._last_beacon_slot = 0

    @micropython.viper
    def store_ack(self, source: "Buffer", offset: int) -> None:
        """Store the acknowledgement at `offset` in `source`."""
        data = ptr8(source)
        slot = (data[offset] | data[offset + 1] << 8) & _SLOT_COUNT - 1
        copy_bytes(self._acks, slot * messages.ACK_BYTES, source, offset, messages.ACK_BYTES)
        ptr8(self._ttls)[slot] = _INITIAL_TTL

    @micropython.viper
    def pop_ack(self, tag_number: int, target: bytearray, offset: int) -> int:
        """Move a tag's acknowledgement to `offset` in `target`. Returns its size, or 0 if there is none."""
        acks = ptr8(self._acks)
        ttls = ptr8(self._ttls)
        slot = tag_number & _SLOT_COUNT - 1
        start = slot * messages.ACK_BYTES
        if ttls[slot] == 0 or acks[start] | acks[start + 1] << 8 != tag_number:
            return 0
        ttls[slot] = 0
        copy_bytes(target, offset, self._acks, start, messages.ACK_BYTES)
        return messages.ACK_BYTES

    @micropython.viper
    def write_beacon_acks(self, target: bytearray, offset: int) -> int:
        """Copy the next acknowledgements in round-robin order to `offset` in `target`, and return their size."""
        ttls = ptr8(self._ttls)
        slot = int(self._last_beacon_slot)
        size = 0
        for _ in range(_SLOT_COUNT):
            slot = slot + 1 & _SLOT_COUNT - 1
            if ttls[slot]:
                copy_bytes(target, offset + size, self._acks, slot * messages.ACK_BYTES, messages.ACK_BYTES)
                size += messages.ACK_BYTES
                if size == _MAX_ACKS_PER_BEACON * messages.ACK_BYTES:
                    break
        self._last_beacon_slot = slot
        return size

    @micropython.viper
    def expire_acks(self) -> None:
        """Delete the entries that were already stored at the previous call."""
        ttls = ptr8(self._ttls)
        for slot in range(_SLOT_COUNT):
            ttls[slot] = ttls[slot] >> 1
