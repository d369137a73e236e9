"""The evaluation report, in Chromium."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from radiofix import save_model, train
from radiofix.evaluation import plots
from radiofix.evaluation.weak_areas import find_weak_areas
from support.browser import DESKTOP, PHONE, get_viewport_options, open_page
from support.buildings import get_building, get_trained_model
from support.commands import run_command


def test_the_report_is_self_contained_and_keeps_names_as_text(browser):
    names = ("<script>$a$", *get_building().anchors.names[1:])
    save_model(
        train(replace(get_building().simulate_survey(), anchors=names), replace(get_building().anchors, names=names)),
        "m.model",
    )
    replace(get_building().simulate_walk(), anchors=names).to_frame().to_csv("walk.csv", index=False)
    metrics = json.loads(run_command("evaluate", "m.model", "walk.csv", "--json", "--report", "report.html"))
    with open_page(browser, Path("report.html").resolve().as_uri()) as page:
        for text in (f"{metrics['mean_m']:.2f} m", "kNN", "multilateration", "<script>$a$", "Where to survey next"):
            expect(page.locator("body")).to_contain_text(text)
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 6


def test_the_report_names_floors_and_is_legible_on_a_phone(browser, monkeypatch):
    save_model(replace(get_trained_model("house"), floor_names=((0, "Ground floor"), (1, "Loft"))), "m.model")
    positions = [(x, y, floor) for floor in (0, 1) for y in range(1, 10, 2) for x in range(1, 14)]
    get_building("house").simulate_scans(positions, interval_s=1.0).to_frame().to_csv("walk.csv", index=False)
    encode_figure, widths_in = plots.encode_figure, {}

    def record_width(figure, dpi):
        widths_in[int(figure.get_figwidth() * dpi)] = figure.get_figwidth()
        return encode_figure(figure, dpi=dpi)

    monkeypatch.setattr(plots, "encode_figure", record_width)
    run_command("evaluate", "m.model", "walk.csv", "--report", "report.html")
    for size in (PHONE, DESKTOP):
        with open_page(browser, Path("report.html").resolve().as_uri(), **get_viewport_options(size)) as page:
            expect(page.locator("h2:text('By floor') + table td:first-child")).to_have_text(["Ground floor", "Loft"])
            floor_cells = page.locator("h2:text('Where to survey next') + p + table td.name").all_inner_texts()
            assert floor_cells
            assert set(floor_cells) <= {"Ground floor", "Loft"}
            assert page.evaluate("document.documentElement.scrollWidth") == size[0]
            for natural_px, shown_px in page.evaluate("[...document.images].map((i) => [i.naturalWidth, i.width])"):
                assert 9 / 72 * shown_px / widths_in[natural_px] >= 11  # the height of 9 pt text, in CSS pixels
            if directory := os.environ.get("SCREENSHOT_DIRECTORY"):
                page.screenshot(path=f"{directory}/report-{size[0]}.png", full_page=True)


@pytest.mark.parametrize("spacing_m", [0.5, 2.0])
@pytest.mark.parametrize("worst_error_m", [6.0, 30.0])
def test_a_large_bad_area_does_not_hide_the_second_worst(spacing_m, worst_error_m):
    x, y = np.mgrid[0:40:spacing_m, 0:20:spacing_m].reshape(2, -1).repeat(5, axis=1)
    is_in_second = np.hypot(x - 32, y - 10) < 3
    mean_errors_m = np.select([x < 14, is_in_second], [worst_error_m, 3.0], 1.0)
    errors_m = mean_errors_m * np.random.default_rng(0).uniform(0.7, 1.3, len(x))
    errors_m[::50] = np.nan
    first, second, *others = find_weak_areas(np.c_[x, y, 0 * x], errors_m)
    assert first.x < 14
    assert np.hypot(second.x - 32, second.y - 10) < 3
    assert all(area.error_m < 1.5 for area in others)


@pytest.mark.parametrize("errors_m", [[], [np.nan], [1.0], [1.0, 2.0]])
def test_one_position_has_no_weak_area(errors_m):
    assert find_weak_areas(np.zeros((len(errors_m), 3)), np.array(errors_m)) == []
