"""A month of `monitor` on a stepped clock: python benchmarks/month.py

Five simulated tags report every ten seconds and restart each day. Recalibration, retention and publishing are on.
"""

import contextlib
import itertools
import math
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from radiofix import locate
from radiofix.cli.output import print_table
from radiofix.gateway.session import GatewaySession
from radiofix.integrations.mqtt.publisher import Publisher
from radiofix.log.fix_log import FixLog
from radiofix.log.records import Fix
from radiofix.monitor.loop import Monitor
from radiofix.monitor.recalibration import Recalibrator
from radiofix.site import Tag
from radiofix.site.model_history import ModelHistory
from support.buildings import get_building, get_trained_model
from support.fixes import SteppedClock

DAY_S = 86_400
INTERVAL_S = 10
RETENTION_DAYS = 7


def simulate_month():
    """Yield the process's memory and the log's size after every third day. Linux only."""
    tags = [Tag(name=f"tag{i}", number=1001 + i) for i in range(5)]
    site = get_building().site.model_copy(
        update={"tags": tags, "keep_fixes_days": RETENTION_DAYS, "interval_s": INTERVAL_S}
    )
    scans, clock = get_building().simulate_walk(3000), SteppedClock(1.8e9, INTERVAL_S)
    walk = list(zip(locate(get_trained_model(), scans).itertuples(), scans.rssi_dbm.tolist(), strict=True))
    ModelHistory(Path()).add_model(get_trained_model(), "deployed", t=clock.wall_time())
    with FixLog(Path("fixes.db")) as log:
        session = GatewaySession(site, log, [], clock)
        monitor = Monitor(session)
        numbers = itertools.count()

        def add_fixes():
            session.source_online_s = clock.time()
            day, number = divmod(next(numbers), DAY_S // INTERVAL_S)
            for i, tag in enumerate(tags):
                estimate, readings = walk[(number + 500 * i) % len(walk)]
                scan = {
                    name: round(dbm) for name, dbm in zip(scans.anchors, readings, strict=True) if math.isfinite(dbm)
                }
                fields = estimate.x, estimate.y, 0.0, 0, estimate.radius, estimate.status
                session.add_fix(
                    Fix(tag.name, tag.number, day + 1, number + 1, clock.wall_time(), *fields, INTERVAL_S, 1, {}, scan)
                )

        session.sources.append(add_fixes)
        client = SimpleNamespace(publish=lambda *_, **__: None, is_connected=lambda: True)
        listeners = [
            Recalibrator(session),
            Publisher(SimpleNamespace(client=client, connection_count=1), monitor, 10, "ha"),
        ]
        for day in range(3, 31, 3):
            monitor.run(listeners, 3 * DAY_S)
            resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            log_bytes = sum(path.stat().st_size for path in Path().glob("fixes.db*"))
            yield {
                "day": day,
                "memory_mb": resident_bytes / 1e6,
                "objects": sys.getallocatedblocks(),
                "log_mb": log_bytes / 1e6,
            }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        print_table(list(simulate_month()))
