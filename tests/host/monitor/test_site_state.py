"""The status and the zone that the map shows for a tag."""

from dataclasses import replace
from pathlib import Path

from radiofix.cli.sessions import open_gateway_session
from radiofix.monitor.loop import Monitor
from radiofix.monitor.site_state import SiteState
from radiofix.simulator import scenarios
from radiofix.site import load_site
from support.fixes import make_fix
from support.sites import make_site, start_virtual_site


def test_a_tag_that_becomes_stationary_stays_ok_with_or_without_a_motion_pin(real_micropython):
    make_site(tags=("tag1", "tag2"))
    with Path("site.toml").open("a") as file:
        file.write("motion_pin = 3\n")
    site = load_site(".")
    statuses = set()
    with (
        start_virtual_site(site, position=(3, 4, 0), key=site.load_key()) as (virtual, port),
        open_gateway_session(site, [port], None) as session,
    ):
        monitor = Monitor(session)
        while virtual.time() < 110:
            monitor.step()
            statuses |= {(row["tag"], row["status"]) for row in monitor.site_state.get_tag_rows(session.clock.time())}
    assert statuses == {("tag1", "ok"), ("tag2", "ok")}
    assert [monitor.site_state.latest_fixes[tag.number].next_s for tag in site.tags] == [12, 3600]


def test_a_silent_tag_is_stale_after_21_s_with_the_default_settings():
    site_state = SiteState(make_site())
    site_state.add_fixes([replace(make_fix(100, 3, 3), next_s=2)])
    assert [site_state.get_tag_rows(100 + age_s)[0]["status"] for age_s in (21, 22)] == ["ok", "stale"]


def test_the_zone_under_the_position_is_the_confirmed_or_the_pending_one():
    site_state = SiteState(scenarios.create_office_site())
    pending_zones = set()
    for time_s in range(75):  # below a walking speed, so that each change needs confirmation
        site_state.add_fixes([fix := make_fix(time_s, 1.3 + 0.4 * time_s, 3)])
        (row,) = site_state.get_snapshot(time_s, time_s, {}, True)["tags"]
        expected = site_state.zones.find_zone(round(100 * fix.x), 300, 0) or "no zone"
        assert (row["pending_zone"] or row["zone"] or "no zone") == expected
        pending_zones.add(row["pending_zone"])
    assert pending_zones == {None, "Meeting room", "Kitchen", "no zone"}
