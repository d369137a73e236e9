"""Nodes that version 0.2.0 flashed report to this host, and take this firmware by radio.

Their loader is never replaced, so this test guards the boot interface: the archive format, the pointer file, and the
calls `node.run`, `entries.start_tag` and `radiofix_node.load`.
"""

import lzma
import shutil
from collections import defaultdict

import pytest

from radiofix.provisioning import deploy
from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site
from radiofix_codegen.firmware.build import get_build_id
from radiofix_codegen.runners import micropython
from radiofix_node.protocol import messages
from support.manual import ROOT

RELEASE_DIRECTORY = ROOT / "tests/host/stored/2"
# The gateway, an anchor, a plain tag, and a tag that runs app.py.
POSITIONS = {"desk": (0.5, 0.5, 0), "hall": (6.5, 4.5, 0), "keys": (3, 3, 0), "badge": (4, 2, 0)}
TAG_NAMES = {"keys", "badge"}


@pytest.fixture
def released_site(real_micropython):
    """A virtual site whose boards boot from the stored flash images."""
    if micropython.query_architecture() != "x64":
        pytest.skip("the stored flash images hold x86-64 machine code")
    for name in ("site.toml", "site.key", "boards.json"):
        shutil.copy(RELEASE_DIRECTORY / name, name)
    site = load_site(".")
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        for name, position in POSITIONS.items():
            image = lzma.decompress((RELEASE_DIRECTORY / f"flash/{name}.bin.xz").read_bytes())
            board = virtual.add_blank_board(name, position, micropython_version=[1, 29, 0])  # as 0.2.0 installed it
            (board.directory / "flash.bin").write_bytes(image)
        yield virtual


def read_statuses(session):
    """Ask the running nodes for their status, and return it by name."""
    session.health.statuses.clear()
    session.request_statuses(12)
    return {session.site.node_names[number]: status for number, status in session.health.statuses.items()}


def assert_tags_work(fixes):
    """Both tags report positions, and the app's values come with them."""
    latest = {fix.tag: fix for fix in sorted(fixes, key=lambda fix: fix.t)}
    assert latest.keys() == TAG_NAMES
    for name, fix in latest.items():
        assert (fix.x, fix.y) == pytest.approx(POSITIONS[name][:2], abs=4), name
    assert latest["badge"].values["battery"] == 87
    assert latest["keys"].values == {}


def test_released_nodes_report_and_update_by_radio_without_losing_a_fix(released_site):
    virtual, sniffer = released_site, scenarios.FixSniffer(released_site)
    with scenarios.open_session(virtual, virtual.get_port_url("desk")) as session:
        assert_tags_work(scenarios.collect_fixes(session, scenarios.STARTUP_S + 5))
        before = read_statuses(session)
        assert {name: status.version for name, status in before.items()} == dict.fromkeys(POSITIONS, "0.2.0")
        assert get_build_id() not in {status.build for status in before.values()}

        assert deploy.deploy_over_radio(session, None, list(POSITIONS), None) == dict.fromkeys(
            POSITIONS, deploy.UPDATED
        )
        assert_tags_work(scenarios.collect_fixes(session, 5))
        sent_keys = set(sniffer.fix_keys)
        scenarios.collect_fixes(session, 10)  # for retransmissions
        logged_keys = {fix.key for fix in session.log.read_fixes()}
        assert sent_keys - logged_keys == set()
        numbers_by_session = defaultdict(list)
        for node, session_id, number in sorted(sent_keys):
            numbers_by_session[node, session_id].append(number)
        for numbers in numbers_by_session.values():  # no fix was dropped on the tag before it was sent
            assert numbers == list(range(numbers[0], numbers[-1] + 1))

        for board in virtual.boards.values():
            board.power_on()
        assert_tags_work(scenarios.collect_fixes(session, scenarios.STARTUP_S + 5))
        after = read_statuses(session)
    assert after.keys() == POSITIONS.keys()
    for name, status in after.items():
        assert (status.build, status.trial, bool(status.crash)) == (get_build_id(), False, False), name
        assert (status.model, status.app) == (before[name].model, before[name].app), name


@pytest.mark.parametrize("outage_s", [20, 115])  # the backlog fits RTC memory; it exceeds the spill threshold
def test_a_released_tags_backlog_survives_its_update_and_passes_released_relays(released_site, outage_s):
    virtual, sniffer = released_site, scenarios.FixSniffer(released_site)
    virtual.boards["badge"].power_off()
    with scenarios.open_session(virtual, virtual.get_port_url("desk")) as session:
        session.add_fix = lambda fix: None  # no fix is logged, so none is acknowledged
        upload_handler = session.handlers.pop(messages.UPLOAD_START)
        scenarios.collect_fixes(session, scenarios.STARTUP_S + outage_s)
        assert deploy.deploy_over_radio(session, None, ["keys"], None) == {"keys": deploy.UPDATED}
        sent_keys = set(sniffer.fix_keys)
        virtual.boards["hall"].set_position((25, 0.5, 0))
        virtual.boards["keys"].set_position((50, 0.5, 0))  # out of the gateway's range
        del session.add_fix
        session.handlers[messages.UPLOAD_START] = upload_handler
        fixes = scenarios.collect_fixes(session, 45)
        assert read_statuses(session)["hall"].version == "0.2.0"
    assert len(sent_keys) > outage_s
    assert sent_keys <= {fix.key for fix in fixes}
    assert 2 in {fix.hops for fix in fixes if fix.key in sent_keys}
