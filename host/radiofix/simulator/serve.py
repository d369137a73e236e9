"""Runs a virtual site in real time, with each board on a pseudo-terminal, or its receivers on loopback."""

import asyncio
import contextlib
import json
import logging
import os
import queue
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
lazy import resource
lazy import tty

from filelock import FileLock, Timeout

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import MAX_COORDINATE_M, Model

from ..errors import RadiofixError
from ..gateway.ports import SIMULATOR_LOCK_FILE
from ..integrations.mqtt.broker import to_slug
from ..site import SURVEY_POSITION_FILE, Device, Site, Tag, load_site
from ..site.keys import read_irks
from ..site.node_registry import REGISTRY_FILE, NodeRegistry
from . import building_model, scenarios
from .devices import VirtualDevice, VirtualReceiver
from .espresense_server import EspresenseServer
from .medium import Transceiver
from .proxy_server import ProxyServer
from .virtual_board import VirtualBoard
from .virtual_site import VirtualSite

log = logging.getLogger(__name__)
CONTROLS_HELP = "Type `off NAME`, `on NAME`, `move NAME X Y [FLOOR]` or `walk NAME`. Ctrl-C stops the site."
MAX_TAG_COUNT = 200  # each board is a process
_MAX_OPEN_FILE_COUNT = 4096  # for a terminal and two pipes for each board; a shell's default is 256 or 1,024
_REPORTED_LAG_S = 2.0  # the host then starts to time out on replies
_STEP_S = 0.002  # real time between two polls of the terminals
_MAX_VIRTUAL_STEP_S = 0.02  # keeps the terminals responsive when the simulation lags
_READ_CHUNK_BYTES = 4096
_SURVEY_POLL_INTERVAL_US = 200_000
_RECEIVER_STEP_S = 0.1
_MOTION_PULSE_US = 2_000_000  # the assumed duration of a move to a fixed position
_DEFAULT_DEVICE_FIELDS = {"name": "phone", "id": "c0:ff:ee:00:00:01"}


def ensure_tag_count(site: Site, tag_count: int) -> Site:
    """Return `site` with at least `tag_count` tags. Added tags get the names that the host gives unlisted tags."""
    first_number = site.next_tag_number
    new_tags = [
        Tag(name=f"tag-{number}", number=number)
        for number in range(first_number, first_number + tag_count - len(site.tags))
    ]
    return site.model_copy(update={"tags": site.tags + new_tags})


def add_devices(virtual: VirtualSite, devices: list[Device]) -> list[VirtualDevice]:
    """Add `devices` to the site's transceivers, each on a random trajectory, and return them."""
    site = virtual.site
    irks = read_irks(site.directory) if site.is_stored else {}
    added = {
        device.name: VirtualDevice(
            virtual.medium, building_model.generate_trajectory(site, device.number), device, irks
        )
        for device in devices
    }
    virtual.transceivers |= added
    return list(added.values())


def limit_tag_count(site: Site) -> Site:
    """Return `site` with at most MAX_TAG_COUNT tags, and warn if that leaves some out."""
    if len(site.tags) > MAX_TAG_COUNT:
        log.warning(
            "Only the first %d of the site's %s tags are simulated. The others do not load the channel.",
            MAX_TAG_COUNT,
            f"{len(site.tags):,}",
        )
    return site.model_copy(update={"tags": site.tags[:MAX_TAG_COUNT]})


def raise_open_file_limit() -> None:
    """Let this process open enough files for the boards of a large site, as far as the system's hard limit allows."""
    if sys.platform != "win32":
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(_MAX_OPEN_FILE_COUNT, hard_limit)), hard_limit))


def populate_site(virtual: VirtualSite, model: Model | None, blank: bool) -> None:
    """Add a board for each anchor and tag: flashed, or with only MicroPython if `blank` is true."""
    site = virtual.site
    if blank:
        for anchor in (anchor for anchor in site.anchors if anchor.number):
            virtual.add_blank_board(anchor.name, anchor.position)
        for tag in site.tags:
            virtual.add_blank_board(tag.name, building_model.generate_trajectory(site, tag.number))
    else:
        model = model or scenarios.train_site_model(virtual)
        virtual.add_anchors()
        virtual.add_moving_tags(model)
    for tag in site.tags:
        if tag.motion_pin is not None:
            virtual.boards[tag.name].config |= {"motion_pin": tag.motion_pin, "moving": True}
    if site.listener_numbers:
        add_devices(virtual, site.devices)
    follow_survey(virtual)


def _move_transceiver(transceiver: Transceiver, position: building_model.Position | building_model.Trajectory) -> None:
    """Set `position`. A board's motion pin is high along a trajectory, and pulses for a move to a fixed position."""
    transceiver.set_position(position)
    if isinstance(board := transceiver, VirtualBoard) and board.config["motion_pin"] is not None:
        board.set_motion(True)
        board.medium.schedule_at(board.medium.now_us + _MOTION_PULSE_US, _end_motion_pulse, board)


def _end_motion_pulse(board: VirtualBoard) -> None:
    if not board.is_moving:
        board.set_motion(False)


def follow_survey(virtual: VirtualSite, previous_request: str | None = None) -> None:
    """Poll for the reference point of a running `radiofix survey`, and hold its tag there until the survey ends."""
    site = virtual.site
    path = site.directory / SURVEY_POSITION_FILE
    request = path.read_text() if path.exists() else None
    if request != previous_request and (latest_request := request or previous_request):
        number, position = json.loads(latest_request).values()
        board = (
            _find_flashed_board(virtual, number)
            or virtual.transceivers.get((site.node_names | site.tracked_names).get(number, ""))
            or virtual.boards[site.tags[0].name]
        )
        _move_transceiver(board, tuple(position) if request else building_model.generate_trajectory(site, 0))
    virtual.medium.schedule_at(virtual.medium.now_us + _SURVEY_POLL_INTERVAL_US, follow_survey, virtual, request)


def _find_flashed_board(virtual: VirtualSite, number: int) -> VirtualBoard | None:
    numbers = NodeRegistry(virtual.site, simulated=True).number_by_chip_id
    return next((board for board in virtual.boards.values() if numbers.get(board.mac.hex()) == number), None)


def _find_board(virtual: VirtualSite, name: str) -> VirtualBoard | VirtualDevice | VirtualReceiver:
    """Return the device or receiver `name`, the board that was flashed as `name`, or the one whose port has it."""
    if isinstance(transceiver := virtual.transceivers.get(name), VirtualDevice | VirtualReceiver):
        return transceiver
    site = load_site(virtual.site.path) if virtual.site.is_stored else virtual.site
    number = next(
        (
            number
            for number, node_name in site.node_names.items()
            if normalise_anchor_name(node_name) == normalise_anchor_name(name)
        ),
        -1,
    )
    return _find_flashed_board(virtual, number) or virtual.boards[name]


def handle_command(virtual: VirtualSite, line: str) -> None:
    """Execute one command of CONTROLS_HELP, or log the help if `line` is invalid."""
    try:
        match shlex.split(line):
            case ["off", name]:
                _find_board(virtual, name).power_off()
            case ["on", name]:
                _find_board(virtual, name).power_on()
            case ["move", name, x, y, *floor] if all(
                abs(float(coordinate)) < MAX_COORDINATE_M for coordinate in (x, y, *floor)
            ):
                _move_transceiver(_find_board(virtual, name), (float(x), float(y), int(*floor)))
            case ["walk", name]:
                trajectory = building_model.generate_trajectory(virtual.site, round(virtual.time()))
                _move_transceiver(_find_board(virtual, name), trajectory)
            case _:
                raise ValueError(line)
    except KeyError, ValueError, TypeError, RadiofixError:
        log.warning("%s The names are %s.", CONTROLS_HELP, ", ".join(virtual.transceivers))


@contextlib.contextmanager
def open_terminals(virtual: VirtualSite) -> Iterator[dict[str, tuple[Path, int]]]:
    """Yield, by board name, a symlink in the site's sim/ directory and the master descriptor of its terminal.

    Raises RadiofixError on Windows, or if another simulator is running for this site.
    """
    if sys.platform == "win32":
        raise RadiofixError("`sim` needs pseudo-terminals, which Windows lacks; use WSL, or `radiofix demo`")

    survey_position_path = virtual.site.directory / SURVEY_POSITION_FILE
    survey_position_path.parent.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(survey_position_path.with_name(SIMULATOR_LOCK_FILE), timeout=0))
        except Timeout:
            raise RadiofixError("`radiofix sim` is running for this site already") from None
        for stale_path in (
            survey_position_path,
            survey_position_path.with_name(REGISTRY_FILE),
        ):  # left by the previous run
            stale_path.unlink(missing_ok=True)
        terminals = {}
        for name in virtual.boards:
            master_fd, slave_fd = os.openpty()
            tty.setraw(slave_fd)
            os.set_blocking(master_fd, False)
            link = survey_position_path.with_name(to_slug(name))
            if link.is_symlink():
                link.unlink()
            link.symlink_to(os.ttyname(slave_fd))
            for cleanup in ((os.close, master_fd), (os.close, slave_fd), (Path.unlink, link)):
                stack.callback(*cleanup)
            terminals[name] = link, master_fd
        yield terminals


def _forward_bytes(board: VirtualBoard, master_fd: int) -> None:
    with contextlib.suppress(BlockingIOError):
        board.write(os.read(master_fd, _READ_CHUNK_BYTES))
    if board.output:
        with contextlib.suppress(BlockingIOError):  # the terminal's buffer is full
            os.write(master_fd, board.output)
        board.output.clear()


class LagReporter:
    """Warns when virtual time falls behind the wall clock, each time that the lag doubles, and when it ends."""

    def __init__(self) -> None:
        self._threshold_s = _REPORTED_LAG_S

    def update(self, lag_s: float) -> None:
        """Report `lag_s`, the wall-clock time less the virtual time, if that is due."""
        if lag_s > self._threshold_s:
            log.warning(
                "The simulation is %.1f s behind the wall clock, so delays and timeouts are not realistic. "
                "Simulate fewer boards, or set a longer interval_s.",
                lag_s,
            )
            self._threshold_s = 2 * lag_s
        elif lag_s < _MAX_VIRTUAL_STEP_S and self._threshold_s > _REPORTED_LAG_S:
            log.warning("The simulation has caught up with the wall clock.")
            self._threshold_s = _REPORTED_LAG_S


def run_in_real_time(
    virtual: VirtualSite, terminals: dict[str, tuple[Path, int]], commands: queue.Queue[str | None]
) -> None:
    """Run until interrupted, and execute `commands`. Warn if the host cannot keep up, and virtual time lags."""
    start_s = time.monotonic() - virtual.time()
    lag_reporter = LagReporter()
    while True:
        lag_s = time.monotonic() - start_s - virtual.time()
        lag_reporter.update(lag_s)
        virtual.sleep(min(lag_s, _MAX_VIRTUAL_STEP_S))
        for name, (_, master_fd) in terminals.items():
            _forward_bytes(virtual.boards[name], master_fd)
        if commands.qsize() and (line := commands.get()):
            handle_command(virtual, line)
        time.sleep(_STEP_S)


async def serve_receivers(
    virtual: VirtualSite, as_proxies: bool, commands: queue.Queue[str | None], announce_url: Callable[[str], None]
) -> None:
    """Serve the anchors as Home Assistant's proxies or as ESPresense nodes, until cancelled, and execute `commands`.

    Raises RadiofixError if ESPresense nodes are requested, and the site has none or has no device.
    """
    site = virtual.site
    anchors = [anchor for anchor in site.anchors if as_proxies or not anchor.number]
    if not as_proxies and not (anchors and site.devices):
        raise RadiofixError(f"--espresense needs [[devices]] in {site.path}, and anchors with no number as its nodes")
    receivers = [VirtualReceiver(virtual.medium, anchor.position, anchor.name) for anchor in anchors]
    virtual.transceivers |= {receiver.name: receiver for receiver in receivers}
    devices = add_devices(virtual, site.devices or [Device.model_validate(_DEFAULT_DEVICE_FIELDS)])
    server = ProxyServer(site, receivers, devices) if as_proxies else EspresenseServer(receivers, devices)
    async with server.serve() as url:
        announce_url(url)
        while True:
            virtual.sleep(_RECEIVER_STEP_S)
            if commands.qsize() and (line := commands.get()):
                handle_command(virtual, line)
            await asyncio.sleep(_RECEIVER_STEP_S)
