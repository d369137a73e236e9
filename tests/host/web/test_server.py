"""The web server's access control."""

import re

from playwright.sync_api import expect

from radiofix.simulator import scenarios
from radiofix.web import server as server_module
from radiofix.web.server import MapServer
from support.browser import FREE_PORT, get_http_status, open_page


def test_cross_origin_requests_are_rejected():
    with MapServer(scenarios.create_office_site(), FREE_PORT, "survey") as server:
        assert get_http_status(server.url + "state") == 200
        assert get_http_status(server.url + "state", Host="rebound.example") == 403
        assert get_http_status(server.url + "state", Origin="http://other.example") == 403


def test_a_non_loopback_address_requires_the_token(browser, monkeypatch):
    assert [server_module._is_loopback(host) for host in ("::1", "0.0.0.0", "192.168.1.2")] == [True, False, False]
    monkeypatch.setattr(server_module, "_is_loopback", lambda _: False)
    monkeypatch.setenv("RADIOFIX_TOKEN", "schlüssel 密+")
    with MapServer(scenarios.create_office_site(), FREE_PORT, "live") as server:
        base_url = server.url.split("?")[0]
        assert {get_http_status(base_url + path) for path in ("", "site", "state", "plan/0", "state?token=guess")} == {
            401
        }
        with open_page(browser, server.url) as page:
            expect(page.locator("#link")).to_have_text(re.compile("no gateway|no updates"))
