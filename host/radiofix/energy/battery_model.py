"""The on/off energy model: a phase costs E = V I T, and each start and stop of the radio costs a fixed charge."""

from dataclasses import dataclass, replace

from radiofix_node.protocol import phases

from ..site import sleep_policy
from ..site.boards import Supply
from .profile import BOOT_PHASE, RADIO_SWITCHING_PHASE, EnergyProfile, PowerState

_AWAKE_PHASES = (BOOT_PHASE, "wake", RADIO_SWITCHING_PHASE, "radio", "inference", "filter", "report", phases.APP_NAME)


@dataclass(frozen=True)
class PhaseCost:
    """The duration and charge of one phase of a fix."""

    phase: str
    time_s: float
    charge_c: float


@dataclass(frozen=True)
class ExtraLoad:
    """The current of the user's own hardware, such as a sensor, beside that of the board."""

    constant_ma: float = 0.0
    app_ma: float = 0.0  # added while the app runs

    def get_current_a(self, is_app_running: bool) -> float:
        """Return the whole extra current in amperes."""
        return (self.constant_ma + self.app_ma * is_app_running) / 1000


def get_currents_a(supply: Supply) -> dict[PowerState, float]:
    """Return the supply current in amperes of each power state."""
    currents_ma = {
        PowerState.CPU: supply.awake_ma,
        PowerState.RECEIVE: supply.receive_ma,
        PowerState.TRANSMIT: supply.transmit_ma,
        PowerState.RADIO_SWITCHING: sleep_policy.RADIO_SWITCHING_MA,
        PowerState.BOOT: sleep_policy.BOOT_MA,
    }
    return {state: current_ma / 1000 for state, current_ma in currents_ma.items()}


def compute_awake_costs(profile: EnergyProfile, supply: Supply) -> list[PhaseCost]:
    """Return the cost of each awake phase of one fix, in order of execution."""
    currents_a = get_currents_a(supply)
    costs = []
    for phase in _AWAKE_PHASES:
        durations_s = {state: time_s for (name, state), time_s in profile.durations_s.items() if name == phase}
        charge_c = sum(time_s * currents_a[state] for state, time_s in durations_s.items())
        costs.append(PhaseCost(phase, sum(durations_s.values()), charge_c))
    return costs


def calibrate_costs(awake_costs: list[PhaseCost], measured_current_a: float) -> list[PhaseCost]:
    """Scale the charges so that the mean current of the firmware's marked phases equals `measured_current_a`."""
    # The pins are not yet set during boot.
    marked_costs = [cost for cost in awake_costs if cost.phase not in (BOOT_PHASE, phases.APP_NAME)]
    modelled_current_a = sum(cost.charge_c for cost in marked_costs) / sum(cost.time_s for cost in marked_costs)
    scale = measured_current_a / modelled_current_a
    return [replace(cost, charge_c=cost.charge_c * scale) for cost in awake_costs]


def compute_sleep_cost(awake_costs: list[PhaseCost], interval_s: float, sleep_current_a: float) -> PhaseCost:
    """Return the cost of sleeping for the part of `interval_s` that the awake phases leave."""
    sleep_s = max(interval_s - sum(cost.time_s for cost in awake_costs), 0)
    return PhaseCost("sleep", sleep_s, sleep_s * sleep_current_a)
