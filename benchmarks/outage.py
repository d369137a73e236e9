"""A tag without a host, and the upload afterwards: python benchmarks/outage.py [HOURS]

An ESP32-C3 tag walks among 8 anchors and takes a fix at the default interval. Charge is modelled from the simulated
time awake and the board's datasheet currents.
"""

import itertools
import sys

from radiofix.cli.output import print_table
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from support.sites import start_virtual_site

DEFAULT_HOURS = 12
BASELINE_S = 60


def compute_time_s(trace, power_state):
    """Return the time that a board's trace spends in one of `protocol`'s power states."""
    changes = [(time_us, state) for time_us, kind, state in trace if kind == protocol.POWER]
    return sum(end[0] - start[0] for start, end in itertools.pairwise(changes) if start[1] == power_state) / 1e6


def run_outage(duration_s):
    """Return the metrics of an outage of `duration_s`."""
    site = scenarios.create_office_site(still_interval_s=scenarios.create_office_site().interval_s)
    with start_virtual_site(site) as (virtual, port), scenarios.open_session(virtual, port) as session:
        tag = virtual.boards["tag1"]
        sniffer = scenarios.FixSniffer(virtual)
        sent_s = {}

        def record_times(_):
            for key in sniffer.fix_keys:
                sent_s.setdefault(key, virtual.time())
            sniffer.fix_keys.clear()

        virtual.medium.sniffers.append(record_times)
        scenarios.collect_fixes(session, 20)
        tag.trace = []
        scenarios.collect_fixes(session, BASELINE_S)
        awake_fraction = compute_time_s(tag.trace, protocol.AWAKE) / BASELINE_S
        initial_writes = tag.flash_write_count
        tag.trace = []
        virtual.sleep(duration_s)
        virtual.boards["a1"].output.clear()  # a closed port buffers nothing
        spill_s = compute_time_s(tag.trace, protocol.AWAKE) - awake_fraction * duration_s
        write_count = tag.flash_write_count - initial_writes
        expected_keys = set(sent_s)
        resumed_s = virtual.time()
        tag.trace = []
        missing_keys = expected_keys - {fix.key for fix in session.log.read_fixes()}
        while missing_keys and virtual.time() < resumed_s + duration_s:
            missing_keys -= {fix.key for fix in session.step()}
        fixes = [fix for fix in session.log.read_fixes() if fix.key in sent_s and fix.number > 5]
        live_s = [fix.t for fix in fixes if fix.t > resumed_s]
        return {
            "fixes": len(expected_keys),
            "lost": len(missing_keys),
            "flash_operations": write_count,
            "spill_s": spill_s,
            "upload_s": virtual.time() - resumed_s,
            "upload_radio_s": compute_time_s(tag.trace, protocol.RADIO),
            "max_time_error_s": max(abs(sent_s[fix.key] - site.interval_s - fix.t) for fix in fixes),
            "max_live_interval_s": max(later - earlier for earlier, later in itertools.pairwise(live_s)),
        }


if __name__ == "__main__":
    metrics = run_outage(3600 * float(sys.argv[1] if sys.argv[1:] else DEFAULT_HOURS))
    print_table([{"metric": name, "value": value} for name, value in metrics.items()])
