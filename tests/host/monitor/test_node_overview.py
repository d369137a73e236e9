"""`radiofix status` on a site of 1,200 nodes, beside a running monitor."""

import json
import re
import time

import pytest

from radiofix.cli import monitoring
from radiofix.gateway.log_client import LogClient
from radiofix.gateway.session import GatewaySession
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from support.commands import get_error_message, run_command
from support.fixes import SteppedClock
from support.large_site import create_large_site, make_large_site_fixes
from support.logs import LOG_PATH

SILENT_TAG_NAME = "pallet 999"


@pytest.fixture(autouse=True)
def running_monitor(monkeypatch):
    """Save the state of a monitor that has been connected for an hour, and has seen all but one tag and one anchor."""
    site = create_large_site()
    clock = SteppedClock(time.time())
    with FixLog(LOG_PATH) as fix_log, GatewaySession(site, fix_log, [], clock) as session:
        monitor = Monitor(session)
        for fix in make_large_site_fixes(site, clock.time()):
            if fix.tag != SILENT_TAG_NAME:
                session.add_fix(fix)
        monitor.step()
        session.health.last_seen_s |= {anchor.name: clock.time() for anchor in site.anchors if anchor.name != "a150"}
        session.health.connected_since_s = clock.time() - 3600
        session.health.save()
        monitor.save()
        monkeypatch.setattr(monitoring, "load_site", lambda _: site)
        monkeypatch.setattr(monitoring, "open_session", lambda *_: LogClient(site, fix_log, clock))
        yield


def list_names(*options):
    return [row["name"] for row in json.loads(run_command("status", "--json", *options))]


def test_a_large_site_shows_zone_counts_and_only_its_problems():
    output = run_command("status")
    assert re.findall(r"(?m)^ *(a\d+|pallet \d+) .* (dead|silent|ok) ", output) == [
        ("a150", "dead"),
        (SILENT_TAG_NAME, "silent"),
    ]
    assert re.search(r"Bay 2 +6 +25 +0", output)
    assert "1,200 nodes: 1 dead, 1 silent, 1,198 ok; 2 with a problem" in output
    assert len(output.splitlines()) < 70
    assert "pallet 961" in run_command("status", "--zone", "bay 2")


def test_filters_combine():
    assert list_names("--state", "dead", "--state", "silent") == ["a150", SILENT_TAG_NAME]
    assert list_names("--zone", "BAY 2", "--search", "Pallet 96") == ["pallet 961"]
    assert "No node matches" in run_command("status", "--search", "forklift")
    assert "'Bay 41' names no zone" in get_error_message("status", "--zone", "Bay 41")
