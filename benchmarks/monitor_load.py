"""`monitor` with 1,000 tags, the map and MQTT, on a stepped clock: python benchmarks/monitor_load.py [MINUTES]

Simulated fixes enter the session after the serial link, so the decoding of reports and the acknowledgements are not
counted. Each tag reports every 5 s, and a tenth of them move. One page polls the map, and the broker is a real one.
"""

import contextlib
import itertools
import logging
import math
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from radiofix.cli.output import print_table
from radiofix.gateway.session import COMMIT_INTERVAL_S, GatewaySession
from radiofix.integrations.mqtt.connect import connect
from radiofix.log.fix_log import FixLog
from radiofix.log.records import Fix
from radiofix.monitor.loop import Monitor
from radiofix.web.maps import serve_live_map
from support.broker import Mosquitto, find_free_port
from support.fixes import SteppedClock
from support.large_site import create_large_site, make_large_site_fixes

INTERVAL_S = 5
STEPS_PER_INTERVAL = round(INTERVAL_S / COMMIT_INTERVAL_S)
STEPS_PER_POLL = 2  # the page polls every 0.4 s
MOVING_TAG_STEP = 10
SPEED_M_S = 1.3
FIX_NOISE_M = 0.7
READING_COUNT = 12
REPORT_PERIOD_S = 60


def create_source(session):
    """Return the function that adds the fixes of one step to `session`."""
    site = session.site
    starts = make_large_site_fixes(site, 0)
    rng = np.random.default_rng(0)
    steps = itertools.count()

    def add_fixes():
        session.source_online_s = session.clock.time()
        interval, step = divmod(next(steps), STEPS_PER_INTERVAL)
        for index in range(step, len(starts), STEPS_PER_INTERVAL):
            start = starts[index]
            travel_m = SPEED_M_S * INTERVAL_S * interval if index % MOVING_TAG_STEP == 0 else 0
            x, y = np.round(rng.normal((math.fmod(start.x + travel_m, 200), start.y), FIX_NOISE_M), 2).tolist()
            scan = {anchor.name: -60.0 for anchor in site.anchors[index % 180 :][:READING_COUNT]}
            identity = start.tag, start.node, 1, interval + 1, session.clock.wall_time()
            session.add_fix(Fix(*identity, x, y, 0.0, 0, 3.0, "ok", INTERVAL_S, 2, {}, scan))

    return add_fixes


def create_map_client(url):
    """Return a listener that requests the map's state as an open page does."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Accept-Encoding", "gzip")]
    steps = itertools.count()
    return lambda *_: next(steps) % STEPS_PER_POLL or opener.open(f"{url}/state").read()


def measure_minutes(minute_count):
    """Yield the process's CPU load and its allocated objects after each simulated minute."""
    site = create_large_site().model_copy(update={"interval_s": INTERVAL_S, "still_interval_s": INTERVAL_S})
    with contextlib.ExitStack() as stack:
        broker = Mosquitto()
        broker.start()
        stack.callback(broker.stop)
        broker.client.unsubscribe("#")  # its own client would store every message in this process
        clock = SteppedClock(1.8e9, COMMIT_INTERVAL_S)
        session = GatewaySession(site, stack.enter_context(FixLog(Path("fixes.db"))), [], clock)
        session.sources.append(create_source(session))
        monitor = Monitor(session)
        address = f"127.0.0.1:{find_free_port()}"
        listeners = [serve_live_map(stack, monitor, address), create_map_client(f"http://{address}")]
        listeners += stack.enter_context(connect(monitor, broker.url, None, 10, None))
        for minute in range(1, minute_count + 1):
            started_cpu_s = time.process_time()
            monitor.run(listeners, REPORT_PERIOD_S)
            load = (time.process_time() - started_cpu_s) / REPORT_PERIOD_S
            yield {"minute": minute, "cores": load, "objects": sys.getallocatedblocks()}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        print_table(list(measure_minutes(int(sys.argv[1]) if sys.argv[1:] else 10)))
