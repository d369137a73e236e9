"""Connects the map server to a running monitor, or to a log for replay."""

import contextlib
import logging
import math
import tempfile
from pathlib import Path

from aiohttp import web

from ..errors import RadiofixError
from ..log.fix_log import LOG_FILE, FixLog
from ..log.records import Event, Fix
from ..monitor import replay
from ..monitor.history import History
from ..monitor.log_selection import FixSelection
from ..monitor.loop import Listener, Monitor
from ..site import Site
from .json_api import JsonApi
from .metrics import MonitorMetrics
from .server import MapServer

log = logging.getLogger(__name__)


def serve_live_map(stack: contextlib.ExitStack, monitor: Monitor, address: str, note: str = "") -> Listener:
    """Serve the live map, the JSON API and the metrics until `stack` closes, and return the listener for them."""
    session = monitor.session
    # The server's threads have a connection of their own, so that they never share the monitor's transaction.
    log_reader = stack.enter_context(FixLog(session.log.path, create=False))
    server = MapServer(session.site, address, "live", note)
    server.history = History(log_reader, session.site)
    metrics = MonitorMetrics(session.site, server.get_published_state)
    server.routes += JsonApi(session.site, server.get_published_state, server.history).get_routes()
    server.routes.append(web.get("/metrics", metrics.send_metrics))
    stack.enter_context(server)
    log.info("Ctrl-C stops the map, which is at %s", server.url)
    monitor.on_site_change.append(server.refresh_site_response)
    next_snapshot_s = -math.inf

    def publish_state(fixes: list[Fix], events: list[Event]) -> None:
        nonlocal next_snapshot_s
        now_s = session.clock.time()
        metrics.record_step(fixes, events, now_s)
        if now_s >= next_snapshot_s:
            server.state = monitor.site_state.get_live_snapshot(session)
            next_snapshot_s = now_s + monitor.site_state.refresh_interval_s

    return publish_state


def serve_replay_map(selection: FixSelection, site: Site, address: str, note: str) -> None:
    """Serve a map that plays `selection` until Ctrl-C. Raises RadiofixError if it has no fixes."""
    fix_log = selection.fix_log
    if not selection.has_fixes():
        raise RadiofixError(f"{fix_log.path} has no fixes in that period")
    with contextlib.ExitStack() as stack:
        if selection.model:  # recomputed fixes are served from a temporary log
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            fix_log = stack.enter_context(FixLog(Path(directory, LOG_FILE)))
            replay.copy_into(fix_log, selection.read_fixes())
        history = History(fix_log, site)
        server = MapServer(site, address, "replay", note)
        server.history = history
        server.state_provider = lambda time_s: replay.get_state(
            history, time_s, selection.nodes, selection.start_s, selection.end_s
        )
        server.state_provider(None)  # derives the visits that are not stored, which a page's request would not wait for
        server.serve_until_interrupted()
