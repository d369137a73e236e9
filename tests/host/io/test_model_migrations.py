"""The typed state of models and model histories, read from the files that released versions wrote."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from radiofix import RadiofixError, learn, load_model, read_survey, save_model
from radiofix.site.model_history import ModelHistory, RecordedFault, compute_model_id

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("1/auto.model", "survey"),
        ("2/auto.model", "survey"),
        ("2/healed.model", "survey"),
        ("2/rooms.model", "survey"),
        ("2/first.model", "anchor_positions"),
        ("2/first_with_links.model", "anchor_links"),
        ("2/learned.model", "trajectories"),
    ],
)
def test_map_source_is_migrated_and_survives_rewording(path, expected):
    model = load_model(STORED / path)
    assert model.map_source == expected
    save_model(replace(model, settings="a map learned from walks"), "saved.model")
    assert load_model("saved.model").map_source == expected
    assert compute_model_id(load_model("saved.model")) == compute_model_id(model)


def test_unknown_map_source_is_rejected():
    save_model(replace(load_model(STORED / "2/auto.model"), map_source="guess"), "saved.model")
    with pytest.raises(RadiofixError, match="map_source"):
        load_model("saved.model")


def test_display_text_does_not_select_the_algorithm():
    scans = replace(read_survey(STORED / "2/walk.csv"), xyz_m=None)
    initial, surveyed = load_model(STORED / "2/first.model"), load_model(STORED / "2/auto.model")
    assert learn(scans, model=replace(initial, settings="")).map_source == "trajectories"
    assert learn(scans, model=replace(surveyed, settings=initial.settings)).map_source == "survey"


def test_stored_history_has_typed_faults_and_can_be_undone():
    shutil.copytree(STORED / "2/models", "models")
    history = ModelHistory(Path())
    assert history.get_latest_change().faults == [RecordedFault("hall", "weaker", "is 10 dB weaker")]
    assert history.undo_latest_change().faults[0].kind == "weaker"
    assert history.get_latest_change().what == "deployed auto.model"
    assert history.load_current_model().map_source == "survey"
    assert history.read_changes()[-1].faults[0].anchor == "hall"


def test_a_stored_model_is_recognised_under_its_recorded_and_its_current_id():
    shutil.copytree(STORED / "2/models", "models")
    history = ModelHistory(Path())
    changes = history.read_changes()
    assert history.get_model_ids(changes[-1]) == {0x222D6F86, compute_model_id(history.load_current_model())}
    history.add_model(history.load_current_model(), "deployed again")
    assert history.read_changes() == changes
