# Builds MicroPython as a static RV32IMC Linux program, and the counting emulator. Run it in ports/NAME of the source.
CROSS_COMPILE = riscv64-unknown-elf-
MICROPY_VFS_LFS2 = 1
MICROPY_ROM_TEXT_COMPRESSION = 1

include ../../py/mkenv.mk
include $(TOP)/py/py.mk
include $(TOP)/extmod/extmod.mk

# The ESP32 port is built with -O2 and without assertions. Picolibc's release build has word-wise string functions.
LIBC = --specs=picolibc.specs --picolibc-buildtype=release -mabi=ilp32
CFLAGS += $(LIBC) -march=rv32imc -O2 -DNDEBUG -std=gnu99 -ffunction-sections -fdata-sections -I. -I$(TOP) -I$(BUILD)
CSUPEROPT = -O2
SRC_C = main.c remote.c profiling.c shared/runtime/gchelper_generic.c shared/timeutils/timeutils.c
SRC_QSTR += $(SRC_C)
OBJ = $(PY_O) $(addprefix $(BUILD)/, $(SRC_C:.c=.o))

all: micropython.elf emulator

# The toolchain has no libraries for rv32imc. Those for rv32imac serve, since nothing here uses an atomic instruction.
micropython.elf: $(OBJ) link.ld
	$(CC) $(LIBC) -march=rv32imac -nostartfiles -T link.ld -Wl,--gc-sections,--no-warn-rwx-segments \
		-Wl,--wrap=mp_execute_bytecode,--wrap=mp_raw_code_load_file -o $@ $(OBJ) -lm

emulator: emulator.c hints.h
	cc -O2 -fno-strict-aliasing -Wall -o $@ $<

include $(TOP)/py/mkrules.mk
