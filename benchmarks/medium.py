"""RSSI noise in the real office and on the virtual site: python benchmarks/medium.py DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import radiofix
from radiofix.cli.output import print_table
from radiofix.simulator import scenarios
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.training.pipeline import train_quietly


def measure_noise(name, survey):
    """Return the RSSI's standard deviation and autocorrelation at one point. Scans must be in order, at 1 Hz."""
    point_index = np.unique(survey.xyz_m, axis=0, return_inverse=True)[1]
    rssi_dbm = pd.DataFrame(survey.rssi_dbm)
    residuals_db = rssi_dbm - rssi_dbm.groupby(point_index).transform("mean")
    row = {"survey": name, "at_one_point_db": float(np.nanstd(residuals_db))}
    for lag in (1, 3, 10):
        row[f"correlation_{lag}_s"] = float(
            np.nanmean(residuals_db * residuals_db.groupby(point_index).shift(lag)) / np.nanvar(residuals_db)
        )
    model = train_quietly(survey, None)
    return row | {
        "radio_map_residual_db": getattr(model.estimator, "noise_db", None),
        "expected_m": model.calibration.error_m,
    }


if __name__ == "__main__":
    real_row = measure_noise("real office", radiofix.read_survey(Path(sys.argv[1], "tetam-ble-walks", "train.csv")))
    with VirtualSite(scenarios.create_office_site(), scenarios.KEY) as virtual:
        print_table([real_row, measure_noise("simulated office", virtual.synthesize_survey(2, 60))])
