"""The distance between `predict` and the tag's kernel on real sites: python benchmarks/regressors.py DIRECTORY

DIRECTORY is as for real_sites.py. "GRNN, reduced" compares the full GRNN with its reduction for the board, and
"GRNN, prototypes" is fitted with the same number of prototypes.
"""

import time
from pathlib import Path

import click
import numpy as np

import radiofix
from radiofix.cli.output import print_table

BOARD = "esp32c3"
MAX_TEST_SCAN_COUNT = 1000


def measure_regressor(regressor, model, test):
    """Return the errors of `regressor` and of the kernel of `model`, and the distance between their estimates."""
    predicted_m = regressor.predict(test.to_frame()[list(test.anchors)])
    located_m = radiofix.locate(model, test, filtered=False)[["x", "y"]].to_numpy()
    differences_m = np.linalg.norm(located_m - predicted_m, axis=1)
    return {
        "settings": model.settings,
        "predict_m": np.linalg.norm(predicted_m - test.xyz_m[:, :2], axis=1).mean(),
        "tag_m": np.linalg.norm(located_m - test.xyz_m[:, :2], axis=1).mean(),
        "mean_difference_m": differences_m.mean(),
        "max_difference_m": differences_m.max(),
    }


def measure_site(directory):
    """Yield a row for each regressor."""
    survey = radiofix.read_survey(directory / "train.csv")
    test = radiofix.read_scans(directory / "test.csv", survey.anchors, positions=True)
    rows = np.flatnonzero(np.isfinite(test.rssi_dbm).any(axis=1))
    test = test.select_rows(rows[:: len(rows) // MAX_TEST_SCAN_COUNT + 1])
    readings, positions = survey.to_frame()[list(survey.anchors)], survey.xyz_m[:, :2]
    regressors = [radiofix.RBFN(), radiofix.MLP(), radiofix.GRNN()]
    if (directory / "anchors.csv").exists():
        anchors = radiofix.read_anchors(directory / "anchors.csv")
        regressors.append(radiofix.TCGRNN(anchors.xy_m[[anchors.names.index(name) for name in survey.anchors]]))
    for regressor in regressors:
        name = type(regressor).__name__
        started_s = time.process_time()
        model = regressor.fit(readings, positions).to_model(board=BOARD)
        row = {"site": directory.name, "cpu_s": round(time.process_time() - started_s, 1)}
        if "prototypes" in model.settings:
            yield row | {"regressor": f"{name}, reduced"} | measure_regressor(regressor, model, test)
            regressor.set_params(prototypes=len(model.estimator.fingerprints), spread_db=regressor.spread_db_)
            regressor.fit(readings, positions)
            name += ", prototypes"
        yield row | {"regressor": name} | measure_regressor(regressor, model, test)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
def main(directory):
    """Print a table for each site in `directory`."""
    for path in sorted(directory.glob("*/train.csv")):
        print_table(list(measure_site(path.parent)))


if __name__ == "__main__":
    main()
