"""Odometry through `locate`, `Tracker` and the table reader."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import radiofix
from radiofix.evaluation.accuracy import compute_errors_m
from radiofix.io.readers.summary import describe_scans
from radiofix.simulator.odometry_model import simulate_displacements_m
from support.buildings import get_building, get_trained_model

SCAN_COUNT = 120
ANGLE_RAD = 2.0


@pytest.fixture(scope="module")
def walk():
    return get_building().simulate_walk(SCAN_COUNT)


def add_odometry(walk, displacements_m):
    return replace(walk, odometry_m=np.c_[displacements_m, np.full(len(walk), np.nan)])


def simulate(walk):
    return simulate_displacements_m(walk.xyz_m[:, :2], np.random.default_rng(0))


def compute_mean_error_m(model, scans, rows=slice(None), **options):
    return compute_errors_m(radiofix.locate(model, scans, **options), scans)[rows].mean()


def compute_exact_displacements_m(walk):
    """Return displacements that a rotation by ANGLE_RAD turns into the true ones."""
    steps_m = np.diff(walk.xyz_m[:, 0] + 1j * walk.xyz_m[:, 1], prepend=0) * np.exp(-1j * ANGLE_RAD)
    steps_m[0] = 0
    return np.c_[steps_m.real, steps_m.imag]


def update_tracker(tracker, walk, row, **odometry):
    return tracker.update(dict(zip(walk.anchors, walk.rssi_dbm[row], strict=True)), walk.time_s[row], **odometry)


@pytest.mark.parametrize("method", ["auto", "grnn", "knn"])
def test_displacements_reduce_the_error(method, walk):
    model = get_trained_model("flat", method)
    assert compute_mean_error_m(model, add_odometry(walk, simulate(walk))) < 0.9 * compute_mean_error_m(model, walk)


def test_the_smoother_uses_displacements(walk):
    model = get_trained_model()
    fused = add_odometry(walk, simulate(walk))
    limit_m = min(compute_mean_error_m(model, walk, smooth=True), compute_mean_error_m(model, fused))
    assert compute_mean_error_m(model, fused, smooth=True) < 0.85 * limit_m


@pytest.mark.parametrize("factors", [(100, 100), (1, -1)], ids=["centimetres", "mirrored"])
def test_the_smoother_does_not_follow_wrong_displacements(factors, walk):
    model = get_trained_model()
    error_m = compute_mean_error_m(model, add_odometry(walk, simulate(walk) * factors), smooth=True)
    assert error_m < 1.1 * compute_mean_error_m(model, walk, smooth=True)


def test_the_heading_is_the_rotation_to_the_site(walk):
    fixes = radiofix.locate(get_trained_model(), add_odometry(walk, compute_exact_displacements_m(walk)))
    assert fixes.heading[:2].isna().all()
    assert (fixes.heading[40:] - ANGLE_RAD).abs().max(skipna=False) < 0.2
    assert (fixes.odometry[1:] == "used").all()


def test_dead_reckoning_continues_without_readings(walk):
    rssi_dbm = walk.rssi_dbm.copy()
    rssi_dbm[80:110] = np.nan
    scans = add_odometry(replace(walk, rssi_dbm=rssi_dbm), compute_exact_displacements_m(walk))
    fixes = radiofix.locate(get_trained_model(), scans)
    assert (fixes.status[80:110] == "coasting").all()
    assert (compute_errors_m(fixes, walk)[80:110] < fixes.radius[80:110]).all()
    assert fixes.radius[109] < 4


@pytest.mark.parametrize("fault", ["stalled", "spinning", "picked up", "wrong unit"])
def test_a_fault_is_reported_and_does_little_harm(fault, walk):
    rows = slice(50, 90)
    if fault == "spinning":  # the robot is stuck
        position_indices = np.r_[:50, [50] * 40, 50:80]
        walk = get_building().simulate_scans(walk.xyz_m[position_indices], 1.0)
    displacements_m = simulate(walk)
    displacements_m[rows] = {"spinning": [1.3, 0], "wrong unit": [400, 0]}.get(fault, 0)
    if fault == "picked up":
        displacements_m[90:] *= -1
    model = get_trained_model()
    scans = add_odometry(walk, displacements_m)
    usages = radiofix.locate(model, scans).odometry
    assert (usages[rows] == "ignored").mean() > 0.5
    assert usages.iloc[-1] == "used"
    assert compute_mean_error_m(model, scans, rows) < 1.3 * compute_mean_error_m(model, walk, rows)


@pytest.mark.parametrize("method", ["auto", "knn"])
def test_the_tracker_gives_the_fixes_of_locate(method, walk):
    model = get_trained_model("flat", method)
    odometry_m = np.c_[simulate(walk), np.full(SCAN_COUNT, np.nan)]
    odometry_m[:3] = odometry_m[20] = np.nan
    odometry_m[30:33] = [np.nan, np.nan, 0.8]
    expected = radiofix.locate(model, replace(walk, odometry_m=odometry_m))[:40]
    tracker = radiofix.Tracker(model)
    for row, (dx_m, dy_m, travel_m) in enumerate(odometry_m[:40]):
        displacement = None if np.isnan(dx_m) else np.array([dx_m, dy_m])
        fix = update_tracker(
            tracker, walk, row, displacement=displacement, distance=None if np.isnan(travel_m) else travel_m
        )
        actual = [fix.x, fix.y, fix.radius, math.nan if fix.heading is None else fix.heading]
        assert actual == pytest.approx(expected.loc[row, ["x", "y", "radius", "heading"]].tolist(), nan_ok=True)
        assert (fix.odometry or "") == expected.odometry.fillna("")[row]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"displacement": (math.nan, 0)}, "dx is nan"),
        ({"displacement": (0, -math.inf)}, "dy is -inf"),
        ({"displacement": (1e6, 0)}, "dx is 1000000.0; expected metres from -1000 to 1000"),
        ({"displacement": ("1", 0)}, "dx is '1'"),
        ({"displacement": (1, 2, 3)}, r"displacement is \[1, 2, 3\]"),
        ({"displacement": 0.4}, "displacement is 0.4"),
        ({"distance": -1}, "distance is -1; expected metres from 0"),
    ],
)
def test_invalid_odometry_raises_and_leaves_the_filter_unchanged(arguments, message, walk):
    tracker = radiofix.Tracker(get_trained_model())
    for row in range(3):
        update_tracker(tracker, walk, row, displacement=(0.5, 0.2))
    buffers = tracker.kernel.state.tobytes(), tracker.kernel.scan.tobytes()
    with pytest.raises(radiofix.RadiofixError, match=message):
        update_tracker(tracker, walk, 3, **arguments)
    assert (tracker.kernel.state.tobytes(), tracker.kernel.scan.tobytes()) == buffers


def test_unfiltered_fixes_do_not_depend_on_odometry(walk):
    model = get_trained_model()
    fixes = radiofix.locate(model, add_odometry(walk, simulate(walk)), filtered=False)
    pd.testing.assert_frame_equal(fixes, radiofix.locate(model, walk, filtered=False))


def read_text(text, tmp_path):
    (tmp_path / "scans.csv").write_text(text)
    return radiofix.read_scans(tmp_path / "scans.csv")


def test_odometry_columns_are_no_anchors_and_empty_cells_are_unknown(tmp_path):
    scans = read_text("t,DX (cm),dy,travel,a,b\n0,,,,-50,-60\n1,-60,-40,,-51,-61\n2,,,0.7,-52,-62\n", tmp_path)
    assert scans.anchors == ("a", "b")
    np.testing.assert_allclose(scans.odometry_m, [[np.nan] * 3, [-0.6, -40, np.nan], [np.nan, np.nan, 0.7]])
    np.testing.assert_allclose(radiofix.read_scans(scans.to_frame()).odometry_m, scans.odometry_m)


def test_the_summary_attributes_the_interval_to_the_scans(tmp_path):
    scans = read_text("t,dx,dy,a,b\n0,0,0,-50,-60\n1,1,0,-51,-61\n2,1,0,-52,-62\n", tmp_path)
    scans = replace(scans, waypoints=np.array([[1, 2, 0], [np.nan] * 3, [np.nan] * 3]))
    assert describe_scans(scans) == "3 scans of 2 anchors about 1 s apart with 1 waypoint and odometry"


def test_a_packet_log_has_one_displacement_for_each_scan(tmp_path):
    text = "t,anchor,rssi,dx,dy\n0,a,-50,,\n0,b,-60,,\n1,a,-50,,\n1,b,-60,1,2\n2,a,-50,3,4\n2,b,-60,3,4\n"
    np.testing.assert_array_equal(read_text(text, tmp_path).odometry_m[:, 0], [np.nan, 1, 3])
    with pytest.raises(radiofix.RadiofixError, match="line 6 has several values"):
        read_text(text.replace("-60,3", "-60,5"), tmp_path)


@pytest.mark.parametrize(
    ("cells", "message"),
    [("inf,0", "'inf' in column 'dx'"), ("0,5000", "in column 'dy'"), ("left,0", "'left'"), ("1,", "but no dy")],
)
def test_an_invalid_displacement_in_a_table_names_its_cell(cells, message, tmp_path):
    with pytest.raises(radiofix.RadiofixError, match=f"line 3 has .*{message}"):
        read_text(f"t,dx,dy,a,b\n0,0,0,-50,-60\n1,{cells},-50,-60\n", tmp_path)
