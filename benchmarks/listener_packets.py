"""Accuracy of listening anchors on the office's real packets: python benchmarks/listener_packets.py DIRECTORY

The packets are delivered as advertisements to the anchors of a virtual site.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import radiofix
from radiofix.cli.output import print_metrics
from radiofix.integrations.devices.listeners import ListenerSource
from radiofix.integrations.devices.tracking import DeviceTracker
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import Anchor, Device, Site
from support.ble_devices import ADVERTISING_FLAGS

MAC = bytes.fromhex("c0ffee000001")
SEEDS = range(8)


def replay_packets(model, anchors, packets, seed):
    """Return a frame of the resulting fixes, with `t` in s, and `x` and `y` in m."""
    listeners = [
        Anchor(name=name, number=number, x=x, y=y, listen=True)
        for number, (name, (x, y)) in enumerate(zip(anchors.names, anchors.xy_m, strict=True), 2)
    ]
    gateway = Anchor(name="gateway", number=1, x=10, y=8, relay=True)
    site = Site(radio="ble", anchors=[gateway, *listeners], devices=[Device(name="walker", id=MAC.hex())])
    with (
        VirtualSite(site, scenarios.KEY, seed) as virtual,
        scenarios.open_session(virtual, virtual.add_anchors()) as session,
    ):
        ListenerSource(DeviceTracker(session, model))
        scenarios.collect_fixes(session, 12)
        start_s = virtual.time()
        for packet in packets.itertuples():
            receive = virtual.boards[packet.anchor].receive
            time_us = round(1e6 * (start_s + packet.t))
            virtual.medium.schedule_at(time_us, receive, protocol.ADVERTISEMENT, packet.rssi, MAC + ADVERTISING_FLAGS)
        fixes = scenarios.collect_fixes(session, packets.t.max() + 1)
    return pd.DataFrame([(fix.t - start_s, fix.x, fix.y) for fix in fixes], columns=["t", "x", "y"])


def measure_errors(site_directory):
    """Return the mean error through the anchors, and that of `locate` on the same packets."""
    anchors = radiofix.read_anchors(site_directory / "anchors.csv")
    packets = pd.read_csv(site_directory / "packets.csv")
    model = radiofix.train(radiofix.read_survey(site_directory / "train.csv"), anchors)
    fixes = pd.concat(replay_packets(model, anchors, packets, seed) for seed in SEEDS).dropna()
    true_x_m, true_y_m = (np.interp(fixes.t, packets.t, packets[axis]) for axis in "xy")
    locate_errors_m = []
    for offset_s in np.arange(0, 1, 0.05):  # the error on a short walk depends on the phase of the scan windows
        packets[packets.t >= offset_s].to_csv("packets.csv", index=False)
        locate_errors_m.append(radiofix.evaluate(model, radiofix.read_survey("packets.csv"))["mean_m"])
    return {
        "through_anchors_m": float(np.hypot(fixes.x - true_x_m, fixes.y - true_y_m).mean()),
        "locate_m": locate_errors_m[0],
        "locate_from_any_start_m": np.mean(locate_errors_m),
    }


if __name__ == "__main__":
    office_directory = Path(sys.argv[1], "tetam-ble-walks").resolve()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        print_metrics(measure_errors(office_directory), False)
