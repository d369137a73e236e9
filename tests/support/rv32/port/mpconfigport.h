// The options of MicroPython's ESP32 port that affect the interpreter, with the values that they have on an ESP32-C3.

#include <alloca.h>
#include <stddef.h>
#include <stdint.h>

#define MICROPY_CONFIG_ROM_LEVEL (MICROPY_CONFIG_ROM_LEVEL_EXTRA_FEATURES)
#define MICROPY_OBJ_REPR (MICROPY_OBJ_REPR_A)
#define MICROPY_FLOAT_IMPL (MICROPY_FLOAT_IMPL_FLOAT)
#define MICROPY_LONGINT_IMPL (MICROPY_LONGINT_IMPL_MPZ)
#define MICROPY_ERROR_REPORTING (MICROPY_ERROR_REPORTING_NORMAL)
#define MICROPY_ALLOC_PATH_MAX (128)
#define MICROPY_EMIT_RV32 (1)
#define MICROPY_ENABLE_EMERGENCY_EXCEPTION_BUF (1)
#define MICROPY_ENABLE_GC (1)
#define MICROPY_GC_SPLIT_HEAP (1)
#define MICROPY_GC_SPLIT_HEAP_AUTO (1)
#define MICROPY_MODULE_FROZEN_STR (1)
#define MICROPY_OPT_COMPUTED_GOTO (1)
#define MICROPY_PERSISTENT_CODE_LOAD (1)
#define MICROPY_PY_ALL_INPLACE_SPECIAL_METHODS (1)
#define MICROPY_PY_IO_BUFFEREDWRITER (1)
#define MICROPY_PY_STR_BYTES_CMP_WARN (1)
#define MICROPY_PY_SYS_PLATFORM "esp32"
#define MICROPY_PY_THREAD (1)
#define MICROPY_PY_THREAD_GIL (1)
#define MICROPY_PY_THREAD_GIL_VM_DIVISOR (32)
#define MICROPY_READER_VFS (1)
#define MICROPY_SCHEDULER_DEPTH (8)
#define MICROPY_SCHEDULER_STATIC_NODES (1)
#define MICROPY_STACK_CHECK_MARGIN (1024)
#define MICROPY_USE_INTERNAL_ERRNO (0)
#define MICROPY_VFS (1)
#define MICROPY_WARNINGS (1)
#define FIRST_HEAP_BYTES (64 * 1024)
#define STACK_BYTES (16 * 1024)

// The virtual board's stubs supply `time` and `select`. The other features need a console or a real clock.
#define MICROPY_PY_TIME (0)
#define MICROPY_PY_SELECT (0)
#define MICROPY_PY_ASYNCIO (0)
#define MICROPY_PY_BUILTINS_INPUT (0)
#define MICROPY_PY_FRAMEBUF (0)

#define MICROPY_BOARD_BUILD_NAME "ESP32_GENERIC_C3"
#define MICROPY_HW_BOARD_NAME "virtual board"
#define MICROPY_HW_MCU_NAME "ESP32C3"
#define MP_STATE_PORT MP_STATE_VM
#define MP_SSIZE_MAX (0x7fffffff)
#define MP_PLAT_ALLOC_HEAP(size) allocate_heap_area(size)
#define MP_PLAT_FREE_HEAP(area) free_heap_area(area)
#define MP_PLAT_COMMIT_EXEC(code, size, relocations) commit_machine_code(code, size, relocations)
#define MICROPY_PY_RANDOM_SEED_INIT_FUNC (get_random_seed())

typedef int32_t mp_int_t;
typedef uint32_t mp_uint_t;
typedef long mp_off_t;

void *allocate_heap_area(size_t size);
void free_heap_area(void *area);
void *commit_machine_code(void *code, size_t size, void *relocations);
uint32_t get_random_seed(void);
