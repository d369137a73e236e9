"""The JSON API and the Prometheus metrics of a running monitor."""

import contextlib
import json
import logging
import urllib.request
from dataclasses import dataclass, replace
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from radiofix.gateway.session import GatewaySession
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.site import load_site
from radiofix.web import json_api
from radiofix.web import server as server_module
from radiofix.web.maps import serve_live_map
from support.browser import FREE_PORT, MARKUP, get_http_status
from support.fixes import SteppedClock, make_fix
from support.logs import LOG_PATH, MIDNIGHT_S, add_fixes, make_stay
from support.sites import make_site

NOW_S = MIDNIGHT_S + 90_000
ZONE_NAME = MARKUP + '\\ "x"} 1'
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Client:
    url: str

    def get_text(self, path, **query):
        return OPENER.open(f"{self.url}{path}?{urlencode(query, doseq=True)}").read().decode()

    def get_json(self, name, /, **query):
        return json.loads(self.get_text(f"api/v1/{name}", **query))

    def get_error(self, name, /, **query):
        with pytest.raises(urllib.error.HTTPError) as failure:
            self.get_json(name, **query)
        assert failure.value.code == 400
        return failure.value.read().decode()


@contextlib.contextmanager
def run_monitor(caplog):
    """Yield a client of a monitor whose log has two tags' history, and that has just received a fix of each."""
    site = make_site()
    site.zones[0].name = ZONE_NAME
    add_fixes(make_stay("Kitchen", 0, 600), make_stay("Living room", 0, 600, 5, "tag2", 1002))
    add_fixes(make_stay("Kitchen", 80_000, 80_010))
    caplog.set_level(logging.INFO, "radiofix")
    with contextlib.ExitStack() as stack:
        session = GatewaySession(site, stack.enter_context(FixLog(LOG_PATH)), [], SteppedClock(NOW_S))
        monitor = Monitor(stack.enter_context(session))
        publish_state = serve_live_map(stack, monitor, FREE_PORT)
        url = caplog.messages[-1].split()[-1].split("?")[0]
        session.add_fix(replace(make_fix(NOW_S - 3, 10, 2), values={"battery": 3.7}))
        session.add_fix(make_fix(NOW_S - 1, 2, 2, "tag2", node=1002))
        publish_state(*monitor.step())
        yield Client(url)


@pytest.fixture
def client(caplog):
    with run_monitor(caplog) as running_client:
        yield running_client


def test_the_latest_fixes_zones_and_anchors(client):
    tags = client.get_json("tags")["tags"]
    assert [(tag["tag"], tag["zone"]) for tag in tags] == [("tag1", "Kitchen"), ("tag2", ZONE_NAME)]
    position = {"x": 10, "y": 2, "z": 0, "floor": 0, "radius": 1.5}
    expected = {"tag": "tag1", "t": NOW_S - 3, "status": "ok", "zone": "Kitchen", "age_s": 3, **position}
    assert tags[0] == expected | {"values": {"battery": 3.7}}
    assert client.get_json("tags", zone="kitchen", status="OK")["tags"] == tags[:1]
    assert client.get_json("tags", tag="TAG2")["tags"] == tags[1:]
    assert client.get_json("tags", status="stale")["tags"] == []
    counts = {zone["zone"]: zone["tag_count"] for zone in client.get_json("zones")["zones"]}
    assert {name: count for name, count in counts.items() if count} == {"Kitchen": 1, ZONE_NAME: 1}
    assert len(counts) == len(load_site(".").zones)
    response = client.get_json("anchors")
    assert response["connected"] is False
    assert response["anchors"][0].keys() == {"anchor", "x", "y", "floor", "state"}


@pytest.mark.parametrize("limit", [7, 500])
def test_pages_hold_each_fix_once_in_order(client, limit):
    pages = [client.get_json("fixes", limit=limit)]
    while pages[-1]["next_from"] is not None:
        pages.append(client.get_json("fixes", limit=limit, **{"from": pages[-1]["next_from"]}))
    fixes = [(fix["t"], fix["tag"]) for page in pages for fix in page["fixes"]]
    with FixLog(LOG_PATH) as fix_log:
        assert sorted(fixes) == sorted((fix.t, fix.tag) for fix in fix_log.read_fixes())
    assert [time_s for time_s, _ in fixes] == sorted(time_s for time_s, _ in fixes)
    assert {len(page["fixes"]) for page in pages[:-1]} <= {limit, limit + 1}


def test_history_is_selected_by_tag_zone_and_period(client):
    period = {"from": MIDNIGHT_S + 100, "to": MIDNIGHT_S + 110}
    fixes = client.get_json("fixes", tag="tag2", **period)["fixes"]
    assert [fix["t"] - MIDNIGHT_S for fix in fixes] == [100, 105, 110]
    assert client.get_json("fixes", **{"from": "2001-01-01T01:00+01:00", "to": "2001-01-01T00:00Z"})["fixes"] == []
    expected = {"tag": "tag1", "zone": "Kitchen", "state": "room", **period}
    assert client.get_json("visits", zone="kitchen", **period)["visits"] == [expected]
    assert min(visit["from"] for visit in client.get_json("visits")["visits"]) == NOW_S - 1 - 86_400


def test_an_invalid_request_names_its_cause(client, monkeypatch):
    assert "unknown parameter 'name'" in client.get_error("tags", name="tag1")
    assert "repeated" in client.get_error("tags", tag=["tag1", "tag2"])
    for name, key in (("tags", "tag"), ("tags", "zone"), ("tags", "status"), ("fixes", "tag"), ("visits", "zone")):
        assert "'nowhere'" in client.get_error(name, **{key: "nowhere"})
    assert "'stale', 'away'" in client.get_error("tags", status="silent")
    for text in ("nan", "inf", "-1", "yesterday", "2027-01-31T18:30", "2027-01-31", ""):
        assert f"to is {text!r}" in client.get_error("fixes", to=text)
    for text in ("0", "10001", "1.5", "9" * 5000):
        assert "limit is" in client.get_error("fixes", limit=text)
    assert "later than" in client.get_error("visits", **{"from": 2, "to": 1})
    monkeypatch.setattr(json_api, "MAX_VISIT_TAG_DAYS", 1.5)
    assert "tag-days" in client.get_error("visits")
    assert client.get_json("visits", tag="tag1")["visits"]
    assert get_http_status(client.url + "api/v1/tags", b"{}") == 405


def test_the_metrics_parse_and_count_fixes_tags_and_zones(client):
    families = text_string_to_metric_families(client.get_text("metrics"))
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["radiofix_fixes_total", "ok"] == samples["radiofix_events_total", "enter"] == 2
    assert [samples["radiofix_fix_delay_seconds_bucket", bound] for bound in ("0.5", "2.0", "4.0")] == [0, 1, 2]
    assert [samples["radiofix_tags", status] for status in ("ok", "stale")] == [2, 0]
    assert samples["radiofix_zone_tags", ZONE_NAME] == 1
    assert samples["radiofix_anchor_state", "desk", "unknown"] == 1
    assert samples["radiofix_connected",] == 0


def test_the_api_and_the_metrics_need_the_maps_token(caplog, monkeypatch):
    monkeypatch.setattr(server_module, "_is_loopback", lambda _: False)
    monkeypatch.setenv("RADIOFIX_TOKEN", "secret+%41")
    with run_monitor(caplog) as client:
        for path in ("metrics", *(f"api/v1/{name}" for name in ("tags", "zones", "anchors", "fixes", "visits"))):
            url = client.url + path
            assert get_http_status(url) == get_http_status(url, Authorization="Bearer guess") == 401
            assert get_http_status(url, Authorization="Bearer secret+%41") == 200
            assert client.get_text(path, token="secret+%41")
