"""The estimate's spread and its independence of the model, and the app's phase in the estimate and the meter."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import radiofix
from radiofix import RadiofixError
from radiofix.energy.analysis import CaptureAnalysis
from radiofix.energy.battery_model import ExtraLoad
from radiofix.energy.measure import record_meter_node
from radiofix.simulator import scenarios
from radiofix.simulator.battery_estimate import Usage, estimate_battery_life
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site.boards import load_board
from support.buildings import get_trained_model
from support.commands import run_command

SUPPLY = load_board("esp32c3").supply["chip"]
USAGE = Usage("esp32c3", "espnow", 1, 1000, anchors=3, supply="chip")
APP = b"import time, radiofix_node\nfor fix in radiofix_node.start():\n    time.sleep_ms(300)\n"


def get_phases(metrics):
    return {row["phase"]: row for row in metrics["phases"]}


def test_models_share_the_radio_draws_so_charge_follows_instructions(real_micropython):
    estimates = []
    for method in ("rbfn", "grnn"):
        radiofix.save_model(get_trained_model("flat", method), f"{method}.model")
        options = "--board", "esp32c3", "--radio", "espnow", "--interval", 0.5, "--battery-mah", 1000, "--anchors", 3
        estimates.append(
            json.loads(run_command("energy", "estimate", *options, "--model", f"{method}.model", "--json"))
        )
    cheap, costly = sorted(estimates, key=lambda metrics: metrics["instructions_per_fix"])
    assert get_phases(cheap)["radio"] == get_phases(costly)["radio"]
    assert cheap["charge_per_fix_c"] < costly["charge_per_fix_c"]
    assert 0 < cheap["charge_per_fix_margin_c"] < cheap["charge_per_fix_std_c"]
    assert cheap["battery_days_low"] < cheap["battery_days"] < cheap["battery_days_high"]


def test_the_estimate_counts_the_app_and_the_extra_loads(real_micropython):
    metrics = estimate_battery_life(replace(USAGE, app_ms=300, load_ma=2, app_load_ma=5))
    rows = get_phases(metrics)
    assert rows["app"]["charge_c"] == pytest.approx(0.3 * (SUPPLY.awake_ma + 5) / 1000, rel=0.01)
    assert rows["extra load"]["charge_c"] == pytest.approx(0.002)
    assert metrics["mean_current_a"] == pytest.approx(sum(row["charge_c"] for row in rows.values()))


def test_an_app_that_never_sleeps_is_awake_for_the_whole_interval(real_micropython):
    app = b"import time, radiofix_node\ntag = radiofix_node.start()\nwhile 1:\n    tag.fix()\n    time.sleep(0.5)\n"
    metrics = estimate_battery_life(replace(USAGE, app=app, interval_s=60))
    assert metrics["sleep"] == "none"
    assert metrics["mean_current_a"] > SUPPLY.awake_ma / 1000


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"app": b"import bme280\n"}, "app stopped.*bme280"),
        ({"app": APP, "app_ms": 5}, "only one of"),
        ({"app_load_ma": 1}, "give --app or --app-ms"),
        ({"app_ms": 5, "sleep": "deep"}, "never uses deep sleep"),
    ],
)
def test_an_app_that_cannot_be_modelled_is_rejected(changes, cause, real_micropython):
    with pytest.raises(RadiofixError, match=cause):
        estimate_battery_life(replace(USAGE, **changes))


def test_the_simulated_meter_measures_the_app_that_the_tag_runs(real_micropython):
    site = scenarios.create_office_site(3, interval_s=1, still_interval_s=1, phase_pins=True, supply="chip")
    with VirtualSite(site, scenarios.KEY, is_static=True) as virtual:
        virtual.add_anchors()
        virtual.add_node("tag1", "tag", (5, 5, 0), app=APP)
        virtual.add_meter("tag1", ExtraLoad(constant_ma=2, app_ma=5))
        virtual.sleep(scenarios.STARTUP_S)
        virtual.boards["meter"].output.clear()  # the first fix also loads modules
        record_meter_node(virtual.get_port_url("meter"), Path("capture.csv"), 3, 0.1)
    metrics = CaptureAnalysis(Path("capture.csv"), None).compute_metrics()
    app = get_phases(metrics)["app"]
    assert app["time_s"] == pytest.approx(0.3, abs=0.01)
    assert app["charge_c"] == pytest.approx(0.3 * (SUPPLY.awake_ma + 7) / 1000, rel=0.05)
    assert metrics["sleep_current_a"] == pytest.approx((SUPPLY.light_sleep_ma + 2) / 1000, rel=0.05)
