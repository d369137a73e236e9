"""Sends firmware, settings and models to flashed nodes, by radio through a gateway or over one serial port."""

import logging
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from radiofix_codegen.model.model_types import Model
from radiofix_codegen.mpy import get_mpy_architecture
from radiofix_node.protocol import messages

from ..errors import RadiofixError
from ..gateway.health import make_unlisted_name
from ..gateway.node_status import NodeStatus
from ..gateway.session import RadioSession
from ..log.records import Fix
from ..site import Site
from ..site.boards import load_board
from ..site.model_history import compute_model_id
from ..site.node_registry import NodeRegistry
from ..site.sleep_policy import MAX_SLEEP_RATIO
from . import node_files
from .app_bundle import App
from .flash import get_wake_timeout_s, read_site_identity
from .repl import open_repl

log = logging.getLogger(__name__)
UPDATED = "updated"
UP_TO_DATE = "up to date"
SKIPPED = "skipped: site.toml does not list it, and it was not heard; run this again when it is on and in range"
NON_FAILURES = (UPDATED, UP_TO_DATE, SKIPPED)
_UNREACHABLE = "not reached; run this again when it is on and in range"
_ASLEEP = "not reached: it is asleep until its next heartbeat, or off; move it, and run this again"
_UNKNOWN_FILE_ERROR = "release has an unknown file"  # as every earlier firmware words it
_RECENT_STATUS_S = 60  # a node whose last status is no older is expected to answer
_MAX_DISCOVERY_S = 30  # to listen for tags that site.toml does not list
_DISCOVERY_MARGIN_S = 3  # for a tag's jitter and the relaying of its report
_ROLLBACK_TIMEOUT_S = 120  # for new firmware to reach the host, in addition to a tag's sleep intervals
_RETRY_INTERVAL_COUNT = 3  # a tag gets this many fix intervals to respond
_SLEEP_ANNOUNCEMENT_S = 15  # most moving tags have answered by then
_DEFAULT_WAIT_MARGIN_S = 30  # added to the stall timeout
_MAX_CONCURRENT_DOWNLOADS = 3  # more downloads would only queue at the gateway's serial port


def _get_reflash_reason(site: Site, node: dict[str, Any]) -> str:
    """Return why the site's settings require reflashing `node`, or an empty string."""
    if node.get("number") in site.ble_anchor_numbers and node["role"] in ("anchor", "gateway"):
        return "site.toml configures it for BLE, which only `radiofix flash` can change"
    if (node.get("number") in site.listener_numbers) != (node["role"] == "listener"):
        return "site.toml changes its `listen`, which only `radiofix flash` can change"
    changed = [key for key in ("radio", "channel", "txpower_dbm") if node.get(key, 0) not in (0, getattr(site, key))]
    return f"site.toml changes {changed[0]}, which only `radiofix flash` can change" if changed else ""


def deploy_over_serial(site: Site, model: Model | None, port: str, app: App | None = None) -> dict[str, str]:
    """Install the settings, `model` and `app` on the node at `port`, and return its result by name.

    Raises RadiofixError if the node needs reflashing, or `model` or `app` is given and it is not a tag.
    """
    with open_repl(port, get_wake_timeout_s(site)) as repl:
        board_info = repl.read_board_info()
        identity = read_site_identity(repl, board_info, site)
        if cause := _get_reflash_reason(site, identity):
            raise RadiofixError(cause)
        if (model or app is not None) and identity["role"] != "tag":
            raise RadiofixError(
                f"only tags take a model or an app, and the board on {port} is not one, nor a working gateway"
            )
        release_files = node_files.build_release_files(site, identity, model, board_info.march, app)
        try:
            repl.install_release(node_files.pack_release(release_files))
        except RadiofixError as error:
            if _UNKNOWN_FILE_ERROR not in str(error):
                raise
            raise RadiofixError(
                f"the board on {port} runs older firmware, and is unchanged; deploy by radio, or use `radiofix flash`"
            ) from error
    return {site.node_names.get(identity["number"], make_unlisted_name(identity["number"])): UPDATED}


@dataclass
class _UpdateJob:
    """The state of one node's update."""

    last_progress_s: float
    last_status_s: float  # only a later status is evaluated
    offer: bytes = b""  # the firmware archive or the release to download
    served_bytes: int = 0
    is_last_chunk_unconfirmed: bool = False  # all was served, but a later status still showed the old version
    download_start_s: float | None = None
    result: str = ""  # empty until the job ends
    rollback_timeout_s: int = 0
    needs_confirmation: bool = False  # its new firmware has reported, and is pending verification

    @property
    def is_fully_served(self) -> bool:
        return self.served_bytes >= len(self.offer)

    @property
    def needs_download(self) -> bool:
        return not self.result and (not self.is_fully_served or self.is_last_chunk_unconfirmed)

    @property
    def expected_silence_end_s(self) -> float:
        """The time until which the node may be silent: after a firmware download, its rollback deadline."""
        return self.last_progress_s + (self.rollback_timeout_s if self.is_fully_served else 0)

    def set_offer(self, offer: bytes) -> None:
        """Set the data to download. An unchanged `offer` keeps its progress."""
        if offer != self.offer:
            self.offer = offer
            self.served_bytes = 0
        self.is_last_chunk_unconfirmed = self.is_fully_served

    def record_progress(self, served_bytes: int, now_s: float) -> None:
        """Record that a chunk that ends at `served_bytes` was sent."""
        if served_bytes != self.served_bytes or self.is_last_chunk_unconfirmed:
            self.last_progress_s = now_s
        self.served_bytes = served_bytes
        self.is_last_chunk_unconfirmed = False
        self.download_start_s = self.download_start_s or now_s


class Rollout:
    """Updates the nodes `numbers` by radio, without blocking.

    If `replaces` is given, only the tags that hold a model with one of those ids are updated.
    """

    def __init__(
        self,
        session: RadioSession,
        model: Model | None,
        numbers: set[int],
        app: App | None = None,
        replaces: Container[int] | None = None,
    ) -> None:
        self._session = session
        self._site = session.site
        self._model = model
        self._model_id = compute_model_id(model) if model else None
        self._app = app
        self._app_id = None if app is None else node_files.compute_content_id(app.encode_manifest())
        self._replaces = replaces
        self.jobs: dict[int, _UpdateJob] = {}
        self.add_nodes(numbers)

    def add_nodes(self, numbers: set[int]) -> None:
        """Start a job for each of the node `numbers` that has none."""
        now_s = self._session.clock.time()
        self.jobs |= {number: _UpdateJob(now_s, now_s) for number in sorted(numbers - self.jobs.keys())}

    def get_pending_jobs(self) -> dict[int, _UpdateJob]:
        """Return the jobs that have no result yet, by node number."""
        return {number: job for number, job in self.jobs.items() if not job.result}

    def _evaluate_status(self, number: int, job: _UpdateJob, status: NodeStatus) -> None:
        """Finish `job`, confirm the node's new firmware, or choose its next download."""
        job.last_status_s = status.t
        job.needs_confirmation = False
        is_tag = status.role == "tag"
        lacks_model = is_tag and self._model_id not in (None, status.model)
        lacks_app = is_tag and self._app_id not in (None, status.app)
        march = get_mpy_architecture(status.mpy)
        settings = node_files.build_settings(self._site, status.role, load_board(status.board), number)
        node = {"role": status.role, "board": status.board, "number": number, "radio": status.radio}
        if cause := _get_reflash_reason(self._site, status.model_dump() | {"number": number}):
            job.result = cause
        elif status.version_problem and (self._replaces is not None or status.is_newer):
            job.result = status.version_problem
        elif status.version_problem and not (status.build and march):
            job.result = f"runs firmware {status.version}, which only `radiofix flash` can replace"
        elif status.trial and not status.version_problem:
            self._session.releases.offers[number] = b""
            job.needs_confirmation = True
            job.served_bytes = len(job.offer)
            job.is_last_chunk_unconfirmed = False
        elif self._replaces is not None and not (lacks_model and status.model in self._replaces):
            job.result = UP_TO_DATE
        elif not (status.version_problem or lacks_model or lacks_app) and status.settings == settings["id"]:
            job.result = UPDATED if job.offer else UP_TO_DATE
        elif status.refused and job.download_start_s and status.t > job.download_start_s:
            job.result = f"kept what it had: {status.refused}"
        elif status.version_problem:
            sleep_s = round(_RETRY_INTERVAL_COUNT * self._site.get_awake_interval_s(number)) if is_tag else 0
            job.rollback_timeout_s = _ROLLBACK_TIMEOUT_S + sleep_s
            job.set_offer(node_files.build_archive(node, str(march), job.rollback_timeout_s))
        else:
            model = self._model if lacks_model else None
            app = self._app if lacks_app else None
            release_files = node_files.build_release_files(self._site, node, model, march, app)
            job.set_offer(node_files.pack_release(release_files))

    def _update_job(self, number: int, job: _UpdateJob, now_s: float) -> None:
        """Apply the node's download progress and any new status to `job`."""
        if served_bytes := self._session.releases.served_bytes.pop(number, 0):
            job.record_progress(served_bytes, now_s)
        status = self._session.health.statuses.get(number)
        if status and status.t > job.last_status_s and not job.result:
            if not job.offer:
                job.last_progress_s = now_s
            self._evaluate_status(number, job, status)
            if job.result and self._replaces is None:
                log.info("%d of %d done", sum(bool(other.result) for other in self.jobs.values()), len(self.jobs))

    def step(self, stall_timeout_s: float) -> None:
        """Advance every job, and set the requests that the session sends next.

        A download without progress for `stall_timeout_s` does not count towards _MAX_CONCURRENT_DOWNLOADS.
        """
        now_s = self._session.clock.time()
        download_count = 0
        self._session.request_flags |= dict.fromkeys(self.jobs, 0)  # so that an exception keeps no tag awake
        for number, job in self.jobs.items():
            self._update_job(number, job, now_s)
            flags = 0 if job.result else messages.REQUEST_STATUS | messages.CONFIRM_FIRMWARE * job.needs_confirmation
            if job.needs_download and download_count < _MAX_CONCURRENT_DOWNLOADS:
                self._session.releases.offers[number] = job.offer
                flags |= messages.REQUEST_FETCH
                download_count += now_s - job.last_progress_s < stall_timeout_s
            elif job.needs_download:  # a queued job does not time out
                flags = 0
                job.last_progress_s = now_s
            if not job.result and self._site.get_heartbeat_s(number):
                flags |= messages.KEEP_AWAKE
            self._session.request_flags[number] = flags


def _find_active_nodes(session: RadioSession, fixes: Iterable[Fix] = ()) -> set[int]:
    """Return the numbers of the boards that sent one of `fixes` or a recent status, other than retired ones."""
    now_s = session.clock.time()
    numbers = {number for number, status in session.health.statuses.items() if now_s - status.t < _RECENT_STATUS_S}
    numbers |= {fix.node for fix in fixes if fix.node <= messages.MAX_NODE}
    return numbers - set(session.site.retired)


def _announce_sleeping_tags(site: Site, numbers: Iterable[int], wait_s: float | None) -> None:
    """Log each of the nodes `numbers` that may be asleep until its heartbeat, and how long the wait for it can be."""
    for number in numbers:
        if heartbeat_s := site.get_heartbeat_s(number):
            log.warning(
                "Waiting up to %d min for %s, which wakes every %d min while it is stationary. Move it to wake it now",
                math.ceil((wait_s or heartbeat_s) / 60),
                site.node_names[number],
                round(heartbeat_s / 60),
            )


def _compute_timeout_s(site: Site, number: int, stall_timeout_s: float) -> float:
    """Return how long the node `number` may make no progress. A tag with a heartbeat also gets one of those."""
    return stall_timeout_s + _DEFAULT_WAIT_MARGIN_S + MAX_SLEEP_RATIO * (site.get_heartbeat_s(number) or 0)


def deploy_over_radio(
    session: RadioSession, model: Model | None, names: list[str], wait_s: float | None, app: App | None = None
) -> dict[str, str]:
    """Update the nodes in `names`, or else all, and return each node's result by name.

    All means the site's flashed nodes and any other that reports meanwhile. A tag that only the log knows, and that
    stays silent, is SKIPPED. Ends when every node has answered, or none has progressed for `wait_s`.
    By default it waits for the next heartbeat of a sleeping tag, and logs that it does.
    Raises RadiofixError if `names` has an unknown node, or no tag to take `model` or `app`.
    """
    site, clock = session.site, session.clock
    has_tag_payload = model is not None or app is not None
    numbers = {site.get_node_number(name) for name in names}
    unlisted_tags: set[int] = set()
    if has_tag_payload and numbers and max(numbers) <= messages.MAX_ANCHOR:
        raise RadiofixError("only tags take a model or an app, and --to names none")
    discovery_end_s = clock.time()
    if not names:
        flashed_numbers = set(NodeRegistry(site, session.is_simulated).number_by_chip_id.values())
        numbers = (
            site.node_names.keys() & flashed_numbers if flashed_numbers else set(site.node_names)
        ) | _find_active_nodes(session)
        logged_tags = {number for number, status in session.health.statuses.items() if status.role == "tag"}
        unlisted_tags = logged_tags - site.node_names.keys() - set(site.retired)
        if unlisted_tags - numbers or (has_tag_payload and max(numbers, default=0) <= messages.MAX_ANCHOR):
            discovery_end_s += min(site.get_intervals_s()[1], _MAX_DISCOVERY_S) + _DISCOVERY_MARGIN_S
    rollout = Rollout(session, model, numbers, app)
    max_interval_s = max(map(site.get_awake_interval_s, (0, *site.node_names)))
    stall_timeout_s = _RETRY_INTERVAL_COUNT * max_interval_s + site.status_interval_s
    announcement_s = clock.time() + _SLEEP_ANNOUNCEMENT_S
    while (pending_jobs := rollout.get_pending_jobs()) or clock.time() < discovery_end_s:
        deadlines_s = [
            job.expected_silence_end_s + (wait_s or _compute_timeout_s(site, number, stall_timeout_s))
            for number, job in pending_jobs.items()
        ]
        if clock.time() > max(deadlines_s, default=math.inf):
            break
        if clock.time() > announcement_s:
            announcement_s = math.inf
            _announce_sleeping_tags(site, (number for number, job in pending_jobs.items() if not job.offer), wait_s)
        rollout.step(stall_timeout_s)
        fixes = session.step()
        if not names:
            rollout.add_nodes(_find_active_nodes(session, fixes))
    results = dict.fromkeys(unlisted_tags, SKIPPED)
    for number, job in rollout.jobs.items():
        results[number] = job.result or (_ASLEEP if site.get_heartbeat_s(number) else _UNREACHABLE)
    return {site.node_names.get(number, make_unlisted_name(number)): results[number] for number in sorted(results)}
