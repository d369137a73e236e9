"""The terminal survey guide and the guided walk, on a fake gateway session."""

import io
from pathlib import Path

import pytest

from radiofix import RadiofixError
from radiofix.simulator import scenarios
from radiofix.survey.labels import Point
from radiofix.survey.survey_file import SurveyFile
from radiofix.survey.survey_guide import TerminalGuide
from radiofix.survey.surveyor import Surveyor
from radiofix.survey.walk_guide import GuidedWalk
from support.surveys import FakeSession, make_two_floor_site, read_max_label_error_m

SITE = scenarios.create_office_site()
PATH = Path("survey.csv")
FIRST, SECOND, THIRD = Point(3.0, 1.0, 0), Point(11.0, 3.0, 0), Point(5.0, 5.0, 0)


def make_guide(monkeypatch, session, points, answers):
    """Return a terminal guide whose user gives `answers`: pairs of the tag's position and the key that is pressed."""
    monkeypatch.setattr("sys.stdin", io.StringIO())
    guide = TerminalGuide(Surveyor(session, SurveyFile(PATH, session.site), points, 4, None))
    answers = iter(answers)

    def get_line():
        session.position, line = next(answers, (None, None))
        return line

    monkeypatch.setattr(guide._input_lines, "qsize", lambda: 1)
    monkeypatch.setattr(guide._input_lines, "get", get_line)
    return guide


def test_a_retry_at_the_terminal_repeats_the_same_point(monkeypatch):
    answers = [(FIRST, ""), (FIRST, "r"), (None, ""), (FIRST, "")]  # the tag times out in the first repeat
    make_guide(monkeypatch, FakeSession(SITE, FIRST), [FIRST, SECOND], answers).survey_points()
    assert SurveyFile(PATH, SITE).scan_counts == {FIRST: 4}
    assert read_max_label_error_m(PATH) == 0


def test_undo_after_a_skip_reverts_the_skip(monkeypatch):
    answers = [(FIRST, ""), (SECOND, "s"), (SECOND, "u"), (SECOND, "")]
    make_guide(monkeypatch, FakeSession(SITE, FIRST), [FIRST, SECOND, THIRD], answers).survey_points()
    assert SurveyFile(PATH, SITE).scan_counts == {FIRST: 4, SECOND: 4}
    assert read_max_label_error_m(PATH) == 0


def test_a_walk_with_no_scans_stops_even_if_its_legs_are_short(monkeypatch):
    guide = make_guide(monkeypatch, FakeSession(SITE, FIRST), [FIRST, SECOND, THIRD], [(None, "")] * 3)
    with pytest.raises(RadiofixError, match="the tag stopped reporting"):
        guide.survey_walk()


def test_missing_scans_between_floors_do_not_stop_a_walk(monkeypatch, capsys):
    route = [FIRST, Point(3.0, 1.0, 1), Point(5.0, 1.0, 1)]
    answers = [(None, ""), (None, ""), (route[2], "")]
    make_guide(monkeypatch, FakeSession(make_two_floor_site(), FIRST), route, answers).survey_walk()
    assert "Nothing is recorded between floors" in capsys.readouterr().err


def test_a_guided_walk_reports_a_tag_timeout_and_drops_its_readings():
    walk = GuidedWalk(session := FakeSession(SITE, FIRST), SITE.get_measured_anchors(), None, None)
    walk.step()
    assert (walk.error_message, len(walk.receiver.get_rssi_by_anchor(walk.node))) == ("", 3)
    session.position = None
    for _ in range(30):
        walk.step()
    assert (walk.error_message, walk.receiver.get_rssi_by_anchor(walk.node)) == ("The tag 'tag1' is not reporting.", {})
    session.position = FIRST
    walk.step()
    assert not walk.error_message
