"""The whole firmware as an ESP32-C3's machine code, on MicroPython for RV32IMC under qemu."""

import hmac
import random
import re
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from radiofix.provisioning import deploy, flash
from radiofix.simulator import scenarios
from radiofix.simulator.stubs import protocol
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import load_site
from radiofix.site.model_history import compute_model_id
from radiofix.tracking.filter_selection import replace_filter
from radiofix_codegen.firmware.build import build_modules
from radiofix_node.protocol import messages
from support.commands import run_command
from support.firmware import patch_firmware
from support.rv32.interpreter import build_programs, get_interpreter
from support.sites import get_cached_model, make_site

pytestmark = pytest.mark.usefixtures("rv32_toolchain")
TAG_POSITION = (3, 2, 0)
# Reads records of a boot count, a sequence number, a body size and a body. Prints each encrypted frame, the body
# that it decrypts to, and whether the frame is rejected after a change of one bit.
CIPHER_PROGRAM = """
import struct
from cryptolib import aes
from radiofix_node.frame_encryption import FrameCodec
with open("cases", "rb") as file:
    codec = FrameCodec(file.read(32), aes)
    while header := file.read(12):
        boot_count, sequence, size = struct.unpack("<3I", header)
        codec.tx_buffer[{body} : {body} + size] = file.read(size)
        frame = bytearray(codec.encrypt_frame({kind}, 1, 2, boot_count, sequence, size))
        decrypted, modified = bytearray(frame), bytearray(frame)
        modified[-1] ^= 1
        assert not codec.apply_ccm(decrypted, 1)
        print("case", frame.hex(), decrypted[{body}:].hex() or "", codec.apply_ccm(modified, 1))
"""


def add_rv32_board(virtual, name, position, mode="qemu"):
    board = virtual.add_blank_board(name, position)
    board.interpreter = get_interpreter(mode)
    return board


def read_statuses(session):
    session.health.statuses.clear()
    session.request_statuses(20)
    return {session.site.node_names[number]: status for number, status in session.health.statuses.items()}


def assert_tag_is_located(session):
    fixes = scenarios.collect_fixes(session, 12)
    assert len(fixes) >= 2
    assert (fixes[-1].x, fixes[-1].y) == pytest.approx(TAG_POSITION[:2], abs=2)


def test_flashed_nodes_locate_a_tag_in_deep_sleep_and_update_their_model_and_firmware(monkeypatch):
    monkeypatch.setattr(flash, "_MIN_MICROPYTHON_VERSION", (1, 26))  # the source that Debian has
    site = make_site(tags=(), interval_s=4, still_interval_s=4, sleep="deep")
    with VirtualSite(site, site.load_key(), is_static=True) as virtual:
        gateway, anchor, *other_anchors = site.anchors
        nodes = {gateway.name: ("gateway", gateway.position), anchor.name: ("anchor", anchor.position)}
        nodes["badge"] = "tag", TAG_POSITION
        for other in other_anchors:
            virtual.add_node(other.name, "anchor", other.position)
        for name, (role, position) in nodes.items():
            add_rv32_board(virtual, name, position)
            run_command("flash", "--port", virtual.get_port_url(name), "--role", role, "--name", name)
        virtual.site = load_site(".")
        tag = virtual.boards["badge"]
        model = get_cached_model(virtual)

        with scenarios.open_session(virtual, virtual.get_port_url(gateway.name)) as session:
            for next_model in (model, replace_filter(model, "kalman")):
                assert deploy.deploy_over_radio(session, next_model, ["badge"], None) == {"badge": deploy.UPDATED}
                assert read_statuses(session)["badge"].model == compute_model_id(next_model)
                assert_tag_is_located(session)

            with patch_firmware() as build_id:
                results = deploy.deploy_over_radio(session, None, list(nodes), None)
            assert results == dict.fromkeys(nodes, deploy.UPDATED)
            statuses = read_statuses(session)
            tag.reset_causes.clear()
            assert_tag_is_located(session)

        assert set(tag.reset_causes) == {protocol.DEEP_SLEEP_RESET}
        for name in nodes:
            assert (statuses[name].build, statuses[name].trial, bool(statuses[name].crash)) == (build_id, False, False)
            assert b"Traceback" not in virtual.boards[name].output


@pytest.mark.parametrize("mode", ["qemu", "count"])
def test_the_cipher_is_standard_ccm(mode):
    rng = random.Random(0)
    key = rng.randbytes(32)
    sizes = [*range(66), *rng.sample(range(66, messages.MAX_BODY_BYTES), 12), messages.MAX_BODY_BYTES]
    rng.shuffle(sizes)  # the codec carries state from one frame to the next
    cases = [(rng.randrange(2**30), rng.randint(0, messages.MAX_SEQUENCE), rng.randbytes(size)) for size in sizes]
    modules = build_modules(["protocol.frame_encryption"], "rv32imc")
    program = CIPHER_PROGRAM.format(body=messages.BODY_OFFSET, kind=messages.UPLINK)
    with VirtualSite(scenarios.create_office_site(1, 0), key) as virtual:
        board = add_rv32_board(virtual, "board", (0, 0, 0), mode)
        records = b"".join(struct.pack("<3I", *counter, len(body)) + body for *counter, body in cases)
        files = {f"lib/radiofix_node/{name}": data for name, data in modules.items()}
        board.preload_files(files | {"cases": key + records, "main.py": program.encode()})
        output = b""
        while not output.endswith(b">>> "):
            assert virtual.time() < 60, output[-300:]
            virtual.sleep(1)
            output += board.output
            board.output.clear()
    results = [line.split(" ")[1:] for line in output.decode("latin-1").splitlines() if line.startswith("case ")]
    assert len(results) == len(cases), output[-300:]
    reference = AESCCM(hmac.digest(key, b"radiofix 2 cipher", "sha256")[:16], 8)
    for (boot_count, sequence, body), (frame_hex, decrypted_hex, is_rejected) in zip(cases, results, strict=True):
        frame = bytes.fromhex(frame_hex)
        assert frame[2:16] == struct.pack(
            ">BHHI3sH", messages.UPLINK, 1, 2, boot_count, sequence.to_bytes(3), len(body)
        )
        assert reference.encrypt(frame[1:14], body, None) == frame[24:] + frame[16:24]
        assert (decrypted_hex, is_rejected) == (body.hex(), "1")


def test_the_counting_emulator_agrees_with_qemus_trace_of_the_start_up():
    directory = build_programs()
    program = directory / "micropython.elf"
    run = partial(subprocess.check_output, stdin=subprocess.DEVNULL)
    _, instruction_count = struct.unpack_from("<2I", run([directory / "emulator", program]))  # of the first message
    has_new_option = b"one-insn-per-tb" in subprocess.run(["qemu-riscv32", "-h"], capture_output=True).stdout
    step_option = "-one-insn-per-tb" if has_new_option else "-singlestep"  # renamed in QEMU 8.1
    run(["qemu-riscv32", step_option, "-d", "exec,nochain", "-D", "trace", program])
    addresses = [int(address, 16) for address in re.findall(r"Trace [^/]*/(\w+)", Path("trace").read_text())]
    listing = run(["riscv64-unknown-elf-objdump", "--disassemble", program], text=True)
    pauses = {int(address, 16) for address in re.findall(r"(?m)^ *(\w+):.*slti\s+zero,zero,1$", listing)}
    assert instruction_count == next(i for i, address in enumerate(addresses) if address in pauses) > 1000
