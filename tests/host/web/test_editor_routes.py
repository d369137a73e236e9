"""The site editor's operations over HTTP: each is atomic, idempotent and undoable."""

import errno
import http.client
import io
import json
import os
import uuid
from pathlib import Path

import pytest
from PIL import Image

from radiofix.simulator.planner import compute_floor_forecast
from radiofix.site import add_tag, load_site
from radiofix.web.editor import create_editor_server
from radiofix.web.server import MAX_UPLOAD_BYTES, MapServer
from support.browser import FREE_PORT, get_http_status
from support.sites import make_site

SITE_PATH = Path("site.toml")
TRIANGLE = [(0, 0), (2, 0), (2, 2)]


class EditorClient:
    def __init__(self, url):
        self.url = url

    def send(self, path, body=None, content_type="application/json"):
        connection = http.client.HTTPConnection(self.url.split("/")[2], timeout=30)
        connection.request("POST" if body else "GET", f"/{path}", body, {"Content-Type": content_type})
        response = connection.getresponse()
        return response.status, response.read().decode()

    def get_editor_state(self):
        self.send("state")
        return json.loads(self.send("site")[1])["editor"]

    def make_edit(self, action, **fields):
        edit = {"id": uuid.uuid4().hex, "revision": self.get_editor_state()["revision"], "action": action, "floor": 0}
        return json.dumps(edit | fields)

    def edit(self, action, **fields):
        return self.send("edit", self.make_edit(action, **fields))

    def upload_image(self, operation_id, revision=None):
        Image.new("RGB", (40, 30)).save(data := io.BytesIO(), "PNG")
        query = f"id={operation_id}&revision={revision or self.get_editor_state()['revision']}"
        return self.send(f"plan/0?{query}", data.getvalue(), "image/png")


@pytest.fixture
def client():
    with create_editor_server(make_site(), FREE_PORT, compute_floor_forecast) as server:
        yield EditorClient(server.url)


def test_every_operation_is_undone_and_redone_byte_for_byte_and_once(client):
    contents = [SITE_PATH.read_bytes()]
    assert client.upload_image("first")[0] == client.upload_image("first")[0] == 200
    assert [path.name for path in Path().glob("plan-*")] == ["plan-1.png"]
    contents.append(SITE_PATH.read_bytes())
    for action, fields in {
        "scale": {"text": "4,5 m", "points": TRIANGLE[:2]},
        "room": {"text": "Study", "points": TRIANGLE},
        "anchor": {"text": "porch", "points": [(1, 1)]},
        "floor": {"text": "Loft"},
        "move": {"text": "hall", "points": [(5, 5)]},
        "remove room": {"index": 0},
        "remove anchor": {"index": 4},
    }.items():
        edit = client.make_edit(action, **fields)
        assert client.send("edit", edit)[0] == 200
        contents.append(SITE_PATH.read_bytes())
        assert (client.send("edit", edit)[0], SITE_PATH.read_bytes()) == (200, contents[-1])
    assert len(set(contents)) == len(contents)
    assert load_site(".").retired == [5]
    comments = [[line for line in content.splitlines() if line.startswith(b"#")] for content in contents]
    assert comments[-1] == comments[0]
    for direction, expected_contents in (("undo", contents[-2::-1]), ("redo", contents[1:])):
        for expected in expected_contents:
            body = json.dumps({"id": client.get_editor_state()[direction]["id"]})
            assert [client.send(f"edit/{direction}", body)[0] for _ in range(2)] == [200, 200]
            assert SITE_PATH.read_bytes() == expected
        assert client.get_editor_state()[direction] is None


def test_a_change_by_another_program_is_never_overwritten(client):
    client.edit("remove room", index=0)
    undo, stale_edit = json.dumps(client.get_editor_state()["undo"]), client.make_edit("remove room", index=0)
    add_tag(load_site("."), "keys")
    expected = SITE_PATH.read_bytes()
    for status, message in (client.send("edit/undo", undo), client.send("edit", stale_edit)):
        assert (status, "changed elsewhere" in message) == (400, True)
    assert client.upload_image("late", revision="old")[0] == 400
    assert (SITE_PATH.read_bytes(), list(Path().glob("plan-*"))) == (expected, [])
    assert client.edit("remove room", index=0)[0] == 200


def test_a_failed_write_changes_neither_the_file_nor_the_history(client, monkeypatch):
    def fail_to_sync(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, edit = SITE_PATH.read_bytes(), client.make_edit("remove room", index=0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_to_sync)
        assert client.send("edit", edit) == (400, "Not saved: site.toml: No space left on device.")
    assert (SITE_PATH.read_bytes(), client.get_editor_state()["undo"]) == (expected, None)
    assert (client.send("edit", edit)[0], len(load_site(".").zones)) == (200, 2)


def test_an_invalid_edit_gets_an_error_message_and_changes_nothing(client):
    client.upload_image("first")
    expected = SITE_PATH.read_bytes()
    for action, fields, message in [
        ("room", {"text": " ", "points": TRIANGLE}, "Type a name"),
        ("room", {"text": "Bow", "points": [(0, 0), (2, 2), (2, 0), (0, 2)]}, "The outline crosses itself"),
        ("room", {"text": "Far", "points": [(0, 0), (1e12, 0), (1, 1)]}, "A point is too far"),
        ("anchor", {"text": "Desk", "points": [(1, 1)]}, "The name 'Desk' is in use"),
        ("anchor", {"text": "tag1", "points": [(1, 1)]}, "The name 'tag1' is in use"),
        ("move", {"text": "hall", "points": [(90_000, 1)]}, "Not saved: anchors and zones span more"),
        ("move", {"text": "porch", "points": [(1, 1)]}, "There is no anchor named 'porch'"),
        ("remove room", {"index": 3}, "index is 3; it must be from 0 to 2"),
        *(("scale", {"text": text, "points": TRIANGLE[:2]}, "The length is") for text in ("0", "-3", "nan", "ten")),
    ]:
        status, text = client.edit(action, **fields)
        assert (status, text[: len(message)]) == (400, message)
    response = client.send("plan/0?id=1", bytes(MAX_UPLOAD_BYTES + 1), "image/png")
    assert response == (400, "The image is larger than the limit of 20 MB.")
    assert SITE_PATH.read_bytes() == expected
    responses = [client.edit("remove anchor", index=0) for _ in range(5)]
    assert responses[-1][1].startswith("A site needs at least one anchor")


def test_only_the_editor_accepts_edits_and_only_from_its_own_page(client):
    edit, as_json = client.make_edit("remove room", index=1).encode(), {"Content_Type": "application/json"}
    with MapServer(load_site("."), FREE_PORT, "live") as live:
        assert get_http_status(live.url + "edit", edit, **as_json) == 404
    assert get_http_status(client.url + "edit", edit, Origin="http://other.example", **as_json) == 403
    assert get_http_status(client.url + "edit", edit, Content_Type="text/plain") == 400
    assert get_http_status(client.url + "plan/0?id=1", b"<svg/>", Content_Type="image/png") == 400
    assert len(load_site(".").zones) == 3
    assert get_http_status(client.url + "edit", edit, **as_json) == 200
    assert len(load_site(".").zones) == 2
