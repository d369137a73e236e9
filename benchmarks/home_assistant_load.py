"""The custom integration's time in Home Assistant's event loop: python benchmarks/home_assistant_load.py

Simulated packets go through 30 real remote scanners at 2,000 a second, without the integration and then with it and a
subscriber. The difference in the loop's CPU time is the integration's. `make home-assistant` installs Home Assistant.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

from support.real_home_assistant import PYTHON, RealHomeAssistant

SCANNERS = [f"AA:00:00:00:00:{index:02X}" for index in range(30)]
ADDRESSES = [f"C4:00:00:00:00:{index:02X}" for index in range(100)]
PACKETS_PER_S = 2000
DURATION_S = 10
CHANGED_FRACTION = 0.1  # of the packets, whose data differs from the previous one's


def generate_packets():
    rng = np.random.default_rng(0)
    packets = []
    versions = dict.fromkeys(ADDRESSES, 0)
    for index in range(PACKETS_PER_S * DURATION_S):
        address = ADDRESSES[rng.integers(len(ADDRESSES))]
        versions[address] += rng.random() < CHANGED_FRACTION
        source = SCANNERS[rng.integers(len(SCANNERS))]
        data = f"10{versions[address] % 256:02x}"
        packets.append((index / PACKETS_PER_S, source, address, int(rng.integers(-95, -50)), None, data))
    return packets


async def measure_with_subscriber(home, packets):
    """Return the loop's CPU time in s, and the count of the readings that the subscriber received."""
    async with home.connect() as client:
        await client.send_command("radiofix/subscribe")
        receiver = asyncio.create_task(client.wait_until(lambda: False))
        cpu_s = await asyncio.to_thread(home.call, "replay_packets", packets)
        await asyncio.sleep(1)
        receiver.cancel()
        return cpu_s, len(client.readings)


def main():
    packets = generate_packets()
    with tempfile.TemporaryDirectory() as directory, RealHomeAssistant(Path(directory, "home")) as home:
        for source in SCANNERS:
            home.call("connect_proxy", source, source, f"Room {source}")
        home.call("send_packets", [packet[1:] for packet in packets])
        baseline_s = home.call("replay_packets", packets)
        print(f"Home Assistant alone: {baseline_s / DURATION_S:.2%} of a core")
        for device_count in (10, len(ADDRESSES)):
            home.call("choose_devices", ADDRESSES[:device_count])
            cpu_s, reading_count = asyncio.run(measure_with_subscriber(home, packets))
            print(
                f"{device_count} chosen devices, {reading_count:,} readings: {(cpu_s - baseline_s) / DURATION_S:+.2%}"
            )


if __name__ == "__main__":
    if PYTHON.exists():
        main()
    else:
        print("Skipped, since it needs `make home-assistant`")
