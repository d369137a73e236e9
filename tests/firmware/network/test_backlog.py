"""A tag's RAM backlog against the host's decoder."""

from hypothesis import given
from hypothesis import strategies as st

from radiofix.gateway.reports import decode_report
from radiofix_node.network.backlog import Backlog
from support.frames import encode_report


@given(st.lists(st.integers(0, 20), min_size=1, max_size=60))
def test_a_full_backlog_drops_its_oldest_and_reports_its_newest(anchor_counts):
    backlog = Backlog(400, 5)
    for index, anchor_count in enumerate(anchor_counts):
        entries = b"".join(bytes([number + 1, 100]) for number in range(anchor_count))
        backlog.add(index, 0, 1, (index, -index, 0, 0, 50), entries, len(entries))
    session, oldest_number, (fix,) = decode_report(encode_report(backlog), 1001, 0, 0, {})
    fix_count = len(anchor_counts)
    assert (session, fix.number, fix.y, len(fix.scan)) == (5, fix_count, (1 - fix_count) / 100, anchor_counts[-1])
    record_sizes = [13 + 2 * anchor_count for anchor_count in anchor_counts]
    assert sum(record_sizes[oldest_number - 1 :]) <= 400
    assert oldest_number == 1 or sum(record_sizes[oldest_number - 2 :]) > 400 - 17  # it reserves the longest varints


@given(st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=3), st.integers(0, 2**30 - 1), st.integers(0, 2**29))
def test_any_position_and_age_round_trip(position_cm, time_ms, age_ms):
    backlog = Backlog(400, 2**30)
    backlog.add(time_ms, 0, 3600, (*position_cm, -3, 65_535), b"", 0)
    _, _, (fix,) = decode_report(encode_report(backlog, (time_ms + age_ms) % 2**30), 1001, 0, 0, {})
    assert [fix.x, fix.y, fix.z] == [coordinate_cm / 100 for coordinate_cm in position_cm]
    assert (fix.session, fix.t, fix.floor, fix.radius, fix.next_s) == (2**30, -age_ms / 1000, -3, 655.35, 3600)
