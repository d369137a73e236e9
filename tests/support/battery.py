"""Simulates a tag that is stationary for 90% of the time, at a fixed and at the adaptive fix rate."""

import numpy as np

from radiofix.energy.battery_model import get_currents_a
from radiofix.energy.profile import estimate_execution_time_s
from radiofix.simulator import building_model, scenarios
from radiofix.simulator.energy_profile import sum_awake_durations_s
from radiofix.site.boards import load_board

from .sites import start_virtual_site

CYCLE_S = 1200
WALK_S = 120  # of each cycle
_START_SHIFT_S = 17  # per cycle, so that motion starts at a different phase of the fix interval
_WARM_UP_S = 10
_EVALUATION_START_S = 30  # by then the first fix has arrived
_KERNEL_INSTRUCTION_COUNT = 100_000  # an upper bound for this site


def _simulate_cycles(cycle_count, **settings):
    site = scenarios.create_office_site(interval_s=10, supply="chip", **settings)
    supply = load_board("esp32c3").supply["chip"]
    trajectory = building_model.generate_trajectory(site, 3)
    duration_s = cycle_count * CYCLE_S

    def get_position(time_s):
        cycle, offset_s = divmod(time_s, CYCLE_S)
        return trajectory(cycle * WALK_S + min(max(offset_s - CYCLE_S / 2 - _START_SHIFT_S * cycle, 0), WALK_S))

    with start_virtual_site(site, get_position) as (virtual, port), scenarios.open_session(virtual, port) as session:
        fixes = scenarios.collect_fixes(session, _WARM_UP_S)
        trace = virtual.boards["tag1"].trace = []
        fixes += scenarios.collect_fixes(session, duration_s)
        result = scenarios.TrackingResult.from_fixes(virtual, fixes)
    currents_a = get_currents_a(supply)
    charge_c = sum(time_s * currents_a[state] for (_, state), time_s in sum_awake_durations_s(trace).items())
    kernel_s = len(fixes) * estimate_execution_time_s(_KERNEL_INSTRUCTION_COUNT)
    charge_c += (kernel_s * supply.awake_ma + duration_s * supply.light_sleep_ma) / 1000
    fix_times_s = np.array([fix.t for fix in result.fixes])
    sample_times_s = np.arange(_EVALUATION_START_S, duration_s)
    latest_fix_indices = np.searchsorted(fix_times_s, sample_times_s) - 1
    estimates_m = np.array([(fix.x, fix.y) for fix in result.fixes])[latest_fix_indices]
    true_positions_m = [get_position(time_s)[:2] for time_s in sample_times_s]
    motion_starts_s = CYCLE_S * (np.arange(cycle_count) + 0.5) + _START_SHIFT_S * np.arange(cycle_count)
    delays_s = fix_times_s[np.searchsorted(fix_times_s, motion_starts_s)] - motion_starts_s
    return {
        "battery_days": duration_s / charge_c / 24,
        "error_of_a_fix_m": float(result.errors_m.mean()),
        "error_at_any_moment_m": float(np.linalg.norm(estimates_m - true_positions_m, axis=1).mean()),
        "mean_delay_s": float(delays_s.mean()),
        "longest_delay_s": float(delays_s.max()),
    }


def compare_fix_rates(cycle_count):
    """Return the metrics at the fixed and at the adaptive rate.

    Battery life is for 1,000 mAh on a bare ESP32-C3. A delay runs from the start of motion to the next fix.
    """
    return _simulate_cycles(cycle_count, still_interval_s=10), _simulate_cycles(cycle_count)
