"""`radiofix demo`, on both interpreters."""

import json
import time
from pathlib import Path

import pytest

from radiofix.monitor.loop import Monitor
from radiofix_codegen.runners import micropython
from support.commands import get_error_message, run_command


@pytest.mark.parametrize("mode", ["ping", "beacon"])
def test_the_demo_tracks_on_micropython(mode, real_micropython):
    metrics = json.loads(run_command("demo", "--json", "--tags", 2, "--mode", mode, "--duration", 30))
    assert metrics["interpreter"] == "micropython"
    assert metrics["fixes_logged"] == metrics["fixes_sent"] > 50
    assert metrics["mean_error_m"] < 1.6
    assert Path("radiofix-demo.png").read_bytes().startswith(b"\x89PNG")


def test_without_micropython_the_demo_runs_the_firmware_on_cpython(monkeypatch):
    monkeypatch.setattr(micropython, "find_or_install_interpreter", lambda: None)
    metrics = json.loads(run_command("demo", "--json", "--anchors", 4, "--duration", 10))
    assert metrics["interpreter"] == "cpython"
    assert metrics["mean_error_m"] < 4


def test_a_foreign_image_file_is_not_overwritten():
    Path("plan.png").write_bytes(b"\x89PNG a floor plan")
    assert "exists" in get_error_message("demo", "--picture", "plan.png")


def test_the_web_demo_logs_fixes_with_the_current_date(monkeypatch):
    run_monitor = Monitor.run
    timestamps_s = []

    def run_without_listeners(monitor, _listeners, duration_s):
        run_monitor(monitor, [], duration_s)
        timestamps_s.extend(fix.t for fix in monitor.session.log.read_fixes(0))

    monkeypatch.setattr(Monitor, "run", run_without_listeners)
    start_s = time.time()
    run_command("demo", "--listen", "127.0.0.1:0", "--anchors", 4, "--duration", 10)
    assert start_s < min(timestamps_s) <= max(timestamps_s) < time.time() + 20
