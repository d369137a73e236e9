"""Long-term maintenance of a site's log and files: history, retention, renames and damage."""

import configparser
import json
import os
import sqlite3
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from radiofix import RadiofixError, evaluate, read_survey, save_model, train
from radiofix.gateway.session import GatewaySession
from radiofix.log import packing
from radiofix.log.fix_log import FixLog
from radiofix.monitor.history import History
from radiofix.monitor.loop import Monitor
from radiofix.monitor.visits import store_visits
from radiofix.site import load_site
from radiofix.survey.survey_file import SurveyFile
from support.broker import wait_until
from support.buildings import get_building, get_trained_model
from support.commands import get_error_message, invoke_command, run_command
from support.fixes import SteppedClock, make_fix
from support.manual import ROOT
from support.sites import make_site

NOW_S = round(time.time())


@pytest.fixture
def site():
    """Each of two tags was in the living room 40 days ago, and in the kitchen just now."""
    site = make_site(tags=["tag1", "keys"])
    with FixLog(Path("fixes.db")) as log:
        log.set_node_names({}, site.tracked_names)
        for node, name in site.tracked_names.items():
            for start_s, x in ((NOW_S - 40 * 86_400, 2), (NOW_S - 100, 10)):
                for t in range(50):
                    log.add_fix(make_fix(start_s + t, x, 2, name, node=node, scan={"desk": -50.0, "hall": -60.5}))
        log.commit()
    return site


def test_history_follows_a_rename_and_a_tag_can_be_erased(site):
    run_command("rename", "keys", "=car keys")
    assert (
        run_command("history", "--tag", "=car keys", "--zone", "kitchen")
        .splitlines()[1]
        .startswith(" =car keys,Kitchen,")
    )
    assert "say what to forget" in get_error_message("forget")
    assert "100 fixes" in run_command("forget", "--tag", "=car keys", "--yes")
    assert "keys" not in run_command("replay", "fixes.db", "--csv") + run_command("history")
    assert "# A radiofix site" in Path("site.toml").read_text()


def test_a_retired_tag_is_no_longer_logged(site):
    run_command("retire", "keys")
    with FixLog(Path("fixes.db")) as log, GatewaySession(load_site("."), log, []) as session:
        for node in (1001, 1002):
            session.add_fix(make_fix(NOW_S, 1, 1, node=node))
        assert [fix.node for fix in session.step()] == [1001]
    assert load_site(".").next_tag_number == 1003


def test_simulated_fixes_never_join_real_ones(site):
    with FixLog(Path("fixes.db")) as log, pytest.raises(RadiofixError, match="holds real fixes"):
        log.set_simulated(simulated=True)


def test_a_bug_in_decoding_is_not_reported_as_a_damaged_log(site, monkeypatch):
    monkeypatch.setattr(packing, "unpack_phases", None)
    with pytest.raises(TypeError), FixLog(Path("fixes.db")) as log:
        list(log.read_fixes())


def test_a_full_disk_is_reported_as_such(site):
    with pytest.raises(RadiofixError, match="full"), FixLog(Path("fixes.db")) as log:
        log.database.execute("PRAGMA max_page_count = 1")
        for t in range(10_000):
            log.add_fix(make_fix(t, 1, 1))


@pytest.mark.parametrize("value", ["NULL", "'text'", "-1e300", "x'ff'"])
def test_an_edited_log_gives_no_traceback(site, value):
    run_command("forget", "--to", "2001-01-01", "--yes")
    with FixLog(Path("fixes.db")) as log:
        store_visits(log, site, NOW_S - 86_400)
    original_bytes = Path("fixes.db").read_bytes()
    for table in ("records", "streams", "tags", "anchors", "notes", "visits", "visit_progress", "erasures"):
        with sqlite3.connect("fixes.db") as database:
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        database.close()
        for column in columns:
            Path("edited.db").write_bytes(original_bytes)
            with sqlite3.connect("edited.db") as database:
                try:
                    database.execute(f"UPDATE OR IGNORE {table} SET {column} = {value}")
                except sqlite3.IntegrityError:
                    continue
            database.close()
            for command in (["replay", "edited.db", "--csv"], ["history", "--log", "edited.db"]):
                result = invoke_command(*command)
                assert result.exit_code == 0 or result.stderr.startswith("radiofix: ")


def generate_edits(document, value):
    """Yield copies of the JSON `document`, each with one part replaced by `value`."""
    yield value
    for key in (
        document if isinstance(document, dict) else range(min(len(document), 1)) if isinstance(document, list) else ()
    ):
        for edited in generate_edits(document[key], value):
            (copy := document.copy())[key] = edited
            yield copy


@pytest.mark.parametrize("value", [None, "text", -1, 1e300, []])
def test_an_edited_model_gives_no_traceback(value):
    save_model(get_trained_model(), "m.model")
    get_building().simulate_walk(3).to_frame().to_csv("walk.csv", index=False)
    with zipfile.ZipFile("m.model") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (manifest,) = (name for name in members if name.endswith(".json"))
    for edited in generate_edits(json.loads(members[manifest]), value):
        with zipfile.ZipFile("edited.model", "w") as archive:
            for name, data in (members | {manifest: json.dumps(edited)}).items():
                archive.writestr(name, data)
        result = invoke_command("locate", "edited.model", "walk.csv")
        assert result.exit_code == 0 or result.stderr.splitlines()[-1].startswith("radiofix: ")


def test_an_anchor_that_was_added_later_is_not_a_non_detection():
    site = get_building().site
    survey = get_building().simulate_survey()
    older_site = site.model_copy(update={"anchors": site.anchors[:-1]})
    for layout, rows in ((older_site, survey.xyz_m[:, 1] < 12), (site, survey.xyz_m[:, 1] >= 12)):
        file = SurveyFile(Path("survey.csv"), layout)
        names = survey.anchors[: len(layout.anchors)]
        scans = []
        for row in np.flatnonzero(rows)[::2]:
            scan = {name: dbm for name, dbm in zip(names, survey.rssi_dbm[row].tolist(), strict=False) if dbm < 0}
            scans.append((make_fix(float(row), 0, 0, scan=scan), (*survey.xyz_m[row, :2].tolist(), 0)))
        file.add_scans(scans, "survey")
    assert read_survey("survey.csv").absent_mask.any(axis=0).sum() == 1
    trajectory = get_building().simulate_walk()
    assert (
        evaluate(train("survey.csv"), trajectory)["mean_m"] < 1.2 * evaluate(get_trained_model(), trajectory)["mean_m"]
    )


def test_the_service_units_command_logs_plain_lines_and_stops_cleanly(mosquitto):
    unit = configparser.ConfigParser()
    unit.read(ROOT / "examples/radiofix.service")
    arguments = unit["Service"]["ExecStart"].split()[1:]
    make_site()
    master_fd, slave_fd = os.openpty()
    arguments[arguments.index("--port") + 1] = os.ttyname(slave_fd)
    arguments[arguments.index("--mqtt") + 1] = mosquitto.url
    with subprocess.Popen([sys.executable, "-m", "radiofix", *arguments], stderr=subprocess.PIPE, text=True) as service:
        assert service.stderr.readline().startswith("Connected to the broker")
        wait_until(lambda: mosquitto.get_payloads("status"))
        service.terminate()
        assert service.wait(20) == 0
    for descriptor in (master_fd, slave_fd):
        os.close(descriptor)


def test_erasing_a_period_with_no_fixes_changes_no_visit(site):
    before = run_command("history")
    assert run_command("forget", "--from", "2100-01-01", "--yes").startswith("0 fixes")
    assert run_command("history") == before


def test_unobserved_time_belongs_to_no_visit():
    site = make_site()
    clock = SteppedClock()
    with FixLog(Path("fixes.db")) as log:
        for start_s in (100, 500):
            monitor = Monitor(GatewaySession(site, log, [], clock))
            for clock.now_s in range(start_s, start_s + 21):
                monitor.session.add_fix(make_fix(clock.now_s, 2, 2))
                monitor.step()
            monitor.save()
        assert [(visit.start_s, visit.end_s) for visit in History(log, site).get_visits() if visit.state == "room"] == [
            (100, 120),
            (500, 520),
        ]
