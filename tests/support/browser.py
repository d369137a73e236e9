"""Helpers for the tests that drive the pages in Chromium."""

import os
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from radiofix.monitor.site_state import SiteState

MARKUP = '<img src=x onerror="document.title=1">/+#'
FREE_PORT = "127.0.0.1:0"
DESKTOP, PHONE = (1200, 800), (390, 720)
VIEWPORT_SIZES = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])


@contextmanager
def open_page(browser, url, allow_failed_requests=False, **options):
    """Yield a page at `url`. Fail on a script error, a console error or a request to another host."""
    page = browser.new_page(**options)
    errors = []

    def check_console_message(message):
        if message.type == "error" and not (allow_failed_requests and "Failed to load resource" in message.text):
            errors.append(message.text)

    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", check_console_message)
    page.on("request", lambda request: request.url.startswith((url[:16], "data:")) or errors.append(request.url))
    try:
        page.goto(url)
        yield page
    finally:
        page.close()
    assert not errors, errors[0]


def make_state(site, fixes):
    """Return the live map's state 3 s after the last of `fixes`, with anchor a1 dead."""
    site_state = SiteState(site)
    site_state.add_fixes(fixes)
    return site_state.get_snapshot(fixes[-1].t + 3, fixes[-1].t + 3, {"a1": "dead", "a2": "ok"}, True)


def get_centre(locator):
    """Return the centre of an element, in CSS pixels from the viewport's top left corner."""
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def get_viewport_options(size):
    """Return Playwright's page options for a viewport of `size`, a width and a height in CSS pixels."""
    width, height = size
    return {"viewport": {"width": width, "height": height}}


def is_in_viewport(locator, size):
    """Return whether an element is entirely inside a viewport of `size`."""
    width, height = size
    box = locator.bounding_box()
    return min(box["x"], box["y"]) >= 0 and box["y"] + box["height"] <= height and box["x"] + box["width"] <= width


def save_screenshot(page, name):
    """Save a screenshot for visual review, if the environment variable SCREENSHOT_DIRECTORY names a directory."""
    if directory := os.environ.get("SCREENSHOT_DIRECTORY"):
        page.screenshot(path=f"{directory}/{name}-{page.viewport_size['width']}.png")


def get_http_status(url, data=None, **headers):
    """Return the status of a GET, or of a POST of `data`. An underscore in a header's name stands for a hyphen."""
    request = urllib.request.Request(url, data, {name.replace("_", "-"): value for name, value in headers.items()})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code
