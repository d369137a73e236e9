// The test harness of an exported header: the calls that a user's firmware makes for one fix.
#include "radiofix_model.h"

__attribute__((section(".trailer"))) const uint32_t tracker_bytes = sizeof(radiofix_tracker_t);

// `scan` is a count, then (anchor index, RSSI code) pairs. `result` gets the words of c_header.RESULT_FIELDS.
__attribute__((section(".entry"))) void compute_fix(radiofix_tracker_t *tracker, const uint16_t *scan,
                                                    int32_t elapsed_ms, int32_t *result) {
    const uint16_t *end = scan + 1 + 2 * scan[0];
    for (const uint16_t *pair = scan + 1; pair < end; pair += 2) {
        radiofix_add_reading_half_dbm(tracker, pair[0], pair[1] - 255);  // the code of 0 dBm is 255
    }
    radiofix_fix_t fix = radiofix_update(tracker, elapsed_ms);
    result[0] = (int32_t)fix.status;
    result[1] = fix.has_position;
    result[2] = fix.is_outside;
    result[3] = fix.x_cm;
    result[4] = fix.y_cm;
    result[5] = fix.z_cm;
    result[6] = fix.radius_cm;
    result[7] = fix.floor;
    result[8] = fix.room_index;
}
