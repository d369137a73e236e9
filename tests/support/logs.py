"""Builds logs for the site of `make_site`, and reads their history."""

import csv
import io
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from radiofix.log.fix_log import FixLog
from radiofix.monitor.visits import maintain_log
from support.commands import run_command
from support.fixes import make_fix

LOG_PATH = Path("fixes.db")
MIDNIGHT_S = datetime(2026, 3, 10).timestamp()
ROOM_X_M = {"Living room": 2, "Kitchen": 10}


def make_stay(room, start_s, end_s, interval_s=1, tag="tag1", node=1001):
    """Return a tag's fixes in `room`, with both ends included. Times are seconds after MIDNIGHT_S."""
    scan = {"desk": -50.0, "hall": -60.5, "window": -71.0, "door": -44.5}
    return [
        replace(make_fix(MIDNIGHT_S + offset_s, ROOM_X_M[room], 2, tag, node=node, scan=scan), next_s=interval_s)
        for offset_s in range(start_s, end_s + 1, interval_s)
    ]


def add_fixes(*stays):
    with FixLog(LOG_PATH) as log:
        for fixes in stays:
            for fix in fixes:
                log.add_fix(fix)
        log.commit()


def run_maintenance(site, days_later=1, **limits):
    """Store the visits and apply the retention `limits`, as the monitor does."""
    with FixLog(LOG_PATH) as log:
        while maintain_log(log, site.model_copy(update=limits), MIDNIGHT_S + 86_400 * days_later):
            pass


def read_history(*options):
    """Return what `radiofix history` prints, as (zone, start, end) in seconds after MIDNIGHT_S."""
    return [
        (row["zone"], *(round(datetime.fromisoformat(row[key]).timestamp() - MIDNIGHT_S) for key in ("from", "to")))
        for row in csv.DictReader(io.StringIO(run_command("history", *options)))
    ]
