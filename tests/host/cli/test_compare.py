"""`compare`: costs, cross-validation, confidence intervals and other libraries' regressors."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import radiofix
from radiofix import RadiofixError
from radiofix.evaluation import resampling
from support.buildings import get_building
from support.commands import run_command


def test_the_command_gives_costs_and_saves_the_models_that_it_scored(real_micropython):
    get_building().simulate_survey(2).to_frame().to_csv("survey.csv", index=False)
    get_building().simulate_walk(40).to_frame().to_csv("walk.csv", index=False)
    selection = "--method", "knn", "--method", "grnn", "--filter", "kalman"
    outputs = "--json", "--save", "models", "--cost-plot", "cost.png"
    rows = {
        row["method"]: row for row in json.loads(run_command("compare", "survey.csv", "walk.csv", *selection, *outputs))
    }
    for row in rows.values():
        assert radiofix.evaluate(row["model_file"], "walk.csv")["mean_m"] == row["mean_m"]
        assert row["mean_low_m"] < row["mean_m"] < row["mean_high_m"]
    bundle = radiofix.export(rows["grnn"]["model_file"], "esp32c3", "out")
    assert rows["grnn"]["ram_bytes"] > rows["grnn"]["tag_bytes"] == len(bundle.table) + len(bundle.kernel)
    assert rows["grnn"]["fits"]
    assert rows["grnn"]["instructions_per_fix"] > len(radiofix.load_model(rows["grnn"]["model_file"]).anchors)
    assert 0.004 < rows["grnn"]["charge_per_fix_c"] < 0.01
    assert rows["knn"]["charge_per_fix_c"] is None
    assert Path("cost.png").read_bytes().startswith(b"\x89PNG")


def test_cross_validation_never_trains_on_a_scored_position():
    survey = get_building().simulate_survey(1)
    repeated = survey.select_rows(np.repeat(np.arange(len(survey)), 4))  # a leak would give an error of zero
    (row,) = radiofix.compare(repeated, methods=KNeighborsRegressor(1), board=None).itertuples()
    assert row.median_m > 0.5


def test_a_walked_survey_is_split_into_whole_walks():
    walks = replace(get_building().simulate_walk(120), run=np.arange(120) // 20)
    _, folds = resampling.split_survey(walks, 3)
    assert (folds.reshape(6, 20) == folds[::20, None]).all()
    results = radiofix.compare(walks, methods="knn", folds=3, board=None)
    assert set(results["filter"]) == {"none", "kalman", "adaptive"}


def test_repeating_the_scans_of_each_position_does_not_narrow_the_interval():
    survey = get_building().simulate_survey(1)
    errors_m = np.random.default_rng(0).normal(5, 1, len(survey))
    rows = np.repeat(np.arange(len(survey)), 10)
    low_m, high_m = resampling.compute_mean_interval(errors_m[rows], survey.select_rows(rows))
    assert high_m - low_m == pytest.approx(2 * 1.96 * errors_m.std() / len(survey) ** 0.5, rel=0.1)


def test_any_regressor_runs_through_the_filters():
    survey, walk = get_building().simulate_survey(2), get_building().simulate_walk(100)
    methods = {"knn": KNeighborsRegressor(), "svr": make_pipeline(StandardScaler(), SVR()), "ours": radiofix.RBFN(8)}
    results = radiofix.compare(survey, walk, methods=methods, filters=["none", "kalman"], board=None)
    errors_m = results.pivot_table("mean_m", "method", "filter")
    assert (errors_m["kalman"] < errors_m["none"]).all()
    assert set(results.dropna(subset="tag_bytes").method) == {"ours"}
    fitted = KNeighborsRegressor().fit(np.nan_to_num(survey.rssi_dbm, nan=-105), survey.xyz_m[:, :2])
    offsets_m = fitted.predict(np.nan_to_num(walk.get_rssi_dbm(survey.anchors), nan=-105)) - walk.xyz_m[:, :2]
    assert errors_m["none"]["knn"] == pytest.approx(np.linalg.norm(offsets_m, axis=1).mean(), abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"methods": [LogisticRegression()]}, "scikit-learn regressor"),
        ({"methods": ["knn", "forest"]}, "no method is named 'forest'"),
        ({"filters": ["particle"]}, "no filter is named"),
        ({"folds": 1}, "folds must be"),
        ({"radio": "lora"}, "no radio is named"),
        ({"board": None, "cost_plot": "cost.png"}, "needs a board"),
        ({"methods": {"a b": "knn", "a-b": "knn"}, "model_directory": "models"}, "one file"),
    ],
)
def test_an_invalid_argument_is_rejected_before_training(arguments, cause):
    with pytest.raises(RadiofixError, match=cause):
        radiofix.compare(get_building().simulate_survey(1), **arguments)
