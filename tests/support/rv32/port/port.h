// What the port's source files share.

#include "py/runtime.h"
#include "hints.h"

// Sent with every message to the stubs. bridge.py has the same layout.
typedef struct {
    uint32_t instruction_count; // 0 under qemu
    uint32_t allocated_bytes; // since boot, including what has been freed
    uint32_t heap_bytes; // all areas of the Python heap
    uint32_t free_bytes; // after the last collection
    uint32_t code_bytes; // machine code, which an ESP32-C3 keeps in the system heap
    uint32_t collection_count;
} usage_t;

// main.c
usage_t get_usage(void);
mp_obj_t execute_source(const char *source, size_t size);

// remote.c
extern const struct remote_object board_object;
int call_linux(int number, int first, const void *second, int third);
void serve_requests(void);

// profiling.c
void name_machine_code(const void *code);
