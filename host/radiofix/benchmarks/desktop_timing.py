"""A script for desktop MicroPython. It times the generated kernel, and a plain floating-point GRNN as the baseline."""

import io
import json
import math
import time

from radiofix_node.positioning.kernel_runner import Kernel
from radiofix_node.positioning.model_table import read_table
from radiofix_node.positioning.replay import replay_scans

_TWO_SIGMA_SQUARED_DB2 = 72  # for a bandwidth of 6 dB
ticks_us = time.ticks_us  # type: ignore[attr-defined]


def estimate_by_float_grnn(
    fingerprints: list[list[float]], positions: list[list[float]], scan: list[float]
) -> tuple[float, float]:
    """Return the mean x and y of `positions`, weighted by exp(-|scan - fingerprint|^2 / (2 sigma^2))."""
    squared_distances = []
    for fingerprint in fingerprints:
        squared_distance = 0.0
        for index in range(len(scan)):
            squared_distance += (scan[index] - fingerprint[index]) ** 2
        squared_distances.append(squared_distance)
    min_squared_distance = min(squared_distances)
    total_weight = sum_x = sum_y = 0.0
    for index in range(len(squared_distances)):
        weight = math.exp((min_squared_distance - squared_distances[index]) / _TWO_SIGMA_SQUARED_DB2)
        total_weight += weight
        sum_x += weight * positions[index][0]
        sum_y += weight * positions[index][1]
    return sum_x / total_weight, sum_y / total_weight


def main() -> None:
    """Write the total times in microseconds of the kernel and of the baseline to the file `times`."""
    with open("peer.json") as peer_file, open("scans", "rb") as scans_file:
        fingerprints, positions, scans = json.load(peer_file)
        records = io.BytesIO(scans_file.read())
    kernel = Kernel(read_table("model.bin"), __import__("kernel"))
    start_us = ticks_us()
    replay_scans(kernel, records, io.BytesIO())
    kernel_end_us = ticks_us()
    for scan in scans:
        estimate_by_float_grnn(fingerprints, positions, scan)
    baseline_end_us = ticks_us()
    with open("times", "w") as output_file:
        json.dump([kernel_end_us - start_us, baseline_end_us - kernel_end_us], output_file)


main()
