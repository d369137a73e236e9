"""Learning without a survey, room classifiers and recalibration, in simulated buildings."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from radiofix import evaluate, learn, locate, train
from radiofix.monitor.loop import Monitor
from radiofix.monitor.recalibration import Recalibrator
from radiofix.simulator import scenarios
from radiofix.site.model_history import ModelHistory, compute_model_id
from radiofix.training.unsupervised.recalibration import recalibrate_model
from support.buildings import get_building, get_trained_model, replace_rssi
from support.commands import run_command
from support.sites import change_site, get_cached_model, make_site, start_virtual_site


def remove_positions(scans):
    return replace(scans, xyz_m=None, floor=None)


def compute_mean_error_m(model, scans):
    return evaluate(model, scans)["mean_m"]


def inject_fault(scans, fault):
    rssi_dbm = scans.rssi_dbm.copy()
    if fault == "gain_offsets":
        rssi_dbm[:, [1, 4, 7, 10]] += [9, -9, 8, -10]
    elif fault == "swapped":
        rssi_dbm[:, [0, 11]] = rssi_dbm[:, [11, 0]]
    else:
        rssi_dbm[:, 5] = -55
    return replace_rssi(scans, rssi_dbm)


@pytest.mark.parametrize("kind", ["flat", "house"])
def test_five_minutes_of_walking_beat_the_initial_model(kind):
    building = get_building(kind)
    test_scans, learned = (
        building.simulate_walk(600, seed=2),
        learn(remove_positions(building.simulate_walk(300)), building.anchors),
    )
    metrics = evaluate(learned, test_scans)
    assert metrics["mean_m"] < min(
        compute_mean_error_m(learn((), building.anchors), test_scans), learned.calibration.error_m
    )
    assert metrics["within_radius"] > 0.82


def test_a_stationary_tag_leaves_the_model_unchanged_with_a_warning(caplog):
    stationary = remove_positions(get_building().simulate_scans([(5, 5, 0)] * 600, 1))
    assert learn(stationary, model=get_trained_model()).estimator is get_trained_model().estimator
    assert "too little to learn from" in caplog.text
    assert "Walk through" in caplog.text


def test_a_correct_model_is_unchanged():
    assert not recalibrate_model(
        get_trained_model(), remove_positions(get_building().simulate_walk(400)), None
    ).is_changed


@pytest.mark.parametrize(
    ("fault", "faulty_indices"), [("gain_offsets", {1, 4, 7, 10}), ("swapped", {0, 11}), ("stuck", {5})]
)
def test_a_fault_rarely_causes_confident_errors_and_is_detected_and_corrected(fault, faulty_indices):
    test_scans = get_building().simulate_walk(600, seed=2)
    assert evaluate(get_trained_model(), inject_fault(test_scans, fault))["sure_and_wrong"] <= 0.2
    result = recalibrate_model(
        get_trained_model(), remove_positions(inject_fault(get_building().simulate_walk(400), fault)), None
    )
    assert {fault.anchor for fault in result.faults} <= {f"ap{i}" for i in faulty_indices}
    assert compute_mean_error_m(result.model, inject_fault(test_scans, fault)) < 1.25 * compute_mean_error_m(
        get_trained_model(), test_scans
    )


def test_a_new_anchor_is_learned_without_a_survey():
    survey, test_scans = get_building().simulate_survey(), get_building().simulate_walk(600, seed=2)
    old_model = train(
        replace(survey, anchors=survey.anchors[:-1], rssi_dbm=survey.rssi_dbm[:, :-1]), get_building().anchors
    )
    new_model = learn(remove_positions(get_building().simulate_walk(400)), get_building().anchors, old_model)
    assert set(new_model.anchors) - set(old_model.anchors) == {"ap11"}
    assert compute_mean_error_m(new_model, test_scans) < 1.02 * compute_mean_error_m(old_model, test_scans)


def test_the_unsurveyed_half_has_no_confident_errors():
    survey, walk = get_building().simulate_survey(), get_building().simulate_walk(900)
    model = train(survey.select_rows(np.flatnonzero(survey.xyz_m[:, 0] < 10)), get_building().anchors)
    metrics = evaluate(model, walk.select_rows(np.flatnonzero(walk.xyz_m[:, 0] > 12)))
    assert metrics["sure_and_wrong"] <= 0.2
    assert metrics["mean_m"] < 3


def test_a_tag_outside_is_in_no_room():
    fixes = locate(get_trained_model(), get_building().simulate_scans([(50, 8, 0)] * 60, 1))[10:]
    assert fixes.outside.mean() > 0.8
    assert fixes.zone.isna().all()


@pytest.mark.parametrize("kind", ["flat", "campus"])
def test_smoothing_beats_the_filter(kind):
    walk = get_building(kind).simulate_walk(400)
    assert evaluate(get_trained_model(kind), walk, smooth=True)["mean_m"] < compute_mean_error_m(
        get_trained_model(kind), walk
    )


def test_room_labels_alone_train_a_room_classifier():
    def label_rooms(scans):
        rooms = np.where(scans.xyz_m[:, 0] < 10, "West", np.where(scans.xyz_m[:, 1] < 8, "Küche", "=Hall"))
        return scans.to_frame().drop(columns=["x", "y", "floor"]).assign(room=rooms)

    label_rooms(get_building().simulate_survey()).to_csv("rooms.csv", index=False)
    label_rooms(get_building().simulate_walk()).to_csv("walk.csv", index=False)
    assert "3 rooms" in run_command("train", "rooms.csv", "-o", "m.model")
    metrics = json.loads(run_command("evaluate", "m.model", "walk.csv", "--json", "--report", "report.html"))
    assert metrics["room_hit"] >= 0.85
    assert metrics["confused"][0]["room"] in Path("report.html").read_text()


def test_a_tag_names_its_room_from_a_survey_of_names(real_micropython):
    site, room_positions = (
        make_site(interval_s=1),
        {"Kitchen": (9, 2, 0), "Living room": (3, 4, 0), "Bedroom": (9, 6, 0)},
    )
    with start_virtual_site(site, key=site.load_key(), with_model=False) as (virtual, port):
        for name, position in room_positions.items():
            virtual.boards["tag1"].set_position(position)
            run_command("survey", "--rooms", "--port", port, stdin_text=f"{name.lower()}\n")
        run_command("train", "sim/rooms.csv", "-o", "m.model")
        run_command("deploy", "m.model", "--port", port)
        lines = [
            json.loads(line) for line in run_command("monitor", "--port", port, "--json", "--duration", 15).splitlines()
        ]
    assert (lines[-1]["room"], lines[-1]["x"]) == ("Bedroom", None)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_monitor_reports_a_weak_anchor_recalibrates_the_tags_and_can_undo_that(
    is_enabled, real_micropython, monkeypatch
):
    monkeypatch.setattr("radiofix.monitor.recalibration.CHECK_INTERVAL_S", 200.0)
    make_site(interval_s=1, still_interval_s=1)
    if not is_enabled:
        Path("site.toml").write_text("heal = false\n" + Path("site.toml").read_text())
    site = change_site()
    with (
        start_virtual_site(site, key=site.load_key()) as (virtual, port),
        scenarios.open_session(virtual, port) as session,
    ):
        history, recalibrator, monitor = ModelHistory(Path()), Recalibrator(session), Monitor(session)
        history.add_model(get_cached_model(virtual), "deployed", t=0)
        virtual.boards["hall"].gain_db = -10

        def run_monitor(duration_s):
            monitor.run(
                [recalibrator, lambda *_: recalibrator.pending_check and recalibrator.pending_check.exception()],
                duration_s,
            )
            return next(row["problem"] for row in session.health.get_status_rows() if row["name"] == "hall")

        problem = run_monitor(280)
        assert "dB weaker" in problem
        assert (
            ("healed" in problem)
            == is_enabled
            == (session.health.statuses[1001].model != compute_model_id(get_cached_model(virtual)))
        )
        if is_enabled:
            assert "hall is" in run_command("heal")
            run_command("heal", "--undo")
            run_monitor(240)
            assert session.health.statuses[1001].model == compute_model_id(get_cached_model(virtual))
