"""Each role on CPython, with fake hardware whose radio is a queue of frames."""

import itertools
import struct
from collections import deque
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from radiofix.gateway.ports import LineReader
from radiofix.gateway.reports import decode_report
from radiofix.provisioning import node_files
from radiofix.simulator import scenarios
from radiofix.simulator.stubs.on_cpython import aes
from radiofix.site.boards import load_board
from radiofix_node.boot.startup import start_role
from radiofix_node.hal import driver_fields
from radiofix_node.protocol import frame_fields, messages, serial_framing
from radiofix_node.protocol.frame_encryption import FrameCodec
from radiofix_node.roles.tag.user_api import UserTag
from radiofix_node.runtime.context import Node
from support.frames import decrypt_frame, encrypt_frame

CODEC = FrameCodec(scenarios.KEY, aes)
TAG_NUMBER = 1001
TIME_BYTES = messages.MESSAGE_OFFSET - messages.BODY_OFFSET
RUN_DURATION_MS = 3000


class RunEnded(Exception):
    """The fake clock has reached RUN_DURATION_MS."""


class FakeClock:
    """Advances by 1 ms at each iteration of a polling loop, and then calls any function in `events` for that time."""

    def __init__(self):
        self.now_ms = 0
        self.events = {}
        self.busy_wait_us = 0

    def sleep_ms(self, delay_ms):
        for _ in range(delay_ms):
            self.now_ms += 1
            if event := self.events.pop(self.now_ms, None):
                event()
            if self.now_ms > RUN_DURATION_MS:
                raise RunEnded

    def sleep_us(self, delay_us):
        self.busy_wait_us = delay_us

    def idle_before(self, deadline_ms):
        self.sleep_ms(1)
        return self.get_remaining_ms(deadline_ms) >= 0

    def idle(self):
        self.sleep_ms(1)

    def get_earlier(self, first_ms, second_ms):
        return min(first_ms, second_ms)

    def ticks_ms(self):
        return self.now_ms

    def ticks_us(self):
        return 1000 * self.now_ms

    def ticks_add(self, ticks, delta):
        return ticks + delta

    def ticks_diff(self, later, earlier):
        return later - earlier

    def get_deadline(self, delay_ms):
        return self.now_ms + delay_ms

    def get_remaining_ms(self, deadline_ms):
        return deadline_ms - self.now_ms


def create_fake_node(role, number, anchor_count=3):
    """Install a node's files in the working directory, and return the node and its fake radio."""
    site = scenarios.create_office_site(anchor_count)
    identity = node_files.build_identity(site, scenarios.KEY, role, number, load_board("esp32c3"))
    release_files = node_files.build_release_files(site, identity, None, None)
    for name, data in node_files.build_installed_files(identity, release_files).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)
    hardware = mock.MagicMock(clock=FakeClock(), mpy_version=0, mem_free=lambda: 0, aes=aes)
    hardware.power.configure_mock(read_rtc_memory=lambda: b"", is_deep_sleep_wake=False, reset_cause="power-on")
    hardware.load_peripherals().get_system_free_bytes = lambda: 0
    radio = hardware.create_espnow_radio.return_value
    radio.configure_mock(rx_frames=deque(), tx_frames=[], rx_buffer=bytearray(), rx_fields=[None, None, -61, 0])

    def receive_into(_fields, _timeout_ms):
        radio.rx_buffer[:] = radio.rx_frames.popleft() if radio.rx_frames else b""
        radio.rx_fields[driver_fields.RX_TICKS] = hardware.clock.now_ms
        return len(radio.rx_buffer)

    radio.receive_into = receive_into
    radio.send_frame = lambda frame, _: radio.tx_frames.append(bytes(frame))
    radio.needs_restart = lambda _: False
    radio.get_health = lambda: {"dropped": 0}
    return Node(hardware), radio


def get_sent_messages(radio, kind):
    frames = [frame for frame in radio.tx_frames if frame[messages.KIND_OFFSET] == kind]
    return [decrypt_frame(CODEC, frame)[TIME_BYTES:] for frame in frames]


def run_role(node):
    with pytest.raises(RunEnded):
        start_role(node).run()


def test_an_anchor_replies_once_to_a_repeated_ping_with_its_rssi():
    node, radio = create_fake_node("anchor", 2)
    ping = encrypt_frame(CODEC, messages.PING, 0, TAG_NUMBER, 1, 1, bytes(TIME_BYTES))
    node.clock.events = dict.fromkeys((1000, 1500), lambda: radio.rx_frames.append(ping))
    run_role(node)
    (reply,) = get_sent_messages(radio, messages.REPLY)
    assert struct.unpack_from("6sb", reply) == (ping[8:14], -61)


@pytest.mark.parametrize(("number", "expected_us"), [(1, 800), (2, 2200), (8, 10_600)])
def test_an_anchor_replies_to_each_of_two_pings_at_the_start_of_its_slot(number, expected_us):
    node, radio = create_fake_node("anchor", number, anchor_count=8)
    send_times_us = {}

    def record_frame(frame, _blocking):
        send_times_us[frame_fields.read_destination(frame)] = node.clock.ticks_us() + node.clock.busy_wait_us

    radio.send_frame = record_frame
    for time_ms in (1000, 1002):  # also the tag's number
        ping = encrypt_frame(CODEC, messages.PING, 0, time_ms, 1, 1, bytes(TIME_BYTES))
        node.clock.events[time_ms] = partial(radio.rx_frames.append, ping)
    run_role(node)
    assert [send_times_us[time_ms] - 1000 * time_ms for time_ms in (1000, 1002)] == [expected_us] * 2


def run_pings(delays_ms, ping_count, other_ping_ms=0):
    """Return the reply count and the duration in ms of each ping, if the anchors reply after `delays_ms`, by number.

    Another tag pings at the time `other_ping_ms`.
    """
    node, radio = create_fake_node("tag", TAG_NUMBER, anchor_count=8)
    clock = node.clock
    sequences = itertools.count(1)

    def schedule_replies(ping, _blocking):
        body = struct.pack("<II", 1, 1) + bytes(ping[8:14]) + bytes([256 - 63, 0])
        for number, delay_ms in delays_ms.items():
            reply = encrypt_frame(CODEC, messages.REPLY, TAG_NUMBER, number, 1, next(sequences), body)
            clock.events[clock.now_ms + delay_ms] = partial(radio.rx_frames.append, reply)

    other_ping = encrypt_frame(CODEC, messages.PING, 0, TAG_NUMBER + 1, 1, 1, bytes(TIME_BYTES))
    clock.events[other_ping_ms] = partial(radio.rx_frames.append, other_ping)
    radio.send_frame = schedule_replies
    uplink = start_role(node).tag.radio_uplink
    results = []
    for _ in range(ping_count):
        add_reading = mock.Mock()
        start_ms = clock.now_ms
        uplink.ping_anchors(add_reading)
        results.append((add_reading.call_count, clock.now_ms - start_ms))
        clock.sleep_ms(10)
    return results


def test_a_tag_stops_listening_after_the_last_slot_except_at_every_16th_ping():
    assert run_pings({1: 2, 2: 4, 8: 13}, 32) == ([(3, 31)] + [(3, 14)] * 15) * 2


def test_another_tags_ping_gives_this_ping_and_the_next_four_the_longest_window():
    durations_ms = [duration_ms for _, duration_ms in run_pings({1: 2}, 8, other_ping_ms=70)]
    assert durations_ms == [31, 14, 31, 31, 31, 31, 31, 14]


def test_a_late_reply_extends_only_its_own_ping_and_only_for_the_later_slots():
    assert run_pings({1: 2, 7: 13, 8: 15}, 3) == [(3, 31), (3, 19), (3, 19)]


@pytest.mark.parametrize(
    "delays_ms", [{7: 16, 8: 18}, {2: 6, 8: 18}, {1: 2, 8: 18}], ids=["only late slots", "0.2.0 anchors", "mixed"]
)
def test_a_tag_misses_no_reply_of_anchors_with_slots_of_2_ms(delays_ms):
    assert {reply_count for reply_count, _ in run_pings(delays_ms, 40)} == {2}


def test_a_gateway_sends_its_status_when_the_host_connects():
    node, _ = create_fake_node("gateway", 1)
    input_bytes = deque()
    output = bytearray()
    port = node.hardware.load_peripherals().open_serial_port()
    port.ipoll = lambda _: [1] * bool(input_bytes)
    port.readinto = lambda buffer: buffer.__setitem__(0, input_bytes.popleft())
    port.write = output.extend
    node.clock.events[1000] = lambda: input_bytes.extend(serial_framing.encode_line(bytes([0, messages.ACKS])))
    run_role(node)
    receipt, status = LineReader().feed(bytes(output))
    assert receipt == b""
    assert b'"role": "gateway"' in status


def test_a_tag_without_a_model_reports_its_scan_with_the_next_ping():
    node, radio = create_fake_node("tag", TAG_NUMBER)
    sequences = itertools.count(1)

    def reply_to_ping(ping, _blocking):
        radio.tx_frames.append(bytes(ping))
        body = struct.pack("<II", 1, 1) + bytes(ping[8:14]) + bytes([256 - 63, 0])
        radio.rx_frames.append(encrypt_frame(CODEC, messages.REPLY, TAG_NUMBER, 2, 1, next(sequences), body))

    radio.send_frame = reply_to_ping
    tag = UserTag(start_role(node).tag)
    assert [tag.fix().status for _ in range(2)] == ["unknown"] * 2
    _, _, (fix,) = decode_report(get_sent_messages(radio, messages.PING)[1], TAG_NUMBER, 1, 0, {2: "hall"})
    assert fix.scan == {"hall": -62}


def test_send_names_an_invalid_value_and_the_size_limit():
    node, _ = create_fake_node("tag", TAG_NUMBER)
    tag = UserTag(start_role(node).tag)
    with pytest.raises(TypeError, match="route is a list; expected a number"):
        tag.send(route=[1])
    with pytest.raises(ValueError, match="172 bytes as JSON; the maximum is 160"):
        tag.send(note="x" * 160)


def test_an_advertiser_never_repeats_an_advertisement():
    node, _ = create_fake_node("advertiser", 2)
    run_role(node)
    payloads = [call.args[1] for call in node.hardware.load_peripherals().open_ble().gap_advertise.call_args_list]
    assert len(set(payloads)) == len(payloads) > 5


def test_a_meter_rejects_an_unknown_sensor():
    node, _ = create_fake_node("meter", 65_535)
    with pytest.raises(OSError, match="no INA219 or INA226"):
        start_role(node).run()
