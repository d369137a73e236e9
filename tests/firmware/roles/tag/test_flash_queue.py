"""The flash queue's format, overflow rule and clocks, with the firmware's code on CPython."""

import os
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from radiofix.gateway.backlog_receiver import BacklogReceiver, ClockReading, decode_block, measure_age_s
from radiofix.log.fix_log import FixLog
from radiofix.log.packing import decode_rssi
from radiofix.monitor.site_state import is_late
from radiofix_node.hal import storage
from radiofix_node.network.backlog import Backlog
from radiofix_node.protocol import messages
from radiofix_node.roles.tag import backlog_spill, backlog_upload, flash_queue

TAG, SESSION, SECTOR_BYTES = 1001, 7, 4096
SCAN = b"".join(bytes([anchor, 100]) for anchor in range(1, 9))
ERA_MS = messages.SPAN_MS << messages.ERA_BITS


class FakeTag:
    """The parts of a tag that the queue uses. Its uplink calls a `BacklogReceiver` directly."""

    max_upload_ms = 8000

    def __init__(self, session=SESSION, start_ms=0):
        self.now_ms = 0
        self.queue_state = []
        self.backlog = Backlog(6000, session)
        clock = SimpleNamespace(
            ticks_ms=lambda: self.now_ms + start_ms & messages.TICK_MASK,
            get_rtc_ms=lambda: self.now_ms,
            ticks_diff=lambda later, earlier: (later - earlier + 2**29) % 2**30 - 2**29,
            get_deadline=lambda delay_ms: delay_ms,
            get_remaining_ms=lambda deadline_ms: deadline_ms,
        )
        self.node = SimpleNamespace(clock=clock, boot_count=session, allocate_sequence=iter(range(2**24)).__next__)
        tx_buffer = bytearray(messages.BODY_OFFSET + messages.MAX_BODY_BYTES)
        link = SimpleNamespace(tx_buffer=tx_buffer, span=0, site_ms=0, sync_ticks_ms=0)
        self.radio_uplink = SimpleNamespace(link=link, radio=SimpleNamespace(turn_on=lambda: None))
        self.scheduler = SimpleNamespace(
            survey_fixes=0, next_fix_ms=2000, poll_motion=lambda: False, start_motion_polling=lambda: 250
        )

    def add_fix(self, delay_ms=2000, position_cm=(1200, 700, 0), entries=SCAN):
        self.now_ms += delay_ms
        self.backlog.add(self.node.clock.ticks_ms(), 0, 2, (*position_cm, 0, 150), entries, len(entries))

    def spill_fixes(self, count):
        for _ in range(count):
            self.add_fix()
        backlog_spill.spill_backlog(self)

    def upload_fixes(self, host_s, alter_response=lambda response: response):
        """Return the fixes that a new host receives, if its clock reads `host_s`."""
        receiver, fixes, responses = make_receiver(host_s), [], []

        def send_message(message):
            assert len(message) <= messages.MAX_MESSAGE_BYTES
            received, response = receiver.handle_request(TAG, 1, message, {})
            fixes.extend(received)
            responses.append(alter_response(response))

        self.uplink = SimpleNamespace(
            send_message=send_message, receive_message=lambda _: responses.pop() if responses else b""
        )
        backlog_upload.upload_blocks(self)
        return fixes


def make_receiver(host_s):
    return BacklogReceiver(FixLog(Path(":memory:")), SimpleNamespace(time=lambda: host_s, wall_time=lambda: host_s))


def get_segments():
    return [Path(flash_queue.get_segment_path(index)) for index in flash_queue.list_segments()]


@pytest.fixture(autouse=True)
def file_system(monkeypatch, tmp_path):
    """`other_bytes` of a 2 MB file system are used by files outside the queue."""
    usage = SimpleNamespace(other_bytes=200_000)

    def count_free_sectors():
        used = sum(-(-path.stat().st_size // SECTOR_BYTES) for path in get_segments())
        return 512 - usage.other_bytes // SECTOR_BYTES - used

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "ilistdir", lambda path: [(name,) for name in os.listdir(path)], raising=False)
    monkeypatch.setattr(os, "statvfs", lambda _: (SECTOR_BYTES, 0, 0, count_free_sectors()))
    return usage


FIXES = st.tuples(st.integers(1, 3_600_000), st.tuples(*[st.integers(-(10**6), 10**6)] * 3), st.integers(1, 200))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(FIXES, min_size=2, max_size=10), min_size=1, max_size=5), st.integers(0, 2**30 - 1))
def test_spilled_fixes_round_trip_with_their_numbers_and_times(batches, start_ms):
    shutil.rmtree(storage.QUEUE, ignore_errors=True)
    tag, expected = FakeTag(start_ms=start_ms), []
    for batch in batches:
        for delay_ms, position_cm, anchor_count in batch:
            tag.add_fix(delay_ms, position_cm, b"".join(bytes([i + 1, 100]) for i in range(anchor_count)))
            expected.append((len(expected) + 1, tag.now_ms / 1000, position_cm[0] / 100, anchor_count))
        backlog_spill.spill_backlog(tag)
    assert [(fix.number, fix.t, fix.x, len(fix.scan)) for fix in tag.upload_fixes(tag.now_ms / 1000)] == expected[:-1]
    assert tag.backlog.first == len(expected)
    assert tag.queue_state == []
    assert not Path(storage.QUEUE).exists()


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1900), st.integers(0, 255))
def test_a_corrupt_or_truncated_segment_yields_no_wrong_fix(offset, mask):
    shutil.rmtree(storage.QUEUE, ignore_errors=True)
    (tag := FakeTag()).spill_fixes(70)
    data = bytearray(get_segments()[0].read_bytes())
    data[offset] ^= mask
    get_segments()[0].write_bytes(data if mask else data[:offset])
    fixes = tag.upload_fixes(tag.now_ms / 1000)
    assert offset // 512 * 15 <= len(fixes) < 69
    assert all((fix.t, fix.x, len(fix.scan)) == (2 * fix.number, 12, 8) for fix in fixes)
    assert tag.queue_state == []


ID_BYTES_BY_MARKER = {messages.ADDRESS_ENTRY: 6, messages.EDDYSTONE_ENTRY: 16, messages.IBEACON_ENTRY: 20}
# A transmitter is a marker and an id. Ids are few, so that they repeat, and are prefixes of each other.
TRANSMITTERS = st.sampled_from(
    [(marker, bytes([byte]) * size) for marker, size in ID_BYTES_BY_MARKER.items() for byte in (0, 1, 251, 255)]
    + [(number, b"") for number in (1, 2, 9)]
)
SCANS = st.dictionaries(TRANSMITTERS, st.integers(0, 200), min_size=1)


def encode_scan(scan):
    return b"".join(bytes([marker, code]) + transmitter_id for (marker, transmitter_id), code in scan.items())


@settings(max_examples=60, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(SCANS, st.booleans()), min_size=8, max_size=20), st.sampled_from([3, 245, 249, 250]))
def test_scans_with_repeated_ids_round_trip(records, anchor_number):
    shutil.rmtree(storage.QUEUE, ignore_errors=True)
    tag, expected = FakeTag(), []
    for scan, has_values in records:
        scan = scan | {(anchor_number, b""): 50} if has_values else scan
        tag.add_fix(
            entries=encode_scan(scan) + bytes([messages.VALUES_ENTRY, 7]) * has_values + b'{"a":1}' * has_values
        )
        readings = {key.hex() or f"anchor-{marker}": decode_rssi(code) for (marker, key), code in scan.items()}
        expected.append((len(expected) + 1, tag.now_ms / 1000, readings, {"a": 1} if has_values else {}))
    while tag.backlog.first < len(records):
        backlog_spill.spill_backlog(tag)
    assert [(fix.number, fix.t, fix.scan, fix.values) for fix in tag.upload_fixes(tag.now_ms / 1000)] == expected[:-1]


@pytest.mark.parametrize(
    ("marker", "ram_bytes"),
    [(messages.ADDRESS_ENTRY, 6000), (messages.IBEACON_ENTRY, 3072)],
)
def test_the_queue_holds_12_hours_with_8_third_party_anchors(marker, ram_bytes):
    tag = FakeTag()
    entries = encode_scan({(marker, bytes([i]) * ID_BYTES_BY_MARKER[marker]): 100 for i in range(8)})
    for _ in range(12 * 1800):
        tag.add_fix(position_cm=(1200, 700, 100), entries=entries)
        if tag.backlog.used_bytes > ram_bytes - messages.MAX_MESSAGE_BYTES:
            backlog_spill.spill_backlog(tag)
    assert flash_queue.list_segments()[0] == 1  # no segment was deleted


@given(st.binary(max_size=80))
def test_the_host_rejects_a_malformed_block(data):
    with pytest.raises(struct.error):
        decode_block(data, TAG, 1, {})


def test_the_largest_record_fits_one_message():
    tag, scan = FakeTag(), bytes([1, 100]) * (messages.MAX_SCAN_BYTES // 2)
    sizes = {messages.PHASES_ENTRY: 10, messages.ROOM_ENTRY: 255, messages.VALUES_ENTRY: messages.MAX_VALUE_BYTES}
    entries = scan + b"".join(bytes([marker, size]) + b"r" * size for marker, size in sizes.items())
    for _ in range(2):  # a record that names a room has no position
        tag.backlog.add(0, messages.NO_POSITION, 86_400, (0, 0, 0, 100, 0), entries, len(entries))
    backlog_spill.spill_backlog(tag)
    assert [fix.room for fix in tag.upload_fixes(0)] == ["r" * 255]


def test_a_full_queue_drops_its_oldest_and_leaves_space_for_updates():
    tag = FakeTag()
    for _ in range(500):
        tag.spill_fixes(100)
    assert os.statvfs("/")[3] * SECTOR_BYTES >= 520_000
    numbers = [fix.number for fix in tag.upload_fixes(tag.now_ms / 1000)]
    assert numbers == list(range(numbers[0], 50_000))
    assert 12 * 1800 < len(numbers) < 49_000


def test_without_free_flash_the_oldest_fixes_in_ram_are_dropped(file_system):
    file_system.other_bytes = 1_600_000
    (tag := FakeTag()).spill_fixes(69)
    assert (tag.backlog.first, get_segments()) == (18, [])


def test_a_response_with_another_token_deletes_nothing():
    (tag := FakeTag()).spill_fixes(40)
    responses = []

    def replay_first(response):
        responses.append(response)
        return responses[0]

    tag.upload_fixes(100, replay_first)
    assert len(responses) > 1
    assert [fix.number for fix in tag.upload_fixes(100)] == list(range(1, 40))


def test_fixes_that_no_clock_can_date_are_marked_ordered_and_never_current():
    FakeTag().spill_fixes(40)
    for session in (SESSION + 1, SESSION + 2):  # two power losses, with no anchor in range
        backlog_spill.recover_state(tag := FakeTag(session))
        if session == SESSION + 1:
            tag.spill_fixes(40)
    fixes = tag.upload_fixes(5000)
    assert len(fixes) == 78
    assert [fix.t for fix in fixes] == sorted({fix.t for fix in fixes})
    assert all(fix.values == {"time_estimated": True} and is_late(fix, 5000) for fix in fixes)


@pytest.mark.parametrize(
    ("now", "expected_s"),
    [
        (ClockReading(SESSION, 43_000_000, ERA_MS + 43_200_000), 43_200),  # the tag's oscillator is 0.5% slow
        (ClockReading(SESSION, 43_000_000, 2 * ERA_MS + 43_200_000), 43_000),  # all anchors restarted
        (ClockReading(SESSION, 43_000_000, ERA_MS + 9000), 43_000),  # an anchor began the same era again
        (ClockReading(SESSION, 43_000_000, 0), 43_000),
        (ClockReading(SESSION + 1, 9000, ERA_MS + 43_200_000), 43_200),
        (ClockReading(SESSION + 1, 9000, 2 * ERA_MS + 9000), None),
    ],
)
def test_a_block_is_dated_by_the_best_clock_that_ran_throughout(now, expected_s):
    assert measure_age_s(ClockReading(SESSION, 0, ERA_MS), now) == expected_s


def test_the_host_serves_one_tag_at_a_time():
    receiver = make_receiver(0)
    request = bytes([messages.UPLOAD_START]) + bytes(8 + messages.UPLOAD_CLOCKS_BYTES)
    responses = [receiver.handle_request(node, 1, request, {})[1] for node in (TAG, TAG + 1, TAG)]
    assert [struct.unpack(messages.UPLOAD_ACK_FIELDS, response)[3] for response in responses] == [1, 0, 1]
