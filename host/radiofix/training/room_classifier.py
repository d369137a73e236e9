"""Trains a room classifier from scans that have room names and no positions, by distilling an ensemble."""

import logging
import warnings
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.utils import gen_batches

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_codegen.model.model_types import Array, Calibration, InputEncoding, Layer, Model, Network, Room

from ..errors import RadiofixError, format_names
from ..io.readers.floors import MAX_FLOORS
from ..io.scans import Anchors, Scans
from ..tracking import float_estimators
from . import calibration, networks, size_budget
from .anchor_history import reconcile_scans
from .cosine_map import VECTOR_LENGTH
from .data import compute_group_means, sample_evenly

log = logging.getLogger(__name__)
_MAX_SCAN_COUNT = 5000
_MIN_SCANS_PER_ROOM = 3
_MAX_SVM_SCAN_COUNT = 2500  # its training time is quadratic
_MIN_SVM_SCANS_PER_ROOM = 50
_SVM_BATCH_SIZE = 2000  # bounds the memory of the kernel matrix
# A room's prior is its scan count to this power: a larger room tends to get more scans, but so does a longer stay.
_PRIOR_EXPONENT = 0.5

# Squaring stresses the strong anchors, and normalising removes most of a device's gain.
_NORMALISED_ENCODING = InputEncoding(networks.INPUT_ENCODING.value_by_code**2, VECTOR_LENGTH)
_MIN_NORMALISED_ANCHOR_COUNT = 17  # with fewer, the scan's magnitude is informative too

_AUGMENTED_SCAN_COUNT = 16_000
_AUGMENTATION_NOISE_FRACTION = 0.7  # of the readings' standard deviation within a room
_AUGMENTATION_GAIN_STD_DB = 2.5
_MAX_AUGMENTATION_DROPOUT = 0.12
_DISTILLATION_STEP_COUNT = 4000
_PROBABILITY_SCALE = 0.25  # about the standard deviation of a room's probability

# The width of the first hidden layer, and the sizes from which it is chosen.
_MIN_WIDTH = 12
_MAX_WIDTH = 48
_KERNEL_BYTES = 6500
_WEIGHT_BYTES = 2
_ANCHOR_OVERHEAD_BYTES = 20

# A room classifier has no position, so these values are placeholders.
_NO_BOUNDS_M = np.zeros((2, 3))
_NO_CALIBRATION = Calibration(error_m=1.0, bandwidth_m=1.0, radius_scale=1.0, map_std_m=0.0, stationary_std_m=0.0)


def _encode_inputs(encoding: InputEncoding, rssi_dbm: Array) -> Array:
    return float_estimators.encode_inputs(encoding, rssi_dbm, _NO_BOUNDS_M).astype(np.float64)


def _augment_scans(rssi_dbm: Array, room_index: Array, rng: np.random.Generator) -> Array:
    """Return the scans, followed by copies with added noise, a gain offset and anchor dropout."""
    source_rows = np.resize(rng.permutation(len(room_index)), _AUGMENTED_SCAN_COUNT)
    within_room_std_db = np.nanstd(rssi_dbm - compute_group_means(room_index, rssi_dbm)[room_index])
    shape = len(source_rows), rssi_dbm.shape[1]
    augmented_dbm = rssi_dbm[source_rows] + rng.normal(0, _AUGMENTATION_NOISE_FRACTION * within_room_std_db, shape)
    augmented_dbm += rng.normal(0, _AUGMENTATION_GAIN_STD_DB, (len(source_rows), 1))
    is_dropped = rng.random(shape) < rng.uniform(0, _MAX_AUGMENTATION_DROPOUT, (len(source_rows), 1))
    augmented_dbm[is_dropped] = np.nan
    return np.r_[rssi_dbm, augmented_dbm]


def _predict_with_ensemble(inputs: Array, room_index: Array, queries: Array) -> Array:
    """Return queries x rooms: the mean probability by extra trees, logistic regression and an SVM, fitted to `inputs`.

    Their errors differ, and none of them would fit on a tag.
    """
    means = inputs.mean(axis=0)
    scale = max(float(np.sqrt(inputs.var(axis=0).sum())), 1.0)
    inputs = (inputs - means) / scale
    queries = (queries - means) / scale
    trees = ExtraTreesClassifier(100, min_samples_leaf=2, random_state=0).fit(inputs, room_index)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # an approximate fit is enough
        linear = LogisticRegression(alpha=0.1, max_iter=200).fit(inputs, room_index)
    svm_rows = sample_evenly(room_index, max(_MAX_SVM_SCAN_COUNT // (room_index.max() + 1), _MIN_SVM_SCANS_PER_ROOM))
    # A callable kernel uses BLAS, which is much faster than libsvm's own for many anchors.
    svm = SVC(C=1.5, kernel=partial(rbf_kernel, gamma=0.6)).fit(inputs[svm_rows], room_index[svm_rows])
    batches = gen_batches(len(queries), _SVM_BATCH_SIZE)
    margins = np.concatenate([svm.decision_function(queries[batch]) for batch in batches])
    logits = np.c_[-margins, margins] if margins.ndim == 1 else 2 * margins
    return np.asarray((trees.predict_proba(queries) + linear.predict_proba(queries) + softmax(logits, axis=1)) / 3)


def _compute_room_probabilities(rssi_dbm: Array, room_index: Array, scan_counts: Array) -> Array:
    """Return scans x rooms: the ensemble's probabilities. With many anchors it uses both encodings, and a prior.

    `room_index` labels the first scans of `rssi_dbm`. They are a sample of a survey with `scan_counts` in each room.
    """

    def predict_probabilities(encoding: InputEncoding) -> Array:
        inputs = _encode_inputs(encoding, rssi_dbm)
        return _predict_with_ensemble(inputs[: len(room_index)], room_index, inputs)

    probabilities = predict_probabilities(networks.INPUT_ENCODING)
    if rssi_dbm.shape[1] < _MIN_NORMALISED_ANCHOR_COUNT:
        return probabilities
    probabilities += predict_probabilities(_NORMALISED_ENCODING)
    probabilities *= scan_counts**_PRIOR_EXPONENT / np.bincount(room_index)
    return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


def _distil_network(rssi_dbm: Array, probabilities: Array, width: int) -> Network:
    """Return a network that regresses `probabilities`. Its position outputs are zero, and its floors are the rooms."""
    encoding = _NORMALISED_ENCODING if rssi_dbm.shape[1] >= _MIN_NORMALISED_ANCHOR_COUNT else networks.INPUT_ENCODING
    inputs = _encode_inputs(encoding, rssi_dbm)
    room_count = probabilities.shape[1]
    hidden_widths = width, width // 2 + room_count // 2
    target_scales = np.full(room_count, _PROBABILITY_SCALE)
    *hidden_layers, output_layer = networks.fit_mlp_layers(
        inputs, probabilities, target_scales, hidden_widths, seed=0, step_count=_DISTILLATION_STEP_COUNT
    )
    padding = networks.POSITION_OUTPUT_COUNT, 0
    output_layer = Layer(np.pad(output_layer.weights, ((0, 0), padding)), np.pad(output_layer.bias, padding))
    return Network(encoding, (*hidden_layers, output_layer))


def _check_room_counts(room_names: Array, room_index: Array) -> None:
    if not 2 <= len(room_names) <= MAX_FLOORS:
        raise RadiofixError(
            f"a room classifier needs scans from 2 to {MAX_FLOORS} rooms, and the survey has {len(room_names)}"
        )
    if rare_names := list(room_names[np.bincount(room_index) < _MIN_SCANS_PER_ROOM]):
        raise RadiofixError(
            f"room {format_names(rare_names)} has fewer than {_MIN_SCANS_PER_ROOM} scans; check its spelling"
        )


def _select_anchors(survey: Scans, room_index: Array, input_layer_bytes: int) -> tuple[str, ...]:
    """Return the anchors whose mean RSSI varies most between rooms, as many as allow twice the minimum width."""
    inputs_db = _encode_inputs(networks.INPUT_ENCODING, survey.rssi_dbm)
    between_room_std_db = compute_group_means(room_index, inputs_db).std(axis=0)
    ranks = np.argsort(-between_room_std_db).argsort()
    max_count = input_layer_bytes // (2 * _MIN_WIDTH * _WEIGHT_BYTES + _ANCHOR_OVERHEAD_BYTES)
    is_selected = (between_room_std_db > 0) & (ranks < max_count)
    if not is_selected.any():
        raise RadiofixError("the rooms' readings do not differ, or --max-bytes is too small for a room classifier")
    return tuple(sorted(compress(survey.anchors, is_selected), key=encode_anchor_id))


def train_room_classifier(survey: Scans, anchors: Anchors | None, max_bytes: int, seed: int) -> Model:
    """Fit a classifier of at most `max_bytes` to the survey's room names. `seed` draws the augmented scans.

    Raises RadiofixError if there are too few or too many rooms, a room has too few scans, or `max_bytes` is too small.
    """
    survey = reconcile_scans(survey, anchors)
    assert survey.room is not None
    is_usable = (survey.room != "") & np.isfinite(survey.rssi_dbm).any(axis=1)
    survey = survey.select_rows(np.flatnonzero(is_usable))
    room_index, room_names = pd.factorize(survey.room, sort=True)
    _check_room_counts(room_names, room_index)
    room_count = len(room_names)

    later_layer_inputs = _MAX_WIDTH + room_count + networks.POSITION_OUTPUT_COUNT
    later_layers_bytes = _WEIGHT_BYTES * later_layer_inputs * (_MAX_WIDTH + room_count) // 2
    input_layer_bytes = max_bytes - _KERNEL_BYTES - min(later_layers_bytes, max_bytes // 4)
    anchor_names = _select_anchors(survey, room_index, input_layer_bytes)
    max_width = (input_layer_bytes // len(anchor_names) - _ANCHOR_OVERHEAD_BYTES) // _WEIGHT_BYTES
    width = min(max(max_width, _MIN_WIDTH), _MAX_WIDTH)

    log.info("Fitting %d rooms and %d anchors", room_count, len(anchor_names))
    rows = sample_evenly(room_index, _MAX_SCAN_COUNT // room_count)
    rssi_dbm = survey.get_rssi_dbm(anchor_names)[rows]
    augmented_dbm = _augment_scans(rssi_dbm, room_index[rows], np.random.default_rng(seed))
    probabilities = _compute_room_probabilities(augmented_dbm, room_index[rows], np.bincount(room_index))

    scan_floors = pd.Series(np.zeros(len(survey), int) if survey.floor is None else survey.floor)
    room_floors = scan_floors.groupby(room_index).agg(lambda floors: floors.mode()[0])
    non_empty_dbm = rssi_dbm[np.isfinite(rssi_dbm).any(axis=1)]
    anchor_records = anchors.to_records() if anchors else ()
    model = Model(
        "auto",
        anchor_names,
        tuple(range(room_count)),
        _NO_BOUNDS_M.copy(),
        _distil_network(augmented_dbm, probabilities, width),
        calibration.replace_strongest_rssi_range(_NO_CALIBRATION, non_empty_dbm, is_radio_map=False),
        anchor_positions=tuple(anchor for anchor in anchor_records if anchor.name in anchor_names),
        rooms=tuple(Room(name, int(floor)) for name, floor in zip(room_names, room_floors, strict=True)),
        floor_names=survey.floor_names,
        settings=f"a network of {width} units for {room_count} rooms",
        scan_hashes=survey.sample_hashes(anchor_names),
        simulated=survey.simulated,
    )
    size_budget.check_size(size_budget.compute_bundle_bytes(generate_program(model)), max_bytes)
    return model
