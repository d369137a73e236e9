"""The public API of `import radiofix`."""

import io
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

import radiofix
from radiofix import GRNN, MLP, RBFN, TCGRNN, RadiofixError, Tracker
from radiofix.site import create_site
from support.buildings import Building, get_building, get_trained_model
from support.commands import run_command
from support.manual import ROOT


@pytest.mark.parametrize(
    ("building_name", "method"), [("house", "auto"), ("campus", "auto"), ("flat", "rbfn"), ("flat", "knn")]
)
def test_tracker_matches_locate(building_name, method):
    model, trajectory = get_trained_model(building_name, method), get_building(building_name).simulate_walk(60, 0.7)
    tracker, frame = Tracker(model), trajectory.to_frame()
    fixes = [tracker.update(row[list(trajectory.anchors)].to_dict(), row.t) for _, row in frame.iterrows()]
    located = radiofix.locate(model, frame)
    for name in {"x", "y", "floor", "radius", "status", "zone"} & set(located):
        assert [getattr(fix, name) for fix in fixes] == located[name].to_numpy(object, na_value=None).tolist(), name


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("regressor", [GRNN(), TCGRNN(), RBFN(), MLP()], ids=repr)
def test_regressors_pass_the_scikit_learn_estimator_checks(regressor):
    assert check_estimator(regressor)


def test_a_fitted_regressor_exports_to_a_tag():
    survey, trajectory = get_building().simulate_survey(), get_building().simulate_walk(40)
    readings = survey.to_frame()[list(survey.anchors)]
    regressor = GRNN(spread_db=6).fit(readings, survey.to_frame()[["y", "x"]])
    radiofix.export(regressor, "esp32c3", "out")
    tag_positions = radiofix.locate(regressor, trajectory, filtered=False)[["y", "x"]]
    assert np.abs(tag_positions - regressor.predict(trajectory.to_frame()[list(survey.anchors)])).mean(axis=None) < 0.1
    assert Path("out/kernel.mpy").exists()


def test_a_dataframe_is_equivalent_to_its_file():
    frame = get_building().simulate_survey().to_frame()
    frame.to_csv("survey.csv", index=False)
    trajectory = get_building().simulate_walk(20).to_frame()
    assert radiofix.evaluate(radiofix.train(frame), trajectory) == radiofix.evaluate(
        radiofix.train("survey.csv"), trajectory
    )
    assert len(radiofix.read_anchors(create_site(Path("home")).path).names) == 5
    assert {"Tracker", "GRNN", "Model", "learn"} <= set(dir(radiofix))
    assert len(repr(get_trained_model())) < 120


@pytest.mark.parametrize(
    "call",
    [
        lambda: radiofix.train("missing.csv"),
        lambda: radiofix.train(pd.DataFrame()),
        lambda: radiofix.train(42),
        lambda: radiofix.train(get_building().simulate_survey(), method="forest"),
        lambda: radiofix.train(get_building().simulate_survey(), method="rbfn", centres=-1),
        lambda: radiofix.locate(get_trained_model(), np.zeros((3, 2))),
        lambda: radiofix.locate("missing.model", get_building().simulate_walk(3)),
        lambda: radiofix.locate(get_trained_model(), get_building().simulate_walk(3), filter="particle"),
        lambda: radiofix.export(get_trained_model(), "pdp11", "out"),
        lambda: radiofix.learn(get_building().simulate_walk(3)),
        lambda: Tracker(None),
        lambda: Tracker(get_trained_model()).update([-50]),
        lambda: Tracker(get_trained_model()).update({"ap0": 50}),
        lambda: Tracker(get_trained_model()).update({"ap0": -50}, t="noon"),
    ],
)
def test_invalid_input_raises_radiofix_error(call):
    with pytest.raises(RadiofixError):
        call()


def test_compare_scores_methods_and_filters_and_plots_in_the_requested_format():
    get_building().simulate_survey().to_frame().to_csv("survey.csv", index=False)
    get_building().simulate_walk(60).to_frame().to_csv("walk.csv", index=False)
    selection_options = [
        "--method",
        "auto",
        "--method",
        "grnn",
        "--filter",
        "none",
        "--filter",
        "ukf",
        "--filter",
        "kalman",
    ]
    rows = pd.read_csv(
        io.StringIO(run_command("compare", "survey.csv", "walk.csv", *selection_options, "--csv", "--plot", "cdf.pdf"))
    )
    assert len(rows) == rows.mean_m.nunique() == 6
    assert Path("cdf.pdf").read_bytes().startswith(b"%PDF")
    run_command("train", "survey.csv", "--method", "rbfn", "--centres", 17, "-o", "m.model")
    assert "17" in next(line for line in run_command("info", "m.model").splitlines() if line.startswith("settings"))


def read_documented_parameters():
    """Return the parameter names of each function in the manual's table of calls."""
    parameters = {}
    for signatures, description in re.findall(r"(?m)^\| (`.*?) \|(.*)\|$", (ROOT / "docs/library.md").read_text()):
        extra_names = re.findall(r"`(\w+)`", description.partition("also takes")[2])
        for function, arguments in re.findall(r"(\w+)\((.*?)\)", signatures):
            parameters[function] = {*re.findall(r"(?:^|, )(\w+)", arguments), *extra_names}
    return parameters


def test_every_documented_parameter_is_accepted_by_name():
    survey, trajectory, anchors = (
        get_building().simulate_survey(2).to_frame(),
        get_building().simulate_walk(20).to_frame(),
        get_building().anchors,
    )
    model, options = get_trained_model(), radiofix.ReadOptions()
    columns = {"x": "x", "y": "y", "floor": "floor", "time": "t", "unit": "m", "unheard": -110}
    tracking = {"filter": "kalman", "speed_m_s": 1.0}
    calls = [
        ("ReadOptions", columns),
        ("read_survey", {"source": trajectory, "options": radiofix.ReadOptions(**columns)}),
        ("read_scans", {"source": trajectory, "anchors": anchors.names, "options": options}),
        ("read_anchors", {"source": {"a": (0, 0), "b": (5, 0)}, "options": options}),
        ("train", {"survey": survey, "anchors": anchors, "max_bytes": 40_000, "seed": 1, **tracking}),
        ("train", {"survey": survey, "method": "rbfn", "spread_db": 20, "centres": 8}),
        ("train", {"survey": survey, "method": "mlp", "layers": (4,)}),
        ("learn", {"scans": trajectory.drop(columns=["x", "y"]), "anchors": anchors, "model": model}),
        ("save_model", {"model": model, "path": "saved.model"}),
        ("load_model", {"path": "saved.model"}),
        ("locate", {"model": model, "scans": trajectory, "filtered": True, "on": "host", "smooth": True, **tracking}),
        ("evaluate", {"model": model, "survey": trajectory, "filtered": False}),
        (
            "compare",
            {
                "survey": survey,
                "test": trajectory,
                "anchors": anchors,
                "methods": ["knn"],
                "filters": ["none"],
                "board": None,
            },
        ),
        ("Tracker", {"model": model}),
        ("update", {"readings": {"ap0": -60}, "t": 1.0}),
        ("export", {"model": model, "board": "esp32c3", "folder": "out"}),
        ("export_c", {"model": model, "directory": "out"}),
    ]
    called_parameters = defaultdict(set)
    for name, arguments in calls:
        getattr(Tracker(model) if name == "update" else radiofix, name)(**arguments)
        called_parameters[name].update(arguments)
    assert called_parameters == read_documented_parameters()


@pytest.mark.parametrize("method", ["auto", "knn", "centroid"])
def test_every_method_accepts_a_seed(method):
    survey, anchors = get_building().simulate_survey(2), get_building().anchors
    errors_m = [radiofix.train(survey, anchors, method, seed=seed).calibration.error_m for seed in (1, 1)]
    assert errors_m[0] == errors_m[1]


def test_the_seed_changes_the_folds():
    first, second = (radiofix.train(get_building().simulate_survey(2), method="knn", seed=seed) for seed in (0, 1))
    assert first.calibration.error_m != second.calibration.error_m


@pytest.mark.filterwarnings("error")
def test_training_on_two_floors_with_distant_anchors_raises_no_warning():
    house = Building(floors=2, size_m=(20, 16), step_m=3, gain_db=-18)
    survey = house.simulate_survey(3)
    assert np.isnan(survey.rssi_dbm).mean() > 0.1  # so that the probability of a non-detection is fitted
    assert radiofix.train(survey, house.anchors).floors == (0, 1)
