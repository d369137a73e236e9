"""Runs only the tracker, on any MicroPython board, with RSSI readings that you collect yourself.

First run `radiofix export MODEL --board esp32c3 -o out` and `mpremote mip install out/package.json`.
"""

from radiofix_node.tracker import Tracker

tracker = Tracker()
for _ in range(3):
    fix = tracker.update({"desk": -48, "window": -71, "hall": -70, "fridge": -78, "bedside": -84}, elapsed_ms=1000)
    print(fix.zone, fix.x, fix.y, fix.radius, fix.status)
