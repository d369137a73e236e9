"""Anchors without a position, and their estimates, in site.toml and in the site editor."""

import itertools
import math
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from radiofix import RadiofixError
from radiofix.simulator.planner import compute_floor_forecast
from radiofix.site import load_site
from radiofix.site.anchor_estimates import AnchorEstimate, load_pending_estimates, save_anchor_estimates
from radiofix.web.editor import create_editor_server
from support.browser import FREE_PORT, PHONE, get_centre, get_viewport_options, open_page, save_screenshot
from support.sites import make_site


def remove_coordinates(pattern, count):
    """Return the template's site without the first `count` matches of `pattern`."""
    make_site()
    path = Path("site.toml")
    path.write_text(re.sub(pattern, "", path.read_text(), count=count, flags=re.MULTILINE))
    return load_site(path)


def test_an_anchor_with_one_coordinate_is_rejected():
    with pytest.raises(RadiofixError, match="both x and y, or neither"):
        remove_coordinates(r"^x = .*\n", 1)


def test_estimates_are_accepted_or_dragged_and_an_anchor_without_one_is_placed(browser):
    site = remove_coordinates(r"^[xy] = .*\n", 6)
    accepted, dragged, placed, corrected = site.anchors[:4]
    estimates = (
        AnchorEstimate(name=accepted.name, position_m=(2.0, 2.5), radius_m=1.5),
        AnchorEstimate(name=dragged.name, position_m=(7.0, 5.0), radius_m=2.0),
        AnchorEstimate(name=corrected.name, position_m=(10, 2), radius_m=1, given_m=(corrected.x, corrected.y)),
    )
    save_anchor_estimates(site, site.get_measured_anchors().names, estimates)
    with (
        create_editor_server(site, FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url, **get_viewport_options(PHONE)) as page,
    ):
        expect(page.locator(".estimate")).to_have_count(3)
        expect(page.locator(".anchor")).to_have_count(len(site.anchors) - 3)
        save_screenshot(page, "editor-estimates")
        page.get_by_role("button", name=f"Accept {accepted.name}").click()
        expect(page.locator(".estimate")).to_have_count(2)
        right, down = get_centre(page.locator(".estimate").first)
        page.mouse.move(right, down)
        page.mouse.down()
        page.mouse.move(right + 30, down, steps=3)
        page.mouse.up()
        expect(page.locator(".estimate")).to_have_count(1)
        page.get_by_role("button", name=f"Place {placed.name}").click()
        expect(page.locator(".anchor")).to_have_count(len(site.anchors))
    saved = load_site(site.path)
    assert saved.anchors[0].position == (2.0, 2.5, 0)
    assert saved.anchors[1].x > 7.5
    assert list(load_pending_estimates(saved)) == [corrected.name]


def test_placed_anchors_do_not_overlap(browser):
    names = ["desk", "hall", "window"]
    Path("site.toml").write_text(
        'radio = "ble"\n' + "".join(f'[[anchors]]\nname = "{name}"\nscanner = "{name}"\n' for name in names)
    )
    with (
        create_editor_server(load_site("."), FREE_PORT, compute_floor_forecast) as server,
        open_page(browser, server.url, **get_viewport_options(PHONE)) as page,
    ):
        expect(page.locator("#place-hint")).to_be_visible()
        expect(page.locator("#estimate-hint")).to_be_hidden()
        for anchor_count, name in enumerate(names, 1):
            page.get_by_role("button", name=f"Place {name}").click()
            expect(page.locator(".anchor")).to_have_count(anchor_count)
        save_screenshot(page, "editor-placed")
    positions_m = [anchor.position for anchor in load_site(".").anchors]
    assert min(itertools.starmap(math.dist, itertools.combinations(positions_m, 2))) > 0.5
