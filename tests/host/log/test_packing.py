"""Packed scans decode to what was packed, one at a time, in bulk, and through the `fixes` view."""

import json
import math
import random

import numpy as np
import pytest

from radiofix.log import bulk
from radiofix.log.fix_log import FixLog
from support.fixes import make_fix
from support.logs import LOG_PATH


@pytest.mark.parametrize("seed", range(3))
def test_every_decoder_returns_the_scan(seed):
    rng = random.Random(seed)
    names = [f"anchor{index}" for index in range(200)]
    scans = [{name: rng.randrange(-254, 0) / 2 for name in rng.sample(names, rng.randrange(30))} for _ in range(50)]
    with FixLog(LOG_PATH) as log:
        for time_s, scan in enumerate(scans):
            log.add_fix(make_fix(time_s, 1, 1, scan=scan))
        log.commit()
        assert [fix.scan for fix in log.read_fixes()] == scans
        assert [json.loads(text) for (text,) in log.database.execute("SELECT scan FROM fixes ORDER BY t")] == scans
        batches = bulk.read_scans(log, bulk.map_anchor_columns(log, names, {}), len(names), 7, -math.inf, math.inf)
        expected = [[scan.get(name, np.nan) for name in names] for scan in scans]
        np.testing.assert_array_equal(np.concatenate([batch.rssi_dbm for batch in batches]), expected)
