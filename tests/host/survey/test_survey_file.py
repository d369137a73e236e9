"""The survey's operations are atomic, idempotent and reversible."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radiofix import read_survey
from radiofix.simulator import scenarios
from radiofix.survey import survey_file, undo_history
from radiofix.survey.labels import Point, RoomLabel
from radiofix.survey.survey_file import SurveyFile
from support.fixes import make_fix
from support.surveys import make_scan

SITE = scenarios.create_office_site()
PATH = Path("survey.csv")
FIRST, SECOND, THIRD = Point(3.0, 1.0, 0), Point(11.0, 3.0, 0), Point(5.0, 5.0, 0)
_times_s = itertools.count(1)


def record_scans(file, label, scan_count=3):
    file.add_recording(label, [make_fix(next(_times_s), 0, 0, scan=make_scan(FIRST)) for _ in range(scan_count)])


def undo_last(file):
    return file.undo(file.next_undo.id)


def test_undo_restores_a_point_that_was_recorded_again():
    record_scans(file := SurveyFile(PATH, SITE), FIRST)
    record_scans(file, SECOND)
    original = PATH.read_bytes()
    record_scans(file, FIRST, 5)
    assert file.scan_counts == {FIRST: 5, SECOND: 3}
    assert undo_last(file).description == "recording of (3, 1)"
    assert PATH.read_bytes() == original


def test_undo_restores_a_deleted_point_and_a_repeated_undo_does_nothing():
    record_scans(file := SurveyFile(PATH, SITE), FIRST)
    record_scans(file, SECOND)
    original = PATH.read_bytes()
    assert [file.delete(FIRST), file.delete(FIRST)] == [3, 0]
    deletion = file.next_undo
    assert [file.undo(deletion.id), file.undo(deletion.id)] == [deletion, None]
    assert PATH.read_bytes() == original
    assert [file.redo(deletion.id), file.redo(deletion.id)] == [deletion, None]
    assert file.scan_counts == {SECOND: 3}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("name", ["-1 Cellar", "=1+1", "@home", "'quoted", 'a, "b"', "NA"])
def test_a_room_of_any_name_can_be_undone(name, restart):
    record_scans(file := SurveyFile(PATH, SITE, by_room=True), RoomLabel(name, 0))
    file = SurveyFile(PATH, SITE, by_room=True) if restart else file
    assert file.scan_counts == {(name, 0): 3}
    undo_last(file)
    assert len(PATH.read_text().splitlines()) == 1


def test_rooms_are_renamed_and_deleted_reversibly():
    file = SurveyFile(PATH, SITE, by_room=True)
    for label in (RoomLabel("Kichen", 0), RoomLabel("Hall", 0), RoomLabel("Kichen", 1)):
        record_scans(file, label)
    original = PATH.read_bytes()
    assert [file.rename_room("kichen", "+Kitchen"), file.delete_room("HALL"), file.delete_room("Attic")] == [6, 3, 0]
    assert file.scan_counts == {("+Kitchen", 0): 3, ("+Kitchen", 1): 3}
    assert ",+Kitchen" not in PATH.read_text()
    undo_last(file)
    undo_last(file)
    assert PATH.read_bytes() == original


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(["record", "delete", "undo", "redo", "restart"]), st.booleans()), max_size=12)
)
def test_any_sequence_of_operations_agrees_with_a_stack_of_file_contents(actions):
    with tempfile.TemporaryDirectory() as directory:
        file = SurveyFile(path := Path(directory, "survey.csv"), SITE)
        undo_contents, redo_contents = [path.read_bytes()], []
        for action, is_first in actions:
            point = FIRST if is_first else SECOND
            assert (bool(file.next_undo), bool(file.next_redo)) == (len(undo_contents) > 1, bool(redo_contents))
            if action == "record" or (action == "delete" and point in file.scan_counts):
                record_scans(file, point) if action == "record" else file.delete(point)
                undo_contents, redo_contents = [*undo_contents, path.read_bytes()], []
            elif action == "undo" and file.next_undo:
                undo_last(file)
                redo_contents.append(undo_contents.pop())
            elif action == "redo" and file.next_redo:
                file.redo(file.next_redo.id)
                undo_contents.append(redo_contents.pop())
            elif action == "restart":
                file = SurveyFile(path, SITE)
            assert path.read_bytes() == undo_contents[-1]


@pytest.mark.parametrize("write_count", range(4))
@pytest.mark.parametrize("action", ["record", "undo", "redo"])
def test_a_kill_between_any_two_writes_is_atomic(monkeypatch, action, write_count):
    record_scans(file := SurveyFile(PATH, SITE), FIRST, 20)
    original = PATH.read_bytes()
    if action != "record":
        record_scans(file, FIRST, 4)
    if action == "redo":
        undo_last(file)
    write_atomically, write_indices = survey_file.write_atomically, itertools.count()

    def write_until_killed(path, data):
        if next(write_indices) >= write_count:
            raise SystemExit
        write_atomically(path, data)

    with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr(survey_file, "write_atomically", write_until_killed)
        patch.setattr(undo_history, "write_atomically", write_until_killed)
        if action == "record":
            record_scans(file, FIRST, 4)
        else:
            undo_last(file) if action == "undo" else file.redo(file.next_redo.id)
    file = SurveyFile(PATH, SITE)
    assert file.scan_counts in ({FIRST: 20}, {FIRST: 4})
    if file.scan_counts[FIRST] == 4:
        undo_last(file)
    assert PATH.read_bytes() == original


def test_two_commands_on_one_file_keep_both_recordings():
    first_file, second_file = SurveyFile(PATH, SITE), SurveyFile(PATH, SITE)
    record_scans(first_file, FIRST)
    record_scans(second_file, SECOND)
    assert undo_last(first_file) is None  # it is no longer the last operation
    assert first_file.scan_counts == {FIRST: 3, SECOND: 3}
    assert len(read_survey(PATH)) == 6


def test_a_damaged_or_outdated_history_is_ignored():
    record_scans(file := SurveyFile(PATH, SITE), FIRST)
    file.delete(FIRST)
    PATH.unlink()
    assert SurveyFile(PATH, SITE).next_undo is None
    record_scans(file, SECOND)
    Path("survey.undo.json").write_text("{")
    file = SurveyFile(PATH, SITE)
    assert (file.scan_counts, file.next_undo) == ({SECOND: 3}, None)
