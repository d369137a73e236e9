"""The input of the battery model: how long one fix spends in each phase and power state."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.model_types import Model
from radiofix_codegen.runners import rv32
from radiofix_codegen.runners.batch import Batch
from radiofix_node.protocol import phases

# The pin code of each phase that the firmware marks, with sleep last.
PIN_CODES = dict(zip(phases.NAMES[:-1], phases.CODES[:-1], strict=True))
PIN_CODES |= {phases.APP_NAME: phases.APP_CODE, "sleep": phases.CODES[phases.SLEEP]}
# The phases of a fix that the firmware does not mark on its pins.
BOOT_PHASE = "boot"
RADIO_SWITCHING_PHASE = "radio on and off"
_CYCLES_PER_INSTRUCTION = 1.5  # assumed
_CLOCK_HZ = 160e6


class PowerState(Enum):
    """The activity that determines an awake board's supply current."""

    CPU = auto()
    RECEIVE = auto()
    TRANSMIT = auto()
    RADIO_SWITCHING = auto()
    BOOT = auto()


type Durations = dict[tuple[str, PowerState], float]  # seconds, by phase name and power state


@dataclass(frozen=True)
class EnergyProfile:
    """The mean cost of one fix."""

    durations_s: Durations
    instruction_count: int  # of the kernel, on RV32
    allocated_bytes: int | None  # None if no MicroPython is available


def estimate_execution_time_s(instruction_count: float) -> float:
    """Return the modelled time in seconds for `instruction_count` instructions at 160 MHz."""
    return instruction_count * _CYCLES_PER_INSTRUCTION / _CLOCK_HZ


def count_mean_instructions(model: Model, batch: Batch) -> float:
    """Return the mean number of emulated RV32 instructions that the kernel of `model` executes per scan."""
    counts: list[int] = []
    rv32.run_batch(generate_program(model), batch, counts)
    return float(np.mean(counts))
