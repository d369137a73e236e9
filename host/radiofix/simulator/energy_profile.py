"""Runs the tag's firmware on the virtual site, and times the power states in each phase of a fix."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import Model
from radiofix_codegen.runners import micropython
from radiofix_codegen.runners.batch import Batch
from radiofix_node.positioning.kernel_runner import RESET_ELAPSED_MS
from radiofix_node.protocol import phases

from ..energy.board_measurements import BoardMeasurements
from ..energy.profile import (
    BOOT_PHASE,
    PIN_CODES,
    RADIO_SWITCHING_PHASE,
    Durations,
    EnergyProfile,
    PowerState,
    count_mean_instructions,
    estimate_execution_time_s,
)
from ..errors import RadiofixError
from ..io.scans import Scans
from ..log.records import Fix
from ..provisioning.app_bundle import App
from ..site import Site
from ..site.boards import load_board
from ..training.size_budget import compute_bundle_bytes
from . import building_model, scenarios
from .assumptions import derive_cost_overrides
from .stubs import protocol
from .supply_probe import AWAKE_STATES
from .virtual_board import TraceEvent, find_event_times_us, sum_segment_counts
from .virtual_site import VirtualSite

_WARM_UP_FIX_COUNT = 4
_TIMED_FIX_COUNT = 24
_TIMEOUT_FIX_COUNT = 45  # the run fails after the time for this many fixes
_MAX_FIX_DURATION_S = 5
_ALLOCATION_INTERVAL_S = 2.0
_ALLOCATION_FIX_COUNT = 4
_PHASE_NAMES = {code: name for name, code in PIN_CODES.items()}
_UNMARKED_PHASES = {PowerState.RADIO_SWITCHING: RADIO_SWITCHING_PHASE, PowerState.BOOT: BOOT_PHASE}


def sum_awake_durations_s(trace: list[TraceEvent]) -> Durations:
    """Return the awake time in `trace` by phase and power state. Time outside the marked phases counts as "wake"."""
    durations_s: Durations = defaultdict(float)
    latest_values = {protocol.POWER: protocol.AWAKE, protocol.PINS: 0}
    for event, next_event in itertools.pairwise(sorted(trace, key=lambda event: event.time_us)):
        latest_values[event.kind] = event.value
        if state := AWAKE_STATES.get(latest_values[protocol.POWER]):
            phase = _UNMARKED_PHASES.get(state) or _PHASE_NAMES.get(latest_values[protocol.PINS], "wake")
            durations_s["wake" if phase == "sleep" else phase, state] += (next_event.time_us - event.time_us) / 1e6
    return durations_s


def _measure_allocated_bytes(site: Site, model: Model, board_name: str) -> int | None:
    """Return the bytes that one fix allocates, excluding restarts, or None if no MicroPython is available.

    Objects on desktop MicroPython are up to twice as large as on a chip.
    """
    if not micropython.find_or_install_interpreter():
        return None
    intervals = {"interval_s": _ALLOCATION_INTERVAL_S, "still_interval_s": _ALLOCATION_INTERVAL_S}
    site = site.model_copy(update={"phase_pins": False, "sleep": "light", **intervals})
    start_us = round(1e6 * 2 * scenarios.STARTUP_S)
    end_us = start_us + round(1e6 * _ALLOCATION_INTERVAL_S * _ALLOCATION_FIX_COUNT)
    if not load_board(board_name).light_sleep:
        board_name = "esp32c3"
    with VirtualSite(site, scenarios.KEY, board=board_name, is_static=True) as virtual:
        port = virtual.add_anchors()
        trajectory = building_model.generate_trajectory(site, 0)
        tag = virtual.add_node(site.tags[0].name, "tag", trajectory, model, count="bytes", count_from_us=start_us)
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, end_us / 1e6 + 1)
        return sum_segment_counts(tag.segments, start_us, end_us) // _ALLOCATION_FIX_COUNT


def _trace_fixes(virtual: VirtualSite, port: str) -> tuple[list[list[TraceEvent]], list[Fix]]:
    """Run the site. Return the tag's trace of each of _TIMED_FIX_COUNT cycles, and all the fixes that were logged."""
    trace: list[TraceEvent] = []
    virtual.boards[virtual.site.tags[0].name].trace = trace
    timeout_s = _TIMEOUT_FIX_COUNT * (virtual.site.interval_s + _MAX_FIX_DURATION_S)
    start_times_us: list[int] = []
    fixes = []
    with scenarios.open_session(virtual, port) as session:
        while len(start_times_us) <= _WARM_UP_FIX_COUNT + _TIMED_FIX_COUNT:
            fixes += scenarios.collect_fixes(session, 1)
            start_times_us = find_event_times_us(trace, protocol.PINS, phases.CODES[phases.WAKE])
            if virtual.time() > timeout_s:
                raise RadiofixError(f"the virtual tag started only {len(start_times_us)} fixes in {timeout_s:g} s")
    if not fixes:
        raise RadiofixError("none of the tag's fixes reached the gateway on the virtual site")
    cycles_us = itertools.pairwise(start_times_us[_WARM_UP_FIX_COUNT : _WARM_UP_FIX_COUNT + _TIMED_FIX_COUNT + 1])
    return [[event for event in trace if start_us <= event.time_us <= end_us] for start_us, end_us in cycles_us], fixes


@dataclass(frozen=True)
class FirmwareRun:
    """A tag's fixes on the virtual site. They do not depend on the user's model, so all models share these draws."""

    fix_durations_s: list[Durations]  # of each timed fix, without the kernel, which takes no virtual time
    has_slept: bool
    scans: Scans
    model: Model  # of the simulated building
    allocated_bytes: int | None  # None if it was not measured


def simulate_firmware(
    site: Site,
    board_name: str,
    measurements: BoardMeasurements | None = None,
    app: App | bytes | None = None,
    counts_allocations: bool = True,
) -> FirmwareRun:
    """Simulate the first tag of `site`, with a model of the simulated building and with the user's `app`.

    `measurements` replaces the assumed durations and frame loss. Raises RadiofixError if the tag reports no fixes, or
    if the app does not keep running.
    """
    costs_us = derive_cost_overrides(measurements) if measurements else {}
    with VirtualSite(site, scenarios.KEY, board=board_name, is_static=True) as virtual:
        model = scenarios.train_site_model(virtual)
        port = virtual.add_anchors(costs=costs_us)
        trajectory = building_model.generate_trajectory(site, 0)
        # The sleep clock has its mean rate. A random one would bias the radio time of every fix in beacon mode.
        tag = virtual.add_node(site.tags[0].name, "tag", trajectory, model, app, costs=costs_us, drift=1)
        if measurements:
            virtual.medium.loss_probability = measurements.estimate_frame_loss()
        traces, fixes = _trace_fixes(virtual, port)
    if app and not all(find_event_times_us(trace, protocol.PINS, phases.APP_CODE) for trace in traces):
        last_line = "".join(tag.output.decode(errors="replace").strip().splitlines()[-1:])
        raise RadiofixError(
            f"the app stopped on the simulated tag, after printing {last_line!r:.120}; "
            "if it needs other hardware, give its awake time with --app-ms"
        )
    power_states = {event.value for trace in traces for event in trace if event.kind == protocol.POWER}
    rssi_dbm = np.array([[fix.scan.get(name, np.nan) for name in model.anchors] for fix in fixes], np.float32)
    return FirmwareRun(
        [sum_awake_durations_s(trace) for trace in traces],
        has_slept=not power_states <= AWAKE_STATES.keys(),
        scans=Scans(model.anchors, rssi_dbm, time_s=np.array([fix.t for fix in fixes])),
        model=model,
        allocated_bytes=_measure_allocated_bytes(site, model, board_name) if counts_allocations else None,
    )


def _count_kernel_instructions(model: Model, batch: Batch) -> tuple[float, float]:
    """Return the mean instructions per fix of the whole kernel, and of its filter alone."""
    # An empty scan runs only the filter, so count one after a scan that initialises the state.
    first_scan = batch.rssi_codes[:1]
    two_scans = Batch(np.vstack([first_scan, np.full_like(first_scan, -1)]), np.array([RESET_ELAPSED_MS, 100]))
    filter_count = 2 * count_mean_instructions(model, two_scans) - count_mean_instructions(model, two_scans.head(1))
    return count_mean_instructions(model, batch), filter_count


def _compute_file_bytes(model: Model) -> int:
    return compute_bundle_bytes(generate_program(model))


def build_energy_profile(
    run: FirmwareRun, model: Model, batch: Batch, measurements: BoardMeasurements | None = None
) -> EnergyProfile:
    """Return the mean fix of `run`, with the time that the kernel of `model` takes on `batch`.

    `measurements` replaces the assumed time of an instruction.
    """
    durations_s: Durations = defaultdict(float)
    for fix_durations_s in run.fix_durations_s:
        for key, time_s in fix_durations_s.items():
            durations_s[key] += time_s / len(run.fix_durations_s)
    total_count, filter_count = _count_kernel_instructions(model, batch)
    inference_s = {state: time_s for (phase, state), time_s in durations_s.items() if phase == "inference"}
    state = max(inference_s, key=inference_s.__getitem__)
    time_scale = 1.0
    if measurements and measurements.kernel_us and measurements.kernel_instructions:
        time_scale = measurements.kernel_us / 1e6 / estimate_execution_time_s(measurements.kernel_instructions)
    durations_s["inference", state] += time_scale * estimate_execution_time_s(total_count - filter_count)
    durations_s["filter", state] += time_scale * estimate_execution_time_s(filter_count)
    if (BOOT_PHASE, PowerState.BOOT) in durations_s:  # each restart reads the model from flash
        extra_bytes = _compute_file_bytes(model) - _compute_file_bytes(run.model)
        durations_s["wake", PowerState.CPU] += extra_bytes * protocol.READ_BYTE_US / 1e6
    return EnergyProfile(dict(durations_s), round(total_count), run.allocated_bytes)
