"""The history panel of replay and of the live map, in Chromium."""

import contextlib
import logging
from pathlib import Path

import pytest
from playwright.sync_api import expect

from radiofix.cli.sessions import open_gateway_session
from radiofix.log.fix_log import FixLog
from radiofix.monitor import replay
from radiofix.monitor.history import History
from radiofix.monitor.loop import Monitor
from radiofix.simulator import scenarios
from radiofix.site import Floor, Zone
from radiofix.web.maps import serve_live_map
from radiofix.web.server import MapServer
from support.browser import FREE_PORT, PHONE, VIEWPORT_SIZES, get_viewport_options, open_page, save_screenshot
from support.fixes import make_fix
from support.sites import make_site, start_virtual_site

START_S = 1.8e9  # 2027-01-15T08:00:00Z
MIN_TOUCH_TARGET_PX = 44


@pytest.fixture
def replay_server():
    """tag1 is in Office for 300 s. `cat` is in Attic, upstairs, and is unobserved for 100 s in the middle."""
    site = scenarios.create_office_site()
    site.floors.append(Floor(number=1, name="Loft"))
    site.zones.append(Zone(name="Attic", floor=1, polygon=[(0, 0), (12, 0), (12, 8), (0, 8)]))
    with FixLog(Path("fixes.db")) as log:
        for time_s in range(301):
            log.add_fix(make_fix(START_S + time_s, 3, 3))
            if not 100 < time_s < 200:
                log.add_fix(make_fix(START_S + time_s, 1 + time_s / 30, 2 + time_s / 100, tag="cat", floor=1))
        log.commit()
        server, history = MapServer(site, FREE_PORT, "replay"), History(log, site)
        server.state_provider, server.history = lambda time_s: replay.get_state(history, time_s), history
        with server:
            yield server


@VIEWPORT_SIZES
def test_history_switches_floor_and_shows_unobserved_time(browser, replay_server, size):
    with open_page(browser, replay_server.url, **get_viewport_options(size)) as page:
        page.locator("#history-tag").select_option(label="cat")
        expect(page.locator("#totals li")).to_have_text(["Attic3 min 20 s", "unobserved1 min 40 s"])
        expect(page.locator("#visits b")).to_have_text(["Attic", "unobserved", "Attic"])
        expect(page.locator('#floors [aria-pressed="true"]')).to_have_text("Loft")
        controls = page.locator(":is(button, select, input, .button, .leaflet-bar a):visible")
        assert min(control.bounding_box()["height"] for control in controls.all()) >= MIN_TOUCH_TARGET_PX
        assert page.evaluate("document.documentElement.scrollWidth") == size[0]
        if size == PHONE:
            page.locator("#totals").scroll_into_view_if_needed()
        save_screenshot(page, "history-upstairs")


def test_a_failed_request_leaves_no_history_of_the_previous_tag(browser, replay_server):
    with open_page(browser, replay_server.url, allow_failed_requests=True) as page:
        page.locator("#history-tag").select_option(label="tag1")
        expect(page.locator("#totals b")).to_have_text(["Office"])
        page.route("**/history?*", lambda route: route.abort())
        page.locator("#history-tag").select_option(label="cat")
        expect(page.locator("#error")).to_contain_text("is not responding")
        expect(page.locator("#totals li, #visits li")).to_have_count(0)
        expect(page.locator("#csv")).to_be_hidden()


def test_a_typed_time_outside_the_log_shows_no_current_position(browser, replay_server):
    with open_page(browser, replay_server.url, timezone_id="UTC") as page:
        expect(page.locator("#tags li")).to_have_count(2)
        page.locator("#clock").fill("2027-01-15T07:00:01")
        expect(page.locator("#tags li, .leaflet-tooltip.tag")).to_have_count(0)
        page.locator("#clock").fill("2027-01-15T09:05:01")
        expect(page.locator("#tags small").last).to_contain_text("1 h ago")
        expect(page.locator("#tags .pill").last).not_to_have_text("ok")


def test_the_live_map_has_history(browser, real_micropython, caplog):
    site = make_site()
    caplog.set_level(logging.INFO, "radiofix")
    with (
        start_virtual_site(site, position=(3, 4, 0), key=site.load_key()) as (_, port),
        open_gateway_session(site, [port], None) as session,
        contextlib.ExitStack() as stack,
    ):
        monitor = Monitor(session)
        publish_state = serve_live_map(stack, monitor, FREE_PORT)
        url = caplog.messages[-1].split()[-1]
        monitor.run([publish_state], 15)
        with open_page(browser, url) as page:
            page.locator("#history-tag").select_option(label="tag1")
            expect(page.locator("#totals b").first).to_have_text("Living room")
