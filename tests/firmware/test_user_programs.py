"""Users' programs, including the examples, on real MicroPython."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from mpremote import mip

from radiofix import RadiofixError, Tracker, export, save_model
from radiofix.log.fix_log import FixLog
from radiofix.provisioning import node_files
from radiofix.provisioning.repl import open_repl
from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site
from radiofix.site.boards import BOARD_DIRECTORY
from radiofix_codegen.mpy import compile_mpy
from radiofix_codegen.runners import micropython
from radiofix_node.hal import storage
from radiofix_node.positioning.model_table import Table
from support.commands import get_error_message, run_command
from support.manual import ROOT
from support.sites import get_cached_model, make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
EXAMPLES = ROOT / "examples"
KITCHEN = (10, 1.5, 0)


def get_output_lines(board):
    return bytes(board.output).decode(errors="replace").splitlines()


def test_a_badge_prints_its_zone_without_a_host():
    site = make_site()
    with start_virtual_site(site.model_copy(update={"tags": []}), key=site.load_key()) as (virtual, _):
        virtual.site = site
        tag = virtual.add_node("tag1", "tag", KITCHEN, get_cached_model(virtual), (EXAMPLES / "badge.py").read_bytes())
        virtual.sleep(25)
    zone, x, y, _, status = get_output_lines(tag)[-1].split()
    assert (zone, status) == ("Kitchen", "ok")
    assert (float(x), float(y)) == pytest.approx(KITCHEN[:2], abs=2)


def test_an_app_is_deployed_by_radio_and_can_be_replaced_after_a_crash():
    site = make_site(interval_s=1, still_interval_s=1)
    Path("bad.py").write_text("import radiofix_node\nradiofix_node.start().fix()\nprint(1 // 0)\n")
    Path("typo.py").write_text("for fix in\n")
    with start_virtual_site(site, KITCHEN, key=site.load_key()) as (_, port):
        assert "line 1" in get_error_message("deploy", "--app", "typo.py", "--port", port)
        run_command("deploy", "--app", "bad.py", "--port", port)
        assert "app: ZeroDivisionError: divide by zero (bad.py, line 3)" in run_command("status", "--port", port)
        run_command("deploy", "--app", EXAMPLES / "robot.py", "--port", port)
        lines = map(json.loads, run_command("monitor", "--port", port, "--json", "--duration", 15).splitlines())
        values = [line["values"] for line in lines if "values" in line]
    assert values[-1]["in_kitchen"]
    with FixLog(Path("sim/fixes.db")) as log:
        assert list(log.read_fixes())[-1].values == values[-1]


def test_flash_keeps_the_users_own_main_py():
    site = make_site()
    user_main = (EXAMPLES / "badge.py").read_bytes()
    with start_virtual_site(site.model_copy(update={"tags": []}), key=site.load_key()) as (virtual, _):
        tag = virtual.add_blank_board("new", KITCHEN)
        port = virtual.get_port_url("new")
        run_command("flash", "--port", port, "--role", "tag")
        with open_repl(port, 15) as repl:
            repl.write_file("main.py", user_main)
        assert "main.py is kept" in run_command("flash", "--port", port, "--role", "tag")
        virtual.sleep(25)
        assert get_output_lines(tag)[-1].split()[0] == "Kitchen"  # with the initial model, which needs no survey
        assert "main.py" in get_error_message(
            "flash", "--port", port, "--role", "tag", "--firmware", "any.bin", stdin_text="n\n"
        )
        assert "main-1.py" in run_command("flash", "--port", port, "--role", "tag", "--app", EXAMPLES / "robot.py")
        with open_repl(port, 15) as repl:
            assert "main-1.py" in repl.read_board_info().files
            assert repl.read_text("main-1.py").encode() == user_main


def test_an_export_installs_with_mip_and_tracks_as_python_does():
    class FakeTransport:
        def fs_exists(self, path):
            return Path(path).exists()

        def fs_mkdir(self, path):
            Path(path).mkdir()

        def fs_writefile(self, path, data, **_):
            Path(path).write_bytes(data)

    site = make_site()
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        model = get_cached_model(virtual)
    Path("desktop.toml").write_text(
        (BOARD_DIRECTORY / "esp32c3.toml").read_text().replace("rv32imc", micropython.query_architecture())
    )
    export(model, "desktop.toml", "out")
    mip._install_package(FakeTransport(), "out/package.json", "", "lib", None, True)
    shutil.rmtree("out")
    command = [micropython.require_interpreter(), EXAMPLES / "own_readings.py"]
    environment = os.environ | {"MICROPYPATH": "lib"}
    zone, x, y, *_ = subprocess.check_output(command, env=environment, text=True).splitlines()[-1].rsplit(" ", 4)
    tracker = Tracker(model)
    readings = {"desk": -48, "window": -71, "hall": -70, "fridge": -78, "bedside": -84}
    fix = [tracker.update(readings, t) for t in range(3)][-1]
    assert (zone, float(x), float(y)) == ("Living room", fix.x, fix.y)


def test_an_unsuitable_battery_pin_is_rejected():
    site = scenarios.create_office_site()
    site.tags[0].motion_pin = site.tags[0].battery_pin = 2
    with pytest.raises(RadiofixError, match="battery_pin 2 is not usable on the ESP32-C3; use one of 0, 1, 3, 4"):
        node_files.build_release_files(site, {"role": "tag", "board": "esp32c3", "number": 1001}, None, None)


def test_a_tag_of_format_1_keeps_its_model_through_a_new_flash():
    stored = Path(__file__).parents[1] / "host" / "stored" / "1"
    shutil.copy(stored / "site.toml", ".")
    Path("site.key").write_text("00" * 32)
    site = load_site(".")
    paths = [path for path in (stored / "node").rglob("*") if path.is_file()]
    node_contents = {path.relative_to(stored / "node").as_posix(): path.read_bytes() for path in paths}
    node_contents[f"a/{storage.KERNEL}"] = compile_mpy(
        node_contents.pop("a/kernel.txt").decode(), micropython.query_architecture()
    )
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        gateway = virtual.add_anchors()
        virtual.add_blank_board("old", (3, 3, 0)).preload_files(
            node_contents | {f"{node_files.PACKAGE_DIRECTORY}node.py": b""}
        )
        run_command("flash", "--port", virtual.get_port_url("old"), "--role", "tag")
        with scenarios.open_session(virtual, gateway) as session:
            assert scenarios.collect_fixes(session, 25)[-1].x is not None
            assert session.health.statuses[1001].model == Table(node_contents[f"a/{storage.TABLE}"]).model_id


def test_a_model_follows_a_rename_and_is_rejected_for_another_layout():
    site = make_site(interval_s=1)
    with start_virtual_site(site, KITCHEN, key=site.load_key()) as (virtual, port):
        save_model(get_cached_model(virtual), "m.model")
        run_command("rename", "fridge", "freezer")
        run_command("deploy", "m.model", "--port", port)
        lines = map(json.loads, run_command("monitor", "--port", port, "--json", "--duration", 10).splitlines())
        *_, last = (line for line in lines if "freezer" in line.get("scan", ()))  # one reply in fifty is lost
        assert (last["x"], last["y"]) == pytest.approx(KITCHEN[:2], abs=1.5)
        Path("site.toml").write_text(Path("site.toml").read_text().replace("x = 11.5", "x = 3.5"))
        assert "other positions than site.toml" in get_error_message("deploy", "m.model", "--port", port)
        assert "simulated" in get_error_message("deploy", "m.model", "--port", "loop://")
