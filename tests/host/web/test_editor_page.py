"""The site editor, in Chromium."""

from pathlib import Path

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from radiofix.simulator.planner import compute_floor_forecast
from radiofix.site import load_site
from radiofix.site.node_registry import NodeRegistry
from radiofix.web.editor import create_editor_server
from support.browser import (
    FREE_PORT,
    MARKUP,
    PHONE,
    VIEWPORT_SIZES,
    get_centre,
    get_viewport_options,
    is_in_viewport,
    open_page,
    save_screenshot,
)
from support.sites import make_site


@VIEWPORT_SIZES
def test_a_site_is_set_up_by_drawing(browser, size):
    site = make_site()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # displayed rotated by 90 degrees
    Image.new("RGB", (400, 600), "beige").save("photo.jpg", exif=exif)
    with (
        create_editor_server(site, FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url, **get_viewport_options(size)) as page,
    ):

        def use_tool(tool, fractions, text):
            page.get_by_role("button", name=tool, exact=True).click()
            box = page.locator(".leaflet-image-layer").bounding_box()
            for right, down in fractions:
                page.mouse.click(box["x"] + right * box["width"], box["y"] + down * box["height"])
                page.wait_for_timeout(50)
            page.locator("#edit-text").fill(text)
            page.locator("#edit-save").click()
            expect(page.locator("#edit-form")).to_be_hidden()
            return box["width"] / box["height"]

        page.locator("#plan-image").set_input_files("photo.jpg")
        expect(page.locator(".leaflet-image-layer")).to_be_visible()
        assert use_tool("2 Scale", [(0.25, 0.3), (0.75, 0.3)], "10") == pytest.approx(1.5, rel=0.02)
        use_tool("3 Room", [(0.7, 0.1), (0.9, 0.1), (0.9, 0.5), (0.7, 0.5)], MARKUP)
        use_tool("4 Anchor", [(0.8, 0.75)], "porch")
        expect(page.locator(".anchor")).to_have_count(6)
        page.mouse.move(*(start := get_centre(page.locator(".anchor").nth(2))))
        page.mouse.down()
        page.mouse.move(start[0] + 40, start[1], steps=4)
        with page.expect_response("**/edit"):
            page.mouse.up()
        expect(page.locator("#forecast")).to_contain_text("Modelled error")
        save_screenshot(page, "edit")
    saved = load_site(".")
    assert saved.floors[0].metres_per_pixel == pytest.approx(20 / 600, rel=0.02)
    assert (saved.zones[-1].name, saved.zones[-1].shape.area) == (MARKUP, pytest.approx(4 * 5.33, rel=0.08))
    assert (saved.anchors[-1].number, saved.anchors[-1].x) == (6, pytest.approx(16, abs=0.3))
    assert saved.anchors[2].x > 7
    assert "# One entry for each mains-powered board." in Path("site.toml").read_text()


def test_an_image_after_new_floor_belongs_to_the_new_floor(browser):
    Image.new("RGB", (400, 300), "beige").save("photo.png")
    with (
        create_editor_server(make_site(), FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url) as page,
    ):
        expect(page.locator("#link")).to_have_text("editing")
        page.locator("#plan-image").set_input_files("photo.png")
        expect(page.locator("#edit-undo")).to_have_text("Undo: set the image of Ground floor")
        ground_floor = load_site(".").floors[0]
        page.get_by_role("button", name="New floor").click()
        expect(page.locator("#plan-image")).to_be_disabled()
        page.locator("#edit-text").fill("Loft")
        page.locator("#edit-save").click()
        page.locator("#plan-image").set_input_files("photo.png")
        expect(page.locator("#edit-undo")).to_have_text("Undo: set the image of Loft")
    assert load_site(".").floors[0] == ground_floor
    assert load_site(".").floors[1].plan == "plan-2.png"


def test_double_taps_act_once_and_errors_are_in_view_on_a_phone(browser):
    with (
        create_editor_server(make_site(), FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url, allow_failed_requests=True, **get_viewport_options(PHONE)) as page,
    ):
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="3 Room").click()
        for index in (0, 2, 3):
            page.mouse.click(*(value - 20 for value in get_centre(page.locator(".anchor").nth(index))))
        page.locator("#edit-text").fill(" ")
        page.locator("#edit-save").click()
        expect(page.locator("#error")).to_contain_text("Type a name")
        save_screenshot(page, "edit-error")
        page.locator("#anchor-list li").last.scroll_into_view_if_needed()
        assert is_in_viewport(page.locator("#error"), PHONE)
        page.locator("#edit-text").fill("Kitchen")
        page.locator("#edit-save").evaluate("button => { button.click(); button.click(); }")
        expect(page.locator("#room-list b")).to_have_text(["Living room", "Kitchen", "Bedroom", "Kitchen"])
        page.get_by_role("button", name="Remove Kitchen").first.click()
        expect(page.locator("#room-list b")).to_have_text(["Living room", "Bedroom", "Kitchen"])
        expect(page.locator("#edit-undo")).to_have_text("Undo: remove Kitchen")
        page.wait_for_timeout(700)  # taps just after Save are ignored
        page.locator("#edit-undo").dblclick()
        expect(page.locator("#edit-redo")).to_have_text("Redo: remove Kitchen")
        page.reload()
        expect(page.locator("#edit-undo")).to_have_text("Undo: add Kitchen")
        save_screenshot(page, "edit-undo")
    assert [zone.name for zone in load_site(".").zones] == ["Living room", "Kitchen", "Bedroom", "Kitchen"]


def test_removing_the_only_gateway_shows_a_warning(browser):
    NodeRegistry(site := make_site()).assign_number("0123456789ab", 1)  # flashed and never reported: may be a gateway
    with (
        create_editor_server(site, FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url) as page,
    ):

        def open_removal_dialog(name):
            with page.expect_event("dialog") as dialog_event:
                page.get_by_role("button", name=f"Remove {name}").dispatch_event("click")
            return dialog_event.value

        dialog = open_removal_dialog("desk")
        assert dialog.message == "No anchor but desk is known to be a gateway, and fixes need one. Remove desk?"
        dialog.dismiss()
        dialog = open_removal_dialog("hall")
        assert dialog.message == "Remove hall?"
        dialog.accept()
        expect(page.locator("#edit-undo")).to_have_text("Undo: remove hall")
    assert load_site(".").retired == [3]


def test_a_zone_is_marked_open_and_walled_again(browser):
    site = make_site()
    with site.path.open("a") as file:
        file.write("\n[[walls]]\npoints = [[1, 6], [4, 6]]\n\n[[racks]]\npolygon = [[8, 1], [9, 1], [9, 3], [8, 3]]\n")
    with (
        create_editor_server(load_site("."), FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url, **get_viewport_options(PHONE)) as page,
    ):
        toggle = page.get_by_role("button", name=f"{site.zones[0].name} is open")
        toggle.click()
        expect(toggle).to_have_attribute("aria-pressed", "true")
        assert load_site(".").zones[0].open
        expect(page.locator("#forecast")).to_contain_text("Modelled error")
        save_screenshot(page, "open-zone")
        toggle.click()
        expect(toggle).to_have_attribute("aria-pressed", "false")
    assert not load_site(".").zones[0].open
