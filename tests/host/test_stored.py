"""Files that released versions wrote open whole. stored/README.md describes them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import radiofix
from radiofix.energy.analysis import CaptureAnalysis
from radiofix.io.model_file import describe_model_file
from radiofix.log.fix_log import FixLog
from radiofix.site import load_site
from radiofix.site.model_history import ModelHistory
from radiofix.site.node_registry import NodeRegistry
from radiofix.survey.survey_file import SurveyFile

STORED_DIRECTORY = Path(__file__).with_name("stored")
FORMAT_2_MODELS = json.loads((STORED_DIRECTORY / "2/expected/models.json").read_text())


@pytest.fixture
def format_2_site():
    shutil.copytree(STORED_DIRECTORY / "2", ".", dirs_exist_ok=True)
    return load_site(".")


def read_expected(name):
    return pd.read_csv(f"expected/{name}.csv.xz")


def test_format_1_opens():
    shutil.copytree(STORED_DIRECTORY / "1", ".", dirs_exist_ok=True)
    trajectory = radiofix.read_survey("walk.csv")
    errors_m = {path.stem: radiofix.evaluate(path, trajectory, False)["mean_m"] for path in Path().glob("*.model")}
    assert len(errors_m) == 9
    released_m = {Path(name).stem: error_m for name, error_m in json.loads(Path("errors.json").read_text()).items()}
    assert errors_m == pytest.approx(released_m, rel=0.03)
    assert (
        max(radiofix.evaluate(path, trajectory)["mean_m"] / released_m[path.stem] for path in Path().glob("*.model"))
        < 1.05
    )
    assert describe_model_file(Path("model.bin"))["anchors"] == 5
    assert NodeRegistry(load_site(".")).suggest_name("anchor", "another chip") == "window"
    with FixLog(Path("fixes.db")) as log:
        assert [(fix.x, fix.scan) for fix in log.read_fixes()] == [(1.5, {"desk": -50.5})]
    assert (
        SurveyFile(Path("survey.csv"), load_site(".")).scan_counts.total()
        == len(radiofix.read_survey("survey.csv"))
        == 2
    )
    assert CaptureAnalysis(Path("capture.csv"), None).compute_metrics()["energy_j"] == pytest.approx(0.66)


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_model_locates_as_released_and_survives_saving(format_2_site, name):
    path = Path(f"{name}.model")
    expected = FORMAT_2_MODELS[name]
    trajectory = radiofix.read_survey("walk.csv")
    # The id and the size depend on the kernel's source, and `settings` is display text.
    stable_keys = expected["info"].keys() - {"model_id", "table_bytes", "settings"}
    metadata = describe_model_file(path)
    assert {key: metadata[key] for key in stable_keys} == {key: expected["info"][key] for key in stable_keys}
    if "mean_m" in expected["unfiltered"]:
        unfiltered_m = radiofix.evaluate(path, trajectory, False)["mean_m"]
        assert unfiltered_m == pytest.approx(expected["unfiltered"]["mean_m"], rel=0.01)
        # The tracker is not part of the model, and may improve.
        assert radiofix.evaluate(path, trajectory)["mean_m"] <= 1.01 * expected["filtered"]["mean_m"]
    assert radiofix.evaluate(path, trajectory, False)["room_hit"] == expected["unfiltered"]["room_hit"]
    radiofix.save_model(radiofix.load_model(path), "saved.model")
    pd.testing.assert_frame_equal(radiofix.locate("saved.model", trajectory), radiofix.locate(path, trajectory))


def test_format_2_site_keeps_its_nodes_key_and_model_history(format_2_site):
    site = format_2_site
    history = ModelHistory(Path())
    assert list(site.node_names.values()) == ["desk", "window", "hall", "fridge", "bedside", "keys", "badge"]
    assert (len(site.zones), site.interval_s, site.keep_fixes_days) == (3, 1, 30)
    assert site.load_key().hex() == Path("site.key").read_text().strip()
    assert NodeRegistry(site).suggest_name("tag", "025246000006") == "badge"
    assert describe_model_file(Path("model.bin"))["model_id"] == FORMAT_2_MODELS["auto"]["info"]["model_id"]
    assert [change.by for change in history.read_changes()] == ["user", "user", "healing"]
    assert history.get_latest_change().faults == [("hall", "weaker", "is 10 dB weaker")]
    for name in ("healed", "auto"):
        pd.testing.assert_frame_equal(
            radiofix.locate(history.load_current_model(), "walk.csv"), radiofix.locate(f"{name}.model", "walk.csv")
        )
        history.undo_latest_change()


@pytest.mark.parametrize(("name", "scan_count", "label_count"), [("survey.csv", 96, 24), ("rooms.csv", 48, 3)])
def test_format_2_survey_is_read_and_resumed(format_2_site, name, scan_count, label_count):
    rows = pd.read_csv(name)
    survey_file = SurveyFile(Path(name), format_2_site, by_room="room" in rows)
    assert (survey_file.scan_counts.total(), len(survey_file.scan_counts)) == (scan_count, label_count)
    survey = radiofix.read_survey(name)
    expected_dbm = rows.pivot(index="scan", columns="anchor", values="rssi")[list(survey.anchors)]
    assert survey.rssi_dbm == pytest.approx(expected_dbm.to_numpy(), nan_ok=True)
    assert len(survey.recorded_anchors.names) == 5


@pytest.mark.parametrize("writable", [False, True])
def test_format_2_log_keeps_every_fix(format_2_site, writable):
    expected = read_expected("fixes")
    with FixLog(Path("fixes.db"), writable) as log:
        fixes = sorted(log.read_fixes(), key=lambda fix: fix.key)
        lost_counts, restart_counts = log.count_losses()
    for column in (
        "tag",
        "node",
        "session",
        "number",
        "t",
        "x",
        "y",
        "z",
        "floor",
        "radius",
        "status",
        "next_s",
        "hops",
    ):
        assert [getattr(fix, column) for fix in fixes] == expected[column].tolist(), column
    assert [fix.scan for fix in fixes] == expected.scan.map(json.loads).tolist()
    assert [fix.values for fix in fixes] == [
        json.loads(text)["values"] for text in expected.more.fillna('{"values":{}}')
    ]
    assert (+lost_counts, +restart_counts) == ({1001: 2}, {1002: 1})


@pytest.mark.parametrize("table", ["fixes", "events", "links"])
def test_format_2_log_keeps_its_documented_tables(format_2_site, table):
    with FixLog(Path("fixes.db")):  # runs any migration
        expected = read_expected(table)
    with closing(sqlite3.connect("fixes.db")) as database:
        actual = pd.read_sql(f"SELECT {', '.join(expected.columns)} FROM {table}", database)
    actual, expected = (rows.fillna("").sort_values(list(rows), ignore_index=True) for rows in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
