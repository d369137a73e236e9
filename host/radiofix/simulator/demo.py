"""The demo, which needs no board and no data: surveys a simulated office, trains a model, and tracks tags."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from radiofix_codegen.model.model_types import Model

from ..errors import RadiofixError
from ..evaluation import plots
from ..gateway.session import GatewaySession
from ..io.scans import Scans
from ..site import Site, Tag
from ..training.pipeline import train_quietly
from . import building_model, scenarios, wheels
from .virtual_site import VirtualSite

log = logging.getLogger(__name__)
_SURVEY_STEP_M = 2.0
_DWELL_S = 1.0  # at each reference point
_SURVEY_INTERVAL_S = 0.25
_SCAN_DURATION_S = 0.06
# Time for a lost fix to be detected, requested and retransmitted.
_DRAIN_S = 3.0
_DRAIN_INTERVALS = 8
ROBOT_NAME = "robot"


def run_survey(site: Site) -> Scans:
    """Move a tag without a model over a grid of reference points, and return the scans that the gateway received."""
    intervals = {"interval_s": _SURVEY_INTERVAL_S, "still_interval_s": _SURVEY_INTERVAL_S}
    points = site.compute_grid(_SURVEY_STEP_M)
    site = site.model_copy(update=intervals | {"tags": site.tags[:1]})

    def get_position(time_s: float) -> building_model.Position:
        x, y, floor = points[int(np.clip((time_s - scenarios.STARTUP_S) / _DWELL_S, 0, len(points) - 1))]
        return x, y, floor

    with VirtualSite(site, scenarios.KEY) as virtual, scenarios.open_session(virtual, virtual.add_anchors()) as session:
        virtual.add_node(site.tags[0].name, "tag", get_position)
        fixes = scenarios.collect_fixes(session, scenarios.STARTUP_S + _DWELL_S * len(points))
    # Discard the scans that span a move between two reference points.
    fixes = [fix for fix in fixes if fix.scan and get_position(fix.t - _SCAN_DURATION_S) == get_position(fix.t)]
    names = site.get_measured_anchors().names
    positions = np.array([get_position(fix.t) for fix in fixes])
    rssi_dbm = np.array([[fix.scan.get(name, np.nan) for name in names] for fix in fixes], np.float32)
    return Scans(names, rssi_dbm, positions * [1, 1, 0], positions[:, 2].astype(int), simulated=True)


def add_robot_to_site(site: Site) -> Site:
    """Return `site` with one more tag, which `start_demo_site` makes a robot that carries the first tag."""
    return site.model_copy(update={"tags": [*site.tags, Tag(name=ROBOT_NAME, number=site.tags[-1].number + 1)]})


def _add_tags_and_robot(virtual: VirtualSite, model: Model) -> None:
    """Add the site's tags at a robot's speed. The robot runs examples/robot.py, on the first tag's trajectory."""
    site = virtual.site
    for tag in site.tags:
        is_robot = tag.name == ROBOT_NAME
        seed = site.tags[0].number if is_robot else tag.number
        trajectory = building_model.generate_trajectory(site, seed, wheels.ROBOT_SPEED_M_S)
        board = virtual.add_node(tag.name, "tag", trajectory, model, wheels.read_robot_program() if is_robot else None)
        if is_robot:
            wheels.Wheels(board)


@contextmanager
def start_demo_site(site: Site, use_current_date: bool = False) -> Iterator[tuple[VirtualSite, GatewaySession]]:
    """Survey `site` and train a model; then yield the virtual site, with moving tags, and a gateway session.

    Timestamps start at the current time if `use_current_date`. Otherwise they are virtual time, which starts at 0.
    """
    log.info("Surveying a simulated office with %d anchors", len(site.anchors))
    model = train_quietly(run_survey(site), site.get_measured_anchors())
    log.info("Trained a model; expect an error of %.2f m from one scan", model.calibration.error_m)
    with VirtualSite(site, scenarios.KEY) as virtual:
        interpreter_name = (
            "MicroPython" if virtual.interpreter else "CPython, because no MicroPython with Viper is available"
        )
        log.info("Starting the firmware of %d boards on %s", len(site.node_names), interpreter_name)
        if use_current_date:
            virtual.medium.wall_offset_s = time.time() - virtual.time()
        port = virtual.add_anchors()
        if site.tags[-1].name == ROBOT_NAME:
            _add_tags_and_robot(virtual, model)
        else:
            virtual.add_moving_tags(model)
        with scenarios.open_session(virtual, port) as session:
            yield virtual, session


def create_real_time_throttle(virtual: VirtualSite) -> Callable[..., None]:
    """Return a callback that sleeps until real time has caught up with virtual time."""
    start_s = time.monotonic() - virtual.time()
    return lambda *_: time.sleep(max(start_s + virtual.time() - time.monotonic(), 0))


def measure_tracking(
    virtual: VirtualSite, session: GatewaySession, duration_s: float
) -> tuple[dict[str, Any], scenarios.TrackingResult]:
    """Return the delivery and accuracy metrics, and the fixes, that tags send within `duration_s`.

    It then waits for retransmissions of those fixes. Raises RadiofixError if no fix has a position.
    """
    sniffer = scenarios.FixSniffer(virtual)
    fixes = scenarios.collect_fixes(session, scenarios.STARTUP_S + duration_s)
    expected_keys = set(sniffer.fix_keys)
    end_s = virtual.time() + _DRAIN_S + _DRAIN_INTERVALS * virtual.site.interval_s
    while virtual.time() < end_s and not expected_keys <= {fix.key for fix in fixes}:
        fixes += scenarios.collect_fixes(session, 1)
    fixes = [fix for fix in fixes if fix.key in expected_keys]
    result = scenarios.TrackingResult.from_fixes(virtual, fixes)
    if not result.fixes:
        raise RadiofixError("no position was logged; give a longer --duration or a shorter --interval")
    metrics: dict[str, object] = {
        "basis": "simulated radio and building; the firmware is the real one",
        "interpreter": "micropython" if virtual.interpreter else "cpython",
        "fixes_sent": len(expected_keys),
        "fixes_logged": len(fixes),
        "mean_error_m": round(float(result.errors_m.mean()), 3),
        "p90_error_m": round(float(np.quantile(result.errors_m, 0.9)), 3),
        "within_radius": round(float(np.mean(result.errors_m <= [fix.radius for fix in result.fixes])), 3),
    }
    if ROBOT_NAME in virtual.boards:
        names = np.array([fix.tag for fix in result.fixes])
        for key, name in (("with_odometry_m", ROBOT_NAME), ("without_odometry_m", virtual.site.tags[0].name)):
            metrics[key] = round(float(result.errors_m[names == name].mean()), 3) if name in names else None
    return metrics, result


def plot_trajectory(site: Site, result: scenarios.TrackingResult, path: Path) -> None:
    """Plot the true and estimated trajectories of the robot, or else of one tag, to the image file `path`."""
    figure, (axes,) = plots.create_figure(size_in=(10, 6.4))
    name = ROBOT_NAME if any(fix.tag == ROBOT_NAME for fix in result.fixes) else result.fixes[0].tag
    is_plotted_tag = [fix.tag == name for fix in result.fixes]
    plots.draw_site(axes, site, site.floor_numbers[0])
    plots.draw_trajectories(
        axes,
        result.true_positions_m[is_plotted_tag],
        np.array([(fix.x, fix.y) for fix in result.fixes])[is_plotted_tag],
    )
    axes.set_title(f"{name}, simulated: mean error {result.errors_m[is_plotted_tag].mean():.2f} m")
    plots.save_figure(figure, path)
