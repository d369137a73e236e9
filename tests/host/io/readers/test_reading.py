"""Common variations of a survey file give the same scans as the reference file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radiofix import RadiofixError, ReadOptions, read_scans, read_survey
from radiofix.io.readers import table_loader
from support.buildings import get_building
from support.commands import get_error_message, run_command

MACS = [f"AA:BB:CC:00:11:{i:02X}" for i in range(12)]


def make_reference_frame():
    frame = get_building().simulate_walk(40).to_frame()
    return frame.set_axis([*frame.columns[:4], *MACS], axis=1).round({"x": 2, "y": 2})


def write_csv(frame, prefix="", **options):
    Path("other.csv").write_text(prefix + frame.to_csv(index=options.pop("index", False), **options), newline="")
    return "other.csv"


def write_xlsx(frame):
    frame.to_excel("other.xlsx", index=False, startrow=2)
    return "other.xlsx"


def to_packet_log(frame):
    return frame.melt(["x", "y", "floor", "t"], var_name="MAC", value_name="RSSI").dropna().sort_values("t")


def add_unrelated_columns(frame):
    return frame.assign(id=range(40), heading=-np.arange(40) - 60, rtt_1=-50.0)


WRITERS = {
    "tabs": lambda frame: write_csv(frame, sep="\t"),
    "European Excel": lambda frame: write_csv(frame, "\ufeff", sep=";", decimal=",", lineterminator="\r\n"),
    "a title and empty rows": lambda frame: write_csv(frame, "Survey of the hall\n\n", lineterminator="\n\n"),
    "xlsx": write_xlsx,
    "upper case, reversed": lambda frame: write_csv(frame.rename(columns=str.upper).iloc[:, ::-1]),
    "bare lower-case addresses": lambda frame: write_csv(
        frame.rename(columns=lambda name: name.lower().replace(":", ""))
    ),
    **{
        f"non-detection as {marker}": lambda frame, marker=marker: write_csv(frame, na_rep=marker)
        for marker in ("NaN", "100", "127", "-200")
    },
    "epoch milliseconds": lambda frame: write_csv(frame.assign(t=1_700_000_000_000 + 1000 * frame.t)),
    "ISO dates": lambda frame: write_csv(
        frame.assign(t=pd.to_datetime(frame.t, unit="s").dt.strftime("2026-%m-%dT%H:%M:%SZ"))
    ),
    "an index and other columns": lambda frame: write_csv(add_unrelated_columns(frame), index=True),
    "a packet a row": lambda frame: write_csv(to_packet_log(frame)),
}


def assert_equals_reference(scans):
    make_reference_frame().to_csv("clean.csv", index=False)
    expected = read_survey("clean.csv")
    assert sorted(scans.anchors) == sorted(expected.anchors)
    np.testing.assert_array_equal(scans.get_rssi_dbm(expected.anchors), expected.rssi_dbm)
    np.testing.assert_allclose(scans.xyz_m, expected.xyz_m, atol=1e-6)
    np.testing.assert_allclose(np.diff(scans.time_s), 1, atol=1e-3)


@pytest.mark.parametrize("variant", WRITERS)
def test_variant_equals_the_reference_file(variant):
    assert_equals_reference(read_survey(WRITERS[variant](make_reference_frame())))


def test_options_select_columns_units_and_markers():
    frame = make_reference_frame().assign(x=lambda frame: 100 * frame.x, y=lambda frame: 100 * frame.y).fillna(-1)
    path = write_csv(frame.rename(columns={"x": "across", "y": "along", "floor": "deck"}))
    assert_equals_reference(read_survey(path, ReadOptions("across", "along", "deck", unit="cm", unheard=(-1,))))


@pytest.mark.parametrize(
    ("transform", "expected_text"),
    [
        (lambda frame: frame.abs(), "--positive-rssi"),
        (lambda frame: frame.assign(pos_x=1.0).rename(columns={"x": "x_m"}), "--x"),
        (
            lambda frame: frame.assign(x=8 + frame.x / 1e5, y=47 + frame.y / 1e5).rename(
                columns={"x": "lon", "y": "lat"}
            ),
            "degrees",
        ),
        (lambda frame: frame.fillna(0), "--unheard"),
        (lambda frame: to_packet_log(frame).rename(columns={"MAC": "gadget"}), "which anchor"),
        (lambda frame: frame.head(0), "no rows"),
        (lambda frame: frame.assign(x=1, y=1), "single"),
        (lambda frame: frame.assign(x=frame.x * 1000), "limit"),
    ],
)
def test_an_ambiguous_or_unusable_survey_is_rejected_with_its_cause(transform, expected_text):
    assert expected_text in get_error_message("train", write_csv(transform(make_reference_frame())), "-o", "m.model")
    assert not Path("m.model").exists()


def test_fixes_do_not_depend_on_the_origin_or_on_unknown_anchors():
    survey, walk = get_building().simulate_survey().to_frame(), get_building().simulate_walk(40).to_frame()

    def train_and_locate(survey, walk):
        run_command("train", write_csv(survey), "-o", "m.model")
        Path("fixes.csv").write_text(run_command("locate", "m.model", write_csv(walk)))
        return pd.read_csv("fixes.csv")

    near_fixes = train_and_locate(survey, walk.assign(ap3=np.nan))
    far_fixes = train_and_locate(
        survey.assign(y=survey.y + 4_864_900), walk.drop(columns=["ap3", "x", "y"]).assign(unknown=-40).iloc[:, ::-1]
    )
    pd.testing.assert_frame_equal(far_fixes.assign(y=far_fixes.y - 4_864_900), near_fixes)


def test_a_file_over_the_row_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(table_loader, "MAX_ROWS", 30)
    assert "limit of 30" in get_error_message("train", write_csv(make_reference_frame()), "-o", "m.model")


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 400), st.binary(max_size=3) | st.sampled_from([b",", b"\n", b'"', b"e99"])), max_size=4
    )
)
def test_a_corrupted_file_is_read_or_rejected_without_a_crash(edits):
    data = bytearray(make_reference_frame().head(4).to_csv(index=False).encode())
    for offset, replacement in edits:
        data[offset : offset + 2] = replacement
    Path("damaged.csv").write_bytes(data)
    try:
        assert not np.isinf(read_scans("damaged.csv", positions=True).rssi_dbm).any()
    except RadiofixError as error:
        assert "damaged.csv" in str(error)
