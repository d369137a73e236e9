"""What a log of format 2 holds beside its fixes survives the migration."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from radiofix.log import migrations
from radiofix.log.fix_log import FixLog
from radiofix.log.state import StateSlot
from radiofix.monitor.history import History
from radiofix.site import load_site
from support.logs import LOG_PATH
from support.manual import ROOT

STORED_DIRECTORY = ROOT / "tests/host/stored/2"


@pytest.fixture
def database():
    shutil.copy(STORED_DIRECTORY / "fixes.db", LOG_PATH)
    with closing(sqlite3.connect(LOG_PATH, autocommit=True)) as connection:
        yield connection


def test_visits_whose_fixes_have_expired_stay(database):
    (node,) = database.execute("SELECT min(node) FROM tags").fetchone()
    events = [(100, "enter", "Attic"), (160, "leave", "Attic"), (160, "enter", "Shed"), (200, "leave", "Shed")]
    database.executemany(f"INSERT INTO events VALUES ({node}, ?, ?, ?)", events)
    with FixLog(LOG_PATH) as log:
        visits = History(log, load_site(STORED_DIRECTORY)).get_visits([node], 0, 200)
    assert [(visit.zone, visit.start_s, visit.end_s) for visit in visits] == [("Attic", 100, 160), ("Shed", 160, 200)]


def test_anchor_faults_become_fields(database):
    faults = {"hall": "is 10 dB weaker; healed", "desk": "was moved"}
    database.execute("REPLACE INTO notes VALUES ('faults', ?)", (json.dumps(faults),))
    with FixLog(LOG_PATH) as log:
        assert log.load_state(StateSlot("health", dict, dict))["faults"] == {
            "hall": {"description": "is 10 dB weaker", "healed": True},
            "desk": {"description": "was moved", "healed": False},
        }


def test_reading_and_an_interrupted_migration_leave_the_old_format_whole(database, monkeypatch):
    expected = list(database.iterdump())
    with FixLog(LOG_PATH, create=False) as log:
        assert log.get_time_span_s()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(migrations, "_convert_expired_visits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        FixLog(LOG_PATH)
    assert list(database.iterdump()) == expected
    assert database.execute("PRAGMA user_version").fetchone() == (2,)
