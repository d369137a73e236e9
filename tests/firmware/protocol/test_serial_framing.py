"""A node's serial framing against the host's reader."""

import binascii

from hypothesis import given
from hypothesis import strategies as st

from radiofix.gateway.ports import LineReader
from radiofix_node.protocol import serial_framing


@given(st.binary(max_size=400), st.binary(max_size=180), st.integers(1, 99))
def test_a_line_is_read_after_any_noise_and_has_no_control_byte(noise, message, chunk_size):
    line = serial_framing.encode_line(message)
    data = noise + line
    reader = LineReader()
    chunks = [data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)]
    assert [decoded for chunk in chunks for decoded in reader.feed(chunk)][-1] == message
    assert min(line[:-1]) > 32


@given(st.binary(max_size=40))
def test_a_line_is_the_standard_base64_of_the_message_and_its_crc(message):
    expected = b"~" + binascii.b2a_base64(message + binascii.crc32(message).to_bytes(4, "little"))
    assert serial_framing.encode_line(message) == expected
