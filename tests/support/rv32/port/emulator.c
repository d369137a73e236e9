// Runs the RV32IMC MicroPython, and counts its instructions: emulator PROGRAM [PROFILE_PREFIX]
//
// Debian's qemu can count only by logging each instruction, and a Python hook in Unicorn is about as slow.
// An illegal instruction, or an access that is misaligned or out of range, ends the program with an error.
// A profile is two files. PREFIX.jumps has a jump_record_t for each jump or call, since only those leave a C function.
// PREFIX.frames is the call tree of Python functions: line n holds the parent's index and the name of frame n + 1.

#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hints.h"

#define MEMORY_BYTES (4u << 20)
#define MAX_FRAMES 65536
#define MAX_CALL_DEPTH 256
#define DISCARD 32 // the register that takes the place of x0 as a destination

enum { RA = 1, SP = 2, T0 = 5, A0 = 10, A1, A2, A7 = 17 };

// Each group of eight is in the order of the funct3 field.
enum {
    UNDECODED, ILLEGAL, LUI, JAL, JALR, ECALL, HINT,
    BEQ, BNE, BLT = BEQ + 4, BGE, BLTU, BGEU,
    LB, LH, LW, LBU = LB + 4, LHU,
    SB = LB + 8, SH, SW,
    ADDI = SB + 8, SLLI, SLTI, SLTIU, XORI, SRLI, ORI, ANDI,
    ADD, SLL, SLT, SLTU, XOR, SRL, OR, AND,
    MUL, MULH, MULHSU, MULHU, DIV, DIVU, REM, REMU,
    SRAI, SUB, SRA,
};

typedef struct { uint8_t operation, rd, rs1, rs2; int32_t immediate; } instruction_t;
typedef struct { uint32_t instruction_count, pc, frame; } jump_record_t;
typedef struct { char *name; uint32_t first_child, next_sibling; } frame_t;

static _Alignas(4) uint8_t memory[MEMORY_BYTES];
static instruction_t decoded[MEMORY_BYTES / 2]; // by address; the program never overwrites code that has run
static char *code_names[MEMORY_BYTES / 2]; // of the machine code functions, by entry address
static FILE *jump_file, *frame_file;
static frame_t frames[MAX_FRAMES];
static struct { uint32_t frame, stack_pointer; } calls[MAX_CALL_DEPTH] = {{0, UINT32_MAX}};
static uint32_t frame_count = 1, call_depth;

static _Noreturn void fail(const char *reason, uint32_t value) {
    fprintf(stderr, "RV32 emulator: %s: 0x%x\n", reason, value);
    exit(EXIT_FAILURE);
}

// Decoding

// Bits `high` to `low` of `word`, moved to start at bit `target`. SIGN extends bit `high` from bit `target` upwards.
#define BITS(high, low, target) ((word >> (low) & ((2u << ((high) - (low))) - 1)) << (target))
#define SIGN(high, target) (-(word >> (high) & 1) << (target))

static instruction_t build(int operation, int rd, int rs1, int rs2, uint32_t immediate) {
    return (instruction_t) {operation, rd ? rd : DISCARD, rs1, rs2, immediate};
}

static instruction_t decode_full(uint32_t word, uint32_t pc) {
    int rd = BITS(11, 7, 0), rs1 = BITS(19, 15, 0), rs2 = BITS(24, 20, 0);
    int funct3 = BITS(14, 12, 0), funct7 = BITS(31, 25, 0);
    uint32_t immediate = SIGN(31, 11) | BITS(30, 20, 0), upper = BITS(31, 12, 12);
    switch (BITS(6, 0, 0)) {
        case 0x03: return build(LB + funct3, rd, rs1, 0, immediate);
        case 0x13:
            if (ADDI + funct3 == SLTI && !rd) {
                return build(HINT, 0, 0, 0, immediate);
            }
            return build(ADDI + funct3 == SRLI && funct7 ? SRAI : ADDI + funct3, rd, rs1, 0, immediate);
        case 0x17: return build(LUI, rd, 0, 0, pc + upper); // auipc
        case 0x23: return build(SB + funct3, 0, rs1, rs2, (immediate & ~31) | rd);
        case 0x33:
            if (funct7 <= 1) {
                return build((funct7 ? MUL : ADD) + funct3, rd, rs1, rs2, 0);
            }
            return build(funct7 != 32 ? ILLEGAL : funct3 == 0 ? SUB : funct3 == 5 ? SRA : ILLEGAL, rd, rs1, rs2, 0);
        case 0x37: return build(LUI, rd, 0, 0, upper);
        case 0x63:
            immediate = SIGN(31, 12) | BITS(7, 7, 11) | BITS(30, 25, 5) | BITS(11, 8, 1);
            return build(BEQ + funct3, 0, rs1, rs2, immediate);
        case 0x67: return build(JALR, rd, rs1, 0, immediate);
        case 0x6f: return build(JAL, rd, 0, 0, SIGN(31, 20) | BITS(19, 12, 12) | BITS(20, 20, 11) | BITS(30, 21, 1));
        default: return build(word == 0x73 ? ECALL : ILLEGAL, 0, 0, 0, 0);
    }
}

static instruction_t decode_compressed(uint32_t word) {
    int rd = BITS(11, 7, 0), rs2 = BITS(6, 2, 0), short_rs1 = 8 + BITS(9, 7, 0), short_rs2 = 8 + BITS(4, 2, 0);
    uint32_t immediate = SIGN(12, 5) | BITS(6, 2, 0);
    uint32_t word_offset = BITS(5, 5, 6) | BITS(12, 10, 3) | BITS(6, 6, 2);
    uint32_t branch_offset = SIGN(12, 8) | BITS(6, 5, 6) | BITS(2, 2, 5) | BITS(11, 10, 3) | BITS(4, 3, 1);
    uint32_t jump_offset = SIGN(12, 11) | BITS(8, 8, 10) | BITS(10, 9, 8) | BITS(6, 6, 7) | BITS(7, 7, 6)
        | BITS(2, 2, 5) | BITS(11, 11, 4) | BITS(5, 3, 1);
    switch (BITS(1, 0, 3) | BITS(15, 13, 0)) { // in octal: the quadrant, and funct3
        case 000:
            immediate = BITS(10, 7, 6) | BITS(12, 11, 4) | BITS(5, 5, 3) | BITS(6, 6, 2);
            return build(immediate ? ADDI : ILLEGAL, short_rs2, SP, 0, immediate);
        case 002: return build(LW, short_rs2, short_rs1, 0, word_offset);
        case 006: return build(SW, 0, short_rs1, short_rs2, word_offset);
        case 010: return build(ADDI, rd, rd, 0, immediate);
        case 011: return build(JAL, RA, 0, 0, jump_offset);
        case 012: return build(ADDI, rd, 0, 0, immediate);
        case 013:
            if (rd == SP) {
                immediate = SIGN(12, 9) | BITS(4, 3, 7) | BITS(5, 5, 6) | BITS(2, 2, 5) | BITS(6, 6, 4);
                return build(ADDI, SP, SP, 0, immediate);
            }
            return build(LUI, rd, 0, 0, immediate << 12);
        case 014: {
            int register_operation = BITS(12, 12, 0) ? ILLEGAL : (int[]) {SUB, XOR, OR, AND}[BITS(6, 5, 0)];
            int operation = (int[]) {SRLI, SRAI, ANDI, register_operation}[BITS(11, 10, 0)];
            return build(operation, short_rs1, short_rs1, short_rs2, immediate);
        }
        case 015: return build(JAL, 0, 0, 0, jump_offset);
        case 016: return build(BEQ, 0, short_rs1, 0, branch_offset);
        case 017: return build(BNE, 0, short_rs1, 0, branch_offset);
        case 020: return build(SLLI, rd, rd, 0, immediate);
        case 022: return build(LW, rd, SP, 0, BITS(3, 2, 6) | BITS(12, 12, 5) | BITS(6, 4, 2));
        case 024:
            if (rs2) {
                return build(ADD, rd, BITS(12, 12, 0) ? rd : 0, rs2, 0);
            }
            return build(rd ? JALR : ILLEGAL, BITS(12, 12, 0) ? RA : 0, rd, 0, 0);
        case 026: return build(SW, 0, SP, rs2, BITS(8, 7, 6) | BITS(12, 9, 2));
        default: return build(ILLEGAL, 0, 0, 0, 0);
    }
}

// Profiling

static void enter_function(const char *name, uint32_t stack_pointer) {
    uint32_t parent = calls[call_depth].frame, frame = frames[parent].first_child;
    while (frame && strcmp(frames[frame].name, name)) {
        frame = frames[frame].next_sibling;
    }
    if (frame_count == MAX_FRAMES || call_depth + 1 == MAX_CALL_DEPTH) {
        fail("the call tree exceeds MAX_FRAMES or MAX_CALL_DEPTH", frame_count);
    }
    if (!frame) {
        frames[frame = frame_count++] = (frame_t) {strdup(name), 0, frames[parent].first_child};
        frames[parent].first_child = frame;
        fprintf(frame_file, "%u %s\n", parent, name);
    }
    calls[++call_depth].frame = frame;
    calls[call_depth].stack_pointer = stack_pointer;
}

// A function has ended, by a return or an exception, at the first return after its stack frame is gone.
static void record_jump(uint32_t count, uint32_t pc, uint32_t target, uint32_t stack_pointer, int is_return) {
    jump_record_t record = {count, pc, calls[call_depth].frame};
    fwrite_unlocked(&record, sizeof(record), 1, jump_file);
    while (is_return && stack_pointer >= calls[call_depth].stack_pointer) {
        call_depth--;
    }
    if (target < MEMORY_BYTES && code_names[target / 2]) {
        enter_function(code_names[target / 2], stack_pointer);
    }
}

static FILE *create_profile_file(const char *prefix, const char *suffix) {
    char path[FILENAME_MAX];
    snprintf(path, sizeof(path), "%s.%s", prefix, suffix);
    FILE *file = fopen(path, "w");
    if (!file) {
        fail("cannot create the profile", 0);
    }
    return file;
}

// Execution

static void read_exactly(FILE *file, long offset, void *target, size_t size) {
    if (!file || fseek(file, offset, SEEK_SET) || fread(target, 1, size, file) != size) {
        fail("cannot read PROGRAM at offset", offset);
    }
}

// Loads an ELF file, and returns its entry address.
static uint32_t load_program(const char *path) {
    Elf32_Ehdr header;
    Elf32_Phdr segment;
    FILE *file = fopen(path, "rb");
    read_exactly(file, 0, &header, sizeof(header));
    for (int i = 0; i < header.e_phnum; i++) {
        read_exactly(file, header.e_phoff + i * sizeof(segment), &segment, sizeof(segment));
        if (segment.p_type == PT_LOAD) {
            if (segment.p_vaddr + segment.p_memsz > MEMORY_BYTES) {
                fail("a segment exceeds MEMORY_BYTES", segment.p_vaddr);
            }
            read_exactly(file, segment.p_offset, memory + segment.p_vaddr, segment.p_filesz);
        }
    }
    fclose(file);
    return header.e_entry;
}

static inline void *locate(uint32_t address, uint32_t size) {
    if (address & (~(MEMORY_BYTES - 1) | (size - 1))) {
        fail("misaligned or invalid address", address);
    }
    return memory + address;
}

static uint32_t call_linux(const uint32_t *x) {
    fflush(NULL); // the profile is complete whenever the program waits
    switch (x[A7]) {
        case SYSCALL_READ: return read(x[A0], locate(x[A1], 1), x[A2]);
        case SYSCALL_WRITE: return write(x[A0], locate(x[A1], 1), x[A2]);
        case SYSCALL_EXIT: exit(x[A0]);
        default: fail("unsupported system call", x[A7]);
    }
}

static _Noreturn void run(uint32_t pc) {
    uint32_t x[DISCARD + 1] = {0};
    uint32_t instruction_count = 0, step = 1; // step is 0 while counting is paused
    for (;;) {
        const uint16_t *halfwords = locate(pc, 2);
        uint32_t next_pc = (*halfwords & 3) == 3 ? pc + 4 : pc + 2;
        instruction_t instruction = decoded[pc / 2];
        uint32_t *result = &x[instruction.rd], a = x[instruction.rs1], b = x[instruction.rs2];
        uint32_t immediate = instruction.immediate;
        instruction_count += step;
        switch (instruction.operation) {
            case UNDECODED:
                decoded[pc / 2] = next_pc == pc + 2
                    ? decode_compressed(halfwords[0]) : decode_full(halfwords[0] | (uint32_t)halfwords[1] << 16, pc);
                instruction_count -= step;
                continue;
            case JAL:
            case JALR: {
                uint32_t target = instruction.operation == JAL ? pc + immediate : (a + immediate) & ~1;
                if (jump_file && step) {
                    int is_return = instruction.rs1 == RA && instruction.rd == DISCARD;
                    record_jump(instruction_count, pc, target, x[SP], is_return);
                }
                *result = next_pc;
                next_pc = target;
                break;
            }
            case HINT:
                instruction_count -= step;
                switch (immediate) {
                    case HINT_PAUSE: step = 0; break;
                    case HINT_RESUME: step = 1; break;
                    case HINT_READ_COUNT: x[A0] = instruction_count; break;
                    case HINT_IS_PROFILING: x[T0] = jump_file != NULL; break;
                    case HINT_ENTER_FUNCTION: enter_function(locate(x[A0], 1), x[A1]); break;
                    case HINT_NAME_CODE: // a Viper function starts at its first word, and a native one at its second
                        code_names[x[A1] / 2] = code_names[(x[A1] + 4) / 2] = strdup(locate(x[A0], 1));
                        break;
                    case HINT_ADD_COUNT:
                        instruction_count += x[A0];
                        if (jump_file) {
                            record_jump(instruction_count, pc, 0, 0, 0);
                        }
                }
                break;
            case ECALL: x[A0] = call_linux(x); break;
            case LUI: *result = immediate; break;
            case BEQ: if (a == b) next_pc = pc + immediate; break;
            case BNE: if (a != b) next_pc = pc + immediate; break;
            case BLT: if ((int32_t)a < (int32_t)b) next_pc = pc + immediate; break;
            case BGE: if ((int32_t)a >= (int32_t)b) next_pc = pc + immediate; break;
            case BLTU: if (a < b) next_pc = pc + immediate; break;
            case BGEU: if (a >= b) next_pc = pc + immediate; break;
            case LB: *result = *(int8_t *)locate(a + immediate, 1); break;
            case LH: *result = *(int16_t *)locate(a + immediate, 2); break;
            case LW: *result = *(uint32_t *)locate(a + immediate, 4); break;
            case LBU: *result = *(uint8_t *)locate(a + immediate, 1); break;
            case LHU: *result = *(uint16_t *)locate(a + immediate, 2); break;
            case SB: *(uint8_t *)locate(a + immediate, 1) = b; break;
            case SH: *(uint16_t *)locate(a + immediate, 2) = b; break;
            case SW: *(uint32_t *)locate(a + immediate, 4) = b; break;
            case ADDI: *result = a + immediate; break;
            case SLLI: *result = a << (immediate & 31); break;
            case SLTI: *result = (int32_t)a < (int32_t)immediate; break;
            case SLTIU: *result = a < immediate; break;
            case XORI: *result = a ^ immediate; break;
            case SRLI: *result = a >> (immediate & 31); break;
            case SRAI: *result = (int32_t)a >> (immediate & 31); break;
            case ORI: *result = a | immediate; break;
            case ANDI: *result = a & immediate; break;
            case ADD: *result = a + b; break;
            case SUB: *result = a - b; break;
            case SLL: *result = a << (b & 31); break;
            case SLT: *result = (int32_t)a < (int32_t)b; break;
            case SLTU: *result = a < b; break;
            case XOR: *result = a ^ b; break;
            case SRL: *result = a >> (b & 31); break;
            case SRA: *result = (int32_t)a >> (b & 31); break;
            case OR: *result = a | b; break;
            case AND: *result = a & b; break;
            case MUL: *result = a * b; break;
            case MULH: *result = (int64_t)(int32_t)a * (int32_t)b >> 32; break;
            case MULHSU: *result = (int64_t)(int32_t)a * b >> 32; break;
            case MULHU: *result = (uint64_t)a * b >> 32; break;
            // In 64 bits, the one signed overflow gives the result that RISC-V defines.
            case DIV: *result = b ? (int64_t)(int32_t)a / (int32_t)b : -1; break;
            case DIVU: *result = b ? a / b : UINT32_MAX; break;
            case REM: *result = b ? (int64_t)(int32_t)a % (int32_t)b : a; break;
            case REMU: *result = b ? a % b : a; break;
            default: fail("illegal instruction at", pc);
        }
        pc = next_pc;
    }
}

int main(int argument_count, char **arguments) {
    if (argument_count > 2) {
        jump_file = create_profile_file(arguments[2], "jumps");
        frame_file = create_profile_file(arguments[2], "frames");
    }
    run(load_program(arguments[1]));
}
