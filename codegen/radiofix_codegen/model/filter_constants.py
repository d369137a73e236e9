"""The tracker's constants, shared by the kernel and its floating-point reference. They are the same on every site.

Only a walked survey replaces three of them, in its model's FilterSettings.

docs/methods.md has the equations. Variances and standard deviations (std) of position are per axis. A cost is a
negative log-likelihood in nats, and EMA stands for exponential moving average.
"""

from typing import NamedTuple

# The adaptive filter.
MIN_PROCESS_NOISE_M2_S = 0.65  # enough to follow a person who starts walking
PROCESS_NOISE_BANDWIDTH_FRACTION = 0.7  # of the squared kernel bandwidth, per second; with less, a coarse map lags
INITIAL_SPEED_M_S = 2.7  # a tag may be running when its track starts
MAX_SPEED_M_S = 6.0
SPEED_TIME_CONSTANT_S = 9.0
CORRECTION_WEIGHT = 1.75  # above 1, because the gate truncates the corrections that would indicate a higher speed
CORRELATED_ERROR_M = 0.7  # the error that consecutive scans have in common, which filtering cannot reduce
CORRELATED_ERROR_FRACTION = 0.6  # limits CORRELATED_ERROR_M to this fraction of the model's expected error
ERROR_CORRELATION_TIME_S = 1.0  # at shorter scan intervals, the measurement noise is scaled up in proportion
MIN_SCAN_INTERVAL_S = 0.05  # bounds that scaling
COASTING_PROCESS_NOISE_M2_S = 3.0  # added while no anchor is detected
MAX_GAP_S = 600.0  # a longer interval between scans resets the track

# The papers' Kalman filter.
VELOCITY_TIME_CONSTANT_S = 5.0
MAX_KALMAN_GAP_S = 60.0

# The search over reference points.
CUTOFF_BITS = 7  # a point whose weight is below 2^-7 of the largest weight is dropped
MAX_CUTOFF_BITS = 12  # the resolution of the kernel's weights
GATE_VARIANCES = 4.25  # the validation gate's squared radius; it holds 88% of the prediction's probability
RADIO_MAP_GATE_VARIANCES = 6.0  # holds 95%, since a scan of few anchors corrects a wrong prediction slowly
MAX_GATE_VARIANCES = 16.0  # four stds, for a walked survey; the kernel's prior cost overflows 32 bits above 22
WALKED_MIN_SCANS_TO_RESET = 8  # in a walked survey, a few poor matches are more often a gap than a lost track
MIN_GATE_BANDWIDTHS = 3.75  # 1.5 grid spacings, so that a track on a coarse map can reach the adjacent points
TRACKED_PRIOR_WEIGHT = 0.18  # the map's prior counts for less when the filter supplies a prediction
TRACKED_LIKELIHOOD_EXPONENT = 0.8  # below 1, because consecutive scans repeat a radio map's error
MIN_TRACKED_RADIUS_SCALE = 2.0  # on a precise map, single scans suggest less than a tracked fix needs, which also lags
FLOOR_TIME_CONSTANT_S = 2.0
FLOOR_HYSTERESIS = 3 / 16  # added to the current floor's probability, so that the floor does not oscillate
MIN_FLOOR_STEP_S = 0.05  # added to the interval, so that scans with equal times still count

# A room classifier's rooms use the floor's filter. A walking tag changes room every few seconds, so it must lag little.
ROOM_TIME_CONSTANT_S = 0.5
ROOM_HYSTERESIS = 0.15  # a scan that clearly favours another room exceeds this at once
RESIDENT_AFTER_S = 45.0  # a tag that stays in one room for this long, or begins a track, is probably stationary
RESIDENT_HYSTERESIS = 0.45
ROOM_RESET_INTERVAL_S = 3.0  # a tag can cross a room in this time, so such a scan is not filtered

# The tag's gain offset, which is common to the RSSI of all anchors.
GAIN_OFFSET_STD_DB = 4.0  # between boards
MAX_GAIN_OFFSET_DB = 20.0
MAX_RESIDUAL_STDS = 2.5  # residuals are clipped to this, or an offset could explain a wrong reference point
GAIN_OFFSET_PENALTY_NATS = 1.75  # the cost of assuming a further offset in one scan
GAIN_OFFSET_INITIAL_COUNT = 4  # readings: the weight of the zero-mean prior; with more, a weak tag is misplaced
GAIN_OFFSET_FREEZE_S = 8.0  # a tag that is stationary for this long repeats one position's map error, not an offset
GAIN_OFFSET_MAX_COUNT = 1500  # readings; limits the running mean, so that it keeps adapting
RSSI_MARGIN_DB = 30.0  # a reading is clipped to the map's RSSI range plus this margin

# The residual EMA of each anchor, which reveals an outdated map. _STDS is in units of the RSSI noise std.
RESIDUAL_EMA_TIME_CONSTANT_S = 8.0
RESIDUAL_EMA_MIN_SCANS = 6  # the EMA spans at least this many scans, however long their interval is
RESIDUAL_EMA_STATIONARY_WEIGHT = 0.625  # a stationary tag repeats one position's multipath error in every scan
RESIDUAL_EMA_DEAD_BAND_STDS = 0.7  # the part of an EMA beyond this is subtracted from that anchor's RSSI
RESIDUAL_EMA_TYPICAL_STDS = 0.33  # above this std of the EMAs across anchors, the radius is inflated
RESIDUAL_EMA_DOUBTFUL_STDS = 0.66  # above this one, the fix is doubtful
VARIANCE_INFLATION_SLOPE = 1.3  # inflation = slope * (variance of the EMAs / typical variance - 1)
MAX_VARIANCE_INFLATION = 4.0

# A scan is static if fewer than half of its readings changed by MIN_RSSI_CHANGE_DB. It repeats the previous scan's
# error, so after several the map's prior counts in full, as it does for a single scan.
MIN_RSSI_CHANGE_DB = 2.0
STATIC_SCAN_COUNT = 4

# A stuck anchor repeats one RSSI while the others vary. It counts as not detected until its RSSI changes.
STUCK_REPEAT_COUNT = 4  # after scans that vary; with 3 dB of fading, 1 reading in 10,000 is a false positive
STUCK_MIN_READING_COUNT = 3  # excluding stuck anchors leaves at least this many readings
STUCK_INFLATION_ANCHORS = 12.0  # divided by the number of anchors, since the radius was calibrated with all of them

# A scan of one anchor.
RELIABLE_RSSI_DBM = -85.0  # 12 dB above a receiver's sensitivity, so an anchor at this mean is nearly always detected
SPARSE_SITE_FRACTION = 0.05  # if this many reference points have one anchor in range, such a scan is normal

# The `outside` flag: a bounded cumulative sum of the log-likelihood ratio of points outside the site to points inside.
OUTSIDE_MAX_STEP_NATS = 3.0  # the limit of one scan's contribution
OUTSIDE_THRESHOLD_NATS = 5.0
OUTSIDE_MAX_NATS = 10.0


class Tolerance(NamedTuple):
    """A distance limit: radii * radius + min(length_m, max_length_radii * radius), for the radius of a fix."""

    radii: float
    length_m: float
    max_length_radii: float


# Stationarity: the fix and its recent mean must each stay within a tolerance of the mean since the tag stopped.
STATIONARY_AFTER_S = 20.0
STATIONARY_MEAN_TIME_CONSTANT_S = 56.0  # also the time after which the tag reports that mean as its position
RECENT_MEAN_TIME_CONSTANT_S = 6.0
FIX_TOLERANCE = Tolerance(radii=0.8, length_m=0.5, max_length_radii=1.0)
RECENT_MEAN_TOLERANCE = Tolerance(radii=0.13, length_m=0.25, max_length_radii=0.4)
STATIONARY_HYSTERESIS_RADII = 0.15  # added to RECENT_MEAN_TOLERANCE once the tag is stationary
# Both tolerances grow with the scan interval, since infrequent scans are smoothed less.
INTERVAL_TOLERANCE_RADII_PER_S = 1000 / 2**14  # a power of two per ms, so that the kernel can shift
MAX_INTERVAL_TOLERANCE_RADII = 0.4
