"""A capture's dates are detected like a table's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from radiofix import RadiofixError
from radiofix.energy import captures

# Across midnight, on days that are also valid months.
TIMESTAMPS = pd.date_range("2026-03-04 23:59:56", periods=8, freq="s")


def read_times_s(columns, **csv_options):
    pd.DataFrame(columns | {"current": 0.5}).to_csv("capture.csv", index=False, **csv_options)
    return np.concatenate([samples.time_s for samples in captures.open_capture(Path("capture.csv"))])


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}], ids=["comma", "semicolon"])
@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
def test_local_date_formats_give_the_elapsed_time_across_chunks(date_format, csv_options, monkeypatch):
    monkeypatch.setattr(captures, "_CHUNK_ROWS", 2)
    times_s = read_times_s({"time": TIMESTAMPS.strftime(f"{date_format} %H:%M:%S")}, **csv_options)
    assert times_s.tolist() == list(range(8))


def test_serial_dates_are_never_read_as_seconds():
    values = 46_085.25 + np.arange(8) / 86_400
    with pytest.raises(RadiofixError, match="could be seconds or a spreadsheet's date"):
        read_times_s({"time": values})
    assert read_times_s({"time_s": values}) == pytest.approx(values)
