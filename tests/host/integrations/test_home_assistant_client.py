"""The websocket client and the commands that use it, against a fake of the protocol on loopback."""

import json
import time
from pathlib import Path

import pytest

from radiofix.errors import RadiofixError
from radiofix.integrations.home_assistant.client import TOKEN_VARIABLE, HomeAssistantClient
from radiofix.site import load_site
from radiofix.survey.labels import RoomLabel
from radiofix.survey.survey_file import SurveyFile
from support.commands import get_error_message, invoke_command, run_command
from support.fixes import make_fix
from support.proxies import PHONE_ID, TOKEN, FakeHomeAssistant


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with FakeHomeAssistant() as fake:
        yield fake


def wait_until(is_done):
    deadline_s = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def test_init_and_monitor_set_the_room_sensor_and_store_no_token(server, caplog):
    run_command("init", ".", "--home-assistant", server.url)
    assert [anchor.area for anchor in load_site(".").anchors] == ["Kitchen", "Bedroom", "Study"]
    result = invoke_command("monitor", "--home-assistant", server.url, "--json", "--duration", 4)
    assert result.exit_code == 0, result.stderr
    assert {line["room"] for line in map(json.loads, result.stdout.splitlines()) if "room" in line} == {"Kitchen"}
    assert server.updates[-1][-1] == {"device": PHONE_ID, "room": "Kitchen", "attributes": {"floor": "Ground floor"}}
    assert TOKEN not in result.stdout + result.stderr + caplog.text
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path().iterdir() if path.is_file())


def test_rooms_are_sent_once_and_again_after_a_restart(server):
    state = {"room": "Kitchen", "attributes": {}}
    with HomeAssistantClient(server.url) as client:
        client.rooms = {PHONE_ID: state}
        wait_until(lambda: server.updates and server.updates[0])
        server.error_codes = ["unknown_command"]
        server.is_restart_requested = True
        wait_until(lambda: len(server.updates) == 2 and server.updates[1])
    assert server.updates == [[{"device": PHONE_ID} | state]] * 2


def test_rejected_token_is_not_retried(server, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "another-token")
    with HomeAssistantClient(server.url) as client, pytest.raises(RadiofixError, match="rejected the token"):
        wait_until(client.pop_events)
    assert server.login_count == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"error_codes": ["unknown_command"]}, "has not loaded the radiofix integration"),
        ({"error_codes": ["not_found"]}, "has no radiofix entry"),
        ({"error_codes": ["unauthorized"]}, "is not an administrator's"),
        ({"layout": {"protocol": 2}}, "does not use protocol 1"),
        ({"layout": {"protocol": 1}}, "has no Bluetooth scanner"),
        ({"layout": {"protocol": 1, "scanners": 5}}, "not of the radiofix integration's protocol"),
        ({"redirect_path": "/api/websocket"}, "HTTP status 302"),
    ],
)
def test_init_names_the_cause_and_creates_nothing(server, changes, expected):
    vars(server).update(changes)
    assert expected in get_error_message("init", "home", "--home-assistant", server.url)
    assert not Path("home").exists()


def test_invalid_url_is_not_quoted(server):
    message = get_error_message("init", "home", "--home-assistant", server.url.replace("//", "//user:secret@"))
    assert "must be http://HOST[:PORT]" in message
    assert "secret" not in message


def test_missing_token_and_missing_option_are_explained(server, monkeypatch):
    run_command("init", ".", "--home-assistant", server.url)
    monkeypatch.delenv(TOKEN_VARIABLE)
    assert f"set {TOKEN_VARIABLE}" in get_error_message("monitor", "--home-assistant", server.url)
    for command in (["monitor"], ["survey", "--rooms"]):
        assert "start `radiofix monitor --home-assistant URL`" in get_error_message(*command)


def test_https_to_a_plain_http_server_suggests_the_scheme(server):
    assert "use http://" in get_error_message("init", ".", "--home-assistant", server.url.replace("http:", "https:"))


def test_renaming_a_surveyed_room_does_not_ask_for_training(server):
    run_command("init", ".", "--home-assistant", server.url)
    site = load_site(".")
    fix = make_fix(0, 0, 0, scan={site.anchors[0].name: -60})
    SurveyFile(Path("rooms.csv"), site, by_room=True).add_recording(RoomLabel("Garage", 0), [fix])
    result = invoke_command("rename", "--room", "Garage", "Workshop")
    assert "surveyed scans: 1" in result.stdout
    assert "Train" not in result.stderr
