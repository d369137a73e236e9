// Tells the counting emulator the names of the Python functions that run. The linker's --wrap inserts the hooks.

#include <string.h>

#include "py/bc.h"
#include "py/objfun.h"
#include "py/persistentcode.h"

#include "port.h"

#define MAX_NAME_BYTES 160

static const char *loading_path = "";
static unsigned loaded_function_count; // of the module at loading_path

// Returns "SOURCE:FUNCTION", or "SOURCE:#INDEX" if `function` is NULL, in a static buffer.
static const char *format_name(const char *source, const char *function, unsigned index) {
    static char name[MAX_NAME_BYTES];
    vstr_t text;
    vstr_init_fixed_buf(&text, sizeof(name), name);
    if (function) {
        vstr_printf(&text, "%s:%s", source, function);
    } else {
        vstr_printf(&text, "%s:#%u", source, index);
    }
    return vstr_null_terminated_str(&text);
}

// Viper functions have no name in a .mpy file, so they are numbered in the order of their definitions.
void name_machine_code(const void *code) {
    PAUSE_COUNTING();
    SEND_HINT(HINT_NAME_CODE, format_name(loading_path, NULL, loaded_function_count++), code);
    RESUME_COUNTING();
}

void __real_mp_raw_code_load_file(qstr path, mp_compiled_module_t *module);

void __wrap_mp_raw_code_load_file(qstr path, mp_compiled_module_t *module) {
    loading_path = qstr_str(path);
    loaded_function_count = 0;
    __real_mp_raw_code_load_file(path, module);
}

void report_bytecode_function(mp_code_state_t *state, void *stack_pointer) {
    const char *source = qstr_str(state->fun_bc->context->constants.qstr_table[0]);
    const char *function = qstr_str(mp_obj_fun_get_name(MP_OBJ_FROM_PTR(state->fun_bc)));
    SEND_HINT(HINT_ENTER_FUNCTION, format_name(source, function, 0), stack_pointer);
}

// In assembly, so that only its last jump is counted.
__asm__ (
    ".section .text.wrap_bytecode\n.globl __wrap_mp_execute_bytecode\n__wrap_mp_execute_bytecode:\n"
    "slti zero, zero, " MP_STRINGIFY(HINT_PAUSE) "\n"
    "li t0, 0\nslti zero, zero, " MP_STRINGIFY(HINT_IS_PROFILING) "\nbeqz t0, 1f\n"
    "addi sp, sp, -16\nsw ra, 0(sp)\nsw a0, 4(sp)\nsw a1, 8(sp)\n"
    "addi a1, sp, 16\ncall report_bytecode_function\n"
    "lw ra, 0(sp)\nlw a0, 4(sp)\nlw a1, 8(sp)\naddi sp, sp, 16\n"
    "1: slti zero, zero, " MP_STRINGIFY(HINT_RESUME) "\n"
    "tail __real_mp_execute_bytecode\n");
