"""Learning rejects input that cannot describe one site, and accepts input that is only imprecise."""

from dataclasses import replace

import numpy as np
import pytest

from radiofix import RadiofixError, evaluate, learn
from radiofix.simulator import building_model
from radiofix.site import Anchor, Site
from radiofix.training.unsupervised import consistency
from support.buildings import Building, get_building, get_trained_model, replace_rssi


def remove_positions(scans):
    return replace(scans, xyz_m=None, floor=None)


def shuffle_ids(anchors, seed):
    return replace(anchors, names=tuple(np.random.default_rng(seed).permutation(anchors.names).tolist()))


def make_collinear_building():
    building = Building(anchors=4, size_m=(20, 16))
    anchors = [Anchor(name=f"ap{index}", x=1 + 6 * index, y=8 + 0.4 * (index % 2)) for index in range(4)]
    building.site = Site(radio="wifi", anchors=anchors, zones=building.site.zones)
    building.world, building.anchors = (
        building_model.BuildingModel(building.site, 0),
        building.site.get_measured_anchors(),
    )
    return building


@pytest.mark.parametrize("units_per_metre", [39.37, 100, 1000])
def test_anchors_in_another_unit_are_rejected(units_per_metre):
    anchors = replace(get_building().anchors, xy_m=get_building().anchors.xy_m * units_per_metre, rooms=())
    scans = remove_positions(get_building().simulate_walk(100))
    for arguments in ((scans, anchors), ((), anchors), (scans, anchors, get_trained_model())):
        with pytest.raises(RadiofixError, match=r"nearest other is .* in metres"):
            learn(*arguments)


def test_a_scale_that_implies_an_impossible_speed_is_rejected():
    anchors = replace(get_building().anchors, xy_m=get_building().anchors.xy_m * 15, rooms=())
    with pytest.raises(RadiofixError, match=r"median speed .* in metres"):
        learn(remove_positions(get_building().simulate_walk(300)), anchors)


@pytest.mark.parametrize(("kind", "seed"), [("flat", 0), ("flat", 1), ("house", 0)])
def test_shuffled_ids_are_rejected(kind, seed):
    with pytest.raises(RadiofixError, match="ids do not match their positions"):
        learn(remove_positions(get_building(kind).simulate_walk(200)), shuffle_ids(get_building(kind).anchors, seed))


def test_ids_that_are_doubted_but_not_rejected_give_a_radius_that_covers_the_error(monkeypatch, caplog):
    monkeypatch.setattr(consistency, "_MIN_ACCEPTED_GAIN", -np.inf)
    model = learn(remove_positions(get_building().simulate_walk(200)), shuffle_ids(get_building().anchors, 0))
    assert evaluate(model, get_building().simulate_walk(200, seed=2))["within_radius"] >= 0.85
    assert "Check each anchor's id" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_white_noise_is_rejected(seed):
    scans, rng = remove_positions(get_building().simulate_walk(300)), np.random.default_rng(seed)
    rssi_dbm = rng.normal(rng.uniform(-80, -60, len(scans.anchors)), 9, scans.rssi_dbm.shape)
    noise = replace_rssi(scans, np.where(rng.random(rssi_dbm.shape) < 0.1, np.nan, rssi_dbm))
    for arguments in ({"anchors": get_building().anchors}, {"model": get_trained_model()}):
        with pytest.raises(RadiofixError, match="random noise"):
            learn(noise, **arguments)


def test_collinear_anchors_without_zones_are_rejected():
    building = make_collinear_building()
    with pytest.raises(RadiofixError, match="collinear"):
        learn(remove_positions(building.simulate_walk(200)), replace(building.anchors, rooms=()))


def test_the_initial_model_of_collinear_anchors_has_a_radius_that_covers_the_error():
    building = make_collinear_building()
    model = learn((), replace(building.anchors, rooms=()))
    assert evaluate(model, building.simulate_walk(400, seed=2))["within_radius"] >= 0.85


def test_collinear_anchors_with_zones_give_a_radius_that_covers_the_error():
    building = make_collinear_building()
    model = learn(remove_positions(building.simulate_walk(300)), building.anchors)
    assert evaluate(model, building.simulate_walk(600, seed=2))["within_radius"] >= 0.85


@pytest.mark.parametrize(("kind", "error_m"), [("flat", 2.0), ("house", 1.0), ("house", 2.0)])
def test_anchors_with_imprecise_positions_are_accepted(kind, error_m, caplog):
    anchors = get_building(kind).anchors
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, len(anchors.names))
    imprecise = replace(anchors, xy_m=anchors.xy_m + error_m * np.c_[np.cos(angles), np.sin(angles)])
    model = learn(remove_positions(get_building(kind).simulate_walk(200)), imprecise)
    assert evaluate(model, get_building(kind).simulate_walk(200, seed=2))["mean_m"] < 1 + error_m
    assert "Check each anchor's id" not in caplog.text
