"""The `survey` command and the getting-started guide, on a virtual site."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import radiofix
from radiofix.gateway import ports
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.simulator import scenarios, serve
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site
from radiofix.survey import survey_guide, surveyor
from support.commands import get_error_message, run_command
from support.manual import read_shell_commands
from support.sites import make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")


def test_getting_started_commands_run_verbatim(monkeypatch):
    init, cd, *steps = read_shell_commands("docs/getting-started.md")
    run_command(*init[1:])
    os.chdir(cd[1])
    Path("sim").mkdir()
    site = serve.ensure_tag_count(load_site("."), 1)
    attached_ports = {}
    run_monitor = Monitor.run
    monkeypatch.setattr(ports, "list_attached_ports", lambda: attached_ports)
    monkeypatch.setattr(Monitor, "run", lambda self, listeners, _: run_monitor(self, listeners, 60))  # then Ctrl-C
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        serve.populate_site(virtual, None, blank=True)
        virtual.boards["keys"] = virtual.boards["tag-1001"]
        for _, *arguments in steps:
            attached_ports = {virtual.get_port_url(arguments[-1] if arguments[0] == "flash" else "desk"): "USB Serial"}
            run_command(*arguments)
        with FixLog(Path("sim/fixes.db")) as log:
            tracking_result = scenarios.TrackingResult.from_fixes(virtual, list(log.read_fixes(virtual.time() - 50)))
    assert len(tracking_result.fixes) > 20
    assert tracking_result.errors_m.mean() < 1.6
    assert tracking_result.fixes[-1].tag == "keys"


@contextmanager
def start_survey_site():
    """Yield a virtual site whose tag moves to each surveyed point, and the arguments of a `survey` command for it."""
    site = make_site()
    Path("sim").mkdir()
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, port):
        serve.follow_survey(virtual)
        yield virtual, ["survey", "--port", port, "--step", 4, "--scans", 6, "-o", "survey.csv"]


def count_scans_per_point():
    return pd.read_csv("survey.csv").groupby(["x", "y"]).scan.nunique().tolist()


def test_a_survey_resumes_after_a_truncated_row():
    with start_survey_site() as (_, command):
        run_command(*command, stdin_text="\n\n")
        with Path("survey.csv").open("a") as file:
            file.write("13,3,55.1,10.0,2.0,0,desk,-6")
        assert "36 scans at 6 locations" in run_command(*command, stdin_text="\n" * 4)
    assert "13,3,55.1,10.0,2.0,0,desk,-6" in Path("survey.replaced.csv").read_text()
    assert count_scans_per_point() == [6] * 6
    assert np.nanmax(radiofix.read_survey("survey.csv").rssi_dbm) < -20


def test_a_point_can_be_skipped_or_redone_and_its_old_scans_are_archived():
    with start_survey_site() as (_, command):
        run_command(*command, stdin_text="\ns\n\nr\n\nq\n")
        assert count_scans_per_point() == [6, 6]
        original_rows = pd.read_csv("survey.csv").query("x == 2")
        assert "--step" in get_error_message(*command, "--step", 2, "--redo", 1)
        run_command(*command, "--redo", 1, stdin_text="\n")
    assert count_scans_per_point() == [6, 6]
    assert pd.read_csv("survey.csv").query("x == 2").t.min() > original_rows.t.max()
    assert set(original_rows.t) < set(pd.read_csv("survey.replaced.csv").t)


def test_a_walk_interpolates_scan_positions_between_waypoints(monkeypatch):
    Path("waypoints.csv").write_text("x,y\n1,1\n11,1\n11,7\n")
    with start_survey_site() as (virtual, command):
        tag = virtual.boards["tag1"]

        def walk_to_point(self, point, *_, **__):
            start_s = virtual.time()
            start = np.array(tag.trajectory(start_s))
            tag.set_position(lambda time_s: tuple(start + (point - start) * min((time_s - start_s) / 10, 1)))
            self._wait_until(lambda: virtual.time() >= start_s + 10)
            return ""

        tag.set_position((1, 1, 0))
        monkeypatch.setattr(survey_guide.TerminalGuide, "_prompt_at_point", walk_to_point)
        run_command(*command, "--walk", "--points", "waypoints.csv")
        survey = radiofix.read_survey("survey.csv")
        expected_rssi_dbm = [
            virtual.medium.building.compute_mean_rssi_dbm(np.array(anchor.position), survey.xyz_m)
            for anchor in virtual.site.anchors
        ]
    assert len(survey) > 60
    assert np.nanstd(survey.get_rssi_dbm(virtual.site.get_measured_anchors().names) - np.array(expected_rssi_dbm).T) < 3


def test_a_walk_stops_when_its_tag_times_out(monkeypatch):
    Path("waypoints.csv").write_text("x,y\n1,1\n5,1\n9,1\n9,5\n")
    with start_survey_site() as (virtual, command):

        def walk_to_point(self, point, *_, **__):
            if point == (9, 1, 0):
                virtual.boards["tag1"].set_position((900, 900, 0))
            arrival_s = virtual.time() + 6
            self._wait_until(lambda: virtual.time() >= arrival_s)
            return ""

        monkeypatch.setattr(survey_guide.TerminalGuide, "_prompt_at_point", walk_to_point)
        error = get_error_message(*command, "--walk", "--points", "waypoints.csv")
        assert "the tag stopped reporting" in error
        assert "the leg from (5, 1) was not saved" in error
        assert 4 < pd.read_csv("survey.csv").x.max() <= 5
        assert "the tag sent nothing for" in get_error_message(*command, "--walk", "--points", "waypoints.csv")


def test_type_ahead_records_nothing(monkeypatch):
    monkeypatch.setattr(survey_guide, "sys", mock.Mock())  # whose standard input is a terminal
    with start_survey_site() as (_, command):
        assert "0 scans" in run_command(*command, stdin_text="\n\n\n")


def test_a_file_of_another_format_is_not_modified():
    Path("other.csv").write_text("x,y,a\n1,2,-50\n")
    with start_survey_site() as (_, command):
        assert "name a new file" in get_error_message(*command, "-o", "other.csv")
    assert Path("other.csv").read_text() == "x,y,a\n1,2,-50\n"


def test_a_grid_with_too_many_points_is_rejected():
    site = scenarios.create_office_site()
    site.anchors[0].x = 1500
    with pytest.raises(radiofix.RadiofixError, match="--step"):
        surveyor.create_reference_grid(site, 0.1)


def test_commands_run_unchanged_against_the_ports_of_sim():
    make_site(interval_s=0.5)
    program = [sys.executable, "-m", "radiofix"]
    with subprocess.Popen([*program, "sim"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sim:
        try:
            port, role, _ = sim.stdout.readline().split()
            assert role == "gateway"
            with subprocess.Popen([*program, "monitor", "--port", port, "--json"], stdout=subprocess.PIPE) as monitor:
                try:
                    assert select.select([monitor.stdout], [], [], 60)[0]
                    output_lines = [monitor.stdout.readline() for _ in range(14)]
                    assert "fridge: up to date" in run_command("deploy", "--port", port)
                    assert "fridge" in run_command("status", "--port", port)  # from the log, since the port is in use
                finally:
                    monitor.kill()
        finally:
            sim.send_signal(signal.SIGTERM)
    assert sim.returncode == 0
    assert not Path(port).is_symlink()
    assert not Path("fixes.db").exists()
    assert (
        len(run_command("replay", "sim/fixes.db", "--csv").splitlines())
        > sum(b'"fix"' in line for line in output_lines)
        > 5
    )
