"""The office's real packets through a real Home Assistant: python benchmarks/proxies_replay.py DIRECTORY

DIRECTORY is as for real_sites.py. Remote scanners replay the walk in packets.csv in real time, `radiofix monitor` runs
with no set-up, and the room sensor is scored as in proxies.py. `make home-assistant` installs Home Assistant.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas as pd

from proxies import OFFICE, SCORING_STEP_S, Run, build_divisions, score_runs, track_with_bermuda
from radiofix.cli.output import print_table
from support.real_home_assistant import PYTHON, RealHomeAssistant

ADDRESS = "C4:11:22:33:44:55"
SENSOR = "sensor.beacon_c4_11_22_33_44_55_room"
STARTUP_TIMEOUT_S = 300


def read_room(home):
    return home.call("get_states")[SENSOR]["state"]


def replay_run(run, areas, directory):
    """Return the times and the states of the room sensor while the packets of `run` are replayed."""
    sources = {name: f"AA:00:00:00:00:{index:02X}" for index, name in enumerate(areas)}
    with RealHomeAssistant(directory / "home-assistant") as home:
        for name, area in areas.items():
            home.call("connect_proxy", sources[name], name, area)
        home.call("send_packets", [(sources[run.packets[0].anchor], ADDRESS, -80, "Beacon")])
        home.call("choose_devices", [f"Beacon ({ADDRESS})"])
        options = {
            "cwd": directory,
            "env": os.environ | {"RADIOFIX_HA_TOKEN": home.tokens["admin"]},
            "stdout": sys.stderr,
        }
        radiofix = [sys.executable, "-m", "radiofix"]
        subprocess.run([*radiofix, "init", ".", "--home-assistant", home.url], check=True, **options)
        with subprocess.Popen([*radiofix, "monitor", "--home-assistant", home.url], **options) as monitor:
            try:
                deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
                while read_room(home) == "unavailable":
                    if time.monotonic() > deadline_s:
                        raise click.ClickException(f"the monitor did not connect within {STARTUP_TIMEOUT_S} s")
                    time.sleep(1)
                packets = [(time_s, sources[name], ADDRESS, rssi, "Beacon") for time_s, name, rssi in run.packets]
                home.call("start_replay", packets)
                start_s = time.monotonic()
                rooms_by_time_s = {}
                while time.monotonic() - start_s < run.packets[-1].t:
                    room = read_room(home)
                    rooms_by_time_s[time.monotonic() - start_s] = room
                    time.sleep(SCORING_STEP_S)
            finally:
                monitor.terminate()
    return list(rooms_by_time_s), list(rooms_by_time_s.values())


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory):
    if not PYTHON.exists():
        click.echo("Skipped, since Home Assistant is not installed; run `make home-assistant`.")
        return
    scanners = pd.read_csv(directory / OFFICE / "anchors.csv", index_col="id")
    packets = pd.read_csv(directory / OFFICE / "packets.csv")
    run = Run(list(packets[["t", "anchor", "rssi"]].itertuples(index=False)), packets, [])
    find_rooms = build_divisions(scanners.to_numpy(), scanners.to_numpy())["one per scanner"]
    areas = dict(zip(scanners.index, map(str, find_rooms(scanners.to_numpy())), strict=True))
    with tempfile.TemporaryDirectory() as work_directory:
        scores = {
            "bermuda": score_runs([run], find_rooms, track_with_bermuda, areas),
            "room sensor": score_runs([run], find_rooms, replay_run, areas, Path(work_directory)),
        }
    print_table([{"method": name, "wrong_room": f"{fraction:.1%}"} for name, (fraction, _) in scores.items()])


if __name__ == "__main__":
    main()
