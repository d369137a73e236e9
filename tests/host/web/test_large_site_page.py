"""The live map of a site with 1,000 tags and 200 anchors, in Chromium at the size of a phone."""

from playwright.sync_api import expect

from radiofix.monitor.site_state import SiteState
from radiofix.web.server import MapServer
from support.browser import FREE_PORT, PHONE, get_viewport_options, is_in_viewport, open_page, save_screenshot
from support.large_site import STALE_TAG_NAMES, TAG_COUNT, create_large_site, make_large_site_fixes


def count_clustered_tags(page):
    return sum(map(int, page.locator("#map .cluster").all_inner_texts()))


def test_problems_come_first_and_filters_select_tags_and_anchors(browser):
    site = create_large_site()
    site_state = SiteState(site)
    site_state.add_fixes(make_large_site_fixes(site, 100))
    anchor_states = {anchor.name: "dead" if anchor.name == "a150" else "ok" for anchor in site.anchors}
    state = site_state.get_snapshot(101, 101, anchor_states, True)
    with MapServer(site, FREE_PORT, "live") as server:
        server.state_provider = lambda _time_s: state
        with open_page(browser, server.url, **get_viewport_options(PHONE)) as page:
            tag_names = page.locator("#tags li b")
            expect(page.locator("#problems button")).to_have_text(["1 anchor dead", "2 tags stale"])
            assert is_in_viewport(page.locator("#problems"), PHONE)
            assert tag_names.all_inner_texts()[:5] == [*STALE_TAG_NAMES, "pallet 0", "pallet 1", "pallet 2"]
            expect(page.locator("#tag-count")).to_have_text("first 50; 1000 in all")
            expect(page.locator("#anchors li").first).to_have_text("a150dead")
            expect(page.locator("#map .cluster.problem")).to_have_count(2)
            assert count_clustered_tags(page) + page.locator(".leaflet-tooltip.tag").count() == TAG_COUNT
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE[0]
            save_screenshot(page, "large-site")

            page.get_by_role("button", name="1 anchor dead").click()
            expect(page.locator("#anchors li")).to_have_text(["a150dead"])
            expect(tag_names).to_have_count(0)
            save_screenshot(page, "large-site-dead")
            page.get_by_role("button", name="1 anchor dead").click()

            page.get_by_text("Tags in each zone").click()
            expect(page.locator("#zone-counts .pill")).to_have_text(["25"] * 40)
            page.locator("#zone-counts li").nth(1).click()
            expect(page.locator("#zone-filter")).to_have_value("Bay 2")
            expect(page.locator("#tag-count")).to_have_text("25 of 1000 match")
            expect(page.locator("#anchors li b")).to_have_text(["a3", "a4", "a23", "a24", "a43", "a44"])
            page.get_by_text("Tags in each zone").click()
            page.locator("#search").fill(" PALLET 96")
            expect(tag_names).to_have_text(["pallet 961"])
            tag_names.click()
            page.locator("#search").fill("")
            page.locator("#zone-filter").select_option("")
            expect(page.locator("#tags li").first).to_have_attribute("aria-pressed", "true")
            expect(page.locator(".leaflet-tooltip.followed")).to_be_visible()
            save_screenshot(page, "large-site-followed")
            page.locator("#tags li").first.click()
            expect(page.locator(".leaflet-tooltip.followed")).to_have_count(0)

            cluster_sizes = page.locator("#map .cluster").all_inner_texts()
            page.locator("#map .cluster.problem").first.click()
            expect(page.locator("#map .cluster")).not_to_have_text(cluster_sizes)
            assert count_clustered_tags(page) < TAG_COUNT / 2
            save_screenshot(page, "large-site-zoomed")
