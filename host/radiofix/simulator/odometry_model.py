"""Simulates a robot's odometry from its true path."""

import math

import numpy as np

from radiofix_codegen.model.model_types import Array

SCALE_ERROR = 0.05
HEADING_DRIFT_RAD = math.radians(2)  # the std of each step's change
NOISE_M = 0.05  # the std of each step's error, per axis


def simulate_displacements_m(xy_m: Array, generator: np.random.Generator) -> Array:
    """Return the measured displacement to each of the positions `xy_m`, (steps, 2), from the one before.

    The odometry's frame has a random rotation that drifts, and its scale is too large or too small by SCALE_ERROR.
    """
    step_count = len(xy_m)
    true_steps_m = np.diff(xy_m, axis=0, prepend=xy_m[:1]) @ np.array([1, 1j])
    angles_rad = generator.uniform(0, 2 * math.pi) + np.cumsum(generator.normal(0, HEADING_DRIFT_RAD, step_count))
    scale = 1 + SCALE_ERROR * generator.choice([-1, 1])
    steps_m = scale * np.exp(1j * angles_rad) * true_steps_m
    return np.asarray(np.c_[steps_m.real, steps_m.imag] + generator.normal(0, NOISE_M, (step_count, 2)))
