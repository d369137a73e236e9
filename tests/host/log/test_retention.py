"""A log keeps everything until its owner sets a limit, and reports its size."""

from dataclasses import replace

import pytest

from radiofix.log import retention
from radiofix.log.fix_log import FixLog
from radiofix.log.usage import measure_usage
from support.logs import LOG_PATH, MIDNIGHT_S, add_fixes, make_stay, read_history, run_maintenance
from support.sites import make_site

DAY_S = 86_400


def count_fixes():
    with FixLog(LOG_PATH, create=False) as log:
        return len(list(log.read_fixes()))


def test_a_new_site_has_no_retention_limit():
    site = make_site()
    add_fixes(make_stay("Kitchen", 0, 9))
    run_maintenance(site, days_later=10_000)
    assert (count_fixes(), read_history()) == (10, [("Kitchen", 0, 9)])


def test_visits_stay_as_they_were_while_their_fixes_expire(monkeypatch):
    site = make_site()
    monkeypatch.setattr(retention, "_MAX_DELETED_FIXES", 100)
    add_fixes(make_stay("Kitchen", 0, 5000, 10), make_stay("Living room", 5010, 12_000, 10))
    expected = read_history()
    for cutoff_s, fix_count in ((1005, 1100), (7205, 480), (12_005, 0)):
        run_maintenance(site, days_later=1 + cutoff_s / DAY_S, keep_fixes_days=1)
        assert (count_fixes(), read_history()) == (fix_count, expected)
    add_fixes(make_stay("Living room", 5, 5))  # too late to change them
    assert read_history() == expected


def test_no_fix_expires_before_its_visit_is_stored():
    add_fixes(make_stay("Kitchen", 0, 9))
    with FixLog(LOG_PATH) as log:
        retention.expire(log, 1, None, MIDNIGHT_S + 9 * DAY_S)
    assert count_fixes() == 10


def test_expired_visits_are_not_derived_again_from_retained_fixes():
    site = make_site()
    add_fixes(make_stay("Kitchen", 0, 9), make_stay("Kitchen", 2 * DAY_S, 2 * DAY_S + 9))
    run_maintenance(site, days_later=3, keep_visits_days=2)
    add_fixes(make_stay("Kitchen", 10, 10))
    assert (count_fixes(), read_history()) == (21, [("Kitchen", 2 * DAY_S, 2 * DAY_S + 9)])


def test_the_growth_predicts_the_next_days_size():
    def add_day(index):
        add_fixes([replace(fix, t=fix.t + index * DAY_S) for fix in make_stay("Kitchen", 0, DAY_S - 1, 30)])
        with FixLog(LOG_PATH, create=False) as log:
            return measure_usage(log, MIDNIGHT_S + (index + 1) * DAY_S)

    first = add_day(0)
    second = add_day(1)
    assert (second.size_bytes, second.fix_count) == (LOG_PATH.stat().st_size, 2 * 2880)
    assert first.growth_bytes_per_day == pytest.approx(second.size_bytes - first.size_bytes, rel=0.1)
