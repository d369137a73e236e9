"""The host receives the values that a program passes to `tag.send` unchanged."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from radiofix.gateway.reports import _parse_values
from radiofix.simulator import scenarios
from support.sites import start_virtual_site

TEXTS = st.lists(st.sampled_from([": inf", ": nan", ": -inf", "o", '"', "\\", "\n", "é", ", "])).map("".join)
VALUES = {"note": "level: info", "quoted": '\\": nan, é\n', "info": -1.5, "pressed": True, "count": 2**40}
APP = f"""import radiofix_node
tag = radiofix_node.start()
for fix in tag:
    tag.send(broken=float("nan"), low=-float("inf"), **{VALUES})
""".encode()


@given(st.dictionaries(TEXTS, TEXTS | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False)))
def test_finite_values_round_trip(values):
    assert _parse_values(json.dumps(values, ensure_ascii=False).encode()) == values


@pytest.mark.parametrize("sleep", ["light", "deep"])
def test_values_arrive_unchanged_after_a_sleep(sleep, real_micropython):
    site = scenarios.create_office_site(3, interval_s=5, still_interval_s=5, sleep=sleep)
    without_tags = site.model_copy(update={"tags": []})
    with (
        start_virtual_site(without_tags, with_model=False) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        virtual.site = site
        virtual.add_node("tag1", "tag", (3, 3, 0), None, APP)
        fixes = sorted(scenarios.collect_fixes(session, 30), key=lambda fix: fix.number)
    assert [fix.values for fix in fixes[-3:]] == [VALUES] * 3
