"""Learning and recalibration on a simulated site with more anchors than a radio map can have."""

from dataclasses import replace

import numpy as np
import pytest

import radiofix
from radiofix.io.scans import Anchors
from radiofix.log.fix_log import FixLog
from radiofix.simulator.warehouse import ScanSampler, create_warehouse_site
from radiofix.training import size_budget
from radiofix.training.unsupervised import log_scans
from radiofix.training.unsupervised.learn import learn_from_scans
from radiofix_codegen.generate import generate_program
from support.fixes import make_fix

SITE = create_warehouse_site(100, 52)
ANCHORS = SITE.get_measured_anchors()
MAX_BYTES = 30_000


def sample_log(sampler):
    return replace(sampler.sample_trajectories(20, 1200), xyz_m=None, floor=None)


def measure_error_m(model, truth):
    fixes = radiofix.locate(model, truth, False)
    return np.hypot(fixes.x - truth.xyz_m[:, 0], fixes.y - truth.xyz_m[:, 1]).mean()


def create_grid_anchors(count, spacing_m):
    xy_m = spacing_m * np.c_[np.arange(count) % 10, np.arange(count) // 10].astype(float)
    return Anchors(tuple(f"a{index}" for index in range(count)), xy_m)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    result = learn_from_scans([sample_log(ScanSampler(SITE))], ANCHORS, None, MAX_BYTES, {})
    assert result.coverage.is_sufficient
    path = tmp_path_factory.mktemp("large_site") / "learned.model"
    radiofix.save_model(result.model, path)
    return radiofix.load_model(path)


def test_the_learned_model_fits_its_limit_and_beats_the_initial_model(learned):
    truth = ScanSampler(SITE).sample_trajectories(10, 200)
    initial = radiofix.learn(anchors=ANCHORS, max_bytes=MAX_BYTES)
    assert initial.is_initial
    assert not learned.is_initial
    assert size_budget.compute_bundle_bytes(generate_program(learned)) <= MAX_BYTES
    assert measure_error_m(learned, truth) < min(0.9 * measure_error_m(initial, truth), learned.calibration.error_m)


def test_a_site_without_faults_keeps_its_model(learned):
    sampler = ScanSampler(SITE)
    sampler.sample_trajectories(1, 5)  # so that the scans differ from those that the model was learned from
    scans = sample_log(sampler)
    scans.rssi_dbm[scans.run < 5] -= 8  # weak tags are no fault of the anchors
    scans.rssi_dbm[scans.rssi_dbm < -94] = np.nan
    result = learn_from_scans([scans], ANCHORS, learned, None, {})
    assert result.faults == ()
    assert not result.is_changed


def test_recalibration_corrects_each_kind_of_fault(learned):
    sampler = ScanSampler(SITE)
    sampler.anchor_gains_db[3] -= 10
    sampler.anchor_positions[[12, 26]] = sampler.anchor_positions[[26, 12]]
    sampler.anchor_positions[[33, 21], :2] += [(12, -8), (5, 5)]
    declared = replace(ANCHORS, xy_m=ANCHORS.xy_m.copy())
    declared.xy_m[21] = sampler.anchor_positions[21, :2]
    scans, truth = sample_log(sampler), sampler.sample_trajectories(10, 200)
    for dataset in (scans, truth):
        dataset.rssi_dbm[np.isfinite(dataset.rssi_dbm[:, 42]), 42] = -60
    result = learn_from_scans([scans], declared, learned, None, {})
    kinds = {fault.anchor: fault.kind for fault in result.faults}
    assert (kinds.pop("a13", None) or kinds.pop("a27")) == "swapped"
    assert kinds == {"a4": "weaker", "a22": "new", "a34": "moved", "a43": "stuck"}
    assert "a43" not in result.model.anchors
    assert size_budget.compute_bundle_bytes(generate_program(result.model)) <= MAX_BYTES
    assert measure_error_m(result.model, truth) < 0.8 * measure_error_m(learned, truth)


def test_a_log_gives_the_moving_tags_scans_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(log_scans, "SCANS_PER_ANCHOR", 6)
    monkeypatch.setattr(log_scans, "_BATCH_SCAN_COUNT", 360)
    sampler = ScanSampler(SITE)
    moving_dbm = sampler.sample_trajectories(2, 1800).rssi_dbm[360:]  # the second tag walks in the hall
    stationary_dbm = sampler.sample_survey(40, 360).rssi_dbm[:720]
    with FixLog(tmp_path / "fixes.db") as log:
        for index, rssi_dbm in enumerate(np.r_[moving_dbm, stationary_dbm].tolist()):
            scan = {name: value for name, value in zip(ANCHORS.names, rssi_dbm, strict=True) if np.isfinite(value)}
            log.add_fix(
                make_fix(1.8e9 + 5 * index, 1.0, 2.0, f"tag{index // 360}", node=1001 + index // 360, scan=scan)
            )
        log.commit()
        scans = log_scans.read_log_scans(log, ANCHORS)
    assert len(scans) == 300
    assert np.mean(scans.time_s < 1.8e9 + 1800) >= 0.9


def test_shuffled_ids_are_rejected():
    scans = replace(ScanSampler(SITE).sample_trajectories(4, 300), xyz_m=None, floor=None)
    shuffled = replace(ANCHORS, xy_m=np.random.default_rng(0).permutation(ANCHORS.xy_m))
    with pytest.raises(radiofix.RadiofixError, match="ids do not match their positions"):
        radiofix.learn(scans, shuffled)


@pytest.mark.parametrize(
    ("count", "spacing_m", "message"), [(251, 10, "3 to 250 anchors, and has 251"), (60, 50, "at most 100,000")]
)
def test_a_site_past_the_limits_is_rejected(count, spacing_m, message):
    with pytest.raises(radiofix.RadiofixError, match=message):
        radiofix.learn(anchors=create_grid_anchors(count, spacing_m))
