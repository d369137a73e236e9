"""Firmware updates by radio, and the rollback of a node that cannot rejoin."""

import contextlib
import json

import pytest

from radiofix.provisioning import deploy
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from support.ble_devices import make_listening_site
from support.commands import get_error_message, invoke_command, run_command
from support.firmware import patch_firmware, simulate_power_cuts
from support.sites import make_site, start_virtual_site

USER_MAIN = "import radiofix_node\nfor fix in radiofix_node.start():\n    print('my own')\n"
pytestmark = pytest.mark.usefixtures("real_micropython")


@pytest.fixture
def upgrade():
    with contextlib.ExitStack() as stack:
        yield lambda *change: stack.enter_context(patch_firmware(*change))


def read_states(port):
    return {
        row["name"]: (row["state"], row["problem"])
        for row in json.loads(run_command("status", "--port", port, "--json"))
    }


def test_every_role_updates_through_30_percent_loss_and_stays_updated(upgrade):
    site = make_listening_site(interval_s=1, still_interval_s=1)
    site.anchors[2:] = site.anchors[2:3] + site.anchors[5:6]
    with (
        start_virtual_site(site, (3, 3, 0), key=site.load_key()) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        fixes_before, build = scenarios.collect_fixes(session, 20), upgrade()
        assert "deploy" in session.health.get_status_rows()[0]["problem"]
        virtual.medium.loss_probability = 0.3
        assert set(deploy.deploy_over_radio(session, None, [], None).values()) == {"updated"}
        virtual.medium.loss_probability = 0.02
        for board in virtual.boards.values():
            board.power_on()
        session.health.statuses.clear()
        fixes_after = scenarios.collect_fixes(session, 30)
    assert [(status.build, status.trial) for status in session.health.statuses.values()] == [(build, False)] * 5
    assert fixes_before[-1].x is not None and fixes_after[-1].x is not None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("boot/startup", "import gc", "from gc import no_such_name"), "restarted"),
        (("network/radio_link", "self.rejected_count = 0", "self.rejected_count = 1 // 0"), "restarted"),
        (
            (
                "network/radio_link",
                "self.rejected_count = 0",
                "self.rejected_count = [0 for _ in iter(node.clock.idle, 1)]",
            ),
            "restarted",
        ),
        (("protocol/frame_encryption", "radiofix 2 cipher", "another cipher"), "did not reach the host"),
    ],
    ids=["fails to load", "crashes", "hangs", "cannot rejoin"],
)
def test_a_node_rolls_back_faulty_firmware(upgrade, change, cause):
    site = make_site(sleep="deep", interval_s=3, still_interval_s=3)
    with start_virtual_site(site, key=site.load_key()) as (_, port):
        upgrade(*change)
        for name in ("window", "tag1"):
            assert f"kept what it had: the new firmware {cause}" in get_error_message(
                "deploy", "--port", port, "--to", name
            )
        assert {state for state, _ in read_states(port).values()} == {"ok"}


@pytest.mark.parametrize("fault", ["", "self.rejected_count = 1 // 0"])
def test_a_tag_with_a_user_main_py_confirms_good_firmware_and_rolls_back_faulty_firmware(upgrade, fault):
    site = make_site(interval_s=1, still_interval_s=1)
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        virtual.boards["tag1"].directory.joinpath("main.py").write_text(USER_MAIN)
        upgrade("network/radio_link", "self.rejected_count = 0", fault or "self.rejected_count = 0 * 1")
        output = invoke_command("deploy", "--port", port, "--to", "tag1").stdout
        assert ("kept what it had" if fault else "updated") in output
        virtual.sleep(400)
        assert read_states(port)["tag1"][0] == "ok"
        assert protocol.WATCHDOG_RESET not in virtual.boards["tag1"].reset_causes
        assert b"my own" in virtual.boards["tag1"].output


def test_a_power_cut_at_any_write_leaves_the_old_firmware_or_the_new():
    """Of the writes that receive the archive, only every 40th is tried here. The benchmark network.py tries all."""
    outcomes = simulate_power_cuts(40)
    assert len(outcomes) > 30
    assert set(outcomes) <= {"old", "new"}
    assert (outcomes[0], outcomes[-1]) == ("old", "new")
