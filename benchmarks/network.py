"""Capacity, endurance, battery life and power cuts on the virtual site: python benchmarks/network.py [PART]..."""

import contextlib
import sys
import tempfile
from collections import Counter

from radiofix.cli.output import print_table
from radiofix.simulator import demo, scenarios
from support.battery import compare_fix_rates
from support.firmware import simulate_power_cuts
from support.soak import run_soak_test

# The mode, the tag count and the interval in s.
LOADS = [
    ("ping", 1, 1),
    ("ping", 60, 1),
    ("ping", 90, 1),
    ("ping", 500, 10),
    ("beacon", 1, 1),
    ("beacon", 150, 1),
    ("beacon", 500, 10),
]


def measure_load(mode, tag_count, interval_s):
    """Return the channel utilization, the fix counts and the mean error over one minute with 8 anchors."""
    site = scenarios.create_office_site(8, tag_count, mode=mode, interval_s=interval_s, still_interval_s=interval_s)
    with demo.start_demo_site(site) as (virtual, session):
        metrics = demo.measure_tracking(virtual, session, 60)[0]
        utilization = virtual.medium.busy_us / virtual.medium.now_us
    row = {"mode": mode, "tags": tag_count, "interval_s": interval_s, "channel_utilization": utilization}
    return row | {key: metrics[key] for key in ("fixes_sent", "fixes_logged", "mean_error_m")}


def print_capacity():
    """Print a row for each of LOADS."""
    print_table([measure_load(*load) for load in LOADS], "capacity")


def print_soak_test():
    """Print the result of 100,000 fixes."""
    print(run_soak_test(100_000))


def print_battery_life():
    """Print the battery life and the errors at a fixed and at an adaptive fix rate."""
    rows = zip(("fixed", "adaptive"), compare_fix_rates(8), strict=True)
    print_table([{"rate": name} | row for name, row in rows], "battery")


def print_power_cuts():
    """Print the count of each outcome of a power cut at every write of a firmware update."""
    print(Counter(simulate_power_cuts(1, loss_probability=0.3)))


PARTS = {"capacity": print_capacity, "soak": print_soak_test, "battery": print_battery_life, "cuts": print_power_cuts}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
            PARTS[part_name]()
