"""The anchor planner and `radiofix plan`."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from scipy.stats import spearmanr

from radiofix import evaluate, train
from radiofix.simulator import building_model, planner, scenarios
from radiofix.simulator.anchor_placement import suggest_layout
from radiofix.simulator.network_forecast import NetworkForecast
from radiofix.site import Anchor, Site, load_site
from support.buildings import Building
from support.commands import get_error_message, run_command
from support.sites import make_site


def measure_tracking_error_m(site):
    errors_m = []
    for seed in (0, 1):
        building = Building(gain_db=0)
        building.site, building.world, building.anchors = (
            site,
            building_model.BuildingModel(site, seed),
            site.get_measured_anchors(),
        )
        errors_m.append(
            evaluate(train(building.simulate_survey(), building.anchors), building.simulate_walk(500))["mean_m"]
        )
    return np.mean(errors_m)


def test_the_suggestion_beats_random_layouts_and_the_forecast_ranks_them():
    site, rng = scenarios.create_office_site(), np.random.default_rng(0)
    layouts = [suggest_layout(site, 5)]
    for extent_fraction in np.linspace(0.3, 1, 10):
        positions = rng.uniform(0, extent_fraction, (5, 2)) * (24, 14)
        layouts.append(
            site.model_copy(update={"anchors": [Anchor(name=f"a{i}", x=x, y=y) for i, (x, y) in enumerate(positions)]})
        )
    forecast = planner.ErrorForecast(site)
    predicted_m = [forecast.predict_errors_m(layout).mean() for layout in layouts]
    tracked_m = list(map(measure_tracking_error_m, layouts))
    assert tracked_m[0] < 0.9 * np.median(tracked_m[-4:])  # those that spread over most of the floor
    assert spearmanr(predicted_m, tracked_m).statistic > 0.7


def test_plan_suggests_positions_inside_the_site():
    make_site()
    metrics = json.loads(run_command("plan", "site.toml", "--anchors", 7, "--json"))
    assert metrics["suggested_error_m"] < metrics["expected_error_m"]
    assert [0 < anchor["x"] < 12 and 0 < anchor["y"] < 8 for anchor in metrics["suggested"]] == [True] * 7


def test_a_saved_layout_imports_with_the_sites_own_anchors_and_overwrites_nothing():
    original = make_site()
    original_text = original.path.read_text()
    arguments = ("plan", "--anchors", 30, "--save", "layout.csv", "--json")
    metrics = json.loads(run_command(*arguments))
    assert original.path.read_text() == original_text
    saved_text = Path("layout.csv").read_text()
    assert "exists already" in get_error_message(*arguments)
    assert Path("layout.csv").read_text() == saved_text
    run_command("layout", "import", "--replace", "layout.csv")
    site = load_site(".")
    assert len({anchor.position for anchor in site.anchors}) == 30
    assert original.numbered_anchors.items() <= site.numbered_anchors.items()
    assert [anchor.name for anchor in site.gateways] == metrics["suggested_gateways"]


def test_a_large_layout_avoids_racks_and_shares_anchors_by_area():
    rack = [(10, 5), (90, 5), (90, 15), (10, 15)]
    zones = [
        {"name": "hall", "polygon": [(0, 0), (100, 0), (100, 50), (0, 50)]},
        {"name": "mezzanine", "floor": 1, "polygon": [(0, 0), (20, 0), (20, 50), (0, 50)]},
    ]
    site = Site(anchors=[Anchor(name="a", number=1, x=0, y=0, height_m=6)], zones=zones, racks=[{"polygon": rack}])
    anchors = suggest_layout(site, 52).anchors
    assert sum(anchor.floor for anchor in anchors) == pytest.approx(10, abs=1)
    hall_m = [(anchor.x, anchor.y) for anchor in anchors if not anchor.floor]
    assert not shapely.contains_xy(shapely.Polygon(rack), hall_m).any()
    assert {anchor.height_m for anchor in anchors} == {6}


def test_the_network_forecast_finds_long_routes_and_a_better_gateway():
    anchors = [Anchor(name=f"a{index}", number=index + 1, x=20 * index, y=0) for index in range(9)]
    forecast = NetworkForecast(Site(anchors=anchors), fix_rate_per_s=1)
    at_end = forecast.evaluate_gateways(["a0"])
    assert (at_end.max_hop_count, at_end.unreachable_anchors) == (8, ["a7", "a8"])
    assert "a7" in at_end.describe_problems()[0]
    suggested = forecast.suggest_gateways(1)
    assert (suggested.gateways, suggested.max_hop_count, suggested.describe_problems()) == (["a4"], 4, [])
    assert suggested.gateway_fixes_per_s == pytest.approx(1)


@pytest.mark.parametrize(("mode", "fix_rate_per_s", "simulated"), [("ping", 60, 0.46), ("beacon", 150, 0.26)])
def test_the_forecast_utilization_is_near_the_virtual_sites(mode, fix_rate_per_s, simulated):
    site = scenarios.create_office_site().model_copy(update={"mode": mode})
    report = NetworkForecast(site, fix_rate_per_s).evaluate_gateways([site.anchors[0].name])
    assert report.channel_utilization == pytest.approx(simulated, rel=0.25)  # from `benchmarks/network.py capacity`


def test_plan_reports_too_many_tags():
    make_site()
    assert json.loads(run_command("plan", "--tags", 10, "--json"))["problems"] == []
    assert "channel utilization" in json.loads(run_command("plan", "--tags", 1000, "--json"))["problems"][-1]
