"""`rename` and `retire` on rooms."""

from pathlib import Path

import pytest

from radiofix.site import load_site
from radiofix.survey.labels import RoomLabel
from radiofix.survey.survey_file import SurveyFile
from support.commands import get_error_message, run_command
from support.fixes import make_fix


def open_survey():
    return SurveyFile(Path("rooms.csv"), load_site("."), by_room=True)


def count_scans():
    return {label.name: count for label, count in open_survey().scan_counts.items()}


@pytest.fixture(autouse=True)
def site_with_a_mistyped_room():
    anchor = '[[anchors]]\nname = "hall"\nx = 1\ny = 1\n'
    Path("site.toml").write_text(f'{anchor}[[zones]]\nname = "Hall"\npolygon = [[0, 0], [4, 0], [4, 4]]\n')
    survey = open_survey()
    for name, count in {"Garage": 3, "Garaeg": 2, "Hall": 4}.items():
        survey.add_recording(RoomLabel(name, 0), [make_fix(i, 0, 0, scan={"hall": -60}) for i in range(count)])


def test_a_mistyped_room_is_merged_into_the_right_one():
    run_command("rename", "garaeg", "garage")
    assert count_scans() == {"Garage": 5, "Hall": 4}


def test_a_retired_rooms_scans_move_to_the_archive():
    run_command("retire", "Garaeg")
    assert count_scans() == {"Garage": 3, "Hall": 4}
    assert Path("rooms.replaced.csv").read_text().count("Garaeg") == 2


def test_the_option_selects_a_room_that_has_a_nodes_name():
    run_command("rename", "--room", "Hall", "Lobby")
    assert ([zone.name for zone in load_site(".").zones], count_scans()["Lobby"]) == (["Lobby"], 4)
    run_command("retire", "Lobby")
    assert (load_site(".").zones, len(load_site(".").anchors)) == ([], 1)


@pytest.mark.parametrize("new_name", [" ", "a\nb", "n" * 65])
def test_an_invalid_name_changes_nothing(new_name):
    assert "name" in get_error_message("rename", "Garaeg", new_name)
    assert count_scans()["Garaeg"] == 2


def test_an_unknown_name_lists_the_rooms():
    assert "'Garaeg', 'Garage', 'Hall'" in get_error_message("retire", "Garden")
