"""The report's kNN baseline, in simulated buildings."""

from dataclasses import replace

import numpy as np

from radiofix.evaluation.accuracy import score_fixes
from radiofix.evaluation.knn_baseline import locate_with_tuned_knn
from support.buildings import get_building, get_trained_model


def locate_scans(scans, filtered=True):
    model = get_trained_model()
    return locate_with_tuned_knn(model.survey, model.floors, scans, filtered)


def test_moving_averages_lower_the_error_at_four_scans_a_second_and_are_off_without_the_filter():
    walk = get_building().simulate_walk(200, interval_s=0.25)
    tracked, _ = locate_scans(walk)
    untracked, settings = locate_scans(walk, filtered=False)
    assert (settings.reading_window_s, settings.position_window_s) == (0, 0)
    assert score_fixes(tracked, walk)["mean_m"] < score_fixes(untracked, walk)["mean_m"] < 2


def test_interleaved_runs_are_averaged_apart():
    scans = get_building().simulate_scans([(3, 3, 0), (17, 13, 0)] * 40, interval_s=0.5)
    scans = replace(scans, run=np.arange(80) % 2)
    fixes, settings = locate_scans(scans)
    assert settings.reading_window_s + settings.position_window_s > 0
    assert score_fixes(fixes, scans)["mean_m"] < 1.5


def test_a_scan_without_readings_is_unknown():
    walk = get_building().simulate_walk(20)
    walk.rssi_dbm[7] = np.nan
    fixes, _ = locate_scans(walk)
    assert list(np.flatnonzero(fixes.status == "unknown")) == list(np.flatnonzero(fixes.x.isna())) == [7]
