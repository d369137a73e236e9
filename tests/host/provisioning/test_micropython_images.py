"""Downloading, verifying and installing MicroPython images."""

import functools
import hashlib
import http.server
import json
import operator
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from radiofix import RadiofixError
from radiofix.provisioning import micropython_images, rom_loader
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site.boards import load_all_boards, load_board
from support import commands
from support.commands import get_error_message, run_command
from support.sites import make_site

LATEST_RELEASE = "20990101-v1.30.0"  # the build date is arbitrary, because it is read from the index


def build_program(board):
    code = bytes(range(251)) * 4
    data = struct.pack("<BBBBI4xH9xB", 0xE9, 1, 2, 0x20, 0x40380000, board.image_chip_id, 1)
    data += struct.pack("<II", 0x40380000, len(code)) + code
    data += bytes(15 - len(data) % 16) + bytes([functools.reduce(operator.xor, code, 0xEF)])
    return data + hashlib.sha256(data).digest()


def build_image(board):
    table = struct.pack("<2sBBII16sI", b"\xaa\x50", 0, 0, 0x10000, 0x1F0000, b"factory", 0)
    table += b"\xeb\xeb" + b"\xff" * 14 + hashlib.md5(table).digest()
    return (
        build_program(board).ljust(0x8000 - board.flash_offset, b"\xff")
        + table.ljust(0x8000, b"\xff")
        + build_program(board)
    )


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        corrupt, requests = staticmethod(bytes), []
        releases = ("20260824-v1.29.0", LATEST_RELEASE, "20990102-v1.30.0-preview.9.gabc", "20990103-v1.31.0")

        def send_index(self):
            if not self.releases:
                return self.send_error(403)
            prefixes = [board.image + variant for board in load_all_boards() for variant in ("", "-OTA")]
            names = [f"{prefix}-{release}.bin" for prefix in prefixes for release in self.releases]
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f'<a href="/resources/firmware/{name}">x</a>' for name in names).encode())

        def do_GET(self):
            if self.path.endswith("/"):
                return self.send_index()
            (board,) = (candidate for candidate in load_all_boards() if self.path.startswith(f"/{candidate.image}-"))
            self.requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", len(build_image(board)))
            self.end_headers()
            self.wfile.write(self.corrupt(build_image(board)))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("RADIOFIX_IMAGE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(micropython_images.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
        yield Handler
        server.shutdown()


@pytest.fixture
def attach(real_micropython, mirror, monkeypatch):
    """A function that returns the port of a board that responds only after the fake esptool has written an image."""
    site, sites = make_site(), []
    monkeypatch.setattr(
        rom_loader, "ESPTOOL", [sys.executable, str(Path(commands.__file__).with_name("fake_esptool.py"))]
    )

    def attach(name, **properties):
        virtual = VirtualSite(site, site.load_key(), board=name)
        sites.append(virtual)
        board, install = virtual.add_blank_board("new", (0, 0, 0)), rom_loader.RomLoader.install_image
        virtual.sleep(2)
        board.power_off()
        board.power_on = lambda *_: None
        monkeypatch.setattr(
            rom_loader.RomLoader,
            "install_image",
            lambda *a: (install(*a), vars(board).pop("power_on"), board.power_on()),
        )
        Path("board.json").write_text(
            json.dumps({"chip": load_board(name).chip, "size": "4MB", "blank": True} | properties)
        )
        return virtual.get_port_url("new")

    yield attach
    for virtual in sites:
        virtual.__exit__()


def read_write_calls():
    calls = map(json.loads, Path("calls").read_text().splitlines() if Path("calls").exists() else [])
    return [call for call in calls if call["command"] == "write-flash"]


def test_esptool_agrees_that_the_test_image_is_valid():
    Path("app.bin").write_bytes(build_program(load_board("esp32c3")))
    output = subprocess.run([*rom_loader.ESPTOOL, "image-info", "app.bin"], capture_output=True, text=True).stdout
    assert output.count("(valid)") == 2


@pytest.mark.parametrize(("name", "address"), [("esp32", 0x1000), ("esp32s3", 0), ("esp32c3", 0), ("esp32c6", 0)])
def test_each_chip_gets_its_own_image(attach, name, address):
    assert "self-test passed" in run_command("flash", "--port", attach(name), "--role", "anchor")
    expected = {"chip": name, "address": address, "erase_all": True, "bytes": len(build_image(load_board(name)))}
    assert read_write_calls() == [expected | {"command": "write-flash", "after": "hard-reset"}]


@pytest.mark.parametrize(
    ("properties", "hint"),
    [
        ({"blank": False}, "--yes"),
        ({"size": "2MB"}, "needs 4 MB"),
        ({"chip": "ESP32-S2"}, "use ESP32, ESP32-C3"),
        ({"fails": "Failed to connect to Espressif device: No serial data received."}, "hold BOOT"),
    ],
)
def test_nothing_is_written_to_an_unsupported_or_unconfirmed_board(attach, properties, hint):
    assert hint in get_error_message("flash", "--port", attach("esp32c3", **properties), "--role", "tag")
    assert not read_write_calls()


def test_the_wrong_image_is_rejected_before_anything_is_erased(attach):
    Path("s3.bin").write_bytes(build_image(load_board("esp32s3")))
    cause = get_error_message("flash", "--port", attach("esp32c3"), "--role", "tag", "--firmware", "s3.bin")
    assert "is for ESP32-S3" in cause
    assert not read_write_calls()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-20],
        lambda data: data[:0x9000],
        lambda data: data[:-100] + b"?" + data[-99:],
        lambda data: data[:0x8010] + b"?" + data[0x8011:],
        lambda data: b"<html>Log in to the guest network",
    ],
)
def test_a_corrupt_download_is_rejected_and_not_cached(mirror, corrupt):
    board, mirror.corrupt = load_board("esp32c3"), staticmethod(corrupt)
    with pytest.raises(RadiofixError, match="download"):
        micropython_images.fetch_official_image(board)
    mirror.corrupt = staticmethod(bytes)
    assert (
        micropython_images.fetch_official_image(board).read_bytes()
        == micropython_images.fetch_official_image(board).read_bytes()
        == build_image(board)
    )
    assert len(mirror.requests) == 2


def test_the_latest_supported_release_is_read_from_the_download_page_and_then_cached(mirror, monkeypatch):
    url = os.environ["RADIOFIX_IMAGE_MIRROR"]
    monkeypatch.setattr(micropython_images, "MIRROR", url)
    monkeypatch.setattr(micropython_images, "DOWNLOAD_PAGES", f"{url}/download")
    monkeypatch.delenv("RADIOFIX_IMAGE_MIRROR")
    assert micropython_images.fetch_official_image(load_board("esp32")).name == f"ESP32_GENERIC-{LATEST_RELEASE}.bin"
    mirror.releases = ()
    assert micropython_images.fetch_official_image(load_board("esp32")).name == f"ESP32_GENERIC-{LATEST_RELEASE}.bin"
    assert len(mirror.requests) == 1


@pytest.mark.parametrize("releases", [(), ("20260824-v1.29.0",)])
def test_a_mirror_that_does_not_list_the_latest_release_supplies_the_previous_one(mirror, releases):
    mirror.releases = releases
    assert (
        micropython_images.fetch_official_image(load_board("esp32c3")).name == "ESP32_GENERIC_C3-20260824-v1.29.0.bin"
    )
