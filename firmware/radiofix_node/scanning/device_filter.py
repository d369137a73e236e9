"""Identifies the site's devices in advertisements: by beacon id, by address, or by identity resolving key (IRK)."""

from ..protocol import messages
from ..protocol.frame_encryption import copy_bytes
from ..viper import const, micropython, ptr8
from . import advertisements

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hal_types import AesFactory

_MODE_ECB = const(1)
_KEY_BYTES = const(16)
_CACHE_ENTRY_COUNT = const(512)  # a power of two; the cache is two-way set-associative, and evicts the older entry
_CACHE_ENTRY_BYTES = const(7)  # an address, and its device's index plus _CACHE_INDEX_BIAS
_CACHE_INDEX_BIAS = const(2)  # so that 1 is an address of no known device, and 0 an empty entry
_RANDOM_ADDRESS_TYPE = const(1)
_RESOLVABLE_PREFIX = const(1)  # the top two bits of a resolvable private address


class DeviceFilter:
    """The devices in the file `path`. Each record is a code (4 bytes), a marker or 0 for an IRK, and 20 bytes of id."""

    def __init__(self, path: str, aes: "AesFactory") -> None:
        with open(path, "rb") as file:
            self._records = file.read()
        self.device_count = len(self._records) // messages.DEVICE_BYTES
        self._ciphers = []
        for index in range(self.device_count):
            marker_offset = index * messages.DEVICE_BYTES + messages.CODE_BYTES
            if not self._records[marker_offset]:
                key = self._records[marker_offset + 1 : marker_offset + 1 + _KEY_BYTES]
                self._ciphers.append((index, aes(key, _MODE_ECB).encrypt))
        self._cache = bytearray(_CACHE_ENTRY_COUNT * _CACHE_ENTRY_BYTES)
        self._plaintext = bytearray(_KEY_BYTES)
        self._ciphertext = bytearray(_KEY_BYTES)

    def get_code(self, index: int) -> bytes:
        """Return the code that identifies the device `index` to the host."""
        return self._records[index * messages.DEVICE_BYTES : index * messages.DEVICE_BYTES + messages.CODE_BYTES]

    @micropython.viper
    def _find_record(self, marker: int, ring: bytearray, start: int, length: int) -> int:
        """Return the index of the device with `marker` and the id ring[start:start + length], or -1."""
        records = ptr8(self._records)
        data = ptr8(ring)
        for index in range(int(self.device_count)):
            offset = index * messages.DEVICE_BYTES + messages.CODE_BYTES
            if records[offset] == marker:
                i = 0
                while i < length and records[offset + 1 + i] == data[start + i]:
                    i += 1
                if i == length:
                    return index
        return -1

    def _resolve_address(self, ring: bytearray, start: int) -> int:
        """Return the index of the device whose IRK generated the address at `start`, or -1.

        The address is 3 random bytes and the last 3 bytes of their encryption (Bluetooth Core, vol. 3, part H, 2.2.2).
        """
        result = self._ciphertext
        copy_bytes(self._plaintext, 13, ring, start, 3)
        for index, encrypt in self._ciphers:
            encrypt(self._plaintext, result)
            if result[13] == ring[start + 3] and result[14] == ring[start + 4] and result[15] == ring[start + 5]:
                return index
        return -1

    @micropython.viper
    def _resolve_with_cache(self, ring: bytearray, start: int) -> int:
        cache = ptr8(self._cache)
        data = ptr8(ring)
        set_offset = ((data[start + 4] << 8 | data[start + 5]) & _CACHE_ENTRY_COUNT - 2) * _CACHE_ENTRY_BYTES
        for offset in range(set_offset, set_offset + 2 * _CACHE_ENTRY_BYTES, _CACHE_ENTRY_BYTES):
            i = 0
            while i < messages.ADDRESS_BYTES and cache[offset + i] == data[start + i]:
                i += 1
            if i == messages.ADDRESS_BYTES:
                return cache[offset + i] - _CACHE_INDEX_BIAS
        index = int(self._resolve_address(ring, start))
        copy_bytes(self._cache, set_offset + _CACHE_ENTRY_BYTES, self._cache, set_offset, _CACHE_ENTRY_BYTES)
        copy_bytes(self._cache, set_offset, ring, start, messages.ADDRESS_BYTES)
        cache[set_offset + messages.ADDRESS_BYTES] = index + _CACHE_INDEX_BIAS
        return index

    @micropython.viper
    def find_device(self, ring: bytearray, offset: int) -> int:
        """Return the index of the device that sent the advertisement at `offset` in a receiver's `ring`, or -1."""
        data = ptr8(ring)
        index = -1
        marker = data[offset + advertisements.MARKER_OFFSET]
        address_offset = offset + advertisements.ADDRESS_OFFSET
        if marker > messages.ADDRESS_ENTRY:
            length = messages.IBEACON_BYTES if marker == messages.IBEACON_ENTRY else messages.EDDYSTONE_BYTES
            index = int(self._find_record(marker, ring, offset + advertisements.ID_OFFSET, length))
        if index < 0:
            index = int(self._find_record(messages.ADDRESS_ENTRY, ring, address_offset, messages.ADDRESS_BYTES))
        if (
            index < 0
            and data[offset + advertisements.ADDRESS_TYPE_OFFSET] == _RANDOM_ADDRESS_TYPE
            and data[address_offset] >> 6 == _RESOLVABLE_PREFIX
        ):
            index = int(self._resolve_with_cache(ring, address_offset))
        return index
