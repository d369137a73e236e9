"""Frame encryption against a reference implementation of AES-CCM, and replay protection."""

import hmac
import struct
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESCCM
from hypothesis import given
from hypothesis import strategies as st

from radiofix.simulator.stubs.on_cpython import aes
from radiofix_node.protocol import messages
from radiofix_node.protocol.frame_encryption import FrameCodec, ReplayGuard
from support.frames import decrypt_frame, encrypt_frame

CODEC = FrameCodec(bytes(32), aes)
OTHER_SITE_CODEC = FrameCodec(bytes([1] * 32), aes)
BOOT_COUNTS = st.integers(0, 2**30)
SEQUENCES = st.integers(0, messages.MAX_SEQUENCE)
BODIES = st.integers(0, messages.MAX_BODY_BYTES).flatmap(lambda size: st.binary(min_size=size, max_size=size))


@given(st.binary(min_size=32, max_size=32), st.lists(BODIES, max_size=3), BOOT_COUNTS, SEQUENCES)
def test_a_frame_is_standard_ccm_under_a_key_from_standard_hmac(key, bodies, boot_count, sequence):
    codec = FrameCodec(key, aes)
    reference = AESCCM(hmac.digest(key, b"radiofix 2 cipher", "sha256")[:16], 8)
    for body in bodies:
        frame = encrypt_frame(codec, messages.UPLINK, 1, 2, boot_count, sequence, body)
        assert frame[2:16] == struct.pack(
            ">BHHI3sH", messages.UPLINK, 1, 2, boot_count, sequence.to_bytes(3), len(body)
        )
        assert reference.encrypt(frame[1:14], body, None) == frame[24:] + frame[16:24]


@given(BODIES, BOOT_COUNTS, SEQUENCES, st.data())
def test_a_frame_decrypts_only_unmodified_and_with_its_key(body, boot_count, sequence, data):
    frame = encrypt_frame(CODEC, messages.UPLINK, 1, 2, boot_count, sequence, body)
    assert decrypt_frame(CODEC, frame) == body
    assert decrypt_frame(OTHER_SITE_CODEC, OTHER_SITE_CODEC.site_id.to_bytes(2) + frame[2:]) is None
    modified = bytearray(frame)
    modified[data.draw(st.integers(0, len(frame) - 1))] ^= data.draw(st.integers(1, 255))
    assert decrypt_frame(CODEC, modified) is None


def test_equal_plaintext_blocks_give_different_ciphertext_blocks():
    first, second = (encrypt_frame(CODEC, messages.UPLINK, 1, 2, boot, 1, bytes(32))[24:] for boot in (1, 2))
    assert len({first[:16], first[16:], second[:16], second[16:], bytes(16)}) == 5


def test_encryption_fails_when_the_aes_hardware_outputs_zeros():
    def create_failing_cipher(*_):
        return SimpleNamespace(encrypt=lambda data, target: target.__setitem__(slice(None), bytes(len(data))))

    with pytest.raises(MemoryError):
        encrypt_frame(FrameCodec(bytes(32), create_failing_cipher), messages.UPLINK, 1, 2, 3, 4, b"a private position")


@given(st.lists(st.tuples(st.sampled_from([7, 11, 15, 1001]), BOOT_COUNTS, SEQUENCES), min_size=1))
def test_the_replay_guard_admits_only_a_newer_counter(frames):
    guard = ReplayGuard(4)
    newest_counters = {}
    for sender, *counter in frames:
        newest = newest_counters.get(sender, [-1])
        assert guard.admit_frame(encrypt_frame(CODEC, 1, 0, sender, *counter, b"")) == (counter > newest)
        newest_counters[sender] = max(counter, newest)
