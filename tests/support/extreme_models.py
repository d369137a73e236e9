"""Models and scans at the limits of the kernel's arithmetic, for tests that compare its runners."""

from dataclasses import replace

import numpy as np

from radiofix_codegen.model import poisson
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import (
    RESIDUALS_DB,
    RSSI_DBM_BY_CODE,
    Calibration,
    FilterSettings,
    InputEncoding,
    KernelRegression,
    Model,
    RadioMap,
    ReferencePoints,
)
from radiofix_codegen.runners.batch import Batch

NODE_MODELS = [("flat", method) for method in ("auto", "grnn", "tcgrnn", "rbfn", "mlp", "trilateration")]
NODE_MODELS += [("house", "auto"), ("house", "grnn"), ("campus", "auto")]


def make_extreme_scans(anchor_count, generator, count=24):
    codes = generator.choice([0, 1, 60, 120, 180, 254, 255], (count, anchor_count))
    codes[generator.random((count, anchor_count)) < generator.choice([0, 0.5, 0.98, 1], (count, 1))] = -1
    return Batch(codes, np.r_[-1, generator.choice([-1, 0, 1, 100, 1000, 20_000, 2**29], count - 1)])


def make_extreme_model(form, anchor_count, point_count, extent_m, uses_motion_prior, generator):
    xyz_m = generator.choice([0, 0.5, 1], (point_count, 3)) * [extent_m, extent_m, 0]
    points = ReferencePoints(xyz_m, np.arange(point_count) % 2)
    if form == "radio_map":
        rssi_dbm = generator.choice([-127.5, -80, 0], (point_count, anchor_count))
        costs = np.zeros(point_count), np.minimum(np.abs(RESIDUALS_DB), 9), np.linspace(0, 4, len(RSSI_DBM_BY_CODE))
        estimator = RadioMap(points, rssi_dbm, *costs, 4.0, 1.0)
    else:
        fingerprints = generator.choice([0, 1, 255], (point_count, anchor_count)) * (
            generator.random((point_count, anchor_count)) < generator.random()
        )
        if form == "dense":
            fingerprints = generator.choice([1, 60, 120], (point_count, anchor_count))
        if form == "cosine":
            fingerprints = np.rint(
                255 * fingerprints / np.maximum(np.linalg.norm(fingerprints, axis=1, keepdims=True), 1)
            )
        encoding = InputEncoding(np.arange(256), 255.0 * (form == "cosine"))
        estimator = KernelRegression(points, encoding, fingerprints.astype(int), generator.choice([1e-4, 1e-2]))
    filter_settings = FilterSettings("adaptive" if uses_motion_prior else "kalman", 1.0, 1.0)
    if form == "poisson":
        max_entry = round(poisson.encode_fingerprints(poisson.MAX_INPUT))
        encoding = InputEncoding(poisson.compute_input_by_code())
        estimator = replace(
            estimator, encoding=encoding, fingerprints=fingerprints.clip(max=max_entry), is_poisson=True
        )
        filter_settings = replace(filter_settings, process_noise_m2_s=5.0, gate_variances=16.0, min_scans_to_reset=8)
    names = tuple(sorted((f"a{i}" for i in range(anchor_count)), key=encode_anchor_id))
    calibration = Calibration(extent_m / 10, extent_m / 20, 2.0, extent_m / 30, extent_m / 30)
    bounds_m = np.array([[0, 0, 0], [extent_m, extent_m, 0]])
    return Model("auto", names, (-1, 3), bounds_m, estimator, calibration, filter_settings, uses_motion_prior)
