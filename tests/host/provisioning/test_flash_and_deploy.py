"""Flashing and updating boards that run MicroPython."""

import errno
import json
import shutil

import pytest
import serial

from radiofix import save_model, train
from radiofix.gateway import ports
from radiofix.provisioning import deploy, node_files
from radiofix.provisioning.repl import open_repl
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site
from radiofix.site.node_registry import NodeRegistry
from radiofix.tracking.filter_selection import replace_filter
from radiofix_codegen.generate import generate_program
from radiofix_codegen.runners import micropython
from radiofix_node.hal import storage
from radiofix_node.positioning.model_table import Table
from radiofix_node.protocol import messages
from support.commands import get_error_message, run_command
from support.sites import change_site, get_cached_model, make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")


@pytest.fixture
def virtual():
    site = make_site(tags=())
    with VirtualSite(site, site.load_key()) as virtual:
        yield virtual


def add_blank_board(virtual, name="new", files=None, **config):
    virtual.add_blank_board(name, (1, 1, 0), **config).preload_files(files or {})
    return virtual.get_port_url(name)


def list_files(port):
    with open_repl(port, 15) as repl:
        return repl.read_board_info().files


def make_other_model(model):
    return replace_filter(model, "kalman")


def get_model_id(model):
    return Table(generate_program(model).table).model_id


def test_boards_take_the_next_free_name_and_keep_it(virtual):
    first_port, second_port, third_port = (add_blank_board(virtual, name) for name in "123")
    assert run_command("flash", "--port", first_port, "--role", "gateway").startswith("desk: gateway on ESP32-C3")
    assert run_command("flash", "--port", second_port, "--role", "anchor").startswith("window: anchor")
    assert run_command("flash", "--port", first_port, "--role", "gateway").startswith("desk:")
    assert [anchor.name for anchor in load_site(".").gateways] == ["desk"]
    assert "Another board is 'desk'" in get_error_message(
        "flash", "--port", third_port, "--role", "anchor", "--name", "desk"
    )
    assert "no node named" in get_error_message("flash", "--port", third_port, "--role", "anchor", "--name", "nowhere")
    run_command("flash", "--port", third_port, "--role", "tag", "--name", 'Bob\'s "keys"')
    assert load_site(".").node_names[1001] == 'Bob\'s "keys"'


def test_foreign_files_are_erased_only_after_confirmation(virtual):
    port = add_blank_board(
        virtual, files={"main.py": b"while True: __import__('time').sleep_ms(50)", "data/log.txt": b"years"}
    )
    assert "data/log.txt" in get_error_message("flash", "--port", port, "--role", "tag", stdin_text="n\n")
    assert "data/log.txt" in list_files(port)
    run_command("flash", "--port", port, "--role", "tag", stdin_text="y\n")
    assert "data/log.txt" not in list_files(port)
    run_command("init", "other")
    assert "another radiofix site" in get_error_message("flash", "--port", port, "--role", "tag", "--site", "other")


def test_flash_prompts_for_one_of_several_boards(virtual, monkeypatch):
    attached_ports = {add_blank_board(virtual, name): "USB Serial" for name in "12"}
    monkeypatch.setattr(ports, "list_attached_ports", lambda: attached_ports)
    assert "several boards" in get_error_message("flash", "--role", "tag")
    run_command("flash", "--role", "tag", stdin_text="2\n")
    assert ["main.py" in list_files(port) for port in attached_ports] == [False, True]


def test_a_batch_flashes_each_board_as_it_comes(virtual, monkeypatch):
    port_listings = [{}, {add_blank_board(virtual, "1"): ""}, {}, {add_blank_board(virtual, "2"): ""}]

    def list_next_ports():
        if not port_listings:
            raise KeyboardInterrupt
        return port_listings.pop(0)

    monkeypatch.setattr(ports, "find_port_after_reset", lambda name, _: name)
    monkeypatch.setattr(ports, "list_attached_ports", list_next_ports)
    monkeypatch.setattr("time.sleep", lambda _: None)
    assert [line.split(":")[0] for line in run_command("flash", "--role", "tag", "--batch").splitlines()] == [
        "tag1",
        "tag2",
    ]


def test_a_blank_board_is_not_a_gateway(virtual):
    assert "no gateway answers" in get_error_message("status", "--port", add_blank_board(virtual))


def test_a_full_flash_is_reported(virtual):
    assert "is full" in get_error_message("flash", "--port", add_blank_board(virtual, blocks=14), "--role", "tag")


@pytest.mark.parametrize(("code", "hint"), [(errno.EBUSY, "busy"), (errno.EACCES, "dialout"), (errno.ENOENT, "cable")])
def test_a_port_that_fails_to_open_gives_a_hint(code, hint, monkeypatch):
    def raise_port_error(_):
        raise serial.SerialException(code, "could not open port")

    make_site()
    monkeypatch.setattr(serial.Serial, "open", raise_port_error)
    assert hint in get_error_message("flash", "--port", "no-such-port", "--role", "tag")


@pytest.mark.parametrize("board", ["esp32c3", "esp32c6"])
def test_a_sleeping_tag_is_updated_over_serial(board):
    site = make_site(interval_s=60)
    with start_virtual_site(site, key=site.load_key(), board=board) as (virtual, port):
        virtual.sleep(10)
        save_model(model := make_other_model(get_cached_model(virtual)), "new.model")
        change_site(interval_s=1)
        assert run_command("deploy", "new.model", "--port", virtual.get_port_url("tag1")) == "tag1: updated\n"
        rows = json.loads(run_command("status", "--port", port, "--json"))
    assert rows[-1]["model"] == f"{get_model_id(model):08x}"


def test_interrupting_a_tag_keeps_the_fixes_that_it_holds():
    site = make_site(interval_s=0.5, still_interval_s=0.5)
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        virtual.sleep(35)
        list_files(virtual.get_port_url("tag1"))
        with scenarios.open_session(virtual, port) as session:
            assert sorted(fix.number for fix in scenarios.collect_fixes(session, 30))[:70] == list(range(1, 71))


def test_a_node_stays_reachable_past_its_watchdog():
    site = make_site()
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        virtual.sleep(8)
        with open_repl(port) as repl:
            virtual.sleep(120)
            assert "main.py" in repl.read_board_info().files
        assert protocol.WATCHDOG_RESET not in virtual.boards["desk"].reset_causes


def test_settings_and_a_model_arrive_by_radio_through_30_percent_loss():
    site = make_site(tags=("one", "two"))
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        save_model(model := make_other_model(get_cached_model(virtual)), "new.model")
        change_site(mode="beacon", interval_s=1)
        virtual.medium.loss_probability = 0.3
        assert run_command("deploy", "new.model", "--port", port).count(": updated") == 7
        virtual.medium.loss_probability = 0.02
        assert run_command("deploy", "new.model", "--port", port).count(": up to date") == 7
        rows = json.loads(run_command("status", "--port", port, "--json"))
        assert [row["model"] for row in rows[-2:]] == [f"{get_model_id(model):08x}"] * 2

        change_site(channel=1)
        assert "only `radiofix flash`" in get_error_message("deploy", "--port", port)


def test_a_radio_update_resumes_across_deep_sleeps():
    site = make_site(sleep="deep")
    with (
        start_virtual_site(site, key=site.load_key()) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        tag, offsets, chunk = virtual.boards["tag1"], [], session.releases.get_chunk

        def serve_with_outages(node, request):
            offsets.append(int.from_bytes(request[-4:], "little"))
            if len(offsets) % 40 == 0:
                tag.gain_db = -99
                virtual.medium.schedule_at(virtual.medium.now_us + 6_000_000, setattr, tag, "gain_db", 0)
            return chunk(node, request)

        session.releases.get_chunk = serve_with_outages
        assert deploy.deploy_over_radio(session, make_other_model(get_cached_model(virtual)), ["tag1"], None) == {
            "tag1": "updated"
        }
    assert len(offsets) > 80
    assert offsets == sorted(offsets)
    assert tag.reset_causes.count(protocol.DEEP_SLEEP_RESET) > 6


@pytest.mark.parametrize(
    ("name", "cause"), [(storage.TEST_VECTORS, "test vectors"), (storage.TABLE, "corrupt"), (storage.KERNEL, ".mpy")]
)
def test_a_node_keeps_its_model_when_the_new_one_fails(name, cause, monkeypatch):
    site, pack_release = make_site(), node_files.pack_release
    offset = {storage.TEST_VECTORS: -20, storage.TABLE: 200, storage.KERNEL: 1}[name]
    flip_bit = lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]  # noqa: E731
    monkeypatch.setattr(node_files, "pack_release", lambda files: pack_release(files | {name: flip_bit(files[name])}))
    with start_virtual_site(site, key=site.load_key()) as (virtual, port):
        save_model(make_other_model(get_cached_model(virtual)), "new.model")
        assert cause in get_error_message("deploy", "new.model", "--port", port, "--to", "tag1")
        assert cause in get_error_message(
            "deploy", "new.model", "--port", virtual.get_port_url("tag1"), "--over", "serial"
        )
        assert (
            json.loads(run_command("status", "--port", port, "--json"))[-1]["model"]
            == f"{get_model_id(get_cached_model(virtual)):08x}"
        )


def test_a_power_cut_at_any_write_of_an_update_leaves_the_old_model_or_the_new():
    site = scenarios.create_office_site(3, report="serial", interval_s=0.5)
    with VirtualSite(site, scenarios.KEY) as virtual:
        old_model = train(virtual.synthesize_survey(4), site.get_measured_anchors(), "trilateration")
        tag = virtual.add_node("tag1", "tag", (5, 5, 0), old_model)
        # The time is quadratic in the release's size, and a model without a filter has no odometry kernel.
        new_model = replace_filter(old_model, "none")
        offer = node_files.pack_release(
            node_files.build_release_files(
                site, {"role": "tag", "board": "esp32c3"}, new_model, micropython.query_architecture()
            )
        )
        virtual.sleep(6)
        tag.power_off()
        shutil.copy(tag.directory / "flash.bin", "before.bin")
        outcomes = []
        for cut_index in range(1, 2000):
            shutil.copy("before.bin", tag.directory / "flash.bin")
            tag.reset_causes.clear()
            tag.config["cut_at_write"] = cut_index
            tag.power_on()
            virtual.sleep(3)
            with scenarios.open_session(virtual, virtual.get_port_url("tag1")) as session:
                session.releases.offers[1001], session.request_flags[1001] = offer, messages.REQUEST_FETCH
                while len(tag.reset_causes) == 1:
                    session.step()
                session.request_flags, session.releases.offers, end_s = (
                    {1001: messages.REQUEST_STATUS},
                    {},
                    virtual.time() + 30,
                )
                session.health.statuses.clear()
                while not session.health.statuses and virtual.time() < end_s:
                    session.step()
                outcomes.append(session.health.statuses[1001].model)
                assert not session.health.statuses[1001].crash
            tag.power_off()
            if tag.reset_causes.count(protocol.POWER_ON_RESET) == 1:  # the update completed before this write
                break
    assert set(outcomes) == {get_model_id(old_model), get_model_id(new_model)}
    assert outcomes[-1] == get_model_id(new_model)
    assert len(outcomes) > 50


def test_a_job_requests_its_last_chunk_again_without_losing_its_progress():
    job = deploy._UpdateJob(0, 0, rollback_timeout_s=120)
    job.set_offer(b"archive")
    job.record_progress(7, now_s=5)
    assert not job.needs_download
    job.set_offer(b"archive")  # a later status still showed the old version
    assert (job.needs_download, job.served_bytes, job.expected_silence_end_s) == (True, 7, 125)
    job.record_progress(7, now_s=9)
    assert (job.needs_download, job.last_progress_s) == (False, 9)
    job.set_offer(b"release")
    assert (job.needs_download, job.served_bytes, job.expected_silence_end_s) == (True, 0, 9)


def test_a_rejected_setting_leaves_the_node_number_unassigned(virtual):
    path = virtual.site.path
    path.write_text(path.read_text() + '\n[[tags]]\nname = "keys"\nnumber = 1001\nmotion_pin = 21\n')
    command = "flash", "--port", add_blank_board(virtual), "--role", "tag", "--name", "keys"
    assert "motion_pin 21" in get_error_message(*command)
    assert NodeRegistry(load_site("."), True).number_by_chip_id == {}
