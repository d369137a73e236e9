"""The firmware's instructions and memory use, counted on MicroPython for RV32IMC. The counts are deterministic."""

import pytest

from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from support.instruction_counts import TASKS, WARM_UP_S, InstructionCounter
from support.rv32 import profiles

pytestmark = pytest.mark.usefixtures("rv32_toolchain")
FIRST_HEAP_BYTES = 65536


class ChargedTimeCounter(InstructionCounter):
    """Sums the microseconds that the stubs charge for a task on desktop MicroPython."""

    def get_node_config(self):
        return {"count": "us", "count_from_us": 1_000_000 * WARM_UP_S}

    def sum_work(self, board, start_us, end_us, repetition_count=1):
        return sum(value for time_us, value in board.segments if start_us < time_us <= end_us) / repetition_count


def test_the_virtual_site_charges_a_fix_what_its_instructions_take():
    instruction_count = InstructionCounter(with_profile=True).count_fix(8).count_without_kernel()
    expected_us = instruction_count * protocol.INSTRUCTION_NS / 1000
    assert ChargedTimeCounter().count_fix(8) == pytest.approx(expected_us, rel=0.15), "run `make cost-table`"


@pytest.mark.parametrize("task", ["ping", "beacon", "ble"])
def test_a_fix_allocates_under_a_kilobyte(task):
    work = TASKS[task](InstructionCounter(), fix_count=4)
    assert work.allocated_bytes <= 1000
    assert work.heap_bytes == FIRST_HEAP_BYTES


def test_a_start_after_deep_sleep_stays_within_the_first_heap_area():
    assert InstructionCounter().count_boot().heap_bytes == FIRST_HEAP_BYTES


def test_a_ble_tag_with_a_model_spills_and_uploads_within_the_first_heap_area():
    settings = {"radio": "ble", "interval_s": 1, "still_interval_s": 1, "sleep": "light"}
    with InstructionCounter().start_site("tag1", **settings) as (virtual, session, tag):
        initial_free_bytes = int(profiles.read_usage(tag).free_bytes[-1])
        initial_writes = tag.flash_write_count
        virtual.sleep(75)
        scenarios.collect_fixes(session, 25)
        usage = profiles.read_usage(tag)
        assert tag.flash_write_count > initial_writes
        assert session.log.count_losses()[0][1001] == 0
        assert tag.reset_causes == [protocol.POWER_ON_RESET]
    assert usage.heap_bytes.max() == FIRST_HEAP_BYTES
    assert usage.free_bytes[-1] > initial_free_bytes - 1500  # the modules are unloaded; their interned names stay
