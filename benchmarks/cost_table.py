"""Derive the virtual site's costs from the RV32 counts: python benchmarks/cost_table.py [--write]

The stubs charge a cost at each of the firmware's driver calls. This counts the calls and the RV32 instructions of each
task of whole_fix.py, and fits the costs by least squares, so that their sums match the instructions.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
from scipy.optimize import least_squares

from radiofix.cli.output import print_table
from radiofix.simulator.stubs import instruction_table, protocol
from support.instruction_counts import TASKS, WARM_UP_S, InstructionCounter
from support.rv32 import profiles

# Rough values of the costs in stubs/protocol.py. There are more costs than tasks, so the fit keeps near their ratios.
# They also identify each charge: they differ, none is a multiple of a 32-byte read, and READING_US is a prime.
PRIOR_COSTS_US = {
    "TICKS_US": 15,
    "CALL_US": 30,
    "FRAME_US": 40,
    "CCM_US": 260,
    "BLOCK_US": 45,
    "SEND_US": 25,
    "CRC_US": 1300,
    "ADVERTISEMENT_US": 130,
    "ACCESS_POINT_US": 500,
    "READING_US": 199,
    "READ_BYTE_US": 1.5,
}
COLLECT_MARKER_US = 4000
PRIOR_WEIGHT = 0.08  # a cost that is twice or half its scaled prior weighs as much as an error of 6% in a task
TABLE_PATH = Path(instruction_table.__file__)


class ChargeCounter(InstructionCounter):
    """Counts the stubs' charges of each cost in a task, on desktop MicroPython."""

    def get_node_config(self):
        costs_us = PRIOR_COSTS_US | {"COLLECT_US": COLLECT_MARKER_US}
        return {"count": "us", "count_from_us": 1_000_000 * WARM_UP_S, "costs": costs_us}

    def sum_work(self, board, start_us, end_us, repetition_count=1):
        names_by_duration = {duration_us: name for name, duration_us in board.config["costs"].items()}
        counts = Counter()
        for time_us, duration_us in board.segments:
            if start_us < time_us <= end_us:
                is_readings = duration_us % PRIOR_COSTS_US["READING_US"] == 0  # these two are charged in multiples
                name = names_by_duration.get(duration_us, "READING_US" if is_readings else "READ_BYTE_US")
                counts[name] += duration_us / board.config["costs"][name] / repetition_count
        return counts


class CollectionCounter(InstructionCounter):
    """Counts a garbage collection: the instructions between the driver calls before and after the last one."""

    def sum_work(self, board, start_us, end_us, repetition_count=1):
        usage = profiles.read_usage(board)
        is_collection = np.diff(usage.collection_count) == 1
        return int(np.diff(usage.instruction_count)[is_collection][-1])


def measure_task(name):
    """Return the task's charges, and its instructions outside the kernel."""
    return TASKS[name](ChargeCounter()), TASKS[name](InstructionCounter(with_profile=True)).count_without_kernel()


def fit_costs(charge_counts, instruction_counts):
    """Return the instructions of each cost, (cost,), from `charge_counts` (task, cost) and the tasks' instructions."""
    priors = np.array(list(PRIOR_COSTS_US.values()))
    priors *= np.median(instruction_counts / (charge_counts @ priors))

    def compute_residuals(log_ratios):
        charged_counts = charge_counts @ (priors * np.exp(log_ratios))
        return np.concatenate([np.log(charged_counts / instruction_counts), PRIOR_WEIGHT * log_ratios])

    return priors * np.exp(least_squares(compute_residuals, np.zeros(len(priors))).x)


def format_table(instructions_by_cost):
    """Return the source of stubs/instruction_table.py."""
    lines = [f'    "{name.removesuffix("_US")}": {round(count)},' for name, count in instructions_by_cost.items()]
    docstring = (
        '"""The RV32 instructions that each of the stubs\' costs stands for. `make cost-table` writes this file."""'
    )
    return "\n".join([docstring, "", "INSTRUCTIONS = {", *lines, "}", ""])


@click.command()
@click.option("--write", is_flag=True, help="Replace the simulator's table.")
def main(write):
    """Print the fit of each task, and the table."""
    with ProcessPoolExecutor() as pool:
        collection = pool.submit(CollectionCounter().count_fix)
        charges, totals = zip(*pool.map(measure_task, TASKS), strict=True)
    collection_count = collection.result()
    # A collection that the firmware requests has a cost of its own.
    collection_counts = np.array([collection_count * counts["COLLECT_US"] for counts in charges])
    instruction_counts = np.array(totals)
    charge_counts = np.array([[counts[name] for name in PRIOR_COSTS_US] for counts in charges])
    costs = fit_costs(charge_counts, instruction_counts - collection_counts)
    charged_counts = charge_counts @ costs + collection_counts
    print_table(
        [
            {
                "task": task,
                "instructions": int(counted),
                "charged": round(charged),
                "modelled_ms": charged * protocol.INSTRUCTION_NS / 1e6,
            }
            for task, counted, charged in zip(TASKS, instruction_counts, charged_counts, strict=True)
        ]
    )
    table = format_table(dict(zip(PRIOR_COSTS_US, costs, strict=True)) | {"COLLECT_US": collection_count})
    print(table)
    if write:
        TABLE_PATH.write_text(table)


if __name__ == "__main__":
    main()
