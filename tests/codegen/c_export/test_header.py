"""An exported C header gives the tag's fixes on every method, on this computer under UBSan and as RV32 code."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import radiofix
from radiofix.provisioning.c_header_file import build_c_header
from radiofix.site.floor_plan import encode_rooms_for_node
from radiofix.tracking.batch_tracking import build_batch
from radiofix.training.pipeline import train
from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.anchor_ids import encode_anchor_id, normalise_anchor_name
from radiofix_codegen.model.model_types import Room
from radiofix_codegen.runners import c_header, cpython, rv32_compiler
from radiofix_codegen.runners.batch import Batch
from radiofix_node import tracker
from radiofix_node.positioning import kernel_runner
from radiofix_node.positioning.model_table import Table
from support.buildings import get_building, get_trained_model
from support.c_programs import WARNING_OPTIONS, build_program
from support.commands import get_error_message, require_program, run_command
from support.extreme_models import NODE_MODELS, make_extreme_model, make_extreme_scans
from support.manual import read_code_blocks

REPLAY_MAIN_PATH = Path(__file__).with_name("replay_main.c")
# Overflow of a machine word is visible only on a 32-bit processor. There, undefined behaviour executes `ebreak`.
RV32_SANITIZER_OPTIONS = ("-O1", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
ROOMS = (
    Room("west", 0, ((0, 0), (9, 0), (7, 16), (0, 16))),
    Room("east", 0, ((9, 0), (20, 0), (20, 12), (7.5, 12))),
    Room("cupboard", 0, ((12, 3), (17, 3), (17, 8), (12, 8))),
    Room("upstairs", 1, ((0, 0), (14, 0), (14, 10), (0, 10))),
    Room("hall", 0, ((20, 0), (90, 0), (90, 60), (20, 60))),
    Room("gallery", 1, ((20, 0), (90, 0), (90, 60), (20, 60))),
)


def compute_tag_results(model, batch):
    """Return the fixes of the firmware's tracker, in the layout of c_header.RESULT_FIELDS."""
    program = generate_program(model)
    kernel = kernel_runner.Kernel(Table(program.table), cpython.load_kernel(program.source))
    zone_state = tracker.ZoneState(encode_rooms_for_node(model.rooms))
    scan_tracker = tracker.ScanTracker(kernel, zone_state, int, lambda: None)
    room_names = [room.name for room in model.rooms]
    results = []
    for scan_dbm, elapsed_ms in zip(batch.rssi_dbm.tolist(), batch.elapsed_ms.tolist(), strict=True):
        fix = scan_tracker.update(dict(enumerate(scan_dbm)), elapsed_ms)
        lengths_cm = [round(100 * (length_m or 0)) for length_m in (fix.x, fix.y, fix.z, fix.radius)]
        flags = [kernel_runner.STATUSES.index(fix.status), fix.x is not None, fix.outside]
        results.append([*flags, *lengths_cm, fix.floor or 0, room_names.index(fix.zone) if fix.zone else -1])
    return np.array(results)


def assert_header_agrees(model, batch, rv32_options=()):
    require_program(rv32_compiler.COMPILER, "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf")
    expected = compute_tag_results(model, batch)
    header = radiofix.export_c(model, ".").read_text()
    program = build_program(REPLAY_MAIN_PATH, options=[f"-I{c_header.CALLER_PATH.parent}"])
    output = subprocess.run([program], input=batch.encode_records(), stdout=subprocess.PIPE, check=True).stdout
    np.testing.assert_array_equal(c_header.decode_results(output), expected, "this computer")
    # Without a C library, a call of malloc or of a floating-point routine does not link.
    image = c_header.compile_header(
        header, ["-std=c99", "-ffreestanding", "-nostdlib", *WARNING_OPTIONS, *rv32_options]
    )
    np.testing.assert_array_equal(c_header.run_batch(image, batch), expected, "RV32")
    return expected


def build_walk_and_extreme_scans(model, building):
    _, walk = build_batch(model, building.simulate_walk(90), True)
    extreme = make_extreme_scans(len(model.anchors), np.random.default_rng(0))
    return Batch(np.r_[walk.rssi_codes, extreme.rssi_codes], np.r_[walk.elapsed_ms, extreme.elapsed_ms])


def run_program(statements, compiler="gcc"):
    """Return the lines that `statements` print, as the body of `main` in a program that includes the header."""
    includes = '#include <stdio.h>\n#include "radiofix_model.h"\n#include "radiofix_model.h"'
    Path("main.c").write_text(f"{includes}\nint main(void) {{\n{statements}\n}}\n")
    program = build_program("main.c", compiler, ["-O0"])
    return subprocess.run([program], stdout=subprocess.PIPE, check=True).stdout.decode().splitlines()


@pytest.mark.parametrize(("kind", "method"), NODE_MODELS)
def test_every_method_gives_the_tags_fixes(kind, method):
    model = replace(get_trained_model(kind, method), rooms=ROOMS)
    fixes = assert_header_agrees(model, build_walk_and_extreme_scans(model, get_building(kind)))
    assert len(np.unique(fixes[:, c_header.RESULT_FIELDS.index("x_cm")])) > 30
    assert len(np.unique(fixes[:, c_header.RESULT_FIELDS.index("room_index")])) > 1


@pytest.mark.parametrize("form", ["radio_map", "dense", "poisson"])
def test_extreme_tables_have_no_undefined_behaviour_on_32_bits(form):
    generator = np.random.default_rng(0)
    model = replace(make_extreme_model(form, 17, 24, 2000.0, True, generator), rooms=ROOMS)
    assert_header_agrees(model, make_extreme_scans(17, generator), RV32_SANITIZER_OPTIONS)


def test_a_room_classifier_gives_rooms_and_no_position():
    frame = get_building("house").simulate_survey().to_frame()
    frame["room"] = np.where(frame.x < 7, "west ", "east ") + frame.floor.astype(str)
    model = train(frame.drop(columns=["x", "y", "z"], errors="ignore"))
    fixes = assert_header_agrees(model, build_walk_and_extreme_scans(model, get_building("house")))
    columns = dict(zip(c_header.RESULT_FIELDS, fixes.T, strict=True))
    assert not columns["has_position"].any()
    assert set(columns["floor"]) == {0, 1}
    assert len(set(columns["room_index"]) - {-1}) >= 3


def test_names_stay_text_and_anchors_are_found_by_name_or_id():
    room_name = 'Küche */ "; int x = 1; \\ ??/\x01 1'
    names = [f"ap{index}" for index in range(9)] + ["a-1", "AA:BB:CC:00:11:22", 'küche"\\' + 30 * "x"]
    anchors = tuple(sorted(map(normalise_anchor_name, names), key=encode_anchor_id))
    model = replace(get_trained_model(), anchors=anchors, rooms=(replace(ROOMS[0], name=room_name),))
    assert radiofix.export_c(model, ".").read_bytes().isascii()
    queries = ["AP3", "a-1", "a1", "ap", "ap33", "", "Aa-bb-CC-00-11-22", "aabbcc001122", "aabbcc0011", "a_p3"]
    calls = [f'radiofix_find_anchor("{query}")' for query in queries]
    calls += ["radiofix_find_anchor(NULL)", *(f"radiofix_find_anchor_by_id(mac, {size})" for size in (6, 5, 0))]
    statements = "const uint8_t mac[] = {0xAA, 0xBB, 0xCC, 0, 0x11, 0x22}; puts(radiofix_room_names[0]);"
    statements += "for (int i = 0; i < RADIOFIX_ANCHOR_COUNT; i++) puts(radiofix_anchors[i].name);"
    lines = run_program(statements + "".join(f'printf("%d\\n", {call});' for call in calls))
    assert lines[: -len(calls)] == [room_name, *anchors]
    mac_index = anchors.index("aabbcc001122")
    expected = [anchors.index("ap3"), anchors.index("a-1"), -1, -1, -1, -1, mac_index, mac_index, -1, -1]
    assert list(map(int, lines[-len(calls) :])) == [*expected, -1, mac_index, -1, -1]


def test_readings_are_validated_replaced_and_independent_of_order():
    model = get_trained_model()
    radiofix.export_c(model, ".")
    scan_dbm = dict(enumerate(build_batch(model, get_building().simulate_walk(1), True)[1].rssi_dbm[0].tolist()))
    scan_dbm[3] = 21  # counts as 0 dBm
    shuffled = [(index, int(scan_dbm[index])) for index in np.random.default_rng(0).permutation(len(scan_dbm))]
    invalid = [(-1, -60), (len(scan_dbm), -60), (0, 22), (0, 100), (0, 127), (0, -128), (0, "INT_MIN"), (0, "INT_MAX")]
    calls = "".join(
        f'printf("%d", radiofix_add_reading(&tracker, {index}, {rssi_dbm}));'
        for index, rssi_dbm in [(5, -30), (11, -30), *shuffled, *invalid]
    )
    report = 'radiofix_fix_t fix = radiofix_update(&tracker, 1000); printf("\\n%d %d", (int)fix.x_cm, (int)fix.y_cm);'
    accepted, position = run_program(f"static radiofix_tracker_t tracker; {calls} {report}")
    assert accepted == "1" * (2 + len(shuffled)) + "0" * len(invalid)
    expected = radiofix.Tracker(model).update(dict(zip(model.anchors, scan_dbm.values(), strict=True)))
    assert position == f"{round(100 * expected.x)} {round(100 * expected.y)}"


def test_the_manuals_example_runs_as_cpp():
    model = replace(get_trained_model(), rooms=ROOMS)
    radiofix.save_model(model, "home.model")
    assert "radiofix_model.h" in run_command("export", "home.model", "--format", "c", "-o", ".")
    example = read_code_blocks("docs/c-export.md", "c")[0]
    for name, anchor in zip(("desk", "window", "hall"), model.anchors, strict=False):
        example = example.replace(f'"{name}"', f'"{anchor}"')
    Path("main.c").write_text(example)
    output = subprocess.run([build_program("main.c", "g++")], stdout=subprocess.PIPE, check=True).stdout.decode()
    assert re.fullmatch(r"\d+, \d+ cm, within \d+ cm, in [a-z ]+\n", output)


def test_export_rejects_a_foreign_file_a_host_method_and_a_missing_board():
    radiofix.save_model(get_trained_model(), "home.model")
    Path("radiofix_model.h").write_text("// mine")
    assert "is not a header from radiofix" in get_error_message("export", "home.model", "--format", "c", "-o", ".")
    assert Path("radiofix_model.h").read_text() == "// mine"
    assert "--board" in get_error_message("export", "home.model", "-o", "out")
    with pytest.raises(radiofix.RadiofixError, match="only on the host"):
        build_c_header(get_trained_model("flat", "multilateration"))


def test_a_header_path_is_rejected_as_the_output_directory():
    with pytest.raises(radiofix.RadiofixError, match="expected the directory"):
        radiofix.export_c(get_trained_model(), "firmware/model.h")
    assert not Path("firmware").exists()
