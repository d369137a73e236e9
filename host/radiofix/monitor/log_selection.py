"""Finds a site's log, and selects its fixes and visits by tag, period and zone."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError, format_names
from ..log.fix_log import LOG_FILE, FixLog
from ..log.records import Fix
from ..log.visits import VisitState
from ..site import Site, load_site, operations
from ..site.site import SIMULATION_DIRECTORY
from . import replay
from .history import History, Visit

_MAX_LISTED_ROOMS = 12
_FIRST_PAGE_WINDOW_S = 4.0  # about a page of fixes on the largest site
_LOG_TIME_STEP_S = 0.001


def _get_log_path(site: Site, simulated: bool) -> Path:
    return site.get_data_directory(simulated) / LOG_FILE


def find_log(log_path: Path | None, site_path: Path) -> Path:
    """Return `log_path`, or else the log of the site at `site_path`. Raises RadiofixError if that does not exist."""
    if not log_path:
        site = load_site(site_path)
        log_path = _get_log_path(site, simulated=False)
        simulated_path = _get_log_path(site, simulated=True)
        if simulated_path.exists() and not log_path.exists():
            raise RadiofixError(f"the site has only a simulated log; name it with --log {simulated_path}")
    if not log_path.is_file():
        raise RadiofixError(f"{log_path}: no such log")
    return log_path


def find_site_directory(fix_log: FixLog) -> Path:
    """Return the directory of the site to which `fix_log` belongs, going by the log's location."""
    directory = fix_log.path.resolve().parent
    return directory.parent if fix_log.is_simulated and directory.name == SIMULATION_DIRECTORY else fix_log.path.parent


def find_nodes(fix_log: FixLog, name: str | None) -> list[int] | None:
    """Return every node that the log has under `name`, or None for no name. Raises RadiofixError if there is none."""
    if name is None:
        return None
    names = fix_log.get_tag_names()
    nodes = [node for node, logged_name in names.items() if logged_name.casefold() == name.casefold()]
    if not nodes:
        available = format_names(sorted(set(names.values()))) or "none"
        raise RadiofixError(f"{fix_log.path} has no tag named {name!r}; it has {available}")
    return nodes


def filter_visits_by_zone(
    history: History, visits: Iterable[Visit], zone: str, option_name: str = "--zone"
) -> list[Visit]:
    """Return the visits to `zone`. Raises RadiofixError unless it is a state, or a current or visited room."""
    room_names = {room.name for room in history.site.rooms}
    if zone.casefold() not in {name.casefold() for name in (*room_names, *VisitState)}:
        room_names |= history.get_zone_names()
        if zone.casefold() not in {name.casefold() for name in room_names}:
            available = format_names(sorted(room_names), _MAX_LISTED_ROOMS) or "none"
            raise RadiofixError(f"{option_name} {zone!r} names no room; the rooms are {available}")
    return [visit for visit in visits if visit.zone.casefold() == zone.casefold()]


@dataclass(frozen=True)
class FixSelection:
    """The fixes of `nodes`, or of all if None, between two Unix times. A `model` recomputes them from their scans."""

    fix_log: FixLog
    nodes: list[int] | None
    start_s: float
    end_s: float
    model: Model | None = None
    smooth: bool = False

    @property
    def _node_filters(self) -> Sequence[int | None]:
        return self.nodes or [None]

    def has_fixes(self) -> bool:
        """Return whether any fix is selected."""
        return any(self.fix_log.get_time_span_s(self.start_s, self.end_s, node) for node in self._node_filters)

    def read_fixes(self) -> Iterable[Fix]:
        """Return the stored fixes in time order, or the recomputed ones node by node."""
        if self.model:
            streams = [
                replay.recompute_fixes(self.fix_log, self.model, self.smooth, node, self.start_s, self.end_s)
                for node in self._node_filters
            ]
            return itertools.chain(*streams)
        streams = [self.fix_log.read_fixes(self.start_s, self.end_s, node, scans=False) for node in self._node_filters]
        return heapq.merge(*streams, key=lambda fix: fix.t)

    def _find_first_time_s(self, start_s: float) -> float | None:
        spans_s = (self.fix_log.get_time_span_s(start_s, self.end_s, node) for node in self._node_filters)
        return min((span_s[0] for span_s in spans_s if span_s), default=None)

    def read_page(self, page_size: int) -> tuple[list[Fix], float | None]:
        """Return the first `page_size` stored fixes, with any more of the last one's time, and the next fix's time.

        That is None after the last page. SQLite sorts all the fixes of a query, so this reads windows that double.
        """
        fixes: list[Fix] = []
        window_s = _FIRST_PAGE_WINDOW_S
        start_s = self._find_first_time_s(self.start_s)
        while start_s is not None:
            end_s = min(start_s + window_s, self.end_s)
            for fix in replace(self, start_s=start_s, end_s=end_s).read_fixes():
                if len(fixes) >= page_size and fix.t > fixes[-1].t:
                    return fixes, fix.t
                fixes.append(fix)
            window_s *= 2
            start_s = self._find_first_time_s(end_s + _LOG_TIME_STEP_S)
        return fixes, None


def _store_node_names(site: Site) -> None:
    for simulated in (False, True):
        if (path := _get_log_path(site, simulated)).exists():
            with FixLog(path) as fix_log:
                fix_log.set_node_names(site.numbered_anchors, site.tracked_names)


def rename_node_and_history(site: Site, old_name: str, new_name: str) -> None:
    """Rename a node or a device in the site file and in the site's logs. Raises RadiofixError."""
    _store_node_names(site)  # a log detects the rename only if it has the number of the old name
    operations.rename_node(site, old_name, new_name)
    _store_node_names(site)
