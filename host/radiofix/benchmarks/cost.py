"""Counts the instructions of a model's kernel on a set of scans, and those of the baselines on the model's survey."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from radiofix_codegen.generate import Program, generate_program
from radiofix_codegen.model.model_types import Array, KernelRegression, Model, RadioMap, SurveySummary
from radiofix_codegen.mpy import compile_mpy
from radiofix_codegen.runners import c_header, micropython, rv32, xtensa
from radiofix_codegen.runners.batch import Batch
from radiofix_node.positioning.kernel_runner import RESET_ELAPSED_MS

from ..errors import RadiofixError
from ..evaluation.accuracy import evaluate
from ..io.scans import Scans
from ..provisioning.c_header_file import build_c_header
from ..site.boards import Board, load_board
from ..site.memory_budget import compute_ram_bytes
from ..tracking.batch_tracking import build_batch
from ..tracking.float_estimators import MISSING_RSSI_DBM, compute_squared_distances
from . import emlearn_peer

log = logging.getLogger(__name__)
_EMULATORS = {"rv32imc": rv32.run_batch, "xtensawin": xtensa.run_batch}
# Limits that keep the emulation to a few seconds.
_MAX_KERNEL_WORKLOAD = 6_000_000  # scans times table bytes
_MIN_KERNEL_SCANS = 100
_MAX_PEER_WORKLOAD = 2_500_000  # scans times table values
_MIN_PEER_SCANS = 3
_MAX_PEER_SCANS = 200
_MAX_SCORED_SCANS = 5000
_SEGMENT_COUNT = 10


def _sample_segments(batch: Batch, max_scan_count: int) -> Batch:
    """Return evenly spaced segments of consecutive scans, so that the filter tracks within each."""
    if len(batch) <= max_scan_count:
        return batch
    segment_length = max_scan_count // _SEGMENT_COUNT
    starts = np.linspace(0, len(batch) - segment_length, _SEGMENT_COUNT).astype(int)
    rows = (starts[:, None] + np.arange(segment_length)).ravel()
    is_consecutive = np.diff(rows, prepend=-2) == 1
    return Batch(batch.rssi_codes[rows], np.where(is_consecutive, batch.elapsed_ms[rows], RESET_ELAPSED_MS))


def sample_batch(model: Model, program: Program, scans: Scans, filtered: bool) -> Batch:
    """Return as many of `scans` as `program` is emulated on in a few seconds."""
    _, batch = build_batch(model, scans, filtered)
    return _sample_segments(batch, max(_MAX_KERNEL_WORKLOAD // len(program.table), _MIN_KERNEL_SCANS))


def check_emulator(board: Board) -> None:
    """Raise RadiofixError unless radiofix has an emulator for the chip of `board`."""
    if board.march not in _EMULATORS:
        marches = " and ".join(_EMULATORS)
        raise RadiofixError(f"instructions are counted only for {marches}, and {board.name} is {board.march}")


def count_instructions(program: Program, batch: Batch, board: Board) -> list[int]:
    """Return the emulated instructions of each fix on a `board` that passes `check_emulator`."""
    counts: list[int] = []
    _EMULATORS[board.march](program, batch, counts)
    return counts


def benchmark_model(model: Model, scans: Scans, board: str, filtered: bool = True) -> dict[str, Any]:
    """Return the metrics that `radiofix bench` prints. One that cannot be measured here is None or absent.

    Instruction counts are emulated, and are not cycles. Raises RadiofixError if the board's chip has no emulator.
    """
    board_definition = load_board(board)
    program = generate_program(model)
    check_emulator(board_definition)
    kernel = compile_mpy(program.source, board_definition.march)
    batch = sample_batch(model, program, scans, filtered)
    counts = count_instructions(program, batch, board_definition)
    estimator = model.estimator
    metrics = {
        "basis": "instructions counted under emulation, not cycles",
        "board": board,
        "layout": program.layout,
        "rows": len(estimator.reference_points.floor) if isinstance(estimator, RadioMap | KernelRegression) else 0,
        "anchors": len(model.anchors),
        "table_bytes": len(program.table),
        "code_bytes": len(kernel),
        "ram_bytes": compute_ram_bytes(program, kernel),
        "scans_counted": len(counts),
        "instructions_per_fix": round(float(np.mean(counts))),
        "worst_instructions": max(counts),
        "mean_m": None if scans.xyz_m is None else evaluate(model, scans, filtered)["mean_m"],
        "peer_instructions_per_fix": None,
    }
    metrics |= _benchmark_c_header(model, batch)
    if not model.survey:
        log.warning("No peer: the model holds no survey with positions")
        return metrics
    return metrics | _benchmark_peers(model.survey, scans, program, batch)


def _benchmark_c_header(model: Model, batch: Batch) -> dict[str, int]:
    """Measure the model's C header as RV32 code, like the peer, from the first reading to the fix and its room."""
    try:
        image = c_header.compile_header(build_c_header(model))
    except RadiofixError as error:
        log.warning("No count for the C header: %s", error)
        return {}
    counts: list[int] = []
    c_header.run_batch(image, batch, counts)
    return {
        "c_instructions_per_fix": round(float(np.mean(counts))),
        "c_flash_bytes": len(image),
        "c_ram_bytes": c_header.get_tracker_bytes(image),
    }


def _round_rssi(rssi_dbm: Array) -> Array:
    """Round to whole dB, with MISSING_RSSI_DBM for a non-detection, since emlearn takes integers."""
    return np.asarray(np.rint(np.nan_to_num(rssi_dbm.astype(np.float32), nan=MISSING_RSSI_DBM)))


def _compute_knn_error_m(fingerprints_dbm: Array, points_m: Array, scans_dbm: Array, true_m: Array) -> float:
    """Return the mean horizontal error of unweighted kNN with the peer's k, on a sample of the scans."""
    rows = slice(None, None, len(scans_dbm) // _MAX_SCORED_SCANS + 1)
    distances = compute_squared_distances(scans_dbm[rows] - MISSING_RSSI_DBM, fingerprints_dbm - MISSING_RSSI_DBM)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, : emlearn_peer.NEIGHBOUR_COUNT]
    errors_m: Array = points_m[nearest].mean(axis=1) - true_m[rows]
    return float(np.linalg.norm(errors_m[:, :2], axis=1).mean())


def _benchmark_peers(survey: SurveySummary, scans: Scans, program: Program, batch: Batch) -> dict[str, Any]:
    """Measure emlearn's kNN, and time a floating-point GRNN beside the kernel, on the survey's mean fingerprints."""
    fingerprints_dbm = _round_rssi(survey.compute_imputed_rssi_dbm(MISSING_RSSI_DBM))
    points_m = survey.reference_points.xyz_m
    scans_dbm = _round_rssi(scans.get_rssi_dbm(survey.anchors))
    sample_size = min(max(_MAX_PEER_WORKLOAD // fingerprints_dbm.size, _MIN_PEER_SCANS), _MAX_PEER_SCANS)
    sample_dbm = scans_dbm[np.linspace(0, len(scans) - 1, sample_size).astype(int)]
    metrics: dict[str, Any] = {
        "peer_rows": len(fingerprints_dbm),
        "peer_table_bytes": 2 * fingerprints_dbm.size + 2 * len(fingerprints_dbm),  # 16-bit values and labels
    }
    if scans.xyz_m is not None:
        metrics["peer_mean_m"] = round(_compute_knn_error_m(fingerprints_dbm, points_m, scans_dbm, scans.xyz_m), 4)
    try:
        counts, _ = emlearn_peer.count_instructions(fingerprints_dbm, sample_dbm)
        metrics["peer_instructions_per_fix"] = round(float(np.mean(counts)))
    except RadiofixError as error:
        log.warning("No count for the peer: %s", error)
    if micropython.find_or_install_interpreter():
        files = micropython.build_replay_files(program, batch)
        files["peer.json"] = json.dumps([fingerprints_dbm.tolist(), points_m.tolist(), sample_dbm.tolist()]).encode()
        script = Path(__file__).with_name("desktop_timing.py")
        kernel_us, baseline_us = json.loads(micropython.run_script(script, files, "times", "-X", "heapsize=512M"))
        metrics["desktop_us_per_fix"] = round(kernel_us / len(batch), 1)
        metrics["float_desktop_us_per_fix"] = round(baseline_us / sample_size)
    return metrics
