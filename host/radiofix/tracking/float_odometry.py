"""The floating-point reference of the odometry kernel (odometry.py.j2). It also serves the host-only methods.

Positions and rotations are complex numbers, so that rotating and scaling a displacement is one product.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radiofix_codegen.model import filter_constants
from radiofix_codegen.model import odometry_constants as constants
from radiofix_codegen.model.model_types import Array, Model
from radiofix_codegen.odometry import compute_scales, widen_gate
from radiofix_codegen.runners.batch import Batch
from radiofix_node.positioning import odometry
from radiofix_node.positioning.kernel_runner import COASTING, OUTSIDE, UNKNOWN

from . import float_estimators
from .float_estimators import PositionEstimates
from .float_tracker import KERNEL_UNIT_SCALES, FloatFix, FloatTracker

_MAX_ROTATION = 2.0  # the kernel's range for each of the rotation's components
_MAX_ROTATION_STEP = 1.0  # and for their change in one update


class OdometryInput(NamedTuple):
    """The motion since the previous scan, as the firmware's `parse_input` returns it."""

    kind: int
    x_mm: int
    y_mm: int


class FusedFix(NamedTuple):
    """A fix, what the filter did with the odometry, and the rotation, which is zero while it is unknown."""

    fix: FloatFix
    usage: int
    rotation: complex = 0j

    def to_words(self) -> Array:
        """Return the kernel's results in its units, not rounded: those of the fix, then the odometry's outputs."""
        rotation = odometry.HEADING_SCALE * self.rotation
        return np.asarray(np.r_[KERNEL_UNIT_SCALES * self.fix, self.usage, rotation.real, rotation.imag])


def _clip_components(value: complex, lower: complex, upper: complex) -> complex:
    return complex(min(max(value.real, lower.real), upper.real), min(max(value.imag, lower.imag), upper.imag))


def _limit_components(value: complex, limit: float) -> complex:
    return _clip_components(value, -limit * (1 + 1j), limit * (1 + 1j))


@dataclass
class _Track:
    """The filter, factored as: true position = position_m + lever_m * (the rotation's error) + an independent error."""

    position_m: complex
    position_variance_m2: float  # of the independent error
    rotation: complex = 0j
    rotation_variance: float = constants.INITIAL_ROTATION_VARIANCE
    lever_m: complex = 0j
    disagreement_m: complex = 0j
    baseline_m: complex = 0j

    @property
    def lever_variance_m2(self) -> float:
        return abs(self.lever_m) ** 2 * self.rotation_variance

    @property
    def variance_m2(self) -> float:
        return self.position_variance_m2 + self.lever_variance_m2

    @property
    def is_rotation_significant(self) -> bool:
        return abs(self.rotation) ** 2 > constants.KNOWN_HEADING_VARIANCES * self.rotation_variance

    def predict(self, displacement_m: complex, travel_m: float, moving_s: float) -> None:
        """Move by the rotated displacement, and add the noise of `travel_m` and `moving_s`."""
        self.position_m += self.rotation * displacement_m
        self.lever_m += displacement_m
        self.position_variance_m2 += constants.POSITION_NOISE_M2_S * moving_s + constants.POSITION_NOISE_M2_M * travel_m
        noise = constants.ROTATION_NOISE_PER_S * moving_s + constants.ROTATION_NOISE_PER_M * travel_m
        rotation_variance = min(self.rotation_variance + noise, constants.INITIAL_ROTATION_VARIANCE)
        retained_fraction = self.rotation_variance / rotation_variance
        self.position_variance_m2 += (1 - retained_fraction) * self.lever_variance_m2
        self.lever_m *= retained_fraction
        self.rotation_variance = rotation_variance

    def update(self, measured_m: complex, measured_variance_m2: float, prior_variance_m2: float, weight: float) -> None:
        """Match the moments of a posterior that had a prior of `prior_variance_m2`, with a `weight` from 0 to 1."""
        innovation_per_m = weight * (measured_m - self.position_m) / prior_variance_m2
        self.position_m += self.variance_m2 * innovation_per_m
        rotation_step = self.lever_m.conjugate() * self.rotation_variance * innovation_per_m
        rotation = self.rotation + _limit_components(rotation_step, _MAX_ROTATION_STEP)
        self.rotation = _limit_components(rotation, _MAX_ROTATION)
        information_per_m2 = weight * max(prior_variance_m2 - measured_variance_m2, 0) / prior_variance_m2**2
        rotation_factor = 1 - information_per_m2 * self.lever_variance_m2
        position_factor = (1 - information_per_m2 * self.variance_m2) / rotation_factor
        self.rotation_variance *= rotation_factor
        self.lever_m *= position_factor
        self.position_variance_m2 *= position_factor

    def compute_rotation_correction(self) -> complex:
        """Return the change of the rotation that accounts for its length being near the typical scale."""
        mean_on_circle = (
            constants.TYPICAL_SCALE * self.rotation / math.hypot(abs(self.rotation), self.rotation_variance)
        )
        weight = self.rotation_variance / (self.rotation_variance + constants.SCALE_VARIANCE)
        return weight * (mean_on_circle - self.rotation)

    def has_fault(self, radius_m: float) -> bool:
        """Return whether the disagreement or the scale is beyond its limit, for an unaided fix of `radius_m`."""
        margin = constants.SCALE_FAULT_VARIANCES * self.rotation_variance
        return (
            abs(self.disagreement_m) > constants.MAX_DISAGREEMENT_RADII * radius_m
            or abs(self.disagreement_m - self.baseline_m) > constants.MAX_STATIONARY_DISAGREEMENT_RADII * radius_m
            or not constants.MIN_SQUARED_SCALE - margin
            <= abs(self.rotation) ** 2
            <= constants.MAX_SQUARED_SCALE + margin
        )


class _Scan(NamedTuple):
    """The arguments of `FloatTracker.compute_fix`."""

    rssi_dbm: Array
    dt_s: float
    estimates: PositionEstimates
    row: int


class FloatOdometryTracker:
    """Fuses odometry with the scans that `unaided` tracks."""

    def __init__(self, unaided: FloatTracker) -> None:
        self._unaided = unaided
        self._model = widen_gate(unaided.model)
        self._scales = compute_scales(self._model)
        self._bounds_m = [complex(x_m, y_m) for x_m, y_m, _ in self._model.bounds_m]
        self._span_m = max(self._model.extent_m, 2 * self._model.track_loss_std_m)
        self._track: _Track | None = None
        self._recovery_m = 0.0  # positive while the odometry is ignored
        self._coasting_s = 0.0
        self._unaided_radius_m = 0.0  # of the last fix with readings

    def compute_fix(
        self, rssi_dbm: Array, dt_s: float, estimates: PositionEstimates, row: int, motion: OdometryInput
    ) -> FusedFix:
        """Return the fix for the arguments of `FloatTracker.compute_fix`, and the `motion` since the previous scan."""
        fix = self._unaided.compute_fix(rssi_dbm, dt_s, estimates, row)
        if dt_s < 0:
            self._track = None
            self._recovery_m = 0.0
            return FusedFix(fix, odometry.UNUSED)
        has_readings = bool(np.isfinite(rssi_dbm).any())
        self._coasting_s = 0.0 if has_readings else self._coasting_s + dt_s
        if has_readings:
            self._unaided_radius_m = fix.radius_m
        fused_fix = None
        if fix.status & OUTSIDE or self._coasting_s >= filter_constants.MAX_GAP_S:
            self._track = None
        elif motion.kind == odometry.DISPLACEMENT and max(abs(motion.x_mm), abs(motion.y_mm)) > 1000 * self._span_m:
            self._report_fault()
        else:
            scan = _Scan(rssi_dbm, min(dt_s, constants.MAX_STEP_S), estimates, row)
            fused_fix = self._fuse(fix, scan, has_readings, motion)
        return fused_fix or FusedFix(fix, odometry.IGNORED if motion.kind else odometry.UNUSED)

    def _report_fault(self) -> None:
        self._track = None
        self._recovery_m = self._scales.recovery_distance_m

    def _clip_to_site(self, position_m: complex) -> complex:
        return _clip_components(position_m, *self._bounds_m)

    def _fuse(self, fix: FloatFix, scan: _Scan, has_readings: bool, motion: OdometryInput) -> FusedFix | None:
        """Predict, measure and test for a fault. Return None if the unaided `fix` stands, with no heading."""
        input_m = complex(motion.x_mm, motion.y_mm) / 1000
        travel_m = min(abs(input_m) if motion.kind else constants.UNKNOWN_SPEED_M_S * scan.dt_s, constants.MAX_STEP_M)
        moving_s = self._predict(input_m if motion.kind == odometry.DISPLACEMENT else None, travel_m, scan.dt_s)
        unaided_m = complex(*self._unaided.filter.xy_m)
        if not self._track and motion.kind and has_readings:
            std_m = constants.INITIAL_POSITION_STD_RADII * fix.radius_m
            self._track = _Track(self._clip_to_site(unaided_m), min(std_m**2, self._model.track_loss_std_m**2 / 2))
        if not (track := self._track):
            return None
        if has_readings:
            weight = travel_m / self._scales.correlation_length_m + moving_s / constants.CORRELATION_TIME_S
            self._measure(track, scan, min(weight, 1))
        correction = track.compute_rotation_correction()
        position_m = self._clip_to_site(track.position_m + track.lever_m * correction)
        offset_m = track.disagreement_m
        if has_readings:
            offset_m = unaided_m - position_m
            time_fraction = scan.dt_s / (scan.dt_s + constants.DISAGREEMENT_TIME_CONSTANT_S)
            track.disagreement_m += time_fraction * (offset_m - track.disagreement_m)
            travel_fraction = travel_m / (travel_m + self._scales.baseline_length_m)
            track.baseline_m += travel_fraction * (track.disagreement_m - track.baseline_m)
            if motion.kind and track.has_fault(fix.radius_m):
                self._report_fault()
                return None
        rotation = 0j
        if track.is_rotation_significant and abs(track.rotation) ** 2 > constants.MIN_SQUARED_SCALE:
            self._recovery_m = 0.0
            rotation = track.rotation + correction
        elif motion.kind == odometry.DISTANCE:
            self._recovery_m = max(self._recovery_m - travel_m, 0)
        if not motion.kind:
            return FusedFix(fix, odometry.UNUSED, rotation)
        if self._recovery_m:
            return None
        is_distance = motion.kind == odometry.DISTANCE
        position_m += offset_m * (constants.DISTANCE_UNAIDED_WEIGHT if is_distance else constants.UNAIDED_WEIGHT)
        return FusedFix(
            self._report(fix, self._clip_to_site(position_m), track.variance_m2, is_distance), odometry.USED, rotation
        )

    def _predict(self, displacement_m: complex | None, travel_m: float, dt_s: float) -> float:
        """Advance the track, or drop it if it is too uncertain. Return the part of `dt_s` that counts as motion."""
        if not (track := self._track):
            return dt_s
        moving_s = dt_s
        if track.is_rotation_significant:
            moving_s = min(dt_s, travel_m / constants.MIN_MOVING_SPEED_M_S + dt_s * constants.PARKED_TIME_FRACTION)
        track.predict(displacement_m or 0j, travel_m, moving_s)
        track.position_m = self._clip_to_site(track.position_m)
        if displacement_m is None:
            step_count = max(constants.DIRECTION_TIME_S / max(dt_s, constants.MIN_DISTANCE_STEP_S), 1)
            track.position_variance_m2 += constants.DISTANCE_VARIANCE_FRACTION * step_count * travel_m**2
        if track.variance_m2 > self._model.track_loss_std_m**2:
            self._track = None
        return moving_s

    def _measure(self, track: _Track, scan: _Scan, weight: float) -> None:
        """Update `track` with the scan's posterior around the prediction, unless nothing there matches the scan."""
        prior_variance_m2 = track.variance_m2 + self._scales.measurement_variance_m2
        if self._model.uses_motion_prior:
            prior_xy_m = np.array([track.position_m.real, track.position_m.imag])
            measurement = self._unaided.measure_near(self._model, scan.rssi_dbm, prior_xy_m, prior_variance_m2)
        else:
            measurement = scan.estimates.xyz_m[scan.row, :2], 0.0
        if measurement:
            xy_m, variance_m2 = measurement
            track.update(self._clip_to_site(complex(*xy_m)), variance_m2, prior_variance_m2, weight)

    def _report(self, fix: FloatFix, position_m: complex, variance_m2: float, is_distance: bool) -> FloatFix:
        """Return the unaided `fix` with the fused position and radius. Dead reckoning outlasts the unaided track."""
        filter_radius_m = self._model.calibration.radius_scale * math.sqrt(variance_m2)
        radius_m = math.hypot(filter_radius_m, constants.MAP_ERROR_RADII * self._unaided_radius_m)
        if fix.status == UNKNOWN:
            fix = fix._replace(z_m=self._unaided.z_m, floor=self._unaided.floor, radius_m=radius_m, status=COASTING)
        radius_m = fix.radius_m if is_distance else min(radius_m, fix.radius_m)
        return fix._replace(x_m=position_m.real, y_m=position_m.imag, radius_m=radius_m)


def track_batch(model: Model, batch: Batch) -> Array:
    """Return the results, (scans, FUSED_RESULT_WORDS), of a batch with odometry, in the kernel's units, not rounded."""
    assert batch.odometry_inputs is not None
    rssi_dbm = batch.rssi_dbm.astype(float)
    independent_dbm = rssi_dbm[:0] if model.uses_motion_prior else rssi_dbm
    estimates = float_estimators.estimate_positions(model.estimator, independent_dbm, model.bounds_m)
    tracker = FloatOdometryTracker(FloatTracker(model))
    rows = enumerate(zip(rssi_dbm, batch.elapsed_ms.tolist(), batch.odometry_inputs.tolist(), strict=True))
    fixes = [
        tracker.compute_fix(scan_dbm, elapsed_ms / 1000, estimates, row, OdometryInput(*inputs))
        for row, (scan_dbm, elapsed_ms, inputs) in rows
    ]
    return np.array([fix.to_words() for fix in fixes])
