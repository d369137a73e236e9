"""The floating-point models that training produces and the generator accepts.

Model files store the fields by name, so renaming one needs a migration. A cost is a negative log-likelihood in nats.
Variances and standard deviations (std) of position are per axis. An RSSI code is an RSSI in steps of 0.5 dB, from
0 (-127.5 dBm) to 255 (0 dBm). A `floor` array holds indices into `Model.floors`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from radiofix_node.positioning.kernel_runner import RSSI_CODE_AT_0_DBM

from . import filter_constants

Array = NDArray[Any]
# What a radio map was fitted to: scans at known positions; the anchors' positions alone; those positions and the RSSI
# between anchors; or trajectories without positions.
MapSource = Literal["survey", "anchor_positions", "anchor_links", "trajectories"]

RSSI_DBM_BY_CODE = (np.arange(RSSI_CODE_AT_0_DBM + 1) - RSSI_CODE_AT_0_DBM) / 2
RESIDUALS_DB = np.arange(-128, 129) / 2  # the residuals at which RadioMap.residual_cost_nats is tabulated
TCGRNN_INPUT_COUNT = 8  # four RSSI values, the trilaterated x and y, and the centroid's x and y

DEFAULT_TAG_HEIGHT_M = 1.0  # on a belt or a trolley
MAX_EXTENT_M = 10_000
MAX_COORDINATE_M = 10_000_000  # 30 bits of centimetres
_MIN_TRACK_LOSS_STD_M = 6.0  # with less, one second of running would lose the track


def encode_rssi(rssi_dbm: Array) -> Array:
    """Convert RSSI values to RSSI codes (int16, same shape). NaN, a non-detection, becomes -1."""
    codes = np.clip(np.rint(2 * rssi_dbm) + RSSI_CODE_AT_0_DBM, 0, RSSI_CODE_AT_0_DBM)
    return np.asarray(np.nan_to_num(codes, nan=-1), dtype=np.int16)


@dataclass(frozen=True)
class ReferencePoints:
    """The positions at which a model has fingerprints."""

    xyz_m: Array  # (points, 3)
    floor: Array  # (points,)


@dataclass(frozen=True)
class RadioMap:
    """The expected RSSI of each anchor at each reference point, with a learned likelihood for a scan."""

    reference_points: ReferencePoints
    rssi_dbm: Array  # (points, anchors), in multiples of 0.5 dB
    base_cost_nats: Array  # (points,): the part of a point's cost that does not depend on the scan
    residual_cost_nats: Array  # the cost of a reading, for each of RESIDUALS_DB (measured minus expected)
    missing_cost_nats: Array  # the cost of a non-detection, by the expected RSSI code
    noise_db: float  # the std of one reading
    temperature: float  # the likelihood is tempered: log-likelihoods are divided by this
    prior_cost_nats: Array | None = None  # (points,): the negative log prior probability
    uncertainty: Array | None = None  # (points,): 0 where the RSSI was surveyed, 1 where it is only extrapolated
    uncertainty_std_db: float = 0.0  # the additional std of a reading where `uncertainty` is 1
    outside_rssi_dbm: Array | None = None  # (outside points, anchors): the expected RSSI around the site
    outside_cost_nats: Array | None = None  # (outside points,): their base cost
    outside_threshold_dbm: float = -127.5  # a scan can be from outside only if its strongest RSSI is below this
    gain_offset_std_db: float = filter_constants.GAIN_OFFSET_STD_DB  # the prior std of a tag's gain offset
    tolerates_missing_anchors: bool = True  # an anchor may have failed, so a non-detection is no excess cost

    @property
    def all_rssi_dbm(self) -> Array:
        """The rows of `rssi_dbm`, followed by those of `outside_rssi_dbm`."""
        return self.rssi_dbm if self.outside_rssi_dbm is None else np.r_[self.rssi_dbm, self.outside_rssi_dbm]

    @property
    def all_uncertainty(self) -> Array:
        """The uncertainty of each row of `all_rssi_dbm`. It is 1 outside the site."""
        inside = np.zeros(len(self.rssi_dbm)) if self.uncertainty is None else self.uncertainty
        return np.pad(inside, (0, len(self.all_rssi_dbm) - len(inside)), constant_values=1)

    @property
    def gain_offset_prior_count(self) -> float:
        """The weight of the zero-mean prior on the gain offset, as an equivalent number of readings."""
        return (self.noise_db / self.gain_offset_std_db) ** 2

    @property
    def max_residual_codes(self) -> int:
        """The limit, in RSSI codes, to which a residual is clipped when the gain offset is estimated."""
        outlier_limit = round(2 * filter_constants.MAX_RESIDUAL_STDS * self.noise_db)
        return min(outlier_limit, round(2 * filter_constants.MAX_GAIN_OFFSET_DB))

    def compute_cost_weights(self, uncertainty: Array) -> Array:
        """Return the factor on each point's cost: the noise variance over the total RSSI variance at that point."""
        return np.asarray(self.noise_db**2 / (self.noise_db**2 + uncertainty * self.uncertainty_std_db**2))


@dataclass(frozen=True)
class Trilateration:
    """Trilateration from the three strongest anchors."""

    anchors_m: Array  # (anchors, 2)
    floor: Array  # (anchors,)
    distance_m_by_code: Array  # the distance for each RSSI code


@dataclass(frozen=True)
class InputEncoding:
    """The conversion of a scan to an estimator's input vector. A missing anchor gives zero."""

    value_by_code: Array  # the input value for each RSSI code
    vector_norm: float = 0.0  # if not zero, the vector is scaled to this norm, which gives the cosine distance
    trilateration: Trilateration | None = None  # if set, the vector holds the eight inputs of TCGRNN
    position_step_m: float = 1.0  # the unit of TCGRNN's position inputs


@dataclass(frozen=True)
class KernelRegression:
    """Nadaraya-Watson regression (a GRNN): a point's cost is gamma * the divergence of a scan from its fingerprint.

    The divergence is |input vector - fingerprint|^2, or with `is_poisson` the deviance that `poisson` defines.
    """

    reference_points: ReferencePoints
    encoding: InputEncoding
    fingerprints: Array  # (points, inputs), integers from 0 to 255
    gamma: float
    is_poisson: bool = False
    cutoff_bits: int = filter_constants.CUTOFF_BITS  # a model with a motion prior must have this default


@dataclass(frozen=True)
class Layer:
    """A dense layer, z = input @ weights + bias. It is linear unless `relu_max` or `gamma` is set."""

    weights: Array  # (inputs, units)
    bias: Array  # (units,)
    relu_max: float = 0.0  # if not zero, the activation is clip(z, 0, relu_max)
    gamma: float = 0.0  # if not zero, the activation is exp(z - gamma * |input|^2): a Gaussian unit


@dataclass(frozen=True)
class Network:
    """An MLP or RBFN. Its outputs are x, y and z in metres from the model's lower bounds, then a score per floor."""

    encoding: InputEncoding
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class NearestNeighbours:
    """Distance-weighted k nearest neighbours among the survey's scans."""

    reference_points: ReferencePoints
    rssi_dbm: Array  # (points, anchors); NaN for a non-detection
    k: int


@dataclass(frozen=True)
class WeightedCentroid:
    """The mean of the anchors' positions, with weights 10^(RSSI / db_per_decade)."""

    anchors_m: Array  # (anchors, 2)
    floor: Array  # (anchors,)
    db_per_decade: float


@dataclass(frozen=True)
class Multilateration:
    """Weighted least squares on the ranges that a log-distance path-loss model gives for all anchors."""

    anchors_m: Array  # (anchors, 2)
    floor: Array  # (anchors,)
    rssi_at_1m_dbm: Array  # (anchors,)
    path_loss_exponent: float
    weight_exponent: float  # the weight of a range is range^-weight_exponent


@dataclass(frozen=True)
class ExternalEstimator:
    """Another library's regressor, for comparisons on the host. A model file cannot store it."""

    predict_xy_m: Callable[[Array], Array]  # from RSSI in dBm, (scans, anchors), to positions, (scans, 2)


Estimator = (
    RadioMap
    | KernelRegression
    | Network
    | Trilateration
    | NearestNeighbours
    | WeightedCentroid
    | Multilateration
    | ExternalEstimator
)


@dataclass(frozen=True)
class Calibration:
    """The estimator's error statistics, from cross-validation.

    A scan's excess cost is its minimum cost over the reference points, less the cost that is expected for its number
    of detected anchors.
    """

    error_m: float  # the expected mean error of one scan, anywhere on the floor
    bandwidth_m: float  # the std of a measurement; with a motion prior, the std of one reference point's kernel
    radius_scale: float  # the radius of a fix, in stds
    map_std_m: float  # the systematic error of a moving tag, which filtering does not reduce
    stationary_std_m: float  # the same for a stationary tag
    strongest_rssi_range_dbm: tuple[float, float] = (-127.5, 0.0)  # the plausible range of a scan's strongest RSSI
    detection_cost_nats: float = 0.0  # the typical cost of one detected anchor
    typical_excess_nats: float = 0.0  # excess cost above this accumulates until the whole map is searched again
    doubtful_excess_nats: float = 1000.0  # a scan with more excess cost matches no reference point
    excess_cost_std_m: float = 0.0  # each nat of excess cost adds the square of this to the variance of a fix
    uncertainty_std_m: float = 0.0  # the std that is added where the radio map's uncertainty is 1
    floor_error_ratio: float = 1.0  # `error_m` divided by the error in the part of the floor that has data

    @property
    def surveyed_error_m(self) -> float:
        """The expected mean error of one scan in the part of the floor that has data. It sets the filters' scales."""
        return self.error_m / self.floor_error_ratio


@dataclass(frozen=True)
class FilterSettings:
    """The tracking filter. `adaptive` estimates the speed itself; `kalman` and `ukf` use `speed_m_s`."""

    kind: str = "adaptive"
    speed_m_s: float = 0.5  # the std of the velocity along one axis
    correlation_time_s: float = 1.0  # scans at shorter intervals have correlated errors
    process_noise_m2_s: float = filter_constants.MIN_PROCESS_NOISE_M2_S  # the minimum for `adaptive`
    gate_variances: float = filter_constants.GATE_VARIANCES  # the validation gate's squared Mahalanobis radius
    min_scans_to_reset: int = 1  # this many scans must match poorly before the whole map is searched again


@dataclass(frozen=True)
class SurveySummary:
    """The survey's mean RSSI at each reference point, stored for baselines and for later learning."""

    anchors: tuple[str, ...]
    reference_points: ReferencePoints
    rssi_dbm: Array  # (points, anchors): the mean over the scans that detected the anchor; NaN if none did
    anchors_m: Array  # (anchors, 2); NaN where the position is unknown
    detection_rate: Array | None = None  # (points, anchors): the fraction of scans that detected the anchor

    def compute_imputed_rssi_dbm(self, missing_rssi_dbm: float) -> Array:
        """Return the mean RSSI, (points, anchors), with `missing_rssi_dbm` for each non-detection, as kNN uses it."""
        rate = np.isfinite(self.rssi_dbm) if self.detection_rate is None else self.detection_rate.astype(float)
        return np.asarray(rate * np.nan_to_num(self.rssi_dbm.astype(float)) + (1.0 - rate) * missing_rssi_dbm)


@dataclass(frozen=True)
class AnchorPosition:
    """An anchor's position when the model was trained. Its node number identifies it after a rename."""

    name: str
    x_m: float
    y_m: float
    floor: int | None = None
    number: int | None = None
    height_m: float | None = None  # above its floor


@dataclass(frozen=True)
class Room:
    """A named polygon. A room without corners is a class of a room classifier."""

    name: str
    floor: int = 0
    corners_m: tuple[tuple[float, float], ...] = ()
    is_open: bool = False  # its edges are not walls


@dataclass(frozen=True)
class Obstacle:
    """A wall along the polyline `points_m`, or a rack with those corners. A path through it loses `attenuation_db`."""

    floor: int
    points_m: tuple[tuple[float, float], ...]
    attenuation_db: float
    is_rack: bool = False


@dataclass(frozen=True)
class Structure:
    """What determines a site's path loss, other than its rooms and anchors."""

    obstacles: tuple[Obstacle, ...] = ()
    floor_attenuations_db: tuple[tuple[int, float], ...] = ()  # a floor, and the loss between it and the one below
    tag_height_m: float = DEFAULT_TAG_HEIGHT_M

    def get_relative_height_m(self, height_m: float | None) -> float:
        """Return how far an anchor at `height_m` is above the tags; 0 if its height is unknown."""
        return 0.0 if height_m is None else height_m - self.tag_height_m


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A trained model. Make one with `train`, `learn` or `load_model`."""

    method: str
    anchors: tuple[str, ...]  # sorted by their ids on the node
    floors: tuple[int, ...]  # for a room classifier, the rooms' indices
    bounds_m: Array  # (2, 3): the lower and the upper x, y and z
    estimator: Estimator
    calibration: Calibration
    filter: FilterSettings = field(default_factory=FilterSettings)
    uses_motion_prior: bool = False  # the filter's prediction is a prior over the reference points
    survey: SurveySummary | None = None
    anchor_positions: tuple[AnchorPosition, ...] = ()
    rooms: tuple[Room, ...] = ()
    floor_names: tuple[tuple[int, str], ...] = ()
    settings: str = ""  # the hyperparameters that training chose, for display only
    scan_hashes: Array | None = None  # of a sample of the training scans, to detect train/test leakage
    simulated: bool = False
    map_source: MapSource = "survey"
    structure: Structure = field(default_factory=Structure)

    def __repr__(self) -> str:
        if self.is_room_classifier:
            summary = f"{len(self.rooms)} rooms"
        else:
            summary = f"expected error {self.calibration.error_m:.2f} m"
        return f"<radiofix.Model {self.method}: {len(self.anchors)} anchors, {summary}>"

    @property
    def is_room_classifier(self) -> bool:
        """Whether the model estimates a room, and no position."""
        return bool(self.rooms) and not self.rooms[0].corners_m

    @property
    def is_initial(self) -> bool:
        """Whether the map was predicted from the anchors alone, so that learning replaces it rather than refines it."""
        return self.map_source in ("anchor_positions", "anchor_links")

    @property
    def has_z(self) -> bool:
        """Whether the model estimates heights."""
        return bool(self.bounds_m[1, 2] > self.bounds_m[0, 2])

    @property
    def extent_m(self) -> float:
        """The longest side of the bounding box."""
        return float(np.ptp(self.bounds_m, axis=0).max())

    def compute_tracked_prior_weights(self) -> Array:
        """Return the factor on each point's `RadioMap.prior_cost_nats` while tracking, (points,).

        A vehicle, for which the Kalman filter is chosen, stays on the surveyed route. A person does not, so the factor
        is small, and follows the map's uncertainty: a gap between reference points has no cost.
        """
        assert isinstance(self.estimator, RadioMap)
        uncertainty = self.estimator.all_uncertainty[: len(self.estimator.rssi_dbm)]
        if self.filter.kind != "adaptive":
            return np.ones_like(uncertainty)
        return filter_constants.TRACKED_PRIOR_WEIGHT * uncertainty

    @property
    def tracked_likelihood_exponent(self) -> float:
        """The power to which a tracked scan's likelihood is raised. An initial map's noise is inflated already."""
        is_tempered = isinstance(self.estimator, RadioMap) and self.uses_motion_prior and not self.is_initial
        return filter_constants.TRACKED_LIKELIHOOD_EXPONENT if is_tempered else 1.0

    @property
    def tracked_variance_factor(self) -> float:
        """The factor on a tracked fix's variance in its radius.

        The radius scale is calibrated on single scans, which are not tempered. Tempering raises the filter's
        steady-state variance by the inverse square root of the exponent, and this factor undoes that.
        """
        min_factor = (filter_constants.MIN_TRACKED_RADIUS_SCALE / self.calibration.radius_scale) ** 2
        return min(max(math.sqrt(self.tracked_likelihood_exponent), min_factor), 1.0)

    @property
    def gate_variances(self) -> float:
        """The squared Mahalanobis radius of the validation gate."""
        if isinstance(self.estimator, RadioMap):
            return max(self.filter.gate_variances, filter_constants.RADIO_MAP_GATE_VARIANCES)
        return self.filter.gate_variances

    @property
    def max_excess_increment_nats(self) -> float:
        """The limit on one scan's contribution to the cumulative excess cost that resets a track."""
        if self.filter.min_scans_to_reset == 1:
            return math.inf
        threshold_nats = self.calibration.doubtful_excess_nats - self.calibration.typical_excess_nats
        return threshold_nats / (self.filter.min_scans_to_reset - 0.5)  # the half keeps rounding from adding a scan

    @property
    def track_loss_std_m(self) -> float:
        """The std above which a prediction carries no useful information."""
        informative_std_m = min(self.extent_m / 2, max(10 * self.calibration.error_m, 15.0))
        min_std_m = _MIN_TRACK_LOSS_STD_M if self.filter.kind == "adaptive" else 4 * self.filter.speed_m_s
        return max(informative_std_m, min_std_m, 2 * self.calibration.bandwidth_m)
