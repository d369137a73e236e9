"""Determines a tag's zone from its fixes, with hysteresis at the boundaries. Tags and the host both run this module.

Like the kernel, it uses only signed 32-bit integers and arrays of them, and divides only non-negative values.
`table` is the read-only result of `zones.build_zone_table`. `state` has STATE_WORDS words, which are 0 at first.
Lengths are in centimetres, and coordinates are within +/-2^30. A zone is an index into the rooms, or NO_ZONE.

A dwell is a run of fixes near one position. It normally allows one change of zone, which two fixes must confirm. A tag
in transit has gone further from its last stationary dwell than noise can explain. While it keeps a walking speed, it
takes the zone of each fix at once.
"""

from ..viper import const
from .kernel_runner import FLOOR, MAX_ELAPSED_MS, OK, OUTSIDE, RADIUS_CM, UNKNOWN, X_CM, Y_CM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..viper import Pointer

NO_ZONE = const(-1)

# The table: a header, then a record for each polygon, from the smallest to the largest.
TABLE_END = const(0)  # the index after the last record
TABLE_CLASS_COUNT = const(1)  # the rooms of a classifier, whose kernel gives the room as the floor; else 0
TABLE_HEADER_WORDS = const(2)
# Offsets in a record.
_RECORD_END = const(0)  # the index of the next record
_RECORD_ZONE = const(1)
_RECORD_FLOOR = const(2)
_RECORD_MIN_X = const(3)
_RECORD_MIN_Y = const(4)
_RECORD_MAX_X = const(5)
_RECORD_MAX_Y = const(6)
RECORD_CORNERS = const(7)  # x, y, x, y and so on, with the first corner repeated at the end

# The state.
IS_ZONE_KNOWN = const(0)  # 1 if the tag is known to be in _ZONE, which may be NO_ZONE
_ZONE = const(1)
_ELAPSED_MS = const(2)  # since the last `ok` fix
_HAS_SKIPPED_FIX = const(3)
_MISMATCH_COUNT = const(4)  # consecutive fixes outside _ZONE
_GUARD_COUNT = const(5)  # the remaining fixes with stricter rules
_IS_IN_TRANSIT = const(6)
_REST_X = const(7)  # the rest position: the mean of the last stationary dwell
_REST_Y = const(8)
_SMOOTHED_X = const(9)  # an EMA of the fixes; it lags by the velocity times its time constant
_SMOOTHED_Y = const(10)
_FIX_COUNT = const(11)  # in the dwell; 0 if there is none. A new dwell clears the words from here on
_DWELL_MS = const(12)
_DWELL_FLOOR = const(13)
_ORIGIN_X = const(14)  # the dwell's first fix
_ORIGIN_Y = const(15)
_MEAN_X_Q8 = const(16)  # relative to the origin
_MEAN_Y_Q8 = const(17)
_DISTANCE_RADII_Q8 = const(18)  # of the last fix from the mean
_DEPARTURE_MS = const(19)
_OUTLIER_COUNT = const(20)
_HAS_CHANGED_ZONE = const(21)
STATE_WORDS = const(22)

_FAR_CM = const(1 << 20)  # distances saturate here, so that they fit in Q8
_MAX_FACTOR = const(1 << 14)  # values are scaled below this before they are multiplied
_MIN_RADIUS_CM = const(100)
_MAX_FIRST_RADIUS_CM = const(800)  # a first fix with a larger radius, as from one anchor, is skipped
_CONFIRMING_FIXES = const(2)  # consecutive fixes in another zone, before the zone may change
_MAX_COUNT = const(200)  # counts saturate here; the running mean then becomes an exponential moving average
_STATIONARY_MS = const(15_000)  # after a dwell of this duration, leaving takes more evidence
_GUARD_FIXES = const(4)  # stricter rules apply this long after a stationary dwell, since outliers resemble motion
_TRANSIT_RADII = const(2)  # from the rest position; the fixes of a stationary tag stay nearer
_SMOOTHING_TIME_CONSTANT_MS = const(1000)
_MIN_WALKING_LAG_CM = const(50)  # 0.5 m/s; the fixes of a tag that has just stopped are mostly slower
# Distances of a fix from the mean position of the dwell, in fix radii.
_MOVING_RADII_Q8 = const(154)  # 0.6: a moving tag starts a new dwell
_DEPARTING_RADII_Q8 = const(218)  # 0.85: a stationary tag may be leaving
_DEPARTED_RADII_Q8 = const(333)  # 1.3: it has left, if it moved there gradually or stays there
_MIN_STEP_RADII_Q8 = const(38)  # 0.15: the smallest increase that counts as gradual motion
_MAX_STEP_RADII_Q8 = const(179)  # 0.7: the largest, besides twice the previous distance; more is an outlier
_JUMP_RADII_Q8 = const(589)  # 2.3: more than one outlier scan can displace the position filter
_MAX_JUMP_INTERVAL_MS = const(2500)  # after a longer interval, one outlier can
_MIN_DEPARTURE_MS = const(5000)  # from the first departing fix to the last
# Distances outside the current zone, in fix radii.
_MEAN_MARGIN_RADII_Q8 = const(154)  # 0.6, of the dwell's mean; this always confirms a change
_MOVING_MARGIN_RADII_Q8 = const(38)  # 0.15: required of a tag that seems to move, since a stationary one sometimes does
_GUARD_MARGIN_RADII_Q8 = const(218)  # 0.85: required for the earliest change after a stationary dwell


def _divide(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded towards 0. `denominator` is positive."""
    if numerator < 0:
        return -(-numerator // denominator)
    return numerator // denominator


def _saturate(length: int) -> int:
    if length > _FAR_CM:
        return _FAR_CM
    return -_FAR_CM if length < -_FAR_CM else length


def _compute_norm(x: int, y: int) -> int:
    """Return the length of a vector: within 4% by alpha max plus beta min, then by a Newton step if it is short.

    The result is _FAR_CM if a component reaches that.
    """
    x = x if x > 0 else -x
    y = y if y > 0 else -y
    norm = x if x > y else y
    if norm >= _FAR_CM:
        return _FAR_CM
    estimate = ((x + y) >> 1) + (3 * norm >> 3)  # 7/8 of the larger component and 1/2 of the smaller
    if estimate > norm:
        norm = estimate
    if norm > 0 and norm < _MAX_FACTOR:
        return (norm + (x * x + y * y) // norm) >> 1
    return norm


def _compute_scale_shift(ax: int, ay: int, bx: int, by: int) -> int:
    """Return the right shift after which no value's magnitude exceeds _MAX_FACTOR."""
    magnitude = abs(ax) | abs(ay) | abs(bx) | abs(by)
    shift = 0
    while magnitude >> shift >= _MAX_FACTOR:
        shift += 1
    return shift


def _contains_point(table: "Pointer", record: int, x: int, y: int) -> int:
    """Return 1 if a point is inside the record's polygon or on its edge, by ray casting (the even-odd rule)."""
    is_inside = 0
    for corner in range(record + RECORD_CORNERS, table[record + _RECORD_END] - 2, 2):
        ay = table[corner + 1] - y
        by = table[corner + 3] - y
        if (ay > 0 and by > 0) or (ay < 0 and by < 0):
            continue
        ax = table[corner] - x
        bx = table[corner + 2] - x
        if ax < 0 and bx < 0:
            continue
        if ax <= 0 or bx <= 0:  # within the edge's bounding box, so only a long edge is scaled
            shift = _compute_scale_shift(ax, ay, bx, by)
            cross_product = (ax >> shift) * (by >> shift) - (bx >> shift) * (ay >> shift)
            if cross_product == 0:
                return 1
            if (cross_product > 0) != (by > 0):
                continue
        if (ay > 0) != (by > 0):
            is_inside = 1 - is_inside
    return is_inside


def find_zone(table: "Pointer", x: int, y: int, floor: int) -> int:
    """Return the smallest zone that contains a position, or NO_ZONE."""
    record = TABLE_HEADER_WORDS
    while record < table[TABLE_END]:
        if (
            table[record + _RECORD_FLOOR] == floor
            and x >= table[record + _RECORD_MIN_X]
            and x <= table[record + _RECORD_MAX_X]
            and y >= table[record + _RECORD_MIN_Y]
            and y <= table[record + _RECORD_MAX_Y]
            and _contains_point(table, record, x, y)
        ):
            zone: int = table[record + _RECORD_ZONE]
            return zone
        record = table[record + _RECORD_END]
    return NO_ZONE


def _compute_segment_distance(ax: int, ay: int, bx: int, by: int) -> int:
    """Return the distance from the origin to the segment from a to b, up to _FAR_CM."""
    shift = _compute_scale_shift(ax, ay, bx, by)
    ax >>= shift
    ay >>= shift
    bx >>= shift
    by >>= shift
    if ax * (bx - ax) + ay * (by - ay) >= 0:  # the projection is before a
        distance = _compute_norm(ax, ay)
    elif bx * (bx - ax) + by * (by - ay) <= 0:  # or beyond b
        distance = _compute_norm(bx, by)
    else:
        distance = abs(ax * by - bx * ay) // _compute_norm(bx - ax, by - ay)
    return min(distance, _FAR_CM >> shift) << shift


def _compute_edge_distance(table: "Pointer", record: int, x: int, y: int) -> int:
    """Return the distance from a point to the nearest edge of the record's polygon, up to _FAR_CM."""
    distance = _FAR_CM
    for corner in range(record + RECORD_CORNERS, table[record + _RECORD_END] - 2, 2):
        segment_distance = _compute_segment_distance(
            table[corner] - x, table[corner + 1] - y, table[corner + 2] - x, table[corner + 3] - y
        )
        distance = min(distance, segment_distance)
    return distance


def compute_zone_distance(table: "Pointer", zone: int, x: int, y: int, floor: int) -> int:
    """Return the distance from a position to `zone`, up to 2^20 cm, or 0 inside it. NO_ZONE is the space between."""
    containing_zone = find_zone(table, x, y, floor)
    if containing_zone == zone:
        return 0
    to_zone = _FAR_CM
    to_exit = _FAR_CM
    record = TABLE_HEADER_WORDS
    while record < table[TABLE_END]:
        if table[record + _RECORD_FLOOR] == floor:
            if table[record + _RECORD_ZONE] == containing_zone:
                to_exit = min(to_exit, _compute_edge_distance(table, record, x, y))
            elif table[record + _RECORD_ZONE] == zone:
                if _contains_point(table, record, x, y):  # in a smaller zone within it, whose edge then counts
                    zone = NO_ZONE
                else:
                    to_zone = min(to_zone, _compute_edge_distance(table, record, x, y))
        record = table[record + _RECORD_END]
    return to_exit if zone == NO_ZONE else to_zone


def _start_dwell(state: "Pointer", fix_words: "Pointer") -> None:
    for index in range(_FIX_COUNT, STATE_WORDS):
        state[index] = 0
    state[_FIX_COUNT] = 1
    state[_DWELL_FLOOR] = fix_words[FLOOR]
    state[_ORIGIN_X] = fix_words[X_CM]
    state[_ORIGIN_Y] = fix_words[Y_CM]


def _is_departing(state: "Pointer", radii_q8: int) -> int:
    """Record a fix that is `radii_q8` from the dwell's mean, and return 1 if the tag moves away or stays away."""
    previous_radii_q8 = state[_DISTANCE_RADII_Q8]
    state[_DISTANCE_RADII_Q8] = radii_q8
    if radii_q8 <= _DEPARTING_RADII_Q8:
        state[_DEPARTURE_MS] = 0
        return 0
    if previous_radii_q8 > _DEPARTING_RADII_Q8:
        state[_DEPARTURE_MS] = min(state[_DEPARTURE_MS] + state[_ELAPSED_MS], _MIN_DEPARTURE_MS)
    step_radii_q8 = radii_q8 - previous_radii_q8
    is_gradual = step_radii_q8 > _MIN_STEP_RADII_Q8 and step_radii_q8 < 2 * previous_radii_q8 + _MAX_STEP_RADII_Q8
    if is_gradual and state[_ELAPSED_MS] < _MIN_DEPARTURE_MS:  # over a longer interval, walking is a jump
        return 1
    fix_count = max(state[_OUTLIER_COUNT], state[_MISMATCH_COUNT])
    return int(state[_DEPARTURE_MS] == _MIN_DEPARTURE_MS and fix_count > _CONFIRMING_FIXES)


def _update_dwell(state: "Pointer", fix_words: "Pointer", radius: int) -> int:
    """Add the fix to the dwell or start a new one, and return 1 if the tag is moving."""
    dx = _saturate(fix_words[X_CM] - state[_ORIGIN_X]) - (state[_MEAN_X_Q8] >> 8)
    dy = _saturate(fix_words[Y_CM] - state[_ORIGIN_Y]) - (state[_MEAN_Y_Q8] >> 8)
    radii_q8 = (_compute_norm(dx, dy) << 8) // radius
    state[_DWELL_MS] = min(state[_DWELL_MS] + state[_ELAPSED_MS], _STATIONARY_MS)
    is_stationary = state[_DWELL_MS] == _STATIONARY_MS
    state[_GUARD_COUNT] = _GUARD_FIXES if is_stationary else max(state[_GUARD_COUNT] - 1, 0)
    is_outlier = radii_q8 > (_DEPARTED_RADII_Q8 if is_stationary else _MOVING_RADII_Q8)
    state[_OUTLIER_COUNT] = min(state[_OUTLIER_COUNT] + 1, _MAX_COUNT) if is_outlier else 0
    is_moving = _is_departing(state, radii_q8) or not is_stationary
    if fix_words[FLOOR] != state[_DWELL_FLOOR] or (is_outlier and is_moving):
        _start_dwell(state, fix_words)
        return 1
    if state[_FIX_COUNT] < _MAX_COUNT:
        state[_FIX_COUNT] += 1
    state[_MEAN_X_Q8] += _divide(dx * 256, state[_FIX_COUNT])
    state[_MEAN_Y_Q8] += _divide(dy * 256, state[_FIX_COUNT])
    return int(is_moving)


def _smooth_coordinate(smoothed: int, coordinate: int, elapsed_ms: int) -> int:
    """Return the EMA `smoothed` after a new `coordinate`."""
    lag = _saturate(coordinate - smoothed)
    return coordinate - _divide(lag * _SMOOTHING_TIME_CONSTANT_MS, _SMOOTHING_TIME_CONSTANT_MS + elapsed_ms)


def _update_transit(state: "Pointer", fix_words: "Pointer", radius: int) -> int:
    """Update the rest position or the speed, and return 1 if a tag in transit has walked out of its zone."""
    x = fix_words[X_CM]
    y = fix_words[Y_CM]
    if state[_DWELL_MS] == _STATIONARY_MS:
        state[_IS_IN_TRANSIT] = 0
        state[_REST_X] = state[_ORIGIN_X] + (state[_MEAN_X_Q8] >> 8)
        state[_REST_Y] = state[_ORIGIN_Y] + (state[_MEAN_Y_Q8] >> 8)
        state[_SMOOTHED_X] = x
        state[_SMOOTHED_Y] = y
        return 0
    state[_SMOOTHED_X] = _smooth_coordinate(state[_SMOOTHED_X], x, state[_ELAPSED_MS])
    state[_SMOOTHED_Y] = _smooth_coordinate(state[_SMOOTHED_Y], y, state[_ELAPSED_MS])
    if not state[_IS_IN_TRANSIT] and not state[_GUARD_COUNT]:
        state[_IS_IN_TRANSIT] = int(_compute_norm(x - state[_REST_X], y - state[_REST_Y]) > _TRANSIT_RADII * radius)
    if not state[_IS_IN_TRANSIT] or not state[_MISMATCH_COUNT]:
        return 0
    lag = _compute_norm(x - state[_SMOOTHED_X], y - state[_SMOOTHED_Y])
    return int(lag > _MIN_WALKING_LAG_CM and lag << 8 > _MIN_STEP_RADII_Q8 * radius)


def _is_change_confirmed(table: "Pointer", state: "Pointer", fix_words: "Pointer", radius: int, is_moving: int) -> int:
    """Return 1 if a fix outside the current zone, with those before it, is evidence enough to change the zone."""
    x = fix_words[X_CM]
    y = fix_words[Y_CM]
    # The kernel holds a stationary tag's position until it detects motion, so a jump needs no further confirmation.
    has_jumped = (
        state[_GUARD_COUNT] > 0
        and state[_ELAPSED_MS] < _MAX_JUMP_INTERVAL_MS
        and _compute_norm(x - state[_REST_X], y - state[_REST_Y]) << 8 > _JUMP_RADII_Q8 * radius
    )
    if has_jumped and compute_zone_distance(table, state[_ZONE], x, y, fix_words[FLOOR]) > radius:
        return 1
    if state[_MISMATCH_COUNT] < _CONFIRMING_FIXES:
        return 0
    if state[_HAS_CHANGED_ZONE] or not is_moving:
        mean_x = state[_ORIGIN_X] + (state[_MEAN_X_Q8] >> 8)
        mean_y = state[_ORIGIN_Y] + (state[_MEAN_Y_Q8] >> 8)
        if find_zone(table, mean_x, mean_y, fix_words[FLOOR]) == state[_ZONE]:
            return 0
        if state[_HAS_CHANGED_ZONE] or state[_FIX_COUNT] <= 2 * _CONFIRMING_FIXES:
            mean_distance = compute_zone_distance(table, state[_ZONE], mean_x, mean_y, fix_words[FLOOR])
            if mean_distance << 8 < _MEAN_MARGIN_RADII_Q8 * radius:
                return 0
    margin_radii_q8 = _MOVING_MARGIN_RADII_Q8 * is_moving
    if state[_GUARD_COUNT] and state[_MISMATCH_COUNT] == _CONFIRMING_FIXES:
        margin_radii_q8 = _GUARD_MARGIN_RADII_Q8
    return int(compute_zone_distance(table, state[_ZONE], x, y, fix_words[FLOOR]) << 8 >= margin_radii_q8 * radius)


def _add_position(table: "Pointer", state: "Pointer", fix_words: "Pointer") -> None:
    """Update the dwell and the zone with an `ok` fix."""
    radius = _saturate(fix_words[RADIUS_CM]) if fix_words[RADIUS_CM] > _MIN_RADIUS_CM else _MIN_RADIUS_CM
    if not state[_FIX_COUNT]:
        if radius > _MAX_FIRST_RADIUS_CM and not state[_HAS_SKIPPED_FIX]:
            state[_HAS_SKIPPED_FIX] = 1
            state[IS_ZONE_KNOWN] = 0
            return
        _start_dwell(state, fix_words)
        state[_DWELL_MS] = _STATIONARY_MS
    if fix_words[FLOOR] != state[_DWELL_FLOOR]:  # the kernel has filtered the floor
        state[IS_ZONE_KNOWN] = 0
    zone = find_zone(table, fix_words[X_CM], fix_words[Y_CM], fix_words[FLOOR])
    state[_MISMATCH_COUNT] = min(state[_MISMATCH_COUNT] + 1, _MAX_COUNT) if zone != state[_ZONE] else 0
    is_moving = _update_dwell(state, fix_words, radius)
    has_walked_out = _update_transit(state, fix_words, radius)
    if state[_IS_IN_TRANSIT]:  # below a walking speed it has probably just stopped, while its fixes still scatter
        is_moving = 0
    if (
        has_walked_out
        or not state[IS_ZONE_KNOWN]
        or (state[_MISMATCH_COUNT] and _is_change_confirmed(table, state, fix_words, radius, is_moving))
    ):
        # A walking tag may stop at the boundary, so its dwell can still correct the zone.
        state[_HAS_CHANGED_ZONE] = int(state[IS_ZONE_KNOWN] and not has_walked_out)
        set_zone(state, zone)
        state[_MISMATCH_COUNT] = 0


def set_zone(state: "Pointer", zone: int) -> None:
    """Make `zone` the tag's known zone, so that leaving it takes the usual evidence."""
    state[_ZONE] = zone
    state[IS_ZONE_KNOWN] = 1


def update_zone(table: "Pointer", state: "Pointer", status: int, fix_words: "Pointer", elapsed_ms: int) -> int:
    """Update `state` with one fix, and return the tag's zone, or NO_ZONE if it is in none or that is not known.

    `status` and `fix_words` are the kernel's output. `elapsed_ms` is the time since the previous fix, up to
    MAX_ELAPSED_MS; a negative time resets the state, as does an outside or `unknown` fix. Any other fix that is not
    `ok` leaves the zone unchanged.
    """
    if elapsed_ms < 0 or status == UNKNOWN or status & OUTSIDE:
        for index in range(STATE_WORDS):
            state[index] = 0
    else:
        state[_ELAPSED_MS] = min(state[_ELAPSED_MS] + elapsed_ms, MAX_ELAPSED_MS)
    if status == OK:
        if table[TABLE_END] > TABLE_HEADER_WORDS:
            _add_position(table, state, fix_words)
        else:
            set_zone(state, fix_words[FLOOR] if table[TABLE_CLASS_COUNT] else NO_ZONE)
        state[_ELAPSED_MS] = 0
    zone: int = state[_ZONE] if state[IS_ZONE_KNOWN] else NO_ZONE
    return zone
