"""The papers' estimators for scikit-learn: X is RSSI in dBm with NaN for a non-detection, and y is metres.

`to_model` converts the fitted parameters to the generator's types, so that a tag computes what `predict` does.
"""

import bisect
import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from radiofix_codegen.layouts.grid_search import MAX_REFERENCE_POINTS
from radiofix_codegen.model import filter_constants
from radiofix_codegen.model.anchor_ids import encode_anchor_id, normalise_anchor_name
from radiofix_codegen.model.model_types import (
    RSSI_DBM_BY_CODE,
    Array,
    Estimator,
    InputEncoding,
    KernelRegression,
    Layer,
    Model,
    Network,
    ReferencePoints,
    Trilateration,
)
from radiofix_node.tracker import MISSING_MARKERS

from ..errors import RadiofixError
from ..io.scans import Anchors, Scans
from ..site.boards import load_board
from ..tracking import float_estimators
from ..tracking.batch_tracking import locate
from ..tracking.float_estimators import MISSING_RSSI_DBM, PositionEstimates
from . import networks, ranging, regressor_calibration, size_budget
from . import reference_points as geometry
from .kernel_regression import EXCLUDED_SQUARED_DISTANCE
from .prototypes import Prototypes, optimise_prototypes, sample_prototypes, synthesize_scans
from .settings import Settings

log = logging.getLogger(__name__)
_STEPS_PER_DB = 2  # the resolution of an RSSI code, and so of the kernel's inputs
_ENCODING = InputEncoding(_STEPS_PER_DB * (RSSI_DBM_BY_CODE - MISSING_RSSI_DBM).clip(min=0))
_MAX_MEDIAN_RSSI_DBM = -10  # above it, the readings have been scaled or shifted
_MAX_TUNING_ROW_COUNT = 1500
_CANDIDATE_SPREAD_FRACTIONS = 2.0 ** np.arange(-5, 0.1, 0.5)  # of the inputs' total standard deviation
_MIN_SPREAD_DB = 0.1
_RBF_SPREAD_PER_CLUSTER_RADIUS = 2.0
_TCGRNN_STEPS_PER_EXTENT = 100  # the site's extent weighs as much as this many decibels, as in the TCGRNN paper
# The synthetic scans on which prototypes are optimised. The workload is scans times the full GRNN's table values.
_MAX_QUERY_COUNT = 20_000
_MAX_QUERIES_PER_SCAN = 20
_MAX_QUERY_WORKLOAD = 4 * 10**10
_TEST_SCAN_COUNT = 500  # other synthetic scans, on which the difference from `predict` is measured
_TEST_SEED = 1
_SHRINK_FACTOR = 0.9  # for prototypes whose table has outgrown the limit during their optimisation


def _mask_missing_markers(rssi_dbm: Array) -> Array:
    """Return `rssi_dbm` with NaN for the values by which data sets mark a non-detection, as a tag treats them."""
    is_marker: Array = np.isin(rssi_dbm, MISSING_MARKERS)
    return np.where(is_marker, np.nan, rssi_dbm)


class _Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """The scikit-learn interface, and the conversion to a model.

    The private methods see only `columns_` of X, and the columns of y in the order x, y, z.
    """

    _method: ClassVar[str]
    _size_parameter: ClassVar[str]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def _validate_settings(self) -> dict[str, Any]:
        """Return the parameters that are training settings. Raises RadiofixError for an invalid value."""
        options = {name: value for name, value in self.get_params().items() if name in Settings.model_fields}
        settings = Settings.parse_options(self._method, tuple(options), options)
        return {name: getattr(settings, name) for name in options}

    def _select_columns(self, rssi_dbm: Array) -> Array:
        """Return the indices of the anchors that were detected, since a tag's table has no others."""
        is_detected: Array = np.isfinite(rssi_dbm).any(axis=0)
        return np.flatnonzero(is_detected | ~is_detected.any())

    def _encode_inputs(self, rssi_dbm: Array) -> Array:
        imputed_dbm: Array = np.nan_to_num(rssi_dbm, nan=MISSING_RSSI_DBM)
        return (imputed_dbm - MISSING_RSSI_DBM).clip(min=0)

    def _fit_arrays(self, rssi_dbm: Array, targets: Array) -> None:
        raise NotImplementedError

    def _predict_arrays(self, rssi_dbm: Array) -> Array:
        raise NotImplementedError

    def _build_estimator(self, order: Array) -> Estimator:
        """Return the fitted parameters as an estimator whose anchors are the indices `order` into `columns_`."""
        raise NotImplementedError

    def _describe_settings(self) -> str:
        raise NotImplementedError

    def _build_anchors(self, names: tuple[str, ...]) -> Anchors | None:
        return None

    def _get_bounds_m(self) -> Array:
        return geometry.compute_bounds_m(geometry.pad_to_xyz(self.targets_))

    def _reduce(self, check_size: Callable[[Self], str], check_reduced_size: Callable[[Self], str]) -> Self:
        """Return a regressor that is small enough. Each check returns why its argument is too large, or ""."""
        if problem := check_size(self):
            raise RadiofixError(f"{problem}; fit it with a smaller value of {self._size_parameter}")
        return self

    def _store_and_fit(self, rssi_dbm: Array, targets: Array) -> Self:
        self.rssi_dbm_ = rssi_dbm
        self.targets_ = targets
        self._models: dict[tuple[Any, ...], Model] = {}
        self._fit_arrays(rssi_dbm, targets)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to `X` (scans x anchors) and `y` (scans, or scans x axes). Raises RadiofixError for a bad parameter."""
        self._validate_settings()
        axis_names = [str(name).lower() for name in getattr(y, "columns", ())]
        X, y = validate_data(
            self, X, y, multi_output=True, y_numeric=True, ensure_all_finite="allow-nan", dtype=np.float64
        )
        targets = np.asarray(y, float).reshape(len(X), -1)
        has_axis_names = axis_names and set(axis_names) <= set("xyz")
        self.axis_order_ = np.argsort(axis_names) if has_axis_names else np.arange(targets.shape[1])
        self.target_shape_ = y.shape[1:]
        masked_dbm = _mask_missing_markers(X)
        readings_dbm = masked_dbm[np.isfinite(masked_dbm)]
        self.is_rssi_ = bool(len(readings_dbm) and np.median(readings_dbm) <= _MAX_MEDIAN_RSSI_DBM)
        rssi_dbm = masked_dbm if self.is_rssi_ else X  # in scaled or other inputs, 100 is an ordinary value
        self.columns_ = self._select_columns(rssi_dbm)
        return self._store_and_fit(rssi_dbm[:, self.columns_], targets[:, self.axis_order_])

    def predict(self, X: Any) -> Array:
        """Return the estimate for each scan of `X`, with the columns that `y` had, and within the range of `y`."""
        check_is_fitted(self)
        rssi_dbm = validate_data(self, X, reset=False, ensure_all_finite="allow-nan", dtype=np.float64)
        if self.is_rssi_:
            rssi_dbm = _mask_missing_markers(rssi_dbm)
        predictions = self._predict_arrays(rssi_dbm[:, self.columns_])
        return predictions[:, np.argsort(self.axis_order_)].reshape(-1, *self.target_shape_)

    def to_model(
        self, anchors: Sequence[str] | None = None, max_bytes: int | None = None, board: str | Path | None = None
    ) -> Model:
        """Return a model with the fitted weights, for `locate`, `Tracker`, `export` and `save_model`.

        Its radius and filter are calibrated by cross-validating copies of the regressor. `anchors` names the columns
        of X, unless that was a DataFrame. A GRNN that exceeds `max_bytes` or the RAM of `board` is reduced to
        prototypes, with a warning. Raises RadiofixError if a network exceeds them, if the regressor is not fitted, if
        X was not RSSI in dBm or y not positions, or if the names are not one for each column.
        """
        self._check_convertible()
        columns = getattr(self, "feature_names_in_", range(self.n_features_in_)) if anchors is None else anchors
        names = tuple(normalise_anchor_name(str(column)) for column in columns)
        if not len(names) == len(set(names)) == self.n_features_in_:
            raise RadiofixError(
                f"anchors must have a distinct name for each of the {self.n_features_in_} columns of X, "
                f"and has {len(names)} names of which {len(set(names))} are distinct"
            )
        if max_bytes is not None:
            size_budget.resolve_max_bytes(max_bytes)
        key = names, max_bytes, board
        if key not in self._models:
            with threadpool_limits(1):  # as in `train`
                self._models[key] = self._build_model(tuple(names[index] for index in self.columns_), max_bytes, board)
        return self._models[key]

    def _check_convertible(self) -> None:
        if not hasattr(self, "rssi_dbm_"):
            raise RadiofixError(f"fit this {type(self).__name__} first")
        if self.target_shape_ not in ((2,), (3,)):
            shape = (len(self.targets_), *self.target_shape_)
            raise RadiofixError(f"a model needs positions: y must have two or three columns, not shape {shape}")
        readings = self.rssi_dbm_[np.isfinite(self.rssi_dbm_)]
        if len(readings) and (readings.max() > 0 or np.median(readings) > _MAX_MEDIAN_RSSI_DBM):
            raise RadiofixError(
                f"a tag measures RSSI in dBm, and X was from {readings.min():.4g} to {readings.max():.4g}; "
                "fit to unscaled readings of at most 0 dBm, with NaN for a non-detection"
            )

    def _build_model(self, names: tuple[str, ...], max_bytes: int | None, board: str | Path | None) -> Model:
        survey = Scans(names, self.rssi_dbm_.astype(np.float32), geometry.pad_to_xyz(self.targets_))
        data = regressor_calibration.prepare_data(self._method, survey, self._build_anchors(names))
        order = np.array([names.index(name) for name in data.anchor_names])
        board_definition = load_board(board) if board else None

        def create_size_check(limit_bytes: int | None) -> Callable[[Self], str]:
            def check_size(regressor: Self) -> str:
                estimator = regressor._build_estimator(order)
                bounds_m = regressor._get_bounds_m()
                draft = size_budget.generate_draft(data, estimator, bounds_m, uses_motion_prior=False)
                excess = size_budget.describe_excess(draft, limit_bytes, board_definition)
                return excess and f"this {type(self).__name__} {excess}"

            return check_size if limit_bytes or board else lambda _: ""

        # A reduced model gets the default size of `train`, which leaves RAM for the user's program.
        final = self._reduce(
            create_size_check(max_bytes), create_size_check(max_bytes or size_budget.DEFAULT_MAX_BYTES)
        )

        def estimate_fold(rssi_dbm: Array, positions: ReferencePoints, held_out_dbm: Array) -> PositionEstimates:
            targets = positions.xyz_m[:, : self.targets_.shape[1]]
            fold = final._copy_with_fitted_settings()
            fold._store_and_fit(rssi_dbm[:, np.argsort(order)].astype(float), targets)
            return float_estimators.estimate_positions(fold._build_estimator(order), held_out_dbm, fold._get_bounds_m())

        estimator = final._build_estimator(order)
        model = regressor_calibration.calibrate_estimator(
            self._method, survey, data, estimator, final._get_bounds_m(), estimate_fold, final._describe_settings()
        )
        if final is not self:
            self._warn_about_reduction(model, names, final)
        return model

    def _copy_with_fitted_settings(self) -> Self:
        """Return a copy to fit to other scans, which keeps the spread that this one chose."""
        regressor = copy.copy(self)
        if hasattr(self, "spread_db_"):
            regressor.spread_db = self.spread_db_
        return regressor

    def _warn_about_reduction(self, model: Model, names: tuple[str, ...], reduced: Self) -> None:
        """Log the distance between `predict` and the kernel of `model`, on synthetic scans."""
        rssi_dbm = synthesize_scans(self.rssi_dbm_, self.targets_, _TEST_SCAN_COUNT, _TEST_SEED)
        fixes_m = locate(model, Scans(names, rssi_dbm.astype(np.float32)))[["x", "y"]].to_numpy()
        differences_m = geometry.compute_horizontal_distances_m(fixes_m, self._predict_arrays(rssi_dbm))
        log.warning(
            "This %s is too large, so it was reduced to %d prototypes. On mixtures of its training scans, the tag "
            "differs from predict by %.2f m on average and %.2f m at most. Set prototypes=%d to score what will run",
            type(self).__name__,
            reduced.prototypes,
            np.nanmean(differences_m),
            np.nanmax(differences_m),
            reduced.prototypes,
        )


class GRNN(_Regressor):
    """General regression neural network: the training positions' mean, weighted by a Gaussian kernel on the scans.

    If `spread_db` is None, it is chosen by leave-one-position-out cross-validation. `prototypes` limits the rows of
    the tag's table: with more scans, `fit` replaces them by that many prototypes that reproduce their predictions.
    """

    _method = "grnn"
    _size_parameter = "prototypes"

    def __init__(self, spread_db: float | None = None, prototypes: int | None = None) -> None:
        self.spread_db = spread_db
        self.prototypes = prototypes

    def _fit_arrays(self, rssi_dbm: Array, targets: Array) -> None:
        inputs = self._encode_inputs(rssi_dbm)
        self.spread_db_ = self.spread_db or _select_spread_db(inputs, targets)
        self.prototypes_ = Prototypes(inputs, targets, self.spread_db_)
        if self.prototypes and self.prototypes < len(inputs):
            query_count = min(_MAX_QUERY_COUNT, _MAX_QUERIES_PER_SCAN * len(inputs), _MAX_QUERY_WORKLOAD // inputs.size)
            queries = self._encode_inputs(synthesize_scans(rssi_dbm, targets, query_count, seed=0))
            prototypes = optimise_prototypes(self.prototypes_, int(self.prototypes), queries)
            self.prototypes_ = replace(prototypes, inputs=_round_to_steps(prototypes.inputs))

    def _predict_arrays(self, rssi_dbm: Array) -> Array:
        return self.prototypes_.predict(self._encode_inputs(rssi_dbm))

    def _get_encoding(self, order: Array) -> tuple[InputEncoding, Array]:
        """Return the kernel's input encoding, and the index of each of its inputs among the prototypes' inputs."""
        return _ENCODING, order

    def _build_estimator(self, order: Array) -> Estimator:
        encoding, input_order = self._get_encoding(order)
        prototypes = self.prototypes_
        points = ReferencePoints(geometry.pad_to_xyz(prototypes.targets), np.zeros(len(prototypes.targets), int))
        fingerprints = np.rint(_STEPS_PER_DB * prototypes.inputs[:, input_order]).astype(np.uint8)
        gamma = 0.5 / (_STEPS_PER_DB * prototypes.spread_db) ** 2
        return KernelRegression(points, encoding, fingerprints, gamma, cutoff_bits=filter_constants.MAX_CUTOFF_BITS)

    def _describe_settings(self) -> str:
        noun = "scans" if len(self.prototypes_.inputs) == len(self.targets_) else "prototypes"
        return f"a spread of {self.spread_db_:.3g} dB over {len(self.prototypes_.inputs):,} {noun}"

    def _reduce(self, check_size: Callable[[Self], str], check_reduced_size: Callable[[Self], str]) -> Self:
        row_count = len(self.prototypes_.inputs)
        if row_count <= MAX_REFERENCE_POINTS and not check_size(self):
            return self

        def check_sample_size(count: int) -> str:
            draft = copy.copy(self)
            draft.prototypes_ = sample_prototypes(self.prototypes_, count)
            return check_reduced_size(draft)

        counts = range(1, min(row_count, MAX_REFERENCE_POINTS))
        count = bisect.bisect(counts, False, key=lambda count: bool(check_sample_size(count)))
        while count:
            reduced = self._copy_with_fitted_settings()
            reduced.prototypes = count
            if not check_reduced_size(reduced._store_and_fit(self.rssi_dbm_, self.targets_)):
                return reduced
            count = int(count * _SHRINK_FACTOR)
        raise RadiofixError(f"even with one prototype, {check_sample_size(1) or 'this GRNN is too large'}")


def _round_to_steps(inputs_db: Array) -> Array:
    return np.asarray(np.rint(_STEPS_PER_DB * inputs_db) / _STEPS_PER_DB)


def _select_spread_db(inputs: Array, targets: Array) -> float:
    """Return the GRNN's spread with the lowest mean error when each position is predicted from the others."""
    rows = slice(None, None, len(targets) // _MAX_TUNING_ROW_COUNT + 1)
    _, position_index = np.unique(targets, axis=0, return_inverse=True)
    samples = Prototypes(inputs, targets, _MIN_SPREAD_DB)
    squared_distances = samples.compute_squared_distances(inputs[rows])
    squared_distances += EXCLUDED_SQUARED_DISTANCE * (position_index[rows, None] == position_index)

    def compute_mean_error(spread_db: float) -> float:
        predictions = replace(samples, spread_db=spread_db).predict_from_distances(squared_distances)
        errors: Array = np.linalg.norm(predictions - targets[rows], axis=1)
        return float(errors.mean())

    total_std_db = float(np.sqrt(inputs.var(axis=0).sum()))
    candidates_db: list[float] = (_CANDIDATE_SPREAD_FRACTIONS * total_std_db).clip(min=_MIN_SPREAD_DB).tolist()
    return min(candidates_db, key=compute_mean_error)


class TCGRNN(GRNN):
    """A GRNN on the four strongest readings, their trilateration and their anchors' centroid.

    `anchors_m` has the x and y of each column's anchor (anchors x 2). Without it, this is a plain GRNN.
    """

    _method = "tcgrnn"

    def __init__(self, anchors_m: Any = None, spread_db: float | None = None, prototypes: int | None = None) -> None:
        self.anchors_m = anchors_m
        self.spread_db = spread_db
        self.prototypes = prototypes

    def _select_columns(self, rssi_dbm: Array) -> Array:
        """Also sort named columns as a tag does, since the inputs list the strongest readings in anchor order."""
        columns = super()._select_columns(rssi_dbm)
        if self.anchors_m is None:
            return columns
        shape = np.shape(self.anchors_m)
        if shape != (rssi_dbm.shape[1], 2) or len(columns) < ranging.MIN_ANCHOR_COUNT or len(self.axis_order_) < 2:
            raise RadiofixError(
                "anchors_m needs an x and a y for each of three or more columns, and y needs positions; the shapes "
                f"are anchors_m {shape}, X {rssi_dbm.shape} and y {(len(rssi_dbm), *self.target_shape_)}"
            )
        names = getattr(self, "feature_names_in_", range(rssi_dbm.shape[1]))
        return np.array(sorted(columns, key=lambda column: encode_anchor_id(str(names[column]))))

    def _build_anchors(self, names: tuple[str, ...]) -> Anchors | None:
        trilateration = self.encoding_.trilateration
        return Anchors(names, trilateration.anchors_m) if trilateration else None

    def _fit_arrays(self, rssi_dbm: Array, targets: Array) -> None:
        self.encoding_ = _ENCODING
        if self.anchors_m is not None:
            anchors_m = np.asarray(self.anchors_m, float)[self.columns_]
            distances_m = ranging.fit_distance_table_m(targets[:, :2], rssi_dbm, anchors_m)
            self.bounds_m_ = geometry.compute_bounds_m(geometry.pad_to_xyz(targets[:, :3]))
            self.bounds_m_[:, :2] = geometry.compute_bounds_m(np.r_[anchors_m, targets[:, :2]])
            extent_m = float(np.ptp(self.bounds_m_, axis=0).max())
            self.encoding_ = replace(
                _ENCODING,
                trilateration=Trilateration(anchors_m, np.zeros(len(anchors_m), int), distances_m),
                position_step_m=extent_m / _TCGRNN_STEPS_PER_EXTENT / _STEPS_PER_DB,
            )
        super()._fit_arrays(rssi_dbm, targets)

    def _encode_inputs(self, rssi_dbm: Array) -> Array:
        if not self.encoding_.trilateration:
            return super()._encode_inputs(rssi_dbm)
        steps = float_estimators.encode_inputs(self.encoding_, rssi_dbm, self.bounds_m_)
        return _round_to_steps(steps.astype(float) / _STEPS_PER_DB)

    def _get_bounds_m(self) -> Array:
        return self.bounds_m_ if self.encoding_.trilateration else super()._get_bounds_m()

    def _get_encoding(self, order: Array) -> tuple[InputEncoding, Array]:
        if not self.encoding_.trilateration:
            return super()._get_encoding(order)
        if (np.diff(order) < 0).any():
            raise RadiofixError(
                "a TCGRNN's inputs depend on the order of its anchors, which a tag sorts by name; "
                "fit it to a DataFrame whose columns have these names"
            )
        return self.encoding_, np.arange(self.prototypes_.inputs.shape[1])


class _NetworkRegressor(_Regressor):
    """A regressor whose `_fit_arrays` sets `layers_`."""

    def _predict_arrays(self, rssi_dbm: Array) -> Array:
        outputs = float_estimators.run_layers(self.layers_, self._encode_inputs(rssi_dbm))
        return np.asarray(np.clip(outputs, self.targets_.min(axis=0), self.targets_.max(axis=0)))

    def _build_estimator(self, order: Array) -> Estimator:
        first, *hidden_layers, last = self.layers_
        first = replace(first, weights=first.weights[order] / _STEPS_PER_DB, gamma=first.gamma / _STEPS_PER_DB**2)
        padding = networks.POSITION_OUTPUT_COUNT + 1 - len(last.bias)  # z if y has none, and the one floor's score
        bias_m = last.bias - self.targets_.min(axis=0)
        last = Layer(np.pad(last.weights, ((0, 0), (0, padding))), np.pad(bias_m, (0, padding)))
        return Network(_ENCODING, (first, *hidden_layers, last))


class RBFN(_NetworkRegressor):
    """Radial basis function network: Gaussian units at `centres` k-means centres, and a ridge regression output."""

    _method = "rbfn"
    _size_parameter = "centres"

    def __init__(self, centres: int = 64, spread_db: float | None = None, seed: int = 0) -> None:
        self.centres = centres
        self.spread_db = spread_db
        self.seed = seed

    def _fit_arrays(self, rssi_dbm: Array, targets: Array) -> None:
        inputs = self._encode_inputs(rssi_dbm)
        centres, cluster_radius_db = networks.fit_rbf_centres(inputs, self.centres, self.seed)
        self.spread_db_ = self.spread_db or max(_RBF_SPREAD_PER_CLUSTER_RADIUS * cluster_radius_db, _MIN_SPREAD_DB)
        self.layers_ = networks.fit_rbf_layers(inputs, targets, centres, self.spread_db_)

    def _describe_settings(self) -> str:
        return f"{len(self.layers_[0].bias)} centres with a spread of {self.spread_db_:.3g} dB"


class MLP(_NetworkRegressor):
    """Multilayer perceptron with ReLU activations. `layers` has the width of each hidden layer."""

    _method = "mlp"
    _size_parameter = "layers"

    def __init__(self, layers: tuple[int, ...] = (32, 32), seed: int = 0) -> None:
        self.layers = layers
        self.seed = seed

    def _fit_arrays(self, rssi_dbm: Array, targets: Array) -> None:
        target_scales = np.full(targets.shape[1], networks.compute_position_scale_m(targets))
        hidden_widths = self._validate_settings()["layers"]
        inputs = self._encode_inputs(rssi_dbm)
        self.layers_ = networks.fit_mlp_layers(inputs, targets, target_scales, hidden_widths, self.seed)

    def _describe_settings(self) -> str:
        return f"layers of {', '.join(str(len(layer.bias)) for layer in self.layers_[:-1])} units"
