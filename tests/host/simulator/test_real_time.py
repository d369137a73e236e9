"""What `sim` adds to a virtual site: its gateways, the true positions, and the warning about lag."""

from pathlib import Path

import numpy as np
import pytest

from radiofix.errors import RadiofixError
from radiofix.simulator import scenarios, serve, true_positions
from radiofix.simulator.virtual_site import VirtualSite


def test_every_gateway_of_the_site_starts_as_one():
    site = scenarios.create_office_site(4)
    for index in (1, 3):
        site.anchors[index] = site.anchors[index].model_copy(update={"gateway": True})
    with VirtualSite(site, scenarios.KEY) as virtual:
        assert virtual.add_anchors() == virtual.get_port_url("a2")
        assert virtual.roles == {"a1": "anchor", "a2": "gateway", "a3": "anchor", "a4": "gateway"}


def test_the_log_is_scored_against_the_true_positions(tmp_path):
    site = scenarios.create_office_site(4, 2)
    log_path, truth_path = tmp_path / "fixes.db", tmp_path / "truth.csv"
    with VirtualSite(site, scenarios.KEY) as virtual, truth_path.open("w") as file:
        port = virtual.add_anchors()
        virtual.add_moving_tags(scenarios.train_site_model(virtual))
        true_positions.PositionRecorder(virtual, file, virtual.medium.wall_time).record_periodically()
        with scenarios.open_session(virtual, port, log_path) as session:
            fixes = scenarios.collect_fixes(session, scenarios.STARTUP_S + 8)
        virtual.sleep(1)
        expected = scenarios.TrackingResult.from_fixes(virtual, fixes)
    metrics = true_positions.score_log(log_path, truth_path)
    assert metrics["tags"] == 2
    assert metrics["fixes_with_position"] == len(expected.errors_m)
    assert metrics["mean_m"] == pytest.approx(np.mean(expected.errors_m), abs=0.1)
    assert metrics["floor_hit"] == 1


@pytest.mark.parametrize("text", [None, "", "t,node,x,y,floor\n", "t,node,x,y,floor\n1,251,2\n", "a,b\n1,2\n"])
def test_unusable_true_positions_are_rejected(tmp_path, text):
    path = tmp_path / "truth.csv"
    if text is not None:
        path.write_text(text)
    with pytest.raises(RadiofixError, match="run `radiofix sim`"):
        true_positions.score_log(Path("fixes.db"), path)


def test_lag_is_reported_when_it_doubles_and_when_it_ends(caplog):
    reporter = serve.LagReporter()
    for lag_s in (0.0, 1.0, 2.5, 3.0, 4.9, 5.5, 1.0, 0.0, 0.0):
        reporter.update(lag_s)
    messages = [record.getMessage() for record in caplog.records]
    assert len(messages) == 3
    assert "2.5 s behind" in messages[0]
    assert "5.5 s behind" in messages[1]
    assert "caught up" in messages[2]


def test_only_a_sample_of_many_tags_is_simulated(caplog):
    site = serve.limit_tag_count(scenarios.create_office_site(4, 1000))
    assert len(site.tags) == serve.MAX_TAG_COUNT
    assert "first 200 of the site's 1,000 tags" in caplog.text
