"""The host's `Tracker` and the tag's take the same input, and neither trusts a scan of one anchor."""

import json
import math
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from radiofix import RadiofixError, Tracker, locate, train
from radiofix.tracking import batch_tracking, float_tracker
from radiofix_codegen.generate import generate_program
from radiofix_codegen.runners import micropython
from support.buildings import Building, get_building, get_trained_model, replace_rssi

OTHER_READINGS = {"ap1": -70, "ap4": -75}
# Python expressions for ap0's reading, and the reading that each is equivalent to.
VALID_READINGS = {"5": 0, "21.0": 0, "-61.3": -61.5, "-127.5": -127.5}
VALID_READINGS |= dict.fromkeys(("None", "100", "127.0", "-200", "float('nan')", "float('-inf')"))
INVALID_READINGS = ["22", "61", "1e30", "10**400", "float('inf')", "'-61'", "True", "[-61]"]


def get_fields(fix):
    return [fix.x, fix.y, fix.radius, fix.status]


def run_on_micropython(program, **models):
    """Run `program` with each model in a directory of its keyword's name, and return the JSON lines it prints."""
    for name, model in models.items():
        generated = generate_program(model)
        Path(name).mkdir()
        Path(name, "model.bin").write_bytes(generated.table)
        Path(name, "kernel.py").write_text(generated.source)
    prelude = "import json\nfrom radiofix_node.tracker import Tracker\n"
    prelude += "def print_fix(fix): print(json.dumps([fix.x, fix.y, fix.radius, fix.status]))\n"
    environment = os.environ | {"MICROPYPATH": str(micropython.FIRMWARE_DIRECTORY.parent)}
    output = subprocess.check_output(
        [micropython.require_interpreter(), "-c", prelude + program], env=environment, text=True
    )
    return [json.loads(line) for line in output.splitlines()]


def test_both_trackers_accept_and_reject_the_same_readings(real_micropython):
    expressions = [*VALID_READINGS, *INVALID_READINGS]
    program = f"""
tracker = Tracker("flat")
for expression in {expressions}:
    try:
        print_fix(tracker.update(dict({OTHER_READINGS}, ap0=eval(expression))))
    except ValueError as error:
        print(json.dumps(str(error)))
"""
    on_tag = dict(zip(expressions, run_on_micropython(program, flat=get_trained_model()), strict=True))
    tracker = Tracker(get_trained_model())
    for expression, equivalent in VALID_READINGS.items():
        expected = get_fields(tracker.update(OTHER_READINGS | {"ap0": equivalent}))
        assert get_fields(tracker.update(OTHER_READINGS | {"ap0": eval(expression)})) == expected, expression
        assert on_tag[expression] == pytest.approx(expected), expression
    for expression in INVALID_READINGS:
        with pytest.raises(RadiofixError, match=r"readings\['ap0'\] is .* at most 21 dBm"):
            tracker.update(OTHER_READINGS | {"ap0": eval(expression)})
        assert "at most 21 dBm" in on_tag[expression]


def test_the_tags_tracker_accepts_any_elapsed_time(real_micropython):
    program = f"""
for elapsed_ms in (None, -1e30, 1e30, float("inf"), float("nan"), "1"):
    tracker = Tracker("flat")
    tracker.update({{"ap11": -50, "ap10": -60}})
    try:
        print_fix(tracker.update({OTHER_READINGS}, elapsed_ms))
    except ValueError as error:
        print(json.dumps(str(error)))
"""
    results, unfiltered = (
        run_on_micropython(program, flat=get_trained_model()),
        Tracker(get_trained_model()).update(OTHER_READINGS),
    )
    assert results[0] == results[1] == pytest.approx(get_fields(unfiltered))
    assert results[2] == results[3]
    assert all(message.startswith("elapsed_ms is") for message in results[4:])


def test_each_tracker_on_a_tag_runs_its_own_model(real_micropython):
    models = {"first": get_trained_model(), "second": get_trained_model("flat", "grnn")}
    program = (
        f"for tracker in [Tracker(name) for name in {[*models, 'first']}]: print_fix(tracker.update({OTHER_READINGS}))"
    )
    expected = [get_fields(Tracker(model).update(OTHER_READINGS)) for model in [*models.values(), get_trained_model()]]
    for actual_fields, expected_fields in zip(run_on_micropython(program, **models), expected, strict=True):
        assert actual_fields == pytest.approx(expected_fields)


@pytest.mark.parametrize(("value", "equivalent"), [(pd.NA, None), (np.float32(-61.5), -61.5), (np.int8(-61), -61)])
def test_numpy_and_pandas_scalars_are_readings(value, equivalent):
    tracker = Tracker(get_trained_model())
    expected = get_fields(tracker.update(OTHER_READINGS | {"ap0": equivalent}))
    assert get_fields(tracker.update(pd.Series(OTHER_READINGS | {"ap0": value}, dtype=object))) == expected


@pytest.mark.parametrize(
    ("readings", "t"),
    [*(({"ap11": -40}, t) for t in (1e308, -1e308, 10**400, math.nan, math.inf, "1")), ({"ap11": -40, "ap0": 61}, 9)],
    ids=lambda value: str(value)[:24],
)
def test_a_rejected_update_leaves_the_tracker_unchanged(readings, t):
    tracker, reference = Tracker(get_trained_model()), Tracker(get_trained_model())
    for instance in (tracker, reference):
        instance.update(OTHER_READINGS, 0)
    with pytest.raises(RadiofixError, match="expected"):
        tracker.update(readings, t)
    assert get_fields(tracker.update(OTHER_READINGS, 1)) == get_fields(reference.update(OTHER_READINGS, 1))


@pytest.mark.parametrize(
    ("kind", "method"), [("flat", "auto"), ("campus", "auto"), ("flat", "grnn"), ("flat", "rbfn"), ("flat", "knn")]
)
def test_a_track_that_is_left_with_one_anchor_is_doubtful_and_keeps_its_zone(kind, method):
    model, walk = get_trained_model(kind, method), get_building(kind).simulate_walk(40)
    rssi_dbm = walk.get_rssi_dbm(model.anchors).copy()
    outage = slice(20, 34)
    rssi_dbm[outage, np.arange(len(model.anchors)) != np.nanargmax(rssi_dbm[20])] = np.nan
    scans = replace_rssi(replace(walk, anchors=model.anchors), rssi_dbm)
    fixes = locate(model, scans)
    assert set(fixes.status[outage]) - {"coasting", "unknown"} == {"doubtful"}
    assert (fixes.status[:20] == "ok").mean() > 0.8
    assert fixes.status.iloc[-1] == "ok"
    if model.rooms:
        assert set(fixes.zone[outage].dropna()) <= {fixes.zone[19]}
    batch = batch_tracking.build_batch(model, scans, True)[1]
    float_statuses = float_tracker.track_batch(model, batch.rssi_dbm, batch.elapsed_ms)[outage, -1]
    assert float_statuses.tolist() == batch_tracking.compute_results(model, batch, "host")[outage, -1].tolist()


@pytest.mark.parametrize("method", ["auto", "grnn"])
def test_one_anchor_is_enough_where_no_other_is_in_range(method):
    sparse_building = Building(anchors=4, size_m=(60, 60), step_m=5, gain_db=-28)
    model, walk = (
        train(sparse_building.simulate_survey(), sparse_building.anchors, method),
        sparse_building.simulate_walk(400),
    )
    is_single_anchor = np.isfinite(walk.rssi_dbm).sum(axis=1) == 1
    assert is_single_anchor.mean() > 0.2
    assert (locate(model, walk).status[is_single_anchor] == "ok").mean() > 0.8


def test_locate_downloads_no_interpreter(monkeypatch):
    monkeypatch.setattr(batch_tracking, "_MIN_MICROPYTHON_WORKLOAD", 0)
    monkeypatch.setattr(micropython, "_is_supported", lambda _: False)
    monkeypatch.setattr(micropython, "_get_cache_prefix", lambda: Path("empty cache"))
    monkeypatch.setattr(micropython, "_install_interpreter", lambda _: pytest.fail("downloaded an interpreter"))
    for name in ("find_or_install_interpreter", "find_installed_interpreter"):
        monkeypatch.setattr(micropython, name, getattr(micropython, name).__wrapped__)
    assert len(locate(get_trained_model(), get_building().simulate_walk(5))) == 5
