"""Predicts RSSI between reference points: a path-loss model, and a Gaussian process for its residuals (shadowing)."""

from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import least_squares, minimize
from scipy.spatial.distance import cdist

from radiofix_codegen.model.model_types import Array, ReferencePoints, Room, Structure

from ..site.obstacles import Obstacles, compute_floor_losses_db, compute_squared_heights_m2
from . import reference_points as geometry

# The path-loss exponent, the loss per floor in dB and the loss per wall in dB: mean and deviation across sites.
TYPICAL_LOSSES = np.array([2.0, 12.0, 2.0])
LOSS_DEVIATIONS = np.array([0.7, 6.0, 2.0])
_ANCHOR_GAIN_STD_DB = 5.0
_SHADOWING_STD_DB = 5.0
_MAX_SCALED_DISTANCE = 50  # in length scales; the correlation beyond it would underflow

_MIN_POSITION_FIT_POINT_COUNT = 4  # one more than the unknowns: x, y and the RSSI at 1 m
_POSITION_FIT_ITERATION_COUNT = 2
_MAX_POSITION_FIT_EVALUATIONS = 30
_POSITION_PRIOR_WEIGHT = 2
_START_OFFSET_M = 0.1  # the gradient of a reference point's residual is zero at that point

_MAX_TUNING_POINT_COUNT = 250  # each evaluation of the marginal likelihood takes cubic time
_MAX_TUNING_ITERATION_COUNT = 25
_INITIAL_LOCAL_VARIANCE_DB2 = 3
_INITIAL_NUGGET_VARIANCE_DB2 = 3
_INITIAL_READING_VARIANCE_DB2 = 5
_INITIAL_BEARING_VARIANCE_DB2 = 3
_LOG_PARAMETER_RANGE = (-5, 4)  # natural logarithms, relative to the initial values
_LOG_PARAMETER_PRIOR_VARIANCE = 4  # a weak prior, which matters only with a handful of reference points

# Shadowing by bearing is a Fourier series with the spectrum of a Matérn 3/2 process.
_BEARING_LENGTH_SCALE_RAD = 0.75
_BEARING_HARMONICS = np.arange(1, 7)  # higher ones would add 1% of the variance

# A 3 x 3 grid of samples over a cell, in steps and in the coordinates of `geometry.to_coordinates`.
_CELL_SAMPLE_OFFSETS = 0.45 * np.array([(x, y, 0, 0) for x in (-1, 0, 1) for y in (-1, 0, 1)])


def compute_matern_correlation(distance_m: Array, length_scale_m: float) -> Array:
    """Return the Matérn 3/2 correlation (1 + r) exp(-r), with r = sqrt(3) distance_m / length_scale_m.

    scikit-learn's kernel is slower here: it recomputes the distances for each component and each optimizer step.
    """
    scaled: Array = np.minimum(distance_m * (3**0.5 / length_scale_m), _MAX_SCALED_DISTANCE)
    return np.asarray((1 + scaled) * np.exp(-scaled))


def compute_log_distances(xyz_m: Array, anchors_m: Array, height_differences_m: Array | float = 0.0) -> Array:
    """Return 10 log10 of the distance in metres (positions x anchors), or zero for an anchor without a position."""
    squared_distances_m2: Array = cdist(xyz_m[:, :2], anchors_m, "sqeuclidean")
    squared_distances_m2 += compute_squared_heights_m2(height_differences_m)
    log_distances: Array = 5 * np.log10(squared_distances_m2)
    return np.nan_to_num(log_distances)


@dataclass(frozen=True)
class AnchorLayout:
    """The anchors' x and y (anchors x 2) and floor indices, NaN where unknown, and the site's rooms and structure.

    `relative_heights_m` is how far each anchor is above the tags, or one value for all of them.
    """

    anchors_m: Array
    anchor_floor: Array
    rooms: tuple[Room, ...] = ()
    structure: Structure = field(default_factory=Structure)
    relative_heights_m: Array | float = 0.0

    @cached_property
    def _obstacles(self) -> Obstacles:
        """The rooms' edges, the walls and the racks, indexed for crossing tests."""
        return Obstacles(self.rooms, self.structure)

    @property
    def anchor_heights_m(self) -> Array:
        """`relative_heights_m`, with one value for each anchor."""
        return np.broadcast_to(self.relative_heights_m, len(self.anchors_m))

    def select_anchors(self, selection: Array) -> AnchorLayout:
        """Return the layout of the anchors in `selection`, a mask or indices."""
        return replace(
            self,
            anchors_m=self.anchors_m[selection],
            anchor_floor=self.anchor_floor[selection],
            relative_heights_m=self.anchor_heights_m[selection],
        )

    def compute_loss_terms(self, positions: ReferencePoints, relative_heights_m: Array | float = 0.0) -> Array:
        """Return positions x anchors x 3: 10 log10 of the distance, the floors crossed and the walls crossed.

        `relative_heights_m` is how far `positions` are above the tags. An attenuation in `structure` counts as the
        number of typical floors or walls that lose as much, so it is the prior of a fit, which may rescale it.
        """
        _, typical_floor_db, typical_wall_db = TYPICAL_LOSSES
        floors_db = compute_floor_losses_db(
            self.structure, positions.floor[:, None], self.anchor_floor, typical_floor_db
        )
        floor_counts = np.nan_to_num(floors_db / typical_floor_db)
        wall_counts = np.zeros_like(floor_counts)
        if self.rooms or self.structure.obstacles:
            targets = np.c_[positions.xyz_m[:, :2], positions.floor]
            for anchor in np.flatnonzero(np.isfinite(self.anchors_m[:, 0])):
                source = np.r_[self.anchors_m[anchor], self.anchor_floor[anchor]]
                wall_counts[:, anchor] = self._obstacles.count_room_edges(source, targets)
                wall_counts[:, anchor] += self._obstacles.compute_attenuation_db(source, targets) / typical_wall_db
        height_differences_m = np.reshape(relative_heights_m, (-1, 1)) - self.relative_heights_m
        log_distances = compute_log_distances(positions.xyz_m, self.anchors_m, height_differences_m)
        return np.stack([log_distances, floor_counts, wall_counts], axis=-1)

    def compute_bearing_features(self, positions: ReferencePoints) -> Array:
        """Return anchors x positions x features: harmonics of the bearing from the anchor, with a norm of at most 1.

        An antenna's pattern and an obstacle's shadow affect every position along a ray from the anchor. The features
        fade to zero under the anchor, and are zero on other floors and for an anchor without a position.
        """
        anchors_m: Array = self.anchors_m @ [1, 1j]
        offsets_m: Array = positions.xyz_m[:, :2] @ [1, 1j] - anchors_m[:, None]
        squared_heights_m2 = compute_squared_heights_m2(self.anchor_heights_m[:, None])
        distances_m: Array = np.sqrt(np.abs(offsets_m) ** 2 + squared_heights_m2)
        is_on_other_floor: Array = np.abs(positions.floor - self.anchor_floor[:, None]) > 0
        directions: Array = np.nan_to_num(offsets_m) / np.nan_to_num(distances_m, nan=1) * ~is_on_other_floor
        amplitudes: Array = 1 / (3 + (_BEARING_HARMONICS * _BEARING_LENGTH_SCALE_RAD) ** 2)
        harmonics: Array = directions[..., None] ** _BEARING_HARMONICS * (amplitudes / np.linalg.norm(amplitudes))
        return np.concatenate([harmonics.real, harmonics.imag], axis=-1)


@dataclass(frozen=True)
class PathLossModel:
    """The multi-wall model: each anchor's RSSI at 1 m, and shared `losses` in the order of TYPICAL_LOSSES."""

    rssi_at_1m_dbm: Array
    losses: Array

    @property
    def exponent(self) -> float:
        """The path-loss exponent."""
        return float(self.losses[0])

    @staticmethod
    def fit(
        loss_terms: Array,
        rssi_dbm: Array,
        weights: Array | None = None,
        prior_losses: Array = TYPICAL_LOSSES,
        prior_deviations: Array = LOSS_DEVIATIONS,
        exponent_range: tuple[float, float] = (0.0, np.inf),
    ) -> PathLossModel:
        """Fit rssi[position, anchor] = rssi_at_1m[anchor] - loss_terms[position, anchor] . losses by ridge regression.

        `loss_terms` is positions x anchors x 3. `weights` has the shape of `rssi_dbm`, and is the number of independent
        positions that each value is worth: by default 1, or 0 for NaN. The losses have a Gaussian prior. The RSSI at
        1 m of an anchor with little weight shrinks towards the others'.
        """
        if weights is None:
            weights = np.isfinite(rssi_dbm).astype(float)
        rssi_dbm = np.nan_to_num(rssi_dbm)
        total_weights: Array = weights.sum(axis=0)
        normalised_weights = weights / total_weights.clip(min=1e-9)
        # Centring each anchor's terms eliminates its RSSI at 1 m from the normal equations.
        centred_terms = (loss_terms - np.einsum("pa,pak->ak", normalised_weights, loss_terms)).reshape(-1, 3)
        weighted_terms = centred_terms.T * weights.ravel()
        prior_weights = (_SHADOWING_STD_DB / prior_deviations) ** 2
        normal_matrix = weighted_terms @ centred_terms + np.diag(prior_weights)
        right_hand_side = prior_weights * prior_losses - weighted_terms @ rssi_dbm.ravel()
        losses = np.linalg.solve(normal_matrix, right_hand_side).clip(min=0)
        losses[0] = np.clip(losses[0], *exponent_range)

        individual_dbm = (normalised_weights * (rssi_dbm + loss_terms @ losses)).sum(axis=0)
        has_position = loss_terms[..., 0].any(axis=0)
        shrinkage = (_SHADOWING_STD_DB / _ANCHOR_GAIN_STD_DB) ** 2 * has_position + 1e-9
        common_dbm = np.average(individual_dbm, weights=total_weights.clip(max=1) * shrinkage + 1e-30)
        rssi_at_1m_dbm = (total_weights * individual_dbm + shrinkage * common_dbm) / (total_weights + shrinkage)
        return PathLossModel(rssi_at_1m_dbm, losses)

    def predict_rssi_dbm(self, loss_terms: Array) -> Array:
        """Return the RSSI (positions x anchors) for `loss_terms` from `AnchorLayout.compute_loss_terms`."""
        return np.asarray(self.rssi_at_1m_dbm - loss_terms @ self.losses)


def fit_anchor_position(xyz_m: Array, rssi_dbm: Array, exponent: float, prior_rssi_at_1m_dbm: float) -> Array:
    """Return the x and y in metres of the anchor with the mean `rssi_dbm` at `xyz_m`, by nonlinear least squares."""
    xy_m = xyz_m[:, :2]
    strongest_m = xy_m[rssi_dbm.argmax()]
    prior_std_m = np.ptp(xy_m, axis=0).max() + 1

    def compute_residuals(parameters: Array) -> Array:
        anchor_m, rssi_at_1m_dbm = parameters[:2], parameters[2]
        expected_dbm = rssi_at_1m_dbm - exponent * compute_log_distances(xyz_m, anchor_m[None])[:, 0]
        gain_residual = (rssi_at_1m_dbm - prior_rssi_at_1m_dbm) / _ANCHOR_GAIN_STD_DB
        prior_residuals = np.r_[gain_residual, (anchor_m - strongest_m) / prior_std_m]
        return np.r_[(rssi_dbm - expected_dbm) / _SHADOWING_STD_DB, _POSITION_PRIOR_WEIGHT * prior_residuals]

    # The second start finds an anchor outside the surveyed area.
    starts_m = strongest_m + _START_OFFSET_M, 2 * strongest_m - xy_m.mean(axis=0)
    solutions = [
        least_squares(compute_residuals, [*start_m, prior_rssi_at_1m_dbm], max_nfev=_MAX_POSITION_FIT_EVALUATIONS)
        for start_m in starts_m
    ]
    return np.asarray(min(solutions, key=lambda solution: solution.cost).x[:2])


def infer_anchor_floors(anchor_floor: Array, positions: ReferencePoints, rssi_dbm: Array) -> Array:
    """Return `anchor_floor` with each NaN replaced by the floor of that anchor's strongest reading at `positions`."""
    strongest_rows = np.nan_to_num(rssi_dbm, nan=-np.inf).argmax(axis=0)
    is_unknown = np.isnan(anchor_floor)
    return np.where(is_unknown, positions.floor[strongest_rows], anchor_floor)


def estimate_anchor_positions(layout: AnchorLayout, positions: ReferencePoints, rssi_dbm: Array) -> AnchorLayout:
    """Return `layout` with unknown positions and floors estimated from the mean `rssi_dbm` (positions x anchors).

    The anchors are assumed to have similar gains. One with too few readings on its floor keeps NaN as its position.
    """
    anchors_m = layout.anchors_m.copy()
    anchor_floor = infer_anchor_floors(layout.anchor_floor, positions, rssi_dbm)
    is_usable = np.isfinite(rssi_dbm) & (positions.floor[:, None] == anchor_floor)
    has_enough_points = is_usable.sum(axis=0) >= _MIN_POSITION_FIT_POINT_COUNT
    unknown_anchors = np.flatnonzero(np.isnan(anchors_m[:, 0]) & has_enough_points)
    peak_dbm = np.nanmax(rssi_dbm, axis=0).clip(min=np.nanquantile(rssi_dbm, 0.995))
    path_loss = PathLossModel(peak_dbm, TYPICAL_LOSSES)
    for _ in range(_POSITION_FIT_ITERATION_COUNT if len(unknown_anchors) else 0):
        median_dbm = float(np.median(path_loss.rssi_at_1m_dbm))
        for anchor in unknown_anchors:
            rows = is_usable[:, anchor]
            anchors_m[anchor] = fit_anchor_position(
                positions.xyz_m[rows], rssi_dbm[rows, anchor], path_loss.exponent, median_dbm
            )
        free_space = AnchorLayout(anchors_m, anchor_floor, relative_heights_m=layout.relative_heights_m)
        loss_terms = free_space.compute_loss_terms(positions)
        path_loss = PathLossModel.fit(loss_terms, rssi_dbm, is_usable.astype(float))
    return replace(layout, anchors_m=anchors_m.round(2), anchor_floor=anchor_floor.astype(float))


class _FactoredCovariance:
    """Each anchor's covariance K = C + F F', for a shared `covariance` C and its own `features` F.

    `features` is anchors x points x features. By the Woodbury identity, all anchors share the factorisation C = L L'.
    """

    def __init__(self, covariance: Array, features: Array) -> None:
        self._lower: Array = cholesky(covariance, lower=True, check_finite=False)
        anchor_count, point_count, feature_count = features.shape
        columns: Array = features.transpose(1, 0, 2).reshape(point_count, anchor_count * feature_count)
        self._features: Array = self.whiten(columns).reshape(point_count, anchor_count, -1).transpose(1, 0, 2)
        self._precisions: Array = np.eye(feature_count) + self._features.mT @ self._features  # of F's coefficients

    def whiten(self, columns: Array) -> Array:
        """Return L^-1 `columns`."""
        return np.asarray(solve_triangular(self._lower, columns, lower=True, check_finite=False))

    def solve(self, residuals_db: Array) -> Array:
        """Return K^-1 y for each anchor's column y of `residuals_db` (points x anchors)."""
        whitened: Array = self.whiten(residuals_db).T[..., None]
        coefficients: Array = np.linalg.solve(self._precisions, self._features.mT @ whitened)
        remainders: Array = (whitened - self._features @ coefficients)[..., 0].T
        return np.asarray(solve_triangular(self._lower, remainders, lower=True, trans="T", check_finite=False))

    def compute_log_determinant(self) -> float:
        """Return the sum of log det K over the anchors."""
        shared = 2 * len(self._precisions) * np.log(self._lower.diagonal()).sum()
        return float(shared + np.linalg.slogdet(self._precisions).logabsdet.sum())

    def compute_feature_variances(self, whitened_covariance: Array, features: Array) -> Array:
        """Return the posterior variance (anchors x queries) that the features add at query points.

        `whitened_covariance` is L^-1 times the points' shared covariance with the queries, and `features` are theirs.
        """
        unexplained: Array = features.mT - self._features.mT @ whitened_covariance
        return np.asarray((unexplained * np.linalg.solve(self._precisions, unexplained)).sum(axis=1))


@dataclass(frozen=True)
class ShadowingKernel:
    """The covariance of shadowing: a wide Matérn 3/2 component, a local exponential one, one by bearing, and noise."""

    wide_variance_db2: float
    wide_length_scale_m: float
    local_variance_db2: float
    local_length_scale_m: float
    nugget_variance_db2: float  # specific to one reference point
    reading_variance_db2: float  # of one reading around its reference point's mean
    bearing_variance_db2: float = 0.0  # of the features of `AnchorLayout.compute_bearing_features`

    @property
    def signal_variance_db2(self) -> float:
        """The prior variance of shadowing at one position, without the noise."""
        return self.wide_variance_db2 + self.local_variance_db2 + self.bearing_variance_db2

    def compute_covariance(self, distance_m: Array) -> Array:
        """Return the covariance in dB^2 for each element of `distance_m`, without the bearing and the noise."""
        scaled: Array = np.minimum(distance_m / self.local_length_scale_m, _MAX_SCALED_DISTANCE)
        local_correlation: Array = np.exp(-scaled)
        wide_correlation = compute_matern_correlation(distance_m, self.wide_length_scale_m)
        return self.wide_variance_db2 * wide_correlation + self.local_variance_db2 * local_correlation

    def compute_noise_covariance(self, reading_counts: Array) -> Array:
        """Return the diagonal noise covariance in dB^2 of means over `reading_counts` readings."""
        return np.diag(self.nugget_variance_db2 + self.reading_variance_db2 / reading_counts)

    @staticmethod
    def fit(
        positions: ReferencePoints,
        residuals_db: Array,
        bearing_features: Array,
        reading_counts: Array,
        spacing_m: float,
    ) -> ShadowingKernel:
        """Maximise the marginal likelihood of `residuals_db` (positions x anchors), with each anchor as one draw.

        `bearing_features` has those anchors' features at `positions`. If all are zero, so is the bearing's variance.
        """
        rows = np.random.default_rng(0).permutation(len(reading_counts))[:_MAX_TUNING_POINT_COUNT]
        coordinates = geometry.to_coordinates(positions)[rows]
        residuals_db = residuals_db[rows]
        reading_counts = reading_counts[rows]
        distance_m = cdist(coordinates, coordinates)
        has_bearings = bool(bearing_features.any())
        bearing_features = bearing_features[:, rows, : None if has_bearings else 0]
        extent_m = max(np.ptp(positions.xyz_m, axis=0).max(), spacing_m)
        initial_kernel = ShadowingKernel(
            wide_variance_db2=residuals_db.var() + 1,
            wide_length_scale_m=extent_m / 2,
            local_variance_db2=_INITIAL_LOCAL_VARIANCE_DB2,
            local_length_scale_m=min(2 * spacing_m, extent_m / 4),
            nugget_variance_db2=_INITIAL_NUGGET_VARIANCE_DB2,
            reading_variance_db2=_INITIAL_READING_VARIANCE_DB2,
            bearing_variance_db2=_INITIAL_BEARING_VARIANCE_DB2,
        )
        initial_logs = np.log(astuple(initial_kernel))

        def compute_deviance(log_parameters: Array) -> float:
            """Return -2 log posterior, up to a constant: y' K^-1 y + log det K for each anchor, plus the prior."""
            kernel = ShadowingKernel(*np.exp(log_parameters))
            covariance = kernel.compute_covariance(distance_m) + kernel.compute_noise_covariance(reading_counts)
            factored = _FactoredCovariance(covariance, kernel.bearing_variance_db2**0.5 * bearing_features)
            data_term = (residuals_db * factored.solve(residuals_db)).sum()
            prior_term = ((log_parameters - initial_logs) ** 2).sum() / _LOG_PARAMETER_PRIOR_VARIANCE
            return float(data_term + factored.compute_log_determinant() + prior_term)

        bounds = initial_logs[:, None] + _LOG_PARAMETER_RANGE
        options = {"maxiter": _MAX_TUNING_ITERATION_COUNT}
        solution = minimize(compute_deviance, initial_logs, method="L-BFGS-B", bounds=bounds, options=options)
        kernel = ShadowingKernel(*np.exp(solution.x.round(2)))
        return kernel if has_bearings else replace(kernel, bearing_variance_db2=0.0)


@dataclass(frozen=True)
class QueryCells:
    """Square cells of side `step_m` at which to predict RSSI. Each cell's shadowing is averaged over its area."""

    positions: ReferencePoints
    step_m: float
    loss_terms: Array  # cells x anchors x 3
    cross_covariance: Array  # cells x reference points, in dB^2
    bearing_features_db: Array  # anchors x cells x features
    point_bearing_features_db: Array  # anchors x reference points x features

    def __len__(self) -> int:
        return len(self.positions.floor)

    def predict_rssi_dbm(self, path_loss: PathLossModel, shadowing_weights: Array) -> Array:
        """Return path loss plus shadowing (cells x anchors), with weights from `ShadowingProcess.solve_weights`."""
        return np.asarray(path_loss.predict_rssi_dbm(self.loss_terms) + self.predict_shadowing_db(shadowing_weights))

    def predict_shadowing_db(self, weights: Array) -> Array:
        """Return the shadowing (cells x anchors), with `weights` from `ShadowingProcess.solve_weights`."""
        coefficients: Array = self.point_bearing_features_db.mT @ weights.T[..., None]
        bearing_db: Array = (self.bearing_features_db @ coefficients)[..., 0].T
        return np.asarray(self.cross_covariance @ weights + bearing_db)


class ShadowingProcess:
    """Gaussian process regression of each anchor's shadowing, from its mean residuals at `reference_points`."""

    def __init__(
        self, layout: AnchorLayout, reference_points: ReferencePoints, reading_counts: Array, kernel: ShadowingKernel
    ) -> None:
        self.layout = layout
        self.kernel = kernel
        self._coordinates = geometry.to_coordinates(reference_points)
        signal_covariance = kernel.compute_covariance(cdist(self._coordinates, self._coordinates))
        self._covariance = signal_covariance + kernel.compute_noise_covariance(reading_counts)
        self._features_db = self._compute_features_db(reference_points)

    def _compute_features_db(self, positions: ReferencePoints) -> Array:
        if not self.kernel.bearing_variance_db2:
            return np.empty((len(self.layout.anchors_m), len(positions.floor), 0))
        return np.asarray(self.kernel.bearing_variance_db2**0.5 * self.layout.compute_bearing_features(positions))

    def build_query_cells(self, positions: ReferencePoints, step_m: float = 0.0) -> QueryCells:
        """Return cells of side `step_m` that are centred on `positions`. With zero, they are points."""
        offsets_m = step_m * _CELL_SAMPLE_OFFSETS if step_m else np.zeros((1, 4))
        centres = geometry.to_coordinates(positions)
        total = sum(self.kernel.compute_covariance(cdist(centres + offset, self._coordinates)) for offset in offsets_m)
        cross_covariance = np.asarray(total / len(offsets_m))
        loss_terms = self.layout.compute_loss_terms(positions)
        features_db = self._compute_features_db(positions)
        return QueryCells(positions, step_m, loss_terms, cross_covariance, features_db, self._features_db)

    def solve_weights(self, residuals_db: Array) -> Array:
        """Return K^-1 y for each column y of `residuals_db` (reference points x anchors), with zero where y is NaN."""
        weights = np.zeros_like(residuals_db)
        # Anchors that were measured at the same reference points share one factorisation.
        masks, mask_index = np.unique(np.isfinite(residuals_db), axis=1, return_inverse=True)
        for index, is_measured in enumerate(masks.T):
            if is_measured.any():
                block = np.ix_(is_measured, mask_index == index)
                features_db = self._features_db[mask_index == index][:, is_measured]
                factored = _FactoredCovariance(self._covariance[np.ix_(is_measured, is_measured)], features_db)
                weights[block] = factored.solve(residuals_db[block])
        return weights

    def compute_posterior_variance_db2(self, positions: ReferencePoints) -> Array:
        """Return the posterior variance of the shadowing at each of `positions`, as a mean over the anchors."""
        cells = self.build_query_cells(positions)
        factored = _FactoredCovariance(self._covariance, self._features_db)
        whitened = factored.whiten(cells.cross_covariance.T)
        shared_db2: Array = self.kernel.compute_covariance(np.zeros(1)) - (whitened**2).sum(axis=0)
        bearing_db2: Array = factored.compute_feature_variances(whitened, cells.bearing_features_db).mean(axis=0)
        return np.asarray(shared_db2 + bearing_db2)
