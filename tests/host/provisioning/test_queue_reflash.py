"""Flashing a tag again keeps the undelivered fixes in its flash queue."""

from pathlib import Path

import pytest

from radiofix.provisioning import flash
from radiofix.provisioning.repl import open_repl
from radiofix.simulator.virtual_site import VirtualSite
from support.commands import get_error_message, run_command
from support.sites import change_site, make_site

SEGMENTS = {"queue/9": bytes(range(256)) * 5, "queue/10": b"newer"}


@pytest.fixture
def tag(real_micropython):
    """A flashed tag that holds `SEGMENTS`, and its port."""
    site = make_site(tags=("keys", "badge"))
    with VirtualSite(site, site.load_key()) as virtual:
        board, port = virtual.add_node("keys", "tag", (1, 1, 0)), virtual.get_port_url("keys")
        with open_repl(port, 15) as repl:
            for path, data in SEGMENTS.items():
                repl.write_file(path, data)
        yield board, port


def read_segments(port):
    with open_repl(port, 15) as repl:
        return {
            path: repl.fs_readfile(path)
            for path in repl.read_board_info().files
            if path.startswith("queue/") and path[6:]
        }


def test_the_queue_stays_with_its_tag_and_is_not_restored_to_another(tag):
    _, port = tag
    change_site(channel=6)
    run_command("flash", "--port", port, "--role", "tag", "--name", "keys")
    assert read_segments(port) == SEGMENTS
    run_command("flash", "--port", port, "--role", "tag", "--name", "badge", "--yes")
    assert read_segments(port) == {}


def test_the_queue_survives_an_interrupted_installation_of_micropython(tag, monkeypatch):
    board, port = tag

    def erase_and_fail(*_):
        board.power_off()
        (board.directory / "flash.bin").unlink()
        board.power_on()
        raise flash.RadiofixError("the cable was pulled")

    Path("image.bin").touch()
    monkeypatch.setattr(flash, "RomLoader", erase_and_fail)
    assert "cable" in get_error_message(
        "flash", "--port", port, "--role", "tag", "--name", "keys", "--firmware", "image.bin"
    )
    assert read_segments(port) == {}
    run_command("flash", "--port", port, "--role", "tag", "--name", "keys")
    assert read_segments(port) == SEGMENTS
    assert not list(Path().rglob("queue-backup/*/*"))
