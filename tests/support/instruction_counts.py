"""Counts the RV32 instructions and the allocated bytes of a node's firmware on the virtual site."""

from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from radiofix.simulator import building_model, scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_board import find_event_times_us
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_codegen.runners import micropython
from radiofix_node.protocol import messages, serial_framing

from . import released_files
from .rv32 import profiles
from .rv32.interpreter import get_interpreter
from .sites import get_cached_model

WARM_UP_S = 16
_ANCHOR_COUNT = 8


class Work(NamedTuple):
    """The mean cost of one repetition of a task."""

    instruction_count: int
    allocated_bytes: int  # including blocks that are freed at once
    heap_bytes: int  # the largest size of the Python heap since boot
    profile: profiles.Profile | None

    def count_without_kernel(self):
        """Return the instructions outside the kernel, which the energy model times by itself. It needs the profile."""
        kernel_counts = [count for name, count in self.profile.python_self.items() if name.startswith("kernel:#")]
        return self.instruction_count - sum(kernel_counts)


@contextmanager
def start_instrumented_site(site, name, model, build_files=None, **node_config):
    """Yield the warmed-up virtual site, a gateway session, and the board `name`, which has `node_config`.

    `build_files` replaces the firmware. It maps {name: (role, architecture)} to the files of each node.
    """
    with VirtualSite(site, scenarios.KEY, is_static=True) as virtual:
        add_node = virtual.add_node
        nodes = {}

        def add_configured_node(node_name, role, position, model=None):
            config = dict(node_config) if node_name == name else {}
            if not build_files:
                return add_node(node_name, role, position, model, **config)
            interpreter = config.pop("interpreter", virtual.interpreter)
            virtual.add_blank_board(node_name, position, **config).interpreter = interpreter
            nodes[node_name] = role, micropython.query_architecture(interpreter)

        virtual.add_node = add_configured_node
        virtual.medium.loss_probability = 0
        port = virtual.add_anchors()
        for tag in site.tags:
            virtual.add_node(tag.name, "tag", building_model.generate_trajectory(site, tag.number), model)
        for node_name, files in (build_files(nodes) if build_files else {}).items():
            virtual.boards[node_name].preload_files(files)
        virtual.boards[name].trace = []
        with scenarios.open_session(virtual, port) as session:
            scenarios.collect_fixes(session, WARM_UP_S)
            yield virtual, session, virtual.boards[name]
            assert b"Traceback" not in virtual.boards[name].output, virtual.boards[name].output


class InstructionCounter:
    """Counts this firmware's work on the demo office or, with `is_released`, that of version 0.2.0."""

    def __init__(self, is_released=False, with_profile=False):
        self._is_released = is_released
        self._with_profile = with_profile
        self._function_names = {}

    def get_node_config(self):
        """Return the counted node's configuration."""
        interpreter = get_interpreter("profile" if self._with_profile else "count")
        # So that firmware can be counted even if its heap grows too far for a C3, which `Work.heap_bytes` shows.
        return {"interpreter": interpreter, "ignore_heap_limits": True}

    @contextmanager
    def start_site(self, name, tag_count=1, **settings):
        """Start the office with `settings`, with the node `name` on the counting emulator."""
        site = scenarios.create_office_site(_ANCHOR_COUNT, tag_count, **settings)
        model = build_files = None
        if self._is_released:
            build_files = partial(released_files.build_office_files, _ANCHOR_COUNT, tag_count, settings)
        elif tag_count:
            with VirtualSite(site, scenarios.KEY, is_static=True) as virtual:
                model = get_cached_model(virtual)
        with (
            profiles.record_function_names() if self._with_profile else nullcontext({}) as self._function_names,
            start_instrumented_site(site, name, model, build_files, **self.get_node_config()) as started,
        ):
            yield started

    def sum_work(self, board, start_us, end_us, repetition_count=1):
        """Return the board's `Work` in (start_us, end_us], divided by `repetition_count`."""
        usage = profiles.read_usage(board)
        start, end = np.searchsorted(usage.time_us, [start_us, end_us], "right")
        first_count, last_count = np.insert(usage.instruction_count, 0, 0)[[start, end]]
        first_bytes, last_bytes = np.insert(usage.allocated_bytes, 0, 0)[[start, end]]
        profile = None
        if self._with_profile:
            profile = profiles.read_profile(board, first_count, last_count, self._function_names)
            for counts in profile:
                for function in counts:
                    counts[function] = round(counts[function] / repetition_count)
        return Work(
            round((last_count - first_count) / repetition_count),
            round((last_bytes - first_bytes) / repetition_count),
            int(usage.heap_bytes[:end].max()),
            profile,
        )

    def count_fix(self, fix_count=64, **settings):
        """Return a tag's mean work from one light sleep to the next. `fix_count` should span a collection cycle."""
        with self.start_site("tag1", interval_s=2, still_interval_s=2, sleep="light", **settings) as (_, session, tag):
            start = len(tag.trace)
            asleep_us, fixes = [], []
            while len(asleep_us) <= fix_count:
                fixes += scenarios.collect_fixes(session, 1)
                asleep_us = find_event_times_us(tag.trace[start:], protocol.POWER, protocol.LIGHT_SLEEP)
                assert session.clock.time() < WARM_UP_S + 4 * (fix_count + 1), tag.output
            assert fixes[-1].x is not None, "the tag runs no kernel"
            return self.sum_work(tag, asleep_us[0], asleep_us[fix_count], fix_count)

    def count_boot(self, **settings):
        """Return a tag's work after deep sleep, from the interpreter's start until the radio is on for the fix."""
        with self.start_site("tag1", interval_s=5, still_interval_s=5, sleep="deep", **settings) as (_, session, tag):
            boot_count = len(tag.reset_causes)
            while len(tag.reset_causes) == boot_count or not tag.is_in_deep_sleep:
                session.step()
                assert session.clock.time() < 2 * WARM_UP_S, tag.output
            boot_us = find_event_times_us(tag.trace, protocol.POWER, protocol.BOOTING)[-1]
            radio_times_us = find_event_times_us(tag.trace, protocol.POWER, protocol.RADIO)
            # The radio is first turned on to initialise its driver. Later events are the ends of transmissions.
            return self.sum_work(tag, 0, [time_us for time_us in radio_times_us if time_us > boot_us][1])

    def count_forwarding(self, name, tag_count, duration_s=8, **settings):
        """Return the total work of the node `name`, divided by the number of fixes on the site."""
        with self.start_site(name, tag_count, interval_s=1, still_interval_s=1, **settings) as (
            virtual,
            session,
            board,
        ):
            start_us = virtual.medium.now_us
            scenarios.collect_fixes(session, duration_s)
            end_us = virtual.medium.now_us
            return self.sum_work(board, start_us, end_us, tag_count * (end_us - start_us) / 1e6)

    def count_downlink_line(self, line_count=40):
        """Return a gateway's work for the host's longest line, which holds acknowledgements to forward."""
        with self.start_site("a1", 0) as (virtual, _, gateway):
            start_us = virtual.medium.now_us
            for i in range(line_count):
                gateway.write(serial_framing.encode_line(bytes([2, 1, 2, messages.ACKS]) + bytes([i]) * 176))
                virtual.sleep(0.03)
            return self.sum_work(gateway, start_us, virtual.medium.now_us, line_count)


# Each takes an InstructionCounter, and returns a `Work`.
TASKS = {
    "ping": InstructionCounter.count_fix,
    "beacon": partial(InstructionCounter.count_fix, mode="beacon"),
    "ble": partial(InstructionCounter.count_fix, fix_count=32, radio="ble"),
    "wifi": partial(InstructionCounter.count_fix, fix_count=8, radio="wifi"),
    "boot": InstructionCounter.count_boot,
    "anchor": partial(InstructionCounter.count_forwarding, name="a4", tag_count=12),
    "gateway": partial(InstructionCounter.count_forwarding, name="a1", tag_count=30, duration_s=4, mode="beacon"),
    "downlink": InstructionCounter.count_downlink_line,
}


def measure_heap(site, name, model=None):
    """Return a C3's Python heap size and its free bytes after a collection, once the node has run for a minute."""
    for anchor, model_name in zip(site.anchors, model.anchors if model else (), strict=False):
        anchor.name = model_name if anchor.number else anchor.name
    with start_instrumented_site(site, name, model, interpreter=get_interpreter("count")) as (_, session, board):
        scenarios.collect_fixes(session, 60)
        usage = profiles.read_usage(board)[-1]
        return int(usage.heap_bytes), int(usage.free_bytes)
