"""Accuracy and CPU load with ESPresense receivers: python benchmarks/espresense.py DIRECTORY

The real office's scans are converted to the messages that ESPresense would send. They pass through Mosquitto to the
source that `monitor` uses, on a stepped clock. Linux only.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit

from radiofix import read_anchors, read_survey, save_model, train
from radiofix.cli.output import print_table
from radiofix.gateway.session import GatewaySession
from radiofix.integrations.devices.tracking import DeviceTracker
from radiofix.integrations.espresense.source import EspresenseSource, open_broker
from radiofix.log.fix_log import FixLog
from radiofix.monitor.loop import Monitor
from radiofix.site import Anchor, Device, Site
from radiofix_codegen.filters.kalman import compute_motion_model
from support.broker import Mosquitto, wait_until
from support.buildings import Building
from support.fixes import SteppedClock

# ESPresense's defaults.
AVERAGING_WINDOW_S = 15
REPORT_INTERVAL_S = 5
MAX_DISTANCE_M = 16
PATH_LOSS_EXPONENT = 2.7

CENTROID_TIMEOUT_S = 12  # the baseline ignores older distances
CENTROID_SPEEDS_M_S = (0.05, 0.2, 0.5, 2)
WARMUP_S = 5
HOLDOUT_STEP = 4  # every fourth reference point is held out


def build_messages(scans, rssi_at_1m_dbm, max_distance_m=MAX_DISTANCE_M):
    """Return the time in s, the receiver and the payload of each message that `scans` would cause, in time order."""
    time_s = scans.time_s - scans.time_s[0]
    messages = []
    for column, receiver in enumerate(scans.anchors):
        for now_s in np.arange(column * REPORT_INTERVAL_S / len(scans.anchors), time_s[-1], REPORT_INTERVAL_S):
            window_dbm = scans.rssi_dbm[(time_s <= now_s) & (time_s > now_s - AVERAGING_WINDOW_S), column]
            if np.isfinite(window_dbm).any():
                rssi_dbm = float(np.nanmean(window_dbm))
                distance_m = 10 ** ((rssi_at_1m_dbm - rssi_dbm) / (10 * PATH_LOSS_EXPONENT))
                if distance_m <= max_distance_m:
                    messages.append((now_s, receiver, {"rssi": rssi_dbm, "distance": distance_m}))
    return sorted(messages, key=lambda message: message[0])


def build_site(anchors, device_count):
    """Return a BLE site with `anchors` as its receivers, and the devices d0, d1 and so on."""
    receivers = [Anchor(name=name, x=x, y=y) for name, (x, y) in zip(anchors.names, anchors.xy_m, strict=True)]
    return Site(radio="ble", anchors=receivers, devices=[Device(name=f"d{i}", id=f"d{i}") for i in range(device_count)])


def track_with_monitor(mosquitto, model, anchors, messages):
    """Return the time in s, x and y in m of each fix that `monitor` computes from `messages`, with shape (n, 3)."""
    clock = SteppedClock()
    fixes = []
    with FixLog(Path(tempfile.mkdtemp(dir="."), "fixes.db")) as log, open_broker(mosquitto.url) as broker:
        monitor = Monitor(GatewaySession(build_site(anchors, 1), log, [], clock))
        EspresenseSource(broker, DeviceTracker(monitor.session, model))
        wait_until(lambda: broker.inbox, lambda: mosquitto.client.publish("espresense/rooms/none/status"))
        for time_s, receiver, payload in messages:
            while clock.now_s < time_s:
                fixes += monitor.step()[0]
            topic = f"espresense/devices/d0/{receiver}"
            mosquitto.client.publish(topic, json.dumps(payload))
            wait_until(lambda topic=topic: broker.inbox and broker.inbox[-1].topic == topic)
    return np.array([(fix.t, fix.x, fix.y) for fix in fixes if fix.x is not None]).reshape(-1, 3)


def track_with_centroid(anchors, speed_m_s, messages):
    """Return the same as `track_with_monitor` by Companion's default: a 1/d^2 weighted centroid and a Kalman filter."""
    positions_m = dict(zip(anchors.names, anchors.xy_m, strict=True))
    latest_readings = {}
    fixes = []
    for time_s, receiver, payload in messages:
        latest_readings[receiver] = time_s, payload["distance"]
        weights = {
            name: distance_m**-2
            for name, (reading_s, distance_m) in latest_readings.items()
            if time_s - reading_s < CENTROID_TIMEOUT_S
        }
        xy_m = sum(weight * positions_m[name] for name, weight in weights.items()) / sum(weights.values())
        if not fixes:
            state = np.array([xy_m, [0, 0]])
            covariance = np.diag([25.0, 1])
        else:
            transition, noise = compute_motion_model(time_s - fixes[-1][0], speed_m_s)
            state = transition @ state
            covariance = transition @ covariance @ transition.T + noise
            gain = covariance[0] / (covariance[0, 0] + 1)
            state = state + np.outer(gain, xy_m - state[0])
            covariance = covariance - np.outer(gain, covariance[0])
        fixes.append((time_s, *state[0]))
    return np.array(fixes).reshape(-1, 3)


def compute_errors_m(fixes, scans):
    """Return the error of the latest of `fixes` at the time of each scan after the warm-up."""
    time_s = scans.time_s - scans.time_s[0]
    fix_index = np.searchsorted(fixes[:, 0], time_s, "right") - 1
    is_counted = (fix_index >= 0) & (time_s >= WARMUP_S)
    return np.linalg.norm(fixes[fix_index[is_counted], 1:] - scans.xyz_m[is_counted, :2], axis=1)


def compare_with_centroid(mosquitto, name, model, anchors, runs, rssi_at_1m_dbm):
    """Return both methods' mean errors. The centroid's speed parameter is tuned on these same `runs`."""
    cases = [(build_messages(scans, rssi_at_1m_dbm), scans) for scans in runs]

    def measure_mean_error_m(track):
        return np.concatenate([compute_errors_m(track(messages), scans) for messages, scans in cases]).mean()

    centroid_m = min(
        measure_mean_error_m(partial(track_with_centroid, anchors, speed)) for speed in CENTROID_SPEEDS_M_S
    )
    ours_m = measure_mean_error_m(partial(track_with_monitor, mosquitto, model, anchors))
    return {"case": name, "ours_m": ours_m, "centroid_m": centroid_m, "reduction": 1 - ours_m / centroid_m}


def measure_accuracy(site_directory, mosquitto):
    """Yield the comparison for the walks, and for a stationary device at held-out reference points."""
    survey = read_survey(site_directory / "train.csv")
    anchors = read_anchors(site_directory / "anchors.csv")
    walks = read_survey(site_directory / "test.csv")
    distances_m = np.linalg.norm(survey.xyz_m[:, None, :2] - anchors.xy_m, axis=2).clip(1)
    path_loss_db = 10 * PATH_LOSS_EXPONENT * np.log10(distances_m)
    rssi_at_1m_dbm = float(np.nanmean(survey.get_rssi_dbm(anchors.names) + path_loss_db))
    runs = [walks.select_rows(np.flatnonzero(walks.run == run)) for run in pd.unique(walks.run)]
    yield compare_with_centroid(mosquitto, "moving", train(survey, anchors), anchors, runs, rssi_at_1m_dbm)

    point_index = np.unique(survey.xyz_m, axis=0, return_inverse=True)[1]
    runs = [survey.select_rows(np.flatnonzero(point_index == i)) for i in range(0, point_index.max() + 1, HOLDOUT_STEP)]
    runs = [replace(scans, time_s=np.arange(len(scans), dtype=float)) for scans in runs]
    model = train(survey.select_rows(np.flatnonzero(point_index % HOLDOUT_STEP)), anchors)
    yield compare_with_centroid(mosquitto, "stationary, points held out", model, anchors, runs, rssi_at_1m_dbm)


def read_cpu_time_s(pid):
    """Return the user and system CPU time of a process."""
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def measure_cpu_load(mosquitto, device_count=500, warmup_s=15, duration_s=30):
    """Return the message rate and the CPU load of a `radiofix monitor` process that also publishes, in real time."""
    building = Building(30, (40, 30), gain_db=5)
    save_model(train(building.simulate_survey(4), building.anchors), "m.model")
    site = build_site(building.anchors, device_count)
    Path("site.toml").write_text(tomlkit.dumps(site.model_dump(exclude_defaults=True)))
    messages = build_messages(building.simulate_walk(warmup_s + duration_s + 1), -40, np.inf)
    options = "--espresense", mosquitto.url, "--mqtt", mosquitto.url, "--model", "m.model"
    command = [sys.executable, "-m", "radiofix", "monitor", *options]
    mosquitto.client.unsubscribe("#")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        start_s = time.monotonic()
        initial_cpu_s = None
        try:
            for time_s, receiver, payload in messages:
                time.sleep(max(start_s + time_s - time.monotonic(), 0))
                if initial_cpu_s is None and time_s >= warmup_s:
                    initial_cpu_s = read_cpu_time_s(process.pid)
                for device in range(device_count):
                    mosquitto.client.publish(f"espresense/devices/d{device}/{receiver}", json.dumps(payload))
            cores = (read_cpu_time_s(process.pid) - initial_cpu_s) / (time.monotonic() - start_s - warmup_s)
        finally:
            process.terminate()
    message_count = device_count * sum(time_s >= warmup_s for time_s, _, _ in messages)
    with FixLog(Path("fixes.db")) as log:
        located_count = len(log.get_tag_names())
    return {"messages_per_s": message_count / duration_s, "devices_located": located_count, "cores": cores}


def main():
    """Print both tables, with a broker and a working directory that are temporary."""
    site_directory = Path(sys.argv[1], "tetam-ble-walks").resolve()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        mosquitto = Mosquitto()
        mosquitto.start()
        try:
            print_table(list(measure_accuracy(site_directory, mosquitto)))
            print_table([measure_cpu_load(mosquitto)], "500 devices on 30 receivers")
        finally:
            mosquitto.stop()


if __name__ == "__main__":
    main()
