"""A full disk stops acknowledgements, so the tag holds its fixes until there is space again."""

import json

import pytest

from radiofix import RadiofixError
from radiofix.simulator import scenarios
from support.commands import invoke_command, run_command
from support.logs import LOG_PATH
from support.sites import make_site, start_virtual_site


def test_no_fix_is_lost_while_the_disk_is_full():
    with start_virtual_site(scenarios.create_office_site(5, interval_s=1, still_interval_s=1)) as (virtual, port):
        sniffer = scenarios.FixSniffer(virtual)
        with (
            pytest.raises(RadiofixError, match="the disk is full"),
            scenarios.open_session(virtual, port, LOG_PATH) as session,
        ):
            scenarios.collect_fixes(session, 5)
            session.log.database.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size
            scenarios.collect_fixes(session, 200)
        virtual.sleep(10)
        expected = set(sniffer.fix_keys)
        with scenarios.open_session(virtual, port, LOG_PATH) as session:
            scenarios.collect_fixes(session, 15)
            assert expected <= {fix.key for fix in session.log.read_fixes()}


def test_status_shows_the_logs_size():
    site = make_site()
    with start_virtual_site(site, key=site.load_key()) as (_, port):
        assert "; keeps every fix; " in run_command("status", "--port", port, "--wait", 0).splitlines()[-1]
        result = invoke_command("status", "--port", port, "--wait", 0, "--json")
    assert json.loads(result.stdout)
    assert result.stderr.splitlines()[-1].startswith("Log: ")
