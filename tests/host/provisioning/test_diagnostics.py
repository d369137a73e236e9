"""The self-test, known faults of real boards as the stubs model them, and `radiofix doctor`."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from radiofix import save_model, train
from radiofix.gateway import ports
from radiofix.provisioning import flash, rom_loader
from radiofix.provisioning.repl import Repl
from radiofix.simulator import scenarios
from radiofix.simulator.medium import FRAME_LOSS_PROBABILITY
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site, memory_budget
from radiofix.site.node_registry import NodeRegistry
from support.ble_devices import add_anchors
from support.commands import get_error_message, run_command
from support.sites import change_site, make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")


def prepare_flash_command(virtual, role, *options, **config):
    name = f"new {len(virtual.boards)}"
    virtual.add_blank_board(name, (2, 2, 0), **config)
    return "flash", "--port", virtual.get_port_url(name), "--role", role, "--yes", *options


def test_the_self_test_finds_a_board_that_cannot_send_at_the_sites_power():
    site = make_site(tags=())
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, _):
        assert "an anchor answered it" in run_command(*prepare_flash_command(virtual, "tag", max_txpower_dbm=8.5))
        change_site(txpower_dbm=20)
        assert "txpower_dbm = 8.5" in get_error_message(*prepare_flash_command(virtual, "tag", max_txpower_dbm=8.5))
        for board in virtual.boards.values():
            board.power_off()
        assert "no anchor in reach" in run_command(*prepare_flash_command(virtual, "anchor", "--name", "hall"))


def test_a_ble_tag_that_would_not_fit_is_rejected_by_its_budget_and_by_its_self_test(monkeypatch):
    make_site(tags=(), radio="ble")
    site = add_anchors({"gateway": (6, 4)}, 9, relay=True)
    with start_virtual_site(site, key=site.load_key(), with_model=False, board="esp32c6") as (virtual, _):
        assert "too little memory for a BLE tag" in get_error_message(*prepare_flash_command(virtual, "tag"))
        monkeypatch.setattr(memory_budget, "TAG_BYTES", 0)
        assert "failed its self-test: OSError" in get_error_message(*prepare_flash_command(virtual, "tag"))


def test_a_ble_tag_on_a_c3_passes_its_self_test_and_takes_the_largest_model_by_radio():
    make_site(tags=(), radio="ble")
    site = add_anchors({"gateway": (6, 4)}, 9, relay=True)
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, port):
        assert "self-test passed" in run_command(*prepare_flash_command(virtual, "tag"))
        save_model(scenarios.train_site_model(virtual), "surveyed.model")
        assert "updated" in run_command("deploy", "surveyed.model", "--port", port, "--to", "tag1")
        assert not any(b"Traceback" in board.output for board in virtual.boards.values())


def test_concurrently_flashed_boards_get_distinct_names(monkeypatch):
    site, outputs, write_file = make_site(tags=()), [], Repl.write_file
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:

        def flash_second_board(*arguments):
            monkeypatch.setattr(Repl, "write_file", write_file)
            outputs.append(
                flash.flash_board(
                    site, prepare_flash_command(virtual, "anchor")[2], flash.FlashRequest("anchor"), pytest.fail
                )
            )
            write_file(*arguments)

        monkeypatch.setattr(Repl, "write_file", flash_second_board)
        outputs.append(run_command(*prepare_flash_command(virtual, "anchor")))
    assert "window: anchor" in outputs[0] and "desk: anchor" in outputs[1]
    assert sorted(NodeRegistry(site, simulated=True).number_by_chip_id.values()) == [1, 2]


def test_a_model_that_would_make_the_heap_grow_is_rejected_beside_ble_and_its_advice_works():
    site = scenarios.create_office_site(30, radio="ble")
    with start_virtual_site(site.model_copy(update={"tags": []}), with_model=False) as (virtual, port):
        virtual.site, survey = site, virtual.synthesize_survey(1)
        with pytest.raises(Exception, match=r"beside BLE; .* train with --max-table-bytes") as error_info:
            virtual.add_node("tag1", "tag", (5, 5, 0), train(survey, site.get_measured_anchors()))
        virtual.add_node(
            "tag1",
            "tag",
            (5, 5, 0),
            train(survey, site.get_measured_anchors(), max_table_bytes=int(str(error_info.value).split()[-1])),
        )
        with scenarios.open_session(virtual, port) as session:
            assert scenarios.collect_fixes(session, 20)[-1].x is not None


def test_status_shows_a_channel_that_is_not_the_one_set():
    site = make_site(tags=["tag1"])
    with start_virtual_site(site, key=site.load_key(), channel_offset=1) as (virtual, port):
        virtual.sleep(6)
        rows = {row["name"]: row["problem"] for row in json.loads(run_command("status", "--port", port, "--json"))}
    assert "is on channel 7, and was set to 6" in rows["hall"]


def test_a_batch_skips_a_waking_tag(monkeypatch):
    site = make_site()
    with start_virtual_site(site, key=site.load_key()) as (virtual, _):
        virtual.sleep(5)
        port_listings = iter([{}, {virtual.get_port_url("tag1"): ""}])
        monkeypatch.setattr(ports, "find_port_after_reset", lambda name, _: name)
        monkeypatch.setattr(
            ports,
            "list_attached_ports",
            lambda: next(port_listings, None) if port_listings.__length_hint__() else raise_interrupt(),
        )
        monkeypatch.setattr("time.sleep", lambda _: None)
        assert "left as it is" in run_command("flash", "--role", "anchor", "--batch")


def raise_interrupt():
    raise KeyboardInterrupt


def test_the_loader_waits_for_a_native_port_that_returns_under_its_own_name(monkeypatch):
    usb = SimpleNamespace(device="s3", vid=ports.ESPRESSIF_VENDOR_ID, location="1-2:1.0", description="")
    now = SimpleNamespace(s=0.0, gone_until_s=0.0)

    def run_fake_esptool(*_, **__):
        if now.gone_until_s:
            output = "Connected to ESP32-S3 on s3\nDetected flash size: 8MB"
            return subprocess.CompletedProcess([], int(now.s < now.gone_until_s), output, "")
        now.gone_until_s = now.s + 3
        return subprocess.CompletedProcess([], 2, "", "Could not open s3")

    monkeypatch.setattr(ports.list_ports, "comports", lambda: [usb] * (now.s >= now.gone_until_s))
    monkeypatch.setattr(rom_loader.subprocess, "run", run_fake_esptool)
    monkeypatch.setattr(rom_loader.time, "sleep", lambda seconds: setattr(now, "s", now.s + seconds))
    assert rom_loader.RomLoader("s3").identify_board().name == "esp32s3"


def test_doctor_measures_a_boards_timing_and_the_estimate_uses_it():
    site = make_site(tags=())
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, gateway):
        slow_costs_us = {"RADIO_START_US": 90_000, "CCM_US": 900, "WAKE_US": 3000, "BOOT_US": 900_000}
        run_command(*(command := prepare_flash_command(virtual, "tag", costs=slow_costs_us)))
        assert "has the role gateway" in get_error_message("doctor", "--port", gateway)
        measurements = json.loads(run_command("doctor", "--port", command[2], "--json"))
        assert "Radio start" in run_command("doctor", "--port", command[2])
    assert (measurements["radio_start_us"], measurements["frame_us"], measurements["wake_us"]) == pytest.approx(
        (90_000, 1000, 3000), rel=0.2
    )
    assert (measurements["simulated"], measurements["problems"], measurements["kernel_instructions"] > 1000) == (
        True,
        [],
        True,
    )
    assert 900 < measurements["restart_ms"] < 2000
    assert load_site(".").load_key().hex() not in Path("radiofix-doctor.json").read_text()
    arguments = "energy", "estimate", "--board", "esp32c3", "--battery-mah", 1000, "--site", ".", "--json"
    saved = json.loads(Path("radiofix-doctor.json").read_text()) | {
        "replies_lost": 1 - (1 - FRAME_LOSS_PROBABILITY) ** 2
    }
    Path("slow.json").write_text(json.dumps(saved | {"frame_us": 375}))  # only the radio's start is slow
    Path("slower.json").write_text(json.dumps(saved))
    assumed, measured = (json.loads(run_command(*arguments, *options)) for options in ((), ("--doctor", "slow.json")))
    assert measured["charge_per_fix_c"] - assumed["charge_per_fix_c"] == pytest.approx(0.045 * 0.09, rel=0.15)
    assert (
        json.loads(run_command(*arguments, "--doctor", "slower.json"))["charge_per_fix_c"]
        > measured["charge_per_fix_c"]
    )

    fast_restart = saved | {"restart_ms": 300, "frame_us": 375}
    Path("quick.json").write_text(json.dumps(fast_restart))
    Path("lossy.json").write_text(json.dumps(fast_restart | {"replies_lost": 0.5}))
    deep, lossy = (
        json.loads(run_command(*arguments, "--interval", 600, "--doctor", f"{name}.json"))
        for name in ("quick", "lossy")
    )
    assert (deep["sleep"], deep["charge_per_fix_c"] < lossy["charge_per_fix_c"]) == ("deep", True)
    assert "give it once" in get_error_message(*arguments, "--doctor", "quick.json", "--doctor", "lossy.json")
