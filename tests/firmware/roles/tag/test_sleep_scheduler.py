"""A tag's schedule and sleep on the virtual site, with a motion sensor and with the user's program."""

import pytest

from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from support.sites import start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
TAG_POSITION = (3, 3, 0)
MOTION_PIN = 2
INTERVAL_S = 5
STATIONARY_AFTER_S = 20


def send_motion_pulse(virtual):
    """Send one pulse of 5 ms, as a vibration switch does, and return its time."""
    pulse_s = virtual.time()
    for is_moving in (True, False):
        virtual.boards["tag1"].set_motion(is_moving)
        virtual.sleep(0.005)
    return pulse_s


@pytest.mark.parametrize(("board", "sleep", "max_delay_s"), [("esp32c3", "light", 0.5), ("esp32c6", "deep", 2)])
def test_a_stationary_tag_reports_its_last_fix_sleeps_and_wakes_on_motion(board, sleep, max_delay_s):
    site = scenarios.create_office_site(4, interval_s=INTERVAL_S, sleep=sleep)
    site.tags[0].motion_pin = MOTION_PIN
    site.tags[0].battery_pin = 1
    with (
        start_virtual_site(site, TAG_POSITION, board, motion_pin=MOTION_PIN) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        fixes = sorted(scenarios.collect_fixes(session, 60), key=lambda fix: fix.number)
        assert not scenarios.collect_fixes(session, 100)
        pulse_s = send_motion_pulse(virtual)
        first, *later = sorted(scenarios.collect_fixes(session, 20), key=lambda fix: fix.number)
    assert fixes[0].values == {"battery_v": 3.9}
    *_, previous, last = fixes
    assert previous.next_s <= INTERVAL_S
    assert last.next_s == 3600  # the host is notified of the long sleep before it starts
    assert last.t == pytest.approx(previous.t + INTERVAL_S, abs=1)
    assert first.number == last.number + 1  # no fix was held back during the sleep
    assert 0 < first.t - pulse_s < max_delay_s
    assert len(later) >= 2


def test_a_c3_program_uses_light_sleep_after_awaiting_a_fix_while_stationary():
    app = f"""import asyncio, radiofix_node
tag = radiofix_node.start()
async def wait_until_stationary():
    for _ in range({STATIONARY_AFTER_S // INTERVAL_S + 3}):
        await tag.next_fix()
try:
    asyncio.run(asyncio.wait_for(wait_until_stationary(), {STATIONARY_AFTER_S + 2 * INTERVAL_S}))
except asyncio.TimeoutError:
    print("was stationary")
for _ in tag:
    pass
"""
    site = scenarios.create_office_site(3, interval_s=INTERVAL_S, sleep="light")
    site.tags[0].motion_pin = MOTION_PIN
    with VirtualSite(site, scenarios.KEY, is_static=True) as virtual:
        port = virtual.add_anchors()
        board = virtual.add_node("tag1", "tag", TAG_POSITION, app=app.encode(), motion_pin=MOTION_PIN)
        board.trace = []
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, 45)
            assert b"was stationary" in board.output
            assert [state for _, kind, state in board.trace if kind == protocol.POWER][-1] == protocol.LIGHT_SLEEP
            pulse_s = send_motion_pulse(virtual)
            assert 0 < min(fix.t for fix in scenarios.collect_fixes(session, 15)) - pulse_s < 0.5
        assert board.reset_causes == [protocol.POWER_ON_RESET]


def test_a_fix_that_a_program_takes_early_does_not_delay_the_next():
    app = b"import radiofix_node\ntag = radiofix_node.start()\nfor _ in range(9): tag.fix()\nfor _ in tag: pass\n"
    site = scenarios.create_office_site(4, interval_s=3)
    with (
        start_virtual_site(site.model_copy(update={"tags": []})) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        virtual.site = site
        virtual.add_node("tag1", "tag", TAG_POSITION, None, app)
        assert len(scenarios.collect_fixes(session, 18)) >= 11
