"""The backlog, the acknowledgements and the routes, with no radio."""

import struct
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from radiofix.gateway.acks import Acknowledger
from radiofix.gateway.clock import HOST_CLOCK
from radiofix.gateway.health import HealthTracker
from radiofix.gateway.reports import decode_report
from radiofix.gateway.routes import RoutingTable
from radiofix.log.fix_log import FixLog
from radiofix.log.state import StateSlot
from radiofix.log.streams import Stream
from radiofix.simulator import scenarios
from radiofix_node.network.backlog import Backlog
from radiofix_node.positioning import kernel_runner
from radiofix_node.protocol import messages
from support.frames import encode_report

FIELDS = (0, kernel_runner.OK, 1, (1, 1, 0, 0, 50))
SCAN = bytes([1, 100]) * 8
TAG = 1001


class FakeConnection:
    def __init__(self):
        self.sent = []
        self.send = self.sent.append


class Host:
    """The host's log and acknowledgements for one tag, on a fake connection."""

    def __init__(self):
        self.log = FixLog(Path(":memory:"))
        self.routes = RoutingTable()
        self.connection = FakeConnection()
        self.acks = Acknowledger(
            self.log, HealthTracker(scenarios.create_office_site(), self.log, HOST_CLOCK), self.routes
        )
        self.routes.update_route(TAG, self.connection, b"\x01")

    def receive_report(self, report):
        session, oldest_number, fixes = decode_report(report, TAG, 1, 0, {})
        for fix in fixes:
            self.log.add_fix(fix)
        self.acks.register_report(TAG, session, oldest_number)
        self.acks.queue_acks({}, 0, False)
        self.log.commit()
        self.routes.send_acks()
        return struct.unpack(messages.ACK, self.connection.sent.pop()[3:])[2:5]

    def read_fix_numbers(self):
        return sorted(fix.number for fix in self.log.read_fixes())


@given(
    st.lists(st.tuples(st.integers(1, 250), st.sampled_from(["down", "uplink only", "up"])), max_size=5), st.booleans()
)
def test_every_fix_in_the_backlog_arrives_and_the_dropped_ones_are_counted(periods, acks_are_late):
    host = Host()
    backlog = Backlog(2800, 7)
    ack = None
    for count, link_state in [(3, "up"), *periods, (120, "up")]:
        oldest_number = backlog.first
        for _ in range(count):
            backlog.add(*FIELDS, SCAN, len(SCAN))
            previous_ack = ack
            report = encode_report(backlog)
            ack = host.receive_report(report) if link_state != "down" else None
            if link_state == "up" and (delivered_ack := previous_ack if acks_are_late else ack):
                backlog.acknowledge(*delivered_ack)
    logged_numbers = host.read_fix_numbers()
    assert set(range(oldest_number + 4, backlog.next)) <= set(
        logged_numbers
    )  # a full backlog drops a few before the first ack
    assert (
        len(set(logged_numbers)) == len(logged_numbers) == backlog.next - 1 - host.log.count_losses().lost_counts[TAG]
    )


def test_an_hour_out_of_range_does_not_push_out_the_real_fixes():
    backlog = Backlog(2800, 7)
    for i in range(3650):
        backlog.add(0, kernel_runner.OK if i < 50 else kernel_runner.UNKNOWN, *FIELDS[2:], SCAN, len(SCAN) * (i < 50))
    assert (backlog.first, backlog.next) == (1, 52)


def test_a_restart_in_an_outage_is_a_gap_and_its_known_losses_are_counted():
    host = Host()
    for session, undelivered_count in ((7, 0), (8, 200)):
        backlog = Backlog(2800, session)
        for i in range(undelivered_count + 60):
            backlog.add(*FIELDS, SCAN, len(SCAN))
            if i >= undelivered_count:
                backlog.acknowledge(*host.receive_report(encode_report(backlog)))
    lost_counts, restart_counts = host.log.count_losses()
    assert (lost_counts[TAG], restart_counts[TAG]) == (320 - len(host.read_fix_numbers()), 1)
    assert lost_counts[TAG] > 50


@given(st.lists(st.integers(1, 60)))
def test_a_stream_tracks_the_received_numbers(numbers):
    stream = Stream(1)
    assert [stream.mark_received(number, 0) for number in numbers] == [
        number not in numbers[:i] for i, number in enumerate(numbers)
    ]
    assert {number for number in range(70) if stream.has_received(number)} == set(numbers)


def test_a_downlink_message_takes_the_route_of_the_last_uplink():
    routes = RoutingTable()
    first = FakeConnection()
    second = FakeConnection()
    routes.update_route(TAG, first, bytes([1, 2, 3]))
    routes.update_route(TAG, second, bytes([9]))
    routes.send(TAG, b"tag")
    routes.send(2, b"relay")
    assert (first.sent, second.sent, routes.get_relay(TAG)) == ([b"\x02\x01\x02relay"], [b"\x01\x09tag"], 9)


def test_acks_on_one_route_are_batched_into_lines_that_fit_a_node():
    routes = RoutingTable()
    connection = FakeConnection()
    ack = bytes(struct.calcsize(messages.ACK))
    for node in range(TAG, TAG + 20):
        routes.update_route(node, connection, bytes(range(1, messages.MAX_HOPS + 1)))
        routes.queue_ack(node, ack)
    routes.queue_ack(5000, ack)  # has no route
    routes.send_acks()
    assert [(len(line) - messages.MAX_HOPS - 2) // len(ack) for line in connection.sent] == [13, 7]


def test_a_log_with_nothing_to_write_lets_another_command_write_first():
    request_slot = StateSlot("request_slot", int, int)
    health_slot = StateSlot("health", int, int)
    with FixLog(Path("fixes.db")) as monitor, FixLog(Path("fixes.db")) as client:
        monitor.add_events([])
        monitor.load_state(health_slot)
        client.save_state(request_slot, 1)
        client.commit()
        monitor.save_state(health_slot, 2)
        monitor.commit()
        assert (monitor.load_state(request_slot), client.load_state(health_slot)) == (1, 2)
