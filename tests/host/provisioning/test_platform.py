"""The firmware and the host against the behaviour of MicroPython 1.29 and 1.30 on each chip."""

import math
from dataclasses import replace

import pytest

from radiofix import RadiofixError
from radiofix.provisioning import node_files
from radiofix.provisioning.repl import open_repl
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import memory_budget, sleep_policy
from radiofix.site.boards import load_board
from support.commands import invoke_command
from support.machine_code import count_machine_code_bytes
from support.sites import make_site, start_virtual_site

pytestmark = pytest.mark.usefixtures("real_micropython")
VERSIONS = [(1, 29, 0), (1, 30, 0)]
TAG_POSITION = (3, 3, 0)
MOTION_PIN = 2  # a wake pin on every chip
ASYNC_THEN_BLOCKING_APP = b"""import asyncio, radiofix_node
tag = radiofix_node.start()
async def take_fixes():
    for _ in range(7):
        await tag.next_fix()
asyncio.run(take_fixes())
for _ in tag:
    pass
"""


def make_motion_site(**settings):
    site = scenarios.create_office_site(3, interval_s=5, sleep="light", **settings)
    site.tags[0].motion_pin = MOTION_PIN
    return site


def assert_pulse_triggers_fix(virtual, session):
    """Waits until the tag is stationary, sends a 5 ms pulse, and expects a fix within 0.5 s and no restart."""
    scenarios.collect_fixes(session, 40)
    assert not scenarios.collect_fixes(session, 10)
    pulse_s = virtual.time()
    for level in (True, False):
        virtual.boards["tag1"].set_motion(level)
        virtual.sleep(0.005)
    fixes = scenarios.collect_fixes(session, 30)  # long enough for a lost report to be retransmitted
    delays_s = [fix.t - pulse_s for fix in fixes if fix.t > pulse_s]
    assert virtual.boards["tag1"].reset_causes == [protocol.POWER_ON_RESET]
    assert min(delays_s) < 0.5


@pytest.mark.parametrize("board", ["esp32c3", "esp32"])
def test_motion_wakes_a_tag_from_light_sleep_repeatedly_without_a_panic(board):
    with (
        start_virtual_site(make_motion_site(), TAG_POSITION, board, with_model=False, motion_pin=MOTION_PIN) as (
            virtual,
            port,
        ),
        scenarios.open_session(virtual, port) as session,
    ):
        assert_pulse_triggers_fix(virtual, session)
        assert_pulse_triggers_fix(virtual, session)


def test_a_c3_program_that_waits_awake_detects_a_short_pulse_and_may_then_block():
    with VirtualSite(make_motion_site(), scenarios.KEY, is_static=True) as virtual:
        port = virtual.add_anchors()
        virtual.add_node("tag1", "tag", TAG_POSITION, app=ASYNC_THEN_BLOCKING_APP, motion_pin=MOTION_PIN)
        with scenarios.open_session(virtual, port) as session:
            assert_pulse_triggers_fix(virtual, session)  # in `next_fix`
            assert_pulse_triggers_fix(virtual, session)  # in `wait`


def test_the_stub_panics_when_a_gpio_wake_pin_has_its_interrupt_enabled():
    main = b"""import machine, esp32
pin = machine.Pin(2)
pin.irq(None)
esp32.wake_on_gpio((pin,), True)
machine.lightsleep(60000)
"""
    with VirtualSite(scenarios.create_office_site(3), scenarios.KEY) as virtual:
        board = virtual.add_blank_board("new", TAG_POSITION, motion_pin=MOTION_PIN)
        board.preload_files({"main.py": main})
        virtual.sleep(3)
        board.set_motion(True)
        virtual.sleep(0.1)
        assert board.reset_causes == [protocol.POWER_ON_RESET, protocol.HARD_RESET]


@pytest.mark.parametrize(("pin", "expected_level"), [(33, b"1"), (34, b"0")])
def test_the_stub_cannot_release_the_hold_of_an_input_only_pin(pin, expected_level):
    main = f"""import machine, esp32
pin = machine.Pin({pin})
esp32.wake_on_ext1((pin,), True)
machine.lightsleep(60000)
pin.init(pin.IN, pin.PULL_DOWN, hold=False)
print("level", pin.value())
"""
    with VirtualSite(scenarios.create_office_site(3), scenarios.KEY) as virtual:
        board = virtual.add_blank_board("new", TAG_POSITION, motion_pin=pin)
        board.board = replace(load_board("esp32"), wake_pins=(pin,))
        board.preload_files({"main.py": main.encode()})
        virtual.sleep(3)
        board.set_motion(True)
        virtual.sleep(0.1)
        assert b"level " + expected_level in board.output


@pytest.mark.parametrize("pin", range(34, 40))
def test_an_input_only_pin_is_rejected_for_motion_and_accepted_for_the_battery(pin):
    site, board = scenarios.create_office_site(3), load_board("esp32")
    site.tags[0].battery_pin = pin
    assert node_files.build_settings(site, "tag", board, 1001)["battery"][0] == pin
    site.tags[0].battery_pin, site.tags[0].motion_pin = None, pin
    with pytest.raises(RadiofixError, match=rf"motion_pin {pin} .* 32, 33$"):
        node_files.build_settings(site, "tag", board, 1001)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_tag_keeps_its_interval_when_light_sleep_is_rejected(version):
    site = scenarios.create_office_site(3, interval_s=1, still_interval_s=1)
    config = {"micropython_version": version, "sleep_rejection_probability": 0.5}
    with (
        start_virtual_site(site, TAG_POSITION, with_model=False, **config) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        scenarios.collect_fixes(session, scenarios.STARTUP_S)
        assert len(scenarios.collect_fixes(session, 10)) == pytest.approx(10, abs=1)
        assert virtual.boards["tag1"].reset_causes == [protocol.POWER_ON_RESET]


@pytest.mark.parametrize(("version", "is_withheld"), [((1, 29, 0), True), ((1, 30, 0), False)])
def test_the_stub_withholds_a_full_usb_packet_before_1_30(version, is_withheld):
    with VirtualSite(scenarios.create_office_site(3), scenarios.KEY) as virtual:
        board = virtual.add_blank_board("new", TAG_POSITION, micropython_version=version)
        board.preload_files({"main.py": b"import sys, time\nsys.stdout.buffer.write(b'x' * 64)\ntime.sleep_ms(9000)"})
        virtual.sleep(3)
        assert (b"x" * 64 not in board.output) == is_withheld


@pytest.mark.parametrize("name", memory_budget.MACHINE_CODE_BYTES)
def test_the_machine_code_budget_matches_the_compiled_firmware(name):
    node = {"role": name.split()[-1], "radio": "ble" if name == "ble tag" else "espnow"}
    actual_bytes = sum(map(count_machine_code_bytes, node_files._build_package(node, "xtensawin").values()))
    assert actual_bytes <= memory_budget.MACHINE_CODE_BYTES[name] < actual_bytes + 3000


@pytest.mark.parametrize(
    ("name", "is_charged"), [("esp32", False), ("esp32s3", True), ("esp32c3", True), ("esp32c6", True)]
)
def test_machine_code_reduces_the_memory_for_a_model_unless_it_is_in_instruction_ram(name, is_charged):
    board = load_board(name)
    free_bytes = (
        board.heap_bytes - memory_budget.TAG_BYTES - 5000 - memory_budget.MACHINE_CODE_BYTES["tag"] * is_charged
    )
    memory_budget.check_tag_memory(board, "espnow", free_bytes)
    with pytest.raises(RadiofixError, match=f"has {free_bytes:,}"):
        memory_budget.check_tag_memory(board, "espnow", free_bytes + 1)


def test_the_stub_takes_machine_code_from_the_system_heap():
    site = scenarios.create_office_site(3)
    with VirtualSite(site, scenarios.KEY) as virtual:
        board = virtual.add_node("a1", "anchor", TAG_POSITION)
        with open_repl(virtual.get_port_url("a1"), 5) as repl:
            free_bytes = repl.eval("__import__('esp32').idf_heap_info(4)[0][1]")
    assert (
        free_bytes == board.board.heap_bytes - board.board.first_heap_bytes - memory_budget.MACHINE_CODE_BYTES["anchor"]
    )


@pytest.mark.parametrize(
    ("board", "supply", "sleep", "has_motion_pin", "expected_s"),
    [
        ("esp32c3", "devboard", "light", False, math.inf),
        ("esp32c3", "chip", "deep", True, 1.6),
        ("esp32c3", "chip", "auto", True, 287.2),
        ("esp32c3", "chip", "auto", False, 287.2),
        ("esp32c3", "devboard", "auto", True, 18.89),
        ("esp32c6", "chip", "auto", True, 1.6),
    ],
)
def test_a_tags_settings_follow_the_sleep_policy(board, supply, sleep, has_motion_pin, expected_s):
    threshold_s = sleep_policy.compute_deep_sleep_threshold_s(load_board(board), supply, sleep)
    assert threshold_s == pytest.approx(expected_s, rel=1e-3)
    site = scenarios.create_office_site(3, supply=supply, sleep=sleep)
    site.tags[0].motion_pin = MOTION_PIN if has_motion_pin else None
    threshold_ms = node_files.build_settings(site, "tag", load_board(board), 1001)["deep_sleep_after_ms"]
    assert threshold_ms == pytest.approx(min(1000 * expected_s, 2**29), rel=1e-3)


@pytest.mark.parametrize(
    ("reply", "expected_cause"),
    [
        (b"??R\x01\x80\x00\x01", "stopped answering in the raw REPL"),
        (b"R\x01\x80", "stopped answering in the raw REPL"),
        (b"\r\nBrownout detector was triggered\r\nrst:0xf (BROWNOUT_RST)\r\n", "restarted after a brown-out"),
        (b"ESP-ROM:esp32c3\r\nrst:0x1 (POWERON)\r\n", "restarted unexpectedly"),
    ],
)
def test_a_flash_that_fails_in_the_raw_repl_prints_only_the_cause(monkeypatch, reply, expected_cause):
    site = make_site(tags=())
    with VirtualSite(site, site.load_key()) as virtual:
        board = virtual.add_blank_board("new", TAG_POSITION)
        write = board.write

        def fail_at_raw_paste(data):
            if data != b"\x05A\x01":
                return write(data)
            board.power_off()
            board.output += reply
            # mpremote's timeouts run on the host's clock, which is replaced so that they expire at once.
            monkeypatch.setattr("mpremote.transport_serial.time", FastClock())

        board.write = fail_at_raw_paste
        result = invoke_command("flash", "--port", virtual.get_port_url("new"), "--role", "anchor")
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_cause in result.stderr.splitlines()[-1]


class FastClock:
    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, _duration_s):
        self.now_s += 5


def test_the_raw_repl_tolerates_a_board_that_stalls_for_a_second():
    with VirtualSite(scenarios.create_office_site(3), scenarios.KEY) as virtual:
        board = virtual.add_blank_board("new", TAG_POSITION)
        with open_repl(virtual.get_port_url("new"), 5) as repl:
            write = board.write
            board.write = lambda data: virtual.medium.schedule_at(virtual.medium.now_us + 1_000_000, write, data)
            assert repl.eval("6 * 7") == 42
