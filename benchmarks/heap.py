"""Measure the free bytes in a chip's first heap area, for each kind of node: python benchmarks/heap.py [MODEL]

The node runs on the virtual site, on MicroPython for RV32IMC with an ESP32-C3's heap.
"""

import contextlib
import sys
import tempfile

from radiofix import load_model
from radiofix.cli.output import print_table
from radiofix.simulator import scenarios
from support.ble_devices import make_listening_site
from support.instruction_counts import measure_heap

ANCHOR_COUNT = 12


def main():
    """Print one row for a tag of each radio, with the model in the first argument if any, and one for a listener."""
    model = load_model(sys.argv[1]) if sys.argv[1:] else None
    heaps = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for radio in ("espnow", "ble", "wifi"):
            site = scenarios.create_office_site(ANCHOR_COUNT, radio=radio)
            heaps[f"tag, {radio}"] = measure_heap(site, "tag1", model)
        heaps["listening anchor"] = measure_heap(make_listening_site(), "desk ear")
    print_table([{"node": name, "heap_bytes": size, "free_bytes": free} for name, (size, free) in heaps.items()])


if __name__ == "__main__":
    main()
