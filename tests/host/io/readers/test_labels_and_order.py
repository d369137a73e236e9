"""Names are read verbatim, and the order of a table's rows does not change its fixes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from radiofix import RadiofixError, ReadOptions, locate, read_anchors, read_scans, read_survey, train
from radiofix.io.scans import order_by_time
from support.buildings import get_building, get_trained_model

NAMES = ["NA", "N/A", "None", "null", "nan", "007", "1e3", "True", "Sum"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("column", "field", "options"),
    [
        ("room", "room", None),
        ("Location", "room", None),
        ("Raum", "room", ReadOptions(room="raum")),
        ("tag", "tag", None),
        ("Lauf", "run", ReadOptions(run="Lauf")),
    ],
)
def test_a_label_is_never_parsed_as_a_missing_value_a_number_or_a_summary(column, field, options, suffix):
    labels = np.repeat(NAMES, 2).tolist()
    frame = pd.DataFrame({column: labels, "a": -50, "b": ["NA", -60] * len(NAMES)})
    (frame.to_csv if suffix == "csv" else frame.to_excel)(f"scans.{suffix}", index=False)
    scans = read_scans(f"scans.{suffix}", None, options, None)
    assert getattr(scans, field).tolist() == labels
    assert np.isnan(scans.rssi_dbm[:, 1]).tolist() == [True, False] * len(NAMES)


def test_an_anchor_may_be_named_na():
    Path("anchors.csv").write_text("id,x,y\nNA,0,0\nnull,5,0\n")
    Path("packets.csv").write_text("t,anchor,rssi\n0,NA,-50\n0,null,-60\n1,NA,NA\n1,null,-61\n")
    assert read_anchors("anchors.csv").names == read_scans("packets.csv").anchors == ("na", "null")


def test_a_room_named_na_is_trained_and_located():
    frame = get_building().simulate_survey(2).to_frame()
    frame = frame.assign(room=np.where(frame.x < 10, "NA", "None")).drop(columns=["x", "y"])
    frame.to_csv("rooms.csv", index=False)
    assert (locate(train("rooms.csv"), "rooms.csv").zone == frame.room).mean() > 0.9


def make_two_runs(interval_s=1.0):
    """Two walks whose clocks both start at 0, with enough scans that a shuffle makes the median step very large."""
    return pd.concat(
        [get_building().simulate_walk(400, interval_s, seed).to_frame().assign(run=seed) for seed in (1, 2)],
        ignore_index=True,
    )


@pytest.mark.parametrize("layout", ["wide", "one run", "packets"])
def test_shuffled_rows_are_tracked_in_order_of_time(layout):
    frame = make_two_runs()
    if layout == "one run":
        frame = frame[frame.run == 1].drop(columns="run")
    elif layout == "packets":
        frame = frame.melt(["x", "y", "floor", "t", "run"], var_name="anchor", value_name="rssi").sort_values("t")
    ordered, shuffled = (read_survey(rows) for rows in (frame, frame.sample(frac=1, random_state=0)))
    expected, actual = (
        locate(get_trained_model(), scans).iloc[np.lexsort((scans.time_s, *[scans.run] * (scans.run is not None)))]
        for scans in (ordered, shuffled)
    )
    assert actual.x.tolist() == expected.x.tolist()


def test_shuffled_rows_that_share_a_time_stamp_are_spread_over_it():
    frame = make_two_runs(0.5)
    frame["t"] = np.ceil(frame.t)
    scans = read_survey(frame.sample(frac=1, random_state=0))
    assert np.diff(np.sort(scans.time_s[scans.run == "1"])) == pytest.approx(0.5)


def test_a_shuffled_survey_gives_the_same_model():
    frame, walk = make_two_runs().query("run == 1"), get_building().simulate_walk(30, seed=3)
    expected, actual = (train(rows, method="grnn") for rows in (frame, frame.sample(frac=1, random_state=0)))
    assert actual.filter == expected.filter
    pd.testing.assert_frame_equal(locate(actual, walk), locate(expected, walk))


@pytest.mark.parametrize("recording_length", [2, 3, 50])
def test_recordings_whose_clocks_restart_are_not_interleaved(recording_length):
    time_s = np.tile(np.arange(recording_length), 10)
    assert order_by_time(time_s, np.zeros(len(time_s))).tolist() == list(range(len(time_s)))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 2)), min_size=1, max_size=40))
def test_order_by_time_is_a_permutation_that_groups_tracks(rows):
    time_s, track = np.array(rows).T
    order = order_by_time(time_s, track)
    assert sorted(order) == list(range(len(rows)))
    assert (np.diff(track[order]) >= 0).all()


@pytest.mark.parametrize("time", [1e308, -1e308, 1e15])
def test_a_time_out_of_range_is_rejected(time):
    with pytest.raises(RadiofixError, match="a time is at most"):
        read_scans(pd.DataFrame({"t_s": [0, 1, time], "a": -50, "b": -60}))


def test_cells_beyond_the_header_are_never_dropped():
    Path("trailing.csv").write_text("a,b\n" + "-50,-60,,,\n" * 9)
    assert read_scans("trailing.csv").rssi_dbm.shape == (9, 2)
    Path("extra.csv").write_text("a,b\n-50,-60,,,-70\n" + "-50,-60\n" * 9)
    with pytest.raises(RadiofixError, match="line 2 has more cells than the header"):
        read_scans("extra.csv")


def test_a_room_name_with_a_combining_accent_is_composed():
    frame = pd.DataFrame({"room": ["Ku\N{COMBINING DIAERESIS}che", "Küche"], "a": -50, "b": -60})
    assert read_survey(frame).room.tolist() == ["Küche", "Küche"]


@pytest.mark.parametrize(
    ("rows", "expected_text"), [("a\0,0,0\nb,5,0\n", "NUL|not a text file"), (",0,0\n,5,0\n", "line 2 has nothing")]
)
def test_an_anchor_id_that_is_empty_or_has_a_nul_is_rejected(rows, expected_text):
    Path("anchors.csv").write_text(f"id,x,y\n{rows}")
    with pytest.raises(RadiofixError, match=expected_text):
        read_anchors("anchors.csv")
