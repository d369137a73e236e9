"""Gives the host a different firmware build than its boards have, and cuts their power during updates."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from radiofix.provisioning.deploy import Rollout
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix_codegen.firmware import build as firmware_build
from radiofix_node.protocol import messages

ACTIVATION_WRITE_COUNT = 30  # an upper bound on the flash writes after the archive's last chunk


@contextmanager
def patch_firmware(module="boot/startup", old_text="import gc", new_text="import gc, array"):
    """Replace `old_text` with `new_text` in a copy of the firmware that the host builds, and yield its build id."""

    with tempfile.TemporaryDirectory() as directory:
        source_directory = shutil.copytree(firmware_build.FIRMWARE_DIRECTORY, Path(directory, "radiofix_node"))
        source = (source_directory / f"{module}.py").read_text()
        assert old_text in source
        (source_directory / f"{module}.py").write_text(source.replace(old_text, new_text))
        try:
            with mock.patch.object(firmware_build, "FIRMWARE_DIRECTORY", source_directory):
                firmware_build.load_sources.cache_clear()
                yield firmware_build.get_build_id()
        finally:
            firmware_build.load_sources.cache_clear()


def simulate_power_cuts(step, loss_probability=0.02):
    """Cut an anchor's power at every `step`-th flash write of an update, and at each of the final writes.

    Returns, for each cut, the firmware that then runs: "old", "new", or the text of a crash.
    """
    with VirtualSite(scenarios.create_office_site(2, tag_count=0), scenarios.KEY, is_static=True) as virtual:
        port = virtual.add_anchors()
        labels_by_build = {firmware_build.get_build_id(): "old"}
        board = virtual.boards["a2"]
        virtual.sleep(scenarios.STARTUP_S)
        board.power_off()
        flash = (board.directory / "flash.bin").read_bytes()
        virtual.medium.loss_probability = loss_probability

        def run_update(cut_index):
            (board.directory / "flash.bin").write_bytes(flash)
            board.reset_causes.clear()
            board.flash_write_count = 0
            board.config["cut_at_write"] = cut_index
            board.power_on()
            virtual.boards["a1"].power_on()  # otherwise it rejects the repeated boot count as a replay
            with scenarios.open_session(virtual, port) as session:
                rollout = Rollout(session, None, {2})
                while not rollout.jobs[2].result and board.reset_causes.count(protocol.POWER_ON_RESET) == 1:
                    rollout.step(60)
                    session.step()
                session.releases.offers = {}
                board.config["cut_at_write"] = 0
                end_s = virtual.time() + 200
                session.health.statuses.clear()
                while 2 not in session.health.statuses or session.health.statuses[2].trial:
                    session.request_flags = {2: messages.REQUEST_STATUS}
                    assert session.step() == [] and virtual.time() < end_s
            board.power_off()
            return session.health.statuses[2].crash or labels_by_build[session.health.statuses[2].build]

        with patch_firmware() as new_build:
            labels_by_build[new_build] = "new"
            assert run_update(0) == "new"
            cut_index = board.flash_write_count - ACTIVATION_WRITE_COUNT
            outcomes = [run_update(index) for index in range(1, cut_index + 1, step)]
            while (
                board.reset_causes.count(protocol.POWER_ON_RESET) > 1
            ):  # until an update completes before its power cut
                outcomes.append(run_update(cut_index := cut_index + 1))
            return outcomes
