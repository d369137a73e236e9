"""The planner's forecast beside the measured error of one scan, on real sites: python benchmarks/planner.py DIRECTORY

DIRECTORY is as for real_sites.py. Only the sites with an anchors.csv are used.
"""

from pathlib import Path

import click

import radiofix
from radiofix.cli.output import print_table
from radiofix.simulator.planner import ErrorForecast
from radiofix.site import Anchor, Site


def compare_forecast(directory):
    """Return a table row with the forecast and the measured error of the site in `directory`."""
    anchors = radiofix.read_anchors(directory / "anchors.csv")
    entries = [Anchor(name=anchor.name, x=anchor.x_m, y=anchor.y_m) for anchor in anchors.to_records()]
    site = Site(radio="ble", anchors=entries)
    forecast_m = float(ErrorForecast(site).predict_errors_m(site).mean())
    model = radiofix.train(directory / "train.csv", anchors)
    measured_m = radiofix.evaluate(model, directory / "test.csv", filtered=False)["mean_m"]
    return {
        "site": directory.name,
        "forecast_m": forecast_m,
        "measured_m": measured_m,
        "ratio": forecast_m / measured_m,
    }


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory):
    """Print a row for each site."""
    print_table([compare_forecast(path.parent) for path in sorted(directory.glob("*/anchors.csv"))])


if __name__ == "__main__":
    main()
