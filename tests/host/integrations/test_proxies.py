"""Rooms from Home Assistant's scanners, on a stepped clock."""

from pathlib import Path

import pytest

from radiofix.integrations.home_assistant.protocol import Layout
from radiofix.integrations.home_assistant.site_sync import build_site_text
from radiofix.log.fix_log import FixLog
from radiofix.site import create_site, edit_site, load_site
from radiofix.survey.labels import RoomLabel
from radiofix.survey.survey_file import SurveyFile
from support.proxies import BEDROOM_M, HALL_M, KITCHEN_M, PHONE_ID, SCANNER_POSITIONS_M, ProxyHome, make_layout


@pytest.fixture
def home():
    with FixLog(Path("fixes.db")) as fix_log:
        yield ProxyHome(fix_log)


def survey_room(home, name, position_m):
    home.run(25, position_m)
    SurveyFile(Path("rooms.csv"), load_site("."), by_room=True).add_recording(RoomLabel(name, 0), home.fixes[-20:])


def test_rooms_come_from_areas_with_no_positions(home):
    home.run(5, KITCHEN_M)
    assert home.rooms[PHONE_ID] == {"room": "Kitchen", "attributes": {"floor": "Ground floor"}}
    home.run(8, BEDROOM_M)
    home.run(80)
    assert home.states == [None, "Kitchen", "Bedroom", "away"]
    assert {fix.x for fix in home.fixes} == {None}


def test_device_between_two_scanners_keeps_its_room(home):
    home.run(10, (5, 0))
    state_count = len(home.states)
    home.run(200, (5, 0))
    assert len(home.states) == state_count


def test_survey_adds_a_room_with_no_scanner_and_keeps_the_others(home):
    assert home.run(10, HALL_M) != "Hall"
    survey_room(home, "Hall", HALL_M)
    assert home.run(8, HALL_M) == "Hall"
    assert [home.run(15, position_m) for position_m in (BEDROOM_M, HALL_M, KITCHEN_M)] == ["Bedroom", "Hall", "Kitchen"]


def test_survey_stays_valid_after_scanners_are_renamed(home):
    survey_room(home, "Hall", HALL_M)
    for scanner in home.fields["scanners"]:
        scanner["name"] += " proxy"
    assert [home.run(15, position_m) for position_m in (KITCHEN_M, HALL_M)] == ["Kitchen", "Hall"]
    assert home.fixes[-1].scan.keys() == {"stove proxy", "bedside proxy", "desk proxy"}


def test_moved_scanner_names_its_new_area(home):
    home.run(5, KITCHEN_M)
    home.fields["scanners"][0]["area"] = "Hall"
    assert home.run(5, KITCHEN_M) == "Hall"
    assert load_site(".").anchors[0].moved_at


def test_renamed_area_is_not_a_move(home):
    home.fields["scanners"][0]["area"] = home.fields["areas"][0]["name"] = "Galley"
    assert home.run(5, KITCHEN_M) == "Galley"
    assert not load_site(".").anchors[0].moved_at


def test_scanners_and_devices_are_followed(home):
    home.run(3, KITCHEN_M)
    home.fields["scanners"][2] = {"id": "AA:04", "name": "Desk", "area": "Attic", "online": True}
    home.fields["areas"].append({"name": "Attic", "floor": "Top"})
    home.fields["floors"].append({"name": "Top", "level": 2})
    home.fields["devices"] = [{"id": "ha:ff00", "name": "Keys"}]
    home.run(3)
    site = home.monitor.session.site
    assert (site.anchors[3].name, site.anchors[3].area, site.anchors[3].floor) == ("Desk 2", "Attic", 2)
    assert [device.name for device in site.devices] == ["Keys"]
    states = home.monitor.session.health.get_anchor_states()
    assert states == {"Stove": "ok", "Bedside": "ok", "Desk": "dead", "Desk 2": "ok"}
    assert "away" not in home.states


def test_offline_scanner_does_not_move_a_stationary_device(home):
    home.run(20, KITCHEN_M)
    home.fields["scanners"][0]["online"] = False
    assert home.run(60, KITCHEN_M) == "Kitchen"
    assert home.run(15, BEDROOM_M) == "Bedroom"


@pytest.mark.parametrize("outage", ["connection", "integration", "scanners", "monitor"])
def test_outage_never_reads_as_away(home, outage):
    home.run(5, KITCHEN_M)
    site_text = Path("site.toml").read_text()
    home.is_connected = outage != "connection"
    if outage == "integration":
        home.fields |= {"scanners": [], "devices": []}
    for scanner in home.fields["scanners"] if outage == "scanners" else []:
        scanner["online"] = False
    if outage == "monitor":
        home.monitor.save()
        home.clock.sleep(150)
        home.restart_monitor()
    else:
        home.run(150)
    home.is_connected = True
    home.fields = make_layout()
    home.run(20)
    assert home.run(5, KITCHEN_M) == "Kitchen"
    assert "away" not in home.states
    assert Path("site.toml").read_text() == site_text


def test_positions_give_coordinates_without_a_restart(home):
    home.run(3, KITCHEN_M)
    with edit_site(load_site(".")) as document:
        for anchor in document["anchors"]:
            anchor["x"], anchor["y"] = SCANNER_POSITIONS_M[anchor["scanner"]]
    assert home.run(25, BEDROOM_M) == "Bedroom"
    attributes = home.rooms[PHONE_ID]["attributes"]
    assert (attributes["x"], attributes["y"]) == pytest.approx(BEDROOM_M, abs=3)


def test_invalid_survey_leaves_the_areas(home, caplog):
    Path("rooms.csv").write_text("not,a\nsurvey,file\n")
    assert home.run(5, KITCHEN_M) == "Kitchen"
    assert "rooms.csv is not a file of `radiofix survey --rooms`" in caplog.text


def test_any_names_make_a_valid_site():
    fields = make_layout()
    for scanner, name in zip(fields["scanners"], ['"site"\n[x]', "phone", "p" * 200], strict=True):
        scanner |= {"name": name, "area": "Outside"}
    site = create_site(Path("home"), build_site_text(Layout.model_validate(fields)))
    assert [anchor.name for anchor in site.anchors] == ['"site" [x]', "phone", "p" * 59]
    assert (site.name, site.devices[0].name, site.anchors[0].area) == ("home", "Phone 2", "Outside area")
