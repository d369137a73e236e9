// Runs the scan records on standard input through an exported header, and writes each fix's words.
#include <stdio.h>

#include "c_header_caller.c"

int main(void) {
    static radiofix_tracker_t tracker;
    static uint16_t scan[1 + 2 * RADIOFIX_ANCHOR_COUNT];
    int32_t elapsed_ms_and_size[2];
    int32_t result[9];
    while (fread(elapsed_ms_and_size, sizeof elapsed_ms_and_size, 1, stdin)) {
        if (!fread(scan, (size_t)elapsed_ms_and_size[1], 1, stdin)) {
            return 1;
        }
        compute_fix(&tracker, scan, elapsed_ms_and_size[0], result);
        fwrite(result, sizeof result, 1, stdout);
    }
    return 0;
}
