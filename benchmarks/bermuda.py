"""Bermuda's rule for a device's area, as a baseline: the nearest scanner by filtered distance, with hysteresis.

It is written from the behaviour of Bermuda (github.com/agittins/bermuda), and has its default settings.
"""

import itertools
from collections import deque

UPDATE_INTERVAL_S = 1.05
RSSI_AT_1M_DBM = -55
PATH_LOSS_EXPONENT = 3
MAX_SPEED_M_S = 3
SPEED_SAMPLE_COUNT = 10
SMOOTHING_SAMPLE_COUNT = 20
DISTANCE_TIMEOUT_S = 30
MAX_CHALLENGER_AGE_S = 10
MAX_RADIUS_M = 20
OUTRIGHT_MARGIN = 0.30  # of the mean of the two distances
SUSTAINED_MARGIN = 0.15
SUSTAINED_SAMPLE_COUNT = 5
MIN_SUSTAINED_SAMPLE_COUNT = 4


class DistanceFilter:
    """One scanner's distance to the device, which follows the lower envelope of the raw distances."""

    def __init__(self):
        self.readings = deque(maxlen=SPEED_SAMPLE_COUNT)  # time and raw distance, newest first
        self.samples_m = deque(maxlen=SMOOTHING_SAMPLE_COUNT)  # one for each update, newest first
        self.distance_m = None

    def add_reading(self, time_s, rssi_dbm):
        self.readings.appendleft((time_s, 10 ** ((RSSI_AT_1M_DBM - rssi_dbm) / (10 * PATH_LOSS_EXPONENT))))

    def is_receding_too_fast(self):
        (time_s, raw_m), *earlier = self.readings
        speeds_m_s = [(raw_m - old_m) / (time_s - old_s) for old_s, old_m in earlier if old_s < time_s]
        return bool(speeds_m_s) and speeds_m_s[0] >= 0 and max(speeds_m_s) > MAX_SPEED_M_S

    def update(self, now_s):
        time_s, raw_m = self.readings[0]
        if now_s - time_s > DISTANCE_TIMEOUT_S:
            self.samples_m.clear()
            self.distance_m = None
            return
        self.samples_m.appendleft(self.samples_m[0] if self.samples_m and self.is_receding_too_fast() else raw_m)
        self.distance_m = sum(min(raw_m, low_m) for low_m in itertools.accumulate(self.samples_m, min))
        self.distance_m /= len(self.samples_m)

    def beats(self, incumbent, now_s):
        """Return whether this scanner takes the device from `incumbent`, which may be None."""
        if self.distance_m is None or self.distance_m > MAX_RADIUS_M:
            return False
        if now_s - self.readings[0][0] > MAX_CHALLENGER_AGE_S:
            return False
        if incumbent is None or incumbent.distance_m is None:
            return True
        margin = 2 * (incumbent.distance_m - self.distance_m) / (incumbent.distance_m + self.distance_m)
        worst_m = max(itertools.islice(self.samples_m, SUSTAINED_SAMPLE_COUNT))
        incumbent_best_m = min(itertools.islice(incumbent.samples_m, SUSTAINED_SAMPLE_COUNT))
        is_sustained = len(self.samples_m) >= MIN_SUSTAINED_SAMPLE_COUNT and worst_m < incumbent_best_m
        return margin >= (SUSTAINED_MARGIN if is_sustained else OUTRIGHT_MARGIN)


def track_nearest_scanner(packets, update_times_s):
    """Return the winning scanner, or None, at each update. `packets` are (time, scanner, RSSI), in order of time.

    Like Bermuda, an update sees only each scanner's last packet.
    """
    pending = deque(packets)
    filters = {}
    winner = None
    winners = []
    for now_s in update_times_s:
        latest = {}
        while pending and pending[0][0] <= now_s:
            time_s, scanner, rssi_dbm = pending.popleft()
            latest[scanner] = time_s, rssi_dbm
        for scanner, reading in latest.items():
            filters.setdefault(scanner, DistanceFilter()).add_reading(*reading)
        for distance_filter in filters.values():
            distance_filter.update(now_s)
        for scanner, distance_filter in filters.items():
            if distance_filter.beats(filters.get(winner), now_s):
                winner = scanner
        winners.append(winner)
    return winners
