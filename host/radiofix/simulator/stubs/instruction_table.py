"""The RV32 instructions that each of the stubs' costs stands for. `make cost-table` writes this file."""

INSTRUCTIONS = {
    "TICKS": 490,
    "CALL": 811,
    "FRAME": 1351,
    "CCM": 6792,
    "BLOCK": 1456,
    "SEND": 856,
    "CRC": 49987,
    "ADVERTISEMENT": 3374,
    "ACCESS_POINT": 23403,
    "READING": 12667,
    "READ_BYTE": 61,
    "COLLECT": 470389,
}
