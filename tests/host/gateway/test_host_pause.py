"""Reports that were buffered while the host was paused have no usable arrival time."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from radiofix.gateway import ports
from radiofix.gateway.session import GatewaySession
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix_node.network.backlog import Backlog
from radiofix_node.positioning import kernel_runner
from radiofix_node.protocol import messages, serial_framing
from support.fixes import SteppedClock
from support.frames import encode_report
from support.sites import make_site

TAG = 1001
START_S = 1.8e9
TTY_READ_BYTES = 4095


class FakePort:
    """A gateway's port that answers each line with a receipt."""

    def __init__(self):
        self.clock = SteppedClock(START_S)
        self.buffer = bytearray()
        self.written = []

    def read(self, _size):
        data = bytes(self.buffer[:TTY_READ_BYTES])
        del self.buffer[:TTY_READ_BYTES]
        return data

    def write(self, line):
        self.written += ports.LineReader().feed(bytes(line))
        self.buffer += serial_framing.encode_line(b"")

    def close(self):
        pass

    def receive_report(self):
        """Buffer a report of one fix, which was taken at START_S."""
        backlog = Backlog(2800, 7)
        backlog.add(0, kernel_runner.OK, 1, (1, 1, 0, 0, 50), bytes([1, 100]), 2)
        report = encode_report(backlog, round(1000 * (self.clock.time() - START_S)))
        self.buffer += serial_framing.encode_line(bytes([1, 1]) + TAG.to_bytes(2, "little") + report)


@pytest.fixture
def gateway(monkeypatch):
    port = FakePort()
    monkeypatch.setattr(ports, "open_port", lambda _: port)
    with FixLog(Path("fixes.db")) as log, GatewaySession(make_site(away_s=5), log, ["fake"]) as session:
        yield SimpleNamespace(port=port, session=session)


@pytest.mark.parametrize("report_count", [1, 500])
def test_buffered_reports_are_dropped_unacknowledged_and_a_retransmission_has_the_right_time(gateway, report_count):
    gateway.session.step()
    for _ in range(report_count):
        gateway.port.receive_report()
    gateway.port.clock.sleep(20)
    assert gateway.session.step() + gateway.session.step() == []
    assert set(gateway.port.written) == {bytes([0, messages.ACKS])}  # only heartbeats
    gateway.port.receive_report()
    assert [fix.t for fix in gateway.session.step()] == [pytest.approx(START_S, abs=0.01)]


def test_a_caller_that_pauses_before_every_step_still_receives_fixes(gateway, monkeypatch):
    clock = gateway.port.clock
    advance_clock = clock.sleep
    advance_clock(20)
    monkeypatch.setattr(clock, "sleep", lambda seconds: (advance_clock(seconds), gateway.port.receive_report()))
    assert [fix.t for fix in gateway.session.step()] == [pytest.approx(START_S, abs=0.01)]


def test_a_pause_causes_no_gateway_warning_and_no_away_event(gateway, caplog):
    monitor = Monitor(gateway.session)
    clock = gateway.port.clock
    event_kinds = []

    def pause_once(_fixes, events):
        event_kinds.extend(event.event for event in events)
        if START_S + 3.4 < clock.time() < START_S + 10:
            clock.sleep(10)

    gateway.port.receive_report()
    monitor.run([pause_once], 16)
    assert "responds" not in caplog.text
    assert "away" not in event_kinds
    monitor.run([pause_once], 10)
    assert "away" in event_kinds
