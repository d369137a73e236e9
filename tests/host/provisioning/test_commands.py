"""Defaults and input checks of `deploy`, `flash`, `rename` and `retire`."""

import re
from pathlib import Path

import pytest

from radiofix import RadiofixError, save_model
from radiofix.provisioning import deploy
from radiofix.provisioning.flash import read_identity
from radiofix.provisioning.repl import open_repl
from radiofix.simulator import scenarios
from radiofix.simulator.serve import ensure_tag_count
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import add_tag, load_site
from radiofix.site.model_history import compute_model_id
from radiofix.site.node_registry import NodeRegistry
from radiofix.site.operations import add_device
from support.commands import get_error_message, run_command
from support.sites import get_cached_model, make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
TAG_POSITION = (3, 3, 0)


@pytest.mark.parametrize("earlier_listening_s", [0, 100])
def test_deploy_updates_a_tag_that_the_site_file_does_not_list(earlier_listening_s):
    site = make_site(tags=())
    with start_virtual_site(ensure_tag_count(site, 1), TAG_POSITION, key=site.load_key(), with_model=False) as (
        virtual,
        port,
    ):
        virtual.site = site
        model = get_cached_model(virtual)
        virtual.sleep(scenarios.STARTUP_S)
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, earlier_listening_s)
            assert deploy.deploy_over_radio(session, model, [], None)["tag-1001"] == deploy.UPDATED
            assert session.health.statuses[1001].model == compute_model_id(model)


def test_the_deploy_command_reports_an_unlisted_tag_whether_it_is_on_or_off():
    site = make_site(tags=())
    with start_virtual_site(ensure_tag_count(site, 1), TAG_POSITION, key=site.load_key(), with_model=False) as (
        virtual,
        port,
    ):
        save_model(get_cached_model(virtual), "site.model")
        assert "tag-1001: updated" in run_command("deploy", "site.model", "--port", port)
        virtual.boards["tag-1001"].power_off()
        virtual.sleep(70)
        assert "tag-1001: skipped" in run_command("deploy", "site.model", "--port", port)


def test_deploy_names_a_silent_unlisted_tag_as_skipped():
    site = make_site(tags=())
    with start_virtual_site(ensure_tag_count(site, 1), TAG_POSITION, key=site.load_key(), with_model=False) as (
        virtual,
        port,
    ):
        virtual.site = site
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, 15)
            virtual.boards["tag-1001"].power_off()
            scenarios.collect_fixes(session, 61)
            assert deploy.deploy_over_radio(session, get_cached_model(virtual), [], None)["tag-1001"] == deploy.SKIPPED


def make_site_without_txpower():
    site = make_site(tags=())
    site.path.write_text(re.sub(r"(?m)^txpower_dbm = .*\n", "", site.path.read_text()))
    return load_site(".")


def flash_and_read_txpower(virtual, board_name):
    run_command("flash", "--port", virtual.get_port_url(board_name), "--role", "anchor")
    with open_repl(virtual.get_port_url(board_name), 5) as repl:
        repl.read_board_info()
        return read_identity(repl)["txpower_dbm"]


def test_a_new_site_without_txpower_uses_a_power_that_every_board_can_transmit_at():
    site = make_site_without_txpower()
    with VirtualSite(site, site.load_key()) as virtual:
        for name in ("first", "second"):  # the second is flashed once boards.json exists
            virtual.add_blank_board(name, TAG_POSITION, max_txpower_dbm=8.5)
            assert flash_and_read_txpower(virtual, name) == 8.5
            Path("boards.json").touch()  # virtual boards are recorded in sim/


@pytest.mark.parametrize("existing_file", ["boards.json", "survey.csv", "fixes.db"])
def test_a_deployed_site_without_txpower_keeps_the_former_default(existing_file):
    site = make_site_without_txpower()
    Path(existing_file).touch()
    assert load_site(".").txpower_dbm == 20
    with VirtualSite(site, site.load_key()) as virtual:
        virtual.add_blank_board("new", TAG_POSITION)
        assert flash_and_read_txpower(virtual, "new") == 20
    Path(existing_file).unlink()
    assert load_site(".").txpower_dbm == 20


def test_a_node_of_a_copied_site_without_txpower_keeps_its_power():
    site = make_site_without_txpower()
    with VirtualSite(site.model_copy(update={"txpower_dbm": 20}), site.load_key()) as virtual:
        virtual.add_node("desk", "anchor", TAG_POSITION)
        assert flash_and_read_txpower(virtual, "desk") == 20
    assert load_site(".").txpower_dbm == 20


@pytest.mark.parametrize("name", [" ", "\u00a0\u3000", "\u200b", ""])
def test_a_blank_name_is_rejected(name):
    site = make_site(tags=["keys"])
    text = site.path.read_text()
    assert f"{name!r} is blank" in get_error_message("rename", "keys", name)
    with pytest.raises(RadiofixError, match="is blank"):
        add_tag(site, name)
    with pytest.raises(RadiofixError, match="is blank"):
        add_device(site, name, "aa:bb:cc:dd:ee:ff")
    assert site.path.read_text() == text


def test_a_stored_blank_name_loads_and_can_be_renamed():
    site = make_site(tags=["keys"])
    site.path.write_text(site.path.read_text().replace('"keys"', '" "'))
    run_command("rename", " ", "keys")
    assert load_site(".").node_names[1001] == "keys"


def test_retiring_the_only_gateway_needs_confirmation():
    site = make_site(tags=())
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (_, port):
        run_command("status", "--port", port)
    run_command("retire", "hall")
    assert "known to be a gateway" in get_error_message("retire", "Desk", stdin_text="n\n")
    assert "desk" in load_site(".").anchor_names
    run_command("retire", "desk", stdin_text="y\n")
    assert load_site(".").retired == [3, 1]


def test_one_of_two_gateways_is_retired_without_confirmation():
    site = make_site(tags=())
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        for anchor in site.anchors[:2]:
            virtual.add_node(anchor.name, "gateway", anchor.position)
        for anchor in site.anchors[:2]:
            run_command("status", "--port", virtual.get_port_url(anchor.name))
    run_command("retire", "desk")
    assert "known to be a gateway" in get_error_message("retire", "window")


def test_a_flashed_anchor_that_never_reported_may_be_the_gateway():
    NodeRegistry(make_site(tags=())).assign_number("0123456789ab", 1)
    assert "--yes" in get_error_message("retire", "desk")
    assert "is retired" in run_command("retire", "desk", "--yes")
