"""Encrypts and authenticates radio frames in place, with AES-128-CCM (RFC 3610).

A frame is a 16-byte header that contains the nonce, an 8-byte authentication tag (MIC), and the encrypted body.
"""

from hashlib import sha256

from ..viper import const, micropython, ptr8, ptr32
from . import frame_fields, messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..hal.hal_types import AesFactory, AesFunction
    from ..viper import Buffer

_MODE_ECB = const(1)
_MODE_CBC = const(2)
_BLOCK_BYTES = const(16)
_BLOCK_WORDS = const(4)
_SHA256_BLOCK_BYTES = const(64)
# The flags byte of CCM's first CBC-MAC block and of its counter blocks, for an 8-byte MIC and a 2-byte length.
_MAC_FLAGS = const(0x19)
_COUNTER_FLAGS = const(0x01)
# Indices of 32-bit words in a frame.
_MIC_WORD = const(4)
_BODY_WORD = const(6)
# Indices of 32-bit words in the work buffer: CCM's block 0, and the blocks of the body.
_BLOCK_0_WORD = const(4)
_BLOCK_1_WORD = const(8)
_CACHED_VIEW_COUNT = const(4)  # a power of two
# After the blocks, the work buffer has a byte for each cached view: its count of blocks.
_VIEW_SIZES_OFFSET = const(4 * _BLOCK_1_WORD + messages.MAX_BODY_BYTES)
_MAX_PROBES = const(8)  # in the replay guard's hash table
_NODE_NUMBER_BYTES = const(2)


@micropython.viper
def copy_bytes(target: "Buffer", target_offset: int, source: "Buffer", source_offset: int, size: int) -> None:
    """Copy `size` bytes in ascending order. Unlike a slice assignment, it allocates nothing and checks no bounds."""
    target_bytes = ptr8(target)
    source_bytes = ptr8(source)
    end = source_offset + size
    while source_offset < end:
        target_bytes[target_offset] = source_bytes[source_offset]
        target_offset += 1
        source_offset += 1


def _compute_hmac(key: bytes, data: bytes) -> bytes:
    """Return HMAC-SHA-256 (RFC 2104), which MicroPython lacks. `key` has at most 64 bytes."""
    for pad in b"\x36\x5c":  # the inner hash, then the outer hash
        padded_key = bytes([byte ^ pad for byte in key]) + bytes([pad]) * (_SHA256_BLOCK_BYTES - len(key))
        data = sha256(padded_key + data).digest()
    return data


def _slice_blocks(work_buffer: memoryview, block_count: int) -> memoryview:
    return work_buffer[4 * _BLOCK_0_WORD : 4 * _BLOCK_0_WORD + _BLOCK_BYTES * block_count]


class FrameCodec:
    """Encrypts and decrypts a site's frames. Write a body to `tx_buffer` at BODY_OFFSET before `encrypt_frame`."""

    def __init__(self, site_key: bytes, aes: "AesFactory") -> None:
        key = _compute_hmac(site_key, b"radiofix 2 cipher")[:_BLOCK_BYTES]
        # The CBC cipher's IV cannot be reset. The work buffer's first block holds the cipher's last output, which is
        # XORed into the next frame's block 0 to cancel the chaining.
        self._ccm_refs: "tuple[AesFunction, AesFunction, memoryview, list[Buffer]]" = (
            aes(key, _MODE_ECB).encrypt,
            aes(key, _MODE_CBC, bytes(_BLOCK_BYTES)).encrypt,
            memoryview(bytearray(_VIEW_SIZES_OFFSET + _CACHED_VIEW_COUNT)),
            [b""] * _CACHED_VIEW_COUNT,  # views of the work buffer for recent sizes, since slicing allocates
        )
        self.tx_buffer = bytearray(messages.BODY_OFFSET + messages.MAX_BODY_BYTES)
        tx_buffer = self.tx_buffer
        tx_buffer[:2] = _compute_hmac(site_key, b"radiofix 1 site")[:2]
        self.site_id = frame_fields.read_site_id(tx_buffer)
        self._tx_refs = tx_buffer, self.apply_ccm
        self._cache_tx_view(0)

    @micropython.viper
    def apply_ccm(self, frame: bytearray, decrypt: int) -> int:
        """Encrypt (`decrypt` = 0) or decrypt (1) `frame` in place. After decryption, 0 means that the MIC is valid.

        The header must be valid. Encryption is CBC-MAC and then CTR; decryption is the reverse. Both steps are XORed
        into the MIC field, which must be zero before encryption. Raises MemoryError if the AES hardware fails.
        """
        encrypt_ecb, encrypt_cbc, work_buffer, work_views = self._ccm_refs
        data = ptr8(frame)
        work_bytes = ptr8(work_buffer)
        words = ptr32(data)
        work = ptr32(work_bytes)
        body_size = frame_fields.read_body_size(data)
        body_words = body_size >> 2
        block_count = body_size + 2 * _BLOCK_BYTES - 1 >> 4  # block 0, and the body padded to whole blocks
        last_word = block_count * _BLOCK_WORDS  # the start of the last block
        view_index = block_count & _CACHED_VIEW_COUNT - 1
        if work_bytes[_VIEW_SIZES_OFFSET + view_index] != block_count:
            work_views[view_index] = _slice_blocks(work_buffer, block_count)
            work_bytes[_VIEW_SIZES_OFFSET + view_index] = block_count
        blocks = work_views[view_index]
        for step in range(2):
            if step == decrypt:  # CBC-MAC of block 0 and the zero-padded plaintext
                work[last_word] = work[last_word + 1] = work[last_word + 2] = work[last_word + 3] = 0
                for i in range(body_words):
                    work[_BLOCK_1_WORD + i] = words[_BODY_WORD + i]
                for i in range(body_words << 2, body_size):
                    work_bytes[4 * _BLOCK_1_WORD + i] = data[messages.BODY_OFFSET + i]
                work[_BLOCK_0_WORD] = (words[0] & -256 | _MAC_FLAGS) ^ work[0]
                work[_BLOCK_0_WORD + 1] = words[1] ^ work[1]
                work[_BLOCK_0_WORD + 2] = words[2] ^ work[2]
                work[_BLOCK_0_WORD + 3] = words[3] ^ work[3]
                encrypt_cbc(blocks, blocks)
                work[0] = work[last_word]
                work[1] = work[last_word + 1]
                work[2] = work[last_word + 2]
                work[3] = work[last_word + 3]
                mic_word = 0
            else:  # CTR: key stream block 0 encrypts the MIC, and the others the body
                for i in range(_BLOCK_0_WORD, last_word + _BLOCK_WORDS, _BLOCK_WORDS):
                    work[i] = words[0] & -256 | _COUNTER_FLAGS
                    work[i + 1] = words[1]
                    work[i + 2] = words[2]
                    work[i + 3] = words[3] & 0xFFFF | i - _BLOCK_0_WORD << 22  # the last byte is the block's index
                encrypt_ecb(blocks, blocks)
                if work[_BLOCK_0_WORD] | work[_BLOCK_0_WORD + 1] | work[_BLOCK_0_WORD + 2] == 0:
                    raise MemoryError("AES")  # without memory for DMA, a chip outputs zeros and reports no error
                for i in range(body_words):
                    words[_BODY_WORD + i] = words[_BODY_WORD + i] ^ work[_BLOCK_1_WORD + i]
                for i in range(body_words << 2, body_size):
                    data[messages.BODY_OFFSET + i] = data[messages.BODY_OFFSET + i] ^ work_bytes[4 * _BLOCK_1_WORD + i]
                mic_word = _BLOCK_0_WORD
            words[_MIC_WORD] = words[_MIC_WORD] ^ work[mic_word]
            words[_MIC_WORD + 1] = words[_MIC_WORD + 1] ^ work[mic_word + 1]
        return 1 if words[_MIC_WORD] | words[_MIC_WORD + 1] else 0

    @micropython.viper
    def encrypt_frame(
        self, kind: int, destination: int, sender: int, boot_count: int, sequence: int, body_size: int
    ) -> memoryview:
        """Write the header, encrypt the body in `tx_buffer`, and return the frame as a view of that buffer."""
        frame, apply_ccm = self._tx_refs
        header = ptr8(frame)
        header[messages.KIND_OFFSET] = kind
        for i in range(4):  # all fields are big-endian
            header[messages.COUNTER_OFFSET + 3 - i] = boot_count >> 8 * i & 255
        for i in range(messages.SEQUENCE_BYTES):
            header[messages.SIZE_OFFSET - 1 - i] = sequence >> 8 * i & 255
        for i in range(2):
            header[messages.SIZE_OFFSET + 1 - i] = body_size >> 8 * i & 255
            header[messages.SENDER_OFFSET + 1 - i] = sender >> 8 * i & 255
            header[messages.DESTINATION_OFFSET + 1 - i] = destination >> 8 * i & 255
            ptr32(header)[_MIC_WORD + i] = 0
        apply_ccm(frame, 0)
        return self._tx_view if int(self._tx_body_size) == body_size else self._cache_tx_view(body_size)

    def _cache_tx_view(self, body_size: int) -> memoryview:
        self._tx_view = memoryview(self.tx_buffer)[: messages.BODY_OFFSET + body_size]
        self._tx_body_size = body_size
        return self._tx_view


class ReplayGuard:
    """A hash table of each sender's last boot count and sequence number. A new sender may evict another.

    `duplicate_sender` is the last sender that used an earlier boot count: a second board with its number, or a replay.
    """

    def __init__(self, capacity: int) -> None:
        self._table_refs = bytearray(capacity * messages.SOURCE_BYTES), capacity * messages.SOURCE_BYTES
        self.duplicate_sender = 0

    @micropython.viper
    def admit_frame(self, frame: bytearray) -> bool:
        """Return whether an authenticated `frame` is newer than its sender's last, and record its counter if so."""
        table_buffer, boxed_size = self._table_refs
        table = ptr8(table_buffer)
        data = ptr8(frame)
        table_size = int(boxed_size)
        sender = frame_fields.read_sender(data)
        offset = sender * messages.SOURCE_BYTES % table_size
        stored_sender = 0
        for _ in range(_MAX_PROBES):  # linear probing; the last entry probed is evicted
            offset = offset + messages.SOURCE_BYTES if offset + messages.SOURCE_BYTES < table_size else 0
            stored_sender = table[offset] << 8 | table[offset + 1]
            if stored_sender == sender or stored_sender == 0:
                break
        i = 0  # the first byte of the entry that changes
        if stored_sender == sender:
            i = _NODE_NUMBER_BYTES  # compare the big-endian counters at their first differing byte
            while i < messages.SOURCE_BYTES - 1 and data[messages.SENDER_OFFSET + i] == table[offset + i]:
                i += 1
            if data[messages.SENDER_OFFSET + i] <= table[offset + i]:
                if i < messages.SOURCE_BYTES - messages.SEQUENCE_BYTES:
                    self.duplicate_sender = sender
                return False
        while i < messages.SOURCE_BYTES:
            table[offset + i] = data[messages.SENDER_OFFSET + i]
            i += 1
        return True
