"""The memory budget against a C3's heap, on MicroPython for RV32IMC."""

import pytest

from radiofix.errors import RadiofixError
from radiofix.provisioning import deploy
from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import memory_budget
from radiofix.site.boards import load_board
from radiofix_codegen.generate import generate_program
from support.ble_devices import make_listening_site
from support.instruction_counts import InstructionCounter, start_instrumented_site
from support.rv32 import profiles

pytestmark = pytest.mark.usefixtures("rv32_toolchain")
FIRST_HEAP_BYTES = 65536
MAX_BUDGET_EXCESS_BYTES = 2000
BLE_CAPACITY_BYTES = 6600  # for a table and the kernel's state


@pytest.mark.parametrize("kind", ["espnow", "ble", "listener"])
def test_the_budget_covers_the_measured_heap_use(kind):
    is_listener = kind == "listener"
    site = make_listening_site() if is_listener else scenarios.create_office_site(4, radio=kind)
    name = "desk ear" if is_listener else "tag1"
    with start_instrumented_site(site, name, None, **InstructionCounter().get_node_config()) as (_, _, board):
        usage = profiles.read_usage(board)[-1]
    budget_bytes = memory_budget.TAG_BYTES + memory_budget.BLE_BYTES * (kind == "ble")
    if is_listener:
        budget_bytes = memory_budget.LISTENER_BYTES
    used_bytes = load_board("esp32c3").ble_heap_bytes - int(usage.free_bytes)
    assert usage.heap_bytes == FIRST_HEAP_BYTES
    assert used_bytes <= budget_bytes < used_bytes + MAX_BUDGET_EXCESS_BYTES


def test_a_ble_tag_runs_the_largest_model_and_takes_an_update_by_radio():
    site = scenarios.create_office_site(4, radio="ble", interval_s=1, still_interval_s=1, sleep="light")
    with VirtualSite(site, scenarios.KEY, is_static=True) as virtual:
        survey = virtual.synthesize_survey(0.5, 2)
    model = scenarios.train_quietly(survey, site.get_measured_anchors(), max_table_bytes=5400)
    program = generate_program(model)
    assert len(program.table) + program.state_bytes > 0.85 * BLE_CAPACITY_BYTES
    memory_budget.check_tag_memory(load_board("esp32c3"), "ble", BLE_CAPACITY_BYTES)
    with pytest.raises(RadiofixError, match="beside BLE"):
        memory_budget.check_tag_memory(load_board("esp32c3"), "ble", BLE_CAPACITY_BYTES + 1)
    heap_sizes = {}  # the last of each boot
    with start_instrumented_site(site, "tag1", model, **InstructionCounter().get_node_config()) as (_, session, tag):
        step = session.step

        def sample_and_step():
            for heap_bytes in profiles.read_usage(tag).heap_bytes[-1:]:
                heap_sizes[len(tag.reset_causes)] = int(heap_bytes)
            return step()

        session.step = sample_and_step
        site.window_ms += 10
        assert deploy.deploy_over_radio(session, None, ["tag1"], 20) == {"tag1": deploy.UPDATED}
    assert list(heap_sizes.values()) == [FIRST_HEAP_BYTES, FIRST_HEAP_BYTES]
