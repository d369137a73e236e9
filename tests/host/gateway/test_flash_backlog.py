"""A tag's flash queue, with the unmodified firmware on the virtual site."""

from contextlib import contextmanager

import numpy as np
import pytest

from radiofix.monitor.site_state import is_late
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from support.sites import start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
TAG = 1001
RAM_FIX_COUNT = 95  # more than a tag holds in RAM before it spills, with 4 anchors


class Outage:
    """A running site whose host can stop listening, and the time at which the tag first sent each fix."""

    def __init__(self, virtual, session):
        self.virtual = virtual
        self.session = session
        self.tag = virtual.boards["tag1"]
        self.sent_s = {}
        sniffer = scenarios.FixSniffer(virtual)

        def record_times(_):
            self.sent_s |= dict.fromkeys(sniffer.fix_keys - self.sent_s.keys(), virtual.time())
            sniffer.fix_keys.clear()

        virtual.medium.sniffers.append(record_times)

    def run_without_host(self, duration_s):
        self.virtual.sleep(duration_s)
        while self.session._connections[0].poll():  # a closed port does not buffer lines
            pass

    def get_missing_keys(self):
        overdue_keys = {key for key, time_s in self.sent_s.items() if time_s < self.virtual.time() - 8}
        return sorted(overdue_keys - {fix.key for fix in self.session.log.read_fixes()})

    def compute_max_time_error_s(self, delay_s):
        """`delay_s` is from a fix to its first transmission."""
        fixes = [fix for fix in self.session.log.read_fixes() if fix.key in self.sent_s and fix.number > 5]
        return max(abs(self.sent_s[fix.key] - delay_s - fix.t) for fix in fixes)


@contextmanager
def start_site(interval_s=1, tag_count=1, board="esp32c3", **settings):
    site = scenarios.create_office_site(4, tag_count, interval_s=interval_s, still_interval_s=interval_s, **settings)
    with start_virtual_site(site, board=board, with_model=False) as (virtual, port):
        port = virtual.get_port_url("tag1") if site.report == "serial" else port
        with scenarios.open_session(virtual, port) as session:
            outage = Outage(virtual, session)
            scenarios.collect_fixes(session, 12)
            yield outage
            assert b"Traceback" not in outage.tag.output


@pytest.mark.parametrize("settings", [{"mode": "ping"}, {"mode": "beacon"}, {"radio": "ble"}], ids=str)
def test_spilled_fixes_arrive_with_their_times_and_live_fixes_stay_on_schedule(settings):
    with start_site(2, **settings) as outage:
        session = outage.session
        initial_writes = outage.tag.flash_write_count
        scenarios.collect_fixes(session, 20)
        assert outage.tag.flash_write_count == initial_writes
        outage.run_without_host(500)
        assert outage.tag.flash_write_count > initial_writes
        resumed_s = session.clock.time()
        live_fixes = []
        while session.clock.time() < resumed_s + 50:
            for fix in session.step():
                if fix.t > resumed_s + 4:
                    live_fixes.append(fix)
                elif fix.t < resumed_s - 15:
                    assert is_late(fix, session.clock.time())
        assert outage.get_missing_keys() == []
        assert session.log.count_losses().lost_counts[TAG] == 0
        assert outage.compute_max_time_error_s(2 * (settings == {"mode": "ping"})) < 0.8
        assert np.diff(sorted(fix.t for fix in live_fixes)).max() < 2.25
        drained_writes = outage.tag.flash_write_count
        scenarios.collect_fixes(session, 20)
        assert outage.tag.flash_write_count == drained_writes


def test_a_serial_tag_uploads_its_queue():
    with start_site(report="serial") as outage:
        outage.run_without_host(250)
        scenarios.collect_fixes(outage.session, 40)
        fixes = list(outage.session.log.read_fixes())
    assert [fix.number for fix in fixes] == list(range(1, len(fixes) + 1))
    assert len(fixes) > 280
    assert np.diff([fix.t for fix in fixes[3:]]) == pytest.approx(1, abs=0.5)


def test_the_queue_survives_deep_sleep_and_is_not_written_at_every_sleep():
    with start_site(4, board="esp32c6") as outage:
        write_counts = []
        for _ in range(80):
            outage.run_without_host(4)
            write_counts.append(outage.tag.flash_write_count)
        scenarios.collect_fixes(outage.session, 60)
        assert outage.tag.reset_causes.count(protocol.DEEP_SLEEP_RESET) > 80
        assert len(set(write_counts)) == 2
        assert outage.get_missing_keys() == []


@pytest.mark.parametrize("anchors_restart", [False, True])
def test_a_power_cut_loses_only_the_fixes_in_ram(anchors_restart):
    with start_site(mode="beacon") as outage:
        outage.run_without_host(250)
        boards = list(outage.virtual.boards.values()) if anchors_restart else [outage.tag]
        last_key = max(outage.sent_s)
        for board in boards:
            board.power_off()
        outage.run_without_host(100)
        for board in boards:
            board.power_on()
        scenarios.collect_fixes(outage.session, 40)
        missing = [number for _, tag_session, number in outage.get_missing_keys() if tag_session == last_key[1]]
        assert missing == list(range(missing[0], last_key[2] + 1))
        assert len(missing) < RAM_FIX_COUNT
        assert outage.compute_max_time_error_s(0) < 0.8
        assert not any(fix.values for fix in outage.session.log.read_fixes())


def test_a_power_cut_during_a_spill_leaves_the_earlier_blocks():
    with start_site(mode="beacon") as outage:
        outage.run_without_host(130)
        outage.tag.config["cut_at_write"] = 22  # past the boot count, and within the next spill
        outage.tag.power_on()
        outage.run_without_host(130)
        assert outage.tag.reset_causes.count(protocol.POWER_ON_RESET) == 3
        scenarios.collect_fixes(outage.session, 20)
        first_session = min(outage.sent_s)[1]
        assert min(number for _, tag_session, number in outage.get_missing_keys() if tag_session == first_session) > 80


def test_several_tags_take_turns_to_upload():
    with start_site(tag_count=4) as outage:
        outage.run_without_host(130)
        scenarios.collect_fixes(outage.session, 60)
        assert outage.get_missing_keys() == []
