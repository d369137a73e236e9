"""A soak test: a tag runs across the wrap-around of its millisecond ticks, under interference."""

from radiofix.simulator import scenarios
from radiofix.simulator.stubs.on_cpython import aes
from radiofix_node.protocol import messages
from radiofix_node.protocol.frame_encryption import FrameCodec

from .sites import start_interference, start_virtual_site


def run_soak_test(fix_count, sample_count=5, sender_count=10):
    """Return the counts of logged fixes, lost fixes and restarts, the mean error, and each node's free heap samples."""
    site = scenarios.create_office_site(4, interval_s=0.2, still_interval_s=0.2)
    free_bytes = {number: [] for number in site.node_names}
    errors_m = []
    with (
        start_virtual_site(site, ticks_ms=2**30 - 30_000) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        start_interference(virtual, 300_000, FrameCodec(virtual.key, aes).site_id.to_bytes(2), sender_count)
        for _ in range(sample_count):
            fixes = scenarios.collect_fixes(session, site.interval_s * fix_count / sample_count + 3)
            session.request_flags = dict.fromkeys(site.node_names, messages.REQUEST_STATUS)
            fixes += scenarios.collect_fixes(session, 3)
            errors_m += list(scenarios.TrackingResult.from_fixes(virtual, fixes).errors_m)
            session.request_flags = {}
            for number, status in session.health.statuses.items():
                assert not status.crash
                free_bytes[number].append(status.free)
        restart_count = sum(len(board.reset_causes) - 1 for board in virtual.boards.values())
        metrics = {
            "fixes": len(errors_m),
            "lost": sum(session.log.count_losses()[0].values()),
            "restarts": restart_count,
        }
    return metrics | {"mean_error_m": sum(errors_m) / len(errors_m), "free_bytes": free_bytes}
