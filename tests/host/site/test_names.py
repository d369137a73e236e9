"""Reserved room names, and the names of tags that site.toml does not list."""

import io
from pathlib import Path

import pytest

from radiofix import RadiofixError
from radiofix.log.visits import VisitState
from radiofix.monitor import zones
from radiofix.site import load_site
from radiofix.site.entries import RESERVED_ROOM_NAMES
from radiofix.site.site_file import edit_site
from radiofix.survey.survey_file import SurveyFile
from radiofix.survey.survey_guide import TerminalGuide
from radiofix.survey.surveyor import Surveyor, find_carried_node
from radiofix.web.edits import Edit, apply_edit
from support.commands import get_error_message, invoke_command, run_command
from support.sites import make_site
from support.surveys import FakeSession


def test_every_state_of_a_tag_is_a_reserved_room_name():
    states = {*VisitState, zones.AWAY, zones.OUTSIDE, zones.UNKNOWN, zones.NO_ZONE} - {VisitState.ROOM}
    assert states == set(RESERVED_ROOM_NAMES)


@pytest.mark.parametrize("name", ["away", "Outside", "no  zone"])
def test_rename_and_the_editor_reject_a_reserved_room_name(name):
    site = make_site()
    assert "is reserved" in get_error_message("rename", "Kitchen", name)
    edit = Edit(id="1", revision="", action="room", floor=0, text=name, points=[(0, 0), (1, 0), (1, 1)])
    with pytest.raises(RadiofixError, match="is reserved"), edit_site(site) as document:
        apply_edit(site, document, edit)


def test_a_room_survey_rejects_a_reserved_name_and_prompts_again(monkeypatch, capsys):
    site = make_site()
    file = SurveyFile(Path("rooms.csv"), site, by_room=True)
    monkeypatch.setattr("sys.stdin", io.StringIO("Unknown\nq\n"))
    TerminalGuide(Surveyor(FakeSession(site, (1, 1, 0)), file, [], 2, None)).survey_rooms()
    output = capsys.readouterr().err
    assert "is reserved" in output
    assert output.count("Type the room") == 2
    assert not file.scan_counts


def test_a_stored_site_with_a_reserved_room_name_opens_and_the_room_can_be_renamed():
    path = make_site().path
    path.write_text(path.read_text().replace('"Kitchen"', '"outside"'))
    assert "outside" in [zone.name for zone in load_site(".").zones]
    run_command("rename", "outside", "Garden")
    assert "Garden" in [zone.name for zone in load_site(".").zones]


def test_a_companion_room_with_a_reserved_name_is_renamed(caplog):
    Path("config.yaml").write_text(
        "floors: [{id: f, rooms: [{name: Outside, points: [[0, 0], [4, 0], [4, 4]]}]}]\n"
        "nodes: [{id: a, point: [1, 1, 1]}]\n"
    )
    result = invoke_command("init", "home", "--companion", "config.yaml")
    assert "becomes 'Outside area'" in result.stderr + caplog.text
    assert [zone.name for zone in load_site("home").zones] == ["Outside area"]


def test_a_survey_accepts_an_unlisted_tag_by_its_default_name():
    site = make_site()
    assert find_carried_node(site, "tag-1002") == 1002
    for name in ("tag-1001", "tag-3", "tag-99999", "keys"):  # 1001 is listed as tag1
        with pytest.raises(RadiofixError, match=r"no node named .*its nodes are 'tag1'"):
            find_carried_node(site, name)


@pytest.mark.parametrize("command", [("rename", "tag-1002", "keys"), ("retire", "tag-1002")])
def test_an_error_about_an_unlisted_tag_says_how_to_list_it(command):
    path = make_site().path
    message = get_error_message(*command)
    assert "'Kitchen'" in message
    assert "its nodes are 'tag1', 'desk'" in message
    assert '[[tags]] entry with name = "tag-1002" and number = 1002' in message
    path.write_text(path.read_text() + '\n[[tags]]\nname = "tag-1002"\nnumber = 1002\n')
    run_command(*command)
