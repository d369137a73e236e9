"""`forget` erases exactly the chosen tags and period, from the file's bytes too."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from radiofix.gateway.session import GatewaySession
from radiofix.log import erasure
from radiofix.log.fix_log import FixLog
from radiofix.log.packing import pack_rssi
from radiofix.log.records import Event
from radiofix.monitor.loop import Monitor
from radiofix.site import add_tag, load_site
from support.commands import get_error_message, run_command
from support.fixes import SteppedClock
from support.logs import LOG_PATH, MIDNIGHT_S, add_fixes, make_stay, read_history, run_maintenance
from support.manual import ROOT
from support.sites import make_site

TEN_MINUTES = ["--from", "2026-03-10T00:30", "--to", "2026-03-10T00:40"]


@pytest.fixture
def site():
    return make_site(tags=["tag1", "keys"])


def read_all_bytes():
    return b"".join(path.read_bytes() for path in Path().glob("fixes.db*"))


def read_packed_scans():
    with closing(sqlite3.connect(LOG_PATH)) as database:
        return {scan.encode() for (scan,) in database.execute("SELECT scan FROM records")}


def feed_monitor(monitor, fixes):
    for fix in fixes:
        monitor.session.clock.now_s = fix.t
        monitor.session.add_fix(fix)
        monitor.step()


def test_nothing_remains_in_the_file_or_the_wal_beside_a_running_monitor(site):
    add_fixes(make_stay("Living room", -7200, -3000, 2), make_stay("Kitchen", -7200, -3000, 2, "keys", 1002))
    run_maintenance(site)
    with FixLog(LOG_PATH) as log:
        log.database.execute("PRAGMA secure_delete = OFF")  # as an earlier version, or another program, left it
        log.database.execute("DELETE FROM records WHERE number % 7 = 0")
        log.set_feeding(True)
        monitor = Monitor(GatewaySession(site, log, [], SteppedClock(MIDNIGHT_S)))
        feed_monitor(monitor, [replace(fix, values={"door": "secret"}) for fix in make_stay("Kitchen", 0, 20)])
        private_texts = [b"Kitchen", b"Living room", b"secret", *read_packed_scans()]
        assert all(text in read_all_bytes() for text in private_texts)
        for tag in ("tag1", "keys"):
            run_command("forget", "--tag", tag, "--yes")
        monitor.step()
        monitor.save()
        assert [text for text in private_texts if text in read_all_bytes()] == []
        state = monitor.site_state.get_live_snapshot(monitor.session)
        assert state["tags"] == state["events"] == []


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_log_of_an_older_format_is_migrated_and_erased(version):
    shutil.copy(ROOT / "tests/host/stored" / version / "fixes.db", LOG_PATH)
    with FixLog(LOG_PATH, create=False) as log:
        fix_count = len(list(log.read_fixes()))
        private_texts = {b"-50.5"} | {event.zone.encode() for event in log.get_events() if event.zone}
        private_texts |= {
            scan.encode() for (scan,) in log.database.execute("SELECT scan FROM records") if len(scan) > 6
        }
    assert any(text in read_all_bytes() for text in private_texts)
    assert run_command("forget", "--log", "fixes.db", "--from", "1900-01-01", "--yes").startswith(
        f"{fix_count:,} fixes"
    )
    assert [text for text in private_texts if text in read_all_bytes()] == []
    assert "no fixes" in get_error_message("replay", "fixes.db", "--csv")


def test_a_reused_name_also_selects_the_retired_tag(site):
    add_fixes(make_stay("Kitchen", 0, 9, tag="keys", node=1002), make_stay("Kitchen", 0, 4))
    run_command("retire", "keys")
    add_tag(load_site("."), "keys")
    add_fixes(make_stay("Living room", 100, 109, tag="keys", node=1003))
    assert read_history("--tag", "keys") == [("Kitchen", 0, 9), ("Living room", 100, 109)]
    assert len(run_command("replay", "fixes.db", "--csv", "--tag", "keys").splitlines()) == 21
    assert run_command("forget", "--tag", "keys", "--yes").startswith("20 fixes")
    assert read_history() == [("Kitchen", 0, 4)]


@pytest.mark.parametrize("visits", ["unstored", "stored", "expired"])
def test_only_the_period_is_erased_from_a_visit(site, visits):
    add_fixes(make_stay("Kitchen", 0, 7200, 10))
    if visits != "unstored":
        run_maintenance(site, days_later=3, keep_fixes_days=1 if visits == "expired" else None)
    run_command("forget", *TEN_MINUTES, "--yes")
    before_s, after_s = (1800, 2400) if visits == "expired" else (1790, 2410)
    expected = [("Kitchen", 0, before_s), ("unobserved", before_s, after_s), ("Kitchen", after_s, 7200)]
    assert read_history() == expected
    run_maintenance(site, days_later=3)
    assert read_history() == expected


def test_a_stationary_tags_visit_does_not_bridge_an_erased_period(site):
    add_fixes(make_stay("Kitchen", 0, 3000, 500))
    run_command("forget", *TEN_MINUTES, "--yes")
    assert read_history() == [("Kitchen", 0, 1500), ("unobserved", 1500, 2500), ("Kitchen", 2500, 3000)]


def test_a_visit_continues_after_a_forget_while_the_monitor_runs(site):
    with FixLog(LOG_PATH) as log:
        monitor = Monitor(GatewaySession(site, log, [], SteppedClock(MIDNIGHT_S)))
        feed_monitor(monitor, make_stay("Kitchen", 1700, 2500, 20))
        run_command("forget", *TEN_MINUTES, "--yes")
        feed_monitor(monitor, make_stay("Kitchen", 2520, 2600, 20))
    assert read_history("--zone", "Kitchen") == [("Kitchen", 1700, 1780), ("Kitchen", 2420, 2600)]


def test_late_fixes_of_an_erased_period_are_acknowledged_and_dropped(site):
    add_fixes(make_stay("Kitchen", 0, 0))
    run_command("forget", "--tag", "tag1", *TEN_MINUTES, "--yes")
    late_fixes = make_stay("Kitchen", 2399, 2401)
    with FixLog(LOG_PATH) as log:
        assert [log.add_fix(fix) for fix in late_fixes] == [False, False, True]
        log.add_events([Event(late_fixes[0].t, "tag1", "enter", "Kitchen", 1001)])
        assert log.get_events() == []
        assert log.get_ack_progress(1001, 1, late_fixes[0].number).cumulative_number == late_fixes[-1].number
        assert log.add_fix(*make_stay("Kitchen", 2000, 2000, tag="keys", node=1002))


def test_erasing_a_future_period_drops_no_later_fix(site):
    add_fixes(make_stay("Kitchen", 0, 5))
    run_command("forget", "--from", "2026-03-10", "--to", "2200-01-01", "--yes")
    with FixLog(LOG_PATH) as log:
        assert log.add_fix(replace(*make_stay("Kitchen", 0, 0), t=4e9))


def test_a_date_erases_the_whole_day(site):
    add_fixes(make_stay("Kitchen", -3600, 90_000, 3600))
    assert run_command("forget", "--from", "2026-03-10", "--to", "2026-03-10", "--yes").startswith("24 fixes")


def test_success_is_not_reported_while_a_reader_keeps_the_old_pages(site, monkeypatch):
    add_fixes(make_stay("Kitchen", 0, 50))
    monkeypatch.setattr(erasure, "_READER_TIMEOUT_MS", 1)
    with FixLog(LOG_PATH, create=False) as reader:
        next(fixes := reader.read_fixes())
        assert "repeat this command" in get_error_message("forget", "--tag", "tag1", "--yes")
        fixes.close()
    run_command("forget", "--tag", "tag1", "--yes")
    assert (pack_rssi(-50) + "\x02" + pack_rssi(-60.5)).encode() not in read_all_bytes()


def test_the_confirmation_names_the_tags_the_period_and_the_fix_count(site):
    add_fixes(make_stay("Kitchen", 0, 7200, 60), make_stay("Kitchen", 0, 9, tag="keys", node=1002))
    message = get_error_message("forget", "--tag", "tag1", "--from", "2026-03-10T00:30Z", "--to", "2026-03-10T00:40Z")
    assert "11 fixes of 'tag1', from 2026-03-10T00:30:00.000+00:00 to 2026-03-10T00:40:00.000+00:00" in message
    assert "--yes" in message
    message = get_error_message("forget", "--to", "2100-01-01", stdin_text="n\n")
    assert "131 fixes of every tag ('keys', 'tag1'), from the start of the log" in message
    assert "131 fixes and" in run_command("forget", "--to", "2100-01-01", stdin_text="y\n")
