"""The pages of the survey and the guided walk, in Chromium. Each test sets the tag's position."""

import json
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from radiofix import load_model
from radiofix.survey.labels import Point
from radiofix.survey.survey_file import SurveyFile
from radiofix.survey.surveyor import Surveyor
from radiofix.training.unsupervised.log_scans import read_scans_and_links
from radiofix.web import server as server_module
from radiofix.web.survey_routes import SurveyPage, WalkPage
from support.browser import (
    FREE_PORT,
    MARKUP,
    PHONE,
    VIEWPORT_SIZES,
    get_centre,
    get_http_status,
    get_viewport_options,
    is_in_viewport,
    open_page,
    save_screenshot,
)
from support.commands import invoke_command
from support.sites import make_site, start_virtual_site
from support.surveys import FakeSession, make_two_floor_site, read_max_label_error_m

PATH = Path("survey.csv")
POINTS = [Point(3.0, 1.0, 0), Point(7.0, 1.0, 0), Point(3.0, 3.0, 1)]
SCAN_COUNT = 8


def make_survey_page(by_room=False, position=POINTS[0]):
    site = make_two_floor_site()
    site.anchors[2].floor = 1
    file = SurveyFile(PATH, site, by_room=by_room)
    surveyor = Surveyor(FakeSession(site, position), file, [] if by_room else POINTS, SCAN_COUNT, None)
    return surveyor, SurveyPage(surveyor, FREE_PORT)


@contextmanager
def open_survey(browser, size=PHONE, by_room=False):
    """Yield the browser's page and the surveyor, which runs on a thread at about eight times real speed."""
    surveyor, survey_page = make_survey_page(by_room)
    stop_event = threading.Event()

    def run_survey():
        while not stop_event.wait(0.03):
            survey_page.step()

    with survey_page, open_page(browser, survey_page.server.url, **get_viewport_options(size)) as page:
        (thread := threading.Thread(target=run_survey)).start()
        try:
            expect(page.locator("#link")).to_have_text("live")
            yield page, surveyor
        finally:
            stop_event.set()
            thread.join()


def tap_anchor(page, surveyor, floor):
    """Tap the first anchor of `floor`, carry the tag there, and return that point."""
    anchor = next(anchor for anchor in surveyor.session.site.anchors if anchor.floor == floor)
    page.mouse.click(*get_centre(page.locator(".anchor").first))
    expect(page.locator("#advice")).to_contain_text("You stand at")
    surveyor.session.position = anchor.position
    return anchor.position


def click_and_expect(page, button, message):
    page.locator(button).click()
    expect(page.locator("#message")).to_contain_text(message)


@VIEWPORT_SIZES
def test_a_tapped_point_persists_after_a_timeout_and_a_cancellation(browser, size):
    with open_survey(browser, size) as (page, surveyor):
        session = surveyor.session
        expect(page.locator("#advice")).to_contain_text("0 done, 3 to go. Go to x 3.0 m, y 1.0 m, Ground")
        point = tap_anchor(page, surveyor, 0)
        session.position = None
        page.locator("#record").click()
        expect(page.locator("#survey-error")).to_contain_text("The tag stopped reporting")
        expect(page.locator("#link")).to_have_text("no tag")
        expect(page.locator("#rssi-list li")).to_have_count(0)
        assert all(is_in_viewport(page.locator(selector), size) for selector in ("#record", "#undo", "#survey-error"))
        save_screenshot(page, "survey-timeout")
        session.is_paused = True
        page.locator("#record").click()
        click_and_expect(page, "#cancel", "Cancelled the recording")
        session.position, session.is_paused = point, False
        click_and_expect(page, "#record", "Recorded")
        expect(page.locator("#advice")).to_contain_text("1 done, 3 to go. Go to x 3.0 m")
        expect(page.locator("#rssi-list li")).to_have_count(3)
        expect(page.locator("#undo")).to_be_enabled()
        assert is_in_viewport(page.locator("#rssi-list li").last, size)
        save_screenshot(page, "survey")
    assert surveyor.file.scan_counts.total() == SCAN_COUNT
    assert read_max_label_error_m(PATH) < 0.15


def test_the_floor_and_the_point_persist_after_a_reload(browser):
    with open_survey(browser) as (page, surveyor):
        page.get_by_role("button", name="Loft").click()
        expect(page.locator("#advice")).to_contain_text("Go to x 3.0 m, y 3.0 m, Loft")
        tap_anchor(page, surveyor, 1)
        page.reload()
        click_and_expect(page, "#record", "Loft")
    assert read_max_label_error_m(PATH) < 0.15


def test_a_double_tap_is_one_named_action(browser):
    with open_survey(browser) as (page, surveyor):
        click_and_expect(page, "#record", "Recorded (3, 1)")
        tap_anchor(page, surveyor, 0)
        page.locator("#record").dblclick()
        expect(page.locator("#advice")).to_contain_text("2 done")
        original = PATH.read_bytes()
        tap_anchor(page, surveyor, 0)
        click_and_expect(page, "#delete", "Deleted")
        expect(page.locator("#undo")).to_contain_text("Undo deletion of")
        page.locator("#undo").dblclick(delay=100)
        expect(page.locator("#message")).to_contain_text("Undid the deletion of")
        surveyor.session.is_paused = True
        page.locator("#record").click()
        page.locator("#cancel").dblclick(delay=100)
        expect(page.locator("#message")).to_contain_text("Cancelled")
        expect(page.locator("#redo")).to_be_enabled()
        assert PATH.read_bytes() == original
        click_and_expect(page, "#redo", "Redid the deletion of")
    assert surveyor.file.scan_counts == {POINTS[0]: SCAN_COUNT}


@VIEWPORT_SIZES
def test_rooms_are_recorded_and_undone(browser, size):
    with open_survey(browser, size, by_room=True) as (page, surveyor):
        for name, label in (("office", "Office"), (MARKUP, MARKUP), ("-1 Cellar", "-1 Cellar")):
            page.locator("#room-name").fill(name)
            click_and_expect(page, "#record-room", f"Recorded {label}")
        expect(page.get_by_role("button", name="Office ✓")).to_be_enabled()
        page.evaluate("document.querySelector('aside').scrollTo(0, 0)")
        assert all(is_in_viewport(page.locator(selector), size) for selector in ("#cancel", "#undo", "#message"))
        save_screenshot(page, "rooms")
        click_and_expect(page, "#undo", "Undid the recording of -1 Cellar")
        click_and_expect(page, "#rooms button:has-text('Office ✓')", "Recorded Office")
        expect(page.locator("img")).to_have_count(0)
    assert surveyor.file.scan_counts == {("Office", 0): 2 * SCAN_COUNT, (MARKUP, 0): SCAN_COUNT}


def test_readings_and_buttons_expire_without_the_server(browser, monkeypatch):
    monkeypatch.setattr(server_module, "_is_loopback", lambda _: False)  # so that the page needs its token
    _, survey_page = make_survey_page()
    page = browser.new_page()
    with survey_page:
        page.goto(survey_page.server.url)
        expect(page.locator("#name")).not_to_be_empty()
        survey_page.step()
        expect(page.locator("#rssi-list li")).to_have_count(3)
    expect(page.locator("#link")).to_have_text("no connection")
    expect(page.locator("#rssi-list li")).to_have_count(0)
    expect(page.locator("#record")).to_be_disabled()
    page.close()


def post_command(survey_page, step_count=1, **fields):
    body = json.dumps({"request_id": "1", "published_s": time.time()} | fields).encode()
    status = get_http_status(survey_page.server.url + "survey", body, Content_Type="application/json")
    for _ in range(step_count):
        survey_page.step()
    return status


def test_a_repeated_or_late_request_changes_nothing():
    surveyor, survey_page = make_survey_page()
    with survey_page:
        post_command(survey_page, 20, action="record", point=POINTS[0])
        original = PATH.read_bytes()
        surveyor.session.position = POINTS[1]
        assert post_command(survey_page, 20, action="record", point=POINTS[0]) == 204
        post_command(survey_page, 20, action="record", point=POINTS[0], request_id="2", published_s=time.time() - 60)
        assert "arrived late" in surveyor.error_message
        post_command(survey_page, action="cancel", request_id="3", target_id="1")
        assert "already saved" in surveyor.error_message
        post_command(survey_page, action="undo", request_id="4", target_id="another operation")
    assert surveyor.file.scan_counts == {POINTS[0]: SCAN_COUNT}
    assert PATH.read_bytes() == original


def test_an_invalid_command_is_rejected():
    surveyor, survey_page = make_survey_page()
    with survey_page:
        for point in (None, [float("nan"), 1, 0], [1e12, 1, 0], [1, 1, 7], [1, 1], "here"):
            assert post_command(survey_page, action="record", point=point) == 400
        assert post_command(survey_page, action="finish") == 400
        body = json.dumps({"action": "record", "request_id": "1", "point": POINTS[0]}).encode()
        url = survey_page.server.url + "survey"
        assert get_http_status(url, body, Content_Type="text/plain") == 400
        assert get_http_status(url, body, Content_Type="application/json", Origin="null") == 403
    assert surveyor.recording is None


@pytest.mark.parametrize(("size", "is_successful"), [((1200, 800), True), (PHONE, False)], ids=["saved", "failed"])
def test_a_walk_shows_a_tag_timeout_and_its_outcome(browser, real_micropython, monkeypatch, size, is_successful):
    site = make_site()
    page = browser.new_page(**get_viewport_options(size))
    show_progress = WalkPage.show_progress
    walking_states = []

    def follow_walk(virtual):
        """Advance the walk at each `yield`."""
        walk_page = yield
        page.goto(walk_page.server.url)
        while virtual.time() < 25 or not walk_page.server.state["survey"]["readings"]:
            yield
        expect(page.locator("#rssi-list li")).not_to_have_count(0)
        expect(page.locator("#advice")).to_contain_text("of the site")
        walking_states.append(page.evaluate("fetch('state').then((response) => response.json())"))
        for anchor_index, waypoint_count in ((0, 1), (1, 2), (None, 1)):
            page.wait_for_timeout(900)  # the page ignores a double tap
            with page.expect_response("**/survey"):
                if anchor_index is None:
                    page.locator("#undo-waypoint").click()
                else:
                    page.mouse.click(*get_centre(page.locator(".anchor").nth(anchor_index)))
            yield
            yield
            expect(page.locator("#undo-waypoint")).to_have_text(f"Undo tap {waypoint_count}")
        assert is_in_viewport(page.locator("#undo-waypoint"), size)
        save_screenshot(page, "walk")
        virtual.boards["tag1"].set_position((900, 900, 0))
        for _ in range(36):
            yield
        expect(page.locator("#survey-error")).to_have_text("The tag 'tag1' is not reporting.")
        expect(page.locator("#link")).to_have_text(re.compile("no tag|no updates"))
        expect(page.locator("#rssi-list li")).to_have_count(0)
        save_screenshot(page, "walk-timeout")
        if not is_successful:
            Path("walk.model").mkdir()
        with page.expect_response("**/survey"):
            page.locator("#finish").click()
        yield
        yield

    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, port):
        next(script := follow_walk(virtual))
        monkeypatch.setattr(
            WalkPage, "show_progress", lambda self, fixes: (show_progress(self, fixes), script.send(self))
        )
        result = invoke_command("learn", "--port", port, "--listen", FREE_PORT, "-o", "walk.model")
    page.wait_for_event("requestfailed")  # the page has found the server gone
    expect(page.locator("#link")).to_have_text("finished" if is_successful else "no model")
    expect(page.locator("#finish")).to_be_hidden()
    save_screenshot(page, "walk-outcome")
    assert result.exit_code == (0 if is_successful else 1)
    [log_path] = Path().rglob("fixes.db")
    waypoints = read_scans_and_links(log_path, site.get_measured_anchors())[0].waypoints
    assert list(waypoints[waypoints[:, 2] == 0].ravel()) == pytest.approx(site.anchors[0].position, abs=0.2)
    if is_successful:
        expect(page.locator("#advice")).to_contain_text(f"{load_model('walk.model').calibration.error_m:.2f} m")
    else:
        expect(page.locator("#survey-error")).to_contain_text("No model was saved: walk.model")
    page.route("**/state*", lambda route: route.fulfill(json=walking_states[0]))  # as if the walk were resumed
    expect(page.locator("#finish")).to_be_visible()
    page.close()


def test_a_reserved_room_name_gives_an_error_message_and_no_recording():
    surveyor, survey_page = make_survey_page(by_room=True)
    with survey_page:
        post_command(survey_page, action="record", room=["away", 0])
    assert "is reserved" in surveyor.error_message
    assert surveyor.recording is None
