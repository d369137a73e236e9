"""Apps of several files: what is read and rejected, and how they are installed on real MicroPython."""

import json
import shutil
from pathlib import Path

import pytest

from radiofix import RadiofixError
from radiofix.provisioning import node_files
from radiofix.provisioning.app_bundle import build_app_files
from radiofix.provisioning.app_reader import MAX_APP_BYTES, MAX_APP_FILES, read_app
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_codegen.runners import micropython
from radiofix_node.hal import storage
from support.commands import get_error_message, run_command
from support.sites import change_site, make_site, start_virtual_site

MAIN = """__version__ = "1.2"
import radiofix_node
import units
from drivers import sensor

if __name__ == "__main__":
    tag = radiofix_node.start()
    for fix in tag:
        tag.send(reading=sensor.read() * units.SCALE)
"""
FILES = {
    "main.py": MAIN,
    "drivers/__init__.py": "",
    "drivers/sensor.py": "from .bus import load\n\n\ndef read():\n    return 60 // load()['divisor']\n",
    "drivers/bus.py": "import json\ndef load():\n  with open('data/config.json') as file:\n    return json.load(file)",
    "lib/units.py": "SCALE = 10\n",
    "data/config.json": '{"divisor": 2}',
}


def write_app(files):
    for path, text in files.items():
        Path("probe", path).parent.mkdir(parents=True, exist_ok=True)
        Path("probe", path).write_text(text)
    return Path("probe")


def test_caches_hidden_files_and_keys_are_left_out():
    extra_paths = ("__pycache__/main.pyc", ".env", ".git/config", "site.key", "site.key.bak", "data/devices.key")
    extra_paths += ("fixes.db", "sim/fixes.db-wal")
    directory = write_app(FILES | dict.fromkeys(extra_paths, "secret"))
    (directory / "link.txt").symlink_to("site.key")
    app = read_app(directory)
    assert (app.files.keys(), app.name, app.version) == (FILES.keys(), "probe", "1.2")
    assert build_app_files(app, "xtensawin")["app/drivers/bus.mpy"].startswith(b"M\x06")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"drivers/bus.py": "x = 1\ndef f(:\n"}, "drivers/bus.py, line 2: SyntaxError"),
        ({"main.py": "x = 1\n\nmatch x:\n    case 1: pass\n"}, "main.py, line 3: SyntaxError"),
        ({"drivers/bus.py": "def load():\n    import numpy\n"}, "drivers/bus.py, line 2: a tag has no module 'numpy'"),
        ({"drivers/bus.py": "from .spi import x\n"}, "no module 'drivers.spi'"),
        ({"main.py": "import os.path\n"}, "no module 'os.path'"),
        ({"main.py": "from . import units\n"}, r"no module '\.'"),
        ({"main.py": "try:\n    import typing\nexcept KeyError:\n    pass\n"}, "no module 'typing'"),
        ({"lib/json.py": ""}, "its own module 'json'"),
        ({"queue/1": ""}, "the firmware uses the name 'queue'"),
        ({"font.bin": "x" * MAX_APP_BYTES}, "the limit of an app is 128,000, and its largest file is probe/font.bin"),
        ({f"{index}.txt": "" for index in range(MAX_APP_FILES)}, "54 files; the limit of an app is 48"),
    ],
)
def test_an_invalid_app_is_rejected_in_one_line(files, message):
    with pytest.raises(RadiofixError, match=message) as error:
        read_app(write_app(FILES | files))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    import ulab\nexcept ImportError:\n    ulab = None\n",
        "TYPE_CHECKING = False\nif TYPE_CHECKING:\n    import typing\n",
        "import ustruct, neopixel\nfrom umqtt.simple import MQTTClient\nfrom radiofix_node.tracker import Tracker\n",
    ],
)
def test_guarded_imports_and_the_boards_modules_are_accepted(source):
    assert read_app(write_app({"main.py": source, "test_main.py": "import pytest\n"}))


def test_a_directory_needs_a_main_file():
    with pytest.raises(RadiofixError, match=r"probe has no main\.py"):
        read_app(write_app({"other.py": ""}))


@pytest.mark.parametrize("command", [("deploy",), ("flash", "--role", "tag")])
def test_a_second_app_option_is_rejected(command):
    assert "--app is given 2 times" in get_error_message(*command, "--app", "one.py", "--app", "two.py")


def run_monitor(port, duration_s):
    """Return the readings that the app sent, and the app's events."""
    output = run_command("monitor", "--port", port, "--json", "--duration", duration_s)
    lines = list(map(json.loads, output.splitlines()))
    readings = [line["values"]["reading"] for line in lines if "values" in line]
    return readings, [(line["event"], line["detail"]) for line in lines if line["event"].startswith("app_")]


@pytest.mark.usefixtures("real_micropython")
def test_a_directory_is_deployed_inherited_and_removed():
    site = make_site(interval_s=1, still_interval_s=1)
    with start_virtual_site(site, (3, 3, 0), key=site.load_key(), with_model=False) as (virtual, port):

        def get_app_columns():
            row = json.loads(run_command("status", "--port", port, "--json", "--search", "tag1"))[0]
            return row["app"], row["app_version"]

        run_command("deploy", "--app", write_app(FILES), "--port", port)
        assert run_monitor(port, 8)[0][-1] == 300
        assert get_app_columns() == ("probe", "1.2")
        assert "tag1: up to date" in run_command("deploy", "--app", "probe", "--port", port)

        change_site(still_interval_s=2)  # a release without an app
        assert "tag1: updated" in run_command("deploy", "--port", port)
        assert run_monitor(port, 8)[0][-1] == 300

        write_app({"data/config.json": '{"divisor": 0}'})
        run_command("deploy", "--app", "probe", "--over", "serial", "--port", virtual.get_port_url("tag1"))
        detail = "ZeroDivisionError: divide by zero (drivers/sensor.py, line 5)"
        assert run_monitor(port, 20)[1] == [("app_crashed", detail)]
        assert run_monitor(port, 10)[1] == []

        Path("empty.py").touch()
        run_command("deploy", "--app", "empty.py", "--port", port)
        assert run_monitor(port, 5) == ([], [("app_recovered", "")])
        assert get_app_columns() == (None, None)


@pytest.mark.usefixtures("real_micropython")
def test_a_power_cut_during_the_installation_leaves_the_old_app_or_the_new():
    def create_app(version):
        main = "from parts import module\nprint('runs', %d, module.VERSION, open('data/version').read())\n"
        files = {"main.py": main % version, "parts/module.py": f"VERSION = {version}", "data/version": str(version)}
        return read_app(write_app(files))

    site = scenarios.create_office_site(3)
    node = {"role": "tag", "board": "esp32c3"}
    march = micropython.query_architecture()
    stale_files = {f"b/{path}": data for path, data in build_app_files(create_app(0), march).items()}
    release = node_files.pack_release(node_files.build_release_files(site, node, None, march, create_app(2)))
    outcomes = []
    with VirtualSite(site, scenarios.KEY) as virtual:
        tag = virtual.add_node("tag1", "tag", (5, 5, 0), app=create_app(1))
        virtual.sleep(2)  # its first boot formats the flash
        tag.power_off()
        tag.preload_files(stale_files | {storage.STAGED: release})
        tag.power_on()
        virtual.sleep(2)  # it installs the release only after its start-up delay
        tag.power_off()
        shutil.copy(tag.directory / "flash.bin", "before.bin")
        for cut_index in range(1, 1000, 3):
            shutil.copy("before.bin", tag.directory / "flash.bin")
            tag.reset_causes.clear()
            tag.output.clear()
            tag.config["cut_at_write"] = cut_index
            tag.power_on()
            virtual.sleep(15)
            outcomes.append(bytes(tag.output).partition(b"runs ")[2][:5])
            tag.power_off()
            if tag.reset_causes.count(protocol.POWER_ON_RESET) == 1:  # the installation ended before this write
                break
    assert set(outcomes) == {b"1 1 1", b"2 2 2"}
    assert outcomes[-1] == b"2 2 2"
    assert len(outcomes) > 10
