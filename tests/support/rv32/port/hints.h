// Requests from the RV32 program to the counting emulator.
// Each is `slti zero, zero, HINT`, which RISC-V reserves for custom use, and which qemu executes as a no-op.

#define HINT_PAUSE 1 // stop counting
#define HINT_RESUME 2
#define HINT_READ_COUNT 3 // set a0 to the count
#define HINT_ADD_COUNT 4 // add a0 to the count
#define HINT_ENTER_FUNCTION 5 // the bytecode function with the name at a0 begins; a1 is its stack pointer
#define HINT_NAME_CODE 6 // the machine code at a1 has the name at a0
#define HINT_IS_PROFILING 7 // set t0 to 1 if a profile is being recorded

#define SYSCALL_READ 63
#define SYSCALL_WRITE 64
#define SYSCALL_EXIT 93

#define SEND_HINT(hint, first, second) ({ \
    register uint32_t a0 __asm__("a0") = (uint32_t)(first); \
    register uint32_t a1 __asm__("a1") = (uint32_t)(second); \
    __asm__ volatile ("slti zero, zero, %2" : "+r" (a0) : "r" (a1), "i" (hint) : "memory"); \
    a0; })
#define PAUSE_COUNTING() __asm__ volatile ("slti zero, zero, %0" : : "i" (HINT_PAUSE) : "memory")
#define RESUME_COUNTING() __asm__ volatile ("slti zero, zero, %0" : : "i" (HINT_RESUME) : "memory")
