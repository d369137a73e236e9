"""Estimates battery life by passing the firmware's simulated energy profile to the battery model."""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from radiofix_codegen.model.model_types import Array, Model, SurveySummary
from radiofix_codegen.runners.batch import Batch
from radiofix_node.protocol import phases

from ..energy import battery_model
from ..energy.battery_model import PhaseCost
from ..energy.board_measurements import BoardMeasurements
from ..energy.profile import BOOT_PHASE, Durations, EnergyProfile, PowerState
from ..errors import RadiofixError
from ..evaluation.quantisation import build_survey_scans
from ..provisioning.app_bundle import App
from ..provisioning.model_bundle import build_bundle
from ..site import Site, Tag, sleep_policy
from ..site.boards import load_board
from ..site.model_compatibility import check_model_compatibility, map_site_to_model_names
from ..tracking.batch_tracking import build_batch
from . import scenarios
from .energy_profile import FirmwareRun, build_energy_profile, simulate_firmware

# A longer interval only adds sleep, except in beacon mode, where the clock drift margin grows up to one beacon cycle.
_MAX_SIMULATED_INTERVAL_S = {"ping": 4.0, "beacon": 40.0}
_MAX_SIMULATED_APP_INTERVAL_S = 20.0  # an app that does not sleep within it is taken never to sleep
_MAX_DUTY_CYCLE = 1.02  # the excess over 1 allows for the jitter of the simulated durations
_HEARTBEAT_REPORT_COUNT = 2  # the report, and its repetition that receives the acknowledgement
_CONFIDENCE = 0.95
_LOAD_PHASE = "extra load"
_DEFAULT_ANCHOR_COUNT = 8
_MODEL_ANCHOR_COUNT_RANGE = (3, 16)  # of the office that replaces a model's site; each anchor is a process
# Without a site, the kernel is counted on a short track at each of a few surveyed positions.
_SURVEY_POSITION_COUNT = 10
_SCANS_PER_POSITION = 20
_WAITING_APP = "import time, radiofix_node\nfor fix in radiofix_node.start():\n    time.sleep({duration_s:f})\n"


def count_anchors_in_range(survey: SurveySummary | None) -> int:
    """Return the number of anchors to simulate for a model: those that a typical position of its `survey` detects."""
    if not survey:
        return _DEFAULT_ANCHOR_COUNT
    detected_counts = np.isfinite(survey.rssi_dbm).sum(axis=1)
    return int(np.clip(np.median(detected_counts), *_MODEL_ANCHOR_COUNT_RANGE))


@dataclass(frozen=True)
class Usage:
    """The configuration of the tag whose battery life is estimated."""

    board: str
    radio: str
    interval_s: float
    battery_mah: float
    anchors: int | None = None  # default: `count_anchors_in_range`
    supply: str = "devboard"
    sleep: str = "auto"
    mode: str = "ping"
    still_share: float = 0.0  # the fraction of time that the tag is stationary
    motion_pin: bool = False
    site: Site | None = None  # default: the demo office with `anchors` anchors
    model: Model | None = None  # default: trained on a survey of the simulated building
    board_measurements: BoardMeasurements | None = None
    app: App | bytes | None = None  # the user's program, or the source of its only file
    app_ms: float = 0.0  # instead of `app`: the time that it stays awake after each fix
    load_ma: float = 0.0  # the constant current of other hardware
    app_load_ma: float = 0.0  # the current that other hardware adds while the app runs

    @property
    def has_app(self) -> bool:
        """Whether the tag runs a program of the user's."""
        return bool(self.app or self.app_ms)

    def build_site(self, **settings: Any) -> Site:
        """Return the site to simulate, with one tag and with `settings` applied."""
        if not self.site:
            anchor_count = self.anchors or count_anchors_in_range(self.model.survey if self.model else None)
            return scenarios.create_office_site(anchor_count, **settings)
        fields = {name: getattr(self.site, name) for name in Site.model_fields}
        fields |= {"tags": [Tag(name="estimated tag", number=self.site.next_tag_number)], "report": "radio"}
        return Site(**fields | settings)


@dataclass(frozen=True)
class _Cycle:
    """The period from the start of one fix to the start of the next."""

    interval_s: float
    sleep_mode: str
    profile: EnergyProfile
    awake_costs: list[PhaseCost]
    sleep_cost: PhaseCost
    load_cost: PhaseCost  # of the constant extra load, which is concurrent with the other phases
    charge_std_c: float  # between fixes
    charge_margin_c: float  # half of the confidence interval of their mean

    @property
    def costs(self) -> list[PhaseCost]:
        return [*self.awake_costs, self.sleep_cost, self.load_cost]

    @property
    def charge_per_fix_c(self) -> float:
        return sum(cost.charge_c for cost in self.awake_costs)

    @property
    def mean_current_a(self) -> float:
        return sum(cost.charge_c for cost in self.costs) / self.interval_s


def _choose_sleep_mode(usage: Usage, interval_s: float) -> str:
    if usage.has_app:
        return "light"  # deep sleep would restart the app
    if usage.sleep != "auto":
        return usage.sleep
    board = load_board(usage.board)
    threshold_s = sleep_policy.compute_deep_sleep_threshold_s(board, usage.supply, usage.sleep)
    return "light" if interval_s <= threshold_s and board.light_sleep else "deep"


def _simulate(usage: Usage, interval_s: float, counts_allocations: bool = True) -> FirmwareRun:
    """Run the firmware at `interval_s`, or at a shorter interval at which a fix costs the same."""
    max_interval_s = _MAX_SIMULATED_INTERVAL_S[usage.mode] + usage.app_ms / 1000
    simulated_s = min(interval_s, max(max_interval_s, _MAX_SIMULATED_APP_INTERVAL_S if usage.app else 0))
    sleep_mode = _choose_sleep_mode(usage, interval_s)
    if usage.has_app and not load_board(usage.board).light_sleep:
        sleep_mode = "auto"
    settings: dict[str, Any] = {"radio": usage.radio, "mode": usage.mode, "sleep": sleep_mode, "phase_pins": True}
    site = usage.build_site(interval_s=simulated_s, still_interval_s=simulated_s, **settings)
    app = _WAITING_APP.format(duration_s=usage.app_ms / 1000).encode() if usage.app_ms else usage.app
    return simulate_firmware(site, usage.board, usage.board_measurements, app, counts_allocations)


def _build_kernel_batch(usage: Usage, run: FirmwareRun, model: Model) -> Batch:
    """Return scans for `model`: the simulated ones if they have its anchors, and else those of its own survey."""
    scans = run.scans
    if usage.model and usage.site:
        names = map_site_to_model_names(usage.site, model)
        scans = replace(scans, anchors=tuple(names.get(name, name) for name in scans.anchors))
    if usage.model and not (usage.site and set(scans.anchors) & set(model.anchors)):
        if survey_scans := build_survey_scans(model, _SURVEY_POSITION_COUNT):
            rows = np.repeat(np.arange(len(survey_scans)), _SCANS_PER_POSITION)
            scans = replace(survey_scans.select_rows(rows), time_s=usage.interval_s * np.arange(len(rows)), run=rows)
        else:  # a room classifier, whose cost hardly depends on the readings
            columns = np.arange(len(model.anchors)) % len(scans.anchors)
            scans = replace(scans, anchors=model.anchors, rssi_dbm=scans.rssi_dbm[:, columns])
    return build_batch(model, scans, True)[1]


def _find_app_row(calibration: dict[str, Any] | None) -> dict[str, Any] | None:
    rows = calibration["phases"] if calibration else []
    return next((row for row in rows if row["phase"] == phases.APP_NAME), None)


def _adjust_costs(usage: Usage, costs: list[PhaseCost], calibration: dict[str, Any] | None) -> list[PhaseCost]:
    """Return the awake `costs` with the currents of `calibration`, and with the app's extra load."""
    app_row = _find_app_row(calibration)
    if calibration:
        firmware_c = calibration["charge_per_fix_c"] - (app_row["charge_c"] if app_row else 0)
        firmware_s = calibration["awake_per_fix_s"] - (app_row["time_s"] if app_row else 0)
        costs = battery_model.calibrate_costs(costs, firmware_c / firmware_s)
    *firmware_costs, app_cost = costs
    app_c = app_cost.time_s * app_row["charge_c"] / app_row["time_s"] if app_row else app_cost.charge_c
    return [*firmware_costs, replace(app_cost, charge_c=app_c + app_cost.time_s * usage.app_load_ma / 1000)]


def _model_cycle(
    usage: Usage, interval_s: float, run: FirmwareRun, profile: EnergyProfile, calibration: dict[str, Any] | None
) -> _Cycle:
    """Compute the cost of each phase of `profile`, which is the mean of the fixes of `run`."""
    supply = load_board(usage.board).supply[usage.supply]
    awake_s = sum(profile.durations_s.values())
    if awake_s > _MAX_DUTY_CYCLE * interval_s:
        subject = f"a fix by {usage.radio}{' and the app take' if usage.has_app else ' takes'}"
        raise RadiofixError(f"{subject} {awake_s:.2f} s; give a longer --interval")
    sleep_mode = _choose_sleep_mode(usage, interval_s)
    if sleep_mode == "deep" and (BOOT_PHASE, PowerState.BOOT) not in profile.durations_s:
        if usage.sleep == "deep":  # the firmware skips a deep sleep that is shorter than a restart
            raise RadiofixError(f"--interval {interval_s:g} is too short for a fix and a restart; omit --sleep deep")
        sleep_mode = "light"
    if not run.has_slept:  # so the tag is also awake in the part of the interval that was not simulated
        sleep_mode = "none"
        idle_keys = [key for key in profile.durations_s if key[0] in ("wake", phases.APP_NAME)]
        key = max(idle_keys, key=profile.durations_s.__getitem__)
        idle_s = profile.durations_s[key] + max(interval_s - awake_s, 0)
        profile = replace(profile, durations_s=profile.durations_s | {key: idle_s})

    def compute_costs(durations_s: Durations) -> list[PhaseCost]:
        costs = battery_model.compute_awake_costs(replace(profile, durations_s=durations_s), supply)
        return _adjust_costs(usage, costs, calibration)

    awake_costs = compute_costs(profile.durations_s)
    sleep_current_a = (supply.deep_sleep_ma if sleep_mode == "deep" else supply.light_sleep_ma) / 1000
    sleep_current_a = (calibration and calibration["sleep_current_a"]) or sleep_current_a
    sleep_cost = battery_model.compute_sleep_cost(awake_costs, interval_s, sleep_current_a)
    load_cost = PhaseCost(_LOAD_PHASE, interval_s if usage.load_ma else 0, interval_s * usage.load_ma / 1000)
    charges_c = [sum(cost.charge_c for cost in compute_costs(durations_s)) for durations_s in run.fix_durations_s]
    std_c = statistics.stdev(charges_c)
    margin_c = float(stats.t.ppf((1 + _CONFIDENCE) / 2, len(charges_c) - 1)) * std_c / math.sqrt(len(charges_c))
    return _Cycle(interval_s, sleep_mode, profile, awake_costs, sleep_cost, load_cost, std_c, margin_c)


def _simulate_cycle(usage: Usage, interval_s: float, calibration: dict[str, Any] | None) -> _Cycle:
    run = _simulate(usage, interval_s, counts_allocations=interval_s == usage.interval_s)
    model = usage.model or run.model
    profile = build_energy_profile(run, model, _build_kernel_batch(usage, run, model), usage.board_measurements)
    return _model_cycle(usage, interval_s, run, profile, calibration)


class FixCharge(NamedTuple):
    """The modelled charge of one fix, from waking to sleeping."""

    charge_c: float
    margin_c: float  # half of the 95% confidence interval; it comes from the radio, and is common to all models
    instruction_count: int  # of the kernel, on RV32


type ChargeEstimator = Callable[[Model, Batch], FixCharge]


def create_charge_estimator(usage: Usage) -> ChargeEstimator:
    """Simulate the firmware once, and return a function that gives the charge for a model and its scans.

    Raises RadiofixError as `estimate_battery_life` does.
    """
    _check_inputs(usage, None)
    run = _simulate(usage, usage.interval_s, counts_allocations=False)

    def estimate_charge_c(model: Model, batch: Batch) -> FixCharge:
        cycle = _model_cycle(usage, usage.interval_s, run, build_energy_profile(run, model, batch), None)
        return FixCharge(cycle.charge_per_fix_c, cycle.charge_margin_c, cycle.profile.instruction_count)

    return estimate_charge_c


def _check_inputs(usage: Usage, calibration: dict[str, Any] | None) -> None:
    if calibration and calibration["basis"] != "measured":
        raise RadiofixError("the capture for --calibrate is simulated; it must be a measurement of a real board")
    if calibration and not calibration["fixes"]:
        raise RadiofixError("--calibrate needs a capture with phase marks; set phase_pins = true and wire the pins")
    if usage.mode == "beacon" and usage.radio != "espnow":
        raise RadiofixError("--mode beacon needs --radio espnow")
    measurements = usage.board_measurements
    if measurements and measurements.board != load_board(usage.board).name:
        raise RadiofixError(f"`radiofix doctor` measured {measurements.board}, and --board is {usage.board}")
    if usage.site and usage.radio != usage.site.radio:
        raise RadiofixError(f"--radio is {usage.radio}, but the site's is {usage.site.radio}; omit --radio or --site")
    if usage.site and usage.model:
        check_model_compatibility(usage.site, usage.model, True)
    if usage.model:
        build_bundle(usage.model, load_board(usage.board), radio=usage.radio)  # raises unless the model fits
    if usage.app and usage.app_ms:
        raise RadiofixError("give only one of --app and --app-ms")
    if usage.app_load_ma and not usage.has_app:
        raise RadiofixError("--app-load-ma applies while an app runs; give --app or --app-ms")
    if usage.has_app and usage.sleep == "deep":
        raise RadiofixError("a tag with an app never uses deep sleep; give --sleep auto")


def _compute_current_range_a(cycle: _Cycle, report_charge_c: float = 0.0) -> Array:
    """Return the mean current and its confidence limits, (3,), with `report_charge_c` added to each cycle."""
    offsets_c: Array = report_charge_c + cycle.charge_margin_c * np.array([0, -1, 1])
    return cycle.mean_current_a + offsets_c / cycle.interval_s


def _model_stationary_current_a(usage: Usage, moving_cycle: _Cycle, calibration: dict[str, Any] | None) -> Array:
    """Return `_compute_current_range_a` of a stationary tag. Each report of a heartbeat is charged as a whole fix."""
    site = usage.build_site(interval_s=usage.interval_s)
    site.tags[0].motion_pin = 0 if usage.motion_pin else None
    number = site.tags[0].number
    cycle = _simulate_cycle(usage, site.get_intervals_s(number).stationary_s, calibration)
    report_count = _HEARTBEAT_REPORT_COUNT if site.get_heartbeat_s(number) else 0
    report_c = sum(cost.charge_c for cost in moving_cycle.awake_costs if cost.phase != phases.APP_NAME)
    return _compute_current_range_a(cycle, report_count * report_c)


def estimate_battery_life(usage: Usage, calibration: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the modelled cost of a fix and the battery life, as `radiofix energy estimate --json` prints them.

    `calibration` holds the metrics of a capture, whose mean awake and sleep currents replace the board file's.
    If it has an app phase, that gives the app's current, and by default its duration.
    Raises RadiofixError if the inputs conflict, or a fix takes longer than the interval.
    """
    if not usage.has_app and (app_row := _find_app_row(calibration)):
        usage = replace(usage, app_ms=1000 * app_row["time_s"])
    _check_inputs(usage, calibration)
    cycle = _simulate_cycle(usage, usage.interval_s, calibration)
    currents_a = _compute_current_range_a(cycle)
    if usage.still_share:
        currents_a += usage.still_share * (_model_stationary_current_a(usage, cycle, calibration) - currents_a)
    days, max_days, min_days = (usage.battery_mah / 1000 / currents_a / 24).tolist()

    basis = "modelled"
    if calibration:
        basis += ", with currents calibrated by a measurement"
        if not calibration["sleep_current_a"]:
            basis += "; its sleep current is not"
    timing_basis = "assumed"
    if usage.board_measurements:
        timing_basis = "of a simulated board" if usage.board_measurements.simulated else "measured"
    supply = load_board(usage.board).supply[usage.supply]
    notes = [
        f"Currents for --supply {usage.supply}: {supply.source}.",
        "The battery is assumed to deliver its full capacity.",
        f"The margin and the range of days are {_CONFIDENCE:.0%} confidence limits for the simulated radio alone.",
    ]
    if usage.motion_pin and not usage.load_ma:
        notes.append("The motion sensor's supply current is not included; give it with --load-ma.")
    if usage.motion_pin:
        notes.append("The tag is assumed to start moving once per heartbeat; each further start costs a heartbeat.")
    return {
        "basis": basis,
        "times": timing_basis,
        "sleep": cycle.sleep_mode,
        "instructions_per_fix": cycle.profile.instruction_count,
        "allocated_bytes_per_fix": cycle.profile.allocated_bytes,
        "charge_per_fix_c": cycle.charge_per_fix_c,
        "charge_per_fix_std_c": cycle.charge_std_c,
        "charge_per_fix_margin_c": cycle.charge_margin_c,
        "energy_per_fix_j": cycle.charge_per_fix_c * supply.volts,
        "mean_current_a": float(currents_a[0]),
        "battery_days": days,
        "battery_days_low": min_days,
        "battery_days_high": max_days,
        "largest_consumer": max(cycle.costs, key=lambda cost: cost.charge_c).phase,
        "phases": [asdict(cost) | {"energy_j": cost.charge_c * supply.volts} for cost in cycle.costs if cost.time_s],
        "notes": notes,
    }
