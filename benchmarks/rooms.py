"""Rooms by name against tuned scikit-learn classifiers, on real sites: python benchmarks/rooms.py DIRECTORY

DIRECTORY is as for real_sites.py. Each floor is divided into four rooms, and every model sees only their names. Each
baseline is tuned by cross-validation with whole positions or trajectory segments left out, as `train` assigns them.
All are then fitted to train.csv and scored on single scans of test.csv.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import radiofix
from radiofix.cli.output import print_table
from radiofix.training.data import MISSING_RSSI_DBM, TrainingData
from radiofix.training.pipeline import suppress_training_log
from radiofix.training.settings import Settings
from radiofix_codegen.model.model_types import FilterSettings

SITES = ("tetam-ble-walks", "ble-flat-robot", "esp32-triangle", "uji-library", "ujiindoorloc")
FOLD_COUNT = 5
MAX_TUNING_SCAN_COUNT = 2500
BASELINES = {
    "forest": (RandomForestClassifier(random_state=0), {"min_samples_leaf": [1, 5]}),
    "extra_trees": (ExtraTreesClassifier(random_state=0), {"min_samples_leaf": [1, 5]}),
    "svm": (SVC(), {"C": [0.3, 1, 10]}),
    "logistic": (
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
        {"logisticregression__alpha": [1e-4, 1e-3, 1e-2, 1e-1]},
    ),
    "knn": (KNeighborsClassifier(weights="distance"), {"n_neighbors": [3, 9, 27, 81]}),
}


def name_rooms(xyz_m, floor, centre_m):
    """Return the name of each position's room: its quadrant around `centre_m`, and its floor."""
    numbers = (xyz_m[:, :2] > centre_m[:2]) @ [1, 2] + 4 * (0 if floor is None else floor)
    return numbers.astype(str).astype(object)


def build_features(rssi_dbm):
    return np.nan_to_num(rssi_dbm, nan=MISSING_RSSI_DBM)


def tune_baselines(survey, centre_m):
    """Return each baseline's grid search over the folds of `survey`, by name."""
    data = TrainingData(survey, None, Settings(), FilterSettings("none"))
    rows = np.unique(np.linspace(0, len(data.point_index) - 1, MAX_TUNING_SCAN_COUNT).astype(int))
    rooms = name_rooms(data.positions.xyz_m + data.origin_m, data.positions.floor, centre_m)[rows]
    folds = PredefinedSplit(data.point_fold[data.point_index[rows]] % FOLD_COUNT)
    features = build_features(data.rssi_dbm[rows])
    return {
        name: GridSearchCV(classifier, grid, cv=folds, refit=False).fit(features, rooms)
        for name, (classifier, grid) in BASELINES.items()
    }


def measure_site(directory):
    """Return our accuracy, each baseline's, and the name of the baseline that cross-validation selects."""
    survey, test = (radiofix.read_survey(directory / name) for name in ("train.csv", "test.csv"))
    centre_m = (survey.xyz_m.min(axis=0) + survey.xyz_m.max(axis=0)) / 2
    searches = tune_baselines(survey, centre_m)
    survey, test = (
        replace(scans, room=name_rooms(scans.xyz_m, scans.floor, centre_m), xyz_m=None) for scans in (survey, test)
    )
    model = radiofix.train(survey)
    row = {"site": directory.name, "one_scan": radiofix.evaluate(model, test, False)["room_hit"]}
    row["tracked"] = radiofix.evaluate(model, test)["room_hit"]
    for name, search in searches.items():
        classifier = search.estimator.set_params(**search.best_params_)
        classifier.fit(build_features(survey.rssi_dbm), survey.room)
        row[name] = classifier.score(build_features(test.get_rssi_dbm(survey.anchors)), test.room)
    return row | {"selected": max(searches, key=lambda name: searches[name].best_score_)}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--site", "sites", multiple=True, default=SITES, show_default=True)
def main(directory, sites):
    with suppress_training_log():
        print_table([measure_site(directory / site) for site in sites])


if __name__ == "__main__":
    main()
