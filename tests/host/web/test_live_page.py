"""The live map, in Chromium."""

import re
import time

import pytest
from PIL import Image
from playwright.sync_api import expect

from radiofix.simulator import scenarios
from radiofix.site import Floor, Zone
from radiofix.web.server import MapServer
from support.browser import (
    FREE_PORT,
    MARKUP,
    VIEWPORT_SIZES,
    get_centre,
    get_viewport_options,
    make_state,
    open_page,
    save_screenshot,
)
from support.fixes import make_fix


def publish_state(server, state):
    """Serve `state` as a running monitor would, so that it is never older than the request."""
    server.state_provider = lambda _time_s: state


def test_the_map_shows_names_as_text_and_switches_floors(browser):
    site = scenarios.create_office_site()
    site.name, site.floors = MARKUP, [Floor(number=0), Floor(number=1, name="Loft")]
    site.zones.append(Zone(name=MARKUP, floor=1, polygon=[(0, 0), (9, 0), (9, 9)]))
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url) as page:
        publish_state(server, make_state(site, [make_fix(1, 6, 2, tag=MARKUP, floor=1), make_fix(1, 3, 3)]))
        expect(page.locator("#tags li").first).to_contain_text(f"{MARKUP}ok{MARKUP} · Loft · 6.0, 2.0 ± 1.5 m")
        expect(page.locator(".leaflet-tooltip.tag")).to_have_text(["tag1"])
        expect(page.locator('.anchor[data-state="dead"]')).to_have_count(1)
        page.get_by_role("button", name="Loft", exact=True).click()
        expect(page.locator(".leaflet-tooltip.tag")).to_have_text([MARKUP])
        expect(page.locator("img")).to_have_count(0)


def test_a_plan_whose_x_axis_runs_down_is_aligned_with_the_anchors(browser):
    Image.new("RGB", (400, 600), "white").save("plan.png")
    site = scenarios.create_office_site()
    site.floors = [Floor(plan="plan.png", metres_per_pixel=0.05, origin_px=(20, 40), x_axis="down", y_axis="right")]
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url) as page:
        expect(page.locator(".anchor")).to_have_count(8)
        image_box = page.locator(".leaflet-image-layer").bounding_box()
        right, down = get_centre(page.locator(".anchor").nth(1))
        scale = image_box["width"] / 400  # a2 is at x = 23, y = 13
        assert (right - image_box["x"], down - image_box["y"]) == pytest.approx((280 * scale, 500 * scale), abs=3)


def test_two_hundred_tags_on_a_phone(browser):
    site = scenarios.create_office_site()
    phone_options = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
    fixes = [make_fix(t, i % 20 + t / 9, i // 20 + 2, tag=f"tag{i}") for t in range(20) for i in range(200)]
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url, **phone_options) as page:
        publish_state(server, make_state(site, fixes))
        expect(page.locator("#tag-count")).to_have_text("first 50; 200 in all")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        initial_scale_text = page.locator(".leaflet-control-scale-line").inner_text()
        page.locator(".leaflet-control-zoom-in").tap()
        expect(page.locator(".leaflet-control-scale-line")).not_to_have_text(initial_scale_text)


@VIEWPORT_SIZES
def test_the_page_follows_a_tag_and_a_new_server_and_ages_without_one(browser, size):
    site = scenarios.create_office_site()
    page = browser.new_page(**get_viewport_options(size))
    site.floors.append(Floor(number=1, name="Loft"))
    with MapServer(site, FREE_PORT, "live") as server:
        publish_state(server, make_state(site, [make_fix(1, 3, 3)]))
        page.goto(server.url)
        page.locator("#tags li").press("Enter")
        expect(page.locator("#tags li")).to_have_attribute("aria-pressed", "true")
        save_screenshot(page, "live")
        publish_state(server, make_state(site, [make_fix(1, 3, 3, floor=1)]))
        expect(page.get_by_role("button", name="Loft", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#tags li")).to_contain_text(re.compile(r"stale.* ([5-9]|\d\d) s ago"))
    with MapServer(site, server.url[7:-1], "replay") as server:
        server.state |= {"t": 5, "span": [0, 5]}
        expect(page.locator("#link")).to_have_text("replay")
    page.close()


def test_values_age_while_requests_hang_and_recover_afterwards(browser):
    site = scenarios.create_office_site()
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url) as page:
        publish_state(server, make_state(site, [make_fix(1, 3, 3)]))
        expect(page.locator("#link")).to_have_text("live")
        with page.expect_request("**/state"):
            page.route("**/state", lambda _route: None)  # never answered, as by a stopped process
        expect(page.locator("#link")).to_have_text("no connection")
        page.clock.set_system_time(time.time() + 120)  # a phone wakes: only its wall clock has advanced
        expect(page.locator("#tags li")).to_contain_text(re.compile(r"stale.* 2 min \d+ s ago"))
        expect(page.locator("#events li")).to_contain_text("2 min")
        expect(page.locator("#anchors .pill")).to_have_text(["unknown"] * 2)
        page.unroute("**/state")
        expect(page.locator("#link")).to_have_text("live")


def test_values_age_while_the_server_answers_with_an_old_snapshot(browser):
    site = scenarios.create_office_site()
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url) as page:
        server.state = make_state(site, [make_fix(1, 3, 3)])
        server._published_s -= 300
        expect(page.locator("#tags li")).to_contain_text(re.compile(r"stale.* 5 min \d+ s ago"))
        expect(page.locator("#link")).to_have_text("no updates")


def test_the_followed_tag_survives_a_site_change_and_a_reload(browser):
    site = scenarios.create_office_site()
    with MapServer(site, FREE_PORT, "live") as server, open_page(browser, server.url) as page:
        publish_state(server, make_state(site, [make_fix(time_s, 3.5 + time_s, 3) for time_s in range(6)]))
        expect(page.locator("#tags li")).to_contain_text("Office → Meeting room? · 8.5, 3.0")
        page.locator("#tags li").click()
        site.name = "Renamed"
        server.refresh_site_response()
        expect(page.locator("#name")).to_have_text("Renamed")
        expect(page.locator("#tags li")).to_have_attribute("aria-pressed", "true")
        page.reload()
        expect(page.locator("#tags li")).to_have_attribute("aria-pressed", "true")
        expect(page.get_by_text("90% radius")).to_be_visible()
        format_durations = "import('./static/time.js').then((time) => [59.6, 101, 129, 3900].map(time.formatDuration))"
        assert page.evaluate(format_durations) == ["1 min", "1 min 41 s", "2 min 9 s", "1 h 5 min"]
