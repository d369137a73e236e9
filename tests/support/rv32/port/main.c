// Start-up and memory of a MicroPython that runs as an RV32 Linux program, with an ESP32-C3's heap and stack.

#include <stdlib.h>
#include <string.h>

#include "extmod/vfs.h"
#include "extmod/vfs_lfs.h"
#include "py/compile.h"
#include "py/cstack.h"
#include "py/gc.h"
#include "py/mperrno.h"
#include "py/mphal.h"
#include "py/persistentcode.h"
#include "shared/runtime/gchelper.h"

#include "port.h"

#define BOARD MP_OBJ_FROM_PTR(&board_object)
#define ESPNOW_MODULE_BYTES 1470 // the buffer that the chip's espnow module allocates when any node imports it

extern char code_start[], code_end[], stack_top[]; // from link.ld
static usage_t usage;
static size_t system_heap_bytes; // for the Python heap and machine code together
static mp_state_thread_t *thread_state;

// No module is frozen, but sys.path has ".frozen" as on the chip.
const char mp_frozen_names[] = "", mp_frozen_str_content[] = "";
const uint32_t mp_frozen_str_sizes[] = {0};

__asm__ (
    ".globl _start\n_start:\n"
    ".option push\n.option norelax\nla gp, __global_pointer$\n.option pop\n"
    "la sp, stack_top\nla tp, thread_storage\nj main\n");

static size_t get_bytes_since_collection(void) {
    return MP_STATE_MEM(gc_alloc_amount) * MICROPY_BYTES_PER_GC_BLOCK;
}

usage_t get_usage(void) {
    usage_t current = usage;
    current.instruction_count = SEND_HINT(HINT_READ_COUNT, 0, 0);
    current.allocated_bytes += get_bytes_since_collection();
    return current;
}

void *allocate_heap_area(size_t size) {
    size_t *block = malloc(sizeof(size_t) + size);
    usage.heap_bytes += block[0] = size;
    return block + 1;
}

void free_heap_area(void *area) {
    size_t *block = (size_t *)area - 1;
    usage.heap_bytes -= block[0];
    free(block);
}

size_t gc_get_max_new_split(void) {
    return MAX((int)(system_heap_bytes - usage.heap_bytes - usage.code_bytes), 0);
}

void *commit_machine_code(void *code, size_t size, void *relocations) {
    char *target = code_start + usage.code_bytes;
    if (size > gc_get_max_new_split() || target + size > code_end) {
        m_malloc_fail(size);
    }
    usage.code_bytes += (size + 3) & ~3;
    if (relocations) {
        mp_native_relocate(relocations, code, (uintptr_t)target);
    }
    name_machine_code(target);
    return memcpy(target, code, size);
}

void gc_collect(void) {
    usage.allocated_bytes += get_bytes_since_collection();
    gc_collect_start();
    gc_helper_collect_regs_and_stack();
    gc_collect_end();
    PAUSE_COUNTING();
    gc_info_t info;
    gc_info(&info);
    usage.free_bytes = info.free;
    usage.collection_count++;
    RESUME_COUNTING();
}

// Runs `source` as the main module. Returns its traceback as bytes, which are empty if it succeeds.
mp_obj_t execute_source(const char *source, size_t size) {
    nlr_buf_t handler;
    if (nlr_push(&handler) == 0) {
        mp_lexer_t *lexer = mp_lexer_new_from_str_len(MP_QSTR__lt_stdin_gt_, source, size, 0);
        mp_parse_tree_t tree = mp_parse(lexer, MP_PARSE_FILE_INPUT);
        mp_call_function_0(mp_compile(&tree, MP_QSTR__lt_stdin_gt_, false));
        nlr_pop();
        return mp_const_empty_bytes;
    }
    vstr_t text;
    mp_print_t printer;
    vstr_init_print(&text, 0, &printer);
    mp_obj_print_exception(&printer, MP_OBJ_FROM_PTR(handler.ret_val));
    return mp_obj_new_bytes_from_vstr(&text);
}

int main(void) {
    thread_state = &mp_state_ctx.thread;
    mp_cstack_init_with_top(stack_top, STACK_BYTES);
    char *heap = allocate_heap_area(FIRST_HEAP_BYTES);
    gc_init(heap, heap + FIRST_HEAP_BYTES);
    mp_init();
    mp_obj_list_append(mp_sys_path, MP_OBJ_NEW_QSTR(qstr_from_str("/lib")));
    system_heap_bytes = mp_obj_get_int(mp_load_attr(BOARD, MP_QSTR_system_heap_bytes));
    // What the chip's _boot.py does.
    mp_obj_t filesystem = mp_call_function_1(MP_OBJ_FROM_PTR(&mp_type_vfs_lfs2), mp_load_attr(BOARD, MP_QSTR_flash));
    mp_call_function_2(MP_OBJ_FROM_PTR(&mp_vfs_mount_obj), filesystem, MP_OBJ_NEW_QSTR(MP_QSTR__slash_));
    gc_collect();
    void *volatile espnow_buffer = m_malloc(ESPNOW_MODULE_BYTES); // on the stack, so that it is never collected
    serve_requests();
    return !espnow_buffer;
}

uint32_t get_random_seed(void) {
    return mp_obj_get_int(mp_load_attr(BOARD, MP_QSTR_seed));
}

void mp_hal_set_interrupt_char(int character) {
    mp_call_function_1(mp_load_attr(BOARD, MP_QSTR_kbd_intr), MP_OBJ_NEW_SMALL_INT(character));
}

uint64_t mp_hal_time_ns(void) {
    return 0; // only for the modification times of files
}

void nlr_jump_fail(void *exception) {
    mp_obj_print_exception(&mp_plat_print, MP_OBJ_FROM_PTR(exception));
    for (;;) {
        call_linux(SYSCALL_EXIT, EXIT_FAILURE, NULL, 0);
    }
}

mp_state_thread_t *mp_thread_get_state(void) {
    return thread_state;
}

void mp_thread_set_state(mp_state_thread_t *state) {
    thread_state = state;
}

mp_uint_t mp_thread_create(void *(*entry)(void *), void *argument, size_t *stack_size) {
    mp_raise_OSError(MP_EPERM);
}

mp_uint_t mp_thread_get_id(void) {
    return 1;
}

int mp_thread_mutex_lock(mp_thread_mutex_t *mutex, int wait) {
    return 1;
}

void mp_thread_mutex_init(mp_thread_mutex_t *mutex) {}
void mp_thread_mutex_unlock(mp_thread_mutex_t *mutex) {}
void mp_thread_start(void) {}
void mp_thread_finish(void) {}
