"""Open zones, walls, racks, floor attenuations and heights: in the simulator, and in the models of a site."""

import numpy as np
import pytest
import shapely

from radiofix import learn, load_model, save_model
from radiofix.simulator.building_model import PATH_LOSS_EXPONENT, BuildingModel
from radiofix.simulator.medium import Medium, Transceiver
from radiofix.simulator.virtual_site import VirtualSite
from radiofix.site import Site
from radiofix.site.obstacles import Obstacles, find_enclosure_indices
from radiofix.training.propagation import TYPICAL_LOSSES
from radiofix.training.unsupervised.fault_detection import FaultDetector
from radiofix.training.unsupervised.local_site import LocalSite
from radiofix_codegen.model.model_types import Obstacle, ReferencePoints, Structure

ANCHOR_POSITIONS_M = [(1, 5), (19, 5), (10, 1), (10, 9)]


def make_box(min_x_m, min_y_m, max_x_m, max_y_m):
    return ((min_x_m, min_y_m), (max_x_m, min_y_m), (max_x_m, max_y_m), (min_x_m, max_y_m))


def make_hall(open_zones=(True, True), height_m=None, **keys):
    anchors = [
        {"name": f"a{number}", "number": number, "x": x_m, "y": y_m, "height_m": height_m}
        for number, (x_m, y_m) in enumerate(ANCHOR_POSITIONS_M, 1)
    ]
    zones = [
        {"name": f"bay {index}", "open": is_open, "polygon": make_box(10 * index, 0, 10 * index + 10, 10)}
        for index, is_open in enumerate(open_zones)
    ]
    return Site(anchors=anchors, zones=zones, **keys)


RACK = {"polygon": make_box(4, 2, 6, 8), "attenuation_db": 8}
MEZZANINE = {"number": 1, "attenuation_db": 5}


@pytest.mark.parametrize(
    ("keys", "target", "expected_db"),
    [
        ({"open_zones": (False, False)}, (15, 5, 0), 3),
        ({"open_zones": (True, False)}, (15, 5, 0), 3),
        ({"racks": [RACK]}, (15, 5, 0), 8),
        ({"racks": [RACK]}, (5, 5, 0), 4),
        ({"racks": [RACK]}, (3, 5, 0), 0),
        ({"racks": [RACK | {"floor": 1}]}, (15, 5, 0), 0),
        ({"walls": [{"points": [(8, 0), (8, 5), (9, 10)], "attenuation_db": 10}]}, (15, 5, 0), 10),  # through a corner
        ({"floors": [MEZZANINE]}, (15, 5, 1), 5 - 15),
        ({"floors": [MEZZANINE], "racks": [RACK]}, (15, 5, 2), 5 - 15 + 4),
    ],
)
def test_a_simulated_link_loses_what_it_crosses_in_both_directions(keys, target, expected_db):
    ends = np.array([(1, 5, 0), target], float)
    for source, other in (ends, ends[::-1]):
        empty_dbm, obstructed_dbm = (
            BuildingModel(site).compute_path_loss_rssi_dbm(source, other[None])[0]
            for site in (make_hall(), make_hall(**keys))
        )
        assert empty_dbm - obstructed_dbm == pytest.approx(expected_db)


def test_the_angular_sweep_finds_the_crossings_that_shapely_does():
    rng = np.random.default_rng(0)
    segments_m = rng.uniform(0, 50, (60, 2, 2))
    walls = tuple(Obstacle(0, tuple(map(tuple, ends_m)), 1.0) for ends_m in segments_m)
    obstacles = Obstacles((), Structure(walls))
    positions = np.c_[rng.uniform(0, 50, (40, 2)), np.zeros(40)]
    for source in positions:
        paths = shapely.linestrings([(source[:2], target[:2]) for target in positions])
        expected_counts = shapely.crosses(paths[:, None], shapely.linestrings(segments_m)).sum(axis=1)
        assert obstacles.compute_attenuation_db(source, positions).tolist() == expected_counts.tolist()


def test_height_lengthens_a_simulated_link_to_a_tag_but_not_between_anchors():
    building = BuildingModel(make_hall(height_m=8, tag_height_m=2))
    medium = Medium(building, seed=0, is_static=True)
    first, second, _tag = (Transceiver(medium, (x_m, 5, 0)) for x_m in (1, 19, 9))
    level_dbm = medium._link_rssi_dbm[0].copy()
    for anchor in (first, second):
        anchor.set_relative_height(building.get_relative_height_m("a1"))
    expected_db = 5 * PATH_LOSS_EXPONENT * np.log10((8**2 + 6**2) / (8**2 + 1))
    assert level_dbm - medium._link_rssi_dbm[0] == pytest.approx([0, 0, expected_db])


def test_a_virtual_site_gives_anchors_their_heights():
    with VirtualSite(make_hall(height_m=8), bytes(16)) as virtual:
        for name in ("a1", "tag"):
            virtual.add_blank_board(name, (1, 5, 0))
        assert virtual.medium.relative_heights_m.tolist() == [7, 0]


@pytest.mark.parametrize(
    ("keys", "label_count"),
    [({}, 0), ({"open_zones": (False, False)}, 2), ({"walls": [{"points": [(8, 0), (8, 10)]}]}, 2)],
)
def test_only_walls_divide_the_motion_model(keys, label_count):
    site = make_hall(**keys)
    labels = find_enclosure_indices(site.rooms, site.structure, np.array([(2.0, 5), (15, 5)]), np.zeros(2))
    assert (0 if labels is None else len(set(labels))) == label_count


def test_the_propagation_prior_has_the_declared_losses_and_heights():
    site = make_hall(height_m=7, racks=[RACK], floors=[MEZZANINE])
    site.anchors[3].floor = 1
    local_site = LocalSite(site.get_measured_anchors(), None, {})
    position = ReferencePoints(np.array([(9.0, 5, 0)]) - local_site.origin_m, np.zeros(1, int))
    losses_db = local_site.layout.compute_loss_terms(position)[0] * TYPICAL_LOSSES
    assert losses_db[0] == pytest.approx([20, 0, 8])  # 8 m along, and 6 m down
    assert losses_db[3, 1:] == pytest.approx([5, 0])


def test_an_initial_model_has_the_shadow_of_a_rack_and_stores_the_geometry(tmp_path):
    site = make_hall(height_m=4, racks=[RACK | {"attenuation_db": 20}])
    save_model(learn((), site.get_measured_anchors()), tmp_path / "hall.model")
    model = load_model(tmp_path / "hall.model")
    assert (model.structure, model.rooms) == (site.structure, site.rooms)
    is_central = np.abs(model.estimator.reference_points.xyz_m[:, :2] - (10, 5)).max(axis=1) < 2
    shadowed_dbm, clear_dbm = model.estimator.rssi_dbm[is_central, :2].mean(axis=0)
    assert clear_dbm - shadowed_dbm == pytest.approx(20, abs=2)
    layout = FaultDetector(model).grid.layout
    assert (len(layout.structure.obstacles), layout.anchor_heights_m.tolist()) == (1, [3] * 4)
