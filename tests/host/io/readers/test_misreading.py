"""Files that are easy to misread give the reference result, or an error that names the cause."""

import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from radiofix import RadiofixError, evaluate, locate, read_anchors, read_scans, read_survey, train
from support.buildings import get_building, get_trained_model
from support.commands import get_error_message, run_command

ANCHORS = list(get_building().anchors.names)


def make_trajectory_frame(seed=1):
    return get_building().simulate_walk(40, seed=seed).to_frame().round({"x": 2, "y": 2})


def to_packet_log(frame):
    rows = frame.melt([name for name in frame if name not in ANCHORS], var_name="anchor", value_name="rssi").dropna()
    return rows.assign(t=rows.t + rows.anchor.map(ANCHORS.index) / 20).sort_values("t")


def write_csv(frame, **options):
    frame.to_csv("file.csv", index=False, **options)
    return "file.csv"


@pytest.mark.parametrize("to_layout", [lambda frame: frame, to_packet_log], ids=["wide", "packets"])
@pytest.mark.parametrize(
    "convert_time",
    [
        lambda t: (1000 * t + 81_234).round().astype(int),
        lambda t: (1e6 * t + 5e10).round().astype(int),
        lambda t: 46_000.25 + t / 86_400,
        lambda t: pd.to_datetime(t + 1.8e9 + 86_400 * 9, unit="s").dt.round("ms").dt.strftime("%d.%m.%Y %H:%M:%S.%f"),
    ],
    ids=["millis", "micros", "serial date", "local date"],
)
def test_time_units_are_inferred(to_layout, convert_time):
    frame = to_layout(make_trajectory_frame())
    expected, actual = (
        evaluate(get_trained_model(), write_csv(rows)) for rows in (frame, frame.assign(t=convert_time(frame.t)))
    )
    assert actual["scans"] == expected["scans"] == 40
    assert actual["mean_m"] == pytest.approx(expected["mean_m"], rel=0.03)


def test_coarse_timestamps_disable_tracking_or_are_rejected():
    frame = make_trajectory_frame().assign(t=1.8e9)
    assert (
        evaluate(get_trained_model(), write_csv(frame))["mean_m"]
        <= evaluate(get_trained_model(), make_trajectory_frame(), False)["mean_m"]
    )
    with pytest.raises(RadiofixError, match="time"):
        read_scans(write_csv(to_packet_log(make_trajectory_frame()).assign(t="1.8E+09")))


def test_two_tags_in_one_file_are_tracked_separately():
    two_tags = pd.concat([make_trajectory_frame(seed).assign(tag=f"tag{seed}") for seed in (1, 2)]).sort_values("t")
    fixes = locate(get_trained_model(), write_csv(to_packet_log(two_tags)))
    assert fixes[fixes.tag == "tag2"].x.tolist() == locate(get_trained_model(), make_trajectory_frame(2)).x.tolist()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_spreadsheet_encodings_are_decoded(encoding):
    assert (
        "büro"
        in read_scans(
            write_csv(make_trajectory_frame().rename(columns={"ap0": "Büro"}), encoding=encoding, sep="\t")
        ).anchors
    )


def test_floor_names_are_numbered():
    frame = make_trajectory_frame().assign(floor=["B1", "G", "1", "2"] * 10)
    assert read_survey(write_csv(frame)).floor[:4].tolist() == [-1, 0, 1, 2]


def test_zero_as_a_non_detection_marker_is_rejected():
    write_csv(make_trajectory_frame().fillna(0))
    for read_function in (train, lambda path: evaluate(get_trained_model(), path)):
        with pytest.raises(RadiofixError, match="--unheard"):
            read_function("file.csv")


def test_a_summary_row_is_dropped_and_an_outlier_is_reported():
    Path("anchors.csv").write_text("id,x,y\na,0,0\nb,9,0\nc,0,9\nTotal,9,9\n")
    assert read_anchors("anchors.csv").names == ("a", "b", "c")
    frame = get_building().simulate_survey().to_frame()
    frame.loc[17, "x"] = 1250
    assert "row 19" in get_error_message("train", write_csv(frame), "-o", "m.model").replace("line", "row")


def test_unused_columns_and_sheets_are_logged(caplog):
    with pd.ExcelWriter("book.xlsx") as workbook:
        make_trajectory_frame().assign(remark="windy").to_excel(workbook, sheet_name="Monday", index=False)
        pd.DataFrame({"by": ["Ann"]}).to_excel(workbook, sheet_name="Notes", index=False)
    caplog.set_level("INFO", "radiofix")
    read_scans("book.xlsx")
    assert "remark" in caplog.text
    assert "Notes" in caplog.text


def test_an_isolated_distant_cell_is_skipped():
    workbook = openpyxl.Workbook()
    for row in (["x", "y", "a"], [1, 2, -50], [3, 2, -60]):
        workbook.active.append(row)
    workbook.active["XFD1048576"] = " "
    workbook.save("book.xlsx")
    assert len(read_survey("book.xlsx")) == 2


def test_third_party_capture_formats_are_read():
    time_s, current_ua, is_awake = (
        np.arange(100) / 10,
        np.tile([1000, 10_000] + [1000] * 8, 10),
        np.tile([0, 1] + [0] * 8, 10),
    )
    dates = pd.to_datetime(time_s + 1.8e9, unit="s").round("ms").strftime("%d-%m-%Y %H:%M:%S.%f")
    pd.DataFrame({"ts": dates, "avg1000": current_ua}).to_csv("api.csv", index=False)
    columns = np.c_[time_s, current_ua / 1e6, is_awake, is_awake, 0 * is_awake]
    np.savetxt("scope.csv", columns, delimiter=",", header="time,JS220-1.i,JS220-1.0,JS220-1.1,JS220-1.2")
    pd.DataFrame({"Timestamp(ms)": 1000 * time_s, "Current(µA)": current_ua}).to_csv(
        "app.csv", index=False, encoding="utf-16"
    )
    with zipfile.ZipFile("app.ppk2", "w") as archive:
        archive.writestr("metadata.json", '{"metadata": {"samplesPerSecond": 10}}')
        archive.writestr(
            "session.raw", np.rec.fromarrays([current_ua, 0x5555 + 5 * is_awake], formats="<f4,>u2").tobytes()
        )
    for name, has_phase_pins in {"api.csv": False, "scope.csv": True, "app.csv": False, "app.ppk2": True}.items():
        metrics = json.loads(run_command("energy", "analyze", name, "--json"))
        assert (metrics["charge_c"], bool(metrics["fixes"])) == (pytest.approx(0.019, rel=0.03), has_phase_pins), name


def test_centimetres_are_rejected_with_a_hint():
    frame = get_building().simulate_survey().to_frame()
    write_csv(frame.assign(x=100 * frame.x, y=100 * frame.y))
    assert "--unit cm" in get_error_message("train", "file.csv", "-o", "m.model")
    run_command("train", "file.csv", "--unit", "cm", "-o", "m.model")
