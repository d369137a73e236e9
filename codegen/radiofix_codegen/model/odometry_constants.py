"""The odometry filter's constants, shared by its kernel and its floating-point reference. Every site has the same.

docs/odometry.md has the equations. The rotation is the complex factor c = scale * exp(i heading) from the odometry's
frame to the site's. Variances are per axis. `_ERRORS` is in units of the model's expected error of one scan, and
`_RADII` in units of the radius of the unaided fix, which is the fix that the tag computes without odometry.
"""

# The prediction.
POSITION_NOISE_M2_S = 0.0015
POSITION_NOISE_M2_M = 0.002  # for each metre of travel
ROTATION_NOISE_PER_S = 0.00025  # about 1 degree in a second, and as much in a metre
ROTATION_NOISE_PER_M = 0.00025
INITIAL_ROTATION_VARIANCE = 0.5  # of a unit vector with a uniform angle
INITIAL_POSITION_STD_RADII = 2  # wide, since a track that starts at a wrong position learns a wrong heading
MAX_STEP_S = 65.535  # the noise of a longer or further step is that of this one, so that it fits 16 bits in ms and mm
MAX_STEP_M = 65.535
# A distance without a direction is a random walk that keeps its direction for DIRECTION_TIME_S.
DISTANCE_VARIANCE_FRACTION = 0.75  # of the squared distance
DIRECTION_TIME_S = 2.0
MIN_DISTANCE_STEP_S = 0.25  # bounds the factor DIRECTION_TIME_S / dt
UNKNOWN_SPEED_M_S = 1.5  # for a scan without odometry

# The measurement. Scans that are near in space and time repeat one error, so each has a weight below 1.
MEASUREMENT_STD_ERRORS = 0.265
BANDWIDTH_VARIANCE_FRACTION = 0.5  # of the squared kernel bandwidth, which is added to the measurement's variance
GATE_VARIANCES = 12.0  # wider than the unaided tracker's gate, since this prediction is narrower
CORRELATION_LENGTH_ERRORS = 0.3
CORRELATION_TIME_S = 3.0
# Once the heading is known, time counts in full only above this speed, so a parked tag does not drift to a map error.
MIN_MOVING_SPEED_M_S = 0.1
PARKED_TIME_FRACTION = 1 / 16

# The reported fix.
TYPICAL_SCALE = 0.875  # below 1, since odometry counts slip and a walker's sway as travel
SCALE_VARIANCE = 0.04
KNOWN_HEADING_VARIANCES = 9  # the heading is known when |c|^2 exceeds this many variances: its std is below 19 degrees
UNAIDED_WEIGHT = 0.25  # of the unaided fix, whose errors are partly independent
DISTANCE_UNAIDED_WEIGHT = 0.5
MAP_ERROR_RADII = 0.75  # the part of the unaided radius that odometry does not reduce

# Fault detection, by the disagreement: an exponential moving average of the unaided fix less the fused position.
DISAGREEMENT_TIME_CONSTANT_S = 4.0
MAX_DISAGREEMENT_RADII = 1.3
MAX_STATIONARY_DISAGREEMENT_RADII = 0.4  # of its change without travel, since a map error does not change at rest
BASELINE_LENGTH_ERRORS = 0.08  # the travel over which the baseline of that change follows the disagreement
MIN_SQUARED_SCALE = 0.12  # spinning wheels make the scale fall below 0.35
MAX_SQUARED_SCALE = 3.0
SCALE_FAULT_VARIANCES = 8  # the margin on those two limits
RECOVERY_DISTANCE_ERRORS = 1.0  # the travel after which a distance is used again; a displacement needs a known heading
