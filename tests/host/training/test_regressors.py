"""A tag computes what a fitted scikit-learn regressor predicts."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import radiofix
from radiofix import GRNN, MLP, RBFN, TCGRNN, RadiofixError
from radiofix.training import prototypes
from support.buildings import get_building, get_trained_model
from support.commands import run_command

MAX_MEAN_DIFFERENCE_M = 0.05


def get_training_data(scans_per_point=3):
    """Return readings and positions, with the columns of both in another order than a tag's."""
    survey = get_building().simulate_survey(scans_per_point)
    frame = survey.to_frame()
    return frame[list(reversed(survey.anchors))], frame[["y", "x"]] + np.array([4_000_000, -300])


def measure_difference_m(regressor, model=None):
    readings = get_building().simulate_walk(60).to_frame()[list(regressor.feature_names_in_)]
    fixes_m = radiofix.locate(model or regressor, readings)[["y", "x"]].to_numpy()
    return np.linalg.norm(fixes_m - regressor.predict(readings), axis=1).mean()


def create_tcgrnn(**parameters):
    return TCGRNN(get_building().anchors.xy_m[::-1] + np.array([-300, 4_000_000]), **parameters)


@pytest.mark.parametrize(
    "create_regressor",
    [GRNN, lambda: GRNN(8, prototypes=30), create_tcgrnn, lambda: RBFN(16), lambda: MLP((8, 8))],
    ids=["grnn", "prototypes", "tcgrnn", "rbfn", "mlp"],
)
def test_a_saved_model_reproduces_predict(create_regressor, caplog):
    regressor = create_regressor().fit(*get_training_data())
    radiofix.save_model(regressor, "fitted.model")
    assert measure_difference_m(regressor, "fitted.model") < MAX_MEAN_DIFFERENCE_M
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_anchor_that_was_never_detected_changes_neither_predict_nor_the_tag():
    readings, positions = get_training_data()
    readings = readings.assign(**{readings.columns[0]: np.nan})
    assert measure_difference_m(MLP((8,)).fit(readings, positions)) < MAX_MEAN_DIFFERENCE_M


def test_a_large_grnn_is_reduced_to_the_prototypes_that_the_warning_names(caplog):
    regressor = GRNN(8).fit(*get_training_data(10))
    model = regressor.to_model(max_bytes=9000)
    count = int(re.search(r"differs from predict by [\d.]+ m on average.*prototypes=(\d+)", caplog.text)[1])
    bundle = radiofix.export(model, "esp32c3", "out")
    assert 7000 < len(bundle.table) + len(bundle.kernel) <= 9000
    assert measure_difference_m(GRNN(8, count).fit(*get_training_data(10)), model) < MAX_MEAN_DIFFERENCE_M


def test_optimised_prototypes_reproduce_the_grnn_better_than_a_sample():
    readings, positions = get_training_data(10)
    full, reduced = (GRNN(6, count).fit(readings, positions).prototypes_ for count in (None, 40))
    inputs = np.nan_to_num(get_building().simulate_walk(200).get_rssi_dbm(tuple(readings)) + 105.0).astype(float)
    optimised_m, sampled_m = (
        np.linalg.norm(candidate.predict(inputs) - full.predict(inputs), axis=1).mean()
        for candidate in (reduced, prototypes.sample_prototypes(full, 40))
    )
    assert optimised_m < sampled_m / 2


def test_a_search_over_a_pipeline_exports_its_best_regressor():
    search = GridSearchCV(make_pipeline("passthrough", RBFN()), {"rbfn__centres": [4, 12]}, cv=2)
    with pytest.raises(RadiofixError, match="fit this GridSearchCV first"):
        radiofix.export(search, "esp32c3", "out")
    search.fit(*get_training_data())
    bundle = radiofix.export(search, "esp32c3", "out")
    assert bundle == radiofix.export(search.best_estimator_[-1], "esp32c3", "out")


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda X, y: radiofix.Tracker(make_pipeline(StandardScaler(), GRNN(1)).fit(X, y)), "step 'standardscaler'"),
        (lambda X, y: GRNN(1).fit((X - X.mean()) / X.std(), y).to_model(), "RSSI in dBm"),
        (lambda X, y: radiofix.Tracker(RandomForestRegressor(1).fit(X, y)), "cannot run RandomForestRegressor"),
        (lambda X, y: RBFN().fit(X, y).to_model(max_bytes=3000), "smaller value of centres"),
        (lambda X, y: GRNN(6).fit(X, y).to_model(max_bytes=100), "even with one prototype"),
        (lambda X, y: create_tcgrnn().fit(X.to_numpy(), y).to_model(X.columns), "order of its anchors"),
        (lambda X, y: GRNN(prototypes=0).fit(X, y), "prototypes"),
    ],
)
def test_a_regressor_that_a_tag_cannot_run_is_rejected_with_the_cause(convert, cause):
    with pytest.raises(RadiofixError, match=cause):
        convert(*get_training_data(1))


def test_export_prints_the_floating_point_and_the_fixed_point_error():
    model, trajectory = get_trained_model("flat", "rbfn"), get_building().simulate_walk(30)
    radiofix.save_model(model, "m.model")
    trajectory.to_frame().to_csv("walk.csv", index=False)
    output = run_command("export", "m.model", "--board", "esp32c3", "-o", "out", "--scans", "walk.csv")
    float_m, fixed_m = map(float, re.search(r"([\d.]+) m in floating point, ([\d.]+) m in fixed", output).groups())
    assert fixed_m == pytest.approx(radiofix.evaluate(model, "walk.csv", filtered=False)["mean_m"], abs=0.001)
    assert float_m == pytest.approx(fixed_m, abs=MAX_MEAN_DIFFERENCE_M)
    assert "survey's mean fingerprints" in run_command("export", "m.model", "--board", "esp32c3", "-o", "out")
    assert Path("out/kernel.mpy").exists()


def test_a_marker_is_a_non_detection_in_fit_and_in_predict():
    survey = get_building().simulate_survey(2)
    marked_dbm = np.nan_to_num(survey.rssi_dbm, nan=100)
    assert (marked_dbm == 100).any()
    expected_m = GRNN(spread_db=6).fit(survey.rssi_dbm, survey.xyz_m[:, :2]).predict(survey.rssi_dbm)
    np.testing.assert_array_equal(
        GRNN(spread_db=6).fit(marked_dbm, survey.xyz_m[:, :2]).predict(marked_dbm), expected_m
    )
