"""Listening anchors among many devices with rotating addresses, on the virtual site: python benchmarks/listeners.py"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from radiofix.cli.output import print_metrics
from radiofix.cli.sessions import open_gateway_session
from radiofix.integrations.devices.listeners import ListenerSource
from radiofix.integrations.devices.model_selection import select_device_model
from radiofix.integrations.devices.tracking import DeviceTracker
from radiofix.simulator import scenarios
from radiofix.site import operations
from support.ble_devices import add_ble_device, make_listening_site
from support.sites import start_virtual_site

LISTED_DEVICE_COUNT = 20
UNLISTED_DEVICE_COUNT = 200
INTERVAL_S = 2
HEAP_SAMPLE_COUNT = 6


def measure_listeners(duration_s=3600):
    """Return the gaps between fixes, the addresses found in stored files, the heap's change and the tag's delivery."""
    site = make_listening_site(interval_s=INTERVAL_S, still_interval_s=INTERVAL_S)
    rng = np.random.default_rng(0)
    for i in range(LISTED_DEVICE_COUNT):
        operations.add_device(site, f"phone {i}", f"irk:{i + 1:032x}")
    with (
        start_virtual_site(site, key=site.load_key()) as (virtual, port),
        open_gateway_session(site, [port]) as session,
    ):
        ListenerSource(DeviceTracker(session, select_device_model(session, None)[0]))
        devices = [
            add_ble_device(virtual, (*rng.uniform(0, (12, 8)), 0), irk=(i + 1).to_bytes(16), interval_s=1)
            for i in range(LISTED_DEVICE_COUNT + UNLISTED_DEVICE_COUNT)
        ]
        scenarios.collect_fixes(session, 30)
        fixes = []
        free_bytes = []
        for _ in range(HEAP_SAMPLE_COUNT):
            fixes += scenarios.collect_fixes(session, duration_s / HEAP_SAMPLE_COUNT)
            free_bytes.append([session.health.statuses[number].free for number in site.listener_numbers])
        restart_count = sum(len(board.reset_causes) - 1 for board in virtual.boards.values())
    stored_bytes = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    addresses = [address for device in devices for address in device.addresses]
    frame = pd.DataFrame([(fix.tag, fix.t, len(fix.scan)) for fix in fixes], columns=["tag", "t", "anchor_count"])
    by_tag = frame.groupby("tag")
    return {
        "devices": by_tag.ngroups - 1,
        "rotations": sum(len(device.addresses) - 2 for device in devices[:LISTED_DEVICE_COUNT]),
        "longest_gap_s": by_tag.t.agg(lambda time_s: time_s.diff().max()).drop("tag1").max(),
        "addresses_stored": sum(mac in stored_bytes or mac.hex().encode() in stored_bytes for mac in addresses),
        "heap_change_bytes": int(np.ptp(free_bytes, axis=0).max()),
        "restarts": restart_count,
        "tag_fixes_logged": by_tag.size()["tag1"] / (duration_s / INTERVAL_S),
        "tag_anchors_detected": by_tag.anchor_count.mean()["tag1"],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        print_metrics(measure_listeners(), False)
