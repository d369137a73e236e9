"""The motion pin of a tag in `radiofix sim`."""

from radiofix.simulator import scenarios, serve
from radiofix.simulator.virtual_site import VirtualSite

HEARTBEAT_S = 3600
INTERVAL_S = 5
ASLEEP_AFTER_S = 40


def test_a_tag_with_a_motion_pin_sleeps_only_while_stationary_and_wakes_on_move_and_walk(real_micropython):
    site = scenarios.create_office_site(3, interval_s=INTERVAL_S, supply="chip")
    site.tags[0].motion_pin = 2
    with VirtualSite(site, bytes(32)) as virtual:
        serve.populate_site(virtual, None, blank=False)
        with scenarios.open_session(virtual, virtual.get_port_url(site.anchors[0].name)) as session:
            assert scenarios.collect_fixes(session, ASLEEP_AFTER_S)[-1].next_s == INTERVAL_S
            for command, expected_interval_s in (
                ("move tag1 3 3", HEARTBEAT_S),
                ("move tag1 6 3", HEARTBEAT_S),
                ("walk tag1", INTERVAL_S),
            ):
                command_s = virtual.time()
                serve.handle_command(virtual, command)
                fixes = [fix for fix in scenarios.collect_fixes(session, ASLEEP_AFTER_S) if fix.t > command_s]
                assert fixes[0].t < command_s + INTERVAL_S + 1
                assert fixes[-1].next_s == expected_interval_s
