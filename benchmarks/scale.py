"""Wall time and peak memory of each command, on simulated inputs: python benchmarks/scale.py

Unix only. The exit status is non-zero if a command fails.
"""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

lazy import numpy as np
lazy import pandas as pd

lazy from radiofix.log.fix_log import FixLog
lazy from support.buildings import Building
lazy from support.fixes import make_fix

# The anchor count, the site's size in m, the spacing of reference points in m, and the scan count of each file.
SITES = {
    "small": (6, (10, 8), 2.0, 200),
    "usual": (12, (20, 16), 2.0, 20_000),
    "long": (12, (20, 16), 2.0, 200_000),
    "wide": (1000, (300, 200), 8.0, 20_000),
}
LOGS = {"small": 1000, "usual": 100_000, "long": 1_000_000}
CAPTURES = {"small": 10_000, "usual": 1_000_000, "long": 10_000_000}
COMMANDS = {
    "train": (SITES, "train {}.survey.csv -o {}.model"),
    "locate": (SITES, "locate {0}.model {0}.walk.csv"),
    "evaluate": (SITES, "evaluate {0}.model {0}.walk.csv"),
    "evaluate --report": (SITES, "evaluate {0}.model {0}.walk.csv --report {0}.html"),
    "export": (SITES, "export {0}.model --board esp32c3 -o {0}.out"),
    "bench": (SITES, "bench {0}.model {0}.walk.csv --board esp32c3"),
    "plan --anchors 8": (SITES, "plan {0}.toml --anchors 8"),
    "replay --csv": (LOGS, "replay {0}.db --csv"),
    "replay --csv --model": (LOGS, "replay {0}.db --csv --model usual.model"),
    "energy analyze": (CAPTURES, "energy analyze {0}.ppk2.csv"),
    "energy estimate": (["usual"], "energy estimate --board esp32c3 --radio espnow --interval 10 --battery-mah 1000"),
    "demo": (["usual"], "demo"),
    "--help": (["usual"], "--help"),
}


def write_inputs():
    """Write the surveys, walks, sites, logs and captures to the working directory."""
    for name, (anchors, size_m, step_m, count) in SITES.items():
        building = Building(anchors, size_m, step_m=step_m, gain_db=-20 if anchors > 100 else -10)
        survey = building.simulate_survey(max(count // len(building.site.compute_floor_grid(0, step_m)), 1))
        walk = building.simulate_walk(count)
        for kind, scans in (("survey", survey), ("walk", walk)):
            scans.to_frame().to_csv(f"{name}.{kind}.csv", index=False, float_format="%g")
        entries = (
            f'[[anchors]]\nname = "{anchor.name}"\nx = {anchor.x}\ny = {anchor.y}\n' for anchor in building.site.anchors
        )
        Path(f"{name}.toml").write_text('radio = "wifi"\n' + "".join(entries))
    walk = Building().simulate_walk(1000)
    scans = [
        {name: dbm for name, dbm in zip(walk.anchors, row, strict=True) if dbm < 0} for row in walk.rssi_dbm.tolist()
    ]
    for name, count in LOGS.items():
        with FixLog(Path(f"{name}.db")) as log:
            for i in range(count):
                log.add_fix(
                    make_fix(1.8e9 + i / 10, 1.0, 2.0, f"tag{i % 10}", node=1001 + i % 10, scan=scans[i // 10 % 1000])
                )
            log.commit()
    for name, count in CAPTURES.items():
        is_awake = np.arange(count) % 5000 < 500
        columns = {"Timestamp(ms)": np.arange(count) / 100, "Current(uA)": np.where(is_awake, 84_000.123, 130.456)}
        pd.DataFrame(columns | {"D0-D7": np.where(is_awake, "11000000", "00000000")}).to_csv(
            f"{name}.ppk2.csv", index=False
        )


def measure_command(arguments):
    """Run `radiofix` with `arguments`, and return its wall time and peak memory as text, or "failed"."""
    started_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "radiofix", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    return "failed" if status else f"{time.perf_counter() - started_s:.1f} s, {usage.ru_maxrss // 1024} MB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        # A child's peak memory includes its parent's, so this process neither imports numpy nor builds the inputs.
        writer = get_context("spawn").Process(target=write_inputs)
        writer.start()
        writer.join()
        failure_count = 0
        for name, (sizes, command) in COMMANDS.items():
            cells = [measure_command(command.format(size, size).split()) if size in sizes else "" for size in SITES]
            failure_count += cells.count("failed")
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    sys.exit(f"{failure_count} commands failed" if failure_count else 0)
