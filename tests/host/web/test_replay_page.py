"""Replay and the history panel, in Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from radiofix import save_model
from radiofix.log.fix_log import FixLog
from radiofix.monitor import replay
from radiofix.monitor.history import History
from radiofix.simulator import building_model, scenarios
from radiofix.web.server import MapServer
from support.browser import FREE_PORT, VIEWPORT_SIZES, get_viewport_options, open_page, save_screenshot
from support.buildings import get_building, get_trained_model
from support.commands import run_command
from support.fixes import make_fix


def test_a_log_plays_and_can_be_recomputed(browser):
    walk = get_building().simulate_walk(100)
    site = get_building().site
    with FixLog(Path("fixes.db")) as log:
        for t, rssi_dbm in zip(walk.time_s.tolist(), walk.rssi_dbm.tolist(), strict=True):
            scan = {name: dbm for name, dbm in zip(walk.anchors, rssi_dbm, strict=True) if dbm < 0}
            log.add_fix(make_fix(t, t / 10, 1, tag="=1+1", scan=scan))
        log.commit()
        with MapServer(site, FREE_PORT, "replay") as server:
            server.state_provider = lambda time_s: replay.get_state(History(log, site), time_s)
            with open_page(browser, server.url) as page:
                expect(page.locator("#tags")).to_contain_text("10.0, 1.0")  # the newest moment
                page.locator("#step-back").click()
                expect(page.locator("#tags")).to_contain_text("4.0, 1.0")
                page.locator("#time").fill("49")
                expect(page.locator("#tags")).to_contain_text("5.0, 1.0")
                page.locator("#speed").select_option("100")
                page.locator("#play").click()
                expect(page.locator("#tags")).to_contain_text("10.0, 1.0")
    save_model(get_trained_model(), "new.model")
    with FixLog(Path("fixes.db")) as log, FixLog(Path("recomputed.db")) as recomputed_log:
        replay.copy_into(recomputed_log, replay.recompute_fixes(log, get_trained_model()))
        assert replay.get_state(History(recomputed_log, site), 100)["tags"][0]["x"] == pytest.approx(
            walk.xyz_m[-1, 0], abs=2
        )
    _, tag, x, y, *_ = run_command("replay", "fixes.db", "--model", "new.model", "--csv").splitlines()[-1].split(",")
    assert tag == " =1+1"
    assert (float(x), float(y)) == pytest.approx(walk.xyz_m[-1, :2], abs=2)


@VIEWPORT_SIZES
def test_history_shows_the_rooms_that_were_visited(browser, size):
    site = scenarios.create_office_site()
    trajectory = building_model.generate_trajectory(site, 1)
    with FixLog(Path("fixes.db")) as log:
        for t in range(600):
            log.add_fix(make_fix(1.8e9 + t, *trajectory(min(t, 300))[:2]))
        log.add_fix(make_fix(1.8e9 + 10, 3, 3, tag="gone"))
        log.commit()
        history = History(log, site)
        server = MapServer(site, FREE_PORT, "replay")
        server.state_provider, server.history = lambda time_s: replay.get_state(history, time_s), history
        with server, open_page(browser, server.url, timezone_id="UTC", **get_viewport_options(size)) as page:
            expect(page.locator("#tags li").first).to_contain_text("goneawayOffice · 3.0, 3.0")
            expect(page.locator("#events li").first).to_contain_text(re.compile(r"[4-6] min( \d+ s)? ago"))
            page.locator("#history-tag").select_option(label="tag1")
            expect(page.locator("#visits li")).to_have_count(len(history.get_visits([1001])))
            with page.expect_download() as download:
                page.locator("#csv").click()
            assert Path(download.value.path()).read_text().startswith("tag,zone,from,to,seconds\ntag1,")
            page.locator("#clock").fill("2027-01-15T08:00:12")
            expect(page.locator("#tags li").first).to_contain_text("goneok")
            assert page.locator("#map").bounding_box()["y"] + page.locator("#map").bounding_box()["height"] <= (
                page.locator("#player").bounding_box()["y"] + 1
            )
            save_screenshot(page, "history")
