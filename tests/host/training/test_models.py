"""The commands that train, save, export and evaluate models."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from radiofix import evaluate, load_model, locate, save_model, train
from radiofix.benchmarks import emlearn_peer
from radiofix.energy.profile import count_mean_instructions
from radiofix.site.boards import list_board_names
from radiofix.tracking.batch_tracking import build_batch
from support.buildings import Building, get_building, get_trained_model
from support.commands import get_error_message, require_program, run_command


@pytest.fixture(autouse=True)
def input_files(temporary_working_directory):
    get_building().simulate_survey().to_frame().to_csv("survey.csv", index=False)
    get_building().simulate_walk(60).to_frame().to_csv("walk.csv", index=False)
    save_model(get_trained_model(), "m.model")


def test_training_is_byte_for_byte_reproducible():
    run_command("train", "survey.csv", "-o", "a.model")
    run_command("train", "survey.csv", "-o", "b.model")
    assert Path("a.model").read_bytes() == Path("b.model").read_bytes()


@pytest.mark.parametrize("method", ["auto", "knn", "centroid", "multilateration", "tcgrnn", "mlp"])
def test_a_saved_model_gives_the_same_fixes(method):
    save_model(get_trained_model("flat", method), "saved.model")
    walk = get_building().simulate_walk(20)
    pd.testing.assert_frame_equal(
        locate(load_model("saved.model"), walk), locate(get_trained_model("flat", method), walk)
    )


def test_locate_prints_the_same_on_every_runner(real_micropython):
    require_program("qemu-xtensa", "qemu-user")
    (output,) = {
        run_command("locate", "m.model", "walk.csv", "--on", on) for on in ("host", "micropython", "rv32", "xtensa")
    }
    assert output.startswith("x,y,floor,radius,status,zone,outside\n")
    fixes, truth = pd.read_csv(io.StringIO(output)), pd.read_csv("walk.csv")
    mean_m = json.loads(run_command("evaluate", "m.model", "walk.csv", "--json"))["mean_m"]
    assert np.hypot(fixes.x - truth.x, fixes.y - truth.y).mean() == pytest.approx(mean_m, abs=1e-3)


def test_without_the_filter_no_scan_affects_another():
    pd.read_csv("walk.csv")[::-1].to_csv("back.csv", index=False)
    forward_rows, reversed_rows = (
        run_command("locate", "m.model", name, "--no-filter").splitlines()[1:] for name in ("walk.csv", "back.csv")
    )
    assert forward_rows == reversed_rows[::-1]


def test_a_scan_with_no_known_anchor_has_no_position():
    Path("scans.csv").write_text("ap0,stranger\n,-40\n")
    assert run_command("locate", "m.model", "scans.csv").splitlines()[1] == ",,,,unknown,,0"


@pytest.mark.parametrize("board", list_board_names())
def test_export_writes_a_table_and_that_chips_kernel(board):
    run_command("export", "m.model", "--board", board, "-o", "out")
    assert Path("out/kernel.mpy").read_bytes()[2] >> 2 == (11 if board in ("esp32c3", "esp32c6") else 10)
    assert json.loads(run_command("info", "out/model.bin", "--json"))["anchors"] == 12


def test_a_model_too_large_for_its_board_is_rejected():
    save_model(train(get_building("campus").simulate_survey(), method="grnn", max_bytes=200_000), "large.model")
    assert "--max-bytes" in get_error_message("export", "large.model", "--board", "esp32", "-o", "out")


@pytest.mark.parametrize(("kind", "max_bytes"), [("flat", 14_200), ("campus", 16_000)])
def test_max_bytes_is_enforced_and_its_cost_is_logged(kind, max_bytes, caplog):
    get_building(kind).simulate_survey().to_frame().to_csv("survey.csv", index=False)
    run_command("train", "survey.csv", "--max-bytes", max_bytes, "-o", "small.model")
    run_command("export", "small.model", "--board", "esp32c3", "-o", "out")
    assert sum(path.stat().st_size for path in map(Path, ("out/model.bin", "out/kernel.mpy"))) <= max_bytes
    assert "limit" in caplog.text
    walk = get_building(kind).simulate_walk()
    assert evaluate(load_model("small.model"), walk)["mean_m"] < 2.5 * evaluate(get_trained_model(kind), walk)["mean_m"]


def test_anchors_that_do_not_match_are_reported(caplog):
    Path("scans.csv").write_text("ap0,ap 1\n-50,-60\n")
    run_command("locate", "m.model", "scans.csv")
    assert "lacks 11 of the model's anchors" in caplog.text
    Path("anchors.csv").write_text("id,x,y\nap0,0,0\nap1,2000,0\nap2,0,1600\n")
    assert "one unit" in get_error_message("train", "survey.csv", "--anchors", "anchors.csv", "-o", "m.model")
    assert "no position for 'ap10'" in caplog.text


def test_a_report_has_knn_even_without_anchor_positions():
    run_command("train", "survey.csv", "-o", "m.model")
    run_command("evaluate", "m.model", "walk.csv", "--report", "report.html")
    assert "<td>kNN" in Path("report.html").read_text()


def test_nothing_overwrites_a_survey():
    before = Path("survey.csv").read_bytes()
    get_error_message("train", "survey.csv", "-o", "survey.csv")
    get_error_message("evaluate", "m.model", "walk.csv", "--report", "survey.csv")
    assert Path("survey.csv").read_bytes() == before


def test_an_interrupted_save_leaves_the_old_model(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = Path("m.model").read_bytes()
    monkeypatch.setattr("os.fsync", interrupt)
    assert "interrupted" in get_error_message("train", "survey.csv", "-o", "m.model")
    assert Path("m.model").read_bytes() == before
    assert not list(Path().glob(".*"))


def test_a_damaged_model_is_rejected():
    Path("m.model").write_bytes(Path("m.model").read_bytes()[:-300])
    assert "truncated or corrupt" in get_error_message("locate", "m.model", "walk.csv")


def test_bench_counts_both_chips_and_the_peer(real_micropython):
    require_program("qemu-xtensa", "qemu-user")
    require_program("riscv64-unknown-elf-gcc", "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf")
    rv32, xtensa = (
        json.loads(run_command("bench", "m.model", "walk.csv", "--board", b, "--json")) for b in ("esp32c3", "esp32")
    )
    assert 3000 < rv32["instructions_per_fix"] < rv32["peer_instructions_per_fix"]
    assert rv32["instructions_per_fix"] < xtensa["instructions_per_fix"] < 1.4 * rv32["instructions_per_fix"]
    assert rv32["mean_m"] < rv32["peer_mean_m"]


def test_the_peer_finds_the_nearest_rows():
    require_program("riscv64-unknown-elf-gcc", "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf")
    table = -5.0 * np.arange(12)[:, None] * [1, 1]
    assert emlearn_peer.count_instructions(table, table[[0, 11]])[1].tolist() == [[0, 1, 2], [11, 10, 9]]


def test_ten_times_the_area_costs_a_tracked_fix_little_more():
    counts = []
    for size_m in ((20, 16), (63, 51)):
        building = Building(size_m=size_m, step_m=2.5, gain_db=5)
        model = train(building.simulate_survey(4), building.anchors)
        counts.append(count_mean_instructions(model, build_batch(model, building.simulate_walk(200), True)[1]))
    assert counts[1] <= 1.5 * counts[0]
