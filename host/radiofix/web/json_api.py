"""The read-only JSON API under /api/v1: the latest fixes, the anchors and zones, and the history in the log."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from aiohttp import web

from ..errors import MAX_QUOTED_CHARS, RadiofixError, format_names
from ..monitor.history import History
from ..monitor.log_selection import FixSelection, filter_visits_by_zone
from ..monitor.site_state import TAG_STATUSES, count_tags_by_zone
from ..site import Site
from .server import MAX_REQUEST_TIME_S

API_PREFIX = "/api/v1/"
DEFAULT_PAGE_SIZE = 1000
MAX_PAGE_SIZE = 10_000  # about 1.5 MB of JSON
MAX_VISIT_TAG_DAYS = 2000  # tags times days in one request, since a visit that is not stored is derived from the fixes
_DAY_S = 86_400
_MAX_LISTED_CHOICES = 10  # in an error message; enough for every status
_TAG_FIELDS = ("tag", "t", "x", "y", "z", "floor", "radius", "status", "zone", "age_s", "values")


def _get_query(request: web.Request, *names: str) -> Mapping[str, str]:
    """Return the request's parameters. Raises RadiofixError for one that is not in `names`, or is repeated."""
    for name in request.query:
        if name not in (*names, "token"):
            accepted = ", ".join(names) or "none"
            raise RadiofixError(f"unknown parameter {name[:MAX_QUOTED_CHARS]!r}; {request.path} takes {accepted}")
        if len(request.query.getall(name)) > 1:
            raise RadiofixError(f"the parameter {name} is repeated; give it once")
    return request.query


def _parse_time_s(query: Mapping[str, str], name: str, default_s: float) -> float:
    """Return the parameter `name`, in epoch seconds or ISO 8601 with an offset, as epoch seconds."""
    if name not in query:
        return default_s
    text = query[name]
    try:
        if "T" not in text:
            time_s = float(text)
        elif (timestamp := datetime.fromisoformat(text.replace(" ", "+"))).tzinfo:  # a query decodes + as a space
            time_s = timestamp.timestamp()
        else:
            time_s = math.nan
    except ValueError:
        time_s = math.nan
    if not 0 <= time_s <= MAX_REQUEST_TIME_S:
        expected = "epoch seconds, or a time such as 2027-01-31T18:30Z"
        raise RadiofixError(f"{name} is {text[:MAX_QUOTED_CHARS]!r}; expected {expected}")
    return time_s


def _parse_period_s(query: Mapping[str, str], default_duration_s: float, now_s: float) -> tuple[float, float]:
    """Return `from` and `to` in epoch seconds. By default the period has `default_duration_s`, and ends now."""
    end_s = _parse_time_s(query, "to", math.inf)
    start_s = _parse_time_s(query, "from", min(end_s, now_s) - default_duration_s)
    if start_s > end_s:
        raise RadiofixError(f"from ({start_s}) is later than to ({end_s})")
    return start_s, end_s


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value.casefold() not in map(str.casefold, choices):
        available = format_names(list(dict.fromkeys(choices)), _MAX_LISTED_CHOICES) or "none"
        raise RadiofixError(f"{name} is {value[:MAX_QUOTED_CHARS]!r}; the accepted values are {available}")


class JsonApi:
    """The handlers. `get_state` returns the live map's state, and `history` reads the log."""

    def __init__(self, site: Site, get_state: Callable[[], dict[str, Any]], history: History) -> None:
        self._site = site
        self._get_state = get_state
        self._history = history

    def get_routes(self) -> list[web.RouteDef]:
        """Return the routes, all of which are GET."""
        handlers = {
            "tags": self._send_tags,
            "zones": self._send_zones,
            "anchors": self._send_anchors,
            "fixes": self._send_fixes,
            "visits": self._send_visits,
        }
        return [web.get(API_PREFIX + name, handler) for name, handler in handlers.items()]

    @staticmethod
    def _create_live_response(state: Mapping[str, Any], **content: object) -> web.Response:
        envelope = {"t": state.get("t"), "age_s": round(state["snapshot_age_s"], 1), "connected": state["connected"]}
        return web.json_response(envelope | content)

    async def _send_tags(self, request: web.Request) -> web.Response:
        query = _get_query(request, "tag", "zone", "status")
        state = self._get_state()
        rows = state["tags"]
        choices = {
            "tag": [*self._site.tracked_names.values(), *(row["tag"] for row in rows)],
            "zone": list(count_tags_by_zone(self._site, rows)),
            "status": TAG_STATUSES,
        }
        for name in choices.keys() & query.keys():
            _check_choice(name, query[name], choices[name])
            rows = [row for row in rows if (row[name] or "").casefold() == query[name].casefold()]
        return self._create_live_response(state, tags=[{key: row[key] for key in _TAG_FIELDS} for row in rows])

    async def _send_zones(self, request: web.Request) -> web.Response:
        _get_query(request)
        state = self._get_state()
        counts = count_tags_by_zone(self._site, state["tags"])
        return self._create_live_response(state, zones=[{"zone": name, "tag_count": counts[name]} for name in counts])

    async def _send_anchors(self, request: web.Request) -> web.Response:
        _get_query(request)
        state = self._get_state()
        states = dict(state["anchors"])
        anchors = [
            {"anchor": anchor.name, **anchor.model_dump(include={"x", "y", "floor"})}
            | {"state": states.get(anchor.name, "unknown")}
            for anchor in self._site.anchors
        ]
        return self._create_live_response(state, anchors=anchors)

    async def _send_fixes(self, request: web.Request) -> web.Response:
        query = _get_query(request, "tag", "from", "to", "limit")
        start_s, end_s = _parse_period_s(query, math.inf, 0)
        limit = query.get("limit", str(DEFAULT_PAGE_SIZE))
        if not (limit.isdecimal() and len(limit) <= len(str(MAX_PAGE_SIZE)) and 1 <= int(limit) <= MAX_PAGE_SIZE):
            raise RadiofixError(f"limit is {limit[:MAX_QUOTED_CHARS]!r}; expected 1 to {MAX_PAGE_SIZE}")
        selection = FixSelection(self._history.log, self._find_nodes(query), start_s, end_s)
        fixes, next_s = await asyncio.to_thread(selection.read_page, int(limit))
        return web.json_response({"fixes": [fix.to_summary() for fix in fixes], "next_from": next_s})

    async def _send_visits(self, request: web.Request) -> web.Response:
        query = _get_query(request, "tag", "zone", "from", "to")
        return web.json_response({"visits": await asyncio.to_thread(self._read_visits, query)})

    def _find_nodes(self, query: Mapping[str, str]) -> list[int] | None:
        """Return the nodes that the parameter `tag` names, or None if it is absent."""
        if "tag" not in query:
            return None
        tag_names = self._history.log.get_tag_names() | self._site.tracked_names
        _check_choice("tag", query["tag"], list(tag_names.values()))
        return [node for node, name in tag_names.items() if name.casefold() == query["tag"].casefold()]

    def _read_visits(self, query: Mapping[str, str]) -> list[dict[str, Any]]:
        history = self._history
        first_s, last_s = history.log.get_time_span_s() or (0, 0)
        start_s, end_s = _parse_period_s(query, _DAY_S, last_s)
        nodes = self._find_nodes(query)
        tag_days = len(nodes or history.log.get_tag_names()) * (min(end_s, last_s) - max(start_s, first_s)) / _DAY_S
        if tag_days > MAX_VISIT_TAG_DAYS:
            raise RadiofixError(
                f"the request covers {tag_days:,.0f} tag-days, and the limit is {MAX_VISIT_TAG_DAYS:,}; "
                "name a tag, or a shorter period"
            )
        visits = history.get_visits(nodes, start_s, end_s)
        if "zone" in query:
            visits = filter_visits_by_zone(history, visits, query["zone"], option_name="zone")
        return [
            {"tag": visit.tag, "zone": visit.zone, "state": visit.state, "from": visit.start_s, "to": visit.end_s}
            for visit in visits
        ]
