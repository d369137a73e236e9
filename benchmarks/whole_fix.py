"""Count the RV32 instructions and allocated bytes of each task of a node: python benchmarks/whole_fix.py [TASK ...]

The unmodified firmware runs on the virtual site, with the counted node on MicroPython for RV32IMC. The firmware of
version 0.2.0 is counted in the same way, for the ratios.
"""

import click

from radiofix.cli.output import print_table
from support.instruction_counts import TASKS, InstructionCounter


def print_profile(task, profile, row_count):
    """Print the `row_count` most expensive functions of each part of `profile`."""
    titles = ("C function", "Python function, without Python callees", "Python function, with callees")
    for title, counts in zip(titles, profile, strict=True):
        print_table(
            [{f"{task}: {title}": name, "instructions": count} for name, count in counts.most_common(row_count)]
        )


@click.command()
@click.argument("tasks", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--profile", "profile_row_count", default=0, help="Print this many rows of each task's profiles.")
@click.option("--baseline/--no-baseline", default=True, help="Count version 0.2.0 as well.")
def main(tasks, profile_row_count, baseline):
    """Print one row for each of TASKS, or for all."""
    rows = []
    for task in tasks or TASKS:
        work = TASKS[task](InstructionCounter(with_profile=profile_row_count > 0))
        row = {"task": task, "instructions": work.instruction_count, "bytes": work.allocated_bytes}
        row["heap_bytes"] = work.heap_bytes
        if work.profile:
            print_profile(task, work.profile, profile_row_count)
        if baseline:
            released = TASKS[task](InstructionCounter(is_released=True))
            row |= {"instructions_0.2.0": released.instruction_count, "bytes_0.2.0": released.allocated_bytes}
            row["instruction_ratio"] = work.instruction_count / released.instruction_count
            row["byte_ratio"] = work.allocated_bytes / released.allocated_bytes
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
